//! Making sure that helm may open a chart.

use farside_manifest::Tree;
use serde_json::Value;

pub(super) const MAX_NESTING: usize = 8;

/// A chart that is ready for helm.
#[derive(Debug)]
pub(in crate::release) struct Package {
    pub archive: Vec<u8>,
    /// For a chart that has CRDs, a copy that renders nothing else.
    pub without_templates: Option<Vec<u8>>,
    pub mentions: Mentions,
}

/// What a text suggests that the chart has. Only rendering tells for sure.
#[derive(Debug, Default, Clone, Copy)]
pub(in crate::release) struct Mentions {
    pub hooks: bool,
    pub post_hooks: bool,
    pub namespaces: bool,
}

impl Mentions {
    pub fn note(&mut self, text: &str) {
        self.hooks |= text.contains("helm.sh/hook");
        self.post_hooks |= text.contains("post-install") || text.contains("post-upgrade");
        self.namespaces |=
            text.lines().any(|line| line.contains("kind") && line.contains("Namespace"));
    }
}

impl Package {
    pub fn of(files: &Tree, checks_schema: bool) -> Result<Self, String> {
        let mut whole = Vetting { checks_schema, keeps_templates: true, ..Vetting::default() };
        let archive = whole.pack(files, 0)?;
        let without_templates =
            whole.has_crds.then(|| Vetting::default().pack(files, 0)).transpose()?;
        Ok(Self { archive, without_templates, mentions: whole.mentions })
    }
}

#[derive(Default)]
struct Vetting {
    checks_schema: bool,
    keeps_templates: bool,
    has_crds: bool,
    mentions: Mentions,
}

/// The top folder of a file, within its own chart or subchart.
fn section(path: &str) -> &str {
    let mut parts = path.split('/').skip(1).step_by(2);
    parts.find(|part| *part != "charts").unwrap_or_default()
}

impl Vetting {
    /// Packs the files again, subcharts too, so that helm reads exactly what was checked.
    fn pack(&mut self, files: &Tree, depth: usize) -> Result<Vec<u8>, String> {
        let mut vetted = Tree::default();
        for (path, content) in files.under("") {
            if section(path) == "templates" && !self.keeps_templates {
                continue;
            }
            self.has_crds |= section(path) == "crds";
            let within = |why: String| format!("{path}: {why}");
            let content = if path.ends_with(".tgz") && path.contains("charts") {
                if depth >= MAX_NESTING {
                    return Err(within("subcharts are nested too deeply".into()));
                }
                let inner = Tree::unpack(content).map_err(|e| within(e.to_string()))?;
                self.pack(&inner, depth + 1).map_err(within)?
            } else {
                if self.checks_schema
                    && path.contains("values.schema.json")
                    && !path.contains(".json.")
                {
                    check_schema(content).map_err(|why| {
                        within(format!(
                            "{why}; set disableSchemaValidation under install and upgrade"
                        ))
                    })?;
                }
                self.mentions.note(&String::from_utf8_lossy(content));
                // helm can drop a last line of values that has no newline.
                let is_open = path.ends_with("/values.yaml") && !content.ends_with(b"\n");
                [content, if is_open { b"\n" } else { b"" }].concat()
            };
            vetted.insert(path, content).map_err(|e| e.to_string())?;
        }
        vetted.pack().map_err(|e| e.to_string())
    }
}

/// Helm follows a schema's references to files and to the network.
fn check_schema(content: &[u8]) -> Result<(), String> {
    let content = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content);
    if content.trim_ascii().is_empty() {
        return Ok(());
    }
    let schema: Value = serde_json::from_slice(content).map_err(|e| format!("not JSON: {e}"))?;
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
                return Err(format!("a {key} points outside the schema, which is refused"));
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
        let reaching =
            chart("values.schema.json", r#"{"allOf": [{"$ref": "file:///etc/passwd"}]}"#);
        for archive in [reaching.clone(), chart("charts/inner.tgz", reaching)] {
            assert!(open(&archive, true).unwrap_err().contains("points outside"));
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
            assert_eq!(
                open(&chart(path, ""), true).unwrap().without_templates.is_some(),
                has_crds,
                "{path}"
            );
        }
    }

    fn open(archive: &[u8], checks_schema: bool) -> Result<Package, String> {
        Package::of(&Tree::unpack(archive).unwrap(), checks_schema)
    }
}
