//! Beacon, the tour's network function: a directory and a registrar from Git, and a gateway from a chart.
//! Beside it, Pager is a StarlingX application, and Relay is the example product.

use anyhow::Result;
use farside_manifest::Tree;
use farside_sandbox::{BUSYBOX_IMAGE, Layout, Origin};

/// Each version of the gateway, and its image. The second names one that was never pushed.
const GATEWAYS: [(&str, &str); 3] = [
    ("1.0.0", BUSYBOX_IMAGE),
    ("1.1.0", "localhost/beacon/gateway:1.1.0"),
    ("1.1.1", BUSYBOX_IMAGE),
];

macro_rules! files {
    ($folder:literal: $($name:literal),*) => {
        [$(($name, include_str!(concat!("files/", $folder, $name)))),*]
    };
}

fn fill(text: &str, placeholders: &[(&str, &str)]) -> String {
    placeholders.iter().fold(text.into(), |text, (placeholder, value)| {
        text.replace(&format!("@{placeholder}@"), value)
    })
}

fn tree(files: &[(&str, &str)], placeholders: &[(&str, &str)]) -> Result<Tree> {
    let mut tree = Tree::default();
    for (path, text) in files {
        tree.insert(path, fill(text, placeholders))?;
    }
    Ok(tree)
}

/// Publishes both parts, and writes the manifests that the tour applies.
pub(super) fn publish(layout: &Layout) -> Result<()> {
    let origin = Origin::from_layout(layout)?;
    let directory = files!("": "directory/server.yaml", "directory/registrar.yaml", "directory/subscribers/data.yaml");
    origin.commit("git/beacon", "main", &tree(&directory, &[("image", BUSYBOX_IMAGE)])?)?;
    for (version, image) in GATEWAYS {
        let gateway = files!("gateway/": "Chart.yaml", "values.yaml", "templates/gateway.yaml");
        let chart = tree(&gateway, &[("version", version), ("image", image)])?;
        origin.publish_chart("charts/beacon", &chart)?;
    }

    let urls = [("git", &*origin.url("git/beacon")), ("charts", &*origin.url("charts/beacon"))];
    let mut manifests = tree(&files!("": "sources.yaml", "hub-alone.yaml"), &urls)?;
    for (file, image) in
        [("siren.yaml", BUSYBOX_IMAGE), ("siren-2.yaml", "localhost/beacon/siren:2")]
    {
        let siren = fill(include_str!("files/siren.yaml"), &[urls[1], ("image", image)]);
        manifests.insert(file, siren)?;
    }
    let pager = files!("": "pager/metadata.yaml", "pager/manifest.yaml", "pager/charts/pager/Chart.yaml", "pager/charts/pager/values.yaml", "pager/charts/pager/templates/pager.yaml");
    manifests.insert_tree("", &tree(&pager, &[("image", BUSYBOX_IMAGE)])?)?;
    origin.publish_chart("charts/beacon", &manifests.subtree("pager/charts/pager"))?;
    let (server, product) = farside_cli::commands::product::example::in_sandbox(&origin, "relay")?;
    for (file, objects) in [("relay-charts.yaml", &server[..]), ("relay.yaml", &product)] {
        manifests.insert(file, farside_cli::output::yaml_documents(objects)?)?;
    }
    let image = farside_cli::commands::release::operator_image(farside_sandbox::RELEASE);
    let telemetry = fill(include_str!("files/telemetry.yaml"), &[("image", &image)]);
    manifests.insert("telemetry.yaml", telemetry)?;
    for site in ["site-1", "site-2"] {
        let function = fill(include_str!("files/function.yaml"), &[("site", site)]);
        manifests.insert(&format!("{site}.yaml"), function)?;
    }
    Ok(manifests.write_to(&layout.root().join("beacon"))?)
}
