//! What Helm does to the records and the objects when a revision fails.

use farside_api::flux::ReleaseState;
use farside_api::{Object, ObjectRef};
use farside_cluster::helm_storage::Release;

use super::helm::Helm;
use super::ownership::{is_owned_by, scoped};
use super::storage::storage_error;
use crate::error::ReconcileResult;

impl Helm<'_> {
    /// Marks `failed` as failed, and the revision `good` as deployed again. Helm never trims the
    /// deployed revision from its history, so a rollback keeps its target.
    pub async fn mark_failed(
        &self,
        failed: &mut Release,
        message: &str,
        good: Option<&mut Release>,
    ) -> ReconcileResult<()> {
        if let Some(good) = good.filter(|good| good.state() == ReleaseState::Superseded) {
            good.set_state(ReleaseState::Deployed, None);
            self.store(good).await?;
        }
        failed.set_state(ReleaseState::Failed, Some(message));
        self.store(failed).await
    }

    /// Deletes the objects that `failed` created, and that `kept` does not have.
    pub async fn delete_created_by(&self, failed: &Release, kept: &Release) -> ReconcileResult<()> {
        let delete = async {
            let kept = scoped(self.cluster, kept.objects()?).await?;
            let is_dropped = |name: &ObjectRef| !kept.iter().any(|other| other.is(name));
            // An older one was taken over, and is not ours to delete.
            let is_created = |live: &Object| {
                let created = live.metadata.creation_timestamp.as_ref();
                is_owned_by(live, self.address)
                    && created.is_some_and(|time| time.0 >= failed.created_at())
            };
            let objects = scoped(self.cluster, failed.objects()?).await?;
            for name in objects.into_iter().filter(is_dropped).rev() {
                self.delete_dropped(&name, is_created).await?;
            }
            Ok(())
        };
        delete.await.map_err(storage_error)
    }
}
