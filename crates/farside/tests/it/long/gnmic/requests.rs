//! What a router is asked.

use serde_json::json;

use super::pair::{Pair, Side, progress};

#[tokio::test]
#[ignore = "needs gnmic"]
async fn each_subscription_makes_the_same_request() {
    let subscriptions = farside_manifest::parse_document(
        br#"
plain: {paths: ["/a[k=1/2]/b", "oc:/c"]}
beat: {paths: [/beat], stream-mode: sample, sample-interval: 5s, heartbeat-interval: 60s}
quiet: {paths: [/quiet], stream-mode: Sample, suppress-redundant: true, heartbeat-interval: 60s}
change: {paths: [/change], stream-mode: on_change, sample-interval: 5s, heartbeat-interval: 1m, updates-only: true}
defined: {paths: [/defined], sample-interval: 1s, heartbeat-interval: 2s, encoding: Proto, qos: 0, depth: 2}
root: {prefix: /, paths: [/root], models: [m]}
bare: {prefix: "oc:/only"}
named: {paths: [/named], set-target: true}
given: {paths: [/given], set-target: true, target: t, encoding: null}
once: {paths: [/once], mode: once, sample-interval: 1s}
mixed:
  stream-subscriptions:
  - {paths: [/x], stream-mode: on-change}
  - {paths: [/y], stream-mode: sample, sample-interval: 3s}
"#,
    );
    let subscriptions = subscriptions.unwrap();
    let count = subscriptions.as_object().unwrap().len();
    let file = json!({
        "username": "overridden", "password": 1234, "encoding": "Json_Ietf", "metadata": {"Tenant": "a"},
        "subscriptions": subscriptions, "outputs": {"progress": progress()},
    });
    let pair = Pair::start(|_| file.clone()).await;
    let has_all = async |side: &Side| side.device.router.requests.lock().len() == count;
    pair.assert_same(&["requests".into()], has_all, async |side, _| {
        let requests = side.device.router.requests.lock().clone();
        let describe = |(headers, request): (axum::http::HeaderMap, _)| {
            let login = ["username", "password", "tenant"]
                .map(|name| headers.get(name).map(|value| value.to_str().unwrap().to_owned()));
            format!("{login:?} {request:?}")
        };
        requests.into_iter().map(describe).collect()
    })
    .await;
}
