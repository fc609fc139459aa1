//! Public Flux repositories: what their Kustomizations build, and what the engine refuses in it.

use std::collections::BTreeSet;

use farside_api::flux::KustomizationSpec;
use farside_api::{Object, kinds};
use farside_artifacts::Program;
use farside_delivery::{Tools, build_kustomization, check_fields};
use farside_manifest::{Tree, clean_path, parse_rendered};
use serde_json::Value;

use crate::harness::pinned;

const AT_LEAST: usize = 10;

fn flux_objects(manifests: Vec<Value>) -> impl Iterator<Item = Object> {
    let objects = manifests.into_iter().filter_map(|manifest| Object::from_value(manifest).ok());
    objects.filter(|object| object.gvk().group().ends_with(".fluxcd.io"))
}

/// As a GitRepository has it.
fn without_links(folder: &std::path::Path) -> Tree {
    let mut tar = std::process::Command::new("tar");
    Tree::unpack(
        &tar.args(["-cz", "--exclude=.git", "."]).current_dir(folder).output().unwrap().stdout,
    )
    .unwrap()
}

/// Starts from the Kustomizations in its files, and gives how many were built, and the refusals.
async fn build(tools: &Tools, files: &Tree) -> (usize, BTreeSet<String>) {
    let yaml =
        files.under("").filter(|(path, _)| path.ends_with(".yaml") || path.ends_with(".yml"));
    let written =
        flux_objects(yaml.flat_map(|(_, text)| parse_rendered(text).unwrap_or_default()).collect());
    // One that does not decode is a patch or a template.
    let is_kustomization = |object: &Object| {
        object.gvk().is(&kinds::KUSTOMIZATION) && object.spec::<KustomizationSpec>().is_ok()
    };
    let mut objects = Vec::from_iter(written.filter(is_kustomization));
    let mut specs = BTreeSet::new();
    let mut refusals = BTreeSet::new();
    let mut built = 0;
    while let Some(object) = objects.pop() {
        refusals
            .extend(check_fields(&object).err().map(|error| format!("{}: {error}", object.kind)));
        let sources =
            ["/spec/sourceRef/kind", "/spec/chartRef/kind", "/spec/chart/spec/sourceRef/kind"];
        let sources = sources.iter().filter_map(|pointer| object.text(pointer));
        refusals.extend(
            sources
                .filter(|kind| !kind.ends_with("Repository"))
                .map(|kind| format!("the source {kind}")),
        );
        let Some(spec) =
            object.spec::<KustomizationSpec>().ok().filter(|_| is_kustomization(&object))
        else {
            continue;
        };
        // Any other path is in another repository.
        let path = clean_path("", spec.path.as_deref().unwrap_or_default().trim_start_matches('/'));
        let Some(path) = path.filter(|path| files.is_folder(path) && !path.is_empty()) else {
            continue;
        };
        if !specs.insert(serde_json::to_string(&spec).unwrap()) {
            continue;
        }
        match build_kustomization(tools, files.clone(), &spec).await {
            Ok(manifests) => {
                built += 1;
                objects.extend(flux_objects(manifests));
            }
            // These need the network, or keys.
            Err(error)
                if ["remote address", "encrypted with SOPS"]
                    .iter()
                    .any(|cause| error.message().contains(cause)) =>
            {
                println!("  not tried, {path}: {error}")
            }
            Err(error) => drop(refusals.insert(format!("{path}: {error}"))),
        }
    }
    (built, refusals)
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn ten_build_with_nothing_refused() {
    let scratch = tempfile::tempdir().unwrap();
    let kustomize = pinned(Program::Kustomize).await;
    let tools =
        Tools::new(&pinned(Program::Helm).await, &kustomize, scratch.path().join("tools")).unwrap();
    let mut accepted = 0;
    for entry in farside_sandbox::peer("repositories").unwrap().read_dir().unwrap().flatten() {
        let (built, refusals) = build(&tools, &without_links(&entry.path())).await;
        println!(
            "{}: {built} Kustomizations built; refused: {refusals:#?}",
            entry.file_name().display()
        );
        accepted += usize::from(built > 0 && refusals.is_empty());
    }
    assert!(accepted >= AT_LEAST, "only {accepted} built with nothing refused");
}
