//! `farside hub restore`: the objects while no hub runs, and then the stores once one does.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use farside_api::restored::{ORIGIN, UNCONFIRMED};
use farside_api::rollout::Known;
use farside_api::site::{Mode, SiteSpec};
use farside_api::{GoDuration, Object, kinds};
use farside_artifacts::Blobs;
use farside_cluster::Cluster;
use farside_link::HubInfo;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::backup::{Backup, LAYOUT, authority};
use crate::commands::install;
use crate::commands::store::{progress_bar, upload};
use crate::connection::Hub;
use crate::output::print;

const WRITES_AT_ONCE: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    /// What `farside hub backup` wrote
    #[arg(long, value_name = "FILE")]
    from: PathBuf,
    /// When to stop waiting for the new hub; running it again goes on from there
    #[arg(long, default_value = "30m")]
    timeout: GoDuration,
}

/// New uids, by the old.
type Uids = HashMap<String, String>;

/// A new object's generation is 1. What described an older one must not pass for describing it.
fn renumber(status: &mut Value, generation: i64) {
    match status {
        Value::Array(items) => items.iter_mut().for_each(|own| renumber(own, generation)),
        Value::Object(fields) => {
            for (key, own) in fields {
                match own.as_i64().filter(|_| key.ends_with("Generation")) {
                    Some(seen) => *own = i64::from(seen == generation).into(),
                    None => renumber(own, generation),
                }
            }
        }
        _ => {}
    }
}

/// What to create in its place.
fn renewed(old: &Object, uids: &Uids) -> Result<Object> {
    let mut new = old.clone();
    let metadata = &mut new.metadata;
    (
        metadata.uid,
        metadata.resource_version,
        metadata.generation,
        metadata.creation_timestamp,
        metadata.managed_fields,
    ) = Default::default();
    metadata
        .owner_references
        .get_or_insert_default()
        .retain_mut(|owner| uids.get(&owner.uid).map(|uid| owner.uid.clone_from(uid)).is_some());
    let (kind, notes) = (old.type_of(), metadata.annotations.get_or_insert_default());
    if [kinds::SITE, kinds::APP_SET, kinds::ROLLOUT].contains(&kind) {
        notes.insert(ORIGIN.into(), json!(old.origin()).to_string());
    }
    if kind == kinds::HELM_RELEASE
        || (kind == kinds::SITE && old.spec::<SiteSpec>()?.mode == Mode::Managed)
    {
        notes.insert(UNCONFIRMED.into(), "true".into());
    }
    // An old order to restore etcd must not be carried out again.
    if let Some(spec) = new.body["spec"].as_object_mut().filter(|_| kind == kinds::SITE) {
        spec.remove("restore");
    }
    if kind == kinds::ROLLOUT && Known::of(old).is_some_and(|own| own.is_moving()) {
        new.body["spec"]["paused"] = true.into();
    }
    // Its source may name an old revision, and nothing at the site says which is later.
    if kind == kinds::KUSTOMIZATION {
        new.body["spec"]["suspend"] = true.into();
    }
    if let Some(fields) = new.body.as_object_mut() {
        fields.retain(|key, own| key != "status" && !own.is_null());
    }
    Ok(new)
}

/// Gives its old uid and its new. One that is there already is kept.
async fn put_back(hub: &Cluster, old: &Object, uids: &Uids) -> Result<(String, String)> {
    let name = old.reference();
    let put = async {
        let new = match hub.get(&name).await? {
            Some(found) => found,
            None => hub.create(&renewed(old, uids)?).await?,
        };
        let is_blank =
            new.at("/status").is_none() || new.integer("/status/observedGeneration") == Some(-1);
        if let Some(mut status) = old.at("/status").cloned().filter(|_| is_blank) {
            renumber(&mut status, old.generation());
            hub.merge_status(&name, &json!({"status": status})).await?;
        }
        // Without its earlier managers, a field that one of them drops would stay.
        let mut managers = old.metadata.managed_fields.clone().unwrap_or_default();
        managers.retain(|own| own.api_version.as_ref() == Some(&old.api_version));
        if managers.iter().any(|own| own.operation.as_deref() == Some("Apply"))
            && name.kind != kinds::NAMESPACE
        {
            hub.merge(&name, &json!({"metadata": {"managedFields": managers}})).await?;
        }
        anyhow::Ok((old.uid().into(), new.uid().into()))
    };
    put.await.with_context(|| format!("cannot restore {name}; mend that, and run this again"))
}

