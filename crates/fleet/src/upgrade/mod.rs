//! Which Release a site's nodes are told to run, and where they must wait.

mod applications;
pub(crate) mod bootstrap;
mod pinned;
mod restored;
mod rollouts;

use farside_api::restored::UNCONFIRMED;
use farside_api::rollout::Assignment;
use farside_api::rollout::Track;
use farside_api::site::{SiteSpec, SiteState, SiteStatus, Stage};
use farside_api::upgrade::{Upgrade, path};
use farside_api::{Object, kinds};
use farside_cluster::{ClusterError, Observer};
use jiff::Timestamp;

use self::applications::Updates;
use self::restored::Standing;
use crate::Fleet;
use crate::verdict::Heard;

/// What keeps an upgrade back, beside its nodes.
#[derive(Debug, Default)]
pub(crate) struct Delay {
    pub verdict: Option<(SiteState, String)>,
    pub until: Option<Timestamp>,
    /// What it says of the Rollout that it waits for.
    pub turn: Option<String>,
    /// It is from a backup, and its status now agrees with its nodes.
    pub is_confirmed: bool,
}

/// The Release in the nodes' orders.
pub(crate) fn ordered<'a>(spec: &'a SiteSpec, status: &'a SiteStatus) -> Option<&'a String> {
    status
        .upgrade
        .as_ref()
        .map(|upgrade| &upgrade.release)
        .or(status.release.as_ref())
        .or(spec.release.as_ref())
}

/// The spec that nodes are judged by. Until an upgrade starts, any Release that they run will do.
pub(crate) fn judged(spec: &SiteSpec, status: &SiteStatus) -> SiteSpec {
    let is_waiting = status.upgrade.as_ref().is_some_and(|upgrade| upgrade.started_at.is_none());
    SiteSpec { release: ordered(spec, status).filter(|_| !is_waiting).cloned(), ..spec.clone() }
}

/// One upgrade runs at a time, but `next` takes over from one that has not started or is stuck.
fn choose(status: &mut SiteStatus, next: &str, is_stuck: bool) {
    let fresh = |started_at| {
        Some(Upgrade { release: next.into(), started_at, hold: None, applications: Vec::new() })
    };
    match &status.upgrade {
        Some(upgrade) if upgrade.release == next => {}
        None if status.release.as_deref() == Some(next) => {}
        None => status.upgrade = fresh(None),
        // A fix does not wait for the next window, and nor does calling it off.
        Some(upgrade) if is_stuck || upgrade.started_at.is_none() || status.release.is_none() => {
            status.upgrade = fresh(upgrade.started_at)
        }
        Some(_) => {}
    }
}

fn have_passed(nodes: &[Heard], release: &str, stage: Stage) -> bool {
    let has = |(_, report): &Heard| {
        report
            .and_then(|report| report.progress.as_ref())
            .is_some_and(|progress| progress.release == release && progress.has_passed(stage))
    };
    !nodes.is_empty() && nodes.iter().all(has)
}

