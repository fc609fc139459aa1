//! Server-side apply and pruning, under the labels, annotations and field manager that Flux uses.

use farside_api::flux::{KUSTOMIZATION_NAME, KUSTOMIZATION_NAMESPACE, KustomizationSpec, Reason};
use farside_api::{Kind, Object, ObjectRef, kinds};
use farside_cluster::{Cluster, ClusterError};
use farside_manifest::merge_values;
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::halt::Halt;
use crate::wait::Checked;

/// The same as Flux's, so that either can take over from the other.
const MANAGER: &str = "kustomize-controller";
const AT_ONCE: usize = 4;
/// On a namespace, the `<namespace>/<name>` of the Kustomization that created it. No other prunes it.
const CREATED_BY: &str = "farside.dev/created-by";

fn is_foundation(kind: &Kind) -> bool {
    kind.is(&kinds::NAMESPACE) || kind.is(&kinds::CRD)
}

/// Namespaces and CRDs; then the rest, with what pods and bindings need ahead of them, and with
/// webhooks last, as their servers cannot answer yet.
pub(super) fn stages(manifests: Vec<Value>) -> [Vec<Value>; 2] {
    let (first, mut rest): (Vec<_>, Vec<_>) =
        manifests.into_iter().partition(|m| is_foundation(&ObjectRef::of_manifest(m).kind));
    rest.sort_by_key(rank);
    [first, rest]
}

fn rank(manifest: &Value) -> u8 {
    match manifest["kind"].as_str().unwrap_or_default() {
        "ServiceAccount" | "Role" | "ClusterRole" | "ResourceQuota" | "LimitRange" => 0,
        kind if kind.ends_with("Class") => 0,
        "RoleBinding" | "ClusterRoleBinding" | "ConfigMap" | "Secret" | "Service" => 1,
        kind if kind.ends_with("WebhookConfiguration") => 3,
        _ => 2,
    }
}

/// Whether an object's label or annotation `kustomize.toolkit.fluxcd.io/<key>` is `value`.
pub(super) fn asks(metadata: &Value, key: &str, value: &str) -> bool {
    let key = format!("kustomize.toolkit.fluxcd.io/{key}");
    ["labels", "annotations"]
        .iter()
        .any(|place| metadata[place][&key].as_str().is_some_and(|v| v.eq_ignore_ascii_case(value)))
}

fn failure(name: &ObjectRef, error: &ClusterError) -> Halt {
    let doing = format!("cannot apply {name}");
    match error {
        // The API server quotes the values that it finds fault with.
        ClusterError::Refused { code: code @ (400 | 422 | 500), .. }
            if name.kind.is(&kinds::SECRET) =>
        {
            Halt::Failed(
                Reason::ReconciliationFailed,
                format!(
                    "{doing}: it is invalid (HTTP {code}); `kubectl apply --dry-run=server` shows why"
                ),
            )
        }
        _ => Halt::at_target(Reason::ReconciliationFailed, doing, error),
    }
}

pub(super) struct Applier<'a> {
    cluster: &'a Cluster,
    owner: ObjectRef,
    spec: &'a KustomizationSpec,
}

impl<'a> Applier<'a> {
    pub fn new(cluster: &'a Cluster, owner: &Object, spec: &'a KustomizationSpec) -> Self {
        Self { cluster, owner: owner.reference(), spec }
    }

    fn creator(&self) -> String {
        format!("{}/{}", self.owner.namespace, self.owner.name)
    }

    /// Whether a refusal is to be got past by making the object anew. Flux does so for any invalid
    /// object, which would lose a good one to a typing error.
    fn replaces(&self, manifest: &Value, error: &ClusterError) -> bool {
        let signs = [
            "immutable",
            "Forbidden: updates to",
            "cannot change",
            "may not change",
            "may not be changed",
        ];
        let is_fixed = matches!(error, ClusterError::Refused { code: 400 | 403 | 422, message } if signs.iter().any(|sign| message.contains(sign)));
        is_fixed && (self.spec.force || asks(&manifest["metadata"], "force", "enabled"))
    }

