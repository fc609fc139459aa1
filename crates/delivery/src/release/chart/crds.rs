//! The files in `crds/` of a chart and its subcharts.

use axum::body::Bytes;
use farside_api::{Result, permanent};
use farside_manifest::parse_helm_manifests;
use serde_json::Value;

const PLACEHOLDER_PREFIX: &str = "# CRD file ";

#[derive(Debug)]
pub(crate) struct ChartCrds {
    /// A copy of the chart with no templates, and a placeholder for each of `files`. helm tells by it
    /// which of them the values turn on, and parses no schema.
    pub archive: Bytes,
    pub files: Vec<CrdFile>,
}

#[derive(Debug)]
pub(crate) struct CrdFile {
    path: String,
    content: Vec<u8>,
    /// Its CRDs without their schemas. `None` if it does not parse.
    pub outlines: Option<Vec<Value>>,
}

impl ChartCrds {
    pub(super) fn placeholder(index: usize) -> String {
        format!("{PLACEHOLDER_PREFIX}{index}\n")
    }

    /// The files whose placeholders helm has printed.
    pub fn files_in(&self, rendered: &str) -> Vec<&CrdFile> {
        let indexes = rendered.lines().filter_map(|line| line.strip_prefix(PLACEHOLDER_PREFIX));
        indexes.filter_map(|index| self.files.get(index.parse::<usize>().ok()?)).collect()
    }
}

impl CrdFile {
    pub(super) fn new(path: &str, content: &[u8]) -> Self {
        let mut file = Self { path: path.into(), content: content.into(), outlines: None };
        file.outlines = file.manifests().map(|manifest| manifest.ok().map(outline)).collect();
        file
    }

    /// Parsed one at a time, as a large schema takes many times its text once it is parsed.
    pub fn manifests(&self) -> impl Iterator<Item = Result<Value>> + Send {
        let invalid = |error: &dyn std::fmt::Display| permanent!("{}: {error}", self.path);
        let (text, error) = match str::from_utf8(&self.content) {
            Ok(text) => (text.trim_start_matches('\u{feff}'), None),
            Err(error) => ("", Some(Err(invalid(&error)))),
        };
        let parse = move |document| match parse_helm_manifests(document) {
            Ok(manifests) => Vec::from_iter(manifests.into_iter().map(Ok)),
            Err(error) => vec![Err(invalid(&error))],
        };
        let manifests = text.split_inclusive("\n---\n").flat_map(parse).chain(error);
        manifests.filter(|parsed| !matches!(parsed, Ok(manifest) if !manifest["kind"].is_string()))
    }
}

fn outline(mut crd: Value) -> Value {
    let versions = crd.pointer_mut("/spec/versions").and_then(Value::as_array_mut);
    for version in versions.into_iter().flatten().filter_map(Value::as_object_mut) {
        version.remove("schema");
    }
    crd
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_its_objects_however_it_was_saved() {
        let clean = "# a\n---\nkind: A\n---\nkind: B\n---\nnote: no kind\n";
        for text in [clean.into(), clean.replace('\n', "\r\n"), format!("\u{feff}{clean}")] {
            let outlines = CrdFile::new("crds/a.yaml", text.as_bytes()).outlines.unwrap();
            assert_eq!(Vec::from_iter(outlines.iter().map(|crd| &crd["kind"])), ["A", "B"]);
        }
        for content in [&b"kind: ["[..], b"\xff"] {
            let file = CrdFile::new("crds/a.yaml", content);
            let error = file.manifests().next().unwrap().unwrap_err();
            assert!(file.outlines.is_none() && error.message().starts_with("crds/a.yaml: "));
        }
    }
}
