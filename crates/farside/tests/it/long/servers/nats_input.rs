//! What a NATS server may send a collector that has little memory.

use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufStream};
use tokio::net::TcpStream;

use super::{command, serve};
use crate::bad_input::Cap;
use crate::harness::{eventually, free_port};
use crate::telemetry::rig::{Collector, event_file, page, page_with};

const MOST_BYTES: usize = 16 << 20;

/// A collector under the cap, and a way to its one input.
struct Bus {
    collector: Collector,
    publisher: BufStream<TcpStream>,
    _cap: Cap,
    _server: tokio::process::Child,
}

impl Bus {
    async fn to(output: Value) -> Self {
        Self::with_limits("max_pending: 2GB, write_deadline: 300", output).await
    }

    async fn with_limits(limits: &str, output: Value) -> Self {
        let collector = Collector::start().await;
        let port = free_port();
        let settings = format!("max_payload: 20MB, {limits}\n");
        std::fs::write(collector.file("nats.conf"), settings).unwrap();
        let line = format!("nats-server -a 127.0.0.1 -p {port} -c nats.conf");
        let _server = serve(command(collector.folder(), &line), collector.folder(), port).await;
        let input = json!({"type": "nats", "address": format!("nats://127.0.0.1:{port}"), "outputs": ["o"]});
        collector.apply(&json!({"inputs": {"i": input}, "outputs": {"o": output}})).await;
        let mut publisher = BufStream::new(TcpStream::connect(("127.0.0.1", port)).await.unwrap());
        publisher.write_all(b"CONNECT {\"verbose\":false}\r\n").await.unwrap();
        let mut bus = Self { _cap: Cap::on(collector.process()), collector, publisher, _server };
        eventually("the input has subscribed", async || {
            bus.publish(r#"{"values":{"hello":1}}"#, 1).await;
            bus.count("values").await > 0
        })
        .await;
        bus
    }

    /// Returns once the server has them all.
    async fn publish(&mut self, payload: &str, times: usize) {
        let message = format!("PUB telemetry {}\r\n{payload}\r\n", payload.len());
        for _ in 0..times {
            self.publisher.write_all(message.as_bytes()).await.unwrap();
        }
        self.publisher.write_all(b"PING\r\n").await.unwrap();
        self.publisher.flush().await.unwrap();
        let mut answers = (&mut self.publisher).lines();
        while answers.next_line().await.unwrap().unwrap() != "PONG" {}
    }

    /// As if the collector had been busy meanwhile.
    async fn pile_up(&mut self, payload: &str, times: usize) {
        kill_process(self.collector.process(), Signal::STOP).unwrap();
        self.publish(payload, times).await;
        kill_process(self.collector.process(), Signal::CONT).unwrap();
    }

    async fn count(&self, what: &str) -> usize {
        let name = format!("farside_collector_output_{what}_total{{output=\"o\"}} ");
        let all = page(self.collector.port, "/metrics").await;
        all.lines().find_map(|line| line.strip_prefix(&name)?.parse().ok()).unwrap_or(0)
    }
}

fn list_of(item: &str, bytes: usize) -> String {
    format!("[{}{item}]", format!("{item},").repeat((bytes - 100) / (item.len() + 1)))
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn a_message_that_would_swell_is_lost_and_the_next_is_not() {
    let port = free_port();
    let output = json!({"type": "prometheus", "listen": format!("127.0.0.1:{port}"), "append-subscription-name": true});
    let mut bus = Bus::to(output).await;
    let values = Value::from_iter((0..20_000).map(|at| (format!("v{at}"), 1)));
    let long = "a".repeat(500_000);
    for (at, (shape, payload)) in [
        ("events", list_of("{}", MOST_BYTES)),
        ("a value", format!(r#"{{"values":{{"a":{}}}}}"#, list_of(r#"{"":0}"#, MOST_BYTES))),
        ("a tag for each value", json!({"tags": {"a": long}, "values": values}).to_string()),
        ("a name for each value", json!({"name": long, "values": values}).to_string()),
        ("its size", json!({"values": {"a": "a".repeat(MOST_BYTES)}}).to_string()),
    ]
    .into_iter()
    .enumerate()
    {
        bus.publish(&payload, 1).await;
        bus.publish(&json!({"values": {format!("next{at}"): 1}}).to_string(), 1).await;
        page_with(port, "/metrics", &format!("next{at}")).await;
        assert_eq!(bus.count("lost_values").await, at + 1, "{shape}");
    }
    let largest = list_of(r#"{"":0}"#, 1_200_000);
    bus.publish(&format!(r#"{{"values":{{"a":{largest},"within":1}}}}"#), 1).await;
    page_with(port, "/metrics", "within").await;
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn messages_queue_by_what_they_take_and_not_by_what_was_sent() {
    let reader = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = reader.local_addr().unwrap().to_string();
    let mut bus = Bus::to(json!({"type": "tcp", "address": address, "format": "event"})).await;
    // No one reads this, so the output is stuck from here on.
    bus.publish(&json!({"values": {"a": "a".repeat(15 << 20)}}).to_string(), 2).await;
    bus.publish(&format!(r#"{{"values":{{"a":{}}}}}"#, list_of(r#"{"":0}"#, 500_000)), 20).await;
    eventually("the queue is full", async || bus.count("dropped_messages").await >= 15).await;
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn no_message_of_a_burst_goes_uncounted() {
    let mut bus = Bus::to(event_file("out")).await;
    let burst = 300_000;
    bus.pile_up(r#"{"values":{"a":1}}"#, burst).await;
    eventually("all are written or dropped", async || {
        bus.count("values").await + bus.count("dropped_messages").await > burst
    })
    .await;
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn a_backlog_larger_than_the_cap_waits_at_the_server() {
    let mut bus = Bus::to(event_file("out")).await;
    let count = 250_000;
    bus.pile_up(&"x".repeat(4000), count).await;
    eventually("each is counted", async || bus.count("lost_values").await == count).await;
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn an_input_that_was_cut_off_says_so() {
    let mut bus = Bus::with_limits("max_pending: 20MB, write_deadline: 1", event_file("out")).await;
    bus.pile_up(&"x".repeat(4000), 20_000).await;
    bus.collector.announces("inputs", "may have missed messages").await;
}
