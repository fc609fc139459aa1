//! Running helm and kustomize on tenants' files: with no environment, no PATH, a scratch folder
//! for a home, and ceilings on time and memory.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use farside_api::{Error, GoDuration, Result, transient};
use farside_artifacts::child_command;
use farside_cluster::KeyedSemaphore;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use crate::release::{DiscoveryReads, SharedRenders};

const MAX_MEMORY_BYTES: u64 = 2 << 30;
const MAX_OUTPUT_BYTES: u64 = 128 << 20;
/// These may last for minutes, so no one tenant gets all of them.
const WAITING_ON_HOOKS: usize = 48;
const ONE_TENANT_WAITING_ON_HOOKS: usize = 32;
/// Revisions with no hooks that are being rendered or applied.
const REVISIONS: usize = 48;
const ONE_TENANT_REVISIONS: usize = 16;
const SLOTS_PER_CORE: u32 = 2;
/// A large chart takes several times the memory of a small one, so it counts as that many.
const SLOTS_FOR_LARGE_CHART: u32 = 3;

/// The programs that the engine runs, and the queues for running them.
#[derive(Clone)]
pub struct Tools {
    helm: PathBuf,
    pub(crate) kustomize: PathBuf,
    pub(crate) scratch: PathBuf,
    working: Arc<ToolQueue>,
    waiting_on_hooks: Arc<ToolQueue>,
    revisions: Arc<ToolQueue>,
    revisions_with_hooks: Arc<ToolQueue>,
    pub(crate) renders: Arc<SharedRenders>,
    pub(crate) discovery: Arc<DiscoveryReads>,
    /// Whose queue it waits in.
    pub(crate) tenant: String,
}

/// Only the head of each tenant's queue waits for a slot, so tenants are served in rotation.
struct ToolQueue {
    tenants: KeyedSemaphore<String>,
    slots: Semaphore,
}

impl ToolQueue {
    fn new(slots: usize, per_tenant: usize) -> Arc<Self> {
        Arc::new(Self { tenants: KeyedSemaphore::new(per_tenant), slots: Semaphore::new(slots) })
    }

    async fn acquire(&self, tenant: &str, slots: u32) -> QueuePermit<'_> {
        let tenant = self.tenants.get(tenant.into()).acquire_owned().await;
        QueuePermit { _tenant: tenant.ok(), _slots: self.slots.acquire_many(slots).await.ok() }
    }
}

/// Others in its queue wait while it is held.
struct QueuePermit<'a> {
    _tenant: Option<OwnedSemaphorePermit>,
    _slots: Option<SemaphorePermit<'a>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Tool {
    Kustomize,
    #[default]
    Helm,
    /// A helm whose requests to the cluster have been answered beforehand.
    HelmRender,
    HelmWithLargeChart,
    /// A helm that may sit and wait, and so must not take the permit of one that works.
    HelmWithHooks,
}

impl Tool {
    /// Tying a child to our life needs a fork, whose cost grows with our memory. So only one that
    /// may wait is tied. Any other ends by itself, or at its limit of processor time.
    fn command(self, program: &Path) -> Command {
        if self == Self::HelmWithHooks {
            return child_command(program);
        }
        let mut command = Command::new(program);
        // Many run at once, and small ones end too soon for much collecting to pay.
        let growth = if self == Self::HelmWithLargeChart { "50" } else { "300" };
        command.env_clear().env("GOMAXPROCS", "1").env("GOGC", growth).stdin(Stdio::null());
        command
    }
}

/// Permission to render and apply one revision.
pub(crate) struct RevisionPermit<'a> {
    pub has_hooks: bool,
    _permit: QueuePermit<'a>,
}

/// Permission to run a tool once.
pub(crate) struct ToolPermit<'a> {
    tools: &'a Tools,
    tool: Tool,
    _permit: QueuePermit<'a>,
}

impl Tools {
    /// `scratch` is emptied: it must be a folder that nothing else uses.
    pub fn new(helm: &Path, kustomize: &Path, scratch: PathBuf) -> std::io::Result<Self> {
        if scratch.exists() {
            std::fs::remove_dir_all(&scratch)?;
        }
        std::fs::create_dir_all(&scratch)?;
        let cores = std::thread::available_parallelism().map_or(2, usize::from);
        let working = (cores * SLOTS_PER_CORE as usize).max(SLOTS_FOR_LARGE_CHART as usize);
        Ok(Self {
            helm: helm.into(),
            kustomize: kustomize.into(),
            scratch,
            working: ToolQueue::new(working, working),
            waiting_on_hooks: ToolQueue::new(WAITING_ON_HOOKS, ONE_TENANT_WAITING_ON_HOOKS),
            revisions: ToolQueue::new(REVISIONS, ONE_TENANT_REVISIONS),
            revisions_with_hooks: ToolQueue::new(WAITING_ON_HOOKS, ONE_TENANT_WAITING_ON_HOOKS),
            renders: Arc::default(),
            discovery: Arc::default(),
            tenant: String::new(),
        })
    }

    pub(crate) fn for_tenant(&self, tenant: &str) -> Self {
        Self { tenant: tenant.into(), ..self.clone() }
    }

