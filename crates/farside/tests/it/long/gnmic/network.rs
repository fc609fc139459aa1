//! The outputs and servers that speak over a network.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use farside_collector::router::Router;
use farside_sandbox::{KafkaBroker, peer};
use serde_json::{Value, json};

use super::pair::{Pair, Side, has_ended, progress};
use super::recording;
use crate::harness::{eventually, free_port, succeeded};
use crate::manifests::merged;
use crate::telemetry::rig::{Collector, event_file};
use crate::telemetry::servers::dial_in;

fn lines(side: &Side, name: &str) -> Vec<String> {
    side.read(name).lines().map(String::from).collect()
}

#[tokio::test]
#[ignore = "needs gnmic"]
async fn a_device_that_dials_in_gives_the_same_events() {
    let pair = Pair::start(|port| {
        let rule = json!({"id": "^dev", "type": "GNMI_GNOI", "config": {"insecure": true}});
        let server = json!({"address": format!("127.0.0.1:{port}"), "targets": [rule], "target-wait-time": "100ms"});
        let outputs = json!({"progress": progress(), "events": {"type": "file", "filename": "events", "format": "event"}});
        json!({"targets": null, "use-tunnel-server": true, "tunnel-server": server, "subscriptions": {"s": {"paths": ["/"]}}, "outputs": outputs})
    })
    .await;
    let _tunnels = [&pair.farside, &pair.gnmic].map(|side| {
        let router = Router::new(0, Vec::new()).with_recording(&recording::responses());
        dial_in(&router.into(), side.port, "dev1")
    });
    pair.assert_same(&["events".into()], has_ended, async |side, name| lines(side, name)).await;
    assert!(pair.gnmic.read("events").contains(r#""source":"dev1""#));
}

#[tokio::test]
#[ignore = "needs gnmic"]
async fn gnmics_client_reads_the_gnmi_server() {
    let pair = Pair::start(|port| {
        let server = json!({"address": format!("127.0.0.1:{port}")});
        json!({"gnmi-server": server, "subscriptions": {"s": {"paths": ["/"]}}, "outputs": {"progress": progress()}})
    })
    .await;
    let ask = |side: &Side, line: &str| {
        let address = format!("127.0.0.1:{}", side.port);
        let mut command = std::process::Command::new(peer("gnmic").unwrap());
        command.env_clear().env("HOME", "/nonexistent").args([
            "-a",
            &address,
            "--insecure",
            "--format",
            "flat",
        ]);
        command.args(line.split(' ')).output().unwrap()
    };
    let paths = ["/types".to_owned(), "/m:system[host=a]/plain".into()];
    let read = async |side: &Side, path: &str| {
        let output = ask(side, &format!("subscribe --mode once --target leaf1 --path {path}"));
        String::from_utf8_lossy(&output.stdout)
            .lines()
            .filter(|line| !line.is_empty())
            .map(String::from)
            .collect()
    };
    pair.assert_same(&paths, has_ended, read).await;
    assert!(
        succeeded(ask(&pair.farside, "get --target leaf1 --path /types/count"))
            .contains("count: 2048")
    );
    assert!(succeeded(ask(&pair.farside, "capabilities --format json")).contains("JSON_IETF"));
    assert!(!ask(&pair.farside, "set --delete /types").status.success());
}

#[tokio::test]
#[ignore = "needs gnmic"]
async fn kafka_gets_the_same_topics_keys_and_messages() {
    let broker = KafkaBroker::start(&peer("kafka").unwrap(), &[], "", &[]).await.unwrap();
    let kafka = |more| merged(json!({"type": "kafka", "address": broker.address}), more);
    let cases = [
        ("event", json!({})),
        ("split", json!({"split-events": true})),
        ("proto", json!({"format": "proto"})),
    ];
    let reader = Collector::start().await;
    let mut config = json!({});
    for side in ["gnmic", "farside"] {
        for (name, keys) in &cases {
            let file = format!("{side}{name}");
            let input = json!({"topics": format!("{file}_s_leaf1"), "group-id": file, "format": keys["format"], "outputs": [file]});
            config["inputs"][&file] = kafka(input);
            config["outputs"][&file] = event_file(&file);
        }
    }
    reader.apply(&config).await;
    let sides = Mutex::new(BTreeMap::new());
    let pair = Pair::start(|port| {
        let mut sides = sides.lock().unwrap();
        let side = ["gnmic", "farside"][sides.len()];
        sides.insert(port, side);
        let mut outputs = json!({"progress": progress()});
        for (name, keys) in &cases {
            let output = json!({"topic-prefix": format!("{side}{name}"), "insert-key": true, "buffer-size": 100, "max-retry": 100});
            outputs[name] = merged(kafka(output), keys.clone());
        }
        json!({"subscriptions": {"s": {"paths": ["/"]}}, "outputs": outputs})
    })
    .await;
    let read = |side: &Side, name: &str| -> Vec<String> {
        let file = reader.file(&format!("{}{name}", sides.lock().unwrap()[&side.port]));
        std::fs::read_to_string(file).unwrap_or_default().lines().map(String::from).collect()
    };
    let names = cases.each_ref().map(|(name, _)| name.to_string());
    let is_complete = async |side: &Side| {
        names.iter().all(|name| read(side, name).iter().any(|line| line.contains(":6000")))
    };
    pair.assert_same(&names, is_complete, async |side, name| read(side, name)).await;
}

/// The fields of a request of OTLP's, in a fixed order. `path` has the numbers of those above.
fn protobuf_tree(mut bytes: &[u8], path: &str) -> Value {
    use prost::encoding::{WireType, decode_key, decode_varint};
    const SCOPE: &str = "1.2.1";
    const METRIC_NAME: &str = "1.2.2.1";
    let attributes = ["1.1.1.", "1.2.2.5.1.7.", "1.2.2.7.1.7."];
    let in_attribute = attributes.iter().find_map(|start| path.strip_prefix(start));
    if path == SCOPE {
        return Value::Null;
    } else if path == METRIC_NAME || matches!(in_attribute, Some("1" | "2.1")) {
        return json!(String::from_utf8_lossy(bytes));
    }
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let (number, wire_type) = decode_key(&mut bytes).unwrap();
        let value = match wire_type {
            WireType::Varint => json!(decode_varint(&mut bytes).unwrap()),
            WireType::SixtyFourBit => json!(hex::encode(bytes.split_off(..8).unwrap())),
            _ => {
                let length = decode_varint(&mut bytes).unwrap() as usize;
                protobuf_tree(
                    bytes.split_off(..length).unwrap(),
                    format!("{path}.{number}").trim_start_matches('.'),
                )
            }
        };
        fields.push(json!([number, value]));
    }
    fields.sort_by_key(Value::to_string);
    fields.into()
}

/// One line for each metric, with its resource.
fn metrics(request: &[u8]) -> Vec<String> {
    let children = |node: &Value, number: u8| {
        Vec::from_iter(
            node.as_array()
                .unwrap()
                .iter()
                .filter(|field| field[0] == number)
                .map(|field| field[1].clone()),
        )
    };
    let of_resource = |node: &Value| {
        let all = children(node, 2).into_iter().flat_map(|scope| children(&scope, 2));
        Vec::from_iter(all.map(|metric| format!("{} {metric}", json!(children(node, 1)))))
    };
    children(&protobuf_tree(request, ""), 1).iter().flat_map(of_resource).collect()
}

#[tokio::test]
#[ignore = "needs gnmic"]
async fn otlp_gets_the_same_metrics_over_grpc_and_http() {
    let received = Arc::new(Mutex::new(BTreeMap::<String, Vec<String>>::new()));
    let store = received.clone();
    let receive = async move |headers: axum::http::HeaderMap, uri: axum::http::Uri, body: Bytes| {
        let mut request = Vec::new();
        let is_grpc = uri.path() != "/v1/metrics";
        match is_grpc {
            true => request.extend(&body[5..]),
            false => drop(
                std::io::Read::read_to_end(
                    &mut flate2::read::GzDecoder::new(&body[..]),
                    &mut request,
                )
                .unwrap(),
            ),
        }
        let sender = headers["sender"].to_str().unwrap().to_owned();
        store.lock().unwrap().entry(sender).or_default().extend(metrics(&request));
        let trailers =
            axum::http::HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        let body =
            http_body_util::Full::new(Bytes::from(if is_grpc { vec![0; 5] } else { Vec::new() }));
        let body =
            http_body_util::BodyExt::with_trailers(
                body,
                async move { is_grpc.then_some(Ok(trailers)) },
            );
        (
            [("content-type", if is_grpc { "application/grpc" } else { "application/x-protobuf" })],
            axum::body::Body::new(body),
        )
    };
    let routes = axum::Router::new().fallback(receive);
    let [http, grpc] = [free_port(), free_port()];
    let listen =
        async |port: u16| tokio::net::TcpListener::bind(("127.0.0.1", port)).await.unwrap();
    let mut servers =
        tokio::task::JoinSet::from_iter([
            axum::serve(listen(http).await, routes.clone()).into_future()
        ]);
    let listener = listen(grpc).await;
    servers.spawn(async move {
        loop {
            let stream = hyper_util::rt::TokioIo::new(listener.accept().await?.0);
            let server =
                hyper::server::conn::http2::Builder::new(hyper_util::rt::TokioExecutor::new());
            tokio::spawn(server.serve_connection(
                stream,
                hyper_util::service::TowerToHyperService::new(routes.clone()),
            ));
        }
    });
    let options = json!({
        "metric-prefix": "a-b", "append-subscription-name": true, "strip-leading-underscore": true, "strings-as-attributes": true,
        "counter-patterns": ["octets"], "resource-tag-keys": ["source"], "resource-attributes": {"site": "oslo"},
    });
    let pair = Pair::start(|port| {
        let output = |name: &str, at: u16| json!({"type": "otlp", "protocol": name, "endpoint": format!("127.0.0.1:{at}"), "interval": "100ms", "headers": {"sender": format!("{port}{name}")}});
        let outputs = json!({"progress": progress(), "grpc": output("grpc", grpc), "http": merged(output("http", http), options.clone())});
        json!({"subscriptions": {"s": {"paths": ["/"]}}, "outputs": outputs})
    })
    .await;
    let read = |side: &Side, name: &str| {
        received.lock().unwrap().get(&format!("{}{name}", side.port)).cloned().unwrap_or_default()
    };
    let names = ["grpc".to_owned(), "http".into()];
    let last = hex::encode(6000u64.to_le_bytes());
    for name in &names {
        eventually("gnmic has sent all", async || {
            read(&pair.gnmic, name).iter().any(|line| line.contains(&last))
        })
        .await;
    }
    pair.assert_same(&names, has_ended, async |side, name| read(side, name)).await;
}
