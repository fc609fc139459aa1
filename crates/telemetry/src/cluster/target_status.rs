//! Each Cluster's entry in the status of its Targets.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use farside_api::Object;
use farside_api::gnmic::{self, ClusterState, TargetStatus};
use farside_cluster::{Cluster, ClusterError, Observer};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::names::ClusterNames;

/// More would hold up the next handover.
const MAX_WRITES_PER_RECONCILE: usize = 256;

/// By target key. `None` leaves an entry as it is, as its pod is about to report.
pub(super) type TargetStates<'a> = BTreeMap<&'a str, Option<ClusterState>>;

/// Writes each entry from the pod that has the target now, so that a late report from an earlier pod
/// cannot undo it.
#[derive(Default)]
pub(super) struct TargetStatusWriter {
    /// By uid, the resourceVersion that was overwritten, which the watch may still show.
    replaced: HashMap<String, Option<String>>,
}

fn merge_patch(old: &Value, mut new: Value) -> Value {
    if let (Some(old), Some(fields)) = (old.as_object(), new.as_object_mut()) {
        for (key, old_field) in old {
            let field = fields.entry(key).or_insert(Value::Null);
            *field = merge_patch(old_field, field.take());
        }
    }
    new
}

fn target_status(cluster_states: BTreeMap<String, ClusterState>) -> TargetStatus {
    let is_ready = cluster_states.values().all(ClusterState::is_ready);
    let clusters = cluster_states.len() as i32;
    let connection_state =
        (clusters > 0).then(|| if is_ready { "READY" } else { "DEGRADED" }.into());
    TargetStatus { clusters, connection_state, cluster_states }
}

impl TargetStatusWriter {
    /// Returns whether everything is written.
    pub async fn write(
        &mut self,
        api: &Arc<Cluster>,
        observer: &Observer,
        names: &ClusterNames<'_>,
        targets: &[Arc<Object>],
        mut desired: TargetStates<'_>,
    ) -> Result<bool, ClusterError> {
        let clusters = observer.list(api, &gnmic::CLUSTER, names.namespace, "").await?;
        let mut writes = Vec::new();
        let mut replaced = HashMap::new();
        for target in targets {
            let version = &target.metadata.resource_version;
            if self.replaced.get(target.uid()) == Some(version) {
                replaced.insert(target.uid().to_owned(), version.clone());
                continue;
            }
            let before: TargetStatus = target.status().unwrap_or_default();
            let mut states = before.cluster_states.clone();
            states.retain(|name, _| clusters.iter().any(|cluster| cluster.name() == name));
            match desired.remove(names.key(target.name()).as_str()) {
                None => drop(states.remove(names.cluster)),
                Some(None) => {}
                Some(Some(mut new)) => {
                    let old = states.get(names.cluster);
                    new.last_updated = old.and_then(|old| old.last_updated);
                    if old != Some(&new) {
                        new.last_updated = crate::now_seconds();
                        states.insert(names.cluster.into(), new);
                    }
                }
            }
            let status = target_status(states);
            if status != before {
                let status = merge_patch(&target.body["status"], json!(status));
                let patch = json!({"metadata": {"resourceVersion": version}, "status": status});
                writes.push((target.clone(), patch));
            }
        }
        let mut is_done = writes.len() <= MAX_WRITES_PER_RECONCILE && replaced.is_empty();
        writes.truncate(MAX_WRITES_PER_RECONCILE);
        let write = |(target, patch): (Arc<Object>, Value)| {
            let api = api.clone();
            async move { (api.merge_patch_status(&target.object_ref(), &patch).await, target) }
        };
        let writes = stream::iter(Vec::from_iter(writes.into_iter().map(write)));
        for (outcome, target) in writes.buffer_unordered(16).collect::<Vec<_>>().await {
            let version = target.metadata.resource_version.clone();
            match outcome {
                Ok(_) => drop(replaced.insert(target.uid().to_owned(), version)),
                Err(error) if error.is_not_found() => {}
                Err(error) if error.is_conflict() => is_done = false,
                Err(error) => {
                    is_done = false;
                    tracing::warn!(target = %target.object_ref(), %error, "cannot write its status");
                }
            }
        }
        self.replaced = replaced;
        Ok(is_done)
    }
}
