//! Changes to a site's labels, variables and Secrets, at two Sites that lead to one real cluster.

use farside_api::rollout::{DecodedRollout, Phase};
use farside_api::{Object, ObjectRef, kinds};
use serde_json::{Value, json};

use crate::apps::assert_contains;
use crate::harness::{Case, eventually, failed, succeeded, until};
use crate::long::upgrades::closed_window;
use crate::manifests::{chart, config_map, deployment, merged, object};

/// A tenant with the Sites `a` and `b`, which back each other up, and an AppSet `smf` on both.
struct Pair(Case);

impl Pair {
    async fn new(name: &'static str) -> Self {
        let pair = Self(Case::new(name).await);
        let case = &pair.0;
        case.apply(object(&kinds::NAMESPACE, name, json!({}))).await;
        std::fs::copy(case.layout.kubeconfig("site-1"), case.file("kubeconfig")).unwrap();
        for site in ["a", "b"] {
            succeeded(pair.farside(&format!("site import {site} --from {name}-kubeconfig")));
        }
        succeeded(pair.inventory(
            "name,label.role,label.pair,var.mode\na,edge,oslo,one\nb,edge,oslo,one\n",
            "",
        ));
        pair.set_password("first-horse").await;

        let script = "if [ {{ .Values.mode }} = crash ]; then echo FATAL no peers; exit 3; fi; touch /tmp/up; sleep 9999";
        let probe = json!({"exec": {"command": ["test", "-e", "/tmp/up"]}, "periodSeconds": 1, "timeoutSeconds": 5});
        let web =
            deployment("web", json!({"command": ["sh", "-c", script], "readinessProbe": probe}));
        let files = [
            ("templates/web.yaml", web),
            (
                "templates/word.yaml",
                config_map("word", "{{ .Values.mode }} {{ .Values.password }}"),
            ),
        ];
        let repository = format!("charts/{name}");
        case.origin.publish_chart(&repository, &chart("1.0.0", &files)).unwrap();
        let source = json!({"chart": {"repository": case.origin.url(&repository), "name": "app", "version": "1.0.0"}});
        let template = json!({
            "source": source, "targetNamespace": format!("{name}-${{site.name}}"), "timeout": "25s",
            "overridesFrom": "smf", "values": {"mode": "${mode}"},
        });
        let rollout = json!({"soak": "0s", "rollBack": true, "budgets": [{"label": "pair"}]});
        let spec = json!({"selector": {"matchLabels": {"role": "edge"}}, "template": template, "rollout": rollout});
        pair.apply(object(&kinds::APP_SET, "smf", json!({"spec": spec}))).await;
        pair.wait_for_set("RolledOut", "2 of 2").await;
        pair
    }

    fn named(&self, kind: farside_api::Kind, name: &str) -> ObjectRef {
        ObjectRef::new(kind, self.0.name, name)
    }

    async fn apply(&self, manifest: Value) {
        self.0.apply(merged(manifest, json!({"metadata": {"namespace": self.0.name}}))).await;
    }

    async fn set_password(&self, password: &str) {
        let overrides = format!("- values: {{password: {password}}}");
        self.apply(object(
            &kinds::SECRET,
            "smf",
            json!({"stringData": {"overrides.yaml": overrides}}),
        ))
        .await;
    }

    fn farside(&self, line: &str) -> std::process::Output {
        self.0.run("hub", &format!("farside -n {} {line}", self.0.name))
    }

    fn inventory(&self, text: &str, flags: &str) -> std::process::Output {
        std::fs::write(self.0.file("sites.csv"), text).unwrap();
        self.farside(&format!("site create -f {}-sites.csv {flags}", self.0.name))
    }

    async fn wait_for_set(&self, reason: &str, words: &str) -> Object {
        self.0.wait_for_ready(&self.named(kinds::APP_SET, "smf"), reason, words).await
    }

    async fn word(&self, site: &str) -> Option<String> {
        let name = ObjectRef::new(kinds::CONFIG_MAP, &format!("{}-{site}", self.0.name), "word");
        Some(self.0.site.get(&name).await.unwrap()?.text("/data/key")?.into())
    }

    async fn reaches(&self, words: [&str; 2]) {
        let has = async || {
            [self.word("a").await, self.word("b").await] == words.map(|word| Some(word.to_owned()))
        };
        eventually(&format!("the sites have {words:?}"), has).await;
    }

