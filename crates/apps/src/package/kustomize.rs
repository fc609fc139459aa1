//! The part of kustomize that packages use. It is read here, and not run, because a plan needs no
//! program, and must know which file each value came from.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_manifest::{Tree, clean_path, merge_values, parse_documents};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::files::refuse_placeholders;

const MAX_NESTING: usize = 16;
pub(super) const FILE_NAMES: [&str; 3] =
    ["kustomization.yaml", "kustomization.yml", "Kustomization"];

/// An object, and the file that it came from.
pub(super) struct Built {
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
    pub budget: super::Budget,
}

impl<'a> Builder<'a> {
    fn file(&mut self, path: &str) -> Result<&'a [u8]> {
        let content = self
            .files
            .get(path)
            .with_context(|| format!("{path} is missing; add it, or stop listing it"))?;
        self.budget.spend(content.len())?;
        refuse_placeholders(path, content).context(path.to_owned())?;
        Ok(content)
    }

    pub fn build(&mut self, folder: &str, depth: usize) -> Result<Vec<Built>> {
        let mut paths = FILE_NAMES.iter().map(|name| format!("{folder}/{name}"));
        let path = paths.find(|path| self.files.get(path).is_some());
        let path =
            path.with_context(|| format!("{folder}/kustomization.yaml is missing; add it"))?;
        let own = self.kustomization(&path).context(path.clone())?;
        let inside = |entry: &str| {
            clean_path(folder, entry)
                .filter(|_| !entry.contains("://"))
                .with_context(|| format!("{path}: {entry} leaves the package"))
        };
        let mut built = Vec::new();
        for entry in own.bases.iter().chain(&own.resources) {
            let entry = inside(entry)?;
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
                built.push(Built { origin: entry.clone(), object });
            }
        }
        for (kind, generators) in
            [("Secret", &own.secret_generator), ("ConfigMap", &own.config_map_generator)]
        {
            for generator in generators {
                let (mut data, mut origin) = (json!({}), path.clone());
                let encode = |content: &[u8]| match kind {
                    "Secret" => BASE64_STANDARD.encode(content),
                    _ => String::from_utf8_lossy(content).into(),
                };
                for entry in &generator.files {
                    let (key, file) = entry
                        .split_once('=')
                        .unwrap_or((entry.rsplit('/').next().unwrap_or(entry), entry));
                    origin = inside(file)?;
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
                built.push(Built { origin, object });
            }
        }
        self.budget.spend(
            built.len()
                * json!([own.common_labels, own.common_annotations, own.namespace])
                    .to_string()
                    .len(),
        )?;
        built.iter_mut().for_each(|built| own.mark(&mut built.object));
        Ok(built)
    }

    fn kustomization(&self, path: &str) -> Result<Kustomization> {
        let content = self.files.get(path).unwrap_or_default();
        refuse_placeholders(path, content)?;
        let mut fields = super::values_of(farside_manifest::parse_document(content)?)?;
        farside_cluster::drop_nulls(&mut fields);
        let own = Kustomization::deserialize(&fields).map_err(|error| anyhow!("{error}"))?;
        // No name gets a hash, so generatorOptions has nothing to turn off.
        let is_idle = |key: &&String| {
            ["apiVersion", "kind", "metadata", "generatorOptions"].contains(&key.as_str())
        };
        if let Some(other) = own.others.keys().find(|key| !is_idle(key)) {
            bail!(
                "{other} is not supported in a package; make that change in the files themselves"
            );
        }
        Ok(own)
    }
}

impl Kustomization {
    /// As in kustomize, the outermost namespace wins.
    fn mark(&self, object: &mut Value) {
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
