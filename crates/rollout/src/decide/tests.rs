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
}

#[test]
fn a_stale_ready_status_does_not_count() {
    let mut fleet = TestFleet::new(2, json!({"soak": "0s"}));
    let old = fleet.snapshot.functions[0].clone();
    assert_eq!(fleet.reconcile(0).counts.in_progress, 1);
    assert_eq!(fleet.reconcile(1).counts.succeeded, 0);
    fleet.set_healthy(0);
    let new = std::mem::replace(&mut fleet.snapshot.functions[0], old);
    assert_eq!(fleet.reconcile(1).counts.succeeded, 0);
    fleet.snapshot.functions[0] = new.clone();
    Arc::make_mut(&mut fleet.snapshot.functions[0]).metadata.generation = Some(2);
    assert_eq!(fleet.reconcile(1).counts.succeeded, 0);
    fleet.snapshot.functions[0] = new;
    assert_eq!((fleet.reconcile(1).counts.succeeded, fleet.goals().as_str()), (1, "new new"));
}

#[test]
fn a_soak_must_be_observed_throughout_and_a_failure_in_it_is_final() {
    let mut fleet = TestFleet::new(2, json!({"soak": "10s"}));
    fleet.reconcile(0);
    fleet.set_healthy(0);
    fleet.reconcile(1);
    // A restart, and then a site out of sight, each start the soak again.
    fleet.memory = Memory::default();
    assert_eq!(fleet.reconcile(60).counts.succeeded, 0);
    fleet.set_status(0, ready("Unknown", "Unknown", ""), "Unknown");
    fleet.reconcile(5);
    fleet.set_healthy(0);
    assert_eq!((fleet.reconcile(6).counts.succeeded, fleet.reconcile(9).counts.succeeded), (0, 0));
    fleet.set_status(0, ready("True", "Applied", ""), "Not Ready");
    assert!(fleet.reconcile(0).failures[0].message.starts_with("it did not stay healthy"));
    fleet.set_healthy(0);
    assert_eq!(fleet.phase_and_goals(60), "Stopped: new -");
    fleet.snapshot.rollouts[0].spec.attempt = 1;
    assert_eq!(fleet.reconcile(0).phase, Some(Phase::Running));
    assert_eq!(fleet.assignment(0).unwrap().attempt, 2);
}

/// Otherwise a hub that died between the two would soak the first site anew, beside its partner.
#[test]
fn an_outcome_is_written_before_the_start_that_it_allows() {
    let mut fleet = TestFleet::new(2, json!({"soak": "0s", "budgets": [{"label": "pair"}]}));
    fleet.reconcile(0);
    fleet.set_healthy(0);
    let decision =
        decide(&fleet.snapshot, &fleet.snapshot.rollouts[0], &mut fleet.memory, fleet.now);
    fleet.apply(decision.outcomes);
    assert_eq!(fleet.assignment(0).unwrap().outcome, Some(Outcome::Succeeded));
    assert_eq!(fleet.goals(), "new -");
    fleet.apply(decision.starts);
    assert_eq!(fleet.goals(), "new new");
}

#[test]
fn a_slow_site_fails_and_a_lost_one_does_not() {
    let mut fleet = TestFleet::new(
        4,
        json!({"canaries": {"count": 0}, "timeout": "1m", "soak": "0s", "tolerate": 1, "maxInProgress": 2}),
    );
    fleet.reconcile(0);
    fleet.set_status(0, ready("Unknown", "Progressing", "cannot pull"), "Deploying");
    fleet.site(1).body["status"]["state"] = "Unknown".into();
    fleet.site(3).body["spec"]["variables"] = json!({});
    assert_eq!([0, 59].map(|seconds| fleet.reconcile(seconds).counts.in_progress), [2, 2]);
    let status = fleet.reconcile(1);
    assert_eq!(
        status.counts,
        Counts { failed: 1, unreachable: 1, in_progress: 1, skipped: 1, ..Counts::default() }
    );
    assert_eq!(status.failures[0].to_string(), "s0: not healthy after 1m: cannot pull");
    assert!(status.waits.iter().any(|wait| wait.to_string() == "s3: it lacks the variable v"));
    fleet.set_healthy(2);
    assert_eq!(fleet.reconcile(1).phase, Some(Phase::Completed));
    fleet.site(1).body["status"]["state"] = "Ready".into();
    assert_eq!(fleet.reconcile(3600).counts.in_progress, 1);
    fleet.set_healthy(1);
    assert_eq!(fleet.reconcile(1).counts.succeeded, 2);
}

