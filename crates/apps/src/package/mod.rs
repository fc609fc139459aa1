//! Reading a package. Every form becomes the same list of releases.

mod armada;
mod chart;
mod files;
mod flux;
mod kustomize;
mod metadata;
mod order;
mod plain;
mod rules;
#[cfg(test)]
pub(crate) mod tests;
mod wrapped;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use farside_api::app::{Contents, Form};
use farside_api::{GoDuration, is_label};
use farside_manifest::Tree;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::chart::Chart;
use self::chart::Shelf;
pub use self::files::{Files, download};
use self::metadata::Metadata;
pub(crate) use self::rules::ChartRule;
pub(crate) use self::wrapped::post_renderers;
pub use self::write::{Conversion, convert, skeleton};

const FLUX_FOLDER: &str = "fluxcd-manifests";
const METADATA: &str = "metadata.yaml";
/// A chain of dependencies is followed by recursion, and each release has a line in a status.
const MAX_RELEASES: usize = 500;

/// What a package's manifests may come to. A small one can name the same file or value many times.
#[derive(Default)]
struct Budget(usize);

impl Budget {
    const MAX_BYTES: usize = 16 << 20;

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.0 += bytes;
        ensure!(
            self.0 <= Self::MAX_BYTES,
            "the manifests and values come to more than 16 MiB; make them smaller"
        );
        Ok(())
    }

    /// The documents of a text, counted with their aliases written out.
    fn parse(&mut self, text: &[u8]) -> Result<Vec<Value>> {
        self.spend(text.len())?;
        let documents = farside_manifest::parse_rendered(text)?;
        self.spend(serde_json::to_vec(&documents)?.len().saturating_sub(text.len()))?;
        Ok(documents)
    }
}

/// What fills the gaps in a package.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Hints {
    pub name: Option<String>,
    pub version: Option<String>,
    pub form: Option<Form>,
}

pub struct Package {
    pub contents: Contents,
    /// In the package's own order.
    pub releases: Vec<Release>,
    /// The places of the releases, each after those that it depends on.
    pub(crate) order: Vec<usize>,
    /// Namespaces, and whatever else is delivered beside the releases.
    objects: Vec<Value>,
    /// What Armada does and Flux cannot.
    losses: Vec<String>,
}

pub struct Release {
    /// What users call it: the HelmRelease's name, or Armada's `chart_name`.
    pub name: String,
    pub release_name: String,
    pub namespace: String,
    pub wanted: ChartRef,
    /// Absent if the package lacks it.
    pub chart: Option<Arc<Chart>>,
    pub enabled: bool,
    /// Places in the package's releases.
    pub depends_on: Vec<usize>,
    pub static_values: Value,
    pub(crate) system_values: Value,
    pub(crate) rules: Vec<ChartRule>,
    /// The fields of its HelmRelease that pass through as they are.
    pub(crate) options: Value,
    pub(crate) extras: Extras,
}

/// A chart as a manifest names it.
#[derive(Debug, Clone, PartialEq)]
pub struct ChartRef {
    pub name: String,
    pub version: Option<String>,
}

/// What Armada does around a release, and a HelmRelease has no field for.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Extras {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub wait: Vec<Selection>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub delete_before_upgrade: Vec<Selection>,
}

/// Where a HelmRelease in a package holds its [`Extras`].
const EXTRAS: &str = "farside.dev/armada";

/// Workloads of a release's namespace, by label.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Selection {
    #[serde(rename = "type")]
    pub workload: Workload,
    pub labels: BTreeMap<String, String>,
    /// A wait is not over while none matches.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub required: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_ready: Option<MinReady>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Workload {
    Job,
    CronJob,
    DaemonSet,
    StatefulSet,
    Deployment,
    Pod,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum MinReady {
    Count(i64),
    Percent(i64),
}

/// What the reader of one form gives.
struct Manifests {
    name: String,
    file: String,
    releases: Vec<Release>,
    objects: Vec<Value>,
    losses: Vec<String>,
}

