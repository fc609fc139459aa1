//! What a node does next to something that it runs: a pure function of its ledger and what it sees.
//!
//! Each disruptive step is a [`Change`], made under the site's lock. It is stored before it is
//! acted on, and runs to its end, or back, whatever the orders become meanwhile. So the moments
//! with no change are the safe points, and a power cut at any other resumes it.

#[cfg(test)]
mod simulation;
mod types;

use farside_api::site::Stage;
use farside_api::upgrade::minor;

pub(crate) use self::types::*;

/// A power cut during a trial boot looks like a slot that does not start.
const BOOTS: u8 = 3;
/// How many minor versions a kubelet may be behind an API server.
const KUBELET_LAG: u32 = 3;

pub(crate) struct Planner<'a> {
    pub ledger: &'a Ledger,
    pub goal: &'a Goal,
    pub own: &'a Own,
    /// Or why it cannot be seen. Its lock was read before its nodes were asked.
    pub site: Result<&'a Site, &'a str>,
}

fn queue(holder: &str) -> Action {
    Action::Queue(format!("waiting for the site's lock, which {holder} holds"))
}

impl Planner<'_> {
    /// With no stage, it only ends what is under way.
    pub fn next(&self, stage: Option<Stage>) -> Action {
        if let Some(change) = &self.ledger.change {
            return self.carry_on(change);
        }
        let site = match self.site {
            Ok(site) => site,
            Err(why) => return Action::Wait(why.into()),
        };
        let failure = self.ledger.failure_of(self.goal);
        let wanted = stage.filter(|_| failure.is_none()).and_then(|stage| self.wanted(stage, site));
        let is_unstaged = wanted == Some(Kind::Os) && !self.own.has(Effect::Stage);
        let obstacle = wanted.and_then(|kind| self.obstacle(kind));
        if site.is_cordoned {
            return Action::Do(Effect::Uncordon);
        }
        // Holding it while waiting could keep out the very node that is waited for.
        if site.lock == Lock::Ours && (wanted.is_none() || is_unstaged || obstacle.is_some()) {
            return Action::Do(Effect::Unlock);
        }
        match (wanted, obstacle, &site.lock) {
            (None, ..) if failure.is_some() && stage.is_some() => Action::Stop,
            (None, ..) => Action::Pass,
            (Some(kind), ..) if is_unstaged => match self.own.overdue_complaint() {
                Some(cause) => self.end(Some(self.goal.failure(kind.stage(), cause.into()))),
                None => Action::Do(Effect::Stage),
            },
            (_, _, Lock::Theirs(holder)) => queue(holder),
            (_, Some(obstacle), _) => Action::Wait(obstacle),
            (_, _, Lock::Free) => Action::Do(Effect::Lock),
            (Some(kind), _, Lock::Ours | Lock::Needless) => self.store(Change {
                kind,
                goal: self.goal.clone(),
                before: self.ledger.running.clone(),
                os_before: self.own.os.clone(),
                devices: site.devices.clone(),
                phase: Phase::Begun,
            }),
        }
    }

    /// `Pass` once it holds the lock and every other node is healthy.
    pub fn before_handover(&self) -> Action {
        match (self.site.map(|site| &site.lock), self.obstacle(Kind::Runtime)) {
            (Ok(Lock::Theirs(holder)), _) => queue(holder),
            (Ok(Lock::Ours), Some(_)) => Action::Do(Effect::Unlock),
            (_, Some(obstacle)) => Action::Wait(obstacle),
            (Ok(Lock::Free), None) => Action::Do(Effect::Lock),
            _ => Action::Pass,
        }
    }

    fn wanted(&self, stage: Stage, site: &Site) -> Option<Kind> {
        let is_due = |kind, running: &Build, goal: &Build| {
            running != goal || self.own.outdated.contains(&kind)
        };
        let (running, goal, is_control) = (&self.ledger.running, self.goal, self.own.is_control);
        let is_patch = minor(&running.kubelet.version) == minor(&goal.kubernetes.version);
        match stage {
            Stage::OperatingSystem if goal.os.as_ref().is_some_and(|os| *os != self.own.os) => {
                Some(Kind::Os)
            }
            Stage::Etcd if is_control && is_due(Kind::Etcd, &running.etcd, &goal.etcd) => {
                Some(Kind::Etcd)
            }
            Stage::Kubelet if is_due(Kind::Runtime, &running.runtime, &goal.runtime) => {
                Some(Kind::Runtime)
            }
            Stage::Kubelet
                if is_patch && is_due(Kind::KubeletPatch, &running.kubelet, &goal.kubernetes) =>
            {
                Some(Kind::KubeletPatch)
            }
            Stage::Kubernetes
                if is_control
                    && is_due(Kind::ControlPlane, &running.control_plane, &goal.kubernetes) =>
            {
                Some(Kind::ControlPlane)
            }
            Stage::Kubernetes if running.kubelet != goal.kubernetes => Some(Kind::Kubelet),
            Stage::Workloads if site.has_old_pods => Some(Kind::Pods),
            _ => None,
        }
    }

    /// Why this node may not be disturbed now. Its own health does not count, as the change may mend it.
    fn obstacle(&self, kind: Kind) -> Option<String> {
        let peers = match self.site {
            Ok(site) => &site.peers,
            Err(why) => return Some(why.into()),
        };
        let is_one_of_two =
            self.own.is_control && peers.iter().filter(|peer| peer.is_control).count() == 1;
        if is_one_of_two && matches!(kind, Kind::Os | Kind::Etcd) {
            return Some(
                "with two control nodes, this would cost etcd its quorum; enrol a third".into(),
            );
        }
        let wanted = minor(&self.goal.kubernetes.version).unwrap_or_default();
        peers.iter().find_map(|Peer { name, is_control, answer }| {
            let Some(answer) = answer else {
                return Some(format!("waiting for {name}, whose health is unknown"));
            };
            let api = answer.versions.control_plane.as_deref().and_then(minor);
            let kubelet = minor(&answer.versions.kubelet);
            let why = match kind {
                // It runs nothing yet, and may be waiting for this very upgrade.
                _ if !is_control && answer.versions.release.is_none() => return None,
                _ if answer.failed.as_ref() == Some(&self.goal.id()) => {
                    "on which this Release has failed".into()
                }
                _ if let Some(trouble) = &answer.trouble => {
                    format!("which is not healthy: {trouble}")
                }
                Kind::ControlPlane if api.is_some_and(|api| api.abs_diff(wanted) > 1) => {
                    "whose API server is too far from this version".into()
                }
                Kind::ControlPlane if kubelet.is_some_and(|own| own + KUBELET_LAG < wanted) => {
                    "whose kubelet is too old".into()
                }
                Kind::Kubelet if api.is_some_and(|api| api < wanted) => {
                    "whose API server goes before any kubelet".into()
                }
                Kind::Pods
                    if self.own.is_control
                        && !is_control
                        && !answer.has_passed(self.goal, Stage::Workloads) =>
                {
                    "as workers go first".into()
                }
                _ => return None,
            };
            Some(format!("waiting for {name}, {why}"))
        })
    }

    fn carry_on(&self, change: &Change) -> Action {
        let (own, kind) = (self.own, change.kind);
        let failure = |cause: &str| Some(change.goal.failure(kind.stage(), cause.into()));
        let ailment = own.trouble.clone().or_else(|| self.lacking_device(change));
        match &change.phase {
            // Nothing has been touched, so there is nothing to finish.
            Phase::Begun if change.goal != *self.goal => self.end(None),
            Phase::Begun => {
                let is_alone = self.site.is_ok_and(|site| site.peers.is_empty());
                let first = [
                    (kind.drains() && !is_alone, Effect::Drain),
                    (kind == Kind::Etcd, Effect::Snapshot),
                ];
                let first = first.into_iter().find(|(is_due, effect)| *is_due && !own.has(*effect));
                match (self.obstacle(kind), first) {
                    (Some(_), _) if own.is_overdue => self.end(None),
                    (Some(obstacle), _) => Action::Wait(obstacle),
                    (_, Some(_)) if let Some(cause) = own.overdue_complaint() => {
                        self.end(failure(cause))
                    }
                    (_, Some((_, effect))) => Action::Do(effect),
                    _ if self
                        .site
                        .is_ok_and(|site| !matches!(site.lock, Lock::Ours | Lock::Needless)) =>
                    {
                        self.end(None)
                    }
                    _ => self.enter(change, Phase::Applied { boots: 0, left_from: None }),
                }
            }
            Phase::Applied { boots, left_from }
                if kind == Kind::Os && own.os == change.os_before =>
            {
                match (own.overdue_complaint(), self.obstacle(kind)) {
                    (Some(cause), _) => self.revert(change, cause.into()),
                    _ if !own.has(Effect::Stage) => Action::Do(Effect::Stage),
                    (_, None) if left_from.as_ref() == Some(&own.boot) => {
                        Action::Do(Effect::Reboot)
                    }
                    _ if *boots >= BOOTS && left_from.as_ref() != Some(&own.boot) => {
                        self.revert(change, format!("the new OS did not start in {BOOTS} tries"))
                    }
                    // The old OS runs, so this is as safe a point as before the first try.
                    _ if change.goal != *self.goal => self.end(None),
                    (_, Some(_)) if own.is_overdue => self.end(None),
                    (_, Some(obstacle)) => Action::Wait(obstacle),
                    _ => self.enter(
                        change,
                        Phase::Applied { boots: boots + 1, left_from: Some(own.boot.clone()) },
                    ),
                }
            }
            Phase::Applied { .. }
                if kind == Kind::Os && Some(&own.os) != change.goal.os.as_ref() =>
            {
                self.revert(
                    change,
                    format!("the new OS calls itself {}; correct the Release", own.os),
                )
            }
            Phase::Applied { .. } => match (ailment, kind) {
                (_, Kind::Pods) if !own.has(Effect::ReplacePods) => match own.overdue_complaint() {
                    Some(cause) => self.end(failure(cause)),
                    None => Action::Do(Effect::ReplacePods),
                },
                (Some(cause), _) if own.is_overdue => self.revert(change, cause),
                (Some(what), _) => Action::Wait(what),
                (_, Kind::Os) if !own.has(Effect::Confirm) => match own.overdue_complaint() {
                    Some(cause) => self.revert(change, cause.into()),
                    None => Action::Do(Effect::Confirm),
                },
                _ => self.end(None),
            },
            Phase::Reverting { cause } => match ailment {
                _ if own.os != change.os_before && kind == Kind::Os && !own.is_overdue => {
                    Action::Do(Effect::FallBack)
                }
                Some(what) if !own.is_overdue => Action::Wait(format!("going back: {what}")),
                _ => self.end(failure(cause)),
            },
        }
    }

    /// A pod that comes before its device plugin is refused for good.
    fn lacking_device(&self, change: &Change) -> Option<String> {
        let has = |name: &String| {
            self.site.ok().and_then(|site| site.devices.get(name).copied()).unwrap_or(0)
        };
        let (name, count) = change.devices.iter().find(|(name, count)| has(name) < **count)?;
        Some(format!("it has {} of its {count} {name}", has(name)))
    }

    fn store(&self, change: Change) -> Action {
        Action::Store(Ledger { change: Some(change), ..self.ledger.clone() }.into())
    }

    /// What the node runs changes in the same write as the phase.
    fn enter(&self, change: &Change, phase: Phase) -> Action {
        let (mut running, goal) = (change.before.clone(), &change.goal);
        match change.kind {
            _ if matches!(phase, Phase::Reverting { .. }) => {}
            Kind::Etcd => running.etcd = goal.etcd.clone(),
            Kind::Runtime => running.runtime = goal.runtime.clone(),
            Kind::ControlPlane => running.control_plane = goal.kubernetes.clone(),
            Kind::Kubelet | Kind::KubeletPatch => running.kubelet = goal.kubernetes.clone(),
            Kind::Os | Kind::Pods => {}
        }
        Action::Store(
            Ledger {
                running,
                change: Some(Change { phase, ..change.clone() }),
                is_reconfigured: self.ledger.is_reconfigured
                    || self.own.outdated.contains(&change.kind),
                ..self.ledger.clone()
            }
            .into(),
        )
    }

    fn revert(&self, change: &Change, cause: String) -> Action {
        self.enter(change, Phase::Reverting { cause })
    }

    fn end(&self, failure: Option<Failure>) -> Action {
        let mut ledger = Ledger { change: None, ..self.ledger.clone() };
        failure.into_iter().for_each(|failure| ledger.fail(failure));
        Action::Store(ledger.into())
    }
}
