//! Keeps the watches running that nodes' and people's requests read from, on a replica that runs no
//! controller too.

use std::collections::{BTreeSet, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::Observer;

use crate::Fleet;

/// Each scan goes over every Site.
const SCAN_INTERVAL: Duration = Duration::from_secs(2);

impl Fleet {
    /// Starts the watches, and gives every Site once they have all answered.
    pub(crate) async fn start_watches(&self, observer: &Observer) -> Option<Vec<Arc<Object>>> {
        // No object has this name, so reading it wakes nobody.
        let start_watch = async |kind, namespace: &str| {
            drop(observer.get(self.hub(), &ObjectRef::new(kind, namespace, "-")).await)
        };
        let watch_sites = async {
            let sites = observer.list(self.hub(), &kinds::SITE, "", "").await.ok()?;
            let tenants: BTreeSet<_> = sites.iter().map(|site| site.namespace()).collect();
            let secrets = tenants.iter().map(|tenant| start_watch(kinds::SECRET, tenant));
            futures::future::join_all(secrets).await;
            Some(sites)
        };
        let registrations = start_watch(kinds::REGISTRATION, "");
        tokio::join!(watch_sites, registrations, start_watch(kinds::RELEASE, "")).0
    }

    /// It also drops the connections of Sites that are gone.
    pub(crate) async fn run_watches(&self) -> Infallible {
        let observer = Observer::default();
        let mut known = Vec::<Arc<Object>>::new();
        loop {
            if let Some(sites) = observer.track_reads(self.start_watches(&observer)).await {
                let present: HashSet<_> = sites.iter().map(|site| site.uid()).collect();
                let gone = known.iter().filter(|site| !present.contains(site.uid()));
                gone.for_each(|site| self.connections.forget(site));
                known = sites;
            }
            observer.changed().await;
            tokio::time::sleep(SCAN_INTERVAL).await;
        }
    }
}
