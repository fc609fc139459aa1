//! Flux's kinds, with the fields that the embedded engine implements.

mod actions;
mod helm_release;
mod kustomization;
mod notification;
mod patch;
mod source;
mod verification;

pub use actions::*;
pub use helm_release::*;
pub use kustomization::*;
pub use notification::*;
pub use patch::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use source::*;
pub use verification::*;

use crate::{Conditions, Kind, ObjectRef, kinds};

pub const FINALIZER: &str = "finalizers.fluxcd.io";
/// A new value asks for a reconcile now.
pub const REQUESTED_AT: &str = "reconcile.fluxcd.io/requestedAt";
/// Each counts when it equals requestedAt: one forces an upgrade, the other resets the failures.
pub const FORCE_AT: &str = "reconcile.fluxcd.io/forceAt";
pub const RESET_AT: &str = "reconcile.fluxcd.io/resetAt";
/// `true` on a Secret of values: messages hide only those of them that look like secrets.
pub const MOSTLY_PUBLIC: &str = "farside.dev/mostly-public";

/// A key in a Secret of values. It lists in JSON the paths of the only values that messages hide.
pub const MASKED_PATHS: &str = "farside.dev.masked-paths";

/// True, with what was left, after a change of cluster that could not remove it.
pub const ORPHANED: &str = "Orphaned";
pub const HEALTHY: &str = "Healthy";
pub const RELEASED: &str = "Released";
pub const REMEDIATED: &str = "Remediated";
pub const TEST_SUCCESS: &str = "TestSuccess";
pub const SOURCE_VERIFIED: &str = "SourceVerified";
pub const DRIFTED: &str = "Drifted";

/// The reasons of Flux's conditions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum Reason {
    AccessDenied,
    ArtifactFailed,
    AuthenticationFailed,
    BuildFailed,
    DependencyNotReady,
    DriftCorrected,
    DriftDetected,
    Failed,
    GitOperationFailed,
    HealthCheckCanceled,
    HealthCheckFailed,
    IndexationFailed,
    InstallFailed,
    InstallSucceeded,
    InvalidCELExpression,
    InvalidCommitSignature,
    InvalidConfig,
    InvalidGitObject,
    InvalidTagSignature,
    InvalidVerificationMode,
    MissingRollbackTarget,
    NewArtifact,
    NoDriftDetected,
    NotificationDispatchFailed,
    OCIArtifactPullFailed,
    PendingRelease,
    Progressing,
    ProgressingWithRetry,
    PruneFailed,
    ReconciliationFailed,
    ReconciliationSucceeded,
    RESTClientError,
    RetriesExceeded,
    RollbackFailed,
    RollbackSucceeded,
    SourceNotReady,
    StateError,
    StorageOperationFailed,
    Succeeded,
    TestFailed,
    TestSucceeded,
    TokenNotFound,
    UninstallFailed,
    UninstallSucceeded,
    UpgradeFailed,
    UpgradeSucceeded,
    URLInvalid,
    ValuesError,
    VerificationError,
    // Flux does not have these.
    ClusterUnreachable,
    DependencyCycle,
    InvalidSpec,
    LeftBehind,
    UnsupportedField,
}

/// The status fields that all of Flux's kinds have.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommonStatus {
    /// The last generation that succeeded or stalled.
    pub observed_generation: Option<i64>,
    /// Ready, with Reconciling or Stalled where they apply.
    #[serde(default)]
    pub conditions: Conditions,
    /// The last value of the requestedAt annotation that was acted on.
    pub last_handled_reconcile_at: Option<String>,
}

/// An object in the same namespace.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct LocalRef {
    /// The object's name.
    pub name: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ValuesKind {
    ConfigMap,
    Secret,
}

impl ValuesKind {
    pub fn object_ref(self, namespace: &str, name: &str) -> ObjectRef {
        let kind = if self == Self::Secret { kinds::SECRET } else { kinds::CONFIG_MAP };
        ObjectRef::new(kind, namespace, name)
    }
}

