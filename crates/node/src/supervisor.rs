//! Keeps programs running. Each has `<name>.log` and `<name>.pid` in the log folder.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use farside_cluster::Backoff;
use serde::{Deserialize, Serialize};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep};

const MAX_LOG_BYTES: u64 = 32 << 20;
const LOG_CHECK: Duration = Duration::from_secs(300);

/// Dropping it kills every program. They all survive that, as they must survive a power cut.
pub struct Supervisor {
    logs: PathBuf,
    tasks: JoinSet<()>,
    running: BTreeMap<String, AbortHandle>,
}

/// A program to keep running, in a form that can be stored and compared.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    program: PathBuf,
    args: Vec<String>,
    env: BTreeMap<String, String>,
}

impl From<&Command> for Service {
    fn from(command: &Command) -> Self {
        let text = |text: &std::ffi::OsStr| text.to_string_lossy().into_owned();
        let env = command
            .get_envs()
            .filter_map(|(name, value)| Some((text(name), text(value?))))
            .collect();
        Self {
            program: command.get_program().into(),
            args: command.get_args().map(text).collect(),
            env,
        }
    }
}

impl Service {
    pub fn command(&self) -> Command {
        let mut command = farside_artifacts::tied_command(&self.program);
        command.args(&self.args).envs(&self.env);
        command
    }
}

impl Supervisor {
    pub fn new(logs: &Path) -> Result<Self> {
        std::fs::create_dir_all(logs)
            .with_context(|| format!("cannot create {}", logs.display()))?;
        Ok(Self { logs: logs.into(), tasks: JoinSet::new(), running: BTreeMap::new() })
    }

    pub fn stop(&mut self, name: &str) {
        self.running.remove(name).inspect(|task| task.abort());
        while self.tasks.try_join_next().is_some() {}
    }

    /// Starts a program now, in place of any of that name, and again whenever it exits.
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
        self.stop(name);
        let log_file = self.logs.join(format!("{name}.log"));
        let log = File::options().create(true).append(true).open(&log_file)?;
        let mut command = tokio::process::Command::from(command);
        command.stdout(log.try_clone()?).stderr(log).kill_on_drop(true);
        let (key, mut spawned) = (name.to_owned(), command.spawn());
        let (name, pid_file) = (name.to_owned(), self.logs.join(format!("{name}.pid")));
        let task = self.tasks.spawn(async move {
            let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));
            loop {
                let started = Instant::now();
                let outcome = match spawned {
                    Ok(mut child) => {
                        let _ =
                            std::fs::write(&pid_file, child.id().unwrap_or_default().to_string());
                        loop {
                            match tokio::time::timeout(LOG_CHECK, child.wait()).await {
                                Ok(outcome) => break outcome,
                                Err(_) => drop(trim(&log_file)),
                            }
                        }
                    }
                    Err(error) => Err(error),
                };
                let _ = std::fs::remove_file(&pid_file);
                let _ = trim(&log_file);
                tracing::warn!(program = name, ?outcome, "exited; restarting");
                if started.elapsed() > Duration::from_secs(10) {
                    backoff.reset();
                }
                sleep(backoff.step()).await;
                until(|| async { allowed().then_some(()) }).await;
                spawned = command.spawn();
            }
        });
        self.running.insert(key, task);
        Ok(())
    }
}

/// Moves a full log to `<name>.log.1`. It is copied, as its program keeps it open.
fn trim(log: &Path) -> std::io::Result<()> {
    if log.metadata()?.len() > MAX_LOG_BYTES {
        std::fs::copy(log, log.with_extension("log.1"))?;
        File::options().write(true).open(log)?.set_len(0)?;
    }
    Ok(())
}

/// Runs a program to its end. The error of one that fails holds what it said.
pub async fn output_of(command: Command) -> Result<String> {
    let name =
        Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string();
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await;
    let output = output.with_context(|| format!("cannot run {name}"))?;
    anyhow::ensure!(
        output.status.success(),
        "{name}: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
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
