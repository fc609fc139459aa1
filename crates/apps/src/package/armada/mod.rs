//! The Armada form: one file of Manifest, ChartGroup and Chart documents, in v1 or v2.

mod options;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use farside_manifest::Tree;
use serde_json::{Value, json};

use self::options::Options;
use super::chart::{MAX_UNPACKED_BYTES, Shelf};
use super::files::refuse_placeholders;
use super::{Budget, Chart, ChartRef, METADATA, Manifests, Release, text_of, values_of};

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
        text_of(&self.data[field]).with_context(|| format!("data.{field} is missing"))
    }

    fn names(&self, field: &str) -> Result<Vec<String>> {
        let names =
            self.data[field].as_array().and_then(|names| names.iter().map(text_of).collect());
        names.with_context(|| format!("data.{field} must be a list of names"))
    }

    fn refuse_others(&self, known: &[&str]) -> Result<()> {
        match self
            .data
            .as_object()
            .into_iter()
            .flatten()
            .find(|(key, _)| !known.contains(&key.as_str()))
        {
            Some((key, _)) => bail!("Armada has no data.{key}; check its spelling and indentation"),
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

pub(super) fn read(files: &Tree, shelf: &Shelf, warnings: &mut Vec<String>) -> Result<Manifests> {
    let file = match manifest_files(files)[..] {
        [only] => only,
        ref several => bail!("{} each hold an armada/Manifest; keep one", several.join(" and ")),
    };
    let mut reader =
        Reader { shelf, documents: BTreeMap::new(), embedded: BTreeMap::new(), losses: Vec::new() };
    let (name, releases) =
        reader.read(file, files.get(file).unwrap_or_default()).context(file.to_owned())?;
    warnings.extend(reader.losses.iter().map(|loss| format!("{file}: {loss}")));
    Ok(Manifests { name, file: file.into(), releases, objects: Vec::new(), losses: reader.losses })
}

struct Reader<'a> {
    shelf: &'a Shelf,
    /// By kind and name, as a name may repeat across kinds.
    documents: BTreeMap<(String, String), Arc<Document>>,
    /// The chart of each Chart document that was used, or the one that it lacks.
    embedded: BTreeMap<String, Result<Arc<Chart>, ChartRef>>,
    losses: Vec<String>,
}

impl Reader<'_> {
    fn read(&mut self, file: &str, content: &[u8]) -> Result<(String, Vec<Release>)> {
        refuse_placeholders(file, content)?;
        for (index, document) in Budget::default().parse(content)?.into_iter().enumerate() {
            self.add(document).with_context(|| format!("document {}", index + 1))?;
        }
        let manifests: Vec<_> =
            self.documents.iter().filter(|((kind, _), _)| kind == "Manifest").collect();
        let [(_, manifest)] = manifests[..] else {
            bail!("it must hold one armada/Manifest, and holds {}", manifests.len())
        };
        let (manifest, place) = (manifest.clone(), || "the Manifest");
        manifest.refuse_others(&["release_prefix", "chart_groups"]).with_context(place)?;
        let prefix = manifest.text("release_prefix").with_context(place)?;
        let (mut releases, mut before) = (Vec::new(), Vec::new());
        for name in manifest.names("chart_groups").with_context(place)? {
            let group = self.document("ChartGroup", &name)?;
            self.group(&group, &prefix, &mut releases, &mut before)
                .with_context(|| format!("the ChartGroup {name}"))?;
        }
        let unused = self
            .documents
            .keys()
            .filter(|(kind, name)| kind == "Chart" && !self.embedded.contains_key(name));
        self.losses.extend(unused.map(|(_, name)| {
            format!("the Chart {name} is in no group of the Manifest, so it is not a release")
        }));
        Ok((manifest.name.clone(), releases))
    }

    fn add(&mut self, mut document: Value) -> Result<()> {
        let (kind, schema) = match document["schema"]
            .as_str()
            .unwrap_or_default()
            .split('/')
            .collect::<Vec<_>>()[..]
        {
            ["armada", kind @ ("Manifest" | "ChartGroup" | "Chart"), "v1"] => {
                (kind.to_owned(), Schema::V1)
            }
            ["armada", kind @ ("Manifest" | "ChartGroup" | "Chart"), "v2"] => {
                (kind.to_owned(), Schema::V2)
            }
            _ => bail!("its schema must be armada/Manifest, ChartGroup or Chart, in v1 or v2"),
        };
        let name = text_of(&document["metadata"]["name"]).context("metadata.name is missing")?;
        let is_partial = !document["metadata"]["substitutions"].is_null()
            || !document["metadata"]["layeringDefinition"]["parentSelector"].is_null();
        ensure!(!is_partial, "{name} uses Deckhand's substitutions or layers; render it first");
        ensure!(document["data"].is_object(), "{name} has no data");
        let document =
            Arc::new(Document { name: name.clone(), schema, data: document["data"].take() });
        ensure!(
            self.documents.insert((kind.clone(), name.clone()), document).is_none(),
            "the {kind} {name} appears twice; remove one"
        );
        Ok(())
    }

    fn document(&self, kind: &str, name: &str) -> Result<Arc<Document>> {
        let found = self.documents.get(&(kind.into(), name.into())).cloned();
        found.with_context(|| format!("there is no {kind} {name}; add it, or stop listing it"))
    }

    /// `before` holds what must be done before the next group starts.
    fn group(
        &mut self,
        group: &Document,
        prefix: &str,
        releases: &mut Vec<Release>,
        before: &mut Vec<usize>,
    ) -> Result<()> {
        group.refuse_others(&["chart_group", "name", "description", "sequenced", "test_charts"])?;
        let (is_sequenced, first) = (
            options::flag(&group.data["sequenced"], "sequenced")?.unwrap_or(false),
            releases.len(),
        );
        let runs_tests = options::flag(&group.data["test_charts"], "test_charts")?.unwrap_or(true);
        for name in group.names("chart_group")? {
            let document = self.document("Chart", &name)?;
            let mut release = self
                .release(&document, prefix, runs_tests)
                .with_context(|| format!("the Chart {name}"))?;
            if releases
                .iter()
                .any(|other| other.answers_to(&release.name, Some(&release.namespace)))
            {
                release.name = name;
            }
            release.depends_on = before.clone();
            // Checked as they come, so that a Chart that is listed without end is not copied so.
            ensure!(
                !releases.iter().any(|other| (&other.namespace, &other.release_name)
                    == (&release.namespace, &release.release_name)),
                "the release {}/{} appears twice; remove one",
                release.namespace,
                release.release_name
            );
            if is_sequenced {
                *before = vec![releases.len()];
            }
            releases.push(release);
        }
        if !is_sequenced && releases.len() > first {
            *before = (first..releases.len()).collect();
        }
        Ok(())
    }

    fn release(&mut self, document: &Document, prefix: &str, runs_tests: bool) -> Result<Release> {
        document.refuse_others(&[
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
        let Options { mut fields, extras, losses } = Options::of(document, runs_tests)?;
        fields["storageNamespace"] = namespace.as_str().into();
        self.losses.extend(losses.iter().map(|loss| format!("{name}: {loss}")));
        let (wanted, chart) = match self.chart(document, 0)? {
            Ok(chart) => (
                ChartRef { name: chart.name.clone(), version: Some(chart.version.clone()) },
                Some(chart),
            ),
            Err(_) if self.located(document)?.1.is_none() => (self.located(document)?.0, None),
            Err(lacking) => bail!("charts/ lacks {}, which it embeds; add it", lacking.name),
        };
        Ok(Release {
            name,
            release_name: format!("{prefix}-{}", document.text("release")?),
            namespace,
            wanted,
            chart,
            enabled: true,
            depends_on: Vec::new(),
            static_values: values_of(document.data["values"].clone()).context("data.values")?,
            system_values: json!({}),
            rules: Vec::new(),
            options: fields,
            extras,
        })
    }

    /// The chart that a document's source names, whatever host it gives.
    fn located(&self, document: &Document) -> Result<(ChartRef, Option<Arc<Chart>>)> {
        let source = &document.data["source"];
        let last =
            |path: &str| path.rsplit('/').find(|part| !["", "."].contains(part)).map(String::from);
        let location =
            source["location"].as_str().and_then(|text| last(text.split(['?', '#']).next()?));
        let location = location.context("data.source.location is missing")?;
        if let Some(stem) = location.strip_suffix(".tgz").or(location.strip_suffix(".tar.gz")) {
            return Ok((named_by(stem), self.shelf.by_file(&location)));
        }
        let wanted = ChartRef {
            name: source["subpath"].as_str().and_then(last).unwrap_or(location),
            version: None,
        };
        Ok((wanted.clone(), self.shelf.find(&wanted)?))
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
        let (wanted, found) = self.located(document)?;
        let mut chart = found.ok_or(wanted);
        if !document.data["dependencies"].is_null() {
            let mut subcharts = Vec::new();
            for name in document.names("dependencies")? {
                subcharts.push(self.chart(&*self.document("Chart", &name)?, depth + 1)?);
            }
            chart = match (chart, subcharts.into_iter().collect::<Result<Vec<_>, _>>()) {
                (Ok(own), Ok(subcharts)) => Ok(own.embedding(&subcharts)?),
                (Err(lacking), _) | (_, Err(lacking)) => Err(lacking),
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
fn named_by(stem: &str) -> ChartRef {
    let is_version = |text: &str| {
        let (major, _) = text.trim_start_matches('v').split_once('.').unwrap_or_default();
        major.parse::<u64>().is_ok()
    };
    match stem.match_indices('-').find(|(at, _)| is_version(&stem[at + 1..])) {
        Some((at, _)) => ChartRef { name: stem[..at].into(), version: Some(stem[at + 1..].into()) },
        None => ChartRef { name: stem.into(), version: None },
    }
}
