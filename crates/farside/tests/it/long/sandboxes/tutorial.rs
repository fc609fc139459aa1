//! The tutorial's own commands, with a sandbox's site as the reader's cluster.

use std::process::Command;

use farside_api::{Kind, ObjectRef, kinds};
use farside_artifacts::{Mirrors, Program, Programs};
use farside_node::{Authority, Identity};
use serde_json::{Value, json};

use crate::apps::assert_contains;
use crate::harness::succeeded;
use crate::long::upgrades::dedicated_site;
use crate::manifests::object;

const IMAGE: &str = "localhost/you/farside:1";

#[tokio::test]
#[ignore = "long; .ci/sandboxes runs it"]
async fn a_hub_runs_as_a_pod_under_its_own_rights_and_leaves_cleanly() {
    let (case, _sandbox) = dedicated_site("tutorial", 1, &[]).await;
    case.farside(&format!("image --name {IMAGE} --out image.tar"));
    case.farside("sandbox load --dir . image.tar");
    let node = case.layout.inside("site-1", "node-1").unwrap();
    let admin = Authority::from_state_dir(&node.join("var/lib/farside")).unwrap().kubeconfig(
        "own",
        6443,
        Identity::administrator("you"),
    );
    case.write("own.kubeconfig", admin.unwrap());
    // In place of a StorageClass.
    std::fs::create_dir(node.join("var/lib/volume")).unwrap();
    std::os::unix::fs::chown(node.join("var/lib/volume"), Some(65532), None).unwrap();
    let spec = json!({"capacity": {"storage": "20Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/var/lib/volume"}});
    case.put(&object(&Kind::new("v1", "PersistentVolume"), "store", json!({"spec": spec}))).await;

    let supply = Mirrors::from_env().unwrap();
    let programs = Programs::get(&supply, &[Program::Busybox]).await.unwrap();
    // In the node's network, as nothing leads in.
    let shell = |script: &str| {
        let mut command = Command::new(programs.path(Program::Busybox).unwrap());
        let kubelet = case.process("node-1", "kubelet").unwrap();
        let script = format!("trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{script}");
        command.args([
            "nsenter",
            "-n",
            "-t",
            &kubelet.as_raw_pid().to_string(),
            "/bin/bash",
            "-exo",
            "pipefail",
            "-c",
            &script,
        ]);
        command
            .env_clear()
            .env("IMAGE", IMAGE)
            .env("HOME", case.layout.root())
            .env("PATH", case.layout.bin());
        command
            .env("KUBECONFIG", case.layout.kubeconfig("own"))
            .env("FARSIDE_CACHE", supply.cache());
        succeeded(
            command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).output().unwrap(),
        )
    };
    let mut blocks: Vec<_> = include_str!("../../../../../../docs/tutorial.md")
        .split("```sh\n")
        .skip(1)
        .map(|block| block.split("```").next().unwrap())
        .collect();
    let last = blocks.pop().unwrap();
    assert_contains(
        &shell(&blocks.concat()),
        &["The hub is running", "Hello from lab", "is AwaitingApproval", "Good morning from lab"],
    );
    let log = shell("kubectl -n farside-system logs deployment/farside-hub");
    assert!(!log.contains("forbidden"), "{log}");
    let may = |what: &str| {
        shell(&format!(
            "kubectl auth can-i {what} --as system:serviceaccount:farside-system:farside-hub || true"
        ))
    };
    assert_eq!(
        ["create pods", "impersonate serviceaccounts", "create clusterrolebindings", "list sites"]
            .map(may),
        ["no\n", "no\n", "no\n", "yes\n"]
    );

    // Running it again keeps the image, the store and the site.
    shell(
        "farside install hub --set logFormat=json,localDelivery=true,sites.serviceType=NodePort --sites-address 10.99.0.11:30443",
    );
    assert_eq!(may("impersonate serviceaccounts"), "yes\n");
    let log = shell("kubectl -n farside-system logs deployment/farside-hub");
    assert!(
        log.lines().count() > 0
            && log
                .lines()
                .all(|line| line.parse::<Value>().is_ok_and(|record| record["level"].is_string())),
        "{log}"
    );
    shell("until : </dev/tcp/10.99.0.11/30443; do read -t 0.2 <> <(:) || ((++tries < 300)); done");
    assert_contains(
        &shell("farside doctor cluster"),
        &["the hub's store has a volume", "the API server reaches the webhook", "port-forward"],
    );
    shell("farside install hub --set sites.address=");
    let system_object = |kind, name| ObjectRef::new(kind, "farside-system", name);
    assert!(
        case.site.get(&system_object(kinds::SERVICE, "farside-sites")).await.unwrap().is_none()
    );

    assert_contains(&shell(last), &["The hub is gone"]);
    // Not HelmReleases: the site's operator now runs the engine, and puts Flux's finalizer back.
    let left = shell("kubectl get appsets,apps,apppackages,nfdeployments,sites -A -o json");
    assert!(left.contains("greeting.lab") && !left.contains("\"finalizers\""), "{left}");
    shell(
        "kubectl delete appset greeting --timeout 1m; kubectl -n greeting get configmap greeting",
    );
    assert!(
        case.site.get(&system_object(kinds::SECRET, "farside-hub-ca")).await.unwrap().is_some()
    );
    assert_eq!(may("list sites"), "no\n");
}
