//! The HelmReleases and Secrets that a revision becomes.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use farside_api::app::{AppSpec, MAX_SECRET_BYTES, PackageFormat};
use farside_api::flux::{FORCE_AT, MASKED_PATHS, MOSTLY_PUBLIC, ReleaseState};
use farside_api::{Object, ObjectRef, kinds, sha256_hex};
use farside_cluster::helm_storage::Release as HelmRecord;
use farside_diagnose::{Attempt, attempt};
use farside_manifest::{Integers, merge_values, same_values, to_flow_yaml};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use crate::package::{Chart, Package};
use crate::revision::Revision;
use crate::{OWNER, names, secret};

/// Annotations of a HelmRelease: its chart's name in the package, its position in the apply order,
/// a digest of its chart's files, and a digest of its desired manifest.
pub(crate) const CHART_NAME: &str = "farside.dev/chart";
pub(crate) const APPLY_ORDER: &str = "farside.dev/place";
pub(crate) const CHART_DIGEST: &str = "farside.dev/chart-digest";
pub(crate) const DESIRED_DIGEST: &str = "farside.dev/digest";

/// The operation phase that last wrote or deleted a HelmRelease.
pub(crate) const WRITTEN_BY: &str = "farside.dev/operation";
/// The operation that found its Helm release already installed.
pub(crate) const ADOPTED_BY: &str = "farside.dev/adopted-by";

/// The key, in a release's overrides Secret, of the values that must reach Helm as integers.
const INTEGERS: &str = "integers";

/// The desired state of one enabled release.
pub struct DesiredRelease {
    /// Its index in the package's releases.
    pub at: usize,
    pub name: ObjectRef,
    /// `<namespace>/<name>` at the site.
    pub release: String,
    pub manifest: Value,
    pub chart: Arc<Chart>,
    /// All that Helm is given.
    pub values: Value,
    pub integers: Integers,
    /// The value of its `DESIRED_DIGEST` annotation.
    pub(crate) digest: String,
    pub(crate) secrets: [Secret; 2],
    /// The HelmReleases that must be applied first.
    pub(crate) depends_on: BTreeSet<String>,
}

/// In these methods, `record` is the Helm release at the site, and `observed` the HelmRelease on the hub.
impl DesiredRelease {
    fn has_version_of(&self, record: &HelmRecord) -> bool {
        let installed = record.snapshot();
        (&installed.chart_name, &installed.chart_version) == (&self.chart.name, &self.chart.version)
    }

    /// Helm's controllers go by the version alone, and packages do reuse one for other files.
    pub(crate) fn must_force(&self, record: &HelmRecord, observed: Option<&Object>) -> bool {
        let is_stale = |observed: &Object| {
            observed.annotation(CHART_DIGEST) != Some(&self.chart.content)
                || (observed.annotation(FORCE_AT).is_some()
                    && attempt(observed) != Attempt::Succeeded)
        };
        self.has_version_of(record) && observed.is_some_and(is_stale)
    }

    /// Whether Helm would make a new revision.
    pub fn upgrades(&self, record: &HelmRecord, observed: Option<&Object>) -> bool {
        let renders_alike = |observed: &Object| {
            ["postRenderers", "commonMetadata"]
                .iter()
                .all(|field| observed.body["spec"][field] == self.manifest["spec"][field])
        };
        self.must_force(record, observed)
            || !self.has_version_of(record)
            || record.state() != ReleaseState::Deployed
            || !same_values(&record.values(), &self.values)
            || !observed.is_none_or(renders_alike)
    }

    pub(crate) fn check_owner(&self, app: &str, observed: Option<&Object>) -> Result<()> {
        let owner =
            observed.map_or(app, |observed| observed.label(OWNER).unwrap_or("someone else"));
        ensure!(owner == app, "the release {} belongs to {owner}; remove that first", self.release);
        Ok(())
    }
}

