//! What `farside site upgrade` and `rollback` would do at a site, and whether that is safe.

use anyhow::{Context, Result, bail, ensure};
use farside_api::Object;
use farside_api::release::ReleaseSpec;
use farside_api::site::{Mode, Role, SiteSpec, SiteStatus, Stage};
use farside_api::upgrade::{Versions, minor, path};

use crate::RegisteredNode;

/// A managed site, with its nodes and the hub's Releases.
pub struct UpgradePlanner {
    pub site: Object,
    /// With the Release that is in effect, whether pinned or assigned.
    pub spec: SiteSpec,
    pub status: SiteStatus,
    nodes: Vec<RegisteredNode>,
    releases: Vec<(String, ReleaseSpec)>,
}

/// One thing that a node would do.
pub struct UpgradeStep {
    pub node: String,
    pub stage: Stage,
    pub description: String,
}

struct RunningNode {
    name: String,
    role: Role,
    versions: Versions,
}

impl UpgradePlanner {
    pub fn new(site: Object, nodes: Vec<RegisteredNode>, releases: &[Object]) -> Result<Self> {
        let spec = SiteSpec::effective(&site)?;
        let status = site.status()?;
        let mode = spec.mode;
        let name = site.name();
        ensure!(mode == Mode::Managed, "{name} is {mode}, so whoever runs its cluster upgrades it");
        let decode = |release: &Object| Some((release.name().into(), release.spec().ok()?));
        let releases = releases.iter().filter_map(decode).collect();
        Ok(Self { site, spec, status, nodes, releases })
    }

    pub fn release(&self, name: &str) -> Result<&ReleaseSpec> {
        let found = self.releases.iter().find(|(other, _)| other == name);
        found.map(|(_, release)| release).with_context(|| {
            format!("there is no Release {name:?}; `kubectl get releases.farside.dev` lists them")
        })
    }

    fn current_release(&self) -> Option<&ReleaseSpec> {
        self.release(self.status.release.as_ref()?).ok()
    }

    fn running_nodes(&self) -> Vec<RunningNode> {
        let running = |node: &RegisteredNode| {
            let status = node.status.clone();
            Some(RunningNode { name: status.node?, role: status.role?, versions: status.versions? })
        };
        self.nodes.iter().filter(|node| !node.spec.revoked).filter_map(running).collect()
    }

    /// The Releases to pass through, `to` included. Fails if the nodes would refuse the first.
    pub fn path_to<'a>(&'a self, to: &'a str) -> Result<Vec<&'a str>> {
        let target = self.release(to)?;
        let Some(current) = self.current_release() else { return Ok(vec![to]) };
        let [trusted_key, key] = [current, target]
            .map(|release| release.signature.as_ref().map(|signature| &signature.public_key));
        ensure!(
            key == trusted_key,
            "{to} is signed by another key than the one that the site's nodes trust"
        );
        let path = path(current, (to, target), &self.releases)?;
        for RunningNode { name, versions, .. } in self.running_nodes() {
            if let Some(why) = versions.upgrade_blocker(self.release(path[0])?) {
                bail!("{name}: {why}. Send a newer Release that fixes it");
            }
        }
        Ok(path)
    }

    /// Nodes refuse an older Release that they never ran, unless it comes with a signed permit.
    pub fn needs_permit(&self, to: &str) -> Result<bool> {
        let serial = self.release(to)?.serial;
        let has_run = [self.status.release.as_deref(), self.status.previous_release.as_deref()]
            .contains(&Some(to));
        Ok(!has_run && self.current_release().is_some_and(|current| serial < current.serial))
    }

    /// The last good Release, if it is safe to go back to it.
    pub fn rollback_target(&self) -> Result<&str> {
        let status = &self.status;
        let (abandoned, good) = match &status.upgrade {
            Some(upgrade) if Some(&upgrade.release) != status.release.as_ref() => {
                (Some(&upgrade.release), &status.release)
            }
            _ if self.spec.release != status.release => (None, &status.release),
            _ => (status.release.as_ref(), &status.previous_release),
        };
        let good = good
            .as_ref()
            .with_context(|| format!("{} has no earlier good Release", self.site.name()))?;
        let refusal = format!("it is not safe to go back to {good}");
        self.path_to(good).context(refusal.clone())?;
        let mut progress = self.nodes.iter().filter_map(|node| node.status.progress.as_ref());
        let has_migrated = status.upgrade.is_none()
            || progress
                .any(|node| Some(&node.release) == abandoned && node.has_passed(Stage::Workloads));
        let known = &self.release(good)?.migrations;
        let migrated = abandoned.filter(|_| has_migrated).and_then(|name| self.release(name).ok());
        for migration in migrated.iter().flat_map(|release| &release.migrations) {
            let name = &migration.name;
            ensure!(
                known.iter().any(|known| known.name == *name),
                "{refusal}: the migration {name} may have changed stored data; `farside site upgrade --to {good}` goes back all the same"
            );
        }
        Ok(good)
    }

