//! One pass over one object: its status as it is being built, and when its work is due.

use std::sync::Arc;
use std::time::Duration;

use farside_api::flux::{Access, REQUESTED_AT, Reason, SourceRef};
use farside_api::{Condition, Kind, Object, ObjectRef, READY, RECONCILING, STALLED, Truth};
use farside_cluster::{ClusterError, Live, Objects, Observer, Subject};
use farside_diagnose::HealthRules;
use jiff::Timestamp;
use tokio::time::Instant;

use crate::Engine;
use crate::driver::Status;
use crate::halt::Halt;

/// Any change wakes a task, so slow work asks this whether there is call for it.
#[derive(Debug, Default)]
pub(crate) struct Schedule {
    inputs: Option<String>,
    pub due: Option<Instant>,
}

impl Schedule {
    fn begin(&mut self, inputs: String, now: Instant) -> bool {
        let begins =
            self.inputs.as_ref() != Some(&inputs) || self.due.is_some_and(|due| due <= now);
        if begins {
            *self = Self { inputs: Some(inputs), due: None };
        }
        begins
    }

    /// As in Flux, a pause of zero means never.
    pub fn again_after(&mut self, pause: Duration) {
        self.due = (!pause.is_zero()).then(|| Instant::now() + pause);
    }
}

pub(crate) struct Pass<'a, S> {
    pub engine: &'a Engine,
    pub observer: &'a Observer,
    pub subject: &'a mut Subject,
    pub schedule: &'a mut Schedule,
    /// The object as the pass found it. A later generation gets a pass of its own.
    pub object: Arc<Object>,
    pub status: S,
    pub reads: parking_lot::Mutex<crate::ordering::Reads>,
}

impl<'a, S: Status> Pass<'a, S> {
    /// Whether a round of work starts now: `inputs` or the spec changed, someone asked, or it is time.
    pub fn begins(&mut self, inputs: impl std::fmt::Debug) -> bool {
        let inputs = (self.object.generation(), self.object.annotation(REQUESTED_AT), inputs);
        self.schedule.begin(format!("{inputs:?}"), Instant::now())
    }

    pub fn tools(&self) -> crate::Tools {
        self.engine.tools.for_tenant(self.object.namespace())
    }

    pub async fn save(&mut self) -> Result<(), ClusterError> {
        self.subject.write_status(&self.status).await
    }

    /// A condition, if it describes this generation.
    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.status.common().conditions.get(type_).filter(|c| c.describes(self.object.generation()))
    }

    pub fn has_reason(&self, type_: &str, reason: Reason) -> bool {
        self.condition(type_).is_some_and(|c| Reason::parse(&c.reason) == Some(reason))
    }

    pub fn is_observed(&self) -> bool {
        self.status.common().observed_generation == Some(self.object.generation())
    }

    pub fn set(
        &mut self,
        type_: &str,
        status: Truth,
        reason: impl ToString,
        message: impl ToString,
    ) {
        let condition = Condition::new(type_, status, reason, message);
        self.status.common_mut().conditions.set(
            condition,
            self.object.generation(),
            Timestamp::now(),
        );
    }

    pub fn clear(&mut self, type_: &str) {
        self.status.common_mut().conditions.remove(type_);
    }

    pub fn reconciling(&mut self, reason: Reason, message: &str) {
        self.clear(STALLED);
        self.set(RECONCILING, Truth::True, reason, message);
    }

    pub fn progress(&mut self, message: &str) {
        self.set(READY, Truth::Unknown, Reason::Progressing, message);
        self.reconciling(Reason::Progressing, message);
    }

    pub fn succeed(&mut self, reason: impl ToString, message: &str) {
        self.set(READY, Truth::True, reason, message);
        self.conclude();
    }

    pub fn stall(&mut self, reason: Reason, message: &str) {
        self.clear(RECONCILING);
        self.set(STALLED, Truth::True, reason, message);
        // A Kustomization's observed generation is one that it has applied.
        if !self.object.type_of().is(&farside_api::kinds::KUSTOMIZATION) {
            self.status.common_mut().observed_generation = Some(self.object.generation());
        }
    }

    fn conclude(&mut self) {
        self.clear(RECONCILING);
        self.clear(STALLED);
        self.status.common_mut().observed_generation = Some(self.object.generation());
    }

    /// Another object on the hub, if this one may refer to it.
    pub async fn referred(&self, name: &ObjectRef) -> Result<Option<Arc<Object>>, Halt> {
        if !self.engine.clusters.trust().may_refer(&self.object.reference(), name) {
            let message = format!(
                "{name} is in another namespace; move it here, or have the hub started with --trusted-namespace={}",
                self.object.namespace()
            );
            return Err(Halt::Stalled(Reason::AccessDenied, message));
        }
        let found = self.observer.get(self.engine.clusters.hub(), name).await?;
        // The first read is the one that the pass acts on.
        self.reads.lock().entry(name.clone()).or_insert_with(|| found.clone());
        Ok(found)
    }

    /// The name of the source at `field`, which must be of one of `kinds`.
    pub fn source_name(
        &self,
        field: &str,
        source: &SourceRef,
        kinds: &[Kind],
    ) -> Result<ObjectRef, Halt> {
        let name = source.seen_from(self.object.namespace());
        if kinds.contains(&name.kind) {
            return Ok(name);
        }
        let (found, group) = (&name.kind.name, name.kind.group());
        let supported: Vec<_> = kinds.iter().map(|kind| &*kind.name).collect();
        let message = format!(
            "{field} names a {found} of {group}; only {} is supported there",
            supported.join(" or ")
        );
        Err(Halt::Stalled(Reason::UnsupportedField, message))
    }

    pub fn health_rules(&self) -> Result<HealthRules, Halt> {
        HealthRules::of(&self.object)
            .map_err(|why| Halt::Stalled(Reason::InvalidCELExpression, why))
    }

    /// The cluster to deliver to. `reason` is for a kubeconfig that cannot be used.
    pub async fn target(&self, reason: Reason) -> Result<Live<'a>, Halt> {
        self.target_by(&Access::of(&self.object), reason).await
    }

    pub async fn target_by(&self, access: &Access, reason: Reason) -> Result<Live<'a>, Halt> {
        let hub = Live::hub(&self.engine.clusters, self.observer);
        hub.target(self.object.namespace(), access).await.map_err(|e| Halt::no_access(reason, &e))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_begins_on_new_inputs_or_on_time_and_only_once() {
        let (mut schedule, now) = (Schedule::default(), Instant::now());
        assert!(schedule.begin("a".into(), now));
        assert!(!schedule.begin("a".into(), now));
        schedule.due = Some(now + Duration::from_secs(5));
        assert!(!schedule.begin("a".into(), now + Duration::from_secs(4)));
        assert!(schedule.begin("a".into(), now + Duration::from_secs(5)));
        assert!(!schedule.begin("a".into(), now + Duration::from_secs(6)));
        assert!(schedule.begin("b".into(), now));
    }
}