    pub(crate) async fn acquire(&self, tool: Tool) -> ToolPermit<'_> {
        let (queue, slots) = match tool {
            Tool::Helm => (&self.working, 1),
            // These never wait for a cluster, so one keeps a core busy.
            Tool::Kustomize | Tool::HelmRender => (&self.working, SLOTS_PER_CORE),
            Tool::HelmWithLargeChart => (&self.working, SLOTS_FOR_LARGE_CHART),
            Tool::HelmWithHooks => (&self.waiting_on_hooks, 1),
        };
        ToolPermit { tools: self, tool, _permit: queue.acquire(&self.tenant, slots).await }
    }

    /// Hooks may run for minutes, so revisions that have them queue apart.
    pub(crate) async fn start_revision(&self, has_hooks: bool) -> RevisionPermit<'_> {
        let queue = if has_hooks { &self.revisions_with_hooks } else { &self.revisions };
        RevisionPermit { has_hooks, _permit: queue.acquire(&self.tenant, 1).await }
    }
}

impl ToolPermit<'_> {
    /// Runs its tool in `folder`. Gives its output, or its complaint with the folder's name removed.
    pub(crate) async fn run(
        self,
        folder: &Path,
        arguments: &[String],
        env: &[(&str, String)],
        timeout: Duration,
    ) -> Result<Vec<u8>> {
        let (name, program) = match self.tool {
            Tool::Kustomize => ("kustomize", &self.tools.kustomize),
            _ => ("helm", &self.tools.helm),
        };
        farside_cluster::lease::check_leadership().map_err(Error::transient)?;
        let mut command = tokio::process::Command::from(self.tool.command(program));
        command.args(arguments).current_dir(folder).env("HOME", folder).env("TMPDIR", folder);
        command.env("GOMEMLIMIT", (MAX_MEMORY_BYTES / 4).to_string());
        command.envs(env.iter().map(|(name, value)| (name, value)));
        // In an image, this program needs it to run as helm's post-renderer.
        command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let run = async {
            let mut child = command.spawn()?;
            if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
                // Well past the timeout, so that it ends only a child that has outlived us.
                let seconds = timeout.as_secs().saturating_add(1).saturating_mul(2);
                for (resource, limit) in
                    [(Resource::Data, MAX_MEMORY_BYTES), (Resource::Cpu, seconds)]
                {
                    let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
                    // It fails if the process is gone already, or has a lower ceiling.
                    let _ = prlimit(Some(pid), resource, limit);
                }
            }
            let (output, errors) =
                tokio::try_join!(drain(child.stdout.take()), drain(child.stderr.take()))?;
            std::io::Result::Ok((child.wait().await?, output, errors))
        };
        let late =
            |_| transient!("{name} did not finish in {}; raise spec.timeout", GoDuration(timeout));
        let result = tokio::time::timeout(timeout, run).await.map_err(late)?;
        let (status, output, errors) =
            result.map_err(|error| transient!("cannot run {name}: {error}"))?;
        if status.success() {
            return Ok(output);
        }
        let errors =
            String::from_utf8_lossy(&errors).replace(&format!("{}/", folder.display()), "");
        Err(error_in(&errors).unwrap_or_else(|| transient!("{name} ended with {status}")))
    }
}

async fn drain(pipe: Option<impl AsyncRead + Unpin>) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await?;
    }
    if bytes.len() as u64 == MAX_OUTPUT_BYTES {
        return Err(std::io::Error::other("it printed more than 128 MiB"));
    }
    Ok(bytes)
}

/// The error among a tool's warnings, on one line.
pub(crate) fn error_in(errors: &str) -> Option<Error> {
    if errors.contains("out of memory") || errors.contains("cannot allocate memory") {
        let message =
            "rendering needs more than 2 GiB of memory; look for an endless loop or alias";
        return Some(Error::permanent(message));
    }
    let mut lines = errors.lines().skip_while(|line| !line.starts_with("Error: ")).peekable();
    lines.peek()?;
    let words: Vec<_> =
        lines.filter(|line| !line.contains("--debug")).flat_map(str::split_whitespace).collect();
    Some(Error::Transient(words.get(1..)?.join(" ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a flood's runs began before the one of a tenant who asked last.
    async fn served_before_another(tool: Tool) -> (usize, usize) {
        let folder = tempfile::tempdir().unwrap();
        let served = parking_lot::Mutex::new(Vec::new());
        let tools = Tools::new(Path::new(""), Path::new(""), folder.path().join("s")).unwrap();
        let request = async |tenant| {
            let tools = tools.for_tenant(tenant);
            let _permit = tools.acquire(tool).await;
            served.lock().push(tenant);
            tokio::task::yield_now().await;
        };
        let all = std::iter::repeat_n("flood", 2_000).chain(["other"]).map(&request);
        // Unconstrained, so that all have queued before any is done.
        tokio::task::unconstrained(futures::future::join_all(all)).await;
        let position = served.lock().iter().position(|tenant| *tenant == "other").unwrap();
        (position, tools.working.slots.available_permits())
    }

    #[tokio::test]
    async fn a_flood_delays_another_tenant_by_one_rotation() {
        for tool in [Tool::Kustomize, Tool::Helm, Tool::HelmRender, Tool::HelmWithLargeChart] {
            let (before, slots) = served_before_another(tool).await;
            assert!(before <= 2 * slots, "{before} went first");
        }
        assert_eq!(served_before_another(Tool::HelmWithHooks).await.0, ONE_TENANT_WAITING_ON_HOOKS);
    }
}
