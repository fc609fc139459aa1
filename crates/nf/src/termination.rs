//! A deleted function stays, as Terminating, until what it selected is gone from its sites. Nothing
//! here deletes anything: that is for whoever owns it.

use std::sync::Arc;

use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::ObjectReader;
use farside_diagnose::WorkloadRef;

use crate::selection::Selection;

pub(crate) const FINALIZER: &str = "farside.dev/workloads";
/// The workloads that are awaited, which outlive the Flux objects that named them.
pub(crate) const AWAITED: &str = "farside.dev/awaited";
const NAMES_SHOWN: usize = 3;

pub(crate) fn awaited(function: &Object) -> Vec<WorkloadRef> {
    serde_json::from_str(function.annotation(AWAITED).unwrap_or_default()).unwrap_or_default()
}

fn listed(objects: &[Arc<Object>]) -> String {
    let names = objects.iter().take(NAMES_SHOWN).map(|object| object.object_ref().to_string());
    farside_api::abbreviated_list(&Vec::from_iter(names), objects.len())
}

/// What remains and how to get past it; `None` once nothing does.
pub(crate) async fn remains(
    hub: &impl ObjectReader,
    function: &Object,
    selection: &Selection,
) -> Option<String> {
    let ObjectRef { namespace, name, .. } = function.object_ref();
    let advice = format!(
        "or let the function go with `kubectl -n {namespace} patch nfdeployment {name} --type merge -p '{{\"metadata\":{{\"finalizers\":null}}}}'`"
    );
    let unseen = |why: &dyn std::fmt::Display| {
        Some(format!(
            "cannot tell what remains: {why}. If the site is gone for good, delete its Site and Flux objects, {advice}"
        ))
    };
    if let Some(site) = selection.unreachable_sites.first() {
        return unseen(&site.message);
    }
    let members = selection.members.iter().map(|member| member.object.clone());
    let (mut going, mut untouched): (Vec<_>, Vec<_>) = members.partition(|o| o.is_deleting());
    for workload_ref in awaited(function) {
        let look = async {
            let site = hub.target(function.namespace(), &workload_ref.access).await?;
            let workload = site.get(&workload_ref.workload()).await?;
            let mut pods = site.list(&kinds::POD, &workload_ref.workload().namespace, "").await?;
            pods.retain(|pod| workload_ref.pods.as_ref().is_some_and(|pods| pods.matches(pod)));
            Ok::<_, farside_cluster::AccessError>((workload, pods))
        };
        match look.await {
            // With its Site deleted, nothing more will be seen of it.
            Err(farside_cluster::AccessError::NoSecret(_)) => {}
            Err(error) => return unseen(&error),
            // While its Flux object is there, that is the one to name.
            Ok(_) if !selection.members.is_empty() => {}
            Ok((Some(workload), _)) if workload.is_deleting() => going.push(workload),
            Ok((Some(workload), _)) => untouched.push(workload),
            Ok((None, pods)) => going.extend(pods),
        }
    }
    if !untouched.is_empty() {
        return Some(format!("nobody is deleting {}; delete them, {advice}", listed(&untouched)));
    }
    (!going.is_empty()).then(|| format!("waiting for the deletion of {}", listed(&going)))
}
