//! Making sites as a user would, with the `farside` command.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Result, bail};
use farside_api::site::{SiteState, SiteStatus};
use farside_api::{ObjectRef, READY, kinds};
use farside_artifacts::{Program, busybox_image, tied_command};
use farside_cluster::{Cluster, Observer};
use farside_node::{output_of, until, write_private};
use serde_json::json;

use crate::layout::{NodeId, Plan, site_name};
use crate::{BUSYBOX_IMAGE, Layout, gateway};

/// The Release that every site runs.
pub const RELEASE: &str = "sandbox";

/// Runs a line of plain words in the sandbox's folder.
async fn farside(layout: &Layout, line: &str) -> Result<String> {
    let mut command = tied_command(std::env::current_exe()?);
    command.envs(std::env::vars_os()).env("KUBECONFIG", layout.kubeconfig("hub"));
    command.current_dir(layout.root()).args(line.split(' '));
    output_of(command).await
}

/// Builds and signs the Release, unless an earlier run did. This needs no hub.
pub(crate) async fn build_release(layout: &Layout, plan: &Plan) -> Result<()> {
    let folder = layout.root().join("release");
    if folder.join("signed").exists() {
        return Ok(());
    }
    let _ = std::fs::remove_dir_all(&folder);
    write_private(
        folder.join("busybox.tar"),
        busybox_image(BUSYBOX_IMAGE, &std::fs::read(plan.programs.path(Program::Busybox)?)?)?,
    )?;
    // A node's image rarely holds the very agent that its site needs, so here it never does.
    std::fs::copy(std::env::current_exe()?, folder.join("agent"))?;
    std::fs::File::options()
        .append(true)
        .open(folder.join("agent"))?
        .write_all(RELEASE.as_bytes())?;
    let namespace = ObjectRef::new(kinds::NAMESPACE, "", RELEASE).manifest(json!({}));
    let note = json!({"data": {"about": "The Release's manifests put this on every site."}});
    write_private(folder.join("first.json"), namespace.to_string())?;
    write_private(
        folder.join("second.json"),
        ObjectRef::new(kinds::CONFIG_MAP, RELEASE, "note").manifest(note).to_string(),
    )?;
    let contents = format!(
        "--trusted-namespace default --image {BUSYBOX_IMAGE}=release/busybox.tar --manifests 2=release/second.json --manifests 1=release/first.json"
    );
    for line in [
        "release keygen release/signing.key".into(),
        format!("release build {RELEASE} --dir release --agent release/agent {contents}"),
        "release sign --dir release --key release/signing.key".into(),
    ] {
        farside(layout, &line).await?;
    }
    write_private(folder.join("signed"), "").map(drop)
}

pub(crate) async fn push_release(layout: &Layout, hub: &Cluster) -> Result<()> {
    if hub.get(&ObjectRef::new(kinds::RELEASE, "", RELEASE)).await?.is_none() {
        farside(layout, "release push --dir release").await?;
    }
    Ok(())
}

/// Creates a site unless it is there, and writes its kubeconfig and its nodes' user data.
pub(crate) async fn prepare_site(
    layout: &Layout,
    plan: &Plan,
    hub: &Cluster,
    site: u16,
) -> Result<()> {
    let name = site_name(site);
    if hub.get(&ObjectRef::new(kinds::SITE, "default", &name)).await?.is_none() {
        let ha = if plan.nodes >= 3 { " --ha" } else { "" };
        farside(layout, &format!("site create {name} --release {RELEASE}{ha}")).await?;
    }
    for node in (1..=plan.nodes).map(|node| NodeId { site, node }) {
        let mut line = format!("site token {name} --format cloud-init");
        // The first node of a site asks DHCP for its address; its second is given one.
        if node.node == 2 {
            line += &format!(
                " --address {}/24 --gateway {1} --dns {1}",
                node.address(),
                gateway::HUB.ip()
            );
        }
        write_private(layout.user_data(node), farside(layout, &line).await?)?;
    }
    write_private(
        layout.kubeconfig(&name),
        farside(layout, &format!("site kubeconfig {name}")).await?,
    )
    .map(drop)
}

/// Waits until every node is Ready, and the proxy leads to them.
pub(crate) async fn await_site(
    layout: &Layout,
    plan: &Plan,
    hub: &Arc<Cluster>,
    site: u16,
) -> Result<()> {
    let (observer, name) =
        (Observer::default(), ObjectRef::new(kinds::SITE, "default", &site_name(site)));
    // Asked first, as the status may be that of an earlier run.
    let cluster = layout.connect(&name.name).await?;
    let mut answers = std::pin::pin!(until(|| async { cluster.readiness().await.ok() }));
    let mut has_answered = false;
    loop {
        let status: SiteStatus = observer
            .get(hub, &name)
            .await
            .ok()
            .flatten()
            .and_then(|site| site.status().ok())
            .unwrap_or_default();
        match status.state {
            Some(SiteState::Ready) if has_answered && status.nodes.len() >= plan.nodes.into() => {
                return Ok(());
            }
            Some(SiteState::Blocked) => bail!(
                "{name} is blocked: {}",
                status.conditions.get(READY).map_or("", |ready| &ready.message)
            ),
            _ => {}
        }
        tokio::select! {
            () = &mut answers, if !has_answered => has_answered = true,
            () = observer.changed() => {}
        }
    }
}
