//! `driftDetection`: what applying the release again would change.

use farside_api::flux::{DriftDetection, DriftMode, Target, non_empty};
use farside_api::{Error, LabelSelector, Object, ObjectRef, Result, permanent};
use farside_cluster::helm_storage::Release;
use farside_cluster::{Cluster, ClusterError};
use farside_manifest::merge_values;
use regex::Regex;
use serde_json::{Value, json};

use super::helm::MANAGER;
const OPT_OUT: &str = "helm.toolkit.fluxcd.io/driftDetection";
/// The API server's own bookkeeping.
const NEVER_DRIFT: [&str; 4] =
    ["/metadata/managedFields", "/metadata/resourceVersion", "/metadata/generation", "/status"];

pub(super) struct DriftDetector<'a> {
    mode: DriftMode,
    rules: Vec<(Matcher, &'a [String])>,
}

struct Matcher {
    /// Of the group, version, kind, namespace and name.
    patterns: Vec<Regex>,
    labels: LabelSelector,
    annotations: LabelSelector,
}

impl Matcher {
    fn new(target: &Target) -> Result<Self> {
        let pattern = |text| {
            let text = non_empty(text).unwrap_or(".*");
            Regex::new(&format!("^(?:{text})$"))
                .map_err(|_| permanent!("{text:?} is not a regular expression"))
        };
        let selector = |text| non_empty(text).unwrap_or_default().parse().map_err(Error::permanent);
        let patterns =
            [&target.group, &target.version, &target.kind, &target.namespace, &target.name]
                .map(pattern);
        Ok(Self {
            patterns: patterns.into_iter().collect::<Result<_, _>>()?,
            labels: selector(&target.label_selector)?,
            annotations: selector(&target.annotation_selector)?,
        })
    }

    fn matches(&self, manifest: &Value) -> bool {
        let ObjectRef { kind, namespace, name } = ObjectRef::from_manifest(manifest);
        let parts = [kind.group(), kind.version(), &kind.name, &namespace, &name];
        self.patterns.iter().zip(parts).all(|(pattern, part)| pattern.is_match(part))
            && self.labels.matches_by(|key| manifest["metadata"]["labels"][key].as_str())
            && self.annotations.matches_by(|key| manifest["metadata"]["annotations"][key].as_str())
    }
}

impl<'a> DriftDetector<'a> {
    pub fn new(spec: &'a DriftDetection) -> Result<Self> {
        let mut rules = Vec::new();
        for rule in &spec.ignore {
            if let Some(path) =
                rule.paths.iter().find(|path| !path.is_empty() && !path.starts_with('/'))
            {
                return Err(permanent!("{path:?} is not a JSON pointer; start it with a slash"));
            }
            let matcher = Matcher::new(&rule.target.clone().unwrap_or_default())?;
            rules.push((matcher, rule.paths.as_slice()));
        }
        Ok(Self { mode: spec.mode, rules })
    }

    /// `None` if the whole object may differ.
    fn ignored(&self, manifest: &Value) -> Option<Vec<&str>> {
        let rules = self.rules.iter().filter(|(matcher, _)| matcher.matches(manifest));
        let paths = rules.flat_map(|(_, paths)| paths.iter().map(String::as_str));
        let paths: Vec<_> = paths.chain(NEVER_DRIFT).collect();
        (!opts_out(&manifest["metadata"]) && !paths.contains(&"")).then_some(paths)
    }

    /// Names what differs, and no values. Unless the mode is `warn`, it has been corrected.
    pub async fn detect_and_correct(
        &self,
        cluster: &Cluster,
        release: &Release,
    ) -> Result<Vec<String>, ClusterError> {
        let snapshot = release.snapshot();
        let mut found = Vec::new();
        let annotations = json!({"meta.helm.sh/release-name": snapshot.name, "meta.helm.sh/release-namespace": snapshot.namespace});
        let ownership = json!({"metadata": {"labels": {"app.kubernetes.io/managed-by": "Helm"}, "annotations": annotations}});
        for mut manifest in release.manifests()? {
            let Some(ignored) = self.ignored(&manifest) else { continue };
            merge_values(&mut manifest, ownership.clone());
            let name = ObjectRef::from_manifest(&manifest);
            let corrects = self.mode == DriftMode::Enabled;
            let Some(live) = cluster.get(&name).await? else {
                // A Job that cleared itself away has run, and must not run again.
                if manifest["spec"]["ttlSecondsAfterFinished"].is_null() {
                    found.push(format!("{name} was deleted"));
                    if corrects {
                        cluster.apply(MANAGER, &manifest).await?;
                    }
                }
                continue;
            };
            if opts_out(&json!(live.metadata)) {
                continue;
            }
            let changes =
                changes(&live, &cluster.apply_dry_run(MANAGER, &manifest).await?, &ignored);
            let Some(first) = changes.first() else { continue };
            found.push(format!("{name} differs at {}", first.path()));
            if corrects {
                let precondition = json!({"op": "test", "path": "/metadata/resourceVersion", "value": live.metadata.resource_version});
                let patch =
                    [precondition].into_iter().chain(changes.iter().map(|change| json!(change)));
                cluster.json_patch(MANAGER, &name, patch.collect()).await?;
            }
        }
        Ok(found)
    }
}

fn opts_out(metadata: &Value) -> bool {
    ["labels", "annotations"].iter().any(|field| metadata[field][OPT_OUT] == "disabled")
}

fn changes(live: &Object, desired: &Object, ignored: &[&str]) -> Vec<json_patch::PatchOperation> {
    let live = json!(live);
    let mut desired = json!(desired);
    // Taken over first, as a change higher up would carry them along.
    for path in ignored {
        if let Some((slot, value)) = desired.pointer_mut(path).zip(live.pointer(path)) {
            *slot = value.clone();
        }
    }
    let is_ignored = |path: &str| {
        ignored.iter().any(|start| {
            path.strip_prefix(start).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        })
    };
    let changes = json_patch::diff(&live, &desired).0.into_iter();
    changes.filter(|change| !is_ignored(change.path().as_str())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_spares_only_its_paths_of_its_targets() {
        let object = |replicas: i64, image: &str| json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web", "labels": {"tier": "front"}, "generation": replicas}, "spec": {"replicas": replicas, "image": image}});
        let live = Object::from_value(object(5, "b")).unwrap();
        let desired = Object::from_value(object(1, "a")).unwrap();
        let target = json!({"kind": "Deploy.*", "labelSelector": "tier=front"});
        for (rule, expected) in [
            (json!({"paths": []}), "/spec/image /spec/replicas"),
            (json!({"paths": ["/spec/replicas"]}), "/spec/image"),
            (json!({"paths": ["/spec/rep"]}), "/spec/image /spec/replicas"),
            (json!({"paths": ["/spec"], "target": target}), ""),
            (json!({"paths": ["/spec"], "target": {"name": "we"}}), "/spec/image /spec/replicas"),
            (json!({"paths": [""]}), ""),
        ] {
            let spec = serde_json::from_value(json!({"ignore": [rule]})).unwrap();
            let detector = DriftDetector::new(&spec).unwrap();
            let found =
                detector.ignored(&json!(desired)).map(|ignored| changes(&live, &desired, &ignored));
            let paths: Vec<_> =
                found.iter().flatten().map(|change| change.path().as_str()).collect();
            assert_eq!(paths.join(" "), expected, "{rule}");
        }
    }
}
