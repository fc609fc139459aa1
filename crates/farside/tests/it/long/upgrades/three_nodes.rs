//! A site of three control nodes, upgraded under load and then through power cuts.

use std::time::Duration;

use farside_api::{Kind, kinds};
use farside_sandbox::{set_link, set_power};
use serde_json::{Value, json};

use super::{at_length, closed_window, dedicated_site, rebuild};
use crate::harness::{Case, eventually};
use crate::long::sandboxes::nodes::site;
use crate::manifests::*;

const NODES: [&str; 3] = ["node-1", "node-2", "node-3"];

/// Three replicas behind a Service, and two pods that note each probe of it in their node's logs.
async fn serve_and_probe(case: &Case) {
    let spread = |name: &str, replicas: u8, container, pod: Value| {
        let spread = json!([{"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {"matchLabels": {"app": name}}}]);
        let spec = json!({"replicas": replicas, "template": {"spec": merged(json!({"topologySpreadConstraints": spread}), pod)}});
        merged(
            serde_json::from_str(&deployment(name, container)).unwrap(),
            json!({"metadata": {"namespace": case.name}, "spec": spec}),
        )
    };
    let web = json!({
        "command": ["httpd", "-f", "-h", "/etc"],
        "readinessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 2, "timeoutSeconds": 5},
        "lifecycle": {"preStop": {"sleep": {"seconds": 6}}},
    });
    let budget =
        json!({"spec": {"maxUnavailable": 1, "selector": {"matchLabels": {"app": "web"}}}});
    let service = case
        .at_site(kinds::SERVICE, "web")
        .manifest(json!({"spec": {"selector": {"app": "web"}, "ports": [{"port": 80}]}}));
    let service = case.site.apply("test", &service).await.unwrap();
    let script = format!(
        "while sleep 0.2; do if timeout 5 wget -qO/dev/null http://{}/hostname; then echo ok; else echo failed $(date); fi >>/log/probes; done",
        service.text("/spec/clusterIP").unwrap()
    );
    let prober = json!({"command": ["sh", "-c", script], "volumeMounts": [{"name": "log", "mountPath": "/log"}]});
    case.site
        .apply(
            "test",
            &case.at_site(Kind::new("policy/v1", "PodDisruptionBudget"), "web").manifest(budget),
        )
        .await
        .unwrap();
    for manifest in [
        spread("web", 3, web, json!({"terminationGracePeriodSeconds": 7})),
        spread(
            "prober",
            2,
            prober,
            json!({"volumes": [{"name": "log", "hostPath": {"path": "/var/log"}}]}),
        ),
    ] {
        let name = case.site.apply("test", &manifest).await.unwrap().object_ref();
        crate::harness::until(&case.site, &name, |found| {
            found.is_some_and(|found| {
                found.integer("/status/readyReplicas") == found.integer("/spec/replicas")
            })
        })
        .await;
    }
}

/// The nodes whose ledger has this kind of change under way.
fn changing(case: &Case, kind: &str) -> Vec<&'static str> {
    let is_changing = |node: &&str| {
        case.change_at(&format!("site-1/{node}")).is_some_and(|change| change == kind)
    };
    NODES.into_iter().filter(is_changing).collect()
}

async fn cut_power(case: &Case, node: &str) {
    for on in [false, true] {
        set_power(case.layout, &format!("site-1/{node}"), on).await.unwrap();
    }
}

/// Writes until the upgrade is done, and checks that each acknowledged write is there. Gives how many.
async fn write_through(case: &Case, release: &str, mut look: impl FnMut()) -> usize {
    let log = case.file(&format!("{release}.log"));
    let mut upgrade = case.start(
        "hub",
        &format!("farside site upgrade site-1 --to {release} --wait --timeout 20m"),
        &log,
    );
    let mut acknowledged = Vec::new();
    let write = async {
        for number in 0.. {
            let map =
                case.at_site(kinds::CONFIG_MAP, &format!("{release}-{number}")).manifest(json!({}));
            if let Ok(Ok(made)) =
                tokio::time::timeout(Duration::from_secs(3), case.site.apply("test", &map)).await
            {
                acknowledged.push(made.uid().to_owned());
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    let watch = async {
        loop {
            look();
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    let ended = tokio::select! {
        ended = upgrade.wait() => ended.unwrap(),
        _ = async { tokio::join!(write, watch) } => unreachable!(),
    };
    assert!(ended.success(), "{}", std::fs::read_to_string(log).unwrap());
    let held = case.site.list(&kinds::CONFIG_MAP, case.name, "").await.unwrap();
    assert!(
        !acknowledged.is_empty()
            && acknowledged.iter().all(|uid| held.iter().any(|map| map.uid() == uid))
    );
    acknowledged.len()
}

fn two_are_up(case: &Case) {
    let is_up = |node: &&str| {
        ["etcd", "kubelet"].iter().all(|program| case.process(node, program).is_some())
    };
    assert!(NODES.into_iter().filter(is_up).count() >= 2, "two nodes are down");
}

async fn all_run(case: &Case, os: u8) {
    for node in case.site.list(&farside_api::kinds::NODE, "", "").await.unwrap() {
        assert!(node.text("/status/nodeInfo/kubeletVersion").unwrap().starts_with("v1.34."));
        assert_eq!(node.at("/spec/unschedulable"), None);
        assert!(case.on_node(node.name(), "etc/os-release").contains(&format!("VERSION={os}\n")));
    }
}

#[tokio::test]
#[ignore = "long; .ci/upgrades runs it"]
async fn a_minor_version_an_agent_and_an_os_change_under_load() {
    let (case, _sandbox) = dedicated_site("minor", 3, &[("FARSIDE_KUBERNETES", "1.33")]).await;
    let agent = [std::fs::read(crate::harness::FARSIDE).unwrap(), b"next".to_vec()].concat();
    case.write("next-agent", &agent);
    case.push("next", &format!("--agent next-agent {}", case.os(2, "true")));
    serve_and_probe(&case).await;
    let plan = case.farside("site upgrade site-1 --to next --dry-run");
    assert_eq!(plan.matches("restart the control plane as 1.34").count(), 3, "{plan}");

    let sent = || {
        let log = std::fs::read_to_string(case.layout.logs("hub").join("farside.log")).unwrap();
        let digests = log.split("sending sha256:").skip(1);
        digests.map(|rest| rest[..64].to_owned()).collect::<Vec<_>>()
    };
    let before = sent().len();
    let writes = write_through(&case, "next", || two_are_up(&case)).await;
    all_run(&case, 2).await;
    let sent = sent().split_off(before);
    let distinct: std::collections::BTreeSet<_> = sent.iter().collect();
    assert!(sent.len() >= 7 && sent.len() == distinct.len(), "{sent:?}");
    for node in NODES {
        eventually("the supervisor is the new one too", async || {
            let status = case.process(node, "agent").and_then(|pid| {
                std::fs::read_to_string(format!("/proc/{}/status", pid.as_raw_pid())).ok()
            });
            let parent = status.and_then(|status| {
                Some(status.split_once("PPid:\t")?.1.lines().next()?.to_owned())
            });
            parent.is_some_and(|parent| {
                std::fs::read(format!("/proc/{parent}/exe")).is_ok_and(|binary| binary == agent)
            })
        })
        .await;
    }
    let probes = NODES.map(|node| case.on_node(node, "var/log/probes")).concat();
    let (good, bad): (Vec<_>, Vec<_>) = probes.lines().partition(|line| *line == "ok");
    eprintln!(
        "{} of {} probes failed; {writes} writes were acknowledged and kept",
        bad.len(),
        good.len() + bad.len()
    );
    assert!(good.len() > 100 && bad.is_empty(), "{bad:?}");
    assert!(
        crate::harness::failed(case.run("hub", "farside site rollback site-1"))
            .contains("Kubernetes cannot go back")
    );
}

#[tokio::test]
#[ignore = "long; .ci/upgrades runs it"]
async fn a_site_far_behind_passes_each_minor_and_is_restored() {
    let old = [("FARSIDE_KUBERNETES", "1.32"), ("FARSIDE_ETCD", "3.4")];
    let (case, _sandbox) = dedicated_site("behind", 3, &old).await;
    case.push("between", "--kubernetes 1.33");
    case.push("next", "");
    let mut seen = Vec::new();
    write_through(&case, "next", || {
        two_are_up(&case);
        let running = &case.upgrade_state("site-1/node-3")["running"];
        seen.push(["etcd", "controlPlane"].map(|part| running[part]["version"].to_string()));
    })
    .await;
    all_run(&case, 1).await;
    seen.dedup();
    let expected = [["3.4.", "1.32."], ["3.5.", "1.32."], ["3.5.", "1.33."], ["3.5.", "1.34."]];
    let fits = |(seen, expected_words): (&[String; 2], [&str; 2])| {
        (0..2).all(|at| seen[at].contains(expected_words[at]))
    };
    assert!(seen.len() == 4 && seen.iter().zip(expected).all(fits), "{seen:?}");

    case.farside("site backup site-1 --out site.db");
    let later = case.at_site(kinds::CONFIG_MAP, "later");
    let write = async || {
        let map = later.manifest(json!({}));
        eventually("it takes writes", async || case.site.apply("test", &map).await.is_ok()).await;
    };
    let restore = async || {
        case.farside("site restore site-1 --from site.db");
        eventually("it is as it was", async || case.site.get(&later).await == Ok(None)).await;
        assert!(case.site_has(kinds::CONFIG_MAP, "next-1").await);
        write().await;
    };
    write().await;
    restore().await;
    case.wait_for_ready(&site(), "Ready", "3 of 3").await;
    // With the quorum lost, the last node starts anew from the snapshot.
    for node in ["node-1", "node-2"] {
        set_power(case.layout, &format!("site-1/{node}"), false).await.unwrap();
    }
    for node in ["node-1", "node-2"] {
        case.farside(&format!("site remove-node site-1 {node} --force"));
    }
    case.wait_for_ready(&site(), "Degraded", "").await;
    restore().await;
}

#[tokio::test]
#[ignore = "long; .ci/upgrades runs it"]
async fn power_cuts_and_an_outage_of_the_hub_end_in_a_finished_upgrade() {
    let (case, _sandbox) = dedicated_site("cuts", 3, &[]).await;
    case.write(
        "web.json",
        merged(
            serde_json::from_str(&deployment("web", gated())).unwrap(),
            json!({"metadata": {"namespace": case.name}}),
        )
        .to_string(),
    );
    let flags = format!("--manifests 1=web.json {}", case.os(2, "true"));
    case.sign("next", &flags, |spec| rebuild(&mut spec["etcd"]));
    case.farside("release push --dir next");
    let faults = async {
        for kind in ["Os", "Etcd"] {
            let mut nodes = Vec::new();
            at_length(kind, || {
                nodes = changing(&case, kind);
                !nodes.is_empty()
            })
            .await;
            assert_eq!(nodes.len(), 1);
            cut_power(&case, nodes[0]).await;
            set_link(
                case.layout,
                "site-1",
                if kind == "Os" { farside_sandbox::Link::Off } else { farside_sandbox::Link::On },
            )
            .unwrap();
            crate::faults::signal_hub(&case, rustix::process::Signal::KILL);
        }
        let says = |node: &&str| {
            std::fs::read_to_string(case.layout.logs(&format!("site-1/{node}")).join("agent.log"))
                .unwrap()
                .contains("Deployment/cuts/web")
        };
        at_length("the leader waits for its workload", || NODES.iter().any(says)).await;
        cut_power(&case, NODES.into_iter().find(says).unwrap()).await;
        let gate = case.at_site(kinds::CONFIG_MAP, "gate").manifest(json!({}));
        eventually("the gate is open", async || case.site.apply("test", &gate).await.is_ok()).await;
    };
    tokio::join!(write_through(&case, "next", || {}), faults);
    all_run(&case, 2).await;
}

#[tokio::test]
#[ignore = "long; .ci/upgrades runs it"]
async fn daemon_sets_move_node_by_node_and_a_dead_node_is_replaced() {
    let (case, _sandbox) = dedicated_site("daemons", 3, &[]).await;
    case.change(&site(), json!({"drain": true})).await;
    for name in ["one", "two"] {
        let daemon = deployment("daemon", json!({"env": [{"name": "RELEASE", "value": name}]}));
        let daemon = merged(
            serde_json::from_str(&daemon).unwrap(),
            json!({"kind": "DaemonSet", "metadata": {"namespace": case.name}}),
        );
        case.write("daemon.json", daemon.to_string());
        case.push(name, "--manifests 1=daemon.json");
        let mut replacing = std::collections::BTreeSet::new();
        write_through(&case, name, || {
            let nodes = changing(&case, "Pods");
            assert!(nodes.len() < 2, "{nodes:?}");
            replacing.extend(nodes);
        })
        .await;
        assert_eq!(replacing.is_empty(), name == "one");
        let pods = case.site.list(&kinds::POD, case.name, "app=daemon").await.unwrap();
        assert_eq!(
            pods.iter().map(|pod| pod.text("/spec/containers/0/env/0/value")).collect::<Vec<_>>(),
            [Some(name); 3]
        );
    }

    // A budget that lets no pod go fails the upgrade by name, and leaves no node cordoned.
    let guard = case.at_site(Kind::new("policy/v1", "PodDisruptionBudget"), "held");
    case.site
        .apply(
            "test",
            &guard.manifest(
                json!({"spec": {"minAvailable": 3, "selector": {"matchLabels": {"app": "held"}}}}),
            ),
        )
        .await
        .unwrap();
    for node in NODES {
        let held = json!({"metadata": {"namespace": case.name, "name": node}, "spec": {"template": {"spec": {"nodeName": node}}}});
        let name = case
            .site
            .apply(
                "test",
                &merged(serde_json::from_str(&deployment("held", json!({}))).unwrap(), held),
            )
            .await
            .unwrap()
            .object_ref();
        crate::harness::until(&case.site, &name, |found| {
            found.is_some_and(|found| found.integer("/status/readyReplicas") == Some(1))
        })
        .await;
    }
    case.push("held", &format!("--deadline 15s {}", case.os(2, "true")));
    // A wait for the lock is no blockage, though it lasts over twice the deadline.
    let board = farside_api::ObjectRef::new(kinds::CONFIG_MAP, "kube-system", "farside-upgrade");
    let lock = async |holder: Value| {
        let found = case.site.get(&board).await.unwrap().unwrap();
        let mut text: Value = found.text("/data/v1.json").unwrap().parse().unwrap();
        text["lock"] = holder;
        case.site
            .merge_patch(&board, &json!({"data": {"v1.json": text.to_string()}}))
            .await
            .unwrap();
    };
    lock("elsewhere".into()).await;
    case.farside("site upgrade site-1 --to held");
    case.wait_for_agent_log("node-1", "which elsewhere holds").await;
    crate::faults::renewals(&case, 6).await;
    assert_eq!(case.hub.get(&site()).await.unwrap().unwrap().body["status"]["state"], "Upgrading");
    lock(Value::Null).await;
    case.is_blocked("upgrade site-1 --to held", "blocks the drain");
    let nodes = case.site.list(&farside_api::kinds::NODE, "", "").await.unwrap();
    assert!(nodes.iter().all(|node| node.at("/spec/unschedulable").is_none()));
    case.completes("rollback site-1");

    set_power(case.layout, "site-1/node-3", false).await.unwrap();
    eventually("it is removed", async || {
        case.run("hub", "farside site remove-node site-1 node-3").status.success()
    })
    .await;
    case.wait_for_ready(&site(), "Degraded", "2 of 3 control nodes").await;
    std::fs::remove_dir_all(case.layout.state("site-1/node-3")).unwrap();
    // A closed window holds back an upgrade, and not a new node.
    case.push("three", "");
    case.change(&site(), json!({"maintenanceWindow": closed_window(), "release": "three"})).await;
    set_power(case.layout, "site-1/node-3", true).await.unwrap();
    case.wait_for_ready(&site(), "Ready", "3 of 3").await;
    // Only if the new member votes does the site outlive another.
    set_power(case.layout, "site-1/node-1", false).await.unwrap();
    let map = case.at_site(kinds::CONFIG_MAP, "later").manifest(json!({}));
    eventually("two nodes are a quorum", async || case.site.apply("test", &map).await.is_ok())
        .await;
}
