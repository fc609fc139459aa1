//! `farside site create`, for one site or for an inventory.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use farside_api::site::SiteSpec;
use farside_api::{Object, kinds};
use futures::{StreamExt, TryStreamExt, stream};

use super::inventory::{self, Entry};
use super::manage::ensure_site;
use super::token::{Minting, Network};
use crate::connection::Hub;
use crate::output::print;

/// The owner of an inventory's fields, so that one which is taken out of the file is removed.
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
    let rehearse = async |(entry, manifest)| {
        hub.cluster.rehearse(MANAGER, &manifest).await.with_context(|| place(entry))
    };
    let wanted: Vec<_> = each().map(rehearse).buffered(AT_ONCE).try_collect().await?;
    if let Some(out) = &args.out {
        let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(out);
        made.with_context(|| format!("cannot make {}", out.display()))?;
    }
    let create = async |(entry, manifest): (&Entry, _)| {
        let site = hub.cluster.apply(MANAGER, &manifest).await?;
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
    let is_same = |new: &&Object| {
        known.get(new.name()).is_some_and(|old| {
            (&old.metadata.labels, &old.body["spec"]) == (&new.metadata.labels, &new.body["spec"])
        })
    };
    let (new, same) = (
        wanted.iter().filter(|site| !known.contains_key(site.name())).count(),
        wanted.iter().filter(is_same).count(),
    );
    let tokens = args
        .out
        .as_ref()
        .map(|out| format!("; their tokens are in {}", out.display()))
        .unwrap_or_default();
    print(&format!(
        "{new} sites created, {} changed, {same} unchanged{tokens}",
        wanted.len() - new - same
    ))
}
