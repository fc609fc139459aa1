//! An instance's durable state. It is a ConfigMap in Farside's namespace, out of a tenant's reach.

use farside_api::product::{ComponentSpec, ProductRegistry};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{Cluster, ClusterError, SYSTEM_NAMESPACE};
use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::MANAGER;
use crate::crds::RequiredCrds;
use crate::discovery::DiscoverySnapshot;

/// It also gives the version of the format.
const KEY: &str = "v1.json";
const INSTANCE_UID: &str = "farside.dev/instance-uid";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct InstanceState {
    #[serde(rename = "survey")]
    pub snapshot: Option<DiscoverySnapshot>,
    /// With the uid of their Product, so that a restart needs no registry.
    pub crds: Option<(String, RequiredCrds)>,
    #[serde(rename = "delivered")]
    pub admitted: Option<AdmittedSpec>,
}

/// The last spec that passed preflight.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct AdmittedSpec {
    pub version: String,
    pub registry: ProductRegistry,
    /// In dependency order.
    pub components: Vec<ComponentSpec>,
}

impl InstanceState {
    pub fn config_map(instance: &Object) -> ObjectRef {
        let name = format!("product.{}.{}", instance.namespace(), instance.name());
        ObjectRef::new(kinds::CONFIG_MAP, SYSTEM_NAMESPACE, &name)
    }

    pub async fn load(cluster: &Cluster, instance: &Object) -> Result<Self, ClusterError> {
        let name = Self::config_map(instance);
        let is_ours = |found: &Object| found.annotation(INSTANCE_UID) == Some(instance.uid());
        let Some(stored) = cluster.get(&name).await?.filter(is_ours) else {
            return Ok(Self::default());
        };
        let text = stored.parse::<ConfigMap>().ok().and_then(|stored| stored.data?.remove(KEY));
        serde_json::from_str(&text.unwrap_or_default())
            .map_err(|_| ClusterError::Invalid(format!("{name} is damaged, or is from a later Farside; delete it, which disturbs nothing that runs")))
    }

    pub async fn save(&self, cluster: &Cluster, instance: &Object) -> Result<(), ClusterError> {
        let mut metadata = Self::config_map(instance).metadata();
        metadata.annotations = Some([(INSTANCE_UID.into(), instance.uid().into())].into());
        let data = Some([(KEY.into(), json!(self).to_string())].into());
        cluster.apply(MANAGER, &ConfigMap { metadata, data, ..Default::default() }).await.map(drop)
    }
}
