//! The bytes of each format, and Prometheus's series.

use serde_json::json;

use super::pair::{Pair, has_ended, progress};
use crate::manifests::merged;
use crate::telemetry::rig::page;

#[tokio::test]
#[ignore = "needs gnmic"]
async fn each_format_has_the_same_bytes() {
    let formats = [
        ("json", json!({"format": "json"})),
        ("default", json!({"format": ""})),
        ("indented", json!({"format": "json", "multiline": true, "indent": " "})),
        ("event", json!({})),
        ("overwritten", json!({"add-target": "overwrite"})),
        (
            "named",
            json!({"add-target": "overwrite", "target-template": r#"{{ index . "source" | toUpper }}-{{ replace (index . "subscription-name") "s" "t" }}"#}),
        ),
        (
            "templated",
            json!({"msg-template": r#"{{ range . }}{{ $name := .name }}{{ range $k, $v := .tags }}{{ printf "%s/%s=%q" $name (pathBase $k) $v }} {{ end }}{{ .timestamp }} {{ if .deletes }}{{ fromJSON .deletes }}{{ end }};{{ end }}"#}),
        ),
        ("filled", json!({"add-target": "if-not-present", "format": "json"})),
    ];
    let mut outputs = json!({"progress": progress()});
    for (name, keys) in &formats {
        outputs[name] = merged(json!({"type": "file", "filename": name}), keys.clone());
    }
    for subscription in [json!({"paths": ["/"]}), json!({"paths": ["/"], "target": "near"})] {
        let targets = json!({"Leaf1": {"event-tags": {"Rack": "A", "interface_name": "x"}}});
        let file = json!({"format": "event", "targets": targets, "subscriptions": {"S": subscription}, "outputs": outputs});
        let pair = Pair::start(|_| file.clone()).await;
        let names = formats.each_ref().map(|(name, _)| name.to_string());
        pair.assert_same(&names, has_ended, async |side, name| {
            side.read(name).lines().map(String::from).collect()
        })
        .await;
        assert!(names.iter().all(|name| !pair.gnmic.read(name).is_empty()));
    }
}

#[tokio::test]
#[ignore = "needs gnmic"]
async fn prometheus_gets_the_same_series() {
    for keys in [
        json!({}),
        json!({"strings-as-labels": true, "export-timestamps": true}),
        json!({"metric-prefix": "a-b", "append-subscription-name": true}),
    ] {
        let pair = Pair::start(|port| {
            let output = json!({"type": "prometheus", "listen": format!("127.0.0.1:{port}"), "expiration": "-1s"});
            let outputs = json!({"page": merged(output, keys.clone()), "progress": progress()});
            json!({"subscriptions": {"s": {"paths": ["/"]}}, "outputs": outputs})
        })
        .await;
        // Go prints a large number with an exponent. To Prometheus, an empty label is no label.
        let sample = |line: &str| {
            let (series, numbers) = line.rsplit_once("} ")?;
            let numbers =
                Vec::from_iter(numbers.split(' ').map(|number| number.parse::<f64>().unwrap()));
            let parts = series.split(['{', ',']).filter(|label| !label.ends_with("=\"\""));
            Some(format!("{:?} {numbers:?}", Vec::from_iter(parts)))
        };
        pair.assert_same(&["/metrics".into()], has_ended, async |side, path| {
            page(side.port, path).await.lines().filter_map(sample).collect()
        })
        .await;
        assert!(page(pair.gnmic.port, "/metrics").await.contains("state_in_octets{"));
    }
}
