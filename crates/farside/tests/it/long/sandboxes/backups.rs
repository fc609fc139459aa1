//! A hub that is lost, and restored on a new cluster while its site keeps running.

use farside_api::restored::UNCONFIRMED;
use farside_api::{Kind, ObjectRef, kinds};
use serde_json::{Value, json};

use crate::apps::assert_contains;
use crate::bare::Bare;
use crate::harness::{eventually, failed, has, logged, succeeded, until};
use crate::long::upgrades::dedicated_site;
use crate::manifests::*;

#[tokio::test]
#[ignore = "long; .ci/sandboxes runs it"]
async fn a_site_finds_a_restored_hub_and_is_held_where_it_is_ahead() {
    let (case, _sandbox) = dedicated_site("restore", 1, &[]).await;
    let site = ObjectRef::new(kinds::SITE, "default", "site-1");
    let set = case.object_ref(kinds::APP_SET);
    case.apply(case.app_set(json!({"selector": {}, "template": {"values": {"word": "one"}}})))
        .await;
    succeeded(case.watch());
    // This replaces the AppSet's chart too, so only the backup still has that.
    case.publish("1.0.0", &[("templates/a.yaml", config_map("plain", "{{ .Values.word }}"))]).await;
    let plain = case
        .apply(release(case.name, json!({"releaseName": "plain", "values": {"word": "old"}})))
        .await;
    case.wait_for_ready(&plain, "InstallSucceeded", "").await;
    assert_contains(&case.farside("hub backup --out backup.tar"), &["Wrote backup.tar"]);

    // The site moves on, in its Release and in one of its charts.
    case.change(&plain, json!({"values": {"word": "new"}})).await;
    case.wait_for_ready(&plain, "UpgradeSucceeded", "").await;
    case.push("next", "");
    case.completes("upgrade site-1 --to next");
    let pod = case.site.list(&kinds::POD, case.name, "").await.unwrap().remove(0);

    // The old hub loses its Lease, and cannot start again.
    let root = case.layout.root();
    std::fs::write(case.layout.state("hub").join("pki/hub.kubeconfig"), "").unwrap();
    case.hub
        .delete(&ObjectRef::new(
            Kind::new("coordination.k8s.io/v1", "Lease"),
            "farside-system",
            "farside-hub",
        ))
        .await
        .unwrap();
    let port = std::fs::read_to_string(root.join("sandbox.json"))
        .unwrap()
        .parse::<Value>()
        .unwrap()["first_port"]
        .as_u64()
        .unwrap()
        + 5;
    eventually("its port is free", async || {
        std::net::TcpListener::bind(format!("127.0.0.1:{port}")).is_ok()
    })
    .await;

    let bare = Bare::start("restored").await;
    let new = &bare.cluster;
    let line = format!("hub restore --from {}", root.join("backup.tar").display());
    let mut restore = tokio::process::Command::from(bare.command(&line));
    let log = bare.folder.join("log/restore.log");
    let mut restore =
        restore.stderr(std::fs::File::create(&log).unwrap()).kill_on_drop(true).spawn().unwrap();
    logged(&log, "Now start the hub").await;
    let flags = format!(
        "--sites-listen 127.0.0.1:{port} --sites-address 10.99.0.1:7443 --proxy-listen 127.0.0.1:0 --trusted-namespace default"
    );
    let (_hub, hub_log) = bare.start_role("hub", &flags);
    assert!(restore.wait().await.unwrap().success(), "{}", std::fs::read_to_string(log).unwrap());

    has(new, &site, "Ready=False/Blocked", "it runs next, which is ahead of the backup").await;
    has(new, &plain, "Ready=False/StateError", "ahead of the backup").await;
    std::fs::write(
        bare.folder.join("site.kubeconfig"),
        succeeded(bare.farside("site kubeconfig site-1")),
    )
    .unwrap();
    let at_site = farside_node::connect(
        "site-1",
        &std::fs::read_to_string(bare.folder.join("site.kubeconfig")).unwrap(),
    )
    .await
    .unwrap();
    let word = async |name| {
        at_site.get(&case.at_site(kinds::CONFIG_MAP, name)).await.unwrap().unwrap().body["data"]["key"].clone()
    };
    assert_eq!(word("plain").await, "new");

    succeeded(bare.farside(&format!("release push --dir {}", root.join("next").display())));
    succeeded(bare.farside("site upgrade site-1 --to next --wait --timeout 2m"));
    let kept = until(new, &site, |found| found.unwrap().annotation(UNCONFIRMED).is_none()).await;
    assert_eq!(kept.text("/status/release"), Some("next"));
    assert!(!std::fs::read_to_string(hub_log).unwrap().contains("installing sandbox"));
    // Only the spec that the site has ends the hold on a chart.
    for (given, verdict, found) in [
        ("other", "Ready=False/StateError", "new"),
        ("new", "Ready=True/UpgradeSucceeded", "new"),
        ("newer", "Ready=True/UpgradeSucceeded", "newer"),
    ] {
        new.merge_patch(&plain, &json!({"spec": {"values": {"word": given}}})).await.unwrap();
        has(new, &plain, verdict, "").await;
        assert_eq!(word("plain").await, found);
    }

    // The AppSet starts no rollout by itself, and its package is in the new store.
    has(new, &set, "Ready=True/RolledOut", "1 of 1").await;
    assert_eq!(new.list(&kinds::ROLLOUT, "default", "").await.unwrap().len(), 1);
    assert!(
        at_site.get(&pod.object_ref()).await.unwrap().is_some_and(|found| found.uid() == pod.uid())
    );
    new.merge_patch(&set, &json!({"spec": {"template": {"values": {"word": "two"}}}}))
        .await
        .unwrap();
    succeeded(bare.farside("rollout status appset/restore --watch --timeout 2m"));
    assert_eq!(word("word").await, "two");
    let again = bare.farside("hub backup --out again.tar");
    assert!(again.status.success() && again.stderr.is_empty(), "{again:?}");

    std::fs::write(
        bare.folder.join("short.tar"),
        &std::fs::read(root.join("backup.tar")).unwrap()[..1 << 20],
    )
    .unwrap();
    assert_contains(
        &failed(bare.farside("hub restore --from short.tar")),
        &["cannot use short.tar"],
    );
    new.merge_patch(
        &ObjectRef::new(kinds::SECRET, "farside-system", "farside-hub-ca"),
        &json!({"stringData": {"other": "x"}}),
    )
    .await
    .unwrap();
    assert_contains(&failed(bare.farside(&line)), &["another hub has run on this cluster"]);
}
