//! Keeps the watches running that nodes' and people's requests read from, on a replica that runs no
//! controller too.

use std::collections::{BTreeSet, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::Observer;

use crate::Fleet;

/// Each look goes over every Site.
const BETWEEN_LOOKS: Duration = Duration::from_secs(2);

impl Fleet {
    /// Starts the watches, and gives every Site once they have all answered.
    pub(crate) async fn watch(&self, observer: &Observer) -> Option<Vec<Arc<Object>>> {
        // No object has this name, so reading it wakes nobody.
        let hold = async |kind, namespace: &str| {
            drop(observer.get(self.hub(), &ObjectRef::new(kind, namespace, "-")).await)
        };
        let of_sites = async {
            let sites = observer.list(self.hub(), &kinds::SITE, "", "").await.ok()?;
            let tenants: BTreeSet<_> = sites.iter().map(|site| site.namespace()).collect();
            futures::future::join_all(tenants.iter().map(|own| hold(kinds::SECRET, own))).await;
            Some(sites)
        };
        tokio::join!(of_sites, hold(kinds::REGISTRATION, ""), hold(kinds::RELEASE, "")).0
    }

    /// It also clears the switchboard of Sites that are gone.
    pub(crate) async fn hold_watches(&self) -> Infallible {
        let (observer, mut known) = (Observer::default(), Vec::<Arc<Object>>::new());
        loop {
            if let Some(sites) = observer.round(self.watch(&observer)).await {
                let present: HashSet<_> = sites.iter().map(|site| site.uid()).collect();
                let gone = known.iter().filter(|site| !present.contains(site.uid()));
                gone.for_each(|site| self.switchboard.forget(site));
                known = sites;
            }
            observer.changed().await;
            tokio::time::sleep(BETWEEN_LOOKS).await;
        }
    }
}
