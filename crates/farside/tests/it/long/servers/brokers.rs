//! Kafka and JetStream, out and in, on real brokers.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use farside_node::{Authority, Identity};
use farside_sandbox::KafkaBroker;
use serde_json::{Value, json};

use super::{command, read, serve};
use crate::harness::{eventually, free_port};
use crate::manifests::merged;
use crate::telemetry::rig::{Collector, Device, event_file, page, sampled, target};

const OUTAGE: Duration = Duration::from_secs(60);

pub fn kafka_jars() -> PathBuf {
    Path::new(&std::env::var_os("FARSIDE_SERVERS").unwrap()).join("kafka")
}

/// Gives the folder of `ca`, `server` and `client`, each a `.crt` and a `.key`.
fn certificates(folder: &Path) -> PathBuf {
    let authority = Authority::open(folder, "ca").unwrap();
    for (name, hosts) in [("server", vec!["127.0.0.1".into()]), ("client", Vec::new())] {
        authority.issue(name, Identity::user(name), hosts).unwrap();
    }
    folder.join("pki")
}

async fn count(collector: &Collector, what: &str, output: &str) -> u64 {
    let name = format!("farside_collector_output_{what}_total{{output=\"{output}\"}} ");
    let all = page(collector.port, "/metrics").await;
    all.lines().find_map(|line| line.strip_prefix(&name)?.parse().ok()).unwrap()
}

/// A collector that samples a router of its own.
async fn writer(outputs: Value) -> (Collector, Device) {
    let collector = Collector::start().await;
    let device = Device::plain().await;
    let targets = json!({"r": target(device.port, json!({}))});
    collector.apply(&json!({"targets": targets, "subscriptions": {"s": sampled("mtu", json!({}))}, "outputs": outputs})).await;
    (collector, device)
}

/// Each input writes to a file of its own name.
async fn reader(mut inputs: Value) -> Collector {
    let mut outputs = json!({});
    for (name, input) in inputs.as_object_mut().unwrap() {
        input["outputs"] = json!([name]);
        outputs[name] = event_file(name);
    }
    let collector = Collector::start().await;
    collector.apply(&json!({"inputs": inputs, "outputs": outputs})).await;
    collector
}

/// For an output `bus` that cannot write. The output `small` has a short queue, and `copy` is a file.
/// The broker comes back when `resume` is awaited.
async fn loses_nothing_in_an_outage(
    writer: &Collector,
    device: &Device,
    reader: &Collector,
    resume: impl Future,
) {
    let start = Instant::now();
    writer.announces("outputs", "cannot ").await;
    tokio::time::sleep(OUTAGE.saturating_sub(start.elapsed())).await;
    let _server = resume.await;
    device.router.is_paused.store(true, Relaxed);
    let sent = || device.router.values_sent.load(Relaxed);
    eventually("each value is written, or counted as dropped", async || {
        let dropped = count(writer, "dropped_messages", "small").await;
        count(writer, "values", "bus").await == sent()
            && dropped > 0
            && count(writer, "values", "small").await + dropped == sent()
    })
    .await;
    let times = |all: &[Value]| {
        std::collections::BTreeSet::from_iter(all.iter().map(|event| event["timestamp"].as_i64()))
    };
    let mut expected = times(&writer.events("copy", |all| all.len() as u64 == sent()).await);
    // A new group of Kafka's reads only what came after its input started.
    let first = reader.events("bus", |all| !all.is_empty()).await[0]["timestamp"].as_i64();
    expected.retain(|time| *time >= first);
    assert!(expected.len() > 300, "{}", expected.len());
    reader.events("bus", |all| times(all) == expected).await;
    assert_eq!(count(writer, "lost_values", "bus").await, 0);
}

