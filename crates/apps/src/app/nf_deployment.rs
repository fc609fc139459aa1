//! Each App's NFDeployment, which has the App's name.

use anyhow::Result;
use farside_api::app::APP_REVISION;
use farside_api::{Object, ObjectRef, kinds, transient};
use farside_cluster::Cluster;
use serde_json::json;

use crate::{MANAGER, OWNER, names};

fn object_ref(app: &Object) -> ObjectRef {
    ObjectRef::new(kinds::NF_DEPLOYMENT, app.namespace(), app.name())
}

/// Returns a warning if an NFDeployment of that name belongs to someone else.
pub(super) async fn apply(hub: &Cluster, app: &Object, revision: u32) -> Result<Option<String>> {
    let name = object_ref(app);
    match hub.get(&name).await? {
        Some(existing) if existing.label(OWNER) != Some(app.name()) => {
            return Ok(Some(format!("{name} is someone else's, and is left as it is")));
        }
        Some(existing) if existing.is_deleting() => {
            delete(hub, app).await?;
            return Err(transient!("waiting for the deletion of the old {name}").into());
        }
        _ => {}
    }
    // Naming the revision makes a new generation, so a stale status is recognised.
    let secret_name = names::revision(&app.object_ref(), revision).name;
    let labels = json!({OWNER: app.name()});
    let manifest = name.manifest(json!({
        "metadata": {"labels": labels, "annotations": {APP_REVISION: revision.to_string()}, "ownerReferences": [app.owner_reference()]},
        "spec": {"selector": {"matchLabels": labels}, "parametersRefs": [{"apiVersion": "v1", "kind": "Secret", "name": secret_name}]},
    }));
    hub.apply(MANAGER, &manifest).await?;
    Ok(None)
}

/// It does not wait for workloads: the App has removed them, or has said that it left them.
pub(super) async fn delete(hub: &Cluster, app: &Object) -> Result<()> {
    let name = object_ref(app);
    if hub.get(&name).await?.is_some_and(|existing| existing.label(OWNER) == Some(app.name())) {
        hub.delete(&name).await?;
        match hub.merge_patch(&name, &json!({"metadata": {"finalizers": null}})).await {
            Err(error) if !error.is_not_found() => return Err(error.into()),
            _ => {}
        }
    }
    Ok(())
}
