//! The Flux format: `fluxcd-manifests/`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::flux::{HelmReleaseSpec, ValuesKind, non_empty};
use farside_api::{Object, ObjectRef, kinds};
use farside_manifest::{SetMode, Tree, merge_values, set_values};
use serde_json::{Value, json};

use super::chart::ChartIndex;
use super::hooks::ARMADA_HOOKS;
use super::kustomize::{Builder, BuiltObject, FILE_NAMES};
use super::{ChartRef, FLUX_FOLDER, Manifests, Release, SizeBudget, into_values, scalar_text};

/// The fields that an App writes for itself.
const REWRITTEN: [&str; 5] =
    ["releaseName", "targetNamespace", "dependsOn", "values", "valuesFrom"];
/// The fields that would take a release out of its App's control.
const FORBIDDEN: [&str; 4] = ["kubeConfig", "serviceAccountName", "chartRef", "suspend"];

fn namespace_of(object: &Value) -> &str {
    object["metadata"]["namespace"].as_str().filter(|name| !name.is_empty()).unwrap_or("default")
}

impl BuiltObject {
    fn is_named(&self, namespace: &str, name: &str) -> bool {
        self.object["metadata"]["name"] == name && namespace_of(&self.object) == namespace
    }
}

pub(super) fn read(
    files: &Tree,
    application: &str,
    charts: &ChartIndex,
    warnings: &mut Vec<String>,
) -> Result<Manifests> {
    let mut builder = Builder { files, read: BTreeSet::new(), budget: SizeBudget::default() };
    let built = builder.build(FLUX_FOLDER, 0)?;
    for (path, _) in files.under(FLUX_FOLDER) {
        if let Some((folder, name)) = path.rsplit_once('/')
            && FILE_NAMES.contains(&name)
            && folder != FLUX_FOLDER
            && !builder.read.contains(folder)
        {
            warnings.push(format!("{folder} is in no list of resources, so it is not applied"));
        }
    }
    let (helm_releases, others): (Vec<_>, Vec<_>) =
        built.iter().partition(|built| built.object["kind"] == "HelmRelease");
    let mut reader = FluxReader {
        helm_releases: &helm_releases,
        others: &others,
        used: BTreeSet::new(),
        charts,
        warnings,
        budget: builder.budget,
    };
    let releases =
        helm_releases.iter().map(|built| reader.release(built).context(built.origin.clone()));
    let releases = releases.collect::<Result<_>>()?;
    let mut objects = Vec::new();
    for (index, BuiltObject { origin, object }) in others.iter().enumerate() {
        match object["kind"].as_str() {
            _ if reader.used.contains(&index) => {}
            Some("HelmRepository") => {}
            Some("Namespace") => {
                objects.push(ObjectRef::new(kinds::NAMESPACE, "", "").manifest(object.clone()))
            }
            _ if ObjectRef::from_manifest(object).kind.group().ends_with(".fluxcd.io") => {
                bail!(
                    "{origin}: of Flux's kinds, a package may hold only HelmReleases and HelmRepositories"
                )
            }
            _ => objects.push(object.clone()),
        }
    }
    let manifest_name = format!("{application}-{FLUX_FOLDER}");
    let manifest_file = FLUX_FOLDER.into();
    Ok(Manifests { manifest_name, manifest_file, releases, objects, unsupported: Vec::new() })
}

struct FluxReader<'a> {
    helm_releases: &'a [&'a BuiltObject],
    others: &'a [&'a BuiltObject],
    /// The indexes in `others` of the objects that hold values.
    used: BTreeSet<usize>,
    charts: &'a ChartIndex,
    budget: SizeBudget,
    warnings: &'a mut Vec<String>,
}

