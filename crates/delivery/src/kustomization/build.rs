//! Runs kustomize on the files that `confine` lets through.

use std::sync::Arc;
use std::time::Instant;

use farside_api::flux::{KustomizationSpec, Reason, all_patches, non_empty};
use farside_api::{Error, ObjectRef, Result, transient};
use farside_fetch::Fetcher;
use farside_fetch::local::{disk_error, run_blocking, temp_dir};
use farside_manifest::{Tree, clean_path, objects_in, to_yaml};
use serde_json::{Value, json};

use super::apply::has_directive;
use super::confine::{Confined, confine};
use super::remote_bases::RemoteBases;
use super::sops::Decryptor;
use super::substitute::Variables;
use crate::error::{ReconcileError, ReconcileResult, retryable};
use crate::tool::{Tool, ToolPermit, Tools};

/// Keeps the source apart from the tool's home.
const ROOT: &str = "source";

/// What goes into the manifests from the hub's ConfigMaps and Secrets.
#[derive(Clone, Default)]
pub(super) struct BuildInputs {
    pub variables: Variables,
    pub decryptor: Decryptor,
}

impl BuildInputs {
    pub fn redact(&self, error: ReconcileError) -> ReconcileError {
        error.redacted(&self.variables.secrets).redacted(&self.decryptor.decrypted.lock())
    }
}

/// The objects that kustomize makes of a folder, with no variable substituted and nothing decrypted.
pub async fn kustomize_build(
    tools: &Tools,
    tenant: &str,
    tree: Tree,
    path: Option<&str>,
) -> Result<Vec<Value>> {
    let spec = json!({"path": path, "interval": "5m", "prune": true, "sourceRef": {"kind": "", "name": ""}});
    let spec = serde_json::from_value(spec).map_err(Error::permanent)?;
    build_kustomization(&tools.for_tenant(tenant), tree, &spec).await
}

/// The same, with the patches and the other changes that a Kustomization makes.
pub async fn build_kustomization(
    tools: &Tools,
    tree: Tree,
    spec: &KustomizationSpec,
) -> Result<Vec<Value>> {
    let built =
        build_tree(tools, None, tree.into(), "the repository", spec, &BuildInputs::default()).await;
    built.map_err(Error::transient)
}

/// With no `fetcher`, remote bases are refused.
pub(super) async fn build_tree(
    tools: &Tools,
    fetcher: Option<&Fetcher>,
    tree: Arc<Tree>,
    origin: &str,
    spec: &KustomizationSpec,
    inputs: &BuildInputs,
) -> ReconcileResult<Vec<Value>> {
    let spec_path = non_empty(&spec.path).unwrap_or(".");
    let path = clean_path("", spec_path.trim_start_matches('/'))
        .filter(|path| path.is_empty() || tree.is_folder(path));
    let missing = format!("{origin} has no folder {spec_path:?}; correct spec.path");
    let path = path.ok_or(retryable(Reason::ArtifactFailed, missing))?;

    let run = async {
        let folder = temp_dir(&tools.scratch)?;
        let root = folder.path().join(ROOT);
        let (tree, mut confined, permit) =
            confine_with_bases(tools, fetcher, tree, &path, spec).await?;
        let decryptor = inputs.decryptor.clone();
        let restrictor = run_blocking(move || {
            for (input, key) in &confined.inputs {
                let plain = decryptor.decrypt_file(key, tree.get(input).unwrap_or_default());
                if let Some(plain) = plain.map_err(|error| error.context(input))? {
                    confined.files.insert(input, plain).map_err(Error::permanent)?;
                }
            }
            confined.files.write_to(&root).map_err(disk_error)?;
            Ok(confined.restrictor)
        });
        let Some(restrictor) = restrictor.await? else { return Ok(Vec::new()) };
        let restrictor = format!("--load-restrictor={restrictor:?}");
        let arguments = ["build".into(), restrictor, format!("./{ROOT}/{path}")];
        let output = Box::pin(permit.run(folder.path(), &arguments, &[], spec.timeout())).await;
        let hide_root = |message: String| message.replace(&format!("{ROOT}/"), "");
        let output = output.map_err(|error| error.map_message(hide_root))?;
        let inputs = inputs.clone();
        run_blocking(move || parse_output(&String::from_utf8_lossy(&output), &inputs)).await
    };
    run.await.map_err(|cause| retryable(Reason::BuildFailed, cause))
}

