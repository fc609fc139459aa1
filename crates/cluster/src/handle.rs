//! The object that a task reconciles, and the one writer of its status and finalizer.

use std::sync::Arc;

use farside_api::{Condition, ConditionStatus, Object, ObjectRef, kinds};
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::api::{Patch, PatchParams};
use serde::Serialize;
use serde_json::{Value, json};

use crate::client::with_kind;
use crate::metrics::METRICS;
use crate::{Cluster, ClusterError, Observer, Result};

/// The reasons of stages that are soon over. Their Events would only repeat the status.
const IN_PROGRESS: [&str; 4] = ["Progressing", "Deploying", "DependencyNotReady", "SourceNotReady"];

farside_api::views! {
    struct PhaseStatus { phase: String }
}

/// What is recorded when the Ready condition gets a new reason.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EventPolicy {
    /// A log line, and an Event unless the reason only says that work is in progress.
    Event,
    /// For what happens to each of a fleet in turn, where an Event would double the writes.
    LogOnly,
}

pub struct ObjectHandle {
    cluster: Arc<Cluster>,
    object: Arc<Object>,
    /// What the watch last showed. Listing anew makes another of it, even if it is unchanged.
    watched: Arc<Object>,
}

impl ObjectHandle {
    pub(crate) fn new(cluster: Arc<Cluster>, object: Arc<Object>) -> Self {
        Self { cluster, watched: object.clone(), object }
    }

    pub fn object(&self) -> &Arc<Object> {
        &self.object
    }

    /// Catches up with the watch, but never falls back behind our own writes. False if it is gone.
    pub(crate) async fn refresh(&mut self, observer: &Observer) -> Result<bool> {
        let watched = observer.get(&self.cluster, &self.object.object_ref()).await?;
        let Some(watched) = watched.filter(|watched| watched.uid() == self.object.uid()) else {
            return Ok(false);
        };
        if Arc::ptr_eq(&std::mem::replace(&mut self.watched, watched.clone()), &watched) {
            return Ok(true);
        }
        // After a restore from backup, versions go backwards; only the server can tell which is so.
        if watched.resource_version() >= self.object.resource_version() {
            self.object = watched;
        } else if let Some(current) = self.cluster.get(&self.object.object_ref()).await?
            && current.uid() == self.object.uid()
        {
            self.set_object(current);
        }
        Ok(true)
    }

    fn set_object(&mut self, mut object: Object) {
        object.metadata.managed_fields = None;
        self.object = Arc::new(with_kind(object, &self.object.gvk()));
    }

    /// Ends when the object is being deleted, or is gone.
    pub async fn deleted(&self) {
        let observer = Observer::default();
        let name = self.object.object_ref();
        loop {
            if let Ok(current) = observer.get(&self.cluster, &name).await
                && current.is_none_or(|now| now.is_deleting() || now.uid() != self.object.uid())
            {
                return;
            }
            observer.changed().await;
        }
    }

    /// Replaces the whole status, unless that would change nothing.
    pub async fn write_status(&mut self, status: &(impl Serialize + Sync)) -> Result<()> {
        self.write_status_with(status, EventPolicy::Event).await
    }

    pub async fn write_status_with(
        &mut self,
        status: &(impl Serialize + Sync),
        policy: EventPolicy,
    ) -> Result<()> {
        let mut status = json!(status);
        drop_nulls(&mut status);
        if self.object.body["status"] == status {
            return Ok(());
        }
        let patch = serde_json::from_value(json!([
            {"op": "test", "path": "/metadata/uid", "value": self.object.uid()},
            {"op": "add", "path": "/status", "value": status},
        ]));
        let patch = Patch::Json(patch.map_err(ClusterError::invalid)?);
        let params = PatchParams { field_manager: Some("farside".into()), ..Default::default() };
        let name = self.object.object_ref();
        let written = self.cluster.patch_status(&name, params, patch).await?;
        METRICS.status_writes.get_or_create(&[("kind", self.object.kind.clone())]).inc();
        let before = reason_and_phase(&self.object);
        self.set_object(written);
        if let Some(ready) = self.object.ready_condition()
            && let Some(now) = reason_and_phase(&self.object)
            && before.as_ref() != Some(&now)
        {
            tracing::info!(object = %name, reason = ready.reason, message = ?ready.message);
            if policy == EventPolicy::Event {
                self.record_transition(&ready, &now.1);
            }
        }
        Ok(())
    }

    fn record_transition(&self, ready: &Condition, phase: &str) {
        let is_in_progress = IN_PROGRESS.contains(&ready.reason.as_str());
        if is_in_progress && phase.is_empty() {
            return;
        }
        // A rollback that succeeded leaves Ready False, and the failure has had its own Event.
        let is_normal = ready.status == ConditionStatus::True
            || is_in_progress
            || ready.reason() == Some(farside_api::flux::Reason::RollbackSucceeded);
        let reason = if is_in_progress { phase } else { &ready.reason };
        self.record_event(is_normal, reason, &ready.message);
    }

