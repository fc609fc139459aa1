//! The collector's tunnel server and gNMI server, and its lease.

use std::sync::Arc;

use farside_api::gnmic::rest::TargetConfig;
use farside_collector::router::Router;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::rig::{Collector, Device, client, event_file, page, page_with, sampled, target};
use crate::harness::{eventually, free_port, logged};

/// It stays connected until dropped.
pub fn dial_in(router: &Arc<Router>, port: u16, id: &str) -> JoinSet<anyhow::Result<()>> {
    let server =
        TargetConfig { address: format!("127.0.0.1:{port}"), insecure: true, ..Default::default() };
    JoinSet::from_iter([router.clone().dial_in(server, id.into())])
}

async fn has_targets(collector: &Collector, expected: &[&str]) {
    eventually(&format!("the targets are {expected:?}"), async || {
        let all: Vec<Value> =
            serde_json::from_str(&page(collector.port, "/api/v1/targets").await).unwrap();
        all.iter().map(|target| &target["name"]).eq(expected.iter().copied())
    })
    .await;
}

#[tokio::test]
async fn a_device_that_dials_in_is_a_target_while_it_matches_and_is_connected() {
    let port = free_port();
    let collector =
        Collector::with_file(json!({"tunnel-server": {"address": format!("127.0.0.1:{port}")}}))
            .await;
    let [leaf, spine, twin] = [(); 3].map(|()| Arc::new(Router::new(1, vec!["horse".into()])));
    let leaf_tunnel = dial_in(&leaf, port, "leaf1");
    let _spine = dial_in(&spine, port, "spine 1");
    let mut config = json!({
        "subscriptions": {"s": sampled("mtu", json!({}))},
        "outputs": {"o": event_file("o")},
        "tunnel-target-matches": {"m": {"id": "^leaf", "type": "GNMI", "config": {"insecure": true, "password": "horse"}}},
    });
    collector.apply(&config).await;
    assert_eq!(collector.events("o", |all| !all.is_empty()).await[0]["tags"]["source"], "leaf1");
    has_targets(&collector, &["leaf1"]).await;

    // One that is connected keeps its ID.
    let _twin = dial_in(&twin, port, "leaf1");
    logged(&collector.file("collector.log"), "is connected already").await;
    config["tunnel-target-matches"]["m"]["id"] = ".".into();
    collector.apply(&config).await;
    has_targets(&collector, &["leaf1", "spine 1"]).await;
    collector.reaches("spine 1", "running", "").await;
    let streams = |router: &Router| router.streams.load(std::sync::atomic::Ordering::Relaxed);
    assert_eq!([&leaf, &twin].map(|router| streams(router)), [1, 0]);
    drop(leaf_tunnel);
    eventually("the next takes its place", async || [streams(&leaf), streams(&twin)] == [0, 1])
        .await;

    config["tunnel-target-matches"] = json!({});
    collector.apply(&config).await;
    has_targets(&collector, &[]).await;
    eventually("its stream has ended", async || streams(&spine) == 0).await;
    assert!(!page(collector.port, "/api/v1/config").await.contains("horse"));
}

#[tokio::test]
async fn the_gnmi_server_gives_what_was_collected_in_each_mode() {
    let port = free_port();
    let device = Device::plain().await;
    let relay =
        Collector::with_file(json!({"gnmi-server": {"address": format!("127.0.0.1:{port}")}}))
            .await;
    let states = json!({"paths": ["/interfaces/interface/state/oper-status"], "stream-mode": "on-change", "encoding": "PROTO", "outputs": ["o"]});
    let config = json!({"targets": {"r": target(device.port, json!({}))}, "subscriptions": {"s": states}, "outputs": {"o": event_file("o")}});
    relay.apply(&config).await;
    page_with(relay.port, "/metrics", "values_total{output=\"gnmi-server\"}").await;
    relay.events("o", |all| all.len() > 2).await;

    let ports = ["/interfaces/interface[name=ethernet-1/1]"];
    let reader = Collector::start().await;
    let subscriptions = json!({
        "once": {"paths": ports, "mode": "once", "target": "r"},
        "polled": {"paths": ports, "mode": "poll", "sample-interval": "100ms"},
        "sampled": {"paths": ports, "stream-mode": "sample", "sample-interval": "100ms"},
        "changed": {"paths": ["/.../interface[name=tunnel0]"], "stream-mode": "on-change"},
        "other": {"paths": ["/"], "stream-mode": "on-change", "target": "absent"},
    });
    reader.apply(&json!({"targets": {"relay": target(port, json!({}))}, "subscriptions": subscriptions, "outputs": {"o": event_file("o")}})).await;
    let count =
        |all: &[Value], name: &str| all.iter().filter(|event| event["name"] == name).count();
    let has_delete = |all: &[Value]| {
        all.iter().any(|event| event["name"] == "changed" && event["deletes"].is_array())
    };
    let all = reader
        .events("o", |all| {
            ["polled", "sampled", "changed"].iter().all(|name| count(all, name) > 2)
                && has_delete(all)
        })
        .await;
    assert_eq!([count(&all, "once"), count(&all, "other")], [1, 0]);
    for event in all {
        let interface = if event["name"] == "changed" { "tunnel0" } else { "ethernet-1/1" };
        assert_eq!(
            [&event["tags"]["target"], &event["tags"]["interface_name"]],
            ["r", interface],
            "{event}"
        );
    }
}

#[tokio::test]
async fn a_pod_whose_lease_lapses_stops_only_if_it_reaches_no_peer() {
    // A listener whose queue is full answers no one.
    let silent = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    silent.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    silent.listen(0).unwrap();
    let silent_address = silent.local_addr().unwrap().as_socket().unwrap();
    let _queued = std::net::TcpStream::connect(silent_address).unwrap();
    let refusing = format!("127.0.0.1:{}", free_port());
    let mut pods = Vec::new();
    for peers in [json!([]), json!([silent_address, refusing]), json!([silent_address])] {
        let collector = Collector::start().await;
        let device = Device::plain().await;
        collector.apply(&json!({"targets": {"r": target(device.port, json!({}))}, "subscriptions": {"s": sampled("mtu", json!({}))}})).await;
        collector.reaches("r", "running", "").await;
        let renewal = client().post(format!("http://127.0.0.1:{}/api/v1/lease", collector.port));
        assert_eq!(
            renewal.body(json!({"peers": peers}).to_string()).send().await.unwrap().status(),
            200
        );
        pods.push((collector, device));
    }
    eventually("the last has stopped", async || pods[2].1.streams() == 0).await;
    has_targets(&pods[2].0, &[]).await;
    assert_eq!([pods[0].1.streams(), pods[1].1.streams()], [1, 1]);
}
