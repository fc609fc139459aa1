//! Keeps kustomize inside a tenant's source.
//!
//! Real overlays load files from above their own folder, so kustomize's own restriction is too
//! tight, and without it any file of the hub is in reach. So every path is checked here first, a
//! field that is not known to be harmless is refused, and kustomize reads the very
//! kustomizations that were checked, written out again.

use std::collections::BTreeSet;

use farside_manifest::to_flow_yaml;
use farside_manifest::{Tree, clean_path, objects_in, parse_document, parse_rendered};
use serde_json::{Value, json};

const NAMES: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
const MAX_DEPTH: usize = 64;

const HARMLESS: &[&str] = &[
    "apiVersion",
    "kind",
    "metadata",
    "namespace",
    "namePrefix",
    "nameSuffix",
    "labels",
    "commonLabels",
    "commonAnnotations",
    "images",
    "imageTags",
    "replicas",
    "vars",
    "generatorOptions",
    "buildMetadata",
    "sortOptions",
];
/// Fields that list files or folders.
const LISTS: &[&str] = &["resources", "bases", "components", "crds", "configurations"];
const PLUGINS: &[&str] = &["generators", "transformers", "validators"];
/// Fields whose entries name files under these keys.
const ENTRIES: &[&str] = &[
    "patches",
    "patchesJson6902",
    "replacements",
    "openapi",
    "configMapGenerator",
    "secretGenerator",
];
const FILE_KEYS: &[&str] = &["path", "files", "envs", "env"];

/// The values of kustomize's `--load-restrictor`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Restrictor {
    LoadRestrictionsNone,
    /// A plugin's settings name files too, and patches can change them after any check.
    LoadRestrictionsRootOnly,
}

pub(super) struct Confined {
    pub files: Tree,
    /// `None` if there is nothing to build.
    pub needs: Option<Restrictor>,
    /// The files that kustomize reads for their content, which must be decrypted before it runs.
    pub inputs: BTreeSet<String>,
}

/// `additions` go into the kustomization of `folder`: a list is added to, and anything else is set.
pub(super) fn confine(source: &Tree, folder: &str, additions: &Value) -> Result<Confined, String> {
    let mut walk = Walk {
        source,
        files: Tree::default(),
        visited: BTreeSet::new(),
        inputs: BTreeSet::new(),
        has_plugins: false,
    };
    let (path, mut kustomization) = match kustomization_in(source, folder) {
        Some(path) => (path.clone(), walk.parse(&path)?),
        None => match generate(source, folder) {
            resources if resources.is_empty() && additions["components"].is_null() => {
                return Ok(Confined { files: walk.files, needs: None, inputs: walk.inputs });
            }
            resources => (join(folder, NAMES[0]), json!({"resources": resources})),
        },
    };
    for (field, added) in additions.as_object().into_iter().flatten() {
        match (&mut kustomization[field], added) {
            (Value::Array(own), Value::Array(added)) if field == "images" => {
                added.iter().for_each(|image| merge_image(own, image));
            }
            (Value::Array(own), Value::Array(added)) => own.extend(added.iter().cloned()),
            (own, added) => *own = added.clone(),
        }
    }
    walk.visited.insert(folder.into());
    walk.admit(folder, &path, &kustomization, 0)?;
    if !walk.has_plugins {
        return Ok(Confined {
            files: walk.files,
            needs: Some(Restrictor::LoadRestrictionsNone),
            inputs: walk.inputs,
        });
    }
    for (path, content) in source.under("") {
        if walk.files.get(path).is_none() && !NAMES.contains(&file_name(path)) {
            walk.files.insert(path, content).map_err(|e| e.to_string())?;
        }
    }
    Ok(Confined {
        files: walk.files,
        needs: Some(Restrictor::LoadRestrictionsRootOnly),
        inputs: walk.inputs,
    })
}

/// A second entry for one image would not match it once the first has renamed it.
fn merge_image(images: &mut Vec<Value>, added: &Value) {
    let same = images.iter_mut().find(|image| image["name"] == added["name"]);
    let Some(image) = same.and_then(Value::as_object_mut) else {
        return images.push(added.clone());
    };
    let given = |field| added[field].as_str().filter(|text| !text.is_empty());
    // A digest would win over a new tag.
    if given("newTag").or(given("digest")).is_some() {
        image.retain(|field, _| field != "newTag" && field != "digest");
    }
    for field in ["newName", "newTag", "digest"] {
        image.extend(given(field).map(|text| (field.to_owned(), text.into())));
    }
}

