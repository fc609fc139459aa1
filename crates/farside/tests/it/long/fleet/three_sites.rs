//! An AppSet and a Release on three real sites, through a bad change, a cut link and a killed hub.

use farside_api::rollout::{Outcome, Phase, Track};
use farside_api::{ObjectRef, kinds};
use farside_sandbox::set_link;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::apps::assert_contains;
use crate::faults::signal_hub;
use crate::fleet::site;
use crate::harness::{Case, eventually, failed, succeeded, until};
use crate::long::upgrades::{closed_window, dedicated_sandbox};
use crate::manifests::*;

const SITES: [&str; 3] = ["site-1", "site-2", "site-3"];

impl Case {
    /// Each site's wave and attempt, once it has succeeded.
    async fn record(&self, track: Track<'_>) -> Vec<(usize, u32)> {
        let mut all = Vec::new();
        for name in SITES {
            let assignment = self.assigned(track, name).await.unwrap();
            assert_eq!(assignment.outcome, Some(Outcome::Succeeded), "{name}");
            all.push((assignment.wave, assignment.attempt));
        }
        all
    }

    async fn cut(&self, name: &str) {
        set_link(self.layout, name, farside_sandbox::Link::Off).unwrap();
        self.wait_for_ready(&site(name), "Unknown", "").await;
    }

