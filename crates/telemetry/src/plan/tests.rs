use farside_cluster::FileReader;
use futures::FutureExt;

use super::*;

const BASE: &str = "
Cluster c: {image: i}
TargetProfile p: {}
Target a: {address: 'a:1', profile: p}
Subscription s: {paths: [/x], mode: STREAM/SAMPLE, sampleInterval: 10s}
Output o: {type: file}
Pipeline one: {clusterRef: c, enabled: true, targetRefs: [a], subscriptionRefs: [s], outputs: {outputRefs: [o]}}
";

/// Each line is `Kind name: spec`, and is merged over the base's of that name.
fn objects(more: &str) -> Vec<Object> {
    let read = |text: &str| farside_manifest::parse_document(text.as_bytes()).unwrap();
    let mut all = read(BASE);
    let lines: Vec<_> = more.lines().map(str::trim).collect();
    farside_manifest::merge_values(&mut all, read(&lines.join("\n")));
    let object = |(name, spec): (&String, &Value)| {
        let (kind, name) = name.split_once(' ').unwrap();
        let is_core = ["Secret", "Service"].contains(&kind);
        let version = if is_core { "v1" } else { "operator.gnmic.dev/v1alpha1" };
        let field = if kind == "Secret" { "stringData" } else { "spec" };
        Object::from_value(json!({"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": {"is": kind}}, field: spec})).unwrap()
    };
    all.as_object().unwrap().iter().map(object).collect()
}

fn plan(more: &str) -> Plan {
    let all = objects(more);
    let cluster = all[0].clone();
    let files = FileReader::from_iter(all);
    let names = ClusterNames::new(&cluster, "cluster.local");
    Plan::new(&files, &names, &cluster.spec().unwrap()).now_or_never().unwrap().unwrap()
}

fn pipeline(name: &str, more: &str) -> String {
    format!("Pipeline {name}: {{clusterRef: c, enabled: true, subscriptionRefs: [s], {more}}}\n")
}

#[test]
fn pipelines_share_a_target_and_nothing_else() {
    let two = pipeline(
        "two",
        "targetSelectors: [{}, {matchLabels: {is: Target}}], outputs: {outputRefs: [o], processorRefs: [z, z], processorSelectors: [{matchLabels: {is: Processor}}]}",
    );
    let none = pipeline("none", "targetSelectors: [{}], outputs: {outputRefs: [o]}");
    let others = "Processor z: {type: event-drop}\nProcessor y: {type: event-jq, config: {a: {b: 1}}}\nPipeline off: {clusterRef: c, targetRefs: [a]}";
    let plan = plan(&(two + &none + others));
    let target = json!({"name": "default/a", "address": "a:1", "timeout": 10_000_000_000u64, "retry-timer": 2_000_000_000, "encoding": "JSON", "insecure": true, "subscriptions": ["default/one/s", "default/two/s"]});
    assert_eq!(json!(plan.targets), json!({"default/a": target}));
    let subscription = json!({"name": "default/two/s", "paths": ["/x"], "mode": "STREAM", "stream-mode": "SAMPLE", "sample-interval": 10_000_000_000u64, "outputs": ["default/two/o"]});
    assert_eq!(plan.shared.subscriptions["default/two/s"], subscription);
    assert_eq!(
        plan.shared.outputs["default/two/o"],
        json!({"type": "file", "event-processors": ["default/two/z", "default/two/z", "default/two/y"]})
    );
    assert_eq!(plan.shared.processors["default/two/y"], json!({"event-jq": {"a": {"b": 1}}}));
    assert_eq!(Vec::from_iter(plan.pipelines.keys()), ["none", "one", "two"]);
}

