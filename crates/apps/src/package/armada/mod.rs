//! The Armada format: one file of Manifest, ChartGroup and Chart documents, in v1 or v2.

mod options;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use farside_manifest::Tree;
use serde_json::Value;

use self::options::ChartOptions;
use super::chart::{ChartIndex, MAX_UNPACKED_BYTES};
use super::placeholders::reject_placeholders;
use super::{Chart, ChartRef, METADATA, Manifests, Release, SizeBudget, into_values, scalar_text};

const MAX_EMBEDDING: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Schema {
    V1,
    V2,
}

struct Document {
    name: String,
    schema: Schema,
    data: Value,
}

impl Document {
    fn text(&self, field: &str) -> Result<String> {
        scalar_text(&self.data[field]).with_context(|| format!("data.{field} is missing"))
    }

    fn names(&self, field: &str) -> Result<Vec<String>> {
        let names =
            self.data[field].as_array().and_then(|names| names.iter().map(scalar_text).collect());
        names.with_context(|| format!("data.{field} must be a list of names"))
    }

    fn reject_unknown_keys(&self, known: &[&str]) -> Result<()> {
        let mut keys = self.data.as_object().into_iter().flat_map(|data| data.keys());
        match keys.find(|key| !known.contains(&key.as_str())) {
            Some(key) => bail!("Armada has no data.{key}; check its spelling and indentation"),
            None => Ok(()),
        }
    }
}

/// The files at the top that hold a Manifest.
pub(super) fn manifest_files(files: &Tree) -> Vec<&str> {
    let is_manifest =
        |line: &str| line.contains("armada/Manifest") && !line.trim_start().starts_with('#');
    let candidates = files.under("").filter(|(path, content)| {
        (path.ends_with(".yaml") || path.ends_with(".yml"))
            && !path.contains('/')
            && *path != METADATA
            && String::from_utf8_lossy(content).lines().any(is_manifest)
    });
    candidates.map(|(path, _)| path).collect()
}

pub(super) fn read(
    files: &Tree,
    charts: &ChartIndex,
    warnings: &mut Vec<String>,
) -> Result<Manifests> {
    let file = match manifest_files(files)[..] {
        [only] => only,
        ref several => bail!("{} each hold an armada/Manifest; keep one", several.join(" and ")),
    };
    let mut reader = ArmadaReader {
        charts,
        documents: BTreeMap::new(),
        embedded: BTreeMap::new(),
        unsupported: Vec::new(),
    };
    let (manifest_name, releases) =
        reader.read(file, files.get(file).unwrap_or_default()).context(file.to_owned())?;
    warnings.extend(reader.unsupported.iter().map(|feature| format!("{file}: {feature}")));
    let unsupported = reader.unsupported;
    let manifest_file = file.into();
    Ok(Manifests { manifest_name, manifest_file, releases, objects: Vec::new(), unsupported })
}

struct ArmadaReader<'a> {
    charts: &'a ChartIndex,
    /// By kind and name, as a name may repeat across kinds.
    documents: BTreeMap<(String, String), Arc<Document>>,
    /// The chart of each Chart document that was used, or the one that it lacks.
    embedded: BTreeMap<String, Result<Arc<Chart>, ChartRef>>,
    unsupported: Vec<String>,
}

