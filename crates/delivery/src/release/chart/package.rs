//! Making sure that helm may open a chart.

use farside_api::{Error, Result, permanent};
use farside_manifest::Tree;
use serde_json::Value;

pub(super) const MAX_NESTING: usize = 8;

/// A chart that is ready for helm.
#[derive(Debug)]
pub(in crate::release) struct PackagedChart {
    pub archive: Vec<u8>,
    /// For a chart that has CRDs, a copy that renders nothing else.
    pub without_templates: Option<Vec<u8>>,
    pub hints: ChartHints,
}

/// What a text suggests that the chart has. Only rendering tells for sure.
#[derive(Debug, Default, Clone, Copy)]
pub(in crate::release) struct ChartHints {
    pub hooks: bool,
    pub post_hooks: bool,
    pub namespaces: bool,
}

impl ChartHints {
    pub fn scan(&mut self, text: &str) {
        self.hooks |= text.contains("helm.sh/hook");
        self.post_hooks |= text.contains("post-install") || text.contains("post-upgrade");
        self.namespaces |=
            text.lines().any(|line| line.contains("kind") && line.contains("Namespace"));
    }
}

impl PackagedChart {
    pub fn new(files: &Tree, checks_schema: bool) -> Result<Self> {
        let mut whole =
            ChartPacker { checks_schema, keeps_templates: true, ..ChartPacker::default() };
        let archive = whole.pack(files, 0)?;
        let without_templates =
            whole.has_crds.then(|| ChartPacker::default().pack(files, 0)).transpose()?;
        Ok(Self { archive, without_templates, hints: whole.hints })
    }
}

#[derive(Default)]
struct ChartPacker {
    checks_schema: bool,
    keeps_templates: bool,
    has_crds: bool,
    hints: ChartHints,
}

/// The top folder of a file, within its own chart or subchart.
fn top_folder(path: &str) -> &str {
    let mut parts = path.split('/').skip(1).step_by(2);
    parts.find(|part| *part != "charts").unwrap_or_default()
}

impl ChartPacker {
    /// Packs the files again, subcharts too, so that helm reads exactly what was checked.
    fn pack(&mut self, files: &Tree, depth: usize) -> Result<Vec<u8>> {
        let mut checked = Tree::default();
        for (path, content) in files.under("") {
            if top_folder(path) == "templates" && !self.keeps_templates {
                continue;
            }
            self.has_crds |= top_folder(path) == "crds";
            let at_path = |error: Error| error.context(path);
            let content = if path.ends_with(".tgz") && path.contains("charts") {
                if depth >= MAX_NESTING {
                    return Err(permanent!("{path}: subcharts are nested too deeply"));
                }
                let inner = Tree::unpack(content).map_err(|error| permanent!("{path}: {error}"))?;
                self.pack(&inner, depth + 1).map_err(at_path)?
            } else {
                if self.checks_schema
                    && path.contains("values.schema.json")
                    && !path.contains(".json.")
                {
                    let advice = "set disableSchemaValidation under install and upgrade";
                    check_schema(content)
                        .map_err(|error| permanent!("{path}: {error}; {advice}"))?;
                }
                self.hints.scan(&String::from_utf8_lossy(content));
                // helm can drop a last line of values that has no newline.
                let is_open = path.ends_with("/values.yaml") && !content.ends_with(b"\n");
                [content, if is_open { b"\n" } else { b"" }].concat()
            };
            checked.insert(path, content).map_err(Error::permanent)?;
        }
        checked.pack().map_err(Error::permanent)
    }
}

/// Helm follows a schema's references to files and to the network.
fn check_schema(content: &[u8]) -> Result<()> {
    let content = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content);
    if content.trim_ascii().is_empty() {
        return Ok(());
    }
    let schema: Value =
        serde_json::from_slice(content).map_err(|error| permanent!("not JSON: {error}"))?;
    let mut unvisited = vec![&schema];
    while let Some(value) = unvisited.pop() {
        unvisited.extend(value.as_array().into_iter().flatten());
        for (key, value) in value.as_object().into_iter().flatten() {
            let is_local = match (key.as_str(), value.as_str()) {
                ("$ref" | "$dynamicRef" | "$recursiveRef", Some(target)) => target.starts_with('#'),
                ("$schema", Some(url)) => ["http", "https"]
                    .iter()
                    .any(|s| url.starts_with(&format!("{s}://json-schema.org/"))),
                _ => true,
            };
            if !is_local {
                return Err(permanent!("a {key} points outside the schema, which is refused"));
            }
            unvisited.push(value);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chart(extra: &str, content: impl Into<Vec<u8>>) -> Vec<u8> {
        let mut files = Tree::default();
        files.insert("web/Chart.yaml", "{name: web, version: 1.0.0}").unwrap();
        files.insert(&format!("web/{extra}"), content).unwrap();
        files.pack().unwrap()
    }

    #[test]
    fn a_schema_may_refer_only_to_itself() {
        let external =
            chart("values.schema.json", r#"{"allOf": [{"$ref": "file:///etc/passwd"}]}"#);
        for archive in [external.clone(), chart("charts/inner.tgz", external)] {
            assert!(open(&archive, true).unwrap_err().message().contains("points outside"));
            assert!(open(&archive, false).is_ok());
        }
        let local = r##"{"$schema": "http://json-schema.org/draft-07/schema#", "$ref": "#/definitions/a"}"##;
        assert!(open(&chart("values.schema.json", local), true).is_ok());
    }

    #[test]
    fn crds_are_those_of_any_chart_within_and_no_templates() {
        for (path, has_crds) in [
            ("crds/a.yaml", true),
            ("charts/crds/crds/a.yaml", true),
            ("templates/crds/a.yaml", false),
            ("charts/crds/templates/a.yaml", false),
        ] {
            let package = open(&chart(path, ""), true).unwrap();
            assert_eq!(package.without_templates.is_some(), has_crds, "{path}");
        }
    }

    fn open(archive: &[u8], checks_schema: bool) -> Result<PackagedChart> {
        PackagedChart::new(&Tree::unpack(archive).unwrap(), checks_schema)
    }
}
