//! Writing a package in the Flux layout.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use farside_api::app::{Contents, PackageFormat};
use farside_api::{ObjectRef, is_dns_label, kinds};
use farside_manifest::{Tree, parse_document, to_yaml};
use serde_json::{Value, json};

use super::hooks::ARMADA_HOOKS;
use super::{
    ArmadaHooks, FLUX_FOLDER, Files, METADATA, Package, PackageDefaults, Release, into_values,
};
use crate::names;

const REPOSITORY_URL: &str = "http://192.168.206.1:8080/helm_charts";

pub struct Conversion {
    pub files: Files,
    pub contents: Contents,
    /// What has no equivalent.
    pub notes: Vec<String>,
}

/// The same releases in Flux form, under `version` if one is given.
pub fn convert(
    files: &Files,
    hints: &PackageDefaults,
    version: Option<&str>,
) -> Result<Conversion> {
    let as_armada = PackageDefaults { form: Some(PackageFormat::Armada), ..hints.clone() };
    let package = Package::read(files, &as_armada)?;
    for Release { name, enabled, rules, .. } in &package.releases {
        ensure!(
            (*enabled && rules.is_empty()) || names::sanitize(name) == *name,
            "{METADATA} names the chart {name}, which no HelmRelease can be called; give it a chart_name of lower-case letters, digits and dashes"
        );
    }
    let mut written = files.0.clone();
    let contents = &package.contents;
    let replaced: BTreeSet<_> =
        package.charts().map(|chart| format!("charts/{}/", chart.name)).collect();
    written.retain(|path| {
        let is_chart = path.strip_prefix("charts/").is_some_and(|rest| !rest.contains('/'))
            || replaced.iter().any(|folder| path.starts_with(folder));
        !(is_chart
            || path == contents.manifest_file
            || path.starts_with(&format!("{FLUX_FOLDER}/")))
    });
    for chart in package.charts() {
        written.insert(&format!("charts/{}", chart.file_name()), chart.archive.clone())?;
    }
    let original = String::from_utf8_lossy(files.0.get(METADATA).unwrap_or_default());
    let metadata = into_values(parse_document(original.as_bytes())?)?;
    let repository = metadata["helm_repo"].as_str().map_or("starlingx".into(), names::sanitize);
    write_flux_manifests(&package.releases, &repository, &mut written)?;

    let mut notes = package.unsupported.clone();
    notes.extend(package.releases.iter().filter_map(Release::missing_chart_message));
    let with = |has: fn(&ArmadaHooks) -> bool| {
        let releases = package.releases.iter().filter(|release| has(&release.hooks));
        releases.map(|release| release.name.as_str()).collect::<Vec<_>>().join(", ")
    };
    for (feature, names) in [
        ("wait labels", with(|hooks| !hooks.wait.is_empty())),
        ("upgrade.pre.delete", with(|hooks| !hooks.delete_before_upgrade.is_empty())),
    ] {
        if !names.is_empty() {
            notes.push(format!(
                "Flux has no {feature} ({names}); the annotation {ARMADA_HOOKS} holds it, for Farside alone"
            ));
        }
    }
    notes.extend(files.0.under("plugins").map(|(path, _)| {
        format!("{path} is copied as it is; its Armada operations need rewriting")
    }));
    let mut files = Files(written);
    files.set_identity(&contents.application, version.unwrap_or(&contents.version))?;
    let contents = Package::read(&files, &PackageDefaults::default())
        .context("the converted package")?
        .contents;
    Ok(Conversion { files: files.finish_build()?, contents, notes })
}

