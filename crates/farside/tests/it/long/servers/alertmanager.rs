//! Alerts, in a real Alertmanager.

use farside_api::kinds;
use serde_json::{Value, json};

use super::{folder, program, serve};
use crate::harness::{Case, eventually, free_port};
use crate::manifests::*;

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn a_failure_fires_an_alert() {
    let case = Case::new("alertmanager").await;
    let settings = json!({"route": {"receiver": "none"}, "receivers": [{"name": "none"}]});
    let folder = folder(&case, &[("alertmanager.yml", settings.to_string())]);
    let port = free_port();
    let flags = format!(
        "--config.file=alertmanager.yml --storage.path=data --cluster.listen-address= --web.listen-address=127.0.0.1:{port}"
    );
    // Debian's build reads its templates from where its package would have put them.
    let script = format!(
        r#"mount --bind "$0"/../debian/usr/share /usr/share && exec "$0"/prometheus-alertmanager {flags}"#
    );
    let mut server = std::process::Command::new("unshare");
    server
        .args(["--user", "--map-root-user", "--mount", "sh", "-c", &script])
        .arg(program(""))
        .current_dir(&folder);
    let _server = serve(server, &folder, port).await;
    let address = format!("http://127.0.0.1:{port}/api/v2/alerts");
    case.apply(object(
        &kinds::PROVIDER,
        case.name,
        json!({"spec": {"type": "alertmanager", "address": address}}),
    ))
    .await;
    let sources = json!([{"kind": "GitRepository", "name": case.name}]);
    let spec = json!({"providerRef": {"name": case.name}, "eventSources": sources, "eventMetadata": {"on-call": "core"}});
    case.apply(object(&kinds::ALERT, case.name, json!({"spec": spec}))).await;
    let spec = json!({"url": case.origin.url("git/absent"), "interval": "1h"});
    case.apply(object(&kinds::GIT_REPOSITORY, case.name, json!({"spec": spec}))).await;

    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let mut alerts = Value::Null;
    eventually("an alert is active", async || {
        alerts = client.get(&address).send().await.unwrap().text().await.unwrap().parse().unwrap();
        alerts[0]["status"]["state"] == "active"
    })
    .await;
    let labels =
        ["alertname", "severity", "name", "on_call"].map(|name| &alerts[0]["labels"][name]);
    assert_eq!(labels, ["FluxGitRepositoryGitoperationfailed", "error", case.name, "core"]);
}
