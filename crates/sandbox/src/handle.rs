//! Starting and stopping a sandbox, from outside it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use farside_artifacts::{Program, Programs, Supply};
use farside_node::until;
use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use crate::keeper::{DETACH, READY};
use crate::layout::{NodeId, Plan, PortBlock, replica_suffix, site_name};
use crate::{Layout, Link, Privilege, isolation, role};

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
    /// Of each site. Three or more make it highly available.
    pub nodes: u16,
    /// Replicas of the hub.
    pub hubs: u16,
    /// The `farside` binary.
    pub executable: PathBuf,
}

/// A running sandbox. Unless detached, it goes down when this is dropped or its process dies.
pub struct Sandbox {
    layout: Layout,
    keeper: Child,
}

impl Sandbox {
    /// The programs that a sandbox runs, with sites or without.
    pub fn programs(with_sites: bool) -> Vec<Program> {
        let needed = |program: &Program| {
            HUB_PROGRAMS.contains(program) || (with_sites && *program != Program::Flux)
        };
        Program::all().filter(needed).collect()
    }

    /// Fetches the programs and sets the sandbox going. A folder that was used before resumes.
    pub async fn launch(options: Options) -> Result<Self> {
        let layout = Layout::new(&options.folder)?;
        let folder = layout.root().display();
        ensure!(
            (1..=NodeId::MAX_PER_SITE).contains(&options.nodes),
            "a site has 1 to {} nodes",
            NodeId::MAX_PER_SITE
        );
        ensure!(
            (1..=PortBlock::MAX_HUBS).contains(&options.hubs),
            "a sandbox has 1 to {} hubs",
            PortBlock::MAX_HUBS
        );
        let earlier = layout.plan().exists().then(|| Plan::read(&layout.plan())).transpose()?;
        let is_empty =
            std::fs::read_dir(layout.root()).map_or(true, |mut entries| entries.next().is_none());
        ensure!(
            earlier.is_some() || is_empty,
            "{folder} holds other files; give a new or empty folder"
        );
        ensure!(
            keeper_of(&layout)?.is_none(),
            "a sandbox is already running in {folder}; `farside sandbox down` stops it"
        );

        if earlier.is_none() {
            check_room(layout.root(), u64::from(options.sites) * u64::from(options.nodes))?;
        }

        let privilege =
            (options.sites > 0).then(|| crate::privilege(&options.executable)).transpose()?;
        let programs =
            Programs::get(&Supply::of_this_machine()?, &Self::programs(options.sites > 0)).await?;
        let mut plan = Plan::new(options.sites, options.nodes, privilege, programs);
        (plan.hubs, plan.first_port) =
            (options.hubs, earlier.and_then(|earlier| earlier.first_port));
        plan.write(layout.plan())?;

        // In a process group of its own, so that Ctrl-C reaches us alone and we stop it in order.
        let mut keeper = Command::new(&options.executable);
        keeper.args(role::PREFIX).arg("keeper").arg(layout.root()).process_group(0);
        keeper
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(layout.keeper_log())?);
        Ok(Self { keeper: keeper.spawn().context("cannot start the sandbox's keeper")?, layout })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Waits until the hub and every site are Ready, passing on each line of progress.
    pub async fn ready(&mut self, mut progress: impl FnMut(&str)) -> Result<()> {
        let mut lines =
            BufReader::new(self.keeper.stdout.take().context("already awaited")?).lines();
        while let Some(line) = lines.next_line().await? {
            if line == READY {
                return Ok(());
            }
            progress(&line);
        }
        bail!(
            "the sandbox did not start:\n{}",
            std::fs::read_to_string(self.layout.keeper_log())?.trim_end()
        )
    }

    /// Leaves the sandbox running until `down`.
    pub async fn detach(mut self) -> Result<()> {
        let mut lifeline = self.keeper.stdin.take().context("already stopped")?;
        Ok(lifeline.write_all(format!("{DETACH}\n").as_bytes()).await?)
    }

    /// Returns once no process or cgroup of the sandbox is left.
    pub async fn stop(mut self) -> Result<()> {
        drop(self.keeper.stdin.take());
        self.keeper.wait().await?;
        isolation::sweep()
    }
}

/// On a full disk the parts fail one by one, and none of them says why.
fn check_room(folder: &Path, nodes: u64) -> Result<()> {
    let needed = match nodes {
        0 => HUB_MIB,
        _ => HUB_MIB + RELEASE_MIB + nodes * NODE_MIB,
    };
    let disk = rustix::fs::statvfs(folder.ancestors().find(|up| up.exists()).unwrap_or(folder))?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize) >> 20;
    ensure!(
        free >= needed,
        "this sandbox needs {needed} MiB of disk at {}, and {free} are free; free some, or give another folder",
        folder.display()
    );
    Ok(())
}

