//! The collector's API, and its side of gNMI.

use std::io::Write;

use farside_collector::router::Router;
use farside_node::{Authority, Identity};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::rig::*;
use crate::apps::assert_contains;
use crate::harness::{eventually, free_port};
use crate::manifests::merged;

const MTU: &str = "/interfaces/interface/state/mtu";

fn named<'a>(events: &'a [Value], name: &str) -> Vec<&'a Value> {
    events.iter().filter(|event| event["name"] == name).collect()
}

#[tokio::test]
async fn every_mode_and_encoding_gives_events() {
    let collector = Collector::start().await;
    let device = Device::plain().await;
    let status = ["/interfaces/interface/state/oper-status"];
    let subscriptions = json!({
        "proto": sampled("mtu", json!({})),
        "json": sampled("mtu", json!({"encoding": "JSON"})),
        "ietf": sampled("mtu", json!({"encoding": "JSON_IETF"})),
        "defined": sampled("mtu", json!({"stream-mode": "TARGET_DEFINED"})),
        "poll": sampled("mtu", json!({"mode": "POLL"})),
        "once": sampled("mtu", json!({"mode": "ONCE"})),
        "quiet": sampled("mtu", json!({"suppress-redundant": true})),
        "later": sampled("mtu", json!({"suppress-redundant": true, "updates-only": true})),
        "beat": sampled("mtu", json!({"stream-mode": "ON_CHANGE", "heartbeat-interval": "100ms"})),
        "change": sampled("", json!({"stream-mode": "ON_CHANGE", "paths": status})),
        "absent": sampled("", json!({"paths": ["/nothing"]})),
    });
    let targets =
        json!({"lab/r1": target(device.port, json!({"gzip": true, "event-tags": {"rack": "4"}}))});
    collector.apply(&json!({"targets": targets, "subscriptions": subscriptions, "outputs": {"o": event_file("o")}})).await;
    let is_delete = |event: &Value| event["deletes"].is_array();
    let events = collector
        .events("o", |all| {
            ["proto", "json", "ietf", "defined", "poll", "beat"]
                .iter()
                .all(|name| named(all, name).len() > 2)
                && ["once", "quiet"].iter().all(|name| !named(all, name).is_empty())
                && all.iter().any(is_delete)
        })
        .await;
    for (name, value) in [
        ("proto", json!(9000)),
        ("json", json!(9000)),
        ("ietf", json!("9000")),
        ("poll", json!(9000)),
    ] {
        let event = named(&events, name)[0];
        let tags = json!({"source": "lab/r1", "subscription-name": name, "interface_name": "ethernet-1/1", "rack": "4"});
        assert_eq!((&event["tags"], &event["values"]), (&tags, &json!({MTU: value})));
    }
    assert_eq!(["once", "quiet", "later"].map(|name| named(&events, name).len()), [1, 1, 0]);
    let gone = events.iter().find(|event| is_delete(event)).unwrap();
    assert_eq!(
        (&gone["tags"]["interface_name"], &gone["deletes"]),
        (&json!("tunnel0"), &json!(["/interfaces/interface/state"]))
    );
    // A path that the router lacks stops no other, and they all share a connection.
    let state = collector.reaches("lab/r1", "running", "absent: NotFound").await;
    assert_eq!(
        [&state["subscriptions"]["proto"], &state["subscriptions"]["absent"]],
        ["running", "stopped"]
    );
    assert_eq!(device.connections(), 1);
}