#[test]
fn a_budget_that_is_added_later_binds_sites_that_have_not_changed() {
    let mut fleet = TestFleet::new(4, json!({"canaries": {"count": 0}, "maxInProgress": 1}));
    fleet.reconcile(0);
    assert_eq!(fleet.goals(), "new - - -");
    let strategy = json!({"canaries": {"count": 0}, "budgets": [{"label": "pair"}]});
    fleet.snapshot.rollouts[0].spec.strategy = from_value(strategy).unwrap();
    fleet.reconcile(0);
    assert_eq!(fleet.goals(), "new - new -");
}

#[test]
fn one_rollouts_budget_binds_another() {
    let mut fleet = TestFleet::new(4, json!({"budgets": [{"label": "pair"}], "soak": "0s"}));
    fleet.reconcile(0);
    fleet.start("db", "x", json!({"canaries": {"count": 0}}));

    fleet.reconcile(0);
    assert_eq!(fleet.started(Track::AppSet("db")), [false, false, true, false]);
    fleet.set_healthy(0);
    fleet.reconcile_rollout(0, 1);
    assert_eq!(fleet.goals(), "new new - -");
}

#[test]
fn it_rolls_back_by_itself_and_a_newer_change_takes_over() {
    let mut fleet =
        TestFleet::new(4, json!({"soak": "0s", "rollBack": true, "waves": [{"count": 1}]}));
    fleet.reconcile(0);
    fleet.set_healthy(0);
    fleet.reconcile(1);
    fleet.set_failed(1, "no such key");
    assert_eq!(fleet.phase_and_goals(1), "Undoing: new new - -");
    assert_eq!((fleet.reconcile(0).counts.in_progress, fleet.goals().as_str()), (2, "old old - -"));
    fleet.set_healthy(0);
    fleet.set_failed(1, "still no such key");
    let status = fleet.reconcile(1);
    assert_eq!(status.phase, Some(Phase::Undone));
    assert_eq!(status.cause.as_deref(), Some("1 failed by wave 1; s1: no such key"));

    fleet.start("web", "fix", json!({"budgets": [{"label": "pair"}]}));
    // It keeps its outcome.
    let kept = fleet.reconcile_rollout(0, 1);
    assert_eq!((kept.phase, kept.superseded_by.as_deref()), (Some(Phase::Undone), Some("web-2")));
    assert_eq!(kept.counts, Counts { undone: 1, failed: 1, ..Counts::default() });
    assert_eq!(kept.cause, status.cause);
    fleet.reconcile(0);
    assert_eq!(fleet.goals(), "old fix - -");
    assert_eq!(fleet.assignment(1).unwrap().previous.as_deref(), Some("old"));
}

#[test]
fn a_window_holds_a_site_back_and_it_downloads_meanwhile() {
    let mut fleet = TestFleet::new(1, json!({}));
    let window = json!({"start": "01:00", "duration": "1h", "timeZone": "UTC"});
    fleet.site(0).body["spec"]["maintenanceWindow"] = window;
    fleet.site(0).body["spec"]["pullFromHub"] = true.into();
    let requeue_at =
        decide(&fleet.snapshot, &fleet.snapshot.rollouts[0], &mut Memory::default(), fleet.now)
            .requeue_at;
    assert_eq!(requeue_at.unwrap().as_second(), 3600);
    for (seconds, goal, prefetch) in [(3599, "-", Some("p")), (1, "new", None)] {
        fleet.reconcile(seconds);
        assert_eq!(fleet.goals(), goal);
        assert_eq!(fleet.snapshot.sites[0].annotation(&WEB.prefetch_key()), prefetch);
    }
}

#[test]
fn the_status_stays_small_at_ten_thousand_sites() {
    let strategy = json!({"canaries": {"count": 0}, "maxInProgress": 5000, "toleratePercent": 100, "budgets": [{"label": "pair"}]});
    let mut fleet = TestFleet::new(10_000, strategy);
    fleet.reconcile(0);
    for index in (0..10_000).step_by(2) {
        fleet.set_failed(index, &format!("cause {index} {}", "x".repeat(2000)));
    }
    let status = fleet.reconcile(1);
    assert_eq!((status.counts.failed, status.counts.pending), (5000, 5000));
    assert!(json!(status).to_string().len() < 8 << 10, "{status:?}");
}

