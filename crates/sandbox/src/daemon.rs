//! The daemon that owns a sandbox: it starts every part, and is the last to go.
//!
//! It reports progress on standard output. If standard input closes before the line `detach`,
//! whoever started the sandbox is gone, and it exits too.

use std::fs::File;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use farside_artifacts::Program;
use farside_node::{Supervisor, until};
use rustix::process::{WaitOptions, getpid, set_child_subreaper, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use crate::isolation::{self, CgroupClaim};
use crate::layout::{PortBlock, SandboxConfig, site_name};
use crate::{Layout, Privilege, enrolment, hub, origin, process};

pub(crate) const READY: &str = "ready";
pub(crate) const DETACH: &str = "detach";

const START_TIMEOUT: Duration = Duration::from_secs(420);
/// Below the ports that the kernel hands out by itself.
const PORTS: std::ops::Range<u16> = 20_000..32_000;

pub(crate) fn run(layout: &Layout) -> Result<()> {
    let mut lock = File::options().create(true).append(true).open(layout.daemon_lock())?;
    lock.try_lock()
        .map_err(|_| anyhow!("a sandbox is already running in {}", layout.root().display()))?;
    lock.set_len(0)?;
    write!(lock, "{}", std::process::id())?;
    set_child_subreaper(Some(getpid()))?;
    isolation::remove_stale_cgroups()?;

    let config = layout.config()?;
    let claim = (config.privilege == Some(Privilege::Root)).then(CgroupClaim::new).transpose()?;
    let runtime = process::runtime()?;
    let result = runtime.block_on(supervise(config, claim.as_ref()));
    // This kills our children. Their orphans become ours, so waiting for all leaves nothing.
    drop(runtime);
    while wait(WaitOptions::empty()).is_ok() {}
    drop(claim);
    isolation::remove_stale_cgroups()?;
    result
}

async fn supervise(config: SandboxConfig, claim: Option<&CgroupClaim>) -> Result<()> {
    let layout = config.layout.clone();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (abandon, abandoned) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        if !std::io::stdin().lines().any(|line| line.is_ok_and(|line| line == DETACH)) {
            let _ = abandon.send(());
        }
    });
    let serve = async {
        let mut supervisor = Supervisor::new(&layout.logs("hub"))?;
        let started = timeout(START_TIMEOUT, start(config, claim, &mut supervisor)).await;
        let root = layout.root().display();
        let message = format!("not Ready after {START_TIMEOUT:?}; see the logs in {root}/*/log");
        started.context(message)??;
        report(READY);
        std::future::pending().await
    };
    tokio::select! {
        result = serve => result,
        never = crate::reaper::reap() => match never? {},
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        Ok(()) = abandoned => Ok(()),
    }
}

fn report(line: &str) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

async fn start(
    mut config: SandboxConfig,
    claim: Option<&CgroupClaim>,
    supervisor: &mut Supervisor,
) -> Result<()> {
    let executable = std::env::current_exe()?;
    let (ports, first) = claim_ports(config.first_port)?;
    config.first_port = Some(ports.0);
    config.write()?;
    let layout = &config.layout;
    link_tools(&config, &executable)?;
    origin::serve(&config, first).await?;
    let release = enrolment::build_release(&config);
    let (hub, ()) = tokio::try_join!(hub::start(&config, &executable, supervisor), release)?;
    report(&format!("hub is Ready at https://127.0.0.1:{}", ports.hub().api));
    supervisor.start("console", hub::console(layout, &executable))?;
    until(|| async { layout.console() }).await;
    if config.sites > 0 {
        enrolment::push_release(layout, &hub).await?;
    }
    for number in 1..=config.sites {
        let site = site_name(number);
        enrolment::prepare_site(&config, &hub, number).await?;
        let _ = std::fs::remove_file(layout.link_file(&site));
        let cgroup = claim.map(|claim| claim.name_for(&site)).unwrap_or_default();
        let mut gateway = process::command(&executable, "gateway");
        gateway.arg(layout.root()).args([number.to_string(), cgroup]);
        supervisor.start(&site, gateway)?;
        report(&format!("{site} has its token, and is powering on"));
    }
    for number in 1..=config.sites {
        enrolment::wait_for_site(&config, &hub, number).await?;
        let isolation = claim.map_or("rootless, no cgroups", CgroupClaim::version);
        report(&format!("{} is Ready ({isolation})", site_name(number)));
    }
    Ok(())
}

/// Prefers the block that this sandbox had before, as its objects name the origin's address.
fn claim_ports(earlier: Option<u16>) -> Result<(PortBlock, TcpListener)> {
    let bind = |port| TcpListener::bind(("127.0.0.1", port)).ok();
    let earlier = earlier.filter(|port| PORTS.contains(port));
    let mut candidates = earlier.into_iter().chain(PORTS.step_by(PortBlock::SIZE.into()));
    let claimed = candidates.find_map(|first| {
        let held = bind(first)?;
        let is_free = (first + 1..first + PortBlock::SIZE).all(|port| bind(port).is_some());
        is_free.then_some((PortBlock(first), held))
    });
    claimed.with_context(|| {
        format!("no {} free loopback ports in a row in {PORTS:?}", PortBlock::SIZE)
    })
}

fn link_tools(config: &SandboxConfig, executable: &Path) -> Result<()> {
    let bin = config.layout.bin();
    std::fs::create_dir_all(&bin)?;
    let [kubectl, helm] = [Program::Kubectl, Program::Helm].map(|tool| config.programs.path(tool));
    for (name, target) in [("kubectl", kubectl?), ("helm", helm?), ("farside", executable)] {
        let _ = std::fs::remove_file(bin.join(name));
        std::os::unix::fs::symlink(target, bin.join(name))?;
    }
    Ok(())
}
