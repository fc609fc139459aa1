//! A namespace's objects, and how a Pipeline picks from them.

use std::collections::BTreeMap;
use std::sync::Arc;

use farside_api::gnmic::*;
use farside_api::{Kind, LabelSelector, Object};
use farside_cluster::{ClusterError, Objects};
use serde::de::DeserializeOwned;

pub(super) struct Shelf(BTreeMap<Kind, BTreeMap<String, Arc<Object>>>);

pub(crate) fn spec_of<T: DeserializeOwned>(object: &Object) -> Result<T, String> {
    let (spec, unknown) = object.spec_and_unknown_fields().map_err(|error| error.to_string())?;
    if unknown.is_empty() {
        Ok(spec)
    } else {
        Err(format!("a {} has no {}", object.kind, unknown.join(", ")))
    }
}

impl Shelf {
    pub async fn read(objects: &impl Objects, namespace: &str) -> Result<Self, ClusterError> {
        let mut all = BTreeMap::new();
        for kind in [
            PIPELINE,
            TARGET,
            TARGET_PROFILE,
            SUBSCRIPTION,
            OUTPUT,
            INPUT,
            PROCESSOR,
            TUNNEL_TARGET_POLICY,
        ] {
            let found = objects.list(&kind, namespace, "").await?;
            all.insert(kind, found.into_iter().map(|own| (own.name().to_owned(), own)).collect());
        }
        Ok(Self(all))
    }

    pub fn all(&self, kind: &Kind) -> impl Iterator<Item = &Arc<Object>> + use<'_> {
        self.0[kind].values()
    }

    pub fn get(&self, kind: &Kind, name: &str) -> Result<&Arc<Object>, String> {
        self.0[kind].get(name).ok_or_else(|| format!("{}/{name} does not exist", kind.name))
    }

    /// Each once, in the order of their names.
    pub fn pick(
        &self,
        kind: &Kind,
        refs: &[String],
        selectors: &[LabelSelector],
        problems: &mut Vec<String>,
    ) -> Vec<Arc<Object>> {
        problems.extend(selectors.iter().filter_map(|own| own.check().err()));
        let is_picked = |object: &&Arc<Object>| {
            selectors.iter().any(|own| !own.is_empty() && own.matches(object))
        };
        let named = refs
            .iter()
            .filter_map(|name| self.get(kind, name).map_err(|why| problems.push(why)).ok());
        let all: BTreeMap<_, _> = named
            .chain(self.all(kind).filter(is_picked))
            .map(|own| (own.name(), own.clone()))
            .collect();
        all.into_values().collect()
    }
}
