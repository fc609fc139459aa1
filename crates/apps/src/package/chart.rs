//! The charts in a package's `charts/`.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use farside_api::sha256_hex;
use farside_manifest::{Tree, VersionRange, parse_as, parse_rendered};
use serde::Deserialize;
use serde_json::Value;

use super::files::refuse_placeholders;
use super::{ChartRef, values_of};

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
struct Heading {
    name: String,
    version: String,
}

/// The files of a packed chart, with Chart.yaml at the root.
fn opened(archive: &[u8]) -> Result<Tree> {
    let mut files = Tree::unpack_whole(archive)?;
    files.retain(|path| !path.split('/').any(|part| part.starts_with("._")));
    let mut folders = files.under("").filter_map(|(path, _)| path.strip_suffix("/Chart.yaml"));
    let folder = folders.find(|folder| !folder.contains('/')).map(String::from);
    Ok(files.within(&folder.context("it has no Chart.yaml; make it with `helm package`")?))
}

impl Chart {
    /// `archive` is those same files, if they came packed.
    pub(super) fn of(files: &Tree, archive: Option<&[u8]>) -> Result<Self> {
        let heading = files.get("Chart.yaml").unwrap_or_default();
        refuse_placeholders("Chart.yaml", heading).context("Chart.yaml")?;
        let heading = parse_as::<Heading>(heading).ok().flatten();
        let Heading { name, version } =
            heading.context("its Chart.yaml needs a name and a version")?;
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
                wrapped.graft(&name, files)?;
                wrapped.pack()?
            }
        };
        let sums =
            files.under("").map(|(path, content)| format!("{} {path}\n", sha256_hex(content)));
        Ok(Self {
            name,
            version,
            archive,
            content: sha256_hex(sums.collect::<String>().as_bytes()),
        })
    }

    pub(crate) fn file_name(&self) -> String {
        format!("{}-{}.tgz", self.name, self.version)
    }

    /// Its own values.yaml.
    pub fn defaults(&self) -> Result<Value> {
        let files = opened(&self.archive)?;
        let mut documents = parse_rendered(files.get("values.yaml").unwrap_or_default())?;
        values_of(documents.pop().unwrap_or_default())
    }

    /// With these subcharts in place of its own, as Armada builds it.
    pub(super) fn embedding(self: &Arc<Self>, subcharts: &[Arc<Chart>]) -> Result<Arc<Self>> {
        let mut files = opened(&self.archive)?;
        if subcharts.is_empty() && !files.is_folder(FOLDER) {
            return Ok(self.clone());
        }
        files.retain(|path| !path.starts_with("charts/") && !path.ends_with("requirements.lock"));
        for subchart in subcharts {
            files.graft(&format!("{FOLDER}/{}", subchart.name), &opened(&subchart.archive)?)?;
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
        Ok(Arc::new(Self::of(&files, None)?))
    }
}

/// A package's charts, by their paths in `charts/`.
pub(super) struct Shelf(BTreeMap<String, Arc<Chart>>);

impl Shelf {
    pub fn of(files: &Tree) -> Result<Self> {
        let (mut charts, mut unpacked) = (BTreeMap::new(), 0);
        for (path, content) in files.under(FOLDER) {
            let (name, own, archive) = match path.split('/').collect::<Vec<_>>()[..] {
                [_, name] if name.ends_with(".tgz") || name.ends_with(".tar.gz") => {
                    (name, opened(content).context(path.to_owned())?, Some(content))
                }
                [_, name, "Chart.yaml"] => (name, files.within(&format!("{FOLDER}/{name}")), None),
                _ => continue,
            };
            unpacked += own.size();
            ensure!(
                unpacked <= MAX_UNPACKED_BYTES,
                "its charts unpack to more than 512 MiB; make them smaller"
            );
            let chart = Chart::of(&own, archive).with_context(|| format!("{FOLDER}/{name}"))?;
            charts.insert(name.to_owned(), Arc::new(chart));
        }
        Ok(Self(charts))
    }

    pub fn by_file(&self, name: &str) -> Option<Arc<Chart>> {
        self.0
            .get(name)
            .or_else(|| self.0.values().find(|chart| chart.file_name() == name))
            .cloned()
    }

    pub fn find(&self, wanted: &ChartRef) -> Result<Option<Arc<Chart>>> {
        let named: Vec<_> = self.0.values().filter(|chart| chart.name == wanted.name).collect();
        let exact = named.iter().find(|chart| Some(&chart.version) == wanted.version.as_ref());
        let range = VersionRange::parse(wanted.version.as_deref().unwrap_or(">=0.0.0-0"));
        let range = range.map_err(|why| anyhow!("the version of {}: {why}", wanted.name))?;
        Ok(exact
            .or_else(|| range.highest(&named, |chart| &chart.version))
            .map(|chart| (*chart).clone()))
    }
}

/// The same files, with each chart as `charts/<name>-<version>.tgz`.
pub(super) fn packed(mut files: Tree) -> Result<Tree> {
    for (name, chart) in Shelf::of(&files)?.0 {
        let folder = format!("{FOLDER}/{name}/");
        if files.get(&format!("{folder}Chart.yaml")).is_some() {
            files.retain(|path| !path.starts_with(&folder));
            files.insert(&format!("{FOLDER}/{}", chart.file_name()), chart.archive.clone())?;
        }
    }
    Ok(files)
}
