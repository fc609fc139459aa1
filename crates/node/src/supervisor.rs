//! Keeps programs running. Each has `<name>.log` and `<name>.pid` in the log folder.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use farside_cluster::Backoff;
use farside_cluster::metrics::METRICS;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep};

const MAX_LOG_BYTES: u64 = 32 << 20;
const LOG_CHECK_INTERVAL: Duration = Duration::from_secs(300);

/// Dropping it kills every program. They all survive that, as they must survive a power cut.
#[derive(Default)]
pub struct Supervisor {
    logs: PathBuf,
    tasks: JoinSet<()>,
    running: BTreeMap<String, Supervised>,
    /// The children from before an exec, until each is claimed.
    inherited: BTreeMap<String, (Child, Service)>,
}

struct Supervised {
    task: AbortHandle,
    service: Service,
    status: Arc<watch::Sender<ProcessStatus>>,
}

#[derive(Default)]
struct ProcessStatus {
    pid: Option<u32>,
    exits: u32,
    last_exit: String,
}

/// It is killed when dropped.
enum Child {
    Spawned(Box<tokio::process::Child>),
    /// `None` once it has been waited for, as its id may then be another's.
    Inherited(Option<Pid>),
}

impl Child {
    fn id(&self) -> Option<u32> {
        match self {
            Self::Spawned(child) => child.id(),
            Self::Inherited(pid) => pid.map(|pid| pid.as_raw_pid().cast_unsigned()),
        }
    }

    async fn wait(&mut self) -> std::io::Result<std::process::ExitStatus> {
        let pid = match self {
            Self::Spawned(child) => return child.wait().await,
            Self::Inherited(pid) => pid,
        };
        let mut ended = signal(SignalKind::child())?;
        loop {
            let alive = pid.take().ok_or(std::io::ErrorKind::NotFound)?;
            if let Some((_, status)) = waitpid(Some(alive), WaitOptions::NOHANG)? {
                return Ok(std::os::unix::process::ExitStatusExt::from_raw(status.as_raw()));
            }
            *pid = Some(alive);
            ended.recv().await;
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Self::Inherited(Some(pid)) = *self {
            let _ = kill_process(pid, Signal::KILL);
            std::thread::spawn(move || waitpid(Some(pid), WaitOptions::empty()));
        }
    }
}

/// A program to keep running, in a form that can be stored and compared.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    program: PathBuf,
    args: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
}

impl From<&Command> for Service {
    fn from(command: &Command) -> Self {
        let text = |text: &std::ffi::OsStr| text.to_string_lossy().into_owned();
        let env = command.get_envs().filter_map(|(name, value)| Some((text(name), text(value?))));
        let args = command.get_args().map(text).collect();
        Self { program: command.get_program().into(), args, env: env.collect() }
    }
}

impl Service {
    pub fn program(&self) -> &Path {
        &self.program
    }
    /// Whether the process was started with just these arguments, and these variables.
    pub fn is_run_by(&self, pid: i32) -> bool {
        let read =
            |file| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let environment = read("environ");
        let has =
            |(name, value)| environment.split('\0').any(|entry| entry == format!("{name}={value}"));
        read("cmdline").split_terminator('\0').skip(1).eq(&self.args) && self.env.iter().all(has)
    }

    pub fn command(&self) -> Command {
        let mut command = farside_artifacts::child_command(&self.program);
        command.args(&self.args).envs(&self.env);
        command
    }
}

impl Supervisor {
    pub fn new(logs: &Path) -> Result<Self> {
        std::fs::create_dir_all(logs)
            .with_context(|| format!("cannot create {}", logs.display()))?;
        Ok(Self { logs: logs.into(), ..Self::default() })
    }

    /// What runs, for `inherit` after an exec.
    pub fn handover(&self) -> String {
        let running = self.running.iter();
        let running = running.filter_map(|(name, supervised)| {
            Some((name, (supervised.status.borrow().pid?, &supervised.service)))
        });
        serde_json::json!(running.collect::<BTreeMap<_, _>>()).to_string()
    }

    /// Adopts the children from before an exec. Starting one that is unchanged does not restart it.
    pub fn inherit(&mut self, handover: &str) -> Result<()> {
        let running: BTreeMap<String, (u32, Service)> = serde_json::from_str(handover)?;
        let is_alive = |pid: &Pid| matches!(waitpid(Some(*pid), WaitOptions::NOHANG), Ok(None));
        for (name, (pid, service)) in running {
            let alive = i32::try_from(pid).ok().and_then(Pid::from_raw).filter(is_alive);
            self.inherited.extend(alive.map(|pid| (name, (Child::Inherited(Some(pid)), service))));
        }
        Ok(())
    }

