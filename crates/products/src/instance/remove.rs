//! Removing an instance, with no namespace left stuck on a finalizer.

use std::sync::Arc;
use std::time::Duration;

use farside_api::{Kind, Object, ObjectRef, READY, kinds, some_of};
use farside_cluster::Errand;
use jiff::Timestamp;
use serde_json::json;

use super::Pass;
use super::record::Record;
use crate::crds::PRODUCT;

use crate::placement::unmark;
use crate::standing::Short;

/// How long a product's controllers get to finalize one of its resources.
const PATIENCE: Duration = Duration::from_secs(300);
/// Kubernetes serves these itself.
const OWN_FINALIZERS: [&str; 2] = ["orphan", "foregroundDeletion"];

fn is_overdue(object: &Object, patience: Duration) -> bool {
    let since = object.metadata.deletion_timestamp.as_ref();
    since.is_some_and(|since| Timestamp::now().duration_since(since.0).unsigned_abs() > patience)
}

/// One of the product's CRDs.
struct Owned {
    crd: Arc<Object>,
    /// No other instance uses it.
    is_free: bool,
    /// Its objects that no other instance serves.
    resources: Vec<Arc<Object>>,
}

impl Pass<'_> {
    pub(super) async fn remove(&mut self) -> Result<(), Short> {
        (self.memory.survey, self.memory.installer) = (Errand::default(), Errand::default());
        let mut others = self.observer.list(self.cluster, &kinds::PRODUCT_INSTANCE, "", "").await?;
        others.retain(|other| other.uid() != self.instance.uid());
        let namespace = ObjectRef::new(kinds::NAMESPACE, "", self.instance.namespace());
        let is_closing =
            self.observer.get(self.cluster, &namespace).await?.is_none_or(|own| own.is_deleting());
        let (releases, crds) =
            (self.owned(&kinds::HELM_RELEASE).await?, self.owned_crds(&others).await?);
        let (is_full, is_served) =
            (self.spec.full_cleanup && self.is_trusted(), !releases.is_empty() && !is_closing);

        let mut left = Vec::new();
        for resource in crds.iter().flat_map(|own| &own.resources) {
            if is_full && !resource.is_deleting() {
                self.cluster.delete(&resource.reference()).await?;
            }
            if releases.is_empty()
                || (resource.is_deleting() && (is_closing || is_overdue(resource, PATIENCE)))
            {
                self.release(resource).await?;
            }
            left.extend(is_full.then(|| resource.reference().to_string()));
        }
        if !left.is_empty() && is_served {
            return Err(Short::Waiting(format!(
                "waiting for {} to be finalized",
                some_of(&left, left.len())
            )));
        }
        // A closing namespace takes away the rights and the records that an uninstall needs.
        let is_hopeless = |own: &&Arc<Object>| {
            let has_failed = own
                .conditions()
                .get(READY)
                .is_some_and(|ready| ready.status == farside_api::Truth::False);
            is_closing && own.is_deleting() && (has_failed || is_overdue(own, PATIENCE / 10))
        };
        for release in releases.iter().filter(is_hopeless) {
            self.release(release).await?;
        }
        self.prune(&[]).await?;
        if !releases.is_empty() {
            return Err(Short::Waiting("its last part has just gone".into()));
        }
        for Owned { crd, .. } in crds.iter().filter(|own| is_full && own.is_free) {
            self.cluster.delete(&crd.reference()).await?;
            left.push(crd.reference().to_string());
        }
        if !left.is_empty() {
            return Err(Short::Waiting(format!(
                "waiting for {} to go",
                some_of(&left, left.len())
            )));
        }
        if others.iter().all(|other| other.is_deleting()) {
            for node in self.cluster.list(&kinds::NODE, "", "").await? {
                if let Some(patch) = unmark(&node) {
                    self.cluster.merge(&node.reference(), &patch).await?;
                }
            }
        }
        for purpose in ["discovery", "crds"] {
            // They expire by themselves too.
            let _ = self.jobs(purpose).await;
        }
        Ok(self.cluster.delete(&Record::place(self.instance)).await?)
    }

    async fn owned_crds(&self, others: &[Arc<Object>]) -> Result<Vec<Owned>, Short> {
        let (mut all, own_namespace) = (Vec::new(), self.instance.namespace());
        for crd in self.observer.list(self.cluster, &kinds::CRD, "", "").await? {
            if crd.label(PRODUCT) != Some(&self.spec.product) {
                continue;
            }
            // One that was never accepted serves nothing.
            let uses = |other: &&Arc<Object>| {
                (other.text("/spec/product") == Some(&self.spec.product)
                    && other.text("/status/version").is_some())
                    || other.items("/status/crds").contains(&crd.name().into())
            };
            // Of two that go together, the later has the last word.
            let turn =
                |own: &Object| (own.metadata.deletion_timestamp.clone(), own.uid().to_owned());
            let users: Vec<_> = others
                .iter()
                .filter(uses)
                .filter(|other| !other.is_deleting() || turn(other) > turn(self.instance))
                .collect();
            let has_run = self.status.version.is_some();
            let is_free = users.is_empty() && (has_run || self.is_trusted());
            let is_near_free =
                has_run && !users.iter().any(|other| other.namespace() == own_namespace);
            let versions = crd.items("/spec/versions").iter().filter(|own| own["served"] == true);
            let version = versions
                .max_by_key(|own| own["storage"] == true)
                .and_then(|own| own["name"].as_str());
            let text = |pointer| crd.text(pointer).unwrap_or_default();
            let kind = Kind::new(
                format!("{}/{}", text("/spec/group"), version.unwrap_or_default()),
                text("/spec/names/kind"),
            );
            let mut resources = match self.observer.list(self.cluster, &kind, "", "").await {
                // Its conversion webhook may have gone with the product.
                Err(_) if is_overdue(self.instance, PATIENCE) => Vec::new(),
                listed => listed?,
            };
            resources.retain(|own| is_free || (is_near_free && own.namespace() == own_namespace));
            all.push(Owned { crd, is_free, resources });
        }
        Ok(all)
    }

    /// Takes away the finalizers that nothing is left to serve.
    async fn release(&self, object: &Object) -> Result<(), Short> {
        let all = object.metadata.finalizers.as_deref().unwrap_or_default();
        let kept: Vec<_> =
            all.iter().filter(|own| OWN_FINALIZERS.contains(&own.as_str())).collect();
        if kept.len() == all.len() {
            return Ok(());
        }
        tracing::warn!(object = %object.reference(), finalizers = ?all, "removing finalizers that nothing will serve");
        match self
            .cluster
            .merge(&object.reference(), &json!({"metadata": {"finalizers": kept}}))
            .await
        {
            Err(error) if !error.is_not_found() => Err(error.into()),
            _ => Ok(()),
        }
    }
}
