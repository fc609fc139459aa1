//! One AppSet's life, an inventory, and the offline command.

use farside_api::rollout::Phase;
use farside_api::{ObjectRef, kinds};
use serde_json::{Value, json};

use super::site;
use crate::apps::assert_contains;
use crate::harness::{Case, FARSIDE, eventually, failed, succeeded, until};
use crate::manifests::*;

#[tokio::test]
async fn sites_follow_their_labels_and_a_removal_needs_confirming() {
    let case = Case::alone("follow").await;
    let set = case.object_ref(kinds::APP_SET);
    let app = ObjectRef::new(kinds::APP, "default", "follow.site-1");
    let groups = json!([{"name": "north", "selector": {"matchLabels": {"region": "north"}}, "values": {"word": "north ${word}"}}]);
    let spec = json!({"selector": {"matchLabels": {"follow": "yes"}}, "template": {"values": {"word": "${word}"}}, "groups": groups, "removalLimit": 0});
    let manifest = case.app_set(spec);
    case.apply(manifest.clone()).await;
    case.wait_for_ready(&set, "RolledOut", "0 of 0").await;

    case.label("site-1", json!({"follow": "yes"})).await;
    case.wait_for_ready(&set, "SitesBlocked", "site-1: it lacks the variable word").await;
    case.change(&site("site-1"), json!({"variables": {"word": "one"}})).await;
    case.wait_for_ready(&set, "RolledOut", "1 of 1").await;
    assert_eq!(case.word_at("site-1").await.as_deref(), Some("one"));
    case.label("site-1", json!({"region": "north"})).await;
    eventually("it has its group's values", async || {
        case.word_at("site-1").await.as_deref() == Some("north one")
    })
    .await;
    case.wait_for_ready(&set, "RolledOut", "1 of 1").await;

    // The AppSet owns its App.
    assert_contains(
        &failed(case.run("hub", "farside app remove follow.site-1")),
        &["belongs to the AppSet follow"],
    );
    case.change(&app, json!({"values": {"word": "edited"}})).await;
    until(&case.hub, &app, |app| app.unwrap().at("/spec/values/word").is_none()).await;

    let next = merged(
        manifest,
        json!({"spec": {"manual": true, "sites": {"site-1": {"values": {"word": "own", "password": "right-horse"}}}}}),
    );
    std::fs::write(case.file("next.json"), next.to_string()).unwrap();
    let diff = case.farside("appset diff -f follow-next.json");
    assert_contains(
        &diff,
        &["~ follow changes at site-1", "- values.word: \"north one", "+ values.word: \"own"],
    );
    assert!(!diff.contains("right-horse"), "{diff}");
    case.apply(next).await;
    case.wait_for_ready(&set, "Progressing", "waits for `farside rollout start").await;
    assert_contains(
        &succeeded(case.rollout("plan", "--soak 7s")),
        &["0 (canaries)", "7s", "site-1"],
    );
    succeeded(case.rollout("start", "--canaries 0 --approval"));
    case.until_rollout("follow-3", |status| status.phase == Some(Phase::AwaitingApproval)).await;
    succeeded(case.rollout("pause", ""));
    assert_contains(&failed(case.rollout("approve", "")), &["it is Paused"]);
    succeeded(case.rollout("resume", ""));
    assert_eq!(case.word_at("site-1").await.as_deref(), Some("north one"));
    succeeded(case.rollout("approve", "--wait --timeout 2m"));
    assert_eq!(case.word_at("site-1").await.as_deref(), Some("own"));
    assert_contains(&failed(case.run("hub", "farside rollout undo follow-1")), &["has taken over"]);

    case.set_values(json!({"word": "${word:float}"})).await;
    case.wait_for_ready(&set, "Invalid", "the type must be").await;
    case.set_values(json!({"word": "x"})).await;
    succeeded(case.rollout("start", "--canaries follow=never"));
    assert_contains(&succeeded(case.rollout("abort", "--wait --timeout 1m")), &["is Aborted"]);
    assert_contains(&failed(case.rollout("resume", "")), &["it is aborted"]);

    case.change(&set, json!({"selector": {"matchLabels": {"follow": "yse"}}})).await;
    let confirm = "appset confirm follow --sites 1 -n default";
    let advice = format!("remove it from site-1; undo the change, or run `farside {confirm}`");
    case.wait_for_ready(&set, "ConfirmationNeeded", &advice).await;
    case.hub.delete(&set).await.unwrap();
    assert_contains(&failed(case.run("hub", "farside appset confirm follow")), &["give --sites 1"]);
    assert_eq!(case.word_at("site-1").await.as_deref(), Some("own"));
    case.farside(confirm);
    until(&case.hub, &set, |found| found.is_none()).await;
    assert_eq!(case.word_at("site-1").await, None);
    case.change(&site("site-1"), json!({"variables": null})).await;
}

