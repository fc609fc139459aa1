//! The programs that `farside node` keeps running.
//!
//! A running program is left as it is, even if this agent would configure it otherwise, until the
//! planner starts the change that it belongs to.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use farside_artifacts::{Program, Programs, child_command};
use farside_node::{ControlPlane, LaunchSpec, Ports, Worker};

use super::{BLOCKED_AFTER, NodeReconciler, StageContext};
use crate::planner::{Change, ChangeKind, Phase};
use crate::state::{PreviousLaunches, Services};
use crate::supervisor::{self, Process, find_process};

const CONTROL_SERVICES: [&str; 4] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];
const NODE_SERVICES: [&str; 4] = ["containerd", "kubelet", "kube-proxy", "coredns"];

/// One with a bad flag is up for a moment after each start.
const MIN_UPTIME: Duration = Duration::from_secs(1);
/// etcd hands its leadership on, and lets its requests end, within this.
const ETCD_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(15);

/// The programs whose configuration calls for a change of this kind.
fn services_configured_by(kind: ChangeKind) -> &'static [&'static str] {
    match kind {
        ChangeKind::Etcd => &CONTROL_SERVICES[..1],
        ChangeKind::ControlPlane => &CONTROL_SERVICES[1..],
        ChangeKind::Runtime => &["containerd", "coredns"],
        ChangeKind::Kubelet | ChangeKind::KubeletPatch => &["kubelet", "kube-proxy"],
        ChangeKind::Os | ChangeKind::Pods => &[],
    }
}

/// The kubelet and kube-proxy find their helpers in the runtime's folder.
fn services_restarted_by(kind: ChangeKind) -> &'static [&'static str] {
    if kind == ChangeKind::Runtime { &NODE_SERVICES } else { services_configured_by(kind) }
}

struct Launches {
    desired: LaunchSpec,
    running: LaunchSpec,
}

