//! What StarlingX's default lifecycle hook does: namespaces, pod-security labels and pull secrets.
//! The package's other objects go with them.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use farside_api::app::PodSecurity;
use farside_api::flux::Inventory;
use farside_api::{MANAGED_BY, ObjectRef, kinds, transient};
use farside_cluster::{Cluster, ClusterError};
use farside_manifest::merge_values;
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::{AppContext, Target};
use crate::MANAGER;
use crate::views::app_status;

const PULL_SECRET: &str = "default-registry-key";
const POD_SECURITY: &str = "pod-security.kubernetes.io";
/// On a namespace, the level that an App gave it.
const MANAGED_LEVEL: &str = "farside.dev/pod-security";
/// The namespaces that StarlingX makes privileged. Every other is baseline.
const PRIVILEGED: [&str; 12] = [
    "ceph",
    "cert-manager",
    "deployment",
    "flux-helm",
    "helm-toolkit",
    "kube-system",
    "monitor",
    "nfs",
    "notification",
    "openbao",
    "openstack",
    "vault",
];

impl Target {
    fn namespaces(&self) -> BTreeSet<String> {
        let listed = self.package.namespaces();
        let from_releases =
            self.releases.iter().map(|desired| self.package.releases[desired.at].namespace.clone());
        from_releases.chain(listed.map(|object| ObjectRef::from_manifest(object).name)).collect()
    }

    /// A level that someone else gave the namespace, or that the package's own manifest gives, is kept.
    async fn apply_namespace(&self, site: &Cluster, name: &str) -> Result<(), ClusterError> {
        let namespace = ObjectRef::new(kinds::NAMESPACE, "", name);
        let existing = site.get(&namespace).await?;
        let mut manifest = namespace.manifest(json!({}));
        let default_level = match self.package.contents.format {
            format if format.is_plain() => None,
            _ if PRIVILEGED.contains(&name) => Some(PodSecurity::Privileged),
            _ => Some(PodSecurity::Baseline),
        };
        let current = existing.as_ref();
        let enforced = current.and_then(|object| object.label(&format!("{POD_SECURITY}/enforce")));
        let is_managed = enforced == current.and_then(|object| object.annotation(MANAGED_LEVEL));
        let requested = self.revision.pod_security.filter(|_| is_managed);
        if let Some(level) = requested.or(default_level.filter(|_| enforced.is_none())) {
            manifest["metadata"]["annotations"][MANAGED_LEVEL] = json!(level);
            let labels = &mut manifest["metadata"]["labels"];
            for mode in ["enforce", "warn", "audit"] {
                labels[format!("{POD_SECURITY}/{mode}")] = json!(level);
                labels[format!("{POD_SECURITY}/{mode}-version")] = "latest".into();
            }
        }
        let is_same = |listed: &&Value| ObjectRef::from_manifest(listed) == namespace;
        for listed in self.package.namespaces().filter(is_same) {
            merge_values(&mut manifest, listed.clone());
        }
        match existing {
            Some(existing) if existing.includes(&manifest) => Ok(()),
            Some(_) => site.merge_patch(&namespace, &manifest).await.map(drop),
            None => site.apply(MANAGER, &manifest).await.map(drop),
        }
    }
}

/// Whether the pull secret of a namespace is absent or our own copy.
async fn is_absent_or_managed(site: &Cluster, secret: &ObjectRef) -> Result<bool> {
    Ok(site.get(secret).await?.is_none_or(|existing| existing.label(MANAGED_BY) == Some("farside")))
}

impl AppContext<'_> {
    pub(super) async fn apply_prerequisites(
        &mut self,
        site: &Cluster,
        target: &Target,
    ) -> Result<()> {
        let name = self.spec.pull_secret.as_deref().unwrap_or(PULL_SECRET);
        let name = self.local_ref(kinds::SECRET, name);
        let original = self.hub().get(&name).await?;
        if original.is_none() && self.spec.pull_secret.is_some() {
            return Err(transient!("waiting for {name}, which spec.pullSecret names").into());
        }
        for namespace in target.namespaces() {
            match target.apply_namespace(site, &namespace).await {
                // A tenant's account may have rights within a namespace, and none over it.
                Err(error @ ClusterError::Refused { code: 403, .. }) => {
                    self.warn(format!("the namespace {namespace} was not prepared: {error}"))
                }
                result => {
                    result.with_context(|| format!("cannot prepare the namespace {namespace}"))?
                }
            }
            let copy = ObjectRef::new(kinds::SECRET, &namespace, PULL_SECRET);
            if let Some(original) = &original
                && is_absent_or_managed(site, &copy).await?
            {
                let Secret { type_, data, .. } = original.parse()?;
                let mut metadata = copy.metadata();
                metadata.labels = Some([(MANAGED_BY.into(), "farside".into())].into());
                let secret = Secret { metadata, type_, data, ..Secret::default() };
                let applied = site.apply(MANAGER, &secret).await;
                applied.with_context(|| format!("cannot write {copy}"))?;
                if !self.status.pull_secret_namespaces.contains(&namespace) {
                    self.status.pull_secret_namespaces.push(namespace);
                }
            }
        }
        for object in target.package.objects() {
            let name = ObjectRef::from_manifest(object);
            let mut inventory = self.status.inventory.clone().unwrap_or_default().objects();
            site.apply(MANAGER, object).await.with_context(|| format!("cannot apply {name}"))?;
            inventory.push(name);
            self.status.inventory = Some(Inventory::from_objects(&inventory));
        }
        Ok(())
    }

    /// Deletes the prerequisites that `target` does not have. Namespaces stay, with users' data.
    pub(super) async fn prune_prerequisites(
        &mut self,
        site: &Cluster,
        target: Option<&Target>,
    ) -> Result<()> {
        let objects = target.iter().flat_map(|target| target.package.objects());
        let objects: Vec<_> = objects.map(ObjectRef::from_manifest).collect();
        for name in self.status.inventory.clone().unwrap_or_default().objects() {
            if !objects.iter().any(|object| object.is(&name)) {
                site.delete(&name).await.with_context(|| format!("cannot delete {name}"))?;
            }
        }
        self.status.inventory = (!objects.is_empty()).then(|| Inventory::from_objects(&objects));
        let namespaces = target.map(Target::namespaces).unwrap_or_default();
        let copied_to = self.status.pull_secret_namespaces.iter();
        for namespace in copied_to.filter(|name| !namespaces.contains(*name)) {
            let others = self.sibling_apps().await?;
            let is_shared =
                others.iter().any(|app| app_status(app).pull_secret_namespaces.contains(namespace));
            let copy = ObjectRef::new(kinds::SECRET, namespace, PULL_SECRET);
            if !is_shared && is_absent_or_managed(site, &copy).await? {
                site.delete(&copy).await?;
            }
        }
        self.status.pull_secret_namespaces.retain(|name| namespaces.contains(name));
        Ok(())
    }
}
