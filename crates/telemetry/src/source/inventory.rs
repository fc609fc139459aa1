//! The Targets of one TargetSource.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use farside_api::gnmic::{self, Target, TargetSourceSpec, TargetSpec};
use farside_api::{Object, ObjectRef, Result, fingerprint, is_dns_label, permanent};
use farside_cluster::Cluster;
use serde_json::json;

use super::SyncResult;
use super::mapping::{Entry, InvalidEntry};
use super::poll::Listing;
use crate::FIELD_MANAGER;
use crate::names::label_value;

const SOURCE_LABEL: &str = "operator.gnmic.dev/targetsource";
/// Of its labels, so that one which has been dropped is seen.
const LABELS_DIGEST: &str = "farside.dev/digest";

pub(super) struct Inventory {
    pub api: Arc<Cluster>,
    pub source: Arc<Object>,
    pub spec: TargetSourceSpec,
}

impl Inventory {
    pub fn name(&self, entry: &str) -> Result<ObjectRef> {
        let name = format!("{}-{}", self.source.name(), entry.to_lowercase());
        match name.len() <= 253 && name.split('.').all(is_dns_label) {
            true => Ok(ObjectRef::new(gnmic::TARGET, self.source.namespace(), &name)),
            false => Err(permanent!("its name may have only letters, digits, dashes and dots")),
        }
    }

    pub fn target(&self, entry: &Entry) -> Result<Target> {
        let port = entry.port.map(i32::from).or(self.spec.target_port);
        let port = port.filter(|port| (1..=65535).contains(port));
        let port = port.ok_or(permanent!("it has no port, and there is no spec.targetPort"))?;
        let profile = entry.profile.clone().or(self.spec.target_profile.clone());
        let profile = profile.filter(|profile| !profile.is_empty());
        let profile =
            profile.ok_or(permanent!("it has no targetProfile, and the spec has none"))?;
        let host = entry.address.trim_matches(['[', ']']);
        let address =
            if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        if host.is_empty() || (host.contains(':') && host.parse::<std::net::Ipv6Addr>().is_err()) {
            return Err(permanent!("its address must be a host, with no port"));
        }
        let mut labels = self.spec.target_labels.clone();
        labels.extend(entry.labels.clone());
        labels.insert(SOURCE_LABEL.into(), label_value(self.source.name()));
        let mut metadata = self.name(&entry.name)?.metadata();
        metadata.annotations = Some([(LABELS_DIGEST.into(), fingerprint(&json!(labels)))].into());
        metadata.labels = Some(labels);
        metadata.owner_references = Some(vec![self.source.owner_reference()]);
        Ok(Target { metadata, spec: TargetSpec { address, profile }, status: None })
    }

    /// Writes a manifest over what was `found`, or with none, deletes that.
    pub async fn write(&self, found: Option<&Object>, desired: Option<&Target>) -> Result<()> {
        match (found, desired) {
            (Some(found), _) if !found.is_owned_by(&self.source) => {
                return Err(permanent!("Target/{} belongs to something else", found.name()));
            }
            (Some(found), Some(desired)) if found.includes(desired) => {}
            (_, Some(desired)) => drop(self.api.apply(FIELD_MANAGER, desired).await?),
            (Some(found), None) => self.api.delete(&found.object_ref()).await?,
            (None, None) => {}
        }
        Ok(())
    }

    /// A Target is deleted only if a whole list, all of whose items have names, lacks it.
    pub async fn replace(&self, Listing { entries, error }: Listing) -> SyncResult {
        let all = match self.api.list(&gnmic::TARGET, self.source.namespace(), "").await {
            Ok(all) => all,
            Err(error) => return SyncResult { time: None, errors: vec![error.to_string()] },
        };
        let found: BTreeMap<_, _> = all.iter().map(|target| (target.name(), target)).collect();
        let mut is_complete = error.is_none();
        let mut listed = BTreeSet::new();
        let mut errors = Vec::from_iter(error.map(|error| error.to_string()));
        for entry in entries {
            let (name, manifest) = match entry {
                Ok(entry) => (entry.name.clone(), self.target(&entry)),
                Err(InvalidEntry { name: Some(name), cause }) => (name, Err(cause)),
                Err(InvalidEntry { name: None, cause }) => {
                    is_complete = false;
                    errors.push(format!("an item: {cause}"));
                    continue;
                }
            };
            let write = async {
                let target_name = self.name(&name)?.name;
                if !listed.insert(target_name.clone()) {
                    return Err(permanent!("it is listed twice"));
                }
                self.write(found.get(target_name.as_str()).copied(), Some(&manifest?)).await
            };
            errors.extend(write.await.err().map(|cause| format!("{name:?}: {cause}")));
        }
        if is_complete {
            let owned = all.iter().filter(|target| target.is_owned_by(&self.source));
            for target in owned.filter(|target| !listed.contains(target.name())) {
                let deleted = self.write(Some(target), None).await;
                errors.extend(deleted.err().map(|error| error.to_string()));
            }
        } else {
            errors.insert(0, "no Target is deleted, as the list is not whole".into());
        }
        SyncResult { time: crate::now_seconds().filter(|_| is_complete), errors }
    }
}
