//! The hub's side of sites: enrolment, roles, each node's orders, and their status.
//!
//! `endpoint` answers nodes and notes what they say on the switchboard. `site` and `registration`
//! are the controllers that turn that into status; `roster` and `verdict` are their decisions.

mod access;
mod bootstrap;
mod endpoint;
mod registration;
mod registries;
mod releases;
mod roster;
mod site;
mod upgrade;
mod verdict;
mod watches;

use std::sync::Arc;
use std::time::Duration;

use farside_api::{Object, ObjectRef, kinds};
use farside_artifacts::Depot;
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
    pub depot: Depot,
    pub certificate_lifetime: Duration,
    /// Starts as its default.
    pub releases: releases::Releases,
}

impl Fleet {
    /// Serves nodes on `listener`, until dropped. Any replica may.
    pub async fn serve(self: &Arc<Self>, listener: TcpListener) -> anyhow::Result<()> {
        tokio::select! {
            biased;
            never = self.hold_watches() => match never {},
            outcome = endpoint::serve(self.clone(), listener) => outcome,
        }
    }

    /// Keeps every Site and Registration, until dropped.
    pub async fn keep(self: &Arc<Self>) {
        // Each pass that waits for a first list takes more memory than all the rest of its Site.
        let (held, passing) = (Observer::default(), Observer::default());
        let clusters = async { held.list(self.hub(), &kinds::WORKLOAD_CLUSTER, "", "").await };
        drop((tokio::join!(clusters, self.watch(&passing)), passing));
        let (for_sites, for_nodes) = (self.clone(), self.clone());
        tokio::join!(
            run_controller(self.hub().clone(), kinds::SITE, move || site::Keeper::new(
                for_sites.clone()
            )),
            run_controller(self.hub().clone(), kinds::REGISTRATION, move || {
                registration::Reporter(for_nodes.clone())
            }),
        );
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
