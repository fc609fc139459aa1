//! F5's CNEInstance, BNKGatewayClass and version manifest, as Farside's resources.

use std::collections::BTreeSet;

use farside_api::product::{ChartName, ProductSpec};
use farside_api::{Error, Object, ObjectRef, Result, kinds, permanent};
use farside_cluster::drop_nulls;
use farside_manifest::{Tree, leaves, merge_values, parse_as, parse_document};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::CompiledProduct;
use crate::product::nest;

/// Its chart names are suffixes, and its image keys substrings, of the names in a version manifest.
const TEMPLATE: &str = include_str!("bnk.yaml");
const PRODUCT: &str = "bnk";

/// Each of F5's fields, and the field of a ProductInstance that it maps to.
const FIELD_MAP: [(&str, &str); 23] = [
    ("manifestVersion", "version"),
    ("deploymentSize", "size"),
    ("dpu.enabled", "dpu"),
    ("registry.imagePullSecrets", "registry.imagePullSecrets"),
    ("registry.imagePullPolicy", "registry.imagePullPolicy"),
    ("image.imagePullSecrets", "registry.imagePullSecrets"),
    ("image.imagePullPolicy", "registry.imagePullPolicy"),
    ("advanced.envDiscovery.enabled", "discovery.enabled"),
    ("advanced.envDiscovery.stopOnFail", "discovery.haltOnFail"),
    ("storageClassName", "settings.storageClassName"),
    ("certificate.clusterIssuer", "settings.clusterIssuer"),
    ("networkAttachments", "settings.networkAttachments"),
    ("product.gatewayAPI", "settings.gatewayAPI"),
    ("telemetry.loggingSubsystem.enabled", "settings.logging"),
    ("telemetry.metricSubsystem.enabled", "settings.metrics"),
    ("pseudoCNI.enabled", "settings.pseudoCNI"),
    ("dynamicRouting.enabled", "settings.dynamicRouting"),
    ("coreCollection.enabled", "settings.coreCollection"),
    ("firewallACL.enabled", "settings.firewallACL"),
    ("advanced.tmm", "settings.parts.tmm"),
    ("advanced.cneController", "settings.parts.cneController"),
    ("advanced.pseudoCNI", "settings.parts.pseudoCNI"),
    ("advanced.coremon", "settings.parts.coremon"),
];
/// Each of F5's switches, and the check that it skips.
const SKIP_SWITCHES: [(&str, &str); 3] = [
    ("disableCheckVFs", "VirtualFunctions"),
    ("disableCheckSFConfig", "ScalableFunctionConfig"),
    ("disableCheckTaints", "DpuTaint"),
];

/// A manifest, and the input that maps to nothing in it.
pub struct Imported {
    pub manifest: Value,
    pub unplaced: Vec<String>,
}

fn field_mut<'a>(fields: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    fields.pointer_mut(&format!("/{}", path.replace('.', "/")))
}

/// Takes the value at a dotted path, and leaves a null.
fn take(fields: &mut Value, path: &str) -> Value {
    field_mut(fields, path).map(Value::take).unwrap_or_default()
}

pub fn is_instance(object: &Object) -> bool {
    object.gvk().group() == "k8s.f5.com"
        && ["CNEInstance", "BNKGatewayClass"].contains(&object.kind.as_str())
}

pub fn instance(source: &Object) -> Result<Imported> {
    let mut rest = source.body["spec"].clone();
    let mut spec = json!({"product": PRODUCT});
    for (from, to) in FIELD_MAP {
        let value = take(&mut rest, from);
        if !value.is_null() {
            merge_values(&mut spec, nest(&Vec::from_iter(to.split('.')), value));
        }
    }
    if spec["version"].as_str().is_none_or(|version| semver::Version::parse(version).is_err()) {
        let problem = "is missing, or is not a version such as 2.2.0-3.2226.0-0.0.385";
        return Err(permanent!("spec.manifestVersion {problem}"));
    }
    let registry = [take(&mut rest, "registry.uri"), take(&mut rest, "image.repository")];
    let missing = permanent!("it has neither spec.registry.uri nor spec.image.repository");
    let registry = registry.iter().find_map(Value::as_str).ok_or(missing)?;
    // A version manifest's paths start with `images/` or `charts/`.
    let registry = registry.trim_start_matches("oci://").trim_end_matches('/');
    spec["registry"]["url"] =
        format!("oci://{}", registry.strip_suffix("/images").unwrap_or(registry)).into();
    spec["registry"]["secretRef"] = spec["registry"]["imagePullSecrets"][0].clone();
    for (field, default) in
        [("product.type", json!("BNK")), ("advanced.envDiscovery.runAfterSuccess", json!(true))]
    {
        field_mut(&mut rest, field).filter(|found| **found == default).map(Value::take);
    }
    for (field, check) in SKIP_SWITCHES {
        if take(&mut rest, &format!("advanced.envDiscovery.{field}")) == true {
            let earlier = spec["discovery"]["skip"].as_array().cloned().unwrap_or_default();
            spec["discovery"]["skip"] = [earlier, vec![check.into()]].concat().into();
        }
    }
    let mut manifest = ObjectRef::new(kinds::PRODUCT_INSTANCE, source.namespace(), source.name())
        .manifest(json!({"spec": spec}));
    drop_nulls(&mut manifest);
    let rest = json!({"spec": rest, "metadata": {"labels": source.metadata.labels, "annotations": source.metadata.annotations}});
    let unplaced =
        leaves(&rest).into_iter().filter(|(_, leaf)| !leaf.value.is_null()).map(|(path, _)| path);
    Ok(Imported { manifest, unplaced: unplaced.collect() })
}

