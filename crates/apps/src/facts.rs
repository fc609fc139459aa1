//! What a package's CEL knows of a site.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::Cluster;
use serde_json::{Value, json};

pub(crate) async fn kubernetes_version(site: &Cluster) -> Result<String> {
    Ok(site.send(site.client().apiserver_version()).await?.git_version)
}

/// `record` is the Site on the hub, unless the cluster is the hub's own.
pub(crate) async fn gather(
    hub: &Cluster,
    site: &Cluster,
    namespace: &str,
    name: Option<&str>,
) -> Result<Value> {
    let record = match name {
        Some(name) => hub.get(&ObjectRef::new(kinds::SITE, namespace, name)).await?,
        None => None,
    };
    let nodes =
        site.list(&farside_api::kinds::NODE, "", "").await.context("cannot count the nodes")?;
    Ok(of(&record.unwrap_or_default(), &nodes, &kubernetes_version(site).await?))
}

fn of(site: &Object, nodes: &[Object], kubernetes: &str) -> Value {
    let labels = |object: &Object| object.metadata.labels.clone().unwrap_or_default();
    let addresses = |node: &Object| -> Vec<IpAddr> {
        node.items("/status/addresses")
            .iter()
            .filter_map(|entry| entry["address"].as_str()?.parse().ok())
            .collect()
    };
    let is_control = |node: &Object| {
        ["control-plane", "master"]
            .iter()
            .any(|role| node.label(&format!("node-role.kubernetes.io/{role}")).is_some())
    };
    let families: BTreeSet<_> = nodes
        .iter()
        .flat_map(addresses)
        .map(|address| if address.is_ipv4() { "IPv4" } else { "IPv6" })
        .collect();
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
            Object::from_value(
                json!({"metadata": {"labels": labels}, "status": {"addresses": addresses}}),
            )
            .unwrap()
        };
        let nodes = [
            node(json!({"node-role.kubernetes.io/control-plane": ""}), "fd00::1"),
            node(json!({}), "10.0.0.2"),
            node(json!({}), "10.0.0.3"),
        ];
        let facts = of(&Object::default(), &nodes, "v1.33.0");
        assert_eq!([&facts["controlNodeCount"], &facts["workerNodeCount"]], [1, 2]);
        assert_eq!(facts["addressFamilies"], json!(["IPv4", "IPv6"]));
    }
}
