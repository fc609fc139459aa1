//! What every kind shares. A kind supplies its work as a [`Delivery`]; this turns how the work
//! ended into conditions and a time to run again.

use std::sync::Arc;
use std::time::Duration;

use farside_api::flux::DeliveredTo;
use farside_api::flux::{
    CommonStatus, FINALIZER, HelmReleaseStatus, KustomizationStatus, REQUESTED_AT, Reason,
    SourceStatus,
};
use farside_api::{Kind, Object, READY, RECONCILING, STALLED, Truth, kinds};
use farside_cluster::{Backoff, ClusterError, Next, Observer, Reconciler, Subject, run_controller};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::dependencies;
use crate::halt::Halt;
use crate::pass::{Pass, Schedule};
use crate::{Engine, fields};

const RETRIES: Backoff = Backoff::new(Duration::from_millis(750), Duration::from_secs(15 * 60));

pub(crate) trait Status: Default + Serialize + DeserializeOwned + Send + Sync {
    fn common(&self) -> &CommonStatus;
    fn common_mut(&mut self) -> &mut CommonStatus;

    fn delivered_to(&self) -> Option<&DeliveredTo> {
        None
    }

    /// What it has on a cluster, in words.
    fn describe_delivered(&self) -> String {
        String::new()
    }
}

macro_rules! common {
    () => {
        fn common(&self) -> &CommonStatus {
            &self.common
        }

        fn common_mut(&mut self) -> &mut CommonStatus {
            &mut self.common
        }
    };
}

impl Status for SourceStatus {
    common!();
}

impl Status for KustomizationStatus {
    common!();

    fn delivered_to(&self) -> Option<&DeliveredTo> {
        self.delivered_to.as_ref()
    }

    fn describe_delivered(&self) -> String {
        let objects = self.inventory.iter().flat_map(|inventory| inventory.objects());
        let names: Vec<_> = objects.map(|name| name.to_string()).collect();
        farside_api::some_of(&names, names.len())
    }
}

impl Status for HelmReleaseStatus {
    common!();

    fn delivered_to(&self) -> Option<&DeliveredTo> {
        self.delivered_to.as_ref()
    }

    fn describe_delivered(&self) -> String {
        self.address()
            .map(|at| format!("the Helm release {}/{}", at.namespace, at.name))
            .unwrap_or_default()
    }
}

pub(crate) enum Outcome {
    /// Nothing was due.
    Idle,
    /// The round goes on, until something changes or this deadline.
    Waiting(Instant),
    /// The round is over, and the next comes after the interval.
    Done,
}

/// The work of one kind, for one object. Its fields are lost on a restart.
pub(crate) trait Delivery: Default + Send + 'static {
    type Spec: DeserializeOwned + Send + Sync;
    type Status: Status;
    const KIND: Kind;
    /// Whether deleting an object has anything to undo on a cluster.
    const HAS_FINALIZER: bool = false;

    fn interval(spec: &Self::Spec) -> Duration;

    /// The pause after a failure, if the spec sets it. Otherwise pauses grow up to the interval.
    fn retry_interval(_spec: &Self::Spec) -> Option<Duration> {
        None
    }

    fn deliver(
        &mut self,
        pass: &mut Pass<Self::Status>,
        spec: &Self::Spec,
    ) -> impl Future<Output = Result<Outcome, Halt>> + Send;

    fn has_delivered(_status: &Self::Status) -> bool {
        false
    }

    /// Undoes the delivery. `Done` lets the object go.
    fn withdraw(
        _pass: &mut Pass<Self::Status>,
        _spec: &Self::Spec,
    ) -> impl Future<Output = Result<Outcome, Halt>> + Send {
        async { Ok(Outcome::Done) }
    }
}

pub(crate) async fn run<D: Delivery>(engine: &Arc<Engine>) {
    let (hub, engine) = (engine.clusters.hub().clone(), engine.clone());
    let new = move || Driver {
        engine: engine.clone(),
        delivery: D::default(),
        schedule: Schedule::default(),
        retries: RETRIES,
        deleted_at: None,
    };
    run_controller(hub, D::KIND, new).await;
}

struct Driver<D> {
    engine: Arc<Engine>,
    delivery: D,
    schedule: Schedule,
    retries: Backoff,
    /// When this process first saw it being deleted.
    deleted_at: Option<Instant>,
}

impl<D: Delivery> Reconciler for Driver<D> {
    async fn pass(
        &mut self,
        subject: &mut Subject,
        observer: &Observer,
    ) -> Result<Next, ClusterError> {
        let result = self.drive(subject, observer).await;
        if result.is_err() {
            // What the round found out was not stored, so it must be found out again.
            self.schedule = Schedule::default();
        }
        result
    }

    fn gone(&mut self, last_seen: &Object) {
        self.engine.store.forget(last_seen.uid());
        self.engine.losses.forget(last_seen);
        self.engine.last_passes.forget(last_seen);
    }
}

