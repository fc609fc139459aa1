//! Products, on sites whose operator is the Release's own pod.

pub mod discovery;
mod life;
mod offline;

use farside_api::{Kind, Object, ObjectRef, kinds};
use farside_manifest::{Tree, parse_document};
use serde_json::{Value, json};

use crate::harness::{Case, until};
use crate::manifests::*;

impl Case {
    /// The example product under this test's name, with its chart served at the site, and an instance.
    /// `packaged` are more charts to serve.
    pub async fn example(&self, packaged: impl FnOnce(&Value) -> Vec<Tree>) -> (Value, Value) {
        self.farside(&format!("product init {}", self.name));
        let files = Tree::read_folder(&self.layout.root().join(self.name)).unwrap();
        let read = |file| parse_document(files.get(file).unwrap()).unwrap();
        let product = read("manifests/product.yaml");
        let repository = format!("charts/{}", self.name);
        for chart in packaged(&product).iter().chain([&files.subtree("chart")]) {
            self.origin.publish_chart(&repository, chart).unwrap();
        }
        let (url, server) = self.origin.as_pod(&repository, self.name).unwrap();
        for manifest in &server {
            self.put(manifest).await;
        }
        until(&self.site, &ObjectRef::from_manifest(&server[1]), |found| {
            found.is_some_and(|deployment| deployment.integer("/status/readyReplicas") == Some(1))
        })
        .await;
        let overrides = json!({"metadata": {"namespace": "default"}, "spec": {"registry": {"url": url, "images": "localhost/farside"}}});
        (product, merged(read("manifests/instance.yaml"), overrides))
    }

    pub async fn is_ready(&self, name: &ObjectRef) -> Object {
        self.has(name, "Ready=True/Available", "").await
    }

    pub async fn at(&self, kind: Kind, name: &str) -> Option<Object> {
        self.site.get(&ObjectRef::new(kind, "default", name)).await.unwrap()
    }

    pub async fn label_clock(&self, node: &str, clock: Option<&str>) {
        let labels = json!({format!("{}.example/clock", self.name): clock});
        self.site
            .merge_patch(
                &ObjectRef::new(kinds::NODE, "", node),
                &json!({"metadata": {"labels": labels}}),
            )
            .await
            .unwrap();
    }
}

pub fn version(product: &Value, version: &str) -> Value {
    let name = format!("{}-{version}", product["spec"]["name"].as_str().unwrap());
    merged(product.clone(), json!({"metadata": {"name": name}, "spec": {"version": version}}))
}
