//! The embedded engine for Flux's API.
//!
//! `controller` holds what every kind shares: decoding, suspension, finalizers, timers and
//! conditions. `source`, `kustomization`, `release` and `notification` hold the reconcilers.

mod context;
mod controller;
mod dependencies;
mod error;
mod kustomization;
mod managed_fields;
mod notification;
mod ordering;
mod release;
mod shared;
mod source;
mod status;
mod target;
mod tool;
mod unsupported_fields;
mod wait;

use std::sync::Arc;

use farside_api::kinds;
use farside_artifacts::Store;
use farside_cluster::{Cluster, ClusterError, Clusters, KeyedSemaphore, Observer};
pub use kustomization::{build_kustomization, kustomize_build};
pub use notification::{run_alerts, serve_webhooks};
pub use release::{post_render, preview};
pub use source::withdraw_artifacts;
pub use tool::Tools;
pub use unsupported_fields::check_fields;

/// What all the reconcilers share.
struct Engine {
    clusters: Arc<Clusters>,
    store: Store,
    lost_artifacts: source::LostArtifacts,
    last_reconciles: ordering::LastReconciles,
    tools: Tools,
    packages: shared::SharedValues<release::PackagedChart>,
    /// Unpacked artifacts. A thousand Kustomizations may read one repository.
    trees: shared::SharedValues<farside_manifest::Tree>,
    /// By namespace and target cluster. A Kustomization holds its manifests from its build to the
    /// end of its apply, so builds must not run far ahead.
    applies: KeyedSemaphore<(String, String)>,
    /// Where `serve_webhooks` listens.
    receiver_port: Option<u16>,
    fetcher: farside_fetch::Fetcher,
}

/// Reconciles all of Flux's kinds, until dropped.
pub async fn run(clusters: Arc<Clusters>, store: Store, tools: Tools, receiver_port: Option<u16>) {
    let engine = Arc::new(Engine {
        clusters,
        store,
        tools,
        receiver_port,
        lost_artifacts: Default::default(),
        last_reconciles: Default::default(),
        packages: Default::default(),
        trees: Default::default(),
        applies: KeyedSemaphore::new(kustomization::MAX_CONCURRENT_APPLIES),
        fetcher: Default::default(),
    });
    tokio::join!(
        controller::run::<source::GitRepositoryReconciler>(engine.clone()),
        controller::run::<source::HelmRepositoryReconciler>(engine.clone()),
        controller::run::<source::OciRepositoryReconciler>(engine.clone()),
        controller::run::<kustomization::KustomizationReconciler>(engine.clone()),
        controller::run::<release::HelmReleaseReconciler>(engine.clone()),
        controller::run::<notification::ReceiverReconciler>(engine.clone()),
        notification::check_providers(engine.clusters.hub().clone()),
    );
}

/// Whether Flux's own controllers are deployed on the cluster.
pub async fn flux_is_deployed(
    observer: &Observer,
    cluster: &Arc<Cluster>,
) -> Result<bool, ClusterError> {
    let selector = "app.kubernetes.io/part-of=flux";
    Ok(!observer.list(cluster, &kinds::DEPLOYMENT, "", selector).await?.is_empty())
}
