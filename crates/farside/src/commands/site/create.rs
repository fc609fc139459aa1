//! `farside site create`, for one site or for an inventory.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use farside_api::site::SiteSpec;
use farside_api::{Object, kinds};
use futures::{StreamExt, TryStreamExt, stream};

use super::changes::{AppSet, SiteChange};
use super::inventory::{self, Entry};
use super::manage::ensure_site;
use super::token::{Minting, Network};
use crate::connection::Hub;
use crate::output::print;

const MANAGER: &str = "farside-inventory";
const AT_ONCE: usize = 16;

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
    minting: Minting,
}

fn release<'a>(given: Option<&'a String>, all: Option<&'a [Object]>) -> Result<&'a str> {
    match (given, all) {
        (Some(name), Some(all)) if !all.iter().any(|own| own.name() == name) => {
            bail!("there is no Release {name:?}; `kubectl get releases.farside.dev` lists them")
        }
        (Some(name), _) => Ok(name),
        (None, Some([only])) => Ok(only.name()),
        (None, Some([])) => bail!(
            "the hub has no Release; run `farside release push`, or use `site attach` for a cluster that exists"
        ),
        (None, all) => {
            let names: Vec<_> = all.into_iter().flatten().map(Object::name).collect();
            bail!("choose a --release: {}", names.join(", "))
        }
    }
}

pub(super) async fn run(hub: &Hub, args: Args) -> Result<()> {
    ensure!(
        args.out.is_some() || args.minting.is_usual(),
        "the flags of a token need -f and --out"
    );
    // A tenant may have no right to list them.
    let releases = match hub.cluster.list(&kinds::RELEASE, "", "").await {
        Err(farside_cluster::ClusterError::Refused { code: 403, .. }) => None,
        listed => Some(listed?),
    };
    let Some(name) = &args.site else {
        return many(
            hub,
            &args,
            args.inventory.as_deref().unwrap_or(Path::new("-")),
            releases.as_deref(),
        )
        .await;
    };
    let spec = SiteSpec {
        high_availability: args.ha,
        initial_release: Some(release(args.release.as_ref(), releases.as_deref())?.into()),
        require_approval: args.require_approval,
        ..SiteSpec::default()
    };
    let site = ensure_site(hub, name, spec).await?;
    print(&format!(
        "{} is waiting for nodes; `farside site token {name}` lets them in",
        site.reference()
    ))
}

async fn many(hub: &Hub, args: &Args, file: &Path, releases: Option<&[Object]>) -> Result<()> {
    let mut entries = inventory::read(file)?;
    let all = hub.cluster.list(&kinds::SITE, &hub.namespace, "").await?;
    let known: std::collections::HashMap<_, _> =
        all.iter().map(|site| (site.name(), site)).collect();
    let place = |entry: &Entry| format!("{}: {}", file.display(), entry.name);
    for entry in &mut entries {
        // What a site has stays, unless its row says otherwise.
        let set = |flag: bool, pointer| {
            let has = known.get(entry.name.as_str()).and_then(|site| site.at(pointer)?.as_bool());
            flag.then_some(true).or(has)
        };
        (entry.ha, entry.require_approval) = (
            entry.ha.or(set(args.ha, "/spec/highAvailability")),
            entry.require_approval.or(set(args.require_approval, "/spec/requireApproval")),
        );
        entry.release = match known.get(entry.name.as_str()) {
            Some(site) => site.text("/spec/initialRelease").map(String::from),
            None => {
                let found = release(entry.release.as_ref().or(args.release.as_ref()), releases);
                Some(found.with_context(|| place(entry))?.into())
            }
        };
    }
    // The server checks every one before any is written.
    let each = || stream::iter(&entries).map(|entry| (entry, entry.manifest(&hub.namespace)));
    let rehearse = async |(entry, manifest): (&Entry, _)| {
        let checked = match known.get(entry.name.as_str()) {
            Some(site) => hub.cluster.rehearse_merge(&site.reference(), &entry.patch()).await,
            None => hub.cluster.rehearse(MANAGER, &manifest).await,
        };
        checked.with_context(|| place(entry))
    };
    each().map(rehearse).buffered(AT_ONCE).map_ok(drop).try_collect::<()>().await?;

    let sets = hub.cluster.list(&kinds::APP_SET, &hub.namespace, "").await;
    let sets = match sets {
        Err(farside_cluster::ClusterError::Refused { code: 403, .. }) => None,
        listed => Some(Vec::from_iter(listed?.iter().filter_map(AppSet::of))),
    };
    let (mut listing, mut uninstalls) = (String::new(), Vec::new());
    let mut unchanged = std::collections::HashSet::new();
    for entry in &entries {
        let Some(site) = known.get(entry.name.as_str()) else {
            listing += &format!("+ {}\n", entry.name);
            continue;
        };
        let change = SiteChange::of(site, entry, sets.as_deref().unwrap_or_default())?;
        if change.lines.is_empty() {
            unchanged.insert(&entry.name);
            continue;
        }
        listing += &format!("~ {}\n    {}\n", entry.name, change.lines.join("\n    "));
        uninstalls
            .extend(change.uninstalls.iter().map(|what| format!("{what} from {}", entry.name)));
        if sets.is_none()
            && entry.labels.iter().any(|(key, value)| site.label(key) != value.as_deref())
        {
            uninstalls.push(format!(
                "from {} whatever its labels pick, as you may not list AppSets",
                entry.name
            ));
        }
    }
    if !listing.is_empty() {
        print(&crate::output::printable(&listing))?;
    }
    let new = entries.iter().filter(|entry| !known.contains_key(entry.name.as_str())).count();
    let summary = format!(
        "{new} sites created, {} changed, {} unchanged",
        entries.len() - new - unchanged.len(),
        unchanged.len()
    );
    let uninstalled = farside_api::some_of(&uninstalls, uninstalls.len());
    if args.dry_run {
        let warning = if uninstalls.is_empty() {
            String::new()
        } else {
            format!("This would uninstall {uninstalled}.\n")
        };
        return print(&format!("{warning}{summary} (dry run)"));
    }
    if !uninstalls.is_empty() && !args.yes {
        confirm(&uninstalled)?;
    }

    if let Some(out) = &args.out {
        let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(out);
        made.with_context(|| format!("cannot make {}", out.display()))?;
    }
    let create = async |(entry, manifest): (&Entry, _)| {
        let site = match known.get(entry.name.as_str()) {
            Some(site) if unchanged.contains(&entry.name) => (*site).clone(),
            Some(site) => hub.cluster.merge(&site.reference(), &entry.patch()).await?,
            None => hub.cluster.apply(MANAGER, &manifest).await?,
        };
        if let Some(out) = args
            .out
            .as_ref()
            .filter(|_| site.text("/spec/mode").is_none_or(|mode| mode == "Managed"))
        {
            let network =
                Network { address: entry.address, gateway: entry.gateway, dns: entry.dns.clone() };
            let (text, _) =
                args.minting.render(hub, &site, network).await.with_context(|| place(entry))?;
            farside_node::write_private(
                out.join(format!("{}.{}", entry.name, args.minting.extension())),
                text + "\n",
            )?;
        }
        anyhow::Ok(())
    };
    each().map(create).buffered(AT_ONCE).try_collect::<()>().await?;
    let tokens = args
        .out
        .as_ref()
        .map(|out| format!("; their tokens are in {}", out.display()))
        .unwrap_or_default();
    print(&format!("{summary}{tokens}"))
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
