use farside_cluster::Files;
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
    farside_manifest::merge_values(
        &mut all,
        read(&more.lines().map(str::trim).collect::<Vec<_>>().join("\n")),
    );
    let object = |(name, spec): (&String, &Value)| {
        let (kind, name) = name.split_once(' ').unwrap();
        let version = if ["Secret", "Service"].contains(&kind) {
            "v1"
        } else {
            "operator.gnmic.dev/v1alpha1"
        };
        let field = if kind == "Secret" { "stringData" } else { "spec" };
        Object::from_value(json!({"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": {"is": kind}}, field: spec})).unwrap()
    };
    all.as_object().unwrap().iter().map(object).collect()
}

fn plan(more: &str) -> Plan {
    let all = objects(more);
    let (cluster, files) = (all[0].clone(), Files::from_iter(all));
    Plan::new(&files, &Names::of(&cluster, "cluster.local"), &cluster.spec().unwrap())
        .now_or_never()
        .unwrap()
        .unwrap()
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
    let plan = plan(
        &(two
            + &none
            + "Processor z: {type: event-drop}\nProcessor y: {type: event-jq, config: {a: {b: 1}}}\nPipeline off: {clusterRef: c, targetRefs: [a]}"),
    );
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
fn what_is_missing_is_named_and_spoils_only_what_uses_it() {
    let usual = "targetRefs: [b], outputs: {outputRefs: [o]}";
    for (two, more, words) in [
        (usual, "", "Target/b does not exist"),
        (
            usual,
            "Target b: {address: 'b:1', profile: q}",
            "Target/b: TargetProfile/q does not exist",
        ),
        (
            usual,
            "Target b: {address: 'b:1', profile: q}\nTargetProfile q: {credentialsRef: k}",
            "Secret/k, of TargetProfile/q, does not exist",
        ),
        (
            usual,
            "Target b: {address: 'b:1', profile: q}\nTargetProfile q: {credentialsRef: k}\nSecret k: {pass: x}",
            "has no username",
        ),
        (usual, "Target b: {address: 'b:1', profile: p, port: 1}", "a Target has no spec.port"),
        (
            "targetRefs: [a], outputs: {outputRefs: [o], processorRefs: [gone]}",
            "",
            "Processor/gone does not exist",
        ),
        (
            "targetRefs: [a], outputs: {outputRefs: [gone]}, subscriptionSelectors: [{matchLabels: {is: Subscription}}]",
            "Subscription both: {mode: STREAM, streamSubscriptions: [part]}\nSubscription part: {paths: [/y], qos: 8}",
            "a stream has one qos",
        ),
        ("targetRefs: [a], outputs: {outputRefs: [gone]}", "", "Output/gone does not exist"),
        (
            "targetRefs: [a], outputs: {outputRefs: [bus]}",
            "Output bus: {type: nats, serviceRef: {name: bus}}",
            "Service/default/bus does not exist",
        ),
        (
            "targetRefs: [a], outputs: {outputRefs: [bus]}",
            "Output bus: {type: nats, config: 7}",
            "must be a map",
        ),
        (
            "tunnelTargetPolicyRefs: [t], outputs: {outputRefs: [o]}",
            "TunnelTargetPolicy t: {profile: p}",
            "has no spec.grpcTunnel",
        ),
    ] {
        let plan = plan(&(pipeline("two", two) + more));
        let problems = &plan.pipelines["two"].problems;
        assert!(problems[0].contains(words), "{problems:?}");
        assert!(plan.pipelines["one"].problems.is_empty());
        assert_eq!(
            plan.targets.values().map(|own| &own["subscriptions"]).collect::<Vec<_>>(),
            [&json!(["default/one/s"])]
        );
        assert!(
            plan.shared.processors.is_empty()
                && plan.shared.subscriptions.values().all(|own| own["outputs"][0].is_string())
        );
    }
    // With no subscription of its own, gnmic would give it those of every other Pipeline.
    assert!(plan("Pipeline one: {subscriptionRefs: [gone]}").targets.is_empty());
}

#[test]
fn no_field_is_lost_on_the_way() {
    let pings = "TargetProfile p: {tcpKeepAlive: 1s, grpcKeepAlive: {time: 2s, timeout: 3s, permitWithoutStream: true}}";
    let tunnel = "Cluster c: {grpcTunnel: {port: 1}}\nTunnelTargetPolicy t: {profile: p, match: {type: x, id: z}}\nPipeline one: {tunnelTargetPolicyRefs: [t]}";
    let labels = "Pipeline one: {labels: {team: core}}";
    let service = "Service db: {ports: [{name: a, port: 1}, {name: b, port: 2}]}\n";
    for (more, section, pointer, expected) in [
        (pings, "targets", "/tcp-keepalive", json!(1_000_000_000)),
        (pings, "targets", "/grpc-keepalive/permit-without-stream", json!(true)),
        ("TargetProfile p: {tls: {serverName: r}}", "targets", "/tls-server-name", json!("r")),
        ("TargetProfile p: {tls: {}}", "targets", "/skip-verify", json!(true)),
        (
            "Cluster c: {clientTLS: {issuerRef: i}}",
            "targets",
            "/tls-cert",
            json!("/etc/gnmic/client-tls/tls.crt"),
        ),
        (
            "Cluster c: {clientTLS: {issuerRef: i, bundleRef: b}}",
            "targets",
            "/skip-verify",
            json!(false),
        ),
        ("TargetProfile p: {proxy: 'socks5://p:1'}", "targets", "/proxy", json!("socks5://p:1")),
        ("TargetProfile p: {gzipCompression: true}", "targets", "/gzip", json!(true)),
        ("TargetProfile p: {labels: {site: a}}", "targets", "/event-tags/site", json!("a")),
        (labels, "processors", "/event-add-tag/add/team", json!("core")),
        (labels, "outputs", "/event-processors/0", json!("default/one/_labels")),
        (
            "Subscription s: {streamSubscriptions: [t]}\nSubscription t: {paths: [/y], mode: STREAM/ON_CHANGE}",
            "subscriptions",
            "/stream-subscriptions/1",
            json!({"name": "t", "paths": ["/y"], "stream-mode": "ON_CHANGE"}),
        ),
        (
            "Subscription s: {paths: [/x], encoding: PROTO, streamSubscriptions: [t]}\nSubscription t: {prefix: 'o:/p/', paths: [w, 'q:/z[a=b:/c]'], encoding: PROTO}",
            "subscriptions",
            "/stream-subscriptions",
            json!([{"name": "default/one/s", "paths": ["/x"], "sample-interval": 10_000_000_000u64, "stream-mode": "SAMPLE"}, {"name": "t", "paths": ["o:/p/w", "q:/p/z[a=b:/c]"]}]),
        ),
        (
            "Subscription s: {history: {start: '2026-01-01T00:00:00Z'}}",
            "subscriptions",
            "/history",
            json!({"start": "2026-01-01T00:00:00Z"}),
        ),
        ("Output o: {type: kafka, config: {sasl: {user: u}}}", "outputs", "/sasl/user", json!("u")),
        (
            &format!(
                "{service}Output o: {{type: influxdb, config: {{tls: {{}}}}, serviceRef: {{name: db, port: b, url: v}}}}"
            ),
            "outputs",
            "/url",
            json!("https://db.default.svc.cluster.local:2/v"),
        ),
        (
            &format!(
                "{service}Output o: {{type: nats, serviceSelector: {{matchLabels: {{is: Service}}}}}}"
            ),
            "outputs",
            "/address",
            json!("nats://db.default.svc.cluster.local:1"),
        ),
        (
            "Input i: {type: nats, config: {tls: {a: b}}}\nPipeline one: {inputs: {inputRefs: [i]}}",
            "inputs",
            "",
            json!({"type": "nats", "tls": {"a": "b"}, "outputs": ["default/one/o"]}),
        ),
        (tunnel, "tunnel-target-matches", "/config/subscriptions", json!(["default/one/s"])),
    ] {
        let plan = plan(more);
        let body = json!(plan.body(["default/a"].into_iter()));
        let entry = body[section].as_object().unwrap().values().next();
        assert_eq!(entry.and_then(|own| own.pointer(pointer)), Some(&expected), "{more}: {body}");
    }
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
    let mut text: String = pipelines
        .map(|(name, output)| {
            pipeline(name, &format!("targetRefs: [a], outputs: {{outputRefs: [{output}]}}"))
        })
        .concat();
    text.extend(
        ["prom-output1", "c", "b-c"].map(|name| format!("Output {name}: {{type: prometheus}}\n")),
    );
    let plan = plan(
        &(text
            + "Output fixed: {type: prometheus, config: {listen: ':9999', path: /m}, service: {type: NodePort, annotations: {prometheus.io/port: '1'}}}"),
    );
    let services: BTreeMap<_, _> =
        plan.services.iter().map(|own| (own["metadata"]["name"].as_str().unwrap(), own)).collect();
    assert!(
        services.len() == 5 && services.keys().all(|name| farside_api::is_label(name)),
        "{:?}",
        services.keys()
    );
    for (name, key, port) in [
        ("gnmic-c-prom-pipeline1-prom-output1", "default/pipeline1/prom-output1", 10088),
        ("gnmic-c-prom-own-fixed", "default/own/fixed", 9999),
    ] {
        assert_eq!(plan.shared.outputs[key]["listen"], format!(":{port}"));
        assert_eq!(services[name]["spec"]["ports"][0]["port"], port);
        assert_eq!(
            services[name]["metadata"]["annotations"]["prometheus.io/port"],
            port.to_string()
        );
    }
    assert!(
        plan.pipelines["own2"].problems[0].contains("default/own/fixed listens on 9999 already")
    );
}
