//! The stages that concern this machine alone.

use anyhow::{Context, Result, ensure};
use farside_api::release::Part;
use farside_artifacts::Program;
use farside_node::{Worker, network};

use super::{Hopeless, Node, Walk};

/// A worker has no use for these, so it does not fetch them.
const CONTROL_PROGRAMS: [Program; 3] =
    [Program::ApiServer, Program::ControllerManager, Program::Scheduler];

impl Node {
    /// Fetches a part of the Release, and notes where its programs are.
    pub(super) async fn install(
        &self,
        walk: &mut Walk,
        name: &str,
        part: &Part,
        programs: &[Program],
    ) -> Result<()> {
        let is_needless = |name: &str| {
            !self.is_control()
                && CONTROL_PROGRAMS.iter().any(|program| name == format!("bin/{}", program.name()))
        };
        let files: Vec<_> = part.files.iter().filter(|file| !is_needless(&file.name)).collect();
        walk.programs.add_installed(&self.agent.install(&self.site, name, &files).await?, programs);
        Ok(())
    }

    pub(super) fn worker<'a>(&'a self, walk: &'a Walk) -> Worker<'a> {
        Worker { programs: &walk.programs, state: self.agent.state.folder(), host: &self.host }
    }

    pub(super) async fn replace_agent(&self, walk: &mut Walk) -> Result<()> {
        let file =
            self.release.agent_file().ok_or_else(|| Hopeless("the Release has no agent".into()))?;
        if Some(&file.digest) != self.agent.digest.as_ref() {
            self.agent.state.set_agent(&self.agent.fetch(&self.site, file).await?)?;
            walk.is_replaced = true;
        }
        Ok(())
    }

    pub(super) fn check_operating_system(&self) -> Result<()> {
        let Some(wanted) = &self.release.os else { return Ok(()) };
        let facts = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
        let fact =
            |key| facts.lines().find_map(|line| Some(line.strip_prefix(key)?.trim_matches('"')));
        let running = fact("IMAGE_VERSION=").or(fact("VERSION_ID=")).unwrap_or("unknown");
        if running != wanted.version {
            let message = format!(
                "the Release needs the OS {}, and this node runs {running}; install that OS on it",
                wanted.version
            );
            return Err(Hopeless(message).into());
        }
        Ok(())
    }

    pub(super) async fn set_up_pod_network(&self, walk: &mut Walk) -> Result<()> {
        self.install(walk, "runtime", &self.release.runtime, &Program::RUNTIME).await?;
        let interface = self.interface().await?;
        let others = self
            .ordered
            .orders
            .nodes
            .iter()
            .filter(|other| !other.removed && other.key_id != self.me.key_id);
        self.worker(walk).set_up_network(&interface, self.me.subnet).await?;
        for (other, address) in others.filter_map(|other| Some((other, other.address?))) {
            match Worker::route_to(other.subnet, address).await {
                // The node that is on another subnet than the first is the one to stop.
                Err(error) if self.controls().next() != Some(other) => {
                    tracing::warn!(node = other.name, "{error:#}")
                }
                routed => routed?,
            }
        }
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