fn keeper_of(layout: &Layout) -> Result<Option<Pid>> {
    match File::open(layout.keeper_lock()) {
        Ok(lock) if lock.try_lock_shared().is_err() => Ok(pid_in(&layout.keeper_lock())),
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot read {}", layout.keeper_lock().display()))
        }
        _ => Ok(None),
    }
}

fn pid_in(file: &Path) -> Option<Pid> {
    Pid::from_raw(std::fs::read_to_string(file).ok()?.trim().parse().ok().filter(|pid| *pid > 1)?)
}

/// Stops the sandbox in a folder, if it runs. Its files stay.
pub async fn down(layout: &Layout) -> Result<()> {
    Plan::read(&layout.plan())?;
    if let Some(keeper) = keeper_of(layout)? {
        kill_process(keeper, Signal::TERM)
            .context("cannot stop the sandbox; is it another user's?")?;
        until(|| async { matches!(keeper_of(layout), Ok(None) | Err(_)).then_some(()) }).await;
    }
    isolation::sweep()
}

/// Deletes the folder of a sandbox that is down.
pub fn remove(layout: &Layout, executable: &Path) -> Result<()> {
    if Plan::read(&layout.plan()).is_ok_and(|plan| plan.privilege == Some(Privilege::IdRange)) {
        // Pods leave files that belong to other ids of the range.
        role::command(executable, "wipe", &[&layout.root()]).status()?;
    }
    match std::fs::remove_dir_all(layout.root()) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot delete {}", layout.root().display()))
        }
        _ => Ok(()),
    }
}

/// The nodes that `site-1` or `site-1/node-2` names, in a running sandbox.
fn nodes_of(layout: &Layout, name: &str) -> Result<Vec<NodeId>> {
    let plan = Plan::read(&layout.plan())?;
    ensure!(
        keeper_of(layout)?.is_some(),
        "the sandbox is not running; `farside sandbox up` starts it"
    );
    let all =
        (1..=plan.sites).flat_map(|site| (1..=plan.nodes).map(move |node| NodeId { site, node }));
    let named: Vec<_> =
        all.filter(|node| site_name(node.site) == name || node.folder() == name).collect();
    ensure!(
        !named.is_empty(),
        "the sandbox has no {name:?}; name one like site-1 or site-1/node-1"
    );
    Ok(named)
}

fn set_switch(file: &Path, exists: bool) -> Result<()> {
    match if exists { std::fs::write(file, "") } else { std::fs::remove_file(file) } {
        Err(error) if exists || error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

/// Cuts the power of a site, of one node, or of a replica such as `hub-1`; or gives it back.
pub async fn set_power(layout: &Layout, name: &str, on: bool) -> Result<()> {
    let mut hubs = 1..=usize::from(Plan::read(&layout.plan())?.hubs.max(1));
    let machines = match hubs.find(|number| name == format!("hub-{number}")) {
        Some(number) if keeper_of(layout)?.is_some() => {
            let pid = layout.logs("hub").join(format!("farside{}.pid", replica_suffix(number)));
            vec![(layout.hub_off_switch(number), pid)]
        }
        _ => {
            let pid = |node: NodeId| {
                layout.logs(&site_name(node.site)).join(format!("{}.pid", node.name()))
            };
            Vec::from_iter(
                nodes_of(layout, name)?
                    .into_iter()
                    .map(|node| (layout.off_switch(node), pid(node))),
            )
        }
    };
    for (switch, pid) in machines {
        set_switch(&switch, !on)?;
        if let Some(process) = pid_in(&pid).filter(|_| !on) {
            kill_process(process, Signal::KILL)?;
            until(|| async { test_kill_process(process).err() }).await;
        }
    }
    Ok(())
}

/// Gives every node that is on the images in an archive of OCI's form or Docker's, and says which those were.
pub async fn load(layout: &Layout, archive: &Path) -> Result<Vec<String>> {
    let (plan, mut loaded) = (Plan::read(&layout.plan())?, Vec::new());
    ensure!(plan.sites > 0, "the sandbox has no site to load it on; start one with --sites 1");
    for site in (1..=plan.sites).map(site_name) {
        for node in
            nodes_of(layout, &site)?.into_iter().filter(|node| !layout.off_switch(*node).exists())
        {
            let mut import = plan.programs.command(Program::Ctr)?;
            import
                .arg("--address")
                .arg(layout.inside(&site, &node.name())?.join("run/containerd/containerd.sock"));
            import
                .args(["--namespace=k8s.io", "images", "import", "--"])
                .arg(std::path::absolute(archive)?);
            farside_node::output_of(import)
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
    nodes_of(layout, site)?;
    match link.to_possible_value().filter(|_| link != Link::On) {
        Some(word) => {
            farside_node::write_private(layout.cut_switch(site), word.get_name()).map(drop)
        }
        None => set_switch(&layout.cut_switch(site), false),
    }
}
