//! Moves a revision of an AppSet, or a Release, across the fleet.
//!
//! `observe` reads each site's progress from a `snapshot`, with `site_health` as the gate. `plan`
//! sizes the waves and chooses which sites start, and `decide` turns both into Site annotations and
//! a status. All that is pure; `controller` does the writing. A Rollout changes no site itself: it
//! leaves an assignment on the Site, which the Site's or the AppSet's controller follows.

mod cache;
mod controller;
mod decide;
mod dry_run;
mod observe;
mod plan;
mod site_health;
mod site_index;
mod snapshot;
mod summary;
mod user_action;
mod views;

pub use controller::run;
pub use decide::{Decision, Memory, decide};
pub use dry_run::{DryRun, dry_run};
pub use snapshot::{Payload, Snapshot};
pub use user_action::action_patch;
