//! Removes an instance, with no namespace left stuck on a finalizer.

use std::sync::Arc;
use std::time::Duration;

use farside_api::{ConditionStatus, Object, ObjectRef, READY, abbreviated_list, kinds};
use farside_cluster::BackgroundTask;
use jiff::Timestamp;
use serde_json::json;

use super::Reconciliation;
use super::state::InstanceState;
use crate::crds::{CrdView, PRODUCT_LABEL};
use crate::dpu::unmark_patch;
use crate::status::{NotReadyCause, StepResult};

/// How long a product's controllers get to finalize one of its resources.
const FINALIZE_TIMEOUT: Duration = Duration::from_secs(300);
/// Kubernetes handles these itself.
const BUILT_IN_FINALIZERS: [&str; 2] = ["orphan", "foregroundDeletion"];

fn is_overdue(object: &Object, timeout: Duration) -> bool {
    let since = object.metadata.deletion_timestamp.as_ref();
    since.is_some_and(|since| Timestamp::now().duration_since(since.0).unsigned_abs() > timeout)
}

/// One of the product's CRDs.
struct OwnedCrd {
    crd: Arc<Object>,
    /// No other instance uses it.
    is_unused: bool,
    /// Its objects that no other instance serves.
    resources: Vec<Arc<Object>>,
}

farside_api::views! {
    /// Parts of another instance's spec or status. It counts as a user even if the rest is invalid.
    struct InstanceView { product: String, version: Option<String>, crds: Vec<String> }
}

/// An instance that was never admitted has no version in its status, and serves nothing.
fn uses_crd(instance: &Object, product: &str, crd: &Object) -> bool {
    let spec: InstanceView = instance.spec_view();
    let status: InstanceView = instance.status_view();
    (spec.product == product && status.version.is_some())
        || status.crds.iter().any(|name| name == crd.name())
}

impl Reconciliation<'_> {
    pub(super) async fn finalize(&mut self) -> StepResult {
        self.cache.discovery = BackgroundTask::default();
        self.cache.install_crds = BackgroundTask::default();
        let mut others = self.observer.list(self.cluster, &kinds::PRODUCT_INSTANCE, "", "").await?;
        others.retain(|other| other.uid() != self.instance.uid());
        let namespace = ObjectRef::new(kinds::NAMESPACE, "", self.instance.namespace());
        let namespace = self.observer.get(self.cluster, &namespace).await?;
        let is_terminating = namespace.is_none_or(|namespace| namespace.is_deleting());
        let releases = self.list_owned(&kinds::HELM_RELEASE).await?;
        let crds = self.owned_crds(&others).await?;
        let is_full_cleanup = self.spec.full_cleanup && self.is_trusted();
        let wait_for = |names: &[String], event: &str| {
            let names = abbreviated_list(names, names.len());
            Err(NotReadyCause::Waiting(format!("waiting for {names} to be {event}")))
        };

        let mut remaining = Vec::new();
        for resource in crds.iter().flat_map(|crd| &crd.resources) {
            if is_full_cleanup && !resource.is_deleting() {
                self.cluster.delete(&resource.object_ref()).await?;
            }
            let is_stuck = is_terminating || is_overdue(resource, FINALIZE_TIMEOUT);
            if releases.is_empty() || (resource.is_deleting() && is_stuck) {
                self.remove_finalizers(resource).await?;
            }
            remaining.extend(is_full_cleanup.then(|| resource.object_ref().to_string()));
        }
        if !remaining.is_empty() && !releases.is_empty() && !is_terminating {
            return wait_for(&remaining, "finalized");
        }
        // A terminating namespace loses the RBAC and the Helm storage that an uninstall needs.
        for release in releases.iter().filter(|release| is_terminating && release.is_deleting()) {
            let ready = release.conditions().get(READY).map(|ready| ready.status);
            if ready == Some(ConditionStatus::False) || is_overdue(release, FINALIZE_TIMEOUT / 10) {
                self.remove_finalizers(release).await?;
            }
        }
        self.prune(&[]).await?;
        if !releases.is_empty() {
            return Err(NotReadyCause::Waiting("its last component has just been deleted".into()));
        }
        for OwnedCrd { crd, .. } in crds.iter().filter(|crd| is_full_cleanup && crd.is_unused) {
            self.cluster.delete(&crd.object_ref()).await?;
            remaining.push(crd.object_ref().to_string());
        }
        if !remaining.is_empty() {
            return wait_for(&remaining, "deleted");
        }
        if others.iter().all(|other| other.is_deleting()) {
            for node in self.cluster.list(&kinds::NODE, "", "").await? {
                if let Some(patch) = unmark_patch(&node) {
                    self.cluster.merge_patch(&node.object_ref(), &patch).await?;
                }
            }
        }
        for purpose in ["discovery", "crds"] {
            // They expire by themselves too.
            let _ = self.reset_jobs(purpose).await;
        }
        Ok(self.cluster.delete(&InstanceState::config_map(self.instance)).await?)
    }

    async fn owned_crds(&self, others: &[Arc<Object>]) -> StepResult<Vec<OwnedCrd>> {
        let mut owned = Vec::new();
        let product = &self.spec.product;
        let is_local = |object: &Object| object.namespace() == self.instance.namespace();
        // Of two instances that are deleted together, the later one cleans up.
        let rank = |x: &Object| (x.metadata.deletion_timestamp.clone(), x.uid().to_owned());
        let outlives_us =
            |other: &Object| !other.is_deleting() || rank(other) > rank(self.instance);
        let has_run = self.status.version.is_some();
        let crds = self.observer.list(self.cluster, &kinds::CRD, "", "").await?;
        for crd in crds.into_iter().filter(|crd| crd.label(PRODUCT_LABEL) == Some(product)) {
            let mut users = others.to_vec();
            users.retain(|other| uses_crd(other, product, &crd) && outlives_us(other));
            let is_unused = users.is_empty() && (has_run || self.is_trusted());
            let is_unused_here = has_run && !users.iter().any(|user| is_local(user));
            let kind = CrdView::new(&crd).served_kind();
            let mut resources = match self.observer.list(self.cluster, &kind, "", "").await {
                // Its conversion webhook may have gone with the product.
                Err(_) if is_overdue(self.instance, FINALIZE_TIMEOUT) => Vec::new(),
                listed => listed?,
            };
            resources.retain(|resource| is_unused || (is_unused_here && is_local(resource)));
            owned.push(OwnedCrd { crd, is_unused, resources });
        }
        Ok(owned)
    }

    /// Removes the finalizers whose controllers are gone.
    async fn remove_finalizers(&self, object: &Object) -> StepResult {
        let all = object.metadata.finalizers.as_deref().unwrap_or_default();
        let mut kept = all.to_vec();
        kept.retain(|name| BUILT_IN_FINALIZERS.contains(&name.as_str()));
        if kept.len() == all.len() {
            return Ok(());
        }
        tracing::warn!(object = %object.object_ref(), finalizers = ?all, "removing finalizers that nothing will serve");
        let patch = json!({"metadata": {"finalizers": kept}});
        match self.cluster.merge_patch(&object.object_ref(), &patch).await {
            Err(error) if !error.is_not_found() => Err(error.into()),
            _ => Ok(()),
        }
    }
}
