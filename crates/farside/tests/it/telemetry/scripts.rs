//! Users' scripts, templates and actions, in a real collector.

use serde_json::{Value, json};

use super::rig::{Collector, Device, event_file, page_with, sampled, target};
use crate::harness::logged;
use crate::manifests::merged;

fn through(processor: &str) -> Value {
    merged(event_file(processor), json!({"event-processors": [processor]}))
}

#[tokio::test]
async fn a_script_that_passes_a_limit_is_stopped_and_stalls_no_other_output() {
    let starlark = |body: &str| json!({"event-starlark": {"source": format!("def apply(*events):\n  {body}")}});
    let endless = "for i in range(1 << 30):\n    for j in range(1 << 30):\n      pass";
    let template =
        json!({"msg-template": "{{ range 1000000000 }}{{ range 1000000000 }}{{ end }}{{ end }}"});
    let device = Device::plain().await;
    for (processor, more, cause) in [
        (
            json!({"event-drop": {"condition": "last(repeat(1))"}}),
            json!({}),
            "ran for more than 5s",
        ),
        (
            json!({"event-jq": {"expression": "\"a\" * 1000000000 | length"}}),
            json!({}),
            "more than 256 MiB",
        ),
        (
            json!({"event-allow": {"condition": "def f: 1 + f; f"}}),
            json!({}),
            "recursed too deeply",
        ),
        (starlark(endless), json!({}), "ran for more than 5s"),
        (
            starlark("events[0].tags['a'] = events[0].name * 1000000000"),
            json!({}),
            "more than 256 MiB",
        ),
        (starlark("events[0].tags['a'] = 1"), json!({}), "tags must be a dict of strings"),
        (starlark("pass"), template, "values are being lost: a "),
    ] {
        let collector = Collector::start().await;
        let config = json!({
            "targets": {"r": target(device.port, json!({}))},
            "subscriptions": {"s": sampled("mtu", json!({"mode": "ONCE", "stream-mode": null, "sample-interval": null}))},
            "processors": {"bad": processor, "good": starlark("events[0].name = 'seen'")},
            "outputs": {"bad": merged(through("bad"), more), "good": through("good")},
        });
        collector.apply(&config).await;
        assert_eq!(collector.events("good", |all| !all.is_empty()).await[0]["name"], "seen");
        collector.announces("outputs", cause).await;
        page_with(collector.port, "/metrics", "lost_values_total{output=\"bad\"} 1\n").await;
    }
}

#[tokio::test]
async fn a_script_runs_again_after_its_process_was_stopped() {
    let device = Device::plain().await;
    let collector = Collector::start().await;
    let source = "def apply(*events):\n  if events[0].name == 'large':\n    print(len(events[0].name * 100000000))";
    let once = json!({"mode": "ONCE", "stream-mode": null, "sample-interval": null});
    let mut config = json!({
        "targets": {"r": target(device.port, json!({}))},
        "subscriptions": {"large": sampled("mtu", once)},
        "processors": {"p": {"event-starlark": {"source": source}}},
        "outputs": {"p": through("p")},
    });
    collector.apply(&config).await;
    collector.announces("outputs", "more than 256 MiB").await;
    config["subscriptions"]["small"] = sampled("mtu", json!({}));
    collector.apply(&config).await;
    assert_eq!(collector.events("p", |all| !all.is_empty()).await[0]["name"], "small");
}

#[tokio::test]
async fn a_trigger_runs_the_files_actions_in_order() {
    let device = Device::plain().await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url =
        format!("http://{}/{{{{ index .Input.Tags \"source\" }}}}", listener.local_addr().unwrap());
    let echo = async |uri: axum::http::Uri, body: String| format!("{uri} {body}");
    let _server = tokio::task::JoinSet::from_iter([axum::serve(
        listener,
        axum::Router::new().fallback(echo),
    )
    .into_future()]);
    let trigger = json!({"condition": ".values[] == 9000", "actions": ["ask", "shell", "note"], "vars": {"word": "$(a b)"}});
    let collector = Collector::with_file(json!({
        "targets": {"r": target(device.port, json!({}))},
        "subscriptions": {"s": sampled("mtu", json!({}))},
        "processors": {"p": {"event-trigger": trigger}},
        "outputs": {"p": through("p")},
        "actions": {
            "ask": {"type": "http", "method": "post", "url": url, "body": "{{ json .Input.Values }}"},
            "shell": {"type": "script", "shell": "/bin/sh", "command": "echo \"$word $ask\" >> calls; echo done"},
            "note": {"type": "template", "template": "{{ .Input.Name }} {{ .Env.shell.stdout }}", "output": "note"},
        },
    }))
    .await;
    logged(&collector.file("note"), "s done").await;
    collector.events("p", |all| all.len() > 5).await;
    let calls = std::fs::read_to_string(collector.file("calls")).unwrap();
    assert_eq!(calls, "$(a b) /r {\"/interfaces/interface/state/mtu\":9000}\n");
}
