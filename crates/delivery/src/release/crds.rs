//! The CRDs in a chart's `crds/`. helm has no policy for them, so they are applied here.

use farside_api::flux::CrdPolicy;
use farside_api::{ObjectRef, Result};
use farside_cluster::ClusterError;
use serde_json::Value;

use super::chart::CrdFile;
use super::helm::{Helm, MANAGER, ReleaseRequest};
use super::outage::request_error;
use super::settings::ActionSettings;

impl Helm<'_> {
    pub async fn apply_crds(&self, change: &ReleaseRequest<'_>) -> Result<()> {
        let policy = ActionSettings::new(self.spec, change.action).crds;
        let Some(crds) = change.package.crds.as_ref().filter(|_| policy != CrdPolicy::Skip) else {
            return Ok(());
        };
        let only_creates = policy == CrdPolicy::Create;
        if only_creates && self.has_all(&crds.files).await == Ok(true) {
            return Ok(());
        }
        for file in crds.files_in(&self.render_crds(&crds.archive, change).await?) {
            if only_creates && self.has_all(std::slice::from_ref(file)).await == Ok(true) {
                continue;
            }
            for manifest in file.manifests() {
                let manifest = manifest?;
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

    async fn has_all(&self, files: &[CrdFile]) -> Result<bool, ClusterError> {
        for file in files {
            let Some(outlines) = &file.outlines else { return Ok(false) };
            for crd in outlines {
                if !self.cluster.exists(&ObjectRef::from_manifest(crd)).await? {
                    return Ok(false);
                }
                self.cluster.await_crd(crd).await?;
            }
        }
        Ok(true)
    }
}
