//! Clusters of real pods, run by the operator's own pod.

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::{Kind, Object, ObjectRef, gnmic, kinds};
use farside_node::{Authority, Identity};
use farside_sandbox::BUSYBOX_IMAGE;
use serde_json::{Value, json};

use crate::apps::assert_contains;
use crate::harness::{Case, eventually, logged, succeeded, until};
use crate::manifests::{definition, merged};
use crate::telemetry::{IMAGE, resources, yaml};

const PARTS: &str = "
    Subscription s: {paths: [/system/gnmi/state], mode: STREAM/SAMPLE, sampleInterval: 200ms}
    Output page: {type: prometheus, config: {listen: ':9804'}}
    Pipeline main: {clusterRef: c, enabled: true, targetSelectors: [{matchExpressions: [{key: idle, operator: DoesNotExist}]}], subscriptionRefs: [s], outputs: {outputRefs: [page]}}
";

fn targets(host: &str, count: u16) -> String {
    (0..count)
        .map(|at| format!("Target r{at}: {{address: '{host}:{}', profile: p}}\n", 57400 + at))
        .collect()
}

impl Case {
    async fn grace_period_end(&self) -> Object {
        self.has(&self.at_site(gnmic::CLUSTER, "c"), "Ready=True/ClusterReady", "").await
    }

    async fn pipeline_is(&self, name: &str, expected: &str, words: &str) -> Object {
        self.has(&self.at_site(gnmic::PIPELINE, name), expected, words).await
    }

    async fn uid(&self, pod: &str) -> String {
        self.ready_pod(pod).await.uid().into()
    }

    async fn is_replaced(&self, pod: &str, uid: &str) {
        until(&self.site, &self.at_site(kinds::POD, pod), |found| {
            found.is_some_and(|pod| pod.uid() != uid)
        })
        .await;
    }