impl Release {
    /// Whether a user's words name this release.
    pub fn answers_to(&self, name: &str, namespace: Option<&str>) -> bool {
        (name.is_empty() || self.name == name || self.release_name == name)
            && namespace.is_none_or(|namespace| namespace == self.namespace)
    }

    pub(crate) fn timeout(&self) -> GoDuration {
        GoDuration::deserialize(&self.options["timeout"])
            .unwrap_or(GoDuration(std::time::Duration::from_secs(300)))
    }

    fn lack(&self) -> Option<String> {
        let ChartRef { name, version } = &self.wanted;
        let version = version.as_ref().map(|version| format!(" {version}")).unwrap_or_default();
        self.chart.is_none().then(|| format!("charts/ lacks {name}{version}, for {}", self.name))
    }
}

impl Package {
    /// Reads a package that is to be installed, so it must hold every chart.
    pub fn whole(files: &Files, hints: &Hints) -> Result<Self> {
        let package = Self::read(files, hints)?;
        let lacks: Vec<_> = package.releases.iter().filter_map(Release::lack).collect();
        ensure!(lacks.is_empty(), "{}; add what is missing", lacks.join("; "));
        Ok(package)
    }

    /// A chart that is missing is only a warning.
    pub fn read(Files(files): &Files, hints: &Hints) -> Result<Self> {
        if files.get(plain::HEADING).is_some() {
            return plain::read(files, hints);
        }
        let mut warnings = Vec::new();
        let metadata = Metadata::read(files, &mut warnings).context(METADATA)?;
        let application = identity("name", metadata.name, &hints.name, &mut warnings)?;
        let version = identity("version", metadata.version, &hints.version, &mut warnings)?;
        let shelf = Shelf::of(files)?;
        let format = form_of(files, hints.form, &mut warnings)?;
        let Manifests { name, file, mut releases, objects, losses } = match format {
            Form::Armada => armada::read(files, &shelf, &mut warnings)?,
            _ => flux::read(files, &application, &shelf, &mut warnings)?,
        };
        check_releases(&releases).context(file.clone())?;
        let order = order::of(&releases).context(file.clone())?;
        for name in &metadata.disabled_charts {
            let mut named: Vec<_> = releases.iter_mut().filter(|r| r.name == *name).collect();
            if named.is_empty() {
                warnings.push(format!("{METADATA}: disabled_charts: there is no chart {name}"));
            }
            named.iter_mut().for_each(|release| release.enabled = false);
        }
        for rule in metadata.chart_rules {
            rule.attach(&mut releases).context(METADATA)?;
        }
        warnings.extend(releases.iter().filter_map(Release::lack));
        warnings.extend(files.under("plugins").map(|(path, _)| {
            format!(
                "{path}: plugins are not run; give what this one computes as CEL under `farside` in {METADATA}, or with `farside app override set`"
            )
        }));
        if format == Form::Armada {
            warnings
                .push("the Armada form is deprecated; `farside app convert` rewrites it".into());
        }
        let contents = Contents {
            application,
            version,
            format,
            manifest_name: name,
            manifest_file: file,
            rules: metadata.rules,
            warnings,
        };
        Ok(Self { contents, releases, order, objects, losses })
    }

    /// The one release that a user's words name.
    pub fn release(&self, name: &str, namespace: Option<&str>) -> Result<usize> {
        let places =
            (0..self.releases.len()).filter(|at| self.releases[*at].answers_to(name, namespace));
        let Contents { application, version, .. } = &self.contents;
        match places.collect::<Vec<_>>()[..] {
            [only] => Ok(only),
            [] => {
                let known: Vec<_> = self
                    .releases
                    .iter()
                    .map(|r| format!("{} in {}", r.name, r.namespace))
                    .collect();
                let place =
                    namespace.map(|namespace| format!(" in {namespace}")).unwrap_or_default();
                bail!(
                    "{application} {version} has no chart {name}{place}; it has {}",
                    known.join(", ")
                )
            }
            _ if name.is_empty() => {
                bail!("{application} has several charts; name one in overrides")
            }
            _ => bail!("{application} has several charts called {name}; give the namespace too"),
        }
    }

