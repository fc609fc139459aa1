//! NFDeployment v1alpha1, spelt as Nephio's own type is.

use std::borrow::Cow;

use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::ParametersRef;
use crate::Conditions;

/// What a network function needs from its provider.
#[derive(CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "workload.nephio.org",
    version = "v1alpha1",
    kind = "NFDeployment",
    root = "NfDeployment",
    plural = "nfdeployments",
    doc = "A network function, with its capacity and networks.",
    namespaced,
    status = "NfDeploymentStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct NfDeploymentSpec {
    /// The controller that implements the function.
    provider: Option<String>,
    /// Objects that the function depends on.
    parameters_refs: Option<Vec<ParametersRef>>,
    /// How much the function must carry.
    capacity: Option<Capacity>,
    /// The function's network interfaces.
    interfaces: Option<Vec<Interface>>,
    /// The networks that those interfaces belong to.
    network_instances: Option<Vec<NetworkInstance>>,
}

/// The observed state of a network function.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NfDeploymentStatus {
    /// The generation that this status describes.
    observed_generation: i64,
    /// The function's conditions.
    conditions: Conditions,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Capacity {
    /// The most uplink traffic, as a quantity such as `10G`.
    max_uplink_throughput: Option<Quantity>,
    /// The most downlink traffic, as a quantity.
    max_downlink_throughput: Option<Quantity>,
    /// The most sessions, in thousands.
    max_sessions: Option<i64>,
    /// The most subscribers, in thousands.
    max_subscribers: Option<i64>,
    /// The most functions that may connect to this one.
    #[serde(rename = "maxNFConnections")]
    max_nf_connections: Option<i64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "a whole number, or a text such as 10G")]
enum Quantity {
    Whole(i64),
    Text(String),
}

impl JsonSchema for Quantity {
    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let number = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)";
        let pattern = format!("^{number}([KMGTPE]i|[numkMGTPE]|[eE]{number})?$");
        json_schema!({"x-kubernetes-int-or-string": true, "pattern": pattern})
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
struct Interface {
    /// The interface's name.
    #[schemars(length(min = 1, max = 253))]
    name: String,
    /// Its IPv4 address.
    ipv4: Option<Address>,
    /// Its IPv6 address.
    ipv6: Option<Address>,
    /// Its VLAN.
    #[serde(rename = "vlanID")]
    vlan_id: Option<i64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
struct Address {
    /// The address and its prefix length.
    address: String,
    /// The gateway's address.
    gateway: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct NetworkInstance {
    /// The network's name.
    #[schemars(length(min = 1, max = 253))]
    name: String,
    /// The names of its interfaces.
    interfaces: Option<Vec<String>>,
    /// The function's peers in it.
    peers: Option<Vec<Peer>>,
    /// The data networks that it leads to.
    data_networks: Option<Vec<DataNetwork>>,
    /// Its routing.
    bgp: Option<Bgp>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
struct Peer {
    /// The peer's name.
    #[schemars(length(min = 1, max = 253))]
    name: Option<String>,
    /// Its IPv4 address.
    ipv4: Option<Address>,
    /// Its IPv6 address.
    ipv6: Option<Address>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
struct DataNetwork {
    /// The data network's name.
    #[schemars(length(min = 1, max = 253))]
    name: Option<String>,
    /// The pools that subscribers get addresses from.
    pool: Option<Vec<Pool>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
struct Pool {
    /// An IPv4 or IPv6 prefix.
    #[schemars(pattern(r"[0-9a-fA-F:]/[0-9]"))]
    prefix: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Bgp {
    /// The router's id.
    #[serde(rename = "routerID")]
    router_id: String,
    /// Its AS number.
    autonomous_system: i64,
    /// Its neighbours.
    bgp_neighbors: Vec<Neighbour>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
struct Neighbour {
    /// The neighbour's address.
    address: String,
    /// The interface that leads to it.
    name: Option<String>,
    /// Its AS number.
    #[serde(rename = "peerAS")]
    peer_as: i64,
}
