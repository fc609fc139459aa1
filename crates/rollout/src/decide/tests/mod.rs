mod app_sets;
mod site_changes;

use std::mem::discriminant;
use std::sync::Arc;

use farside_api::app::APP_REVISION;
use farside_api::app_set::{REVISION, Renderer, SET};
use farside_api::rollout::{Assignment, Counts, Outcome};
use farside_api::{LabelSelector, Object};
use serde_json::{Value, from_value, json};

use super::*;
use crate::site_health::SiteHealth;

const WEB: Track = Track::AppSet("web");

/// Sites `s0`, `s1` and so on, in pairs, that all run the revision `old`.
struct TestFleet {
    snapshot: Snapshot,
    memory: Memory,
    now: Timestamp,
}

fn object(value: Value) -> Arc<Object> {
    Object::from_value(value).unwrap().into()
}

fn ready(status: &str, reason: &str, message: &str) -> Value {
    json!([{"type": "Ready", "status": status, "reason": reason, "message": message}])
}

impl TestFleet {
    fn new(size: usize, strategy: Value) -> Self {
        let site = |index: usize| {
            let labels = json!({"pair": (index / 2).to_string()});
            let metadata = json!({"name": format!("s{index}"), "labels": labels});
            let spec = json!({"variables": {"v": "1"}});
            object(json!({"metadata": metadata, "spec": spec, "status": {"state": "Ready"}}))
        };
        let revision = json!({"template": {"package": "p", "values": {"a": "${v}"}}, "groups": [], "sites": {}});
        let snapshot = Snapshot {
            sites: (0..size).map(site).collect(),
            apps: vec![Arc::default(); size],
            functions: vec![Arc::default(); size],
            rollouts: Vec::new(),
            budgets: Vec::new(),
            selector: LabelSelector::default(),
            payload: Payload::Revision {
                renderer: Renderer::new(from_value(revision).unwrap()).unwrap().into(),
                removal_limit: 1,
            },
        };
        let mut fleet = Self { snapshot, memory: Memory::default(), now: Timestamp::UNIX_EPOCH };
        (0..size).for_each(|index| fleet.set_healthy(index));
        fleet.start("web", "new", strategy);
        fleet
    }

    fn start(&mut self, set: &str, revision: &str, strategy: Value) {
        let name = DecodedRollout::next_name(set, &self.snapshot.rollouts);
        self.add_rollout(name, json!({"appSet": set, "revision": revision, "strategy": strategy}));
    }

    fn add_rollout(&mut self, name: String, spec: Value) {
        let spec = from_value(spec).unwrap();
        self.snapshot.rollouts.push(DecodedRollout {
            namespace: "default".into(),
            name,
            born: self.now,
            spec,
            status: <_>::default(),
        });
    }

    /// Reconciles the newest Rollout, and gives its phase and each site's goal.
    fn phase_and_goals(&mut self, seconds: i64) -> String {
        format!("{}: {}", self.reconcile(seconds).phase.unwrap(), self.goals())
    }

    fn assignment(&self, index: usize) -> Option<Assignment> {
        WEB.assignment(&self.snapshot.sites[index])
    }

    /// Sets the status of the site's App and NFDeployment, for whatever it has been assigned.
    fn set_status(&mut self, index: usize, app: Value, function: &str) {
        let last = self.assignment(index);
        let (goal, attempt) =
            last.map_or(("old".into(), 0), |last| (last.goal.unwrap(), last.attempt));
        let name = format!("web.s{index}");
        let site = format!("s{index}");
        self.snapshot.apps[index] = object(json!({
            "metadata": {"name": name, "generation": 1, "labels": {SET: "web"}, "annotations": {REVISION: goal}},
            "spec": {"site": site, "attempt": attempt},
            "status": {"observedGeneration": 1, "revision": attempt, "releases": [{}], "conditions": app},
        }));
        self.snapshot.functions[index] = object(json!({
            "metadata": {"name": name, "generation": 1, "annotations": {APP_REVISION: attempt.to_string()}},
            "status": {"observedGeneration": 1, "deployedCluster": site, "nfoNfDeploymentStatus": function},
        }));
    }

    fn set_healthy(&mut self, index: usize) {
        self.set_status(index, ready("True", "Applied", ""), "Ready");
    }

    fn set_failed(&mut self, index: usize, cause: &str) {
        self.set_status(index, ready("False", "ApplyFailed", cause), "Failed");
    }

    fn site(&mut self, index: usize) -> &mut Object {
        Arc::make_mut(&mut self.snapshot.sites[index])
    }

    /// One reconcile of a Rollout, some seconds on.
    fn reconcile_rollout(&mut self, rollout: usize, seconds: i64) -> RolloutStatus {
        self.now += jiff::SignedDuration::from_secs(seconds);
        let decision =
            decide(&self.snapshot, &self.snapshot.rollouts[rollout], &mut self.memory, self.now);
        self.apply(decision.outcomes);
        self.apply(decision.starts);
        self.snapshot.rollouts[rollout].status = decision.status.clone();
        decision.status
    }

    fn apply(&mut self, changes: SitePatches) {
        for (index, change) in changes {
            let annotations = self.site(index).metadata.annotations.get_or_insert_default();
            for (key, value) in change {
                annotations.remove(&key);
                annotations.extend(value.map(|value| (key, value)));
            }
        }
    }

    fn reconcile(&mut self, seconds: i64) -> RolloutStatus {
        self.reconcile_rollout(self.snapshot.rollouts.len() - 1, seconds)
    }

    fn goals(&self) -> String {
        let goal = |index| self.assignment(index).and_then(|last| last.goal).unwrap_or("-".into());
        (0..self.snapshot.sites.len()).map(goal).collect::<Vec<_>>().join(" ")
    }

    /// Starts a Rollout with this spec, and no soak.
    fn start_other(&mut self, name: &str, mut spec: Value) {
        spec["strategy"]["soak"] = "0s".into();
        self.add_rollout(name.into(), spec);
    }

    fn assignments_on(&self, track: Track) -> Vec<Option<Assignment>> {
        self.snapshot.sites.iter().map(|site| track.assignment(site)).collect()
    }

    /// Sites that run the Release `old`, under a pair budget, all pinned to `new`.
    fn pinned(size: usize) -> Self {
        let mut fleet = Self::new(size, json!({}));
        fleet.snapshot.rollouts.clear();
        fleet.snapshot.budgets = from_value(json!([{"label": "pair"}])).unwrap();
        fleet.snapshot.payload = Payload::Releases(Vec::new());
        for index in 0..size {
            fleet.site(index).metadata.generation = Some(1);
            fleet.site(index).body = json!({"spec": {"release": "new"}, "status": {"state": "Ready", "release": "old", "observedGeneration": 1}});
        }
        fleet.start_other("pin", json!({"release": "new", "pinned": true}));
        fleet
    }

    fn started(&self, track: Track) -> Vec<bool> {
        self.assignments_on(track).iter().map(Option::is_some).collect()
    }
}
