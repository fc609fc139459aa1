//! A thread with a runtime of its own, for work that may block or spin.

use std::time::Duration;

use futures::future::LocalBoxFuture;
use tokio::sync::oneshot;

/// jq's parser and evaluator recurse.
const STACK_BYTES: usize = 64 << 20;
/// For a thread that is stuck, which is then left behind.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Worker {
    stop: oneshot::Sender<()>,
    ended: oneshot::Receiver<()>,
    grace: Duration,
    helpers: tokio::task::JoinSet<()>,
}

impl Worker {
    /// Once it is stopped or dropped, the work has `grace` to end by itself.
    pub async fn start(
        grace: Duration,
        prepare: impl FnOnce() -> Result<LocalBoxFuture<'static, ()>, String> + Send + 'static,
    ) -> Result<Self, String> {
        let ((stop, stopped), (alive, ended), (answer, answered)) =
            (oneshot::channel(), oneshot::channel(), oneshot::channel());
        let runtime = tokio::runtime::Builder::new_current_thread();
        let thread = move || {
            let Ok(runtime) = { runtime }.enable_all().build() else { return };
            runtime.block_on(async {
                let work = match prepare() {
                    Ok(work) => work,
                    Err(why) => return drop(answer.send(Err(why))),
                };
                let _ = answer.send(Ok(()));
                tokio::select! {
                    () = work => {}
                    () = async { let _ = stopped.await; tokio::time::sleep(grace).await } => {}
                }
            });
            runtime.shutdown_background();
            drop::<oneshot::Sender<()>>(alive);
        };
        std::thread::Builder::new()
            .stack_size(STACK_BYTES)
            .spawn(thread)
            .map_err(|error| error.to_string())?;
        answered.await.map_err(|_| "its thread could not start")??;
        Ok(Self { stop, ended, grace, helpers: Default::default() })
    }

    /// Runs a task for as long as this lives, and not on its thread.
    pub fn beside(mut self, task: impl Future<Output = ()> + Send + 'static) -> Self {
        self.helpers.spawn(task);
        self
    }

    pub async fn stop(mut self) {
        self.helpers.shutdown().await;
        drop(self.stop);
        let _ = tokio::time::timeout(self.grace + PATIENCE, self.ended).await;
    }
}
