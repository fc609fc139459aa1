//! Drains a node. Each call takes one step, and fails with the pods that remain.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use farside_api::flux::Inventory;
use farside_api::{Object, ObjectRef, READY, kinds};
use farside_cluster::Cluster;
use farside_node::until;
use k8s_openapi::api::apps::v1::{DaemonSetSpec, DaemonSetStatus};
use k8s_openapi::api::core::v1::{NodeSpec, PodStatus};
use k8s_openapi::api::policy::v1::Eviction;
use serde_json::json;

/// Marks a Node that an upgrade cordoned. One that a user cordoned stays cordoned.
pub(super) const CORDONED_ANNOTATION: &str = "farside.dev/cordoned";

const LEADER_TIMEOUT: Duration = Duration::from_secs(4);

pub(crate) async fn pods_on(api: &Cluster, node: &str) -> Result<Vec<Object>> {
    Ok(api.list_by_fields(&kinds::POD, "", &format!("spec.nodeName={node}")).await?)
}

pub(crate) fn has_terminated(pod: &PodStatus) -> bool {
    matches!(pod.phase.as_deref(), Some("Succeeded" | "Failed"))
}

pub(super) fn is_unschedulable(node: &Object) -> bool {
    node.spec::<NodeSpec>().is_ok_and(|spec| spec.unschedulable == Some(true))
}

/// While no controller manager is leader, an evicted pod would stay in its Service.
async fn wait_for_controller_manager(api: &Cluster) -> Result<()> {
    let lease = ObjectRef::new(kinds::LEASE, "kube-system", "kube-controller-manager");
    let Some(before) = api.get(&lease).await? else { return Ok(()) };
    let renewed =
        until(|| async { api.get(&lease).await.ok()?.filter(|now| now.body != before.body) });
    let has_leader = tokio::time::timeout(LEADER_TIMEOUT, renewed).await.is_ok();
    ensure!(has_leader, "waiting for a controller manager to become leader");
    Ok(())
}

pub(super) async fn drain(api: &Cluster, node: &Object) -> Result<()> {
    if !is_unschedulable(node) {
        wait_for_controller_manager(api).await?;
        let patch = json!({"metadata": {"annotations": {CORDONED_ANNOTATION: "true"}}, "spec": {"unschedulable": true}});
        api.merge_patch(&node.object_ref(), &patch).await?;
    }
    let is_exempt = |pod: &Object| {
        let mut owners = pod.metadata.owner_references.iter().flatten();
        owners.any(|owner| owner.kind == "DaemonSet" || owner.kind == "Node")
            || pod.status().is_ok_and(|status| has_terminated(&status))
    };
    let mut blocked = None;
    let mut terminating = None;
    for pod in pods_on(api, node.name()).await?.iter().filter(|pod| !is_exempt(pod)) {
        let name = pod.object_ref();
        terminating = Some(format!("waiting for {name} to terminate"));
        if !pod.is_deleting() {
            let eviction = Eviction { metadata: name.metadata(), delete_options: None };
            let path = format!("/api/v1/namespaces/{}/pods/{}/eviction", name.namespace, name.name);
            let request =
                axum::http::Request::post(path).header("content-type", "application/json");
            let request = request.body(serde_json::to_vec(&eviction)?)?;
            if let Err(error) = api.send(api.client().request_text(request)).await
                && !error.is_not_found()
            {
                blocked = Some(format!("{name} blocks the drain: {error}"));
            }
        }
    }
    blocked.or(terminating).map_or(Ok(()), |message| bail!(message))
}

pub(super) async fn uncordon(api: &Cluster, node: &Object) -> Result<()> {
    if node.annotation(CORDONED_ANNOTATION).is_some() {
        api.merge_patch(&node.object_ref(), &json!({"metadata": {"annotations": {CORDONED_ANNOTATION: null}}, "spec": {"unschedulable": null}})).await?;
    }
    Ok(())
}

pub(super) struct DaemonPod {
    pod: Object,
    /// It was made from its DaemonSet's current template.
    pub is_updated: bool,
}

/// The node's pods of those of the Release's DaemonSets whose update strategy is OnDelete.
pub(super) async fn on_delete_pods(
    api: &Cluster,
    node: &str,
    inventory: &Inventory,
) -> Result<Vec<DaemonPod>> {
    let mut pods = Vec::new();
    for name in inventory.objects().iter().filter(|name| name.kind.is(&kinds::DAEMON_SET)) {
        let Some(set) = api.get(name).await? else { continue };
        let strategy =
            set.spec::<DaemonSetSpec>().ok().and_then(|spec| spec.update_strategy?.type_);
        if strategy.as_deref() == Some("OnDelete") {
            let generation = set.annotation("deprecated.daemonset.template.generation");
            for pod in pods_on(api, node).await?.into_iter().filter(|pod| pod.is_owned_by(&set)) {
                let is_updated = pod.label("pod-template-generation") == generation;
                pods.push(DaemonPod { pod, is_updated });
            }
        }
    }
    Ok(pods)
}

pub(super) async fn replace_pods(api: &Cluster, node: &str, inventory: &Inventory) -> Result<()> {
    for DaemonPod { pod, is_updated } in on_delete_pods(api, node, inventory).await? {
        let name = pod.object_ref();
        if !is_updated {
            api.delete(&name).await?;
        }
        ensure!(is_updated && pod.conditions().is_true(READY), "waiting for the new pod of {name}");
    }
    // A pod that was deleted, and is not yet recreated, is in no list.
    for name in inventory.objects().iter().filter(|name| name.kind.is(&kinds::DAEMON_SET)) {
        let Some(set) = api.get(name).await? else { continue };
        let status = set.status::<DaemonSetStatus>().unwrap_or_default();
        let is_scheduled = status.current_number_scheduled >= status.desired_number_scheduled;
        ensure!(is_scheduled, "waiting for the pods of {name}");
    }
    Ok(())
}
