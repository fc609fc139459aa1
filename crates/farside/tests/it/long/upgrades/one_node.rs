//! Broken Releases, each stage's work, going back, and repair.

use farside_api::{ObjectRef, kinds};
use farside_manifest::Tree;
use farside_sandbox::BUSYBOX_IMAGE;
use serde_json::{Value, json};

use super::{at_length, closed_window, dedicated_site, rebuild};
use crate::harness::{Case, eventually, failed, succeeded, until};
use crate::long::sandboxes::nodes::site;
use crate::manifests::*;

/// In the test's namespace.
fn with_placement(case: &Case, manifest: &str) -> String {
    merged(
        serde_json::from_str::<Value>(manifest).unwrap(),
        json!({"metadata": {"namespace": case.name}}),
    )
    .to_string()
}

#[tokio::test]
#[ignore = "long; .ci/upgrades runs it"]
async fn broken_releases_end_on_a_working_node() {
    let (case, _sandbox) = dedicated_site("broken", 1, &[]).await;
    let works = async |name: &str| {
        case.site
            .apply(
                "test",
                &serde_json::from_str::<serde_json::Value>(&with_placement(
                    &case,
                    &job(name, None, json!({})),
                ))
                .unwrap(),
            )
            .await
            .unwrap();
        crate::harness::until(&case.site, &case.at_site(kinds::JOB, name), |job| {
            job.is_some_and(|job| job.conditions().is_true("Complete"))
        })
        .await;
    };
    let etcd = case.process("node-1", "etcd").unwrap();
    case.write("dud", "#!/opt/bin/sh\nexit 3\n");
    case.push("bad-agent", "--agent dud");
    case.is_blocked(
        "upgrade site-1 --to bad-agent",
        "the old one is back: it keeps ending, with exit status: 3",
    );
    case.is_blocked("retry site-1", "the old one is back");
    case.completes("rollback site-1");
    assert_eq!(case.process("node-1", "etcd"), Some(etcd));
    works("after-agent").await;

    case.push("bad-os", &format!("--deadline 50s {}", case.os(2, "echo no fan >&2; exit 1")));
    case.is_blocked("upgrade site-1 --to bad-os", "no fan");
    assert!(case.on_node("node-1", "etc/os-release").contains("IMAGE_VERSION=1"));
    works("after-os").await;

    // Each takes over from the last, with no rollback between.
    case.push("dead-os", &case.os_with(3, "true", "exit 1"));
    case.is_blocked("upgrade site-1 --to dead-os", "the new OS did not start in 3 tries");
    assert!(case.on_node("node-1", "etc/os-release").contains("IMAGE_VERSION=1"));

    case.sign("huge", "", |spec| {
        spec["images"][0]["digest"] = json!(farside_api::Digest::sha256(b"never pushed"));
        spec["images"][0]["size"] = json!(1_u64 << 50);
    });
    succeeded(case.run("hub", "kubectl create -f huge/release.yaml"));
    case.is_blocked("upgrade site-1 --to huge", "MiB of disk, and there is less");
    case.write("web.json", with_placement(&case, &deployment("web", unpullable())));
    case.push("bad-pod", "--deadline 20s --manifests 1=web.json");
    case.is_blocked("upgrade site-1 --to bad-pod", "cannot pull the image");
    works("after-pod").await;
    case.completes("rollback site-1");
    assert!(!case.site_has(kinds::DEPLOYMENT, "web").await);
    case.wait_for_ready(&site(), "Ready", "1 of 1").await;
}