/// In the order of applying.
pub fn helm_releases(
    app: &ObjectRef,
    spec: &AppSpec,
    revision: &Revision,
    package: &Package,
) -> Result<Vec<DesiredRelease>> {
    let [repository, _] =
        names::repository(&ObjectRef::new(kinds::APP_PACKAGE, &app.namespace, &revision.package));
    // For each release, what its dependents wait for: itself, or if it is disabled, what it would wait for.
    let mut wait_targets = vec![BTreeSet::new(); package.releases.len()];
    let mut desired = Vec::new();
    for at in package.order.iter().copied() {
        let release = &package.releases[at];
        let setting = revision.settings.iter().find(|setting| {
            (&setting.release_name, &setting.namespace)
                == (&release.release_name, &release.namespace)
        });
        let depends_on: BTreeSet<String> =
            release.depends_on.iter().flat_map(|before| wait_targets[*before].clone()).collect();
        let Some(setting) = setting.filter(|setting| setting.enabled) else {
            wait_targets[at] = depends_on;
            continue;
        };
        let object_name =
            names::helm_release(spec.site.as_deref(), &release.namespace, &release.release_name);
        let name = ObjectRef::new(kinds::HELM_RELEASE, &app.namespace, &object_name);
        let missing = || format!("the package lacks the chart of {}", release.name);
        let chart = release.chart.clone().with_context(missing)?;
        // New values get a new Secret, so that the HelmRelease changes all at once.
        let overrides_secret = |layer: &str, data: Vec<(&str, String)>| {
            let all: String = data.iter().map(|(_, text)| text.as_str()).collect();
            ensure!(
                all.len() <= MAX_SECRET_BYTES,
                "the {layer} overrides of {} are over 1 MiB; put bulk data in the chart, or quote long numbers",
                release.name
            );
            let name =
                format!("{object_name}-{layer}-overrides-{}", &sha256_hex(all.as_bytes())[..10]);
            let name = ObjectRef::new(kinds::SECRET, &app.namespace, &name);
            let mut secret = secret::new(&name, Some((OWNER, &app.name)), None, data);
            let is_public = (layer == "static").to_string();
            secret.metadata.annotations = Some([(MOSTLY_PUBLIC.into(), is_public)].into());
            Ok(secret)
        };
        let integers = setting.integers();
        let (integers_path, integers_text) = integers.target_path().unzip();
        let mut system = vec![("values.yaml", to_flow_yaml(&setting.combined()))];
        system
            .extend(setting.masked.as_ref().map(|paths| (MASKED_PATHS, json!(paths).to_string())));
        system.extend(integers_text.map(|text| (INTEGERS, text)));
        let static_data = vec![("values.yaml", to_flow_yaml(&release.static_values))];
        let secrets =
            [overrides_secret("static", static_data)?, overrides_secret("system", system)?];
        let from = |secret: &Secret| json!({"kind": "Secret", "name": secret.metadata.name});
        let mut values_from: Vec<_> = secrets.iter().map(from).collect();
        values_from.extend(integers_path.map(|path| {
    json!({"kind": "Secret", "name": secrets[1].metadata.name, "valuesKey": INTEGERS, "targetPath": path})
}));
        let mut fields = release.options.clone();
        fields["chart"]["spec"]["sourceRef"] =
            json!({"kind": repository.kind.name, "name": repository.name});
        let managed_fields = json!({
            "chart": {"spec": {"chart": chart.name, "version": chart.version}},
            "interval": release.options["interval"].as_str().unwrap_or("5m"),
            "releaseName": release.release_name,
            "targetNamespace": release.namespace,
            "dependsOn": depends_on.iter().map(|name| json!({"name": name})).collect::<Value>(),
            "valuesFrom": values_from,
        });
        merge_values(&mut fields, managed_fields);
        if package.contents.format == PackageFormat::Kustomize
            && let Some(renderers) = crate::package::post_renderers(&setting.user)
        {
            fields["postRenderers"] = renderers;
        }
        if let Some(secret) = spec.access().kube_config.and_then(|config| config.secret_ref) {
            fields["kubeConfig"] = json!({"secretRef": {"name": secret.name}});
        }
        let annotations = json!({CHART_NAME: release.name, APPLY_ORDER: desired.len().to_string(), CHART_DIGEST: chart.content});
        let mut manifest = name.manifest(json!({"metadata": {"labels": {OWNER: app.name}, "annotations": annotations}, "spec": fields}));
        let digest = sha256_hex(manifest.to_string().as_bytes())[..16].to_owned();
        manifest["metadata"]["annotations"][DESIRED_DIGEST] = digest.as_str().into();
        desired.push(DesiredRelease {
            release: format!("{}/{}", release.namespace, release.release_name),
            at,
            name,
            manifest,
            chart,
            values: setting.values(release),
            integers,
            digest,
            secrets,
            depends_on,
        });
        wait_targets[at] = [object_name].into();
    }
    Ok(desired)
}

#[cfg(test)]
mod tests {
    use farside_api::app::Override;

    use super::*;
    use crate::overrides::{Stored, settings};

    #[test]
    fn order_is_kept_across_a_disabled_chart() {
        let package = crate::package::tests::armada("").unwrap();
        let declared =
            vec![Override { chart: "cache".into(), enabled: Some(false), ..Override::default() }];
        let settings = settings(&package, None, &declared, &Stored::default()).unwrap();
        let revision = Revision {
            package: "p".into(),
            declared,
            stored: Stored::default(),
            settings,
            pod_security: None,
            confidential: Vec::new(),
        };
        let app = ObjectRef::new(kinds::APP, "n", "a");
        let desired = helm_releases(&app, &AppSpec::default(), &revision, &package).unwrap();
        let names: Vec<_> =
            desired.iter().map(|desired| package.releases[desired.at].name.as_str()).collect();
        assert_eq!(names, ["db", "web", "api"]);
        let first = BTreeSet::from([desired[0].name.name.clone()]);
        assert!(desired[1..].iter().all(|later| later.depends_on == first));
    }
}
