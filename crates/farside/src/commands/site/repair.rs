//! `farside site backup`, `restore` and `support-bundle`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use axum::body::Body;
use axum::http::Request;
use farside_api::Object;
use farside_api::site::{Role, SiteStatus};
use farside_cluster::Cluster;
use farside_link::HubInfo;
use farside_link::protocol::Report;
use farside_manifest::Tree;
use farside_node::{until, write_private};
use futures::StreamExt;
use serde_json::json;

use crate::connection::Hub;
use crate::output::print;

const RESTORE_PATIENCE: Duration = Duration::from_secs(600);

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

/// A site's nodes, through the hub's proxy.
pub(super) struct Nodes {
    proxy: Arc<Cluster>,
    site: farside_api::ObjectRef,
    controls: Vec<String>,
}

impl Nodes {
    pub async fn of(hub: &Hub, site: &Object) -> Result<Self> {
        let members = site.status::<SiteStatus>()?.nodes.into_iter();
        Ok(Self {
            proxy: HubInfo::read(&hub.cluster).await?.proxy(&hub.cluster)?,
            site: site.reference(),
            controls: members
                .filter(|member| member.role == Some(Role::Control) && !member.removed)
                .map(|member| member.name)
                .collect(),
        })
    }

    pub async fn reports(&self) -> Result<BTreeMap<String, Option<Report>>> {
        farside_link::node_reports(&self.proxy, &self.site).await
    }

    /// Writes a node's answer to `to`.
    async fn ask(
        &self,
        method: &str,
        node: &str,
        what: &str,
        body: kube::client::Body,
        to: &mut impl Write,
    ) -> Result<()> {
        let request = Request::builder()
            .method(method)
            .uri(format!("/nodes/{}/{}/{node}/{what}", self.site.namespace, self.site.name))
            .body(body)?;
        let (parts, body) =
            self.proxy.bulk_client().send(request).await?.map(Body::new).into_parts();
        if !parts.status.is_success() {
            let said: serde_json::Value =
                serde_json::from_slice(&axum::body::to_bytes(body, 1 << 16).await?)
                    .unwrap_or_default();
            bail!("{node}: {}", said["message"].as_str().unwrap_or(parts.status.as_str()));
        }
        let mut chunks = body.into_data_stream();
        while let Some(chunk) = chunks.next().await {
            to.write_all(&chunk?)?;
        }
        Ok(())
    }
}

pub(super) async fn backup(hub: &Hub, args: BackupArgs) -> Result<()> {
    let (nodes, mut failures) = (Nodes::of(hub, &hub.site(&args.site).await?).await?, Vec::new());
    ensure!(!nodes.controls.is_empty(), "{} has no control node of Farside's", args.site);
    let folder = std::path::absolute(&args.out)?.parent().map(Path::to_owned).unwrap_or_default();
    for node in &nodes.controls {
        let mut file = tempfile::NamedTempFile::new_in(&folder)
            .with_context(|| format!("cannot write {}", args.out.display()))?;
        match nodes
            .ask(
                "GET",
                node,
                if args.kept { "snapshot/kept" } else { "snapshot/now" },
                Vec::new().into(),
                &mut file,
            )
            .await
        {
            Err(error) => failures.push(format!("{error:#}")),
            Ok(()) => {
                file.as_file().sync_all()?;
                file.persist(&args.out)?;
                return print(&format!(
                    "Wrote {}, from {node}. It holds the site's Secrets, and no volumes",
                    args.out.display()
                ));
            }
        }
    }
    bail!("no control node gives a snapshot: {}", failures.join("; "))
}

pub(super) async fn restore(hub: &Hub, site: &str, file: &Path) -> Result<()> {
    let snapshot =
        std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    // It ends with the SHA-256 of the rest.
    let is_whole = snapshot.split_last_chunk::<32>().is_some_and(|(data, hash)| {
        farside_api::Digest::of(data) == farside_api::Digest::from_hash(hash)
    });
    ensure!(
        is_whole,
        "{} is not a whole snapshot of etcd; `farside site backup` makes one",
        file.display()
    );
    let (site, digest, id) =
        (hub.site(site).await?, farside_api::Digest::of(&snapshot), farside_link::random_hex(8));
    let (nodes, snapshot) = (Nodes::of(hub, &site).await?, axum::body::Bytes::from(snapshot));
    ensure!(!nodes.controls.is_empty(), "{} has no control node of Farside's", site.name());
    for node in &nodes.controls {
        let what = format!("restore/{digest}/{}", snapshot.len());
        let sent =
            nodes.ask("PUT", node, &what, snapshot.clone().into(), &mut std::io::sink()).await;
        sent.context("nothing was restored; every control node must take the snapshot, so remove a dead one with `farside site remove-node --force`")?;
    }
    hub.cluster
        .merge(&site.reference(), &json!({"spec": {"restore": {"snapshot": digest, "id": id}}}))
        .await?;
    let back = until(|| async {
        let reports = nodes.reports().await.ok()?;
        let done = |node: &String| {
            reports.get(node)?.as_ref().filter(|report| report.restored.as_ref() == Some(&id))
        };
        let failure = nodes.controls.iter().find_map(|node| {
            Some(format!(
                "{node} cannot use the snapshot: {}",
                done(node)?.restore_failure.as_ref()?
            ))
        });
        (failure.is_some()
            || nodes.controls.iter().all(|node| done(node).is_some_and(|report| report.serves_api)))
        .then_some(failure)
    });
    let failure = tokio::time::timeout(RESTORE_PATIENCE, back)
        .await
        .context("the site is not back yet; `farside site support-bundle` has its logs")?;
    failure.map_or(Ok(()), |failure| Err(anyhow::anyhow!(failure)))?;
    print(&format!("{} is as the snapshot has it", site.name()))
}

pub(super) async fn support_bundle(hub: &Hub, site: &str, out: Option<PathBuf>) -> Result<()> {
    let (site, mut files) = (hub.site(site).await?, Tree::default());
    let (nodes, registrations) = (Nodes::of(hub, &site).await?, hub.nodes(&site).await?);
    // Its variables are the user's, and may be anything. kubectl copies them to an annotation.
    let mut shown = json!(site);
    shown["metadata"]["annotations"].take();
    shown["spec"]["variables"]
        .as_object_mut()
        .into_iter()
        .flatten()
        .for_each(|(_, value)| *value = "***".into());
    let reports = nodes.reports().await?;
    let registrations: Vec<_> = registrations.iter().map(|node| &node.object).collect();
    for (name, data) in
        [("site", shown), ("registrations", json!(registrations)), ("reports", json!(reports))]
    {
        files.insert(&format!("{name}.json"), format!("{data:#}\n"))?;
    }
    for node in reports.keys() {
        let mut archive = Vec::new();
        match nodes
            .ask("GET", node, "bundle", Vec::new().into(), &mut archive)
            .await
            .and_then(|()| Ok(Tree::unpack(&archive)?))
        {
            Ok(own) => files.graft(node, &own)?,
            Err(error) => {
                eprintln!("warning: {}", crate::output::printable(&format!("{error:#}")));
                files.insert(&format!("{node}/missing.txt"), format!("{error:#}\n"))?;
            }
        }
    }
    let out = write_private(
        out.unwrap_or_else(|| format!("{}-support.tgz", site.name()).into()),
        files.pack()?,
    )?;
    print(&format!("Wrote {}", out.display()))
}
