//! One watch, its cache, and the tasks to wake when the cache changes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use farside_api::{Kind, Object};
use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::task::AbortHandle;
use tokio::time::Instant;

use crate::client::with_kind;
use crate::observer::{Waker, Wakers, sweep};
use crate::watched::Watched;
use crate::{Backoff, Cluster, ClusterError};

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

/// The part of a cache that is read.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    One(Key),
    /// An empty one means all of them.
    Namespace(String),
    /// By the owner's namespace and uid.
    OwnedBy(Key),
}

pub(crate) struct Informer {
    cluster: Arc<Cluster>,
    shared: Arc<Shared>,
    task: AbortHandle,
}

#[derive(Default)]
struct Shared {
    cache: Mutex<Cache>,
    /// False until the first list has ended, well or badly.
    answered: watch::Sender<bool>,
}

#[derive(Default)]
struct Cache {
    objects: BTreeMap<Key, Arc<Object>>,
    /// Each object's name, after its owner.
    owned: BTreeSet<(Key, String)>,
    /// While set, the objects may be stale, and reads fail.
    broken: Option<ClusterError>,
    interests: HashMap<Part, Wakers>,
    arrivals: Vec<mpsc::UnboundedSender<Arc<Object>>>,
}

impl Drop for Informer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Informer {
    pub fn start(cluster: Arc<Cluster>, scope: Scope) -> Arc<Self> {
        let shared = Arc::<Shared>::default();
        let task = tokio::spawn(keep_fresh(cluster.clone(), scope, shared.clone())).abort_handle();
        Arc::new(Self { cluster, shared, task })
    }

    pub async fn read(&self, part: &Part, waker: &Waker) -> Result<Vec<Arc<Object>>, ClusterError> {
        let mut answered = self.shared.answered.subscribe();
        let _ = tokio::time::timeout(FIRST_LIST_TIMEOUT, answered.wait_for(|done| *done)).await;
        let mut cache = self.shared.cache.lock();
        sweep(&mut cache.interests, |wakers| wakers.any_alive());
        cache.interests.entry(part.clone()).or_default().add(waker);
        if let Some(error) = &cache.broken {
            return Err(error.clone());
        }
        if !*answered.borrow() {
            return Err(self.cluster.silent());
        }
        Ok(cache.read(part))
    }

    /// Every object once: those there now, then each as it is created.
    pub fn arrivals(&self) -> mpsc::UnboundedReceiver<Arc<Object>> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let mut cache = self.shared.cache.lock();
        for object in cache.objects.values() {
            let _ = sender.send(object.clone());
        }
        cache.arrivals.push(sender);
        receiver
    }
}

fn owners(object: &Object) -> impl Iterator<Item = Key> {
    let all = object.metadata.owner_references.iter().flatten();
    all.map(|owner| (object.namespace().into(), owner.uid.clone()))
}

impl Cache {
    fn read(&self, part: &Part) -> Vec<Arc<Object>> {
        match part {
            Part::One(key) => self.objects.get(key).cloned().into_iter().collect(),
            Part::Namespace(namespace) => {
                let from = self.objects.range((namespace.clone(), String::new())..);
                from.take_while(|((found, _), _)| namespace.is_empty() || found == namespace)
                    .map(|(_, object)| object.clone())
                    .collect()
            }
            Part::OwnedBy(owner) => {
                let from = self.owned.range((owner.clone(), String::new())..);
                from.take_while(|(found, _)| found == owner)
                    .filter_map(|(_, name)| {
                        self.objects.get(&(owner.0.clone(), name.clone())).cloned()
                    })
                    .collect()
            }
        }
    }

    fn put(&mut self, object: Arc<Object>) {
        let old = self.objects.insert(key_of(&object), object.clone());
        if old.as_ref().is_none_or(|old| old.uid() != object.uid()) {
            self.arrivals.retain(|arrivals| arrivals.send(object.clone()).is_ok());
        }
        if old
            .as_ref()
            .is_none_or(|old| old.metadata.resource_version != object.metadata.resource_version)
        {
            old.iter().for_each(|old| self.disown(old));
            self.owned.extend(owners(&object).map(|owner| (owner, object.name().into())));
            self.wake(&object);
        }
    }

    fn remove(&mut self, key: Key) {
        if let Some(old) = self.objects.remove(&key) {
            self.disown(&old);
        }
    }

    fn disown(&mut self, old: &Object) {
        for owner in owners(old) {
            self.owned.remove(&(owner, old.name().into()));
        }
        self.wake(old);
    }

