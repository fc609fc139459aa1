//! A revision: all that one operation applies, fixed before it starts. So a restart goes on with
//! the same values, and a recovery brings back exactly the old ones.

use anyhow::{Context, Result, ensure};
use farside_api::app::{AppSpec, AppStatus, Override, PodSecurity};
use farside_api::app::{MAX_SECRET_BYTES, MAX_VALUES_BYTES};
use farside_api::app_set::AppliedInputs;
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{Cluster, Live, Objects};
use serde::{Deserialize, Serialize};

use crate::overrides::{Setting, Stored, declared_in, sealed, settings, unsealed};
use crate::package::Package;
use crate::{MANAGER, Wait, facts, names};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    /// The AppPackage.
    pub package: String,
    /// The App's `spec.overrides` at the time.
    pub declared: Vec<Override>,
    pub(crate) stored: Stored,
    /// One for each release of the package.
    pub settings: Vec<Setting>,
    pub(crate) pod_security: Option<PodSecurity>,
    /// The values that came from `spec.overridesFrom`, for a command to mask.
    #[serde(skip)]
    pub confidential: Vec<serde_json::Value>,
}

/// The stored overrides that an operation on the package called `name` would take, and their Secret.
pub async fn stored_overrides(
    hub: &Cluster,
    app: &Object,
    spec: &AppSpec,
    name: &str,
    package: &Package,
) -> Result<(Stored, Option<Object>)> {
    let (own, status) = (app.reference(), app.status::<AppStatus>()?);
    // One that an earlier App of this name left behind counts for nothing.
    let secret = hub.get(&names::stored_overrides(&own)).await?;
    let edited: Stored = secret
        .as_ref()
        .filter(|secret| secret.is_owned_by(app))
        .map(unsealed)
        .transpose()?
        .unwrap_or_default();
    let standing = match status.revision {
        Some(number) => Some(Revision::read(hub, &own, number).await?.stored),
        None => None,
    };
    let stored = standing.filter(|standing| standing.edit == edited.edit).unwrap_or(edited);
    Ok((stored.carried_to(name, &package.contents.rules, spec), secret))
}

impl Revision {
    /// What applying the package called `name` would mean now.
    pub async fn compose(
        live: &Live<'_>,
        app: &Object,
        spec: &AppSpec,
        name: &str,
        package: &Package,
    ) -> Result<Self> {
        let (hub, namespace) = (live.cluster(), app.namespace());
        let (mut stored, _) = stored_overrides(hub, app, spec, name, package).await?;
        if let Some(number) = spec.restore {
            let old = Self::read(hub, &app.reference(), number).await.context("spec.restore")?;
            ensure!(
                old.package == name,
                "revision {number} is of {}; name that in spec.package, or clear spec.restore",
                old.package
            );
            stored = Stored { edit: stored.edit, ..old.stored };
        }
        let mut declared = spec.overrides.clone();
        if let Some(name) = &spec.overrides_from {
            let copy = AppliedInputs::of(app).and_then(|applied| applied.current.secret);
            let name = ObjectRef::new(
                kinds::SECRET,
                namespace,
                copy.as_ref().map_or(name, |copy| &copy.name),
            );
            let secret = hub.get(&name).await?;
            declared.extend(declared_in(&secret.ok_or_else(|| {
                Wait(format!("waiting for {name}, which spec.overridesFrom names"))
            })?)?);
        }
        let mut facts = None;
        if package.needs_facts() {
            let site = live.target(namespace, &spec.access()).await?;
            facts =
                Some(facts::gather(hub, site.cluster(), namespace, spec.site.as_deref()).await?);
        }
        let mut settings = settings(package, facts.as_ref(), &declared, &stored)?;
        for entry in &declared[spec.overrides.len()..] {
            let values = entry.values.clone().into();
            let at = package.release(&entry.chart, entry.namespace.as_deref())?;
            settings[at].mask(farside_manifest::leaves(&values).into_keys());
        }
        Ok(Self {
            package: name.into(),
            settings,
            confidential: declared
                .drain(spec.overrides.len()..)
                .map(|entry| entry.values.into())
                .collect(),
            declared,
            stored,
            pod_security: spec.pod_security.or(package.contents.rules.pod_security),
        })
    }

    pub async fn read(hub: &Cluster, app: &ObjectRef, number: u32) -> Result<Self> {
        let name = names::revision(app, number);
        let secret = hub.get(&name).await?;
        unsealed(&secret.with_context(|| {
            format!(
                "there is no {name}; restore it, or choose a revision from `farside app history`"
            )
        })?)
    }

    pub(crate) async fn write(&self, hub: &Cluster, app: &Object, number: u32) -> Result<()> {
        ensure!(
            serde_json::json!(self).to_string().len() <= MAX_SECRET_BYTES,
            "its overrides are too large to store: they may be {} KiB in all; put bulk data in the chart",
            MAX_VALUES_BYTES >> 10
        );
        let manifest = sealed(&names::revision(&app.reference(), number), app, self);
        hub.apply(MANAGER, &manifest).await.context("cannot store the overrides")?;
        Ok(())
    }
}
