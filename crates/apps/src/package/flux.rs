//! The Flux form: `fluxcd-manifests/`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::flux::{HelmReleaseSpec, ValuesKind, given};
use farside_api::{Object, ObjectRef, kinds};
use farside_manifest::{SetMode, Tree, merge_values, set_values};
use serde_json::{Value, json};

use super::chart::Shelf;
use super::kustomize::{Builder, Built, FILE_NAMES};
use super::{Budget, ChartRef, EXTRAS, FLUX_FOLDER, Manifests, Release, text_of, values_of};

/// The fields that an App writes for itself.
const REWRITTEN: [&str; 5] =
    ["releaseName", "targetNamespace", "dependsOn", "values", "valuesFrom"];
/// The fields that would take a release out of its App's hands.
const REFUSED: [&str; 4] = ["kubeConfig", "serviceAccountName", "chartRef", "suspend"];

fn namespace_of(object: &Value) -> &str {
    object["metadata"]["namespace"].as_str().filter(|name| !name.is_empty()).unwrap_or("default")
}

pub(super) fn read(
    files: &Tree,
    application: &str,
    shelf: &Shelf,
    warnings: &mut Vec<String>,
) -> Result<Manifests> {
    let mut builder = Builder { files, read: BTreeSet::new(), budget: Budget::default() };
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
    let (described, others): (Vec<_>, Vec<_>) =
        built.iter().partition(|built| built.object["kind"] == "HelmRelease");
    let mut reader = Reader {
        described: &described,
        others: &others,
        used: BTreeSet::new(),
        shelf,
        warnings,
        budget: builder.budget,
    };
    let releases =
        described.iter().map(|built| reader.release(built).context(built.origin.clone()));
    let releases = releases.collect::<Result<_>>()?;
    let mut objects = Vec::new();
    for (_, Built { origin, object }) in
        others.iter().enumerate().filter(|(at, _)| !reader.used.contains(at))
    {
        match object["kind"].as_str() {
            Some("HelmRepository") => {}
            Some("Namespace") => {
                objects.push(ObjectRef::new(kinds::NAMESPACE, "", "").manifest(object.clone()))
            }
            _ if ObjectRef::of_manifest(object).kind.group().ends_with(".fluxcd.io") => {
                bail!(
                    "{origin}: of Flux's kinds, a package may hold only HelmReleases and HelmRepositories"
                )
            }
            _ => objects.push(object.clone()),
        }
    }
    let (name, file) = (format!("{application}-{FLUX_FOLDER}"), FLUX_FOLDER.into());
    Ok(Manifests { name, file, releases, objects, losses: Vec::new() })
}

struct Reader<'a> {
    described: &'a [&'a Built],
    others: &'a [&'a Built],
    /// The places in `others` of what holds values.
    used: BTreeSet<usize>,
    shelf: &'a Shelf,
    budget: Budget,
    warnings: &'a mut Vec<String>,
}

impl Reader<'_> {
    fn release(&mut self, Built { origin, object: manifest }: &Built) -> Result<Release> {
        let (mut manifest, home) = (manifest.clone(), namespace_of(manifest));
        if let Some(version) = manifest.pointer_mut("/spec/chart/spec/version") {
            *version = json!(text_of(version));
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
        for field in REFUSED {
            let is_set = object.at(&format!("/spec/{field}")).is_some_and(|value| *value != false);
            ensure!(!is_set, "spec.{field} cannot be used in a package; remove it");
        }
        self.warnings.extend(
            unknown
                .iter()
                .map(|path| format!("{origin}: the embedded engine does not implement {path}")),
        );
        let chart = &spec.chart.as_ref().context("spec.chart is missing")?.spec;
        ensure!(
            chart.source_ref.kind == "HelmRepository",
            "its chart must come from a HelmRepository, and lie in charts/"
        );
        let wanted = ChartRef {
            name: chart.chart.clone(),
            version: given(&chart.version).map(String::from),
        };
        let address = spec.address(&ObjectRef::new(kinds::HELM_RELEASE, home, object.name()));

        let mut depends_on = Vec::new();
        for dependency in &spec.depends_on {
            let place = given(&dependency.namespace).unwrap_or(home);
            let is_it = |other: &&Built| {
                other.object["metadata"]["name"] == dependency.name
                    && namespace_of(&other.object) == place
            };
            ensure!(
                dependency.ready_expr.is_none(),
                "readyExpr cannot be used in a package; remove it"
            );
            match self.described.iter().position(is_it) {
                Some(at) => depends_on.push(at),
                None => self.warnings.push(format!(
                    "{origin}: it depends on {place}/{}, which is not in the package and is not waited for; use dependent_apps",
                    dependency.name
                )),
            }
        }
        let [static_values, system_values] = self.values(&spec, home)?;
        let mut options = object.body["spec"].as_object().cloned().unwrap_or_default();
        options.retain(|field, _| {
            !REWRITTEN.contains(&field.as_str()) && !REFUSED.contains(&field.as_str())
        });
        options.insert("storageNamespace".into(), address.storage_namespace.into());
        let extras = object.annotation(EXTRAS).map(serde_json::from_str).transpose();
        Ok(Release {
            name: object.name().into(),
            release_name: address.name,
            namespace: address.namespace,
            chart: self.shelf.find(&wanted)?,
            wanted,
            enabled: true,
            depends_on,
            static_values,
            system_values,
            rules: Vec::new(),
            options: options.into(),
            extras: extras
                .map_err(|error| anyhow!("the annotation {EXTRAS}: {error}"))?
                .unwrap_or_default(),
        })
    }

    /// The static values and the system ones. Inline values count as static, so that users' win.
    fn values(&mut self, spec: &HelmReleaseSpec, home: &str) -> Result<[Value; 2]> {
        let mut layers = [json!({}), json!({})];
        for from in &spec.values_from {
            let (name, key) = (
                from.kind.named(home, &from.name),
                given(&from.values_key).unwrap_or("values.yaml"),
            );
            let is_it = |other: &&Built| {
                let other = &other.object;
                other["kind"] == *name.kind.name
                    && other["metadata"]["name"] == from.name
                    && namespace_of(other) == home
            };
            let found = self.others.iter().position(is_it).and_then(|at| {
                self.used.insert(at);
                let Built { origin, object } = self.others[at];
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
            let mut lay = || match given(&from.target_path) {
                Some(path) => {
                    self.budget.spend(text.len())?;
                    let mode = if from.literal { SetMode::Literal } else { SetMode::Typed };
                    Ok(set_values(
                        layer,
                        &format!("{path}={}", String::from_utf8_lossy(&text)),
                        mode,
                    )?)
                }
                None => self.budget.parse(&text)?.into_iter().try_for_each(|document| {
                    values_of(document).map(|values| merge_values(layer, values))
                }),
            };
            lay().context(origin.clone())?;
        }
        merge_values(&mut layers[0], spec.values.clone().into());
        Ok(layers)
    }
}
