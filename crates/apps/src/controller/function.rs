//! Each App's NFDeployment, which has the App's name.

use anyhow::Result;
use farside_api::app::APP_REVISION;
use farside_api::{ObjectRef, kinds};
use serde_json::json;

use super::Pass;
use crate::{MANAGER, OWNER, Wait, names};

impl Pass<'_> {
    fn function(&self) -> ObjectRef {
        ObjectRef::new(kinds::NF_DEPLOYMENT, self.app.namespace(), self.app.name())
    }

    pub(super) async fn keep_function(&mut self, revision: u32) -> Result<()> {
        let name = self.function();
        match self.hub().get(&name).await? {
            Some(found) if found.label(OWNER) != Some(self.app.name()) => {
                self.warn(format!("{name} is someone else's, and is left as it is"));
                return Ok(());
            }
            Some(found) if found.is_deleting() => {
                self.drop_function().await?;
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
        Ok(self.hub().apply(MANAGER, &manifest).await.map(drop)?)
    }

    /// It does not wait for workloads: the App has removed them, or has said that it left them.
    pub(super) async fn drop_function(&self) -> Result<()> {
        let name = self.function();
        if self
            .hub()
            .get(&name)
            .await?
            .is_some_and(|found| found.label(OWNER) == Some(self.app.name()))
        {
            self.hub().delete(&name).await?;
            match self.hub().merge(&name, &json!({"metadata": {"finalizers": null}})).await {
                Err(error) if !error.is_not_found() => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }
}
