//! Copies of the Secrets that `overridesFrom` names. An App reads its copy, so a change to the
//! original waits for a Rollout, and an undo has the old content to go back to.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use farside_api::app_set::{AppliedInputs, SET, SecretCopy};
use farside_api::{Object, ObjectRef, fingerprint, kinds};
use serde_json::json;

use super::Pass;
use crate::MANAGER;
use crate::overrides::DECLARED_KEY;

/// The uid keeps anyone who can only see names from checking a guess at the content.
pub(super) fn copy_of(set: &Object, secret: &Object) -> SecretCopy {
    let digest = fingerprint(&json!([secret.origin().uid, secret.body["data"][DECLARED_KEY]]));
    let stem: String = secret.name().chars().take(150).collect();
    let name = format!("{}-{}-{digest}", stem.trim_end_matches(['-', '.']), set.name());
    SecretCopy { name, version: secret.metadata.resource_version.clone() }
}

fn copies_in<'a>(apps: impl Iterator<Item = &'a Object>) -> BTreeSet<String> {
    let applied = apps.filter_map(AppliedInputs::of);
    let copies = applied.flat_map(|applied| applied.earlier.into_iter().chain([applied.current]));
    copies.filter_map(|inputs| Some(inputs.secret?.name)).collect()
}

impl Pass<'_> {
    pub(super) async fn store_copy(&self, secret: &Object) -> Result<()> {
        let name =
            ObjectRef::new(kinds::SECRET, self.set.namespace(), &copy_of(&self.set, secret).name);
        let metadata =
            json!({"labels": {SET: self.set.name()}, "ownerReferences": self.set.as_owner()});
        let mut manifest = name.manifest(json!({"metadata": metadata, "immutable": true, "data": {DECLARED_KEY: secret.body["data"][DECLARED_KEY]}}));
        farside_cluster::drop_nulls(&mut manifest);
        self.library.hub().apply(MANAGER, &manifest).await?;
        Ok(())
    }

    /// Deletes the copies that no App has, or could go back to.
    pub(super) async fn delete_unused_copies(&self, apps: &[Arc<Object>]) -> Result<()> {
        let hub = self.library.hub();
        let mut unused = self.observer.owned_by(hub, &kinds::SECRET, &self.set).await?;
        if !unused.is_empty() {
            let used = copies_in(apps.iter().map(AsRef::as_ref));
            unused.retain(|copy| copy.label(SET).is_some() && !used.contains(copy.name()));
        }
        if unused.is_empty() {
            return Ok(());
        }
        // The watch may not show an App that was just given one.
        let labels = format!("{SET}={}", self.set.name());
        let used = copies_in(hub.list(&kinds::APP, self.set.namespace(), &labels).await?.iter());
        for copy in unused.iter().filter(|copy| !used.contains(copy.name())) {
            hub.delete(&copy.reference()).await?;
        }
        Ok(())
    }
}
