//! The console: who gets in, and each page in a real browser.

use std::path::Path;

use farside_api::{Kind, ObjectRef, gnmic, kinds};
use farside_cluster::lease::{LeaderRole, Leadership};
use farside_sandbox::Browser;
use serde_json::{Value, json};

use crate::apps::assert_contains;
use crate::bare::Bare;
use crate::harness::{Case, TIMEOUT, eventually, logged, succeeded};
use crate::manifests::*;
use crate::telemetry::resources;
use crate::telemetry::rig::client;

const HOSTILE: &str = "<img src=x onerror=\"document.title='owned'\"></script>";
/// WebDriver's names for these keys.
const ENTER: &str = "\u{e007}";
const RIGHT: &str = "\u{e014}";
const TAB: &str = "\u{e004}";

/// It runs until dropped. Gives its address, token and all.
async fn console(bare: &Bare, flags: &str) -> (tokio::process::Child, String) {
    let mut command = tokio::process::Command::from(bare.command(&format!("console {flags}")));
    let log = bare.folder.join("log/console.log");
    let process =
        command.stdout(std::fs::File::create(&log).unwrap()).kill_on_drop(true).spawn().unwrap();
    (process, logged(&log, "\n").await.split_whitespace().last().unwrap().into())
}

async fn add_site(
    bare: &Bare,
    namespace: &str,
    name: &str,
    region: &str,
    state: &str,
    message: &str,
) {
    let site = ObjectRef::new(kinds::SITE, namespace, name);
    bare.cluster.apply("test", &site.manifest(json!({"metadata": {"labels": {"region": region}}, "spec": {"initialRelease": "one"}}))).await.unwrap();
    let ready = json!({"type": "Ready", "status": "False", "reason": state, "message": message, "lastTransitionTime": "2026-01-01T00:00:00Z"});
    bare.cluster
        .merge_patch_status(&site, &json!({"status": {"state": state, "conditions": [ready]}}))
        .await
        .unwrap();
}

struct Reader<'a>(Browser, &'a Path);

impl Reader<'_> {
    async fn text(&self) -> String {
        self.0.evaluate("document.body.textContent").await.unwrap().as_str().unwrap().into()
    }

    async fn sees(&self, words: &str) -> String {
        let look = async {
            while !self.text().await.contains(words) {
                tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            }
        };
        assert!(
            tokio::time::timeout(TIMEOUT, look).await.is_ok(),
            "{words:?} is not in {}",
            self.text().await
        );
        self.text().await
    }

    async fn types(&self, keys: &str) {
        let presses: Vec<_> = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|type_| json!({"type": type_, "value": key})))
            .collect();
        self.0
            .send(
                "/actions",
                json!({"actions": [{"type": "key", "id": "keys", "actions": presses}]}),
            )
            .await
            .unwrap();
    }

    /// Goes by Tab to the link or the button with these words, and presses Enter.
    async fn chooses(&self, words: &str) {
        self.sees(words).await;
        for _ in 0..60 {
            self.types(TAB).await;
            let focus = self.0.evaluate("document.activeElement.matches('a, button') && document.activeElement.textContent").await.unwrap();
            if focus.as_str().is_some_and(|text| text.contains(words)) {
                return self.types(ENTER).await;
            }
        }
        panic!("Tab never reaches {words:?}");
    }

    /// No text has become markup, and no script has failed. The picture is for people to look at.
    async fn keeps(&self, name: &str) {
        assert_eq!(
            self.0
                .evaluate("document.querySelectorAll('main img, main script').length")
                .await
                .unwrap(),
            0
        );
        assert_eq!(self.0.send("/se/log", json!({"type": "browser"})).await.unwrap(), json!([]));
        std::fs::write(self.1.join(format!("{name}.png")), self.0.screenshot().await.unwrap())
            .unwrap();
    }
}