fn join(folder: &str, name: &str) -> String {
    format!("{folder}/{name}").trim_start_matches('/').into()
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn is_yaml(path: &str) -> bool {
    path.ends_with(".yaml") || path.ends_with(".yml")
}

fn kustomization_in(source: &Tree, folder: &str) -> Option<String> {
    NAMES.iter().map(|name| join(folder, name)).find(|path| source.get(path).is_some())
}

/// Tools keep their settings in hidden YAML files. One that does not parse may be a manifest.
fn is_hidden_setting(path: &str, content: &[u8]) -> bool {
    let is_manifest =
        |document: &Value| !document["kind"].is_null() || !document["apiVersion"].is_null();
    path.split('/').any(|part| part.starts_with('.'))
        && is_yaml(path)
        && parse_rendered(content).is_ok_and(|documents| !documents.iter().any(is_manifest))
        && !NAMES.contains(&file_name(path))
}

/// Every manifest below a folder; a folder with a kustomization counts as one.
fn generate(source: &Tree, folder: &str) -> BTreeSet<String> {
    let relative = source
        .under(folder)
        .map(|(path, content)| (path[folder.len()..].trim_start_matches('/'), content));
    relative
        .filter(|(path, content)| !is_hidden_setting(path, content))
        .filter_map(|(path, _)| {
            let mut above = path.match_indices('/').map(|(end, _)| &path[..end]);
            let own = above.find(|inner| kustomization_in(source, &join(folder, inner)).is_some());
            own.or(is_yaml(path).then_some(path)).map(|resource| format!("./{resource}"))
        })
        .collect()
}

struct Walk<'a> {
    source: &'a Tree,
    files: Tree,
    visited: BTreeSet<String>,
    inputs: BTreeSet<String>,
    has_plugins: bool,
}

