//! The probes on real nodes and a real API, `product check`, and where the data plane lands.

use farside_api::{Kind, ObjectRef, kinds};
use farside_cluster::SYSTEM_NAMESPACE;
use serde_json::{Value, json};

use crate::apps::assert_contains;
use crate::harness::{Case, succeeded, until};
use crate::manifests::*;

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
    assert_contains(
        &text,
        &[
            "SITE CertManager ClusterIssuer Cni",
            "site-1 WARN WARN FAIL WARN FAIL FAIL FAIL WARN PASS PASS PASS",
            "site-1: FAIL Multus: found none",
        ],
    );
    assert_eq!(outcome.status.code(), Some(1));
    assert_contains(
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
        .merge_patch_status(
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
            found.is_some_and(|workload| {
                workload
                    .integer("/status/readyReplicas")
                    .or(workload.integer("/status/numberReady"))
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
        found[0]["checks"].as_array().unwrap().iter().all(|check| check["outcome"] == "PASS"),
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
    assert!(jobs.iter().all(|job| {
        job.label("farside.dev/job-for").is_none_or(|label| !label.starts_with("check-"))
    }));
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
    assert_contains(
        &String::from_utf8_lossy(&outcome.stdout),
        &["WARN Cpu on node-1: it could not run: ImagePullBackOff"],
    );
}
