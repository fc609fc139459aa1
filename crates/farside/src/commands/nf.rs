//! `farside nf`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use farside_api::nephio::{NfDeploymentSpec, NfDeploymentStatus};
use farside_api::{Object, READY, kinds};
use farside_cluster::lease::{HubState, hub_state};
use farside_cluster::{Cluster, Files, drop_nulls};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::files::read_objects;
use crate::connection::Connection;
use crate::output::{Output, table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the status of network functions, from the hub or computed from files
    Status {
        /// Only this function
        name: Option<String>,
        /// Compute it from the objects in a file, a folder or -; may repeat
        #[arg(short, long = "filename", value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Show the functions of every namespace
        #[arg(short = 'A', long, conflicts_with = "files")]
        all_namespaces: bool,
        #[command(flatten)]
        output: Output,
    },
}

/// An NFDeployment and the status to show for it.
pub struct Function {
    pub object: Object,
    pub status: NfDeploymentStatus,
}

impl Function {
    fn stored(object: Object) -> Self {
        Self { status: object.status().unwrap_or_default(), object }
    }

    fn with(mut object: Object, status: NfDeploymentStatus) -> Self {
        object.body["status"] = json!(status);
        drop_nulls(&mut object.body["status"]);
        Self { object, status }
    }

    pub fn state(&self) -> String {
        self.status.nfo_nf_deployment_status.map(|state| state.to_string()).unwrap_or_default()
    }

    pub fn message(&self) -> String {
        self.status.conditions.get(READY).map(|ready| ready.message.clone()).unwrap_or_default()
    }
}

pub async fn run(command: Command, connection: &Connection) -> Result<()> {
    let Command::Status { name, files, all_namespaces, output } = command;
    let mut functions = if files.is_empty() {
        let hub = connection.open().await?;
        let state = hub_state(&hub.cluster, Timestamp::now()).await?;
        on_hub(&hub.cluster, if all_namespaces { "" } else { &hub.namespace }, state).await?
    } else {
        in_files(&files, connection.namespace.as_deref().unwrap_or("default")).await?
    };
    if let Some(name) = name {
        functions.retain(|function| function.object.name() == name);
        ensure!(!functions.is_empty(), "there is no NFDeployment {name:?}; check the name, and -n");
    }
    let objects: Vec<Value> = functions.iter().map(|function| json!(function.object)).collect();
    output.print(&objects, || function_table(&functions))
}

pub async fn on_hub(hub: &Cluster, namespace: &str, state: HubState) -> Result<Vec<Function>> {
    let read = |object: Object| match farside_nf::unattended(&object, state, Timestamp::now()) {
        Some(status) => Function::with(object, status),
        None => Function::stored(object),
    };
    let listed = hub.list(&kinds::NF_DEPLOYMENT, namespace, "").await;
    Ok(listed.context("cannot list NFDeployments")?.into_iter().map(read).collect())
}

async fn in_files(paths: &[PathBuf], namespace: &str) -> Result<Vec<Function>> {
    let objects = read_objects(paths)?;
    let placed = |object: &Object| {
        let mut object = object.clone();
        object.metadata.namespace.get_or_insert_with(|| namespace.into());
        object
    };
    let files: Files = objects.iter().map(|(object, _)| placed(object)).collect();
    let found: std::collections::BTreeSet<_> =
        objects.iter().map(|(object, _)| object.type_of()).collect();
    if !found.is_empty() && !found.iter().any(|kind| kind.is(&kinds::NF_DEPLOYMENT)) {
        let names: Vec<_> = found.iter().map(|kind| format!("{:?}", kind.name)).collect();
        eprintln!(
            "warning: the input holds no NFDeployment of workload.nephio.org, only {}",
            names.join(", ")
        );
    }
    let mut functions = Vec::new();
    for (object, document) in
        objects.into_iter().filter(|(object, _)| object.type_of().is(&kinds::NF_DEPLOYMENT))
    {
        object
            .spec::<NfDeploymentSpec>()
            .with_context(|| format!("{}: {}", document.origin, object.reference()))?;
        functions.push(
            match farside_nf::assess(&files, &placed(&object), Timestamp::now()).await? {
                Some(assessment) => Function::with(object, assessment.status),
                None => Function::stored(object),
            },
        );
    }
    Ok(functions)
}

pub fn function_table(functions: &[Function]) -> String {
    let row = |function: &Function| {
        let Function { object, status } = function;
        let cluster = status.deployed_cluster.clone().unwrap_or_default();
        [
            object.namespace().into(),
            object.name().into(),
            function.state(),
            cluster,
            function.message(),
        ]
    };
    match functions {
        [] => "No NFDeployments.".into(),
        _ => table(
            ["NAMESPACE", "FUNCTION", "STATE", "CLUSTER", "MESSAGE"],
            functions.iter().map(row),
        ),
    }
}
