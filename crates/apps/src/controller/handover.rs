//! Objects that one release has taken over from another, as when a release is renamed.

use anyhow::Result;
use farside_api::app::Operation;
use farside_api::{Object, ObjectRef};
use farside_cluster::Cluster;
use farside_cluster::helm_storage::Release as Record;
use serde_json::json;

use super::Pass;
use crate::helm_releases::{CONTENT, WANTED};

async fn objects(site: &Cluster, record: &Record) -> Result<Vec<ObjectRef>> {
    let mut objects = record.objects()?;
    for object in &mut objects {
        if site.is_namespaced(&object.kind).await == Ok(false) {
            object.namespace.clear();
        }
    }
    Ok(objects)
}

impl Pass<'_> {
    /// Keeps the uninstall of `doomed` from deleting what `kept` has too. In a recovery, those that
    /// shared something are marked to be upgraded, which puts their version of it back.
    pub(super) async fn hand_over(
        &self,
        operation: &Operation,
        site: &Cluster,
        doomed: &[Object],
        kept: &[Object],
    ) -> Result<()> {
        for leaving in doomed.iter().filter(|leaving| !leaving.is_deleting()) {
            let Some(mut record) = Record::of(site, leaving).await? else { continue };
            let (own, mut shared) = (objects(site, &record).await?, Vec::new());
            for staying in kept {
                let Some(other) = Record::of(site, staying).await? else { continue };
                let (theirs, before) = (objects(site, &other).await?, shared.len());
                shared.extend(
                    (0..own.len()).filter(|at| theirs.iter().any(|other| other.is(&own[*at]))),
                );
                if shared.len() > before && operation.failure.is_some() {
                    let stale = json!({"metadata": {"annotations": {CONTENT: "", WANTED: ""}}});
                    self.hub().merge(&staying.reference(), &stale).await?;
                }
            }
            if !shared.is_empty() {
                record.disown(site, &shared).await?;
            }
        }
        Ok(())
    }
}
