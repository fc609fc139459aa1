//! What kustomize has built, wrapped as a chart. So it has overrides, a diff, a history and a way
//! back by the same means as any other App.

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
pub(super) const MARK: &str = "farside-kustomize-v1";
/// Namespaces are no part of the release, so that removing it keeps users' data.
pub(super) const NAMESPACES: &str = "farside-namespaces.json";
const TEXT: &str = r#"{{ define "text" }}{{ if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end }}{{ end }}"#;

/// Writes JSON as a Helm template, in which only `${name}` and `${name:=default}` are filled in.
struct Template<'a> {
    variable: &'a Regex,
    names: BTreeSet<String>,
}

fn literal(value: &Value) -> String {
    value.to_string().replace("{{", r"{\u007b").replace(r"\u007b{", r"\u007b\u007b")
}

impl Template<'_> {
    fn of(&mut self, value: &Value) -> String {
        match value {
            Value::Array(items) => {
                format!(
                    "[{}]",
                    items.iter().map(|item| self.of(item)).collect::<Vec<_>>().join(", ")
                )
            }
            Value::Object(fields) => {
                let field = |(key, value): (&String, _)| {
                    format!("{}: {}", literal(&json!(key)), self.of(value))
                };
                format!("{{ {} }}", fields.iter().map(field).collect::<Vec<_>>().join(", "))
            }
            Value::String(text) if self.variable.is_match(text) => self.text(text),
            other => literal(other),
        }
    }

    /// A variable that stands alone keeps its type. One that is not given stays as it is written.
    fn text(&mut self, text: &str) -> String {
        let (mut parts, mut end) = (Vec::new(), 0);
        for found in self.variable.captures_iter(text) {
            let (whole, name) = (found.get_match(), &found[1]);
            self.names.insert(name.into());
            let default = found.get(2).map_or(whole.as_str(), |default| default.as_str());
            let lookup = |default: Value| format!("(dig {name:?} {default} $given)");
            if whole.len() == text.len() {
                let typed =
                    default.parse().ok().filter(|own: &Value| own.is_i64() || own.is_boolean());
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
    pub fn wrapping(source: &GitSource, objects: Vec<Value>) -> Result<Self> {
        static VARIABLE: LazyLock<Result<Regex, regex::Error>> =
            LazyLock::new(|| Regex::new(r"\$\{([A-Za-z_][A-Za-z0-9_]*)(?::=([^}]*))?\}"));
        ensure!(!objects.is_empty(), "the folder holds no object; correct spec.git.path");
        let mut template =
            Template { variable: VARIABLE.as_ref().map_err(Clone::clone)?, names: BTreeSet::new() };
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
                _ => text += &format!("---\n{}\n", template.of(object)),
            }
        }
        let strict = |fields: Value| json!({"type": "object", "additionalProperties": false, "properties": fields});
        let variables =
            strict(template.names.iter().map(|name| (name.clone(), json!({}))).collect());
        let list = json!({"type": "array"});
        let schema = strict(json!({"substitute": variables, "patches": list, "images": list}));

        let place = source.path.iter().chain([&source.url]).flat_map(|path| path.rsplit('/'));
        let mut names = place.map(|part| part.trim_end_matches(".git"));
        let name = crate::names::label(
            names.find(|name| name.contains(char::is_alphanumeric)).unwrap_or("app"),
        );
        let shown = source.reference.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        for (path, content) in [
            (
                super::plain::HEADING,
                json!({"apiVersion": "v2", "name": name, "version": version}).to_string(),
            ),
            ("templates/objects.yaml", text),
            ("values.schema.json", schema.to_string()),
            (NAMESPACES, json!(namespaces).to_string()),
            (MARK, shown.trim_start_matches(['-', '.']).chars().take(40).collect()),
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
