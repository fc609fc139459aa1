//! The HelmReleases and Secrets that a revision becomes.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::app::MAX_SECRET_BYTES;
use farside_api::app::{AppSpec, Form};
use farside_api::flux::MASKED_PATHS;
use farside_api::flux::{FORCE_AT, MOSTLY_PUBLIC, ReleaseState};
use farside_api::{Object, ObjectRef, kinds, sha256_hex};
use farside_cluster::helm_storage::Release as Record;
use farside_diagnose::{Attempt, attempt};
use farside_manifest::{Integers, to_flow_yaml};
use farside_manifest::{merge_values, same_values};
use serde_json::{Value, json};

use crate::package::{Chart, Package};
use crate::revision::Revision;
use crate::{OWNER, names};

/// Annotations of a HelmRelease: its chart's name in the package, its place in the order, a digest
/// of its chart's files, and one of all that is wanted of it.
pub(crate) const NAME: &str = "farside.dev/chart";
pub(crate) const PLACE: &str = "farside.dev/place";
pub(crate) const CONTENT: &str = "farside.dev/chart-digest";
pub(crate) const WANTED: &str = "farside.dev/digest";

/// The key, in the Secret of a release's overrides, of those that it is given as integers.
const INTEGERS: &str = "integers";

/// One enabled release.
pub struct Wanted {
    /// Its place in the package's releases.
    pub at: usize,
    pub name: ObjectRef,
    /// `<namespace>/<name>` at the site.
    pub release: String,
    pub manifest: Value,
    pub chart: Arc<Chart>,
    /// All that Helm is given.
    pub values: Value,
    pub integers: Integers,
    pub(crate) secrets: [Value; 2],
    /// The HelmReleases that go first.
    pub(crate) after: BTreeSet<String>,
}

/// In these, `record` is its release at the site, and `found` its HelmRelease on the hub.
impl Wanted {
    fn has_version_of(&self, record: &Record) -> bool {
        let own = record.snapshot();
        (&own.chart_name, &own.chart_version) == (&self.chart.name, &self.chart.version)
    }

    /// Helm's controllers go by the version alone, and packages do reuse one for other files.
    pub(crate) fn must_force(&self, record: &Record, found: Option<&Object>) -> bool {
        let is_owed = |found: &Object| {
            found.annotation(CONTENT) != Some(&self.chart.content)
                || (found.annotation(FORCE_AT).is_some() && attempt(found) != Attempt::Succeeded)
        };
        self.has_version_of(record) && found.is_some_and(is_owed)
    }

    /// Whether Helm would make a new revision.
    pub fn upgrades(&self, record: &Record, found: Option<&Object>) -> bool {
        let renders_alike = |found: &Object| {
            ["postRenderers", "commonMetadata"]
                .iter()
                .all(|field| found.body["spec"][field] == self.manifest["spec"][field])
        };
        self.must_force(record, found)
            || !self.has_version_of(record)
            || record.state() != ReleaseState::Deployed
            || !same_values(&record.values(), &self.values)
            || !found.is_none_or(renders_alike)
    }

    pub(crate) fn refuse_claimed(&self, found: Option<&Object>) -> Result<()> {
        let Some(owner) = found.map(|found| found.label(OWNER).unwrap_or("someone else")) else {
            return Ok(());
        };
        ensure!(
            self.manifest["metadata"]["labels"][OWNER] == owner,
            "the release {} belongs to {owner}; remove that first",
            self.release
        );
        Ok(())
    }
}

