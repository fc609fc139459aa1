//! The operator, as a Release carries it: an image, and the manifests that run it.

use anyhow::{Result, ensure};
use farside_api::nephio_crds;
use farside_artifacts::{Program, Programs};
use farside_cluster::SYSTEM_NAMESPACE;
use farside_cluster::lease::Seat;
use serde_json::json;

use crate::commands::install::{chart, namespace};

/// Ahead of every stage of the user's own but this one.
pub(super) const STAGE: u32 = 0;

pub fn operator_image(release: &str) -> String {
    format!("localhost/farside/operator:{release}")
}

pub(super) async fn manifests(
    release: &str,
    trusted: &[String],
    programs: &Programs,
) -> Result<String> {
    for namespace in trusted {
        ensure!(farside_api::is_label(namespace), "{namespace:?} is not a namespace's name");
    }
    // The engine applies whatever a trusted namespace delivers.
    let values = json!({
        "image": operator_image(release), "imagePullPolicy": "Never", "priorityClassName": "system-cluster-critical",
        "trustedNamespaces": ([&[SYSTEM_NAMESPACE.to_owned()], trusted].concat()), "clusterAdmin": true,
    });
    let own = chart::render(programs.path(Program::Helm)?, Seat::Operator, &values).await?;
    Ok([nephio_crds(), vec![namespace()], own]
        .concat()
        .iter()
        .map(|own| format!("---\n{own}\n"))
        .collect())
}
