//! An instance's settings, against the Product's schema.

use farside_api::{Result, permanent};
use serde_json::{Map, Value, json};

pub(super) struct SettingsSchema {
    schema: Value,
    validator: jsonschema::Validator,
}

/// A misspelt setting would otherwise be accepted and ignored.
fn forbid_unknown(schema: &mut Value) {
    let Value::Object(fields) = schema else { return };
    if let Some(Value::Object(properties)) = fields.get_mut("properties") {
        properties.values_mut().for_each(forbid_unknown);
        fields.entry("additionalProperties").or_insert(false.into());
    }
    for inner in ["items", "additionalProperties"] {
        fields.get_mut(inner).map(forbid_unknown);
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
                let inner = schema["properties"].get(name);
                fill_defaults(inner.unwrap_or(&schema["additionalProperties"]), field);
            }
        }
        Value::Array(items) => {
            items.iter_mut().for_each(|item| fill_defaults(&schema["items"], item))
        }
        _ => {}
    }
}

fn field_path(error: &jsonschema::ValidationError) -> String {
    format!("spec.settings{}", error.instance_path().as_str().replace('/', "."))
}

impl SettingsSchema {
    pub fn new(given: &Map<String, Value>) -> Result<Self> {
        let mut schema = if given.is_empty() { json!({"properties": {}}) } else { json!(given) };
        forbid_unknown(&mut schema);
        let validator = jsonschema::options().should_validate_formats(true).build(&schema);
        let validator = validator.map_err(|error| permanent!("{}: {error}", field_path(&error)))?;
        Ok(Self { schema, validator })
    }

    /// Returns the settings with their defaults. An error does not quote a value.
    pub fn default_and_validate(&self, given: &Map<String, Value>) -> Result<Value> {
        let mut settings = json!(given);
        fill_defaults(&self.schema, &mut settings);
        self.validator
            .validate(&settings)
            .map_err(|error| permanent!("{}: {}", field_path(&error), error.masked_with("it")))?;
        Ok(settings)
    }
}
