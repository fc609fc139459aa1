//! An upgrade that `spec.release` asks for waits for its turn in a Rollout, as any other does.

use farside_api::Object;
use farside_api::rollout::Phase;
use farside_api::rollout::Track;
use farside_api::rollout::{Assignment, Known};
use farside_cluster::{ClusterError, Observer};

use super::rollouts;
use crate::Fleet;

/// What a pinned site waits for; `None` once its Rollout has started it. It makes that Rollout.
pub(super) async fn turn(
    fleet: &Fleet,
    observer: &Observer,
    site: &Object,
    pin: &str,
) -> Result<Option<String>, ClusterError> {
    if Assignment::of_release(site).is_some_and(|assigned| assigned.outcome.is_none()) {
        return Ok(None);
    }
    let all =
        rollouts::list(fleet, observer, site, |all| Known::of_pin(pin, all).is_some()).await?;
    let name = match Known::of_pin(pin, &all) {
        Some(rollout) if rollout.is_stopped() => {
            let name = &rollout.name;
            let command = match rollout.status.phase {
                Some(Phase::Stopped) => format!("rollout resume {name}"),
                _ => format!("site retry {}", site.name()),
            };
            return Ok(Some(format!(
                "the upgrade to {pin} is held by Rollout {name}: {}; `farside {command}` tries again",
                rollout.message()
            )));
        }
        Some(rollout) => rollout.name.clone(),
        None => {
            rollouts::create(fleet, Known::for_pin(pin, site, &all), Track::Pinned, &all).await?
        }
    };
    Ok(Some(format!("the upgrade to {pin} waits for its turn in Rollout {name}")))
}

/// Whether its Rollout has looked at the site as it is here. Until then its nodes get no orders, as
/// new ones a moment later would cut their downloads short.
pub(super) async fn is_judged(
    fleet: &Fleet,
    observer: &Observer,
    site: &Object,
    pin: &str,
) -> Result<bool, ClusterError> {
    let all = rollouts::list(fleet, observer, site, |_| true).await?;
    Ok(Known::of_pin(pin, &all).is_some_and(|rollout| rollout.status.observed_generation > 0)
        && fleet
            .hub()
            .get(&site.reference())
            .await?
            .is_some_and(|now| now.version() == site.version()))
}
