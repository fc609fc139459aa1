//! Copies of the Secrets that `overridesFrom` names. An App reads its copy, so a change to the
//! original waits for a Rollout, and an undo has the old content to go back to.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use farside_api::app_set::{AppliedInputs, SET, SecretCopy};
use farside_api::{Object, fingerprint, kinds};
use farside_cluster::data_value;
use serde_json::json;

use super::AppSetContext;
use crate::overrides::OVERRIDES_KEY;
use crate::{MANAGER, secret};

/// The uid keeps anyone who can only see names from checking a guess at the content.
pub(super) fn secret_copy(set: &Object, secret: &Object) -> SecretCopy {
    let digest = fingerprint(&json!([secret.origin().uid, secret.body["data"][OVERRIDES_KEY]]));
    let stem: String = secret.name().chars().take(150).collect();
    let name = format!("{}-{}-{digest}", stem.trim_end_matches(['-', '.']), set.name());
    SecretCopy { name, version: secret.metadata.resource_version.clone() }
}

fn referenced_copies<'a>(apps: impl Iterator<Item = &'a Object>) -> BTreeSet<String> {
    let applied = apps.filter_map(AppliedInputs::from_app);
    let copies = applied.flat_map(|applied| applied.earlier.into_iter().chain([applied.current]));
    copies.filter_map(|inputs| Some(inputs.secret?.name)).collect()
}

impl AppSetContext<'_> {
    pub(super) async fn store_copy(&self, secret: &Object) -> Result<()> {
        let name = self.local_ref(kinds::SECRET, &secret_copy(&self.set, secret).name);
        let data = data_value(secret, OVERRIDES_KEY).map(|value| (OVERRIDES_KEY, value));
        let mut copy = secret::new(&name, Some((SET, self.set.name())), Some(&self.set), data);
        copy.immutable = Some(true);
        self.store.hub().apply(MANAGER, &copy).await?;
        Ok(())
    }

    /// Deletes the copies that no App has, or could go back to.
    pub(super) async fn delete_unused_copies(&self, apps: &[Arc<Object>]) -> Result<()> {
        let hub = self.store.hub();
        let mut unused = self.observer.owned_by(hub, &kinds::SECRET, &self.set).await?;
        if !unused.is_empty() {
            let used = referenced_copies(apps.iter().map(AsRef::as_ref));
            unused.retain(|copy| copy.label(SET).is_some() && !used.contains(copy.name()));
        }
        if unused.is_empty() {
            return Ok(());
        }
        // The watch may not show an App that was just given one.
        let labels = format!("{SET}={}", self.set.name());
        let used =
            referenced_copies(hub.list(&kinds::APP, self.set.namespace(), &labels).await?.iter());
        for copy in unused.iter().filter(|copy| !used.contains(copy.name())) {
            hub.delete(&copy.object_ref()).await?;
        }
        Ok(())
    }
}
