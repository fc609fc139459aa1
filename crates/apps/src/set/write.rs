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

pub(super) struct AppWrite<'a> {
    pub site: &'a str,
    pub app: Option<&'a Arc<Object>>,
    /// With none, its spec is left as it is.
    pub wanted: Option<(AppSpec, AppliedInputs)>,
    pub pending: Option<PendingChange>,
}

impl AppWrite<'_> {
    pub fn lacks_rollout(&self) -> bool {
        self.pending.as_ref().is_some_and(|pending| pending.rollout.is_empty())
    }

    pub fn give_to(&mut self, rollout: &str) {
        if let Some(pending) = self.pending.as_mut().filter(|pending| pending.rollout.is_empty()) {
            pending.rollout = rollout.into();
        }
    }

    fn annotations(&self) -> BTreeMap<String, String> {
        let mut annotations =
            self.app.and_then(|app| app.metadata.annotations.clone()).unwrap_or_default();
        if let Some((_, applied)) = &self.wanted {
            annotations.insert(REVISION.into(), applied.current.revision.clone());
            annotations.insert(APPLIED_INPUTS.into(), json!(applied).to_string());
        }
        annotations.remove(PENDING_CHANGE);
        annotations.extend(
            self.pending
                .as_ref()
                .map(|pending| (PENDING_CHANGE.into(), json!(pending).to_string())),
        );
        annotations
    }

    fn spec(&self) -> Option<AppSpec> {
        let (spec, applied) = self.wanted.as_ref()?;
        // It is the one thing that only a person can decide, of a removal that is stuck.
        let force = self.app.is_some_and(|app| app.body["spec"]["force"] == true);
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
        let spec = self.spec().map(|spec| without_own_nulls(json!(spec)));
        let Some(app) = self.app else {
            let owner = hub.get(&name).await?.map(|found| found.label(SET).map(String::from));
            ensure!(
                owner != Some(None),
                "{name} is not this AppSet's; delete it, or name the AppSet otherwise"
            );
            if owner.is_none() {
                let metadata =
                    json!({"labels": {SET: set.name()}, "annotations": self.annotations()});
                hub.create(&Object::from_value(
                    name.manifest(json!({"metadata": metadata, "spec": spec})),
                )?)
                .await?;
            }
            return Ok(());
        };
        let add = |path, value| json!({"op": "add", "path": path, "value": value});
        let metadata = [
            add("/metadata/resourceVersion", json!(app.metadata.resource_version)),
            add("/metadata/annotations", json!(self.annotations())),
        ];
        let patch = metadata.into_iter().chain(spec.map(|spec| add("/spec", spec)));
        match hub.patch(crate::MANAGER, &name, patch.collect()).await {
            // The change that it lost to starts another pass.
            Err(error) if !error.is_conflict() => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// A null among the values is Helm's way to drop a default, so those stay.
fn without_own_nulls(mut spec: Value) -> Value {
    let tidy = |fields: &mut Value| {
        if let Value::Object(fields) = fields {
            fields.retain(|_, field| !field.is_null());
        }
    };
    spec["overrides"].as_array_mut().into_iter().flatten().for_each(tidy);
    tidy(&mut spec);
    spec
}
