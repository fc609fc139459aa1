//! Moving a node's pods away. Each call takes one step, and fails with what is still there.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use farside_api::flux::Inventory;
use farside_api::{Kind, Object, ObjectRef, READY, kinds};
use farside_cluster::Cluster;
use farside_node::until;
use serde_json::json;

/// On a Node that an upgrade cordoned. One that a person cordoned stays so.
pub(super) const CORDONED: &str = "farside.dev/cordoned";
const LEADER_PATIENCE: Duration = Duration::from_secs(4);

pub(crate) async fn pods_on(api: &Cluster, node: &str) -> Result<Vec<Object>> {
    Ok(api.list_where(&kinds::POD, "", &format!("spec.nodeName={node}")).await?)
}

/// With no controller manager in office, an evicted pod would stay in its Service.
async fn await_controllers(api: &Cluster) -> Result<()> {
    let lease = ObjectRef::new(
        Kind::new("coordination.k8s.io/v1", "Lease"),
        "kube-system",
        "kube-controller-manager",
    );
    let Some(before) = api.get(&lease).await? else { return Ok(()) };
    let renewed =
        until(|| async { api.get(&lease).await.ok()?.filter(|now| now.body != before.body) });
    ensure!(
        tokio::time::timeout(LEADER_PATIENCE, renewed).await.is_ok(),
        "waiting for a controller manager to take office"
    );
    Ok(())
}

pub(super) async fn drain(api: &Cluster, node: &Object) -> Result<()> {
    if node.at("/spec/unschedulable") != Some(&true.into()) {
        await_controllers(api).await?;
        let patch = json!({"metadata": {"annotations": {CORDONED: "true"}}, "spec": {"unschedulable": true}});
        api.merge(&node.reference(), &patch).await?;
    }
    let stays = |pod: &Object| {
        pod.metadata
            .owner_references
            .iter()
            .flatten()
            .any(|owner| owner.kind == "DaemonSet" || owner.kind == "Node")
            || matches!(pod.text("/status/phase"), Some("Succeeded" | "Failed"))
    };
    let (mut refused, mut leaving) = (None, None);
    for pod in pods_on(api, node.name()).await?.iter().filter(|pod| !stays(pod)) {
        let name = pod.reference();
        leaving = Some(format!("waiting for {name} to leave"));
        if !pod.is_deleting() {
            let eviction = ObjectRef { kind: Kind::new("policy/v1", "Eviction"), ..name.clone() }
                .manifest(json!({}));
            let request = axum::http::Request::post(format!(
                "/api/v1/namespaces/{}/pods/{}/eviction",
                name.namespace, name.name
            ));
            let request = request
                .header("content-type", "application/json")
                .body(eviction.to_string().into_bytes())?;
            if let Err(error) = api.send(api.client().request_text(request)).await {
                refused = (!error.is_not_found())
                    .then(|| format!("{name} blocks the drain: {error}"))
                    .or(refused);
            }
        }
    }
    refused.or(leaving).map_or(Ok(()), |what| bail!(what))
}

pub(super) async fn uncordon(api: &Cluster, node: &Object) -> Result<()> {
    if node.annotation(CORDONED).is_some() {
        api.merge(&node.reference(), &json!({"metadata": {"annotations": {CORDONED: null}}, "spec": {"unschedulable": null}})).await?;
    }
    Ok(())
}

/// The node's pods of the Release's DaemonSets that wait to be deleted, and whether each is new.
pub(super) async fn held_pods(
    api: &Cluster,
    node: &str,
    inventory: &Inventory,
) -> Result<Vec<(Object, bool)>> {
    let mut held = Vec::new();
    for name in inventory.objects().iter().filter(|name| name.kind.is(&kinds::DAEMON_SET)) {
        if let Some(set) = api
            .get(name)
            .await?
            .filter(|set| set.text("/spec/updateStrategy/type") == Some("OnDelete"))
        {
            let is_new = |pod: &Object| {
                pod.label("pod-template-generation")
                    == set.annotation("deprecated.daemonset.template.generation")
            };
            let own = pods_on(api, node).await?.into_iter().filter(|pod| pod.is_owned_by(&set));
            held.extend(own.map(|pod| (is_new(&pod), pod)).map(|(is_new, pod)| (pod, is_new)));
        }
    }
    Ok(held)
}

pub(super) async fn replace_pods(api: &Cluster, node: &str, inventory: &Inventory) -> Result<()> {
    for (pod, is_new) in held_pods(api, node, inventory).await? {
        if !is_new {
            api.delete(&pod.reference()).await?;
        }
        ensure!(
            is_new && pod.conditions().is_true(READY),
            "waiting for the new pod of {}",
            pod.reference()
        );
    }
    // A pod that is gone, and not yet made anew, is in no list.
    for name in inventory.objects().iter().filter(|name| name.kind.is(&kinds::DAEMON_SET)) {
        let Some(set) = api.get(name).await? else { continue };
        ensure!(
            set.integer("/status/currentNumberScheduled")
                >= set.integer("/status/desiredNumberScheduled"),
            "waiting for the pods of {name}"
        );
    }
    Ok(())
}
