//! The objects that `-f` names.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use farside_api::Object;
use farside_manifest::{Document, read_inputs};

/// The error for files that hold no `wanted`.
pub fn not_found_in(paths: &[PathBuf], wanted: &str) -> String {
    let name = |path: &PathBuf| match path.to_str() {
        Some("-") => "standard input".into(),
        _ => path.display().to_string(),
    };
    let names = Vec::from_iter(paths.iter().map(name)).join(", ");
    format!("there is no {wanted} in {names}; add it with -f")
}

/// Each object, with the document that it was read from.
pub fn read_objects(paths: &[PathBuf]) -> Result<Vec<(Object, Document)>> {
    let decode = |document: Document| {
        let object = Object::from_value(document.value.clone());
        Ok((object.with_context(|| document.origin.clone())?, document))
    };
    let documents = read_inputs(paths)?;
    if documents.is_empty() {
        crate::output::warn("the input holds no object; did the command that wrote it fail?");
    }
    documents.into_iter().map(decode).collect()
}

/// Reads and parses a file, and names it in any error.
pub fn read_file<T>(file: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let parsed = std::fs::read(file).map_err(Into::into).and_then(|bytes| parse(&bytes));
    parsed.with_context(|| file.display().to_string())
}

pub fn namespace_or<'a>(object: &'a Object, default: &'a str) -> &'a str {
    if object.namespace().is_empty() { default } else { object.namespace() }
}
