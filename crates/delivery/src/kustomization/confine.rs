//! Keeps kustomize inside a tenant's source.
//!
//! Real overlays load files from above their own folder, so kustomize's own restriction is too
//! tight, and without it any file of the hub is in reach. So every path is checked here first, a
//! field that is not known to be harmless is refused, and kustomize reads the very
//! kustomizations that were checked, written out again.

use std::collections::{BTreeMap, BTreeSet};

use farside_api::{Error, Result, permanent};
use farside_fetch::RemoteBase;
use farside_manifest::{
    Tree, clean_path, objects_in, parse_document, parse_rendered, to_flow_yaml,
};
use serde_json::{Value, json};

use super::remote_bases::{RemoteBases, copy_name, repository_of};

const KUSTOMIZATION_FILES: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
const MAX_DEPTH: usize = 64;

const HARMLESS_FIELDS: &[&str] = &[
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
const PATH_LIST_FIELDS: &[&str] = &["resources", "bases", "components", "crds", "configurations"];
const PLUGIN_FIELDS: &[&str] = &["generators", "transformers", "validators"];
/// Fields whose entries name files under these keys.
const ENTRY_FIELDS: &[&str] = &[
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

#[derive(Default)]
pub(super) struct Confined {
    pub files: Tree,
    /// `None` if there is nothing to build.
    pub restrictor: Option<Restrictor>,
    /// The files that kustomize reads for their content, which must be decrypted before it runs.
    /// Each has the name that decides its format: its key in a Secret, or else its own.
    pub inputs: BTreeMap<String, String>,
    /// The remote bases that must be fetched first, each by its place in the source.
    pub missing: BTreeMap<String, RemoteBase>,
}

/// `additions` go into the kustomization of `folder`: a list is added to, and anything else is set.
pub(super) fn confine(
    source: &Tree,
    remote_bases: &RemoteBases,
    folder: &str,
    additions: &Value,
) -> Result<Confined> {
    let mut walk = Walk {
        source,
        remote_bases,
        confined: Confined::default(),
        visited: [folder.into()].into(),
    };
    let (path, mut kustomization) = match kustomization_in(source, folder) {
        Some(path) => (path.clone(), as_flux_reads(walk.parse(&path)?)),
        None => {
            let resources = default_resources(source, folder);
            if resources.is_empty() && additions["components"].is_null() {
                return Ok(Confined::default());
            }
            (join(folder, KUSTOMIZATION_FILES[0]), json!({"resources": resources}))
        }
    };
    for (field, added) in additions.as_object().into_iter().flatten() {
        match (&mut kustomization[field], added) {
            (Value::Array(existing), Value::Array(added)) if field == "images" => {
                added.iter().for_each(|image| merge_image(existing, image));
            }
            (Value::Array(existing), Value::Array(added)) => existing.extend(added.iter().cloned()),
            (existing, added) => *existing = added.clone(),
        }
    }
    walk.visit(&path, &kustomization, 0)?;
    let mut confined = walk.confined;
    let restrictor = confined.restrictor.get_or_insert(Restrictor::LoadRestrictionsNone);
    if *restrictor == Restrictor::LoadRestrictionsRootOnly {
        for (path, content) in source.under("") {
            if confined.files.get(path).is_none() && !is_kustomization(path) {
                confined.files.insert(path, content).map_err(Error::permanent)?;
            }
        }
    }
    Ok(confined)
}

/// Flux decodes the top kustomization leniently, and writes it out again for kustomize.
fn as_flux_reads(mut kustomization: Value) -> Value {
    let lists = [
        HARMLESS_FIELDS,
        PATH_LIST_FIELDS,
        PLUGIN_FIELDS,
        ENTRY_FIELDS,
        &["patchesStrategicMerge"],
    ];
    let is_known = |field: &str| {
        field.starts_with("helm")
            || lists.concat().iter().any(|known| known.eq_ignore_ascii_case(field))
    };
    if let Some(fields) = kustomization.as_object_mut() {
        fields.retain(|field, _| is_known(field));
        // kustomize refuses a file with nothing in it, which here means to prune everything.
        fields.entry("generatorOptions").or_insert(json!({}));
    }
    let images = kustomization.get_mut("images").and_then(Value::as_array_mut);
    for tag in images.into_iter().flatten().filter_map(|image| image.get_mut("newTag")) {
        if tag.is_number() {
            *tag = tag.to_string().into();
        }
    }
    kustomization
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

fn is_kustomization(path: &str) -> bool {
    KUSTOMIZATION_FILES.contains(&path.rsplit('/').next().unwrap_or(path))
}

fn is_yaml(path: &str) -> bool {
    path.ends_with(".yaml") || path.ends_with(".yml")
}

fn kustomization_in(source: &Tree, folder: &str) -> Option<String> {
    let mut paths = KUSTOMIZATION_FILES.iter().map(|name| join(folder, name));
    paths.find(|path| source.get(path).is_some())
}

/// Tools keep their settings in hidden YAML files. One that does not parse may be a manifest.
fn is_hidden_setting(path: &str, content: &[u8]) -> bool {
    let is_manifest =
        |document: &Value| !document["kind"].is_null() || !document["apiVersion"].is_null();
    path.split('/').any(|part| part.starts_with('.'))
        && is_yaml(path)
        && parse_rendered(content).is_ok_and(|documents| !documents.iter().any(is_manifest))
        && !is_kustomization(path)
}

/// Every manifest below a folder; a folder with a kustomization counts as one.
fn default_resources(source: &Tree, folder: &str) -> BTreeSet<String> {
    source
        .under(folder)
        .map(|(path, content)| (path[folder.len()..].trim_start_matches('/'), content))
        .filter(|(path, content)| !is_hidden_setting(path, content))
        .filter_map(|(path, _)| {
            let mut above = path.match_indices('/').map(|(end, _)| &path[..end]);
            let existing =
                above.find(|inner| kustomization_in(source, &join(folder, inner)).is_some());
            existing.or(is_yaml(path).then_some(path)).map(|resource| format!("./{resource}"))
        })
        .collect()
}

struct Walk<'a> {
    source: &'a Tree,
    remote_bases: &'a RemoteBases,
    confined: Confined,
    visited: BTreeSet<String>,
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
    fn parse(&self, path: &str) -> Result<Value> {
        let parsed = parse_document(self.source.get(path).unwrap_or_default());
        let kustomization = parsed.map_err(|error| permanent!("{path}: {error}"))?;
        let no_map = permanent!("{path}: a kustomization must be a map, with a list of resources");
        Some(kustomization).filter(Value::is_object).ok_or(no_map)
    }

    /// With plugins, kustomize loads no file from above a kustomization's folder. So the settings
    /// of a plugin that lie there go into the kustomization itself.
    fn with_inline_plugins(&self, path: &str, kustomization: &Value) -> Value {
        let (folder, _) = path.rsplit_once('/').unwrap_or_default();
        let mut kustomization = kustomization.clone();
        for field in PLUGIN_FIELDS {
            let entries = kustomization.get_mut(field).and_then(Value::as_array_mut);
            for entry in entries.into_iter().flatten() {
                if let Some(target) =
                    entry.as_str().filter(|target| clean_path("", target).is_none())
                    && let Some(content) =
                        clean_path(folder, target).and_then(|path| self.source.get(&path))
                    && let Ok(documents) = parse_rendered(content)
                    && let text = Vec::from_iter(documents.iter().map(to_flow_yaml)).join("---\n")
                    && is_inline(&text)
                {
                    *entry = text.into();
                }
            }
        }
        kustomization
    }

    /// Names the copy of each remote base in its place, and leaves out those that have none yet.
    fn with_local_bases(&mut self, path: &str, kustomization: &Value) -> Result<Value> {
        let (folder, _) = path.rsplit_once('/').unwrap_or_default();
        let mut kustomization = kustomization.clone();
        for field in PATH_LIST_FIELDS {
            let Some(Value::Array(entries)) = kustomization.get_mut(field) else { continue };
            for entry in entries {
                let Some(target) = entry.as_str().filter(|target| RemoteBase::is_remote(target))
                else {
                    continue;
                };
                let name = copy_name(target);
                let place = join(folder, &name);
                *entry = match self.remote_bases.folder_at(&place) {
                    Some(inner) => format!("{name}/{inner}").trim_end_matches('/').into(),
                    None => {
                        let base = RemoteBase::parse(target)
                            .map_err(|error| error.context(format_args!("{path}: {field}")))?;
                        self.confined.missing.insert(place, base);
                        Value::Null
                    }
                };
            }
        }
        Ok(kustomization)
    }

    fn visit(&mut self, path: &str, kustomization: &Value, depth: usize) -> Result<()> {
        let kustomization = &self.with_local_bases(path, kustomization)?;
        let written = to_flow_yaml(&self.with_inline_plugins(path, kustomization));
        self.confined.files.insert(path, written).map_err(Error::permanent)?;
        for (field, value) in kustomization.as_object().into_iter().flatten() {
            let field = field.as_str();
            let mut named = Vec::new();
            let mut keys = BTreeMap::new();
            if PATH_LIST_FIELDS.contains(&field) {
                named.extend(texts(value));
            } else if PLUGIN_FIELDS.contains(&field) || field == "patchesStrategicMerge" {
                if PLUGIN_FIELDS.contains(&field) && texts(value).next().is_some() {
                    self.confined.restrictor = Some(Restrictor::LoadRestrictionsRootOnly);
                }
                named.extend(texts(value).filter(|text| !is_inline(text)));
            } else if ENTRY_FIELDS.contains(&field) {
                for (key, value) in one_or_many(value).iter().filter_map(Value::as_object).flatten()
                {
                    // Go matches keys whatever their case, in any alphabet.
                    let key = key.to_uppercase().to_lowercase();
                    let file = |text| match str::split_once(text, '=') {
                        Some((name, file)) if key == "files" => {
                            keys.insert(file, name);
                            file
                        }
                        _ => text,
                    };
                    named.extend(texts(value).filter(|_| FILE_KEYS.contains(&&*key)).map(file));
                }
            } else if !HARMLESS_FIELDS.contains(&field) {
                return Err(permanent!(
                    "{path}: the field {field} is not supported; check the spelling, or remove it"
                ));
            }
            for target in named {
                self.follow(path, field, target, keys.get(target).unwrap_or(&target), depth)?;
            }
        }
        Ok(())
    }

    /// `from` is the kustomization whose `field` names `target`, for the Secret's `key`.
    fn follow(
        &mut self,
        from: &str,
        field: &str,
        target: &str,
        key: &str,
        depth: usize,
    ) -> Result<()> {
        let (folder, _) = from.rsplit_once('/').unwrap_or_default();
        let refuse =
            |cause: &str| Err(permanent!("{from}: {field} names {target:?}, which {cause}"));
        if RemoteBase::is_remote(target) {
            // Its address may hold a token.
            return Err(permanent!(
                "{from}: {field} names a remote address, which only resources and components may; copy the file into the source"
            ));
        }
        let Some(path) = clean_path(folder, target) else { return refuse("is outside the source") };
        if !format!("{path}/").starts_with(repository_of(from)) {
            return refuse("is outside the remote base's repository");
        }
        if let Some(content) = self.source.get(&path) {
            if is_kustomization(&path) {
                return refuse("is a kustomization; name its folder");
            }
            if field == "resources" {
                objects_in(&path, content).map_err(Error::permanent)?;
            } else if is_yaml(&path) && !field.ends_with("Generator") {
                parse_rendered(content).map_err(|error| permanent!("{path}: {error}"))?;
            }
            if matches!(field, "secretGenerator" | "patches") {
                self.confined.inputs.insert(path.clone(), key.into());
            }
            return self.confined.files.insert(&path, content).map_err(Error::permanent);
        }
        match kustomization_in(self.source, &path) {
            None if self.source.is_folder(&path) => refuse("has no kustomization.yaml"),
            None => refuse("does not exist; links are not followed"),
            Some(_) if depth >= MAX_DEPTH => refuse("is nested too deeply"),
            Some(inner) if self.visited.insert(path.clone()) => {
                self.visit(&inner, &self.parse(&inner)?, depth + 1)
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

    fn confined(kustomization: Option<Value>) -> Result<Confined> {
        let mut source = Tree::default();
        for path in ["a.yaml", "deep/b.yml", "own/c.yaml", ".hidden/d.yaml", "notes.md"] {
            source.insert(&format!("app/{path}"), MAP).unwrap();
        }
        source.insert("base/e.yaml", MAP).unwrap();
        source.insert("app/own/kustomization.yaml", "resources: [c.yaml]").unwrap();
        source.insert("app/.lint.yaml", "rules: {}").unwrap();
        source.insert("base/broken.yaml", "a: [").unwrap();
        source.insert("rogue/kustomization.yaml", "crds: [/etc/passwd]").unwrap();
        if let Some(kustomization) = kustomization {
            source.insert("app/kustomization.yaml", kustomization.to_string()).unwrap();
        }
        confine(&source, &RemoteBases::default(), "app", &json!({"namespace": "edge"}))
    }

    #[test]
    fn a_folder_with_no_kustomization_gets_one() {
        let files = confined(None).unwrap().files;
        let generated = parse_document(files.get("app/kustomization.yaml").unwrap()).unwrap();
        let resources = ["./.hidden/d.yaml", "./a.yaml", "./deep/b.yml", "./own"];
        assert_eq!(generated, json!({"namespace": "edge", "resources": resources}));
        assert_eq!(files.get("base/e.yaml"), None);
    }

    #[test]
    fn an_image_of_the_spec_is_merged_into_the_kustomizations_own() {
        let existing = json!({"name": "a", "newName": "b", "digest": "sha256:1"});
        let merged = |added: &Value| {
            let mut images = vec![existing.clone()];
            merge_image(&mut images, added);
            images
        };
        let retagged = json!({"name": "a", "newName": "b", "newTag": "2"});
        assert_eq!(merged(&json!({"name": "a", "newTag": "2"})), [retagged]);
        let renamed = json!({"name": "a", "newName": "c", "digest": "sha256:1"});
        assert_eq!(merged(&json!({"name": "a", "newName": "c"})), [renamed]);
        let other = json!({"name": "b", "newTag": "2"});
        assert_eq!(merged(&other), [existing.clone(), other]);
    }

    #[test]
    fn files_above_the_overlay_load_unless_plugins_run() {
        let restrictor = |kustomization| confined(Some(kustomization)).unwrap().restrictor.unwrap();
        let inline = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}";
        let overlay = json!({"resources": ["../base/e.yaml"], "patchesStrategicMerge": [inline]});
        assert_eq!(restrictor(overlay), Restrictor::LoadRestrictionsNone);
        let with_plugin = json!({"transformers": ["a.yaml"]});
        assert_eq!(restrictor(with_plugin), Restrictor::LoadRestrictionsRootOnly);
    }

    #[test]
    fn every_path_out_of_the_source_is_refused() {
        let outside = "outside the source";
        for (kustomization, expected) in [
            (json!({"resources": ["../../x.yaml"]}), outside),
            (json!({"resources": ["file:///etc/x.yaml"]}), "must be public"),
            (json!({"patches": [{"path": "https://example.org/x.yaml"}]}), "remote address"),
            (json!({"resources": ["../rogue"]}), "rogue/kustomization.yaml: crds"),
            (json!({"resources": ["../base/broken.yaml"]}), "base/broken.yaml: malformed YAML"),
            (json!({"Resources": ["/etc/passwd"]}), "not supported"),
            (json!({"helmCharts": [{"name": "a"}]}), "not supported"),
            (json!({"secretGenerator": [{"files": ["key=/etc/passwd"]}]}), outside),
            (json!({"configMapGenerator": [{"ENVſ": ["/proc/self/environ"]}]}), outside),
            (json!({"openapi": {"path": "/etc/passwd"}}), outside),
            (json!({"patchesStrategicMerge": ["a\n/../../../etc/passwd"]}), outside),
        ] {
            let error = confined(Some(kustomization.clone())).err().unwrap();
            assert!(error.message().contains(expected), "{kustomization}: {error}");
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