    async fn target_fails(&self, name: &str, words: &str) {
        let says = |target: &Object| {
            target
                .text("/status/clusterStates/c/failedReason")
                .is_some_and(|why| why.contains(words))
        };
        let found =
            until(&self.site, &self.at_site(gnmic::TARGET, name), |found| found.is_some_and(says))
                .await;
        assert_eq!(found.text("/status/connectionState"), Some("DEGRADED"));
    }
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn statuses_follow_whatever_a_pipeline_uses() {
    let case = Case::new("statuses").await;
    case.declare_all(PARTS).await;
    case.pipeline_is("main", "Ready=False/ClusterNotFound", "Cluster/c").await;
    case.declare_all("Cluster c: {image: IMAGE}\nTargetProfile p: {credentialsRef: login}").await;
    case.declare_all(&targets(&case.routers(2, "--password right-horse", None).await, 2)).await;
    case.pipeline_is("main", "ResourcesResolved=False/ResourcesMissing", "login").await;
    case.declare_all("Secret login: {username: u, password: wrong-horse}").await;
    case.target_fails("r0", "Unauthenticated").await;
    let silent = case.pipeline_is("main", "Ready=False/TargetsFailed", "Unauthenticated").await;
    assert_eq!(silent.text("/status/status"), Some("Error"));
    let status = || succeeded(case.run("site-1", "farside telemetry status -n statuses"));
    assert_contains(&status(), &["gnmic-c-0", "r0", "the login is wrong"]);
    case.declare_all("Secret login: {username: u, password: right-horse}").await;
    case.loads_are(&[2]).await;
    let main = case.pipeline_is("main", "Ready=True/PipelineReady", "").await;
    assert_eq!(
        (main.text("/status/status"), main.integer("/status/targetsCount")),
        (Some("Active"), Some(2))
    );
    let service = case.fetch(kinds::SERVICE, "gnmic-c-prom-main-page").await;
    assert_eq!(
        (service.annotation("prometheus.io/port"), service.integer("/spec/ports/0/port")),
        (Some("9804"), Some(9804))
    );

    case.declare_all(
        "Output bus: {type: kafka, serviceRef: {name: broker}}
        Output log: {type: file}
        TunnelTargetPolicy any: {profile: p}
        Pipeline more: {clusterRef: c, enabled: true, targetRefs: [r0], subscriptionRefs: [s], outputs: {outputRefs: [bus]}}
        Pipeline dial: {clusterRef: c, enabled: true, tunnelTargetPolicyRefs: [any], subscriptionRefs: [s], outputs: {outputRefs: [log]}}",
    )
    .await;
    case.pipeline_is("more", "Ready=False/PipelineIncomplete", "broker does not exist").await;
    case.pipeline_is("dial", "Ready=False/ClusterMissingTunnel", "grpcTunnel").await;
    case.declare_all("Service broker: {ports: [{port: 9092}]}").await;
    case.pipeline_is("more", "Ready=False/CollectorFailed", "cannot write to Kafka").await;
    case.pipeline_is("main", "Ready=True/PipelineReady", "").await;
    eventually("each router has had two connections", async || {
        let is_two =
            |line: &&str| line.starts_with("system_gnmi_state_connections") && line.ends_with(" 2");
        case.ask_pod("gnmic-c-0:9804/proxy/metrics").lines().filter(is_two).count() == 2
    })
    .await;

    // Someone else empties the pod, and it is told again.
    std::fs::write(case.file("body"), "{}").unwrap();
    succeeded(case.run("site-1", "kubectl create -f statuses-body --raw /api/v1/namespaces/statuses/pods/gnmic-c-0:7890/proxy/api/v1/config/apply"));
    eventually("it has them again", async || {
        case.ask_pod("gnmic-c-0:7890/proxy/api/v1/targets").contains("statuses/r1")
    })
    .await;
    case.edit(
        &case.at_site(gnmic::TARGET_PROFILE, "p"),
        json!({"tls": {"cipherSuites": ["TLS_ROT13"]}}),
    )
    .await;
    case.pipeline_is("main", "Ready=False/CollectorFailed", "cipher-suites").await;
    case.edit(&case.at_site(gnmic::TARGET_PROFILE, "p"), json!({"tls": null})).await;

    let cluster = case.at_site(gnmic::CLUSTER, "c");
    case.edit(&cluster, json!({"targetDistribution": {"podCapacity": 1}})).await;
    let full = case.has(&cluster, "CapacityExhausted=True/InsufficientCapacity", "1 targets").await;
    assert_eq!(full.integer("/status/unassignedTargets"), Some(1));
    case.site
        .merge_patch(
            &case.at_site(gnmic::TARGET, "r1"),
            &json!({"metadata": {"labels": {"idle": "yes"}}}),
        )
        .await
        .unwrap();
    case.has(&cluster, "CapacityExhausted=False/SufficientCapacity", "").await;
    eventually("r1 is let go", async || status().contains("No collector has statuses/r1")).await;

    // The bootstrap file changes, so the pod is made again.
    let uid = case.uid("gnmic-c-0").await;
    case.edit(&cluster, json!({"grpcTunnel": {"port": 57401, "service": {"type": "ClusterIP"}}}))
        .await;
    case.is_replaced("gnmic-c-0", &uid).await;
    let tunnel = case.fetch(kinds::SERVICE, "gnmic-c-grpc-tunnel").await;
    let server = format!("{}:57401", tunnel.text("/spec/clusterIP").unwrap());
    let container = json!({"name": "main", "image": IMAGE, "args": ["telemetry", "router", "--password=right-horse", "--dial-in", server]});
    case.declare_all(&format!("Pod device: {}", json!({"containers": [container]}))).await;
    eventually("the device is collected", async || {
        let log = case.run("site-1", "kubectl logs -n statuses gnmic-c-0").stdout;
        String::from_utf8_lossy(&log).contains(r#""source": "router-1""#)
    })
    .await;
    case.pipeline_is("dial", "Ready=True/PipelineReady", "").await;
    case.edit(&case.at_site(gnmic::PIPELINE, "main"), json!({"enabled": null})).await;
    case.pipeline_is("main", "Ready=False/PipelineDisabled", "").await;
    case.wait_for_deletion(&service.object_ref()).await;

    let shown = [
        "get clusters.operator.gnmic.dev,pipelines,targets,statefulsets,configmaps -n statuses -o json",
        "logs -n statuses gnmic-c-0",
        "logs -n farside-system deploy/farside-operator",
    ];
    for line in shown {
        assert!(
            !succeeded(case.run("site-1", &format!("kubectl {line}"))).contains("horse"),
            "{line}"
        );
    }
    case.clear_telemetry().await;
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn tls_comes_from_a_secret_or_from_cert_manager() {
    let case = Case::alone("certified").await;
    let folder = case.file("files");
    let cluster = case.at_site(gnmic::CLUSTER, "c");
    let authority = Authority::open(&folder, "ca").unwrap();
    let read = |name: &str| std::fs::read_to_string(folder.join("pki").join(name)).unwrap();
    let issue = async |name: &str, hosts: Vec<String>| {
        authority.issue(name, Identity::user(name), hosts).unwrap();
        let data = json!({"tls.crt": read(&format!("{name}.crt")), "tls.key": read(&format!("{name}.key")), "ca.crt": read("ca.crt")});
        case.declare_all(&format!("Secret {name}: {data}")).await;
    };
    issue("router", vec!["router.test".into()]).await;
    case.declare_all(&format!("{PARTS}
        Cluster c: {{image: IMAGE, api: {{tls: {{issuerRef: ca}}}}, clientTLS: {{issuerRef: ca, bundleRef: trust}}, env: [{{name: A, value: '1'}}]}}
        TargetProfile p: {{tls: {{serverName: router.test}}}}
        ConfigMap trust: {}", json!({"ca.crt": read("ca.crt")})))
    .await;
    case.has(&cluster, "CertificatesReady=False/CertificatesPending", "no Issuer ca").await;
    case.declare_all(&format!(
        "Secret ca: {}",
        json!({"tls.crt": read("ca.crt"), "tls.key": read("ca.key")})
    ))
    .await;
    case.declare_all(&targets(&case.routers(2, "", Some("router")).await, 2)).await;
    case.loads_are(&[2]).await;
    for scheme in ["http", "https"] {
        assert_eq!(case.ask_pod(&format!("{scheme}:gnmic-c-0:7890/proxy/api/v1/healthz")), "");
    }

    let uid = case.uid("gnmic-c-0").await;
    succeeded(
        case.run("site-1", "kubectl -n certified scale clusters.operator.gnmic.dev/c --replicas 2"),
    );
    case.loads_are(&[1, 1]).await;
    assert_eq!(case.grace_period_end().await.integer("/status/readyReplicas"), Some(2));
    assert_eq!(case.uid("gnmic-c-0").await, uid);
    case.edit(&cluster, json!({"replicas": 1, "env": [{"name": "A", "value": "2"}]})).await;
    case.is_replaced("gnmic-c-0", &uid).await;
    case.wait_for_deletion(&case.at_site(kinds::SECRET, "gnmic-c-1-tls")).await;
    case.loads_are(&[2]).await;

    // With another CA, the pod is made again and is reached.
    let uid = case.uid("gnmic-c-0").await;
    Authority::open(&folder, "next").unwrap();
    case.declare_all(&format!(
        "Secret next: {}",
        json!({"tls.crt": read("next.crt"), "tls.key": read("next.key")})
    ))
    .await;
    case.edit(&cluster, json!({"api": {"tls": {"issuerRef": "next"}}})).await;
    case.is_replaced("gnmic-c-0", &uid).await;
    case.ready_pod("gnmic-c-0").await;
    case.grace_period_end().await;

    // This test plays cert-manager. A new certificate makes a new pod.
    let uid = case.uid("gnmic-c-0").await;
    let mut crds = Vec::new();
    for kind in ["Certificate", "Issuer"] {
        crds.push(case.put(&definition("cert-manager.io", kind).parse().unwrap()).await);
    }
    let issuer = resources(case.name, "Issuer ca: {ca: {secretName: ca}}").remove(0);
    eventually("Issuers are served", async || case.site.apply("test", &issuer).await.is_ok()).await;
    case.edit(&cluster, json!({"api": {"tls": {"issuerRef": "ca"}}})).await;
    for name in ["gnmic-c-client-tls", "gnmic-c-0-tls"] {
        let asked = until(
            &case.site,
            &case.at_site(Kind::new("cert-manager.io/v1", "Certificate"), name),
            |found| found.is_some(),
        )
        .await;
        assert_eq!(
            (asked.text("/spec/secretName"), asked.text("/spec/issuerRef/name")),
            (Some(name), Some("ca"))
        );
        authority
            .issue(
                name,
                Identity::user(name),
                serde_json::from_value(asked.body["spec"]["dnsNames"].clone()).unwrap(),
            )
            .unwrap();
        let data: Value = ["crt", "key"]
            .into_iter()
            .map(|part| {
                (format!("tls.{part}"), BASE64_STANDARD.encode(read(&format!("{name}.{part}"))))
            })
            .collect();
        case.site
            .merge_patch(&case.at_site(kinds::SECRET, name), &json!({"data": data}))
            .await
            .unwrap();
    }
    case.is_replaced("gnmic-c-0", &uid).await;
    case.ready_pod("gnmic-c-0").await;
    case.grace_period_end().await;
    case.loads_are(&[2]).await;
    case.clear_telemetry().await;
    for crd in crds {
        case.site.delete(&crd).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn a_takeover_from_upstream_keeps_pods_owners_and_connections() {
    let case = Case::alone("takeover").await;
    let put = async |lines: &str, metadata: Value| {
        for manifest in resources(case.name, lines) {
            case.put(&merged(manifest, json!({"metadata": metadata}))).await;
        }
    };
    let stand_in = format!(
        "Pod upstream: {{terminationGracePeriodSeconds: 0, containers: [{{name: main, image: '{BUSYBOX_IMAGE}'}}]}}"
    );
    put(&stand_in, json!({"labels": {"app.kubernetes.io/name": "gnmic-operator"}})).await;
    let _log = case.start(
        "site-1",
        "kubectl -n farside-system logs -f deploy/farside-operator",
        &case.file("command.log"),
    );
    logged(&case.file("command.log"), "telemetry is left to it").await;

    // What gNMIc's operator would have made, and told its pods.
    let host = case.routers(4, "", None).await;
    case.declare_all(&format!(
        "{PARTS}\nCluster c: {{image: IMAGE, replicas: 2, api: {{gnmiPort: 9393}}}}\nTargetProfile p: {{}}\n{}",
        targets(&host, 4)
    ))
    .await;
    let labels = yaml(
        "{app.kubernetes.io/name: gnmic, app.kubernetes.io/managed-by: gnmic-operator, operator.gnmic.dev/cluster: c}",
    );
    let container = json!({
        "name": "gnmic", "image": IMAGE, "command": ["/app/gnmic", "collector", "--config", "/etc/gnmic/config.yaml"], "ports": [{"name": "rest", "containerPort": 7890}],
        "volumeMounts": [{"name": "config", "mountPath": "/etc/gnmic/config.yaml", "subPath": "config.yaml"}],
    });
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container], "volumes": [{"name": "config", "configMap": {"name": "gnmic-c-config"}}]}});
    let file = json!({"config.yaml": "log: true\napi-server: {address: ':7890', enable-metrics: true, tls: null}"});
    let made = format!("ConfigMap gnmic-c-config: {file}
        Service gnmic-c: {{clusterIP: None, selector: {{operator.gnmic.dev/cluster: c}}, ports: [{{name: rest, port: 7890}}]}}
        StatefulSet gnmic-c: {{replicas: 2, serviceName: gnmic-c, selector: {{matchLabels: {{operator.gnmic.dev/cluster: c}}}}, template: {template}}}");
    put(&made, json!({"labels": labels, "ownerReferences": case.fetch(gnmic::CLUSTER, "c").await.owner_references()})).await;
    let mut uids = Vec::new();
    for (pod, held) in [("gnmic-c-0", [0, 3]), ("gnmic-c-1", [1, 2])] {
        uids.push(case.uid(pod).await);
        let mut config =
            json!({"subscriptions": {"takeover/main/s": {"paths": ["/system/gnmi/state"]}}});
        for at in held {
            let key = format!("takeover/r{at}");
            config["targets"][&key] = json!({"name": key, "address": format!("{host}:{}", 57400 + at), "timeout": 10_000_000_000u64, "retry-timer": 2_000_000_000, "encoding": "JSON", "insecure": true});
            let status = json!({"status": {"clusters": 1, "clusterStates": {"c": {"pod": pod}}}});
            case.site
                .merge_patch_status(&case.at_site(gnmic::TARGET, &format!("r{at}")), &status)
                .await
                .unwrap();
        }
        std::fs::write(case.file("body"), config.to_string()).unwrap();
        let push = format!(
            "kubectl create -f takeover-body --raw /api/v1/namespaces/takeover/pods/{pod}:7890/proxy/api/v1/config/apply"
        );
        eventually("the pod takes it", async || case.run("site-1", &push).status.success()).await;
    }
    assert!(case.fetch(gnmic::CLUSTER, "c").await.body["status"].is_null());

    case.site.delete(&ObjectRef::new(kinds::POD, case.name, "upstream")).await.unwrap();
    case.grace_period_end().await;
    let owners = case.loads_are(&[2, 2]).await;
    assert_eq!(
        Vec::from_iter(owners.values()),
        ["gnmic-c-0", "gnmic-c-1", "gnmic-c-1", "gnmic-c-0"]
    );
    for (pod, uid) in ["gnmic-c-0", "gnmic-c-1"].into_iter().zip(uids) {
        let mut counts = Vec::new();
        eventually("its routers are scraped", async || {
            let page = case.ask_pod(&format!("{pod}:9804/proxy/metrics"));
            counts = page
                .lines()
                .filter(|line| line.starts_with("system_gnmi_state_connections"))
                .map(String::from)
                .collect();
            counts.len() == 2
        })
        .await;
        assert!(counts.iter().all(|line| line.ends_with(" 1")), "{counts:?}");
        assert_eq!(case.uid(pod).await, uid);
    }
    assert_eq!(case.fetch(kinds::STATEFUL_SET, "gnmic-c").await.generation(), 1);
    case.clear_telemetry().await;
}
