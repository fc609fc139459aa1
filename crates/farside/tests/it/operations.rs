//! Installing, checking and watching, on a bare API server.

use std::collections::BTreeSet;
use std::process::Command;

use farside_api::{Object, ObjectRef, flux, gnmic, kinds};
use farside_artifacts::{Mirrors, Program, Programs};
use farside_manifest::parse_documents;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::apps::assert_contains;
use crate::bare::{Bare, signal};
use crate::harness::{FARSIDE, eventually, failed, free_port, has, succeeded, until};
use crate::manifests::{flux_controller, merged, object, release};
use crate::telemetry::resources;
use crate::telemetry::rig::page_with;

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy");

impl Bare {
    /// Installs the chart with Helm, and runs its role as a process with that ServiceAccount's rights.
    async fn keep_as_installed(
        &self,
        role: &str,
        flags: &str,
    ) -> (tokio::process::Child, std::path::PathBuf) {
        let programs =
            Programs::get(&Mirrors::from_env().unwrap(), &[Program::Helm]).await.unwrap();
        let mut helm = programs.command(Program::Helm).unwrap();
        helm.env("HOME", &self.folder).current_dir(&self.folder).args([
            "install",
            role,
            &format!("{DEPLOY}/chart"),
        ]);
        helm.args(format!("--kubeconfig kubeconfig -n farside-system --create-namespace --set image=i,role={role}").split(' '));
        succeeded(helm.output().unwrap());
        let mut kubeconfig: Value =
            std::fs::read_to_string(self.folder.join("kubeconfig")).unwrap().parse().unwrap();
        kubeconfig["users"][0]["user"]["as"] =
            format!("system:serviceaccount:farside-system:farside-{role}").into();
        std::fs::write(self.folder.join("own.kubeconfig"), kubeconfig.to_string()).unwrap();
        self.start_role(role, &format!("--kubeconfig own.kubeconfig {flags}"))
    }
}

