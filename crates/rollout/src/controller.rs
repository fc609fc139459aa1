//! The controller of a Rollout. All of them take turns, as they share their sites' budgets.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use farside_api::rollout::Known;
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{
    Cluster, ClusterError, Next, Observer, Reconciler, Report, Subject, run_controller,
};
use farside_link::Switchboard;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::json;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::{Memory, Snapshot, decide};

/// In a large fleet something changes all the time, and each pass reads all of it.
const BETWEEN_PASSES: Duration = Duration::from_millis(250);
const WRITES_AT_ONCE: usize = 16;

/// Keeps every Rollout going, until dropped.
pub async fn run(hub: Arc<Cluster>, switchboard: Arc<Switchboard>) {
    let shared = Arc::new(Shared { hub: hub.clone(), switchboard, written: Mutex::default() });
    let new = move || Runner { shared: shared.clone(), memory: Memory::default() };
    run_controller(hub, kinds::ROLLOUT, new).await;
}

struct Shared {
    hub: Arc<Cluster>,
    switchboard: Arc<Switchboard>,
    written: Mutex<Written>,
}

/// Sites as we left them, until the watch shows that. `None` where a write may or may not have landed.
#[derive(Default)]
struct Written(HashMap<ObjectRef, Option<Arc<Object>>>);

impl Written {
    async fn lay_over(
        &mut self,
        hub: &Cluster,
        sites: &mut [Arc<Object>],
    ) -> Result<(), ClusterError> {
        for site in sites {
            if self.0.is_empty() {
                break;
            }
            let name = site.reference();
            let own = match self.0.get(&name) {
                None => continue,
                Some(None) => hub.get(&name).await?.map(Arc::new),
                Some(known) => known.clone(),
            };
            match own.filter(|own| own.version() > site.version()) {
                Some(own) => *site = self.0.entry(name).or_default().insert(own).clone(),
                None => drop(self.0.remove(&name)),
            }
        }
        Ok(())
    }
}

struct Runner {
    shared: Arc<Shared>,
    memory: Memory,
}

impl Shared {
    /// Just after a hub has started or died, a Site may say Ready of nodes that were lost meanwhile.
    /// This gives the time by which that is known.
    fn awaits_nodes(&self, sites: &[Arc<Object>], observer: &Observer) -> Option<Instant> {
        let is_unheard = |site: &Arc<Object>| {
            site.text("/spec/mode") != Some("Imported")
                && !matches!(site.text("/status/state"), None | Some("Unknown" | "Waiting"))
                && self.switchboard.lines(site).read(observer).values().all(|line| line.is_new())
        };
        self.switchboard.settles().filter(|_| sites.iter().any(is_unheard))
    }
}

impl Reconciler for Runner {
    async fn pass(
        &mut self,
        subject: &mut Subject,
        observer: &Observer,
    ) -> Result<Next, ClusterError> {
        let (rollout, Shared { hub, .. }) = (subject.object().clone(), &*self.shared);
        let own = Known::of(&rollout).filter(|own| !own.is_superseded());
        let Some(own) = own.filter(|_| !rollout.is_deleting()) else { return Ok(Next::OnChange) };
        let mut written = self.shared.written.lock().await;
        let (mut status, report, due) =
            match Snapshot::read(hub, observer, rollout.namespace(), &own.spec).await? {
                Err(why) => (own.status, Report::Stalled("Invalid", why), None),
                Ok(snapshot)
                    if let Some(until) = self.shared.awaits_nodes(&snapshot.sites, observer) =>
                {
                    drop(written);
                    tokio::time::sleep(BETWEEN_PASSES).await;
                    return Ok(Next::At(until));
                }
                Ok(mut snapshot) => {
                    written.lay_over(hub, &mut snapshot.sites).await?;
                    let decision = decide(&snapshot, &own, &mut self.memory, Timestamp::now());

                    for changes in [decision.notes, decision.starts] {
                        let changes =
                            changes.into_iter().map(|(at, own)| (snapshot.sites[at].clone(), own));
                        write(hub, changes.collect(), &mut written).await?;
                    }
                    (decision.status, decision.report, decision.due)
                }
            };
        status.observed_generation = rollout.generation();
        report.write(&mut status.conditions, rollout.generation());
        subject.write_status(&status).await?;
        drop(written);
        tokio::time::sleep(BETWEEN_PASSES).await;
        let pause = |due: Timestamp| {
            Duration::try_from(due.duration_since(Timestamp::now())).unwrap_or_default()
        };
        Ok(due.map_or(Next::OnChange, |due| Next::At(Instant::now() + pause(due))))
    }
}

/// Each change holds only for the Site as it was judged.
async fn write(
    hub: &Arc<Cluster>,
    changes: Vec<(Arc<Object>, crate::pass::Annotations)>,
    written: &mut Written,
) -> Result<(), ClusterError> {
    written.0.extend(changes.iter().map(|(site, _)| (site.reference(), None)));
    let send = |(site, annotations): (Arc<Object>, _)| async move {
        let metadata =
            json!({"resourceVersion": site.metadata.resource_version, "annotations": annotations});
        (site.reference(), hub.merge(&site.reference(), &json!({"metadata": metadata})).await)
    };
    let (mut sent, mut outcome) =
        (stream::iter(changes).map(send).buffer_unordered(WRITES_AT_ONCE), Ok(()));
    while let Some((name, result)) = sent.next().await {
        match result {
            Ok(site) => drop(written.0.insert(name, Some(site.into()))),
            Err(error) => outcome = Err(error),
        }
    }
    outcome
}
