//! The CRDs in a chart's `crds/`. helm has no policy for them, so they are applied here.

use farside_api::flux::CrdPolicy;
use farside_api::{ObjectRef, Result, permanent};
use farside_cluster::ClusterError;
use serde_json::Value;

use super::helm::{Helm, MANAGER, ReleaseRequest};
use super::outage::request_error;
use super::settings::ActionSettings;

impl Helm<'_> {
    pub async fn apply_crds(&self, change: &ReleaseRequest<'_>) -> Result<()> {
        let policy = ActionSettings::new(self.spec, change.action).crds;
        let Some(crds) = change.package.crds.as_ref().filter(|_| policy != CrdPolicy::Skip) else {
            return Ok(());
        };
        if let Some(outlines) = crds.outlines.as_ref().filter(|_| policy == CrdPolicy::Create)
            && self.has_all(outlines).await == Ok(true)
        {
            return Ok(());
        }
        let rendered = self.render_crds(&crds.archive, change).await?;
        // One at a time, as a large schema takes many times its text once it is parsed.
        for document in rendered.split_inclusive("\n---\n") {
            let manifests = farside_manifest::parse_helm_manifests(document)
                .map_err(|error| permanent!("one of its CRDs: {error}"))?;
            for manifest in manifests.into_iter().filter(|manifest| manifest["kind"].is_string()) {
                let name = ObjectRef::from_manifest(&manifest);
                let applied = self.apply_crd(&name, manifest, policy).await;
                applied
                    .map_err(|error| request_error(format_args!("cannot apply {name}"), error))?;
            }
        }
        Ok(())
    }

    async fn apply_crd(
        &self,
        name: &ObjectRef,
        mut crd: Value,
        policy: CrdPolicy,
    ) -> Result<(), ClusterError> {
        if policy == CrdPolicy::CreateReplace || !self.cluster.exists(name).await? {
            crd.as_object_mut().map(|fields| fields.remove("status"));
            self.cluster.apply(MANAGER, &crd).await?;
        }
        self.cluster.await_crd(&crd).await
    }

    async fn has_all(&self, crds: &[Value]) -> Result<bool, ClusterError> {
        for crd in crds {
            if !self.cluster.exists(&ObjectRef::from_manifest(crd)).await? {
                return Ok(false);
            }
            self.cluster.await_crd(crd).await?;
        }
        Ok(true)
    }
}
