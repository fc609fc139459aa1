//! A namespace's objects, and how a Pipeline selects from them.

use std::collections::BTreeMap;
use std::sync::Arc;

use farside_api::gnmic::*;
use farside_api::{Kind, LabelSelector, Object, Result, permanent};
use farside_cluster::{ClusterError, ObjectReader};

pub(super) struct ResourceIndex(BTreeMap<Kind, BTreeMap<String, Arc<Object>>>);

impl ResourceIndex {
    pub async fn read(objects: &impl ObjectReader, namespace: &str) -> Result<Self, ClusterError> {
        let mut by_kind = BTreeMap::new();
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
            let by_name = found.into_iter().map(|object| (object.name().to_owned(), object));
            by_kind.insert(kind, by_name.collect());
        }
        Ok(Self(by_kind))
    }

    pub fn all(&self, kind: &Kind) -> impl Iterator<Item = &Arc<Object>> + use<'_> {
        self.0[kind].values()
    }

    pub fn get(&self, kind: &Kind, name: &str) -> Result<&Arc<Object>> {
        self.0[kind].get(name).ok_or_else(|| permanent!("{}/{name} does not exist", kind.name))
    }

    /// Each once, in the order of their names.
    pub fn select(
        &self,
        kind: &Kind,
        refs: &[String],
        selectors: &[LabelSelector],
        problems: &mut Vec<String>,
    ) -> Vec<Arc<Object>> {
        let invalid = selectors.iter().filter_map(|selector| selector.check().err());
        problems.extend(invalid.map(|error| error.to_string()));
        let mut selected = BTreeMap::new();
        for name in refs {
            match self.get(kind, name) {
                Ok(object) => drop(selected.insert(name, object)),
                Err(error) => problems.push(error.to_string()),
            }
        }
        selected.extend(self.0[kind].iter().filter(|(_, object)| {
            selectors.iter().any(|selector| !selector.is_empty() && selector.matches(object))
        }));
        selected.into_values().cloned().collect()
    }
}
