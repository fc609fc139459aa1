//! `farside product`.

mod check;
pub mod example;
mod import;
mod offline;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use farside_api::product::{ProductInstanceSpec, ProductRegistry};
use farside_api::{Object, kinds};
use farside_products::crds::Bundle;
use farside_products::discovery::{ClusterFacts, HOST_ROOT, HostFacts};
use farside_products::{CompiledProduct, ResolvedInstance, answer};
use serde_json::json;

use crate::connection::ClusterArgs;
use crate::input::{not_found_in, read_objects};
use crate::output::{OutputArgs, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write an example product, with its chart and an instance, to a new folder
    Init {
        /// The product's name, and the folder's
        name: String,
    },
    /// Check Products, and instances of them; it needs no cluster
    Lint(Inputs),
    /// Show the components that an instance would have, and their values; it needs no cluster
    Plan {
        #[command(flatten)]
        files: Inputs,
        /// A cluster's facts, as `product check --save-facts` wrote them
        #[arg(long, value_name = "FILE")]
        facts: Option<PathBuf>,
        /// Do not mask passwords and the like
        #[arg(long)]
        show_secrets: bool,
        #[command(flatten)]
        output: OutputArgs,
    },
    /// Write each Product as a chart, for `helm push` to put where an operator can pull it
    Package(Inputs),
    /// Run a product's checks on a cluster, or on sites from their hub, and install nothing
    Check(check::Args),
    /// Turn F5's CNEInstance or BNKGatewayClass, and its version manifest, into Farside's resources
    Import(import::Args),
    /// What the operator's Jobs run
    #[command(hide = true)]
    Job { task: Task },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Task {
    Host,
    Cluster,
    Crds,
}

#[derive(clap::Args)]
pub struct Inputs {
    /// A file or folder of Products and ProductInstances, or - for standard input; may repeat
    #[arg(short = 'f', long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
}

/// An instance from a file, or one with every default for a Product that has none.
struct InstanceInput {
    origin: String,
    name: String,
    namespace: String,
    spec: ProductInstanceSpec,
    compiled: Arc<CompiledProduct>,
    is_default: bool,
}

impl InstanceInput {
    fn resolved(&self) -> Result<ResolvedInstance<'_>> {
        let resolved = self.compiled.resolve(&self.name, &self.namespace, &self.spec);
        let hint = if self.is_default { ", for an instance with no settings" } else { "" };
        resolved.with_context(|| format!("{}{hint}", self.origin))
    }
}

struct ProductInputs {
    /// Each with its object, and its place in the files.
    products: Vec<(Arc<CompiledProduct>, Object, String)>,
    instances: Vec<InstanceInput>,
}

fn check_instance_name(name: &str) -> Result<()> {
    ensure!(
        farside_api::is_dns_label(name) && name.len() <= 24,
        "metadata.name must have up to 24 lower-case letters, digits and inner dashes"
    );
    Ok(())
}

impl Inputs {
    fn read(&self) -> Result<ProductInputs> {
        let all = read_objects(&self.files)?;
        let of_kind = |kind| all.iter().filter(move |(object, _)| object.gvk() == kind);
        let mut read = ProductInputs { products: Vec::new(), instances: Vec::new() };
        for (object, document) in of_kind(kinds::PRODUCT) {
            let origin = &document.origin;
            let compiled = CompiledProduct::read(object).context(origin.clone())?;
            let name = compiled.spec.object_name();
            let is_new = read.products.iter().all(|(other, ..)| other.spec.object_name() != name);
            ensure!(is_new, "{origin}: {name} is there twice; remove one");
            read.products.push((compiled.into(), object.clone(), origin.clone()));
        }
        let wanted = format!("Product of {}", kinds::PRODUCT.api_version);
        ensure!(!read.products.is_empty(), not_found_in(&self.files, &wanted));
        for (object, document) in of_kind(kinds::PRODUCT_INSTANCE) {
            let origin = document.origin.clone();
            let (spec, unknown) =
                object.spec_and_unknown_fields::<ProductInstanceSpec>().context(origin.clone())?;
            ensure!(
                unknown.is_empty(),
                "{origin}: a ProductInstance has no {}",
                unknown.join(", ")
            );
            let name = object.name().to_owned();
            check_instance_name(&name).context(origin.clone())?;
            let found = read.products.iter().find(|(compiled, ..)| {
                (&compiled.spec.name, &compiled.spec.version) == (&spec.product, &spec.version)
            });
            let Some((compiled, ..)) = found else {
                bail!(
                    "{origin}: spec.version: the input holds no Product {} {}; add it with -f",
                    spec.product,
                    spec.version
                )
            };
            let namespace = crate::input::namespace_or(object, "default").into();
            let compiled = compiled.clone();
            let instance =
                InstanceInput { origin, name, namespace, spec, compiled, is_default: false };
            read.instances.push(instance);
        }
        Ok(read)
    }

    fn instances(&self) -> Result<Vec<InstanceInput>> {
        let ProductInputs { products, instances } = self.read()?;
        if !instances.is_empty() {
            return Ok(instances);
        }
        let default_instance = |(compiled, _, origin): (Arc<CompiledProduct>, _, _)| {
            let name = compiled.spec.name.clone();
            let url = "oci://registry.invalid".into();
            let spec = ProductInstanceSpec {
                product: name.clone(),
                version: compiled.spec.version.clone(),
                registry: ProductRegistry { url, ..Default::default() },
                ..Default::default()
            };
            let namespace = "default".into();
            InstanceInput { origin, name, namespace, spec, compiled, is_default: true }
        };
        Ok(products.into_iter().map(default_instance).collect())
    }
}

async fn job(task: Task, connection: &ClusterArgs) -> farside_api::Result<serde_json::Value> {
    let run = async {
        let cluster = async || connection.open().await.map(|hub| hub.cluster);
        anyhow::Ok(match task {
            Task::Host => json!(HostFacts::collect(Path::new(HOST_ROOT))?),
            Task::Cluster => json!(ClusterFacts::read(&*cluster().await?).await?),
            Task::Crds => {
                let file = std::fs::read("/input/file").context("cannot read its input")?;
                json!(Bundle::install(&*cluster().await?, &file).await?)
            }
        })
    };
    run.await.map_err(|error| farside_api::transient!("{error:#}"))
}

pub async fn run(command: Command, connection: &ClusterArgs) -> Result<()> {
    match command {
        Command::Init { name } => offline::init(&name),
        Command::Lint(files) => offline::lint(&files),
        Command::Plan { files, facts, show_secrets, output } => {
            offline::plan(&files, facts.as_deref(), show_secrets, &output)
        }
        Command::Package(files) => offline::package(&files),
        Command::Check(args) => args.run(connection).await,
        Command::Import(args) => args.run(),
        Command::Job { task } => {
            let outcome = job(task, connection).await;
            print(&answer(outcome.clone()))?;
            Ok(outcome.map(drop)?)
        }
    }
}
