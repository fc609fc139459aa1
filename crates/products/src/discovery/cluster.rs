//! What a cluster has, from its API.

use std::collections::{BTreeMap, BTreeSet};

use farside_api::{Kind, Object, ObjectRef, READY, Result, kinds};
use farside_cluster::Cluster;
use k8s_openapi::api::core::v1::{ConfigMap, PodSpec, PodTemplateSpec};
use k8s_openapi::api::rbac::v1::PolicyRule;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::jobs::policy_rule;

/// Each CNI, and the names of its DaemonSets, or their prefixes.
pub(super) const CNIS: [(&str, &[&str]); 5] = [
    ("Calico", &["calico-node", "canal", "rke2-canal"]),
    ("Flannel", &["kube-flannel", "flannel"]),
    ("OVN", &["ovnkube-node", "kube-ovn-cni"]),
    ("VPC-CNI", &["aws-node"]),
    ("OCI", &["vcn-native-ip-cni"]),
];
const DEFAULT_SRIOV_CONFIG: &str = "sriovdp-config";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterFacts {
    pub kubernetes: String,
    pub cni: Vec<String>,
    /// The CIDRs of Calico's pools.
    pub calico_pools: Vec<String>,
    pub cert_manager: Option<AddOn>,
    pub multus: Option<AddOn>,
    pub sriov_plugin: Option<AddOn>,
    /// Whether each is Ready.
    pub cluster_issuers: BTreeMap<String, bool>,
    /// As `namespace/name`.
    pub network_attachments: Vec<String>,
    /// The resources that the SR-IOV plugin is told to offer, and whether each is of scalable functions.
    pub sriov_resources: BTreeMap<String, bool>,
    /// Those of its ConfigMaps that are not JSON.
    pub broken_sriov_configs: Vec<String>,
    pub storage_classes: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AddOn {
    pub name: String,
    /// At least one of its pods is ready.
    pub ready: bool,
}

farside_api::views! {
    /// The spec of a Deployment or a DaemonSet.
    struct WorkloadSpec { template: PodTemplateSpec }
    struct WorkloadStatus { number_ready: Option<i64>, ready_replicas: Option<i64> }
    struct IpPoolSpec { cidr: Option<String>, disabled: bool }
}

/// All that [`ClusterFacts::read`] needs.
pub(super) fn rbac_rules() -> Vec<PolicyRule> {
    vec![
        policy_rule("apps", &["daemonsets", "deployments"], &["list"]),
        policy_rule("cert-manager.io", &["clusterissuers"], &["list"]),
        policy_rule("k8s.cni.cncf.io", &["network-attachment-definitions"], &["list"]),
        policy_rule("crd.projectcalico.org", &["ippools"], &["list"]),
        policy_rule("storage.k8s.io", &["storageclasses"], &["list"]),
        policy_rule("", &["configmaps"], &["get"]),
    ]
}

fn pod_spec(workload: &Object) -> PodSpec {
    workload.spec_view::<WorkloadSpec>().template.spec.unwrap_or_default()
}

/// The workloads that have one of `keywords` in their name or in an image's.
fn matching<'a>(workloads: &'a [Object], keywords: &[&str]) -> Vec<&'a Object> {
    let matches = |name: &str| keywords.iter().any(|keyword| name.contains(keyword));
    let is_match = |workload: &&Object| {
        let mut images = pod_spec(workload).containers.into_iter().filter_map(|c| c.image);
        matches(workload.name()) || images.any(|image| matches(&image))
    };
    workloads.iter().filter(is_match).collect()
}

/// Prefers a ready one, as some add-ons have a DaemonSet for each architecture.
fn add_on(workloads: &[&Object]) -> Option<AddOn> {
    let describe = |workload: &&Object| {
        let status: WorkloadStatus = workload.status_view();
        let ready = status.number_ready.or(status.ready_replicas) > Some(0);
        AddOn { name: workload.object_ref().to_string(), ready }
    };
    workloads.iter().map(describe).max_by_key(|add_on| add_on.ready)
}

