//! `farside site backup`, `restore` and `support-bundle`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use farside_api::Digest;
use farside_manifest::Tree;
use farside_node::{until, write_private};
use serde_json::json;

use super::nodes::NodeClient;
use crate::connection::Hub;
use crate::output::print;

const RESTORE_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct BackupArgs {
    /// The site's name
    site: String,
    /// The file to write, which will hold every Secret of the site
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Fetch the newest snapshot that a node has kept, and take none; it works with etcd down
    #[arg(long)]
    kept: bool,
}

pub(super) async fn backup(hub: &Hub, args: BackupArgs) -> Result<()> {
    let nodes = NodeClient::new(hub, &hub.site(&args.site).await?).await?;
    let mut failures = Vec::new();
    ensure!(!nodes.control_nodes.is_empty(), "{} has no control node of Farside's", args.site);
    let folder = std::path::absolute(&args.out)?.parent().map(Path::to_owned).unwrap_or_default();
    for node in &nodes.control_nodes {
        let mut file = tempfile::NamedTempFile::new_in(&folder)
            .with_context(|| format!("cannot write {}", args.out.display()))?;
        let path = if args.kept { "snapshot/kept" } else { "snapshot/now" };
        match nodes.get(node, path, &mut file).await {
            Err(error) => failures.push(format!("{error:#}")),
            Ok(()) => {
                file.as_file().sync_all()?;
                file.persist(&args.out)?;
                let holds = "It holds the site's Secrets, and no volumes";
                return print(&format!("Wrote {}, from {node}. {holds}", args.out.display()));
            }
        }
    }
    bail!("no control node gives a snapshot: {}", failures.join("; "))
}

pub(super) async fn restore(hub: &Hub, site: &str, file: &Path) -> Result<()> {
    let snapshot =
        std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    // It ends with the SHA-256 of the rest.
    let is_whole = snapshot
        .split_last_chunk::<32>()
        .is_some_and(|(data, hash)| Digest::sha256(data) == Digest::from_hash(hash));
    let file = file.display();
    ensure!(is_whole, "{file} is not a whole snapshot of etcd; `farside site backup` makes one");
    let site = hub.site(site).await?;
    let digest = Digest::sha256(&snapshot);
    let id = farside_link::random_hex(8);
    let nodes = NodeClient::new(hub, &site).await?;
    let snapshot = axum::body::Bytes::from(snapshot);
    ensure!(!nodes.control_nodes.is_empty(), "{} has no control node of Farside's", site.name());
    for node in &nodes.control_nodes {
        let what = format!("restore/{digest}/{}", snapshot.len());
        let sent = nodes.put(node, &what, snapshot.clone().into()).await;
        sent.context("nothing was restored; every control node must take the snapshot, so remove a dead one with `farside site remove-node --force`")?;
    }
    hub.patch_spec(&site.object_ref(), json!({"restore": {"snapshot": digest, "id": id}})).await?;
    let back = until(|| async {
        let reports = nodes.reports().await.ok()?;
        let done = |node: &String| {
            reports.get(node)?.as_ref().filter(|report| report.restored.as_ref() == Some(&id))
        };
        let failure = nodes.control_nodes.iter().find_map(|node| {
            let failure = done(node)?.restore_failure.as_ref()?;
            Some(format!("{node} cannot use the snapshot: {failure}"))
        });
        let serves = |node| done(node).is_some_and(|report| report.serves_api);
        (failure.is_some() || nodes.control_nodes.iter().all(serves)).then_some(failure)
    });
    let failure = tokio::time::timeout(RESTORE_TIMEOUT, back)
        .await
        .context("the site is not back yet; `farside site support-bundle` has its logs")?;
    failure.map_or(Ok(()), |failure| Err(anyhow::anyhow!(failure)))?;
    print(&format!("{} is as the snapshot has it", site.name()))
}

pub(super) async fn support_bundle(hub: &Hub, site: &str, out: Option<PathBuf>) -> Result<()> {
    let site = hub.site(site).await?;
    let mut files = Tree::default();
    let nodes = NodeClient::new(hub, &site).await?;
    let registrations = hub.nodes(&site).await?;
    // Its variables are the user's, and may be anything. kubectl copies them to an annotation.
    let mut shown = json!(site);
    shown["metadata"]["annotations"].take();
    let variables = shown["spec"]["variables"].as_object_mut().into_iter().flatten();
    variables.for_each(|(_, value)| *value = "***".into());
    let reports = nodes.reports().await?;
    let registrations: Vec<_> = registrations.iter().map(|node| &node.object).collect();
    for (name, data) in
        [("site", shown), ("registrations", json!(registrations)), ("reports", json!(reports))]
    {
        files.insert(&format!("{name}.json"), format!("{data:#}\n"))?;
    }
    for node in reports.keys() {
        let mut archive = Vec::new();
        let fetched = nodes.get(node, "bundle", &mut archive).await;
        match fetched.and_then(|()| Ok(Tree::unpack(&archive)?)) {
            Ok(bundle) => files.insert_tree(node, &bundle)?,
            Err(error) => {
                crate::output::warn(format!("{error:#}"));
                files.insert(&format!("{node}/missing.txt"), format!("{error:#}\n"))?;
            }
        }
    }
    let out = out.unwrap_or_else(|| format!("{}-support.tgz", site.name()).into());
    print(&format!("Wrote {}", write_private(out, files.pack()?)?.display()))
}