#[tokio::test]
#[ignore = "long; .ci/upgrades runs it"]
async fn a_node_waits_for_its_link_its_devices_and_a_slow_service() {
    let (case, _sandbox) = dedicated_site("waits", 1, &[]).await;
    let node = ObjectRef::new(farside_api::kinds::NODE, "", "node-1");
    let offer = async |count: &str| {
        let patch = json!({"status": {"capacity": {"example.com/vf": count}}});
        let line = format!("kubectl patch node node-1 --subresource=status -p {patch}");
        eventually("it is offered", async || case.run("site-1", &line).status.success()).await;
        until(&case.site, &node, |node| {
            node.unwrap().text("/status/allocatable/example.com~1vf") == Some(count)
        })
        .await;
    };
    offer("2").await;
    case.change(&site(), json!({"downloadLimit": 20_000})).await;
    case.write("notes.json", with_placement(&case, &config_map("notes", &"x".repeat(200_000))));
    let os = case.os(2, "test -e /var/log/gate");
    case.push("next", &format!("--manifests 1=notes.json {os}"));
    let started = std::time::Instant::now();
    case.farside("site upgrade site-1 --to next");
    let slot = case.layout.state("site-1/node-1").join("os/a");
    eventually("the download is over", async || slot.exists()).await;
    // A floor, which no slow machine can miss.
    assert!(started.elapsed().as_secs() >= 10);

    case.wait_for_agent_log("node-1", "its OS's own check fails").await;
    offer("0").await;
    case.write("site-1/node-1/log/gate", "");
    case.wait_for_agent_log("node-1", "it has 0 of its 2 example.com/vf").await;
    offer("2").await;
    case.completes("upgrade site-1 --to next");

    case.sign("slow", "--deadline 80s", |spec| rebuild(&mut spec["kubernetes"]));
    case.farside("release push --dir slow");
    let server = || case.process("node-1", "kube-apiserver");
    let old = server();
    let mut new = None;
    case.farside("site upgrade site-1 --to slow");
    at_length("the new API server starts", || {
        new = server().filter(|now| Some(*now) != old);
        new.is_some()
    })
    .await;
    rustix::process::kill_process(new.unwrap(), rustix::process::Signal::STOP).unwrap();
    case.completes("upgrade site-1 --to slow");
    case.wait_for_agent_log("node-1", "slow to come up").await;
    assert!(server().is_some() && server() != new);
}

