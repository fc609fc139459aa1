//! The gNMIc operator.
//!
//! `plan` turns a Cluster's Pipelines into one configuration, and `placement` and `handover` say which
//! pod gets which targets. The controller in `cluster` runs the pods, gives each its part, and writes
//! the status of the Cluster and of its Targets. `pipeline` writes each Pipeline's, and `source`
//! makes Targets from inventories.

mod cluster;
mod handover;
mod names;
mod pipeline;
pub mod placement;
mod plan;
mod source;

use std::sync::Arc;

use farside_api::{Object, gnmic, kinds};
use farside_cluster::{Clusters, Observer, run_controller};
use tokio::net::TcpListener;
use tokio::sync::OnceCell;

pub use crate::cluster::Identity;
pub use crate::names::cluster_domain;
pub use crate::plan::{Preview, preview};

const MANAGER: &str = "farside-telemetry";
const UPSTREAM_PODS: &str = "app.kubernetes.io/name=gnmic-operator";

pub struct Operator {
    clusters: Arc<Clusters>,
    domain: String,
    identity: OnceCell<Identity>,
    reports: pipeline::Reports,
}

impl Operator {
    /// With no `identity`, it makes one when a Cluster first asks for TLS.
    pub fn new(clusters: Arc<Clusters>, domain: String, identity: Option<Identity>) -> Self {
        Self {
            clusters,
            domain,
            identity: OnceCell::new_with(identity),
            reports: Default::default(),
        }
    }

    /// Until dropped. It stands by while gNMIc's own operator runs, as the two would undo each other's work.
    pub async fn run(self, pushes: Option<TcpListener>) {
        let (operator, observer) = (Arc::new(self), Observer::default());
        let cluster = operator.clusters.hub();
        let until_upstream = async |runs: bool| {
            let is_live = |pod: &Arc<Object>| {
                matches!(pod.text("/status/phase"), Some("Running" | "Pending"))
            };
            while observer
                .list(cluster, &kinds::POD, "", UPSTREAM_PODS)
                .await
                .map(|all| all.iter().any(is_live))
                != Ok(runs)
            {
                observer.changed().await;
            }
        };
        let keep = async {
            loop {
                until_upstream(false).await;
                let [a, b, c] = [(); 3].map(|()| operator.clone());
                tokio::select! {
                    () = run_controller(cluster.clone(), gnmic::CLUSTER, move || cluster::Keeper::new(a.clone())) => {}
                    () = run_controller(cluster.clone(), gnmic::PIPELINE, move || pipeline::Keeper(b.clone())) => {}
                    () = run_controller(cluster.clone(), gnmic::TARGET_SOURCE, move || source::Keeper::new(c.clusters.hub().clone())) => {}
                    () = until_upstream(true) => tracing::warn!("gNMIc's operator runs on this cluster, so telemetry is left to it"),
                }
            }
        };
        tokio::join!(
            keep,
            futures::future::OptionFuture::from(
                pushes.map(|listener| source::serve_pushes(cluster.clone(), listener))
            )
        );
    }
}

/// An answer's body, from someone who is not trusted to end it.
async fn read_within(mut response: reqwest::Response, most: usize) -> Result<Vec<u8>, String> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(cause)? {
        body.extend(chunk);
        if body.len() > most {
            return Err(format!("its answer is over {} MiB", most >> 20));
        }
    }
    Ok(body)
}

/// With no address, as that may hold a token.
fn cause(error: reqwest::Error) -> String {
    farside_cluster::root_cause(&error.without_url())
}

/// The first few troubles, in one message.
fn sum_up(troubles: &[String]) -> String {
    let shown: Vec<_> =
        troubles.iter().take(8).map(|own| &own[..own.floor_char_boundary(500)]).collect();
    match troubles.len() - shown.len() {
        0 => shown.join(". "),
        more => format!("{}. And {more} more", shown.join(". ")),
    }
}
