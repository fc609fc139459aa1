//! What a cluster has, from its API.

use std::collections::{BTreeMap, BTreeSet};

use farside_api::{Kind, Object, ObjectRef, READY, kinds};
use farside_cluster::{Cluster, ClusterError};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Each CNI, and the names of its DaemonSets, or how those start.
pub(super) const CNIS: [(&str, &[&str]); 5] = [
    ("Calico", &["calico-node", "canal", "rke2-canal"]),
    ("Flannel", &["kube-flannel", "flannel"]),
    ("OVN", &["ovnkube-node", "kube-ovn-cni"]),
    ("VPC-CNI", &["aws-node"]),
    ("OCI", &["vcn-native-ip-cni"]),
];
const USUAL_SRIOV_CONFIG: &str = "sriovdp-config";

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

/// All that [`ClusterFacts::read`] needs.
pub(super) fn rights() -> Value {
    let lists = |group: &str, resources: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": ["list"]});
    json!([
        lists("apps", &["daemonsets", "deployments"]),
        lists("cert-manager.io", &["clusterissuers"]),
        lists("k8s.cni.cncf.io", &["network-attachment-definitions"]),
        lists("crd.projectcalico.org", &["ippools"]),
        lists("storage.k8s.io", &["storageclasses"]),
        {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]},
    ])
}

/// The workloads that have one of `marks` in their name or in an image's.
fn having<'a>(
    workloads: &'a [Object],
    marks: &'a [&str],
) -> impl Iterator<Item = &'a Object> + Clone {
    workloads.iter().filter(|workload| {
        let images = workload
            .items("/spec/template/spec/containers")
            .iter()
            .filter_map(|own| own["image"].as_str());
        images.chain([workload.name()]).any(|name| marks.iter().any(|mark| name.contains(mark)))
    })
}

/// One that runs, if any does: some come as a DaemonSet for each processor.
fn add_on<'a>(workloads: impl Iterator<Item = &'a Object>) -> Option<AddOn> {
    let ready = |own: &Object| {
        own.integer("/status/numberReady").or(own.integer("/status/readyReplicas")) > Some(0)
    };
    workloads
        .map(|own| AddOn { name: own.reference().to_string(), ready: ready(own) })
        .max_by_key(|own| own.ready)
}

fn is_scalable(resource: &Value) -> bool {
    // Selectors are one object, or a list of them.
    let selectors = resource["selectors"]
        .as_array()
        .map_or(std::slice::from_ref(&resource["selectors"]), Vec::as_slice);
    resource["deviceType"] == "auxNetDevice"
        && selectors
            .iter()
            .any(|own| own["auxTypes"].as_array().is_some_and(|all| all.contains(&"sf".into())))
}

impl ClusterFacts {
    pub async fn read(cluster: &Cluster) -> Result<Self, String> {
        Self::try_read(cluster).await.map_err(|error| error.to_string())
    }

    async fn try_read(cluster: &Cluster) -> Result<Self, ClusterError> {
        let list = async |kind: Kind| match cluster.list(&kind, "", "").await {
            Err(error) if error.is_not_found() => Ok(Vec::new()),
            listed => listed,
        };
        let (daemons, deployments) =
            (list(kinds::DAEMON_SET).await?, list(kinds::DEPLOYMENT).await?);
        let has = |start: &&str| {
            // Amazon's other DaemonSets start with the same words.
            daemons.iter().any(|own| {
                own.name() == *start || (*start != "aws-node" && own.name().starts_with(start))
            })
        };
        let plugins = having(&daemons, &["sriov-network-device-plugin", "sriov-device-plugin"]);
        let issuers = list(Kind::new("cert-manager.io/v1", "ClusterIssuer")).await?;
        let attachments =
            list(Kind::new("k8s.cni.cncf.io/v1", "NetworkAttachmentDefinition")).await?;
        let pools = list(Kind::new("crd.projectcalico.org/v1", "IPPool")).await?;
        let pools = pools.iter().filter(|pool| pool.body["spec"]["disabled"] != true);
        let mut facts = Self {
            kubernetes: cluster.send(cluster.client().apiserver_version()).await?.git_version,
            cni: CNIS
                .iter()
                .filter(|(_, names)| names.iter().any(has))
                .map(|(cni, _)| cni.to_string())
                .collect(),
            calico_pools: pools.filter_map(|pool| Some(pool.text("/spec/cidr")?.into())).collect(),
            cert_manager: add_on(having(
                &deployments,
                &["cert-manager-controller", "jetstack-cert-manager"],
            )),
            multus: add_on(
                having(&daemons, &["multus-cni", "kube-multus", "rke2-multus"])
                    .chain(daemons.iter().filter(|own| own.name() == "multus")),
            ),
            sriov_plugin: add_on(plugins.clone()),
            cluster_issuers: issuers
                .iter()
                .map(|own| (own.name().into(), own.conditions().is_true(READY)))
                .collect(),
            network_attachments: attachments
                .iter()
                .map(|own| format!("{}/{}", own.namespace(), own.name()))
                .collect(),
            storage_classes: list(Kind::new("storage.k8s.io/v1", "StorageClass"))
                .await?
                .iter()
                .map(|own| own.name().into())
                .collect(),
            ..Self::default()
        };
        let mut configs =
            BTreeSet::from([ObjectRef::new(kinds::CONFIG_MAP, "kube-system", USUAL_SRIOV_CONFIG)]);
        for plugin in plugins {
            let names = plugin
                .items("/spec/template/spec/volumes")
                .iter()
                .filter_map(|own| own["configMap"]["name"].as_str());
            configs.extend(
                names.map(|name| ObjectRef::new(kinds::CONFIG_MAP, plugin.namespace(), name)),
            );
        }
        for name in configs {
            let found = cluster.get(&name).await?.unwrap_or_default();
            for text in found.body["data"].as_object().into_iter().flat_map(|data| data.values()) {
                let config = serde_json::from_str::<Value>(text.as_str().unwrap_or_default());
                facts.broken_sriov_configs.extend(config.is_err().then(|| name.to_string()));
                let resource = |own: &Value| {
                    Some((own["resourceName"].as_str()?.to_owned(), is_scalable(own)))
                };
                facts.sriov_resources.extend(
                    config.unwrap_or_default()["resourceList"]
                        .as_array()
                        .into_iter()
                        .flatten()
                        .filter_map(resource),
                );
            }
        }
        Ok(facts)
    }
}