impl NodeReconciler {
    /// With the programs that the upgrade state says are running.
    pub fn worker(&self) -> Result<Worker<'_>> {
        use Program::*;
        let running = self.upgrade_state()?.running;
        let mut programs = Programs::default();
        for (part, members) in [
            (&running.etcd, &[Etcd][..]),
            (&running.runtime, &Program::RUNTIME),
            (&running.control_plane, &[ApiServer, ControllerManager, Scheduler]),
            (&running.kubelet, &[Kubelet, KubeProxy]),
        ] {
            programs.add_installed(&self.state.parts().join(&part.folder), members);
        }
        Ok(Worker { programs, state: self.state.folder(), host: &self.host })
    }

    fn launch_spec(&self, name: &str, worker: &Worker) -> Result<LaunchSpec> {
        let Worker { programs, state, host } = worker;
        let is_shared = self.node_config().high_availability;
        let plane = ControlPlane { programs, state, host, ports: Ports::STANDARD, is_shared };
        match name {
            "etcd" => {
                let membership = self.state.read()?.context("it is not a member of etcd")?;
                Ok(plane.etcd(&membership)?.into())
            }
            "kube-apiserver" => Ok(plane.api_server()?.into()),
            "kube-controller-manager" => Ok(plane.controller_manager()?.into()),
            "kube-scheduler" => Ok(plane.scheduler()?.into()),
            "containerd" => {
                self.write_mirrors()?;
                let registries = &self.node_config().image_pull.registries;
                let logins = registries.iter().flat_map(|registry| &registry.logins);
                worker
                    .containerd(logins.map(|(host, login)| [&**host, &login.user, &login.password]))
            }
            "kubelet" => worker.kubelet(),
            "kube-proxy" => worker.proxy(),
            "coredns" => worker.dns(),
            _ => {
                let mut balancer = child_command(self.state.agent());
                let addresses = self.controls().filter_map(|control| control.address);
                balancer.arg("balance").args(addresses.map(|address| address.to_string()));
                Ok(balancer.into())
            }
        }
    }

    fn edit_services(&self, edit: impl FnOnce(&mut Services) -> Result<()>) -> Result<()> {
        let mut services: Services = self.state.read_or_default()?;
        edit(&mut services)?;
        self.state.write(&services).map(|()| supervisor::wake())
    }

    /// Starts those that are not running. The balancer's list and the live part of a file follow
    /// the node config at once, as does everything on a node that has never been up.
    pub fn ensure_running(&self, names: &[&str]) -> Result<()> {
        let worker = self.worker()?;
        let is_first_install = self.is_new && !self.has_passed(farside_api::site::Stage::Finish);
        self.edit_services(|services| {
            for name in names {
                let desired = self.launch_spec(name, &worker)?;
                let running = services.get(*name);
                if is_first_install
                    || *name == "balancer"
                    || running
                        .is_none_or(|running| !desired.differs_from(&desired.running(running)))
                {
                    services.insert(name.to_string(), desired.install(running)?);
                }
            }
            Ok(())
        })
    }

    /// Only those of `names` that are running.
    fn launches(&self, names: &[&str]) -> Result<BTreeMap<String, Launches>> {
        let worker = self.worker()?;
        let mut services: Services = self.state.read_or_default()?;
        services.retain(|name, _| names.contains(&name.as_str()));
        let pair = |(name, service): (String, _)| {
            let desired = self.launch_spec(&name, &worker)?;
            let running = desired.running(&service);
            Ok((name, Launches { desired, running }))
        };
        services.into_iter().map(pair).collect()
    }

    /// The kinds of change whose programs run with another configuration than this agent gives them.
    pub fn outdated_kinds(&self) -> Result<BTreeSet<ChangeKind>> {
        let all = self.launches(&[CONTROL_SERVICES, NODE_SERVICES].concat())?;
        let differs = |name: &&str| {
            all.get(*name)
                .is_some_and(|Launches { desired, running }| desired.differs_from(running))
        };
        use ChangeKind::*;
        let kinds = [Etcd, Runtime, ControlPlane, KubeletPatch, Kubelet].into_iter();
        Ok(kinds.filter(|kind| services_configured_by(*kind).iter().any(differs)).collect())
    }

    /// Call this before a change is stored as applied, so that it can be rolled back.
    pub fn save_previous_launches(&self, kind: ChangeKind) -> Result<()> {
        let launches = self.launches(services_restarted_by(kind))?.into_iter();
        let running = launches.map(|(name, launches)| (name, launches.running));
        self.state.write(&PreviousLaunches(running.collect()))
    }

    /// Restarts the programs of a change in progress: with the new launch spec, or else the
    /// previous.
    pub async fn apply_change(&self, change: &Change) -> Result<()> {
        let mut replaced = match change.phase {
            Phase::Reverting { .. } => self.state.read_or_default::<PreviousLaunches>()?.0,
            _ => BTreeMap::new(),
        };
        let launches = self.launches(services_restarted_by(change.kind))?;
        for (name, Launches { desired, running }) in launches {
            let desired = replaced.remove(&name).unwrap_or(desired);
            if name == "etcd"
                && desired != running
                && let Some(etcd) = find_process(&name)
            {
                etcd.terminate(&name, ETCD_SHUTDOWN_TIMEOUT).await;
            }
            self.edit_services(|services| {
                let service = desired.install(services.get(&name))?;
                services.insert(name, service);
                Ok(())
            })?;
        }
        self.ensure_all_running()
    }

    pub fn ensure_all_running(&self) -> Result<()> {
        let of_role: &[_] = if self.is_control() { &CONTROL_SERVICES } else { &["balancer"] };
        self.ensure_running(&[&NODE_SERVICES, of_role].concat())
    }

    /// Fails until they are gone.
    pub fn stop_control_plane(&self) -> Result<()> {
        self.edit_services(|services| {
            services.retain(|name, _| !CONTROL_SERVICES.contains(&name.as_str()));
            Ok(())
        })?;
        let is_stopped = CONTROL_SERVICES.iter().all(|name| find_process(name).is_none());
        ensure!(is_stopped, "waiting for the control plane to stop");
        Ok(())
    }

    /// The old program may still be answering, so each is checked to be the new one.
    pub fn check_services(&self) -> Result<()> {
        let services: Services = self.state.read_or_default()?;
        for (name, service) in services.iter().filter(|(name, _)| *name != "balancer") {
            let is_young =
                |found: &Process| found.started.elapsed().is_ok_and(|age| age < MIN_UPTIME);
            let is_up =
                find_process(name).is_some_and(|found| !is_young(&found) && found.runs(service));
            ensure!(is_up, "its {name} is not running; see {name}.log");
        }
        Ok(())
    }

    /// A program that is up and does not work is restarted once, well within the deadline.
    pub fn restart_if_slow(&self, ctx: &mut StageContext, names: &[&str]) {
        if ctx.since.elapsed() > BLOCKED_AFTER.min(self.release.deadline() / 2)
            && !std::mem::replace(&mut ctx.has_restarted, true)
        {
            tracing::warn!(?names, "slow to come up; starting again");
            names.iter().filter_map(|name| find_process(name)).for_each(Process::kill);
        }
    }
}
