//! Server-side apply and pruning, under the labels, annotations and field manager that Flux uses.

use std::cmp::Reverse;
use std::time::Instant;

use farside_api::flux::{KUSTOMIZATION_NAME, KUSTOMIZATION_NAMESPACE, KustomizationSpec, Reason};
use farside_api::{Kind, Object, ObjectRef, kinds};
use farside_cluster::{Cluster, ClusterError};
use farside_manifest::merge_values;
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::error::{ReconcileError, ReconcileResult, retryable, target_error};
use crate::managed_fields::take_over;
use crate::wait::HealthTarget;

/// The same as Flux's, so that either can take over from the other.
const MANAGER: &str = "kustomize-controller";
const BATCH_SIZE: usize = 4;
/// On a namespace, the `<namespace>/<name>` of the Kustomization that created it. No other prunes it.
const CREATED_BY: &str = "farside.dev/created-by";

fn is_cluster_definition(kind: &Kind) -> bool {
    kind.is(&kinds::NAMESPACE)
        || kind.is(&kinds::CRD)
        || kind.name == "ClusterRole"
        || kind.name.ends_with("Class") && !kind.is_custom()
}

/// Namespaces, CRDs, ClusterRoles and classes; then the rest, with what pods and bindings need ahead of them, and with
/// webhooks last, as their servers cannot answer yet.
pub(super) fn stages(manifests: Vec<Value>) -> [Vec<Value>; 2] {
    let is_first =
        |manifest: &Value| is_cluster_definition(&ObjectRef::from_manifest(manifest).kind);
    let (first, mut rest): (Vec<_>, Vec<_>) = manifests.into_iter().partition(is_first);
    rest.sort_by_key(order_of);
    [first, rest]
}

fn order_of(manifest: &Value) -> u8 {
    apply_order(manifest["kind"].as_str().unwrap_or_default())
}

fn apply_order(kind: &str) -> u8 {
    match kind {
        "ServiceAccount" | "Role" | "ClusterRole" | "ResourceQuota" | "LimitRange" => 0,
        kind if kind.ends_with("Class") => 0,
        "RoleBinding" | "ClusterRoleBinding" | "ConfigMap" | "Secret" | "Service" => 1,
        kind if kind.ends_with("WebhookConfiguration") => 3,
        _ => 2,
    }
}

/// Whether an object's label or annotation `kustomize.toolkit.fluxcd.io/<key>` is `value`.
pub(super) fn has_directive(metadata: &Value, key: &str, value: &str) -> bool {
    let key = format!("kustomize.toolkit.fluxcd.io/{key}");
    ["labels", "annotations"]
        .iter()
        .any(|field| metadata[field][&key].as_str().is_some_and(|v| v.eq_ignore_ascii_case(value)))
}

fn apply_error(name: &ObjectRef, error: ClusterError) -> ReconcileError {
    let step = format!("cannot apply {name}");
    match error {
        // The API server quotes the values that it finds fault with.
        ClusterError::Refused { code: code @ (400 | 422 | 500), .. }
            if name.kind.is(&kinds::SECRET) =>
        {
            let advice = "`kubectl apply --dry-run=server` shows why";
            let message = format!("{step}: it is invalid (HTTP {code}); {advice}");
            retryable(Reason::ReconciliationFailed, message)
        }
        _ => target_error(Reason::ReconciliationFailed, &step, error),
    }
}

/// Others may pass once more is applied, such as that of a pod whose ServiceAccount is not there yet.
fn is_final_refusal(error: &ClusterError) -> bool {
    match error {
        ClusterError::Refused { code: 403, message } => !message.contains("not found"),
        _ => matches!(error, ClusterError::Refused { code: 400 | 422 | 500, .. }),
    }
}

pub(super) struct Applier<'a> {
    cluster: &'a Cluster,
    owner: ObjectRef,
    spec: &'a KustomizationSpec,
}

impl<'a> Applier<'a> {
    pub fn new(cluster: &'a Cluster, owner: &Object, spec: &'a KustomizationSpec) -> Self {
        Self { cluster, owner: owner.object_ref(), spec }
    }

