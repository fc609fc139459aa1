//! The programs that `farside node` keeps running.
//!
//! A program that runs is left as it is, whatever this agent would start it with, until the planner
//! orders the change that it belongs to.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use farside_artifacts::{Program, Programs, tied_command};
use farside_node::Launch;
use farside_node::etcd::Membership;
use farside_node::{ControlPlane, Ports, Worker};

use super::{Node, PATIENCE, Walk};
use crate::planner::{Change, Kind, Phase};
use crate::state::Replaced;
use crate::state::Services;
use crate::supervisor;

const OF_CONTROL_NODES: [&str; 4] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];
const OF_EVERY_NODE: [&str; 4] = ["containerd", "kubelet", "kube-proxy", "coredns"];

/// One with a bad flag is up for a moment after each start.
const STEADY: Duration = Duration::from_secs(1);
/// etcd hands its leadership on, and lets its requests end, within this.
const ETCD_SHUTDOWN: Duration = Duration::from_secs(15);

/// The programs whose configuration calls for a change of this kind.
fn programs_of(kind: Kind) -> &'static [&'static str] {
    match kind {
        Kind::Etcd => &OF_CONTROL_NODES[..1],
        Kind::ControlPlane => &OF_CONTROL_NODES[1..],
        Kind::Runtime => &["containerd", "coredns"],
        Kind::Kubelet | Kind::KubeletPatch => &["kubelet", "kube-proxy"],
        Kind::Os | Kind::Pods => &[],
    }
}

/// The kubelet and kube-proxy find their helpers in the runtime's folder.
fn restarted_by(kind: Kind) -> &'static [&'static str] {
    if kind == Kind::Runtime { &OF_EVERY_NODE } else { programs_of(kind) }
}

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

    fn launch(&self, name: &str, programs: &Programs) -> Result<Launch> {
        let state = self.agent.state.folder();
        let plane = ControlPlane {
            programs,
            state,
            host: &self.host,
            ports: Ports::STANDARD,
            is_shared: self.orders().high_availability,
        };
        let worker = self.worker(programs);
        match name {
            "etcd" => Ok(plane
                .etcd(&self.agent.state.read::<Membership>()?.context("it is no member of etcd")?)?
                .into()),
            "kube-apiserver" => Ok(plane.api_server()?.into()),
            "kube-controller-manager" => Ok(plane.controller_manager()?.into()),
            "kube-scheduler" => Ok(plane.scheduler()?.into()),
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
                Ok(balancer.into())
            }
        }
    }

    fn edit_services(&self, edit: impl FnOnce(&mut Services) -> Result<()>) -> Result<()> {
        let mut services: Services = self.agent.state.read()?.unwrap_or_default();
        edit(&mut services)?;
        self.agent.state.write(&services).map(|()| supervisor::wake())
    }

    /// Starts those that do not run. The balancer's list and the live part of a file follow the orders
    /// at once, as does all of a node that has never been up.
    pub(super) fn keep_running(&self, names: &[&str]) -> Result<()> {
        let programs = self.programs()?;
        let is_free = self.is_new && !self.has_passed(farside_api::site::Stage::Finish);
        self.edit_services(|services| {
            for name in names {
                let wanted = self.launch(name, &programs)?;
                let running = services.get(*name);
                if is_free
                    || *name == "balancer"
                    || running.is_none_or(|running| !wanted.differs_from(&wanted.running(running)))
                {
                    services.insert(name.to_string(), wanted.install(running)?);
                }
            }
            Ok(())
        })
    }

    /// Of those that run, what each is to be started with, and what it was.
    fn launches(&self, names: &[&str]) -> Result<BTreeMap<String, [Launch; 2]>> {
        let programs = self.programs()?;
        let mut services: Services = self.agent.state.read()?.unwrap_or_default();
        services.retain(|name, _| names.contains(&name.as_str()));
        let pair = |(name, service): (String, _)| {
            let wanted = self.launch(&name, &programs)?;
            let running = wanted.running(&service);
            Ok((name, [wanted, running]))
        };
        services.into_iter().map(pair).collect()
    }

    /// The kinds of change whose programs run with another configuration than this agent gives them.
    pub(super) fn outdated(&self) -> Result<BTreeSet<Kind>> {
        let all = self.launches(&[OF_CONTROL_NODES, OF_EVERY_NODE].concat())?;
        let differs = |name: &&str| {
            all.get(*name).is_some_and(|[wanted, running]| wanted.differs_from(running))
        };
        let kinds =
            [Kind::Etcd, Kind::Runtime, Kind::ControlPlane, Kind::KubeletPatch, Kind::Kubelet];
        Ok(kinds.into_iter().filter(|kind| programs_of(*kind).iter().any(differs)).collect())
    }

    /// Comes before a change is stored as applied.
    pub(super) fn save_way_back(&self, kind: Kind) -> Result<()> {
        let running = self
            .launches(restarted_by(kind))?
            .into_iter()
            .map(|(name, [_, running])| (name, running));
        self.agent.state.write(&Replaced(running.collect()))
    }

    /// Restarts the programs of a change that is under way: as they are to be, or as they were.
    pub(super) async fn apply_change(&self, change: &Change) -> Result<()> {
        let mut replaced = match change.phase {
            Phase::Reverting { .. } => self.agent.state.read::<Replaced>()?.unwrap_or_default().0,
            _ => BTreeMap::new(),
        };
        for (name, [wanted, running]) in self.launches(restarted_by(change.kind))? {
            let wanted = replaced.remove(&name).unwrap_or(wanted);
            if name == "etcd"
                && wanted != running
                && let Some(etcd) = supervisor::process(&name)
            {
                etcd.terminate(&name, ETCD_SHUTDOWN).await;
            }
            self.edit_services(|services| {
                let service = wanted.install(services.get(&name))?;
                services.insert(name, service);
                Ok(())
            })?;
        }
        self.run_services()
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
            let is_steady = |process: &supervisor::Process| {
                !process.started.elapsed().is_ok_and(|age| age < STEADY)
            };
            ensure!(
                supervisor::process(name)
                    .filter(is_steady)
                    .is_some_and(|process| process.runs(service)),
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
