//! The cache of one watch, and the tasks to wake when it changes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use farside_api::{Kind, Object};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::task::AbortHandle;

use crate::wakers::{Waker, Wakers, evict_when_full};
use crate::{ClusterError, Result};

const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(30);

/// What one watch covers. An empty namespace means all of them.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    pub kind: Kind,
    pub namespace: String,
    /// A label selector; for Events, which have no labels, a field selector.
    pub labels: &'static str,
}

/// A namespace and a name.
type Key = (String, String);

/// The selection of a cache that is read.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Selection {
    One(Key),
    /// An empty one means all of them.
    Namespace(String),
    /// By the owner's namespace and uid.
    OwnedBy(Key),
}

/// Dropping it ends the watch.
pub(crate) struct Informer {
    pub cluster_name: String,
    pub store: Arc<Store>,
    pub reflector: AbortHandle,
}

/// What the reflector writes and readers read.
#[derive(Default)]
pub(crate) struct Store {
    pub cache: Mutex<Cache>,
    /// False until the first list has succeeded or failed.
    pub has_synced: watch::Sender<bool>,
}

#[derive(Default)]
pub(crate) struct Cache {
    objects: BTreeMap<Key, Arc<Object>>,
    /// Each object's name, after its owner.
    owned: BTreeSet<(Key, String)>,
    /// While set, the objects may be stale, and reads fail.
    error: Option<ClusterError>,
    subscribers: HashMap<Selection, Wakers>,
    on_added: Vec<mpsc::UnboundedSender<Arc<Object>>>,
}

impl Drop for Informer {
    fn drop(&mut self) {
        self.reflector.abort();
    }
}

impl Informer {
    pub async fn read(&self, selection: &Selection, waker: &Waker) -> Result<Vec<Arc<Object>>> {
        let mut has_synced = self.store.has_synced.subscribe();
        let _ = tokio::time::timeout(FIRST_LIST_TIMEOUT, has_synced.wait_for(|done| *done)).await;
        let mut cache = self.store.cache.lock();
        evict_when_full(&mut cache.subscribers, |wakers| wakers.any_alive());
        cache.subscribers.entry(selection.clone()).or_default().add(waker);
        if let Some(error) = &cache.error {
            return Err(error.clone());
        }
        if !*has_synced.borrow() {
            return Err(ClusterError::timed_out(&self.cluster_name));
        }
        Ok(cache.read(selection))
    }

    /// Every object once: those there now, then each as it is created.
    pub fn added_objects(&self) -> mpsc::UnboundedReceiver<Arc<Object>> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let mut cache = self.store.cache.lock();
        for object in cache.objects.values() {
            let _ = sender.send(object.clone());
        }
        cache.on_added.push(sender);
        receiver
    }
}

fn owners(object: &Object) -> impl Iterator<Item = Key> {
    let all = object.metadata.owner_references.iter().flatten();
    all.map(|owner| (object.namespace().into(), owner.uid.clone()))
}

impl Cache {
    fn read(&self, selection: &Selection) -> Vec<Arc<Object>> {
        match selection {
            Selection::One(key) => self.objects.get(key).cloned().into_iter().collect(),
            Selection::Namespace(namespace) => {
                let from = self.objects.range((namespace.clone(), String::new())..);
                from.take_while(|((found, _), _)| namespace.is_empty() || found == namespace)
                    .map(|(_, object)| object.clone())
                    .collect()
            }
            Selection::OwnedBy(owner) => {
                let from = self.owned.range((owner.clone(), String::new())..);
                let names = from.take_while(|(found, _)| found == owner);
                let keys = names.map(|(_, name)| (owner.0.clone(), name.clone()));
                keys.filter_map(|key| self.objects.get(&key).cloned()).collect()
            }
        }
    }

    pub fn put(&mut self, object: Arc<Object>) {
        let old = self.objects.insert(key_of(&object), object.clone());
        if old.as_ref().is_none_or(|old| old.uid() != object.uid()) {
            self.on_added.retain(|on_added| on_added.send(object.clone()).is_ok());
        }
        let version = &object.metadata.resource_version;
        if old.as_ref().is_none_or(|old| old.metadata.resource_version != *version) {
            old.iter().for_each(|old| self.unindex(old));
            self.owned.extend(owners(&object).map(|owner| (owner, object.name().into())));
            self.wake(&object);
        }
    }

    pub fn remove(&mut self, key: Key) {
        if let Some(old) = self.objects.remove(&key) {
            self.unindex(&old);
        }
    }

    fn unindex(&mut self, old: &Object) {
        for owner in owners(old) {
            self.owned.remove(&(owner, old.name().into()));
        }
        self.wake(old);
    }

    fn wake(&mut self, object: &Object) {
        let namespaces = [object.namespace(), ""].map(|name| Selection::Namespace(name.into()));
        let selections = owners(object).map(Selection::OwnedBy).chain(namespaces);
        for selection in selections.chain([Selection::One(key_of(object))]) {
            if let Some(mut wakers) = self.subscribers.remove(&selection) {
                wakers.wake();
            }
        }
    }
}

impl Store {
    /// Takes the result of a list.
    pub fn replace(&self, outcome: Result<BTreeMap<Key, Arc<Object>>>) {
        let mut cache = self.cache.lock();
        let error = outcome.as_ref().err().cloned();
        if let Ok(objects) = outcome {
            let gone = cache.objects.keys().filter(|key| !objects.contains_key(key));
            gone.cloned().collect::<Vec<_>>().into_iter().for_each(|key| cache.remove(key));
            objects.into_values().for_each(|object| cache.put(object));
        }
        if !self.has_synced.send_replace(true) || cache.error != error {
            cache.subscribers.drain().for_each(|(_, mut wakers)| wakers.wake());
        }
        cache.error = error;
    }
}

pub(crate) fn key_of(object: &Object) -> Key {
    (object.namespace().into(), object.name().into())
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn object(namespace: &str, name: u8, owner: u8, version: usize) -> Arc<Object> {
        let owner =
            json!({"apiVersion": "v1", "kind": "Pod", "name": "x", "uid": owner.to_string()});
        let metadata = json!({"namespace": namespace, "name": name.to_string(), "resourceVersion": version.to_string(), "ownerReferences": [owner]});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata});
        Object::from_value(pod).unwrap().into()
    }

    proptest! {
        #[test]
        fn an_owner_reads_its_own_and_is_woken_by_no_others(
            changes in prop::collection::vec(("[ab]", 0..4u8, 0..3u8, any::<bool>()), 0..40),
        ) {
            let mut cache = Cache::default();
            let selection = Selection::OwnedBy(("a".into(), "1".into()));
            let versions = |all: Vec<Arc<Object>>| Vec::from_iter(all.iter().map(|object| object.metadata.resource_version.clone()));
            for (version, (namespace, name, owner, is_removed)) in changes.into_iter().enumerate() {
                let before = versions(cache.read(&selection));
                let waker = Waker::default();
                cache.subscribers.entry(selection.clone()).or_default().add(&waker);
                let changed = object(&namespace, name, owner, version);
                if is_removed { cache.remove(key_of(&changed)) } else { cache.put(changed) }

                let mut expected = cache.read(&Selection::Namespace("a".into()));
                expected.retain(|object| owners(object).any(|(_, uid)| uid == "1"));
                let after = versions(cache.read(&selection));
                prop_assert_eq!(&after, &versions(expected));
                prop_assert_eq!(waker.notified().now_or_never().is_some(), before != after);
            }
        }
    }
}
