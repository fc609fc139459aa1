//! The charts in a package's `charts/`.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use farside_api::sha256_hex;
use farside_manifest::{Tree, VersionRange, parse_as, parse_rendered};
use serde::Deserialize;
use serde_json::Value;

use super::placeholders::reject_placeholders;
use super::{ChartRef, into_values};

const FOLDER: &str = "charts";
pub(super) const MAX_UNPACKED_BYTES: usize = 512 << 20;

pub struct Chart {
    pub name: String,
    pub version: String,
    pub archive: Vec<u8>,
    /// A digest of its files, whenever and however they were packed.
    pub(crate) content: String,
}

#[derive(Deserialize)]
struct ChartMetadata {
    name: String,
    version: String,
}

/// The files of a packed chart, with Chart.yaml at the root.
fn unpack_chart(archive: &[u8]) -> Result<Tree> {
    let mut files = Tree::unpack_following_links(archive)?;
    files.retain(|path| !path.split('/').any(|part| part.starts_with("._")));
    let mut folders = files.under("").filter_map(|(path, _)| path.strip_suffix("/Chart.yaml"));
    let folder = folders.find(|folder| !folder.contains('/')).map(String::from);
    Ok(files.subtree(&folder.context("it has no Chart.yaml; make it with `helm package`")?))
}

impl Chart {
    /// `archive` is those same files, if they came packed.
    pub(super) fn from_files(files: &Tree, archive: Option<&[u8]>) -> Result<Self> {
        let metadata = files.get("Chart.yaml").unwrap_or_default();
        reject_placeholders("Chart.yaml", metadata).context("Chart.yaml")?;
        let metadata = parse_as::<ChartMetadata>(metadata).ok().flatten();
        let ChartMetadata { name, version } =
            metadata.context("its Chart.yaml needs a name and a version")?;
        let is_plain = |text: &str| {
            text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || "._+-".contains(c))
        };
        ensure!(
            is_plain(&name) && is_plain(&version),
            "its name and version may hold only letters, digits and ._+-"
        );
        let archive = match archive {
            Some(archive) => archive.into(),
            None => {
                let mut wrapped = Tree::default();
                wrapped.insert_tree(&name, files)?;
                wrapped.pack()?
            }
        };
        let sums =
            files.under("").map(|(path, content)| format!("{} {path}\n", sha256_hex(content)));
        let content = sha256_hex(sums.collect::<String>().as_bytes());
        Ok(Self { name, version, archive, content })
    }

    pub(super) fn reference(&self) -> ChartRef {
        ChartRef { name: self.name.clone(), version: Some(self.version.clone()) }
    }

    pub(crate) fn file_name(&self) -> String {
        format!("{}-{}.tgz", self.name, self.version)
    }

    /// Its own values.yaml.
    pub fn defaults(&self) -> Result<Value> {
        let files = unpack_chart(&self.archive)?;
        let mut documents = parse_rendered(files.get("values.yaml").unwrap_or_default())?;
        into_values(documents.pop().unwrap_or_default())
    }

    /// With these subcharts in place of its own, as Armada builds it.
    pub(super) fn with_subcharts(self: &Arc<Self>, subcharts: &[Arc<Chart>]) -> Result<Arc<Self>> {
        let mut files = unpack_chart(&self.archive)?;
        if subcharts.is_empty() && !files.is_folder(FOLDER) {
            return Ok(self.clone());
        }
        files.retain(|path| !path.starts_with("charts/") && !path.ends_with("requirements.lock"));
        for subchart in subcharts {
            let folder = format!("{FOLDER}/{}", subchart.name);
            files.insert_tree(&folder, &unpack_chart(&subchart.archive)?)?;
        }
        // Tiller did without a listed subchart that is absent, and Helm does not.
        for list in ["requirements.yaml", "Chart.yaml"] {
            let found = files.get(list).map(parse_rendered).transpose().context(list)?;
            let Some(mut fields) = found.and_then(|mut found| found.pop()) else { continue };
            let Some(Value::Array(listed)) = fields.get_mut("dependencies") else { continue };
            let count = listed.len();
            listed.retain(|entry| subcharts.iter().any(|subchart| entry["name"] == subchart.name));
            if listed.len() < count {
                files.insert(list, fields.to_string())?;
            }
        }
        Ok(Arc::new(Self::from_files(&files, None)?))
    }
}

/// A package's charts, by their paths in `charts/`.
pub(super) struct ChartIndex(BTreeMap<String, Arc<Chart>>);

impl ChartIndex {
    pub fn load(files: &Tree) -> Result<Self> {
        let mut charts = BTreeMap::new();
        let mut unpacked = 0;
        for (path, content) in files.under(FOLDER) {
            let (name, chart_files, archive) = match path.split('/').collect::<Vec<_>>()[..] {
                [_, name] if name.ends_with(".tgz") || name.ends_with(".tar.gz") => {
                    (name, unpack_chart(content).context(path.to_owned())?, Some(content))
                }
                [_, name, "Chart.yaml"] => (name, files.subtree(&format!("{FOLDER}/{name}")), None),
                _ => continue,
            };
            unpacked += chart_files.size();
            ensure!(
                unpacked <= MAX_UNPACKED_BYTES,
                "its charts unpack to more than 512 MiB; make them smaller"
            );
            let chart = Chart::from_files(&chart_files, archive)
                .with_context(|| format!("{FOLDER}/{name}"))?;
            charts.insert(name.to_owned(), Arc::new(chart));
        }
        Ok(Self(charts))
    }

    pub fn by_file(&self, name: &str) -> Option<Arc<Chart>> {
        let by_file_name = || self.0.values().find(|chart| chart.file_name() == name);
        self.0.get(name).or_else(by_file_name).cloned()
    }

    pub fn find(&self, reference: &ChartRef) -> Result<Option<Arc<Chart>>> {
        let named: Vec<_> = self.0.values().filter(|chart| chart.name == reference.name).collect();
        let exact = named.iter().find(|chart| Some(&chart.version) == reference.version.as_ref());
        let range = VersionRange::parse(reference.version.as_deref().unwrap_or(">=0.0.0-0"));
        let range = range.map_err(|error| anyhow!("the version of {}: {error}", reference.name))?;
        let best = exact.or_else(|| range.highest(&named, |chart| &chart.version));
        Ok(best.map(|chart| (*chart).clone()))
    }
}

/// The same files, with each chart as `charts/<name>-<version>.tgz`.
pub(super) fn pack_charts(mut files: Tree) -> Result<Tree> {
    for (name, chart) in ChartIndex::load(&files)?.0 {
        let folder = format!("{FOLDER}/{name}/");
        if files.get(&format!("{folder}Chart.yaml")).is_some() {
            files.retain(|path| !path.starts_with(&folder));
            files.insert(&format!("{FOLDER}/{}", chart.file_name()), chart.archive.clone())?;
        }
    }
    Ok(files)
}