/// Namespaces first, then each object after its owners, and the CA last, which shows that all is there.
async fn put_all_back(hub: &Cluster, objects: &[Object]) -> Result<()> {
    let (mut left, mut uids) = (Vec::from_iter(objects), Uids::new());
    while !left.is_empty() {
        let waiting: HashSet<_> = left.iter().map(|own| own.uid()).collect();
        let rank = |own: &Object| match own.reference() {
            name if name.kind == kinds::NAMESPACE => 0,
            name if name == authority() => 3,
            _ => {
                1 + u8::from(
                    own.metadata
                        .owner_references
                        .iter()
                        .flatten()
                        .any(|owner| waiting.contains(owner.uid.as_str())),
                )
            }
        };
        let first = left.iter().map(|own| rank(own)).min();
        let due: Vec<_> = left.extract_if(.., |own| Some(rank(own)) == first).collect();
        let made: Vec<_> = stream::iter(due)
            .map(|own| put_back(hub, own, &uids))
            .buffer_unordered(WRITES_AT_ONCE)
            .try_collect()
            .await?;
        uids.extend(made);
    }
    Ok(())
}

async fn send_stores(hub: &Hub, backup: &Backup, blobs: &Blobs, timeout: GoDuration) -> Result<()> {
    let mut last = String::new();
    let reach = async {
        loop {
            let answers = async {
                ensure!(hub.absence().await?.is_none(), "no hub is running");
                let info = HubInfo::read(&hub.cluster).await?;
                tokio::net::TcpStream::connect(&info.proxy_address)
                    .await
                    .with_context(|| format!("cannot reach its proxy at {}; forward its port, and run this with FARSIDE_PROXY_ADDRESS", info.proxy_address))?;
                info.proxy(&hub.cluster)
            };
            match answers.await {
                Ok(proxy) => return proxy,
                Err(why) if std::mem::replace(&mut last, format!("{why:#}")) != last => {
                    eprintln!("Waiting: {last}")
                }
                Err(_) => {}
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    let proxy = tokio::time::timeout(timeout.0, reach).await.ok();
    let proxy =
        proxy.with_context(|| format!("after {timeout}, {last}; run this again once it runs"))?;
    let size = |digest| blobs.path(digest).metadata().map_or(0, |own| own.len());
    let bar = progress_bar(backup.blobs.iter().map(|(_, digest)| size(digest)).sum())?;
    for (store, digest) in &backup.blobs {
        upload(
            &proxy,
            &store.path()?,
            (digest, size(digest)),
            || Ok(std::fs::File::open(blobs.path(digest))?),
            &bar,
        )
        .await?;
    }
    bar.finish_and_clear();
    Ok(())
}

pub(super) async fn run(Args { from, timeout }: &Args, hub: &Hub) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let blobs = Blobs::at(scratch.path());
    let read = || {
        let backup: Backup = serde_json::from_slice(&LAYOUT.unpack(from, &blobs)?)
            .ok()
            .context("its list of objects is damaged")?;
        ensure!(
            backup.blobs.iter().all(|(_, digest)| blobs.has(digest)),
            "it lacks some of its files"
        );
        let key = backup
            .objects
            .iter()
            .find(|own| own.reference() == authority())
            .context("it lacks the hub's CA")?
            .body["data"]
            .clone();
        Ok((backup, key))
    };
    let (backup, key) = read().with_context(|| {
        format!("cannot use {}; copy again what `farside hub backup` wrote", from.display())
    })?;
    let (cluster, is_running) = (&hub.cluster, hub.absence().await?.is_none());
    let found = cluster.get(&authority()).await?;
    ensure!(
        found.as_ref().map_or(!is_running, |own| own.body["data"] == key),
        "another hub has run on this cluster, with a CA of its own; stop it, delete {} if nothing has enrolled with it, and run this again",
        authority()
    );
    if is_running {
        eprintln!("A hub with this backup's CA is running, so its objects are left as they are");
    } else {
        cluster.apply("farside", &install::namespace()).await?;
        install::crds::ensure(cluster).await?;
        put_all_back(cluster, &backup.objects).await?;
        eprintln!(
            "{} objects are back. Now start the hub, at the address that its nodes know",
            backup.objects.len()
        );
    }
    send_stores(hub, &backup, &blobs, *timeout).await?;
    print(
        "The hub is restored. `farside status -A` shows any site that is ahead of the backup. Rollouts that were moving are paused, and Kustomizations are suspended",
    )
}
