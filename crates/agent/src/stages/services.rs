//! The programs that `farside node` keeps running, as the ledger has them.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use farside_artifacts::{Program, Programs, tied_command};
use farside_node::etcd::Membership;
use farside_node::{ControlPlane, Ports, Worker};

use super::{Node, PATIENCE, Walk};
use crate::state::Services;
use crate::supervisor;

const OF_CONTROL_NODES: [&str; 4] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];
const OF_EVERY_NODE: [&str; 4] = ["containerd", "kubelet", "kube-proxy", "coredns"];

impl Node {
    pub(super) fn programs(&self) -> Result<Programs> {
        use Program::*;
        let (running, mut programs) = (self.ledger()?.running, Programs::default());
        for (build, members) in [
            (&running.etcd, &[Etcd][..]),
            (&running.runtime, &Program::RUNTIME),
            (&running.control_plane, &[ApiServer, ControllerManager, Scheduler]),
            (&running.kubelet, &[Kubelet, KubeProxy]),
        ] {
            programs.add_installed(&self.agent.state.parts().join(&build.folder), members);
        }
        Ok(programs)
    }

    pub(super) fn worker<'a>(&'a self, programs: &'a Programs) -> Worker<'a> {
        Worker { programs, state: self.agent.state.folder(), host: &self.host }
    }

    fn command(&self, name: &str, programs: &Programs) -> Result<Command> {
        let (state, is_shared) = (self.agent.state.folder(), self.orders().high_availability);
        let (plane, worker) = (
            ControlPlane { programs, state, host: &self.host, ports: Ports::STANDARD, is_shared },
            self.worker(programs),
        );
        match name {
            "etcd" => plane
                .etcd(&self.agent.state.read::<Membership>()?.context("it is no member of etcd")?),
            "kube-apiserver" => plane.api_server(),
            "kube-controller-manager" => plane.controller_manager(),
            "kube-scheduler" => plane.scheduler(),
            "containerd" => {
                self.write_mirrors()?;
                let logins = self.orders().pulling.registries.iter().flat_map(|own| &own.logins);
                worker
                    .containerd(logins.map(|(host, own)| [host.as_str(), &own.user, &own.password]))
            }
            "kubelet" => worker.kubelet(),
            "kube-proxy" => worker.proxy(),
            "coredns" => worker.dns(),
            _ => {
                let mut balancer = tied_command(self.agent.state.agent());
                balancer
                    .arg("balance")
                    .args(self.controls().filter_map(|control| Some(control.address?.to_string())));
                Ok(balancer)
            }
        }
    }

    fn edit_services(&self, edit: impl FnOnce(&mut Services) -> Result<()>) -> Result<()> {
        let mut services: Services = self.agent.state.read()?.unwrap_or_default();
        edit(&mut services)?;
        self.agent.state.write(&services).map(|()| supervisor::wake())
    }

    /// One that is unchanged is not restarted.
    pub(super) fn keep_running(&self, names: &[&str]) -> Result<()> {
        let programs = self.programs()?;
        self.edit_services(|services| {
            names.iter().try_for_each(|name| {
                self.command(name, &programs)
                    .map(|command| drop(services.insert(name.to_string(), (&command).into())))
            })
        })
    }

    pub(super) fn run_services(&self) -> Result<()> {
        self.keep_running(
            &[
                &OF_EVERY_NODE[..],
                if self.is_control() { &OF_CONTROL_NODES } else { &["balancer"] },
            ]
            .concat(),
        )
    }

    /// Fails until they are gone.
    pub(super) fn stop_control_plane(&self) -> Result<()> {
        self.edit_services(|services| {
            services.retain(|name, _| !OF_CONTROL_NODES.contains(&name.as_str()));
            Ok(())
        })?;
        ensure!(
            OF_CONTROL_NODES.iter().all(|name| supervisor::process(name).is_none()),
            "waiting for the control plane to stop"
        );
        Ok(())
    }

    /// The old program may still be answering, so each is checked to be the new one.
    pub(super) fn check_services(&self) -> Result<()> {
        let services: Services = self.agent.state.read()?.unwrap_or_default();
        for (name, service) in services.iter().filter(|(name, _)| *name != "balancer") {
            let running = supervisor::process(name).map(|process| process.program);
            ensure!(
                running == service.program().canonicalize().ok() && running.is_some(),
                "its {name} is not running; see {name}.log"
            );
        }
        Ok(())
    }

    /// A program that is up and does not work gets one new start, well within the deadline.
    pub(super) fn restart_if_slow(&self, walk: &mut Walk, names: &[&str]) {
        if walk.since.elapsed() > PATIENCE.min(self.release.deadline() / 2)
            && !std::mem::replace(&mut walk.has_restarted, true)
        {
            tracing::warn!(?names, "slow to come up; starting again");
            names
                .iter()
                .filter_map(|name| supervisor::process(name))
                .for_each(supervisor::Process::kill);
        }
    }
}
