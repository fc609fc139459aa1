//! Finishing an operation, or turning a failed update into a recovery.

use anyhow::Result;
use farside_api::app::{AppState, Operation, OperationKind, Outcome, PastOperation};
use farside_api::flux::LocalRef;
use farside_api::{kinds, views, with_context};
use farside_cluster::{ClusterError, ClusterReader};
use jiff::Timestamp;

use super::{AppContext, PhaseCache};
use crate::lifecycle::{Phase, add_to_history, last_good};
use crate::{StoredPackage, names};

const MAX_CAUSE_BYTES: usize = 2000;
const LOG_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);

views! {
    struct HelmReleaseSpecView { values_from: Vec<LocalRef> }
}

impl AppContext<'_> {
    pub(super) fn finish_succeeded(&mut self) {
        let Some(operation) = self.status.operation.clone() else { return };
        let (outcome, state) = match (Phase::from_operation(&operation), &operation.failure) {
            (Phase::Removing, _) => (Outcome::Succeeded, AppState::Uploaded),
            (_, Some(cause)) => {
                let old = self.status.version.as_deref().unwrap_or_default();
                let Operation { kind, version, .. } = &operation;
                let context = format!("the {kind} to {version} failed, and {old} is back");
                self.status.cause = Some(with_context(cause, context));
                (Outcome::Recovered, AppState::Applied)
            }
            (_, None) => {
                self.set_version(&operation);
                self.status.revision = Some(operation.revision);
                self.status.restored = self.restore_key();
                (Outcome::Succeeded, AppState::Applied)
            }
        };
        self.finish_operation(outcome, state);
    }

    /// A failed update starts a recovery, which applies the last good revision again.
    pub(super) async fn recover_or_fail(&mut self, mut cause: String) -> Result<()> {
        let Some(mut operation) = self.status.operation.clone() else { return Ok(()) };
        cause.truncate(cause.floor_char_boundary(MAX_CAUSE_BYTES));
        if operation.failure.is_none() {
            let hub = ClusterReader::hub(&self.store.clusters, self.observer);
            let name = self.app.object_ref();
            let stored = crate::failure_log::store(hub, &name, &self.status, operation.revision);
            // The recovery matters more than the record.
            if !matches!(tokio::time::timeout(LOG_TIMEOUT, stored).await, Ok(Ok(()))) {
                tracing::info!(object = %name, "cannot store the failure log");
            }
        }
        let is_update = matches!(operation.kind, OperationKind::Update | OperationKind::Rollback);
        let forbids_rollback = |new: StoredPackage| new.contents.rules.no_rollback;
        if let Some(first) = &operation.failure {
            cause = format!("{first}; then the old version failed too: {cause}");
        } else if is_update
            && let Some(last_success) = last_good(&self.status.history).cloned()
            && !self.package(&operation.package).await.is_ok_and(forbids_rollback)
        {
            self.set_version(&last_success);
            self.status.operation = Some(Operation { failure: Some(cause.clone()), ..operation });
            let message =
                with_context(&cause, format_args!("going back to {}", last_success.version));
            return self.restart_phase(message).await;
        } else if is_update {
            self.set_version(&operation);
        }
        let is_removal = operation.kind == OperationKind::Remove;
        let state = if is_removal { AppState::RemoveFailed } else { AppState::ApplyFailed };
        self.status.cause =
            Some(with_context(&cause, format_args!("the {} failed", operation.kind)));
        operation.failure = Some(cause);
        self.status.operation = Some(operation);
        self.finish_operation(Outcome::Failed, state);
        Ok(())
    }

    fn set_version(&mut self, operation: &Operation) {
        self.status.package = Some(operation.package.clone());
        self.status.version = Some(operation.version.clone());
    }

    fn finish_operation(&mut self, outcome: Outcome, state: AppState) {
        self.archive_operation(outcome);
        self.status.settled_state = state;
        self.has_finished = true;
        *self.cache = PhaseCache::default();
    }

    /// Moves the operation, if there is one, to the history.
    pub(super) fn archive_operation(&mut self, outcome: Outcome) {
        if let Some(operation) = self.status.operation.take() {
            let finished_at =
                Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default();
            let finished = PastOperation { operation, outcome, finished_at };
            add_to_history(&mut self.status.history, finished);
        }
    }

    /// Deletes the App's Secrets that neither its history nor a HelmRelease refers to.
    pub(super) async fn prune_secrets(&self) -> Result<(), ClusterError> {
        let app = self.app.object_ref();
        let mut used = vec![names::stored_overrides(&app).name];
        let history = self.status.history.iter().map(|past| past.operation.revision);
        let revisions = history.chain(self.status.revision);
        used.extend(revisions.map(|number| names::revision(&app, number).name));
        for release in self.list_owned(&kinds::HELM_RELEASE).await? {
            let HelmReleaseSpecView { values_from } = release.spec_view();
            used.extend(values_from.into_iter().map(|source| source.name));
        }
        self.delete_secrets_except(&used).await
    }

    pub(super) async fn delete_secrets_except(&self, used: &[String]) -> Result<(), ClusterError> {
        let secrets = self.list_owned(&kinds::SECRET).await?;
        for secret in secrets.iter().filter(|secret| !used.iter().any(|name| name == secret.name()))
        {
            self.hub().delete(&secret.object_ref()).await?;
        }
        Ok(())
    }
}
