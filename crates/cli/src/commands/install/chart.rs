//! The Helm chart, which is the one source of the hub's and the operator's manifests.

use std::path::Path;

use anyhow::{Context, Result};
use farside_artifacts::child_command;
use farside_cluster::SYSTEM_NAMESPACE;
use farside_cluster::lease::LeaderRole;
use farside_manifest::{Tree, parse_rendered};
use serde_json::Value;

macro_rules! files {
    ($($path:literal),*) => {
        [$(($path, include_str!(concat!("../../../../../deploy/chart/", $path)))),*]
    };
}

const FILES: [(&str, &str); 7] = files![
    "Chart.yaml",
    "values.yaml",
    "values.schema.json",
    "templates/_helpers.tpl",
    "templates/rights.yaml",
    "templates/services.yaml",
    "templates/workload.yaml"
];

pub async fn render(helm: &Path, role: LeaderRole, values: &Value) -> Result<Vec<Value>> {
    let folder = tempfile::tempdir()?;
    let mut files = Tree::default();
    for (path, text) in FILES {
        files.insert(&format!("chart/{path}"), text)?;
    }
    files.insert("values.json", farside_manifest::to_flow_yaml(values))?;
    files.write_to(folder.path())?;
    let mut command = child_command(helm);
    command.current_dir(&folder).env("HOME", folder.path());
    command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
    command.args(["template", "farside", "chart", "--values=values.json", "--kube-version=1.34.0"]);
    command.args([format!("--namespace={SYSTEM_NAMESPACE}"), format!("--set=role={role}")]);
    command.args(farside_manifest::Integers::large(values).flags());
    let text = farside_node::output_of(command).await.context("the chart refuses its values")?;
    Ok(parse_rendered(text.as_bytes())?)
}
