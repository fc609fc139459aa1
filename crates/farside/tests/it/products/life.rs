//! One product from a failed check to its removal, and the instances that are refused.

use farside_api::{Kind, Object, ObjectRef, kinds};
use serde_json::{Value, json};

use super::version;
use crate::apps::assert_contains;
use crate::harness::{Case, failed, succeeded, until};
use crate::manifests::*;

fn gateway_crd(version: &str) -> Value {
    let annotations = json!({"api-approved.kubernetes.io": "unapproved, a test", "gateway.networking.k8s.io/bundle-version": version});
    merged(
        definition("gateway.networking.k8s.io", "Gateway").parse().unwrap(),
        json!({"metadata": {"annotations": annotations}}),
    )
}

fn route(group: &str, namespace: &str) -> Value {
    let metadata = json!({"namespace": namespace, "finalizers": [format!("{group}/calls")]});
    object(&Kind::new(format!("{group}/v1"), "Route"), "emergency", json!({"metadata": metadata}))
}

impl Case {
    /// Each Deployment's uid and generation.
    async fn workloads(&self) -> Vec<String> {
        let all = self.site.list(&kinds::DEPLOYMENT, "default", "").await.unwrap();
        let versions = all.iter().filter_map(|object| {
            Some(format!(
                "{} {} {}",
                object.name().strip_prefix(self.name)?,
                object.generation(),
                object.uid()
            ))
        });
        versions.collect()
    }
}

