//! The steps of the tour.

use anyhow::Result;
use farside_api::nephio::NfState::{Deploying, Failed, Ready};

use super::sources;
use super::terminal::{Terminal, heading};

pub(super) async fn fleet(terminal: &Terminal<'_>) -> Result<()> {
    sources::publish(terminal.layout)?;
    let page = |site| {
        format!(
            "kubectl --kubeconfig {site}.kubeconfig get --raw /api/v1/namespaces/beacon/services/gateway:80/proxy/cgi-bin/status"
        )
    };
    let ship = |version| {
        format!(
            r#"kubectl patch helmrelease gateway-site-2 --type merge -p '{{"spec":{{"chart":{{"spec":{{"version":"{version}"}}}}}}}}'"#
        )
    };

    heading("Each site is behind NAT, and has dialled out to the hub")?;
    terminal.run("farside site list").await?;
    terminal.run("farside site show site-1").await?;
    terminal.run_at_site("get nodes").await?;

    heading("Deliver a network function to both: a directory from Git, a gateway from a chart")?;
    terminal
        .run("kubectl apply -f beacon/sources.yaml -f beacon/site-1.yaml -f beacon/site-2.yaml")
        .await?;
    terminal.run("kubectl get nfdeployments").await?;
    terminal.run("kubectl wait nfdeployments --all --for=condition=Ready --timeout=2m").await?;
    terminal.run("farside status").await?;

    heading("Fetch a page from its pod, which asks the directory by name")?;
    terminal.run(&page("site-1")).await?;

    heading(
        "One part is a local NFDeployment: the site's operator runs it, and the hub counts its word",
    )?;
    terminal.run_at_site("-n beacon get nfdeployments,deployments").await?;
    terminal.run("farside nf show beacon-site-1").await?;

    heading("Ship a broken version to one site, and ask why it does not come up")?;
    terminal.run(&ship("1.1.0")).await?;
    terminal.wait_for_state("beacon-site-2", Deploying, "cannot pull").await?;
    terminal.run("farside why nfdeployment/beacon-site-2").await?;

    heading("Fix it")?;
    terminal.run(&ship("1.1.1")).await?;
    terminal
        .run("kubectl wait nfdeployment/beacon-site-2 --for=condition=Ready --timeout=2m")
        .await?;
    terminal.run(&page("site-2")).await?;
    terminal.run("farside nf status").await?;

    heading("Install a StarlingX application, packaged for Armada, with an override")?;
    terminal.run("farside app upload beacon/pager --site site-1").await?;
    terminal.run("farside app override set pager pager --set message=mayday").await?;
    terminal.run("farside app apply pager --wait").await?;
    let pods = "kubectl --kubeconfig site-1.kubeconfig -n pager get pods";
    terminal.run(pods).await?;

    heading("Convert it to Flux form and update it in place: the pod and the override stay")?;
    terminal.run("farside app convert beacon/pager --to-version 2.0-1 --out pager-flux").await?;
    terminal.run("farside app update pager-flux --wait").await?;
    terminal.run(pods).await?;
    terminal.run("farside app override show pager pager").await?;
    terminal.run("farside app history pager").await?;

    heading("Upgrade a site to a new Release, which brings a file for its nodes")?;
    let busybox = format!("--image {}=release/busybox.tar", farside_sandbox::BUSYBOX_IMAGE);
    std::fs::write(terminal.layout.root().join("motd"), "This is ${node.name} of ${site.name}.\n")?;
    terminal.run(&format!("farside release build next --dir next --trusted-namespace default {busybox} --bootstrap /etc/motd=motd")).await?;
    terminal.run("farside release sign --dir next --key release/signing.key").await?;
    terminal.run("farside release push --dir next").await?;
    terminal.run("farside site upgrade site-2 --to next --dry-run").await?;
    terminal.run("farside site upgrade site-2 --to next --wait --timeout 5m").await?;
    terminal.run(&page("site-2")).await?;

    heading("Ask whether the sites could run a product in five parts; one check fails")?;
    terminal.run_at_site("apply -f beacon/relay-charts.yaml").await?;
    terminal.run_to_failure("farside product check -f beacon/relay.yaml --all-sites").await?;

    heading("Fix that at one site, and install the product there with one resource")?;
    terminal.run_at_site("label node node-1 relay.example/clock=ptp").await?;
    terminal.run_at_site("apply -f beacon/relay.yaml").await?;
    terminal.run_at_site("wait productinstance/relay --for=condition=Ready --timeout=3m").await?;
    terminal.run_at_site("get productinstances,components").await?;

    heading("Collect a simulated router's counters there, with the gNMIc operator's resources")?;
    terminal.run_at_site("apply -f beacon/telemetry.yaml").await?;
    terminal
        .run_at_site(
            "wait target/router --for=jsonpath={.status.connectionState}=READY --timeout=2m",
        )
        .await?;
    terminal.run("farside --kubeconfig site-1.kubeconfig telemetry status").await?;
    terminal
        .run_at_site("get --raw /api/v1/namespaces/default/pods/gnmic-edge-0:9804/proxy/metrics")
        .await?;

    heading(
        "Put a plain chart on every site with one AppSet, each with its own values, canary first",
    )?;
    terminal.run("kubectl apply -f beacon/siren.yaml").await?;
    terminal.run("farside rollout status appset/siren --watch --timeout 5m").await?;

    heading("Change its image to one that does not exist: the canary stops the rollout")?;
    terminal.run("farside appset diff -f beacon/siren-2.yaml").await?;
    terminal.run("kubectl apply -f beacon/siren-2.yaml").await?;
    terminal.run_to_failure("farside rollout status appset/siren --watch --timeout 5m").await?;
    terminal.run("kubectl get appsets,rollouts").await?;
    terminal.run("kubectl --kubeconfig site-2.kubeconfig -n siren get pods").await?;
    heading("That is left as it is; `farside rollout undo appset/siren` puts the canary back")
}

pub(super) async fn hub_alone(terminal: &Terminal<'_>) -> Result<()> {
    sources::publish(terminal.layout)?;
    let point_at = |path| {
        format!(
            r#"kubectl patch kustomization subscribers --type merge -p '{{"spec":{{"path":"{path}"}}}}'"#
        )
    };

    heading("Deliver a function's data from Git to the hub itself")?;
    terminal.run("kubectl apply -f beacon/sources.yaml -f beacon/hub-alone.yaml").await?;
    terminal.run("kubectl wait nfdeployment/beacon --for=condition=Ready --timeout=2m").await?;
    terminal.run("kubectl get configmap subscribers").await?;

    heading("Break it, and ask why")?;
    terminal.run(&point_at("directory/subscribrs")).await?;
    terminal.wait_for_state("beacon", Failed, "has no folder").await?;
    terminal.run("farside why nfdeployment/beacon").await?;

    heading("Fix it")?;
    terminal.run(&point_at("directory/subscribers")).await?;
    terminal.wait_for_state("beacon", Ready, "").await?;
    terminal.run("farside status").await
}
