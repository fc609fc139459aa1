//! An instance's settings, against the Product's schema.

use serde_json::{Map, Value, json};

pub(super) struct Schema {
    text: Value,
    validator: jsonschema::Validator,
}

/// A misspelt setting would otherwise be accepted and ignored.
fn close(schema: &mut Value) {
    let Value::Object(fields) = schema else { return };
    if let Some(Value::Object(properties)) = fields.get_mut("properties") {
        properties.values_mut().for_each(close);
        fields.entry("additionalProperties").or_insert(false.into());
    }
    for inner in ["items", "additionalProperties"] {
        fields.get_mut(inner).map(close);
    }
}

fn fill_defaults(schema: &Value, value: &mut Value) {
    match value {
        Value::Object(fields) => {
            for (name, inner) in schema["properties"].as_object().into_iter().flatten() {
                if let Some(default) = inner.get("default") {
                    fields.entry(name).or_insert(default.clone());
                }
            }
            for (name, field) in fields {
                fill_defaults(
                    schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]),
                    field,
                );
            }
        }
        Value::Array(items) => {
            items.iter_mut().for_each(|item| fill_defaults(&schema["items"], item))
        }
        _ => {}
    }
}

fn place(error: &jsonschema::ValidationError) -> String {
    format!("spec.settings{}", error.instance_path().as_str().replace('/', "."))
}

impl Schema {
    pub fn new(given: &Map<String, Value>) -> Result<Self, String> {
        let mut text = if given.is_empty() { json!({"properties": {}}) } else { json!(given) };
        close(&mut text);
        let validator = jsonschema::options().should_validate_formats(true).build(&text);
        Ok(Self {
            validator: validator.map_err(|error| format!("{}: {error}", place(&error)))?,
            text,
        })
    }

    /// With their defaults. An error does not quote a value.
    pub fn complete(&self, given: &Map<String, Value>) -> Result<Value, String> {
        let mut settings = json!(given);
        fill_defaults(&self.text, &mut settings);
        self.validator
            .validate(&settings)
            .map_err(|error| format!("{}: {}", place(&error), error.masked_with("it")))?;
        Ok(settings)
    }
}
