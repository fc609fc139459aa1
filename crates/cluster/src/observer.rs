//! Reads that are also subscriptions.

use std::any::Any;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use farside_api::{Kind, Object, ObjectRef, kinds};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::informer::{Part, Scope};
use crate::{Cluster, ClusterError};

pub(crate) type Waker = Arc<Notify>;

/// Drops what is dead from a map that is about to grow. The room that it leaves puts the next sweep
/// off, so that a map which stays full is not swept for each entry.
pub fn sweep<K: Eq + Hash, V>(map: &mut HashMap<K, V>, mut is_alive: impl FnMut(&V) -> bool) {
    if map.len() == map.capacity() {
        map.retain(|_, own| is_alive(own));
        map.reserve(map.len());
    }
}

/// Tasks to wake once. Each signs up again when it next reads.
#[derive(Default)]
pub(crate) struct Wakers(HashMap<usize, Weak<Notify>>);

impl Wakers {
    pub fn add(&mut self, waker: &Waker) {
        sweep(&mut self.0, |waker| waker.strong_count() > 0);
        self.0.insert(Arc::as_ptr(waker) as usize, Arc::downgrade(waker));
    }

    pub fn any_alive(&self) -> bool {
        self.0.values().any(|waker| waker.strong_count() > 0)
    }

    pub fn wake(&mut self) {
        self.0
            .drain()
            .filter_map(|(_, waker)| waker.upgrade())
            .for_each(|waker| waker.notify_one());
    }
}

/// Lets state that is only in memory wake its readers, as a watch does.
#[derive(Default)]
pub struct Signal(Mutex<Wakers>);

impl Signal {
    pub fn raise(&self) {
        self.0.lock().wake();
    }
}

/// Serves reads from shared watches, and remembers them: [`Observer::changed`] ends when anything
/// that was read changes, appears, disappears, or becomes readable or unreadable.
#[derive(Default)]
pub struct Observer {
    waker: Waker,
    /// The watches and clusters in use, by address, which holding keeps alive.
    held: Mutex<HashMap<usize, Arc<dyn Any + Send + Sync>>>,
}

impl Observer {
    pub async fn changed(&self) {
        self.waker.notified().await;
    }

    /// Call this before reading what the signal stands for.
    pub fn follow(&self, signal: &Signal) {
        signal.0.lock().add(&self.waker);
    }

    /// Runs one round of reads, then lets go of the watches that it did not use.
    pub async fn round<T>(&self, reads: impl Future<Output = T>) -> T {
        let _earlier = std::mem::take(&mut *self.held.lock());
        reads.await
    }

    fn hold<T: Send + Sync + 'static>(&self, used: &Arc<T>) {
        self.held.lock().insert(Arc::as_ptr(used) as usize, used.clone());
    }

    /// Fails while the cluster does not answer.
    pub async fn reach(&self, cluster: &Arc<Cluster>) -> Result<(), ClusterError> {
        self.hold(cluster);
        cluster.reachability.check(&self.waker).await
    }

    /// An object of a kind that the cluster lacks is simply absent.
    pub async fn get(
        &self,
        cluster: &Arc<Cluster>,
        object: &ObjectRef,
    ) -> Result<Option<Arc<Object>>, ClusterError> {
        if object.name.is_empty() {
            return Ok(None);
        }
        let part = |namespace| Part::One((namespace, object.name.clone()));
        Ok(self.read(cluster, &object.kind, &object.namespace, part, "").await?.pop())
    }

    /// The objects of a namespace, or of all if it is empty, that match a label selector.
    pub async fn list(
        &self,
        cluster: &Arc<Cluster>,
        kind: &Kind,
        namespace: &str,
        labels: &'static str,
    ) -> Result<Vec<Arc<Object>>, ClusterError> {
        self.read(cluster, kind, namespace, Part::Namespace, labels).await
    }

    /// The objects that `owner` has in its own namespace. Others there neither cost nor wake.
    pub async fn owned_by(
        &self,
        cluster: &Arc<Cluster>,
        kind: &Kind,
        owner: &Object,
    ) -> Result<Vec<Arc<Object>>, ClusterError> {
        let part = |namespace| Part::OwnedBy((namespace, owner.uid().into()));
        self.read(cluster, kind, owner.namespace(), part, "").await
    }

    async fn read(
        &self,
        cluster: &Arc<Cluster>,
        kind: &Kind,
        namespace: &str,
        part_of: impl FnOnce(String) -> Part,
        labels: &'static str,
    ) -> Result<Vec<Arc<Object>>, ClusterError> {
        self.reach(cluster).await?;
        // If discovery fails, so does the watch, which then tells when the trouble is over.
        let namespace = if cluster.is_namespaced(kind).await == Ok(false) { "" } else { namespace };
        let part = part_of(namespace.into());
        let mut is_wide =
            cluster.narrow_kinds.lock().as_ref().is_some_and(|narrow| !narrow.contains(kind));
        // Secrets and ConfigMaps are too many, and too seldom read, to hold them all.
        is_wide &= !labels.is_empty() || ![kinds::SECRET, kinds::CONFIG_MAP].contains(kind);
        loop {
            let watched = if is_wide { "" } else { namespace };
            let informer =
                cluster.informer(Scope { kind: kind.clone(), namespace: watched.into(), labels });
            self.hold(&informer);
            match informer.read(&part, &self.waker).await {
                Err(ClusterError::Refused { code: 403, .. }) if is_wide => {
                    cluster.narrow_kinds.lock().get_or_insert_default().insert(kind.clone());
                    is_wide = false;
                }
                Err(error) if error.is_not_found() => return Ok(Vec::new()),
                result => return result,
            }
        }
    }
}
