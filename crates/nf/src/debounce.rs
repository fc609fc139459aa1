//! When a new status is stored. Each chart of a deployment passes several stages within moments, and
//! a write for each would take the API server's time from the deployment itself.

use std::time::Duration;

use farside_api::nephio::{NfDeploymentStatus, NfState};
use tokio::time::Instant;

/// Half of the 500 ms in which a change at a site is to show.
const DELAY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Debounce {
    due: Option<Instant>,
}

impl Debounce {
    /// The time until which `next` waits for more news, if it does.
    pub fn delay_until(
        &mut self,
        stored: &NfDeploymentStatus,
        next: &NfDeploymentStatus,
        now: Instant,
    ) -> Option<Instant> {
        let due = self.due.unwrap_or(now + DELAY);
        self.due = Some(due).filter(|due| now < *due && is_only_progress(stored, next));
        self.due
    }
}

/// The rest of a status is what others act on, or what the next assessment remembers.
fn is_only_progress(stored: &NfDeploymentStatus, next: &NfDeploymentStatus) -> bool {
    let reworded = NfDeploymentStatus {
        root_cause: next.root_cause.clone(),
        conditions: next.conditions.clone(),
        git_ops_specific_status: next.git_ops_specific_status.clone(),
        ..stored.clone()
    };
    next.nfo_nf_deployment_status == Some(NfState::Deploying) && next != stored && *next == reworded
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use proptest::prelude::*;

    use super::*;
    use crate::report::set_conditions;

    fn saying(state: NfState, message: &str) -> NfDeploymentStatus {
        let mut status =
            NfDeploymentStatus { nfo_nf_deployment_status: Some(state), ..Default::default() };
        set_conditions(&mut status, state, message, Timestamp::UNIX_EPOCH);
        status
    }

    #[test]
    fn only_the_words_of_a_deployment_wait() {
        use NfState::*;
        let later = || saying(Deploying, "b");
        let moved = NfDeploymentStatus { deployed_cluster: Some("x".into()), ..later() };
        for (stored, next, waits) in [
            (Deploying, later(), true),
            (Deploying, saying(Deploying, "a"), false),
            (Deploying, saying(Ready, "b"), false),
            (Deploying, saying(Failed, "b"), false),
            (Ready, later(), false),
            (NotReady, saying(NotReady, "b"), false),
            (Deploying, NfDeploymentStatus { observed_generation: 2, ..later() }, false),
            (Deploying, moved, false),
        ] {
            let held = Debounce::default().delay_until(&saying(stored, "a"), &next, Instant::now());
            assert_eq!(held.is_some(), waits, "from {stored} to {next:?}");
        }
    }

    proptest! {
        #[test]
        fn a_stream_of_news_is_spaced_and_never_put_off_again(
            gaps in prop::collection::vec(0..400u64, 1..40),
        ) {
            let mut debounce = Debounce::default();
            let mut now = Instant::now();
            let mut stored = saying(NfState::Deploying, "first");
            let mut oldest = None;
            for (number, gap) in gaps.into_iter().enumerate() {
                now += Duration::from_millis(gap);
                let next = saying(NfState::Deploying, &number.to_string());
                let due = *oldest.get_or_insert(now) + DELAY;
                prop_assert_eq!(debounce.delay_until(&stored, &next, now), (now < due).then_some(due));
                if now >= due {
                    (stored, oldest) = (next, None);
                }
            }
        }
    }
}
