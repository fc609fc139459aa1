//! The planner's inputs and outputs. The names of stored fields must not change.

use std::collections::{BTreeMap, BTreeSet};

use farside_api::site::Stage;
use farside_api::upgrade::Versions;
use serde::{Deserialize, Serialize};

const MAX_FAILURES: usize = 20;

/// A part of a Release, and the folder in which it is installed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct InstalledPart {
    pub version: String,
    pub folder: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RunningParts {
    pub etcd: InstalledPart,
    pub runtime: InstalledPart,
    pub control_plane: InstalledPart,
    pub kubelet: InstalledPart,
}

/// The node's upgrade state. It is one file, so that it is never half changed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct UpgradeState {
    pub running: RunningParts,
    pub change: Option<Change>,
    /// When it last rebooted for an upgrade.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rebooted_at: Option<jiff::Timestamp>,
    /// The Releases that it has finished, the latest last.
    pub finished: Vec<String>,
    /// The highest serial among them.
    pub serial: u64,
    pub failures: Vec<Failure>,
    /// Some program has been given a configuration that an earlier agent would not give it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_reconfigured: bool,
    /// The id of the last etcd restore that it has handled.
    pub restored: Option<String>,
    /// Why that restore failed, leaving etcd as it was.
    pub restore_failure: Option<String>,
}

impl UpgradeState {
    /// The change in progress, once it has touched the node.
    pub fn applied_change(&self) -> Option<&Change> {
        self.change.as_ref().filter(|change| change.phase != Phase::Begun)
    }

    pub fn failure_for(&self, desired: &DesiredState) -> Option<&Failure> {
        self.failures.iter().find(|failure| failure.of == desired.id())
    }

    pub fn record_failure(&mut self, failure: Failure) {
        self.failures.insert(0, failure);
        self.failures.truncate(MAX_FAILURES);
    }

    pub fn versions(&self, is_control: bool, os: String) -> Versions {
        let RunningParts { etcd, control_plane, kubelet, .. } = &self.running;
        Versions {
            release: self.finished.last().cloned(),
            os,
            etcd: is_control.then(|| etcd.version.clone()),
            control_plane: is_control.then(|| control_plane.version.clone()),
            kubelet: kubelet.version.clone(),
        }
    }
}

/// A Release's name, and the number of the attempt.
pub(crate) type AttemptId = (String, u32);

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DesiredState {
    pub release: String,
    pub attempt: u32,
    /// The version to boot, if the Release brings an OS.
    pub os: Option<String>,
    pub os_driver: Option<farside_api::release::OsDriver>,
    pub etcd: InstalledPart,
    pub runtime: InstalledPart,
    pub kubernetes: InstalledPart,
}

impl DesiredState {
    pub fn id(&self) -> AttemptId {
        (self.release.clone(), self.attempt)
    }

    pub fn failure(&self, stage: Stage, cause: String) -> Failure {
        Failure { of: self.id(), stage, cause }
    }

