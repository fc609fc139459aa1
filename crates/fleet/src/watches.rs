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
    /// It also clears the switchboard of Sites that are gone.
    pub(crate) async fn hold_watches(&self) -> Infallible {
        let (observer, mut known) = (Observer::default(), Vec::<Arc<Object>>::new());
        // No object has this name, so reading it wakes nobody.
        let hold = async |kind, namespace: &str| {
            drop(observer.get(self.hub(), &ObjectRef::new(kind, namespace, "-")).await)
        };
        loop {
            let look = async {
                let (sites, (), ()) = tokio::join!(
                    async { observer.list(self.hub(), &kinds::SITE, "", "").await },
                    hold(kinds::REGISTRATION, ""),
                    hold(kinds::RELEASE, ""),
                );
                if let Ok(sites) = sites {
                    let present: HashSet<_> = sites.iter().map(|site| site.uid()).collect();
                    let gone = known.iter().filter(|site| !present.contains(site.uid()));
                    gone.for_each(|site| self.switchboard.forget(site));
                    known = sites;
                }
                let tenants: BTreeSet<_> = known.iter().map(|site| site.namespace()).collect();
                futures::future::join_all(tenants.iter().map(|own| hold(kinds::SECRET, own))).await;
            };
            observer.round(look).await;
            observer.changed().await;
            tokio::time::sleep(BETWEEN_LOOKS).await;
        }
    }
}
