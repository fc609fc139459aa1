//! Starting and stopping a sandbox, from outside it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use farside_artifacts::{Mirrors, Program, Programs, ignore_not_found};
use farside_node::{output_of, until, write_private};
use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use crate::daemon::{DETACH, READY};
use crate::layout::{
    FORMAT, MAX_HUBS, MAX_NODES, NodeId, SandboxConfig, replica_suffix, site_name,
};
use crate::{Layout, Link, Privilege, isolation, process};

const HUB_PROGRAMS: &[Program] = &[
    Program::Etcd,
    Program::ApiServer,
    Program::ControllerManager,
    Program::Helm,
    Program::Kustomize,
    Program::Kubectl,
    Program::Git,
];

const HUB_MIB: u64 = 200;
/// As it is built, and in the hub's store.
const RELEASE_MIB: u64 = 1300;
const NODE_MIB: u64 = 1500;

pub struct Options {
    pub folder: PathBuf,
    pub sites: u16,
    /// The number of nodes in each site. Three or more make it highly available.
    pub nodes: u16,
    /// Replicas of the hub.
    pub hubs: u16,
    /// The `farside` binary.
    pub executable: PathBuf,
}

/// A running sandbox. Unless detached, it goes down when this is dropped or its process dies.
pub struct Sandbox {
    layout: Layout,
    daemon: Child,
}

impl Sandbox {
    /// The programs that a sandbox runs, with sites or without.
    pub fn programs(with_sites: bool) -> Vec<Program> {
        let needed = |program: &Program| {
            HUB_PROGRAMS.contains(program) || (with_sites && *program != Program::Flux)
        };
        Program::all().filter(needed).collect()
    }

    /// Fetches the programs and starts the sandbox. A folder that was used before resumes.
    pub async fn launch(options: Options) -> Result<Self> {
        let Options { folder, sites, nodes, hubs, executable } = options;
        let layout = Layout::new(&folder)?;
        let folder = layout.root().display();
        ensure!((1..=MAX_NODES).contains(&nodes), "a site has 1 to {MAX_NODES} nodes");
        ensure!((1..=MAX_HUBS).contains(&hubs), "a sandbox has 1 to {MAX_HUBS} hubs");
        let earlier = layout.config_file().exists().then(|| layout.config()).transpose()?;
        let is_empty =
            std::fs::read_dir(layout.root()).map_or(true, |mut entries| entries.next().is_none());
        ensure!(
            earlier.is_some() || is_empty,
            "{folder} holds other files; give a new or empty folder"
        );
        ensure!(
            daemon_pid(&layout)?.is_none(),
            "a sandbox is already running in {folder}; `farside sandbox down` stops it"
        );

        if earlier.is_none() {
            check_disk_space(layout.root(), u64::from(sites) * u64::from(nodes))?;
        }

        let privilege = (sites > 0).then(|| crate::privilege(&executable)).transpose()?;
        let programs = Programs::get(&Mirrors::from_env()?, &Self::programs(sites > 0)).await?;
        let first_port = earlier.and_then(|earlier| earlier.first_port);
        let version = FORMAT;
        let config =
            SandboxConfig { layout, version, sites, nodes, hubs, privilege, programs, first_port };
        config.write()?;
        let layout = config.layout;

        // In a process group of its own, so that Ctrl-C reaches us alone and we stop it in order.
        let mut daemon = Command::new(&executable);
        daemon.args(process::PREFIX).arg("daemon").arg(layout.root()).process_group(0);
        daemon.stdin(Stdio::piped()).stdout(Stdio::piped());
        daemon.stderr(File::create(layout.daemon_log())?);
        Ok(Self { daemon: daemon.spawn().context("cannot start the sandbox's daemon")?, layout })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Waits until the hub and every site are Ready, passing on each line of progress.
    pub async fn ready(&mut self, mut progress: impl FnMut(&str)) -> Result<()> {
        let mut lines =
            BufReader::new(self.daemon.stdout.take().context("already awaited")?).lines();
        while let Some(line) = lines.next_line().await? {
            if line == READY {
                return Ok(());
            }
            progress(&line);
        }
        let log = std::fs::read_to_string(self.layout.daemon_log())?;
        bail!("the sandbox did not start:\n{}", log.trim_end())
    }

    /// Leaves the sandbox running until `down`.
    pub async fn detach(mut self) -> Result<()> {
        let mut stdin = self.daemon.stdin.take().context("already stopped")?;
        Ok(stdin.write_all(format!("{DETACH}\n").as_bytes()).await?)
    }

    /// Returns once no process or cgroup of the sandbox is left.
    pub async fn stop(mut self) -> Result<()> {
        drop(self.daemon.stdin.take());
        self.daemon.wait().await?;
        isolation::remove_stale_cgroups()
    }
}

/// On a full disk the parts fail one by one, and none of them says why.
fn check_disk_space(folder: &Path, nodes: u64) -> Result<()> {
    let needed = HUB_MIB + if nodes > 0 { RELEASE_MIB + nodes * NODE_MIB } else { 0 };
    let disk =
        rustix::fs::statvfs(folder.ancestors().find(|path| path.exists()).unwrap_or(folder))?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize) >> 20;
    ensure!(
        free >= needed,
        "this sandbox needs {needed} MiB of disk at {}, and {free} are free; free some, or give another folder",
        folder.display()
    );
    Ok(())
}

