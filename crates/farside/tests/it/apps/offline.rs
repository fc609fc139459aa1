//! The commands that need no cluster, and StarlingX's real applications.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use super::assert_contains;
use crate::harness::{failed, succeeded};
use crate::offline::{data, farside};

#[test]
fn a_new_package_builds_and_plans() {
    let folder = tempfile::tempdir().unwrap();
    let at = folder.path().display();
    succeeded(farside(&format!("app init {at}/upf"), ""));
    assert_contains(&failed(farside(&format!("app init {at}/upf"), "")), &["it is there already"]);
    succeeded(farside(&format!("app build {at}/upf --out {at}/upf.tgz"), ""));
    std::fs::write(folder.path().join("facts.yaml"), "nodeCount: 3").unwrap();
    let values = json!({"greeting": "hello from the package", "nodes": 3});
    let release = json!({"name": "upf", "releaseName": "upf", "namespace": "upf", "chart": "upf", "enabled": true, "dependsOn": [], "values": values});
    assert_eq!(
        data(&format!("app plan {at}/upf.tgz --facts {at}/facts.yaml -o json"), ""),
        json!({"name": "upf", "version": "1.0-1", "format": "flux", "releases": [release], "warnings": []})
    );

    let stderr = |flags| farside(&format!("app plan {at}/upf{flags}"), "").stderr;
    let names_site = |flags| String::from_utf8_lossy(&stderr(flags)).contains("--site has no");
    assert_eq!(["", " --site oslo"].map(names_site), [false, true]);

    std::fs::remove_dir_all(folder.path().join("upf/charts")).unwrap();
    std::fs::create_dir(folder.path().join("upf/plugins")).unwrap();
    std::fs::write(folder.path().join("upf/plugins/k8sapp_upf.whl"), "").unwrap();
    let warnings = data(&format!("app plan {at}/upf -n other -o json"), "")["warnings"].to_string();
    assert_contains(
        &warnings,
        &[
            "charts/ lacks upf",
            "k8sapp_upf.whl: plugins are not run",
            "wins over other",
            "give --facts",
        ],
    );
    assert_contains(
        &failed(farside(&format!("app build {at}/upf --out {at}/upf.tgz"), "")),
        &["charts/ lacks upf"],
    );
}

#[test]
fn an_archive_that_reaches_outside_or_is_too_large_is_refused() {
    for (script, words) in [
        (
            "ln -s ../../outside link && tar czf a.tgz link",
            r#"the link "link" does not lead to a file in the archive"#,
        ),
        (
            "touch x && tar czPf a.tgz --transform s,x,../x, x",
            r#"the path "../x" leaves the archive"#,
        ),
        ("truncate -s 257M x && tar cf - x | head -c 4096 | gzip > a.tgz", "more than 256 MiB"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        succeeded(Command::new("sh").args(["-c", script]).current_dir(&folder).output().unwrap());
        assert_contains(
            &failed(farside(&format!("app plan {}/a.tgz", folder.path().display()), "")),
            &["a.tgz: ", words],
        );
    }
}

fn corpus() -> PathBuf {
    Path::new(&std::env::var_os("FARSIDE_CORPUS").unwrap()).join("starlingx")
}

fn plan(folder: &Path) -> Value {
    data(&format!("app plan {} -n openstack -v 1.0-1 -o json", folder.display()), "")
}

/// For each release, as `namespace/name`, all those that it comes after.
fn order(plan: &Value) -> BTreeMap<String, BTreeSet<String>> {
    let releases = plan["releases"].as_array().unwrap();
    let id = |release: &Value| {
        format!(
            "{}/{}",
            release["namespace"].as_str().unwrap(),
            release["releaseName"].as_str().unwrap()
        )
    };
    let after = |release: &Value| {
        let mut found = BTreeSet::new();
        let mut unread = release["dependsOn"].as_array().unwrap().clone();
        while let Some(name) = unread.pop() {
            let before = releases.iter().find(|other| other["name"] == name).unwrap();
            if found.insert(id(before)) {
                unread.extend(before["dependsOn"].as_array().unwrap().clone());
            }
        }
        found
    };
    releases.iter().map(|release| (id(release), after(release))).collect()
}

#[test]
#[ignore = "needs FARSIDE_CORPUS, a folder that holds starlingx"]
fn corpus_every_real_application_plans() {
    let folders: Vec<_> = corpus()
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_dir())
        .collect();
    assert!(folders.len() >= 13);
    for folder in folders {
        let plan = plan(&folder);
        let name = plan["name"].as_str().unwrap();
        let releases = plan["releases"].as_array().unwrap();
        assert!(
            folder.file_name().unwrap().to_string_lossy().starts_with(name) && !releases.is_empty()
        );
        assert_eq!(
            releases.iter().filter(|release| release["enabled"] == false).count(),
            match folder.file_name().unwrap().to_str().unwrap() {
                // Armada's Manifest leaves ironic out altogether.
                "openstack-stx8-armada" => 5,
                "openstack-stx8-flux" => 6,
                "platform-integ-apps-2025" => 1,
                _ => 0,
            }
        );
    }
}

