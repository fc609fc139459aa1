//! The stages that concern this machine alone.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use farside_api::permanent;
use farside_api::release::File;
use farside_node::{Worker, os, write_private};

use super::{NodeReconciler, StageContext};
use crate::error::ReleaseFailed;
use crate::state::{AgentLink, AgentTrial, InstalledFiles};

/// A trial that ends with no tunnel may have met an outage of the hub.
const AGENT_TRIALS: u8 = 3;

/// Substitutes each `${name}`. `$${` stands for `${`.
fn substitute(text: &str, variables: &BTreeMap<String, String>) -> farside_api::Result<String> {
    let mut rendered = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            rendered = rendered + before + "${";
            rest = after;
            continue;
        }
        let unclosed = || permanent!("a ${{ has no }}; write $${{ to keep it as it is");
        let (name, after) = after.split_once('}').ok_or_else(unclosed)?;
        let value = variables.get(name).ok_or_else(|| {
            permanent!("it needs the variable {name}; set that in the Site's spec.variables")
        })?;
        rendered = rendered + before + value;
        rest = after;
    }
    Ok(rendered + rest)
}

impl NodeReconciler {
    /// The new agent is on trial until it has a tunnel. `farside node` ends a trial that fails.
    pub async fn replace_agent(&self, ctx: &mut StageContext) -> Result<()> {
        let file =
            self.release.agent_file().ok_or_else(|| permanent!("the Release has no agent"))?;
        let state = &self.state;
        let desired = self.blob_path(file);
        let is_current = Some(&file.digest) == self.agent.digest.as_ref();
        let has_tunnel = self.agent.tunnel.borrow().is_some();
        if is_current && state.link(AgentLink::LastGood).as_ref() == Some(&desired) {
            return Ok(());
        }
        ensure!(has_tunnel, "waiting for a tunnel to the hub, which shows that an agent works");
        if is_current {
            state.set_link(AgentLink::LastGood, &desired)?;
            crate::supervisor::wake();
            return Ok(());
        }
        let trial = state.read::<AgentTrial>()?.filter(|trial| trial.attempt == self.desired.id());
        let mut trial = trial.unwrap_or_default();
        let silent = (trial.silences >= AGENT_TRIALS).then(|| "it never opened a tunnel".into());
        if let Some(cause) = trial.crash.take().or(silent) {
            let message =
                format!("the new agent did not come up, and the old one is back: {cause}");
            bail!(ReleaseFailed(message));
        }
        self.lock_for_older_agent(ctx).await?;
        state.write(&AgentTrial { attempt: self.desired.id(), ..trial })?;
        state.set_link(AgentLink::LastGood, &std::env::current_exe()?)?;
        state.set_link(AgentLink::Current, &desired)?;
        crate::supervisor::wake();
        ctx.is_agent_replaced = true;
        Ok(())
    }

    /// For a Release that names an OS, and does not bring it.
    pub fn check_operating_system(&self) -> Result<()> {
        let Some(desired) = self.release.os.as_ref().map(|os| &os.version) else { return Ok(()) };
        let running = os::version();
        let message = format!("the Release needs the OS {desired}, and this node runs {running}");
        ensure!(running == *desired, permanent!("{message}; install that OS on it"));
        Ok(())
    }

    /// Each file's path, and its text for this node.
    pub fn bootstrap_files(&self, files: &[File]) -> Result<Vec<(PathBuf, String)>> {
        let mut variables = self.node_config().variables.clone();
        let built_in = [
            ("site.name", self.site.name.clone()),
            ("node.name", self.host.name.clone()),
            ("node.address", self.host.address.to_string()),
            ("node.podSubnet", Worker::pod_subnet(self.me.subnet)),
        ];
        variables.extend(built_in.map(|(name, value)| (name.into(), value)));
        let render = |file: &File| {
            let text =
                std::fs::read_to_string(self.blob_path(file)).with_context(|| file.name.clone())?;
            let text = substitute(&text, &variables).map_err(|error| error.context(&file.name))?;
            Ok((file.name.clone().into(), text))
        };
        files.iter().map(render).collect()
    }

    pub fn install_bootstrap_files(&self) -> Result<()> {
        let mut installed: InstalledFiles = self.state.read_or_default()?;
        let is_kept = |old: &File| self.release.bootstrap.iter().any(|new| new.name == old.name);
        for dropped in installed.bootstrap.iter().filter(|old| !is_kept(old)) {
            let _ = std::fs::remove_file(&dropped.name);
        }
        installed.bootstrap = self.release.bootstrap.clone();
        self.state.write(&installed)?;
        self.write_bootstrap_files()
    }

    pub fn write_bootstrap_files(&self) -> Result<()> {
        let installed: InstalledFiles = self.state.read_or_default()?;
        let files = self.bootstrap_files(&installed.bootstrap)?;
        files.into_iter().try_for_each(|(path, text)| write_private(path, text).map(drop))
    }

    pub async fn set_up_pod_network(&self) -> Result<()> {
        let interface = self.check_interface().await?;
        self.worker()?.set_up_network(&interface, self.me.subnet).await?;
        for (peer, address) in self.peers().filter_map(|peer| Some((peer, peer.address?))) {
            match Worker::add_pod_route(peer.subnet, address).await {
                // Only a node that is on another subnet than the first control node fails here.
                Err(error) if self.controls().next() != Some(peer) => {
                    tracing::warn!(node = peer.name, "{error:#}")
                }
                routed => routed?,
            }
        }
        self.agent.has_network.store(true, std::sync::atomic::Ordering::Relaxed);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_filled_in_once_or_named() {
        let variables = BTreeMap::from([("a".into(), "${b}".into())]);
        assert_eq!(substitute("$a ${a} $${a} ${a}", &variables).unwrap(), "$a ${b} ${a} ${b}");
        assert!(substitute("${b}", &variables).unwrap_err().message().contains("the variable b"));
        assert!(substitute("${a", &variables).is_err());
    }
}
