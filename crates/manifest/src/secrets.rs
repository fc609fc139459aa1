//! Keeping what came from a Secret out of messages. Helm, kustomize and the API server all quote
//! the values that they find fault with.

use serde_json::Value;

/// Hiding shorter texts, such as `1` or `on`, would garble every message.
const SHORTEST: usize = 4;

/// Longest first, so that one which holds another is hidden whole.
#[derive(Default, Clone)]
pub struct Redactor(Vec<String>);

impl Redactor {
    /// Line by line, as a message may wrap or escape a text of several.
    pub fn add_secret(&mut self, value: &Value) {
        match value {
            Value::String(text) => {
                for line in text.lines().map(str::trim).filter(|line| line.len() >= SHORTEST) {
                    let place = self.0.partition_point(|other| other.len() > line.len());
                    self.0.insert(place, line.into());
                }
            }
            Value::Number(number) => self.add_secret(&number.to_string().into()),
            Value::Array(items) => items.iter().for_each(|item| self.add_secret(item)),
            Value::Object(fields) => fields.values().for_each(|field| self.add_secret(field)),
            Value::Null | Value::Bool(_) => {}
        }
    }

    pub fn redact(&self, message: &str) -> String {
        self.0.iter().fold(message.into(), |message, secret| message.replace(secret, "***"))
    }
}
