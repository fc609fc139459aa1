//! Lists and watches one kind, and writes what it sees to an informer's store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use farside_api::kinds;
use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use tokio::time::Instant;

use crate::client::with_kind;
use crate::informer::{Informer, Scope, Store, key_of};
use crate::watched::Watched;
use crate::{Backoff, Cluster, ClusterError, Result};

impl Cluster {
    /// The shared watch that covers `scope`. It runs for as long as anyone holds it.
    pub(crate) fn informer(self: &Arc<Self>, scope: Scope) -> Arc<Informer> {
        let mut informers = self.informers.lock();
        let all_namespaces = Scope { namespace: String::new(), ..scope.clone() };
        let is_narrow =
            self.narrow_kinds.lock().as_ref().is_some_and(|kinds| kinds.contains(&scope.kind));
        let running = |scope| informers.get(scope)?.upgrade();
        let wide = running(&all_namespaces).filter(|_| !is_narrow);
        if let Some(running) = wide.or_else(|| running(&scope)) {
            return running;
        }
        informers.retain(|_, informer| informer.strong_count() > 0);
        let store = Arc::<Store>::default();
        let reflector =
            tokio::spawn(run(self.clone(), scope.clone(), store.clone())).abort_handle();
        let informer = Arc::new(Informer { cluster_name: self.name().into(), store, reflector });
        informers.insert(scope, Arc::downgrade(&informer));
        informer
    }
}

/// Lists again after any break, as changes may have been missed.
async fn run(cluster: Arc<Cluster>, scope: Scope, store: Arc<Store>) {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(15));
    let mut delay = Duration::ZERO;
    loop {
        let started = Instant::now();
        let watch = async {
            tokio::time::sleep(delay).await;
            list_and_watch(&cluster, &scope, &store).await
        };
        tokio::select! {
            result = watch => if let Err(error) = result {
                tracing::debug!(kind = %scope.kind.name, %error, "cannot list");
                // A first read waits a while for an answer, so "not yet" need not fail it.
                if !error.is_throttled() || *store.has_synced.borrow() {
                    store.replace(Err(error));
                }
            },
            () = cluster.reachability.reconnected() => {
                store.has_synced.send_replace(false);
                backoff.reset();
                delay = Duration::ZERO;
                continue;
            }
        }
        cluster.reachability.request_probe();
        if started.elapsed() > Duration::from_secs(60) {
            backoff.reset();
        }
        delay = backoff.next_delay();
    }
}

/// Fails if the list does. A watch that breaks afterwards just ends.
async fn list_and_watch(cluster: &Cluster, scope: &Scope, store: &Store) -> Result<()> {
    let api = cluster.api::<Watched>(&scope.kind, &scope.namespace).await?;
    let config = watcher::Config::default().page_size(cluster.page_size());
    let config = match scope.kind == kinds::EVENT {
        true => config.fields(scope.labels),
        false => config.labels(scope.labels),
    };
    let mut events = watcher::watcher(api, config).boxed();
    let cached = |Watched(object)| Arc::new(with_kind(object, &scope.kind));
    let mut listed = BTreeMap::new();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => drop(listed.insert(key_of(&object.0), cached(object))),
            Ok(Event::InitDone) => store.replace(Ok(std::mem::take(&mut listed))),
            Ok(Event::Apply(object)) => store.cache.lock().put(cached(object)),
            Ok(Event::Delete(object)) => store.cache.lock().remove(key_of(&object.0)),
            Err(watcher::Error::InitialListFailed(error)) => {
                return Err(ClusterError::from_kube(cluster.name(), error));
            }
            Err(_) => break,
        }
    }
    Ok(())
}
