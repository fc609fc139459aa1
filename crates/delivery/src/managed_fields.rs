//! Taking over the fields of other managers. Only then does a server-side apply remove those that
//! its manifest lacks.

use farside_api::Object;
use farside_cluster::{Cluster, ClusterError};
use farside_manifest::merge_values;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use serde_json::json;

const APPLY: &str = "Apply";

/// Gives `manager` the fields of `live` that belong to a manager whose name `is_replaced`, and those
/// that it set itself without an apply. Tells whether there were any.
pub(crate) async fn take_over(
    cluster: &Cluster,
    live: &Object,
    manager: &str,
    is_replaced: fn(&str) -> bool,
) -> Result<bool, ClusterError> {
    let entries = live.metadata.managed_fields.clone().unwrap_or_default();
    let Some(entries) = merged(entries, manager, is_replaced) else { return Ok(false) };
    let metadata =
        json!({"resourceVersion": live.metadata.resource_version, "managedFields": entries});
    cluster.merge_patch(&live.object_ref(), &json!({"metadata": metadata})).await.map(|_| true)
}

fn merged(
    entries: Vec<ManagedFieldsEntry>,
    manager: &str,
    is_replaced: fn(&str) -> bool,
) -> Option<Vec<ManagedFieldsEntry>> {
    let is_applied = |entry: &ManagedFieldsEntry| {
        entry.manager.as_deref() == Some(manager) && entry.operation.as_deref() == Some(APPLY)
    };
    let (mut taken, mut kept): (Vec<_>, Vec<_>) = entries.into_iter().partition(|entry| {
        let name = entry.manager.as_deref().unwrap_or_default();
        entry.subresource.is_none() && (name == manager || is_replaced(name))
    });
    if taken.iter().all(is_applied) {
        return None;
    }
    let mut ours = taken.swap_remove(taken.iter().position(is_applied).unwrap_or(0));
    for entry in taken {
        merge_values(&mut ours.fields_v1.get_or_insert_default().0, json!(entry.fields_v1));
    }
    let operation = Some(APPLY.into());
    kept.push(ManagedFieldsEntry { manager: Some(manager.into()), operation, ..ours });
    Some(kept)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_managers_are_merged_into_one_apply() {
        let entry = |text: &str| {
            let [manager, operation, fields] = text.split('/').collect::<Vec<_>>()[..] else {
                panic!("{text}")
            };
            let fields: serde_json::Value =
                fields.chars().map(|name| (format!("f:{name}"), json!({}))).collect();
            let entry = json!({"manager": manager, "operation": operation, "fieldsV1": fields});
            serde_json::from_value::<ManagedFieldsEntry>(entry).unwrap()
        };
        let entries = |text: &str| Vec::from_iter(text.split_whitespace().map(entry));
        for (before, after) in [
            ("", None),
            ("new/Apply/a hpa/Update/b", None),
            ("old/Apply/a hpa/Update/b", Some("hpa/Update/b new/Apply/a")),
            ("old/Update/a new/Apply/b new/Update/c", Some("new/Apply/abc")),
        ] {
            let found = merged(entries(before), "new", |name| name == "old");
            assert_eq!(found, after.map(entries), "{before}");
        }
    }
}
