//! Rollouts of a Release, a pin or a variable.

use super::*;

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
