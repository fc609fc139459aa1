//! What an instance must not forget. It lies in Farside's own namespace, out of a tenant's reach.

use farside_api::product::{ComponentSpec, ProductRegistry};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{Cluster, ClusterError, SYSTEM_NAMESPACE};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::MANAGER;
use crate::crds::Needs;
use crate::discovery::Survey;

/// It also gives the version of the format.
const KEY: &str = "v1.json";
const OWNER: &str = "farside.dev/instance-uid";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    pub survey: Option<Survey>,
    /// With the uid of their Product, so that a restart needs no registry.
    pub crds: Option<(String, Needs)>,
    pub delivered: Option<Delivered>,
}

/// The last spec that passed every gate.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Delivered {
    pub version: String,
    pub registry: ProductRegistry,
    /// Each after those that it depends on.
    pub components: Vec<ComponentSpec>,
}

impl Record {
    pub fn place(instance: &Object) -> ObjectRef {
        ObjectRef::new(
            kinds::CONFIG_MAP,
            SYSTEM_NAMESPACE,
            &format!("product.{}.{}", instance.namespace(), instance.name()),
        )
    }

    pub async fn read(cluster: &Cluster, instance: &Object) -> Result<Self, ClusterError> {
        let name = Self::place(instance);
        let Some(stored) = cluster
            .get(&name)
            .await?
            .filter(|found| found.annotation(OWNER) == Some(instance.uid()))
        else {
            return Ok(Self::default());
        };
        serde_json::from_str(stored.body["data"][KEY].as_str().unwrap_or_default())
            .map_err(|_| ClusterError::Invalid(format!("{name} is damaged, or is from a later Farside; delete it, which disturbs nothing that runs")))
    }

    pub async fn write(&self, cluster: &Cluster, instance: &Object) -> Result<(), ClusterError> {
        let body = json!({"metadata": {"annotations": {OWNER: instance.uid()}}, "data": {KEY: json!(self).to_string()}});
        cluster.apply(MANAGER, &Self::place(instance).manifest(body)).await.map(drop)
    }
}
