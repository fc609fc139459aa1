//! `farside appset`.

mod diff;
mod render;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use farside_api::app::Override;
use farside_api::app_set::{AppSetSpec, AppSetStatus, CONFIRMATION, Renderer, Revision};
use farside_api::{Object, ObjectRef, kinds, some_of};
use farside_manifest::merge_values;
use serde_json::{Value, json};

use super::files::{none_of, read_objects};
use crate::connection::{Connection, Hub};
use crate::output::{Output, print, printable};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show each site's values, and the layer that set each; it needs no cluster
    Render(render::Args),
    /// Show which sites the AppSets in files would change, and how
    Diff {
        #[command(flatten)]
        files: Inputs,
        #[command(flatten)]
        output: Output,
    },
    /// Let an AppSet remove its App from the sites that it names
    Confirm {
        /// The AppSet
        name: String,
        /// From how many sites you mean to remove it
        #[arg(long, value_name = "COUNT")]
        sites: Option<u32>,
    },
}

#[derive(clap::Args)]
pub struct Inputs {
    /// A file or folder of objects, or - for standard input; may repeat
    #[arg(short = 'f', long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
}

/// An AppSet from a file.
struct Given {
    object: Object,
    spec: AppSetSpec,
    renderer: Renderer,
}

impl Inputs {
    /// The AppSets, and the Sites.
    fn read(&self) -> Result<(Vec<Given>, Vec<Object>)> {
        let (mut sets, mut sites) = (Vec::new(), Vec::new());
        for (object, document) in read_objects(&self.files)? {
            if object.type_of().is(&kinds::SITE) {
                object.spec::<farside_api::site::SiteSpec>().context(document.origin)?;
                sites.push(object);
            } else if object.type_of().is(&kinds::APP_SET) {
                let read = || {
                    ensure!(
                        farside_api::is_label(object.name()),
                        "metadata.name is missing, or is not a valid name"
                    );
                    let (spec, unknown) = object.spec_and_unknown_fields::<AppSetSpec>()?;
                    ensure!(unknown.is_empty(), "an AppSet has no {}", unknown.join(", "));
                    let checked = spec.selector.check().and(spec.rollout.check());
                    let renderer = checked.and_then(|()| Renderer::new(Revision::of(&spec)));
                    Ok((renderer.map_err(|why| anyhow!(why))?, spec))
                };
                let (renderer, spec) = read().context(document.origin)?;
                sets.push(Given { object, spec, renderer });
            }
        }
        ensure!(
            !sets.is_empty(),
            none_of(&self.files, format_args!("AppSet of {}", kinds::APP_SET.api_version))
        );
        Ok((sets, sites))
    }
}

/// An override as part of one document: under its chart's name, if it has one.
fn as_document(Override { chart, namespace, enabled, values }: &Override) -> Value {
    let mut document = json!(values);
    if let Some(enabled) = enabled {
        document["(enabled)"] = json!(enabled);
    }
    match (chart.as_str(), namespace) {
        ("", _) => document,
        (_, None) => json!({format!("({chart})"): document}),
        (_, Some(namespace)) => json!({format!("({namespace}/{chart})"): document}),
    }
}

fn merged<'a>(overrides: impl IntoIterator<Item = &'a Override>) -> Value {
    let mut all = json!({});
    overrides.into_iter().for_each(|entry| merge_values(&mut all, as_document(entry)));
    all
}

pub async fn run(command: Command, connection: &Connection) -> Result<()> {
    match command {
        Command::Render(args) => args.run(),
        Command::Diff { files, output } => {
            let (sets, _) = files.read()?;
            diff::run(&connection.open().await?, &sets, &output).await
        }
        Command::Confirm { name, sites } => confirm(&connection.open().await?, &name, sites).await,
    }
}

async fn confirm(hub: &Hub, name: &str, meant: Option<u32>) -> Result<()> {
    let name = ObjectRef::new(kinds::APP_SET, &hub.namespace, name);
    let set = hub
        .cluster
        .get(&name)
        .await?
        .with_context(|| format!("{name} does not exist; check the name, and -n"))?;
    let removal = set
        .status::<AppSetStatus>()?
        .removal
        .with_context(|| format!("{name} has no removal to confirm"))?;
    let (count, sites) =
        (removal.count, printable(&some_of(&removal.sites, removal.count as usize)));
    ensure!(
        meant == Some(count),
        "{name} would remove its App from {sites}; if you mean that, give --sites {count}"
    );
    hub.cluster
        .merge(&name, &json!({"metadata": {"annotations": {CONFIRMATION: removal.token}}}))
        .await?;
    print(&format!("{name} is removing its App from {sites}"))
}
