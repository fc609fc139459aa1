//! A chain of Kustomizations, timed from a watch: the longest gap between one turning Ready and
//! the next starting.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use farside_api::flux::Reason;
use farside_api::{Object, ObjectRef, READY, kinds};
use farside_cluster::Observer;
use farside_manifest::Tree;
use farside_sandbox::{Layout, Origin};
use serde_json::json;

use super::Measurement;

const LINKS: usize = 10;
const TARGET_MS: f64 = 200.0;
const TIMEOUT: Duration = Duration::from_secs(120);

pub(super) async fn run(layout: &Layout) -> Result<Measurement> {
    let hub = layout.connect("hub").await?;
    let origin = Origin::from_layout(layout)?;
    let mut files = Tree::default();
    let name = |link: usize| format!("link-{link}");
    let metadata = |name: &str| json!({"name": name, "namespace": "default"});
    let mut manifests = vec![json!({
        "apiVersion": kinds::GIT_REPOSITORY.api_version, "kind": "GitRepository", "metadata": metadata("chain"),
        "spec": {"url": origin.url("git/chain"), "ref": {"branch": "main"}, "interval": "1h"},
    })];
    for link in 0..LINKS {
        let map =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata(&name(link))});
        files.insert(&format!("{link}/map.yaml"), map.to_string())?;
        let before: Vec<_> =
            link.checked_sub(1).iter().map(|before| json!({"name": name(*before)})).collect();
        manifests.push(json!({
            "apiVersion": kinds::KUSTOMIZATION.api_version, "kind": "Kustomization", "metadata": metadata(&name(link)),
            "spec": {
                "sourceRef": {"kind": "GitRepository", "name": "chain"}, "path": link.to_string(),
                "interval": "1h", "prune": true, "wait": true, "dependsOn": before, "suspend": link == 0,
            },
        }));
    }
    origin.commit("git/chain", "main", &files)?;
    for manifest in &manifests {
        hub.apply("farside-bench", manifest).await?;
    }

    let observer = Observer::default();
    let seen = async |link: usize, holds: fn(&Object) -> bool| loop {
        let link = ObjectRef::new(kinds::KUSTOMIZATION, "default", &name(link));
        let found = observer.get(&hub, &link).await?;
        if found.is_some_and(|found| holds(&found)) {
            return anyhow::Ok(Instant::now());
        }
        observer.changed().await;
    };
    let measure = async {
        let is_waiting = |link: &Object| {
            link.ready_condition().and_then(|ready| ready.reason())
                == Some(Reason::DependencyNotReady)
        };
        for link in 1..LINKS {
            seen(link, is_waiting).await?;
        }
        let first = ObjectRef::from_manifest(&manifests[1]);
        hub.merge_patch(&first, &json!({"spec": {"suspend": false}})).await?;
        let mut longest = Duration::ZERO;
        for link in 1..LINKS {
            let ready = seen(link - 1, |link| link.conditions().is_true(READY)).await?;
            let started =
                seen(link, |link| link.at("/status/lastAttemptedRevision").is_some()).await?;
            longest = longest.max(started - ready);
        }
        seen(LINKS - 1, |link| link.conditions().is_true(READY)).await.map(|_| longest)
    };
    let longest =
        tokio::time::timeout(TIMEOUT, measure).await.context("the chain did not finish")??;
    Ok(Measurement::millis_at_most("dependencies", longest, TARGET_MS))
}