#[tokio::test]
async fn a_product_is_blocked_mended_changed_healed_upgraded_and_removed() {
    let case = Case::new("relay").await;
    let shared = json!({"spec": {"sharedCrds": [{"name": "Gateway API", "accepts": ">=1.2 <2", "crds": {"manifests": [gateway_crd("v1.2.1")]}}]}});
    // The next version is only in the registry, has its CRD in a chart, and replaces a part.
    let next = |product: &Value| {
        let mut next = merged(version(product, "2.0.0"), shared.clone());
        let mut crd = next["spec"]["crds"]["manifests"][0].take();
        crd["spec"]["names"]["shortNames"] = json!(["rt"]);
        next["spec"]["crds"] = json!({"charts": [{"name": "app", "version": "2.0.0"}]});
        let values =
            json!({"imsi": 208_930_000_000_001u64, "pool": {"size": 1_000_000}, "ratio": 0.5});
        *next["spec"]["components"].as_array_mut().unwrap().last_mut().unwrap() = json!({"name": "numbers", "chart": {"name": "app", "version": "2.0.1"}, "values": values});
        next["spec"]["components"][0]["values"] = json!({"config": {"schema": 2}});
        case.write("relay-2.json", next.to_string());
        case.farside("product package -f relay-2.json");
        let packaged = farside_manifest::Tree::unpack(
            &std::fs::read(case.layout.root().join("relay-2.0.0.tgz")).unwrap(),
        );
        vec![
            packaged.unwrap().subtree("relay"),
            chart("2.0.0", &[("crds/route.yaml", crd.to_string())]),
            chart(
                "2.0.1",
                &[(
                    "templates/a.yaml",
                    config_map(
                        "numbers",
                        "{{ .Values.imsi }} {{ .Values.pool.size }} {{ .Values.ratio }}",
                    ),
                )],
            ),
        ]
    };
    let (product, instance) = case.example(next).await;
    let product = merged(product, shared);
    let routes = ObjectRef::new(kinds::CRD, "", "routes.relay.example");
    let gateways = case.put(&gateway_crd("v1.0.0")).await;
    case.put(&product).await;

    // The hub delivers the instance, and its NFDeployment follows it.
    case.commit(&[("instance.yaml", instance.to_string())]).await;
    let delivery = case
        .apply(kustomization("relay", json!({"targetNamespace": "default", "prune": false})))
        .await;
    let function = case.apply(function("relay")).await;
    let name = ObjectRef::from_manifest(&instance);
    let cause = "FAIL Clock on node-1: found no such label; needs a label that names the node's source of time; run `kubectl label";
    case.has(&name, "EnvDiscoverySummary=False/EnvDiscoveryFailed", cause).await;
    for expected in [
        "Reconciled=False/Failed",
        "Available=False/Pending",
        "EnvDiscovery-node-1=False/EnvDiscoveryFailed",
    ] {
        case.has(&name, expected, cause).await;
    }
    let blocked = case.has(&name, "Accepted=True/Accepted", "").await;
    assert_eq!(
        blocked.body["status"]["checks"],
        json!({"Clock": "FAIL", "Cpu": "PASS", "Hugepages": "WARN", "Memory": "PASS", "NetworkAttachments": "SKIP"})
    );
    assert!(blocked.text("/status/hosts/0/addresses/eth0/0").unwrap().ends_with("/24"));
    assert_contains(
        &succeeded(case.run("site-1", "kubectl get productinstance relay")),
        &["AVAILABLE", "False", "FAIL Clock"],
    );
    case.wait_for_ready(&function, "Failed", "FAIL Clock").await;
    assert!(case.site.get(&routes).await.unwrap().is_none() && case.workloads().await.is_empty());

    case.label_clock("node-1", Some("ptp")).await;
    case.has(
        &name,
        "CRDInstallerAvailable=False/Failed",
        "found v1.0.0; needs Gateway API >=1.2 <2",
    )
    .await;
    case.site.delete(&gateways).await.unwrap();
    let installed = case.is_ready(&name).await;
    for title in [
        "",
        "CRDInstaller",
        "NodeLabeler",
        "Store",
        "Directory",
        "Signalling",
        "Forwarder",
        "Monitor",
    ] {
        assert!(installed.conditions().is_true(&format!("{title}Available")), "{title}");
    }
    case.has(&name, "EnvDiscoverySummary=True/EnvDiscoverySucceeded", "WARN Hugepages on node-1")
        .await;
    case.wait_for_ready(&function, "Ready", "").await;
    case.delete(&delivery).await;
    case.wait_for_ready(&function, "Unknown", "").await;
    let made = async |part: &str| {
        case.at(kinds::HELM_RELEASE, &format!("relay.{part}"))
            .await
            .unwrap()
            .metadata
            .resource_version
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    assert!(
        made("store").await < made("signalling").await
            && made("signalling").await < made("forwarder").await
    );

    let before = case.workloads().await;
    case.edit(&name, json!({"settings": {"mtu": 9000}})).await;
    case.is_ready(&name).await;
    let after = case.workloads().await;
    let changed: Vec<_> = after.iter().filter(|workload| !before.contains(workload)).collect();
    assert!(changed.len() == 1 && changed[0].starts_with("-forwarder 2"), "{changed:?}");
    assert_contains(
        &succeeded(case.run(
            "site-1",
            "kubectl get --raw /api/v1/namespaces/default/services/relay-forwarder:80/proxy/",
        )),
        &["\"offload\":false"],
    );

    // A later FAIL removes nothing and holds a change back, and what runs is still healed.
    case.label_clock("node-1", None).await;
    case.has(&name, "EnvDiscoverySummary=False/EnvDiscoveryFailed", "").await;
    case.is_ready(&name).await;
    case.edit(&name, json!({"settings": {"monitoring": false}})).await;
    case.has(&name, "Reconciled=False/Failed", "FAIL Clock").await;
    let near = |kind, name| ObjectRef::new(kind, "default", name);
    case.site.delete(&near(kinds::COMPONENT, "relay.store")).await.unwrap();
    case.edit(&near(kinds::COMPONENT, "relay.directory"), json!({"values": {"replicas": 3}})).await;
    until(&case.site, &near(kinds::COMPONENT, "relay.directory"), |found| {
        found.unwrap().generation() == 3 && found.unwrap().at("/spec/values/replicas").is_none()
    })
    .await;
    case.is_ready(&near(kinds::COMPONENT, "relay.store")).await;
    case.has(&name, "Available=True/Available", "held back").await;
    assert_eq!(case.workloads().await, after);
    case.site.delete(&near(kinds::DEPLOYMENT, "relay-monitor")).await.unwrap();
    case.edit(&near(kinds::DEPLOYMENT, "relay-store"), json!({"replicas": 0})).await;
    for workload in ["relay-monitor", "relay-store"] {
        let is_back = |deployment: &Object| {
            deployment.integer("/spec/replicas") == Some(1)
                && deployment.integer("/status/readyReplicas") == Some(1)
        };
        until(&case.site, &near(kinds::DEPLOYMENT, workload), |found| found.is_some_and(is_back))
            .await;
    }

    case.edit(&routes, json!({"names": {"categories": ["by-hand"]}})).await;
    case.edit(&name, json!({"version": "2.0.0", "settings": {"monitoring": true}, "discovery": {"haltOnFail": false}})).await;
    assert_eq!(case.is_ready(&name).await.text("/status/version"), Some("2.0.0"));
    case.has(&name, "EnvDiscoverySummary=False/EnvDiscoveryFailed", "haltOnFail is false").await;
    assert!(
        case.at(kinds::DEPLOYMENT, "relay-monitor").await.is_none()
            && case.at(kinds::COMPONENT, "relay.monitor").await.is_none()
    );
    let numbers = case.at(kinds::CONFIG_MAP, "numbers").await.unwrap();
    assert_eq!(numbers.text("/data/key"), Some("208930000000001 1000000 0.5"));
    let crd = case.site.get(&routes).await.unwrap().unwrap();
    assert_eq!(
        [crd.text("/spec/names/shortNames/0"), crd.text("/spec/names/categories/0")],
        [Some("rt"), Some("by-hand")]
    );

    let mut stranding = version(&product, "3.0.0");
    stranding["spec"]["crds"]["manifests"][0]["spec"]["versions"][0]["name"] = "v2".into();
    case.put(&stranding).await;
    case.edit(&name, json!({"version": "3.0.0", "discovery": {"enabled": false}})).await;
    case.has(
        &name,
        "Reconciled=False/Failed",
        "found that of 2.0.0; needs that of relay 3.0.0, which would strand objects stored as v1",
    )
    .await;
    case.has(&name, "EnvDiscoverySummary=False/EnvDiscoveryDisabled", "").await;

    // By default the CRDs and their objects stay, less the finalizers that nothing would serve.
    let kept = case.put(&route("relay.example", "relay")).await;
    case.site.delete(&name).await.unwrap();
    case.wait_for_deletion(&name).await;
    assert!(case.workloads().await.is_empty());
    case.delete(&function).await;
    assert_eq!(case.site.get(&kept).await.unwrap().unwrap().metadata.finalizers, None);

    // The older version takes the newer CRD as it is.
    case.put(&merged(
        instance,
        json!({"spec": {"fullCleanup": true, "discovery": {"enabled": false}}}),
    ))
    .await;
    case.is_ready(&name).await;
    assert_eq!(case.site.get(&routes).await.unwrap().unwrap().generation(), crd.generation());
    case.put(&route("relay.example", "relay")).await;
    case.site.delete(&name).await.unwrap();
    case.has(&name, "Reconciled=False/Waiting", "Route/relay/emergency to be finalized").await;
    assert_eq!(case.workloads().await.len(), 5);
    case.site.merge_patch(&kept, &json!({"metadata": {"finalizers": null}})).await.unwrap();
    case.wait_for_deletion(&name).await;
    assert!(case.site.get(&routes).await.unwrap().is_none() && case.workloads().await.is_empty());
    assert_eq!(
        case.site
            .get(&gateways)
            .await
            .unwrap()
            .unwrap()
            .annotation("gateway.networking.k8s.io/bundle-version"),
        Some("v1.2.1")
    );
}

#[tokio::test]
async fn a_fault_is_placed_and_a_tenants_namespace_can_be_deleted() {
    let case = Case::new("tenancy").await;
    let (mut product, instance) = case.example(|_| Vec::new()).await;
    let instance = merged(instance, json!({"spec": {"discovery": {"enabled": false}}}));
    product["spec"]["components"].as_array_mut().unwrap().truncate(1);
    let faulty = |number: &str, part: Value| {
        let mut changed = version(&product, number);
        changed["spec"]["components"][0] = merged(changed["spec"]["components"][0].take(), part);
        changed
    };
    let mut invalid = version(&product, "4.0.0");
    invalid["spec"]["crds"]["manifests"][0]["spec"]["scope"] = "Nowhere".into();
    for manifest in [
        &product,
        &faulty("2.0.0", json!({"dependsOn": ["store"]})),
        &faulty("3.0.0", json!({"enabled": "1 +"})),
        &invalid,
    ] {
        case.put(manifest).await;
    }
    for (spec, expected, words) in [
        (
            json!({"version": "9.0.0"}),
            "Accepted=False/Failed",
            "spec.version: the cluster has only 1.0.0, 2.0.0, 3.0.0, 4.0.0 of the product tenancy, and not 9.0.0; cannot fetch",
        ),
        (
            json!({"version": "2.0.0"}),
            "Accepted=False/Failed",
            "Product/tenancy-2.0.0: spec.components[0].dependsOn: it forms the cycle store -> store",
        ),
        (
            json!({"version": "3.0.0"}),
            "Accepted=False/Failed",
            "spec.components[0].enabled: it is not valid CEL",
        ),
        (
            json!({"settings": {"mtu": 12}}),
            "Accepted=False/Failed",
            "spec.settings.mtu: it is less than the minimum of 1280",
        ),
        (
            json!({"version": "4.0.0"}),
            "CRDInstallerAvailable=False/Failed",
            "routes.tenancy.example: found none; needs that of tenancy 4.0.0, which was refused",
        ),
    ] {
        let name = case.put(&merged(instance.clone(), json!({"spec": spec}))).await;
        let found = case.has(&name, expected, words).await;
        assert!(
            found
                .conditions()
                .iter()
                .all(|condition| condition.status != farside_api::ConditionStatus::Unknown),
            "{:?}",
            found.conditions()
        );
    }
    let trusted = case.put(&merged(instance.clone(), json!({"spec": {"fullCleanup": true}}))).await;
    case.is_ready(&trusted).await;
    let stray = case
        .put(&object(
            &kinds::COMPONENT,
            "stray",
            json!({"metadata": {"namespace": "tenancy"}, "spec": {}}),
        ))
        .await;
    case.has(&stray, "Accepted=False/Failed", "only a ProductInstance").await;

    let namespace = case.put(&object(&kinds::NAMESPACE, "lodger", json!({}))).await;
    let instance = merged(
        instance,
        json!({"metadata": {"namespace": "lodger"}, "spec": {"serviceAccountName": "installer"}}),
    );
    let lodger = case.put(&merged(instance.clone(), json!({"spec": {"fullCleanup": true}}))).await;
    case.has(&lodger, "Accepted=False/Failed", "does not trust").await;
    // One that never ran takes nothing with it.
    let served = case.put(&route("tenancy.example", "lodger")).await;
    case.site.delete(&lodger).await.unwrap();
    case.wait_for_deletion(&lodger).await;
    assert!(case.site.get(&served).await.unwrap().unwrap().metadata.finalizers.is_some());
    case.put(&version(&product, "5.0.0")).await;
    case.put(&merged(instance.clone(), json!({"spec": {"version": "5.0.0"}}))).await;
    case.has(
        &lodger,
        "CRDInstallerAvailable=False/Failed",
        "upgrading the CRD routes.tenancy.example reaches beyond",
    )
    .await;
    succeeded(case.run("site-1", "kubectl -n lodger create rolebinding installer --clusterrole admin --serviceaccount lodger:installer"));
    case.put(&instance).await;
    case.is_ready(&lodger).await;

    // One instance's cleanup spares the other's objects, and their CRD.
    let route_name = case.put(&route("tenancy.example", "default")).await;
    let others = case.put(&route("tenancy.example", "lodger")).await;
    case.site.merge_patch(&route_name, &json!({"metadata": {"finalizers": null}})).await.unwrap();
    case.site.delete(&trusted).await.unwrap();
    case.wait_for_deletion(&trusted).await;
    assert!(case.site.get(&route_name).await.unwrap().is_none());
    assert!(!case.site.get(&others).await.unwrap().unwrap().is_deleting());
    case.site.delete(&namespace).await.unwrap();
    case.wait_for_deletion(&namespace).await;
    assert_contains(
        &failed(
            case.run("site-1", "kubectl -n farside-system get configmap product.lodger.tenancy"),
        ),
        &["not found"],
    );
}
