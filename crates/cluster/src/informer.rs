//! One watch, its cache, and the tasks to wake when the cache changes.

use std::collections::{BTreeMap, HashMap};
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
use crate::observer::{Waker, Wakers};
use crate::{Backoff, Cluster, ClusterError};

const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(30);

/// What one watch covers. An empty namespace means all of them.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    pub kind: Kind,
    pub namespace: String,
    pub labels: &'static str,
}

/// A namespace and a name. As an interest, an empty name is the namespace, and two are everything.
type Key = (String, String);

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
    /// While set, the objects may be stale, and reads fail.
    broken: Option<ClusterError>,
    interests: HashMap<Key, Wakers>,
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

    /// One object; or with an empty name, all those of the namespace.
    pub async fn read(
        &self,
        namespace: &str,
        name: &str,
        waker: &Waker,
    ) -> Result<Vec<Arc<Object>>, ClusterError> {
        let mut answered = self.shared.answered.subscribe();
        let _ = tokio::time::timeout(FIRST_LIST_TIMEOUT, answered.wait_for(|done| *done)).await;
        let key: Key = (namespace.into(), name.into());
        let mut cache = self.shared.cache.lock();
        if cache.interests.len() == cache.interests.capacity() {
            cache.interests.retain(|_, wakers| wakers.any_alive());
        }
        cache.interests.entry(key.clone()).or_default().add(waker);
        if let Some(error) = &cache.broken {
            return Err(error.clone());
        }
        if !*answered.borrow() {
            return Err(self.cluster.silent());
        }
        if !name.is_empty() {
            return Ok(cache.objects.get(&key).cloned().into_iter().collect());
        }
        let within = |((found, _), _): &(&Key, _)| namespace.is_empty() || found == namespace;
        Ok(cache
            .objects
            .range(key..)
            .take_while(within)
            .map(|(_, object)| object.clone())
            .collect())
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

impl Cache {
    fn put(&mut self, object: Arc<Object>) {
        let key = key_of(&object);
        let old = self.objects.insert(key.clone(), object.clone());
        if old.as_ref().is_none_or(|old| old.uid() != object.uid()) {
            self.arrivals.retain(|arrivals| arrivals.send(object.clone()).is_ok());
        }
        if old.is_none_or(|old| old.metadata.resource_version != object.metadata.resource_version) {
            self.wake(key);
        }
    }

    fn remove(&mut self, key: Key) {
        self.objects.remove(&key);
        self.wake(key);
    }

    fn wake(&mut self, key: Key) {
        for interest in [(key.0.clone(), String::new()), key, Key::default()] {
            if let Some(mut wakers) = self.interests.remove(&interest) {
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
    let api = cluster.api(&scope.kind, &scope.namespace).await?;
    let mut events = watcher::watcher(api, watcher::Config::default().labels(scope.labels)).boxed();
    let keep = |mut object: Object| {
        object.metadata.managed_fields = None;
        Arc::new(with_kind(object, &scope.kind))
    };
    let mut listing = BTreeMap::new();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listing.clear(),
            Ok(Event::InitApply(object)) => drop(listing.insert(key_of(&object), keep(object))),
            Ok(Event::InitDone) => shared.listed(Ok(std::mem::take(&mut listing))),
            Ok(Event::Apply(object)) => shared.cache.lock().put(keep(object)),
            Ok(Event::Delete(object)) => shared.cache.lock().remove(key_of(&object)),
            Err(watcher::Error::InitialListFailed(error)) => {
                return Err(ClusterError::of(cluster.name(), error));
            }
            Err(_) => break,
        }
    }
    Ok(())
}