/// The Product with no charts filled in, against which an instance's settings can be checked.
pub fn pattern() -> Result<CompiledProduct> {
    let document = parse_document(TEMPLATE.as_bytes()).map_err(Error::permanent)?;
    CompiledProduct::read(&Object::from_value(document)?)
}

#[derive(Deserialize)]
struct VersionManifest {
    #[serde(default)]
    releases: Vec<F5Release>,
    /// In a CNEManifest.
    spec: Option<F5Release>,
}

#[derive(Deserialize)]
struct F5Release {
    version: String,
    #[serde(alias = "charts")]
    helm_charts: Vec<ChartName>,
    #[serde(default, alias = "images")]
    docker_images: Vec<ChartName>,
}

/// `file` is a version manifest, the chart that holds one, or a CNEManifest.
pub fn product(file: &[u8], version: Option<&str>) -> Result<Imported> {
    let release = find_release(file, version)?;
    let mut spec: ProductSpec = pattern()?.spec;
    spec.version.clone_from(&release.version);
    let mut mapped = BTreeSet::new();
    let mut dropped = Vec::new();
    spec.components.retain_mut(|component| {
        let suffixes = || component.chart.name.split('|');
        let matches = |chart: &&ChartName| suffixes().any(|suffix| chart.name.ends_with(suffix));
        let Some(chart) = release.helm_charts.iter().find(matches) else {
            dropped.push(format!("the part {} and its settings (no chart)", component.name));
            return false;
        };
        let keywords = std::mem::take(&mut component.images);
        for ChartName { name, version } in &release.docker_images {
            if keywords.keys().any(|keyword| name.contains(keyword)) {
                let key = name.rsplit('/').next().unwrap_or_default();
                component.images.insert(key.into(), format!("{name}:{version}"));
                mapped.insert(name);
            }
        }
        component.chart = chart.clone();
        mapped.insert(&chart.name);
        true
    });
    let names: Vec<_> = spec.components.iter().map(|component| component.name.clone()).collect();
    for component in &mut spec.components {
        component.depends_on.retain(|name| names.contains(name));
    }
    for chart in release.helm_charts.iter().filter(|chart| chart.name.contains("crds")) {
        spec.crds.charts.push(chart.clone());
        mapped.insert(&chart.name);
    }
    let mut manifest =
        ObjectRef::new(kinds::PRODUCT, "", &spec.object_name()).manifest(json!({"spec": spec}));
    drop_nulls(&mut manifest);
    CompiledProduct::read(&Object::from_value(manifest.clone())?)?;
    let all = release.helm_charts.iter().chain(&release.docker_images).map(|item| &item.name);
    let unplaced = all.filter(|name| !mapped.contains(name)).cloned().chain(dropped).collect();
    Ok(Imported { manifest, unplaced })
}

fn find_release(file: &[u8], version: Option<&str>) -> Result<F5Release> {
    let chart = Tree::unpack(file).unwrap_or_default();
    let in_chart = chart.under("").find(|(path, _)| {
        path.ends_with(".yaml")
            && path.rsplit('/').next().is_some_and(|name| name.contains("manifest"))
    });
    let manifest: Option<VersionManifest> =
        parse_as(in_chart.map_or(file, |(_, content)| content)).map_err(Error::permanent)?;
    let mut versions = Vec::new();
    for release in manifest.into_iter().flat_map(|all| all.releases.into_iter().chain(all.spec)) {
        if version.is_none_or(|wanted| wanted == release.version) {
            return Ok(release);
        }
        versions.push(release.version);
    }
    let wanted = version.unwrap_or("at all");
    Err(permanent!("it has no release {wanted}; it has [{}]", versions.join(", ")))
}
