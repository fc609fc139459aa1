//! The collector's outputs that need no server of another project.

use farside_collector::router::Router;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::{TcpListener, UdpSocket};

use super::rig::*;
use crate::harness::{eventually, free_port};

#[tokio::test]
async fn each_output_writes_its_form_and_a_stale_series_goes() {
    let collector = Collector::start().await;
    let device = Device::plain().await;
    let port = free_port();
    let tcp = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let udp = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let mut config = json!({
        "targets": {"lab/r1": target(device.port, json!({}))},
        "subscriptions": {"lab/p/s": sampled("mtu", json!({}))},
        "processors": {"short": {"event-strings": {"value-names": [".*"], "transforms": [{"path-base": {"apply-on": "name"}}]}}},
        "outputs": {
            "page": {"type": "prometheus", "listen": format!("127.0.0.1:{port}"), "metric-prefix": "gnmic", "append-subscription-name": true, "expiration": "2s"},
            "tcp": {"type": "tcp", "address": tcp.local_addr().unwrap(), "format": "event", "delimiter": "\n", "event-processors": ["short"]},
            "udp": {"type": "udp", "address": udp.local_addr().unwrap()},
        },
    });
    collector.apply(&config).await;
    let series = r#"gnmic_lab_p_s_interfaces_interface_state_mtu{interface_name="ethernet-1/1",source="lab/r1",subscription_name="lab/p/s"} 9000"#;
    page_with(port, "/metrics", series).await;
    let line = BufReader::new(tcp.accept().await.unwrap().0).lines().next_line().await.unwrap();
    assert_eq!(line.unwrap().parse::<Value>().unwrap()[0]["values"], json!({"mtu": 9000}));
    let mut datagram = Vec::with_capacity(4096);
    udp.recv_buf(&mut datagram).await.unwrap();
    let message: Value = serde_json::from_slice(&datagram).unwrap();
    assert_eq!(
        (&message["source"], &message["updates"]),
        (&json!("lab/r1"), &json!([{"Path": "mtu", "values": {"mtu": 9000}}]))
    );

    config["targets"] = json!({});
    collector.apply(&config).await;
    eventually("the series expires", async || !page(port, "/metrics").await.contains("mtu")).await;
}

#[tokio::test]
async fn a_slow_output_is_counted_and_stalls_no_other() {
    let collector = Collector::start().await;
    let device = Device::start(Router::new(4, Vec::new()), 0).await;
    let address = format!("127.0.0.1:{}", free_port());
    let stuck = json!({"type": "tcp", "address": address, "buffer-size": 2, "retry-interval": "100ms", "delimiter": "\n"});
    collector
        .apply(&json!({
            "targets": {"r": target(device.port, json!({}))}, "outputs": {"stuck": stuck, "fine": event_file("fine")},
            "subscriptions": {"s": sampled("", json!({"paths": ["/interfaces/interface/state/counters/in-octets"]}))},
        }))
        .await;
    let mut events = collector.announces("outputs", "messages are being dropped").await;
    events.until(&format!("cannot write to {address}")).await;
    let so_far = collector.events("fine", |_| true).await.len();
    collector.events("fine", |all| all.len() > so_far + 20).await;
    let metrics = page(collector.port, "/metrics").await;
    let dropped = |name| {
        metrics
            .lines()
            .find_map(|line| {
                line.strip_prefix(&format!(
                    "farside_collector_output_dropped_messages_total{{output=\"{name}\"}} "
                ))
            })
            .unwrap()
    };
    assert!(dropped("fine") == "0" && dropped("stuck") != "0", "{metrics}");

    let listener = TcpListener::bind(address).await.unwrap();
    let line = BufReader::new(listener.accept().await.unwrap().0).lines().next_line().await;
    assert!(line.unwrap().unwrap().contains("in-octets"));
}