    fn creator(&self) -> String {
        format!("{}/{}", self.owner.namespace, self.owner.name)
    }

    /// Whether a refused object must be deleted and created again. Flux does so for any invalid
    /// object, which would lose a good one to a typing error.
    fn should_replace(&self, manifest: &Value, error: &ClusterError) -> bool {
        let markers = [
            "immutable",
            "Forbidden: updates to",
            "cannot change",
            "may not change",
            "may not be changed",
        ];
        let is_immutable = matches!(error, ClusterError::Refused { code: 400 | 403 | 422, message } if markers.iter().any(|marker| message.contains(marker)));
        is_immutable
            && (self.spec.force || has_directive(&manifest["metadata"], "force", "enabled"))
    }

    async fn replace(&self, name: &ObjectRef, manifest: &Value) -> Result<Object, ClusterError> {
        self.cluster.delete(name).await?;
        let deadline = Instant::now() + self.spec.timeout();
        while self.cluster.get(name).await?.is_some() && Instant::now() < deadline {
            tokio::time::sleep(std::time::Duration::from_millis(250)).await;
        }
        self.cluster.apply(MANAGER, manifest).await
    }

    /// Labels each manifest as ours, and makes its namespace fit its kind.
    pub async fn prepare(&self, mut manifests: Vec<Value>) -> ReconcileResult<Vec<Value>> {
        for manifest in &mut manifests {
            let name = ObjectRef::from_manifest(manifest);
            let failed = |error| apply_error(&name, error);
            let is_namespaced = self.cluster.is_namespaced(&name.kind).await.map_err(failed)?;
            if is_namespaced && name.namespace.is_empty() {
                let message =
                    format!("{name} has no namespace; give it one, or set spec.targetNamespace");
                return Err(retryable(Reason::ReconciliationFailed, message));
            }
            let mut metadata = self.spec.common_metadata.to_object_meta();
            let labels = metadata.labels.get_or_insert_default();
            labels.insert(KUSTOMIZATION_NAME.into(), self.owner.name.clone());
            labels.insert(KUSTOMIZATION_NAMESPACE.into(), self.owner.namespace.clone());
            if name.kind.is(&kinds::NAMESPACE) {
                let creator = match self.cluster.get(&name).await.map_err(failed)? {
                    Some(live) => live.annotation(CREATED_BY).map(String::from),
                    None => Some(self.creator()),
                };
                let annotations = &mut metadata.annotations;
                if let Some(creator) = creator {
                    annotations.get_or_insert_default().insert(CREATED_BY.into(), creator);
                }
            }
            merge_values(manifest, json!({"metadata": metadata}));
            if let (false, Some(metadata)) = (is_namespaced, manifest["metadata"].as_object_mut()) {
                metadata.remove("namespace");
            }
        }
        Ok(manifests)
    }

    /// Finds an invalid or a forbidden object before any is changed.
    pub async fn dry_run(&self, manifests: &[Value]) -> ReconcileResult<()> {
        let dry_run = async |manifest: &Value| {
            let name = ObjectRef::from_manifest(manifest);
            if let Err(error) = self.cluster.apply_dry_run(MANAGER, manifest).await
                && is_final_refusal(&error)
                && !self.should_replace(manifest, &error)
                && !self.should_skip(&name, manifest).await.unwrap_or(false)
            {
                return Err(apply_error(&name, error));
            }
            Ok(())
        };
        for batch in manifests.chunks(BATCH_SIZE) {
            try_join_all(batch.iter().map(&dry_run)).await?;
        }
        Ok(())
    }

    /// Gives the objects that were not skipped.
    pub async fn apply(&self, manifests: &[Value]) -> ReconcileResult<Vec<HealthTarget>> {
        let mut applied = Vec::new();
        let groups = manifests.chunk_by(|a, b| order_of(a) == order_of(b));
        for batch in groups.flat_map(|group| group.chunks(BATCH_SIZE)) {
            let results = try_join_all(batch.iter().map(|manifest| self.apply_one(manifest)));
            applied.extend(results.await?.into_iter().flatten());
        }
        for manifest in manifests {
            let name = ObjectRef::from_manifest(manifest);
            if name.kind.is(&kinds::CRD) {
                self.cluster
                    .await_crd(manifest)
                    .await
                    .map_err(|error| apply_error(&name, error))?;
            }
        }
        Ok(applied)
    }

