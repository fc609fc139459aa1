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
use crate::{Cluster, ClusterError, Lanes, Observer, Subject};

/// In each namespace, of a kind that takes turns.
const PASSES_AT_ONCE: usize = 32;

/// When to make another pass, besides whenever something that was read changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Next {
    OnChange,
    At(Instant),
}

/// The controller of one object. Its fields are a memory that a restart loses.
pub trait Reconciler: Send + 'static {
    /// An error is one that could not even be reported, and is retried with backoff.
    fn pass(
        &mut self,
        subject: &mut Subject,
        observer: &Observer,
    ) -> impl Future<Output = Result<Next, ClusterError>> + Send;

    /// Whether its passes take turns with others in its namespace. This is for objects that come in
    /// thousands, and whose passes wait for nothing but the hub's own API server. A pass that has yet
    /// to start holds no memory, and sees all that has happened meanwhile at once.
    fn takes_turns(_object: &Object) -> bool {
        false
    }

    /// The object no longer exists.
    fn gone(&mut self, _last_seen: &Object) {}
}

/// Pauses that double up to a ceiling.
#[derive(Debug, Clone)]
pub struct Backoff {
    first: Duration,
    ceiling: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, ceiling: Duration) -> Self {
        Self { first, ceiling, next: first }
    }

    pub fn step(&mut self) -> Duration {
        let pause = self.next;
        self.next = (pause * 2).min(self.ceiling);
        pause
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

/// Runs until dropped, which ends every task.
pub async fn run_controller<R: Reconciler>(
    cluster: Arc<Cluster>,
    kind: Kind,
    new: impl Fn() -> R + Send + Sync + 'static,
) {
    let informer = cluster.informer(Scope { kind, namespace: String::new(), labels: "" });
    let mut arrivals = informer.arrivals();
    let (new, mut tasks) = (Arc::new(new), JoinSet::new());
    let lanes = Lanes::new(PASSES_AT_ONCE);
    while let Some(object) = arrivals.recv().await {
        while tasks.try_join_next().is_some() {}
        let lane = lanes.of(object.namespace().to_owned());
        let (subject, new) = (Subject::new(cluster.clone(), object), new.clone());
        tasks.spawn(async move { tend(subject, &*new, &lane).await });
    }
}

async fn tend<R: Reconciler>(mut subject: Subject, new: &impl Fn() -> R, lane: &Semaphore) {
    let (observer, mut reconciler) = (Observer::default(), new());
    let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(60));
    let (name, mut counted) = (subject.object().reference(), None);
    let kind = || ("kind", name.kind.name.to_string());
    loop {
        let turn = match R::takes_turns(subject.object()) {
            true => lane.acquire().await.ok(),
            false => None,
        };
        let started = Instant::now();
        // Boxed, so that a task which waits is small.
        let pass = Box::pin(observer.round(async {
            if !subject.refresh(&observer).await? {
                return Ok(None);
            }
            Box::pin(reconciler.pass(&mut subject, &observer)).await.map(Some)
        }));
        let outcome = AssertUnwindSafe(pass).catch_unwind().await;
        drop(turn);
        let word = match &outcome {
            Ok(Ok(_)) => "ok",
            Ok(Err(error)) if error.is_conflict() || error.is_not_found() => "conflict",
            Ok(Err(_)) => "error",
            Err(_) => "panic",
        };
        METRICS.passes.get_or_create(&[kind(), ("outcome", word.into())]).inc();
        METRICS.pass_seconds.get_or_create(&[kind()]).observe(started.elapsed().as_secs_f64());
        counted.replace(METRICS.count(subject.object()));
        let next = match outcome {
            Ok(Ok(None)) => return reconciler.gone(subject.object()),
            Ok(Ok(Some(next))) => {
                backoff.reset();
                next
            }
            Ok(Err(error)) => {
                if !error.is_conflict() && !error.is_not_found() {
                    tracing::warn!(object = %name, %error, "pass failed; retrying");
                }
                Next::At(Instant::now() + backoff.step())
            }
            Err(_) => {
                tracing::error!(object = %name, "pass panicked, which is a bug; starting over");
                reconciler = new();
                tokio::time::sleep(backoff.step()).await;
                continue;
            }
        };
        match next {
            Next::OnChange => observer.changed().await,
            Next::At(due) => drop(tokio::time::timeout_at(due, observer.changed()).await),
        }
    }
}
