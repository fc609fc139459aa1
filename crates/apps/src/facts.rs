//! The facts about a site that a package's CEL expressions can read.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::Cluster;
use k8s_openapi::api::core::v1::NodeStatus;
use serde_json::{Value, json};

pub(crate) async fn kubernetes_version(site: &Cluster) -> Result<String> {
    Ok(site.send(site.client().apiserver_version()).await?.git_version)
}

/// `name` is the Site's. It is `None` for the hub's own cluster.
pub(crate) async fn gather(
    hub: &Cluster,
    site: &Cluster,
    name: Option<ObjectRef>,
) -> Result<Value> {
    let site_object = match name {
        Some(name) => hub.get(&name).await?,
        None => None,
    };
    let nodes = site.list(&kinds::NODE, "", "").await.context("cannot count the nodes")?;
    Ok(to_cel_input(&site_object.unwrap_or_default(), &nodes, &kubernetes_version(site).await?))
}

fn to_cel_input(site: &Object, nodes: &[Object], kubernetes: &str) -> Value {
    let labels = |object: &Object| object.metadata.labels.clone().unwrap_or_default();
    let addresses = |node: &Object| -> Vec<IpAddr> {
        let addresses = node.status::<NodeStatus>().unwrap_or_default().addresses;
        addresses.iter().flatten().filter_map(|entry| entry.address.parse().ok()).collect()
    };
    let is_control = |node: &Object| {
        ["control-plane", "master"]
            .iter()
            .any(|role| node.label(&format!("node-role.kubernetes.io/{role}")).is_some())
    };
    let family = |address: IpAddr| if address.is_ipv4() { "IPv4" } else { "IPv6" };
    let families: BTreeSet<_> = nodes.iter().flat_map(addresses).map(family).collect();
    let controls = nodes.iter().filter(|node| is_control(node)).count();
    let described = nodes.iter().map(|node| json!({"name": node.name(), "labels": labels(node), "addresses": addresses(node), "control": is_control(node)}));
    json!({
        "name": site.name(),
        "labels": labels(site),
        "kubernetesVersion": kubernetes,
        "nodeCount": nodes.len(),
        "controlNodeCount": controls,
        "workerNodeCount": nodes.len() - controls,
        "nodes": described.collect::<Vec<_>>(),
        "addressFamilies": families,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_are_counted_by_role_and_family() {
        let node = |labels: Value, address: &str| {
            let addresses = json!([{"address": address}, {"address": "a-host-name"}]);
            let node = json!({"metadata": {"labels": labels}, "status": {"addresses": addresses}});
            Object::from_value(node).unwrap()
        };
        let nodes = [
            node(json!({"node-role.kubernetes.io/control-plane": ""}), "fd00::1"),
            node(json!({}), "10.0.0.2"),
            node(json!({}), "10.0.0.3"),
        ];
        let facts = to_cel_input(&Object::default(), &nodes, "v1.33.0");
        assert_eq!([&facts["controlNodeCount"], &facts["workerNodeCount"]], [1, 2]);
        assert_eq!(facts["addressFamilies"], json!(["IPv4", "IPv6"]));
    }
}
