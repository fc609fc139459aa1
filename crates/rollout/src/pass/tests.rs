use std::sync::Arc;

use farside_api::app::APP_REVISION;
use farside_api::app_set::{REVISION, Renderer, SET};
use farside_api::{LabelSelector, Object};
use serde_json::{Value, from_value, json};

use super::*;

const WEB: Track = Track::AppSet("web");

/// Sites `s0`, `s1` and so on, in pairs, that all run the revision `old`.
struct Fleet {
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

impl Fleet {
    fn new(size: usize, strategy: Value) -> Self {
        let site = |at: usize| {
            let metadata =
                json!({"name": format!("s{at}"), "labels": {"pair": (at / 2).to_string()}});
            object(
                json!({"metadata": metadata, "spec": {"variables": {"v": "1"}}, "status": {"state": "Ready"}}),
            )
        };
        let revision = json!({"template": {"package": "p", "values": {"a": "${v}"}}, "groups": [], "sites": {}});
        let snapshot = Snapshot {
            sites: (0..size).map(site).collect(),
            apps: vec![Arc::default(); size],
            functions: vec![Arc::default(); size],
            rollouts: Vec::new(),
            budgets: Vec::new(),
            selector: LabelSelector::default(),
            cargo: Cargo::Revision {
                renderer: Renderer::new(from_value(revision).unwrap()).unwrap().into(),
                removal_limit: 1,
            },
        };
        let mut fleet = Self { snapshot, memory: Memory::default(), now: Timestamp::UNIX_EPOCH };
        (0..size).for_each(|at| fleet.show(at, ready("True", "Applied", ""), "Ready"));
        fleet.start("web", "new", strategy);
        fleet
    }

    fn start(&mut self, set: &str, revision: &str, strategy: Value) {
        let spec =
            from_value(json!({"appSet": set, "revision": revision, "strategy": strategy})).unwrap();
        let name = Known::next_name(set, &self.snapshot.rollouts);
        self.snapshot.rollouts.push(Known {
            name,
            born: self.now,
            spec,
            status: RolloutStatus::default(),
        });
    }

    fn assigned(&self, at: usize) -> Option<Assignment> {
        WEB.assignment(&self.snapshot.sites[at])
    }

    /// The site's App and NFDeployment say this, of whatever it has been assigned.
    fn show(&mut self, at: usize, app: Value, function: &str) {
        let (goal, attempt) =
            self.assigned(at).map_or(("old".into(), 0), |own| (own.goal.unwrap(), own.attempt));
        let (name, site) = (format!("web.s{at}"), format!("s{at}"));
        self.snapshot.apps[at] = object(json!({
            "metadata": {"name": name, "generation": 1, "labels": {SET: "web"}, "annotations": {REVISION: goal}},
            "spec": {"site": site, "attempt": attempt},
            "status": {"observedGeneration": 1, "revision": attempt, "releases": [{}], "conditions": app},
        }));
        self.snapshot.functions[at] = object(json!({
            "metadata": {"name": name, "generation": 1, "annotations": {APP_REVISION: attempt.to_string()}},
            "status": {"observedGeneration": 1, "deployedCluster": site, "nfoNfDeploymentStatus": function},
        }));
    }

    fn heal(&mut self, at: usize) {
        self.show(at, ready("True", "Applied", ""), "Ready");
    }

    fn fail(&mut self, at: usize, cause: &str) {
        self.show(at, ready("False", "ApplyFailed", cause), "Failed");
    }

    fn site(&mut self, at: usize) -> &mut Object {
        Arc::make_mut(&mut self.snapshot.sites[at])
    }

    /// One pass of a Rollout, some seconds on.
    fn pass_of(&mut self, rollout: usize, seconds: i64) -> RolloutStatus {
        self.now += jiff::SignedDuration::from_secs(seconds);
        let decision =
            decide(&self.snapshot, &self.snapshot.rollouts[rollout], &mut self.memory, self.now);
        self.write(decision.notes);
        self.write(decision.starts);
        self.snapshot.rollouts[rollout].status = decision.status.clone();
        decision.status
    }