fn write_flux_manifests(releases: &[Release], repository: &str, files: &mut Tree) -> Result<()> {
    let mut write = |path: &str, documents: &[Value]| {
        let texts = documents.iter().map(to_yaml).collect::<Result<Vec<_>, _>>()?;
        anyhow::Ok(files.insert(&format!("{FLUX_FOLDER}/{path}"), texts.join("---\n"))?)
    };
    let namespaces: BTreeSet<_> =
        releases.iter().map(|release| release.namespace.as_str()).collect();
    let source =
        json!({"spec": {"url": format!("{REPOSITORY_URL}/{repository}"), "interval": "60m"}});
    let repository_in = |name: &&str| {
        ObjectRef::new(kinds::HELM_REPOSITORY, name, repository).manifest(source.clone())
    };
    write("base/helmrepository.yaml", &Vec::from_iter(namespaces.iter().map(repository_in)))?;
    let namespace = |name: &&str| ObjectRef::new(kinds::NAMESPACE, "", name).manifest(json!({}));
    write("base/namespace.yaml", &Vec::from_iter(namespaces.iter().map(namespace)))?;
    // Unlisted, the namespace is not deleted with the application.
    write("base/kustomization.yaml", &[json!({"resources": ["helmrepository.yaml"]})])?;

    let mut folders = vec!["base".to_owned()];
    for release in releases {
        let name = names::sanitize(&release.name);
        let namespace = &release.namespace;
        let folder =
            if folders.contains(&name) { format!("{namespace}-{name}") } else { name.clone() };
        let mut generators = Vec::new();
        let mut values_from = Vec::new();
        for (layer, values) in
            [("static", &release.static_values), ("system", &release.system_values)]
        {
            let secret = format!("{name}-{layer}-overrides");
            let file = format!("{name}-{layer}-overrides.yaml");
            write(&format!("{folder}/{file}"), std::slice::from_ref(values))?;
            generators.push(json!({"name": secret, "files": [file]}));
            values_from.push(json!({"kind": "Secret", "name": secret, "valuesKey": file}));
        }
        let dependency = |index: &usize| json!({"name": names::sanitize(&releases[*index].name), "namespace": releases[*index].namespace});
        let chart = json!({"chart": release.wanted.name, "version": release.wanted.version, "sourceRef": {"kind": "HelmRepository", "name": repository}});
        let mut manifest = ObjectRef::new(kinds::HELM_RELEASE, "", &name)
            .manifest(json!({"spec": release.options}));
        let fields = json!({
            "releaseName": release.release_name, "storageNamespace": null, "chart": {"spec": chart}, "valuesFrom": values_from,
            "dependsOn": (!release.depends_on.is_empty()).then(|| release.depends_on.iter().map(dependency).collect::<Vec<_>>()),
        });
        farside_manifest::merge_values(&mut manifest["spec"], fields);
        if release.hooks != ArmadaHooks::default() {
            manifest["metadata"]["annotations"][ARMADA_HOOKS] =
                serde_json::to_string(&release.hooks)?.into();
        }
        farside_cluster::drop_nulls(&mut manifest);
        write(&format!("{folder}/helmrelease.yaml"), &[manifest])?;
        let kustomization = json!({"namespace": namespace, "resources": ["helmrelease.yaml"], "secretGenerator": generators, "generatorOptions": {"disableNameSuffixHash": true}});
        write(&format!("{folder}/kustomization.yaml"), &[kustomization])?;
        folders.push(folder);
    }
    let root = json!({"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization", "resources": folders});
    write("kustomization.yaml", &[root])
}

/// A package of one small chart, to start from.
pub fn skeleton(name: &str) -> Result<Files> {
    ensure!(
        is_dns_label(name) && name.len() <= 53,
        "the name {name:?} must be up to 53 lower-case letters, digits and dashes"
    );
    let mut files = Tree::default();
    for (path, text) in [
        (METADATA, include_str!("skeleton/metadata.yaml")),
        ("charts/NAME/Chart.yaml", "apiVersion: v2\nname: \"NAME\"\nversion: 0.1.0\n"),
        ("charts/NAME/values.yaml", "greeting: hello\nnodes: 1\n"),
        ("charts/NAME/templates/settings.yaml", include_str!("skeleton/settings.yaml")),
    ] {
        files.insert(&path.replace("NAME", name), text.replace("NAME", name))?;
    }
    let chart = super::ChartRef { name: name.into(), version: None };
    let release = Release {
        static_values: json!({"greeting": "hello from the package"}),
        options: json!({"interval": "5m", "timeout": "10m"}),
        ..Release::new(name.into(), name.into(), name.into(), chart)
    };
    write_flux_manifests(&[release], "starlingx", &mut files)?;
    Ok(Files(files))
}
