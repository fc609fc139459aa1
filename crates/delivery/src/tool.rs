//! Running helm and kustomize on tenants' files: with no environment, no PATH, a scratch folder
//! for a home, and ceilings on time and memory.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use farside_api::GoDuration;
use farside_artifacts::tied_command;
use farside_cluster::Lanes;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

const MAX_MEMORY_BYTES: u64 = 2 << 30;
const MAX_OUTPUT_BYTES: u64 = 128 << 20;
/// These may last for minutes, so no one tenant gets all of them.
const WAITING_ON_HOOKS: usize = 48;
const ONE_TENANT_WAITING_ON_HOOKS: usize = 32;

/// The programs that the engine runs, and its turns at them.
#[derive(Clone)]
pub struct Tools {
    helm: PathBuf,
    pub(crate) kustomize: PathBuf,
    scratch: PathBuf,
    working: Arc<Rota>,
    waiting_on_hooks: Arc<Rota>,
    /// Whose turns it takes.
    tenant: String,
}

/// Only the head of each tenant's lane queues for a place, so tenants are served in rotation.
struct Rota {
    tenants: Lanes<String>,
    places: Semaphore,
}

impl Rota {
    fn new(places: usize, for_one_tenant: usize) -> Arc<Self> {
        Arc::new(Self { tenants: Lanes::new(for_one_tenant), places: Semaphore::new(places) })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tool {
    Kustomize,
    Helm,
    /// A helm that may sit and wait, and so must not take the turn of one that works.
    HelmWithHooks,
}

/// Leave to run a tool once. Others wait while it is held.
pub(crate) struct Turn<'a> {
    tools: &'a Tools,
    tool: Tool,
    _held: (Option<OwnedSemaphorePermit>, Option<SemaphorePermit<'a>>),
}

impl Tools {
    /// `scratch` is emptied: it must be a folder that nothing else uses.
    pub fn new(helm: &Path, kustomize: &Path, scratch: PathBuf) -> std::io::Result<Self> {
        if scratch.exists() {
            std::fs::remove_dir_all(&scratch)?;
        }
        std::fs::create_dir_all(&scratch)?;
        let working = 2 * std::thread::available_parallelism().map_or(2, usize::from);
        Ok(Self {
            helm: helm.into(),
            kustomize: kustomize.into(),
            scratch,
            working: Rota::new(working, working),
            waiting_on_hooks: Rota::new(WAITING_ON_HOOKS, ONE_TENANT_WAITING_ON_HOOKS),
            tenant: String::new(),
        })
    }

    pub(crate) fn for_tenant(&self, tenant: &str) -> Self {
        Self { tenant: tenant.into(), ..self.clone() }
    }

    pub(crate) async fn turn(&self, tool: Tool) -> Turn<'_> {
        let rota = match tool {
            Tool::Kustomize | Tool::Helm => &self.working,
            Tool::HelmWithHooks => &self.waiting_on_hooks,
        };
        let in_lane = rota.tenants.of(self.tenant.clone()).acquire_owned().await;
        Turn { tools: self, tool, _held: (in_lane.ok(), rota.places.acquire().await.ok()) }
    }

    /// A private folder that goes when dropped.
    pub(crate) fn folder(&self) -> Result<TempDir, String> {
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        tempfile::Builder::new().permissions(private).tempdir_in(&self.scratch).map_err(disk_error)
    }
}

impl Turn<'_> {
    /// Runs its tool in `folder`. Gives its output, or its complaint with the folder's name removed.
    pub(crate) async fn run(
        self,
        folder: &Path,
        arguments: &[String],
        settings: &[(&str, String)],
        timeout: Duration,
    ) -> Result<Vec<u8>, String> {
        let (name, program) = match self.tool {
            Tool::Kustomize => ("kustomize", &self.tools.kustomize),
            Tool::Helm | Tool::HelmWithHooks => ("helm", &self.tools.helm),
        };
        farside_cluster::lease::check_term().map_err(|error| error.to_string())?;
        let mut command = tokio::process::Command::from(tied_command(program));
        command.args(arguments).current_dir(folder).env("HOME", folder).env("TMPDIR", folder);
        // These live too briefly for much collecting to pay, unless they near the ceiling.
        command.env("GOGC", "400").env("GOMEMLIMIT", (MAX_MEMORY_BYTES / 4).to_string());
        command.envs(settings.iter().map(|(name, value)| (name, value)));
        // In an image, this program needs it to run as helm's post-renderer.
        command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let run = async {
            let mut child = command.spawn()?;
            if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
                let ceiling = Some(MAX_MEMORY_BYTES);
                // It fails if the process is gone already, or has a lower ceiling.
                let _ = prlimit(
                    Some(pid),
                    Resource::Data,
                    Rlimit { current: ceiling, maximum: ceiling },
                );
            }
            let (output, errors) =
                tokio::try_join!(drain(child.stdout.take()), drain(child.stderr.take()))?;
            std::io::Result::Ok((child.wait().await?, output, errors))
        };
        match tokio::time::timeout(timeout, run).await {
            Err(_) => {
                Err(format!("{name} did not finish in {}; raise spec.timeout", GoDuration(timeout)))
            }
            Ok(Err(error)) => Err(format!("cannot run {name}: {error}")),
            Ok(Ok((status, output, _))) if status.success() => Ok(output),
            Ok(Ok((status, _, errors))) => {
                let errors =
                    String::from_utf8_lossy(&errors).replace(&format!("{}/", folder.display()), "");
                Err(complaint(&errors).unwrap_or_else(|| format!("{name} ended with {status}")))
            }
        }
    }
}

