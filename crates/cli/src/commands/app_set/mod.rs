//! `farside appset`.

mod diff;
mod render;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use farside_api::app_set::{AppSetStatus, CONFIRMATION};
use farside_api::{Object, abbreviated_list, kinds};
use farside_apps::app_set_preview::AppSetPreview;
use serde_json::json;

use crate::connection::{ClusterArgs, Hub};
use crate::input::{not_found_in, read_objects};
use crate::output::{OutputArgs, print, printable};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show each site's values, and the layer that set each; it needs no cluster
    Render(render::Args),
    /// Show which sites the AppSets in files would change, and how
    Diff {
        #[command(flatten)]
        files: Inputs,
        #[command(flatten)]
        output: OutputArgs,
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

impl Inputs {
    /// The AppSets, and the Sites.
    fn read(&self) -> Result<(Vec<AppSetPreview>, Vec<Object>)> {
        let mut sets = Vec::new();
        let mut sites = Vec::new();
        for (object, document) in read_objects(&self.files)? {
            if object.gvk().is(&kinds::SITE) {
                object.spec::<farside_api::site::SiteSpec>().context(document.origin)?;
                sites.push(object);
            } else if object.gvk().is(&kinds::APP_SET) {
                sets.push(AppSetPreview::from_object(object).context(document.origin)?);
            }
        }
        let wanted = format!("AppSet of {}", kinds::APP_SET.api_version);
        ensure!(!sets.is_empty(), not_found_in(&self.files, &wanted));
        Ok((sets, sites))
    }
}

pub async fn run(command: Command, connection: &ClusterArgs) -> Result<()> {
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
    let name = hub.object_ref(kinds::APP_SET, name);
    let set = hub.get_existing(&name).await?;
    let removal = set.status::<AppSetStatus>()?.removal;
    let removal = removal.with_context(|| format!("{name} has no removal to confirm"))?;
    let count = removal.count;
    let sites = printable(&abbreviated_list(&removal.sites, removal.count as usize));
    ensure!(
        meant == Some(count),
        "{name} would remove its App from {sites}; if you mean that, give --sites {count}"
    );
    let patch = json!({"metadata": {"annotations": {CONFIRMATION: removal.token}}});
    hub.cluster.merge_patch(&name, &patch).await?;
    print(&format!("{name} is removing its App from {sites}"))
}
