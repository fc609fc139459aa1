//! Runs kustomize on the files that `confine` lets through.

use farside_api::flux::{KustomizationSpec, Reason, all_patches, given};
use farside_manifest::{Tree, clean_path, objects_in, to_yaml};
use serde_json::{Value, json};

use super::apply::asks;
use super::confine::confine;
use super::sops::Decryptor;
use super::substitute::Variables;
use crate::Engine;
use crate::halt::Halt;
use crate::source::Available;
use crate::tool::{Tool, Tools, disk_error, off_thread};

/// Keeps the source apart from the tool's home.
const ROOT: &str = "source";

/// What goes into the manifests from the hub's ConfigMaps and Secrets.
#[derive(Clone, Default)]
pub(super) struct Fillings {
    pub variables: Variables,
    pub decryptor: Decryptor,
}

impl Fillings {
    pub fn redact(&self, halt: Halt) -> Halt {
        halt.redacted(&self.variables.secrets).redacted(&self.decryptor.revealed.lock())
    }
}

pub(super) async fn build(
    engine: &Engine,
    tools: &Tools,
    source: &Available,
    spec: &KustomizationSpec,
    fillings: &Fillings,
) -> Result<Vec<Value>, Halt> {
    let unusable = |why| Halt::Failed(Reason::ArtifactFailed, why);
    let archive = source.read(engine)?;
    let tree = off_thread(move || Tree::unpack(&archive).map_err(|e| e.to_string()))
        .await
        .map_err(unusable)?;
    let origin = format!("{} at {}", source.source.reference(), source.artifact.revision);
    build_tree(tools, tree, &origin, spec, fillings).await
}

/// With no variable filled in, and nothing decrypted.
pub(crate) async fn build_plain(
    tools: &Tools,
    tree: Tree,
    spec: &KustomizationSpec,
) -> Result<Vec<Value>, Halt> {
    build_tree(tools, tree, "the repository", spec, &Fillings::default()).await
}

async fn build_tree(
    tools: &Tools,
    tree: Tree,
    origin: &str,
    spec: &KustomizationSpec,
    fillings: &Fillings,
) -> Result<Vec<Value>, Halt> {
    let written = given(&spec.path).unwrap_or(".");
    let path = clean_path("", written.trim_start_matches('/'))
        .filter(|path| path.is_empty() || tree.is_folder(path));
    let absent = format!("{origin} has no folder {written:?}; correct spec.path");
    let path = path.ok_or(Halt::Failed(Reason::ArtifactFailed, absent))?;

    let run = async {
        let folder = tools.folder()?;
        let (root, start) = (folder.path().join(ROOT), path.clone());
        let (additions, decryptor) = (additions(spec, &tree, &path), fillings.decryptor.clone());
        let needs = off_thread(move || {
            let mut confined = confine(&tree, &start, &additions)?;
            for input in &confined.inputs {
                let plain = decryptor.open_file(input, tree.get(input).unwrap_or_default());
                if let Some(plain) = plain.map_err(|why| format!("{input}: {why}"))? {
                    confined.files.insert(input, plain).map_err(|e| e.to_string())?;
                }
            }
            confined.files.write_to(&root).map_err(disk_error)?;
            Ok(confined.needs)
        });
        let Some(restrictor) = needs.await? else { return Ok(Vec::new()) };
        let arguments = [
            "build".into(),
            format!("--load-restrictor={restrictor:?}"),
            format!("./{ROOT}/{path}"),
        ];
        let output = tools
            .turn(Tool::Kustomize)
            .await
            .run(folder.path(), &arguments, &[], spec.timeout())
            .await;
        let output = output.map_err(|complaint| complaint.replace(&format!("{ROOT}/"), ""))?;
        let fillings = fillings.clone();
        off_thread(move || manifests_in(&String::from_utf8_lossy(&output), &fillings)).await
    };
    run.await.map_err(|why| Halt::Failed(Reason::BuildFailed, why))
}

/// What the spec adds to the kustomization at its path.
fn additions(spec: &KustomizationSpec, source: &Tree, path: &str) -> Value {
    let is_missing =
        |folder: &str| clean_path(path, folder).is_some_and(|folder| !source.is_folder(&folder));
    let components: Vec<_> = spec
        .components
        .iter()
        .filter(|folder| !(spec.ignore_missing_components && is_missing(folder)))
        .collect();
    let patches = all_patches(&spec.patches, &spec.patches_strategic_merge, &spec.patches_json6902);
    let mut additions = json!({
        "namespace": given(&spec.target_namespace),
        "namePrefix": given(&spec.name_prefix),
        "nameSuffix": given(&spec.name_suffix),
        "components": (!components.is_empty()).then_some(&components),
        "patches": (!patches.is_empty()).then_some(&patches),
        "images": (!spec.images.is_empty()).then_some(&spec.images),
    });
    farside_cluster::drop_nulls(&mut additions);
    additions
}

/// Variables are filled into each object's text, so that `replicas: ${count}` becomes a number.
fn manifests_in(
    output: &str,
    Fillings { variables, decryptor }: &Fillings,
) -> Result<Vec<Value>, String> {
    let read = |origin: &str, text: &str| {
        let documents = objects_in(origin, text.as_bytes()).map_err(|error| error.to_string())?;
        Ok::<Vec<_>, String>(documents.into_iter().map(|document| document.value).collect())
    };
    let mut manifests = Vec::new();
    for text in output.split_inclusive("\n---\n") {
        let (mut built, mut text) = (read("the output of kustomize", text)?, text.to_owned());
        if let [only] = &mut built[..]
            && !asks(&only["metadata"], "decrypt", "disabled")
            && let name = farside_api::ObjectRef::of_manifest(only)
            && decryptor.open_manifest(only).map_err(|why| format!("{name}: {why}"))?
        {
            text = to_yaml(only).map_err(|error| error.to_string())?;
        }
        match built.first().filter(|built| {
            !variables.is_empty() && !asks(&built["metadata"], "substitute", "disabled")
        }) {
            None => manifests.extend(built),
            Some(built) => {
                let name =
                    format!("spec.postBuild, in {}", farside_api::ObjectRef::of_manifest(built));
                manifests.extend(read(
                    &name,
                    &variables.expand(&text).map_err(|why| format!("{name}: {why}"))?,
                )?);
            }
        }
    }
    Ok(manifests)
}