#[tokio::test]
async fn it_connects_again_from_the_first_try_and_leaves_the_unchanged_alone() {
    let collector = Collector::start().await;
    let steady = Device::plain().await;
    let port = free_port();
    let mut config = json!({
        "targets": {"steady": target(steady.port, json!({})), "late": target(port, json!({"username": "u", "password": "wrong-horse"}))},
        "subscriptions": {"s": sampled("mtu", json!({}))}, "outputs": {"o": event_file("first")},
    });
    collector.apply(&config).await;
    let state = collector.reaches("late", "failed", "cannot connect").await;
    assert_eq!(state["connection-state"], "TRANSIENT_FAILURE");
    let router = || Router::new(1, vec!["right-horse".into()]);
    let late = Device::start(router(), port).await;
    collector.reaches("late", "failed", "Unauthenticated").await;
    config["targets"]["late"]["password"] = "right-horse".into();
    collector.apply(&config).await;
    assert_eq!(collector.reaches("late", "running", "").await["connection-state"], "READY");
    drop(late);
    collector.reaches("late", "failed", "").await;
    let late = Device::start(router(), port).await;
    collector.reaches("late", "running", "").await;

    config["subscriptions"]["t"] = sampled("oper-status", json!({}));
    config["outputs"]["o"] = event_file("second");
    collector.apply(&config).await;
    collector
        .events("second", |all| !named(all, "s").is_empty() && !named(all, "t").is_empty())
        .await;
    assert_contains(
        &page(collector.port, "/metrics").await,
        &["gnmic_target_up{name=\"steady\"} 1"],
    );
    assert_eq!((steady.connections(), late.connections()), (1, 1));
    let log = std::fs::read_to_string(collector.file("collector.log")).unwrap();
    let shown = page(collector.port, "/api/v1/config").await
        + &page(collector.port, "/api/v1/targets").await
        + &log;
    assert!(log.contains("Unauthenticated") && !shown.contains("horse"), "{shown}");

    let mut events = collector.announces("targets", "\"name\":\"steady\"").await;
    collector.apply(&json!({})).await;
    events.until("event: delete").await;
    assert_contains(
        &events.1,
        &["event: create", "\"store\":\"state\"", "\"intended-state\":\"enabled\""],
    );
    eventually("its streams end", async || steady.streams() + late.streams() == 0).await;
    assert_eq!(page(collector.port, "/api/v1/targets").await, "[]");
}

