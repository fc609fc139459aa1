//! A revision: all that one operation applies, fixed before it starts. So a restart goes on with
//! the same values, and a recovery brings back exactly the old ones.

use anyhow::{Context, Result, ensure};
use farside_api::app::{
    AppSpec, AppStatus, MAX_SECRET_BYTES, MAX_VALUES_BYTES, Override, PodSecurity,
};
use farside_api::app_set::AppliedInputs;
use farside_api::{Object, ObjectRef, kinds, transient};
use farside_cluster::{Cluster, ClusterReader, ObjectReader};
use serde::{Deserialize, Serialize};

use crate::overrides::{Setting, Stored, parse_overrides_secret, settings};
use crate::package::Package;
use crate::{MANAGER, facts, names, secret};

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
    let app_ref = app.object_ref();
    let status = app.status::<AppStatus>()?;
    // One that an earlier App of this name left behind is ignored.
    let secret = hub.get(&names::stored_overrides(&app_ref)).await?;
    let owned = secret.as_ref().filter(|secret| secret.is_owned_by(app));
    let edited: Stored = owned.map(secret::decode).transpose()?.unwrap_or_default();
    let applied = match status.revision {
        Some(number) => Some(Revision::read(hub, &app_ref, number).await?.stored),
        None => None,
    };
    let stored = applied.filter(|applied| applied.edit == edited.edit).unwrap_or(edited);
    Ok((stored.carry_over(name, &package.contents.rules, spec), secret))
}

impl Revision {
    /// The revision that applying the package called `name` would create now.
    pub async fn compose(
        reader: &ClusterReader<'_>,
        app: &Object,
        spec: &AppSpec,
        name: &str,
        package: &Package,
    ) -> Result<Self> {
        let hub = reader.cluster();
        let namespace = app.namespace();
        let (mut stored, _) = stored_overrides(hub, app, spec, name, package).await?;
        if let Some(number) = spec.restore {
            let old = Self::read(hub, &app.object_ref(), number).await.context("spec.restore")?;
            ensure!(
                old.package == name,
                "revision {number} is of {}; name that in spec.package, or clear spec.restore",
                old.package
            );
            stored = Stored { edit: stored.edit, ..old.stored };
        }
        let mut declared = spec.overrides.clone();
        if let Some(name) = &spec.overrides_from {
            let copy = AppliedInputs::from_app(app).and_then(|applied| applied.current.secret);
            let name = copy.as_ref().map_or(name, |copy| &copy.name);
            let name = ObjectRef::new(kinds::SECRET, namespace, name);
            let missing = || transient!("waiting for {name}, which spec.overridesFrom names");
            declared.extend(parse_overrides_secret(&hub.get(&name).await?.ok_or_else(missing)?)?);
        }
        let mut facts = None;
        if package.needs_facts() {
            let site = reader.target(namespace, &spec.access()).await?;
            let name = spec.site.as_ref().map(|site| ObjectRef::new(kinds::SITE, namespace, site));
            facts = Some(facts::gather(hub, site.cluster(), name).await?);
        }
        let mut settings = settings(package, facts.as_ref(), &declared, &stored)?;
        for entry in &declared[spec.overrides.len()..] {
            let values = entry.values.clone().into();
            let index = package.release(&entry.chart, entry.namespace.as_deref())?;
            settings[index].mask(farside_manifest::leaves(&values).into_keys());
        }
        let from_secret = declared.split_off(spec.overrides.len());
        Ok(Self {
            package: name.into(),
            settings,
            confidential: from_secret.into_iter().map(|entry| entry.values.into()).collect(),
            declared,
            stored,
            pod_security: spec.pod_security.or(package.contents.rules.pod_security),
        })
    }

    pub async fn read(hub: &Cluster, app: &ObjectRef, number: u32) -> Result<Self> {
        let name = names::revision(app, number);
        let advice = "restore it, or choose a revision from `farside app history`";
        let missing = || format!("there is no {name}; {advice}");
        secret::decode(&hub.get(&name).await?.with_context(missing)?)
    }

    pub(crate) async fn write(&self, hub: &Cluster, app: &Object, number: u32) -> Result<()> {
        ensure!(
            serde_json::json!(self).to_string().len() <= MAX_SECRET_BYTES,
            "its overrides are too large to store: they may be {} KiB in all; put bulk data in the chart",
            MAX_VALUES_BYTES >> 10
        );
        let manifest = secret::encode(&names::revision(&app.object_ref(), number), app, self);
        hub.apply(MANAGER, &manifest).await.context("cannot store the overrides")?;
        Ok(())
    }
}
