//! Which Release a site's nodes are told to run, and where they must wait.

mod applications;
pub(crate) mod bootstrap;
mod pinned;
mod restored;
mod rollouts;

use farside_api::kinds;
use farside_api::restored::UNCONFIRMED;
use farside_api::rollout::{Assignment, Track, pinned_release};
use farside_api::site::{SiteSpec, SiteState, SiteStatus, Stage};
use farside_api::upgrade::{Upgrade, path};
use jiff::Timestamp;

use self::applications::AppUpdates;
use self::restored::RestoreCheck;
use crate::health::NodeReport;
use crate::{Result, SiteContext};

/// What an upgrade waits for, other than its nodes.
#[derive(Debug, Default)]
pub(crate) struct UpgradeWait {
    /// Takes the place of a healthy state of the Site.
    pub state: Option<(SiteState, String)>,
    pub window_opens_at: Option<Timestamp>,
    /// Names the Rollout that it waits for.
    pub rollout_message: Option<String>,
    /// It is from a backup, and its status now agrees with its nodes.
    pub is_confirmed: bool,
}

/// The Release in the nodes' config.
pub(crate) fn target_release<'a>(spec: &'a SiteSpec, status: &'a SiteStatus) -> Option<&'a String> {
    let upgrading_to = status.upgrade.as_ref().map(|upgrade| &upgrade.release);
    upgrading_to.or(status.release.as_ref()).or(spec.release.as_ref())
}

/// The spec that nodes are checked against. Until an upgrade starts, any Release that they run will do.
pub(crate) fn spec_for_health_check(spec: &SiteSpec, status: &SiteStatus) -> SiteSpec {
    let is_waiting = status.upgrade.as_ref().is_some_and(|upgrade| upgrade.started_at.is_none());
    let release = target_release(spec, status).filter(|_| !is_waiting).cloned();
    SiteSpec { release, ..spec.clone() }
}

/// One upgrade runs at a time, but `next` takes over from one that has not started or is stuck.
fn select_upgrade(status: &mut SiteStatus, next: &str, is_stuck: bool) {
    let new_upgrade = |started_at| Some(Upgrade::new(next, started_at));
    match &status.upgrade {
        Some(upgrade) if upgrade.release == next => {}
        None if status.release.as_deref() == Some(next) => {}
        None => status.upgrade = new_upgrade(None),
        // A fix does not wait for the next window, and nor does calling it off.
        Some(upgrade) if is_stuck || upgrade.started_at.is_none() || status.release.is_none() => {
            status.upgrade = new_upgrade(upgrade.started_at)
        }
        Some(_) => {}
    }
}

fn have_passed(nodes: &[NodeReport], release: &str, stage: Stage) -> bool {
    let has = |(_, report): &NodeReport| {
        let progress = report.and_then(|report| report.progress.as_ref());
        progress.is_some_and(|progress| progress.release == release && progress.has_passed(stage))
    };
    !nodes.is_empty() && nodes.iter().all(has)
}

