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
        let manifests = farside_manifest::parse_helm_manifests(&rendered)
            .map_err(|error| permanent!("its CRDs: {error}"))?;
        for mut manifest in manifests.into_iter().filter(|manifest| manifest["kind"].is_string()) {
            let name = ObjectRef::from_manifest(&manifest);
            let apply = async {
                if policy == CrdPolicy::CreateReplace || !self.cluster.exists(&name).await? {
                    manifest.as_object_mut().map(|fields| fields.remove("status"));
                    self.cluster.apply(MANAGER, &manifest).await?;
                }
                self.cluster.await_crd(&manifest).await
            };
            apply
                .await
                .map_err(|error| request_error(format_args!("cannot apply {name}"), error))?;
        }
        Ok(())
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
