//! What the planner reads, and what it answers.

use std::collections::{BTreeMap, BTreeSet};

use farside_api::site::Stage;
use farside_api::upgrade::Versions;
use serde::{Deserialize, Serialize};

const FAILURES_KEPT: usize = 20;

/// A part of a Release, as it lies on the node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Build {
    pub version: String,
    pub folder: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Running {
    pub etcd: Build,
    pub runtime: Build,
    pub control_plane: Build,
    pub kubelet: Build,
}

/// The node's own record, in one file, so that it is never half changed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Ledger {
    pub running: Running,
    pub change: Option<Change>,
    /// When it last rebooted for an upgrade.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rebooted_at: Option<jiff::Timestamp>,
    /// The Releases that it has finished, the latest last.
    pub finished: Vec<String>,
    /// The highest serial among them.
    pub serial: u64,
    pub failures: Vec<Failure>,
    /// Some program has been given a configuration that an earlier agent would not give it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_reconfigured: bool,
    /// The last order to restore etcd that it has carried out.
    pub restored: Option<String>,
    /// Why it could not, and left etcd as it was.
    pub restore_failure: Option<String>,
}

impl Ledger {
    pub fn failure_of(&self, goal: &Goal) -> Option<&Failure> {
        self.failures.iter().find(|failure| failure.of == goal.id())
    }

    pub fn fail(&mut self, failure: Failure) {
        self.failures.insert(0, failure);
        self.failures.truncate(FAILURES_KEPT);
    }

    pub fn versions(&self, is_control: bool, os: String) -> Versions {
        let Running { etcd, control_plane, kubelet, .. } = &self.running;
        let [etcd, control_plane] =
            [etcd, control_plane].map(|build| is_control.then(|| build.version.clone()));
        Versions {
            release: self.finished.last().cloned(),
            os,
            etcd,
            control_plane,
            kubelet: kubelet.version.clone(),
        }
    }
}

/// A Release, and which try at it.
pub(crate) type GoalId = (String, u32);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Goal {
    pub release: String,
    pub attempt: u32,
    /// The version to boot, if the Release brings an OS.
    pub os: Option<String>,
    pub os_driver: Option<farside_api::release::OsDriver>,
    pub etcd: Build,
    pub runtime: Build,
    pub kubernetes: Build,
}

impl Goal {
    pub fn id(&self) -> GoalId {
        (self.release.clone(), self.attempt)
    }

    pub fn failure(&self, stage: Stage, cause: String) -> Failure {
        Failure { of: self.id(), stage, cause }
    }

    pub fn running(&self) -> Running {
        let [etcd, runtime, control_plane, kubelet] =
            [&self.etcd, &self.runtime, &self.kubernetes, &self.kubernetes].map(Build::clone);
        Running { etcd, runtime, control_plane, kubelet }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub of: GoalId,
    pub stage: Stage,
    pub cause: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Change {
    pub kind: Kind,
    pub goal: Goal,
    pub before: Running,
    pub os_before: String,
    /// The device resources that the node had, which must come back.
    pub devices: BTreeMap<String, u64>,
    pub phase: Phase,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Kind {
    Os,
    Etcd,
    Runtime,
    KubeletPatch,
    ControlPlane,
    Kubelet,
    /// The pods of the Release's DaemonSets, where the site has them replaced node by node.
    Pods,
}

impl Kind {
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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all_fields = "camelCase")]
pub(crate) enum Phase {
    Begun,
    /// For an OS: how often it has been tried, and the boot that the last try set out from.
    Applied {
        boots: u8,
        left_from: Option<String>,
    },
    Reverting {
        cause: String,
    },
}

/// What the node knows of itself. A restart forgets what it had done, and does that again.
#[derive(Debug, Clone, Default)]
pub(crate) struct Own {
    pub is_control: bool,
    /// Differs after each boot.
    pub boot: String,
    pub os: String,
    /// Why it is not running what its ledger says, in good health.
    pub trouble: Option<String>,
    /// The kinds of change whose programs run with another configuration than this agent's.
    pub outdated: BTreeSet<Kind>,
    /// What has succeeded for the present change.
    pub done: BTreeSet<Effect>,
    /// Why the last effect failed.
    pub complaint: Option<String>,
    /// The ledger has stood still for longer than the Release's deadline.
    pub is_overdue: bool,
}

impl Own {
    pub fn has(&self, effect: Effect) -> bool {
        self.done.contains(&effect)
    }

    pub fn overdue_complaint(&self) -> Option<&str> {
        self.complaint.as_deref().filter(|_| self.is_overdue)
    }

    pub fn note(&mut self, effect: Effect, outcome: Result<(), String>) {
        self.done.extend(outcome.is_ok().then_some(effect));
        self.complaint = outcome.err();
    }

    pub fn note_stored(&mut self, ledger: &Ledger) {
        (self.complaint, self.is_overdue) = (None, false);
        if ledger.change.is_none() {
            self.done.clear();
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Lock {
    Free,
    Ours,
    Theirs(String),
    /// The node is alone, or is not part of the cluster yet.
    Needless,
}

#[derive(Debug, Clone)]
pub(crate) struct Site {
    pub lock: Lock,
    /// By an upgrade, and not by a person.
    pub is_cordoned: bool,
    pub has_old_pods: bool,
    pub devices: BTreeMap<String, u64>,
    pub peers: Vec<Peer>,
}

#[derive(Debug, Clone)]
pub(crate) struct Peer {
    pub name: String,
    pub is_control: bool,
    pub answer: Option<Answer>,
}

/// What one node tells another of itself.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Answer {
    pub versions: Versions,
    pub trouble: Option<String>,
    /// The Release that it is told to run, and the stages of that which it has passed.
    pub release: String,
    pub passed: Vec<Stage>,
    pub failed: Option<GoalId>,
    pub is_blocked: bool,
    /// It has loaded that Release's images.
    pub has_images: bool,
}

impl Answer {
    pub fn has_passed(&self, goal: &Goal, stage: Stage) -> bool {
        self.release == goal.release && self.passed.contains(&stage)
    }
}

/// Each can be done twice with no harm.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effect {
    Lock,
    Unlock,
    Drain,
    Uncordon,
    Snapshot,
    /// Write the new OS to the other slot.
    Stage,
    Reboot,
    Confirm,
    FallBack,
    ReplacePods,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Action {
    /// The stage has nothing more to change.
    Pass,
    /// The Release has failed here.
    Stop,
    Wait(String),
    /// Another node holds the lock, and will say so itself if it is stuck.
    Queue(String),
    Store(Box<Ledger>),
    Do(Effect),
}
