//! Checks a cluster, then installs and maintains a product that has many components.
//!
//! `product` validates a Product and computes each component's values. `discovery` collects facts
//! with Jobs and checks them, and `crds` plans and installs CRDs. The reconciler in `instance` runs
//! those in turn and writes Components, which `component` turns into HelmReleases.

mod component;
pub mod crds;
pub mod discovery;
mod dpu;
pub mod import;
mod instance;
mod jobs;
mod owned;
mod product;

mod status;

use std::sync::Arc;

use farside_api::app::ChartSource;
use farside_api::product::{ChartName, ProductRegistry};
use farside_api::{Error, ObjectRef, Result, kinds, permanent, transient};
use farside_cluster::{Cluster, Clusters, run_controller};
use farside_fetch::Fetcher;
use farside_manifest::Tree;

use crate::component::ComponentReconciler;
use crate::instance::ProductInstanceReconciler;
pub use crate::jobs::{JOB_ACCOUNTS, Jobs, answer};
pub use crate::product::{CompiledProduct, ResolvedInstance};

/// Where a chart that carries a Product has it.
pub const PRODUCT_FILE: &str = "product.yaml";
const MANAGER: &str = "farside-products";

/// One instance's registry.
#[derive(Clone)]
pub struct RegistryClient {
    pub fetcher: Arc<Fetcher>,
    pub cluster: Arc<Cluster>,
    pub namespace: String,
    pub registry: ProductRegistry,
}

impl RegistryClient {
    /// The files in the chart's folder.
    async fn fetch_chart(&self, ChartName { name, version }: &ChartName) -> Result<Tree> {
        let ProductRegistry { url, secret_ref, insecure, .. } = &self.registry;
        let mut login = None;
        if let Some(secret) = secret_ref {
            let secret = ObjectRef::new(kinds::SECRET, &self.namespace, &secret.name);
            let found = self.cluster.get(&secret).await?;
            login = Some(found.ok_or(permanent!("{secret} does not exist; create it"))?.into());
        }
        let source = ChartSource {
            repository: url.clone(),
            name: name.clone(),
            version: version.clone(),
            insecure: *insecure,
        };
        let context = format!("cannot fetch the chart {name}@{version}");
        let archive =
            self.fetcher.chart(&source, login).await.map_err(|e| transient!("{context}: {e}"))?;
        let files = Tree::unpack(&archive).map_err(|e| Error::permanent(e).context(context))?;
        Ok(files.subtree(name.rsplit('/').next().unwrap_or(name)))
    }
}

/// What every instance's reconciler shares.
pub struct Operator {
    pub clusters: Arc<Clusters>,
    pub fetcher: Arc<Fetcher>,
    /// For Jobs, in place of the image that Farside runs on this cluster.
    pub image: Option<String>,
}

impl Operator {
    /// Reconciles every ProductInstance and Component, until dropped.
    pub async fn run(self) {
        let cluster = self.clusters.hub().clone();
        let clusters = self.clusters.clone();
        let operator = Arc::new(self);
        let instances = move || ProductInstanceReconciler::new(operator.clone());
        let components = move || ComponentReconciler::new(clusters.clone());
        tokio::join!(
            run_controller(cluster.clone(), kinds::PRODUCT_INSTANCE, instances),
            run_controller(cluster, kinds::COMPONENT, components),
        );
    }
}
