//! Rollouts of an AppSet, and the gate that judges each site.

use super::*;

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