#[test]
#[ignore = "needs FARSIDE_CORPUS, a folder that holds starlingx"]
fn corpus_converted_applications_agree_with_their_flux_forms() {
    let scratch = tempfile::tempdir().unwrap();
    // Upstream's differences: releases that only the Flux form has, and pairs that only it orders.
    // It also leaves out some order that Armada had, which is counted.
    let by_plugin = ["dcdbsync", "ironic", "keystone-api-proxy", "openvswitch"];
    for (armada, flux, added, reordered, dropped) in [
        ("auditd-stx7", "auditd-stx7", &[][..], &[][..], 0),
        ("nginx-ingress-controller-stx7", "nginx-ingress-controller-stx7", &[], &[], 0),
        ("ptp-notification-stx7", "ptp-notification-stx7", &[], &[], 0),
        ("vault-stx7", "vault-stx7", &[], &[], 0),
        ("cert-manager-mid2022", "cert-manager-mid2022", &[], &[], 1),
        ("platform-integ-apps-stx7", "platform-integ-apps-stx7", &[], &[], 3),
        (
            "openstack-stx8-armada",
            "openstack-stx8-flux",
            &by_plugin,
            &[
                "libvirt<placement",
                "neutron<placement",
                "nova<placement",
                "nova-api-proxy<placement",
                "pci-irq-affinity-agent<nova",
                "pci-irq-affinity-agent<placement",
            ],
            80,
        ),
    ] {
        let out = scratch.path().join(armada);
        let options = format!("{} -n openstack -v 1.0-1", corpus().join(armada).display());
        succeeded(farside(&format!("app convert {options} --out {}", out.display()), ""));
        assert_eq!(
            plan(&out)["releases"],
            data(&format!("app plan {options} --format armada -o json"), "")["releases"]
        );
        let ours = order(&plan(&out));
        let theirs = order(&plan(&corpus().join(flux)));
        let short = |id: &str| id.trim_start_matches("openstack/osh-openstack-").to_owned();
        assert!(ours.keys().all(|id| theirs.contains_key(id)), "{armada}");
        assert_eq!(
            theirs
                .keys()
                .filter(|id| !ours.contains_key(*id))
                .map(|id| short(id))
                .collect::<Vec<_>>(),
            added
        );
        let only_theirs = ours.iter().flat_map(|(id, after)| {
            theirs[id]
                .difference(after)
                .map(move |before| format!("{}<{}", short(id), short(before)))
        });
        assert_eq!(only_theirs.collect::<Vec<_>>(), reordered);
        assert_eq!(
            ours.iter().map(|(id, after)| after.difference(&theirs[id]).count()).sum::<usize>(),
            dropped,
            "{armada}"
        );
    }
}
