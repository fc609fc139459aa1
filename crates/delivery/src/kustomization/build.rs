//! Runs kustomize on the files that `confine` lets through.

use farside_api::flux::{KustomizationSpec, Reason, given};
use farside_manifest::{Tree, clean_path, objects_in};
use serde_json::Value;

use super::confine::confine;
use crate::Engine;
use crate::halt::Halt;
use crate::source::Available;
use crate::tool::{Tool, disk_error, off_thread};

/// Keeps the source apart from the tool's home.
const ROOT: &str = "source";

pub(super) async fn build(
    engine: &Engine,
    source: &Available,
    spec: &KustomizationSpec,
) -> Result<Vec<Value>, Halt> {
    let unusable = |why| Halt::Failed(Reason::ArtifactFailed, why);
    let archive = source.read(&engine.store).map_err(unusable)?;
    let tree = off_thread(move || Tree::unpack(&archive).map_err(|e| e.to_string()))
        .await
        .map_err(unusable)?;
    let written = given(&spec.path).unwrap_or(".");
    let path = clean_path("", written.trim_start_matches('/'))
        .filter(|path| path.is_empty() || tree.is_folder(path));
    let path = path.ok_or_else(|| {
        let (name, revision) = (source.source.reference(), &source.artifact.revision);
        unusable(format!("{name} has no folder {written:?} at {revision}; correct spec.path"))
    })?;

    let run = async {
        let folder = engine.tools.folder()?;
        let (root, start) = (folder.path().join(ROOT), path.clone());
        let namespace = given(&spec.target_namespace).map(String::from);
        let needs = off_thread(move || {
            let confined = confine(&tree, &start, namespace.as_deref())?;
            confined.files.write_to(&root).map_err(disk_error)?;
            Ok(confined.needs)
        });
        let Some(restrictor) = needs.await? else { return Ok(Vec::new()) };
        let arguments = [
            "build".into(),
            format!("--load-restrictor={restrictor:?}"),
            format!("./{ROOT}/{path}"),
        ];
        let output =
            engine.tools.run(Tool::Kustomize, folder.path(), &arguments, spec.timeout()).await;
        let output = output.map_err(|complaint| complaint.replace(&format!("{ROOT}/"), ""))?;
        let objects = off_thread(move || {
            objects_in("the output of kustomize", &output).map_err(|e| e.to_string())
        });
        Ok(objects.await?.into_iter().map(|document| document.value).collect())
    };
    run.await.map_err(|why| Halt::Failed(Reason::BuildFailed, why))
}
