//! The controller that every Flux kind shares. A kind supplies a [`FluxReconciler`]; this turns its
//! result into conditions and a time to run again.

use std::sync::Arc;
use std::time::Duration;

use farside_api::flux::{Access, FINALIZER, REQUESTED_AT, Reason};
use farside_api::{Kind, Object, RECONCILING, STALLED, kinds};
use farside_cluster::{
    Backoff, ClusterError, ObjectHandle, Observer, Reconciler, Requeue, run_controller,
};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::context::{Context, Schedule};
use crate::error::ReconcileError::{Blocked, Deferred, Failed, Hub};
use crate::error::{Outcome, ReconcileResult};
use crate::status::FluxStatus;
use crate::unsupported_fields::supported_spec;
use crate::{Engine, dependencies};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(750), Duration::from_secs(15 * 60));

/// Reconciles one object of one kind. Its fields are lost on a restart.
pub(crate) trait FluxReconciler: Default + Send + 'static {
    type Spec: DeserializeOwned + Send + Sync;
    type Status: FluxStatus;
    const KIND: Kind;
    /// Whether deleting an object has anything to undo on a cluster.
    const HAS_FINALIZER: bool = false;

    fn interval(spec: &Self::Spec) -> Duration;

    /// The delay after a failure, if the spec sets it. Otherwise it backs off up to the interval.
    fn retry_interval(_spec: &Self::Spec) -> Option<Duration> {
        None
    }

    fn reconcile(
        &mut self,
        ctx: &mut Context<Self::Status>,
        spec: &Self::Spec,
    ) -> impl Future<Output = ReconcileResult> + Send;

    /// Removes what was delivered. After `Done`, the finalizer is removed.
    fn finalize(
        _ctx: &mut Context<Self::Status>,
        _spec: &Self::Spec,
    ) -> impl Future<Output = ReconcileResult> + Send {
        async { Ok(Outcome::Done) }
    }
}

pub(crate) async fn run<R: FluxReconciler>(engine: Arc<Engine>) {
    let hub = engine.clusters.hub().clone();
    let new = move || FluxController {
        engine: engine.clone(),
        reconciler: R::default(),
        schedule: Schedule::default(),
        backoff: BACKOFF,
        deleted_at: None,
    };
    run_controller(hub, R::KIND, new).await;
}

struct FluxController<R> {
    engine: Arc<Engine>,
    reconciler: R,
    schedule: Schedule,
    backoff: Backoff,
    /// When this process first saw it being deleted.
    deleted_at: Option<Instant>,
}

impl<R: FluxReconciler> Reconciler for FluxController<R> {
    async fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue, ClusterError> {
        let result = self.reconcile_and_report(handle, observer).await;
        if result.is_err() {
            // The outcome was not stored, so the work must be done again.
            self.schedule = Schedule::default();
        }
        result
    }

    fn on_deleted(&mut self, last_seen: &Object) {
        self.engine.store.forget(last_seen.uid());
        self.engine.lost_artifacts.forget(last_seen);
        self.engine.last_reconciles.forget(last_seen);
    }
}

