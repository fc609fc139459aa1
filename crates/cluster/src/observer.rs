//! Reads that are also subscriptions.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use farside_api::{Kind, Object, ObjectRef, kinds};
use parking_lot::Mutex;

use crate::informer::{Scope, Selection};
use crate::wakers::{Signal, Waker};
use crate::{Cluster, ClusterError, Result};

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
    pub fn subscribe(&self, signal: &Signal) {
        signal.0.lock().add(&self.waker);
    }

    /// Runs `reads`, and then stops the watches that only earlier reads used.
    pub async fn track_reads<T>(&self, reads: impl Future<Output = T>) -> T {
        let _earlier = std::mem::take(&mut *self.held.lock());
        reads.await
    }

    fn hold<T: Send + Sync + 'static>(&self, used: &Arc<T>) {
        self.held.lock().insert(Arc::as_ptr(used) as usize, used.clone());
    }

    /// Fails while the cluster does not answer.
    pub async fn check_reachable(&self, cluster: &Arc<Cluster>) -> Result<()> {
        self.hold(cluster);
        cluster.reachability.check(&self.waker).await
    }

    /// An object of a kind that the cluster lacks is simply absent.
    pub async fn get(
        &self,
        cluster: &Arc<Cluster>,
        object: &ObjectRef,
    ) -> Result<Option<Arc<Object>>> {
        if object.name.is_empty() {
            return Ok(None);
        }
        let selection = |namespace| Selection::One((namespace, object.name.clone()));
        Ok(self.read(cluster, &object.kind, &object.namespace, selection, "").await?.pop())
    }

    /// The objects of a namespace, or of all if it is empty, that match a label selector.
    pub async fn list(
        &self,
        cluster: &Arc<Cluster>,
        kind: &Kind,
        namespace: &str,
        labels: &'static str,
    ) -> Result<Vec<Arc<Object>>> {
        self.read(cluster, kind, namespace, Selection::Namespace, labels).await
    }

    /// The objects that `owner` has in its own namespace. Others there neither cost nor wake.
    pub async fn owned_by(
        &self,
        cluster: &Arc<Cluster>,
        kind: &Kind,
        owner: &Object,
    ) -> Result<Vec<Arc<Object>>> {
        let selection = |namespace| Selection::OwnedBy((namespace, owner.uid().into()));
        self.read(cluster, kind, owner.namespace(), selection, "").await
    }

    async fn read(
        &self,
        cluster: &Arc<Cluster>,
        kind: &Kind,
        namespace: &str,
        select: impl FnOnce(String) -> Selection,
        labels: &'static str,
    ) -> Result<Vec<Arc<Object>>> {
        self.check_reachable(cluster).await?;
        // If discovery fails, so does the watch, which then tells when it works again.
        let namespace = if cluster.is_namespaced(kind).await == Ok(false) { "" } else { namespace };
        let selection = select(namespace.into());
        let mut is_wide =
            cluster.narrow_kinds.lock().as_ref().is_some_and(|narrow| !narrow.contains(kind));
        // Secrets and ConfigMaps are too many, and too seldom read, to hold them all.
        is_wide &= !labels.is_empty() || ![kinds::SECRET, kinds::CONFIG_MAP].contains(kind);
        loop {
            let watched = if is_wide { "" } else { namespace };
            let informer =
                cluster.informer(Scope { kind: kind.clone(), namespace: watched.into(), labels });
            self.hold(&informer);
            match informer.read(&selection, &self.waker).await {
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
