//! A plain chart, as a package of one release. A kustomize folder is such a chart, too.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use farside_api::app::{AppSpec, Contents, PackageFormat, Rules};
use farside_manifest::Tree;
use serde_json::{Value, json};

use super::kustomize_chart::{KUSTOMIZE_MARKER, NAMESPACES};
use super::{
    CHART_YAML, Chart, Package, PackageDefaults, Release, check_releases, resolve_identity,
};

fn release(contents: &Contents, chart: Arc<Chart>, spec: &AppSpec) -> Release {
    let default_name =
        || crate::names::sanitize(&contents.application.to_lowercase()).replace('.', "-");
    let namespace = spec.target_namespace.clone().unwrap_or_else(default_name);
    let mut options = json!({"storageNamespace": namespace});
    if let Some(timeout) = spec.timeout {
        options["timeout"] = json!(timeout);
    }
    if contents.format == PackageFormat::Kustomize {
        let crds = json!({"crds": "CreateReplace"});
        options["install"] = crds.clone();
        options["upgrade"] = crds;
    }
    let release_name = spec.release_name.clone().unwrap_or_else(default_name);
    let release =
        Release::new(contents.application.clone(), release_name, namespace, chart.reference());
    Release { chart: Some(chart), options, ..release }
}

pub(super) fn read(files: &Tree, hints: &PackageDefaults) -> Result<Package> {
    let is_plain = hints.form.is_none_or(PackageFormat::is_plain);
    ensure!(is_plain, "it is a plain chart; leave --format out");
    let chart = Arc::new(Chart::from_files(files, None).context(CHART_YAML)?);
    let resolve = |field, given: &Option<String>, from_chart: &str| {
        resolve_identity(field, given.clone().or(Some(from_chart.into())), &None, &mut Vec::new())
    };
    let marker = files.get(KUSTOMIZE_MARKER).map(String::from_utf8_lossy);
    let contents = Contents {
        application: resolve("name", &hints.name, &chart.name)?,
        version: resolve("version", &hints.version, marker.as_deref().unwrap_or(&chart.version))?,
        format: if marker.is_some() { PackageFormat::Kustomize } else { PackageFormat::Chart },
        manifest_name: chart.name.clone(),
        manifest_file: CHART_YAML.into(),
        rules: Rules { keeps_overrides: true, keeps_attributes: true, ..Rules::default() },
        warnings: Vec::new(),
    };
    let objects = files.get(NAMESPACES).map(serde_json::from_slice::<Vec<Value>>).transpose();
    let objects = objects.context(NAMESPACES)?.unwrap_or_default();
    let releases = vec![release(&contents, chart, &AppSpec::default())];
    Ok(Package { contents, releases, order: vec![0], objects, unsupported: Vec::new() })
}

impl Package {
    /// With the App's targetNamespace, releaseName and timeout applied to its release.
    pub fn with_placement(self: &Arc<Self>, spec: &AppSpec) -> Result<Arc<Self>> {
        if spec.target_namespace.is_none() && spec.release_name.is_none() && spec.timeout.is_none()
        {
            return Ok(self.clone());
        }
        let chart = self.charts().next().filter(|_| self.contents.format.is_plain());
        let Some(chart) = chart else {
            let name = &self.contents.application;
            bail!("{name} places its own releases; remove targetNamespace, releaseName and timeout")
        };
        let releases = vec![release(&self.contents, chart.clone(), spec)];
        check_releases(&releases)?;
        let contents = self.contents.clone();
        let objects = self.objects.clone();
        Ok(Arc::new(Self { contents, releases, order: vec![0], objects, unsupported: Vec::new() }))
    }
}
