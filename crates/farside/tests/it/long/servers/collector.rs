//! The collector and the simulated router, against Prometheus, NATS, InfluxDB and pygnmi.

use axum::body::Bytes;
use axum::http::HeaderMap;
use farside_collector::router::Router;
use serde_json::{Value, json};

use super::{command, read, serve};
use crate::apps::assert_contains;
use crate::harness::{free_port, logged, succeeded};
use crate::telemetry::rig::*;

const AWKWARD: &str = "a \"b\", c=d\\e";

fn feeding(device: &Device, outputs: Value) -> Value {
    let targets = json!({"lab/r1": target(device.port, json!({"event-tags": {"note": AWKWARD}}))});
    json!({"targets": targets, "subscriptions": {"s": sampled("mtu", json!({"encoding": "JSON"}))}, "outputs": outputs})
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn prometheus_scrapes_and_is_written_to() {
    let collector = Collector::start().await;
    let device = Device::plain().await;
    let folder = collector.folder();
    let port = free_port();
    let page_port = free_port();
    let outputs = json!({
        "page": {"type": "prometheus", "listen": format!("127.0.0.1:{page_port}"), "metric-prefix": "scraped"},
        "write": {"type": "prometheus_write", "url": format!("http://127.0.0.1:{port}/api/v1/write"), "metric-prefix": "written", "interval": "200ms", "retry-interval": "200ms"},
    });
    collector.apply(&feeding(&device, outputs)).await;
    collector.announces("outputs", "cannot write to").await;
    let scraped = [page_port, collector.port].map(|port| format!("127.0.0.1:{port}"));
    let config = json!({"scrape_configs": [{"job_name": "own", "scrape_interval": "1s", "static_configs": [{"targets": scraped}]}]});
    std::fs::write(collector.file("own.yml"), config.to_string()).unwrap();
    let line = format!(
        "prometheus --config.file=own.yml --storage.tsdb.path=data --web.listen-address=127.0.0.1:{port} --web.enable-remote-write-receiver"
    );
    let _server = serve(command(folder, &line), folder, port).await;
    for prefix in ["scraped", "written"] {
        let answer = page_with(
            port,
            &format!("/api/v1/query?query={prefix}_interfaces_interface_state_mtu"),
            "\"9000\"",
        )
        .await;
        let labels = &answer.parse::<Value>().unwrap()["data"]["result"][0]["metric"];
        assert_eq!(
            ["source", "subscription_name", "interface_name", "note"].map(|name| &labels[name]),
            ["lab/r1", "s", "ethernet-1/1", AWKWARD]
        );
    }
    page_with(port, "/api/v1/query?query=gnmic_target_up", "lab/r1").await;
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn nats_carries_events_from_one_collector_to_another() {
    let first = Collector::start().await;
    let second = Collector::start().await;
    let device = Device::plain().await;
    let folder = first.folder();
    let port = free_port();
    let bus = |more| {
        crate::manifests::merged(
            json!({"type": "nats", "address": format!("nats://127.0.0.1:{port}"), "username": "u", "password": "horse", "connect-time-wait": "200ms"}),
            more,
        )
    };
    let outputs = json!({"events": bus(json!({})), "raw": bus(json!({"format": "proto", "subject-prefix": "raw"}))});
    first.apply(&feeding(&device, outputs)).await;
    second
        .apply(&json!({
            "inputs": {
                "events": bus(json!({"outputs": ["events"], "queue": "all", "event-processors": ["mark"]})),
                "raw": bus(json!({"outputs": ["raw"], "format": "proto", "subject": "raw.>"})),
                "barred": bus(json!({"password": "mule"})),
            },
            "processors": {"mark": {"event-add-tag": {"condition": ".tags.source == \"lab/r1\"", "add": {"hop": "2"}}}},
            "outputs": {"events": event_file("events"), "raw": event_file("raw")},
        }))
        .await;
    // It comes late, and then restarts.
    for _ in 0..2 {
        first.announces("outputs", "NATS").await;
        let before = second.events("events", |_| true).await.len();
        let mut server = serve(
            command(folder, &format!("nats-server -a 127.0.0.1 -p {port} --user u --pass horse")),
            folder,
            port,
        )
        .await;
        second.events("events", |all| all.len() > before + 5).await;
        second.events("raw", |all| !all.is_empty()).await;
        second.announces("inputs", "authorization violation").await;
        server.kill().await.unwrap();
    }
    for (file, tag, value) in
        [("events", "hop", "2"), ("events", "note", AWKWARD), ("raw", "source", "lab/r1")]
    {
        let event = second.events(file, |_| true).await.remove(0);
        assert_eq!(
            (&event["tags"][tag], &event["values"]),
            (&json!(value), &json!({"/interfaces/interface/state/mtu": 9000}))
        );
    }
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn influxdb_reads_its_lines() {
    let collector = Collector::start().await;
    let device = Device::plain().await;
    let folder = collector.folder();
    let port = free_port();
    let config = format!(
        "reporting-enabled = false\nbind-address = '127.0.0.1:{}'\n[meta]\ndir = 'meta'\n[data]\ndir = 'data'\nwal-dir = 'wal'\n[http]\nbind-address = '127.0.0.1:{port}'\n",
        free_port()
    );
    std::fs::write(collector.file("own.conf"), config).unwrap();
    let _server = serve(command(folder, "influxd run -config own.conf"), folder, port).await;
    client()
        .post(format!("http://127.0.0.1:{port}/query?q=CREATE+DATABASE+lab"))
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap();
    // Debian has version 1.6, which reads the same lines at another path.
    let forward = async move |uri: axum::http::Uri, headers: HeaderMap, body: Bytes| {
        assert_eq!(
            (uri.to_string().as_str(), headers["authorization"].as_bytes()),
            ("/api/v2/write?org=o&bucket=lab&precision=ms", &b"Token horse"[..])
        );
        let request = client().post(format!("http://127.0.0.1:{port}/write?db=lab&precision=ms"));
        request
            .header("content-encoding", &headers["content-encoding"])
            .body(body)
            .send()
            .await
            .unwrap()
            .status()
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let output = json!({"type": "influxdb", "url": format!("http://{}", listener.local_addr().unwrap()), "org": "o", "bucket": "lab", "token": "horse", "use-gzip": true, "timestamp-precision": "ms", "flush-timer": "200ms"});
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(forward)).into_future());
    collector.apply(&feeding(&device, json!({"db": output}))).await;
    let answer: Value = page_with(
        port,
        "/query?db=lab&q=SELECT+*+FROM+s+WHERE+time+%3E+now()-1h+GROUP+BY+*+LIMIT+1",
        "9000",
    )
    .await
    .parse()
    .unwrap();
    let series = &answer["results"][0]["series"][0];
    assert_eq!(
        series["tags"],
        json!({"source": "lab/r1", "interface_name": "ethernet-1/1", "note": AWKWARD})
    );
    assert_eq!(series["columns"], json!(["time", "/interfaces/interface/state/mtu"]));
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn pygnmi_reads_the_simulated_router() {
    let folder = tempfile::tempdir().unwrap();
    let device = Device::start(Router::new(2, vec!["horse".into()]), 0).await;
    std::fs::write(folder.path().join("own.py"), include_str!("gnmi_client.py")).unwrap();
    let mut python = tokio::process::Command::from(command(
        folder.path(),
        &format!("python own.py {}", device.port),
    ));
    let output: Value =
        succeeded(python.env("no_proxy", "*").output().await.unwrap()).parse().unwrap();
    assert_eq!(output["encodings"], json!(["json", "proto", "ascii", "json_ietf"]));
    let interface = "interfaces/interface[name=ethernet-1/2]/state";
    let leaf = json!([interface, {"path": "mtu", "val": 9000}]);
    for mode in ["once", "poll", "stream"] {
        assert_eq!(output[mode], leaf, "{mode}");
    }
    assert_eq!(output["json_ietf"], json!([null, {"path": interface, "val": {"mtu": "9000"}}]));
    assert_eq!(output["deleted"], "interfaces/interface[name=tunnel0]/state");
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn a_server_from_the_official_stubs_and_the_collector_agree() {
    let collector = Collector::start().await;
    let port = free_port();
    let folder = collector.folder();
    std::fs::write(collector.file("own.py"), include_str!("gnmi_server.py")).unwrap();
    let python = command(folder, &format!("python own.py {port}"));
    let _server = serve(python, folder, port).await;
    let subscriptions = json!({
        "all": {
            "prefix": "oc:/a[k=v/w]", "target": "t", "paths": ["/b[x=1][y=2]/c"], "mode": "STREAM", "stream-mode": "SAMPLE", "sample-interval": "5s",
            "heartbeat-interval": "1m", "suppress-redundant": true, "updates-only": true, "qos": 32, "encoding": "JSON_IETF", "depth": 2,
        },
        "past": {"paths": ["/d"], "mode": "ONCE", "encoding": "ASCII", "history": {"snapshot": "1970-01-01T00:00:07Z"}},
        "polled": {"paths": ["/e"], "mode": "POLL", "sample-interval": "100ms", "encoding": "BYTES"},
        "changes": {"paths": ["/f"], "stream-mode": "ON_CHANGE", "encoding": "PROTO"},
    });
    let targets =
        json!({"py": target(port, json!({"username": "u", "password": "horse", "gzip": true}))});
    collector.apply(&json!({"targets": targets, "subscriptions": subscriptions, "outputs": {"o": event_file("o")}})).await;
    let is_last = |event: &&Value| event["deletes"].is_array();
    let events = collector.events("o", |all| all.iter().filter(is_last).count() == 4).await;
    logged(&collector.file("requests"), "poll { }").await;
    assert_contains(
        &read(collector.file("requests")),
        &[
            r#"u horse subscribe { prefix { origin: "oc" elem { name: "a" key { key: "k" value: "v/w" } } target: "t" } subscription { path { elem { name: "b" key { key: "x" value: "1" } key { key: "y" value: "2" } } elem { name: "c" } } mode: SAMPLE sample_interval: 5000000000 suppress_redundant: true heartbeat_interval: 60000000000 } qos { marking: 32 } encoding: JSON_IETF updates_only: true }"#,
            "mode: ONCE encoding: ASCII } extension { history { snapshot_time: 7000000000 } }",
            "mode: POLL encoding: BYTES",
            "mode: ON_CHANGE } encoding: PROTO",
        ],
    );
    let mut values = json!({});
    for event in events.iter().filter(|event| event["name"] == "all" && !is_last(event)) {
        assert_eq!(
            (&event["timestamp"], &event["tags"]["port_id"], &event["tags"]["target"]),
            (&json!(42), &json!("7"), &json!("box"))
        );
        values = crate::manifests::merged(values, event["values"].clone());
    }
    let expected = json!({
        "/port/text": "up", "/port/signed": -5, "/port/unsigned": u64::MAX, "/port/truth": true, "/port/single": 0.5, "/port/double": 1.25,
        "/port/decimal": 12.5, "/port/ascii": "plain", "/port/bytes": "AQI=", "/port/list": [1, "two"], "/port/json/a/b": 1, "/port/ietf/m:c": "2",
    });
    assert_eq!(values, expected);
    assert_eq!(events.iter().find(is_last).unwrap()["deletes"], json!(["/port/gone"]));
}
