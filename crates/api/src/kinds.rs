//! The kinds that Farside knows by name.

use std::borrow::Cow;

/// An apiVersion and a kind.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Kind {
    pub api_version: Cow<'static, str>,
    pub name: Cow<'static, str>,
}

impl Kind {
    pub const fn from_static(api_version: &'static str, name: &'static str) -> Self {
        Self { api_version: Cow::Borrowed(api_version), name: Cow::Borrowed(name) }
    }

    pub fn new(api_version: impl Into<String>, name: impl Into<String>) -> Self {
        Self { api_version: api_version.into().into(), name: name.into().into() }
    }

    /// Empty for the core group.
    pub fn group(&self) -> &str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    pub fn version(&self) -> &str {
        self.api_version.split_once('/').map_or(&self.api_version, |(_, version)| version)
    }

    /// Whether a CRD or an extension defines it, and not Kubernetes itself.
    pub fn is_custom(&self) -> bool {
        self.group().contains('.') && !self.group().ends_with(".k8s.io")
    }

    /// The same kind, in any version.
    pub fn is(&self, other: &Kind) -> bool {
        self.name == other.name && self.group() == other.group()
    }
}

pub const CONFIG_MAP: Kind = Kind::from_static("v1", "ConfigMap");
pub const NAMESPACE: Kind = Kind::from_static("v1", "Namespace");
pub const NODE: Kind = Kind::from_static("v1", "Node");
pub const POD: Kind = Kind::from_static("v1", "Pod");
pub const EVENT: Kind = Kind::from_static("v1", "Event");
pub const SECRET: Kind = Kind::from_static("v1", "Secret");
pub const SERVICE: Kind = Kind::from_static("v1", "Service");
pub const VOLUME_CLAIM: Kind = Kind::from_static("v1", "PersistentVolumeClaim");
pub const DAEMON_SET: Kind = Kind::from_static("apps/v1", "DaemonSet");
pub const DEPLOYMENT: Kind = Kind::from_static("apps/v1", "Deployment");
pub const REPLICA_SET: Kind = Kind::from_static("apps/v1", "ReplicaSet");
pub const STATEFUL_SET: Kind = Kind::from_static("apps/v1", "StatefulSet");
pub const JOB: Kind = Kind::from_static("batch/v1", "Job");
pub const LEASE: Kind = Kind::from_static("coordination.k8s.io/v1", "Lease");
pub const CRD: Kind = Kind::from_static("apiextensions.k8s.io/v1", "CustomResourceDefinition");

pub const GIT_REPOSITORY: Kind = Kind::from_static("source.toolkit.fluxcd.io/v1", "GitRepository");
pub const HELM_REPOSITORY: Kind =
    Kind::from_static("source.toolkit.fluxcd.io/v1", "HelmRepository");
pub const ALERT: Kind = Kind::from_static("notification.toolkit.fluxcd.io/v1beta3", "Alert");
pub const PROVIDER: Kind = Kind::from_static("notification.toolkit.fluxcd.io/v1beta3", "Provider");
pub const RECEIVER: Kind = Kind::from_static("notification.toolkit.fluxcd.io/v1", "Receiver");
pub const OCI_REPOSITORY: Kind = Kind::from_static("source.toolkit.fluxcd.io/v1", "OCIRepository");
pub const HELM_CHART: Kind = Kind::from_static("source.toolkit.fluxcd.io/v1", "HelmChart");
pub const KUSTOMIZATION: Kind =
    Kind::from_static("kustomize.toolkit.fluxcd.io/v1", "Kustomization");
pub const HELM_RELEASE: Kind = Kind::from_static("helm.toolkit.fluxcd.io/v2", "HelmRelease");

pub const SITE: Kind = Kind::from_static("farside.dev/v1alpha1", "Site");
pub const REGISTRATION: Kind = Kind::from_static("farside.dev/v1alpha1", "Registration");
pub const APP: Kind = Kind::from_static("farside.dev/v1alpha1", "App");
pub const APP_PACKAGE: Kind = Kind::from_static("farside.dev/v1alpha1", "AppPackage");
pub const APP_SET: Kind = Kind::from_static("farside.dev/v1alpha1", "AppSet");
pub const ROLLOUT: Kind = Kind::from_static("farside.dev/v1alpha1", "Rollout");
pub const PRODUCT: Kind = Kind::from_static("farside.dev/v1alpha1", "Product");
pub const PRODUCT_INSTANCE: Kind = Kind::from_static("farside.dev/v1alpha1", "ProductInstance");
pub const COMPONENT: Kind = Kind::from_static("farside.dev/v1alpha1", "Component");
pub const RELEASE: Kind = Kind::from_static("farside.dev/v1alpha1", "Release");

pub const NF_DEPLOYMENT: Kind = Kind::from_static("workload.nephio.org/v1alpha2", "NFDeployment");
pub const NF_DEPLOYMENT_V1ALPHA1: Kind =
    Kind::from_static("workload.nephio.org/v1alpha1", "NFDeployment");
pub const NF_CONFIG: Kind = Kind::from_static("workload.nephio.org/v1alpha1", "NFConfig");
pub const WORKLOAD_CLUSTER: Kind =
    Kind::from_static("infra.nephio.org/v1alpha1", "WorkloadCluster");
