//! A dry run of a Rollout, for `farside rollout plan`.

use farside_api::CauseGroup;
use farside_api::rollout::{DecodedRollout, Strategy};
use jiff::Timestamp;
use serde::Serialize;

use crate::decide::status::{count_sites, group_waits};
use crate::observe::{SiteObserver, SiteTimers};
use crate::plan::{Availability, Constraints, Gate, SitePhase, plan};
use crate::site_index::SiteIndex;
use crate::snapshot::Snapshot;
use crate::summary::SummaryCache;

/// What a Rollout would do, if every site that it started succeeded.
#[derive(Debug, Serialize)]
pub struct DryRun {
    /// Each wave's sites, from the canaries on.
    pub waves: Vec<Vec<String>>,
    /// The sites that have it already.
    pub current: u32,
    /// Those that would first wait for their windows.
    pub closed: Vec<String>,
    /// Those that it would not reach.
    pub left: Vec<CauseGroup>,
    /// It would never get past its canaries.
    pub lacks_canary: bool,
}

pub fn dry_run(snapshot: &Snapshot, rollout: &DecodedRollout, now: Timestamp) -> DryRun {
    let strategy = Strategy { max_in_progress: Some(u32::MAX), ..rollout.spec.strategy.clone() };
    let mut timers = SiteTimers::default();
    let mut summaries = SummaryCache::default();
    let budgets = snapshot.budgets_for(rollout);
    summaries.refresh(snapshot, rollout, &budgets);
    let site_index = SiteIndex::new(&summaries);
    let mut observer = SiteObserver::new(snapshot, rollout, &strategy, &mut timers, now);
    let mut sites: Vec<_> = site_index.iter().map(|objects| observer.observe(objects).0).collect();
    let closed =
        sites.iter().filter(|site| site.is_window_closed).map(|site| site.name.into()).collect();
    let current = count_sites(&sites, false).succeeded;
    let mut constraints =
        Constraints { approved: Some(usize::MAX), ..Constraints::new(&strategy, &budgets) };
    let mut waves = vec![Vec::new(); strategy.all_waves().len()];
    loop {
        for site in &mut sites {
            site.is_window_closed = false;
            if site.availability == Availability::Changing {
                site.availability = Availability::Available;
            }
            if site.is_in_progress() {
                site.phase = SitePhase::Succeeded;
            }
        }
        let plan = plan(&constraints, &sites);
        if plan.starts.is_empty() {
            let left = group_waits(&sites, &plan, usize::MAX);
            let lacks_canary = plan.gate == Gate::NoCanary;
            return DryRun { waves, current, closed, left, lacks_canary };
        }
        constraints.wave_reached = plan.wave;
        for (index, wave) in plan.starts {
            waves[wave].push(sites[index].name.into());
            sites[index].phase = SitePhase::Succeeded;
            sites[index].availability = Availability::Available;
            sites[index].wave = Some(wave);
        }
    }
}
