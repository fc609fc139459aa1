//! Runs one task for each object of a kind. A task that waits costs only its memory.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use farside_api::{Kind, Object};
use futures::FutureExt;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::informer::Scope;
use crate::metrics::METRICS;
use crate::{Backoff, Cluster, KeyedSemaphore, ObjectHandle, Observer, Result};

/// In each namespace, for a kind whose concurrency is limited.
const MAX_CONCURRENT_RECONCILES: usize = 32;

/// When to reconcile again, besides whenever something that was read changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Requeue {
    OnChange,
    At(Instant),
}

/// Reconciles one object. Its fields are state in memory, which a restart loses.
pub trait Reconciler: Send + 'static {
    /// An error is one that could not even be reported, and is retried with backoff.
    fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> impl Future<Output = Result<Requeue>> + Send;

    /// Whether only a few objects of a namespace are reconciled at once. This is for objects that
    /// come in thousands and wait for nothing but the hub's API server: one that is queued holds no
    /// memory, and then sees every change at once.
    fn is_concurrency_limited(_object: &Object) -> bool {
        false
    }

    /// The object no longer exists.
    fn on_deleted(&mut self, _last_seen: &Object) {}
}

/// Runs until dropped, which ends every task.
pub async fn run_controller<R: Reconciler>(
    cluster: Arc<Cluster>,
    kind: Kind,
    new: impl Fn() -> R + Send + Sync + 'static,
) {
    let informer = cluster.informer(Scope { kind, namespace: String::new(), labels: "" });
    let mut added = informer.added_objects();
    let new = Arc::new(new);
    let mut tasks = JoinSet::new();
    let limits = KeyedSemaphore::new(MAX_CONCURRENT_RECONCILES);
    while let Some(object) = added.recv().await {
        while tasks.try_join_next().is_some() {}
        let limit = limits.get(object.namespace().to_owned());
        let handle = ObjectHandle::new(cluster.clone(), object);
        let new = new.clone();
        tasks.spawn(async move { reconcile_until_deleted(handle, &*new, &limit).await });
    }
}

async fn reconcile_until_deleted<R: Reconciler>(
    mut handle: ObjectHandle,
    new: &impl Fn() -> R,
    limit: &Semaphore,
) {
    let observer = Observer::default();
    let mut reconciler = new();
    let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(60));
    let name = handle.object().object_ref();
    let mut _gauge = None;
    let kind = || ("kind", name.kind.name.to_string());
    loop {
        let permit = match R::is_concurrency_limited(handle.object()) {
            true => limit.acquire().await.ok(),
            false => None,
        };
        let started = Instant::now();
        // Boxed, so that a task which waits is small.
        let reconcile = Box::pin(observer.track_reads(async {
            if !handle.refresh(&observer).await? {
                return Ok(None);
            }
            Box::pin(reconciler.reconcile(&mut handle, &observer)).await.map(Some)
        }));
        let outcome = AssertUnwindSafe(reconcile).catch_unwind().await;
        drop(permit);
        let result_label = match &outcome {
            Ok(Ok(_)) => "ok",
            Ok(Err(error)) if error.is_conflict() || error.is_not_found() => "conflict",
            Ok(Err(_)) => "error",
            Err(_) => "panic",
        };
        METRICS.reconciles.get_or_create(&[kind(), ("outcome", result_label.into())]).inc();
        METRICS.reconcile_seconds.get_or_create(&[kind()]).observe(started.elapsed().as_secs_f64());
        _gauge.replace(METRICS.count(handle.object()));
        let next = match outcome {
            Ok(Ok(None)) => return reconciler.on_deleted(handle.object()),
            Ok(Ok(Some(next))) => {
                backoff.reset();
                next
            }
            Ok(Err(error)) => {
                if !error.is_conflict() && !error.is_not_found() {
                    tracing::warn!(object = %name, %error, "reconcile failed; retrying");
                }
                Requeue::At(Instant::now() + backoff.next_delay())
            }
            Err(_) => {
                tracing::error!(object = %name, "reconcile panicked, which is a bug; starting over");
                reconciler = new();
                tokio::time::sleep(backoff.next_delay()).await;
                continue;
            }
        };
        match next {
            Requeue::OnChange => observer.changed().await,
            Requeue::At(due) => drop(tokio::time::timeout_at(due, observer.changed()).await),
        }
    }
}
