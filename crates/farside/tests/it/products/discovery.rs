//! The probes on real nodes and a real API, `product check`, and where the data plane lands.

use std::process::Command;

use farside_api::{Kind, ObjectRef, kinds};
use farside_artifacts::Program;
use farside_cluster::SYSTEM_NAMESPACE;
use serde_json::{Value, json};

use crate::apps::holds;
use crate::lab::{Case, eventually, pinned, succeeded, until};
use crate::manifests::*;
use crate::upgrades::own_site;

fn in_namespace(namespace: &str, manifest: Value) -> Value {
    merged(manifest, json!({"metadata": {"namespace": namespace}}))
}

#[tokio::test]
async fn a_check_finds_each_add_on_and_installs_nothing() {
    let case = Case::new("survey").await;
    let probes = [
        "CertManager",
        "ClusterIssuer",
        "Cni",
        "SriovPlugin",
        "SriovConfig",
        "Multus",
        "NetworkAttachments",
        "ScalableFunctionConfig",
    ];
    let mut checks: Vec<_> = probes.iter().map(|probe| json!({"probe": probe})).collect();
    checks.push(json!({"probe": "Cpu", "minimum": 1}));
    let (mut product, instance) = case.example(|_| Vec::new()).await;
    product["spec"]["checks"] = checks.into();
    case.write("survey.json", format!("{product}\n---\n{}", in_namespace("survey", instance)));

    let outcome = case
        .run("hub", "farside product check -f survey.json --all-sites --save-facts survey-facts");
    let text =
        String::from_utf8_lossy(&outcome.stdout).split_whitespace().collect::<Vec<_>>().join(" ");
    holds(
        &text,
        &[
            "SITE CertManager ClusterIssuer Cni",
            "site-1 WARN WARN FAIL WARN FAIL FAIL FAIL WARN PASS PASS PASS",
            "site-1: FAIL Multus: found none",
        ],
    );
    assert_eq!(outcome.status.code(), Some(1));
    holds(
        &case.farside("product plan -f survey.json --facts survey-facts/site-1.json"),
        &["config.offload: false", "PASS Cpu on node-1"],
    );

    let custom = async |group: &str, kind: &str, plural: &str, scope: &str, rest: Value| {
        let more = json!({"metadata": {"name": format!("{plural}.{group}")}, "spec": {"scope": scope, "names": {"plural": plural}}});
        let crd = merged(definition(group, kind).parse().unwrap(), more);
        case.put(&crd).await;
        case.site.await_crd(&crd).await.unwrap();
        case.put(&object(&Kind::new(format!("{group}/v1"), kind), "one", rest)).await
    };
    let issuer =
        custom("cert-manager.io", "ClusterIssuer", "clusterissuers", "Cluster", json!({})).await;
    case.site
        .merge_status(
            &issuer,
            &json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}),
        )
        .await
        .unwrap();
    custom(
        "crd.projectcalico.org",
        "IPPool",
        "ippools",
        "Cluster",
        json!({"spec": {"cidr": "10.244.0.0/16"}}),
    )
    .await;
    custom(
        "k8s.cni.cncf.io",
        "NetworkAttachmentDefinition",
        "network-attachment-definitions",
        "Namespaced",
        in_namespace("survey", json!({})),
    )
    .await;
    let resources = json!({"resourceList": [{"resourceName": "sf", "deviceType": "auxNetDevice", "selectors": [{"auxTypes": ["sf"]}]}]});
    case.put(&in_namespace(
        "survey",
        config_map("resources", &resources.to_string()).parse().unwrap(),
    ))
    .await;
    let workload = |name, more| {
        in_namespace("survey", merged(deployment(name, json!({})).parse().unwrap(), more))
    };
    let volumes = json!({"template": {"spec": {"volumes": [{"name": "config", "configMap": {"name": "resources"}}]}}});
    let mut running = vec![case.put(&workload("cert-manager-controller", json!({}))).await];
    for name in ["kube-multus-ds", "kube-sriov-device-plugin"] {
        running
            .push(case.put(&workload(name, json!({"kind": "DaemonSet", "spec": volumes}))).await);
    }
    let nowhere = json!({"template": {"spec": {"nodeSelector": {"no": "node"}}}});
    for name in ["calico-node", "kube-flannel-ds", "ovnkube-node", "aws-node", "vcn-native-ip-cni"]
    {
        case.put(&workload(name, json!({"kind": "DaemonSet", "spec": nowhere}))).await;
    }
    for name in &running {
        until(&case.site, name, |found| {
            found.is_some_and(|own| {
                own.integer("/status/readyReplicas").or(own.integer("/status/numberReady"))
                    == Some(1)
            })
        })
        .await;
    }

    let found: Value =
        succeeded(case.run(
            "site-1",
            "farside product check -f survey.json -o json --save-facts survey-facts",
        ))
        .parse()
        .unwrap();
    assert!(
        found[0]["checks"].as_array().unwrap().iter().all(|own| own["outcome"] == "PASS"),
        "{found:#}"
    );
    let facts: Value =
        std::fs::read_to_string(case.layout.root().join("survey-facts/cluster.json"))
            .unwrap()
            .parse()
            .unwrap();
    assert_eq!(
        facts["v1"]["cluster"]["facts"]["cni"],
        json!(["Calico", "Flannel", "OVN", "VPC-CNI", "OCI"])
    );
    let jobs = case.site.list(&kinds::JOB, SYSTEM_NAMESPACE, "").await.unwrap();
    assert!(
        jobs.iter().all(|job| job
            .label("farside.dev/job-for")
            .is_none_or(|own| !own.starts_with("check-")))
    );
    assert!(
        case.site
            .get(&ObjectRef::new(kinds::CRD, "", "routes.survey.example"))
            .await
            .unwrap()
            .is_none()
    );

    let outcome = case.run(
        "hub",
        "farside product check -f survey.json --site site-1 --image localhost/never-pushed:1",
    );
    holds(
        &String::from_utf8_lossy(&outcome.stdout),
        &["WARN Cpu on node-1: it could not run: ImagePullBackOff"],
    );
}

#[tokio::test]
#[ignore = "long; .ci/sandboxes runs it"]
async fn the_data_plane_alone_lands_on_a_dpu() {
    let (case, _own) = own_site("offload", 2, &[]).await;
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
    holds(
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
            .merge(&node, &json!({"metadata": {"labels": {"farside.dev/dpu": value}}}))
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
    case.goes(&name).await;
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
