//! The `-f` of the offline commands: files, folders and standard input.

use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::{YamlError, parse_documents};

const MAX_INPUT_BYTES: u64 = 256 << 20;

/// One Kubernetes object, and where it was read.
#[derive(Debug)]
pub struct Document {
    pub origin: String,
    pub value: Value,
}

#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error("cannot read {0}: {1}")]
    Read(String, std::io::Error),
    #[error("{0}: {1}")]
    Yaml(String, YamlError),
    #[error("{0}: not a Kubernetes object; it needs an apiVersion and a kind")]
    NotAnObject(String),
    #[error("{0}: the folder holds no .yaml, .yml or .json file")]
    EmptyFolder(String),
    #[error("{0}: larger than 256 MiB; split it into several files")]
    TooLarge(String),
}

/// The objects in `paths`, in order. A folder gives its manifests by name; `-` is standard input.
pub fn read_inputs(paths: &[PathBuf]) -> Result<Vec<Document>, InputError> {
    let mut documents = Vec::new();
    for path in paths {
        if path.as_os_str() == "-" {
            documents.extend(read_one("standard input", Ok(std::io::stdin()))?);
            continue;
        }
        let files = if path.is_dir() { manifests_under(path)? } else { vec![path.clone()] };
        if files.is_empty() {
            return Err(InputError::EmptyFolder(path.display().to_string()));
        }
        for file in files {
            documents.extend(read_one(&file.display().to_string(), std::fs::File::open(&file))?);
        }
    }
    Ok(documents)
}

/// The objects of one text, with lists and arrays opened.
pub fn objects_in(name: &str, bytes: &[u8]) -> Result<Vec<Document>, InputError> {
    let values = parse_documents(bytes).map_err(|e| InputError::Yaml(name.into(), e))?;
    let mut documents = Vec::new();
    for (index, value) in values.into_iter().enumerate() {
        flatten(format!("{name}, document {}", index + 1), value, &mut documents)?;
    }
    Ok(documents)
}

fn flatten(origin: String, mut value: Value, into: &mut Vec<Document>) -> Result<(), InputError> {
    let kind = value["kind"].as_str().unwrap_or_default();
    if kind == "List" || (kind.ends_with("List") && value["items"].is_array()) {
        value = match value["items"].take() {
            Value::Null => Value::Array(Vec::new()),
            items => items,
        };
    }
    if let Value::Array(items) = value {
        for (index, item) in items.into_iter().enumerate() {
            flatten(format!("{origin}, item {}", index + 1), item, into)?;
        }
        return Ok(());
    }
    let has = |field: &str| value[field].as_str().is_some_and(|text| !text.is_empty());
    if !has("apiVersion") || !has("kind") {
        return Err(InputError::NotAnObject(origin));
    }
    into.push(Document { origin, value });
    Ok(())
}

fn read_one(name: &str, source: std::io::Result<impl Read>) -> Result<Vec<Document>, InputError> {
    let mut bytes = Vec::new();
    let length = source
        .and_then(|source| source.take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|e| InputError::Read(name.into(), e))?;
    if length as u64 > MAX_INPUT_BYTES {
        return Err(InputError::TooLarge(name.into()));
    }
    objects_in(name, &bytes)
}

fn manifests_under(folder: &Path) -> Result<Vec<PathBuf>, InputError> {
    let mut entries = std::fs::read_dir(folder)
        .and_then(|entries| entries.map(|e| e.map(|e| e.path())).collect::<Result<Vec<_>, _>>())
        .map_err(|e| InputError::Read(folder.display().to_string(), e))?;
    entries.sort();
    let mut files = Vec::new();
    for path in entries {
        if path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".")) {
            continue;
        }
        // Links to folders are not followed, so a loop of them ends.
        if path.is_dir() && !path.is_symlink() {
            files.extend(manifests_under(&path)?);
        } else if path.extension().is_some_and(|e| e == "yaml" || e == "yml" || e == "json") {
            files.push(path);
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn opens_lists_and_arrays_in_order() {
        let text = "apiVersion: v1\nkind: A\n---\nkind: List\nitems: [{apiVersion: v1, kind: B}]\n\
                    ---\n[{\"apiVersion\": \"v1\", \"kind\": \"C\"}]\n---\nkind: List";
        let documents = objects_in("f", text.as_bytes()).unwrap();
        let kinds: Vec<_> = documents.iter().map(|d| d.value["kind"].clone()).collect();
        assert_eq!(kinds, ["A", "B", "C"]);
    }

    #[test]
    fn names_the_document_that_is_no_object() {
        let error = objects_in("f.yaml", b"apiVersion: v1\nkind: A\n---\njust words").unwrap_err();
        assert!(error.to_string().starts_with("f.yaml, document 2: not a Kubernetes object"));
    }

    #[test]
    fn a_folder_gives_its_manifests_by_name() {
        let folder = tempfile::tempdir().unwrap();
        for (name, kind) in [("b.yml", "B"), ("a.json", "A"), ("notes.txt", "N"), (".c.yaml", "C")]
        {
            let text = format!(r#"{{"apiVersion": "v1", "kind": "{kind}"}}"#);
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let documents = read_inputs(&[folder.path().into()]).unwrap();
        let kinds: Vec<_> = documents.iter().map(|d| d.value["kind"].clone()).collect();
        assert_eq!(kinds, ["A", "B"]);
    }
}
