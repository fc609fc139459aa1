//! Finds an instance's Product, on the cluster or in its registry.

use std::sync::Arc;

use farside_api::product::ChartName;
use farside_api::{Error, Object, ObjectRef, Result, abbreviated_list, kinds, permanent};
use serde::Deserialize;
use serde_json::json;

use super::{RETRY, Reconciliation};
use crate::status::{NotReadyCause, StepResult};
use crate::{CompiledProduct, PRODUCT_FILE, RegistryClient};

#[derive(Deserialize)]
struct ProductView {
    name: String,
    version: String,
}

/// Creates the Product that a chart carries.
async fn pull_product(registry: RegistryClient, chart: ChartName) -> Result<()> {
    let files = registry.fetch_chart(&chart).await?;
    let read = || {
        let file = files.get(PRODUCT_FILE).ok_or(permanent!("it is missing"))?;
        let document = farside_manifest::parse_document(file).map_err(Error::permanent)?;
        let object = Object::from_value(document)?;
        let spec = CompiledProduct::read(&object)?.spec;
        if (&spec.name, &spec.version) != (&chart.name, &chart.version) {
            return Err(permanent!("it describes {} {}", spec.name, spec.version));
        }
        let name = ObjectRef::new(kinds::PRODUCT, "", &spec.object_name());
        Ok(name.manifest(json!({"spec": object.at("/spec")})))
    };
    let product = read().map_err(|e| e.context(format!("the {PRODUCT_FILE} in its chart")))?;
    Ok(registry.cluster.create(&product).await.map(drop)?)
}

impl Reconciliation<'_> {
    /// The Product's uid, and the Product compiled.
    pub(super) async fn find_product(&mut self) -> StepResult<(String, Arc<CompiledProduct>)> {
        let mut versions = Vec::new();
        let mut matching = Vec::new();
        for product in self.observer.list(self.cluster, &kinds::PRODUCT, "", "").await? {
            if let Ok(ProductView { name, version }) = product.spec()
                && name == self.spec.product
            {
                matching.extend((version == self.spec.version).then_some(product));
                versions.push(version);
            }
        }
        let product = match &matching[..] {
            [] => return Err(self.pull_missing_product(&versions)),
            [only] => only,
            [first, second, ..] => {
                let [first, second] = [first, second].map(|product| product.object_ref());
                let cause =
                    format!("spec.version: both {first} and {second} describe it; delete one");
                return Err(NotReadyCause::Rejected(cause));
            }
        };
        if let Some(cached) = self.cache.product.clone().filter(|(uid, _)| uid == product.uid()) {
            return Ok(cached);
        }
        let compiled =
            CompiledProduct::read(product).map_err(|error| error.context(product.object_ref()));
        let compiled = compiled.map_err(NotReadyCause::rejected)?;
        Ok(self.cache.product.insert((product.uid().into(), compiled.into())).clone())
    }

    /// Starts to pull the Product, of which the cluster has only the other `versions`.
    fn pull_missing_product(&mut self, versions: &[String]) -> NotReadyCause {
        let name = &self.spec.product;
        let version = &self.spec.version;
        let known = match versions.len() {
            0 => "no version".into(),
            count => format!("only {}", abbreviated_list(versions, count)),
        };
        let missing = format!("the cluster has {known} of the product {name}, and not {version}");
        let reject =
            |cause: &str| NotReadyCause::Rejected(format!("spec.version: {missing}; {cause}"));
        if !self.is_trusted() {
            return reject("apply its Product, as only a trusted namespace may pull one");
        }
        let registry = self.registry();
        let chart = ChartName { name: name.clone(), version: version.clone() };
        let key = self.instance.generation().to_string();
        let pull = || pull_product(registry, chart);
        match self.cache.pull_product.outcome(self.observer, key, |_| Some(RETRY), pull) {
            Some(Err(error)) => reject(error.message()),
            _ => NotReadyCause::Waiting(format!("pulling the Product {name} {version}")),
        }
    }
}