impl ArmadaReader<'_> {
    fn read(&mut self, file: &str, content: &[u8]) -> Result<(String, Vec<Release>)> {
        reject_placeholders(file, content)?;
        for (index, document) in SizeBudget::default().parse(content)?.into_iter().enumerate() {
            self.add_document(document).with_context(|| format!("document {}", index + 1))?;
        }
        let manifests: Vec<_> =
            self.documents.iter().filter(|((kind, _), _)| kind == "Manifest").collect();
        let [(_, manifest)] = manifests[..] else {
            bail!("it must hold one armada/Manifest, and holds {}", manifests.len())
        };
        let manifest = manifest.clone();
        let location = || "the Manifest";
        manifest.reject_unknown_keys(&["release_prefix", "chart_groups"]).with_context(location)?;
        let prefix = manifest.text("release_prefix").with_context(location)?;
        let mut releases = Vec::new();
        let mut predecessors = Vec::new();
        for name in manifest.names("chart_groups").with_context(location)? {
            let group = self.document("ChartGroup", &name)?;
            self.add_group(&group, &prefix, &mut releases, &mut predecessors)
                .with_context(|| format!("the ChartGroup {name}"))?;
        }
        for (kind, name) in self.documents.keys() {
            if kind == "Chart" && !self.embedded.contains_key(name) {
                let cause = "is in no group of the Manifest, so it is not a release";
                self.unsupported.push(format!("the Chart {name} {cause}"));
            }
        }
        Ok((manifest.name.clone(), releases))
    }

    fn add_document(&mut self, mut document: Value) -> Result<()> {
        let parts: Vec<_> = document["schema"].as_str().unwrap_or_default().split('/').collect();
        let ["armada", kind @ ("Manifest" | "ChartGroup" | "Chart"), version @ ("v1" | "v2")] =
            parts[..]
        else {
            bail!("its schema must be armada/Manifest, ChartGroup or Chart, in v1 or v2")
        };
        let schema = if version == "v1" { Schema::V1 } else { Schema::V2 };
        let kind = kind.to_owned();
        let name =
            scalar_text(&document["metadata"]["name"]).context("metadata.name is missing")?;
        let is_partial = !document["metadata"]["substitutions"].is_null()
            || !document["metadata"]["layeringDefinition"]["parentSelector"].is_null();
        ensure!(!is_partial, "{name} uses Deckhand's substitutions or layers; render it first");
        ensure!(document["data"].is_object(), "{name} has no data");
        let document =
            Arc::new(Document { name: name.clone(), schema, data: document["data"].take() });
        let earlier = self.documents.insert((kind.clone(), name.clone()), document);
        ensure!(earlier.is_none(), "the {kind} {name} appears twice; remove one");
        Ok(())
    }

    fn document(&self, kind: &str, name: &str) -> Result<Arc<Document>> {
        let found = self.documents.get(&(kind.into(), name.into())).cloned();
        found.with_context(|| format!("there is no {kind} {name}; add it, or stop listing it"))
    }

    /// `predecessors` holds the releases that the next one depends on.
    fn add_group(
        &mut self,
        group: &Document,
        prefix: &str,
        releases: &mut Vec<Release>,
        predecessors: &mut Vec<usize>,
    ) -> Result<()> {
        let keys = ["chart_group", "name", "description", "sequenced", "test_charts"];
        group.reject_unknown_keys(&keys)?;
        let is_sequenced = options::flag(&group.data["sequenced"], "sequenced")?.unwrap_or(false);
        let first = releases.len();
        let runs_tests = options::flag(&group.data["test_charts"], "test_charts")?.unwrap_or(true);
        for name in group.names("chart_group")? {
            let document = self.document("Chart", &name)?;
            let release = self.release(&document, prefix, runs_tests);
            let mut release = release.with_context(|| format!("the Chart {name}"))?;
            let namespace = release.namespace.as_str();
            if releases.iter().any(|other| other.matches_name(&release.name, Some(namespace))) {
                release.name = name;
            }
            release.depends_on = predecessors.clone();
            // Checked as they come, so that a Chart that is listed many times is not copied each time.
            let release_name = &release.release_name;
            let is_same = |other: &Release| {
                other.namespace == namespace && other.release_name == *release_name
            };
            ensure!(
                !releases.iter().any(is_same),
                "the release {namespace}/{release_name} appears twice; remove one"
            );
            if is_sequenced {
                *predecessors = vec![releases.len()];
            }
            releases.push(release);
        }
        if !is_sequenced && releases.len() > first {
            *predecessors = (first..releases.len()).collect();
        }
        Ok(())
    }

    fn release(&mut self, document: &Document, prefix: &str, runs_tests: bool) -> Result<Release> {
        document.reject_unknown_keys(&[
            "chart_name",
            "release",
            "namespace",
            "source",
            "values",
            "dependencies",
            "wait",
            "test",
            "upgrade",
            "install",
            "protected",
            "delete",
            "timeout",
        ])?;
        let name = match document.schema {
            Schema::V1 => document.text("chart_name")?,
            Schema::V2 => document.text("chart_name").unwrap_or_else(|_| document.name.clone()),
        };
        let namespace = document.text("namespace")?;
        let ChartOptions { mut fields, hooks, unsupported } =
            ChartOptions::from_document(document, runs_tests)?;
        fields["storageNamespace"] = namespace.as_str().into();
        self.unsupported.extend(unsupported.iter().map(|feature| format!("{name}: {feature}")));
        let (chart_ref, chart) = match (self.chart(document, 0)?, self.locate_chart(document)?) {
            (Ok(chart), _) => (chart.reference(), Some(chart)),
            (Err(_), (chart_ref, None)) => (chart_ref, None),
            (Err(missing), _) => bail!("charts/ lacks {}, which it embeds; add it", missing.name),
        };
        let release_name = format!("{prefix}-{}", document.text("release")?);
        let static_values = into_values(document.data["values"].clone()).context("data.values")?;
        let release = Release::new(name, release_name, namespace, chart_ref);
        Ok(Release { chart, static_values, options: fields, hooks, ..release })
    }

    /// The chart that a document's source names, whatever host it gives.
    fn locate_chart(&self, document: &Document) -> Result<(ChartRef, Option<Arc<Chart>>)> {
        let source = &document.data["source"];
        let last =
            |path: &str| path.rsplit('/').find(|part| !["", "."].contains(part)).map(String::from);
        let location =
            source["location"].as_str().and_then(|text| last(text.split(['?', '#']).next()?));
        let location = location.context("data.source.location is missing")?;
        if let Some(stem) = location.strip_suffix(".tgz").or(location.strip_suffix(".tar.gz")) {
            return Ok((parse_chart_file_name(stem), self.charts.by_file(&location)));
        }
        let name = source["subpath"].as_str().and_then(last).unwrap_or(location);
        let chart_ref = ChartRef { name, version: None };
        Ok((chart_ref.clone(), self.charts.find(&chart_ref)?))
    }

    fn chart(&mut self, document: &Document, depth: usize) -> Result<Result<Arc<Chart>, ChartRef>> {
        if let Some(known) = self.embedded.get(&document.name) {
            return Ok(known.clone());
        }
        ensure!(
            depth < MAX_EMBEDDING,
            "data.dependencies forms a cycle through {}, or is over 8 deep; remove one link",
            document.name
        );
        let (chart_ref, found) = self.locate_chart(document)?;
        let mut chart = found.ok_or(chart_ref);
        if !document.data["dependencies"].is_null() {
            let mut subcharts = Vec::new();
            for name in document.names("dependencies")? {
                subcharts.push(self.chart(&*self.document("Chart", &name)?, depth + 1)?);
            }
            chart = match (chart, subcharts.into_iter().collect::<Result<Vec<_>, _>>()) {
                (Ok(chart), Ok(subcharts)) => Ok(chart.with_subcharts(&subcharts)?),
                (Err(missing), _) | (_, Err(missing)) => Err(missing),
            };
        }
        let size: usize = self.embedded.values().flatten().map(|chart| chart.archive.len()).sum();
        ensure!(
            size <= MAX_UNPACKED_BYTES,
            "its charts, with their subcharts, come to more than 512 MiB"
        );
        self.embedded.insert(document.name.clone(), chart.clone());
        Ok(chart)
    }
}

/// Splits `<name>-<version>`, where either may hold dashes and digits.
fn parse_chart_file_name(stem: &str) -> ChartRef {
    let is_version = |text: &str| {
        let (major, _) = text.trim_start_matches('v').split_once('.').unwrap_or_default();
        major.parse::<u64>().is_ok()
    };
    let mut splits = stem.match_indices('-').map(|(at, _)| (&stem[..at], &stem[at + 1..]));
    let (name, version) = splits.find(|(_, version)| is_version(version)).unzip();
    ChartRef { name: name.unwrap_or(stem).into(), version: version.map(String::from) }
}