/// In the order of applying.
pub fn helm_releases(
    app: &ObjectRef,
    spec: &AppSpec,
    revision: &Revision,
    package: &Package,
) -> Result<Vec<Wanted>> {
    let [repository, _] =
        names::repository(&ObjectRef::new(kinds::APP_PACKAGE, &app.namespace, &revision.package));
    // For each release, what its dependents wait for: itself, or if it is disabled, what it would wait for.
    let (mut stands_for, mut wanted) = (vec![BTreeSet::new(); package.releases.len()], Vec::new());
    for at in package.order.iter().copied() {
        let release = &package.releases[at];
        let setting = revision.settings.iter().find(|s| {
            (&s.release_name, &s.namespace) == (&release.release_name, &release.namespace)
        });
        let after: BTreeSet<String> =
            release.depends_on.iter().flat_map(|before| stands_for[*before].clone()).collect();
        let Some(setting) = setting.filter(|setting| setting.enabled) else {
            stands_for[at] = after;
            continue;
        };
        let own =
            names::helm_release(spec.site.as_deref(), &release.namespace, &release.release_name);
        let name = ObjectRef::new(kinds::HELM_RELEASE, &app.namespace, &own);
        let chart = release
            .chart
            .clone()
            .with_context(|| format!("the package lacks the chart of {}", release.name))?;
        // New values get a new Secret, so that the HelmRelease changes all at once.
        let secret = |layer: &str, data: Vec<(&str, String)>| {
            let all: String = data.iter().map(|(_, text)| text.as_str()).collect();
            ensure!(
                all.len() <= MAX_SECRET_BYTES,
                "the {layer} overrides of {} are over 1 MiB; put bulk data in the chart, or quote long numbers",
                release.name
            );
            let name = format!("{own}-{layer}-overrides-{}", &sha256_hex(all.as_bytes())[..10]);
            let data: Value =
                data.into_iter().map(|(key, text)| (key, BASE64_STANDARD.encode(text))).collect();
            Ok(ObjectRef::new(kinds::SECRET, &app.namespace, &name).manifest(json!({
        "metadata": {"labels": {OWNER: app.name}, "annotations": {MOSTLY_PUBLIC: (layer == "static").to_string()}},
        "data": data,
    })))
        };
        let integers = setting.integers();
        let (integers_path, integers_text) = integers.target_path().unzip();
        let mut system = vec![("values.yaml", to_flow_yaml(&setting.combined()))];
        system
            .extend(setting.masked.as_ref().map(|paths| (MASKED_PATHS, json!(paths).to_string())));
        system.extend(integers_text.map(|text| (INTEGERS, text)));
        let secrets = [
            secret("static", vec![("values.yaml", to_flow_yaml(&release.static_values))])?,
            secret("system", system)?,
        ];
        let from = |secret: &Value| json!({"kind": "Secret", "name": secret["metadata"]["name"]});
        let mut values_from: Vec<_> = secrets.iter().map(from).collect();
        values_from.extend(integers_path.map(|path| {
    json!({"kind": "Secret", "name": secrets[1]["metadata"]["name"], "valuesKey": INTEGERS, "targetPath": path})
}));
        let mut fields = release.options.clone();
        fields["chart"]["spec"]["sourceRef"] =
            json!({"kind": repository.kind.name, "name": repository.name});
        let own_fields = json!({
            "chart": {"spec": {"chart": chart.name, "version": chart.version}},
            "interval": release.options["interval"].as_str().unwrap_or("5m"),
            "releaseName": release.release_name,
            "targetNamespace": release.namespace,
            "dependsOn": after.iter().map(|name| json!({"name": name})).collect::<Value>(),
            "valuesFrom": values_from,
        });
        merge_values(&mut fields, own_fields);
        if package.contents.format == Form::Kustomize
            && let Some(steps) = crate::package::post_renderers(&setting.user)
        {
            fields["postRenderers"] = steps;
        }
        if let Some(secret) = spec.access().kube_config.and_then(|way| way.secret_ref) {
            fields["kubeConfig"] = json!({"secretRef": {"name": secret.name}});
        }
        let annotations =
            json!({NAME: release.name, PLACE: wanted.len().to_string(), CONTENT: chart.content});
        let mut manifest = name.manifest(json!({"metadata": {"labels": {OWNER: app.name}, "annotations": annotations}, "spec": fields}));
        manifest["metadata"]["annotations"][WANTED] =
            sha256_hex(manifest.to_string().as_bytes())[..16].into();
        wanted.push(Wanted {
            release: format!("{}/{}", release.namespace, release.release_name),
            at,
            name,
            manifest,
            chart,
            values: setting.values(release),
            integers,
            secrets,
            after,
        });
        stands_for[at] = [own].into();
    }
    Ok(wanted)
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
        let wanted = helm_releases(
            &ObjectRef::new(kinds::APP, "n", "a"),
            &AppSpec::default(),
            &revision,
            &package,
        )
        .unwrap();
        let names: Vec<_> =
            wanted.iter().map(|wanted| package.releases[wanted.at].name.as_str()).collect();
        assert_eq!(names, ["db", "web", "api"]);
        assert!(
            wanted[1..].iter().all(|later| later.after == [wanted[0].name.name.clone()].into())
        );
    }
}
