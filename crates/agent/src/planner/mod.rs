//! Plans a node's next upgrade step: a pure function of its upgrade state and what it observes.
//!
//! Each disruptive step is a [`Change`], made under the site's lock. It is stored before it is
//! acted on, and is finished or rolled back, even if the node config changes. So the moments
//! with no change are the safe points, and a power cut at any other resumes it.

#[cfg(test)]
mod simulation;
mod types;

use farside_api::site::Stage;
use farside_api::upgrade::minor;

pub(crate) use self::types::*;

/// A power cut during a trial boot looks like a slot that does not start.
const MAX_BOOTS: u8 = 3;
/// How many minor versions a kubelet may be behind an API server.
const MAX_KUBELET_SKEW: u32 = 3;

pub(crate) struct Planner<'a> {
    pub state: &'a UpgradeState,
    pub desired: &'a DesiredState,
    pub local: &'a ObservedNode,
    /// Or why it cannot be observed. Its lock was read before its nodes were asked.
    pub site: Result<&'a ObservedSite, &'a str>,
}

fn queue_behind(holder: &str) -> Action {
    Action::Queue(format!("waiting for the site's lock, which {holder} holds"))
}

impl Planner<'_> {
    /// With no stage, it only finishes the change in progress.
    pub fn plan(&self, stage: Option<Stage>) -> Action {
        if let Some(change) = &self.state.change {
            return self.continue_change(change);
        }
        let site = match self.site {
            Ok(site) => site,
            Err(cause) => return Action::Wait(cause.into()),
        };
        let failure = self.state.failure_for(self.desired);
        let needed =
            stage.filter(|_| failure.is_none()).and_then(|stage| self.needed_change(stage, site));
        let is_unstaged = needed == Some(ChangeKind::Os) && !self.local.has_done(Effect::StageOs);
        let blocker = needed.and_then(|kind| self.blocker(kind));
        if site.is_cordoned_by_upgrade {
            return Action::Perform(Effect::Uncordon);
        }
        // Holding it while waiting could keep out the very node that is waited for.
        if site.lock == LockState::Ours && (needed.is_none() || is_unstaged || blocker.is_some()) {
            return Action::Perform(Effect::Unlock);
        }
        match (needed, blocker, &site.lock) {
            (None, ..) if failure.is_some() && stage.is_some() => Action::Stop,
            (None, ..) => Action::Done,
            (Some(kind), ..) if is_unstaged => match self.local.timed_out_error() {
                Some(cause) => {
                    self.end_change(Some(self.desired.failure(kind.stage(), cause.into())))
                }
                None => Action::Perform(Effect::StageOs),
            },
            (_, _, LockState::Theirs(holder)) => queue_behind(holder),
            (_, Some(blocker), _) => Action::Wait(blocker),
            (_, _, LockState::Free) => Action::Perform(Effect::Lock),
            (Some(kind), _, LockState::Ours | LockState::NotNeeded) => self.store_change(Change {
                kind,
                desired: self.desired.clone(),
                before: self.state.running.clone(),
                os_before: self.local.os.clone(),
                devices: site.devices.clone(),
                phase: Phase::Begun,
            }),
        }
    }

    /// `Done` once it holds the lock and every other node is healthy.
    pub fn plan_handover(&self) -> Action {
        match (self.site.map(|site| &site.lock), self.blocker(ChangeKind::Runtime)) {
            (Ok(LockState::Theirs(holder)), _) => queue_behind(holder),
            (Ok(LockState::Ours), Some(_)) => Action::Perform(Effect::Unlock),
            (_, Some(blocker)) => Action::Wait(blocker),
            (Ok(LockState::Free), None) => Action::Perform(Effect::Lock),
            _ => Action::Done,
        }
    }

    fn needed_change(&self, stage: Stage, site: &ObservedSite) -> Option<ChangeKind> {
        use ChangeKind::*;
        let RunningParts { etcd, runtime, control_plane, kubelet } = &self.state.running;
        let desired = self.desired;
        let if_due = |kind, running: &InstalledPart, desired: &InstalledPart| {
            (running != desired || self.local.outdated.contains(&kind)).then_some(kind)
        };
        let is_control = self.local.is_control;
        match stage {
            Stage::OperatingSystem => (*desired.os.as_ref()? != self.local.os).then_some(Os),
            Stage::Etcd if is_control => if_due(Etcd, etcd, &desired.etcd),
            Stage::Kubelet => {
                let is_patch = minor(&kubelet.version) == minor(&desired.kubernetes.version);
                let patch = if_due(KubeletPatch, kubelet, &desired.kubernetes);
                if_due(Runtime, runtime, &desired.runtime).or(patch.filter(|_| is_patch))
            }
            Stage::Kubernetes => {
                let control_plane = if_due(ControlPlane, control_plane, &desired.kubernetes);
                let kubelet = (*kubelet != desired.kubernetes).then_some(Kubelet);
                control_plane.filter(|_| is_control).or(kubelet)
            }
            Stage::Workloads if site.has_old_pods => Some(Pods),
            _ => None,
        }
    }

    /// Why this node may not be disrupted now. Its own health does not count, as the change may fix
    /// it.
    fn blocker(&self, kind: ChangeKind) -> Option<String> {
        let peers = match self.site {
            Ok(site) => &site.peers,
            Err(cause) => return Some(cause.into()),
        };
        let is_one_of_two =
            self.local.is_control && peers.iter().filter(|peer| peer.is_control).count() == 1;
        if is_one_of_two && matches!(kind, ChangeKind::Os | ChangeKind::Etcd) {
            return Some(
                "with two control nodes, this would cost etcd its quorum; enrol a third".into(),
            );
        }
        let target = minor(&self.desired.kubernetes.version).unwrap_or_default();
        peers.iter().find_map(|ObservedPeer { name, is_control, status }| {
            let Some(status) = status else {
                return Some(format!("waiting for {name}, whose health is unknown"));
            };
            let api = status.versions.control_plane.as_deref().and_then(minor);
            let kubelet = minor(&status.versions.kubelet);
            let is_kubelet_too_old = kubelet.is_some_and(|minor| minor + MAX_KUBELET_SKEW < target);
            let has_old_pods = !status.has_passed(self.desired, Stage::Workloads);
            let cause = match kind {
                // It runs nothing yet, and may be waiting for this very upgrade.
                _ if !is_control && status.versions.release.is_none() => return None,
                _ if status.failed.as_ref() == Some(&self.desired.id()) => {
                    "on which this Release has failed".into()
                }
                _ if let Some(health_error) = &status.health_error => {
                    format!("which is not healthy: {health_error}")
                }
                ChangeKind::ControlPlane if api.is_some_and(|api| api.abs_diff(target) > 1) => {
                    "whose API server is too far from this version".into()
                }
                ChangeKind::ControlPlane if is_kubelet_too_old => "whose kubelet is too old".into(),
                ChangeKind::Kubelet if api.is_some_and(|api| api < target) => {
                    "whose API server must be upgraded before any kubelet".into()
                }
                ChangeKind::Pods if self.local.is_control && !is_control && has_old_pods => {
                    "as workers are upgraded first".into()
                }
                _ => return None,
            };
            Some(format!("waiting for {name}, {cause}"))
        })
    }

    fn continue_change(&self, change: &Change) -> Action {
        let local = self.local;
        let kind = change.kind;
        let is_os = kind == ChangeKind::Os;
        let runs_old_os = local.os == change.os_before;
        let failure = |cause: &str| Some(change.desired.failure(kind.stage(), cause.into()));
        let unhealthy = local.health_error.clone().or_else(|| self.missing_device(change));
        match &change.phase {
            // Nothing has been touched, so there is nothing to finish.
            Phase::Begun if change.desired != *self.desired => self.end_change(None),
            Phase::Begun => {
                let is_alone = self.site.is_ok_and(|site| site.peers.is_empty());
                let has_lost_lock = |site: &ObservedSite| {
                    !matches!(site.lock, LockState::Ours | LockState::NotNeeded)
                };
                let first = [
                    (kind.drains() && !is_alone, Effect::Drain),
                    (kind == ChangeKind::Etcd, Effect::Snapshot),
                ];
                let first =
                    first.into_iter().find(|(is_due, effect)| *is_due && !local.has_done(*effect));
                match (self.blocker(kind), first) {
                    (Some(_), _) if local.is_timed_out => self.end_change(None),
                    (Some(blocker), _) => Action::Wait(blocker),
                    (_, Some(_)) if let Some(cause) = local.timed_out_error() => {
                        self.end_change(failure(cause))
                    }
                    (_, Some((_, effect))) => Action::Perform(effect),
                    _ if self.site.is_ok_and(has_lost_lock) => self.end_change(None),
                    _ => self.enter_phase(change, Phase::Applied { boots: 0, left_from: None }),
                }
            }
            Phase::Applied { boots, left_from } if is_os && runs_old_os => {
                let is_same_boot = left_from.as_ref() == Some(&local.boot);
                match (local.timed_out_error(), self.blocker(kind)) {
                    (Some(cause), _) => self.revert(change, cause.into()),
                    _ if !local.has_done(Effect::StageOs) => Action::Perform(Effect::StageOs),
                    (_, None) if is_same_boot => Action::Perform(Effect::Reboot),
                    _ if *boots >= MAX_BOOTS && !is_same_boot => {
                        let cause = format!("the new OS did not start in {MAX_BOOTS} tries");
                        self.revert(change, cause)
                    }
                    // The old OS runs, so this is as safe a point as before the first try.
                    _ if change.desired != *self.desired => self.end_change(None),
                    (_, Some(_)) if local.is_timed_out => self.end_change(None),
                    (_, Some(blocker)) => Action::Wait(blocker),
                    _ => {
                        let left_from = Some(local.boot.clone());
                        self.enter_phase(change, Phase::Applied { boots: boots + 1, left_from })
                    }
                }
            }
            Phase::Applied { .. } if is_os && Some(&local.os) != change.desired.os.as_ref() => {
                let cause =
                    format!("the new OS reports the version {}; correct the Release", local.os);
                self.revert(change, cause)
            }
            Phase::Applied { .. } => match (unhealthy, kind) {
                (_, ChangeKind::Pods) if !local.has_done(Effect::ReplacePods) => {
                    match local.timed_out_error() {
                        Some(cause) => self.end_change(failure(cause)),
                        None => Action::Perform(Effect::ReplacePods),
                    }
                }
                (Some(cause), _) if local.is_timed_out => self.revert(change, cause),
                (Some(cause), _) => Action::Wait(cause),
                (_, ChangeKind::Os) if !local.has_done(Effect::ConfirmOs) => {
                    match local.timed_out_error() {
                        Some(cause) => self.revert(change, cause.into()),
                        None => Action::Perform(Effect::ConfirmOs),
                    }
                }
                _ => self.end_change(None),
            },
            Phase::Reverting { cause } => match unhealthy {
                _ if local.is_timed_out => self.end_change(failure(cause)),
                _ if is_os && !runs_old_os => Action::Perform(Effect::RollBackOs),
                Some(error) => Action::Wait(format!("rolling back: {error}")),
                None => self.end_change(failure(cause)),
            },
        }
    }

    /// A pod that starts before its device plugin is rejected permanently.
    fn missing_device(&self, change: &Change) -> Option<String> {
        let devices = self.site.ok().map(|site| &site.devices);
        let available = |name: &str| *devices.and_then(|found| found.get(name)).unwrap_or(&0);
        let (name, count) = change.devices.iter().find(|(name, had)| available(name) < **had)?;
        Some(format!("it has {} of its {count} {name}", available(name)))
    }

    fn store_change(&self, change: Change) -> Action {
        Action::Store(UpgradeState { change: Some(change), ..self.state.clone() }.into())
    }

    /// What the node runs changes in the same write as the phase.
    fn enter_phase(&self, change: &Change, phase: Phase) -> Action {
        let mut running = change.before.clone();
        let desired = &change.desired;
        match change.kind {
            _ if matches!(phase, Phase::Reverting { .. }) => {}
            ChangeKind::Etcd => running.etcd = desired.etcd.clone(),
            ChangeKind::Runtime => running.runtime = desired.runtime.clone(),
            ChangeKind::ControlPlane => running.control_plane = desired.kubernetes.clone(),
            ChangeKind::Kubelet | ChangeKind::KubeletPatch => {
                running.kubelet = desired.kubernetes.clone()
            }
            ChangeKind::Os | ChangeKind::Pods => {}
        }
        let mut state = UpgradeState { running, ..self.state.clone() };
        state.is_reconfigured |= self.local.outdated.contains(&change.kind);
        state.change = Some(Change { phase, ..change.clone() });
        Action::Store(state.into())
    }

    fn revert(&self, change: &Change, cause: String) -> Action {
        self.enter_phase(change, Phase::Reverting { cause })
    }

    fn end_change(&self, failure: Option<Failure>) -> Action {
        let mut state = UpgradeState { change: None, ..self.state.clone() };
        failure.into_iter().for_each(|failure| state.record_failure(failure));
        Action::Store(state.into())
    }
}
