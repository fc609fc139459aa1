//! A Product's CEL expressions.

use farside_api::{Result, permanent};
use farside_expression::Expression;
use serde_json::Value;

/// An expression whose errors start with its field path in the Product.
#[derive(Clone)]
pub(crate) struct Cel {
    pub path: String,
    pub uses_facts: bool,
    expression: Expression,
}

impl Cel {
    pub fn compile(path: String, text: &str) -> Result<Self> {
        let expression =
            Expression::compile(text).map_err(|error| permanent!("{path}: {error}"))?;
        Ok(Self { path, expression, uses_facts: text.contains("facts") })
    }

    pub fn compile_optional(path: String, text: &Option<String>) -> Result<Option<Self>> {
        text.as_ref().map(|text| Self::compile(path, text)).transpose()
    }

    pub fn evaluate(&self, variables: &Value) -> Result<Value> {
        self.expression.evaluate(variables).map_err(|error| permanent!("{}: {error}", self.path))
    }

    pub fn evaluate_bool(&self, variables: &Value) -> Result<bool> {
        self.expression.evaluate_bool(variables).map_err(|e| permanent!("{}: {e}", self.path))
    }
}
