//! `farside node`: sets up the outside interface, then keeps the agent and its services running.
//! It needs no hub, and no agent, to bring a node back after a reboot.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use farside_artifacts::tied_command;
use farside_link::token::Ticket;
use farside_node::{Supervisor, flag, network, until};
use ipnet::Ipv4Net;
use rustix::process::{Pid, Signal, getppid, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use crate::state::{Link, Services, State};
use crate::succession::{HANDOVER, Succession};
use crate::{Options, token_source};

/// Tells the agent whom to wake when it has changed the list of services.
const SUPERVISOR: &str = "FARSIDE_SUPERVISOR";
const LOGS: &str = "FARSIDE_LOGS";
/// It does nothing to a process that has no handler yet, as after an exec.
const WAKE: Signal = Signal::WINCH;
const LOOK_AGAIN: Duration = Duration::from_secs(2);
/// Services are started even with no address, and wait for it by themselves.
const ADDRESS_PATIENCE: Duration = Duration::from_secs(30);

/// For the agent.
fn own() -> Option<Pid> {
    let named = std::env::var(SUPERVISOR).ok().and_then(|pid| Pid::from_raw(pid.parse().ok()?));
    getppid().filter(|parent| Some(*parent) == named)
}

pub(crate) fn wake() {
    let _ = own().map(|supervisor| kill_process(supervisor, WAKE));
}

pub(crate) fn logs() -> PathBuf {
    std::env::var_os(LOGS).unwrap_or_default().into()
}

/// A service that is running.
pub(crate) struct Process {
    pid: Pid,
    program: PathBuf,
    pub started: std::time::SystemTime,
}

impl Process {
    pub fn runs(&self, service: &farside_node::Service) -> bool {
        service.program().canonicalize().is_ok_and(|program| program == self.program)
            && service.is_run_by(self.pid.as_raw_pid())
    }

    /// Asks it to end, and waits for that, up to `patience`.
    pub async fn terminate(self, name: &str, patience: Duration) {
        let _ = kill_process(self.pid, Signal::TERM);
        let is_gone = || process(name).is_none_or(|now| now.pid != self.pid);
        let _ = tokio::time::timeout(patience, until(|| async { is_gone().then_some(()) })).await;
    }

    /// The supervisor starts it again.
    pub fn kill(self) {
        let _ = kill_process(self.pid, Signal::KILL);
    }
}

pub(crate) fn process(name: &str) -> Option<Process> {
    let file = logs().join(format!("{name}.pid"));
    let number: i32 = std::fs::read_to_string(&file).ok()?.parse().ok()?;
    // After a reboot, the id in the file may be anyone's.
    let parent = format!("PPid:\t{}", own()?.as_raw_pid());
    std::fs::read_to_string(format!("/proc/{number}/status"))
        .ok()?
        .lines()
        .find(|line| *line == parent)?;
    let program = std::fs::read_link(format!("/proc/{number}/exe")).ok()?;
    Some(Process {
        pid: Pid::from_raw(number)?,
        program,
        started: file.metadata().ok()?.modified().ok()?,
    })
}

/// Runs until dropped, which ends every service.
pub async fn supervise(options: Options, logs: &Path) -> Result<()> {
    let state = State::at(&options.state);
    let (_lock, mut woken) = (state.lock("node")?, signal(SignalKind::from_raw(WAKE.as_raw()))?);
    let (mut supervisor, mut complaint) = (Supervisor::new(logs)?, String::new());
    if let Ok(handover) = std::env::var(HANDOVER) {
        supervisor.inherit(&handover)?;
    }
    let interface = loop {
        let set_up = async {
            set_up_network(&options, &token_source::ticket(&options).await?, &mut supervisor).await
        };
        match set_up.await.map_err(|error| format!("{error:#}")) {
            Ok(interface) => break interface,
            Err(why) if why != complaint => {
                tracing::warn!("waiting: {why}");
                complaint = why;
            }
            Err(_) => {}
        }
        tokio::time::sleep(LOOK_AGAIN).await;
    };

    if !state.agent().exists() {
        state.set_link(Link::Agent, &std::env::current_exe()?)?;
    }
    let agent = || {
        let mut agent = tied_command(state.agent());
        agent.envs(std::env::vars_os().filter(|(name, _)| name != HANDOVER));
        agent.env(SUPERVISOR, std::process::id().to_string()).env(LOGS, logs);
        agent
            .arg("agent")
            .arg(flag("state-dir", &options.state))
            .arg(format!("--interface={interface}"));
        agent.args(options.user_data.iter().map(|file| flag("user-data", file)));
        agent
    };
    supervisor.keep("agent", agent())?;

    let (mut running, mut succession) = (Services::new(), Succession::new());
    loop {
        // A list that cannot be read stops nothing that runs.
        match state.read::<Services>() {
            Ok(wanted) => follow(&mut supervisor, &mut running, wanted.unwrap_or_default()),
            Err(error) => tracing::error!("{error:#}"),
        }
        let judged =
            succession.judge_agent(&state, &supervisor).and_then(|is_restored| match is_restored {
                true => supervisor.keep("agent", agent()),
                false => succession.renew_self(&state, &supervisor),
            });
        if let Err(error) = judged {
            tracing::error!("{error:#}");
        }
        tokio::select! {
            _ = woken.recv() => {}
            () = tokio::time::sleep(LOOK_AGAIN), if succession.is_watchful() => {}
        }
    }
}

fn follow(supervisor: &mut Supervisor, running: &mut Services, wanted: Services) {
    for name in running.keys().filter(|name| !wanted.contains_key(*name)) {
        supervisor.stop(name);
    }
    running.retain(|name, service| wanted.get(name) == Some(service));
    for (name, service) in wanted {
        if let std::collections::btree_map::Entry::Vacant(slot) = running.entry(name.clone()) {
            tracing::info!(service = name, "starting");
            match supervisor.keep(&name, service.command()) {
                Ok(()) => _ = slot.insert(service),
                Err(error) => tracing::error!(service = name, "{error:#}"),
            }
        }
    }
    supervisor.disinherit();
}

/// What to do about the outside interface's address.
#[derive(Debug, PartialEq, Eq)]
enum Addressing {
    /// Someone else set it up, gateway and DNS too.
    LeaveAlone,
    /// It has the token's address already.
    Keep,
    Assign(Ipv4Net),
    Lease,
}

impl Addressing {
    fn plan(has: &[Ipv4Addr], wanted: Option<Ipv4Net>, holds_lease: bool) -> Self {
        match wanted {
            Some(wanted) if has.contains(&wanted.addr()) => Self::Keep,
            Some(wanted) if has.is_empty() => Self::Assign(wanted),
            None if has.is_empty() || holds_lease => Self::Lease,
            _ => Self::LeaveAlone,
        }
    }
}

/// Gives the outside interface's name.
async fn set_up_network(
    options: &Options,
    ticket: &Ticket,
    supervisor: &mut Supervisor,
) -> Result<String> {
    let interface = network::outside(options.interface.as_deref())?;
    let has = network::addresses(&interface).await?;
    // The mark is gone after a reboot. Until then, a lease that we took is ours to renew.
    let mark = Path::new(farside_artifacts::RUNTIME_PREFIX).join("dhcp");
    let step = Addressing::plan(&has, ticket.address, mark.exists());
    if step == Addressing::LeaveAlone {
        tracing::info!(interface, "the interface already works, and is left alone");
        return Ok(interface);
    }
    network::ip(&format!("link set {interface} up")).await?;
    match step {
        Addressing::LeaveAlone | Addressing::Keep => {}
        Addressing::Assign(address) => {
            drop(network::ip(&format!("address add {address} dev {interface}")).await?)
        }
        Addressing::Lease => {
            supervisor.keep("dhcp", network::dhcp_client(&interface)?)?;
            farside_node::write_private(mark, &interface)?;
        }
    }
    let addressed = until(|| async { network::addresses(&interface).await.ok()?.pop() });
    match tokio::time::timeout(ADDRESS_PATIENCE, addressed).await {
        Ok(address) => tracing::info!(interface, %address, "the network is up"),
        Err(_) => tracing::warn!(
            interface,
            "there is no address yet; check the cable and the DHCP server"
        ),
    }
    // Last, as a DHCP client sets its own with its lease. The site's pods must start without them.
    if let Some(gateway) = ticket.gateway
        && let Err(error) =
            network::ip(&format!("route replace default via {gateway} dev {interface}")).await
    {
        tracing::warn!("the token's gateway cannot be used: {error:#}");
    }
    if !ticket.dns.is_empty()
        && let Err(error) = network::set_dns(&interface, &ticket.dns).await
    {
        tracing::warn!("the token's DNS servers cannot be set: {error:#}");
    }
    Ok(interface)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_that_works_is_left_alone() {
        let (wanted, other): (Ipv4Net, _) =
            ("10.0.0.5/24".parse().unwrap(), Ipv4Addr::new(10, 0, 0, 9));
        for (has, address, holds_lease, expected) in [
            (vec![], Some(wanted), false, Addressing::Assign(wanted)),
            (vec![], None, false, Addressing::Lease),
            (vec![wanted.addr()], Some(wanted), false, Addressing::Keep),
            (vec![other], Some(wanted), false, Addressing::LeaveAlone),
            (vec![other], None, false, Addressing::LeaveAlone),
            (vec![other], None, true, Addressing::Lease),
        ] {
            assert_eq!(Addressing::plan(&has, address, holds_lease), expected);
        }
    }
}
