//! The stages that concern this machine alone.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use farside_api::release::File;
use farside_node::{Worker, network, os, write_private};

use super::{Failed, Hopeless, Node, Walk};
use crate::state::{Installed, Link, Trial};

/// A trial that ends with no tunnel may have met an outage of the hub.
const AGENT_TRIALS: u8 = 3;

/// Fills in each `${name}`. `$${` stands for `${`.
fn fill(text: &str, variables: &BTreeMap<String, String>) -> Result<String, String> {
    let (mut filled, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            filled = filled + before + "${";
            rest = after;
            continue;
        }
        let (name, after) =
            after.split_once('}').ok_or("a ${ has no }; write $${ to keep it as it is")?;
        let value = variables.get(name).ok_or_else(|| {
            format!("it needs the variable {name}; set that in the Site's spec.variables")
        })?;
        filled = filled + before + value;
        rest = after;
    }
    Ok(filled + rest)
}

impl Node {
    /// The new agent is on trial until it has a tunnel. `farside node` ends a trial that fails.
    pub(super) async fn replace_agent(&self, walk: &mut Walk) -> Result<()> {
        let file =
            self.release.agent_file().ok_or_else(|| Hopeless("the Release has no agent".into()))?;
        let (state, wanted) = (&self.agent.state, self.agent.state.blobs().path(&file.digest));
        let (is_wanted, has_tunnel) = (
            Some(&file.digest) == self.agent.digest.as_ref(),
            self.agent.tunnel.borrow().is_some(),
        );
        if is_wanted && state.link(Link::Proven).as_ref() == Some(&wanted) {
            return Ok(());
        }
        ensure!(has_tunnel, "waiting for a tunnel to the hub, by which an agent is judged");
        if is_wanted {
            state.set_link(Link::Proven, &wanted)?;
            crate::supervisor::wake();
            return Ok(());
        }
        let mut trial =
            state.read::<Trial>()?.filter(|trial| trial.goal == self.goal.id()).unwrap_or_default();
        if let Some(cause) = trial
            .crash
            .take()
            .or((trial.silences >= AGENT_TRIALS).then(|| "it never opened a tunnel".into()))
        {
            return Err(Failed(format!(
                "the new agent did not come up, and the old one is back: {cause}"
            ))
            .into());
        }
        self.lock_for_older_agent(walk).await?;
        state.write(&Trial { goal: self.goal.id(), ..trial })?;
        state.set_link(Link::Proven, &std::env::current_exe()?)?;
        state.set_link(Link::Agent, &wanted)?;
        crate::supervisor::wake();
        walk.is_replaced = true;
        Ok(())
    }

    /// For a Release that names an OS, and does not bring it.
    pub(super) fn check_operating_system(&self) -> Result<()> {
        let (Some(wanted), running) = (&self.release.os, os::version()) else { return Ok(()) };
        ensure!(
            running == wanted.version,
            Hopeless(format!(
                "the Release needs the OS {}, and this node runs {running}; install that OS on it",
                wanted.version
            ))
        );
        Ok(())
    }

    /// Each file's path, and its text for this node.
    pub(super) fn bootstrap_files(&self, files: &[File]) -> Result<Vec<(PathBuf, String)>> {
        let mut variables = self.orders().variables.clone();
        variables.extend(
            [
                ("site.name", self.site.name.clone()),
                ("node.name", self.host.name.clone()),
                ("node.address", self.host.address.to_string()),
                ("node.podSubnet", Worker::pod_subnet(self.me.subnet)),
            ]
            .map(|(name, value)| (name.into(), value)),
        );
        let filled = |file: &File| {
            let text = std::fs::read_to_string(self.agent.state.blobs().path(&file.digest))
                .with_context(|| file.name.clone())?;
            Ok((
                file.name.clone().into(),
                fill(&text, &variables).map_err(|why| Hopeless(format!("{}: {why}", file.name)))?,
            ))
        };
        files.iter().map(filled).collect()
    }

    pub(super) fn install_bootstrap_files(&self) -> Result<()> {
        let mut installed: Installed = self.agent.state.read()?.unwrap_or_default();
        for dropped in installed
            .bootstrap
            .iter()
            .filter(|old| !self.release.bootstrap.iter().any(|new| new.name == old.name))
        {
            let _ = std::fs::remove_file(&dropped.name);
        }
        installed.bootstrap = self.release.bootstrap.clone();
        self.agent.state.write(&installed)?;
        self.write_bootstrap_files()
    }

    pub(super) fn write_bootstrap_files(&self) -> Result<()> {
        let installed: Installed = self.agent.state.read()?.unwrap_or_default();
        self.bootstrap_files(&installed.bootstrap)?
            .into_iter()
            .try_for_each(|(path, text)| write_private(path, text).map(drop))
    }

    pub(super) async fn set_up_pod_network(&self) -> Result<()> {
        let (interface, programs) = (self.interface().await?, self.programs()?);
        self.worker(&programs).set_up_network(&interface, self.me.subnet).await?;
        for (other, address) in self.peers().filter_map(|other| Some((other, other.address?))) {
            match Worker::route_to(other.subnet, address).await {
                // The node that is on another subnet than the first is the one to stop.
                Err(error) if self.controls().next() != Some(other) => {
                    tracing::warn!(node = other.name, "{error:#}")
                }
                routed => routed?,
            }
        }
        self.agent.has_network.store(true, std::sync::atomic::Ordering::Relaxed);
        Ok(())
    }

    /// The outside interface, which must still have the address that the site knows this node by.
    pub(super) async fn interface(&self) -> Result<String> {
        let interface = network::outside(self.agent.options.interface.as_deref())?;
        let (has, address) = (
            network::addresses(&interface).await.context("cannot read its address")?,
            self.host.address,
        );
        ensure!(
            has.contains(&address),
            "{interface} no longer has the address {address}; give that back, or remove the node and enrol it anew"
        );
        Ok(interface)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_filled_in_once_or_named() {
        let variables = BTreeMap::from([("a".into(), "${b}".into())]);
        assert_eq!(fill("$a ${a} $${a} ${a}", &variables).unwrap(), "$a ${b} ${a} ${b}");
        assert!(fill("${b}", &variables).unwrap_err().contains("the variable b"));
        assert!(fill("${a", &variables).is_err());
    }
}