    /// The nodes' steps to each Release of a path.
    pub fn dry_run(&self, path: &[&str]) -> Result<Vec<Vec<UpgradeStep>>> {
        let mut nodes = self.running_nodes();
        let mut from = self.current_release();
        let mut plans = Vec::new();
        for name in path {
            let to = self.release(name)?;
            let drains = nodes.len() > 1;
            plans.push(nodes.iter().flat_map(|node| self.steps(node, from, to, drains)).collect());
            for RunningNode { versions, .. } in &mut nodes {
                versions.os = to.os.as_ref().map_or(&versions.os, |os| &os.version).clone();
                versions.kubelet = to.kubernetes.version.clone();
                versions.control_plane.iter_mut().for_each(|api| api.clone_from(&versions.kubelet));
            }
            from = Some(to);
        }
        Ok(plans)
    }

    fn steps(
        &self,
        node: &RunningNode,
        from: Option<&ReleaseSpec>,
        to: &ReleaseSpec,
        drains: bool,
    ) -> Vec<UpgradeStep> {
        macro_rules! changes {
            ($part:ident) => {
                from.is_none_or(|from| from.$part != to.$part)
            };
        }
        let mut steps = Vec::new();
        let mut add = |stage, description: &str| {
            let description = description.into();
            steps.push(UpgradeStep { node: node.name.clone(), stage, description })
        };
        let Versions { os: running_os, kubelet, control_plane, .. } = &node.versions;
        let is_control = node.role == Role::Control;
        let drain = if drains { "drain, " } else { "" };
        let kubernetes = &to.kubernetes.version;
        let is_patch = minor(kubelet) == minor(kubernetes);
        if changes!(agent) {
            add(Stage::Agent, &format!("replace the agent with {}, on trial", to.agent.version));
        }
        if let Some(os) = to.os.as_ref().filter(|os| os.version != *running_os) {
            let version = &os.version;
            let step = match os.driver {
                Some(_) => format!("stage {version}, {drain}reboot from {running_os}, confirm"),
                None => format!(
                    "block: it runs {running_os}, and the Release needs {version} and does not bring it"
                ),
            };
            add(Stage::OperatingSystem, &step);
        }
        if is_control && changes!(etcd) {
            add(Stage::Etcd, &format!("take a snapshot, restart as {}", to.etcd.version));
        }
        if changes!(bootstrap) {
            add(Stage::DataPlane, "write the bootstrap files");
        }
        if changes!(runtime) {
            add(Stage::Kubelet, &format!("restart the runtime as {}", to.runtime.version));
        }
        if is_patch && (changes!(kubernetes) || kubelet != kubernetes) {
            add(Stage::Kubelet, &format!("restart the kubelet as {kubernetes}"));
        }
        if is_control && (changes!(kubernetes) || control_plane.as_ref() != Some(kubernetes)) {
            add(Stage::Kubernetes, &format!("restart the control plane as {kubernetes}"));
        }
        if !is_patch {
            let step =
                format!("after every API server, {drain}restart the kubelet as {kubernetes}");
            add(Stage::Kubernetes, &step);
        }
        if is_control && self.spec.cloud_provider.is_some() {
            add(Stage::CloudProvider, "if it leads: check the credential, apply the integration");
        }
        if changes!(images) {
            add(Stage::Workloads, "load the images");
        }
        if is_control && changes!(manifests) {
            let by_node = if self.spec.drain { ", DaemonSets node by node" } else { "" };
            add(Stage::Workloads, &format!("if it leads: apply and prune the manifests{by_node}"));
        }
        if is_control && (changes!(storage) || changes!(migrations)) {
            add(Stage::Storage, "if it leads: apply the settings, run new migrations");
        }
        if is_control && changes!(ongoing) {
            add(Stage::Finish, "if it leads: apply the ongoing objects");
        }
        steps
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn going_back_needs_a_permit_or_an_earlier_run_and_no_new_migration() {
        let part = json!({"version": "1.34.0", "files": []});
        let job = json!({"name": "split", "digest": farside_api::Digest::sha256(b""), "size": 0});
        let releases = [1, 2, 3].map(|serial| {
            let spec = json!({"serial": serial, "agent": part, "etcd": part, "kubernetes": part, "runtime": part, "migrations": vec![&job; serial / 3]});
            Object::from_value(json!({"metadata": {"name": format!("r{serial}")}, "spec": spec})).unwrap()
        });
        for (current, previous, r1_needs_permit, target) in
            [("r2", "r1", false, Some("r1")), ("r3", "r2", true, None)]
        {
            let site = json!({"status": {"release": current, "previousRelease": previous}});
            let site = Object::from_value(site).unwrap();
            let planner = UpgradePlanner::new(site, Vec::new(), &releases).unwrap();
            assert_eq!(planner.needs_permit("r1").unwrap(), r1_needs_permit);
            assert_eq!(planner.rollback_target().ok(), target);
        }
    }
}
