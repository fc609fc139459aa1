//! `farside node`: sets up the outside interface, then keeps the agent and its services running.
//! It needs no hub, and no agent, to bring a node back after a reboot.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use farside_artifacts::tied_command;
use farside_link::token::Ticket;
use farside_node::{Supervisor, flag, network, until};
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
        if !running.contains_key(&name) {
            tracing::info!(service = name, "starting");
            match supervisor.keep(&name, service.command()) {
                Ok(()) => drop(running.insert(name, service)),
                Err(error) => tracing::error!(service = name, "{error:#}"),
            }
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
    let is_ours = ticket.address.map_or(mark.exists(), |address| has.contains(&address.addr()));
    if !has.is_empty() && !is_ours {
        tracing::info!(interface, "the interface already works, and is left alone");
        return Ok(interface);
    }
    network::ip(&format!("link set {interface} up")).await?;
    match ticket.address {
        Some(_) if is_ours => {}
        Some(address) => {
            drop(network::ip(&format!("address add {address} dev {interface}")).await?)
        }
        None => {
            supervisor.keep("dhcp", network::dhcp_client(&interface)?)?;
            farside_node::write_private(mark, &interface)?;
        }
    }
    if let Some(gateway) = ticket.gateway {
        let route =
            network::ip(&format!("route replace default via {gateway} dev {interface}")).await;
        route.context("the token's gateway cannot be used")?;
    }
    let addressed = until(|| async { network::addresses(&interface).await.ok()?.pop() });
    match tokio::time::timeout(ADDRESS_PATIENCE, addressed).await {
        Ok(address) => tracing::info!(interface, %address, "the network is up"),
        Err(_) => tracing::warn!(
            interface,
            "there is no address yet; check the cable and the DHCP server"
        ),
    }
    // Last, as a DHCP client writes its own servers when it gets its lease.
    if !ticket.dns.is_empty() {
        network::set_dns(&interface, &ticket.dns).await?;
    }
    Ok(interface)
}
