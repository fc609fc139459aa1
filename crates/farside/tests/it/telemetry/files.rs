//! The collector on a file of gnmic's: its defaults, its loaders, and entries that are refused.

use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode};
use farside_collector::router::Router;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpListener;

use super::rig::*;
use crate::apps::assert_contains;
use crate::harness::{eventually, free_port};

async fn has_targets(collector: &Collector, expected: &[&str]) {
    eventually(&format!("the targets are {expected:?}"), async || {
        let all: Vec<Value> =
            serde_json::from_str(&page(collector.port, "/api/v1/targets").await).unwrap();
        all.iter().map(|target| &target["name"]).eq(expected)
    })
    .await;
    for name in expected {
        collector.reaches(name, "running", "").await;
    }
}

async fn logs(collector: &Collector, words: &str) -> String {
    let read = || std::fs::read_to_string(collector.file("collector.log")).unwrap();
    eventually(&format!("{words:?} is logged"), async || read().contains(words)).await;
    read()
}

#[tokio::test]
async fn defaults_reach_every_target_and_a_refused_entry_stops_no_other() {
    let device = Device::start(Router::new(1, vec!["1234".into()]), 0).await;
    let collector = Collector::with_file(json!({
        "log": false, "username": "u", "password": 1234, "port": device.port, "insecure": true, "encoding": "json_ietf",
        "targets": {"127.0.0.1": {}, "Second": {"address": format!("127.0.0.1:{},127.0.0.1", free_port())}},
        "subscriptions": {"s": {"paths": ["/interfaces/interface/state/mtu"], "mode": "once"}},
        "outputs": {"o": event_file("o"), "a": {"type": "snmp"}, "b": {"type": "file", "rotation": {"max-size": 1}}},
    }))
    .await;
    let sources = |all: &[Value]| {
        ["127.0.0.1", "second"]
            .iter()
            .all(|name| all.iter().any(|event| event["tags"]["source"] == *name))
    };
    let events = collector.events("o", sources).await;
    assert_eq!(events[0]["values"], json!({"/interfaces/interface/state/mtu": "9000"}));
    assert_contains(&logs(&collector, "outputs b: ").await, &["outputs a: "]);
}

#[tokio::test]
async fn a_loaders_file_adds_and_removes_targets_and_a_broken_one_changes_nothing() {
    let device = Device::plain().await;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("targets.yaml");
    let write = |text: &str| {
        std::fs::write(path.with_extension("new"), text).unwrap();
        std::fs::rename(path.with_extension("new"), &path).unwrap();
    };
    let collector = Collector::with_file(json!({
        "port": device.port, "insecure": true, "loader": {"type": "file", "path": path, "interval": "50ms"},
        "subscriptions": {"s": sampled("mtu", json!({}))}, "outputs": {"o": event_file("o")},
    }))
    .await;
    logs(&collector, "cannot read").await;
    write("\u{feff}127.0.0.1:\r\nb: {address: 127.0.0.1}\r\n");
    has_targets(&collector, &["127.0.0.1", "b"]).await;
    for (text, words) in [("", "the list is empty"), ("[a]", "it must be a map")] {
        write(text);
        logs(&collector, words).await;
        has_targets(&collector, &["127.0.0.1", "b"]).await;
    }
    write("b: {address: 127.0.0.1}");
    has_targets(&collector, &["b"]).await;
    eventually("one stream is left", async || device.streams() == 1).await;
    assert_eq!(device.connections(), 2);
}

#[tokio::test]
async fn an_http_loader_logs_in_and_outlasts_a_failure() {
    let device = Device::plain().await;
    let list = Arc::new(Mutex::new(Some(json!({"a": target(device.port, json!({}))}))));
    let served = list.clone();
    let answer = async move |headers: HeaderMap| match &*served.lock().unwrap() {
        _ if headers["authorization"] != "Token horse" => Err(StatusCode::UNAUTHORIZED),
        list => list.as_ref().map(Value::to_string).ok_or(StatusCode::BAD_GATEWAY),
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/devices?key=horse,b", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    let collector = Collector::with_file(json!({
        "loader": {"type": "http", "url": url, "interval": "50ms", "token": "horse", "auth-scheme": "Token"},
        "subscriptions": {"s": sampled("mtu", json!({}))}, "outputs": {"o": event_file("o")},
    }))
    .await;
    has_targets(&collector, &["a"]).await;
    *list.lock().unwrap() = None;
    assert!(!logs(&collector, "502").await.contains("horse"));
    has_targets(&collector, &["a"]).await;
    *list.lock().unwrap() = Some(json!({}));
    has_targets(&collector, &[]).await;
}

#[tokio::test]
async fn a_rate_spaces_messages_and_loses_none() {
    let device = Device::plain().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let started = std::time::Instant::now();
    let paths = ["/interfaces/interface[name=ethernet-1/1]/state/counters"];
    let _collector = Collector::with_file(json!({
        "targets": {"r": target(device.port, json!({}))},
        "subscriptions": {"s": {"paths": paths, "mode": "once", "encoding": "proto"}},
        "outputs": {"o": {
            "type": "tcp", "address": listener.local_addr().unwrap(), "rate": "100ms",
            "format": "event", "split-events": true, "delimiter": "\n",
        }},
    }))
    .await;
    let mut lines = BufReader::new(listener.accept().await.unwrap().0).lines();
    let mut seen = std::collections::BTreeSet::new();
    for _ in farside_collector::router::COUNTERS {
        assert!(seen.insert(lines.next_line().await.unwrap().unwrap()));
    }
    assert!(started.elapsed().as_millis() >= 1500);
}
