//! The engine deletes nothing by accident, and says what it leaves.

use farside_api::{Object, ObjectRef, kinds};
use serde_json::{Value, json};

use crate::harness::{Case, eventually, has, until};
use crate::manifests::{
    config_map, deployment, job, kustomization, merged, named, object, release,
};

const APPLIED: &str = "ReconciliationSucceeded";

impl Case {
    /// Waits for an Event on the hub which says that something was left behind.
    pub async fn left_behind(&self, namespace: &str, words: &str) {
        eventually(&format!("an Event says {words:?}"), async || {
            let events = self
                .hub
                .list_by_fields(&kinds::EVENT, namespace, "reason=LeftBehind")
                .await
                .unwrap();
            events.iter().any(|event| event.text("/message").unwrap().contains(words))
        })
        .await;
    }

    async fn has_live_namespace(&self, name: &str) -> bool {
        let found = self.site.get(&ObjectRef::new(kinds::NAMESPACE, "", name)).await.unwrap();
        found.is_some_and(|found| !found.is_deleting())
    }
}

fn namespace(name: &str) -> String {
    object(&kinds::NAMESPACE, name, json!({})).to_string()
}

#[tokio::test]
async fn only_a_namespace_that_it_created_is_pruned() {
    let case = Case::new("borrowed").await;
    let spec = json!({"targetNamespace": ""});
    let both = [("a.yaml", namespace("borrowed")), ("b.yaml", namespace("borrowed-own"))];
    let first = case.commit(&both).await;
    let name = case.apply(kustomization(case.name, spec)).await;
    case.wait_for_ready(&name, APPLIED, &first).await;
    case.reconcile(&name).await;
    let second = case.commit(&[("notes.txt", String::new())]).await;
    case.wait_for_ready(&name, APPLIED, &second).await;
    assert!(
        case.has_live_namespace("borrowed").await && !case.has_live_namespace("borrowed-own").await
    );
    case.left_behind("default", "left Namespace/borrowed on").await;

    case.publish(
        "1.0.0",
        &[
            ("templates/a.yaml", namespace("borrowed")),
            ("templates/b.yaml", namespace("borrowed-chart")),
        ],
    )
    .await;
    let name = case.apply(release(case.name, json!({}))).await;
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    case.delete(&name).await;
    assert!(
        case.has_live_namespace("borrowed").await
            && !case.has_live_namespace("borrowed-chart").await
    );
}

#[tokio::test]
async fn a_variable_that_goes_missing_prunes_nothing_and_hidden_files_count() {
    let case = Case::new("unset").await;
    case.commit(&[
        (".data.yaml", config_map("data${slice}", "1")),
        (".lint.yaml", "rules: {}".into()),
    ])
    .await;
    let variables = |data| object(&kinds::CONFIG_MAP, "unset", json!({"data": data}));
    case.apply(variables(json!({"slice": "blue"}))).await;
    let spec = json!({"postBuild": {"substituteFrom": [{"kind": "ConfigMap", "name": "unset"}]}});
    let name = case.apply(kustomization(case.name, spec)).await;
    case.wait_for_ready(&name, APPLIED, "").await;
    case.apply(variables(json!({"slise": "blue"}))).await;
    case.wait_for_ready(&name, "BuildFailed", "the variable slice is not set").await;
    assert!(case.site_has(kinds::CONFIG_MAP, "datablue").await);
}

#[tokio::test]
async fn a_key_that_leaves_string_data_leaves_the_secret() {
    let case = Case::new("revoked").await;
    let secret =
        |name, data: &Value| object(&kinds::SECRET, name, json!({"stringData": data})).to_string();
    for (version, data) in
        [("1.0.0", json!({"kept": "1", "revoked": "2"})), ("2.0.0", json!({"kept": "1"}))]
    {
        case.commit(&[("a.yaml", secret("applied", &data))]).await;
        case.publish(version, &[("templates/a.yaml", secret("installed", &data))]).await;
        case.apply(kustomization(case.name, json!({}))).await;
        case.apply(release(case.name, json!({}))).await;
        let keys = |data: &Value| Vec::from_iter(data.as_object().unwrap().keys().cloned());
        for name in ["applied", "installed"] {
            let is_so = |found: Option<&Object>| {
                found.is_some_and(|found| keys(&found.body["data"]) == keys(&data))
            };
            until(&case.site, &case.at_site(kinds::SECRET, name), is_so).await;
        }
    }
}

