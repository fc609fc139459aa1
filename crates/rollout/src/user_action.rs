//! The change to a Rollout's spec that a command such as `pause` or `undo` asks for.

use farside_api::rollout::{Action, DecodedRollout, Phase};
use farside_api::{Error, Result};
use serde_json::{Value, json};

/// The merge patch of the spec, and the phase that it should lead to.
pub fn action_patch(
    rollout: &DecodedRollout,
    action: Action,
    ignore_windows: bool,
    ignore_budgets: bool,
) -> Result<(Value, Phase)> {
    let is_emergency = ignore_windows || ignore_budgets;
    let (mut patch, goal) = match rollout.action_patch(action) {
        // One that only waits has nothing else to resume.
        Err(_) if is_emergency && !rollout.is_superseded() && !rollout.spec.aborted => {
            (json!({}), if rollout.is_undoing() { Phase::Undone } else { Phase::Completed })
        }
        steered => steered.map_err(Error::permanent)?,
    };
    for (field, is_set) in [("ignoreWindows", ignore_windows), ("ignoreBudgets", ignore_budgets)] {
        if is_set {
            patch[field] = true.into();
        }
    }
    Ok((patch, goal))
}
