//! The example product, which `product init` writes, and the demo and a benchmark install.

use anyhow::{Context, Result};
use farside_manifest::{Tree, parse_document};
use farside_sandbox::Origin;
use serde_json::{Value, json};

pub fn files(name: &str) -> Result<Tree> {
    let mut files = Tree::default();
    for (path, text) in [
        ("manifests/product.yaml", include_str!("product.yaml")),
        ("manifests/instance.yaml", include_str!("instance.yaml")),
        ("chart/Chart.yaml", "apiVersion: v2\nname: @name@-part\nversion: 1.0.0\n"),
        ("chart/templates/part.yaml", include_str!("part.yaml")),
    ] {
        files.insert(path, text.replace("@name@", name))?;
    }
    Ok(files)
}

/// For a sandbox's site: a pod that serves the chart, then the Product, and then an instance.
pub fn in_sandbox(origin: &Origin, name: &str) -> Result<(Vec<Value>, [Value; 2])> {
    let files = files(name)?;
    let repository = format!("charts/{name}");
    origin.publish_chart(&repository, &files.subtree("chart"))?;
    let (url, server) = origin.as_pod(&repository, "default")?;
    let read =
        |file| anyhow::Ok(parse_document(files.get(file).context("the example lacks a file")?)?);
    let mut instance = read("manifests/instance.yaml")?;
    instance["spec"]["registry"] = json!({"url": url, "images": "localhost/farside"});
    instance["metadata"]["namespace"] = "default".into();
    Ok((server, [read("manifests/product.yaml")?, instance]))
}