    async fn rollout(&self, name: &str, holds: impl Fn(&DecodedRollout) -> bool) -> DecodedRollout {
        let is_so = |found: Option<&Object>| {
            found.and_then(DecodedRollout::from_object).is_some_and(|found| holds(&found))
        };
        DecodedRollout::from_object(
            &until(&self.0.hub, &self.named(kinds::ROLLOUT, name), is_so).await,
        )
        .unwrap()
    }
}

#[tokio::test]
async fn a_bad_variable_is_tried_at_one_site_and_taken_back() {
    let pair = Pair::new("bad-variable").await;
    assert_contains(
        &succeeded(pair.inventory("name,var.mode\na,crash\nb,crash\n", "")),
        &["AppSet smf gets new values"],
    );
    let undone = pair.rollout("smf-2", |rollout| rollout.status.phase == Some(Phase::Undone)).await;
    assert_eq!((undone.status.counts.undone, undone.status.counts.succeeded), (1, 0));
    pair.wait_for_set("RolloutStopped", "container main crashes").await;
    pair.reaches(["one first-horse"; 2]).await;
    let revisions = pair.0.hub.list(&kinds::APP, pair.0.name, "").await.unwrap();
    assert!(revisions.iter().any(|app| app.integer("/status/revision") == Some(1)));
    assert_contains(&succeeded(pair.farside("status")), &["smf-2", "Undone", "a canary failed"]);
    for object in ["appset/smf", "rollout/smf-2"] {
        assert_contains(
            &succeeded(pair.farside(&format!("why {object}"))),
            &["smf-2 is Undone", "FATAL no peers"],
        );
    }
    assert_contains(&succeeded(pair.farside("why site/a")), &["Site/bad-variable/a is Ready"]);

    // A fix at one site leaves the other's bad value held, and the undone Rollout's count.
    succeeded(pair.inventory("name,var.mode\nb,two\n", ""));
    pair.reaches(["one first-horse", "two first-horse"]).await;
    pair.rollout("smf-3", |rollout| rollout.status.phase == Some(Phase::Completed)).await;
    pair.wait_for_set("RolloutStopped", "smf-2").await;
    succeeded(pair.inventory("name,var.mode\na,one\n", ""));
    pair.wait_for_set("RolledOut", "").await;
    pair.rollout("smf-2", DecodedRollout::is_superseded).await;
    assert_contains(
        &succeeded(pair.farside("rollout status smf-2")),
        &["is Undone", "a canary failed", "1 undone"],
    );
}

#[tokio::test]
async fn a_secret_waits_for_a_partner_and_nothing_is_removed_by_accident() {
    let pair = Pair::new("guarded").await;
    // Otherwise the site that is down would be the canary, and hold the other back for that reason.
    pair.0
        .change(&pair.named(kinds::APP_SET, "smf"), json!({"rollout": {"canaries": {"count": 0}}}))
        .await;
    let import = pair.named(kinds::SECRET, "b-import");
    let kubeconfig = pair.0.hub.get(&import).await.unwrap().unwrap().body["data"].take();
    pair.0.hub.merge_patch(&import, &json!({"data": {"value": ""}})).await.unwrap();
    pair.0.wait_for_ready(&pair.named(kinds::APP, "smf.b"), "Unknown", "").await;
    pair.set_password("second-horse").await;
    pair.rollout("smf-2", |rollout| {
        rollout
            .status
            .waits
            .iter()
            .any(|wait| wait.to_string().contains("a: its budget is used up by a partner"))
    })
    .await;
    pair.reaches(["one first-horse"; 2]).await;
    let urgent = pair.farside("rollout resume appset/smf --ignore-budgets");
    assert_contains(&String::from_utf8_lossy(&urgent.stderr), &["Overriding budgets"]);
    assert_contains(&succeeded(urgent), &["it overrides budgets"]);
    pair.reaches(["one second-horse", "one first-horse"]).await;
    pair.0.hub.merge_patch(&import, &json!({"data": kubeconfig})).await.unwrap();
    pair.reaches(["one second-horse"; 2]).await;
    pair.wait_for_set("RolledOut", "").await;

    assert_contains(
        &succeeded(pair.inventory("name,var.ntp\na,10.0.0.1\n", "")),
        &["~ a\n    variable ntp: \"10.0.0.1\", new\n0 sites"],
    );
    let unpick = "name,label.role\na,\n";
    assert_contains(
        &succeeded(pair.inventory(unpick, "--dry-run")),
        &["would uninstall smf from a", "(dry run)"],
    );
    assert_contains(
        &failed(pair.inventory(unpick, "")),
        &["nothing was changed", "smf from a", "--yes"],
    );
    assert_contains(
        &failed(pair.farside("site delete a")),
        &["AppSet/guarded/smf: `kubectl -n guarded label site a role-`", "--orphan"],
    );
    assert_contains(&succeeded(pair.inventory(unpick, "--yes")), &["AppSet smf is uninstalled"]);
    until(&pair.0.hub, &pair.named(kinds::APP, "smf.a"), |found| found.is_none()).await;
    assert_eq!(pair.word("a").await, None);
    succeeded(pair.farside("site delete a"));

    assert_contains(
        &succeeded(pair.farside("site delete b --orphan")),
        &["Left running there: what AppSet/guarded/smf delivered"],
    );
    until(&pair.0.hub, &pair.named(kinds::APP, "smf.b"), |found| found.is_none()).await;
    pair.0.left_behind("guarded", "left the Helm release guarded-b/app").await;
    assert_eq!(pair.word("b").await.as_deref(), Some("one second-horse"));
}

