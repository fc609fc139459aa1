//! Checks a cluster, then installs and keeps a product that has many parts.
//!
//! A `recipe` is a Product that has been checked, and gives each part's values. `discovery` gathers
//! facts by Jobs and judges them, and `crds` decides and installs CRDs. The controller in `instance`
//! takes those in turn and writes Components, which `component` delivers as HelmReleases.

mod component;
pub mod crds;
pub mod discovery;
pub mod import;
mod instance;
mod jobs;
mod owned;
mod placement;
mod recipe;
mod standing;

use std::sync::Arc;

use farside_api::app::ChartSource;
use farside_api::product::{ChartName, ProductRegistry};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{Cluster, Clusters, run_controller};
use farside_manifest::Tree;
use futures::future::BoxFuture;

pub use crate::jobs::{JOB_ACCOUNTS, Jobs, answer};
pub use crate::recipe::{Order, Recipe};

/// Where a chart that carries a Product has it.
pub const PRODUCT_FILE: &str = "product.yaml";
const MANAGER: &str = "farside-products";

/// Downloads a chart, with the login in a Secret.
pub type Fetch = Arc<
    dyn Fn(ChartSource, Option<Arc<Object>>) -> BoxFuture<'static, Result<Vec<u8>, String>>
        + Send
        + Sync,
>;

/// One instance's registry.
#[derive(Clone)]
pub struct Depot {
    pub fetch: Fetch,
    pub cluster: Arc<Cluster>,
    pub namespace: String,
    pub registry: ProductRegistry,
}

impl Depot {
    /// The files in the chart's folder.
    async fn chart(&self, ChartName { name, version }: &ChartName) -> Result<Tree, String> {
        let ProductRegistry { url, secret_ref, insecure, .. } = &self.registry;
        let mut login = None;
        if let Some(secret) = secret_ref {
            let secret = ObjectRef::new(kinds::SECRET, &self.namespace, &secret.name);
            let found = self.cluster.get(&secret).await.map_err(|error| error.to_string())?;
            login =
                Some(found.ok_or_else(|| format!("{secret} does not exist; create it"))?.into());
        }
        let source = ChartSource {
            repository: url.clone(),
            name: name.clone(),
            version: version.clone(),
            insecure: *insecure,
        };
        let failed = |why: String| format!("cannot fetch the chart {name}@{version}: {why}");
        let archive = (self.fetch)(source, login).await.map_err(failed)?;
        let files = Tree::unpack(&archive).map_err(|error| failed(error.to_string()))?;
        Ok(files.within(name.rsplit('/').next().unwrap_or(name)))
    }
}

/// What every instance's controller shares.
pub struct Operator {
    pub clusters: Arc<Clusters>,
    pub fetch: Fetch,
    /// For Jobs, in place of the image that Farside runs on this cluster.
    pub image: Option<String>,
}

impl Operator {
    /// Keeps every ProductInstance and Component, until dropped.
    pub async fn run(self) {
        let (cluster, clusters) = (self.clusters.hub().clone(), self.clusters.clone());
        let operator = Arc::new(self);
        tokio::join!(
            run_controller(
                cluster.clone(),
                kinds::PRODUCT_INSTANCE,
                move || instance::Keeper::new(operator.clone())
            ),
            run_controller(cluster, kinds::COMPONENT, move || component::Keeper::new(
                clusters.clone()
            )),
        );
    }
}
