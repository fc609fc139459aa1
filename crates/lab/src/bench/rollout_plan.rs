//! One reconcile of a Rollout over a large fleet: from the objects that watches hold, to the changes and
//! the status.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use farside_api::app_set::{REVISION, Renderer, SET};
use farside_api::rollout::{Assignment, DecodedRollout, Outcome, Track};
use farside_api::{LabelSelector, Object};
use farside_rollout::{Memory, Payload, Snapshot, decide};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, from_value, json};

use super::Measurement;

const SITES: usize = 10_000;
const ROUNDS: usize = 21;
/// Twice as many sites as one reconcile starts.
const CHANGED_ONE_IN: usize = 25;
/// By the last Rollout, at its default limit.
const STARTED_TOGETHER: usize = 10;
const TARGET_MS: f64 = 50.0;

fn each(make: impl Fn(usize, String) -> Value) -> Result<Vec<Arc<Object>>> {
    (0..SITES).map(|at| Ok(Object::from_value(make(at, format!("site-{at:05}")))?.into())).collect()
}

/// In its last wave: a quarter of the sites are done, one in fifty is unreachable, and a third
/// have windows.
fn fleet(now: Timestamp) -> Result<Snapshot> {
    let revision = |at| if at < SITES / 4 { "new" } else { "old" };
    let conditions = json!([{"type": "Ready", "status": "True", "reason": "Ready", "message": "all is well", "lastTransitionTime": now}]);
    let sites = each(|at, name| {
        let assigned = Assignment {
            rollout: format!("web-{}", revision(at)),
            born: now,
            wave: at.min(3),
            attempt: 1,
            goal: Some(revision(at).into()),
            at: now - SignedDuration::from_secs((at / STARTED_TOGETHER) as i64),
            outcome: Some(Outcome::Succeeded),
            ..Assignment::default()
        };
        let labels = json!({"region": format!("r{}", at % 20), "pair": format!("p{}", at / 2)});
        let window =
            json!({"start": format!("{:02}:00", at % 24), "duration": "2h", "timeZone": "UTC"});
        json!({
            "metadata": {"name": name, "labels": labels, "annotations": {Track::AppSet("web").assignment_key(): assigned.to_string()}},
            "spec": {"variables": {"vlan": at.to_string()}, "maintenanceWindow": (at % 3 == 0).then_some(window)},
            "status": {"state": if at % 50 == 49 { "Unknown" } else { "Ready" }, "conditions": conditions},
        })
    })?;
    let apps = each(|at, name| {
        json!({
            "metadata": {"name": format!("web.{name}"), "labels": {SET: "web"}, "annotations": {REVISION: revision(at)}},
            "spec": {"site": name, "attempt": 1},
            "status": {"conditions": conditions},
        })
    })?;
    let functions = each(|_, name| {
        json!({
            "metadata": {"name": format!("web.{name}")},
            "status": {"deployedCluster": name, "nfoNfDeploymentStatus": "Ready", "conditions": conditions},
        })
    })?;
    let waves = json!([{"count": 1}, {"count": 1}]);
    let strategy = json!({"waves": waves, "maxInProgress": 200, "budgets": [{"label": "pair"}, {"label": "region", "maxDown": 400}]});
    let spec = from_value(json!({"appSet": "web", "revision": "new", "strategy": strategy}))?;
    let template = json!({"package": "web", "values": {"vlan": "${vlan:int}", "name": "${site.name}.${labels.region}"}});
    let renderer =
        Renderer::new(from_value(json!({"template": template, "groups": [], "sites": {}}))?);
    Ok(Snapshot {
        budgets: Vec::new(),
        sites,
        apps,
        functions,
        rollouts: vec![DecodedRollout {
            namespace: "default".into(),
            name: "web-new".into(),
            born: now,
            spec,
            status: from_value(json!({"wave": 3}))?,
        }],
        selector: LabelSelector::default(),
        payload: Payload::Revision { renderer: renderer?.into(), removal_limit: 1 },
    })
}

/// A watch gives a new object for each one that has changed.
fn change_some(snapshot: &mut Snapshot, round: usize) {
    for objects in [&mut snapshot.sites, &mut snapshot.apps, &mut snapshot.functions] {
        for object in objects.iter_mut().skip(round % CHANGED_ONE_IN).step_by(CHANGED_ONE_IN) {
            *object = Arc::new(Object::clone(object));
        }
    }
}

pub(super) fn run() -> Result<[Measurement; 2]> {
    let now = Timestamp::now();
    let mut snapshot = fleet(now)?;
    let mut firsts = Vec::new();
    let mut nexts = Vec::new();
    for round in 0..ROUNDS {
        let mut memory = Memory::default();
        for times in [&mut firsts, &mut nexts] {
            change_some(&mut snapshot, round);
            let started = Instant::now();
            let decision = decide(&snapshot, &snapshot.rollouts[0], &mut memory, now);
            times.push(started.elapsed());
            let has_started = decision.starts.len() == 200;
            ensure!(has_started, "the pass did not start its sites, so it shows nothing");
        }
    }
    Ok([
        Measurement::millis_at_most("rollout-plan", super::median(nexts), TARGET_MS),
        Measurement::millis_at_most("rollout-plan-first", super::median(firsts), TARGET_MS),
    ])
}
