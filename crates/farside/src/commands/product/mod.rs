//! `farside product`.

mod check;
pub mod example;
mod import;
mod offline;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use farside_api::product::{ProductInstanceSpec, ProductRegistry};
use farside_api::{Object, kinds};
use farside_delivery::Fetcher;
use farside_products::crds::Bundle;
use farside_products::discovery::{ClusterFacts, HOST_ROOT, HostFacts};
use farside_products::{Fetch, Order, Recipe, answer};
use serde_json::json;

use super::files::{none_of, read_objects};
use crate::connection::Connection;
use crate::output::{Output, print};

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
        output: Output,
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
struct Given {
    origin: String,
    name: String,
    namespace: String,
    spec: ProductInstanceSpec,
    recipe: Arc<Recipe>,
    is_made_up: bool,
}

impl Given {
    fn order(&self) -> Result<Order<'_>> {
        let order =
            self.recipe.order(&self.name, &self.namespace, &self.spec).map_err(|why| anyhow!(why));
        let hint = if self.is_made_up { ", for an instance with no settings" } else { "" };
        order.with_context(|| format!("{}{hint}", self.origin))
    }
}

struct Read {
    /// Each with its object, and its place in the files.
    products: Vec<(Arc<Recipe>, Object, String)>,
    instances: Vec<Given>,
}

impl Inputs {
    fn read(&self) -> Result<Read> {
        let (all, mut read) =
            (read_objects(&self.files)?, Read { products: Vec::new(), instances: Vec::new() });
        for (object, document) in
            all.iter().filter(|(object, _)| object.type_of() == kinds::PRODUCT)
        {
            let recipe =
                Recipe::read(object).map_err(|why| anyhow!("{}: {why}", document.origin))?;
            let name = recipe.spec.object_name();
            ensure!(
                read.products.iter().all(|(other, ..)| other.spec.object_name() != name),
                "{}: {name} is there twice; remove one",
                document.origin
            );
            read.products.push((recipe.into(), object.clone(), document.origin.clone()));
        }
        ensure!(
            !read.products.is_empty(),
            none_of(&self.files, format_args!("Product of {}", kinds::PRODUCT.api_version))
        );
        for (object, document) in
            all.iter().filter(|(object, _)| object.type_of() == kinds::PRODUCT_INSTANCE)
        {
            let origin = document.origin.clone();
            let (spec, unknown) =
                object.spec_and_unknown_fields::<ProductInstanceSpec>().context(origin.clone())?;
            ensure!(
                unknown.is_empty(),
                "{origin}: a ProductInstance has no {}",
                unknown.join(", ")
            );
            let name = object.name().to_owned();
            ensure!(
                farside_api::is_label(&name) && name.len() <= 24,
                "{origin}: metadata.name must have up to 24 lower-case letters, digits and inner dashes"
            );
            let found = read.products.iter().find(|(own, ..)| {
                (&own.spec.name, &own.spec.version) == (&spec.product, &spec.version)
            });
            let Some((recipe, ..)) = found else {
                bail!(
                    "{origin}: spec.version: the input holds no Product {} {}; add it with -f",
                    spec.product,
                    spec.version
                )
            };
            let namespace =
                Some(object.namespace()).filter(|own| !own.is_empty()).unwrap_or("default").into();
            read.instances.push(Given {
                origin,
                name,
                namespace,
                spec,
                recipe: recipe.clone(),
                is_made_up: false,
            });
        }
        Ok(read)
    }

    fn instances(&self) -> Result<Vec<Given>> {
        let Read { products, instances } = self.read()?;
        let made_up = |(recipe, _, origin): (Arc<Recipe>, _, _)| {
            let (product, version) = (recipe.spec.name.clone(), recipe.spec.version.clone());
            let registry = ProductRegistry {
                url: "oci://registry.invalid".into(),
                ..ProductRegistry::default()
            };
            let spec = ProductInstanceSpec {
                product: product.clone(),
                version,
                registry,
                ..ProductInstanceSpec::default()
            };
            Given {
                origin,
                name: product,
                namespace: "default".into(),
                spec,
                recipe,
                is_made_up: true,
            }
        };
        Ok(if instances.is_empty() {
            products.into_iter().map(made_up).collect()
        } else {
            instances
        })
    }
}

/// Lends the engine's ways to repositories and registries.
pub fn fetch() -> Fetch {
    let fetcher = Arc::new(Fetcher::default());
    Arc::new(move |source, login| {
        let fetcher = fetcher.clone();
        Box::pin(async move { fetcher.chart(&source, login).await })
    })
}

async fn job(task: Task, connection: &Connection) -> Result<serde_json::Value, String> {
    let cluster = async || {
        connection.open().await.map(|own| own.cluster).map_err(|error| format!("{error:#}"))
    };
    Ok(match task {
        Task::Host => json!(HostFacts::here(Path::new(HOST_ROOT))?),
        Task::Cluster => json!(ClusterFacts::read(&*cluster().await?).await?),
        Task::Crds => {
            let file = std::fs::read("/input/file")
                .map_err(|error| format!("cannot read its input: {error}"))?;
            json!(Bundle::install(&*cluster().await?, &file).await?)
        }
    })
}

pub async fn run(command: Command, connection: &Connection) -> Result<()> {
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
            outcome.map(drop).map_err(|why| anyhow!(why))
        }
    }
}
