//! `farside node`: sets up the outside interface, then keeps the agent and its services running.
//! It needs no hub, and no agent, to bring a node back after a reboot.

use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use farside_artifacts::tied_command;
use farside_link::token::Ticket;
use farside_node::{Supervisor, flag, network, until};
use ipnet::Ipv4Net;
use rustix::process::{Pid, Signal, getppid, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use crate::state::{Services, State};
use crate::{Options, token_source};

/// Tells the agent whom to wake when it has changed the list of services.
const SUPERVISOR: &str = "FARSIDE_SUPERVISOR";
const LOOK_AGAIN: Duration = Duration::from_secs(2);
/// Services are started even with no address, and wait for it by themselves.
const ADDRESS_PATIENCE: Duration = Duration::from_secs(30);

/// Called by the agent.
pub(crate) fn wake() {
    let named = std::env::var(SUPERVISOR).ok().and_then(|pid| Pid::from_raw(pid.parse().ok()?));
    if let Some(parent) = getppid().filter(|parent| Some(*parent) == named) {
        let _ = kill_process(parent, Signal::HUP);
    }
}

/// Runs until dropped, which ends every service.
pub async fn supervise(options: Options, logs: &Path) -> Result<()> {
    let state = State::at(&options.state);
    let (_lock, mut woken) = (state.lock("node")?, signal(SignalKind::hangup())?);
    let (mut supervisor, mut complaint) = (Supervisor::new(logs)?, String::new());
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
        state.set_agent(&std::env::current_exe()?)?;
    }
    let mut agent = tied_command(state.agent());
    agent.envs(std::env::vars_os()).env(SUPERVISOR, std::process::id().to_string());
    agent
        .arg("agent")
        .arg(flag("state-dir", &options.state))
        .arg(format!("--interface={interface}"));
    agent.args(options.user_data.iter().map(|file| flag("user-data", file)));
    supervisor.keep("agent", agent)?;

    let mut running = Services::new();
    loop {
        // A list that cannot be read stops nothing that runs.
        match state.read::<Services>() {
            Ok(wanted) => follow(&mut supervisor, &mut running, wanted.unwrap_or_default()),
            Err(error) => tracing::error!("{error:#}"),
        }
        woken.recv().await;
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