#[test]
fn a_stop_holds_when_the_failed_site_leaves() {
    let mut fleet = TestFleet::new(3, json!({"soak": "0s"}));
    fleet.reconcile(0);
    fleet.set_failed(0, "no such key");
    fleet.reconcile(1);
    fleet.snapshot.selector = "pair=1".parse().unwrap();
    let status = fleet.reconcile(1);
    assert_eq!(status.phase, Some(Phase::Stopped));
    assert_eq!(status.cause.as_deref(), Some("a canary failed; s0: no such key"));
    assert_eq!(fleet.goals(), "new - -");
    fleet.snapshot.rollouts[0].spec.attempt = 1;
    assert_eq!((fleet.reconcile(1).wave, fleet.goals().as_str()), (0, "new - new"));
}

#[test]
fn sites_that_turn_up_late_still_meet_the_canary_and_the_approval() {
    let mut fleet = TestFleet::new(3, json!({"soak": "0s", "waves": [{"approval": true}]}));
    let give = |fleet: &mut TestFleet, variables: Value| {
        (0..3).for_each(|index| fleet.site(index).body["spec"]["variables"] = variables.clone())
    };
    give(&mut fleet, json!({}));
    assert_eq!(fleet.reconcile(0).completed_at, None);
    give(&mut fleet, json!({"v": "1"}));
    fleet.reconcile(1);
    fleet.set_healthy(0);
    assert_eq!(fleet.phase_and_goals(1), "AwaitingApproval: new - -");
}

#[test]
fn undoing_a_revert_leaves_what_was_there_before_it() {
    let all_at_once = json!({"soak": "0s", "canaries": {"count": 0}});
    let mut fleet = TestFleet::new(2, all_at_once.clone());
    fleet.reconcile(0);
    (0..2).for_each(|index| fleet.set_healthy(index));
    fleet.reconcile(1);
    fleet.start("web", "bad", json!({}));
    fleet.reconcile(1);
    fleet.set_failed(0, "no such key");
    fleet.reconcile(1);
    fleet.start("web", "new", all_at_once);
    fleet.reconcile(1);
    fleet.snapshot.rollouts[2].spec.undo = true;
    fleet.reconcile(1);
    assert_eq!(fleet.goals(), "new new");
}

#[test]
fn an_undo_that_removes_many_apps_waits_for_approval() {
    let mut fleet = TestFleet::new(2, json!({"soak": "0s", "canaries": {"count": 0}}));
    fleet.snapshot.apps = vec![Arc::default(); 2];
    fleet.reconcile(0);
    (0..2).for_each(|index| fleet.set_healthy(index));
    fleet.snapshot.rollouts[0].spec.undo = true;
    assert_eq!(fleet.phase_and_goals(1), "AwaitingApproval: new new");
    fleet.snapshot.rollouts[0].spec.confirm_removal = true;
    assert_eq!(fleet.phase_and_goals(1), "Undoing: - -");
}

#[test]
fn the_failure_of_an_earlier_operation_is_not_charged_to_the_fix() {
    for (attempt, phase) in [(0, Phase::Running), (1, Phase::Stopped)] {
        let mut fleet = TestFleet::new(1, json!({}));
        fleet.reconcile(0);
        fleet.set_status(0, ready("Unknown", "Progressing", ""), "Deploying");
        Arc::make_mut(&mut fleet.snapshot.apps[0]).body["status"]["operation"] =
            json!({"attempt": attempt, "failure": "x"});
        assert_eq!(fleet.reconcile(1).phase, Some(phase));
    }
}

#[test]
fn a_release_that_waits_for_a_window_keeps_its_time_and_its_budget() {
    let mut fleet = TestFleet::new(2, json!({"budgets": [{"label": "pair"}], "timeout": "1m"}));
    fleet.snapshot.rollouts[0].spec.app_set = None;
    let revision = std::mem::replace(&mut fleet.snapshot.payload, Payload::Releases(Vec::new()));
    fleet.reconcile(0);
    fleet.site(0).body["status"] = json!({"state": "Ready", "assignment": 1, "upgrade": {}});
    fleet.reconcile(1);

    let releases = std::mem::replace(&mut fleet.snapshot.payload, revision);
    fleet.start("web", "new", json!({}));
    assert_eq!((fleet.reconcile(72_000).counts.pending, fleet.goals().as_str()), (2, "- -"));
    fleet.snapshot.payload = releases;
    fleet.site(0).body["status"]["upgrade"]["startedAt"] = json!(fleet.now);
    assert_eq!([1, 60].map(|seconds| fleet.reconcile_rollout(0, seconds).counts.failed), [0, 1]);
}

