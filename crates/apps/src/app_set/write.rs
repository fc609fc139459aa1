//! Writing one App of an AppSet.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use farside_api::app::AppSpec;
use farside_api::app_set::{
    APPLIED_INPUTS, AppliedInputs, PENDING_CHANGE, PendingChange, REVISION, SET,
};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::Cluster;
use serde_json::{Value, json};

use crate::names;
use crate::views::app_spec;

pub(super) struct AppWrite<'a> {
    pub site: &'a str,
    pub app: Option<&'a Arc<Object>>,
    /// With none, its spec is left as it is.
    pub desired: Option<(AppSpec, AppliedInputs)>,
    pub pending: Option<PendingChange>,
}

impl AppWrite<'_> {
    pub fn needs_rollout(&self) -> bool {
        self.pending.as_ref().is_some_and(|pending| pending.rollout.is_empty())
    }

    pub fn set_rollout(&mut self, rollout: &str) {
        if let Some(pending) = self.pending.as_mut().filter(|pending| pending.rollout.is_empty()) {
            pending.rollout = rollout.into();
        }
    }

    fn annotations(&self) -> BTreeMap<String, String> {
        let mut annotations =
            self.app.and_then(|app| app.metadata.annotations.clone()).unwrap_or_default();
        if let Some((_, applied)) = &self.desired {
            annotations.insert(REVISION.into(), applied.current.revision.clone());
            annotations.insert(APPLIED_INPUTS.into(), json!(applied).to_string());
        }
        annotations.remove(PENDING_CHANGE);
        if let Some(pending) = &self.pending {
            annotations.insert(PENDING_CHANGE.into(), json!(pending).to_string());
        }
        annotations
    }

    fn spec(&self) -> Option<AppSpec> {
        let (spec, applied) = self.desired.as_ref()?;
        // `force` is kept, since only a person can decide to force a removal that is stuck.
        let force = self.app.is_some_and(|app| app_spec(app).force);
        Some(AppSpec { attempt: applied.attempt, force, ..spec.clone() })
    }

    pub fn is_needed(&self) -> bool {
        let Some(app) = self.app else { return true };
        app.metadata.annotations.as_ref() != Some(&self.annotations())
            || self.spec().is_some_and(|spec| {
                !app.spec::<AppSpec>().is_ok_and(|stored| json!(stored) == json!(spec))
            })
    }

    /// The whole spec is replaced, so that nothing which a person has added stays in it.
    pub async fn send(&self, hub: &Cluster, set: &Object) -> Result<()> {
        let name =
            ObjectRef::new(kinds::APP, set.namespace(), &names::app(set.name(), Some(self.site)));
        let spec = self.spec().map(|spec| drop_unset_fields(json!(spec)));
        let Some(app) = self.app else {
            if let Some(existing) = hub.get(&name).await? {
                let advice = "delete it, or name the AppSet otherwise";
                ensure!(existing.label(SET).is_some(), "{name} is not this AppSet's; {advice}");
                return Ok(());
            }
            let metadata = json!({"labels": {SET: set.name()}, "annotations": self.annotations()});
            hub.create(&name.manifest(json!({"metadata": metadata, "spec": spec}))).await?;
            return Ok(());
        };
        let add = |path, value| json!({"op": "add", "path": path, "value": value});
        let metadata = [
            add("/metadata/resourceVersion", json!(app.metadata.resource_version)),
            add("/metadata/annotations", json!(self.annotations())),
        ];
        let patch = metadata.into_iter().chain(spec.map(|spec| add("/spec", spec)));
        match hub.json_patch(crate::MANAGER, &name, patch.collect()).await {
            // The conflicting change triggers another reconcile.
            Err(error) if !error.is_conflict() => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// A null among the values is Helm's way to drop a default, so those stay.
fn drop_unset_fields(mut spec: Value) -> Value {
    let drop_nulls = |fields: &mut Value| {
        if let Value::Object(fields) = fields {
            fields.retain(|_, field| !field.is_null());
        }
    };
    spec["overrides"].as_array_mut().into_iter().flatten().for_each(drop_nulls);
    drop_nulls(&mut spec);
    spec
}
