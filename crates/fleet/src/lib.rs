//! The hub's side of sites: enrolment, roles, each node's config, and their status.
//!
//! `endpoint` answers nodes and records their reports in the connection table. `site` and
//! `registration` are the controllers that turn those into status; `membership` and `health` are
//! their decisions.

mod credentials;
mod endpoint;
mod health;
pub mod inventory;
mod membership;
mod node_removal;
mod registration;
mod registries;
mod release_cache;
mod setup;
mod site;
mod upgrade;
mod upgrade_plan;
mod watches;

use std::sync::Arc;
use std::time::Duration;

pub use endpoint::openapi;
use farside_api::{Object, ObjectRef, kinds};
use farside_artifacts::UploadStore;
use farside_cluster::{Cluster, ClusterError, Clusters, Observer, run_controller};
use farside_link::{ConnectionTable, HubAuthority, HubInfo};
pub use node_removal::{RegisteredNode, plan_node_removal};
pub use setup::{AUTHORITY, authority, publish};
use tokio::net::TcpListener;
pub use upgrade_plan::{UpgradePlanner, UpgradeStep};

pub struct Fleet {
    pub clusters: Arc<Clusters>,
    pub authority: Arc<HubAuthority>,
    pub info: HubInfo,
    pub connections: Arc<ConnectionTable>,
    pub uploads: UploadStore,
    pub certificate_lifetime: Duration,
    /// Starts as its default.
    pub releases: release_cache::ReleaseCache,
}

/// One Site, and what its reconcile reads through.
#[derive(Clone, Copy)]
struct SiteContext<'a> {
    fleet: &'a Fleet,
    observer: &'a Observer,
    site: &'a Object,
}

type Result<T, E = ClusterError> = std::result::Result<T, E>;

impl Fleet {
    /// Serves nodes on `listener`, until dropped. Any replica may.
    pub async fn serve(self: &Arc<Self>, listener: TcpListener) -> anyhow::Result<()> {
        tokio::select! {
            biased;
            never = self.run_watches() => match never {},
            outcome = endpoint::serve(self.clone(), listener) => outcome,
        }
    }

    /// Reconciles every Site and Registration, until dropped.
    pub async fn run(self: &Arc<Self>) {
        // Each reconcile that waits for a first list takes more memory than all the rest of its Site.
        let held = Observer::default();
        let temporary = Observer::default();
        let clusters = async { held.list(self.hub(), &kinds::WORKLOAD_CLUSTER, "", "").await };
        drop((tokio::join!(clusters, self.start_watches(&temporary)), temporary));
        let fleet = self.clone();
        let sites = move || site::SiteReconciler::new(fleet.clone());
        let fleet = self.clone();
        let registrations = move || registration::RegistrationReconciler(fleet.clone());
        tokio::join!(
            run_controller(self.hub().clone(), kinds::SITE, sites),
            run_controller(self.hub().clone(), kinds::REGISTRATION, registrations),
        );
    }

    fn hub(&self) -> &Arc<Cluster> {
        self.clusters.hub()
    }

    /// Reads from the watch, and asks the API server before calling an object missing: a watch may lag.
    async fn get_confirmed(
        &self,
        watch: &Observer,
        name: &ObjectRef,
    ) -> Result<Option<Arc<Object>>> {
        match watch.get(self.hub(), name).await? {
            Some(found) => Ok(Some(found)),
            None => Ok(self.hub().get(name).await?.map(Arc::new)),
        }
    }
}
