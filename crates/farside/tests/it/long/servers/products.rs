//! A product that lies only in a registry.

use farside_api::{ObjectRef, kinds};
use serde_json::json;

use super::{command, folder, serve};
use crate::harness::{Case, free_port, succeeded};
use crate::manifests::*;

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn a_product_and_its_chart_are_pulled_from_a_registry() {
    let case = Case::alone("pulled").await;
    let port = free_port();
    let settings = json!({"version": 0.1, "storage": {"inmemory": {}}, "http": {"addr": format!("127.0.0.1:{port}")}});
    let folder = folder(&case, &[("registry.yml", settings.to_string())]);
    let _registry =
        serve(command(&folder, "docker-registry serve registry.yml"), &folder, port).await;
    let spec = json!({"name": "pulled", "version": "1.0.0", "components": [{"name": "only", "chart": {"name": "app", "version": "1.0.0"}}]});
    case.write(
        "pulled.json",
        object(&kinds::PRODUCT, "pulled-1.0.0", json!({"spec": spec})).to_string(),
    );
    case.farside("product package -f pulled.json");
    case.origin
        .publish_chart(
            "charts/pulled",
            &chart("1.0.0", &[("templates/a.yaml", config_map("pulled", "1"))]),
        )
        .unwrap();
    let url = format!("oci://127.0.0.1:{port}/vendor");
    for file in ["pulled-1.0.0.tgz", "origin/charts/pulled/app-1.0.0.tgz"] {
        succeeded(case.run("hub", &format!("helm push {file} {url} --plain-http")));
    }

    case.farside("install");
    let _operator = case.start(
        "hub",
        "farside operator --trusted-namespace default",
        &case.file("operator.log"),
    );
    let spec = json!({"product": "pulled", "version": "1.0.0", "registry": {"url": url, "insecure": true}, "discovery": {"enabled": false}});
    let name = case.apply(object(&kinds::PRODUCT_INSTANCE, "pulled", json!({"spec": spec}))).await;
    case.wait_for_ready(&name, "Available", "1 components are available").await;
    for made in
        [ObjectRef::new(kinds::PRODUCT, "", "pulled-1.0.0"), case.object_ref(kinds::CONFIG_MAP)]
    {
        assert!(case.hub.get(&made).await.unwrap().is_some(), "{made}");
    }
    case.delete(&name).await;
}