    fn wake(&mut self, object: &Object) {
        let places = [object.namespace(), ""].map(|own| Part::Namespace(own.into()));
        for part in
            owners(object).map(Part::OwnedBy).chain(places).chain([Part::One(key_of(object))])
        {
            if let Some(mut wakers) = self.interests.remove(&part) {
                wakers.wake();
            }
        }
    }
}

impl Shared {
    fn listed(&self, outcome: Result<BTreeMap<Key, Arc<Object>>, ClusterError>) {
        let mut cache = self.cache.lock();
        let broken = outcome.as_ref().err().cloned();
        if let Ok(objects) = outcome {
            let gone = cache.objects.keys().filter(|key| !objects.contains_key(key));
            gone.cloned().collect::<Vec<_>>().into_iter().for_each(|key| cache.remove(key));
            objects.into_values().for_each(|object| cache.put(object));
        }
        if !self.answered.send_replace(true) || cache.broken != broken {
            cache.interests.drain().for_each(|(_, mut wakers)| wakers.wake());
        }
        cache.broken = broken;
    }
}

fn key_of(object: &Object) -> Key {
    (object.namespace().into(), object.name().into())
}

/// Starts over with a list after any break, so that a cache is never called good on trust.
async fn keep_fresh(cluster: Arc<Cluster>, scope: Scope, shared: Arc<Shared>) {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(15));
    let mut pause = Duration::ZERO;
    loop {
        let started = Instant::now();
        let watch = async {
            tokio::time::sleep(pause).await;
            list_and_watch(&cluster, &scope, &shared).await
        };
        tokio::select! {
            result = watch => if let Err(error) = result {
                tracing::debug!(kind = %scope.kind.name, %error, "cannot list");
                // A first read waits a while for an answer, so "not yet" need not fail it.
                if !error.is_busy() || *shared.answered.borrow() {
                    shared.listed(Err(error));
                }
            },
            () = cluster.reachability.returned() => {
                shared.answered.send_replace(false);
                backoff.reset();
                pause = Duration::ZERO;
                continue;
            }
        }
        cluster.reachability.doubt();
        if started.elapsed() > Duration::from_secs(60) {
            backoff.reset();
        }
        pause = backoff.step();
    }
}

/// Fails if the list does. A watch that breaks afterwards just ends.
async fn list_and_watch(
    cluster: &Cluster,
    scope: &Scope,
    shared: &Shared,
) -> Result<(), ClusterError> {
    let api = cluster.api_of::<Watched>(&scope.kind, &scope.namespace).await?;
    let config = watcher::Config::default().page_size(cluster.page_size());
    let config = match scope.kind == farside_api::kinds::EVENT {
        true => config.fields(scope.labels),
        false => config.labels(scope.labels),
    };
    let mut events = watcher::watcher(api, config).boxed();
    let keep = |Watched(object)| Arc::new(with_kind(object, &scope.kind));
    let mut listing = BTreeMap::new();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listing.clear(),
            Ok(Event::InitApply(object)) => drop(listing.insert(key_of(&object.0), keep(object))),
            Ok(Event::InitDone) => shared.listed(Ok(std::mem::take(&mut listing))),
            Ok(Event::Apply(object)) => shared.cache.lock().put(keep(object)),
            Ok(Event::Delete(object)) => shared.cache.lock().remove(key_of(&object.0)),
            Err(watcher::Error::InitialListFailed(error)) => {
                return Err(ClusterError::of(cluster.name(), error));
            }
            Err(_) => break,
        }
    }
    Ok(())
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
        Arc::new(
            Object::from_value(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata}))
                .unwrap(),
        )
    }

    proptest! {
        #[test]
        fn an_owner_reads_its_own_and_is_woken_by_no_others(
            changes in prop::collection::vec(("[ab]", 0..4u8, 0..3u8, any::<bool>()), 0..40),
        ) {
            let (mut cache, part) = (Cache::default(), Part::OwnedBy(("a".into(), "1".into())));
            let versions = |all: Vec<Arc<Object>>| Vec::from_iter(all.iter().map(|own| own.metadata.resource_version.clone()));
            for (version, (namespace, name, owner, is_removed)) in changes.into_iter().enumerate() {
                let (before, waker) = (versions(cache.read(&part)), Waker::default());
                cache.interests.entry(part.clone()).or_default().add(&waker);
                let changed = object(&namespace, name, owner, version);
                if is_removed { cache.remove(key_of(&changed)) } else { cache.put(changed) }

                let mut expected = cache.read(&Part::Namespace("a".into()));
                expected.retain(|own| owners(own).any(|(_, uid)| uid == "1"));
                let after = versions(cache.read(&part));
                prop_assert_eq!(&after, &versions(expected));
                prop_assert_eq!(waker.notified().now_or_never().is_some(), before != after);
            }
        }
    }
}
