//! `farside nf`.

mod convert;
mod wait;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use farside_api::nephio::{NfDeploymentSpec, NfDeploymentStatus};
use farside_api::{Object, READY, kinds};
use farside_cluster::lease::{HubState, hub_state};
use farside_cluster::{Cluster, Files, drop_nulls};
use farside_nf::conversion::{Version, convert};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::commands::files::read_objects;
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
    /// List the network functions
    List {
        /// List those of every namespace
        #[arg(short = 'A', long)]
        all_namespaces: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Show one function, with the conditions of its Flux objects
    Show {
        /// The function
        name: String,
        #[command(flatten)]
        output: Output,
    },
    /// Wait for a function; exits 0 once it is there, and 1 if it fails or time runs out
    Wait(wait::Args),
    /// Convert the NFDeployments in files between v1alpha1 and v1alpha2, losing nothing
    Convert(convert::Args),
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

    /// As stored, unless no hub is keeping that true.
    fn shown(object: Object, hub: HubState) -> Self {
        match farside_nf::unattended(&object, hub, Timestamp::now()) {
            Some(status) => Self::with(object, status),
            None => Self::stored(object),
        }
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
    let (name, files, all_namespaces, output) = match command {
        Command::Status { name, files, all_namespaces, output } => {
            (name, files, all_namespaces, output)
        }
        Command::List { all_namespaces, output } => (None, Vec::new(), all_namespaces, output),
        Command::Show { name, output } => {
            return show(&connection.open().await?, &name, &output).await;
        }
        Command::Convert(args) => return convert::run(&args),
        Command::Wait(args) => return wait::run(&connection.open().await?, args).await,
    };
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

async fn show(hub: &crate::connection::Hub, name: &str, output: &Output) -> Result<()> {
    let name = farside_api::ObjectRef::new(kinds::NF_DEPLOYMENT, &hub.namespace, name);
    let object = hub
        .cluster
        .get(&name)
        .await?
        .with_context(|| format!("{name} does not exist; check the name, and -n"))?;
    let function = Function::shown(object, hub_state(&hub.cluster, Timestamp::now()).await?);
    output.print(&function.object, || {
        let conditions = function
            .status
            .git_ops_specific_status
            .iter()
            .flatten()
            .flat_map(|status| &status.flux_conditions);
        let rows = conditions.map(|c| {
            [
                format!("{}/{}", c.kind, c.name),
                format!("{}={:?}", c.type_, c.status),
                c.reason.clone(),
                c.message.clone(),
            ]
        });
        let rows =
            rows.chain(function.status.local_nf_deployment_status.iter().flatten().map(|local| {
                let (name, c) =
                    (local.name.as_deref().unwrap_or(function.object.name()), &local.condition);
                [
                    format!("NFDeployment/{name}"),
                    format!("{}={:?}", c.type_, c.status),
                    c.reason.clone(),
                    c.message.clone(),
                ]
            }));
        format!(
            "{}\n\n{}",
            function_table(std::slice::from_ref(&function)),
            table(["OBJECT", "CONDITION", "REASON", "MESSAGE"], rows)
        )
    })
}

pub async fn on_hub(hub: &Cluster, namespace: &str, state: HubState) -> Result<Vec<Function>> {
    let read = |object| Function::shown(object, state);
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
        let place = format!("{}: {}", document.origin, object.reference());
        object.spec::<NfDeploymentSpec>().context(place.clone())?;
        // Its selector may be in an annotation.
        let newer = convert(document.value, Version::V1alpha2)
            .map_err(|why| anyhow::anyhow!("{place}: {why}"))?;
        let newer = Object::from_value(newer)?;
        functions.push(
            match farside_nf::assess(&files, &placed(&newer), Timestamp::now()).await? {
                Some(assessment) => Function::with(newer, assessment.status),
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
        _ => {
            table(["NAMESPACE", "FUNCTION", "STATE", "SITE", "MESSAGE"], functions.iter().map(row))
        }
    }
}