impl<D: Delivery> Driver<D> {
    async fn drive(
        &mut self,
        subject: &mut Subject,
        observer: &Observer,
    ) -> Result<Next, ClusterError> {
        let object = subject.object().clone();
        let status: D::Status = object.status().unwrap_or_default();
        let is_owed = subject.has_finalizer(FINALIZER) && D::has_delivered(&status);
        if object.is_deleting() && !is_owed {
            subject.set_finalizer(FINALIZER, false).await?;
            return Ok(Next::OnChange);
        }
        if object.is_suspended() && !object.is_deleting() {
            return Ok(Next::OnChange);
        }
        let engine = &*self.engine;
        let mut pass = Pass {
            engine,
            observer,
            subject,
            schedule: &mut self.schedule,
            object: object.clone(),
            status,
            reads: Default::default(),
        };
        let spec = fields::supported_spec::<D::Spec>(&object);
        let pauses = spec.as_ref().ok().map(|spec| (D::interval(spec), D::retry_interval(spec)));
        let (interval, retry_interval) = pauses.unwrap_or_default();
        let outcome = match spec {
            spec if object.is_deleting() => {
                let since = *self.deleted_at.get_or_insert_with(Instant::now);
                match delete::<D>(&mut pass, spec, since).await {
                    Ok(Outcome::Done) => {
                        pass.subject.set_finalizer(FINALIZER, false).await?;
                        return Ok(Next::OnChange);
                    }
                    unfinished => unfinished,
                }
            }
            Err(halt) => Err(halt),
            Ok(spec) => {
                pass.subject.set_finalizer(FINALIZER, D::HAS_FINALIZER).await?;
                self.delivery.deliver(&mut pass, &spec).await
            }
        };

        let mut deadline = None;
        match outcome {
            Ok(Outcome::Idle) => {}
            Ok(Outcome::Waiting(until)) => deadline = Some(until),
            Ok(Outcome::Done) => {
                self.retries.reset();
                pass.schedule.again_after(interval);
            }
            Err(Halt::Hub(error)) => return Err(error),
            Err(Halt::Deferred(until)) => {
                engine.last_passes.invalidate(&object);
                *pass.schedule = Schedule::default();
                return Ok(until.map_or(Next::OnChange, Next::At));
            }
            Err(Halt::Failed(reason, message)) => {
                pass.set(READY, Truth::False, reason, &message);
                pass.reconciling(Reason::ProgressingWithRetry, "it will be tried again");
                if pass.schedule.due.is_none_or(|due| due <= Instant::now()) {
                    let is_passing = reason == Reason::ClusterUnreachable || object.is_deleting();
                    let set = retry_interval.filter(|_| !is_passing);
                    let ceiling = if interval.is_zero() { Duration::MAX } else { interval };
                    pass.schedule
                        .again_after(set.unwrap_or_else(|| self.retries.step().min(ceiling)));
                }
            }
            Err(Halt::Blocked(reason, message)) => {
                pass.set(READY, Truth::False, reason, &message);
                pass.clear(STALLED);
                // Flux differs so between its kinds.
                if D::KIND == kinds::HELM_RELEASE {
                    pass.reconciling(Reason::Progressing, &message);
                } else {
                    pass.clear(RECONCILING);
                }
                *pass.schedule = Schedule::default();
            }
            Err(Halt::Stalled(reason, message)) => {
                pass.set(READY, Truth::False, reason, &message);
                pass.stall(reason, &message);
                *pass.schedule = Schedule::default();
            }
        }
        if let Some(request) = object.annotation(REQUESTED_AT) {
            pass.status.common_mut().last_handled_reconcile_at = Some(request.into());
        }
        pass.save().await?;
        if D::HAS_FINALIZER {
            engine.last_passes.record(
                object.generation(),
                pass.subject.object(),
                &pass.reads.lock(),
            );
        }
        Ok(deadline.into_iter().chain(pass.schedule.due).min().map_or(Next::OnChange, Next::At))
    }
}

/// `Done` lets the object go. Whatever it cannot remove, it names.
async fn delete<D: Delivery>(
    pass: &mut Pass<'_, D::Status>,
    spec: Result<D::Spec, Halt>,
    since: Instant,
) -> Result<Outcome, Halt> {
    let is_last_try = pass.subject.is_namespace_deleted(pass.observer).await?;
    let why = if pass.object.is_suspended() {
        "it was suspended when it was deleted".into()
    } else if is_last_try && pass.object.at("/spec/kubeConfig").is_some() {
        // Otherwise chance would decide, by whether the kubeconfig goes first.
        "its namespace on the hub was deleted".into()
    } else {
        pass.engine.last_passes.invalidate(&pass.object);
        dependencies::wait_for_dependents(pass, since).await?;
        if is_last_try {
            *pass.schedule = Schedule::default();
        }
        match async { D::withdraw(pass, &spec?).await }.await {
            Err(Halt::Blocked(_, why) | Halt::Failed(_, why) | Halt::Stalled(_, why))
                if is_last_try =>
            {
                format!("its namespace was deleted, and {why}")
            }
            outcome => return outcome,
        }
    };
    pass.leave_behind(&why).await;
    Ok(Outcome::Done)
}
