//! Reading a package. Every format becomes the same list of releases.

mod armada;
mod cel_rules;
mod chart;
mod convert;
mod files;
mod flux;
mod hooks;
mod kustomize;
mod kustomize_chart;
mod metadata;
mod placeholders;
mod plain;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use farside_api::app::{Contents, PackageFormat};
use farside_api::{GoDuration, is_dns_label};
use farside_manifest::Tree;
use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) use self::cel_rules::ChartRule;
pub use self::chart::Chart;
use self::chart::ChartIndex;
pub use self::convert::{Conversion, convert, skeleton};
pub use self::files::{Files, download};
pub(crate) use self::hooks::{ArmadaHooks, MinReady, Workload, WorkloadSelector};
pub(crate) use self::kustomize_chart::post_renderers;
use self::metadata::Metadata;

const FLUX_FOLDER: &str = "fluxcd-manifests";
const CHART_YAML: &str = "Chart.yaml";
const METADATA: &str = "metadata.yaml";
/// A chain of dependencies is followed by recursion, and each release has a line in a status.
const MAX_RELEASES: usize = 500;

/// Limits the total size of a package's manifests. A small one can name the same file or value many times.
#[derive(Default)]
struct SizeBudget(usize);

impl SizeBudget {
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

/// Defaults for what a package leaves out.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PackageDefaults {
    pub name: Option<String>,
    pub version: Option<String>,
    pub form: Option<PackageFormat>,
}

pub struct Package {
    pub contents: Contents,
    /// In the package's own order.
    pub releases: Vec<Release>,
    /// The indexes of the releases, each after those that it depends on.
    pub(crate) order: Vec<usize>,
    /// Namespaces, and whatever else is delivered beside the releases.
    objects: Vec<Value>,
    /// Armada features that it uses, and that Flux lacks.
    unsupported: Vec<String>,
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
    /// Indexes into the package's releases.
    pub depends_on: Vec<usize>,
    pub static_values: Value,
    pub(crate) system_values: Value,
    pub(crate) rules: Vec<ChartRule>,
    /// The fields of its HelmRelease that pass through as they are.
    pub(crate) options: Value,
    pub(crate) hooks: ArmadaHooks,
}

/// A chart as a manifest names it.
#[derive(Debug, Clone, PartialEq)]
pub struct ChartRef {
    pub name: String,
    pub version: Option<String>,
}

/// What the reader of one format returns.
struct Manifests {
    manifest_name: String,
    manifest_file: String,
    releases: Vec<Release>,
    objects: Vec<Value>,
    unsupported: Vec<String>,
}

impl Release {
    /// An enabled release with no values, options or dependencies.
    fn new(name: String, release_name: String, namespace: String, wanted: ChartRef) -> Self {
        Self {
            name,
            release_name,
            namespace,
            wanted,
            chart: None,
            enabled: true,
            depends_on: Vec::new(),
            static_values: json!({}),
            system_values: json!({}),
            rules: Vec::new(),
            options: json!({}),
            hooks: ArmadaHooks::default(),
        }
    }

    /// Whether a chart or release name that a user gave refers to this release.
    pub fn matches_name(&self, name: &str, namespace: Option<&str>) -> bool {
        (name.is_empty() || self.name == name || self.release_name == name)
            && namespace.is_none_or(|namespace| namespace == self.namespace)
    }

    pub(crate) fn timeout(&self) -> GoDuration {
        GoDuration::deserialize(&self.options["timeout"])
            .unwrap_or(GoDuration(std::time::Duration::from_secs(300)))
    }

    fn missing_chart_message(&self) -> Option<String> {
        let ChartRef { name, version } = &self.wanted;
        let version = version.as_ref().map(|version| format!(" {version}")).unwrap_or_default();
        self.chart.is_none().then(|| format!("charts/ lacks {name}{version}, for {}", self.name))
    }
}

impl Package {
    /// Reads a package that must be installed, so it must hold every chart.
    pub fn read_complete(files: &Files, hints: &PackageDefaults) -> Result<Self> {
        let package = Self::read(files, hints)?;
        let missing: Vec<_> =
            package.releases.iter().filter_map(Release::missing_chart_message).collect();
        ensure!(missing.is_empty(), "{}; add what is missing", missing.join("; "));
        Ok(package)
    }