    async fn should_skip(&self, name: &ObjectRef, manifest: &Value) -> Result<bool, ClusterError> {
        let is_disabled = |metadata: &Value| {
            has_directive(metadata, "reconcile", "disabled")
                || has_directive(metadata, "ssa", "ignore")
        };
        let metadata = &manifest["metadata"];
        let live = self.cluster.get(name).await?;
        Ok(is_disabled(metadata)
            || live.is_some_and(|live| {
                has_directive(metadata, "ssa", "ifnotpresent") || is_disabled(&json!(live.metadata))
            }))
    }

    async fn apply_one(&self, manifest: &Value) -> ReconcileResult<Option<HealthTarget>> {
        let name = ObjectRef::from_manifest(manifest);
        let apply = async {
            if self.should_skip(&name, manifest).await? {
                return Ok(None);
            }
            let live = match self.cluster.apply(MANAGER, manifest).await {
                Err(error) if self.should_replace(manifest, &error) => {
                    self.replace(&name, manifest).await?
                }
                applied => applied?,
            };
            if !has_directive(&json!(live.metadata), "ssa", "merge") {
                // What someone added with kubectl is drift too. Once it is ours, an apply removes it.
                let is_kubectl =
                    |name: &str| name.starts_with("kubectl") || name == "before-first-apply";
                match take_over(self.cluster, &live, MANAGER, is_kubectl).await {
                    // It changed meanwhile; the next reconcile will see to it.
                    Err(error) if error.is_conflict() => {}
                    Ok(false) => {}
                    taken => drop((taken?, self.cluster.apply(MANAGER, manifest).await?)),
                }
            }
            Ok(Some(HealthTarget::applied(manifest, live)))
        };
        apply.await.map_err(|error| apply_error(&name, error))
    }

    /// The version in the inventory may no longer be served.
    async fn get_in_any_version(&self, name: &ObjectRef) -> Result<Option<Object>, ClusterError> {
        match self.cluster.get(name).await? {
            None if !name.kind.group().is_empty()
                && let Some(kind) = self.cluster.served_version(&name.kind).await? =>
            {
                self.cluster.get(&ObjectRef { kind, ..name.clone() }).await
            }
            found => Ok(found),
        }
    }

    /// Deletes those of `objects` that still carry our labels and do not ask to be kept. Gives the
    /// namespaces that stay because someone else created them.
    pub async fn prune(&self, mut objects: Vec<ObjectRef>) -> ReconcileResult<Vec<ObjectRef>> {
        objects.sort_by_key(|name| {
            (is_cluster_definition(&name.kind), Reverse(apply_order(&name.kind.name)))
        });
        let mut foreign = Vec::new();
        for name in objects {
            let step = format!("cannot delete {name}");
            let failed = |error| target_error(Reason::PruneFailed, &step, error);
            let Some(live) = self.get_in_any_version(&name).await.map_err(failed)? else {
                continue;
            };
            let name = live.object_ref();
            let is_ours = live.label(KUSTOMIZATION_NAME) == Some(&self.owner.name)
                && live.label(KUSTOMIZATION_NAMESPACE) == Some(&self.owner.namespace);
            let keeps = [("prune", "disabled"), ("reconcile", "disabled"), ("ssa", "ignore")];
            let metadata = json!(live.metadata);
            if !is_ours || keeps.iter().any(|(key, value)| has_directive(&metadata, key, value)) {
                continue;
            }
            let is_creator = live.annotation(CREATED_BY) == Some(&self.creator());
            if name.kind.is(&kinds::NAMESPACE) && !is_creator {
                foreign.push(name);
            } else {
                self.cluster.delete(&name).await.map_err(failed)?;
            }
        }
        Ok(foreign)
    }
}