pub(crate) async fn advance(
    fleet: &Fleet,
    observer: &Observer,
    site: &Object,
    spec: &SiteSpec,
    status: &mut SiteStatus,
    nodes: &[Heard<'_>],
) -> Result<Delay, ClusterError> {
    if site.annotation(UNCONFIRMED).is_some() {
        let (reports, name) = (Vec::from_iter(nodes.iter().map(|heard| heard.1)), site.name());
        let is_settled = fleet.switchboard.settles().is_none();
        return Ok(match restored::judge(spec.release.as_ref(), status, &reports, is_settled) {
            Standing::Ahead(release) => {
                let why = format!(
                    "it runs {release}, which is ahead of the backup, so it gets no orders; push that Release if the hub lacks it, and keep it with `farside site upgrade {name} --to {release}`"
                );
                Delay { verdict: Some((SiteState::Blocked, why)), ..Delay::default() }
            }
            standing => Delay { is_confirmed: standing == Standing::Confirmed, ..Delay::default() },
        });
    }
    let Some(wanted) = &spec.release else { return Ok(Delay::default()) };
    // A site that has nothing else to do downloads what a Rollout will soon ask of it.
    let is_idle = status.release.as_ref() == Some(wanted)
        && status.upgrade.as_ref().is_none_or(|upgrade| upgrade.started_at.is_none())
        && site.at("/spec/release").is_none();
    let ahead = site.annotation(&Track::Release.ahead()).filter(|_| is_idle).map(String::from);
    let wanted = ahead.as_ref().unwrap_or(wanted);
    if status.upgrade.is_none() && status.release.as_ref() == Some(wanted) {
        let undone = Assignment::of_release(site).filter(|assigned| assigned.undoes);
        let turn = undone.and_then(|assigned| {
            Some(format!(
                "Rollout {} has taken back its upgrade to {}",
                assigned.rollout, assigned.pin?
            ))
        });
        return Ok(Delay { turn, ..Delay::default() });
    }
    let all = fleet.releases.decode(observer.list(fleet.hub(), &kinds::RELEASE, "", "").await?);
    let find = |name: &str| all.iter().find(|(own, _)| own == name).map(|(_, release)| release);
    let (now, mut delay) = (
        Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default(),
        Delay::default(),
    );
    let is_stuck = status.state == Some(SiteState::Blocked);
    match (status.release.as_deref().and_then(find), find(wanted)) {
        (_, None) => {}
        (None, Some(_)) => choose(status, wanted, is_stuck),
        (Some(from), Some(to)) => match path(from, (wanted, to), &all) {
            Ok(stops) => choose(status, stops[0], is_stuck),
            Err(why) => delay.verdict = Some((SiteState::Blocked, why)),
        },
    }
    let is_first_or_off =
        |upgrade: &Upgrade| status.release.as_ref().is_none_or(|own| *own == upgrade.release);
    let Some(mut upgrade) = status.upgrade.clone() else { return Ok(delay) };
    if upgrade.started_at.is_none() {
        // The Rollout has judged whether its undo can wait for the window.
        let assigned = Assignment::of_release(site).filter(|assigned| assigned.outcome.is_none());
        let emergency = spec.emergency.as_ref();
        let ignores_window = assigned
            .is_some_and(|assigned| assigned.undoes || assigned.ignores_window)
            || emergency.is_some_and(|emergency| emergency.ignore_windows);
        let window = spec
            .maintenance_window
            .as_ref()
            .filter(|_| !ignores_window && !is_first_or_off(&upgrade));
        if let Some(pin) = site.text("/spec/release")
            && !is_first_or_off(&upgrade)
            && !emergency.is_some_and(|emergency| emergency.ignore_budgets)
        {
            delay.turn = pinned::turn(fleet, observer, site, pin).await?;
            if delay.turn.is_some()
                && site.body["status"]["upgrade"].is_null()
                && !pinned::is_judged(fleet, observer, site, pin).await?
            {
                status.upgrade = None;
                return Ok(delay);
            }
        }
        match window.map_or(Ok(None), |window| window.opens(now)) {
            Ok(_) if ahead.is_some() => {}
            Ok(None) => upgrade.started_at = delay.turn.is_none().then_some(now),
            Ok(Some(opens)) => delay.until = Some(opens),
            Err(why) => delay.verdict = Some((SiteState::Blocked, why)),
        }
    }
    upgrade.hold = Some(Stage::Agent);
    if upgrade.started_at.is_some() {
        let named = find(&upgrade.release).map_or(&[][..], |release| &release.applications);
        let has_kubernetes = have_passed(nodes, &upgrade.release, Stage::Storage);
        let updates = Updates::of(fleet, observer, site, spec, named).await?;
        (upgrade.hold, upgrade.applications) = updates.plan(has_kubernetes, &upgrade.applications);
        delay.verdict = delay.verdict.or(updates.verdict(&upgrade.applications));
    }
    if upgrade.hold.is_none() && have_passed(nodes, &upgrade.release, Stage::Finish) {
        if status.release.as_ref() != Some(&upgrade.release) {
            status.previous_release = status.release.replace(upgrade.release);
        }
        status.upgrade = None;
        // The next stop, if there is one, follows at once.
        return Box::pin(advance(fleet, observer, site, spec, status, nodes)).await;
    }
    status.upgrade = Some(upgrade);
    Ok(delay)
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
            let upgrade = |(release, started_at): (&str, _)| Upgrade {
                release: release.into(),
                started_at,
                hold: None,
                applications: Vec::new(),
            };
            let mut status = SiteStatus {
                release: Some("a".into()),
                upgrade: running.map(upgrade),
                ..SiteStatus::default()
            };
            choose(&mut status, next, is_stuck);
            assert_eq!(status.upgrade, expected.map(upgrade));
        }
    }
}
