//! Applying, updating and going back, on real pods.

use farside_api::app::AppState::*;
use farside_api::{ObjectRef, kinds};
use serde_json::json;

use super::{assert_contains, mute, values};
use crate::harness::{Case, succeeded, until};
use crate::manifests::*;

const KEEPS: &str = "maintain_user_overrides: true";

#[tokio::test]
async fn an_application_moves_from_armada_to_flux_and_back() {
    let case = Case::new("app-forms").await;
    let web = json!({"values": {"pod": true}, "wait": {"labels": {"app": "p-web"}}, "test": true});
    let once = |job: &str| {
        let delete = json!([{"type": "job", "labels": {"app": "p-once"}}]);
        json!({"values": {"job": job}, "upgrade": {"pre": {"delete": delete}}})
    };
    let first = [("web", web.clone()), ("once", once("true")), ("old", json!({}))];
    case.apply(object(&kinds::SECRET, "default-registry-key", json!({"stringData": {"a": "b"}})))
        .await;
    let upload = format!("app upload {} --site site-1 --wait", case.armada("1.0-1", KEEPS, &first));
    assert_contains(&case.farside(&upload), &["app-forms 1.0-1 at site-1 is uploaded"]);
    assert_contains(&case.refusal(&upload), &["already; use `farside app update`"]);
    assert_contains(
        &case.refusal("app remove app-forms"),
        &["it is uploaded, which allows only: apply, delete"],
    );
    case.farside(
        "app override set app-forms web --set word=a=b,list={x,y} --set db.password=right-horse",
    );
    case.farside("app apply app-forms --wait");
    let pods = case.pods("web").await;
    let job = case.fetch(kinds::JOB, "p-once").await;
    assert_eq!((pods.len(), case.word("web").await.unwrap().as_str()), (1, "a=b"));
    let namespace =
        case.site.get(&ObjectRef::new(kinds::NAMESPACE, "", case.name)).await.unwrap().unwrap();
    assert_eq!(namespace.label("pod-security.kubernetes.io/enforce"), Some("baseline"));
    assert!(case.site_has(kinds::SECRET, "default-registry-key").await);

    // A Flux version whose Job fails, after it has changed one release and added another.
    let broken = [
        ("web", merged(web.clone(), values(json!({"other": "new"})))),
        ("new", json!({})),
        ("once", once("false")),
    ];
    let stderr =
        case.refusal(&format!("app update {} --wait", case.fluxed("2.0-1", KEEPS, &broken)));
    assert_contains(
        &stderr,
        &[
            "new applied",
            "recovering",
            "the update to 2.0-1 failed, and 1.0-1 is back",
            "/app-forms/p-once",
        ],
    );
    assert_contains(&case.farside("app show app-forms"), &["armada", "State:       applied"]);
    assert_eq!(
        [case.word("web").await, case.word("new").await, case.word("old").await],
        [Some("a=b".into()), None, Some("chart".into())]
    );
    let again = case.fetch(kinds::JOB, "p-once").await;
    assert!(again.uid() != job.uid() && again.integer("/status/succeeded") == Some(1));

    let good = case.fluxed("2.0-2", KEEPS, &first[..2]);
    assert_eq!(
        case.farside(&format!("app diff app-forms {good}")),
        "- release app-forms/p-old (part 0.1.0)\n  - ConfigMap/app-forms/p-old\n"
    );
    case.farside(&format!("app update {good} --wait"));
    assert_eq!((case.pods("web").await, case.word("old").await), (pods.clone(), None));
    assert_eq!(case.fetch(kinds::JOB, "p-once").await.uid(), again.uid());

    case.farside("app override set app-forms p-web --set word=later,db.password=other-horse");
    let [shown, diff] = ["override show app-forms web", "diff app-forms"]
        .map(|line| case.farside(&format!("app {line}")));
    let shown = shown.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_contains(
        &shown,
        &[
            r#"chart other "chart""#,
            "static pod true",
            r#"user word "later""#,
            r#"user list[1] "y""#,
            r#"db.password "***""#,
        ],
    );
    assert_contains(
        &diff,
        &[
            "~ ConfigMap/app-forms/p-web",
            r#"- data.key: "a=b""#,
            r#"+ data.key: "later""#,
            "+ db.password: ***",
        ],
    );
    assert!(!diff.contains("horse") && case.word("web").await.unwrap() == "a=b");
    case.farside("app apply app-forms --wait");
    assert_eq!(case.word("web").await.unwrap(), "later");

    case.farside("app rollback app-forms --to 1 --wait");
    assert_eq!((case.word("web").await.unwrap().as_str(), case.pods("web").await), ("a=b", pods));
    assert_contains(
        &case.farside("app history app-forms"),
        &["update      2.0-1     recovered", "rollback    1.0-1     succeeded"],
    );

    let progress =
        String::from_utf8(case.run("hub", "farside app remove app-forms --wait").stderr).unwrap();
    let removed: Vec<_> =
        progress.lines().filter_map(|line| line.trim().strip_suffix(" removing")).collect();
    assert!(
        removed.len() > 1
            && removed.is_sorted_by_key(|part| ["old", "once", "web"]
                .iter()
                .position(|name| name == part)),
        "{progress}"
    );
    assert!(
        case.word("web").await.is_none()
            && !case.site_has(kinds::SECRET, "default-registry-key").await
    );
    case.farside("app delete app-forms");
    assert_eq!(
        case.hub
            .list(&kinds::SECRET, "default", "farside.dev/app=app-forms.site-1")
            .await
            .unwrap()
            .len(),
        0
    );
    until(&case.hub, &ObjectRef::new(kinds::APP_PACKAGE, "default", "app-forms-2.0-1"), |found| {
        found.is_none()
    })
    .await;
}

