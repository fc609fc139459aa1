//! The context of one reconcile: the object, its status as it is being built, and when work is due.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::sync::Arc;
use std::time::Duration;

use farside_api::ConditionStatus::{False, True, Unknown};
use farside_api::flux::{Access, REQUESTED_AT, Reason, SourceRef};
use farside_api::{
    Condition, ConditionStatus, Kind, Object, ObjectRef, READY, RECONCILING, STALLED,
};
use farside_cluster::{
    AccessError, Cluster, ClusterError, ClusterReader, ObjectHandle, ObjectReader, Observer,
};
use farside_diagnose::HealthRules;
use jiff::Timestamp;
use tokio::time::Instant;

use crate::Engine;
use crate::error::{ReconcileResult, access_error, stalled};
use crate::status::FluxStatus;

/// The objects on the hub that one reconcile has read.
pub(crate) type Reads = BTreeMap<ObjectRef, Option<Arc<Object>>>;

/// Any change triggers a reconcile. Slow work runs only when its inputs change, or it is due.
#[derive(Debug, Default)]
pub(crate) struct Schedule {
    inputs: Option<String>,
    pub due: Option<Instant>,
}

impl Schedule {
    fn start(&mut self, inputs: String, now: Instant) -> bool {
        let is_due =
            self.inputs.as_ref() != Some(&inputs) || self.due.is_some_and(|due| due <= now);
        if is_due {
            *self = Self { inputs: Some(inputs), due: None };
        }
        is_due
    }

    /// As in Flux, a delay of zero means never.
    pub fn requeue_after(&mut self, delay: Duration) {
        self.due = (!delay.is_zero()).then(|| Instant::now() + delay);
    }
}

pub(crate) struct Context<'a, S> {
    pub engine: &'a Engine,
    pub observer: &'a Observer,
    pub handle: &'a mut ObjectHandle,
    pub schedule: &'a mut Schedule,
    /// The object as this reconcile found it. A later generation gets a reconcile of its own.
    pub object: Arc<Object>,
    pub status: S,
    pub reads: parking_lot::Mutex<Reads>,
}

impl<'a, S: FluxStatus> Context<'a, S> {
    /// Whether slow work starts now: `inputs` or the spec changed, someone asked, or it is time.
    pub fn start_if_due(&mut self, inputs: impl Debug) -> bool {
        self.schedule.start(self.describe(inputs), Instant::now())
    }

    /// Whether the last slow work in this process had these inputs.
    pub fn has_inputs(&self, inputs: impl Debug) -> bool {
        self.schedule.inputs == Some(self.describe(inputs))
    }

    fn describe(&self, inputs: impl Debug) -> String {
        format!("{:?}", (self.object.generation(), self.object.annotation(REQUESTED_AT), inputs))
    }

