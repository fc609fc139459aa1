//! A thread with a runtime of its own, for work that may block or spin.

use std::time::Duration;

use farside_api::{Error, Result, transient};
use futures::future::LocalBoxFuture;
use tokio::sync::oneshot;

/// For a thread that is stuck, which is then left behind.
const TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Worker {
    stop: oneshot::Sender<()>,
    ended: oneshot::Receiver<()>,
    grace: Duration,
    tasks: tokio::task::JoinSet<()>,
}

impl Worker {
    /// Once it is stopped or dropped, the work has `grace` to end by itself. `prepare` gives the work,
    /// and something for the caller.
    pub async fn start<T: Send + 'static>(
        grace: Duration,
        prepare: impl FnOnce() -> Result<(LocalBoxFuture<'static, ()>, T)> + Send + 'static,
    ) -> Result<(Self, T)> {
        let (stop, stopped) = oneshot::channel();
        let (alive, ended) = oneshot::channel();
        let (ready_sender, ready) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread();
        let thread = move || {
            let Ok(runtime) = { runtime }.enable_all().build() else { return };
            tokio::task::LocalSet::new().block_on(&runtime, async {
                let (work, prepared) = match prepare() {
                    Ok(both) => both,
                    Err(cause) => return drop(ready_sender.send(Err(cause))),
                };
                let _ = ready_sender.send(Ok(prepared));
                tokio::select! {
                    () = work => {}
                    () = async { let _ = stopped.await; tokio::time::sleep(grace).await } => {}
                }
            });
            runtime.shutdown_background();
            drop::<oneshot::Sender<()>>(alive);
        };
        std::thread::Builder::new().spawn(thread).map_err(Error::transient)?;
        let prepared = ready.await.map_err(|_| transient!("its thread could not start"))??;
        Ok((Self { stop, ended, grace, tasks: Default::default() }, prepared))
    }

    /// Runs a task for as long as this lives, and not on its thread.
    pub fn with_task(mut self, task: impl Future<Output = ()> + Send + 'static) -> Self {
        self.tasks.spawn(task);
        self
    }

    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        drop(self.stop);
        let _ = tokio::time::timeout(self.grace + TIMEOUT, self.ended).await;
    }
}
