//! An upgrade that `spec.release` asks for waits for its turn in a Rollout, as any other does.

use farside_api::rollout::{Assignment, DecodedRollout, Track};
use farside_api::{command_in, with_context};

use super::rollouts;
use crate::{Result, SiteContext};

/// What a pinned site waits for; `None` once its Rollout has started it. It makes that Rollout.
pub(super) async fn wait_for_rollout(
    context: SiteContext<'_>,
    pin: &str,
) -> Result<Option<String>> {
    let SiteContext { fleet, site, .. } = context;
    if Assignment::for_release(site).is_some_and(|a| a.is_open()) {
        return Ok(None);
    }
    let all = context.rollouts(|all| DecodedRollout::find_for_pin(pin, all).is_some()).await?;
    let name = match DecodedRollout::find_for_pin(pin, &all) {
        Some(rollout) if rollout.is_stopped() => {
            let name = &rollout.name;
            let retry = || command_in(site.namespace(), format_args!("site retry {}", site.name()));
            let command = rollout.advice().unwrap_or_else(retry);
            let held = format!("the upgrade to {pin} is held by Rollout {name}");
            let held = with_context(rollout.message(), held);
            return Ok(Some(format!("{held}; `{command}` tries again")));
        }
        Some(rollout) => rollout.name.clone(),
        None => {
            let manifest = DecodedRollout::for_pin(pin, site, &all);
            rollouts::create(fleet, manifest, Track::Pinned, &all).await?
        }
    };
    Ok(Some(format!("the upgrade to {pin} waits for its turn in Rollout {name}")))
}

/// Whether its Rollout has observed this version of the Site. Until then its nodes get no config, as
/// a new one a moment later would cut their downloads short.
pub(super) async fn is_observed_by_rollout(context: SiteContext<'_>, pin: &str) -> Result<bool> {
    let SiteContext { fleet, site, .. } = context;
    let all = context.rollouts(|_| true).await?;
    let rollout = DecodedRollout::find_for_pin(pin, &all);
    if rollout.is_none_or(|rollout| rollout.status.observed_generation <= 0) {
        return Ok(false);
    }
    let live = fleet.hub().get(&site.object_ref()).await?;
    Ok(live.is_some_and(|live| live.resource_version() == site.resource_version()))
}