#[test]
fn a_site_that_waits_with_an_earlier_release_holds_its_partner_and_takes_the_newer() {
    let strategy = json!({"budgets": [{"label": "pair"}], "canaries": {"count": 0}});
    let mut fleet = TestFleet::new(2, strategy.clone());
    fleet.snapshot.payload = Payload::Releases(Vec::new());
    fleet.snapshot.rollouts[0].spec.app_set = None;
    fleet.reconcile(0);
    fleet.site(0).body = json!({
        "spec": {"maintenanceWindow": {"start": "12:00", "duration": "1h", "timeZone": "UTC"}},
        "status": {"state": "Ready", "assignment": 1, "upgrade": {}},
    });
    fleet.start("web", "fix", strategy);
    fleet.snapshot.rollouts[1].spec.app_set = None;
    let goals = |fleet: &TestFleet| {
        Vec::from_iter(fleet.assignments_on(Track::Release).into_iter().map(|last| last?.goal))
    };
    fleet.reconcile(1);
    assert_eq!(goals(&fleet), [Some("new".into()), None]);
    fleet.reconcile(12 * 3600);
    assert_eq!(goals(&fleet), [Some("fix".into()), None]);
}

impl TestFleet {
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

#[test]
fn new_values_keep_to_budgets_and_windows_unless_overridden() {
    let window = json!({"start": "12:00", "duration": "1h", "timeZone": "UTC"});
    for (overrides, expected) in [
        (json!({}), [true, false, false, false]),
        (json!({"ignoreWindows": true}), [true, false, true, false]),
        (json!({"ignoreBudgets": true}), [true, true, false, false]),
    ] {
        let mut fleet = TestFleet::new(4, json!({"budgets": [{"label": "pair"}]}));
        fleet.snapshot.payload = Payload::Values;
        fleet.site(2).body["spec"]["maintenanceWindow"] = window.clone();
        for app in &mut fleet.snapshot.apps[..3] {
            let pending = json!({"inputs": "new", "rollout": "values"}).to_string();
            let annotations = Arc::make_mut(app).metadata.annotations.get_or_insert_default();
            annotations.insert(farside_api::app_set::PENDING_CHANGE.into(), pending);
        }
        let mut spec = overrides.clone();
        spec["appSet"] = json!("web");
        spec["changes"] = json!("v");
        spec["strategy"] = json!({"canaries": {"count": 0}});
        fleet.start_other("values", spec);
        fleet.reconcile(0);
        assert_eq!(fleet.started(Track::Values("web")), expected, "{overrides}");
    }
}

#[test]
fn a_pin_that_fails_holds_the_others_until_it_is_tried_again_and_works() {
    let mut fleet = TestFleet::pinned(4);
    fleet.reconcile(0);
    assert_eq!(fleet.started(Track::Pinned), [true, false, false, false]);
    let report = |fleet: &mut TestFleet, state: &str, release: &str| {
        fleet.site(0).body["status"] =
            json!({"state": state, "release": release, "assignment": 1, "observedGeneration": 1});
    };
    report(&mut fleet, "Blocked", "old");
    assert_eq!([1, 1].map(|seconds| fleet.reconcile(seconds).phase), [Some(Phase::Stopped); 2]);

    fleet.site(0).body["spec"]["attempt"] = 1.into();
    report(&mut fleet, "Upgrading", "old");
    assert_eq!([1, 1].map(|seconds| fleet.reconcile(seconds).phase), [Some(Phase::Running); 2]);
    assert_eq!(fleet.started(Track::Pinned), [true, false, false, false]);
    report(&mut fleet, "Ready", "new");
    fleet.reconcile(1);
    assert_eq!(fleet.started(Track::Pinned), [true, true, true, false]);
}

#[test]
fn a_pin_that_is_taken_back_leaves_its_site_on_the_release_that_it_ran() {
    let mut fleet = TestFleet::pinned(2);
    fleet.snapshot.rollouts[0].spec.strategy.roll_back = true;
    fleet.reconcile(0);
    fleet.site(0).body["status"] =
        json!({"state": "Blocked", "release": "old", "assignment": 1, "observedGeneration": 1});
    fleet.reconcile(1);
    fleet.reconcile(1);
    let effective = |fleet: &TestFleet| {
        farside_api::site::SiteSpec::effective(&fleet.snapshot.sites[0]).unwrap().release
    };
    assert_eq!(effective(&fleet).as_deref(), Some("old"));
    assert_eq!(fleet.started(Track::Pinned), [true, false]);
    fleet.site(0).body["spec"]["release"] = "newer".into();
    assert_eq!(effective(&fleet).as_deref(), Some("newer"));
}

#[test]
fn bootstrap_variables_go_to_one_of_a_pair_and_a_failure_takes_them_back() {
    let mut fleet = TestFleet::pinned(3);
    fleet.snapshot.rollouts.clear();
    fleet.snapshot.payload = Payload::Values;
    for index in 0..2 {
        fleet.site(index).body["status"]["bootstrap"] =
            json!({"digest": "old", "pending": "new", "rollout": "files"});
    }
    let strategy = json!({"canaries": {"count": 0}, "rollBack": true, "timeout": "1m"});
    fleet.start_other("files", json!({"changes": "variables", "strategy": strategy}));
    fleet.reconcile(0);
    assert_eq!(fleet.reconcile(1).counts.in_progress, 1, "it is Ready, but has not followed yet");
    fleet.site(0).body["status"]["bootstrap"] = json!({"digest": "new", "assignment": 1});
    fleet.set_failed(0, "no route");
    assert!(fleet.reconcile(60).undoing);
    fleet.reconcile(1);
    let undo = fleet.assignments_on(Track::Bootstrap).remove(0).unwrap();
    assert_eq!((undo.undoes, undo.goal.as_deref()), (true, Some("old")));
    assert_eq!(fleet.started(Track::Bootstrap), [true, false, false]);
}

#[test]
fn the_gate_gives_each_state_and_reason_its_health() {
    use SiteHealth::*;
    let assert_health = |track, app: Value, nf_state: &str, site_state: &str, expected| {
        let mut fleet = TestFleet::new(1, json!({}));
        fleet.set_status(0, app.clone(), nf_state);
        fleet.site(0).body["status"] =
            json!({"state": site_state, "release": "old", "assignment": 0});
        let mut cache = SummaryCache::default();
        cache.refresh(&fleet.snapshot, &fleet.snapshot.rollouts[0], &[]);
        let assignment = Assignment { goal: Some("old".into()), ..Assignment::default() };
        let index = SiteIndex::new(&cache);
        let health = index.iter().next().unwrap().health(track, &assignment);
        assert_eq!(discriminant(&health), discriminant(expected), "{app} {nf_state} {site_state}");
    };
    let [progressing, unhealthy, failed] = [Progressing, Unhealthy, Failed].map(|h| h("".into()));
    let healthy = Healthy(None);
    for (reasons, status, expected) in [
        ("Uploaded,Applied", "True", &healthy),
        ("Progressing", "Unknown", &progressing),
        ("NotReady", "False", &unhealthy),
        ("Unknown,Applied,Novel", "Unknown", &Unknown),
        ("Refused,Aborted,Applied,Novel", "False", &failed),
        ("UploadFailed,ApplyFailed,UpdateFailed,RemoveFailed", "False", &failed),
        ("Novel,,ApplyFailed", "True", &Unknown),
    ] {
        for reason in reasons.split(',') {
            assert_health(WEB, ready(status, reason, ""), "Ready", "Ready", expected);
        }
    }
    let applied = || ready("True", "Applied", "");
    for (nf_states, site_states, expected) in [
        ("Ready", "Ready", &healthy),
        ("Deploying", "Ready", &progressing),
        ("Unknown", "Ready", &Unknown),
        ("Not Ready,Failed,Stalled,Terminating,Novel", "Ready", &unhealthy),
        ("Ready", "Degraded,Upgrading", &unhealthy),
        ("Ready", "Blocked", &failed),
        ("Ready", "Waiting,Provisioning,Unknown,Novel", &Unknown),
    ] {
        for nf_state in nf_states.split(',') {
            for site_state in site_states.split(',') {
                assert_health(Track::Release, applied(), nf_state, site_state, expected);
            }
        }
    }
}