    /// A chart that is missing is only a warning.
    pub fn read(Files(files): &Files, hints: &PackageDefaults) -> Result<Self> {
        if files.get(CHART_YAML).is_some() {
            return plain::read(files, hints);
        }
        let mut warnings = Vec::new();
        let metadata = Metadata::read(files, &mut warnings).context(METADATA)?;
        let application = resolve_identity("name", metadata.name, &hints.name, &mut warnings)?;
        let version = resolve_identity("version", metadata.version, &hints.version, &mut warnings)?;
        let charts = ChartIndex::load(files)?;
        let format = detect_format(files, hints.form, &mut warnings)?;
        let manifests = match format {
            PackageFormat::Armada => armada::read(files, &charts, &mut warnings)?,
            _ => flux::read(files, &application, &charts, &mut warnings)?,
        };
        let Manifests { manifest_name, manifest_file, mut releases, objects, unsupported } =
            manifests;
        let order = check_releases(&releases).and_then(|()| apply_order(&releases));
        let order = order.context(manifest_file.clone())?;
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
        warnings.extend(releases.iter().filter_map(Release::missing_chart_message));
        warnings.extend(files.under("plugins").map(|(path, _)| {
            format!(
                "{path}: plugins are not run; give what this one computes as CEL under `farside` in {METADATA}, or with `farside app override set`"
            )
        }));
        if format == PackageFormat::Armada {
            warnings
                .push("the Armada form is deprecated; `farside app convert` rewrites it".into());
        }
        let rules = metadata.rules;
        let contents = Contents {
            application,
            version,
            format,
            manifest_name,
            manifest_file,
            rules,
            warnings,
        };
        Ok(Self { contents, releases, order, objects, unsupported })
    }

    /// The index of the one release that a user's chart or release name refers to.
    pub fn release(&self, name: &str, namespace: Option<&str>) -> Result<usize> {
        let matches = (0..self.releases.len())
            .filter(|index| self.releases[*index].matches_name(name, namespace));
        let Contents { application, version, .. } = &self.contents;
        match matches.collect::<Vec<_>>()[..] {
            [only] => Ok(only),
            [] => {
                let describe =
                    |release: &Release| format!("{} in {}", release.name, release.namespace);
                let known = self.releases.iter().map(describe).collect::<Vec<_>>().join(", ");
                let location =
                    namespace.map_or(String::new(), |namespace| format!(" in {namespace}"));
                bail!("{application} {version} has no chart {name}{location}; it has {known}")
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

    /// Whether any value, or whether a chart is enabled, depends on the site.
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
fn resolve_identity(
    field: &str,
    declared: Option<String>,
    given: &Option<String>,
    warnings: &mut Vec<String>,
) -> Result<String> {
    if let (Some(declared), Some(given)) = (&declared, given)
        && declared != given
    {
        warnings.push(format!("{METADATA} gives the {field} {declared}, which wins over {given}"));
    }
    let text = declared
        .or(given.clone())
        .with_context(|| format!("{METADATA} has no app_{field}; add it, or give --app-{field}"))?;
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._+-~".contains(c));
    ensure!(
        is_plain && text.len() <= 63 && text.starts_with(|c: char| c.is_ascii_alphanumeric()),
        "the {field} {text:?} must be up to 63 letters, digits and any of ._+-~"
    );
    Ok(text)
}

fn detect_format(
    files: &Tree,
    requested: Option<PackageFormat>,
    warnings: &mut Vec<String>,
) -> Result<PackageFormat> {
    match (requested, files.is_folder(FLUX_FOLDER), armada::manifest_files(files).first()) {
        (None, true, Some(file)) => {
            warnings.push(format!(
                "{file} is not read, as {FLUX_FOLDER}/ is; --format armada reads it"
            ));
            Ok(PackageFormat::Flux)
        }
        (None | Some(PackageFormat::Flux), true, _) => Ok(PackageFormat::Flux),
        (None | Some(PackageFormat::Armada), _, Some(_)) => Ok(PackageFormat::Armada),
        (Some(PackageFormat::Flux), ..) => bail!("it has no {FLUX_FOLDER}/; leave --format out"),
        (Some(PackageFormat::Armada), ..) => {
            bail!("no .yaml file at its top holds an armada/Manifest")
        }
        (Some(PackageFormat::Chart | PackageFormat::Kustomize), ..) => {
            bail!("it has no Chart.yaml at its top")
        }
        (None, ..) => bail!(
            "it has neither a Chart.yaml, {FLUX_FOLDER}/ nor a .yaml file with an armada/Manifest; `farside app init` shows the layout"
        ),
    }
}

fn apply_order(releases: &[Release]) -> Result<Vec<usize>> {
    let dependencies = |index: usize| &releases[index].depends_on[..];
    farside_manifest::dependency_order(releases.len(), dependencies).map_err(|cycle| {
        let names: Vec<_> = cycle.iter().map(|index| releases[*index].name.as_str()).collect();
        anyhow!("dependsOn forms a cycle: {}; remove one link", names.join(" -> "))
    })
}

fn check_releases(releases: &[Release]) -> Result<()> {
    let count = releases.len();
    ensure!((1..=MAX_RELEASES).contains(&count), "it must have 1 to {MAX_RELEASES} releases");
    let mut seen = BTreeSet::new();
    let mut charts = BTreeMap::new();
    for Release { name, release_name, namespace, chart, .. } in releases {
        ensure!(is_dns_label(namespace), "{name}: {namespace:?} is not a namespace's name");
        ensure!(
            release_name.len() <= 53 && release_name.split('.').all(is_dns_label),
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
fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()).filter(|text| !text.is_empty()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// A map of values; an empty file is an empty one.
fn into_values(value: Value) -> Result<Value> {
    match value {
        Value::Null => Ok(Value::Object(Default::default())),
        Value::Object(_) => Ok(value),
        _ => bail!("it must hold a map of values"),
    }
}