pub(crate) async fn advance(
    context: SiteContext<'_>,
    spec: &SiteSpec,
    status: &mut SiteStatus,
    nodes: &[NodeReport<'_>],
) -> Result<UpgradeWait> {
    let SiteContext { fleet, observer, site } = context;
    let mut wait = UpgradeWait::default();
    if site.annotation(UNCONFIRMED).is_some() {
        let reports = Vec::from_iter(nodes.iter().map(|node| node.1));
        let name = site.name();
        let is_settled = fleet.connections.grace_period_end().is_none();
        match restored::check(spec.release.as_ref(), status, &reports, is_settled) {
            RestoreCheck::Ahead(release) => {
                let message = format!(
                    "it runs {release}, which is ahead of the backup, so it gets no node config; push that Release if the hub lacks it, and keep it with `farside site upgrade {name} --to {release} -n {}`",
                    site.namespace()
                );
                wait.state = Some((SiteState::Blocked, message));
            }
            check => wait.is_confirmed = check == RestoreCheck::Confirmed,
        }
        return Ok(wait);
    }
    let Some(desired) = &spec.release else { return Ok(wait) };
    // A site that has nothing else to do downloads what a Rollout will soon ask of it.
    let is_idle = status.release.as_ref() == Some(desired)
        && status.upgrade.as_ref().is_none_or(|upgrade| upgrade.started_at.is_none())
        && pinned_release(site).is_none();
    let prefetch =
        site.annotation(&Track::Release.prefetch_key()).filter(|_| is_idle).map(String::from);
    let desired = prefetch.as_ref().unwrap_or(desired);
    if status.upgrade.is_none() && status.release.as_ref() == Some(desired) {
        let undone = Assignment::for_release(site).filter(|assignment| assignment.undoes);
        wait.rollout_message = undone.and_then(|Assignment { rollout, pin, .. }| {
            Some(format!("Rollout {rollout} has rolled back its upgrade to {}", pin?))
        });
        return Ok(wait);
    }
    let all = fleet.releases.decode(observer.list(fleet.hub(), &kinds::RELEASE, "", "").await?);
    let find = |name: &str| all.iter().find(|(other, _)| other == name).map(|(_, release)| release);
    let now = Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default();
    let is_stuck = status.state == Some(SiteState::Blocked);
    match (status.release.as_deref().and_then(find), find(desired)) {
        (_, None) => {}
        (None, Some(_)) => select_upgrade(status, desired, is_stuck),
        (Some(from), Some(to)) => match path(from, (desired, to), &all) {
            Ok(stops) => select_upgrade(status, stops[0], is_stuck),
            Err(error) => wait.state = Some((SiteState::Blocked, error.to_string())),
        },
    }
    let Some(mut upgrade) = status.upgrade.clone() else { return Ok(wait) };
    let is_first_or_cancelled = status.release.as_ref().is_none_or(|now| *now == upgrade.release);
    if upgrade.started_at.is_none() {
        // The Rollout has decided whether its undo can wait for the window.
        let assignment = Assignment::for_release(site).filter(|a| a.is_open());
        let emergency = spec.emergency.as_ref();
        let ignores_window = assignment
            .is_some_and(|assignment| assignment.undoes || assignment.ignores_window)
            || emergency.is_some_and(|emergency| emergency.ignore_windows);
        let needs_window = !ignores_window && !is_first_or_cancelled;
        let window = spec.maintenance_window.as_ref().filter(|_| needs_window);
        if let Some(pin) = pinned_release(site)
            && !is_first_or_cancelled
            && !emergency.is_some_and(|emergency| emergency.ignore_budgets)
        {
            wait.rollout_message = pinned::wait_for_rollout(context, pin).await?;
            if wait.rollout_message.is_some()
                && site.status::<SiteStatus>().is_ok_and(|stored| stored.upgrade.is_none())
                && !pinned::is_observed_by_rollout(context, pin).await?
            {
                status.upgrade = None;
                return Ok(wait);
            }
        }
        match window.map_or(Ok(None), |window| window.opens(now)) {
            Ok(_) if prefetch.is_some() => {}
            Ok(None) => upgrade.started_at = wait.rollout_message.is_none().then_some(now),
            Ok(Some(opens)) => wait.window_opens_at = Some(opens),
            Err(error) => wait.state = Some((SiteState::Blocked, error.to_string())),
        }
    }
    upgrade.hold = Some(Stage::Agent);
    if upgrade.started_at.is_some() {
        let applications = find(&upgrade.release).map_or(&[][..], |release| &release.applications);
        let has_kubernetes = have_passed(nodes, &upgrade.release, Stage::Storage);
        let updates = AppUpdates::observe(context, spec, applications).await?;
        (upgrade.hold, upgrade.applications) = updates.plan(has_kubernetes, &upgrade.applications);
        wait.state = wait.state.or(updates.site_state(&upgrade.applications));
    }
    if upgrade.hold.is_none() && have_passed(nodes, &upgrade.release, Stage::Finish) {
        if status.release.as_ref() != Some(&upgrade.release) {
            status.previous_release = status.release.replace(upgrade.release);
        }
        status.upgrade = None;
        // The next stop, if there is one, follows at once.
        return Box::pin(advance(context, spec, status, nodes)).await;
    }
    status.upgrade = Some(upgrade);
    Ok(wait)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_target_waits_unless_the_upgrade_is_stuck_or_unstarted() {
        let time = Some(Timestamp::UNIX_EPOCH);
        for (running, next, is_stuck, expected) in [
            (None, "a", false, None),
            (None, "b", false, Some(("b", None))),
            (Some(("b", None)), "c", false, Some(("c", None))),
            (Some(("b", time)), "c", false, Some(("b", time))),
            (Some(("b", time)), "c", true, Some(("c", time))),
            (Some(("b", time)), "a", true, Some(("a", time))),
        ] {
            let upgrade = |(release, started_at)| Upgrade::new(release, started_at);
            let mut status = SiteStatus {
                release: Some("a".into()),
                upgrade: running.map(upgrade),
                ..SiteStatus::default()
            };
            select_upgrade(&mut status, next, is_stuck);
            assert_eq!(status.upgrade, expected.map(upgrade));
        }
    }
}
