//! The operator, as a Release carries it: an image, and the manifests that run it.

use anyhow::{Result, ensure};
use farside_api::nephio_crds;
use farside_artifacts::{Program, Programs};
use farside_cluster::SYSTEM_NAMESPACE;
use farside_cluster::lease::LeaderRole;
use serde_json::json;

use crate::commands::install::{chart, namespace};

pub fn operator_image(release: &str) -> String {
    format!("localhost/farside/operator:{release}")
}

pub(super) async fn manifests(
    release: &str,
    trusted: &[String],
    programs: &Programs,
) -> Result<String> {
    for namespace in trusted {
        ensure!(farside_api::is_dns_label(namespace), "{namespace:?} is not a namespace's name");
    }
    // The engine applies whatever a trusted namespace delivers.
    let values = json!({
        "image": operator_image(release), "imagePullPolicy": "Never", "priorityClassName": "system-cluster-critical",
        "trustedNamespaces": ([&[SYSTEM_NAMESPACE.to_owned()], trusted].concat()), "clusterAdmin": true,
    });
    let rendered =
        chart::render(programs.path(Program::Helm)?, LeaderRole::Operator, &values).await?;
    let manifests = [nephio_crds(), vec![namespace()], rendered].concat();
    Ok(manifests.iter().map(|manifest| format!("---\n{manifest}\n")).collect())
}