#[tokio::test]
async fn what_it_lacks_is_refused_by_name_and_spoils_nothing_else() {
    let collector = Collector::start().await;
    let device = Device::plain().await;
    let config = json!({
        "targets": {"r": target(device.port, json!({})), "odd": {"address": "no where", "password": "horse"}},
        "subscriptions": {"s": sampled("mtu", json!({}))},
        "outputs": {
            "o": event_file("o"), "bus": {"type": "snmp"}, "key": {"type": "file", "rotation": {}},
            "script": {"type": "file", "event-processors": ["p"]},
        },
        "inputs": {"i": {"type": "jetstream"}}, "processors": {"p": {"event-plugin": {}}},
        "tunnel-target-matches": {"t": {"id": ".*"}},
    });
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(config.to_string().as_bytes()).unwrap();
    let (code, refused) = collector.post(packed.finish().unwrap(), "gzip").await;
    assert_eq!(code, 200);
    assert_contains(
        &refused,
        &[
            "outputs bus: ",
            "snmp",
            "rotation",
            "event-plugin",
            "inputs i: ",
            "stream: it must be a name",
            "has no tunnel-server",
            "targets odd: address",
        ],
    );
    collector.events("o", |all| !all.is_empty()).await;
    for (body, encoding, code, words) in [
        ("{", "identity", 400, "not JSON"),
        (r#"{"targets": 1}"#, "identity", 400, "targets"),
        (r#"{"targets": {"a": {}}}"#, "identity", 400, "need a subscription"),
        (r#"{"inputs": {"a": {}}}"#, "identity", 400, "need an output"),
        ("{}", "gzip", 500, "not gzip"),
    ] {
        let answer = collector.post(body.into(), encoding).await;
        assert!(answer.0 == code && answer.1.contains(words), "{body}: {answer:?}");
    }
    assert_eq!((device.connections(), device.streams()), (1, 1));
}

#[tokio::test]
async fn a_renewed_certificate_is_served_with_no_restart() {
    let collector = Collector::start().await;
    let port = free_port();
    let tls = json!({"cert-file": "pki/own.crt", "key-file": "pki/own.key"});
    let config = json!({"outputs": {"o": {"type": "prometheus", "listen": format!("127.0.0.1:{port}"), "tls": tls}}});
    for name in ["first", "second"] {
        let authority = Authority::open(collector.folder(), name).unwrap();
        authority.issue("own", Identity::user("own"), vec!["127.0.0.1".into()]).unwrap();
        collector.apply(&config).await;
        let root = reqwest::Certificate::from_pem(
            &std::fs::read(collector.file(&format!("pki/{name}.crt"))).unwrap(),
        );
        let client =
            reqwest::Client::builder().no_proxy().tls_certs_only([root.unwrap()]).build().unwrap();
        let url = format!("https://127.0.0.1:{port}/metrics");
        eventually(name, async || client.get(&url).send().await.is_ok()).await;
    }
}

/// Takes one connection by SOCKS5, with no login, for a port of loopback.
async fn relay(listener: TcpListener, port: u16) {
    let (mut client, _) = listener.accept().await.unwrap();
    let mut greeting = [0; 3];
    let mut request = [0; 10];
    client.read_exact(&mut greeting).await.unwrap();
    client.write_all(&[5, 0]).await.unwrap();
    client.read_exact(&mut request).await.unwrap();
    assert_eq!(request[..8], [5, 1, 0, 1, 127, 0, 0, 1]);
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await.unwrap();
    let mut device = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    let _ = tokio::io::copy_bidirectional(&mut client, &mut device).await;
}

#[tokio::test]
async fn tls_tokens_and_proxies_are_honoured() {
    let collector = Collector::start().await;
    let [authority, _] =
        ["ca", "other"].map(|name| Authority::open(collector.folder(), name).unwrap());
    for (name, hosts) in [("server", vec!["router.test".into()]), ("client", Vec::new())] {
        authority.issue(name, Identity::user(name), hosts).unwrap();
    }
    let [certificate, key, ca] = ["server.crt", "server.key", "ca.crt"]
        .map(|name| collector.file("pki").join(name).display().to_string());
    let router = Router::new(1, vec!["ticket".into()]).with_tls(certificate, key, Some(ca));
    let device = Device::start(router.unwrap(), 0).await;
    let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let frozen = TcpListener::bind("127.0.0.1:0").await.unwrap();
    // It would take the token, if that were sent without TLS.
    let clear = Device::start(Router::new(1, vec!["ticket".into()]), 0).await;
    let usual = json!({"insecure": false, "token": "ticket", "tls-ca": "pki/ca.crt", "tls-cert": "pki/client.crt", "tls-key": "pki/client.key", "tls-server-name": "router.test"});
    let cases = [
        ("checked", json!({"grpc-keepalive": {"time": "1s", "timeout": "60s"}}), "running", ""),
        (
            "older",
            json!({"tls-max-version": "1.2", "cipher-suites": ["TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256"]}),
            "running",
            "",
        ),
        ("unchecked", json!({"skip-verify": true, "tls-ca": "pki/other.crt"}), "running", ""),
        (
            "proxied",
            json!({"address": format!("127.0.0.1:{}", free_port()), "proxy": format!("socks5://{}", proxy.local_addr().unwrap())}),
            "running",
            "",
        ),
        (
            "stranger",
            json!({"tls-ca": "pki/other.crt"}),
            "failed",
            "not trusted: unable to get local issuer",
        ),
        ("misnamed", json!({"tls-server-name": "another.test"}), "failed", "hostname mismatch"),
        ("nameless", json!({"tls-cert": "", "tls-key": ""}), "failed", ""),
        (
            "frozen",
            json!({"address": frozen.local_addr().unwrap(), "insecure": true, "timeout": "1s"}),
            "failed",
            "no answer",
        ),
        ("tokenless", json!({"token": ""}), "failed", "Unauthenticated"),
        (
            "clear",
            json!({"address": format!("127.0.0.1:{}", clear.port), "insecure": true}),
            "failed",
            "Unauthenticated",
        ),
    ];
    tokio::spawn(relay(proxy, device.port));
    let targets: Value = cases
        .iter()
        .map(|(name, more, ..)| (*name, target(device.port, merged(usual.clone(), more.clone()))))
        .collect();
    collector
        .apply(&json!({"targets": targets, "subscriptions": {"s": sampled("mtu", json!({}))}}))
        .await;
    for (name, _, state, words) in cases {
        collector.reaches(name, state, words).await;
    }
}

#[tokio::test]
async fn a_file_takes_its_password_from_the_environment_or_is_refused() {
    let device = Device::start(Router::new(1, vec!["right-horse".into()]), 0).await;
    let folder = tempfile::tempdir().unwrap();
    let port = free_port();
    let file = json!({
        "targets": {"r1": target(device.port, json!({"username": "u", "password": "${LAB_PASSWORD}"}))},
        "subscriptions": {"s": sampled("mtu", json!({}))},
        "outputs": {"page": {"type": "prometheus", "listen": format!("127.0.0.1:{port}"), "metric-prefix": "${LAB_PREFIX}"}},
    });
    std::fs::write(folder.path().join("config.yaml"), file.to_string()).unwrap();
    let mut command = tokio::process::Command::new(crate::harness::FARSIDE);
    command.env_clear().env("LAB_PREFIX", "lab").kill_on_drop(true);
    command.current_dir(&folder).args(["collect", "--config", "config.yaml"]);
    let refused = command.output().await.unwrap();
    assert_contains(
        &String::from_utf8_lossy(&refused.stderr),
        &["config.yaml", "no variable LAB_PASSWORD"],
    );
    assert_eq!((refused.status.success(), device.connections()), (false, 0));
    let _process = command.env("LAB_PASSWORD", "right-horse").spawn().unwrap();
    page_with(port, "/metrics", "lab_interfaces_interface_state_mtu").await;
}