    pub fn running(&self) -> RunningParts {
        let [etcd, runtime, control_plane, kubelet] =
            [&self.etcd, &self.runtime, &self.kubernetes, &self.kubernetes]
                .map(InstalledPart::clone);
        RunningParts { etcd, runtime, control_plane, kubelet }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub of: AttemptId,
    pub stage: Stage,
    pub cause: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Change {
    pub kind: ChangeKind,
    #[serde(rename = "goal")]
    pub desired: DesiredState,
    pub before: RunningParts,
    pub os_before: String,
    /// The device resources that the node had, which must come back.
    pub devices: BTreeMap<String, u64>,
    pub phase: Phase,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum ChangeKind {
    Os,
    Etcd,
    Runtime,
    KubeletPatch,
    ControlPlane,
    Kubelet,
    /// The pods of the Release's DaemonSets, where the site has them replaced node by node.
    Pods,
}

impl ChangeKind {
    pub fn stage(self) -> Stage {
        match self {
            Self::Os => Stage::OperatingSystem,
            Self::Etcd => Stage::Etcd,
            Self::Runtime | Self::KubeletPatch => Stage::Kubelet,
            Self::ControlPlane | Self::Kubelet => Stage::Kubernetes,
            Self::Pods => Stage::Workloads,
        }
    }

    pub fn drains(self) -> bool {
        matches!(self, Self::Os | Self::Kubelet | Self::Pods)
    }
}

/// For an OS, `Applied` holds how many boots were tried, and the id of the boot before the last try.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all_fields = "camelCase")]
pub(crate) enum Phase {
    Begun,
    Applied { boots: u8, left_from: Option<String> },
    Reverting { cause: String },
}

/// What the node observes of itself. A restart loses `done`, so those effects are repeated.
#[derive(Debug, Clone, Default)]
pub(crate) struct ObservedNode {
    pub is_control: bool,
    /// Differs after each boot.
    pub boot: String,
    pub os: String,
    /// Why it is not running what its upgrade state says, in good health.
    pub health_error: Option<String>,
    /// The kinds of change whose programs run with another configuration than this agent's.
    pub outdated: BTreeSet<ChangeKind>,
    /// What has succeeded for the present change.
    pub done: BTreeSet<Effect>,
    /// Why the last effect failed.
    pub last_error: Option<String>,
    /// The upgrade state has not changed for longer than the Release's deadline.
    pub is_timed_out: bool,
}

impl ObservedNode {
    pub fn has_done(&self, effect: Effect) -> bool {
        self.done.contains(&effect)
    }

    pub fn timed_out_error(&self) -> Option<&str> {
        self.last_error.as_deref().filter(|_| self.is_timed_out)
    }

    pub fn record_effect(&mut self, effect: Effect, error: Option<String>) {
        self.done.extend(error.is_none().then_some(effect));
        self.last_error = error;
    }

    pub fn record_upgrade_state(&mut self, state: &UpgradeState) {
        (self.last_error, self.is_timed_out) = (None, false);
        if state.change.is_none() {
            self.done.clear();
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) enum LockState {
    #[default]
    Free,
    Ours,
    Theirs(String),
    /// The node is alone, or is not part of the cluster yet.
    NotNeeded,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct ObservedSite {
    pub lock: LockState,
    /// By an upgrade, and not by a person.
    pub is_cordoned_by_upgrade: bool,
    pub has_old_pods: bool,
    pub devices: BTreeMap<String, u64>,
    pub peers: Vec<ObservedPeer>,
}

#[derive(Debug, Clone)]
pub(crate) struct ObservedPeer {
    pub name: String,
    pub is_control: bool,
    pub status: Option<PeerStatus>,
}

/// A node's status, as it reports it to its peers.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PeerStatus {
    pub versions: Versions,
    #[serde(rename = "trouble")]
    pub health_error: Option<String>,
    /// Its desired Release, and the stages of that Release which it has passed.
    pub release: String,
    pub passed: Vec<Stage>,
    pub failed: Option<AttemptId>,
    pub is_blocked: bool,
    /// It has loaded that Release's images.
    pub has_images: bool,
}

impl PeerStatus {
    pub fn has_passed(&self, desired: &DesiredState, stage: Stage) -> bool {
        self.release == desired.release && self.passed.contains(&stage)
    }
}

/// A side effect that the planner asks for. Each is idempotent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effect {
    Lock,
    Unlock,
    Drain,
    Uncordon,
    Snapshot,
    /// Write the new OS to the other slot.
    StageOs,
    Reboot,
    ConfirmOs,
    RollBackOs,
    ReplacePods,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Action {
    /// The stage has nothing more to change.
    Done,
    /// The Release has failed here.
    Stop,
    Wait(String),
    /// Another node holds the lock. That node reports it if it is stuck.
    Queue(String),
    Store(Box<UpgradeState>),
    Perform(Effect),
}
