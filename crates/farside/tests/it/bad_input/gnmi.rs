//! What a router may send a collector.

use std::convert::Infallible;
use std::io::Write;

use axum::body::{Body, Bytes};
use axum::extract::DefaultBodyLimit;
use axum::http::Response;
use futures::{StreamExt, stream};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::Cap;
use crate::harness::logged;
use crate::telemetry::rig::{Collector, event_file, page_with, sampled, target};

/// With the fields around it, this still fits in a message.
const MOST_BYTES: usize = (16 << 20) - 100;

/// The start of a protobuf field that has a length.
fn head(number: u8, length: usize) -> Vec<u8> {
    let mut bytes = vec![number << 3 | 2];
    prost::encode_length_delimiter(length, &mut bytes).unwrap();
    bytes
}

fn field(number: u8, content: &[u8]) -> Vec<u8> {
    [&head(number, content.len()), content].concat()
}

fn nested_lists(depth: usize) -> Vec<u8> {
    let mut backwards = Vec::new();
    for number in [1, 8].repeat(depth) {
        backwards.extend(head(number, backwards.len()).into_iter().rev());
    }
    backwards.into_iter().rev().collect()
}

fn update(path: &[u8], value: &[u8]) -> Vec<u8> {
    field(4, &[field(1, path), field(3, value)].concat())
}

fn named(name: &str) -> Vec<u8> {
    field(3, &field(1, name.as_bytes()))
}

fn filled_with(part: &[u8]) -> Vec<u8> {
    part.repeat(MOST_BYTES / part.len())
}

/// gRPC's framing of a message.
fn frame(is_packed: bool, claimed: usize, content: &[u8]) -> Vec<u8> {
    [&[is_packed.into()], &u32::try_from(claimed).unwrap().to_be_bytes()[..], content].concat()
}

fn response(notification: &[u8]) -> Vec<u8> {
    let message = field(1, notification);
    frame(false, message.len(), &message)
}

/// Gives the port of a target that answers one call with `frames`, and then says nothing.
async fn sender_of(frames: Vec<u8>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let frames = Bytes::from(frames);
    let port = listener.local_addr().unwrap().port();
    let answer = hyper::service::service_fn(move |_| {
        let body = stream::iter([Ok::<_, Infallible>(frames.clone())]).chain(stream::pending());
        let head = Response::builder().header("content-type", "application/grpc");
        std::future::ready(head.header("grpc-encoding", "gzip").body(Body::from_stream(body)))
    });
    tokio::spawn(async move {
        let stream = TokioIo::new(listener.accept().await.unwrap().0);
        let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        server.serve_connection(stream, answer).await
    });
    port
}

/// A new collector, under the cap, is sent `frames` by its target `r`.
async fn collect(frames: Vec<u8>, output: Value) -> (Collector, Cap) {
    let collector = Collector::start().await;
    let cap = Cap::on(collector.process());
    let router = target(sender_of(frames).await, json!({"gzip": true, "retry-timer": "1h"}));
    let config = json!({"targets": {"r": router}, "subscriptions": {"s": sampled("mtu", json!({}))}, "outputs": {"o": output}});
    collector.apply(&config).await;
    (collector, cap)
}

#[tokio::test]
async fn a_message_over_the_limit_ends_its_stream() {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(&vec![0; 17 << 20]).unwrap();
    let packed = packer.finish().unwrap();
    for frames in [frame(false, u32::MAX as usize, &[]), frame(true, packed.len(), &packed)] {
        collect(frames, event_file("out")).await.0.reaches("r", "failed", "16777216 bytes").await;
    }
}

#[tokio::test]
async fn a_path_or_a_message_that_would_swell_is_lost_and_the_next_is_not() {
    let short = named("short");
    let one = [3 << 3, 1];
    let objects = [b"[", &filled_with(br#"{"":0},"#)[..], b"0]"].concat();
    for (shape, notification) in [
        ("a long name", update(&named(&"a".repeat(4096)), &one)),
        ("elements", update(&filled_with(&field(3, &[])), &one)),
        ("keys", update(&filled_with(&field(3, &field(2, &[]))), &one)),
        ("updates", filled_with(&field(4, &[]))),
        ("deletes", filled_with(&field(5, &[]))),
        ("a wide list", update(&short, &field(8, &filled_with(&field(1, &[]))))),
        ("a deep list", update(&short, &nested_lists(200_000))),
        ("JSON", update(&short, &field(10, &objects))),
    ] {
        println!("{shape}");
        let frames = [response(&notification), response(&update(&named("next"), &one))];
        let (collector, _cap) = collect(frames.concat(), event_file("out")).await;
        let events = collector.events("out", |all| !all.is_empty()).await;
        assert_eq!(events[0]["values"], json!({"/next": 1}));
        page_with(collector.port, "/metrics", "lost_values_total{output=\"o\"} 1\n").await;
    }
}

#[tokio::test]
async fn a_message_that_would_swell_in_print_is_lost_and_the_next_is_not() {
    let deep = ["[".repeat(120), "0,".repeat(1 << 20), "0".into(), "]".repeat(120)].concat();
    let indented = json!({"type": "file", "filename": "out", "format": "json", "multiline": true, "indent": " ".repeat(8)});
    let tag = field(2, &[field(1, b"k"), field(2, &[1; 4000])].concat());
    let repeated = [field(2, &field(3, &tag)), field(5, &[]).repeat(200_000)].concat();
    for (notification, output, lost) in [
        (update(&named("a"), &field(10, deep.as_bytes())), indented, 1),
        (repeated, event_file("out"), 200_000),
    ] {
        let frames = [response(&notification), response(&update(&named("next"), &[3 << 3, 1]))];
        let (collector, _cap) = collect(frames.concat(), output).await;
        assert!(logged(&collector.file("out"), "next").await.len() < 1000);
        let counted = format!("lost_values_total{{output=\"o\"}} {lost}\n");
        page_with(collector.port, "/metrics", &counted).await;
    }
}

#[tokio::test]
async fn a_few_large_values_do_not_wait_for_a_full_batch() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let database = axum::Router::new().fallback(async |_: Bytes| {});
    tokio::spawn(axum::serve(listener, database.layer(DefaultBodyLimit::disable())).into_future());
    let large = response(&update(&named("a"), &field(1, &vec![b'a'; 6 << 20])));
    let output = json!({"type": "influxdb", "url": url, "flush-timer": "1h"});
    let (collector, _cap) = collect(large.repeat(4), output).await;
    page_with(collector.port, "/metrics", "output_values_total{output=\"o\"} 3\n").await;
}
