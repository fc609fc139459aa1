//! What Armada does around a release: deletes before an upgrade, and waits by label after it.

use anyhow::Result;
use farside_api::{Kind, Object, kinds, views};
use farside_cluster::health::delivered;
use farside_cluster::{ClusterReader, ObjectReader};
use farside_diagnose::{HealthRules, assess_object};
use jiff::Timestamp;

use super::AppContext;
use crate::package::{MinReady, Release, Workload, WorkloadSelector};

impl WorkloadSelector {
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
    async fn find(&self, site: &ClusterReader<'_>, namespace: &str) -> Result<Vec<Object>> {
        let mut objects =
            site.cluster().list(&self.kind(), namespace, &self.label_selector()).await?;
        objects.retain(|object| {
            self.labels.iter().all(|(key, value)| object.label(key) == Some(value))
        });
        Ok(objects)
    }

    fn label_selector(&self) -> String {
        let pairs = self.labels.iter().map(|(key, value)| format!("{key}={value}"));
        pairs.collect::<Vec<_>>().join(",")
    }
}

impl AppContext<'_> {
    /// Deletes once, since a controller recreates objects with the same labels. Says what still exists.
    pub(super) async fn delete_before_upgrade(
        &mut self,
        site: &ClusterReader<'_>,
        name: &str,
        release: &Release,
    ) -> Result<Option<String>> {
        if !self.cache.pre_upgrade_deleted.contains_key(name) {
            let mut deleted = Vec::new();
            for selector in &release.hooks.delete_before_upgrade {
                for object in selector.find(site, &release.namespace).await? {
                    site.cluster().delete(&object.object_ref()).await?;
                    deleted.push((object.object_ref(), object.uid().to_owned()));
                }
            }
            self.cache.pre_upgrade_deleted.insert(name.into(), deleted);
        }
        for (name, uid) in self.cache.pre_upgrade_deleted.get(name).into_iter().flatten() {
            if site.get(name).await?.is_some_and(|object| object.uid() == uid) {
                return Ok(Some(format!("waiting for the deletion of {name}")));
            }
        }
        Ok(None)
    }
}

views! {
    /// The status fields that a wait reads, of a workload of any kind.
    struct WorkloadStatus {
        ready_replicas: Option<i64>,
        number_ready: Option<i64>,
        desired_number_scheduled: Option<i64>,
        reason: String,
    }

    struct WorkloadSpec { replicas: Option<i64> }
}

/// Tests, and the pods and Jobs that a Job or a CronJob owns, are not waited for.
fn is_awaited(object: &Object) -> bool {
    let owned_by =
        |kind| object.metadata.owner_references.iter().flatten().any(|owner| owner.kind == kind);
    let is_test = object.annotation("helm.sh/hook").is_some_and(|hooks| hooks.contains("test"));
    let is_evicted = object.status_view::<WorkloadStatus>().reason == "Evicted";
    !(is_test || is_evicted || owned_by("Job") || owned_by("CronJob") || object.is_deleting())
}

fn is_ready(object: &Object, min_ready: Option<MinReady>, now: Timestamp) -> bool {
    let status: WorkloadStatus = object.status_view();
    let WorkloadSpec { replicas } = object.spec_view();
    let desired = replicas.or(status.desired_number_scheduled).unwrap_or(0);
    let ready = status.ready_replicas.or(status.number_ready).unwrap_or(0);
    let needed = min_ready.map(|min_ready| match min_ready {
        MinReady::Count(count) => count.saturating_mul(100),
        MinReady::Percent(percent) => percent.saturating_mul(desired),
    });

    delivered(object, now).is_current()
        || needed.is_some_and(|needed| object.is_observed() && ready * 100 >= needed)
}

/// What the release's wait labels still wait for.
pub(super) async fn unmet_wait(
    site: &ClusterReader<'_>,
    release: &Release,
) -> Result<Option<String>> {
    for selector in &release.hooks.wait {
        site.list(&selector.kind(), &release.namespace, "").await?;
        let mut objects = selector.find(site, &release.namespace).await?;
        let now = Timestamp::now();
        objects.retain(is_awaited);
        if objects.is_empty() && selector.required {
            let kind = selector.kind().name;
            let labels = selector.label_selector();
            return Ok(Some(format!("waiting for a {kind} labelled {labels}")));
        }
        objects.retain(|object| !is_ready(object, selector.min_ready, now));
        if let Some(unready) = objects.first() {
            let finding = assess_object(site, unready, &HealthRules::default(), now).await;
            return Ok(Some(finding.summary()));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn min_ready_accepts_a_partly_ready_workload() {
        let status = json!({"observedGeneration": 1, "replicas": 3, "readyReplicas": 2});
        let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"generation": 1}, "spec": {"replicas": 3}, "status": status});
        let deployment = Object::from_value(deployment).unwrap();
        for (min_ready, expected) in [
            (None, false),
            (Some(MinReady::Count(2)), true),
            (Some(MinReady::Count(3)), false),
            (Some(MinReady::Percent(66)), true),
            (Some(MinReady::Percent(67)), false),
        ] {
            let actual = is_ready(&deployment, min_ready, Timestamp::now());
            assert_eq!(actual, expected, "{min_ready:?}");
        }
    }
}
