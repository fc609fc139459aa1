//! `farside site create`, for one site or for an inventory.

use std::collections::HashMap;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use farside_api::site::{Mode, SiteSpec};
use farside_api::{Kind, Object, kinds};
use farside_fleet::inventory::{self, InventoryEntry, InventoryPlan, SiteAction, SiteDefaults};
use futures::{StreamExt, TryStreamExt, stream};

use super::manage::ensure_site;
use super::token::{NetworkArgs, TokenArgs};
use crate::connection::Hub;
use crate::output::{prefixed, print, print_sanitized};

const MANAGER: &str = "farside-inventory";
const CONCURRENT_WRITES: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    /// The site's name
    #[arg(required_unless_present = "inventory", conflicts_with = "inventory")]
    site: Option<String>,
    /// A CSV or YAML list of sites, with their labels and variables; those that exist are brought up to date
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    inventory: Option<PathBuf>,
    /// The Release that its nodes start with [default: the hub's only one]
    #[arg(long)]
    release: Option<String>,
    /// Wait for three nodes, and make them all control nodes
    #[arg(long)]
    ha: bool,
    /// Admit each node only once `farside site approve` names it
    #[arg(long)]
    require_approval: bool,
    /// Write a new token for each of the inventory's sites to this folder
    #[arg(long, value_name = "FOLDER", requires = "inventory")]
    out: Option<PathBuf>,
    /// List what the inventory would change, and change nothing
    #[arg(long, requires = "inventory")]
    dry_run: bool,
    /// Do not ask before a change that uninstalls something
    #[arg(long, requires = "inventory")]
    yes: bool,
    #[command(flatten)]
    token_args: TokenArgs,
}

/// `None` for a tenant who has no right to list them.
async fn list_if_allowed(hub: &Hub, kind: &Kind, namespace: &str) -> Result<Option<Vec<Object>>> {
    match hub.cluster.list(kind, namespace, "").await {
        Err(farside_cluster::ClusterError::Refused { code: 403, .. }) => Ok(None),
        listed => Ok(Some(listed?)),
    }
}

pub(super) async fn run(hub: &Hub, args: Args) -> Result<()> {
    let has_unused_flags = args.out.is_none() && !args.token_args.is_default();
    ensure!(!has_unused_flags, "the flags of a token need -f and --out");
    let releases = list_if_allowed(hub, &kinds::RELEASE, "").await?;
    let defaults = SiteDefaults {
        ha: args.ha,
        require_approval: args.require_approval,
        release: args.release.as_deref(),
        releases: releases.as_deref(),
    };
    let Some(name) = &args.site else { return apply_inventory(hub, &args, &defaults).await };
    let spec = SiteSpec {
        high_availability: args.ha,
        initial_release: Some(defaults.initial_release(None)?),
        require_approval: args.require_approval,
        ..SiteSpec::default()
    };
    let site = ensure_site(hub, name, spec).await?.object_ref();
    let command = hub.command(format_args!("site token {name}"));
    print(&format!("{site} is waiting for nodes; {command} prints the token that enrols them"))
}

async fn apply_inventory(hub: &Hub, args: &Args, defaults: &SiteDefaults<'_>) -> Result<()> {
    let file = args.inventory.as_deref().unwrap_or(Path::new("-"));
    let mut entries = inventory::read(file)?;
    let sites = hub.list(kinds::SITE).await?;
    let sites: HashMap<_, _> = sites.iter().map(|site| (site.name(), site)).collect();
    let location = |entry: &InventoryEntry| format!("{}: {}", file.display(), entry.name);
    for entry in &mut entries {
        let site = sites.get(entry.name.as_str()).copied();
        defaults.fill(entry, site).with_context(|| location(entry))?;
    }
    // The server checks every one before any is written.
    let dry_run = async |entry: &InventoryEntry| {
        let checked = match sites.get(entry.name.as_str()) {
            Some(site) => hub.cluster.merge_patch_dry_run(&site.object_ref(), &entry.patch()).await,
            None => hub.cluster.apply_dry_run(MANAGER, &entry.manifest(&hub.namespace)).await,
        };
        checked.map(drop).with_context(|| location(entry))
    };
    stream::iter(&entries).map(dry_run).buffered(CONCURRENT_WRITES).try_collect::<()>().await?;
    let app_sets = list_if_allowed(hub, &kinds::APP_SET, &hub.namespace).await?;
    let InventoryPlan { actions, uninstalls } =
        InventoryPlan::new(&entries, &sites, app_sets.as_deref())?;
    let summary = print_changes(&actions)?;
    let uninstalled = farside_api::abbreviated_list(&uninstalls, uninstalls.len());
    if args.dry_run {
        if !uninstalls.is_empty() {
            print(&format!("This would uninstall {uninstalled}."))?;
        }
        return print(&format!("{summary} (dry run)"));
    }
    if !uninstalls.is_empty() && !args.yes {
        confirm(&uninstalled)?;
    }

    if let Some(out) = &args.out {
        let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(out);
        made.with_context(|| format!("cannot make {}", out.display()))?;
    }
    let apply = async |(entry, action): &(&InventoryEntry, SiteAction)| {
        let site = match action {
            SiteAction::Keep(site) => (*site).clone(),
            SiteAction::Update(site, _) => {
                hub.cluster.merge_patch(&site.object_ref(), &entry.patch()).await?
            }
            SiteAction::Create => {
                hub.cluster.apply(MANAGER, &entry.manifest(&hub.namespace)).await?
            }
        };
        if let Some(out) = &args.out
            && site.spec::<SiteSpec>()?.mode == Mode::Managed
        {
            let InventoryEntry { address, gateway, .. } = **entry;
            let network = NetworkArgs { address, gateway, dns: entry.dns.clone() };
            let token = args.token_args.render(hub, &site, network).await;
            let (text, _) = token.with_context(|| location(entry))?;
            let file = format!("{}.{}", entry.name, args.token_args.extension());
            farside_node::write_private(out.join(file), text + "\n")?;
        }
        anyhow::Ok(())
    };
    stream::iter(&actions).map(apply).buffered(CONCURRENT_WRITES).try_collect::<()>().await?;
    let tokens = prefixed("; their tokens are in ", &args.out.as_deref().map(Path::display));
    print(&format!("{summary}{tokens}"))
}

/// Returns a line that counts them.
fn print_changes(actions: &[(&InventoryEntry, SiteAction)]) -> Result<String> {
    let [mut created, mut changed, mut unchanged] = [0; 3];
    for (InventoryEntry { name, .. }, action) in actions {
        match action {
            SiteAction::Create => {
                created += 1;
                print_sanitized(&format!("+ {name}"))?;
            }
            SiteAction::Update(_, changes) => {
                changed += 1;
                print_sanitized(&format!("~ {name}\n    {}", changes.join("\n    ")))?;
            }
            SiteAction::Keep(_) => unchanged += 1,
        }
    }
    Ok(format!("{created} sites created, {changed} changed, {unchanged} unchanged"))
}

fn confirm(uninstalled: &str) -> Result<()> {
    let mut answer = String::new();
    if std::io::IsTerminal::is_terminal(&std::io::stdin()) {
        eprint!("This uninstalls {uninstalled}. Go on? [y/N] ");
        std::io::stdin().read_line(&mut answer)?;
    }
    ensure!(
        ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
        "nothing was changed, as this would uninstall {uninstalled}; correct the inventory, or give --yes if you mean that"
    );
    Ok(())
}