    pub(crate) fn namespaces(&self) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(|object| object["kind"] == "Namespace")
    }

    /// What else it delivers beside its releases.
    pub fn objects(&self) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(|object| object["kind"] != "Namespace")
    }

    /// Whether any value or switch depends on the site.
    pub fn needs_facts(&self) -> bool {
        self.releases.iter().any(|release| !release.rules.is_empty())
    }

    pub(crate) fn charts(&self) -> impl Iterator<Item = &Arc<Chart>> {
        let mut seen = BTreeSet::new();
        let charts = self.releases.iter().filter_map(|release| release.chart.as_ref());
        charts.filter(move |chart| seen.insert(chart.file_name()))
    }
}

/// The file wins, as in StarlingX.
fn identity(
    what: &str,
    own: Option<String>,
    given: &Option<String>,
    warnings: &mut Vec<String>,
) -> Result<String> {
    if let (Some(own), Some(given)) = (&own, given)
        && own != given
    {
        warnings.push(format!("{METADATA} gives the {what} {own}, which wins over {given}"));
    }
    let text = own
        .or(given.clone())
        .with_context(|| format!("{METADATA} has no app_{what}; add it, or give --app-{what}"))?;
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._+-~".contains(c));
    ensure!(
        is_plain && text.len() <= 63 && text.starts_with(|c: char| c.is_ascii_alphanumeric()),
        "the {what} {text:?} must be up to 63 letters, digits and any of ._+-~"
    );
    Ok(text)
}

fn form_of(files: &Tree, asked: Option<Form>, warnings: &mut Vec<String>) -> Result<Form> {
    match (asked, files.is_folder(FLUX_FOLDER), armada::manifest_files(files).first()) {
        (None, true, Some(file)) => {
            warnings.push(format!(
                "{file} is not read, as {FLUX_FOLDER}/ is; --format armada reads it"
            ));
            Ok(Form::Flux)
        }
        (None | Some(Form::Flux), true, _) => Ok(Form::Flux),
        (None | Some(Form::Armada), _, Some(_)) => Ok(Form::Armada),
        (Some(Form::Flux), ..) => bail!("it has no {FLUX_FOLDER}/; leave --format out"),
        (Some(Form::Armada), ..) => bail!("no .yaml file at its top holds an armada/Manifest"),
        (Some(Form::Chart | Form::Kustomize), ..) => bail!("it has no Chart.yaml at its top"),
        (None, ..) => bail!(
            "it has neither a Chart.yaml, {FLUX_FOLDER}/ nor a .yaml file with an armada/Manifest; `farside app init` shows the layout"
        ),
    }
}

fn check_releases(releases: &[Release]) -> Result<()> {
    ensure!(
        (1..=MAX_RELEASES).contains(&releases.len()),
        "it must have 1 to {MAX_RELEASES} releases"
    );
    let (mut seen, mut charts) = (BTreeSet::new(), BTreeMap::new());
    for Release { name, release_name, namespace, chart, .. } in releases {
        ensure!(is_label(namespace), "{name}: {namespace:?} is not a namespace's name");
        ensure!(
            release_name.len() <= 53 && release_name.split('.').all(is_label),
            "{name}: the release name {release_name:?} must be up to 53 lower-case letters, digits and dashes"
        );
        ensure!(
            seen.insert((namespace, release_name)),
            "the release {namespace}/{release_name} appears twice; remove one"
        );
        if let Some(chart) = chart {
            ensure!(
                *charts.entry(chart.file_name()).or_insert(&chart.content) == &chart.content,
                "{name}: the chart {} is used with two sets of dependencies; give one another version",
                chart.name
            );
        }
    }
    Ok(())
}

/// YAML reads a name such as 1 as a number.
fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()).filter(|text| !text.is_empty()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// A map of values; an empty file is an empty one.
fn values_of(value: Value) -> Result<Value> {
    match value {
        Value::Null => Ok(Value::Object(Default::default())),
        Value::Object(_) => Ok(value),
        _ => bail!("it must hold a map of values"),
    }
}
