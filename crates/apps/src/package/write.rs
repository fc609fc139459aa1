//! Writing a package in the Flux layout.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use farside_api::app::{Contents, Form};
use farside_api::{ObjectRef, is_label, kinds};
use farside_manifest::{Tree, parse_document, to_yaml};
use serde_json::{Value, json};

use super::{EXTRAS, Extras, FLUX_FOLDER, Files, Hints, METADATA, Package, Release, values_of};
use crate::names;

const REPOSITORY_URL: &str = "http://192.168.206.1:8080/helm_charts";

pub struct Conversion {
    pub files: Files,
    pub contents: Contents,
    /// What has no equivalent.
    pub notes: Vec<String>,
}

/// The same releases in Flux form, under `version` if one is given.
pub fn convert(files: &Files, hints: &Hints, version: Option<&str>) -> Result<Conversion> {
    let package = Package::read(files, &Hints { form: Some(Form::Armada), ..hints.clone() })?;
    let is_named = |release: &&Release| !release.enabled || !release.rules.is_empty();
    if let Some(Release { name, .. }) =
        package.releases.iter().filter(is_named).find(|r| names::label(&r.name) != r.name)
    {
        bail!(
            "{METADATA} names the chart {name}, which no HelmRelease can be called; give it a chart_name of lower-case letters, digits and dashes"
        );
    }
    let (mut written, contents) = (files.0.clone(), &package.contents);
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
    let repository =
        values_of(parse_document(original.as_bytes())?)?["helm_repo"].as_str().map(names::label);

    lay_out(&package.releases, repository.as_deref().unwrap_or("starlingx"), &mut written)?;

    let mut notes = package.losses.clone();
    notes.extend(package.releases.iter().filter_map(Release::lack));
    let with = |has: fn(&Extras) -> bool| {
        let releases = package.releases.iter().filter(|release| has(&release.extras));
        releases.map(|release| release.name.as_str()).collect::<Vec<_>>().join(", ")
    };
    for (what, names) in [
        ("wait labels", with(|extras| !extras.wait.is_empty())),
        ("upgrade.pre.delete", with(|extras| !extras.delete_before_upgrade.is_empty())),
    ] {
        if !names.is_empty() {
            notes.push(format!(
                "Flux has no {what} ({names}); the annotation {EXTRAS} holds it, for Farside alone"
            ));
        }
    }
    notes.extend(files.0.under("plugins").map(|(path, _)| {
        format!("{path} is copied as it is; its Armada operations need rewriting")
    }));
    let mut files = Files(written);
    files.identify(&contents.application, version.unwrap_or(&contents.version))?;
    let contents =
        Package::read(&files, &Hints::default()).context("the converted package")?.contents;
    Ok(Conversion { files: files.built()?, contents, notes })
}

fn lay_out(releases: &[Release], repository: &str, files: &mut Tree) -> Result<()> {
    let mut write = |path: &str, documents: &[Value]| {
        let texts = documents.iter().map(to_yaml).collect::<Result<Vec<_>, _>>()?;
        anyhow::Ok(files.insert(&format!("{FLUX_FOLDER}/{path}"), texts.join("---\n"))?)
    };
    let namespaces: BTreeSet<_> =
        releases.iter().map(|release| release.namespace.as_str()).collect();
    let source =
        json!({"spec": {"url": format!("{REPOSITORY_URL}/{repository}"), "interval": "60m"}});
    let in_each = |manifest: &dyn Fn(&str) -> Value| {
        namespaces.iter().map(|name| manifest(name)).collect::<Vec<_>>()
    };
    write(
        "base/helmrepository.yaml",
        &in_each(&|name| {
            ObjectRef::new(kinds::HELM_REPOSITORY, name, repository).manifest(source.clone())
        }),
    )?;
    write(
        "base/namespace.yaml",
        &in_each(&|name| ObjectRef::new(kinds::NAMESPACE, "", name).manifest(json!({}))),
    )?;
    // Unlisted, the namespace is not deleted with the application.
    write("base/kustomization.yaml", &[json!({"resources": ["helmrepository.yaml"]})])?;

    let mut folders = vec!["base".to_owned()];
    for release in releases {
        let (name, namespace) = (names::label(&release.name), &release.namespace);
        let folder =
            if folders.contains(&name) { format!("{namespace}-{name}") } else { name.clone() };
        let (mut generators, mut values_from) = (Vec::new(), Vec::new());
        for (layer, values) in
            [("static", &release.static_values), ("system", &release.system_values)]
        {
            let (secret, file) =
                (format!("{name}-{layer}-overrides"), format!("{name}-{layer}-overrides.yaml"));
            write(&format!("{folder}/{file}"), std::slice::from_ref(values))?;
            generators.push(json!({"name": secret, "files": [file]}));
            values_from.push(json!({"kind": "Secret", "name": secret, "valuesKey": file}));
        }
        let dependency = |at: &usize| json!({"name": names::label(&releases[*at].name), "namespace": releases[*at].namespace});
        let chart = json!({"chart": release.wanted.name, "version": release.wanted.version, "sourceRef": {"kind": "HelmRepository", "name": repository}});
        let mut manifest = ObjectRef::new(kinds::HELM_RELEASE, "", &name)
            .manifest(json!({"spec": release.options}));
        let own = json!({
            "releaseName": release.release_name, "storageNamespace": null, "chart": {"spec": chart}, "valuesFrom": values_from,
            "dependsOn": (!release.depends_on.is_empty()).then(|| release.depends_on.iter().map(dependency).collect::<Vec<_>>()),
        });
        farside_manifest::merge_values(&mut manifest["spec"], own);
        if release.extras != Extras::default() {
            manifest["metadata"]["annotations"][EXTRAS] =
                serde_json::to_string(&release.extras)?.into();
        }
        farside_cluster::drop_nulls(&mut manifest);
        write(&format!("{folder}/helmrelease.yaml"), &[manifest])?;
        let own = json!({"namespace": namespace, "resources": ["helmrelease.yaml"], "secretGenerator": generators, "generatorOptions": {"disableNameSuffixHash": true}});
        write(&format!("{folder}/kustomization.yaml"), &[own])?;
        folders.push(folder);
    }
    write(
        "kustomization.yaml",
        &[
            json!({"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization", "resources": folders}),
        ],
    )
}

/// A package of one small chart, to start from.
pub fn skeleton(name: &str) -> Result<Files> {
    ensure!(
        is_label(name) && name.len() <= 53,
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
    let release = Release {
        name: name.into(),
        release_name: name.into(),
        namespace: name.into(),
        wanted: super::ChartRef { name: name.into(), version: None },
        chart: None,
        enabled: true,
        depends_on: Vec::new(),
        static_values: json!({"greeting": "hello from the package"}),
        system_values: json!({}),
        rules: Vec::new(),
        options: json!({"interval": "5m", "timeout": "10m"}),
        extras: Extras::default(),
    };
    lay_out(&[release], "starlingx", &mut files)?;
    Ok(Files(files))
}