#[test]
fn a_missing_object_is_reported_and_affects_only_what_uses_it() {
    let check = |two: &str, more: &str, expected: &str| {
        let plan = plan(&(pipeline("two", two) + more));
        let problems = &plan.pipelines["two"].problems;
        assert!(problems[0].contains(expected), "{problems:?}");
        assert!(plan.pipelines["one"].problems.is_empty());
        let subscriptions = plan.targets.values().map(|target| &target["subscriptions"]);
        assert_eq!(Vec::from_iter(subscriptions), [&json!(["default/one/s"])]);
        assert!(plan.shared.processors.is_empty());
        assert!(plan.shared.subscriptions.values().all(|entry| entry["outputs"][0].is_string()));
    };
    let target_b = "targetRefs: [b], outputs: {outputRefs: [o]}";
    check(target_b, "", "Target/b does not exist");
    check(target_b, "Target b: {address: 'b:1', profile: p, port: 1}", "a Target has no spec.port");
    let more = "Target b: {address: 'b:1', profile: q}";
    check(target_b, more, "Target/b: TargetProfile/q does not exist");
    let more = format!("{more}\nTargetProfile q: {{credentialsRef: k}}");
    check(target_b, &more, "Secret/k, of TargetProfile/q, does not exist");
    check(target_b, &(more + "\nSecret k: {pass: x}"), "has no username");

    let output = |refs: &str| format!("targetRefs: [a], outputs: {{outputRefs: {refs}}}");
    check(&output("[o], processorRefs: [gone]"), "", "Processor/gone does not exist");
    check(&output("[gone]"), "", "Output/gone does not exist");
    let more = "Output bus: {type: nats, serviceRef: {name: bus}}";
    check(&output("[bus]"), more, "Service/default/bus does not exist");
    check(&output("[bus]"), "Output bus: {type: nats, config: 7}", "must be a map");

    let two = output("[gone]") + ", subscriptionSelectors: [{matchLabels: {is: Subscription}}]";
    let more = "Subscription both: {mode: STREAM, streamSubscriptions: [part]}\nSubscription part: {paths: [/y], qos: 8}";
    check(&two, more, "a stream has one qos");
    let two = "tunnelTargetPolicyRefs: [t], outputs: {outputRefs: [o]}";
    check(two, "TunnelTargetPolicy t: {profile: p}", "has no spec.grpcTunnel");
    // With no subscription of its own, gnmic would give it those of every other Pipeline.
    assert!(plan("Pipeline one: {subscriptionRefs: [gone]}").targets.is_empty());
}

