//! The operator, as a Release carries it: an image, and the manifests that run it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use farside_api::nephio_crds;
use farside_artifacts::{Programs, farside_image};
use serde_json::json;

use crate::commands::controllers::TOOLS;

/// Ahead of every stage of the user's own but this one.
pub(super) const STAGE: u32 = 0;
/// Where distributions keep the public CAs, which the engine needs for its sources.
const AUTHORITIES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];

pub fn operator_image(release: &str) -> String {
    format!("localhost/farside/operator:{release}")
}

pub(super) fn image(release: &str, farside: &Path, programs: &Programs) -> Result<Vec<u8>> {
    let authorities = AUTHORITIES.map(Path::new).into_iter().find(|file| file.is_file());
    let authorities = authorities.context("this machine has no bundle of CA certificates for the operator; install one, or give --no-operator")?;
    let mut files = vec![("etc/ssl/certs/ca-certificates.crt".to_owned(), authorities)];
    for tool in TOOLS {
        files.push((format!("bin/{}", tool.name()), programs.path(tool)?));
    }
    farside_image(&operator_image(release), farside, &files)
        .with_context(|| format!("cannot put {} in the operator's image", farside.display()))
}

pub(super) fn manifests(release: &str, trusted: &[String]) -> Result<String> {
    let own = "operator --state-dir=/state/operator --programs=/ --webhook-listen=0.0.0.0:9443 --webhook-service --health-port=8080 --push-listen=0.0.0.0:8082 --trusted-namespace=farside-system";
    let mut args: Vec<_> = own.split(' ').map(String::from).collect();
    for namespace in trusted {
        ensure!(farside_api::is_label(namespace), "{namespace:?} is not a namespace's name");
        args.push(format!("--trusted-namespace={namespace}"));
    }
    let operator = include_str!("operator.yaml")
        .replace("@image@", &operator_image(release))
        .replace("@args@", &json!(args).to_string());
    Ok(nephio_crds().iter().map(|crd| format!("{crd}\n---\n")).chain([operator]).collect())
}