/// A remote base may name others, so the source is walked until it lacks none. The permit comes
/// before each walk, so that a long queue holds no copies of files.
async fn confine_with_bases<'a>(
    tools: &'a Tools,
    fetcher: Option<&Fetcher>,
    mut tree: Arc<Tree>,
    path: &str,
    spec: &KustomizationSpec,
) -> Result<(Arc<Tree>, Confined, ToolPermit<'a>)> {
    let mut bases = RemoteBases::default();
    let mut time_left = spec.timeout();
    loop {
        let permit = tools.acquire(Tool::Kustomize).await;
        let additions = additions(spec, &tree, path);
        let path = path.to_owned();
        let confined;
        (confined, tree, bases) =
            run_blocking(move || Ok((confine(&tree, &bases, &path, &additions)?, tree, bases)))
                .await?;
        if confined.missing.is_empty() {
            return Ok((tree, confined, permit));
        }
        drop(permit);
        let started = Instant::now();
        let fetch =
            bases.fetch(confined.missing, Arc::make_mut(&mut tree), fetcher, &tools.scratch);
        let late = |_| transient!("its remote bases did not arrive in time; raise spec.timeout");
        tokio::time::timeout(time_left, Box::pin(fetch)).await.map_err(late)??;
        time_left = time_left.saturating_sub(started.elapsed());
    }
}

/// What the spec adds to the kustomization at its path.
fn additions(spec: &KustomizationSpec, source: &Tree, path: &str) -> Value {
    let is_missing = |folder: &str| {
        !farside_fetch::RemoteBase::is_remote(folder)
            && clean_path(path, folder).is_some_and(|folder| !source.is_folder(&folder))
    };
    let is_used = |folder: &&String| !(spec.ignore_missing_components && is_missing(folder));
    let components: Vec<_> = spec.components.iter().filter(is_used).collect();
    let patches = all_patches(&spec.patches, &spec.patches_strategic_merge, &spec.patches_json6902);
    let mut additions = json!({
        "namespace": non_empty(&spec.target_namespace),
        "namePrefix": non_empty(&spec.name_prefix),
        "nameSuffix": non_empty(&spec.name_suffix),
        "components": (!components.is_empty()).then_some(&components),
        "patches": (!patches.is_empty()).then_some(&patches),
        "images": (!spec.images.is_empty()).then_some(&spec.images),
    });
    farside_cluster::drop_nulls(&mut additions);
    additions
}

/// Variables are filled into each object's text, so that `replicas: ${count}` becomes a number.
fn parse_output(output: &str, inputs: &BuildInputs) -> Result<Vec<Value>> {
    let BuildInputs { variables, decryptor } = inputs;
    let read = |origin: &str, text: &str| {
        let documents = objects_in(origin, text.as_bytes()).map_err(Error::permanent)?;
        Ok::<Vec<_>, Error>(documents.into_iter().map(|document| document.value).collect())
    };
    let mut manifests = Vec::new();
    for text in output.split_inclusive("\n---\n") {
        let mut built = read("the output of kustomize", text)?;
        let mut text = text.to_owned();
        if let [only] = &mut built[..]
            && !has_directive(&only["metadata"], "decrypt", "disabled")
            && let name = ObjectRef::from_manifest(only)
            && decryptor.decrypt_manifest(only).map_err(|error| error.context(&name))?
        {
            text = to_yaml(only).map_err(Error::permanent)?;
        }
        if let Some(first) = built.first()
            && !variables.is_empty()
            && !has_directive(&first["metadata"], "substitute", "disabled")
        {
            let name = format!("spec.postBuild, in {}", ObjectRef::from_manifest(first));
            built = read(&name, &variables.expand(&text).map_err(|error| error.context(&name))?)?;
        }
        manifests.extend(built);
    }
    Ok(manifests)
}