/// The name of an entry in the SR-IOV plugin's hand-written configuration, and whether it offers
/// scalable functions.
fn sriov_resource(entry: &Value) -> Option<(String, bool)> {
    // Selectors are one object, or a list of them.
    let selectors = &entry["selectors"];
    let selectors = selectors.as_array().map_or(std::slice::from_ref(selectors), Vec::as_slice);
    let mut types =
        selectors.iter().filter_map(|selector| selector["auxTypes"].as_array()).flatten();
    let is_scalable = entry["deviceType"] == "auxNetDevice" && types.any(|type_| type_ == "sf");
    Some((entry["resourceName"].as_str()?.into(), is_scalable))
}

impl ClusterFacts {
    pub async fn read(cluster: &Cluster) -> Result<Self> {
        let list = async |kind: Kind| match cluster.list(&kind, "", "").await {
            Err(error) if error.is_not_found() => Ok(Vec::new()),
            listed => listed,
        };
        let daemon_sets = list(kinds::DAEMON_SET).await?;
        let deployments = list(kinds::DEPLOYMENT).await?;
        let issuers = list(Kind::new("cert-manager.io/v1", "ClusterIssuer")).await?;
        let networks = list(Kind::new("k8s.cni.cncf.io/v1", "NetworkAttachmentDefinition")).await?;
        let pools = list(Kind::new("crd.projectcalico.org/v1", "IPPool")).await?;
        let kubernetes = cluster.send(cluster.client().apiserver_version()).await?.git_version;
        let classes = list(Kind::new("storage.k8s.io/v1", "StorageClass")).await?;

        let is_installed = |prefix: &&str| {
            // Amazon's other DaemonSets have the same prefix.
            let mut names = daemon_sets.iter().map(Object::name);
            names.any(|name| name == *prefix || (*prefix != "aws-node" && name.starts_with(prefix)))
        };
        let cnis = CNIS.iter().filter(|(_, prefixes)| prefixes.iter().any(is_installed));
        let pools = pools.iter().map(Object::spec_view::<IpPoolSpec>).filter(|pool| !pool.disabled);
        let cert_manager = ["cert-manager-controller", "jetstack-cert-manager"];
        let mut multus = matching(&daemon_sets, &["multus-cni", "kube-multus", "rke2-multus"]);
        multus.extend(daemon_sets.iter().filter(|daemon_set| daemon_set.name() == "multus"));
        let plugins =
            matching(&daemon_sets, &["sriov-network-device-plugin", "sriov-device-plugin"]);
        let readiness =
            |issuer: &Object| (issuer.name().into(), issuer.conditions().is_true(READY));
        let full_name = |network: &Object| format!("{}/{}", network.namespace(), network.name());
        let mut facts = Self {
            kubernetes,
            cni: cnis.map(|(cni, _)| cni.to_string()).collect(),
            calico_pools: pools.filter_map(|pool| pool.cidr).collect(),
            cert_manager: add_on(&matching(&deployments, &cert_manager)),
            multus: add_on(&multus),
            sriov_plugin: add_on(&plugins),
            cluster_issuers: issuers.iter().map(readiness).collect(),
            network_attachments: networks.iter().map(full_name).collect(),
            storage_classes: classes.iter().map(|class| class.name().into()).collect(),
            ..Self::default()
        };
        facts.read_sriov_configs(cluster, &plugins).await?;
        Ok(facts)
    }

    async fn read_sriov_configs(&mut self, cluster: &Cluster, plugins: &[&Object]) -> Result<()> {
        let config_map = |namespace, name: &str| ObjectRef::new(kinds::CONFIG_MAP, namespace, name);
        let mut names = BTreeSet::from([config_map("kube-system", DEFAULT_SRIOV_CONFIG)]);
        for plugin in plugins {
            let volumes = pod_spec(plugin).volumes.into_iter().flatten();
            let sources = volumes.filter_map(|volume| volume.config_map);
            let named = sources.filter(|source| !source.name.is_empty());
            names.extend(named.map(|source| config_map(plugin.namespace(), &source.name)));
        }
        for name in names {
            let found = cluster.get(&name).await?.and_then(|found| found.parse::<ConfigMap>().ok());
            for text in found.and_then(|found| found.data).unwrap_or_default().values() {
                let config = serde_json::from_str::<Value>(text);
                self.broken_sriov_configs.extend(config.is_err().then(|| name.to_string()));
                let entries = config.iter().filter_map(|config| config["resourceList"].as_array());
                self.sriov_resources.extend(entries.flatten().filter_map(sriov_resource));
            }
        }
        Ok(())
    }
}
