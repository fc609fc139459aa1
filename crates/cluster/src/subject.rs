//! The object that a task tends, and the one writer of its status and finalizer.

use std::sync::Arc;

use farside_api::{Condition, Object, READY, Truth};
use farside_api::{ObjectRef, kinds};
use kube::api::{Patch, PatchParams};
use serde::Serialize;
use serde_json::{Value, json};

use crate::client::{lane, with_kind};
use crate::turns::Verb;
use crate::{Cluster, ClusterError, Observer};

const LEFT_BEHIND: &str = "LeftBehind";

/// Who is told when a status has a new reason.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Notice {
    /// An Event is recorded too, unless it is only a passing stage.
    Event,
    /// For what happens to each of a fleet in turn, where an Event would double the writes.
    LogOnly,
}

pub struct Subject {
    cluster: Arc<Cluster>,
    object: Arc<Object>,
    /// What the watch last showed. Listing anew makes another of it, even if it is unchanged.
    watched: Arc<Object>,
}

impl Subject {
    pub(crate) fn new(cluster: Arc<Cluster>, object: Arc<Object>) -> Self {
        Self { cluster, watched: object.clone(), object }
    }

    pub fn object(&self) -> &Arc<Object> {
        &self.object
    }

    /// Catches up with the watch, but never falls back behind our own writes. False if it is gone.
    pub(crate) async fn refresh(&mut self, observer: &Observer) -> Result<bool, ClusterError> {
        let watched = observer.get(&self.cluster, &self.object.reference()).await?;
        let Some(watched) = watched.filter(|watched| watched.uid() == self.object.uid()) else {
            return Ok(false);
        };
        if Arc::ptr_eq(&std::mem::replace(&mut self.watched, watched.clone()), &watched) {
            return Ok(true);
        }
        // After a restore from backup, versions go backwards; only the server can tell which is so.
        if watched.version() >= self.object.version() {
            self.object = watched;
        } else if let Some(current) = self.cluster.get(&self.object.reference()).await?
            && current.uid() == self.object.uid()
        {
            self.keep(current);
        }
        Ok(true)
    }

    fn keep(&mut self, mut object: Object) {
        object.metadata.managed_fields = None;
        self.object = Arc::new(with_kind(object, &self.object.type_of()));
    }

