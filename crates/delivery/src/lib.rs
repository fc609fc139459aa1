//! The embedded engine for Flux's API.
//!
//! `driver` holds what every kind shares: decoding, suspension, finalizers, timers and conditions.
//! `source`, `kustomization` and `release` each supply the work of one kind.

mod dependencies;
mod driver;
mod fetcher;
mod fields;
mod halt;
mod kustomization;
mod ordering;
mod pass;
mod release;
mod source;
mod target;
mod tool;
mod wait;

use std::sync::Arc;

use farside_api::kinds;
use farside_artifacts::Store;
use farside_cluster::{Cluster, ClusterError, Clusters, Observer};

pub use fetcher::Fetcher;
pub use release::{post_render, preview};
pub use tool::Tools;

struct Engine {
    clusters: Arc<Clusters>,
    store: Store,
    losses: source::Losses,
    last_passes: ordering::LastPasses,
    tools: Tools,
    web: source::Web,
}

/// Reconciles all of Flux's kinds, until dropped.
pub async fn run(clusters: Arc<Clusters>, store: Store, tools: Tools) {
    let engine = Arc::new(Engine {
        clusters,
        store,
        tools,
        losses: Default::default(),
        last_passes: Default::default(),
        web: Default::default(),
    });
    tokio::join!(
        driver::run::<source::GitRepository>(&engine),
        driver::run::<source::HelmRepository>(&engine),
        driver::run::<source::OciRepository>(&engine),
        driver::run::<kustomization::Kustomization>(&engine),
        driver::run::<release::HelmRelease>(&engine),
    );
}

/// Whether Flux's own controllers are deployed on the cluster.
pub async fn flux_is_deployed(
    observer: &Observer,
    cluster: &Arc<Cluster>,
) -> Result<bool, ClusterError> {
    let deployed =
        observer.list(cluster, &kinds::DEPLOYMENT, "", "app.kubernetes.io/part-of=flux").await?;
    Ok(!deployed.is_empty())
}
