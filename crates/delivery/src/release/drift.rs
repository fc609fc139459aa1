//! `driftDetection`: what applying the release again would change.

use farside_api::flux::{DriftDetection, DriftMode, Target, given};
use farside_api::{LabelSelector, Object, ObjectRef};
use farside_cluster::helm_storage::Release;
use farside_cluster::{Cluster, ClusterError};
use farside_manifest::merge_values;
use regex::Regex;
use serde_json::{Value, json};

/// Helm's own, so that a dry run treats its fields as Helm would.
const MANAGER: &str = "helm";
const OPT_OUT: &str = "helm.toolkit.fluxcd.io/driftDetection";
/// The API server's own bookkeeping.
const NEVER_DRIFT: [&str; 4] =
    ["/metadata/managedFields", "/metadata/resourceVersion", "/metadata/generation", "/status"];

pub(super) struct Detector<'a> {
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
    fn of(target: &Target) -> Result<Self, String> {
        let pattern = |text| {
            let text = given(text).unwrap_or(".*");
            Regex::new(&format!("^(?:{text})$"))
                .map_err(|_| format!("{text:?} is not a regular expression"))
        };
        let patterns =
            [&target.group, &target.version, &target.kind, &target.namespace, &target.name]
                .map(pattern);
        Ok(Self {
            patterns: patterns.into_iter().collect::<Result<_, _>>()?,
            labels: given(&target.label_selector).unwrap_or_default().parse()?,
            annotations: given(&target.annotation_selector).unwrap_or_default().parse()?,
        })
    }

    fn matches(&self, manifest: &Value) -> bool {
        let ObjectRef { kind, namespace, name } = ObjectRef::of_manifest(manifest);
        let parts = [kind.group(), kind.version(), &kind.name, &namespace, &name];
        self.patterns.iter().zip(parts).all(|(pattern, part)| pattern.is_match(part))
            && self.labels.matches_by(|key| manifest["metadata"]["labels"][key].as_str())
            && self.annotations.matches_by(|key| manifest["metadata"]["annotations"][key].as_str())
    }
}

impl<'a> Detector<'a> {
    pub fn of(spec: &'a DriftDetection) -> Result<Self, String> {
        let mut rules = Vec::new();
        for rule in &spec.ignore {
            if let Some(path) =
                rule.paths.iter().find(|path| !path.is_empty() && !path.starts_with('/'))
            {
                return Err(format!("{path:?} is not a JSON pointer; start it with a slash"));
            }
            rules.push((
                Matcher::of(&rule.target.clone().unwrap_or_default())?,
                rule.paths.as_slice(),
            ));
        }
        Ok(Self { mode: spec.mode, rules })
    }

    /// `None` if the whole object may differ.
    fn ignored(&self, manifest: &Value) -> Option<Vec<&str>> {
        let rules = self.rules.iter().filter(|(matcher, _)| matcher.matches(manifest));
        let paths: Vec<_> = rules
            .flat_map(|(_, paths)| paths.iter().map(String::as_str))
            .chain(NEVER_DRIFT)
            .collect();
        let opts_out = ["labels", "annotations"]
            .iter()
            .any(|place| manifest["metadata"][place][OPT_OUT] == "disabled");
        (!opts_out && !paths.contains(&"")).then_some(paths)
    }

    /// Names what differs, and no values. Unless the mode is `warn`, it has been put right.
    pub async fn run(
        &self,
        cluster: &Cluster,
        release: &Release,
    ) -> Result<Vec<String>, ClusterError> {
        let (at, mut found) = (release.snapshot(), Vec::new());
        let annotations = json!({"meta.helm.sh/release-name": at.name, "meta.helm.sh/release-namespace": at.namespace});
        let marks = json!({"metadata": {"labels": {"app.kubernetes.io/managed-by": "Helm"}, "annotations": annotations}});
        for mut manifest in release.manifests()? {
            let Some(ignored) = self.ignored(&manifest) else { continue };
            merge_values(&mut manifest, marks.clone());
            let name = ObjectRef::of_manifest(&manifest);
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
            let changes = changes(&live, &cluster.rehearse(MANAGER, &manifest).await?, &ignored);
            let Some(first) = changes.first() else { continue };
            found.push(format!("{name} differs at {}", first.path()));
            if corrects {
                let same = json!({"op": "test", "path": "/metadata/resourceVersion", "value": live.metadata.resource_version});
                cluster
                    .patch(
                        MANAGER,
                        &name,
                        [same]
                            .into_iter()
                            .chain(changes.iter().map(|change| json!(change)))
                            .collect(),
                    )
                    .await?;
            }
        }
        Ok(found)
    }
}

fn changes(live: &Object, wanted: &Object, ignored: &[&str]) -> Vec<json_patch::PatchOperation> {
    let (live, mut wanted) = (json!(live), json!(wanted));
    // Taken over first, as a change higher up would carry them along.
    for path in ignored {
        if let Some((slot, value)) = wanted.pointer_mut(path).zip(live.pointer(path)) {
            *slot = value.clone();
        }
    }
    let is_ignored = |path: &str| {
        ignored.iter().any(|start| {
            path.strip_prefix(start).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        })
    };
    json_patch::diff(&live, &wanted)
        .0
        .into_iter()
        .filter(|change| !is_ignored(change.path().as_str()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_spares_only_its_paths_of_its_targets() {
        let object = |replicas: i64, image: &str| json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web", "labels": {"tier": "front"}, "generation": replicas}, "spec": {"replicas": replicas, "image": image}});
        let (live, wanted) = (object(5, "b"), object(1, "a"));
        for (rule, expected) in [
            (json!({"paths": []}), "/spec/image /spec/replicas"),
            (json!({"paths": ["/spec/replicas"]}), "/spec/image"),
            (json!({"paths": ["/spec/rep"]}), "/spec/image /spec/replicas"),
            (
                json!({"paths": ["/spec"], "target": {"kind": "Deploy.*", "labelSelector": "tier=front"}}),
                "",
            ),
            (json!({"paths": ["/spec"], "target": {"name": "we"}}), "/spec/image /spec/replicas"),
            (json!({"paths": [""]}), ""),
        ] {
            let spec = serde_json::from_value(json!({"ignore": [rule]})).unwrap();
            let [live_object, wanted_object] =
                [&live, &wanted].map(|value| Object::from_value(value.clone()).unwrap());
            let found = Detector::of(&spec)
                .unwrap()
                .ignored(&wanted)
                .map(|ignored| changes(&live_object, &wanted_object, &ignored));
            let paths: Vec<_> =
                found.iter().flatten().map(|change| change.path().as_str()).collect();
            assert_eq!(paths.join(" "), expected, "{rule}");
        }
    }
}