impl<R: FluxReconciler> FluxController<R> {
    async fn reconcile_and_report(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue, ClusterError> {
        let object = handle.object().clone();
        let status: R::Status = object.status().unwrap_or_default();
        let has_delivered = || status.describe_delivered().is_some();
        if object.is_deleting() && !(handle.has_finalizer(FINALIZER) && has_delivered()) {
            handle.set_finalizer(FINALIZER, false).await?;
            return Ok(Requeue::OnChange);
        }
        if object.is_suspended() && !object.is_deleting() {
            return Ok(Requeue::OnChange);
        }
        let engine = &*self.engine;
        let schedule = &mut self.schedule;
        let reads = Default::default();
        let mut ctx =
            Context { engine, observer, handle, schedule, object: object.clone(), status, reads };
        let spec = supported_spec::<R::Spec>(&object);
        let interval = spec.as_ref().map(R::interval).unwrap_or_default();
        let retry_interval = spec.as_ref().ok().and_then(R::retry_interval);
        let outcome = match spec {
            spec if object.is_deleting() => {
                let since = *self.deleted_at.get_or_insert_with(Instant::now);
                let outcome = Box::pin(reconcile_delete::<R>(&mut ctx, spec, since)).await;
                if let Ok(Outcome::Done) = outcome {
                    ctx.handle.set_finalizer(FINALIZER, false).await?;
                    return Ok(Requeue::OnChange);
                }
                outcome
            }
            Err(error) => Err(error),
            Ok(spec) => {
                ctx.handle.set_finalizer(FINALIZER, R::HAS_FINALIZER).await?;
                self.reconciler.reconcile(&mut ctx, &spec).await
            }
        };

        let mut deadline = None;
        match outcome {
            Ok(Outcome::Idle) => {}
            Ok(Outcome::Waiting(until)) => deadline = Some(until),
            Ok(Outcome::Done) => {
                self.backoff.reset();
                ctx.schedule.requeue_after(interval);
            }
            Err(Hub(error)) => return Err(error),
            Err(Deferred(until)) => {
                engine.last_reconciles.invalidate(&object);
                *ctx.schedule = Schedule::default();
                return Ok(until.map_or(Requeue::OnChange, Requeue::At));
            }
            Err(Failed(reason, error)) if error.is_permanent() => {
                ctx.mark_not_ready(reason, error.message());
                ctx.mark_stalled(reason, error.message());
                *ctx.schedule = Schedule::default();
            }
            Err(Failed(reason, error)) => {
                ctx.mark_not_ready(reason, error.message());
                ctx.mark_reconciling(Reason::ProgressingWithRetry, "it will be tried again");
                if ctx.schedule.due.is_none_or(|due| due <= Instant::now()) {
                    let backs_off = reason == Reason::ClusterUnreachable || object.is_deleting();
                    let ceiling = if interval.is_zero() { Duration::MAX } else { interval };
                    let delay = retry_interval.filter(|_| !backs_off);
                    let delay = delay.unwrap_or_else(|| self.backoff.next_delay().min(ceiling));
                    ctx.schedule.requeue_after(delay);
                }
            }
            Err(Blocked(reason, message)) => {
                ctx.mark_not_ready(reason, &message);
                ctx.remove_condition(STALLED);
                // Flux's controllers differ in the same way.
                if R::KIND == kinds::HELM_RELEASE {
                    ctx.mark_reconciling(Reason::Progressing, &message);
                } else {
                    ctx.remove_condition(RECONCILING);
                }
                *ctx.schedule = Schedule::default();
            }
        }
        if let Some(request) = object.annotation(REQUESTED_AT) {
            ctx.status.common_mut().last_handled_reconcile_at = Some(request.into());
        }
        ctx.write_status().await?;
        if R::HAS_FINALIZER {
            let stored = ctx.handle.object();
            engine.last_reconciles.record(object.generation(), stored, &ctx.reads.lock());
        }
        let next = deadline.into_iter().chain(ctx.schedule.due).min();
        Ok(next.map_or(Requeue::OnChange, Requeue::At))
    }
}

/// After `Done`, the finalizer is removed. Whatever cannot be deleted is reported as orphaned.
async fn reconcile_delete<R: FluxReconciler>(
    ctx: &mut Context<'_, R::Status>,
    spec: ReconcileResult<R::Spec>,
    since: Instant,
) -> ReconcileResult {
    let is_last_try = ctx.handle.is_namespace_deleted(ctx.observer).await?;
    let cause = if ctx.object.is_suspended() {
        "it was suspended when it was deleted".into()
    } else if is_last_try && Access::from_object(&ctx.object).kube_config.is_some() {
        // Otherwise chance would decide, by whether the kubeconfig goes first.
        "its namespace on the hub was deleted".into()
    } else {
        ctx.engine.last_reconciles.invalidate(&ctx.object);
        dependencies::wait_for_dependents(ctx, since).await?;
        if is_last_try {
            *ctx.schedule = Schedule::default();
        }
        match async { R::finalize(ctx, &spec?).await }.await {
            Err(error @ (Blocked(..) | Failed(..))) if is_last_try => {
                format!("its namespace was deleted, and {error}")
            }
            outcome => return outcome,
        }
    };
    ctx.report_orphaned(&cause).await;
    Ok(Outcome::Done)
}