#[tokio::test]
async fn a_hub_has_each_metric_that_the_alerts_and_the_dashboard_name() {
    let bare = Bare::start("watched").await;
    let port = free_port();
    assert_contains(
        &succeeded(bare.farside("doctor cluster")),
        &["no default StorageClass", "`farside install hub` starts one"],
    );
    let (mut hub, log) = bare
        .keep_as_installed(
            "hub",
            &format!("--sites-listen 127.0.0.1:0 --proxy-listen 127.0.0.1:0 --health-port {port}"),
        )
        .await;
    let site = bare
        .put(&ObjectRef::new(kinds::SITE, "default", "far-away").manifest(json!({"spec": {}})))
        .await;
    has(&bare.cluster, &site, "Ready=False/Waiting", "").await;
    let spec = json!({"spec": {"initialRelease": "never-pushed"}});
    bare.put(&ObjectRef::new(kinds::SITE, "default", "blocked").manifest(spec)).await;
    // An API server sometimes records an Event of its own here, as it starts.
    let ours =
        async || bare.cluster.list_by_fields(&kinds::EVENT, "default", "source=farside").await;
    eventually("an Event is recorded", async || !ours().await.unwrap().is_empty()).await;
    let events = ours().await.unwrap();
    let output =
        events.iter().map(|event| [event.text("/involvedObject/name"), event.text("/reason")]);
    assert_eq!(Vec::from_iter(output), [[Some("blocked"), Some("Blocked")]]);
    // No pod runs here, which is what the doctor finds.
    let doctor = bare.farside("doctor cluster");
    assert_contains(
        &String::from_utf8_lossy(&doctor.stdout),
        &["FAIL", "Deployment/farside-system/farside-hub", "has no volume"],
    );
    assert_contains(
        &failed(bare.farside("install hub --image other")),
        &["made by Helm or a Release"],
    );

    let page = page_with(
        port,
        "/metrics",
        r#"farside_objects{kind="Site",ready="False",reason="Waiting"} 1"#,
    )
    .await;
    assert_contains(&page, &["farside_leader 1", r#"farside_status_writes_total{kind="Site"}"#]);
    assert!(!page.contains("far-away"), "{page}");
    let files = ["alerts.yaml", "dashboard.json"]
        .map(|name| std::fs::read_to_string(format!("{DEPLOY}/{name}")).unwrap())
        .concat();
    let words = files.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let named: BTreeSet<_> = words
        .filter(|metric| metric.starts_with("farside_") && !metric.starts_with("farside_collector"))
        .collect();
    let manual = include_str!("../../../../docs/operations.md");
    for name in named.iter().map(|metric| metric.trim_end_matches("_bucket")) {
        let is_unused =
            ["farside_program_exits_total", "farside_proxy_requests_total"].contains(&name);
        assert!(manual.contains(name) && (is_unused || page.contains(name)), "{name}");
    }
    hub.kill().await.unwrap();
    assert!(!std::fs::read_to_string(log).unwrap().contains("forbidden"));
}

#[tokio::test]
async fn the_operator_works_with_its_own_rights_and_leaves_no_finalizer() {
    let bare = Bare::start("least-rights").await;
    let (mut operator, log) =
        bare.keep_as_installed("operator", "--webhook-listen 127.0.0.1:0 --image i").await;
    let collectors = bare.put(&resources("default", "Cluster c: {image: i}")[0]).await;
    succeeded(bare.farside("product init relay"));
    for file in ["product", "instance"] {
        let mut manifest = parse_documents(
            &std::fs::read(bare.folder.join(format!("relay/manifests/{file}.yaml"))).unwrap(),
        )
        .unwrap()
        .remove(0);
        manifest["metadata"]["namespace"] = if file == "instance" { "default" } else { "" }.into();
        bare.put(&manifest).await;
    }
    until(&bare.cluster, &ObjectRef::new(kinds::STATEFUL_SET, "default", "gnmic-c"), |found| {
        found.is_some()
    })
    .await;
    let has_job = async |word: &str| {
        bare.cluster
            .list(&kinds::JOB, "farside-system", "")
            .await
            .unwrap()
            .iter()
            .any(|event| event.body.to_string().contains(word))
    };
    eventually("discovery has a Job", async || has_job("farside-discovery").await).await;
    let instance = ObjectRef::new(kinds::PRODUCT_INSTANCE, "default", "relay");
    bare.cluster
        .merge_patch(&instance, &json!({"spec": {"discovery": {"enabled": false}}}))
        .await
        .unwrap();
    eventually("the CRDs have a Job", async || has_job("farside-crd-installer").await).await;
    let output = std::fs::read_to_string(log).unwrap();
    assert!(!output.contains("forbidden"), "{output}");

    // As `helm uninstall` would, which leaves the finalizers.
    bare.cluster
        .delete(&ObjectRef::new(kinds::DEPLOYMENT, "farside-system", "farside-operator"))
        .await
        .unwrap();
    assert_contains(&failed(bare.farside("uninstall operator")), &["still holds its Lease"]);
    signal(&operator, Signal::TERM);
    operator.wait().await.unwrap();
    let theirs = object(
        &gnmic::CLUSTER,
        "c",
        json!({"metadata": {"namespace": "default", "finalizers": ["example.org/theirs"]}}),
    );
    bare.cluster.apply("other", &theirs).await.unwrap();
    assert_contains(&succeeded(bare.farside("uninstall operator")), &["off 2 objects"]);
    let binding = farside_api::Kind::new("rbac.authorization.k8s.io/v1", "ClusterRoleBinding");
    assert!(
        bare.cluster
            .get(&ObjectRef::new(binding, "", "farside-crd-installer"))
            .await
            .unwrap()
            .is_none()
    );
    let held = async |name| {
        bare.cluster.get(name).await.unwrap().unwrap().metadata.finalizers.unwrap_or_default()
    };
    assert_eq!(
        (held(&collectors).await, held(&instance).await),
        (vec!["example.org/theirs".into()], Vec::new())
    );
}

#[tokio::test]
async fn removing_the_hub_takes_the_engines_finalizer_off_but_leaves_it_to_a_real_flux() {
    let bare = Bare::start("removed-hub").await;
    let (mut hub, _log) = bare.start_hub("");
    let place = json!({"metadata": {"namespace": "default"}});
    let release = bare.put(&merged(release("app", json!({})), place.clone())).await;
    let is_held =
        |object: &Object| object.metadata.finalizers == Some(vec![flux::FINALIZER.into()]);
    until(&bare.cluster, &release, |found| found.is_some_and(is_held)).await;
    signal(&hub, Signal::TERM);
    hub.wait().await.unwrap();

    let flux = bare.put(&merged(flux_controller(), place)).await;
    assert_contains(&succeeded(bare.farside("uninstall hub")), &["off 0 objects"]);
    assert!(is_held(&bare.cluster.get(&release).await.unwrap().unwrap()));
    bare.cluster.delete(&flux).await.unwrap();
    until(&bare.cluster, &flux, |found| found.is_none()).await;
    assert_contains(&succeeded(bare.farside("uninstall hub")), &["off 1 objects"]);
    assert_eq!(bare.cluster.get(&release).await.unwrap().unwrap().metadata.finalizers, None);
}

#[test]
fn a_dry_run_needs_no_cluster_and_a_bad_value_is_named() {
    let install = |line: &str| {
        Command::new(FARSIDE)
            .env("KUBECONFIG", "/nonexistent")
            .args(["install", "--dry-run"])
            .args(line.split(' '))
            .output()
            .unwrap()
    };
    let all = parse_documents(
        succeeded(install("hub --image a\"b:1 --sites-address hub.test:443")).as_bytes(),
    )
    .unwrap();
    let named = |kind: &str, name: &str| {
        &all.iter()
            .find(|object| object["kind"] == kind && object["metadata"]["name"] == name)
            .unwrap()["spec"]
    };
    let container = &named("Deployment", "farside-hub")["template"]["spec"]["containers"][0];
    assert_eq!(
        (&container["image"], &container["securityContext"]["readOnlyRootFilesystem"]),
        (&json!("a\"b:1"), &json!(true))
    );
    assert_eq!(
        named("Service", "farside-sites")["ports"],
        json!([{"name": "sites", "port": 443, "targetPort": "sites"}])
    );
    for (line, words) in [
        ("hub", "give --image"),
        ("hub --image i --set stor.size=1Gi", "stor"),
        ("hub --image i -f absent.yaml", "absent.yaml"),
        ("operator --image i --sites-address a:1", "for the hub"),
    ] {
        assert_contains(&failed(install(line)), &[words]);
    }
    let chart = std::fs::read_to_string(format!("{DEPLOY}/chart/Chart.yaml")).unwrap();
    assert_contains(&chart, &[concat!("\nversion: ", env!("CARGO_PKG_VERSION"), "\n")]);
}

#[test]
fn the_command_reference_is_current_and_shells_get_completions() {
    let run = |line: &str| succeeded(Command::new(FARSIDE).args(line.split(' ')).output().unwrap());
    assert!(
        run("reference") == include_str!("../../../../docs/commands.md"),
        "run `farside reference >docs/commands.md`"
    );
    assert_contains(&run("completions zsh"), &["#compdef farside", "--sites-address"]);
    assert_contains(&run("doctor machine"), &["architecture", "sites can run"]);
}