    async fn replace(&self, name: &ObjectRef, manifest: &Value) -> Result<Object, ClusterError> {
        self.cluster.delete(name).await?;
        while self.cluster.get(name).await?.is_some() {
            tokio::time::sleep(std::time::Duration::from_millis(250)).await;
        }
        self.cluster.apply(MANAGER, manifest).await
    }

    /// Labels each manifest as ours, and makes its namespace fit its kind.
    pub async fn prepare(&self, mut manifests: Vec<Value>) -> Result<Vec<Value>, Halt> {
        for manifest in &mut manifests {
            let name = ObjectRef::of_manifest(manifest);
            let is_namespaced =
                self.cluster.is_namespaced(&name.kind).await.map_err(|e| failure(&name, &e))?;
            if is_namespaced && name.namespace.is_empty() {
                let message =
                    format!("{name} has no namespace; give it one, or set spec.targetNamespace");
                return Err(Halt::Failed(Reason::ReconciliationFailed, message));
            }
            let labels = json!({KUSTOMIZATION_NAME: self.owner.name, KUSTOMIZATION_NAMESPACE: self.owner.namespace});
            let mut common = json!(self.spec.common_metadata);
            merge_values(&mut common, json!({"labels": labels}));
            common
                .as_object_mut()
                .into_iter()
                .for_each(|parts| parts.retain(|_, part| *part != json!({})));
            merge_values(manifest, json!({"metadata": common}));
            if name.kind.is(&kinds::NAMESPACE) {
                let creator = match self.cluster.get(&name).await.map_err(|e| failure(&name, &e))? {
                    Some(live) => live.annotation(CREATED_BY).map(String::from),
                    None => Some(self.creator()),
                };
                if let Some(creator) = creator {
                    merge_values(
                        manifest,
                        json!({"metadata": {"annotations": {CREATED_BY: creator}}}),
                    );
                }
            }
            if let (false, Some(metadata)) = (is_namespaced, manifest["metadata"].as_object_mut()) {
                metadata.remove("namespace");
            }
        }
        Ok(manifests)
    }

    /// Finds an invalid object before any is changed. Other refusals may pass once more is applied.
    pub async fn rehearse(&self, manifests: &[Value]) -> Result<(), Halt> {
        let rehearse = async |manifest: &Value| match self.cluster.rehearse(MANAGER, manifest).await
        {
            Err(error @ ClusterError::Refused { code: 400 | 422 | 500, .. })
                if !self.replaces(manifest, &error) =>
            {
                let name = ObjectRef::of_manifest(manifest);
                let is_skipped = self.skips(&name, manifest).await.unwrap_or(false);
                if is_skipped { Ok(()) } else { Err(failure(&name, &error)) }
            }
            _ => Ok(()),
        };
        for some in manifests.chunks(AT_ONCE) {
            try_join_all(some.iter().map(&rehearse)).await?;
        }
        Ok(())
    }

    /// Gives the objects that were not skipped.
    pub async fn apply(&self, manifests: &[Value]) -> Result<Vec<Checked>, Halt> {
        let mut applied = Vec::new();
        for some in
            manifests.chunk_by(|a, b| rank(a) == rank(b)).flat_map(|equals| equals.chunks(AT_ONCE))
        {
            applied.extend(
                try_join_all(some.iter().map(|manifest| self.apply_one(manifest)))
                    .await?
                    .into_iter()
                    .flatten(),
            );
        }
        for crd in manifests.iter().filter(|m| ObjectRef::of_manifest(m).kind.is(&kinds::CRD)) {
            let served = self.cluster.await_crd(crd).await;
            served.map_err(|error| failure(&ObjectRef::of_manifest(crd), &error))?;
        }
        Ok(applied)
    }

