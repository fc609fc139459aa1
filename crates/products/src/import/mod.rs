//! F5's CNEInstance, BNKGatewayClass and version manifest, as Farside's resources.

use std::collections::BTreeSet;

use farside_api::product::{ChartName, ProductSpec};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::drop_nulls;
use farside_manifest::{Tree, leaves, merge_values, parse_as, parse_document};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Recipe;

/// In it, each chart's name is the end of one in a version manifest, and each image's path is a word in one.
const PATTERN: &str = include_str!("bnk.yaml");
const PRODUCT: &str = "bnk";

/// Each of F5's fields, and its place in an instance.
const PLACES: [(&str, &str); 23] = [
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
const SWITCHES: [(&str, &str); 3] = [
    ("disableCheckVFs", "VirtualFunctions"),
    ("disableCheckSFConfig", "ScalableFunctionConfig"),
    ("disableCheckTaints", "DpuTaint"),
];

/// A manifest, and whatever had no place in it.
pub struct Imported {
    pub manifest: Value,
    pub unplaced: Vec<String>,
}

/// Leaves a null in its place.
fn take(fields: &mut Value, path: &str) -> Value {
    fields.pointer_mut(&format!("/{}", path.replace('.', "/"))).map(Value::take).unwrap_or_default()
}

pub fn is_instance(object: &Object) -> bool {
    object.type_of().group() == "k8s.f5.com"
        && ["CNEInstance", "BNKGatewayClass"].contains(&object.kind.as_str())
}

pub fn instance(theirs: &Object) -> Result<Imported, String> {
    let (mut rest, mut spec) = (theirs.body["spec"].clone(), json!({"product": PRODUCT}));
    for (from, to) in PLACES {
        let value = take(&mut rest, from);
        if !value.is_null() {
            merge_values(&mut spec, to.rsplit('.').fold(value, |inner, key| json!({key: inner})));
        }
    }
    if spec["version"].as_str().is_none_or(|version| semver::Version::parse(version).is_err()) {
        return Err(
            "spec.manifestVersion is missing, or is not a version such as 2.2.0-3.2226.0-0.0.385"
                .into(),
        );
    }
    let place = [take(&mut rest, "registry.uri"), take(&mut rest, "image.repository")];
    let place = place
        .iter()
        .find_map(Value::as_str)
        .ok_or("it has neither spec.registry.uri nor spec.image.repository")?;
    // A version manifest's paths start with `images/` or `charts/`.
    let place = place.trim_start_matches("oci://").trim_end_matches('/');
    spec["registry"]["url"] =
        format!("oci://{}", place.strip_suffix("/images").unwrap_or(place)).into();
    spec["registry"]["secretRef"] = spec["registry"]["imagePullSecrets"][0].clone();
    for (field, usual) in
        [("product.type", json!("BNK")), ("advanced.envDiscovery.runAfterSuccess", json!(true))]
    {
        if let Some(found) = rest
            .pointer_mut(&format!("/{}", field.replace('.', "/")))
            .filter(|found| **found == usual)
        {
            found.take();
        }
    }
    for (field, check) in SWITCHES {
        if take(&mut rest, &format!("advanced.envDiscovery.{field}")) == true {
            let earlier = spec["discovery"]["skip"].as_array().cloned().unwrap_or_default();
            spec["discovery"]["skip"] = [earlier, vec![check.into()]].concat().into();
        }
    }
    let mut manifest = ObjectRef::new(kinds::PRODUCT_INSTANCE, theirs.namespace(), theirs.name())
        .manifest(json!({"spec": spec}));
    drop_nulls(&mut manifest);
    let rest = json!({"spec": rest, "metadata": {"labels": theirs.metadata.labels, "annotations": theirs.metadata.annotations}});
    let unplaced =
        leaves(&rest).into_iter().filter(|(_, leaf)| !leaf.value.is_null()).map(|(path, _)| path);
    Ok(Imported { manifest, unplaced: unplaced.collect() })
}

/// The Product with no charts filled in, against which an instance's settings can be checked.
pub fn pattern() -> Result<Recipe, String> {
    let document = parse_document(PATTERN.as_bytes()).map_err(|error| error.to_string())?;
    Recipe::read(&Object::from_value(document).map_err(|error| error.to_string())?)
}

#[derive(Deserialize)]
struct VersionManifest {
    #[serde(default)]
    releases: Vec<Release>,
    /// In a CNEManifest.
    spec: Option<Release>,
}

#[derive(Deserialize)]
struct Release {
    version: String,
    #[serde(alias = "charts")]
    helm_charts: Vec<ChartName>,
    #[serde(default, alias = "images")]
    docker_images: Vec<ChartName>,
}

/// `file` is a version manifest, the chart that holds one, or a CNEManifest.
pub fn product(file: &[u8], version: Option<&str>) -> Result<Imported, String> {
    let chart = Tree::unpack(file).unwrap_or_default();
    let inside = chart.under("").find(|(path, _)| {
        path.ends_with(".yaml")
            && path.rsplit('/').next().is_some_and(|name| name.contains("manifest"))
    });
    let read: Option<VersionManifest> =
        parse_as(inside.map_or(file, |(_, content)| content)).map_err(|error| error.to_string())?;
    let all: Vec<_> =
        read.into_iter().flat_map(|read| read.releases.into_iter().chain(read.spec)).collect();
    let release = all
        .iter()
        .find(|own| version.is_none_or(|wanted| wanted == own.version))
        .ok_or_else(|| {
            let versions: Vec<_> = all.iter().map(|own| own.version.as_str()).collect();
            format!(
                "it has no release {}; it has [{}]",
                version.unwrap_or("at all"),
                versions.join(", ")
            )
        })?;
    let (mut spec, mut placed): (ProductSpec, _) = (pattern()?.spec, BTreeSet::new());
    spec.version.clone_from(&release.version);
    let mut dropped = Vec::new();
    spec.components.retain_mut(|part| {
        let is_it =
            |chart: &&ChartName| part.chart.name.split('|').any(|end| chart.name.ends_with(end));
        let Some(chart) = release.helm_charts.iter().find(is_it) else {
            dropped.push(format!("the part {} and its settings (no chart)", part.name));
            return false;
        };
        let words = std::mem::take(&mut part.images);
        for image in release
            .docker_images
            .iter()
            .filter(|own| words.keys().any(|word| own.name.contains(word)))
        {
            part.images.insert(
                image.name.rsplit('/').next().unwrap_or_default().into(),
                format!("{}:{}", image.name, image.version),
            );
            placed.insert(&image.name);
        }
        part.chart = chart.clone();
        placed.insert(&chart.name);
        true
    });
    let names: Vec<_> = spec.components.iter().map(|part| part.name.clone()).collect();
    spec.components.iter_mut().for_each(|part| part.depends_on.retain(|name| names.contains(name)));
    for chart in release.helm_charts.iter().filter(|own| own.name.contains("crds")) {
        spec.crds.charts.push(chart.clone());
        placed.insert(&chart.name);
    }
    let mut manifest =
        ObjectRef::new(kinds::PRODUCT, "", &spec.object_name()).manifest(json!({"spec": spec}));
    drop_nulls(&mut manifest);
    Recipe::read(&Object::from_value(manifest.clone()).map_err(|error| error.to_string())?)?;
    let all = release.helm_charts.iter().chain(&release.docker_images);
    Ok(Imported {
        manifest,
        unplaced: all
            .filter(|own| !placed.contains(&own.name))
            .map(|own| own.name.clone())
            .chain(dropped)
            .collect(),
    })
}
