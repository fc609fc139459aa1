//! The Targets of one TargetSource.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use farside_api::gnmic::{self, TargetSourceSpec};
use farside_api::{Object, ObjectRef, fingerprint, is_label};
use farside_cluster::Cluster;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::Synced;
use super::mapping::{Entry, Unread};
use super::poll::Listing;
use crate::MANAGER;
use crate::names::label_value;

const SOURCE_LABEL: &str = "operator.gnmic.dev/targetsource";
/// Of its labels, so that one which has been dropped is seen.
const DIGEST: &str = "farside.dev/digest";

pub(super) struct Inventory {
    pub api: Arc<Cluster>,
    pub source: Arc<Object>,
    pub spec: TargetSourceSpec,
}

impl Inventory {
    pub fn name(&self, entry: &str) -> Result<ObjectRef, String> {
        let name = format!("{}-{}", self.source.name(), entry.to_lowercase());
        match name.len() <= 253 && name.split('.').all(is_label) {
            true => Ok(ObjectRef::new(gnmic::TARGET, self.source.namespace(), &name)),
            false => Err("its name may have only letters, digits, dashes and dots".into()),
        }
    }

    pub fn manifest(&self, entry: &Entry) -> Result<Value, String> {
        let port = entry
            .port
            .map(i32::from)
            .or(self.spec.target_port)
            .filter(|own| (1..=65535).contains(own))
            .ok_or("it has no port, and there is no spec.targetPort")?;
        let profile = entry
            .profile
            .as_ref()
            .or(self.spec.target_profile.as_ref())
            .filter(|own| !own.is_empty())
            .ok_or("it has no targetProfile, and the spec has none")?;
        let host = entry.address.trim_matches(['[', ']']);
        let address =
            if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        if host.is_empty() || (host.contains(':') && host.parse::<std::net::Ipv6Addr>().is_err()) {
            return Err("its address must be a host, with no port".into());
        }
        let mut labels = self.spec.target_labels.clone();
        labels.extend(
            entry
                .labels
                .clone()
                .into_iter()
                .chain([(SOURCE_LABEL.into(), label_value(self.source.name()))]),
        );
        let metadata = json!({"annotations": {DIGEST: fingerprint(&json!(labels))}, "labels": labels, "ownerReferences": self.source.as_owner()});
        Ok(self.name(&entry.name)?.manifest(
            json!({"metadata": metadata, "spec": {"address": address, "profile": profile}}),
        ))
    }

    /// Writes a manifest over what was `found`, or with none, deletes that.
    pub async fn write(
        &self,
        found: Option<&Object>,
        manifest: Option<&Value>,
    ) -> Result<(), String> {
        let outcome = match (found, manifest) {
            (Some(own), _) if !own.is_owned_by(&self.source) => {
                return Err(format!("Target/{} belongs to something else", own.name()));
            }
            (Some(own), Some(manifest)) if own.includes(manifest) => Ok(()),
            (_, Some(manifest)) => self.api.apply(MANAGER, manifest).await.map(drop),
            (Some(own), None) => self.api.delete(&own.reference()).await,
            (None, None) => Ok(()),
        };
        outcome.map_err(|error| error.to_string())
    }

    /// A Target is deleted only if a whole list, all of whose items have names, lacks it.
    pub async fn replace(&self, Listing { entries, fault }: Listing) -> Synced {
        let all = match self.api.list(&gnmic::TARGET, self.source.namespace(), "").await {
            Ok(all) => all,
            Err(error) => return Synced { time: None, troubles: vec![error.to_string()] },
        };
        let found: BTreeMap<_, _> = all.iter().map(|own| (own.name(), own)).collect();
        let (mut is_whole, mut listed, mut troubles) =
            (fault.is_none(), BTreeSet::new(), Vec::from_iter(fault));
        for entry in entries {
            let (name, manifest) = match entry {
                Ok(entry) => (entry.name.clone(), self.manifest(&entry)),
                Err(Unread { name: Some(name), why }) => (name, Err(why)),
                Err(Unread { name: None, why }) => {
                    is_whole = false;
                    troubles.push(format!("an item: {why}"));
                    continue;
                }
            };
            let write = async {
                let own = self.name(&name)?.name;
                if !listed.insert(own.clone()) {
                    return Err("it is listed twice".into());
                }
                self.write(found.get(own.as_str()).copied(), Some(&manifest?)).await
            };
            troubles.extend(write.await.err().map(|why| format!("{name:?}: {why}")));
        }
        if is_whole {
            for own in all
                .iter()
                .filter(|own| own.is_owned_by(&self.source) && !listed.contains(own.name()))
            {
                troubles.extend(self.write(Some(own), None).await.err());
            }
        } else {
            troubles.insert(0, "no Target is deleted, as the list is not whole".into());
        }
        Synced {
            time: Timestamp::from_second(Timestamp::now().as_second()).ok().filter(|_| is_whole),
            troubles,
        }
    }
}