    async fn skips(&self, name: &ObjectRef, manifest: &Value) -> Result<bool, ClusterError> {
        let is_off = |metadata: &Value| {
            asks(metadata, "reconcile", "disabled") || asks(metadata, "ssa", "ignore")
        };
        let own = &manifest["metadata"];
        let live = self.cluster.get(name).await?;
        Ok(is_off(own)
            || live.is_some_and(|live| {
                asks(own, "ssa", "ifnotpresent") || is_off(&json!(live.metadata))
            }))
    }

    async fn apply_one(&self, manifest: &Value) -> Result<Option<Checked>, Halt> {
        let name = ObjectRef::of_manifest(manifest);
        let apply = async {
            if self.skips(&name, manifest).await? {
                return Ok(false);
            }
            let live = match self.cluster.apply(MANAGER, manifest).await {
                Err(error) if self.replaces(manifest, &error) => {
                    self.replace(&name, manifest).await?
                }
                applied => applied?,
            };
            if !asks(&json!(live.metadata), "ssa", "merge")
                && let Some(managers) = claim_kubectls_fields(json!(live.metadata.managed_fields))
            {
                let patch = json!({"metadata": {"resourceVersion": live.metadata.resource_version, "managedFields": managers}});
                match self.cluster.merge(&name, &patch).await {
                    // It changed meanwhile; the next pass will see to it.
                    Err(error) if error.is_conflict() => {}
                    claimed => drop((claimed?, self.cluster.apply(MANAGER, manifest).await?)),
                }
            }
            Ok(true)
        };
        let is_applied = apply.await.map_err(|error| failure(&name, &error))?;
        Ok(is_applied.then(|| Checked::of_manifest(manifest)))
    }

    /// Deletes those of `objects` that still carry our labels and do not ask to be kept. Gives the
    /// namespaces that stay because someone else created them.
    pub async fn prune(&self, mut objects: Vec<ObjectRef>) -> Result<Vec<ObjectRef>, Halt> {
        objects.sort_by_key(|name| is_foundation(&name.kind));
        let mut foreign = Vec::new();
        for name in objects {
            let failed = |error| {
                Halt::at_target(Reason::PruneFailed, format_args!("cannot delete {name}"), &error)
            };
            let Some(live) = self.cluster.get(&name).await.map_err(failed)? else { continue };
            let is_ours = live.label(KUSTOMIZATION_NAME) == Some(&self.owner.name)
                && live.label(KUSTOMIZATION_NAMESPACE) == Some(&self.owner.namespace);
            let keeps = [("prune", "disabled"), ("reconcile", "disabled"), ("ssa", "ignore")];
            if !is_ours || keeps.iter().any(|(key, value)| asks(&json!(live.metadata), key, value))
            {
                continue;
            }
            if name.kind.is(&kinds::NAMESPACE)
                && live.annotation(CREATED_BY) != Some(&self.creator())
            {
                foreign.push(name);
            } else {
                self.cluster.delete(&name).await.map_err(failed)?;
            }
        }
        Ok(foreign)
    }
}

/// What someone added with kubectl is drift too. Once it is ours, the next apply removes it.
fn claim_kubectls_fields(managers: Value) -> Option<Vec<Value>> {
    let Value::Array(managers) = managers else { return None };
    let is_kubectl = |entry: &Value| {
        entry["manager"].as_str().is_some_and(|m| m.starts_with("kubectl"))
            && entry["subresource"].is_null()
    };
    let (theirs, mut kept): (Vec<_>, Vec<_>) = managers.into_iter().partition(is_kubectl);
    let ours = kept
        .iter_mut()
        .find(|entry| entry["manager"] == MANAGER && entry["operation"] == "Apply")?;
    for entry in &theirs {
        merge_values(&mut ours["fieldsV1"], entry["fieldsV1"].clone());
    }
    (!theirs.is_empty()).then_some(kept)
}