#[tokio::test]
async fn only_its_own_pages_get_in_once_and_with_the_users_rights() {
    let bare = Bare::start("console-guard").await;
    succeeded(bare.farside("install"));
    bare.cluster.apply("test", &object(&kinds::NAMESPACE, "other", json!({}))).await.unwrap();
    for (namespace, name) in [("default", "mine"), ("other", "theirs")] {
        add_site(&bare, namespace, name, "north", "Ready", "").await;
    }
    let rbac = |kind, body| {
        ObjectRef::new(Kind::new("rbac.authorization.k8s.io/v1", kind), "default", "reader")
            .manifest(body)
    };
    let rules =
        json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]}]);
    let binding = json!({"roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "reader"}, "subjects": [{"kind": "User", "name": "reader"}]});
    let rollout = ObjectRef::new(kinds::ROLLOUT, "default", "r")
        .manifest(json!({"spec": {"release": "one"}}));
    for manifest in [rbac("Role", json!({"rules": rules})), rbac("RoleBinding", binding), rollout] {
        bare.cluster.apply("test", &manifest).await.unwrap();
    }
    let mut kubeconfig: Value =
        std::fs::read_to_string(bare.folder.join("kubeconfig")).unwrap().parse().unwrap();
    kubeconfig["users"][0]["user"]["as"] = "reader".into();
    std::fs::write(bare.folder.join("reader"), kubeconfig.to_string()).unwrap();
    eventually("the role counts", async || {
        bare.farside("site list --kubeconfig reader").status.success()
    })
    .await;

    let (_console, address) = console(&bare, "--kubeconfig reader").await;
    let (origin, token) = address.split_once("/#").unwrap();
    let ask = async |line: &str, headers: &[(&str, &str)], body: &str| {
        let (method, path) = line.split_once(' ').unwrap();
        let request = client()
            .request(method.parse().unwrap(), format!("{origin}{path}"))
            .body(body.to_owned());
        let answer = headers
            .iter()
            .fold(request, |request, (name, value)| request.header(*name, *value))
            .send()
            .await
            .unwrap();
        assert!(
            answer.headers()["content-security-policy"]
                .to_str()
                .unwrap()
                .starts_with("default-src 'self'")
        );
        (answer.status().as_u16(), answer.text().await.unwrap())
    };
    let ours = ("origin", origin);
    assert_eq!(ask("POST /api/session", &[("origin", "http://evil.test")], token).await.0, 403);
    let (code, key) = ask("POST /api/session", &[ours], token).await;
    assert_eq!((code, ask("POST /api/session", &[ours], token).await.0), (200, 401));
    let key = format!("Bearer {key}");
    let spent = format!("Bearer {token}");
    let known = ("authorization", key.as_str());
    for (line, headers, code, words) in [
        ("GET /api/view/fleet", &[known][..], 200, "mine"),
        ("GET /api/view/fleet", &[], 401, "Each works once"),
        ("GET /api/view/fleet", &[("authorization", &spent)], 401, ""),
        ("GET /api/view/fleet", &[known, ("host", "evil.test")], 403, "loopback"),
        ("GET /", &[("host", "127.0.0.1:1")], 403, "loopback"),
        ("GET /api/view/fleet", &[known, ("origin", "null")], 403, "own pages"),
        ("GET /api/view/site/other/theirs", &[known], 503, "forbidden"),
        ("GET /api/view/site/default/a%2Fb", &[known], 404, ""),
        ("POST /api/rollout/default/r/pause/0", &[known], 403, "own pages"),
        ("POST /api/rollout/default/r/pause/0", &[known, ours], 409, "forbidden"),
        ("POST /api/rollout/default/r/approve/1", &[known, ours], 409, "another wave"),
    ] {
        let answer = ask(line, headers, "").await;
        assert!(answer.0 == code && answer.1.contains(words), "{line} {headers:?}: {answer:?}");
        assert!(code != 200 || !answer.1.contains("theirs"));
    }
}

#[tokio::test]
#[ignore = "needs Chromium and its driver"]
async fn the_fleet_and_telemetry_follow_changes_and_keep_text_as_text() {
    let bare = Bare::start("console-fleet").await;
    succeeded(bare.farside("install"));
    let mut lease = Leadership::acquire(&bare.cluster, LeaderRole::Hub, "test").await.unwrap();
    for (name, region, state, message) in [
        ("oslo", "north", "Ready", "well"),
        ("oulu", "north", "Blocked", HOSTILE),
        (
            "rome",
            "south",
            "Unknown",
            "no node has a tunnel to the hub; nothing is known since 2026-01-01T00:00:00Z",
        ),
        (
            "sofia",
            "south",
            "Unknown",
            "no node has a tunnel to the hub; nothing is known since 2026-01-02T00:00:00Z",
        ),
    ] {
        add_site(&bare, "default", name, region, state, message).await;
    }
    let (mut console, address) = console(&bare, "").await;
    let reader = Reader(Browser::start().await.unwrap(), &bare.folder);
    let tour = async {
        reader.0.open(&address).await.unwrap();
        assert_contains(
            &reader.sees("4 sites").await,
            &[
                "2 sitesno node has a tunnel to the hubrome, sofia",
                HOSTILE,
                "✓ oslo",
                "✕ oulu",
                "Live",
            ],
        );
        reader.types(&format!("/region=north{TAB}{TAB}r")).await;
        assert_contains(&reader.sees("region=north2 sites").await, &["2 of 4 sites"]);
        assert_eq!(
            reader.0.evaluate("location.search + location.hash").await.unwrap(),
            "?q=region%3Dnorth&group=region"
        );
        reader.0.send("/refresh", json!({})).await.unwrap();
        assert!(!reader.sees("2 of 4 sites").await.contains("rome"));
        add_site(&bare, "default", "oslo", "north", "Degraded", "node-1: its disk is full").await;
        assert_contains(&reader.sees("its disk is full").await, &["! oslo"]);
        reader.keeps("fleet").await;
        reader.0.evaluate("document.querySelector('.cells a').focus()").await.unwrap();
        reader.types(&format!("{RIGHT}{ENTER}")).await;
        assert_contains(
            &reader.sees("Products and discovery").await,
            &["oulu✕ Blocked", HOSTILE, "Not known: "],
        );
        reader.keeps("blocked-site").await;

        for (name, pod, state) in [("leaf", "gnmic-c-0", "running"), ("spine", HOSTILE, "failed")] {
            bare.cluster
                .apply(
                    "test",
                    &resources(
                        "default",
                        &format!("Target {name}: {{address: 'a:1', profile: p}}"),
                    )[0],
                )
                .await
                .unwrap();
            let cluster_state = json!({"pod": pod, "state": state, "connectionState": "READY", "failedReason": (state == "failed").then_some("the login is wrong")});
            let status = json!({"status": {"clusters": 1, "clusterStates": {"c": cluster_state}}});
            bare.cluster
                .merge_patch_status(&ObjectRef::new(gnmic::TARGET, "default", name), &status)
                .await
                .unwrap();
        }
        reader.0.open(address.split('#').next().unwrap()).await.unwrap();
        reader.chooses("Telemetry").await;
        assert_contains(
            &reader.sees("the login is wrong").await,
            &["default/gnmic-c-01 target✓ leaf", "✕ spine", HOSTILE],
        );
        reader.keeps("telemetry").await;
        reader.chooses("Fleet").await;
    };
    tokio::select! {
        () = tour => {}
        lost = lease.keep_renewing() => panic!("{lost}"),
    }
    lease.release().await.unwrap();
    assert_contains(&reader.sees("No hub is running").await, &["? 4 Unknown"]);
    console.kill().await.unwrap();
    assert_contains(&reader.sees("Stale: this is what was last known").await, &["? oslo"]);
}

#[tokio::test]
#[ignore = "needs Chromium and its driver"]
async fn a_site_a_function_and_a_rollout_are_shown_and_steered() {
    let case = Case::new("console").await;
    let (product, instance) = case.example(|_| Vec::new()).await;
    case.put(&product).await;
    case.put(&instance).await;
    let crashing = json!({"command": ["sh", "-c", format!("cat <<'END'\n{HOSTILE}\nEND\nexit 3")], "readinessProbe": {"tcpSocket": {"port": 1}}});
    case.commit(&[("a.yaml", deployment("crash", crashing))]).await;
    case.apply(kustomization(case.name, json!({"wait": true}))).await;
    case.apply(function(case.name)).await;
    case.label("site-1", json!({"console": "yes"})).await;
    let rollout = json!({"canaries": {"count": 0}, "waves": [{"percent": 100, "approval": true}]});
    case.apply(case.app_set(json!({"selector": {"matchLabels": {"console": "yes"}}, "template": {"values": {"word": "a"}}, "rollout": rollout}))).await;

    let reader = Reader(Browser::start().await.unwrap(), case.layout.root());
    reader.0.open(&case.layout.console().unwrap()).await.unwrap();
    reader.chooses("site-1").await;
    assert_contains(
        &reader.sees("FAIL Clock").await,
        &[
            "node-1 to sandbox",
            "as the node says now",
            "✓ Kubernetes",
            "✓ Finish",
            "PASS Cpu",
            " ago",
        ],
    );
    reader.keeps("site").await;
    reader.chooses("console").await;
    assert_contains(
        &reader.sees(HOSTILE).await,
        &["Kustomization/default/console", "Pod/console/crash-"],
    );
    reader.keeps("function").await;

    reader.chooses("Rollouts").await;
    reader.sees("AwaitingApproval").await;
    reader.keeps("rollouts").await;
    reader.chooses("console-1").await;
    reader.chooses("Pause").await;
    reader.sees("… Paused").await;
    reader.chooses("Resume").await;
    reader.sees("… AwaitingApproval").await;
    reader.keeps("waiting").await;
    reader.chooses("Approve").await;
    assert_contains(&reader.sees("✓ Completed").await, &["✓ site-1", "1 succeeded"]);
    reader.keeps("rollout").await;
    let events = succeeded(
        case.run("hub", "kubectl get events --field-selector involvedObject.name=console-1"),
    );
    assert_contains(&events, &["AwaitingApproval", "Paused"]);
}
