//! `farside nf`.

mod convert;
mod wait;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use farside_api::nephio::{NfDeploymentSpec, NfDeploymentStatus};
use farside_api::{Object, READY, kinds};
use farside_cluster::lease::HubState;
use farside_cluster::{FileReader, drop_nulls};
use farside_diagnose::overview::FunctionRow;
use farside_nf::conversion::{Version, convert};
use jiff::Timestamp;
use serde_json::json;

use crate::connection::{ClusterArgs, Hub};
use crate::input::read_objects;
use crate::output::{OutputArgs, cells, or_empty, table, warn};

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
        output: OutputArgs,
    },
    /// List the network functions
    List {
        /// List those of every namespace
        #[arg(short = 'A', long)]
        all_namespaces: bool,
        #[command(flatten)]
        output: OutputArgs,
    },
    /// Show one function, with the conditions of its Flux objects
    Show {
        /// The function
        name: String,
        #[command(flatten)]
        output: OutputArgs,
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
    fn from_stored_status(object: Object) -> Self {
        Self { status: object.status().unwrap_or_default(), object }
    }

    /// As stored, unless no hub is keeping that true.
    fn from_hub(object: Object, hub: HubState) -> Self {
        match farside_nf::status_without_hub(&object, hub, Timestamp::now()) {
            Some(status) => Self::with_status(object, status),
            None => Self::from_stored_status(object),
        }
    }

    fn with_status(mut object: Object, status: NfDeploymentStatus) -> Self {
        object.body["status"] = json!(status);
        drop_nulls(&mut object.body["status"]);
        Self { object, status }
    }

    pub fn row(&self) -> FunctionRow {
        let Self { object, status } = self;
        let message = status.conditions.get(READY).map(|ready| ready.message.clone());
        FunctionRow {
            namespace: object.namespace().into(),
            name: object.name().into(),
            state: or_empty(&status.nfo_nf_deployment_status),
            cluster: status.deployed_cluster.clone(),
            message: message.unwrap_or_default(),
            root_cause: status.root_cause.clone(),
        }
    }
}

pub async fn run(command: Command, connection: &ClusterArgs) -> Result<()> {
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
        list_functions(&hub, hub.scope(all_namespaces), hub.state().await?).await?
    } else {
        assess_files(&files, connection.namespace.as_deref().unwrap_or("default")).await?
    };
    if let Some(name) = name {
        functions.retain(|function| function.object.name() == name);
        ensure!(!functions.is_empty(), "there is no NFDeployment {name:?}; check the name, and -n");
    }
    let objects = Vec::from_iter(functions.iter().map(|function| json!(function.object)));
    output.print(&objects, || function_table(&Vec::from_iter(functions.iter().map(Function::row))))
}

async fn show(hub: &Hub, name: &str, output: &OutputArgs) -> Result<()> {
    let object = hub.get_existing(&hub.object_ref(kinds::NF_DEPLOYMENT, name)).await?;
    let function = Function::from_hub(object, hub.state().await?);
    output.print(&function.object, || {
        let mut rows = Vec::new();
        for status in function.status.git_ops_specific_status.iter().flatten() {
            for flux in &status.flux_conditions {
                let object = format!("{}/{}", flux.kind, flux.name);
                let condition = format!("{}={:?}", flux.type_, flux.status);
                rows.push([object, condition, flux.reason.clone(), flux.message.clone()]);
            }
        }
        for local in function.status.local_nf_deployment_status.iter().flatten() {
            let object = format!("NFDeployment/{}", local.name.as_deref().unwrap_or(name));
            let local = &local.condition;
            let condition = format!("{}={:?}", local.type_, local.status);
            rows.push([object, condition, local.reason.clone(), local.message.clone()]);
        }
        let conditions = table(["OBJECT", "CONDITION", "REASON", "MESSAGE"], rows);
        format!("{}\n\n{conditions}", function_table(&[function.row()]))
    })
}

pub async fn list_functions(hub: &Hub, namespace: &str, state: HubState) -> Result<Vec<Function>> {
    let read = |object| Function::from_hub(object, state);
    let listed = hub.cluster.list(&kinds::NF_DEPLOYMENT, namespace, "").await;
    Ok(listed.context("cannot list NFDeployments")?.into_iter().map(read).collect())
}

async fn assess_files(paths: &[PathBuf], namespace: &str) -> Result<Vec<Function>> {
    let objects = read_objects(paths)?;
    let with_namespace = |object: &Object| {
        let mut object = object.clone();
        object.metadata.namespace.get_or_insert_with(|| namespace.into());
        object
    };
    let files: FileReader = objects.iter().map(|(object, _)| with_namespace(object)).collect();
    let found = BTreeSet::from_iter(objects.iter().map(|(object, _)| object.gvk()));
    if !found.is_empty() && !found.iter().any(|kind| kind.is(&kinds::NF_DEPLOYMENT)) {
        let names = Vec::from_iter(found.iter().map(|kind| format!("{:?}", kind.name))).join(", ");
        warn(format!("the input holds no NFDeployment of workload.nephio.org, only {names}"));
    }
    let mut functions = Vec::new();
    let is_function = |(object, _): &(Object, _)| object.gvk().is(&kinds::NF_DEPLOYMENT);
    for (object, document) in objects.into_iter().filter(is_function) {
        let location = format!("{}: {}", document.origin, object.object_ref());
        object.spec::<NfDeploymentSpec>().context(location.clone())?;
        // Its selector may be in an annotation.
        let newer = convert(document.value, Version::V1alpha2)
            .map_err(|why| anyhow::anyhow!("{location}: {why}"))?;
        let newer = Object::from_value(newer)?;
        let assessed =
            farside_nf::assess(&files, &with_namespace(&newer), Timestamp::now()).await?;
        functions.push(match assessed {
            Some(assessment) => Function::with_status(newer, assessment.status),
            None => Function::from_stored_status(object),
        });
    }
    Ok(functions)
}

pub fn function_table(functions: &[FunctionRow]) -> String {
    let rows = functions.iter().map(|row| {
        cells([&row.namespace, &row.name, &row.state, &or_empty(&row.cluster), &row.message])
    });
    let header = ["NAMESPACE", "FUNCTION", "STATE", "SITE", "MESSAGE"];
    if functions.is_empty() { "No NFDeployments.".into() } else { table(header, rows) }
}