    /// Ends when the object is being deleted, or is gone.
    pub async fn deleted(&self) {
        let (observer, name) = (Observer::default(), self.object.reference());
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
    pub async fn write_status(
        &mut self,
        status: &(impl Serialize + Sync),
    ) -> Result<(), ClusterError> {
        self.write_status_with(status, Notice::Event).await
    }

    pub async fn write_status_with(
        &mut self,
        status: &(impl Serialize + Sync),
        notice: Notice,
    ) -> Result<(), ClusterError> {
        let mut status = json!(status);
        drop_nulls(&mut status);
        if self.object.body["status"] == status {
            return Ok(());
        }
        let patch = serde_json::from_value(json!([
            {"op": "test", "path": "/metadata/uid", "value": self.object.uid()},
            {"op": "add", "path": "/status", "value": status},
        ]));
        let patch = Patch::<()>::Json(patch.map_err(|e| ClusterError::Invalid(e.to_string()))?);
        let params = PatchParams { field_manager: Some("farside".into()), ..Default::default() };
        let name = self.object.reference();
        let api = self.cluster.api(&name.kind, &name.namespace).await?;
        let write = api.patch_status(&name.name, &params, &patch);
        let written = self.cluster.ask(Verb::Status, lane(&name), write).await?;

        crate::metrics::METRICS
            .status_writes
            .get_or_create(&[("kind", self.object.kind.clone())])
            .inc();
        let before = stage(&self.object);
        self.keep(written);
        if let Some((ready, now)) = self.object.conditions().get(READY).zip(stage(&self.object))
            && before.as_ref() != Some(&now)
        {
            tracing::info!(object = %name, reason = ready.reason, message = ?ready.message);
            if notice == Notice::Event {
                self.announce(ready, &now.1);
            }
        }
        Ok(())
    }

    fn announce(&self, ready: &Condition, phase: &str) {
        let object = &self.object;
        let passing = ["Progressing", "Deploying", "DependencyNotReady", "SourceNotReady"];
        let is_passing = passing.contains(&ready.reason.as_str());
        if is_passing && phase.is_empty() {
            return;
        }
        let is_normal = ready.status == Truth::True || is_passing;
        let reason = if is_passing { phase } else { &ready.reason };
        let event = event(object.reference(), object.uid(), is_normal, reason, &ready.message);
        let cluster = self.cluster.clone();
        tokio::spawn(async move { record(&cluster, event).await });
    }

    /// Whether it is being deleted along with its namespace. All that it needs in order to clean up,
    /// such as Secrets and RoleBindings, is then going too, in no order.
    pub async fn is_namespace_deleted(&self, observer: &Observer) -> Result<bool, ClusterError> {
        if !self.object.is_deleting() {
            return Ok(false);
        }
        let name = ObjectRef::new(kinds::NAMESPACE, "", self.object.namespace());
        Ok(observer
            .get(&self.cluster, &name)
            .await?
            .is_some_and(|namespace| namespace.is_deleting()))
    }

    /// Says in the log and in an Event what it leaves behind on a cluster.
    pub async fn report_left_behind(&self, observer: &Observer, message: &str) {
        let name = self.object.reference();
        tracing::warn!(object = %name, reason = LEFT_BEHIND, ?message);
        let event = if self.is_namespace_deleted(observer).await == Ok(true) {
            // That namespace takes no new Event.
            let namespace =
                ObjectRef::new(kinds::NAMESPACE, crate::SYSTEM_NAMESPACE, &name.namespace);
            event(namespace, "", false, LEFT_BEHIND, &format!("{name}: {message}"))
        } else {
            event(name, self.object.uid(), false, LEFT_BEHIND, message)
        };
        record(&self.cluster, event).await;
    }

    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.object.metadata.finalizers.iter().flatten().any(|held| held == finalizer)
    }

    pub async fn set_finalizer(&mut self, finalizer: &str, held: bool) -> Result<(), ClusterError> {
        if self.has_finalizer(finalizer) == held {
            return Ok(());
        }
        let metadata = &self.object.metadata;
        let others =
            metadata.finalizers.iter().flatten().map(String::as_str).filter(|f| *f != finalizer);
        let finalizers: Vec<_> = others.chain(held.then_some(finalizer)).collect();
        let patch = json!({"metadata": {"resourceVersion": metadata.resource_version, "finalizers": finalizers}});
        let written = self.cluster.merge(&self.object.reference(), &patch).await?;
        self.keep(written);
        Ok(())
    }
}

fn event(about: ObjectRef, uid: &str, is_normal: bool, reason: &str, message: &str) -> Value {
    let now = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": format!("{}-", about.name), "namespace": about.namespace},
        "involvedObject": {
            "apiVersion": about.kind.api_version, "kind": about.kind.name, "uid": uid,
            "namespace": about.namespace, "name": about.name,
        },
        "type": if is_normal { "Normal" } else { "Warning" },
        "reason": reason,
        "message": message,
        "source": {"component": "farside"},
        "firstTimestamp": now, "lastTimestamp": now, "count": 1,
    })
}

async fn record(cluster: &Cluster, event: Value) {
    if let Ok(event) = Object::from_value(event)
        && let Err(error) = cluster.create(&event).await
    {
        tracing::debug!(%error, "cannot record an Event");
    }
}

/// Its reason, and its phase if it has one: a Rollout that waits for a person is still Progressing.
fn stage(object: &Object) -> Option<(String, String)> {
    Some((
        object.conditions().get(READY)?.reason.clone(),
        object.text("/status/phase").unwrap_or_default().into(),
    ))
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