#[test]
fn every_field_reaches_the_configuration() {
    let check = |more: &str, section: &str, pointer: &str, expected: Value| {
        let body = json!(plan(more).pod_config(["default/a"].into_iter()));
        let entry = body[section].as_object().unwrap().values().next();
        let found = entry.and_then(|entry| entry.pointer(pointer));
        assert_eq!(found, Some(&expected), "{more}: {body}");
    };
    let pings = "TargetProfile p: {tcpKeepAlive: 1s, grpcKeepAlive: {time: 2s, timeout: 3s, permitWithoutStream: true}}";
    let client_tls = "Cluster c: {clientTLS: {issuerRef: i}}";
    for (more, pointer, expected) in [
        (pings, "/tcp-keepalive", json!(1_000_000_000)),
        (pings, "/grpc-keepalive/permit-without-stream", json!(true)),
        ("TargetProfile p: {tls: {serverName: r}}", "/tls-server-name", json!("r")),
        ("TargetProfile p: {tls: {}}", "/skip-verify", json!(true)),
        (client_tls, "/tls-cert", json!("/etc/gnmic/client-tls/tls.crt")),
        ("Cluster c: {clientTLS: {issuerRef: i, bundleRef: b}}", "/skip-verify", json!(false)),
        ("TargetProfile p: {proxy: 'socks5://p:1'}", "/proxy", json!("socks5://p:1")),
        ("TargetProfile p: {gzipCompression: true}", "/gzip", json!(true)),
        ("TargetProfile p: {labels: {site: a}}", "/event-tags/site", json!("a")),
    ] {
        check(more, "targets", pointer, expected);
    }
    let labels = "Pipeline one: {labels: {team: core}}";
    check(labels, "processors", "/event-add-tag/add/team", json!("core"));
    check(labels, "outputs", "/event-processors/0", json!("default/one/_labels"));

    let stream = "Subscription s: {streamSubscriptions: [t]}\nSubscription t: {paths: [/y], mode: STREAM/ON_CHANGE}";
    let part = json!({"name": "t", "paths": ["/y"], "stream-mode": "ON_CHANGE"});
    check(stream, "subscriptions", "/stream-subscriptions/1", part);
    let stream = "Subscription s: {paths: [/x], encoding: PROTO, streamSubscriptions: [t]}\nSubscription t: {prefix: 'o:/p/', paths: [w, 'q:/z[a=b:/c]'], encoding: PROTO}";
    let parts = json!([{"name": "default/one/s", "paths": ["/x"], "sample-interval": 10_000_000_000u64, "stream-mode": "SAMPLE"}, {"name": "t", "paths": ["o:/p/w", "q:/p/z[a=b:/c]"]}]);
    check(stream, "subscriptions", "/stream-subscriptions", parts);
    let history = "Subscription s: {history: {start: '2026-01-01T00:00:00Z'}}";
    check(history, "subscriptions", "/history", json!({"start": "2026-01-01T00:00:00Z"}));

    check(
        "Output o: {type: kafka, config: {sasl: {user: u}}}",
        "outputs",
        "/sasl/user",
        json!("u"),
    );
    let service = "Service db: {ports: [{name: a, port: 1}, {name: b, port: 2}]}";
    let output = |spec: &str| format!("{service}\nOutput o: {spec}");
    let influx =
        output("{type: influxdb, config: {tls: {}}, serviceRef: {name: db, port: b, url: v}}");
    check(&influx, "outputs", "/url", json!("https://db.default.svc.cluster.local:2/v"));
    let nats = output("{type: nats, serviceSelector: {matchLabels: {is: Service}}}");
    check(&nats, "outputs", "/address", json!("nats://db.default.svc.cluster.local:1"));

    let input =
        "Input i: {type: nats, config: {tls: {a: b}}}\nPipeline one: {inputs: {inputRefs: [i]}}";
    let entry = json!({"type": "nats", "tls": {"a": "b"}, "outputs": ["default/one/o"]});
    check(input, "inputs", "", entry);
    let tunnel = "Cluster c: {grpcTunnel: {port: 1}}\nTunnelTargetPolicy t: {profile: p, match: {type: x, id: z}}\nPipeline one: {tunnelTargetPolicyRefs: [t]}";
    check(tunnel, "tunnel-target-matches", "/config/subscriptions", json!(["default/one/s"]));
}

#[test]
fn a_scraped_output_and_its_service_agree() {
    let long = "x".repeat(70);
    let pipelines = [
        ("pipeline1", "prom-output1"),
        ("a-b", "c"),
        ("a", "b-c"),
        (&long, "c"),
        ("own", "fixed"),
        ("own2", "fixed"),
    ];
    let mut text = String::new();
    for (name, output) in pipelines {
        text += &pipeline(name, &format!("targetRefs: [a], outputs: {{outputRefs: [{output}]}}"));
    }
    for name in ["prom-output1", "c", "b-c"] {
        text += &format!("Output {name}: {{type: prometheus}}\n");
    }
    text += "Output fixed: {type: prometheus, config: {listen: ':9999', path: /m}, service: {type: NodePort, annotations: {prometheus.io/port: '1'}}}";
    let plan = plan(&text);
    let by_name = |service: &Service| (service.metadata.name.clone().unwrap(), json!(service));
    let services: BTreeMap<_, _> = plan.services.iter().map(by_name).collect();
    assert_eq!(services.len(), 5, "{:?}", services.keys());
    services.keys().for_each(|name| assert!(farside_api::is_dns_label(name), "{name}"));
    for (name, key, port) in [
        ("gnmic-c-prom-pipeline1-prom-output1", "default/pipeline1/prom-output1", 10088),
        ("gnmic-c-prom-own-fixed", "default/own/fixed", 9999),
    ] {
        assert_eq!(plan.shared.outputs[key]["listen"], format!(":{port}"));
        assert_eq!(services[name]["spec"]["ports"][0]["port"], port);
        let annotations = &services[name]["metadata"]["annotations"];
        assert_eq!(annotations["prometheus.io/port"], port.to_string());
    }
    let problem = &plan.pipelines["own2"].problems[0];
    assert!(problem.contains("default/own/fixed listens on 9999 already"));
}
