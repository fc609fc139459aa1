//! A plain chart, as a package of one release. A kustomize folder is such a chart, too.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use farside_api::app::{AppSpec, Contents, Form, Rules};
use farside_manifest::Tree;
use serde_json::{Value, json};

use super::wrapped::{MARK, NAMESPACES};
use super::{Chart, ChartRef, Extras, Hints, Package, Release, check_releases, identity};

pub(super) const HEADING: &str = "Chart.yaml";

fn release(contents: &Contents, chart: Arc<Chart>, spec: &AppSpec) -> Release {
    let usual = || crate::names::label(&contents.application.to_lowercase()).replace('.', "-");
    let namespace = spec.target_namespace.clone().unwrap_or_else(usual);
    let mut options = json!({"storageNamespace": namespace});
    if let Some(timeout) = spec.timeout {
        options["timeout"] = json!(timeout);
    }
    if contents.format == Form::Kustomize {
        let crds = json!({"crds": "CreateReplace"});
        (options["install"], options["upgrade"]) = (crds.clone(), crds);
    }
    Release {
        name: contents.application.clone(),
        release_name: spec.release_name.clone().unwrap_or_else(usual),
        namespace,
        wanted: ChartRef { name: chart.name.clone(), version: Some(chart.version.clone()) },
        chart: Some(chart),
        enabled: true,
        depends_on: Vec::new(),
        static_values: json!({}),
        system_values: json!({}),
        rules: Vec::new(),
        options,
        extras: Extras::default(),
    }
}

pub(super) fn read(files: &Tree, hints: &Hints) -> Result<Package> {
    ensure!(hints.form.is_none_or(Form::is_plain), "it is a plain chart; leave --format out");
    let chart = Arc::new(Chart::of(files, None).context(HEADING)?);
    let named = |what, given: &Option<String>, own: &str| {
        identity(what, given.clone().or(Some(own.into())), &None, &mut Vec::new())
    };
    let text = |file| files.get(file).map(String::from_utf8_lossy);
    let contents = Contents {
        application: named("name", &hints.name, &chart.name)?,
        version: named("version", &hints.version, text(MARK).as_deref().unwrap_or(&chart.version))?,
        format: if files.get(MARK).is_some() { Form::Kustomize } else { Form::Chart },
        manifest_name: chart.name.clone(),
        manifest_file: HEADING.into(),
        rules: Rules { keeps_overrides: true, keeps_attributes: true, ..Rules::default() },
        warnings: Vec::new(),
    };
    let objects = files.get(NAMESPACES).map(serde_json::from_slice::<Vec<Value>>).transpose();
    Ok(Package {
        releases: vec![release(&contents, chart, &AppSpec::default())],
        order: vec![0],
        objects: objects.context(NAMESPACES)?.unwrap_or_default(),
        losses: Vec::new(),
        contents,
    })
}

impl Package {
    /// With its release where the App puts it.
    pub fn placed(self: &Arc<Self>, spec: &AppSpec) -> Result<Arc<Self>> {
        if spec.target_namespace.is_none() && spec.release_name.is_none() && spec.timeout.is_none()
        {
            return Ok(self.clone());
        }
        let chart = self.charts().next().filter(|_| self.contents.format.is_plain());
        let chart = chart.with_context(|| {
            format!(
                "{} places its own releases; remove targetNamespace, releaseName and timeout",
                self.contents.application
            )
        })?;
        let releases = vec![release(&self.contents, chart.clone(), spec)];
        check_releases(&releases)?;
        let (contents, objects) = (self.contents.clone(), self.objects.clone());
        Ok(Arc::new(Self { contents, releases, order: vec![0], objects, losses: Vec::new() }))
    }
}