fn outage_outputs(bus: Value, small: Value) -> Value {
    let small = merged(merged(bus.clone(), small), json!({"buffer-size": 10}));
    json!({"bus": bus, "small": small, "copy": event_file("copy")})
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn kafka_that_is_down_for_a_minute_loses_nothing() {
    let mut broker = KafkaBroker::start(&kafka_jars(), &[], "", &[]).await.unwrap();
    let bus = json!({"type": "kafka", "address": broker.address});
    let (writer, device) = writer(outage_outputs(bus.clone(), json!({"topic": "small"}))).await;
    let reader = reader(json!({"bus": bus})).await;
    reader.events("bus", |all| !all.is_empty()).await;
    broker.kill().await.unwrap();
    reader.announces("inputs", "cannot read from Kafka").await;
    loses_nothing_in_an_outage(&writer, &device, &reader, async { broker.resume().await.unwrap() })
        .await;
}

/// Gives a token that Kafka's default validator takes.
async fn issue_token(headers: axum::http::HeaderMap, body: String) -> String {
    assert_eq!(
        (&*body, headers["authorization"].as_bytes()),
        ("grant_type=client_credentials", &b"Basic dTpob3JzZQ=="[..])
    );
    let now = jiff::Timestamp::now().as_second();
    let [header, claims] =
        [json!({"alg": "none"}), json!({"sub": "u", "iat": now - 5, "exp": now + 600})]
            .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    json!({"access_token": format!("{header}.{claims}."), "expires_in": 600}).to_string()
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn kafka_is_reached_with_tls_and_each_login_and_codec() {
    let folder = tempfile::tempdir().unwrap();
    let pki = certificates(folder.path());
    std::fs::write(
        pki.join("server.pem"),
        read(pki.join("server.key")) + &read(pki.join("server.crt")),
    )
    .unwrap();
    let [mutual, login] = [free_port(), free_port()];
    let module = |name: &str, class: &str, rest: &str| {
        format!(
            "listener.name.sasl_ssl.{name}.sasl.jaas.config=org.apache.kafka.common.security.{class}LoginModule required {rest};"
        )
    };
    let properties = [
        format!(
            "ssl.keystore.type=PEM\nssl.keystore.location={}",
            pki.join("server.pem").display()
        ),
        format!(
            "ssl.truststore.type=PEM\nssl.truststore.location={}",
            pki.join("ca.crt").display()
        ),
        "listener.name.ssl.ssl.client.auth=required\nmessage.max.bytes=20000".into(),
        "sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER".into(),
        module("plain", "plain.Plain", "user_u=\"horse\""),
        module("scram-sha-256", "scram.Scram", ""),
        module("scram-sha-512", "scram.Scram", ""),
        module(
            "oauthbearer",
            "oauthbearer.OAuthBearer",
            "unsecuredLoginStringClaim_sub=\"broker\"",
        ),
    ];
    let users = [
        "--add-scram=SCRAM-SHA-256=[name=u,password=horse]",
        "--add-scram=SCRAM-SHA-512=[name=u,password=horse]",
    ];
    let listeners = [("SSL", mutual), ("SASL_SSL", login)];
    let broker = KafkaBroker::start(&kafka_jars(), &listeners, &properties.join("\n"), &users)
        .await
        .unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let token_url = format!("http://{}/token", listener.local_addr().unwrap());
    let _issuer = tokio::task::JoinSet::from_iter([axum::serve(
        listener,
        axum::Router::new().fallback(issue_token),
    )
    .into_future()]);

    let tls = json!({"ca-file": pki.join("ca.crt")});
    let at = |port: u16, more| {
        merged(json!({"type": "kafka", "address": format!("127.0.0.1:{port}"), "tls": tls}), more)
    };
    let sasl = |mechanism: &str, password: &str| {
        at(
            login,
            json!({"sasl": {"mechanism": mechanism, "user": "u", "password": password, "token-url": token_url}}),
        )
    };
    let certificate =
        json!({"tls": {"cert-file": pki.join("client.crt"), "key-file": pki.join("client.key")}});
    let mut outputs = json!({});
    let mut inputs = json!({});
    let cases = [
        ("gzip", at(mutual, certificate)),
        ("snappy", sasl("", "horse")),
        ("zstd", sasl("scram-sha-256", "horse")),
        ("lz4", merged(sasl("SCRAM-SHA-512", "horse"), json!({"format": "proto"}))),
        ("none", sasl("OAUTHBEARER", "horse")),
    ];
    for (codec, entry) in &cases {
        outputs[codec] = merged(
            entry.clone(),
            json!({"topic-prefix": codec, "compression-codec": codec, "insert-key": true, "required-acks": "wait-for-all"}),
        );
        inputs[codec] =
            merged(entry.clone(), json!({"topics": format!("{codec}_s_r"), "group-id": codec}));
    }
    outputs["wrong"] = sasl("PLAIN", "wrong-horse");
    outputs["untrusted"] =
        merged(sasl("PLAIN", "horse"), json!({"tls": {"ca-file": pki.join("client.crt")}}));
    outputs["large"] =
        json!({"type": "kafka", "address": broker.address, "msg-template": "a".repeat(30_000)});
    inputs["wrong"] = sasl("SCRAM-SHA-256", "wrong-horse");
    let (writer, _device) = writer(outputs).await;
    let reader = reader(inputs).await;
    for (codec, _) in cases {
        let event = &reader.events(codec, |all| !all.is_empty()).await[0];
        let found = json!([event["name"], event["tags"]["source"], event["values"]]);
        assert_eq!(found, json!(["s", "r", {"/interfaces/interface/state/mtu": 9000}]), "{codec}");
    }
    let mut states = writer.announces("outputs", "Invalid username or password").await;
    states.until("certificate verify failed").await;
    states.until("Kafka refuses a message").await;
    assert!(
        count(&writer, "lost_values", "large").await > 0
            && count(&writer, "values", "large").await == 0
    );
    let shown = reader.announces("inputs", "Authentication failed").await.1 + &states.1;
    assert!(
        ![shown, read(writer.file("collector.log")), read(reader.file("collector.log"))]
            .concat()
            .contains("horse")
    );
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn jetstream_that_is_down_for_a_minute_loses_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let pki = certificates(folder.path());
    let port = free_port();
    let flags = "--tls --tlscert pki/server.crt --tlskey pki/server.key --user u --pass horse";
    let line = format!("nats-server -a 127.0.0.1 -p {port} -js -sd store {flags}");
    let start = || serve(command(folder.path(), &line), folder.path(), port);
    let mut server = start().await;
    let nats = json!({"type": "jetstream", "address": format!("127.0.0.1:{port}"), "username": "u", "password": "horse", "tls": {"ca-file": pki.join("ca.crt")}, "stream": "bus"});
    let bus = merged(nats.clone(), json!({"create-stream": {"storage": "file"}}));
    let mut outputs = outage_outputs(bus.clone(), json!({"stream": "small"}));
    let by_target =
        json!({"stream": "named", "format": "proto", "subject-format": "subscription.target"});
    outputs["named"] = merged(bus.clone(), by_target.clone());
    outputs["paths"] = merged(
        bus.clone(),
        json!({"stream": "paths", "subject-format": "subscription.target.pathKeys"}),
    );
    outputs["outside"] = merged(
        bus.clone(),
        json!({"stream": "outside", "create-stream": {"subjects": ["elsewhere"]}}),
    );
    outputs["large"] =
        merged(bus, json!({"stream": "large", "create-stream": {"max-msg-size": 10}}));
    let (writer, device) = writer(outputs).await;
    let leaf = json!({"stream": "paths", "subjects": ["paths.s.r.interfaces.interface.{name=ethernet-1/1}.state.mtu"]});
    let reader = reader(json!({"bus": nats, "named": merged(nats.clone(), by_target), "paths": merged(nats.clone(), leaf)})).await;
    for name in ["bus", "named", "paths"] {
        let event = &reader.events(name, |all| !all.is_empty()).await[0];
        assert_eq!([&event["name"], &event["tags"]["source"]], ["s", "r"], "{name}");
    }
    writer
        .announces("outputs", "too large for the stream")
        .await
        .until("lacks a message's subject")
        .await;
    // It acknowledges what it has not yet synced, so it is stopped and not killed.
    rustix::process::kill_process(crate::bare::pid_of(&server), rustix::process::Signal::INT)
        .unwrap();
    server.wait().await.unwrap();
    loses_nothing_in_an_outage(&writer, &device, &reader, start()).await;
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn a_backlog_waits_at_the_broker_for_an_output_that_is_refused_or_has_a_short_queue() {
    let folder = tempfile::tempdir().unwrap();
    let port = free_port();
    let line = format!("nats-server -a 127.0.0.1 -p {port} -js -sd store");
    let _server = serve(command(folder.path(), &line), folder.path(), port).await;
    let nats =
        json!({"type": "jetstream", "address": format!("127.0.0.1:{port}"), "stream": "bus"});
    let gnmi_server = json!({"address": format!("127.0.0.1:{}", free_port())});
    let reader = Collector::with_file(json!({"gnmi-server": gnmi_server})).await;
    let mut config = json!({"inputs": {"i": nats}, "outputs": {"o": {"type": "snmp"}}});
    let (writer, device) = writer(json!({"bus": merged(nats, json!({"create-stream": {}}))})).await;
    assert!(reader.post(config.to_string().into(), "identity").await.1.contains("snmp"));
    reader.announces("inputs", "running").await;
    eventually("there is a backlog", async || count(&writer, "values", "bus").await > 40).await;
    device.router.is_paused.store(true, Relaxed);

    config["outputs"]["o"] = merged(event_file("o"), json!({"buffer-size": 4}));
    reader.apply(&config).await;
    reader.events("o", |all| all.len() as u64 == device.router.values_sent.load(Relaxed)).await;
    assert_eq!(count(&reader, "dropped_messages", "o").await, 0);
}