pub(crate) fn disk_error(error: std::io::Error) -> String {
    format!("cannot write to the hub's state folder: {error}")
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
pub(crate) fn complaint(errors: &str) -> Option<String> {
    if errors.contains("out of memory") || errors.contains("cannot allocate memory") {
        return Some(
            "rendering needs more than 2 GiB of memory; look for an endless loop or alias".into(),
        );
    }
    let mut lines = errors.lines().skip_while(|line| !line.starts_with("Error: ")).peekable();
    lines.peek()?;
    let words: Vec<_> =
        lines.filter(|line| !line.contains("--debug")).flat_map(str::split_whitespace).collect();
    Some(words.get(1..)?.join(" "))
}

/// Runs work that would hold up other tasks.
pub(crate) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, String> {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|_| Err("reading it crashed, which is a bug".into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a flood's turns began before the one of a tenant who asked last.
    async fn served_before_another(tool: Tool) -> (usize, usize) {
        let (folder, served) = (tempfile::tempdir().unwrap(), parking_lot::Mutex::new(Vec::new()));
        let tools = Tools::new(Path::new(""), Path::new(""), folder.path().join("s")).unwrap();
        let ask = async |tenant| {
            let tools = tools.for_tenant(tenant);
            let _turn = tools.turn(tool).await;
            served.lock().push(tenant);
            tokio::task::yield_now().await;
        };
        let all = std::iter::repeat_n("flood", 2_000).chain(["other"]).map(&ask);
        // Unconstrained, so that all have queued before any is done.
        tokio::task::unconstrained(futures::future::join_all(all)).await;
        let place = served.lock().iter().position(|tenant| *tenant == "other").unwrap();
        (place, tools.working.places.available_permits())
    }

    #[tokio::test]
    async fn a_flood_delays_another_tenant_by_one_round() {
        for tool in [Tool::Kustomize, Tool::Helm] {
            let (before, places) = served_before_another(tool).await;
            assert!(before <= 2 * places, "{before} went first");
        }
        assert_eq!(served_before_another(Tool::HelmWithHooks).await.0, ONE_TENANT_WAITING_ON_HOOKS);
    }
}
