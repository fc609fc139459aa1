//! CEL expressions that users write, with a ceiling on what one may cost.

mod functions;
mod meter;
#[cfg(test)]
mod tests;

use std::sync::{Arc, LazyLock};

use cel::parser::PrattParser;
use cel::{Context, Env, IdedExpr, extensions};
use serde_json::Value;

use crate::meter::Meter;

const MAX_TEXT_BYTES: usize = 8192;
const MAX_DEPTH: u16 = 40;
const STACK_BYTES: usize = 32 << 20;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it is not valid CEL: {0}")]
    Invalid(String),
    #[error("it is longer than 8 KiB, or nested more than 40 deep; make it simpler")]
    TooLarge,
    #[error("it costs too much to evaluate; use fewer nested loops")]
    TooCostly,
    #[error("there is no field {0}; test it with has()")]
    NoSuchField(String),
    #[error("{0}")]
    Failed(String),
}

#[derive(Debug, Clone)]
pub struct Expression(IdedExpr);

static FUNCTIONS: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut functions = Env::stdlib();
    for extension in
        [extensions::strings, extensions::encoders, extensions::lists, extensions::math]
    {
        // It fails only for a name that is declared twice.
        let _ = functions.add_extension(extension);
    }
    Arc::new(functions)
});

impl Expression {
    pub fn compile(text: &str) -> Result<Self, Error> {
        if text.len() > MAX_TEXT_BYTES {
            return Err(Error::TooLarge);
        }
        apart(|| Self::parse(text))
    }

    fn parse(text: &str) -> Result<Self, Error> {
        let parser = PrattParser::new().enable_optional_syntax(true).max_recursion_depth(MAX_DEPTH);
        let mut parsed = parser.parse(text).map_err(|errors| {
            let first = errors.errors.first();
            Error::Invalid(first.map_or_else(String::new, |error| {
                format!("{} at line {}, column {}", error.msg, error.pos.0, error.pos.1)
            }))
        })?;
        meter::instrument(&mut parsed, MAX_DEPTH)?;
        Ok(Self(parsed))
    }

    /// Each field of the map `variables` is a variable.
    pub fn evaluate(&self, variables: &Value) -> Result<Value, Error> {
        apart(|| self.resolve(variables))
    }

    fn resolve(&self, variables: &Value) -> Result<Value, Error> {
        let failed = |error: &dyn std::fmt::Display| Error::Failed(error.to_string());
        let mut context = Context::with_env(FUNCTIONS.clone());
        let meter = Meter::start();
        meter.attach(&mut context).map_err(|error| failed(&error))?;
        functions::attach(&mut context).map_err(|error| failed(&error))?;
        for (name, value) in variables.as_object().into_iter().flatten() {
            context.add_variable_from_value(name, to_cel(value));
        }
        let result = context.resolve(&self.0);
        // `||` passes over an error, so a result proves nothing.
        if meter.is_exhausted() {
            return Err(Error::TooCostly);
        }
        result.map_err(|error| brief(&error))?.json().map_err(|error| failed(&error))
    }

    pub fn evaluate_bool(&self, variables: &Value) -> Result<bool, Error> {
        let result = self.evaluate(variables)?;
        result.as_bool().ok_or_else(|| Error::Failed("it gives neither true nor false".into()))
    }
}

/// The crate recurses with large frames, and may panic, so it gets a thread of its own.
fn apart<T: Send>(work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        let thread = thread.map_err(|error| Error::Failed(error.to_string()))?;
        thread.join().unwrap_or_else(|_| Err(Error::Failed("it cannot be evaluated".into())))
    })
}

/// Most of the crate's errors quote values, which may be a Secret's.
fn brief(error: &cel::ExecutionError) -> Error {
    match error {
        cel::ExecutionError::NoSuchKey(key) => Error::NoSuchField(key.to_string()),
        cel::ExecutionError::UndeclaredReference(name) => {
            Error::Failed(format!("there is no {name}"))
        }
        other => {
            let said = format!("{other:?}");
            Error::Failed(format!(
                "it fails with {}",
                said.split(['(', ' ']).next().unwrap_or_default()
            ))
        }
    }
}

/// Whole numbers become `int`, as in Kubernetes. The crate's own conversion makes them `uint`.
fn to_cel(value: &Value) -> cel::Value {
    match value {
        Value::Null => cel::Value::Null,
        Value::Bool(truth) => (*truth).into(),
        Value::Number(number) => {
            number.as_i64().map_or_else(|| number.as_f64().unwrap_or_default().into(), Into::into)
        }
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().map(to_cel).collect::<Vec<_>>().into(),
        Value::Object(fields) => (fields.iter())
            .map(|(name, field)| (name.clone(), to_cel(field)))
            .collect::<std::collections::HashMap<_, _>>()
            .into(),
    }
}