#[tokio::test]
async fn a_variable_waits_for_its_window_and_an_app_of_the_first_release_is_not_touched() {
    let case = Case::alone("windowed").await;
    let site = super::site("site-1");
    let set = case.object_ref(kinds::APP_SET);
    let app = ObjectRef::new(kinds::APP, "default", "windowed.site-1");
    case.change(&site, json!({"variables": {"windowed": "one"}})).await;
    case.apply(object(
        &kinds::SECRET,
        case.name,
        json!({"stringData": {"overrides.yaml": "- values: {a: 1}"}}),
    ))
    .await;
    let template = json!({"values": {"word": "${windowed}"}, "overridesFrom": case.name});
    case.apply(case.app_set(json!({"selector": {"matchExpressions": []}, "template": template})))
        .await;
    case.wait_for_ready(&set, "RolledOut", "1 of 1").await;

    let inputs = farside_api::app_set::APPLIED_INPUTS;
    let before = case
        .hub
        .merge_patch(&app, &json!({"metadata": {"annotations": {inputs: null}}}))
        .await
        .unwrap();
    case.label("site-1", json!({"windowed": "yes"})).await;
    let adopted = until(&case.hub, &app, |app| app.unwrap().annotation(inputs).is_some()).await;
    assert_eq!(
        (adopted.generation(), adopted.integer("/status/revision")),
        (before.generation(), Some(1))
    );

    case.change(
        &site,
        json!({"maintenanceWindow": closed_window(), "variables": {"windowed": "two"}}),
    )
    .await;
    case.wait_for_ready(&set, "Progressing", "site-1: its maintenance window is closed").await;
    assert_eq!(case.word_at("site-1").await.as_deref(), Some("one"));
    succeeded(case.rollout("start", "--ignore-windows --wait --timeout 2m"));
    assert_eq!(case.word_at("site-1").await.as_deref(), Some("two"));
    case.wait_for_ready(&set, "RolledOut", "it overrides maintenance windows").await;
    case.change(&site, json!({"maintenanceWindow": null})).await;
    case.delete(&set).await;
    case.change(&site, json!({"variables": null})).await;
}

#[tokio::test]
async fn status_shows_a_cordoned_node_and_a_failing_workload_of_the_release() {
    let case = Case::alone("cordoned").await;
    let site = super::site("site-1");
    succeeded(case.run("site-1", "kubectl cordon node-1"));
    case.wait_for_ready(&site, "Ready", "cordoned: node-1").await;
    assert_contains(&case.farside("status"), &["cordoned: node-1"]);
    // With its one node cordoned, the operator's next pod has nowhere to run.
    succeeded(case.run("site-1", "kubectl -n farside-system delete pods --all --wait=false"));
    case.wait_for_ready(
        &site,
        "Degraded",
        "affects Deployment/farside-system/farside-operator); a workload of its Release fails",
    )
    .await;
    assert_contains(&case.farside("why site/site-1"), &["is Degraded", "cannot be scheduled"]);
    succeeded(case.run("site-1", "kubectl uncordon node-1"));
    let ready = case.wait_for_ready(&site, "Ready", "").await;
    assert_eq!(ready.at("/status/cordoned"), None);
}
