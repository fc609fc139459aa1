//! The process that owns a sandbox: it starts every part, and is the last to go.
//!
//! It reports progress on standard output. Standard input is its lifeline: if that closes before
//! the word to detach, whoever started the sandbox is gone, and it goes too.

use std::fs::File;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use farside_artifacts::Program;
use farside_node::Supervisor;
use rustix::process::{WaitOptions, getpid, set_child_subreaper, wait};
use tokio::signal::unix::{SignalKind, signal};

use crate::isolation::{self, CgroupClaim};
use crate::layout::{Plan, PortBlock, site_name};
use crate::{Layout, Privilege, enrolment, hub, origin, role};

pub(crate) const READY: &str = "ready";
pub(crate) const DETACH: &str = "detach";

const START_TIMEOUT: Duration = Duration::from_secs(420);
/// Below the ports that the kernel hands out by itself.
const PORTS: std::ops::Range<u16> = 20_000..32_000;

pub(crate) fn run(layout: &Layout) -> Result<()> {
    let mut lock = File::options().create(true).append(true).open(layout.keeper_lock())?;
    lock.try_lock()
        .map_err(|_| anyhow!("a sandbox is already running in {}", layout.root().display()))?;
    lock.set_len(0)?;
    write!(lock, "{}", std::process::id())?;
    set_child_subreaper(Some(getpid()))?;
    isolation::sweep()?;

    let plan = Plan::read(&layout.plan())?;
    let claim = (plan.privilege == Some(Privilege::Root)).then(CgroupClaim::new).transpose()?;
    let runtime = role::runtime()?;
    let outcome = runtime.block_on(keep(layout, plan, claim.as_ref()));
    // This kills our children. Their orphans become ours, so waiting for all leaves nothing.
    drop(runtime);
    while wait(WaitOptions::empty()).is_ok() {}
    drop(claim);
    isolation::sweep()?;
    outcome
}

async fn keep(layout: &Layout, plan: Plan, claim: Option<&CgroupClaim>) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (abandon, abandoned) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        if !std::io::stdin().lines().any(|line| line.is_ok_and(|line| line == DETACH)) {
            let _ = abandon.send(());
        }
    });
    let serve = async {
        let mut supervisor = Supervisor::new(&layout.logs("hub"))?;
        let started =
            tokio::time::timeout(START_TIMEOUT, start(layout, plan, claim, &mut supervisor)).await;
        started.with_context(|| {
            format!(
                "not Ready after {START_TIMEOUT:?}; see the logs in {}/*/log",
                layout.root().display()
            )
        })??;
        report(READY);
        std::future::pending().await
    };
    tokio::select! {
            result = serve => result,
    never = crate::orphans::reap() => match never? {},
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
            Ok(()) = abandoned => Ok(()),
        }
}

fn report(line: &str) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

async fn start(
    layout: &Layout,
    mut plan: Plan,
    claim: Option<&CgroupClaim>,
    supervisor: &mut Supervisor,
) -> Result<()> {
    let executable = std::env::current_exe()?;
    let (ports, first) = claim_ports(plan.first_port)?;
    plan.first_port = Some(ports.0);
    plan.write(layout.plan())?;
    link_tools(layout, &plan, &executable)?;
    origin::serve(layout, &plan, first).await?;

    let release = async {
        if plan.sites > 0 { enrolment::build_release(layout, &plan).await } else { Ok(()) }
    };
    let (hub, ()) = tokio::try_join!(hub::start(layout, &plan, &executable, supervisor), release)?;
    report(&format!("hub is Ready at https://127.0.0.1:{}", ports.hub().api));
    hub::start_console(layout, &executable, supervisor).await?;
    if plan.sites > 0 {
        enrolment::push_release(layout, &hub).await?;
    }
    for number in 1..=plan.sites {
        let site = site_name(number);
        enrolment::prepare_site(layout, &plan, &hub, number).await?;
        let _ = std::fs::remove_file(layout.cut_switch(&site));
        let cgroup = claim.map(|claim| claim.name_for(&site)).unwrap_or_default();
        supervisor.keep(
            &site,
            role::command(&executable, "gateway", &[&layout.root(), &number.to_string(), &cgroup]),
        )?;
        report(&format!("{site} has its token, and is powering on"));
    }
    for number in 1..=plan.sites {
        enrolment::await_site(layout, &plan, &hub, number).await?;
        report(&format!(
            "{} is Ready ({})",
            site_name(number),
            claim.map_or("rootless, no cgroups", CgroupClaim::version)
        ));
    }
    Ok(())
}

/// Prefers the block that this sandbox had before, as its objects name the origin's address.
fn claim_ports(earlier: Option<u16>) -> Result<(PortBlock, TcpListener)> {
    let bind = |port| TcpListener::bind(("127.0.0.1", port)).ok();
    let mut candidates = earlier
        .filter(|port| PORTS.contains(port))
        .into_iter()
        .chain(PORTS.step_by(PortBlock::SIZE.into()));
    let claimed = candidates.find_map(|first| {
        let held = bind(first)?;
        (first + 1..first + PortBlock::SIZE)
            .all(|port| bind(port).is_some())
            .then_some((PortBlock(first), held))
    });
    claimed.with_context(|| {
        format!("no {} free loopback ports in a row in {PORTS:?}", PortBlock::SIZE)
    })
}

fn link_tools(layout: &Layout, plan: &Plan, executable: &Path) -> Result<()> {
    std::fs::create_dir_all(layout.bin())?;
    let [kubectl, helm] =
        [Program::Kubectl, Program::Helm].map(|program| plan.programs.path(program));
    for (name, target) in [("kubectl", kubectl?), ("helm", helm?), ("farside", executable)] {
        let _ = std::fs::remove_file(layout.bin().join(name));
        std::os::unix::fs::symlink(target, layout.bin().join(name))?;
    }
    Ok(())
}