    /// For what happens without a change of the Ready condition.
    pub fn record_event(&self, is_normal: bool, reason: impl ToString, message: &str) {
        let revisions = ["/status/lastAttemptedRevision", "/status/artifact/revision"];
        let revision = revisions.iter().find_map(|pointer| self.object.text(pointer));
        self.record_event_at(is_normal, reason, message, revision);
    }

    /// As in Flux, the Event carries the revision that it is about, for notifications.
    pub fn record_event_at(
        &self,
        is_normal: bool,
        reason: impl ToString,
        message: &str,
        revision: Option<&str>,
    ) {
        let object = &self.object;
        let mut event =
            event(object.object_ref(), object.uid(), is_normal, &reason.to_string(), message);
        if let Some(revision) = revision {
            let key = format!("{}/revision", object.gvk().group());
            event.metadata.annotations = Some([(key, revision.into())].into());
        }
        let cluster = self.cluster.clone();
        tokio::spawn(async move { record(&cluster, event).await });
    }

    /// Whether it is being deleted along with its namespace. All that it needs in order to clean up,
    /// such as Secrets and RoleBindings, is then going too, in no order.
    pub async fn is_namespace_deleted(&self, observer: &Observer) -> Result<bool> {
        if !self.object.is_deleting() {
            return Ok(false);
        }
        let name = ObjectRef::new(kinds::NAMESPACE, "", self.object.namespace());
        let namespace = observer.get(&self.cluster, &name).await?;
        Ok(namespace.is_some_and(|namespace| namespace.is_deleting()))
    }

    /// Says in the log and in an Event what it leaves behind on a cluster.
    pub async fn report_left_behind(&self, observer: &Observer, message: &str) {
        let name = self.object.object_ref();
        let reason = &farside_api::flux::Reason::LeftBehind.to_string();
        tracing::warn!(object = %name, reason, ?message);
        let event = if self.is_namespace_deleted(observer).await == Ok(true) {
            // That namespace takes no new Event.
            let namespace =
                ObjectRef::new(kinds::NAMESPACE, crate::SYSTEM_NAMESPACE, &name.namespace);
            event(namespace, "", false, reason, &format!("{name}: {message}"))
        } else {
            event(name, self.object.uid(), false, reason, message)
        };
        record(&self.cluster, event).await;
    }

    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.object.metadata.finalizers.iter().flatten().any(|found| found == finalizer)
    }

    pub async fn set_finalizer(&mut self, finalizer: &str, is_present: bool) -> Result<()> {
        if self.has_finalizer(finalizer) == is_present {
            return Ok(());
        }
        let metadata = &self.object.metadata;
        let others =
            metadata.finalizers.iter().flatten().map(String::as_str).filter(|f| *f != finalizer);
        let finalizers: Vec<_> = others.chain(is_present.then_some(finalizer)).collect();
        let patch = json!({"metadata": {"resourceVersion": metadata.resource_version, "finalizers": finalizers}});
        let written = self.cluster.merge_patch(&self.object.object_ref(), &patch).await?;
        self.set_object(written);
        Ok(())
    }
}

fn event(object: ObjectRef, uid: &str, is_normal: bool, reason: &str, message: &str) -> Event {
    let now = Some(Time(jiff::Timestamp::now()));
    let generate_name = Some(format!("{}-", object.name));
    Event {
        metadata: ObjectMeta { name: None, generate_name, ..object.metadata() },
        involved_object: ObjectReference {
            api_version: Some(object.kind.api_version.into()),
            kind: Some(object.kind.name.into()),
            namespace: Some(object.namespace),
            name: Some(object.name),
            uid: Some(uid.into()),
            ..Default::default()
        },
        type_: Some(if is_normal { "Normal" } else { "Warning" }.into()),
        reason: Some(reason.into()),
        message: Some(message.into()),
        source: Some(EventSource { component: Some("farside".into()), host: None }),
        first_timestamp: now.clone(),
        last_timestamp: now,
        count: Some(1),
        ..Default::default()
    }
}

async fn record(cluster: &Cluster, event: Event) {
    if let Err(error) = cluster.create(&event).await {
        tracing::debug!(%error, "cannot record an Event");
    }
}

/// Its reason, and its phase if it has one: a Rollout that waits for a person is still Progressing.
fn reason_and_phase(object: &Object) -> Option<(String, String)> {
    Some((object.ready_condition()?.reason, object.status_view::<PhaseStatus>().phase))
}

/// Removes absent fields, as the API server does.
pub fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
