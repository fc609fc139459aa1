//! `postRenderers`. helm takes one only as a plugin, so each run gets a plugin that is this program.

use std::io::{Read, Write};
use std::path::Path;
use std::process::Stdio;

use farside_api::flux::{HelmReleaseSpec, all_patches};
use serde_json::{Value, json};

pub(super) const PLUGIN: &str = "farside";
const STEPS: &str = "post-renderers";
const ERRORS: &str = "post-renderer-errors";
const INPUT: &str = "rendered.yaml";

/// One kustomization for each step. None names a file but its input.
pub(super) fn steps(spec: &HelmReleaseSpec) -> Vec<Value> {
    let mut steps: Vec<_> = (spec.post_renderers.iter().map(|renderer| &renderer.kustomize))
        .map(|kustomize| json!({"patches": all_patches(&kustomize.patches, &kustomize.patches_strategic_merge, &kustomize.patches_json6902), "images": kustomize.images}))
        .collect();
    let common = &spec.common_metadata;
    if !common.labels.is_empty() || !common.annotations.is_empty() {
        let mut metadata = json!(common.to_object_meta());
        metadata["name"] = "any".into();
        let patch = json!({"apiVersion": "v1", "kind": "Any", "metadata": metadata});
        steps.push(json!({"patches": [{"patch": patch.to_string(), "target": {"name": ".*"}}]}));
    }
    for step in &mut steps {
        step["resources"] = json!([INPUT]);
        farside_cluster::drop_nulls(step);
    }
    steps
}

/// Sets the plugin up in the folder that helm runs in, which is also its home.
pub(super) fn install(home: &Path, kustomize: &Path, steps: &[Value]) -> std::io::Result<()> {
    let write = |path: String, content: &Value| {
        let path = home.join(path);
        std::fs::create_dir_all(path.parent().unwrap_or(home))?;
        std::fs::write(path, farside_manifest::to_flow_yaml(content))
    };
    for (index, step) in steps.iter().enumerate() {
        write(format!("{STEPS}/{index}/kustomization.yaml"), step)?;
    }
    // By way of /proc, as this program's file may have been replaced.
    std::os::unix::fs::symlink(format!("/proc/{}/exe", std::process::id()), home.join("farside"))?;
    std::os::unix::fs::symlink(kustomize, home.join("kustomize"))?;
    let run = json!({"platformCommand": [{"command": "./farside", "args": ["post-render"]}]});
    let plugin = json!({"apiVersion": "v1", "type": "postrenderer/v1", "name": PLUGIN, "version": "1.0.0", "runtime": "subprocess", "runtimeConfig": run});
    write(format!(".local/share/helm/plugins/{PLUGIN}/plugin.yaml"), &plugin)
}

/// Why the plugin failed, which helm does not pass on.
pub(super) fn read_error(home: &Path) -> Option<farside_api::Error> {
    let errors = std::fs::read_to_string(home.join(ERRORS)).ok()?;
    Some(crate::tool::error_in(&errors)?.context("spec.postRenderers"))
}

/// The plugin itself: passes standard input through each step.
pub fn post_render() -> std::io::Result<()> {
    let mut manifests = Vec::new();
    std::io::stdin().read_to_end(&mut manifests)?;
    let folders = (0..).map(|index| Path::new(STEPS).join(format!("{index}")));
    for folder in folders.take_while(|folder| folder.is_dir()) {
        std::fs::write(folder.join(INPUT), &manifests)?;
        let mut kustomize = farside_artifacts::child_command("./kustomize");
        kustomize.arg("build").arg(&folder);
        let built = kustomize.stdout(Stdio::piped()).stderr(Stdio::piped()).output()?;
        if !built.status.success() {
            std::fs::write(ERRORS, built.stderr)?;
            return Err(std::io::Error::other("kustomize failed"));
        }
        manifests = built.stdout;
    }
    std::io::stdout().write_all(&manifests)
}
