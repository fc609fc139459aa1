//! Helm's records of one release, in Secrets or in a database.

use farside_api::flux::{Reason, ReleaseAddress, ReleaseState, Snapshot};
use farside_cluster::ClusterError;
use farside_cluster::helm_storage::{Release, StoredRevision, record_name};

use super::helm::Helm;
use super::namespaces;
use crate::error::{ReconcileError, ReconcileResult, target_error};

const DEFAULT_MAX_HISTORY: i64 = 5;

pub(super) fn storage_error(error: ClusterError) -> ReconcileError {
    target_error(Reason::StateError, "cannot use Helm's records", error)
}

pub(super) fn last_deployed(revisions: &[StoredRevision]) -> Option<i64> {
    let deployed = revisions.iter().filter(|revision| revision.state == ReleaseState::Deployed);
    deployed.map(|revision| revision.version).max()
}

/// The oldest revisions but the deployed one, so that `limit` are left once another is added.
fn excess(revisions: &[StoredRevision], limit: i64) -> Vec<i64> {
    let deployed = last_deployed(revisions);
    let mut versions = Vec::from_iter(revisions.iter().map(|revision| revision.version));
    versions.sort_unstable();
    versions.retain(|version| Some(*version) != deployed);
    let count = if limit > 0 { revisions.len() as i64 + 1 - limit } else { 0 };
    versions.truncate(count.try_into().unwrap_or(0));
    versions
}

impl Helm<'_> {
    /// Zero means no limit.
    pub fn max_history(&self) -> i64 {
        self.spec.max_history.map_or(DEFAULT_MAX_HISTORY, i64::from)
    }

    pub async fn latest(&self) -> ReconcileResult<Option<Release>> {
        if let Some(database) = self.database {
            return database.read(self.address, None).await;
        }
        let ReleaseAddress { name, storage_namespace, .. } = self.address;
        Release::read(self.cluster, storage_namespace, name).await.map_err(storage_error)
    }

    pub async fn revision(&self, version: Option<i64>) -> ReconcileResult<Option<Release>> {
        let Some(version) = version else { return Ok(None) };
        if let Some(database) = self.database {
            return database.read(self.address, Some(version)).await;
        }
        let ReleaseAddress { name, storage_namespace, .. } = self.address;
        Release::read_revision(self.cluster, storage_namespace, name, version)
            .await
            .map_err(storage_error)
    }

    pub async fn revisions(&self) -> ReconcileResult<Vec<StoredRevision>> {
        if let Some(database) = self.database {
            return database.list(self.address).await;
        }
        let ReleaseAddress { name, storage_namespace, .. } = self.address;
        StoredRevision::list(self.cluster, storage_namespace, name).await.map_err(storage_error)
    }

    /// Fails if someone else has stored a revision of that number.
    pub async fn create(
        &self,
        release: &mut Release,
        previous: Option<&Release>,
    ) -> ReconcileResult<()> {
        if let Some(database) = self.database {
            return database.create(release).await;
        }
        let namespace = &self.address.storage_namespace;
        release.create(self.cluster, namespace, previous).await.map_err(storage_error)
    }

    /// Writes a record back to where it was read from.
    pub async fn store(&self, release: &mut Release) -> ReconcileResult<()> {
        match self.database {
            Some(database) => database.store(release).await,
            None => release.store(self.cluster).await.map_err(storage_error),
        }
    }

    /// Makes room for the revision `next`.
    pub async fn trim_history(&self, next: i64) -> ReconcileResult<()> {
        if next <= self.max_history() {
            return Ok(());
        }
        let ReleaseAddress { name, storage_namespace, .. } = self.address;
        for version in excess(&self.revisions().await?, self.max_history()) {
            let revision = Snapshot { name: name.clone(), version, ..Snapshot::default() };
            let secret = record_name(storage_namespace, &revision);
            match self.database {
                Some(database) => database.delete(&secret).await?,
                None => self.cluster.delete(&secret).await.map_err(storage_error)?,
            }
        }
        Ok(())
    }

    /// An uninstall goes by the record alone, so the kept namespaces are taken out of that.
    pub async fn disown_kept_namespaces(&self, release: &mut Release) -> ReconcileResult<()> {
        let kept = namespaces::kept(self.cluster, release).await.map_err(storage_error)?;
        if kept.is_empty() {
            return Ok(());
        }
        release.remove_objects(&kept).map_err(storage_error)?;
        self.store(release).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_revisions_go_but_never_the_deployed_one() {
        for (states, limit, expected) in [
            ("superseded superseded deployed", 5, &[][..]),
            ("superseded superseded deployed", 3, &[1]),
            ("superseded superseded deployed", 1, &[1, 2]),
            ("superseded superseded deployed", 0, &[]),
            ("deployed failed failed failed", 3, &[2, 3]),
            ("failed failed", 2, &[1]),
        ] {
            let stored =
                (1..).zip(states.split(' ')).map(|(at, state)| StoredRevision::new(at, state));
            let mut stored = Vec::from_iter(stored);
            stored.reverse();
            assert_eq!(excess(&stored, limit), expected, "{states}, {limit}");
        }
    }
}
