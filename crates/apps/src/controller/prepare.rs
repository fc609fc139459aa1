//! What StarlingX's default lifecycle hook does: namespaces, pod-security labels and pull secrets.
//! The package's other objects go with them.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use farside_api::app::PodSecurity;
use farside_api::flux::Inventory;
use farside_api::{MANAGED_BY, ObjectRef, kinds};
use farside_cluster::{Cluster, ClusterError, Live};
use farside_manifest::merge_values;
use serde_json::json;

use super::Pass;
use super::deliver::Target;
use crate::{MANAGER, Wait};

const PULL_SECRET: &str = "default-registry-key";
const POD_SECURITY: &str = "pod-security.kubernetes.io";
/// On a namespace, the level that an App gave it.
const OWN_LEVEL: &str = "farside.dev/pod-security";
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
        let of_releases =
            self.wanted.iter().map(|wanted| self.package.releases[wanted.at].namespace.clone());
        of_releases.chain(listed.map(|object| ObjectRef::of_manifest(object).name)).collect()
    }

    /// A level that someone else gave the namespace, or that the package's own manifest gives, stands.
    async fn make_namespace(&self, site: &Cluster, name: &str) -> Result<(), ClusterError> {
        let own = ObjectRef::new(kinds::NAMESPACE, "", name);
        let (found, mut manifest) = (site.get(&own).await?, own.manifest(json!({})));
        let usual = match self.package.contents.format {
            format if format.is_plain() => None,
            _ if PRIVILEGED.contains(&name) => Some(PodSecurity::Privileged),
            _ => Some(PodSecurity::Baseline),
        };
        let enforced =
            found.as_ref().and_then(|found| found.label(&format!("{POD_SECURITY}/enforce")));
        let is_ours = enforced == found.as_ref().and_then(|found| found.annotation(OWN_LEVEL));
        if let Some(level) =
            self.revision.pod_security.filter(|_| is_ours).or(usual.filter(|_| enforced.is_none()))
        {
            manifest["metadata"]["annotations"][OWN_LEVEL] = json!(level);
            for mode in ["enforce", "warn", "audit"] {
                manifest["metadata"]["labels"][format!("{POD_SECURITY}/{mode}")] = json!(level);
                manifest["metadata"]["labels"][format!("{POD_SECURITY}/{mode}-version")] =
                    "latest".into();
            }
        }
        for listed in
            self.package.namespaces().filter(|object| ObjectRef::of_manifest(object) == own)
        {
            merge_values(&mut manifest, listed.clone());
        }
        match found {
            Some(found) if found.includes(&manifest) => Ok(()),
            Some(_) => site.merge(&own, &manifest).await.map(drop),
            None => site.apply(MANAGER, &manifest).await.map(drop),
        }
    }
}

/// Whether the pull secret of a namespace is absent or our own copy.
async fn is_ours(site: &Cluster, secret: &ObjectRef) -> Result<bool> {
    Ok(site.get(secret).await?.is_none_or(|found| found.label(MANAGED_BY) == Some("farside")))
}

impl Pass<'_> {
    pub(super) async fn prepare(&mut self, site: &Live<'_>, target: &Target) -> Result<()> {
        let site = site.cluster();
        let name = ObjectRef::new(
            kinds::SECRET,
            self.app.namespace(),
            self.spec.pull_secret.as_deref().unwrap_or(PULL_SECRET),
        );
        let original = self.hub().get(&name).await?;
        if original.is_none() && self.spec.pull_secret.is_some() {
            return Err(Wait(format!("waiting for {name}, which spec.pullSecret names")).into());
        }
        for namespace in target.namespaces() {
            match target.make_namespace(site, &namespace).await {
                // A tenant's account may have rights within a namespace, and none over it.
                Err(error @ ClusterError::Refused { code: 403, .. }) => {
                    self.warn(format!("the namespace {namespace} was not prepared: {error}"))
                }
                made => {
                    made.with_context(|| format!("cannot prepare the namespace {namespace}"))?
                }
            }
            let copy = ObjectRef::new(kinds::SECRET, &namespace, PULL_SECRET);
            if let Some(original) = &original
                && is_ours(site, &copy).await?
            {
                let body = json!({"metadata": {"labels": {MANAGED_BY: "farside"}}, "type": original.body["type"], "data": original.body["data"]});
                site.apply(MANAGER, &copy.manifest(body))
                    .await
                    .with_context(|| format!("cannot write {copy}"))?;
                if !self.status.pull_secret_namespaces.contains(&namespace) {
                    self.status.pull_secret_namespaces.push(namespace);
                }
            }
        }
        for object in target.package.objects() {
            let (name, mut known) = (
                ObjectRef::of_manifest(object),
                self.status.inventory.clone().unwrap_or_default().objects(),
            );
            site.apply(MANAGER, object).await.with_context(|| format!("cannot apply {name}"))?;
            known.push(name);
            self.status.inventory = Some(Inventory::of(&known));
        }
        Ok(())
    }

    /// Takes away what `prepare` made and `kept` does not have. Namespaces stay, with users' data.
    pub(super) async fn withdraw(&mut self, site: &Live<'_>, kept: Option<&Target>) -> Result<()> {
        let objects: Vec<_> = kept
            .iter()
            .flat_map(|kept| kept.package.objects())
            .map(ObjectRef::of_manifest)
            .collect();
        for name in self.status.inventory.clone().unwrap_or_default().objects() {
            if !objects.iter().any(|kept| kept.is(&name)) {
                site.cluster()
                    .delete(&name)
                    .await
                    .with_context(|| format!("cannot delete {name}"))?;
            }
        }
        self.status.inventory = (!objects.is_empty()).then(|| Inventory::of(&objects));
        let namespaces = kept.map(Target::namespaces).unwrap_or_default();
        for namespace in
            self.status.pull_secret_namespaces.iter().filter(|name| !namespaces.contains(*name))
        {
            let others = self.others().await?;
            let is_shared = others.iter().any(|other| {
                other.items("/status/pullSecretNamespaces").iter().any(|name| name == namespace)
            });
            let copy = ObjectRef::new(kinds::SECRET, namespace, PULL_SECRET);
            if !is_shared && is_ours(site.cluster(), &copy).await? {
                site.cluster().delete(&copy).await?;
            }
        }
        self.status.pull_secret_namespaces.retain(|name| namespaces.contains(name));
        Ok(())
    }
}
