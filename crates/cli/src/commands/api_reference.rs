//! The API reference page, written from the CRDs.

use std::fmt::Write;

use serde_json::Value;

pub fn page(crds: &[Value]) -> String {
    let mut page = String::from(
        "# API reference\n\n`farside crds --markdown` writes this page from the types. A field marked * is required.\n\
         [Flux's fields](flux-fields.md) have a page of their own.\n",
    );
    for spec in crds.iter().map(|crd| &crd["spec"]) {
        for version in spec["versions"].as_array().into_iter().flatten() {
            let schema = &version["schema"]["openAPIV3Schema"];
            let [kind, group, name, about] =
                [&spec["names"]["kind"], &spec["group"], &version["name"], &schema["description"]]
                    .map(text);
            let scope = if spec["scope"] == "Cluster" { "cluster-scoped" } else { "namespaced" };
            let _ = write!(page, "\n## {kind} ({group}/{name})\n\n{about} It is {scope}.\n\n");
            page += "| Field | Type | Meaning |\n|---|---|---|\n";
            for section in ["spec", "status"] {
                rows(&schema["properties"][section], section, &mut page);
            }
        }
    }
    page
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().replace('\n', " ").replace('|', r"\|")
}

fn type_of(schema: &Value) -> String {
    match (schema["enum"].as_array(), schema["type"].as_str()) {
        (Some(choices), _) => {
            Vec::from_iter(choices.iter().map(|choice| format!("`{}`", text(choice)))).join(", ")
        }
        (_, Some("array")) => format!("list of {}", type_of(&schema["items"])),
        (_, Some("object")) if schema["additionalProperties"].is_object() => {
            format!("map of {}", type_of(&schema["additionalProperties"]))
        }
        (_, name) => name.unwrap_or("integer or string").into(),
    }
}

fn rows(schema: &Value, path: &str, page: &mut String) {
    if schema["items"].is_object() {
        return rows(&schema["items"], &format!("{path}[]"), page);
    }
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let is_required = schema["required"]
            .as_array()
            .is_some_and(|names| names.contains(&name.as_str().into()));
        let path = format!("{path}.{name}");
        let mark = if is_required { " *" } else { "" };
        let meaning = text(&field["description"]);
        let _ = writeln!(page, "| `{path}`{mark} | {} | {meaning} |", type_of(field));
        rows(field, &path, page);
    }
}