    fn write(&mut self, changes: Vec<(usize, Annotations)>) {
        for (at, change) in changes {
            let annotations = self.site(at).metadata.annotations.get_or_insert_default();
            for (key, value) in change {
                annotations.remove(&key);
                annotations.extend(value.map(|value| (key, value)));
            }
        }
    }

    fn pass(&mut self, seconds: i64) -> RolloutStatus {
        self.pass_of(self.snapshot.rollouts.len() - 1, seconds)
    }

    fn goals(&self) -> String {
        let goal = |at| self.assigned(at).and_then(|own| own.goal).unwrap_or("-".into());
        (0..self.snapshot.sites.len()).map(goal).collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn a_ready_that_is_left_over_counts_for_nothing() {
    let mut fleet = Fleet::new(2, json!({"soak": "0s"}));
    let old = fleet.snapshot.functions[0].clone();
    assert_eq!((fleet.pass(0).counts.in_progress, fleet.pass(1).counts.succeeded), (1, 0));
    fleet.heal(0);
    let new = std::mem::replace(&mut fleet.snapshot.functions[0], old);
    assert_eq!(fleet.pass(1).counts.succeeded, 0);
    fleet.snapshot.functions[0] = new.clone();
    Arc::make_mut(&mut fleet.snapshot.functions[0]).metadata.generation = Some(2);
    assert_eq!(fleet.pass(1).counts.succeeded, 0);
    fleet.snapshot.functions[0] = new;
    assert_eq!((fleet.pass(1).counts.succeeded, fleet.goals().as_str()), (1, "new new"));
}

#[test]
fn a_soak_must_be_watched_whole_and_a_failure_in_it_stands() {
    let mut fleet = Fleet::new(2, json!({"soak": "10s"}));
    fleet.pass(0);
    fleet.heal(0);
    fleet.pass(1);
    // A restart, and then a site out of sight, each start the soak again.
    fleet.memory = Memory::default();
    assert_eq!(fleet.pass(60).counts.succeeded, 0);
    fleet.show(0, ready("Unknown", "Unknown", ""), "Unknown");
    fleet.pass(5);
    fleet.heal(0);
    assert_eq!((fleet.pass(6).counts.succeeded, fleet.pass(9).counts.succeeded), (0, 0));
    fleet.show(0, ready("True", "Applied", ""), "Not Ready");
    assert!(fleet.pass(0).failures[0].message.starts_with("it did not stay healthy"));
    fleet.heal(0);
    assert_eq!((fleet.pass(60).phase, fleet.goals().as_str()), (Some(Phase::Stopped), "new -"));
    fleet.snapshot.rollouts[0].spec.attempt = 1;
    assert_eq!(
        (fleet.pass(0).phase, fleet.assigned(0).unwrap().attempt),
        (Some(Phase::Running), 2)
    );
}

/// Otherwise a hub that died between the two would soak the first site anew, beside its partner.
#[test]
fn an_outcome_is_written_before_the_start_that_it_allows() {
    let mut fleet = Fleet::new(2, json!({"soak": "0s", "budgets": [{"label": "pair"}]}));
    fleet.pass(0);
    fleet.heal(0);
    let decision =
        decide(&fleet.snapshot, &fleet.snapshot.rollouts[0], &mut fleet.memory, fleet.now);
    fleet.write(decision.notes);
    assert_eq!(fleet.assigned(0).unwrap().outcome, Some(Outcome::Succeeded));
    assert_eq!(fleet.goals(), "new -");
    fleet.write(decision.starts);
    assert_eq!(fleet.goals(), "new new");
}

#[test]
fn a_slow_site_fails_and_a_lost_one_does_not() {
    let mut fleet = Fleet::new(
        4,
        json!({"canaries": {"count": 0}, "timeout": "1m", "soak": "0s", "tolerate": 1, "maxInProgress": 2}),
    );
    fleet.pass(0);
    fleet.show(0, ready("Unknown", "Progressing", "cannot pull"), "Deploying");
    fleet.site(1).body["status"]["state"] = "Unknown".into();
    fleet.site(3).body["spec"]["variables"] = json!({});
    assert_eq!((fleet.pass(0).counts.in_progress, fleet.pass(59).counts.in_progress), (2, 2));
    let status = fleet.pass(1);
    assert_eq!(
        status.counts,
        Counts { failed: 1, unreachable: 1, in_progress: 1, skipped: 1, ..Counts::default() }
    );
    assert_eq!(status.failures[0].to_string(), "s0: not healthy after 1m: cannot pull");
    assert!(status.waits.iter().any(|wait| wait.to_string() == "s3: it lacks the variable v"));
    fleet.heal(2);
    assert_eq!(fleet.pass(1).phase, Some(Phase::Completed));
    fleet.site(1).body["status"]["state"] = "Ready".into();
    assert_eq!(fleet.pass(3600).counts.in_progress, 1);
    fleet.heal(1);
    assert_eq!(fleet.pass(1).counts.succeeded, 2);
}

#[test]
fn a_budget_that_is_added_later_binds_sites_that_have_not_changed() {
    let mut fleet = Fleet::new(4, json!({"canaries": {"count": 0}, "maxInProgress": 1}));
    fleet.pass(0);
    assert_eq!(fleet.goals(), "new - - -");
    let strategy = json!({"canaries": {"count": 0}, "budgets": [{"label": "pair"}]});
    fleet.snapshot.rollouts[0].spec.strategy = from_value(strategy).unwrap();
    fleet.pass(0);
    assert_eq!(fleet.goals(), "new - new -");
}

#[test]
fn one_rollouts_budget_binds_another() {
    let mut fleet = Fleet::new(4, json!({"budgets": [{"label": "pair"}], "soak": "0s"}));
    fleet.pass(0);
    fleet.start("db", "x", json!({"canaries": {"count": 0}}));
    let has_db = |fleet: &Fleet| {
        fleet
            .snapshot
            .sites
            .iter()
            .map(|site| Track::AppSet("db").assignment(site).is_some())
            .collect::<Vec<_>>()
    };
    fleet.pass(0);
    assert_eq!(has_db(&fleet), [false, false, true, false]);
    fleet.heal(0);
    fleet.pass_of(0, 1);
    assert_eq!(fleet.goals(), "new new - -");
}

#[test]
fn it_rolls_back_by_itself_and_a_newer_change_takes_over() {
    let mut fleet = Fleet::new(4, json!({"soak": "0s", "rollBack": true, "waves": [{"count": 1}]}));
    fleet.pass(0);
    fleet.heal(0);
    fleet.pass(1);
    fleet.fail(1, "no such key");
    assert_eq!(
        (fleet.pass(1).phase, fleet.goals().as_str()),
        (Some(Phase::Undoing), "new new - -")
    );
    assert_eq!((fleet.pass(0).counts.in_progress, fleet.goals().as_str()), (2, "old old - -"));
    fleet.heal(0);
    fleet.fail(1, "still no such key");
    let status = fleet.pass(1);
    assert_eq!(
        (status.phase, status.cause.as_deref()),
        (Some(Phase::Undone), Some("1 failed by wave 1; s1: no such key"))
    );

    fleet.start("web", "fix", json!({"budgets": [{"label": "pair"}]}));
    // It keeps its outcome.
    let kept = fleet.pass_of(0, 1);
    assert_eq!((kept.phase, kept.superseded_by.as_deref()), (Some(Phase::Undone), Some("web-2")));
    assert_eq!(
        (kept.counts, kept.cause),
        (Counts { undone: 1, failed: 1, ..Counts::default() }, status.cause)
    );
    fleet.pass(0);
    assert_eq!(
        (fleet.goals().as_str(), fleet.assigned(1).unwrap().previous.as_deref()),
        ("old fix - -", Some("old"))
    );
}

#[test]
fn a_window_holds_a_site_back_and_it_downloads_meanwhile() {
    let mut fleet = Fleet::new(1, json!({}));
    let window = json!({"start": "01:00", "duration": "1h", "timeZone": "UTC"});
    (fleet.site(0).body["spec"]["maintenanceWindow"], fleet.site(0).body["spec"]["pullFromHub"]) =
        (window, true.into());
    let due =
        decide(&fleet.snapshot, &fleet.snapshot.rollouts[0], &mut Memory::default(), fleet.now).due;
    assert_eq!(due.unwrap().as_second(), 3600);
    fleet.pass(3599);
    assert_eq!(
        (fleet.goals().as_str(), fleet.snapshot.sites[0].annotation(&WEB.ahead())),
        ("-", Some("p"))
    );
    fleet.pass(1);
    assert_eq!(
        (fleet.goals().as_str(), fleet.snapshot.sites[0].annotation(&WEB.ahead())),
        ("new", None)
    );
}

#[test]
fn the_status_stays_small_at_ten_thousand_sites() {
    let strategy = json!({"canaries": {"count": 0}, "maxInProgress": 5000, "toleratePercent": 100, "budgets": [{"label": "pair"}]});
    let mut fleet = Fleet::new(10_000, strategy);
    fleet.pass(0);
    for at in (0..10_000).step_by(2) {
        fleet.fail(at, &format!("cause {at} {}", "x".repeat(2000)));
    }
    let status = fleet.pass(1);
    assert_eq!((status.counts.failed, status.counts.pending), (5000, 5000));
    assert!(json!(status).to_string().len() < 8 << 10, "{status:?}");
}

#[test]
fn a_stop_holds_when_the_failed_site_leaves() {
    let mut fleet = Fleet::new(3, json!({"soak": "0s"}));
    fleet.pass(0);
    fleet.fail(0, "no such key");
    fleet.pass(1);
    fleet.snapshot.selector = "pair=1".parse().unwrap();
    let status = fleet.pass(1);
    assert_eq!(
        (status.phase, status.cause.as_deref()),
        (Some(Phase::Stopped), Some("a canary failed; s0: no such key"))
    );
    assert_eq!(fleet.goals(), "new - -");
    fleet.snapshot.rollouts[0].spec.attempt = 1;
    assert_eq!((fleet.pass(1).wave, fleet.goals().as_str()), (0, "new - new"));
}

#[test]
fn sites_that_turn_up_late_still_meet_the_canary_and_the_approval() {
    let mut fleet = Fleet::new(3, json!({"soak": "0s", "waves": [{"approval": true}]}));
    let give = |fleet: &mut Fleet, variables: Value| {
        (0..3).for_each(|at| fleet.site(at).body["spec"]["variables"] = variables.clone())
    };
    give(&mut fleet, json!({}));
    assert_eq!(fleet.pass(0).completed_at, None);
    give(&mut fleet, json!({"v": "1"}));
    fleet.pass(1);
    fleet.heal(0);
    assert_eq!(
        (fleet.pass(1).phase, fleet.goals().as_str()),
        (Some(Phase::AwaitingApproval), "new - -")
    );
}

#[test]
fn undoing_a_revert_leaves_what_was_there_before_it() {
    let all_at_once = json!({"soak": "0s", "canaries": {"count": 0}});
    let mut fleet = Fleet::new(2, all_at_once.clone());
    fleet.pass(0);
    (0..2).for_each(|at| fleet.heal(at));
    fleet.pass(1);
    fleet.start("web", "bad", json!({}));
    fleet.pass(1);
    fleet.fail(0, "no such key");
    fleet.pass(1);
    fleet.start("web", "new", all_at_once);
    fleet.pass(1);
    fleet.snapshot.rollouts[2].spec.undo = true;
    fleet.pass(1);
    assert_eq!(fleet.goals(), "new new");
}

#[test]
fn an_undo_that_removes_many_apps_waits_for_approval() {
    let mut fleet = Fleet::new(2, json!({"soak": "0s", "canaries": {"count": 0}}));
    fleet.snapshot.apps = vec![Arc::default(); 2];
    fleet.pass(0);
    (0..2).for_each(|at| fleet.heal(at));
    fleet.snapshot.rollouts[0].spec.undo = true;
    assert_eq!(
        (fleet.pass(1).phase, fleet.goals().as_str()),
        (Some(Phase::AwaitingApproval), "new new")
    );
    fleet.snapshot.rollouts[0].spec.confirm_removal = true;
    assert_eq!((fleet.pass(1).phase, fleet.goals().as_str()), (Some(Phase::Undoing), "- -"));
}

#[test]
fn the_failure_of_an_earlier_operation_is_not_charged_to_the_fix() {
    for (attempt, phase) in [(0, Phase::Running), (1, Phase::Stopped)] {
        let mut fleet = Fleet::new(1, json!({}));
        fleet.pass(0);
        fleet.show(0, ready("Unknown", "Progressing", ""), "Deploying");
        Arc::make_mut(&mut fleet.snapshot.apps[0]).body["status"]["operation"] =
            json!({"attempt": attempt, "failure": "x"});
        assert_eq!(fleet.pass(1).phase, Some(phase));
    }
}

#[test]
fn a_release_that_waits_for_a_window_keeps_its_time_and_its_budget() {
    let mut fleet = Fleet::new(2, json!({"budgets": [{"label": "pair"}], "timeout": "1m"}));
    fleet.snapshot.rollouts[0].spec.app_set = None;
    let revision = std::mem::replace(&mut fleet.snapshot.cargo, Cargo::Releases(Vec::new()));
    fleet.pass(0);
    fleet.site(0).body["status"] = json!({"state": "Ready", "assignment": 1, "upgrade": {}});
    fleet.pass(1);

    let releases = std::mem::replace(&mut fleet.snapshot.cargo, revision);
    fleet.start("web", "new", json!({}));
    assert_eq!((fleet.pass(72_000).counts.pending, fleet.goals().as_str()), (2, "- -"));
    fleet.snapshot.cargo = releases;
    fleet.site(0).body["status"]["upgrade"]["startedAt"] = json!(fleet.now);
    assert_eq!((fleet.pass_of(0, 1).counts.failed, fleet.pass_of(0, 60).counts.failed), (0, 1));
}

#[test]
fn a_site_that_waits_with_an_earlier_release_holds_its_partner_and_takes_the_newer() {
    let strategy = json!({"budgets": [{"label": "pair"}], "canaries": {"count": 0}});
    let mut fleet = Fleet::new(2, strategy.clone());
    fleet.snapshot.cargo = Cargo::Releases(Vec::new());
    fleet.snapshot.rollouts[0].spec.app_set = None;
    fleet.pass(0);
    fleet.site(0).body = json!({
        "spec": {"maintenanceWindow": {"start": "12:00", "duration": "1h", "timeZone": "UTC"}},
        "status": {"state": "Ready", "assignment": 1, "upgrade": {}},
    });
    fleet.start("web", "fix", strategy);
    fleet.snapshot.rollouts[1].spec.app_set = None;
    let goals = |fleet: &Fleet| {
        Vec::from_iter(fleet.snapshot.sites.iter().map(|own| Track::Release.assignment(own)?.goal))
    };
    fleet.pass(1);
    assert_eq!(goals(&fleet), [Some("new".into()), None]);
    fleet.pass(12 * 3600);
    assert_eq!(goals(&fleet), [Some("fix".into()), None]);
}

impl Fleet {
    /// Starts a Rollout with this spec, and no soak.
    fn start_other(&mut self, name: &str, mut spec: Value) {
        spec["strategy"]["soak"] = "0s".into();
        self.snapshot.rollouts.push(Known {
            name: name.into(),
            born: self.now,
            spec: from_value(spec).unwrap(),
            status: RolloutStatus::default(),
        });
    }

    fn assigned_on(&self, track: Track) -> Vec<Option<Assignment>> {
        self.snapshot.sites.iter().map(|site| track.assignment(site)).collect()
    }

    /// Sites that run the Release `old`, under a pair budget, all pinned to `new`.
    fn pinned(size: usize) -> Self {
        let mut fleet = Self::new(size, json!({}));
        fleet.snapshot.rollouts.clear();
        fleet.snapshot.budgets = from_value(json!([{"label": "pair"}])).unwrap();
        fleet.snapshot.cargo = Cargo::Releases(Vec::new());
        for at in 0..size {
            fleet.site(at).metadata.generation = Some(1);
            fleet.site(at).body = json!({"spec": {"release": "new"}, "status": {"state": "Ready", "release": "old", "observedGeneration": 1}});
        }
        fleet.start_other("pin", json!({"release": "new", "pinned": true}));
        fleet
    }

    fn started(&self, track: Track) -> Vec<bool> {
        self.assigned_on(track).iter().map(Option::is_some).collect()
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
        let mut fleet = Fleet::new(4, json!({"budgets": [{"label": "pair"}]}));
        fleet.snapshot.cargo = Cargo::Values;
        fleet.site(2).body["spec"]["maintenanceWindow"] = window.clone();
        for app in &mut fleet.snapshot.apps[..3] {
            let pending = json!({"inputs": "new", "rollout": "values"}).to_string();
            Arc::make_mut(app)
                .metadata
                .annotations
                .get_or_insert_default()
                .insert(farside_api::app_set::PENDING_CHANGE.into(), pending);
        }
        let mut spec = overrides.clone();
        (spec["appSet"], spec["changes"], spec["strategy"]) =
            (json!("web"), json!("v"), json!({"canaries": {"count": 0}}));
        fleet.start_other("values", spec);
        fleet.pass(0);
        assert_eq!(fleet.started(Track::Values("web")), expected, "{overrides}");
    }
}

#[test]
fn a_pin_that_fails_holds_the_others_until_it_is_tried_again_and_works() {
    let mut fleet = Fleet::pinned(4);
    fleet.pass(0);
    assert_eq!(fleet.started(Track::Pinned), [true, false, false, false]);
    let report = |fleet: &mut Fleet, state: &str, release: &str| {
        fleet.site(0).body["status"] =
            json!({"state": state, "release": release, "assignment": 1, "observedGeneration": 1});
    };
    report(&mut fleet, "Blocked", "old");
    assert_eq!(
        (fleet.pass(1).phase, fleet.pass(1).phase),
        (Some(Phase::Stopped), Some(Phase::Stopped))
    );

    fleet.site(0).body["spec"]["attempt"] = 1.into();
    report(&mut fleet, "Upgrading", "old");
    assert_eq!(
        (fleet.pass(1).phase, fleet.pass(1).phase),
        (Some(Phase::Running), Some(Phase::Running))
    );
    assert_eq!(fleet.started(Track::Pinned), [true, false, false, false]);
    report(&mut fleet, "Ready", "new");
    fleet.pass(1);
    assert_eq!(fleet.started(Track::Pinned), [true, true, true, false]);
}

#[test]
fn a_pin_that_is_taken_back_leaves_its_site_on_the_release_that_it_ran() {
    let mut fleet = Fleet::pinned(2);
    fleet.snapshot.rollouts[0].spec.strategy.roll_back = true;
    fleet.pass(0);
    fleet.site(0).body["status"] =
        json!({"state": "Blocked", "release": "old", "assignment": 1, "observedGeneration": 1});
    fleet.pass(1);
    fleet.pass(1);
    let in_effect = |fleet: &Fleet| {
        farside_api::site::SiteSpec::in_effect(&fleet.snapshot.sites[0]).unwrap().release
    };
    assert_eq!(
        (in_effect(&fleet).as_deref(), fleet.started(Track::Pinned)),
        (Some("old"), vec![true, false])
    );
    fleet.site(0).body["spec"]["release"] = "newer".into();
    assert_eq!(in_effect(&fleet).as_deref(), Some("newer"));
}

#[test]
fn bootstrap_variables_go_to_one_of_a_pair_and_a_failure_takes_them_back() {
    let mut fleet = Fleet::pinned(3);
    fleet.snapshot.rollouts.clear();
    fleet.snapshot.cargo = Cargo::Values;
    for at in 0..2 {
        fleet.site(at).body["status"]["bootstrap"] =
            json!({"digest": "old", "pending": "new", "rollout": "files"});
    }
    let strategy = json!({"canaries": {"count": 0}, "rollBack": true, "timeout": "1m"});
    fleet.start_other("files", json!({"changes": "variables", "strategy": strategy}));
    fleet.pass(0);
    assert_eq!(fleet.pass(1).counts.in_progress, 1, "it is Ready, but has not followed yet");
    fleet.site(0).body["status"]["bootstrap"] = json!({"digest": "new", "assignment": 1});
    fleet.fail(0, "no route");
    assert!(fleet.pass(60).undoing);
    fleet.pass(1);
    let undo = fleet.assigned_on(Track::Bootstrap).remove(0).unwrap();
    assert_eq!((undo.undoes, undo.goal.as_deref()), (true, Some("old")));
    assert_eq!(fleet.started(Track::Bootstrap), [true, false, false]);
}