/// The strings of a field that holds one or a list.
fn texts(value: &Value) -> impl Iterator<Item = &str> {
    one_or_many(value).iter().filter_map(Value::as_str).filter(|text| !text.is_empty())
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// A manifest that stands where a path may. kustomize tries it as a path if it does not parse,
/// so it must lead nowhere as one.
fn is_inline(text: &str) -> bool {
    text.contains(['\n', '{'])
        && clean_path("", text).is_some()
        && !text.to_lowercase().starts_with("http")
}

impl Walk<'_> {
    fn parse(&self, path: &str) -> Result<Value, String> {
        match parse_document(self.source.get(path).unwrap_or_default()) {
            Ok(kustomization) if kustomization.is_object() => Ok(kustomization),
            Ok(_) => {
                Err(format!("{path}: a kustomization must be a map, with a list of resources"))
            }
            Err(error) => Err(format!("{path}: {error}")),
        }
    }

    fn admit(
        &mut self,
        folder: &str,
        path: &str,
        kustomization: &Value,
        depth: usize,
    ) -> Result<(), String> {
        self.files.insert(path, to_flow_yaml(kustomization)).map_err(|e| e.to_string())?;
        for (field, value) in kustomization.as_object().into_iter().flatten() {
            let field = field.as_str();
            let mut named = Vec::new();
            if LISTS.contains(&field) {
                named.extend(texts(value));
            } else if PLUGINS.contains(&field) || field == "patchesStrategicMerge" {
                self.has_plugins |= PLUGINS.contains(&field) && texts(value).next().is_some();
                named.extend(texts(value).filter(|text| !is_inline(text)));
            } else if ENTRIES.contains(&field) {
                for (key, value) in one_or_many(value).iter().filter_map(Value::as_object).flatten()
                {
                    // Go matches keys whatever their case, in any alphabet.
                    let key = key.to_uppercase().to_lowercase();
                    let file = |text| {
                        if key == "files" {
                            str::split_once(text, '=').map_or(text, |(_, file)| file)
                        } else {
                            text
                        }
                    };
                    named.extend(texts(value).filter(|_| FILE_KEYS.contains(&&*key)).map(file));
                }
            } else if !HARMLESS.contains(&field) {
                return Err(format!(
                    "{path}: the field {field} is not supported; check the spelling, or remove it"
                ));
            }
            for target in named {
                self.follow(folder, path, field, target, depth)?;
            }
        }
        Ok(())
    }

    fn follow(
        &mut self,
        folder: &str,
        from: &str,
        field: &str,
        target: &str,
        depth: usize,
    ) -> Result<(), String> {
        let refuse = |why: &str| Err(format!("{from}: {field} names {target:?}, which {why}"));
        if target.contains("://")
            || ["http:", "https:", "git@", "github.com"]
                .iter()
                .any(|start| target.to_lowercase().starts_with(start))
        {
            // Its address may hold a token.
            return Err(format!(
                "{from}: {field} names a remote address; copy its files into the source, or give it a source of its own"
            ));
        }
        let Some(path) = clean_path(folder, target) else { return refuse("is outside the source") };
        if let Some(content) = self.source.get(&path) {
            if NAMES.contains(&file_name(&path)) {
                return refuse("is a kustomization; name its folder");
            }
            if field == "resources" {
                objects_in(&path, content).map_err(|e| e.to_string())?;
            } else if is_yaml(&path) && !field.ends_with("Generator") {
                parse_rendered(content).map_err(|e| format!("{path}: {e}"))?;
            }
            if matches!(field, "secretGenerator" | "patches") {
                self.inputs.insert(path.clone());
            }
            return self.files.insert(&path, content).map_err(|e| e.to_string());
        }
        match kustomization_in(self.source, &path) {
            None if self.source.is_folder(&path) => refuse("has no kustomization.yaml"),
            None => refuse("does not exist; links are not followed"),
            Some(_) if depth >= MAX_DEPTH => refuse("is nested too deeply"),
            Some(inner) if self.visited.insert(path.clone()) => {
                self.admit(&path, &inner, &self.parse(&inner)?, depth + 1)
            }
            Some(_) => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MAP: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}";

    fn confined(kustomization: Option<Value>) -> Result<Confined, String> {
        let mut source = Tree::default();
        for path in [
            "app/a.yaml",
            "app/deep/b.yml",
            "app/own/c.yaml",
            "app/.hidden/d.yaml",
            "base/e.yaml",
            "app/notes.md",
        ] {
            source.insert(path, MAP).unwrap();
        }
        source.insert("app/own/kustomization.yaml", "resources: [c.yaml]").unwrap();
        source.insert("app/.lint.yaml", "rules: {}").unwrap();
        source.insert("base/broken.yaml", "a: [").unwrap();
        source.insert("rogue/kustomization.yaml", "crds: [/etc/passwd]").unwrap();
        if let Some(kustomization) = kustomization {
            source.insert("app/kustomization.yaml", kustomization.to_string()).unwrap();
        }
        confine(&source, "app", &json!({"namespace": "edge"}))
    }

    #[test]
    fn a_folder_with_no_kustomization_gets_one() {
        let files = confined(None).unwrap().files;
        let generated: Value =
            serde_json::from_slice(files.get("app/kustomization.yaml").unwrap()).unwrap();
        assert_eq!(
            generated,
            json!({"namespace": "edge", "resources": ["./.hidden/d.yaml", "./a.yaml", "./deep/b.yml", "./own"]})
        );
        assert_eq!(files.get("base/e.yaml"), None);
    }

    #[test]
    fn an_image_of_the_spec_is_merged_into_the_kustomizations_own() {
        let own = json!({"name": "a", "newName": "b", "digest": "sha256:1"});
        for (added, expected) in [
            (
                json!({"name": "a", "newTag": "2"}),
                json!([{"name": "a", "newName": "b", "newTag": "2"}]),
            ),
            (
                json!({"name": "a", "newName": "c"}),
                json!([{"name": "a", "newName": "c", "digest": "sha256:1"}]),
            ),
            (json!({"name": "b", "newTag": "2"}), json!([own, {"name": "b", "newTag": "2"}])),
        ] {
            let mut images = vec![own.clone()];
            merge_image(&mut images, &added);
            assert_eq!(json!(images), expected);
        }
    }

    #[test]
    fn files_above_the_overlay_load_unless_plugins_run() {
        let needs = |kustomization| confined(Some(kustomization)).unwrap().needs.unwrap();
        let inline = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}";
        assert_eq!(
            needs(json!({"resources": ["../base/e.yaml"], "patchesStrategicMerge": [inline]})),
            Restrictor::LoadRestrictionsNone
        );
        assert_eq!(
            needs(json!({"transformers": ["a.yaml"]})),
            Restrictor::LoadRestrictionsRootOnly
        );
    }

    #[test]
    fn every_way_out_is_refused() {
        for (kustomization, says) in [
            (json!({"resources": ["../../x.yaml"]}), "outside the source"),
            (json!({"resources": ["https://example.org/x.yaml"]}), "remote address"),
            (json!({"resources": ["../rogue"]}), "rogue/kustomization.yaml: crds"),
            (json!({"resources": ["../base/broken.yaml"]}), "base/broken.yaml: malformed YAML"),
            (json!({"Resources": ["/etc/passwd"]}), "not supported"),
            (json!({"helmCharts": [{"name": "a"}]}), "not supported"),
            (json!({"secretGenerator": [{"files": ["key=/etc/passwd"]}]}), "outside the source"),
            (
                json!({"configMapGenerator": [{"ENVſ": ["/proc/self/environ"]}]}),
                "outside the source",
            ),
            (json!({"openapi": {"path": "/etc/passwd"}}), "outside the source"),
            (json!({"patchesStrategicMerge": ["a\n/../../../etc/passwd"]}), "outside the source"),
        ] {
            let error = confined(Some(kustomization.clone())).err().unwrap();
            assert!(error.contains(says), "{kustomization}: {error}");
        }
    }

    proptest! {
        #[test]
        fn an_admitted_path_is_a_file_of_the_source(target in r"/?((\.\.|\.|app|base|x)/){0,5}(a|e)\.yaml") {
            if let Ok(Confined { files, .. }) = confined(Some(json!({"patches": [{"path": target}]}))) {
                prop_assert_eq!(files.get(&clean_path("app", &target).unwrap()), Some(MAP.as_bytes()));
            }
        }
    }
}
