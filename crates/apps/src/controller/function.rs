//! Each App's NFDeployment, which has the App's name.

use std::sync::Arc;

use anyhow::Result;
use farside_api::app::APP_REVISION;
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::Cluster;
use serde_json::json;

use super::Pass;
use crate::{MANAGER, OWNER, Wait, names};

pub(super) struct Function<'a> {
    hub: &'a Cluster,
    app: Arc<Object>,
}

impl<'a> Pass<'a> {
    pub(super) fn function(&self) -> Function<'a> {
        Function { hub: self.hub(), app: self.app.clone() }
    }
}

impl Function<'_> {
    fn name(&self) -> ObjectRef {
        ObjectRef::new(kinds::NF_DEPLOYMENT, self.app.namespace(), self.app.name())
    }

    /// Gives a warning, if there is call for one.
    pub async fn keep(&self, revision: u32) -> Result<Option<String>> {
        let name = self.name();
        match self.hub.get(&name).await? {
            Some(found) if found.label(OWNER) != Some(self.app.name()) => {
                return Ok(Some(format!("{name} is someone else's, and is left as it is")));
            }
            Some(found) if found.is_deleting() => {
                self.remove().await?;
                return Err(Wait(format!("waiting for the old {name} to go")).into());
            }
            _ => {}
        }
        // Naming the revision makes a new generation, so an older verdict is seen to be old.
        let values = names::revision(&self.app.reference(), revision).name;
        let own = json!({OWNER: self.app.name()});
        let manifest = name.manifest(json!({
            "metadata": {"labels": own, "annotations": {APP_REVISION: revision.to_string()}, "ownerReferences": self.app.as_owner()},
            "spec": {"selector": {"matchLabels": own}, "parametersRefs": [{"apiVersion": "v1", "kind": "Secret", "name": values}]},
        }));
        self.hub.apply(MANAGER, &manifest).await?;
        Ok(None)
    }

    /// It does not wait for workloads: the App has removed them, or has said that it left them.
    pub async fn remove(&self) -> Result<()> {
        let name = self.name();
        if self
            .hub
            .get(&name)
            .await?
            .is_some_and(|found| found.label(OWNER) == Some(self.app.name()))
        {
            self.hub.delete(&name).await?;
            match self.hub.merge(&name, &json!({"metadata": {"finalizers": null}})).await {
                Err(error) if !error.is_not_found() => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }
}