    /// Kills the inherited children that nothing has claimed.
    pub fn stop_unclaimed(&mut self) {
        self.inherited.clear();
    }

    /// How often a program has exited, and how it last did.
    pub fn exit_history(&self, name: &str) -> (u32, String) {
        let status = self.running.get(name).map(|supervised| supervised.status.borrow());
        status.map(|status| (status.exits, status.last_exit.clone())).unwrap_or_default()
    }

    pub fn stop(&mut self, name: &str) {
        self.running.remove(name).inspect(|supervised| supervised.task.abort());
        while self.tasks.try_join_next().is_some() {}
    }

    /// Starts a program now, in place of any of that name, and again whenever it exits.
    pub fn start(&mut self, name: &str, command: Command) -> Result<()> {
        self.start_gated(name, command, || true)
    }

    /// The same, but a restart waits until `allowed`.
    pub fn start_gated(
        &mut self,
        name: &str,
        command: Command,
        allowed: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Result<()> {
        self.stop(name);
        let log_file = self.logs.join(format!("{name}.log"));
        let log = File::options().create(true).append(true).open(&log_file)?;
        let service = Service::from(&command);
        let status = Arc::new(watch::Sender::new(ProcessStatus::default()));
        let mut command = tokio::process::Command::from(command);
        command.stdout(log.try_clone()?).stderr(log).kill_on_drop(true);
        let pid_file = self.logs.join(format!("{name}.pid"));
        let mut spawn = {
            let pid_file = pid_file.clone();
            let status = status.clone();
            move || {
                let child = Child::Spawned(command.spawn()?.into());
                let _ = std::fs::write(&pid_file, child.id().unwrap_or_default().to_string());
                status.send_modify(|status| status.pid = child.id());
                std::io::Result::Ok(child)
            }
        };
        let shared_status = status.clone();
        let inherited =
            self.inherited.remove(name).filter(|(_, old)| *old == service).map(|(child, _)| child);
        shared_status.send_modify(|status| status.pid = inherited.as_ref().and_then(Child::id));
        let program = name.to_owned();
        let mut spawned = inherited.map_or_else(&mut spawn, Ok);
        let task = self.tasks.spawn(async move {
            let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));
            loop {
                let started = Instant::now();
                let outcome = match spawned {
                    Ok(mut child) => loop {
                        match tokio::time::timeout(LOG_CHECK_INTERVAL, child.wait()).await {
                            Ok(outcome) => break outcome,
                            Err(_) => drop(rotate_log(&log_file)),
                        }
                    },
                    Err(error) => Err(error),
                };
                let _ = std::fs::remove_file(&pid_file);
                let last_exit =
                    outcome.as_ref().map_or_else(ToString::to_string, ToString::to_string);
                shared_status.send_modify(|status| {
                    status.pid = None;
                    status.exits = status.exits.saturating_add(1);
                    status.last_exit = last_exit;
                });
                let _ = rotate_log(&log_file);
                METRICS.program_exits.get_or_create(&[("program", program.clone())]).inc();
                tracing::warn!(program, ?outcome, "exited; restarting");
                if started.elapsed() > Duration::from_secs(10) {
                    backoff.reset();
                }
                sleep(backoff.next_delay()).await;
                until(|| async { allowed().then_some(()) }).await;
                spawned = spawn();
            }
        });
        self.running.insert(name.into(), Supervised { task, service, status });
        Ok(())
    }
}

/// Moves a full log to `<name>.log.1`. It is copied, as its program keeps it open.
fn rotate_log(log: &Path) -> std::io::Result<()> {
    if log.metadata()?.len() > MAX_LOG_BYTES {
        std::fs::copy(log, log.with_extension("log.1"))?;
        File::options().write(true).open(log)?.set_len(0)?;
    }
    Ok(())
}

/// Runs a program to its end. If it fails, the error holds its standard error.
pub async fn output_of(command: Command) -> Result<String> {
    let name =
        Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string();
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await;
    let output = output.with_context(|| format!("cannot run {name}"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    anyhow::ensure!(output.status.success(), "{name}: {}", stderr.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Polls until there is a value. For what cannot be watched, such as a server that is starting.
pub async fn until<T, F: Future<Output = Option<T>>>(mut poll: impl FnMut() -> F) -> T {
    loop {
        if let Some(value) = poll().await {
            return value;
        }
        sleep(Duration::from_millis(100)).await;
    }
}

/// `--name=path`, whatever bytes the path holds.
pub fn flag(name: &str, path: impl AsRef<Path>) -> std::ffi::OsString {
    let mut flag = std::ffi::OsString::from(format!("--{name}="));
    flag.push(path.as_ref());
    flag
}
