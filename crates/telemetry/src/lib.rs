//! The gNMIc operator.
//!
//! `plan` turns a Cluster's Pipelines into one configuration, and `placement` and `handover` say which
//! pod gets which targets. The controller in `cluster` runs the pods, gives each its part, and writes
//! the status of the Cluster and of its Targets. `pipeline` writes each Pipeline's, and `source`
//! makes Targets from inventories.

mod cluster;
mod decode;
mod handover;
mod names;
mod pipeline;
pub mod placement;
mod plan;
mod source;

use std::sync::Arc;

use farside_api::{Condition, Conditions, Error, Object, Result, gnmic, kinds, transient};
use farside_cluster::{Clusters, Observer, run_controller};
use tokio::net::TcpListener;
use tokio::sync::OnceCell;

use crate::cluster::ClusterReconciler;
pub use crate::cluster::Identity;
use crate::decode::PodStatusView;
pub use crate::names::cluster_domain;
use crate::pipeline::PipelineReconciler;
pub use crate::plan::{Preview, preview};
use crate::source::TargetSourceReconciler;

const FIELD_MANAGER: &str = "farside-telemetry";
const UPSTREAM_PODS: &str = "app.kubernetes.io/name=gnmic-operator";

pub struct Operator {
    clusters: Arc<Clusters>,
    domain: String,
    identity: OnceCell<Identity>,
    reports: pipeline::PipelineReports,
}

impl Operator {
    /// With no `identity`, it makes one when a Cluster first asks for TLS.
    pub fn new(clusters: Arc<Clusters>, domain: String, identity: Option<Identity>) -> Self {
        let identity = OnceCell::new_with(identity);
        Self { clusters, domain, identity, reports: Default::default() }
    }

    /// Until dropped. It stands by while gNMIc's own operator runs, as the two would undo each other's work.
    pub async fn run(self, pushes: Option<TcpListener>) {
        let operator = Arc::new(self);
        let observer = Observer::default();
        let cluster = operator.clusters.hub();
        let is_live = |pod: &Arc<Object>| {
            matches!(&*pod.status_view::<PodStatusView>().phase, "Running" | "Pending")
        };
        let until_upstream = async |runs: bool| {
            let pods = async || observer.list(cluster, &kinds::POD, "", UPSTREAM_PODS).await;
            while pods().await.map(|pods| pods.iter().any(is_live)) != Ok(runs) {
                observer.changed().await;
            }
        };
        let controllers = async {
            loop {
                until_upstream(false).await;
                let [for_clusters, for_pipelines] = [operator.clone(), operator.clone()];
                let api = cluster.clone();
                let clusters = move || ClusterReconciler::new(for_clusters.clone());
                let pipelines = move || PipelineReconciler(for_pipelines.clone());
                let sources = move || TargetSourceReconciler::new(api.clone());
                tokio::select! {
                    () = run_controller(cluster.clone(), gnmic::CLUSTER, clusters) => {}
                    () = run_controller(cluster.clone(), gnmic::PIPELINE, pipelines) => {}
                    () = run_controller(cluster.clone(), gnmic::TARGET_SOURCE, sources) => {}
                    () = until_upstream(true) => tracing::warn!("gNMIc's operator runs on this cluster, so telemetry is left to it"),
                }
            }
        };
        let pushes = pushes.map(|listener| source::serve_pushes(cluster.clone(), listener));
        tokio::join!(controllers, futures::future::OptionFuture::from(pushes));
    }
}

fn set_condition(
    conditions: &mut Conditions,
    object: &Object,
    type_: &str,
    is_true: bool,
    reason: impl farside_api::ConditionReason,
    message: &str,
) {
    let condition = Condition::new(type_, is_true.into(), reason, message);
    conditions.set(condition, object.generation(), jiff::Timestamp::now());
}

/// The current time, in the whole seconds that a status holds.
fn now_seconds() -> Option<jiff::Timestamp> {
    jiff::Timestamp::from_second(jiff::Timestamp::now().as_second()).ok()
}

/// A response's body, from someone who is not trusted to end it.
async fn read_limited(mut response: reqwest::Response, max_bytes: usize) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(request_error)? {
        body.extend(chunk);
        if body.len() > max_bytes {
            return Err(transient!("its answer is over {} MiB", max_bytes >> 20));
        }
    }
    Ok(body)
}

/// With no address, as that may hold a token.
fn request_error(error: reqwest::Error) -> Error {
    Error::Transient(farside_cluster::innermost_error(&error.without_url()))
}

/// The first few errors, in one message.
fn summarize(errors: &[String]) -> String {
    let shown: Vec<_> =
        errors.iter().take(8).map(|error| &error[..error.floor_char_boundary(500)]).collect();
    match errors.len() - shown.len() {
        0 => shown.join(". "),
        more => format!("{}. And {more} more", shown.join(". ")),
    }
}
