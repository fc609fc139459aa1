//! The controller of a Rollout. Only one is reconciled at a time, as they share their sites' budgets.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use farside_api::rollout::{DecodedRollout, RolloutReason};
use farside_api::site::{Mode, SiteState};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{
    Cluster, ClusterError, ObjectHandle, Observer, Readiness, Reconciler, Requeue, run_controller,
};
use farside_link::ConnectionTable;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::json;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::decide::{Memory, SitePatches, decide};
use crate::snapshot::Snapshot;
use crate::views::SiteView;

/// In a large fleet something changes all the time, and each reconcile reads all of it.
const MIN_RECONCILE_INTERVAL: Duration = Duration::from_millis(250);
const MAX_CONCURRENT_WRITES: usize = 16;

/// Reconciles every Rollout, until dropped.
pub async fn run(hub: Arc<Cluster>, connections: Arc<ConnectionTable>) {
    let context = Arc::new(Context { hub: hub.clone(), connections, written: Mutex::default() });
    let new = move || RolloutReconciler { context: context.clone(), memory: Memory::default() };
    run_controller(hub, kinds::ROLLOUT, new).await;
}

type Result<T> = std::result::Result<T, ClusterError>;

struct Context {
    hub: Arc<Cluster>,
    connections: Arc<ConnectionTable>,
    written: Mutex<WrittenSites>,
}

/// Sites as we wrote them, until the watch catches up. `None` where a write may or may not have landed.
#[derive(Default)]
struct WrittenSites(HashMap<ObjectRef, Option<Arc<Object>>>);

impl WrittenSites {
    async fn overlay(&mut self, hub: &Cluster, sites: &mut [Arc<Object>]) -> Result<()> {
        for site in sites {
            if self.0.is_empty() {
                break;
            }
            let name = site.object_ref();
            let written = match self.0.get(&name) {
                None => continue,
                Some(None) => hub.get(&name).await?.map(Arc::new),
                Some(known) => known.clone(),
            };
            match written.filter(|written| written.resource_version() > site.resource_version()) {
                Some(newer) => *site = self.0.entry(name).or_default().insert(newer).clone(),
                None => drop(self.0.remove(&name)),
            }
        }
        Ok(())
    }

    /// Each patch is conditional on the Site's resourceVersion in the snapshot.
    async fn patch_sites(
        &mut self,
        hub: &Cluster,
        sites: &[Arc<Object>],
        patches: SitePatches,
    ) -> Result<()> {
        self.0.extend(patches.iter().map(|(index, _)| (sites[*index].object_ref(), None)));
        let send = |(index, annotations): (usize, _)| async move {
            let name = sites[index].object_ref();
            let version = &sites[index].metadata.resource_version;
            let patch =
                json!({"metadata": {"resourceVersion": version, "annotations": annotations}});
            (hub.merge_patch(&name, &patch).await, name)
        };
        let mut sent = stream::iter(patches).map(send).buffer_unordered(MAX_CONCURRENT_WRITES);
        let mut outcome = Ok(());
        while let Some((result, name)) = sent.next().await {
            match result {
                Ok(site) => drop(self.0.insert(name, Some(site.into()))),
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }
}

struct RolloutReconciler {
    context: Arc<Context>,
    memory: Memory,
}

impl Context {
    /// Just after a hub has started or died, a Site may say Ready of nodes that were lost meanwhile.
    /// This gives the time by which that is known.
    fn reconnect_deadline(&self, sites: &[Arc<Object>], observer: &Observer) -> Option<Instant> {
        let nodes = |site: &Object| self.connections.site(site).read(observer);
        let has_no_report = |site: &Arc<Object>| {
            let SiteView { spec, status } = site.view();
            spec.mode.is_none_or(|mode| mode.parse() != Ok(Mode::Imported))
                && !matches!(status.state, None | Some(SiteState::Unknown | SiteState::Waiting))
                && nodes(site).values().all(|connection| connection.is_new())
        };
        self.connections.grace_period_end().filter(|_| sites.iter().any(has_no_report))
    }
}

impl Reconciler for RolloutReconciler {
    async fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue> {
        let object = handle.object().clone();
        let Context { hub, .. } = &*self.context;
        let rollout =
            DecodedRollout::from_object(&object).filter(|rollout| !rollout.is_superseded());
        let Some(rollout) = rollout.filter(|_| !object.is_deleting()) else {
            return Ok(Requeue::OnChange);
        };
        let mut written = self.context.written.lock().await;
        let snapshot = Snapshot::read(hub, observer, object.namespace(), &rollout.spec).await?;
        let (mut status, readiness, requeue_at) = match snapshot {
            Err(error) => {
                let readiness = Readiness::Stalled(RolloutReason::Invalid, error.to_string());
                (rollout.status, readiness, None)
            }
            Ok(snapshot)
                if let Some(until) = self.context.reconnect_deadline(&snapshot.sites, observer) =>
            {
                drop(written);
                tokio::time::sleep(MIN_RECONCILE_INTERVAL).await;
                return Ok(Requeue::At(until));
            }
            Ok(mut snapshot) => {
                written.overlay(hub, &mut snapshot.sites).await?;
                let decision = decide(&snapshot, &rollout, &mut self.memory, Timestamp::now());

                for patches in [decision.outcomes, decision.starts] {
                    written.patch_sites(hub, &snapshot.sites, patches).await?;
                }
                (decision.status, decision.readiness, decision.requeue_at)
            }
        };
        status.observed_generation = object.generation();
        readiness.write(&mut status.conditions, object.generation());
        handle.write_status(&status).await?;
        drop(written);
        tokio::time::sleep(MIN_RECONCILE_INTERVAL).await;
        let Some(requeue_at) = requeue_at else { return Ok(Requeue::OnChange) };
        let delay = Duration::try_from(requeue_at.duration_since(Timestamp::now()));
        Ok(Requeue::At(Instant::now() + delay.unwrap_or_default()))
    }
}
