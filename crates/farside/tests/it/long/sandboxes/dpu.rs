//! A product on a site that has a DPU.

use std::process::Command;

use farside_api::{Kind, ObjectRef, kinds};
use farside_artifacts::Program;
use farside_cluster::SYSTEM_NAMESPACE;
use serde_json::{Value, json};

use crate::apps::assert_contains;
use crate::harness::{Case, eventually, pinned, succeeded};
use crate::long::upgrades::dedicated_site;
use crate::manifests::*;

#[tokio::test]
#[ignore = "long; .ci/sandboxes runs it"]
async fn the_data_plane_alone_lands_on_a_dpu() {
    let (case, _sandbox) = dedicated_site("offload", 2, &[]).await;
    // The node that does not run the operator presents a BlueField's devices, in its own mount namespace.
    let operator = case.site.list(&kinds::POD, SYSTEM_NAMESPACE, "").await.unwrap();
    let (mut product, instance) = {
        let host = operator[0].text("/spec/nodeName").unwrap();
        let other = if host == "node-1" { "node-2" } else { "node-1" };
        succeeded(case.run("site-1", &format!("kubectl cordon {other}")));
        let example = case.example(|_| Vec::new()).await;
        succeeded(case.run("site-1", &format!("kubectl uncordon {other}")));
        example
    };
    let dpu =
        if operator[0].text("/spec/nodeName") == Some("node-1") { "node-2" } else { "node-1" };
    let script = "busybox mount -t tmpfs tree /sys/bus && cd /sys/bus
        busybox mkdir -p platform/devices/MLNXBF04:00 auxiliary/devices/mlx5_core.sf.2
        echo 1 >auxiliary/devices/mlx5_core.sf.2/sfnum; echo bf-bundle-2.9.2-31_25.02_ubuntu-22.04_prod >/etc/mlnx-release";
    let mut enter = Command::new(pinned(Program::Busybox).await);
    let kubelet = case.process(dpu, "kubelet").unwrap().as_raw_pid().to_string();
    enter
        .args(["nsenter", "-m", "-r", "-t", &kubelet, "/opt/bin/sh", "-ec", script])
        .env("PATH", "/opt/bin");
    succeeded(enter.output().unwrap());

    product["spec"]["checks"] =
        ["Doca", "ScalableFunctions", "DpuTaint"].map(|probe| json!({"probe": probe})).into();
    product["spec"]["dpu"] = json!({"labels": {"app": "forwarder"}});
    case.put(&product).await;
    let name =
        case.put(&merged(instance, json!({"spec": {"discovery": {"interval": "1s"}}}))).await;
    case.is_ready(&name).await;
    case.has(&name, "NodeLabelerAvailable=True/Available", dpu).await;
    let settled = case
        .has(&name, &format!("EnvDiscovery-{dpu}=True/EnvDiscoverySucceeded"), "PASS: 3 passed")
        .await;
    let pods = case.site.list(&kinds::POD, "default", "").await.unwrap();
    let there: Vec<_> = pods
        .iter()
        .filter(|pod| pod.text("/spec/nodeName") == Some(dpu))
        .map(|pod| pod.name())
        .collect();
    assert!(
        pods.len() == 5 && there.len() == 1 && there[0].starts_with("offload-forwarder"),
        "{there:?}"
    );
    let node = ObjectRef::new(kinds::NODE, "", dpu);
    assert_eq!(case.site.get(&node).await.unwrap().unwrap().label("app"), Some("forwarder"));

    // Each run has three Jobs. Those that find nothing new write nothing, and each result is logged.
    let mut jobs = std::collections::BTreeSet::new();
    eventually("two more runs have ended", async || {
        let all = case.site.list(&kinds::JOB, SYSTEM_NAMESPACE, "").await.unwrap();
        jobs.extend(
            all.iter().filter(|job| !job.name().contains("crds")).map(|job| job.name().to_owned()),
        );
        jobs.len() > 9
    })
    .await;
    assert_eq!(
        case.site.get(&name).await.unwrap().unwrap().metadata.resource_version,
        settled.metadata.resource_version
    );
    assert_contains(
        &succeeded(
            case.run("site-1", "kubectl -n farside-system logs deployment/farside-operator"),
        ),
        &[&format!("PASS Doca on {dpu}: found 2.9.2")],
    );
    for (verb, answer) in [("list daemonsets", "yes"), ("patch nodes", "no"), ("get secrets", "no")]
    {
        let asked = case.run(
            "site-1",
            &format!("kubectl create -o jsonpath={{.status.allowed}} -f {}", review(&case, verb)),
        );
        assert_eq!(succeeded(asked) == "true", answer == "yes", "{verb}");
    }

    // A person disowns the last DPU. It loses its marks, and the data plane does not move to the hosts.
    let label = async |value: Value| {
        case.site
            .merge_patch(&node, &json!({"metadata": {"labels": {"farside.dev/dpu": value}}}))
            .await
            .unwrap()
    };
    label("false".into()).await;
    case.has(&name, "NodeLabelerAvailable=False/Pending", "no DPU node is known").await;
    let disowned = case.site.get(&node).await.unwrap().unwrap();
    assert_eq!(
        (disowned.label("farside.dev/dpu"), disowned.at("/spec/taints")),
        (Some("false"), None)
    );
    assert!(
        case.at(kinds::COMPONENT, "offload.forwarder")
            .await
            .unwrap()
            .at("/spec/dpuTaint")
            .is_some()
    );
    label(Value::Null).await;
    case.has(&name, "NodeLabelerAvailable=True/Available", dpu).await;

    case.site.delete(&name).await.unwrap();
    case.wait_for_deletion(&name).await;
    let node = case.site.get(&node).await.unwrap().unwrap();
    assert_eq!((node.label("app"), node.at("/spec/taints")), (None, None));
}

/// A file that asks whether discovery's Job may do this.
fn review(case: &Case, action: &str) -> &'static str {
    let (verb, resource) = action.split_once(' ').unwrap();
    let group = if resource == "daemonsets" { "apps" } else { "" };
    let spec = json!({"user": "system:serviceaccount:farside-system:farside-discovery", "resourceAttributes": {"verb": verb, "resource": resource, "group": group}});
    case.write(
        "review.json",
        object(
            &Kind::new("authorization.k8s.io/v1", "SubjectAccessReview"),
            "",
            json!({"spec": spec}),
        )
        .to_string(),
    );
    "review.json"
}
