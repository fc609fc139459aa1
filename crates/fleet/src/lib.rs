//! The hub's side of sites: enrolment, roles, each node's orders, and their status.
//!
//! `endpoint` answers nodes and notes what they say on the switchboard. `site` and `registration`
//! are the controllers that turn that into status; `roster` and `verdict` are their decisions.

mod access;
mod bootstrap;
mod endpoint;
mod registration;
mod registries;
mod roster;
mod site;
mod upgrade;
mod verdict;

use std::sync::Arc;
use std::time::Duration;

use farside_api::{Object, ObjectRef, kinds};
use farside_artifacts::Blobs;
use farside_cluster::{Cluster, ClusterError, Clusters, Observer, run_controller};
use farside_link::{HubAuthority, HubInfo, Switchboard};
use tokio::net::TcpListener;

pub use bootstrap::{AUTHORITY, authority, publish};
pub use endpoint::openapi;

pub struct Fleet {
    pub clusters: Arc<Clusters>,
    pub authority: Arc<HubAuthority>,
    pub info: HubInfo,
    pub switchboard: Arc<Switchboard>,
    pub blobs: Blobs,
    /// The folder of each namespace's packages and images.
    pub packages: std::path::PathBuf,
    pub certificate_lifetime: Duration,
}

impl Fleet {
    /// Serves nodes on `listener` and keeps every Site, until dropped.
    pub async fn run(self, listener: TcpListener) -> anyhow::Result<()> {
        let fleet = Arc::new(self);
        let (for_sites, for_nodes) = (fleet.clone(), fleet.clone());
        // The controllers go first, so that a node's request finds their watches running.
        tokio::select! {
            biased;
            () = run_controller(fleet.hub().clone(), kinds::SITE, move || site::Keeper(for_sites.clone())) => Ok(()),
            () = run_controller(fleet.hub().clone(), kinds::REGISTRATION, move || registration::Reporter(for_nodes.clone())) => Ok(()),
            outcome = endpoint::serve(fleet.clone(), listener) => outcome,
        }
    }

    fn hub(&self) -> &Arc<Cluster> {
        self.clusters.hub()
    }

    /// An object is called missing only on the server's word, as a watch may lag.
    async fn find(
        &self,
        observer: &Observer,
        name: &ObjectRef,
    ) -> Result<Option<Arc<Object>>, ClusterError> {
        match observer.get(self.hub(), name).await? {
            Some(found) => Ok(Some(found)),
            None => Ok(self.hub().get(name).await?.map(Arc::new)),
        }
    }
}