    pub fn hub(&self) -> &'a Arc<Cluster> {
        self.engine.clusters.hub()
    }

    pub fn tools(&self) -> crate::Tools {
        self.engine.tools.for_tenant(self.object.namespace())
    }

    pub async fn write_status(&mut self) -> Result<(), ClusterError> {
        self.handle.write_status(&self.status).await
    }

    /// A condition, if it describes this generation.
    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        let condition = self.status.common().conditions.get(type_);
        condition.filter(|condition| condition.is_for_generation(self.object.generation()))
    }

    pub fn has_reason(&self, type_: &str, reason: Reason) -> bool {
        self.condition(type_).and_then(Condition::reason) == Some(reason)
    }

    pub fn is_generation_observed(&self) -> bool {
        self.status.common().observed_generation == Some(self.object.generation())
    }

    pub fn set_condition(
        &mut self,
        type_: &str,
        status: ConditionStatus,
        reason: Reason,
        message: impl Display,
    ) {
        self.copy_condition(type_, status, Condition::new(type_, status, reason, message));
    }

    /// Takes the reason and message of another condition, which Flux itself may have written.
    pub fn copy_condition(&mut self, type_: &str, status: ConditionStatus, from: Condition) {
        let condition = Condition { type_: type_.into(), status, ..from };
        let conditions = &mut self.status.common_mut().conditions;
        conditions.set(condition, self.object.generation(), Timestamp::now());
    }

    pub fn remove_condition(&mut self, type_: &str) {
        self.status.common_mut().conditions.remove(type_);
    }

    pub fn mark_reconciling(&mut self, reason: Reason, message: &str) {
        self.remove_condition(STALLED);
        self.set_condition(RECONCILING, True, reason, message);
    }

    pub fn mark_progressing(&mut self, message: &str) {
        self.set_condition(READY, Unknown, Reason::Progressing, message);
        self.mark_reconciling(Reason::Progressing, message);
    }

    pub fn mark_not_ready(&mut self, reason: Reason, message: &str) {
        self.set_condition(READY, False, reason, message);
    }

    pub fn mark_ready(&mut self, reason: Reason, message: &str) {
        self.set_condition(READY, True, reason, message);
        self.mark_reconciled();
    }

    pub fn mark_stalled(&mut self, reason: Reason, message: &str) {
        self.remove_condition(RECONCILING);
        self.set_condition(STALLED, True, reason, message);
        // A Kustomization's observed generation is one that it has applied.
        if !self.object.gvk().is(&farside_api::kinds::KUSTOMIZATION) {
            self.status.common_mut().observed_generation = Some(self.object.generation());
        }
    }

    pub fn mark_reconciled(&mut self) {
        self.remove_condition(RECONCILING);
        self.remove_condition(STALLED);
        self.status.common_mut().observed_generation = Some(self.object.generation());
    }

    /// Another object on the hub, if this one may refer to it.
    pub async fn get_referenced(&self, name: &ObjectRef) -> ReconcileResult<Option<Arc<Object>>> {
        if !self.engine.clusters.trust().may_refer(&self.object.object_ref(), name) {
            let message = format!(
                "{name} is in another namespace; move it here, or have the hub started with --trusted-namespace={}",
                self.object.namespace()
            );
            return Err(stalled(Reason::AccessDenied, message));
        }
        let found = self.observer.get(self.hub(), name).await?;
        // The first read is the one that the reconcile acts on.
        self.reads.lock().entry(name.clone()).or_insert_with(|| found.clone());
        Ok(found)
    }

    /// The name of the source at `field`, which must be of one of `kinds`.
    pub fn source_name(
        &self,
        field: &str,
        source: &SourceRef,
        kinds: &[Kind],
    ) -> ReconcileResult<ObjectRef> {
        let name = source.resolve(self.object.namespace());
        if kinds.contains(&name.kind) {
            return Ok(name);
        }
        let kind = &name.kind.name;
        let group = name.kind.group();
        let supported = kinds.iter().map(|kind| &*kind.name).collect::<Vec<_>>().join(" or ");
        let message =
            format!("{field} names a {kind} of {group}; only {supported} is supported there");
        Err(stalled(Reason::UnsupportedField, message))
    }

    pub fn health_rules(&self) -> ReconcileResult<HealthRules> {
        HealthRules::from_object(&self.object)
            .map_err(|cause| stalled(Reason::InvalidCELExpression, cause))
    }

    /// The cluster to deliver to. `reason` is for a kubeconfig that cannot be used.
    pub async fn target_cluster(&self, reason: Reason) -> ReconcileResult<ClusterReader<'a>> {
        let target = self.connect(&Access::from_object(&self.object)).await;
        target.map_err(|error| access_error(reason, &error))
    }

    pub async fn connect(&self, access: &Access) -> Result<ClusterReader<'a>, AccessError> {
        let hub = ClusterReader::hub(&self.engine.clusters, self.observer);
        hub.target(self.object.namespace(), access).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_starts_on_new_inputs_or_on_time_and_only_once() {
        let mut schedule = Schedule::default();
        let now = Instant::now();
        assert!(schedule.start("a".into(), now));
        assert!(!schedule.start("a".into(), now));
        schedule.due = Some(now + Duration::from_secs(5));
        assert!(!schedule.start("a".into(), now + Duration::from_secs(4)));
        assert!(schedule.start("a".into(), now + Duration::from_secs(5)));
        assert!(!schedule.start("a".into(), now + Duration::from_secs(6)));
        assert!(schedule.start("b".into(), now));
    }
}