#[tokio::test]
async fn an_inventory_can_be_run_again_and_status_groups_its_sites() {
    let case = Case::new("inventory").await;
    case.apply(object(&kinds::NAMESPACE, "inventory", json!({}))).await;
    let create = |text: &str| {
        std::fs::write(case.file("sites.csv"), text).unwrap();
        case.run("hub", "farside -n inventory site create -f inventory-sites.csv --release sandbox --out inventory-tokens --format cloud-init")
    };
    let first = "\u{feff}Our sites;;;\r\nName;Label.Region;Var.VLAN;Address\r\noslo;north;007;10.0.0.2/24\r\n;;;\r\nrome;south;8;\r\n";
    assert_contains(&succeeded(create(first)), &["2 sites created, 0 changed, 0 unchanged"]);
    assert_contains(&succeeded(create(first)), &["0 sites created, 0 changed, 2 unchanged"]);
    let data = case.file("tokens").join("oslo.user-data");
    assert_eq!(
        std::os::unix::fs::PermissionsExt::mode(&data.metadata().unwrap().permissions()) & 0o777,
        0o600
    );
    let token =
        std::fs::read_to_string(data).unwrap().split("token: ").nth(1).unwrap().trim().to_owned();
    let claims = base64::Engine::decode(
        &base64::prelude::BASE64_URL_SAFE_NO_PAD,
        token.split('.').nth(1).unwrap(),
    );
    assert_contains(&String::from_utf8(claims.unwrap()).unwrap(), &["\"oslo\"", "10.0.0.2/24"]);

    assert_contains(&succeeded(create("name,requireApproval\nrome,yes\n")), &["1 changed"]);
    assert_contains(&succeeded(create("name\nrome\n")), &["1 unchanged"]);

    // One that the server refuses keeps the others from being written.
    assert_contains(
        &failed(create("name,ha\nbern,\nrome,true\n")),
        &["inventory-sites.csv: rome", "cannot be changed"],
    );
    assert_contains(
        &succeeded(create("name,label.region\noslo,north\nbern,north\n")),
        &["+ bern\n1 sites created, 0 changed, 1 unchanged"],
    );
    let oslo =
        case.wait_for_ready(&ObjectRef::new(kinds::SITE, "inventory", "oslo"), "Waiting", "").await;
    assert_eq!(
        (oslo.label("region"), oslo.text("/spec/variables/vlan")),
        (Some("north"), Some("007"))
    );
    assert_contains(
        &succeeded(create("name,var.vlan\noslo,\n")),
        &["~ oslo\n    variable vlan: \"007\", removed"],
    );
    let oslo = case.hub.get(&oslo.object_ref()).await.unwrap().unwrap();
    assert_eq!((oslo.label("region"), oslo.at("/spec/variables/vlan")), (Some("north"), None));
    for name in ["bern", "rome"] {
        case.wait_for_ready(&ObjectRef::new(kinds::SITE, "inventory", name), "Waiting", "").await;
    }

    let status = |flags: &str| {
        case.farside(&format!("-n inventory status -o json {flags}")).parse::<Value>().unwrap()
    };
    let north = status("-l region=north --state waiting");
    assert_eq!(
        (north["sites"].as_array().unwrap().len(), &north["failures"][0]["sites"]),
        (2, &json!(["bern", "oslo"]))
    );
    assert_eq!(status("--state Ready,Unknown")["sites"], json!([]));
    assert_contains(
        &case.farside("-n inventory status"),
        &["Failures, by cause:\nwaiting for nodes: 0 of 1 admitted\n  Sites:   bern, oslo, rome"],
    );
}

#[test]
fn render_names_each_values_layer_with_no_cluster() {
    let folder = tempfile::tempdir().unwrap();
    let group = |name: &str, values: Value| json!({"name": name, "selector": {"matchLabels": {"region": "north"}}, "values": values});
    let spec = json!({
        "selector": {},
        "template": {"package": "p", "values": {"a": "${vlan:int}", "b": 0, "c": 0, "d": 0, "token": "right-horse"}},
        "groups": [group("first", json!({"b": 1, "c": 1})), group("second", json!({"c": 2, "d": 2}))],
        "sites": {"oslo": {"values": {"d": "${site.name}"}}},
    });
    let render = |spec: Value| {
        let set = object(&kinds::APP_SET, "web", json!({"spec": spec})).to_string();
        tree(&[
            ("set.json", set),
            ("sites.csv", "name,label.region,var.vlan\noslo,north,7\nrome,south,\n".into()),
        ])
        .write_to(folder.path())
        .unwrap();
        let mut command = std::process::Command::new(FARSIDE);
        command
            .env_clear()
            .current_dir(&folder)
            .args("appset render -f set.json --inventory sites.csv -o json".split(' '));
        command.output().unwrap()
    };
    let rendered: Value = succeeded(render(spec.clone())).parse().unwrap();
    let values: Vec<_> = rendered[0]["values"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| json!([row["value"], row["layer"]]))
        .collect();
    assert_eq!(
        json!(values),
        json!([
            [7, "fleet"],
            [1, "group first"],
            [2, "group second"],
            ["oslo", "site oslo"],
            ["***", "fleet"]
        ])
    );
    assert_eq!(rendered[1]["blocked"], "it lacks the variable vlan");
    assert_contains(
        &failed(render(merged(spec, json!({"selector": {"matchLabel": {}}})))),
        &["set.json", "matchLabel is not part"],
    );
}
