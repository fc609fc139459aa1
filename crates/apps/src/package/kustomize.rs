//! The part of kustomize that packages use. It is read here, and not run, because a plan needs no
//! program, and must know which file each value came from.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_manifest::{Tree, clean_path, merge_values, parse_documents};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::placeholders::reject_placeholders;

const MAX_NESTING: usize = 16;
pub(super) const FILE_NAMES: [&str; 3] =
    ["kustomization.yaml", "kustomization.yml", "Kustomization"];

/// An object, and the file that it came from.
pub(super) struct BuiltObject {
    pub origin: String,
    pub object: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Kustomization {
    namespace: Option<String>,
    resources: Vec<String>,
    bases: Vec<String>,
    secret_generator: Vec<Generator>,
    config_map_generator: Vec<Generator>,
    common_labels: BTreeMap<String, String>,
    common_annotations: BTreeMap<String, String>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Generator {
    name: String,
    namespace: Option<String>,
    #[serde(default)]
    files: Vec<String>,
    #[serde(default)]
    literals: Vec<String>,
    #[serde(rename = "type")]
    type_: Option<String>,
    #[serde(rename = "options")]
    _options: Option<IgnoredAny>,
}

pub(super) struct Builder<'a> {
    pub files: &'a Tree,
    /// The files and folders that were read.
    pub read: BTreeSet<String>,
    pub budget: super::SizeBudget,
}

impl<'a> Builder<'a> {
    fn file(&mut self, path: &str) -> Result<&'a [u8]> {
        let missing = || format!("{path} is missing; add it, or stop listing it");
        let content = self.files.get(path).with_context(missing)?;
        self.budget.spend(content.len())?;
        reject_placeholders(path, content).context(path.to_owned())?;
        Ok(content)
    }

    pub fn build(&mut self, folder: &str, depth: usize) -> Result<Vec<BuiltObject>> {
        let mut paths = FILE_NAMES.iter().map(|name| format!("{folder}/{name}"));
        let path = paths.find(|path| self.files.get(path).is_some());
        let path =
            path.with_context(|| format!("{folder}/kustomization.yaml is missing; add it"))?;
        let kustomization = self.kustomization(&path).context(path.clone())?;
        let resolve = |entry: &str| {
            clean_path(folder, entry)
                .filter(|_| !entry.contains("://"))
                .with_context(|| format!("{path}: {entry} leaves the package"))
        };
        let mut built = Vec::new();
        for entry in kustomization.bases.iter().chain(&kustomization.resources) {
            let entry = resolve(entry)?;
            ensure!(
                self.read.insert(entry.clone()) && depth < MAX_NESTING,
                "{path}: {entry} is listed twice, or leads in a circle"
            );
            if self.files.is_folder(&entry) {
                built.extend(self.build(&entry, depth + 1)?);
                continue;
            }
            for object in parse_documents(self.file(&entry)?).context(entry.clone())? {
                self.budget.spend(object.to_string().len())?;
                let is_object =
                    object["kind"].is_string() && object["metadata"]["name"].is_string();
                ensure!(is_object, "{entry}: each document needs a kind and a metadata.name");
                built.push(BuiltObject { origin: entry.clone(), object });
            }
        }
        for (kind, generators) in [
            ("Secret", &kustomization.secret_generator),
            ("ConfigMap", &kustomization.config_map_generator),
        ] {
            for generator in generators {
                let mut data = json!({});
                let mut origin = path.clone();
                let encode = |content: &[u8]| match kind {
                    "Secret" => BASE64_STANDARD.encode(content),
                    _ => String::from_utf8_lossy(content).into(),
                };
                for entry in &generator.files {
                    let file_name = entry.rsplit('/').next().unwrap_or(entry);
                    let (key, file) = entry.split_once('=').unwrap_or((file_name, entry));
                    origin = resolve(file)?;
                    data[key] = encode(self.file(&origin)?).into();
                }
                for entry in &generator.literals {
                    let (key, text) = entry
                        .split_once('=')
                        .with_context(|| format!("{path}: write each literal as KEY=VALUE"))?;
                    data[key] = encode(text.as_bytes()).into();
                }
                let metadata = json!({"name": generator.name, "namespace": generator.namespace});
                let mut object = json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, "data": data, "type": generator.type_});
                farside_cluster::drop_nulls(&mut object);
                built.push(BuiltObject { origin, object });
            }
        }
        let Kustomization { common_labels, common_annotations, namespace, .. } = &kustomization;
        let added_bytes = json!([common_labels, common_annotations, namespace]).to_string().len();
        self.budget.spend(built.len() * added_bytes)?;
        built.iter_mut().for_each(|built| kustomization.apply_to(&mut built.object));
        Ok(built)
    }

    fn kustomization(&self, path: &str) -> Result<Kustomization> {
        let content = self.files.get(path).unwrap_or_default();
        reject_placeholders(path, content)?;
        let mut fields = super::into_values(farside_manifest::parse_document(content)?)?;
        farside_cluster::drop_nulls(&mut fields);
        let kustomization =
            Kustomization::deserialize(&fields).map_err(|error| anyhow!("{error}"))?;
        // No name gets a hash, so generatorOptions has nothing to turn off.
        let is_ignored = |key: &&String| {
            ["apiVersion", "kind", "metadata", "generatorOptions"].contains(&key.as_str())
        };
        if let Some(other) = kustomization.others.keys().find(|key| !is_ignored(key)) {
            bail!(
                "{other} is not supported in a package; make that change in the files themselves"
            );
        }
        Ok(kustomization)
    }
}

impl Kustomization {
    /// As in kustomize, the outermost namespace wins.
    fn apply_to(&self, object: &mut Value) {
        let field = if object["kind"] == "Namespace" { "name" } else { "namespace" };
        let metadata = &mut object["metadata"];
        if let Some(namespace) = &self.namespace {
            metadata[field] = namespace.as_str().into();
        }
        for (field, common) in
            [("labels", &self.common_labels), ("annotations", &self.common_annotations)]
        {
            if !common.is_empty() {
                merge_values(&mut metadata[field], json!(common));
            }
        }
    }
}