#[tokio::test]
async fn a_change_of_cluster_moves_what_was_delivered_or_says_what_it_left() {
    let case = Case::new("moved").await;
    case.apply(object(&kinds::NAMESPACE, case.name, json!({}))).await;
    case.commit(&[("a.yaml", config_map("applied", "1"))]).await;
    case.publish("1.0.0", &[("templates/a.yaml", config_map("installed", "1"))]).await;
    let both = [
        (case.apply(kustomization(case.name, json!({}))).await, APPLIED),
        (case.apply(release(case.name, json!({}))).await, "InstallSucceeded"),
    ];
    let point_at = async |kubeconfig: Value| {
        for (name, _) in &both {
            case.change(name, json!({"kubeConfig": kubeconfig})).await;
        }
        for (name, reason) in &both {
            case.wait_for_ready(name, reason, "").await;
        }
    };
    let uids = async |cluster: &farside_cluster::Cluster| {
        let mut all = cluster.list(&kinds::CONFIG_MAP, case.name, "").await.unwrap();
        all.retain(|map| map.name() != "kube-root-ca.crt");
        Vec::from_iter(all.iter().map(|map| map.uid().to_owned()))
    };
    point_at(json!({"secretRef": {"name": "site-1-kubeconfig"}})).await;
    let first = uids(&case.site).await;

    // Another kubeconfig for the same cluster disturbs nothing.
    let other = std::fs::read_to_string(case.layout.kubeconfig("site-1")).unwrap();
    let copy = case
        .apply(object(&kinds::SECRET, case.name, json!({"stringData": {"value": other}})))
        .await;
    point_at(json!({"secretRef": {"name": case.name}})).await;
    assert_eq!((first.len(), uids(&case.site).await), (2, first));

    point_at(Value::Null).await;
    assert_eq!((uids(&case.site).await.len(), uids(&case.hub).await.len()), (0, 2));

    point_at(json!({"secretRef": {"name": case.name}})).await;
    case.delete(&copy).await;
    point_at(Value::Null).await;
    assert_eq!(uids(&case.site).await.len(), 2);
    has(
        &case.hub,
        &both[0].0,
        "Orphaned=True/LeftBehind",
        "ConfigMap/moved/applied on the cluster of the Secret moved",
    )
    .await;
    has(&case.hub, &both[1].0, "Orphaned=True/LeftBehind", "the Helm release moved/moved").await;
}

#[tokio::test]
async fn a_tenant_goes_whole_and_says_what_it_left_at_the_site() {
    let case = Case::new("evicted").await;
    let tenant = case.apply(object(&kinds::NAMESPACE, case.name, json!({}))).await;
    let within = async |manifest| {
        case.apply(merged(manifest, json!({"metadata": {"namespace": case.name}}))).await
    };
    std::fs::copy(case.layout.kubeconfig("site-1"), case.file("kubeconfig")).unwrap();
    case.farside("-n evicted site import site-1 --from evicted-kubeconfig");
    case.origin
        .commit(
            "git/evicted",
            "main",
            &crate::manifests::tree(&[("a.yaml", config_map("applied", "1"))]),
        )
        .unwrap();
    let git =
        json!({"url": case.origin.url("git/evicted"), "ref": {"branch": "main"}, "interval": "1h"});
    within(object(&kinds::GIT_REPOSITORY, case.name, json!({"spec": git}))).await;
    case.wait_for_ready(&within(kustomization(case.name, json!({}))).await, APPLIED, "").await;
    let set = case
        .app_set(json!({"selector": {}, "removalLimit": 0, "template": {"values": {"word": "w"}}}));
    case.wait_for_ready(&within(set).await, "RolledOut", "1 of 1").await;

    case.delete(&tenant).await;
    case.left_behind(
        "farside-system",
        "Kustomization/evicted/evicted: left ConfigMap/evicted/applied",
    )
    .await;
    case.left_behind("farside-system", "left the Helm release evicted/app").await;
    assert!(
        case.site_has(kinds::DEPLOYMENT, "web").await
            && case.site_has(kinds::CONFIG_MAP, "applied").await
    );
}

#[tokio::test]
async fn a_job_that_its_ttl_removes_is_judged_by_how_it_ended() {
    let case = Case::new("brief").await;
    let brief = |name, command| {
        let job = job(name, None, json!({"command": [command]})).parse().unwrap();
        merged(job, json!({"spec": {"ttlSecondsAfterFinished": 0}})).to_string()
    };
    let hook = job("afterwards", Some("post-install"), json!({"command": ["sleep", "2"]}));
    case.publish(
        "1.0.0",
        &[("templates/a.yaml", brief("good", "true")), ("templates/b.yaml", hook)],
    )
    .await;
    case.commit(&[("a.yaml", brief("bad", "false"))]).await;
    let failing = case.apply(kustomization(case.name, json!({"wait": true}))).await;
    case.wait_for_ready(&case.apply(release(case.name, json!({}))).await, "InstallSucceeded", "")
        .await;
    case.wait_for_ready(&failing, "HealthCheckFailed", "Job/brief/bad").await;
}

#[tokio::test]
async fn an_upgrade_that_is_uninstalled_is_installed_again() {
    let case = Case::new("afresh").await;
    let web = deployment(
        "web",
        json!({"image": "{{ if .Release.IsUpgrade }}localhost/never-pushed:1{{ else }}{{ .Values.image }}{{ end }}"}),
    );
    case.publish("1.0.0", &[("templates/web.yaml", web)]).await;
    let upgrade = json!({"timeout": "2s", "remediation": {"strategy": "uninstall", "remediateLastFailure": true}});
    let spec = json!({"upgrade": upgrade, "values": {"image": farside_sandbox::BUSYBOX_IMAGE}});
    let name = case.apply(named(case.name, release(case.name, spec))).await;
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    let first = case.fetch(kinds::DEPLOYMENT, "web").await;
    case.change(&name, json!({"values": {"any": 1}})).await;
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    assert_ne!(case.fetch(kinds::DEPLOYMENT, "web").await.uid(), first.uid());
}
