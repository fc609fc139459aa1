//! Making sure that helm may open a chart.

use std::sync::LazyLock;

use axum::body::Bytes;
use farside_api::{Error, Result, permanent, sha256_hex};
use farside_manifest::Tree;
use regex::Regex;
use serde_json::Value;

use super::crds::{ChartCrds, CrdFile};

pub(super) const MAX_NESTING: usize = 8;

/// A chart that is ready for helm.
#[derive(Debug)]
pub(crate) struct PackagedChart {
    pub archive: Bytes,
    pub digest: String,
    pub crds: Option<ChartCrds>,
    pub hints: ChartHints,
}

/// What a chart's text suggests. A hint that is false is certain.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub(crate) struct ChartHints {
    /// Of an install or an upgrade.
    pub has_hooks: bool,
    pub has_lookups: bool,
    /// It calls a function that gives random values or the time.
    pub is_unrepeatable: bool,
}

/// One of those functions' names, between `{{` and `}}`.
static UNREPEATABLE_CALL: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let functions = "rand[A-Za-z]+|uuidv4|gen[A-Z][A-Za-z]+|shuffle|bcrypt|htpasswd|encryptAES|now|ago|date|dateInZone|date_in_zone|htmlDate|htmlDateInZone|durationRound";
    // In JSON, a line break before the name is `\n`.
    let before = r"\{\{(?:(?:[^}]|\}[^}])*(?:[\s(|=]|\\[nrt]))?";
    Regex::new(&format!(r"{before}(?:{functions})[^A-Za-z0-9_]")).ok()
});

impl ChartHints {
    /// Values may hold templates too.
    pub fn with_values(self, values: &Value) -> Self {
        self.with_text(&values.to_string())
    }

    fn with_text(self, text: &str) -> Self {
        let events = ["pre-install", "post-install", "pre-upgrade", "post-upgrade"];
        Self {
            has_hooks: self.has_hooks || events.iter().any(|event| text.contains(event)),
            has_lookups: self.has_lookups || text.contains("lookup"),
            is_unrepeatable: self.is_unrepeatable
                || UNREPEATABLE_CALL.as_ref().is_none_or(|call| call.is_match(text)),
        }
    }
}

impl PackagedChart {
    pub fn new(files: &Tree, checks_schema: bool) -> Result<Self> {
        let mut whole =
            ChartPacker { checks_schema, keeps_templates: true, ..ChartPacker::default() };
        let archive = whole.pack(files, 0)?;
        let mut crds = None;
        if whole.has_crds {
            let mut packer = ChartPacker::default();
            let archive = packer.pack(files, 0)?.into();
            crds = Some(ChartCrds { archive, files: packer.crd_files });
        }
        Ok(Self { digest: sha256_hex(&archive), archive: archive.into(), crds, hints: whole.hints })
    }
}

#[derive(Default)]
struct ChartPacker {
    checks_schema: bool,
    keeps_templates: bool,
    has_crds: bool,
    crd_files: Vec<CrdFile>,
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
            let is_crd = top_folder(path) == "crds";
            self.has_crds |= is_crd;
            if is_crd && !self.keeps_templates {
                let placeholder = ChartCrds::placeholder(self.crd_files.len());
                checked.insert(path, placeholder).map_err(Error::permanent)?;
                self.crd_files.push(CrdFile::new(path, content));
                continue;
            }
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
                // helm renders neither.
                if !is_crd && !path.ends_with("/README.md") {
                    self.hints = self.hints.with_text(&String::from_utf8_lossy(content));
                }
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
            assert_eq!(package.crds.is_some(), has_crds, "{path}");
        }
    }

    #[test]
    fn only_a_call_makes_a_render_unrepeatable() {
        for (text, is_unrepeatable) in [
            ("a: {{ randAlphaNum 8 }}", true),
            ("a: {{now}}", true),
            ("{{- $ca := genCA \"a\" 1 }}", true),
            ("{{ dict \"{a}\"\n(uuidv4) }}", true),
            (r#"{"a": "{{ print\nnow }}"}"#, true),
            ("# {{ .Values.a }} is now a date {{ .Values.date }}", false),
            ("{{ .Values.random | nowhere }}", false),
        ] {
            assert_eq!(
                ChartHints::default().with_text(text).is_unrepeatable,
                is_unrepeatable,
                "{text}"
            );
        }
    }

    fn open(archive: &[u8], checks_schema: bool) -> Result<PackagedChart> {
        PackagedChart::new(&Tree::unpack(archive).unwrap(), checks_schema)
    }
}
