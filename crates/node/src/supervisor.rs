//! Keeps programs running. Each has `<name>.log` and `<name>.pid` in the log folder.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use farside_cluster::Backoff;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

/// Dropping it kills every program. They all survive that, as they must survive a power cut.
pub struct Supervisor {
    logs: PathBuf,
    services: JoinSet<()>,
}

impl Supervisor {
    pub fn new(logs: &Path) -> Result<Self> {
        std::fs::create_dir_all(logs)
            .with_context(|| format!("cannot create {}", logs.display()))?;
        Ok(Self { logs: logs.into(), services: JoinSet::new() })
    }

    /// Starts a program now, and again whenever it exits.
    pub fn keep(&mut self, name: &str, command: Command) -> Result<()> {
        self.keep_while(name, command, || true)
    }

    /// Like `keep`, but a restart waits until `allowed`.
    pub fn keep_while(
        &mut self,
        name: &str,
        command: Command,
        allowed: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Result<()> {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.logs.join(format!("{name}.log")))?;
        let mut command = tokio::process::Command::from(command);
        command.stdout(log.try_clone()?).stderr(log).kill_on_drop(true);
        let mut spawned = Ok(command.spawn().with_context(|| format!("cannot start {name}"))?);
        let (name, pid_file) = (name.to_owned(), self.logs.join(format!("{name}.pid")));
        self.services.spawn(async move {
            let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));
            loop {
                let started = Instant::now();
                let outcome = match spawned {
                    Ok(mut child) => {
                        let _ =
                            std::fs::write(&pid_file, child.id().unwrap_or_default().to_string());
                        child.wait().await
                    }
                    Err(error) => Err(error),
                };
                let _ = std::fs::remove_file(&pid_file);
                tracing::warn!(program = name, ?outcome, "exited; restarting");
                if started.elapsed() > Duration::from_secs(10) {
                    backoff.reset();
                }
                sleep(backoff.step()).await;
                until(|| async { allowed().then_some(()) }).await;
                spawned = command.spawn();
            }
        });
        Ok(())
    }
}

/// Asks until there is an answer. For what cannot be watched, such as a server that is starting.
pub async fn until<T, F: Future<Output = Option<T>>>(mut ask: impl FnMut() -> F) -> T {
    loop {
        if let Some(answer) = ask().await {
            return answer;
        }
        sleep(Duration::from_millis(100)).await;
    }
}
