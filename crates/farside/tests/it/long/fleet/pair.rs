//! Two real sites that back each other up, each with a probe of its function.

use std::time::Duration;

use farside_api::kinds;
use farside_api::rollout::Phase;
use serde_json::json;

use crate::fleet::site;
use crate::harness::{Case, eventually};
use crate::long::upgrades::dedicated_sandbox;
use crate::manifests::{chart, deployment, merged, object};

const SITES: [&str; 2] = ["site-1", "site-2"];

/// The last answer that a site's probe got, unless the probe itself has stopped.
fn answer(case: &Case, site: &str) -> Option<String> {
    let log = case.layout.logs(&format!("{site}/node-1")).join("probes");
    let is_fresh = log.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default()
        < Duration::from_secs(8);
    let text = std::fs::read_to_string(log).ok()?;
    Some(text.lines().last()?.to_owned()).filter(|line| is_fresh && line != "down")
}

/// Runs `change`, and gives for how many looks each site was down. Both never are.
async fn watching(case: &Case, change: impl Future<Output = ()>) -> [u32; 2] {
    let mut down = [0; 2];
    let watch = async {
        loop {
            let is_down = SITES.map(|site| answer(case, site).is_none());
            assert_ne!(is_down, [true; 2], "both sites are down");
            down = [0, 1].map(|at| down[at] + u32::from(is_down[at]));
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::select! {
        () = change => {}
        () = watch => {}
    }
    down
}

async fn both_answer(case: &Case, words: &str) {
    eventually(words, async || {
        SITES.iter().all(|site| answer(case, site).as_deref() == Some(words))
    })
    .await;
    case.wait_for_ready(&case.object_ref(kinds::APP_SET), "RolledOut", "").await;
}

/// A function with one replica and a slow start, as one that holds an address of its own has.
async fn deploy(case: &Case) {
    let script = "[ {{ .Values.mode }} = crash ] && exit 3; sleep 3; mkdir -p /tmp/www; echo {{ .Values.mode }} {{ .Values.tier }} {{ .Values.password }} >/tmp/www/index.html; exec httpd -f -h /tmp/www";
    let web = deployment(
        "web",
        json!({"command": ["sh", "-c", script], "readinessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 1, "timeoutSeconds": 5}}),
    );
    let web = merged(web.parse().unwrap(), json!({"spec": {"strategy": {"type": "Recreate"}}}));
    let service = object(
        &kinds::SERVICE,
        "web",
        json!({"spec": {"clusterIP": "10.96.0.80", "selector": {"app": "web"}, "ports": [{"port": 80}]}}),
    );
    let script = "while sleep 0.2; do timeout 2 wget -qO- http://10.96.0.80/ >>/log/probes || echo down >>/log/probes; done";
    let probe = deployment(
        "probe",
        json!({"command": ["sh", "-c", script], "volumeMounts": [{"name": "log", "mountPath": "/log"}]}),
    );
    let probe = merged(
        probe.parse().unwrap(),
        json!({"spec": {"template": {"spec": {"volumes": [{"name": "log", "hostPath": {"path": "/var/log"}}]}}}}),
    );
    let files = [
        ("templates/web.yaml", web),
        ("templates/service.yaml", service),
        ("templates/probe.yaml", probe),
    ]
    .map(|(path, manifest)| (path, manifest.to_string()));
    case.origin.publish_chart("charts/pair", &chart("1.0.0", &files)).unwrap();
    let source = json!({"chart": {"repository": case.origin.url("charts/pair"), "name": "app", "version": "1.0.0"}});
    let template = json!({"source": source, "timeout": "40s", "overridesFrom": "pair", "values": {"mode": "${mode}", "tier": "${labels.tier}"}});
    let rollout = json!({"soak": "3s", "rollBack": true, "canaries": {"count": 0}, "budgets": [{"label": "pair"}]});
    case.apply(object(
        &kinds::APP_SET,
        "pair",
        json!({"spec": {"selector": {}, "template": template, "rollout": rollout}}),
    ))
    .await;
}

#[tokio::test]
#[ignore = "long; .ci/fleet runs it"]
async fn no_change_takes_both_halves_of_a_pair_down() {
    let (case, _sandbox) = dedicated_sandbox("pair", [2, 1], &[]).await;
    let inventory = |column: &str, value: &str| {
        case.write("sites.csv", format!("name,{column}\nsite-1,{value}\nsite-2,{value}\n"));
        case.farside("site create -f sites.csv");
    };
    let password = async |word: &str| {
        let overrides = format!("- values: {{password: {word}}}");
        case.apply(object(
            &kinds::SECRET,
            "pair",
            json!({"stringData": {"overrides.yaml": overrides}}),
        ))
        .await;
    };
    inventory("label.pair,label.tier,var.mode", "oslo,gold,one");
    password("first").await;
    deploy(&case).await;
    both_answer(&case, "one gold first").await;
    let each_went_down = |what: &str, down: [u32; 2]| {
        assert!(down.iter().all(|looks| *looks > 0), "{what}: {down:?}")
    };

    inventory("var.mode", "two");
    each_went_down("a variable", watching(&case, both_answer(&case, "two gold first")).await);
    inventory("label.tier", "iron");
    each_went_down("a label", watching(&case, both_answer(&case, "two iron first")).await);
    password("second").await;
    each_went_down("a Secret", watching(&case, both_answer(&case, "two iron second")).await);

    inventory("var.mode", "crash");
    let taken_back = async {
        case.until_rollout("pair-5", |status| status.phase == Some(Phase::Undone)).await;
        case.wait_for_ready(&case.object_ref(kinds::APP_SET), "RolloutStopped", "crashes").await;
    };
    assert!(watching(&case, taken_back).await.contains(&0), "it was tried at both");
    inventory("var.mode", "two");
    both_answer(&case, "two iron second").await;

    // A new OS takes a reboot.
    case.write("mtu", "${mtu}");
    inventory("var.mtu", "1500");
    case.push("next", &format!("--bootstrap /etc/mtu=mtu {}", case.os(2, "true")));
    let upgrade = async |name: &str| {
        let line = format!("farside site upgrade {name} --to next --wait --timeout 10m");
        crate::harness::succeeded(case.run_async("hub", &line).await);
    };
    let upgrades = async {
        tokio::join!(upgrade("site-1"), upgrade("site-2"));
        both_answer(&case, "two iron second").await;
    };
    each_went_down("two upgrades", watching(&case, upgrades).await);
    for name in SITES {
        assert_eq!(
            case.wait_for_ready(&site(name), "Ready", "").await.text("/status/release"),
            Some("next")
        );
    }

    // A variable that only a bootstrap file uses waits for the partner too.
    let mtus = || {
        SITES.map(|name| {
            std::fs::read_to_string(case.layout.inside(name, "node-1").unwrap().join("etc/mtu"))
                .unwrap()
        })
    };
    case.change(
        &site("site-2"),
        json!({"maintenanceWindow": crate::long::upgrades::closed_window()}),
    )
    .await;
    inventory("var.mtu", "9000");
    case.until_rollout("bootstrap-files-1", |status| status.counts.succeeded == 1).await;
    case.wait_for_ready(
        &site("site-2"),
        "Ready",
        "wait for their turn in Rollout bootstrap-files-1",
    )
    .await;
    assert_eq!(mtus(), ["9000", "1500"]);
    case.farside("rollout resume bootstrap-files-1 --ignore-windows");
    eventually("both have it", async || mtus() == ["9000"; 2]).await;
}
