//! What every kind shares. A kind supplies its work as a [`Delivery`]; this turns how the work
//! ended into conditions and a time to run again.

use std::sync::Arc;
use std::time::Duration;

use farside_api::flux::{
    CommonStatus, FINALIZER, HelmReleaseStatus, KustomizationStatus, REQUESTED_AT, Reason,
    SourceStatus,
};
use farside_api::{Kind, Object, READY, RECONCILING, STALLED, Truth, kinds};
use farside_cluster::{Backoff, ClusterError, Next, Observer, Reconciler, Subject, run_controller};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::halt::Halt;
use crate::pass::{Pass, Schedule};
use crate::{Engine, fields};

const RETRIES: Backoff = Backoff::new(Duration::from_millis(750), Duration::from_secs(15 * 60));

pub(crate) trait Status: Default + Serialize + DeserializeOwned + Send + Sync {
    fn common(&self) -> &CommonStatus;
    fn common_mut(&mut self) -> &mut CommonStatus;
}

macro_rules! statuses {
    ($($status:ty),*) => {$(
        impl Status for $status {
            fn common(&self) -> &CommonStatus {
                &self.common
            }
            fn common_mut(&mut self) -> &mut CommonStatus {
                &mut self.common
            }
        }
    )*};
}
statuses!(SourceStatus, KustomizationStatus, HelmReleaseStatus);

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
    };
    run_controller(hub, D::KIND, new).await;
}

struct Driver<D> {
    engine: Arc<Engine>,
    delivery: D,
    schedule: Schedule,
    retries: Backoff,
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
        if object.is_deleting() && (object.is_suspended() || !is_owed) {
            subject.set_finalizer(FINALIZER, false).await?;
            return Ok(Next::OnChange);
        }
        if object.is_suspended() {
            return Ok(Next::OnChange);
        }
        let (engine, schedule) = (&*self.engine, &mut self.schedule);
        let mut pass = Pass { engine, observer, subject, schedule, object: object.clone(), status };

        let spec = fields::supported_spec::<D::Spec>(&object);
        let pauses = spec.as_ref().ok().map(|spec| (D::interval(spec), D::retry_interval(spec)));
        let (interval, retry_interval) = pauses.unwrap_or_default();
        let outcome = match spec {
            Err(halt) => Err(halt),
            Ok(spec) if object.is_deleting() => match D::withdraw(&mut pass, &spec).await {
                Ok(Outcome::Done) => {
                    pass.subject.set_finalizer(FINALIZER, false).await?;
                    return Ok(Next::OnChange);
                }
                unfinished => unfinished,
            },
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
        Ok(deadline.into_iter().chain(pass.schedule.due).min().map_or(Next::OnChange, Next::At))
    }
}
