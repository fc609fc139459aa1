//! Finding an instance's Product, on the cluster or in its registry.

use std::sync::Arc;

use farside_api::product::ChartName;
use farside_api::{Object, ObjectRef, kinds, some_of};
use serde_json::json;

use super::{Pass, RETRY};
use crate::standing::Short;
use crate::{Depot, PRODUCT_FILE, Recipe};

async fn pull(depot: Depot, chart: ChartName) -> Result<(), String> {
    let files = depot.chart(&chart).await?;
    let read = || {
        let document =
            farside_manifest::parse_document(files.get(PRODUCT_FILE).ok_or("it is missing")?);
        let mut object = Object::from_value(document.map_err(|error| error.to_string())?)
            .map_err(|error| error.to_string())?;
        let spec = Recipe::read(&object)?.spec;
        if (&spec.name, &spec.version) != (&chart.name, &chart.version) {
            return Err(format!("it describes {} {}", spec.name, spec.version));
        }
        let manifest = ObjectRef::new(kinds::PRODUCT, "", &spec.object_name())
            .manifest(json!({"spec": object.body["spec"].take()}));
        Object::from_value(manifest).map_err(|error| error.to_string())
    };
    let product = read().map_err(|why| format!("the {PRODUCT_FILE} in its chart: {why}"))?;
    depot.cluster.create(&product).await.map(drop).map_err(|error| error.to_string())
}

impl Pass<'_> {
    /// With the Product's uid.
    pub(super) async fn recipe(&mut self) -> Result<(String, Arc<Recipe>), Short> {
        let (name, version) = (&self.spec.product, &self.spec.version);
        let mut all = self.observer.list(self.cluster, &kinds::PRODUCT, "", "").await?;
        all.retain(|product| product.text("/spec/name") == Some(name));
        let product = match all
            .iter()
            .filter(|own| own.text("/spec/version") == Some(version))
            .collect::<Vec<_>>()[..]
        {
            [only] => only,
            [first, second, ..] => {
                return Err(Short::Refused(format!(
                    "spec.version: both {} and {} describe it; delete one",
                    first.reference(),
                    second.reference()
                )));
            }
            [] => {
                let versions: Vec<_> =
                    all.iter().filter_map(|own| own.text("/spec/version")).collect();
                let has = if versions.is_empty() {
                    "no version".into()
                } else {
                    format!("only {}", some_of(&versions, versions.len()))
                };
                let unknown = |why| {
                    Short::Refused(format!(
                        "spec.version: the cluster has {has} of the product {name}, and not {version}; {why}"
                    ))
                };
                if !self.is_trusted() {
                    return Err(unknown(
                        "apply its Product, as only a trusted namespace may pull one".into(),
                    ));
                }
                let (depot, chart) =
                    (self.depot(), ChartName { name: name.clone(), version: version.clone() });
                let key = self.instance.generation().to_string();
                let pulled = self.memory.pull.outcome(
                    self.observer,
                    key,
                    |_| Some(RETRY),
                    || pull(depot, chart),
                );
                return Err(match pulled {
                    Some(Err(why)) => unknown(why),
                    _ => Short::Waiting(format!("pulling the Product {name} {version}")),
                });
            }
        };
        if let Some(known) = self.memory.recipe.clone().filter(|(uid, _)| uid == product.uid()) {
            return Ok(known);
        }
        let recipe = Recipe::read(product)
            .map_err(|why| Short::Refused(format!("{}: {why}", product.reference())))?;
        Ok(self.memory.recipe.insert((product.uid().into(), recipe.into())).clone())
    }
}
