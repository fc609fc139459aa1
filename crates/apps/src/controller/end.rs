//! Ending an operation, or turning a failed update into a recovery.

use std::collections::BTreeSet;

use anyhow::Result;
use farside_api::app::{AppState, OperationKind, Outcome, PastOperation};
use farside_api::kinds;
use farside_cluster::ClusterError;
use jiff::Timestamp;

use super::{Memory, Pass};
use crate::lifecycle::{Phase, last_good, record};
use crate::names;

const MAX_CAUSE_BYTES: usize = 2000;
const LOG_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);

impl Pass<'_> {
    pub(super) fn succeed(&mut self) {
        let Some(operation) = self.status.operation.clone() else { return };
        let (outcome, state) = match (Phase::of(&operation), &operation.failure) {
            (Phase::Removing, _) => (Outcome::Succeeded, AppState::Uploaded),
            (_, Some(cause)) => {
                let old = self.status.version.as_deref().unwrap_or_default();
                self.status.cause = Some(format!(
                    "the {} to {} failed, and {old} is back: {cause}",
                    operation.kind, operation.version
                ));
                (Outcome::Recovered, AppState::Applied)
            }
            (_, None) => {
                (self.status.package, self.status.version) =
                    (Some(operation.package), Some(operation.version));
                (self.status.revision, self.status.restored) =
                    (Some(operation.revision), self.restoration());
                (Outcome::Succeeded, AppState::Applied)
            }
        };
        self.settle(outcome, state);
    }

    pub(super) async fn fail(&mut self, mut cause: String) -> Result<()> {
        let Some(mut operation) = self.status.operation.clone() else { return Ok(()) };
        cause.truncate(cause.floor_char_boundary(MAX_CAUSE_BYTES));
        if operation.failure.is_none() {
            let hub = farside_cluster::Live::hub(&self.library.clusters, self.observer);
            let name = self.app.reference();
            let stored = crate::failure_log::store(hub, &name, &self.status, operation.revision);
            // The recovery matters more than the record.
            if !matches!(tokio::time::timeout(LOG_TIMEOUT, stored).await, Ok(Ok(()))) {
                tracing::info!(object = %name, "cannot keep the log of its failure");
            }
        }
        let is_change = matches!(operation.kind, OperationKind::Update | OperationKind::Rollback);
        if let Some(first) = &operation.failure {
            cause = format!("{first}; then the old version failed too: {cause}");
        } else if is_change
            && let Some(good) = last_good(&self.status.history).cloned()
            && !self
                .package(&operation.package)
                .await
                .is_ok_and(|new| new.contents.rules.no_rollback)
        {
            (self.status.package, self.status.version) =
                (Some(good.package), Some(good.version.clone()));
            self.status.operation =
                Some(farside_api::app::Operation { failure: Some(cause.clone()), ..operation });
            return self.restart_phase(format!("going back to {}: {cause}", good.version)).await;
        } else if is_change {
            (self.status.package, self.status.version) =
                (Some(operation.package.clone()), Some(operation.version.clone()));
        }
        let state = if operation.kind == OperationKind::Remove {
            AppState::RemoveFailed
        } else {
            AppState::ApplyFailed
        };
        self.status.cause = Some(format!("the {} failed: {cause}", operation.kind));
        operation.failure = Some(cause);
        self.status.operation = Some(operation);
        self.settle(Outcome::Failed, state);
        Ok(())
    }

    fn settle(&mut self, outcome: Outcome, state: AppState) {
        self.close(outcome);
        (self.status.settled_state, self.has_settled) = (state, true);
        *self.memory = Memory::default();
    }

    /// Moves the operation, if there is one, to the history.
    pub(super) fn close(&mut self, outcome: Outcome) {
        if let Some(operation) = self.status.operation.take() {
            let finished_at =
                Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default();
            record(&mut self.status.history, PastOperation { operation, outcome, finished_at });
        }
    }

    /// Deletes the App's Secrets that nothing needs any more, or `all` of them.
    pub(super) async fn tidy(&self, all: bool) -> Result<(), ClusterError> {
        let (own, mut kept) = (self.app.reference(), BTreeSet::new());
        if !all {
            let numbers = self
                .status
                .history
                .iter()
                .map(|past| past.operation.revision)
                .chain(self.status.revision);
            kept.extend(numbers.map(|number| names::revision(&own, number).name));
            kept.insert(names::stored_overrides(&own).name);
            for release in self.owned(&kinds::HELM_RELEASE).await? {
                kept.extend(
                    release
                        .items("/spec/valuesFrom")
                        .iter()
                        .filter_map(|from| Some(from["name"].as_str()?.to_owned())),
                );
            }
        }
        for secret in
            self.owned(&kinds::SECRET).await?.iter().filter(|secret| !kept.contains(secret.name()))
        {
            self.hub().delete(&secret.reference()).await?;
        }
        Ok(())
    }
}