impl FluxReader<'_> {
    fn release(&mut self, BuiltObject { origin, object }: &BuiltObject) -> Result<Release> {
        let namespace = namespace_of(object);
        let mut manifest = object.clone();
        if let Some(version) = manifest.pointer_mut("/spec/chart/spec/version") {
            *version = json!(scalar_text(version));
        }
        if let Some(Value::Object(fields)) = manifest.get_mut("spec") {
            fields.retain(|_, field| !field.is_null());
        }
        ensure!(
            manifest["spec"]["chart"]["spec"].is_object(),
            "spec.chart.spec must be a map that names a chart in charts/"
        );
        let object = Object::from_value(manifest)?;
        let (spec, unknown) = object.spec_and_unknown_fields::<HelmReleaseSpec>()?;
        for field in FORBIDDEN {
            let is_set = object.at(&format!("/spec/{field}")).is_some_and(|value| *value != false);
            ensure!(!is_set, "spec.{field} cannot be used in a package; remove it");
        }
        for path in unknown {
            self.warnings.push(format!("{origin}: the embedded engine does not implement {path}"));
        }
        let chart = &spec.chart.as_ref().context("spec.chart is missing")?.spec;
        ensure!(
            chart.source_ref.kind == "HelmRepository",
            "its chart must come from a HelmRepository, and lie in charts/"
        );
        let version = non_empty(&chart.version).map(String::from);
        let chart_ref = ChartRef { name: chart.chart.clone(), version };
        let address = spec.address(&ObjectRef::new(kinds::HELM_RELEASE, namespace, object.name()));

        let mut depends_on = Vec::new();
        for dependency in &spec.depends_on {
            let dependency_namespace = non_empty(&dependency.namespace).unwrap_or(namespace);
            let is_match =
                |other: &&BuiltObject| other.is_named(dependency_namespace, &dependency.name);
            let has_expression = dependency.ready_expr.is_some();
            ensure!(!has_expression, "readyExpr cannot be used in a package; remove it");
            match self.helm_releases.iter().position(is_match) {
                Some(index) => depends_on.push(index),
                None => self.warnings.push(format!(
                    "{origin}: it depends on {dependency_namespace}/{}, which is not in the package and is not waited for; use dependent_apps",
                    dependency.name
                )),
            }
        }
        let [static_values, system_values] = self.values(&spec, namespace)?;
        let mut options = object.body["spec"].as_object().cloned().unwrap_or_default();
        options.retain(|field, _| {
            !REWRITTEN.contains(&field.as_str()) && !FORBIDDEN.contains(&field.as_str())
        });
        options.insert("storageNamespace".into(), address.storage_namespace.into());
        let hooks = object.annotation(ARMADA_HOOKS).map(serde_json::from_str).transpose();
        let invalid = |error| anyhow!("the annotation {ARMADA_HOOKS}: {error}");
        Ok(Release {
            chart: self.charts.find(&chart_ref)?,
            depends_on,
            static_values,
            system_values,
            options: options.into(),
            hooks: hooks.map_err(invalid)?.unwrap_or_default(),
            ..Release::new(object.name().into(), address.name, address.namespace, chart_ref)
        })
    }

    /// The static values and the system ones. Inline values count as static, so that users' win.
    fn values(&mut self, spec: &HelmReleaseSpec, namespace: &str) -> Result<[Value; 2]> {
        let mut layers = [json!({}), json!({})];
        for from in &spec.values_from {
            let name = from.kind.object_ref(namespace, &from.name);
            let key = non_empty(&from.values_key).unwrap_or("values.yaml");
            let is_match = |other: &&BuiltObject| {
                other.object["kind"] == *name.kind.name && other.is_named(namespace, &from.name)
            };
            let found = self.others.iter().position(is_match).and_then(|index| {
                self.used.insert(index);
                let BuiltObject { origin, object } = self.others[index];
                let text = match (object["stringData"][key].as_str(), object["data"][key].as_str())
                {
                    (None, Some(text)) if from.kind == ValuesKind::Secret => {
                        BASE64_STANDARD.decode(text).ok()?
                    }
                    (plain, stored) => plain.or(stored)?.into(),
                };
                Some((origin, text))
            });
            let (origin, text) = match found {
                Some(found) => found,
                None if from.optional => continue,
                None => bail!(
                    "spec.valuesFrom: the package makes no {name} with the key {key}; correct its generator"
                ),
            };
            let is_system = [key, &from.name].iter().any(|name| name.contains("system-overrides"));
            let layer = &mut layers[usize::from(is_system)];
            let mut merge = || match non_empty(&from.target_path) {
                Some(path) => {
                    self.budget.spend(text.len())?;
                    let mode = if from.literal { SetMode::Literal } else { SetMode::Typed };
                    let assignment = format!("{path}={}", String::from_utf8_lossy(&text));
                    Ok(set_values(layer, &assignment, mode)?)
                }
                None => self.budget.parse(&text)?.into_iter().try_for_each(|document| {
                    into_values(document).map(|values| merge_values(layer, values))
                }),
            };
            merge().context(origin.clone())?;
        }
        merge_values(&mut layers[0], spec.values.clone().into());
        Ok(layers)
    }
}