#[tokio::test]
async fn a_release_that_goes_leaves_what_another_has_or_had() {
    let case = Case::new("app-renamed").await;
    let fixed = |word: &str| values(json!({"fixed": word}));
    case.farside(&format!(
        "app upload {} --site site-1",
        case.armada("1.0-1", "", &[("one", fixed("first"))])
    ));
    case.farside("app apply app-renamed --wait");
    let shared = case.fetch(kinds::CONFIG_MAP, "p-fixed").await;
    let failing = case.fluxed(
        "2.0-1",
        "",
        &[("two", fixed("second")), ("theirs", json!({})), ("bad", mute())],
    );
    case.farside("app convert packages/app-renamed-2.0-1 --out app-renamed-charts");
    succeeded(case.run(
        "site-1",
        "helm install p-theirs app-renamed-charts/charts/part-0.1.0.tgz -n app-renamed",
    ));

    assert_contains(
        &case.refusal(&format!("app update {failing} --wait")),
        &["1.0-1 is back", "theirs was installed before the update"],
    );
    assert_eq!(
        [case.word("fixed").await, case.word("two").await, case.word("theirs").await],
        [Some("first".into()), None, Some("chart".into())]
    );
    case.farside(&format!(
        "app update {} --wait",
        case.fluxed("3.0-1", "", &[("two", fixed("third"))])
    ));
    assert_eq!([case.word("fixed").await, case.word("one").await], [Some("third".into()), None]);
    assert_eq!(case.fetch(kinds::CONFIG_MAP, "p-fixed").await.uid(), shared.uid());

    // A rollback restores once, and what is stored after it counts.
    case.farside("app rollback app-renamed --wait");
    case.farside("app override set app-renamed one --set word=since");
    case.change(&case.app(), json!({"podSecurity": "privileged"})).await;
    case.reaches(&case.app(), Applied, "1.0-1").await;
    let namespace =
        case.site.get(&ObjectRef::new(kinds::NAMESPACE, "", case.name)).await.unwrap().unwrap();
    assert_eq!(
        (
            case.word("one").await.unwrap().as_str(),
            namespace.label("pod-security.kubernetes.io/enforce")
        ),
        ("since", Some("privileged"))
    );
}

#[tokio::test]
async fn a_migration_adopts_moves_and_then_refuses_armada() {
    let case = Case::alone("app-migrate").await;
    let parts = [("web", values(json!({"pod": true})))];
    let first = case.armada("1.0-1", "", &parts);
    case.farside(&format!("app convert {first} --out {first}-flux"));
    succeeded(case.run("site-1", &format!("helm install p-web {first}-flux/charts/part-0.1.0.tgz -n app-migrate --set pod=true --wait")));
    let pods = case.pods("web").await;
    case.farside(&format!("app upload {first} --site site-1"));
    case.farside("app apply app-migrate --wait");
    assert_eq!(case.site.list(&kinds::SECRET, case.name, "owner=helm").await.unwrap().len(), 1);
    case.farside("app override set app-migrate web --set word=mine");
    let idle = case.package("app-idle", "1.0-1", "", &[("idle", json!({}))]);
    case.farside(&format!("app upload {idle} --site site-1"));

    let flux = case.fluxed("2.0-1", "", &parts);
    assert_contains(
        &case.refusal(&format!("app migrate --site site-1 {flux}")),
        &["app-idle has no Flux version"],
    );
    let migrate = format!("app migrate --site site-1 --convert {flux}");
    assert_contains(
        &case.farside(&format!("{migrate} --dry-run")),
        &["app-migrate: Armada 1.0-1 to Flux 2.0-1", r#"+ data.key: "mine""#],
    );
    assert_contains(&case.farside("app show app-migrate"), &["armada"]);
    case.farside(&format!("{migrate} --complete"));
    assert_contains(&case.farside("app show app-idle"), &["flux", "uploaded"]);
    assert_eq!((case.pods("web").await, case.word("web").await.unwrap().as_str()), (pods, "mine"));

    let late = case.package("app-late", "1.0-1", "", &[("late", mute())]);
    for line in [
        format!("app upload {late} --site site-1"),
        "app rollback app-migrate".into(),
        format!("app update {}", case.armada("3.0-1", "", &parts)),
    ] {
        assert_contains(&case.refusal(&line), &["takes no Armada package", "farside app convert"]);
    }
    case.reaches(&case.app(), Applied, "2.0-1").await;
    until(
        &case.hub,
        &ObjectRef::new(kinds::APP_PACKAGE, "default", "app-migrate-3.0-1-armada"),
        |found| found.is_none(),
    )
    .await;
    case.delete(&case.app()).await;
    case.farside("app delete app-idle");
    case.delete(&farside_apps::names::migration("default", Some("site-1"))).await;
}