    pub async fn open_gate_at(&self, name: &str) {
        let site = self.layout.connect(name).await.unwrap();
        let gate = self.at_site(kinds::CONFIG_MAP, "gate").manifest(json!({}));
        let namespace = object(&kinds::NAMESPACE, self.name, json!({}));
        eventually("the gate is open", async || {
            site.apply("test", &namespace).await.is_ok() && site.apply("test", &gate).await.is_ok()
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "long; .ci/fleet runs it"]
async fn an_app_set_moves_in_waves() {
    let (case, _sandbox) = dedicated_sandbox("waves", [3, 1], &[]).await;
    let track = Track::AppSet("waves");
    for (name, word, pair) in
        [("site-1", "one", "a"), ("site-2", "two", "b"), ("site-3", "three", "b")]
    {
        case.change(&site(name), json!({"variables": {"word": word}})).await;
        case.label(name, json!({"pair": pair})).await;
    }
    let words = async || {
        let mut all = Vec::new();
        for name in SITES {
            all.push(case.word_at(name).await.unwrap_or_default());
        }
        all.join(", ")
    };
    let revisions = async || {
        let apps = case.hub.list(&kinds::APP, "default", "").await.unwrap();
        apps.iter().map(|app| app.integer("/status/revision").unwrap()).collect::<Vec<_>>()
    };
    let rollout = json!({"soak": "2s", "waves": [{"count": 1}], "budgets": [{"label": "pair"}]});
    let template = json!({"timeout": "20s", "values": {"word": "1 ${word}"}});
    case.apply(case.app_set(json!({"selector": {}, "template": template, "rollout": rollout})))
        .await;
    succeeded(case.watch());
    assert_eq!(
        (words().await.as_str(), case.record(track).await),
        ("1 one, 1 two, 1 three", vec![(0, 1), (1, 1), (2, 1)])
    );

    case.set_values(json!({"word": "2 ${word}", "image": "localhost/never-pushed:1"})).await;
    let stopped = case.watch();
    assert_contains(
        &String::from_utf8_lossy(&stopped.stdout),
        &["at site-1; a canary failed", "cannot pull the image localhost/never-pushed:1\n"],
    );
    failed(stopped);
    assert_contains(
        &case.farside("status"),
        &["Failures, by cause:\nImagePullBackOff", "Sites:   site-1\n"],
    );
    assert_eq!(words().await, "2 one, 1 two, 1 three");
    succeeded(case.rollout("undo", "--wait --timeout 2m"));
    assert_eq!(
        (words().await.as_str(), revisions().await),
        ("1 one, 1 two, 1 three", vec![3, 1, 1])
    );

    // A site that is cut off holds back its partner alone, and both catch up.
    case.cut("site-3").await;
    case.set_values(json!({"word": "3 ${word}", "image": null})).await;
    let output = succeeded(case.watch());
    assert_contains(
        &output,
        &[
            "1 succeeded, 0 failed, 0 in progress, 1 pending, 1 unreachable",
            "site-2: its budget (pair=b) is used up by site-3",
        ],
    );
    assert_eq!(case.word_at("site-2").await.as_deref(), Some("1 two"));
    set_link(case.layout, "site-3", farside_sandbox::Link::On).unwrap();
    case.until_rollout("waves-3", |status| status.counts.succeeded == 3).await;
    assert_eq!(words().await, "3 one, 3 two, 3 three");

    case.open_gate_at("site-1").await;
    case.open_gate_at("site-3").await;
    let template = json!({"timeout": "5m", "values": {"word": "4 ${word}", "gate": "gate"}});
    case.change(&case.object_ref(kinds::APP_SET), json!({"template": template})).await;
    eventually("the second wave is under way", async || {
        case.word_at("site-2").await.as_deref() == Some("4 two")
    })
    .await;
    signal_hub(&case, Signal::KILL);
    case.open_gate_at("site-2").await;
    succeeded(case.watch());
    assert_eq!(
        (words().await.as_str(), revisions().await),
        ("4 one, 4 two, 4 three", vec![5, 3, 3])
    );
    assert_eq!(case.record(track).await, [(0, 5), (1, 3), (2, 3)]);

    case.change(
        &case.object_ref(kinds::APP_SET),
        json!({"selector": {"matchLabels": {"pair": "a"}}}),
    )
    .await;
    case.wait_for_ready(
        &case.object_ref(kinds::APP_SET),
        "ConfirmationNeeded",
        "from site-2, site-3",
    )
    .await;
}

#[tokio::test]
#[ignore = "long; .ci/fleet runs it"]
async fn a_release_moves_in_waves() {
    let (case, _sandbox) = dedicated_sandbox("tides", [3, 1], &[]).await;
    for (name, word) in SITES.iter().zip(["one", "two", "three"]) {
        case.change(&site(name), json!({"variables": {"word": word}})).await;
    }
    let push = |name: &str, flags: &str, container: Value| {
        let web = merged(
            serde_json::from_str(&deployment("web", container)).unwrap(),
            json!({"metadata": {"namespace": "tides"}}),
        );
        case.write(
            "web.json",
            format!("{}\n---\n{web}", object(&kinds::NAMESPACE, "tides", json!({}))),
        );
        case.write("word", format!("{name} ${{word}}"));
        case.push(name, &format!("--manifests 1=web.json --bootstrap /etc/word=word {flags}"));
    };
    let word = |name| {
        std::fs::read_to_string(case.layout.inside(name, "node-1").unwrap().join("etc/word"))
            .unwrap_or_default()
    };
    let words = || SITES.map(word).join(", ");
    let start = |name: &str, flags: &str| {
        case.run("hub", &format!("farside rollout start release/{name} --wave 1 --soak 2s {flags}"))
    };
    push("good", "", json!({}));
    assert_contains(
        &case.farside("rollout plan release/good --wave 1"),
        &["0 (canaries)", "site-3"],
    );
    succeeded(start("good", "--wait --timeout 5m"));
    assert_eq!(words(), "good one, good two, good three");
    assert_eq!(case.record(Track::Release).await, [(0, 1), (1, 1), (2, 1)]);

    push("bad", "--deadline 20s", unpullable());
    assert_contains(
        &failed(start("bad", "--wait --timeout 5m")),
        &["at site-1; a canary failed", "cannot pull the image"],
    );
    assert_eq!(words(), "bad one, good two, good three");
    case.farside("rollout undo release-bad-1 --wait --timeout 5m");
    assert_eq!(words(), "good one, good two, good three");

    // One site is cut off, one waits for its window and downloads meanwhile, and the hub is killed.
    case.cut("site-3").await;
    case.change(&site("site-2"), json!({"maintenanceWindow": closed_window()})).await;
    case.open_gate_at("site-1").await;
    case.open_gate_at("site-2").await;
    case.layout
        .connect("site-2")
        .await
        .unwrap()
        .delete(&case.at_site(kinds::CONFIG_MAP, "gate"))
        .await
        .unwrap();
    push("next", "", gated());
    succeeded(start("next", ""));
    let blob = farside_api::sha256_hex(b"next ${word}");
    let blob = case.layout.state("site-2/node-1").join("blobs/v1/sha256").join(blob);
    eventually("it has downloaded ahead", async || blob.exists()).await;
    assert_eq!(words(), "next one, good two, good three");
    case.change(&site("site-2"), json!({"maintenanceWindow": null})).await;
    eventually("the second wave is under way", async || word("site-2") == "next two").await;
    signal_hub(&case, Signal::KILL);
    case.open_gate_at("site-2").await;
    assert_contains(
        &case.farside("rollout status release-next-1 --watch --timeout 5m"),
        &["2 succeeded", "1 unreachable"],
    );
    set_link(case.layout, "site-3", farside_sandbox::Link::On).unwrap();
    case.open_gate_at("site-3").await;
    case.until_rollout("release-next-1", |status| {
        status.counts.succeeded == 3 && status.phase == Some(Phase::Completed)
    })
    .await;
    assert_eq!(words(), "next one, next two, next three");
    assert_eq!(case.record(Track::Release).await, [(0, 4), (1, 2), (2, 2)]);

    // A pinned site is left out, and once let go it keeps what it runs.
    push("last", "", json!({}));
    case.completes("upgrade site-3 --to last");
    until(&case.hub, &site("site-3"), |found| Track::Release.assignment(found.unwrap()).is_none())
        .await;
    case.farside("site unpin site-3");
    case.until_rollout("release-next-1", |status| {
        status.waits.iter().any(|wait| wait.message.contains("which is newer"))
    })
    .await;
    case.wait_for_ready(&ObjectRef::new(kinds::SITE, "default", "site-3"), "Ready", "").await;
    assert_eq!(word("site-3"), "last three");
}