/// Another object of the same kind.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Dependency {
    /// The object's name.
    pub name: String,
    /// The object's namespace, if it is another. Only a trusted namespace may name one.
    pub namespace: Option<String>,
    /// CEL over `self` and `dep`, in place of the test that it is Ready.
    pub ready_expr: Option<String>,
}

/// How to assess the health of a kind, in CEL over the object's top-level fields.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HealthExpression {
    /// The kind's apiVersion, of which only the group counts.
    pub api_version: String,
    /// The kind; by default every kind of the group.
    pub kind: Option<String>,
    /// True once the object is healthy.
    pub current: String,
    /// True while it is progressing. It is evaluated first.
    pub in_progress: Option<String>,
    /// True if it has failed. It is evaluated second.
    pub failed: Option<String>,
}

pub(crate) fn any_map(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

pub(crate) fn any_maps(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "array", "items": any_map(generator)})
}

impl Dependency {
    pub fn resolve(&self, from: &ObjectRef) -> ObjectRef {
        ObjectRef::new(from.kind.clone(), or(&self.namespace, &from.namespace), &self.name)
    }
}

/// A source of files or charts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SourceRef {
    /// The source's apiVersion. Its group must be Flux's.
    pub api_version: Option<String>,
    /// The source's kind.
    pub kind: String,
    /// The source's name.
    pub name: String,
    /// The source's namespace, if it is another. Only a trusted namespace may name one.
    pub namespace: Option<String>,
}

impl SourceRef {
    pub fn resolve(&self, namespace: &str) -> ObjectRef {
        // As in Flux, the version that the reference names does not matter.
        let group = or(&self.api_version, "source.toolkit.fluxcd.io").split('/').next();
        let kind = Kind::new(format!("{}/v1", group.unwrap_or_default()), &self.kind);
        ObjectRef::new(kind, or(&self.namespace, namespace), &self.name)
    }
}

/// The cluster to deliver to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubeConfigRef {
    /// The Secret, in the same namespace, that holds a self-contained kubeconfig.
    pub secret_ref: Option<SecretKeyRef>,
}

/// Which cluster a Flux object delivers to, and as whom: two fields of its spec.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Access {
    pub kube_config: Option<KubeConfigRef>,
    pub service_account_name: Option<String>,
}

impl Access {
    pub fn from_object(object: &crate::Object) -> Self {
        // One that does not decode must not be taken for the hub itself.
        let named =
            |field| KubeConfigRef::deserialize(field).unwrap_or(KubeConfigRef { secret_ref: None });
        let account = object.text("/spec/serviceAccountName").filter(|name| !name.is_empty());
        Self {
            kube_config: object.at("/spec/kubeConfig").map(named),
            service_account_name: account.map(String::from),
        }
    }

    /// By the kubeconfig in a Secret.
    pub fn with_kubeconfig(secret: String) -> Self {
        let secret_ref = Some(SecretKeyRef { name: secret, key: None });
        Self { kube_config: Some(KubeConfigRef { secret_ref }), service_account_name: None }
    }
}

/// The cluster that holds what was delivered.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeliveredTo {
    /// What the spec's field of this name said then.
    pub kube_config: Option<KubeConfigRef>,
    /// What the spec's field of this name said then.
    pub service_account_name: Option<String>,
    /// The address in that kubeconfig.
    pub server: Option<String>,
}

impl DeliveredTo {
    pub fn access(&self) -> Access {
        Access {
            kube_config: self.kube_config.clone(),
            service_account_name: self.service_account_name.clone(),
        }
    }
}

/// One key of a Secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SecretKeyRef {
    /// The Secret's name.
    pub name: String,
    /// The key; by default `value`, then `value.yaml`.
    pub key: Option<String>,
}

/// Go does not tell an empty string from an absent one, so neither do Flux's users.
pub fn non_empty(field: &Option<String>) -> Option<&str> {
    field.as_deref().filter(|text| !text.is_empty())
}

fn or<'a>(field: &'a Option<String>, default: &'a str) -> &'a str {
    non_empty(field).unwrap_or(default)
}
