//! Moves a revision of an AppSet, or a Release, across the fleet.
//!
//! `observe` reads how far each site is from a `snapshot`, `plan` chooses which start, and `pass`
//! turns both into changes to Sites and a status. All that is pure; `controller` does the writing.
//! A Rollout changes no site itself: it leaves an assignment on the Site, for its controller or the
//! AppSet's to follow.

mod controller;
mod facts;
mod observe;
mod pass;
mod plan;
mod reading;
mod signs;
mod snapshot;

pub use controller::run;
pub use pass::{Decision, Memory, Rehearsal, decide, rehearse};
pub use snapshot::{Cargo, Snapshot};