#[tokio::test]
#[ignore = "long; .ci/upgrades runs it"]
async fn each_stage_does_its_work_and_a_site_is_repaired() {
    let (case, _sandbox) = dedicated_site("stages", 1, &[]).await;
    let refusal = |line: &str| failed(case.run("hub", &format!("farside site {line}")));
    case.write("vlan.conf", "${vlan} at ${node.name}");
    case.write(
        "cloud.yaml",
        "{name: nimbus, keys: [id, key], check: check.json, manifests: cloud.json}",
    );
    for name in ["check", "move"] {
        case.write(&format!("{name}.json"), with_placement(&case, &job(name, None, json!({}))));
    }
    for name in ["cloud", "storage", "ongoing"] {
        case.write(&format!("{name}.json"), with_placement(&case, &config_map(name, "x")));
    }
    let common = "--cloud-provider cloud.yaml --migration move.json";
    case.sign("full", &format!("{common} --bootstrap /etc/vlan.conf=vlan.conf --storage storage.json --ongoing ongoing.json"), |_| {});
    case.farside("release export --dir full --out full.tar");
    case.farside("release import full.tar");
    assert!(
        case.farside("site upgrade site-1 --to full --dry-run")
            .contains("write the bootstrap files")
    );

    let window = closed_window();
    let backup = json!({"interval": "5s", "keep": 2});
    case.change(&site(), json!({"maintenanceWindow": window, "cloudProvider": "nimbus", "backup": backup, "downloadLimit": 1 << 20})).await;
    case.is_blocked("upgrade site-1 --to full", "it needs the variable vlan");
    case.change(&site(), json!({"variables": {"vlan": "right-horse"}})).await;
    case.wait_for_ready(&site(), "Ready", "the upgrade to full starts at").await;
    assert_eq!(case.on_node("node-1", "etc/vlan.conf"), "");

    let credentials = ObjectRef::new(kinds::SECRET, "kube-system", "cloud-credentials");
    case.site
        .apply(
            "test",
            &credentials.manifest(json!({"stringData": {"id": "a", "key": "right-horse"}})),
        )
        .await
        .unwrap();
    case.change(&site(), json!({"maintenanceWindow": null})).await;
    case.completes("upgrade site-1 --to full");
    assert_eq!(case.on_node("node-1", "etc/vlan.conf"), "right-horse at node-1");
    for name in ["cloud", "storage", "ongoing"] {
        assert!(case.site_has(kinds::CONFIG_MAP, name).await, "{name}");
    }
    assert!(refusal("rollback site-1").contains("the migration move.json"));

    // The node refuses an older Release, whatever the hub says, until the key allows it.
    for job in case.site.list(&kinds::JOB, case.name, "").await.unwrap() {
        case.site.delete(&job.object_ref()).await.unwrap();
    }
    case.push("older", &format!("{common} --serial 1"));
    case.change(&site(), json!({"release": "older"})).await;
    case.wait_for_ready(&site(), "Blocked", "older than what this node has run").await;
    case.farside("site upgrade site-1 --to older --allow-older release/signing.key");
    case.wait_for_ready(&site(), "Ready", "1 of 1").await;
    assert_eq!(case.on_node("node-1", "etc/vlan.conf"), "");
    assert!(!case.site_has(kinds::CONFIG_MAP, "storage").await);
    assert!(
        case.site
            .list(&kinds::JOB, case.name, "")
            .await
            .unwrap()
            .iter()
            .all(|job| !job.name().starts_with("move"))
    );

    let ctr = farside_artifacts::Program::Ctr;
    let programs =
        farside_artifacts::Programs::get(&farside_artifacts::Mirrors::from_env().unwrap(), &[ctr])
            .await
            .unwrap();
    let images = |words: &[&str]| {
        let socket =
            case.layout.inside("site-1", "node-1").unwrap().join("run/containerd/containerd.sock");
        crate::harness::succeeded(
            programs
                .command(ctr)
                .unwrap()
                .arg("-a")
                .arg(socket)
                .args(["-n", "k8s.io", "images"])
                .args(words)
                .output()
                .unwrap(),
        )
    };
    assert!(images(&["rm", BUSYBOX_IMAGE]).contains(BUSYBOX_IMAGE));
    eventually("the image is imported again", async || {
        images(&["list", "-q"]).contains(BUSYBOX_IMAGE)
    })
    .await;

    let kept = || {
        case.layout
            .state("site-1/node-1")
            .join("backups")
            .read_dir()
            .unwrap()
            .flatten()
            .filter(|file| file.path().to_string_lossy().ends_with("scheduled.db"))
            .count()
    };
    eventually("two snapshots are kept", async || kept() == 2).await;
    case.farside("site backup site-1 --out site.db");
    case.site
        .apply("test", &case.at_site(kinds::CONFIG_MAP, "later").manifest(json!({})))
        .await
        .unwrap();
    assert!(refusal("restore site-1 --from vlan.conf").contains("not a whole snapshot"));
    let hash = farside_api::sha256_hex(&[7; 4096]);
    let hash = (0..32).map(|at| u8::from_str_radix(&hash[2 * at..][..2], 16).unwrap());
    case.write("noise.db", [7; 4096].into_iter().chain(hash).collect::<Vec<_>>());
    assert!(refusal("restore site-1 --from noise.db").contains("node-1 cannot use the snapshot"));
    assert!(case.site_has(kinds::CONFIG_MAP, "later").await);
    case.farside("site restore site-1 --from site.db");
    eventually("the site is as it was", async || {
        case.site.get(&case.at_site(kinds::CONFIG_MAP, "later")).await == Ok(None)
    })
    .await;
    assert!(case.site_has(kinds::CONFIG_MAP, "cloud").await);

    case.farside("site support-bundle site-1");
    let bundle = Tree::unpack_following_links(
        &std::fs::read(case.layout.root().join("site-1-support.tgz")).unwrap(),
    )
    .unwrap();
    assert!(
        bundle.get("node-1/kubelet.log").is_some() && bundle.get("node-1/progress.json").is_some()
    );
    for (name, content) in bundle.under("") {
        let text = String::from_utf8_lossy(content);
        assert!(!text.contains("right-horse") && !text.contains("PRIVATE KEY"), "{name}");
    }
}