fn daemon_pid(layout: &Layout) -> Result<Option<Pid>> {
    let path = layout.daemon_lock();
    let lock = ignore_not_found(File::open(&path))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(lock.filter(|lock| lock.try_lock_shared().is_err()).and_then(|_| read_pid(&path)))
}

fn read_pid(file: &Path) -> Option<Pid> {
    Pid::from_raw(std::fs::read_to_string(file).ok()?.trim().parse().ok().filter(|pid| *pid > 1)?)
}

/// Stops the sandbox in a folder, if it runs. Its files stay.
pub async fn down(layout: &Layout) -> Result<()> {
    layout.config()?;
    if let Some(daemon) = daemon_pid(layout)? {
        kill_process(daemon, Signal::TERM)
            .context("cannot stop the sandbox; is it another user's?")?;
        until(|| async { matches!(daemon_pid(layout), Ok(None) | Err(_)).then_some(()) }).await;
    }
    isolation::remove_stale_cgroups()
}

/// Deletes the folder of a sandbox that is down.
pub fn remove(layout: &Layout, executable: &Path) -> Result<()> {
    if layout.config().is_ok_and(|config| config.privilege == Some(Privilege::IdRange)) {
        // Pods leave files that belong to other ids of the range.
        process::command(executable, "wipe").arg(layout.root()).status()?;
    }
    let removed = ignore_not_found(std::fs::remove_dir_all(layout.root()));
    removed.map(drop).with_context(|| format!("cannot delete {}", layout.root().display()))
}

/// The nodes that `site-1` or `site-1/node-2` names, in a running sandbox.
fn select_nodes(layout: &Layout, name: &str) -> Result<Vec<NodeId>> {
    let config = layout.config()?;
    ensure!(
        daemon_pid(layout)?.is_some(),
        "the sandbox is not running; `farside sandbox up` starts it"
    );
    let all = (1..=config.sites).flat_map(|site| config.node_ids(site));
    let named: Vec<_> =
        all.filter(|node| site_name(node.site) == name || node.folder() == name).collect();
    ensure!(
        !named.is_empty(),
        "the sandbox has no {name:?}; name one like site-1 or site-1/node-1"
    );
    Ok(named)
}

fn set_marker(file: &Path, exists: bool) -> Result<()> {
    match exists {
        true => Ok(std::fs::write(file, "")?),
        false => Ok(ignore_not_found(std::fs::remove_file(file)).map(drop)?),
    }
}

/// Cuts the power of a site, of one node, or of a replica such as `hub-1`; or gives it back.
pub async fn set_power(layout: &Layout, name: &str, on: bool) -> Result<()> {
    let mut hubs = 1..=usize::from(layout.config()?.hubs.max(1));
    let machines = match hubs.find(|number| name == format!("hub-{number}")) {
        Some(number) if daemon_pid(layout)?.is_some() => {
            let pid = layout.logs("hub").join(format!("farside{}.pid", replica_suffix(number)));
            vec![(layout.hub_power_off_marker(number), pid)]
        }
        _ => {
            let files = |node: NodeId| {
                let pid = layout.logs(&site_name(node.site)).join(format!("{}.pid", node.name()));
                (layout.power_off_marker(node), pid)
            };
            select_nodes(layout, name)?.into_iter().map(files).collect()
        }
    };
    for (marker, pid) in machines {
        set_marker(&marker, !on)?;
        if let Some(process) = read_pid(&pid).filter(|_| !on) {
            kill_process(process, Signal::KILL)?;
            until(|| async { test_kill_process(process).err() }).await;
        }
    }
    Ok(())
}

/// Imports an OCI or Docker image archive on every node that is on, and returns those nodes' names.
pub async fn load(layout: &Layout, archive: &Path) -> Result<Vec<String>> {
    let config = layout.config()?;
    let mut loaded = Vec::new();
    ensure!(config.sites > 0, "the sandbox has no site to load it on; start one with --sites 1");
    for site in (1..=config.sites).map(site_name) {
        let is_on = |node: &NodeId| !layout.power_off_marker(*node).exists();
        for node in select_nodes(layout, &site)?.into_iter().filter(is_on) {
            let mut import = config.programs.command(Program::Ctr)?;
            let socket = layout.inside(&site, &node.name())?.join("run/containerd/containerd.sock");
            import.arg("--address").arg(socket).arg("--namespace=k8s.io");
            import.args(["images", "import", "--"]).arg(std::path::absolute(archive)?);
            output_of(import)
                .await
                .with_context(|| format!("{} does not take it", node.folder()))?;
            loaded.push(node.folder());
        }
    }
    Ok(loaded)
}

/// Cuts or impairs a site's link to the hub, or gives it back.
pub fn set_link(layout: &Layout, site: &str, link: Link) -> Result<()> {
    ensure!(!site.contains('/'), "a link is a whole site's; name one like site-1");
    select_nodes(layout, site)?;
    match link.to_possible_value().filter(|_| link != Link::On) {
        Some(state) => write_private(layout.link_file(site), state.get_name()).map(drop),
        None => set_marker(&layout.link_file(site), false),
    }
}
