//! `farside node`: sets up the uplink interface, then keeps the agent and its services running.
//! It needs no hub, and no agent, to bring a node back after a reboot.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use farside_artifacts::child_command;
use farside_node::{Supervisor, flag, network, until};
use ipnet::Ipv4Net;
use rustix::process::{Pid, Signal, getppid, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use crate::error::describe;
use crate::self_update::{HANDOVER_ENV, SelfUpdate};
use crate::state::{AgentLink, Services, StateDir};
use crate::{Options, token_source};

/// Tells the agent whom to wake when it has changed the list of services.
const SUPERVISOR_ENV: &str = "FARSIDE_SUPERVISOR";
const LOGS_ENV: &str = "FARSIDE_LOGS";
/// It does nothing to a process that has no handler yet, as after an exec.
const WAKE_SIGNAL: Signal = Signal::WINCH;
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// Services are started even with no address, and wait for it by themselves.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(30);

/// The agent's parent, if that is `farside node`.
fn supervisor_pid() -> Option<Pid> {
    let named = std::env::var(SUPERVISOR_ENV).ok().and_then(|pid| Pid::from_raw(pid.parse().ok()?));
    getppid().filter(|parent| Some(*parent) == named)
}

pub(crate) fn wake() {
    let _ = supervisor_pid().map(|supervisor| kill_process(supervisor, WAKE_SIGNAL));
}

pub(crate) fn log_folder() -> PathBuf {
    std::env::var_os(LOGS_ENV).unwrap_or_default().into()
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

    /// Sends SIGTERM, and waits up to `grace_period` for it to exit.
    pub async fn terminate(self, name: &str, grace_period: Duration) {
        let _ = kill_process(self.pid, Signal::TERM);
        let is_gone = || find_process(name).is_none_or(|now| now.pid != self.pid);
        let _ =
            tokio::time::timeout(grace_period, until(|| async { is_gone().then_some(()) })).await;
    }

    /// The supervisor starts it again.
    pub fn kill(self) {
        let _ = kill_process(self.pid, Signal::KILL);
    }
}

pub(crate) fn find_process(name: &str) -> Option<Process> {
    let file = log_folder().join(format!("{name}.pid"));
    let pid: i32 = std::fs::read_to_string(&file).ok()?.parse().ok()?;
    // After a reboot, the id in the file may be anyone's.
    let parent = format!("PPid:\t{}", supervisor_pid()?.as_raw_pid());
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find(|line| *line == parent)?;
    let program = std::fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    let started = file.metadata().ok()?.modified().ok()?;
    Some(Process { pid: Pid::from_raw(pid)?, program, started })
}

/// Runs until dropped, which ends every service.
pub async fn supervise(options: Options, logs: &Path) -> Result<()> {
    let state = StateDir::new(&options.state);
    let _lock = state.lock("node")?;
    let mut woken = signal(SignalKind::from_raw(WAKE_SIGNAL.as_raw()))?;
    let mut supervisor = Supervisor::new(logs)?;
    let mut last_message = String::new();
    if let Ok(handover) = std::env::var(HANDOVER_ENV) {
        supervisor.inherit(&handover)?;
    }
    let interface = loop {
        match set_up_network(&options, &mut supervisor).await.map_err(describe) {
            Ok(interface) => break interface,
            Err(message) if message != last_message => {
                tracing::warn!("waiting: {message}");
                last_message = message;
            }
            Err(_) => {}
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    };

    if !state.agent().exists() {
        state.set_link(AgentLink::Current, &std::env::current_exe()?)?;
    }
    let agent = || {
        let mut agent = child_command(state.agent());
        agent.envs(std::env::vars_os().filter(|(name, _)| name != HANDOVER_ENV));
        agent.env(SUPERVISOR_ENV, std::process::id().to_string()).env(LOGS_ENV, logs);
        agent.arg("agent").arg(flag("state-dir", &options.state));
        agent.arg(format!("--interface={interface}"));
        agent.args(options.user_data.iter().map(|file| flag("user-data", file)));
        agent
    };
    supervisor.start("agent", agent())?;

    let mut running = Services::new();
    let mut self_update = SelfUpdate::new();
    loop {
        // A list that cannot be read stops nothing that runs.
        match state.read::<Services>() {
            Ok(desired) => {
                sync_services(&mut supervisor, &mut running, desired.unwrap_or_default())
            }
            Err(error) => tracing::error!("{error:#}"),
        }
        let checked = match self_update.check_agent_trial(&state, &supervisor) {
            Ok(true) => supervisor.start("agent", agent()),
            Ok(false) => self_update.exec_last_good(&state, &supervisor),
            Err(error) => Err(error),
        };
        if let Err(error) = checked {
            tracing::error!("{error:#}");
        }
        tokio::select! {
            _ = woken.recv() => {}
            () = tokio::time::sleep(POLL_INTERVAL), if self_update.needs_polling() => {}
        }
    }
}

fn sync_services(supervisor: &mut Supervisor, running: &mut Services, desired: Services) {
    for name in running.keys().filter(|name| !desired.contains_key(*name)) {
        supervisor.stop(name);
    }
    running.retain(|name, service| desired.get(name) == Some(service));
    for (name, service) in desired {
        if let std::collections::btree_map::Entry::Vacant(slot) = running.entry(name.clone()) {
            tracing::info!(service = name, "starting");
            match supervisor.start(&name, service.command()) {
                Ok(()) => _ = slot.insert(service),
                Err(error) => tracing::error!(service = name, "{error:#}"),
            }
        }
    }
    supervisor.stop_unclaimed();
}

/// What to do about the uplink interface's address.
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
    fn plan(addresses: &[Ipv4Addr], desired: Option<Ipv4Net>, holds_lease: bool) -> Self {
        match desired {
            Some(desired) if addresses.contains(&desired.addr()) => Self::Keep,
            Some(desired) if addresses.is_empty() => Self::Assign(desired),
            None if addresses.is_empty() || holds_lease => Self::Lease,
            _ => Self::LeaveAlone,
        }
    }
}

/// Gives the uplink interface's name.
async fn set_up_network(options: &Options, supervisor: &mut Supervisor) -> Result<String> {
    let enrolment = token_source::enrolment(options).await?;
    let interface = network::uplink_interface(options.interface.as_deref())?;
    let addresses = network::addresses(&interface).await?;
    // The marker is gone after a reboot. Until then, a lease that we took is ours to renew.
    let marker = Path::new(farside_artifacts::RUNTIME_PREFIX).join("dhcp");
    let step = Addressing::plan(&addresses, enrolment.address, marker.exists());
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
            supervisor.start("dhcp", network::dhcp_client(&interface)?)?;
            farside_node::write_private(marker, &interface)?;
        }
    }
    let addressed = until(|| async { network::addresses(&interface).await.ok()?.pop() });
    match tokio::time::timeout(ADDRESS_TIMEOUT, addressed).await {
        Ok(address) => tracing::info!(interface, %address, "the network is up"),
        Err(_) => tracing::warn!(
            interface,
            "there is no address yet; check the cable and the DHCP server"
        ),
    }
    // Last, as a DHCP client sets its own with its lease. The site's pods must start without them.
    if let Some(gateway) = enrolment.gateway
        && let Err(error) =
            network::ip(&format!("route replace default via {gateway} dev {interface}")).await
    {
        tracing::warn!("the token's gateway cannot be used: {error:#}");
    }
    if !enrolment.dns.is_empty()
        && let Err(error) = network::set_dns(&interface, &enrolment.dns).await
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
        let desired: Ipv4Net = "10.0.0.5/24".parse().unwrap();
        let other = Ipv4Addr::new(10, 0, 0, 9);
        for (addresses, address, holds_lease, expected) in [
            (vec![], Some(desired), false, Addressing::Assign(desired)),
            (vec![], None, false, Addressing::Lease),
            (vec![desired.addr()], Some(desired), false, Addressing::Keep),
            (vec![other], Some(desired), false, Addressing::LeaveAlone),
            (vec![other], None, false, Addressing::LeaveAlone),
            (vec![other], None, true, Addressing::Lease),
        ] {
            assert_eq!(Addressing::plan(&addresses, address, holds_lease), expected);
        }
    }
}
