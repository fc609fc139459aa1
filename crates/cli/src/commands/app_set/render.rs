//! `farside appset render`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use farside_api::Object;
use farside_apps::app_set_preview::SiteValues;
use farside_fleet::inventory;

use super::Inputs;
use crate::output::{OutputArgs, cells, prefixed, table};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Inputs,
    /// Sites, as `farside site create -f` takes them, beside those among the objects
    #[arg(long, value_name = "FILE")]
    inventory: Option<PathBuf>,
    /// Show this site alone
    #[arg(long)]
    site: Option<String>,
    /// Do not mask passwords and the like
    #[arg(long)]
    show_secrets: bool,
    #[command(flatten)]
    output: OutputArgs,
}

impl Args {
    pub(super) fn run(self) -> Result<()> {
        let (sets, mut sites) = self.files.read()?;
        let inventory = self.inventory.as_deref().map(inventory::read).transpose()?;
        for entry in inventory.unwrap_or_default() {
            sites.push(Object::from_value(entry.manifest(sets[0].object.namespace()))?);
        }
        sites.retain(|site| self.site.as_ref().is_none_or(|name| name == site.name()));
        let wanted = prefixed(" called ", &self.site);
        ensure!(
            !sites.is_empty(),
            "the input holds no Site{wanted}; add it with -f or --inventory"
        );
        let mut all = Vec::new();
        for set in &sets {
            let selected = sites.iter().filter(|site| set.selects(site));
            all.extend(selected.map(|site| set.render(site, self.show_secrets)));
        }
        self.output.print(&all, || match &all[..] {
            [] => format!("The selector picks no site{wanted}"),
            all => all.iter().map(describe).collect::<Vec<_>>().join("\n\n"),
        })
    }
}

fn describe(SiteValues { app_set, site, blocked, values }: &SiteValues) -> String {
    let rows = values.iter().map(|leaf| cells([&leaf.path, &leaf.value, &leaf.layer]));
    match blocked {
        Some(why) => format!("{app_set} at {site} is blocked: {why}"),
        None => format!("{app_set} at {site}\n{}", table(["PATH", "VALUE", "LAYER"], rows)),
    }
}
