//! The alerts against promtool, and the image against a registry.

use serde_json::{Value, json};

use super::{command, folder, run, serve};
use crate::harness::{Case, free_port, succeeded, until};
use crate::manifests::*;

#[test]
#[ignore = "long; .ci/servers runs it"]
fn promtool_takes_the_alerts_and_the_dashboards_queries() {
    let folder = tempfile::tempdir().unwrap();
    let alerts = include_str!("../../../../../../deploy/alerts.yaml");
    let dashboard: Value = include_str!("../../../../../../deploy/dashboard.json").parse().unwrap();
    let queries = dashboard["panels"].as_array().unwrap().iter().map(
        |panel| json!({"record": format!("panel{}", panel["id"]), "expr": panel["targets"][0]["expr"]}),
    );
    let series = |name: &str, values: &str| json!({"series": name, "values": values});
    let firing = |time: &str, names: &[&str]| {
        let samples = names
            .iter()
            .map(|name| json!({"labels": format!("{{alertname=\"{name}\"}}"), "value": 1}));
        json!({"expr": "count by (alertname) (ALERTS{alertstate='firing'})", "eval_time": time, "exp_samples": samples.collect::<Value>()})
    };
    let case = json!({
        "interval": "1m",
        "input_series": [
            series("farside_leader{instance='a'}", "1+0x20 stale"), series("farside_build_info{instance='a',role='hub'}", "1+0x20 stale"),
            series("farside_leader{instance='b'}", "1+0x40"), series("farside_build_info{instance='b',role='operator'}", "1+0x40"),
            series("farside_objects{kind='NFDeployment',ready='False',reason='NotReady'}", "0+0x5 2+0x10 0+0x25"),
        ],
        "promql_expr_test": [firing("5m", &[]), firing("15m", &["FarsideFunctionsFailing"]), firing("30m", &["FarsideHubDown"])],
    });
    let files = [
        ("alerts.yaml", alerts.into()),
        (
            "panels.yaml",
            json!({"groups": [{"name": "panels", "rules": queries.collect::<Value>()}]})
                .to_string(),
        ),
        ("cases.yaml", json!({"rule_files": ["alerts.yaml"], "tests": [case]}).to_string()),
    ];
    tree(&files).write_to(folder.path()).unwrap();
    crate::apps::assert_contains(
        &run(folder.path(), "promtool check rules alerts.yaml panels.yaml"),
        &["SUCCESS: 8 rules", "SUCCESS: 12 rules"],
    );
    run(folder.path(), "promtool test rules cases.yaml");
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn the_image_is_pushed_loaded_from_there_and_runs() {
    let case = Case::new("pushed-image").await;
    let port = free_port();
    let settings = json!({"version": 0.1, "storage": {"filesystem": {"rootdirectory": "store"}}, "http": {"addr": format!("127.0.0.1:{port}")}});
    let folder = folder(&case, &[("registry.yml", settings.to_string())]);
    let _registry =
        serve(command(&folder, "docker-registry serve registry.yml"), &folder, port).await;
    let name = format!("127.0.0.1:{port}/team/farside:1");
    case.farside(&format!("image --name {name} --push --insecure"));
    case.farside(&format!("sandbox load --dir . {name} --insecure"));
    let job = case
        .put(&merged(
            job("helm", None, json!({"image": name, "command": ["helm", "version"]}))
                .parse()
                .unwrap(),
            json!({"metadata": {"namespace": case.name}}),
        ))
        .await;
    until(&case.site, &job, |found| {
        found.is_some_and(|job| job.integer("/status/succeeded") == Some(1))
    })
    .await;
    assert!(
        succeeded(case.run("site-1", "kubectl -n pushed-image logs job/helm")).contains("Version:")
    );
}
