//! What a site's nodes share, in a ConfigMap of its own cluster: the lock, and the site-wide steps
//! that are done. So the lock outlasts a reboot, and needs no hub. A control node acts here on
//! behalf of any node, which can ask only about itself.

mod drain;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use farside_api::flux::Inventory;
use farside_api::site::{Member, Stage};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::Cluster;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub(crate) use self::drain::pods_on;
use crate::stages::node_named;

/// It also gives the version of the format.
const KEY: &str = "v1.json";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Board {
    pub lock: Option<String>,
    /// The Release that `done` is about.
    pub release: String,
    pub done: Vec<Stage>,
    pub migrations: BTreeSet<String>,
    /// All that Releases have applied, and not pruned.
    pub inventory: Inventory,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Request {
    Look,
    Lock,
    Unlock,
    Drain,
    Uncordon,
    ReplacePods,
}

/// What the cluster holds of the asking node.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Seen {
    pub lock: Option<String>,
    pub release: String,
    pub done: Vec<Stage>,
    pub is_cordoned: bool,
    pub has_old_pods: bool,
    pub devices: BTreeMap<String, u64>,
}

/// By anyone but an upgrade.
pub(crate) fn is_cordoned_by_hand(node: &farside_api::Object) -> bool {
    node.body["spec"]["unschedulable"] == true && node.annotation(drain::CORDONED).is_none()
}

impl Board {
    fn name() -> ObjectRef {
        ObjectRef::new(kinds::CONFIG_MAP, "kube-system", "farside-upgrade")
    }

    /// Changes it unless someone else has meanwhile, and gives the result.
    pub async fn update(api: &Cluster, change: impl FnOnce(&mut Self)) -> Result<Self> {
        let found = api.get(&Self::name()).await?;
        let text = found.as_ref().map(|found| found.body["data"][KEY].as_str().unwrap_or_default());
        let before: Option<Self> = text
            .map(serde_json::from_str)
            .transpose()
            .with_context(|| format!("{} is damaged; delete it", Self::name()))?;
        let (before, mut board) = (before.clone().unwrap_or_default(), before.unwrap_or_default());
        change(&mut board);
        let mut manifest = Self::name().manifest(json!({"data": {KEY: json!(board).to_string()}}));
        match found {
            _ if board == before => {}
            None => drop(api.create(&Object::from_value(manifest)?).await?),
            Some(found) => {
                manifest["metadata"]["resourceVersion"] = json!(found.metadata.resource_version);
                api.merge(&Self::name(), &manifest).await?;
            }
        }
        Ok(board)
    }
}

pub(crate) async fn serve(
    api: &Cluster,
    nodes: &[Member],
    node: &str,
    request: Request,
) -> Result<Seen> {
    let board = Board::update(api, |board| {
        // Only a person's removal of a node takes the lock from it.
        board
            .lock
            .take_if(|holder| nodes.iter().any(|member| member.removed && member.name == *holder));
        match request {
            Request::Lock => drop(board.lock.get_or_insert(node.into())),
            Request::Unlock => drop(board.lock.take_if(|holder| holder == node)),
            _ => {}
        }
    });
    let (Board { lock, release, done, inventory, .. }, own) =
        (board.await?, api.get(&node_named(node)).await?.unwrap_or_default());
    match request {
        Request::Drain => drain::drain(api, &own).await?,
        Request::Uncordon => drain::uncordon(api, &own).await?,
        Request::ReplacePods => drain::replace_pods(api, node, &inventory).await?,
        Request::Look | Request::Lock | Request::Unlock => {}
    }
    let allocatable =
        own.at("/status/allocatable").and_then(|all| all.as_object()).into_iter().flatten();
    let devices = allocatable.filter(|(name, _)| name.contains('/')).filter_map(|(name, count)| {
        let count = count.as_str()?;
        Some((
            name.clone(),
            count
                .strip_suffix('k')
                .map_or(count.into(), |thousands| format!("{thousands}000"))
                .parse()
                .ok()?,
        ))
    });
    let has_old_pods =
        drain::held_pods(api, node, &inventory).await?.iter().any(|(_, is_new)| !is_new);
    Ok(Seen {
        lock,
        release,
        done,
        is_cordoned: own.annotation(drain::CORDONED).is_some(),
        has_old_pods,
        devices: devices.collect(),
    })
}
