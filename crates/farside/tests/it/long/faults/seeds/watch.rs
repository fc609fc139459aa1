//! What must hold at every moment of a run. No watch ends, but by failing.

use std::collections::BTreeSet;
use std::time::Duration;

use farside_api::rollout::{Assignment, Track};
use farside_api::{Object, kinds};
use farside_cluster::Observer;
use jiff::Timestamp;

use super::Run;
use crate::faults::lease;

impl Run {
    pub async fn watch_budget(&self) {
        let is_changing = |site: &Object| {
            let mut all = site.metadata.annotations.iter().flatten();
            site.text("/status/state") == Some("Upgrading")
                || all.any(|(key, text)| {
                    key.starts_with(Track::ASSIGNMENT_PREFIX) && Assignment::open(text).is_some()
                })
        };
        let observer = Observer::default();
        loop {
            let sites = observer
                .list(&self.case.hub, &kinds::SITE, "default", "")
                .await
                .unwrap_or_default();
            let changing = sites
                .iter()
                .filter(|site| self.sites.contains(&site.name().into()) && is_changing(site));
            assert!(changing.count() <= 1, "both of a pair are changing: {sites:#?}");
            observer.changed().await;
        }
    }

    /// No two nodes of a site disturb themselves together. It notes each that is seen to.
    pub async fn watch_locks(&self, seen: &mut BTreeSet<String>) {
        let changing = |site: &str| {
            let nodes = self.nodes_of(site).into_iter();
            Vec::from_iter(nodes.filter(|node| self.case.change_at(node).is_some()))
        };
        loop {
            for site in &self.sites {
                // Two ledgers are not read at one instant, so the lock may pass in between.
                let nodes = changing(site);
                assert!(nodes.len() < 2 || changing(site).len() < 2, "{nodes:?} change together");
                seen.extend(nodes);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// The Lease changes hands only once its holder has had to stop.
    pub async fn watch_lease(&self) {
        let observer = Observer::default();
        let mut last = None::<(String, Timestamp)>;
        loop {
            if let Ok(Some(held)) = observer.get(&self.case.hub, &lease()).await {
                let holder = held.text("/spec/holderIdentity").map(String::from);
                let now = holder.zip(
                    held.text("/spec/renewTime").map(|time| time.parse::<Timestamp>().unwrap()),
                );
                if let Some((before, after)) =
                    last.as_ref().zip(now.as_ref()).filter(|(a, b)| a.0 != b.0)
                {
                    let gap = after.1.duration_since(before.1).unsigned_abs();
                    assert!(
                        gap >= farside_cluster::lease::DURATION,
                        "{before:?} lost it to {after:?}"
                    );
                }
                last = now;
            }
            observer.changed().await;
        }
    }
}
