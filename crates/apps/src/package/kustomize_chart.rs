//! What kustomize has built, wrapped as a chart. So it has overrides, a diff, a history and a
//! rollback by the same means as any other App.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use farside_api::app::GitSource;
use farside_api::fingerprint;
use farside_manifest::Tree;
use regex::Regex;
use serde_json::{Value, json};

use super::Files;

/// It holds the version, which need not be one that Helm takes.
pub(super) const KUSTOMIZE_MARKER: &str = "farside-kustomize-v1";
/// Namespaces are no part of the release, so that removing it keeps users' data.
pub(super) const NAMESPACES: &str = "farside-namespaces.json";
const TEXT: &str = r#"{{ define "text" }}{{ if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end }}{{ end }}"#;

/// Writes JSON as a Helm template, in which only `${name}` and `${name:=default}` are filled in.
struct TemplateWriter<'a> {
    variable: &'a Regex,
    names: BTreeSet<String>,
}

fn literal(value: &Value) -> String {
    value.to_string().replace("{{", r"{\u007b").replace(r"\u007b{", r"\u007b\u007b")
}

impl TemplateWriter<'_> {
    fn render(&mut self, value: &Value) -> String {
        match value {
            Value::Array(items) => {
                let items: Vec<_> = items.iter().map(|item| self.render(item)).collect();
                format!("[{}]", items.join(", "))
            }
            Value::Object(fields) => {
                let field = |(key, value): (&String, _)| {
                    format!("{}: {}", literal(&json!(key)), self.render(value))
                };
                format!("{{ {} }}", fields.iter().map(field).collect::<Vec<_>>().join(", "))
            }
            Value::String(text) if self.variable.is_match(text) => self.text(text),
            other => literal(other),
        }
    }

    /// A variable that stands alone keeps its type. One that is not given stays as it is written.
    fn text(&mut self, text: &str) -> String {
        let mut parts = Vec::new();
        let mut end = 0;
        for found in self.variable.captures_iter(text) {
            let whole = found.get_match();
            let name = &found[1];
            self.names.insert(name.into());
            let default = found.get(2).map_or(whole.as_str(), |default| default.as_str());
            let lookup = |default: Value| format!("(dig {name:?} {default} $given)");
            if whole.len() == text.len() {
                let parsed = default.parse::<Value>().ok();
                let typed = parsed.filter(|value| value.is_i64() || value.is_boolean());
                return format!("{{{{ toJson {} }}}}", lookup(typed.unwrap_or(default.into())));
            }
            parts.push(json!(text[end..whole.start()]).to_string());
            parts.push(format!(r#"(include "text" {})"#, lookup(default.into())));
            end = whole.end();
        }
        format!("{{{{ toJson (print {} {}) }}}}", parts.join(" "), json!(text[end..]))
    }
}

impl Files {
    pub fn from_kustomize_output(source: &GitSource, objects: Vec<Value>) -> Result<Self> {
        static VARIABLE: LazyLock<Result<Regex, regex::Error>> =
            LazyLock::new(|| Regex::new(r"\$\{([A-Za-z_][A-Za-z0-9_]*)(?::=([^}]*))?\}"));
        ensure!(!objects.is_empty(), "the folder holds no object; correct spec.git.path");
        let variable = VARIABLE.as_ref().map_err(Clone::clone)?;
        let mut template = TemplateWriter { variable, names: BTreeSet::new() };
        let version = format!("0.0.0-c{}", fingerprint(&json!(objects)));
        let mut files = Tree::default();
        let mut text = format!("{TEXT}{{{{ $given := .Values.substitute | default dict }}}}\n");
        let mut namespaces = Vec::new();
        for (number, object) in objects.iter().enumerate() {
            let is_exempt = ["labels", "annotations"].iter().any(|map| {
                object["metadata"][map]["kustomize.toolkit.fluxcd.io/substitute"] == "disabled"
            });
            match object["kind"].as_str() {
                Some("Namespace") => namespaces.push(object),
                Some("CustomResourceDefinition") => {
                    files.insert(&format!("crds/{number}.yaml"), object.to_string())?
                }
                _ if is_exempt => text += &format!("---\n{}\n", literal(object)),
                _ => text += &format!("---\n{}\n", template.render(object)),
            }
        }
        let strict = |fields: Value| json!({"type": "object", "additionalProperties": false, "properties": fields});
        let variables =
            strict(template.names.iter().map(|name| (name.clone(), json!({}))).collect());
        let list = json!({"type": "array"});
        let schema = strict(json!({"substitute": variables, "patches": list, "images": list}));

        let segments = source.path.iter().chain([&source.url]).flat_map(|path| path.rsplit('/'));
        let mut names = segments.map(|part| part.trim_end_matches(".git"));
        let name = names.find(|name| name.contains(char::is_alphanumeric));
        let name = crate::names::sanitize(name.unwrap_or("app"));
        let chart_yaml = json!({"apiVersion": "v2", "name": name, "version": version});
        let reference =
            source.reference.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        for (path, content) in [
            (super::CHART_YAML, chart_yaml.to_string()),
            ("templates/objects.yaml", text),
            ("values.schema.json", schema.to_string()),
            (NAMESPACES, json!(namespaces).to_string()),
            (KUSTOMIZE_MARKER, reference.trim_start_matches(['-', '.']).chars().take(40).collect()),
        ] {
            files.insert(path, content)?;
        }
        Ok(Self(files))
    }
}

/// The post-renderers that the values of such a chart ask for.
pub(crate) fn post_renderers(values: &Value) -> Option<Value> {
    let given = ["patches", "images"].into_iter().filter(|key| values[key].is_array());
    let given: serde_json::Map<_, _> = given.map(|key| (key.into(), values[key].clone())).collect();
    (!given.is_empty()).then(|| json!([{"kustomize": given}]))
}
