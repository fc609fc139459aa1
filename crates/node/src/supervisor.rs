//! Keeps programs running. Each has `<name>.log` and `<name>.pid` in the log folder.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use farside_cluster::Backoff;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep};

const MAX_LOG_BYTES: u64 = 32 << 20;
const LOG_CHECK: Duration = Duration::from_secs(300);

/// Dropping it kills every program. They all survive that, as they must survive a power cut.
pub struct Supervisor {
    logs: PathBuf,
    tasks: JoinSet<()>,
    running: BTreeMap<String, Kept>,
    /// What ran before this process took on new code, until it is asked for.
    inherited: BTreeMap<String, (Child, Service)>,
}

struct Kept {
    task: AbortHandle,
    service: Service,
    record: Arc<watch::Sender<Record>>,
}

#[derive(Default)]
struct Record {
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
            let own = pid.take().ok_or(std::io::ErrorKind::NotFound)?;
            if let Some((_, status)) = waitpid(Some(own), WaitOptions::NOHANG)? {
                return Ok(std::os::unix::process::ExitStatusExt::from_raw(status.as_raw()));
            }
            *pid = Some(own);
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
        let mut command = farside_artifacts::tied_command(&self.program);
        command.args(&self.args).envs(&self.env);
        command
    }
}

impl Supervisor {
    pub fn new(logs: &Path) -> Result<Self> {
        std::fs::create_dir_all(logs)
            .with_context(|| format!("cannot create {}", logs.display()))?;
        Ok(Self {
            logs: logs.into(),
            tasks: JoinSet::new(),
            running: BTreeMap::new(),
            inherited: BTreeMap::new(),
        })
    }

    /// What runs, for `inherit` after an exec.
    pub fn handover(&self) -> String {
        let running = self
            .running
            .iter()
            .filter_map(|(name, kept)| Some((name, (kept.record.borrow().pid?, &kept.service))));
        serde_json::json!(running.collect::<BTreeMap<_, _>>()).to_string()
    }

    /// `keep` then takes on each that is unchanged, with no restart.
    pub fn inherit(&mut self, handover: &str) -> Result<()> {
        for (name, (pid, service)) in
            serde_json::from_str::<BTreeMap<String, (u32, Service)>>(handover)?
        {
            let own = i32::try_from(pid)
                .ok()
                .and_then(Pid::from_raw)
                .filter(|pid| matches!(waitpid(Some(*pid), WaitOptions::NOHANG), Ok(None)));
            self.inherited.extend(own.map(|pid| (name, (Child::Inherited(Some(pid)), service))));
        }
        Ok(())
    }

    /// Ends what was inherited and has not been asked for.
    pub fn disinherit(&mut self) {
        self.inherited.clear();
    }

    /// How often a program has exited, and how it last did.
    pub fn exits(&self, name: &str) -> (u32, String) {
        let record = self.running.get(name).map(|kept| kept.record.borrow());
        record.map(|record| (record.exits, record.last_exit.clone())).unwrap_or_default()
    }

    pub fn stop(&mut self, name: &str) {
        self.running.remove(name).inspect(|kept| kept.task.abort());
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
        let (service, record) =
            (Service::from(&command), Arc::new(watch::Sender::new(Record::default())));
        let mut command = tokio::process::Command::from(command);
        command.stdout(log.try_clone()?).stderr(log).kill_on_drop(true);
        let (pid_file, noted) = (self.logs.join(format!("{name}.pid")), record.clone());
        let mut spawn = {
            let (pid_file, noted) = (pid_file.clone(), noted.clone());
            move || {
                let child = Child::Spawned(command.spawn()?.into());
                let _ = std::fs::write(&pid_file, child.id().unwrap_or_default().to_string());
                noted.send_modify(|record| record.pid = child.id());
                std::io::Result::Ok(child)
            }
        };
        let inherited =
            self.inherited.remove(name).filter(|(_, old)| *old == service).map(|(child, _)| child);
        noted.send_modify(|record| record.pid = inherited.as_ref().and_then(Child::id));
        let (key, name, mut spawned) =
            (name.to_owned(), name.to_owned(), inherited.map_or_else(&mut spawn, Ok));
        let task = self.tasks.spawn(async move {
            let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));
            loop {
                let started = Instant::now();
                let outcome = match spawned {
                    Ok(mut child) => loop {
                        match tokio::time::timeout(LOG_CHECK, child.wait()).await {
                            Ok(outcome) => break outcome,
                            Err(_) => drop(trim(&log_file)),
                        }
                    },
                    Err(error) => Err(error),
                };
                let _ = std::fs::remove_file(&pid_file);
                let last_exit =
                    outcome.as_ref().map_or_else(ToString::to_string, ToString::to_string);
                noted.send_modify(|record| {
                    *record = Record { pid: None, exits: record.exits.saturating_add(1), last_exit }
                });
                let _ = trim(&log_file);
                farside_cluster::metrics::METRICS
                    .program_exits
                    .get_or_create(&[("program", name.clone())])
                    .inc();
                tracing::warn!(program = name, ?outcome, "exited; restarting");
                if started.elapsed() > Duration::from_secs(10) {
                    backoff.reset();
                }
                sleep(backoff.step()).await;
                until(|| async { allowed().then_some(()) }).await;
                spawned = spawn();
            }
        });
        self.running.insert(key, Kept { task, service, record });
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
