//! What Armada does around a release: deletes before an upgrade, and waits by label after it.

use anyhow::Result;
use farside_api::{Kind, Object, kinds};
use farside_cluster::health::delivered;
use farside_cluster::{Live, Objects};
use farside_diagnose::{HealthRules, examine};
use jiff::Timestamp;

use super::Pass;
use crate::package::{MinReady, Release, Selection, Workload};

impl Selection {
    fn kind(&self) -> Kind {
        match self.workload {
            Workload::Job => kinds::JOB,
            Workload::CronJob => Kind::new("batch/v1", "CronJob"),
            Workload::DaemonSet => kinds::DAEMON_SET,
            Workload::StatefulSet => kinds::STATEFUL_SET,
            Workload::Deployment => kinds::DEPLOYMENT,
            Workload::Pod => kinds::POD,
        }
    }

    /// From the server: a watch may not show yet what Helm has just made.
    async fn find(&self, site: &Live<'_>, namespace: &str) -> Result<Vec<Object>> {
        let mut found = site.cluster().list(&self.kind(), namespace, &self.selector()).await?;
        found.retain(|object| {
            self.labels.iter().all(|(key, value)| object.label(key) == Some(value))
        });
        Ok(found)
    }

    fn selector(&self) -> String {
        self.labels
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect::<Vec<_>>()
            .join(",")
    }
}

impl Pass<'_> {
    /// Deletes once, as what a controller makes anew has the same labels. Says what is not gone yet.
    pub(super) async fn clear_the_way(
        &mut self,
        site: &Live<'_>,
        name: &str,
        release: &Release,
    ) -> Result<Option<String>> {
        if !self.memory.cleared.contains_key(name) {
            let mut deleted = Vec::new();
            for selection in &release.extras.delete_before_upgrade {
                for object in selection.find(site, &release.namespace).await? {
                    site.cluster().delete(&object.reference()).await?;
                    deleted.push((object.reference(), object.uid().to_owned()));
                }
            }
            self.memory.cleared.insert(name.into(), deleted);
        }
        for (name, uid) in self.memory.cleared.get(name).into_iter().flatten() {
            if site.get(name).await?.is_some_and(|found| found.uid() == uid) {
                return Ok(Some(format!("waiting for {name} to go")));
            }
        }
        Ok(None)
    }
}

/// Tests, and the pods and Jobs that something else answers for, are not waited for.
fn is_awaited(object: &Object) -> bool {
    let owned_by =
        |kind| object.metadata.owner_references.iter().flatten().any(|owner| owner.kind == kind);
    let is_test = object.annotation("helm.sh/hook").is_some_and(|hooks| hooks.contains("test"));
    let is_evicted = object.text("/status/reason") == Some("Evicted");
    !(is_test || is_evicted || owned_by("Job") || owned_by("CronJob") || object.is_deleting())
}

fn has_enough(object: &Object, least: Option<MinReady>, now: Timestamp) -> bool {
    let count = |pointers: [&str; 2]| {
        pointers.iter().find_map(|pointer| object.integer(pointer)).unwrap_or(0)
    };
    let ready = count(["/status/readyReplicas", "/status/numberReady"]);
    let needed = least.map(|least| match least {
        MinReady::Count(count) => count.saturating_mul(100),
        MinReady::Percent(share) => {
            share.saturating_mul(count(["/spec/replicas", "/status/desiredNumberScheduled"]))
        }
    });
    let is_observed = object.integer("/status/observedGeneration") == Some(object.generation());
    delivered(object, now).is_current()
        || needed.is_some_and(|needed| is_observed && ready * 100 >= needed)
}

/// What the release's wait labels still wait for.
pub(super) async fn unmet_wait(site: &Live<'_>, release: &Release) -> Result<Option<String>> {
    for selection in &release.extras.wait {
        site.list(&selection.kind(), &release.namespace, "").await?;
        let (mut found, now) = (selection.find(site, &release.namespace).await?, Timestamp::now());
        found.retain(is_awaited);
        if found.is_empty() && selection.required {
            return Ok(Some(format!(
                "waiting for a {} labelled {}",
                selection.kind().name,
                selection.selector()
            )));
        }
        if let Some(late) =
            found.iter().find(|object| !has_enough(object, selection.min_ready, now))
        {
            return Ok(Some(format!(
                "waiting for {}",
                examine(site, late, &HealthRules::default(), now).await.summary()
            )));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn min_ready_lets_a_part_do() {
        let status = json!({"observedGeneration": 1, "replicas": 3, "readyReplicas": 2});
        let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"generation": 1}, "spec": {"replicas": 3}, "status": status});
        let deployment = Object::from_value(deployment).unwrap();
        for (least, is_enough) in [
            (None, false),
            (Some(MinReady::Count(2)), true),
            (Some(MinReady::Count(3)), false),
            (Some(MinReady::Percent(66)), true),
            (Some(MinReady::Percent(67)), false),
        ] {
            assert_eq!(has_enough(&deployment, least, Timestamp::now()), is_enough, "{least:?}");
        }
    }
}
