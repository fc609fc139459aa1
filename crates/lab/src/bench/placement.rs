//! Placing 100,000 targets on 100 pods.

use std::time::Instant;

use anyhow::{Result, ensure};
use farside_telemetry::placement::place;

use super::Measurement;

const TARGETS: usize = 100_000;
const PODS: usize = 100;
const TARGET_MS: f64 = 1000.0;

pub(super) fn run() -> Result<Measurement> {
    let names: Vec<_> =
        (0..TARGETS).map(|at| format!("default/site{}-leaf{}", at / 40, at % 40)).collect();
    let targets = Vec::from_iter(names.iter().map(|name| (name.as_str(), None)));
    let pods = Vec::from_iter(0..PODS);
    let start = Instant::now();
    let owners = place(&targets, &pods, None);
    let elapsed = start.elapsed();
    let load = |pod: usize| owners.iter().filter(|owner| **owner == Some(pod)).count();
    ensure!((0..PODS).all(|pod| load(pod) == TARGETS / PODS), "the loads are not even");
    Ok(Measurement::millis_at_most("placement", elapsed, TARGET_MS))
}
