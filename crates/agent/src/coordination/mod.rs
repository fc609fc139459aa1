//! How a site's nodes coordinate an upgrade: the lock, drains, and the site-wide steps that are done.
//!
//! The state is a ConfigMap of the site's own cluster, so it outlasts a reboot, and needs no hub. A
//! control node handles requests here on behalf of any node, which can ask only about itself.

mod drain;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use farside_api::flux::Inventory;
use farside_api::site::{Member, Stage};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::Cluster;
use k8s_openapi::api::core::v1::{ConfigMap, NodeStatus};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub(crate) use self::drain::{has_terminated, pods_on};

/// The key in the ConfigMap, which also gives the version of the format.
const KEY: &str = "v1.json";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SharedState {
    pub lock: Option<String>,
    /// The Release that `done` is about.
    pub release: String,
    pub done: Vec<Stage>,
    pub migrations: BTreeSet<String>,
    /// All that Releases have applied, and not pruned.
    pub inventory: Inventory,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum SiteRequest {
    #[serde(rename = "Look")]
    Get,
    Lock,
    Unlock,
    Drain,
    Uncordon,
    ReplacePods,
}

/// The state of the lock, and of the node that made the request.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct SiteResponse {
    pub lock: Option<String>,
    pub release: String,
    pub done: Vec<Stage>,
    #[serde(rename = "isCordoned")]
    pub is_cordoned_by_upgrade: bool,
    pub has_old_pods: bool,
    pub devices: BTreeMap<String, u64>,
}

pub(crate) fn node_ref(name: &str) -> ObjectRef {
    ObjectRef::new(kinds::NODE, "", name)
}

/// That is, by anyone but an upgrade.
pub(crate) fn is_cordoned_by_user(node: &Object) -> bool {
    drain::is_unschedulable(node) && node.annotation(drain::CORDONED_ANNOTATION).is_none()
}

impl SharedState {
    /// Returns the changed state. Fails with a conflict if someone else changed it meanwhile.
    pub async fn update(api: &Cluster, change: impl FnOnce(&mut Self)) -> Result<Self> {
        let name = ObjectRef::new(kinds::CONFIG_MAP, "kube-system", "farside-upgrade");
        let found = api.get(&name).await?.map(|found| found.parse::<ConfigMap>()).transpose()?;
        let decode = |found: &ConfigMap| {
            let text = found.data.as_ref().and_then(|data| data.get(KEY));
            serde_json::from_str::<Self>(text.map_or("", String::as_str))
        };
        let before = found.as_ref().map(decode).transpose();
        let before =
            before.with_context(|| format!("{name} is damaged; delete it"))?.unwrap_or_default();
        let mut state = before.clone();
        change(&mut state);
        let data = Some([(KEY.into(), json!(state).to_string())].into());
        let mut desired = ConfigMap { metadata: name.metadata(), data, ..Default::default() };
        match found {
            _ if state == before => {}
            None => drop(api.create(&desired).await?),
            Some(found) => {
                desired.metadata.resource_version = found.metadata.resource_version;
                api.merge_patch(&name, &json!(desired)).await?;
            }
        }
        Ok(state)
    }
}

pub(crate) async fn handle(
    api: &Cluster,
    nodes: &[Member],
    node: &str,
    request: SiteRequest,
) -> Result<SiteResponse> {
    let state = SharedState::update(api, |state| {
        // A node loses the lock only when a user removes it from the site.
        let is_removed = |name: &str| nodes.iter().any(|node| node.removed && node.name == name);
        state.lock.take_if(|holder| is_removed(holder));
        match request {
            SiteRequest::Lock => drop(state.lock.get_or_insert(node.into())),
            SiteRequest::Unlock => drop(state.lock.take_if(|holder| holder == node)),
            _ => {}
        }
    });
    let SharedState { lock, release, done, inventory, .. } = state.await?;
    let object = api.get(&node_ref(node)).await?.unwrap_or_default();
    match request {
        SiteRequest::Drain => drain::drain(api, &object).await?,
        SiteRequest::Uncordon => drain::uncordon(api, &object).await?,
        SiteRequest::ReplacePods => drain::replace_pods(api, node, &inventory).await?,
        SiteRequest::Get | SiteRequest::Lock | SiteRequest::Unlock => {}
    }
    let allocatable = object.status::<NodeStatus>().unwrap_or_default().allocatable;
    let devices = allocatable.into_iter().flatten().filter(|(name, _)| name.contains('/'));
    let devices = devices.filter_map(|(name, Quantity(count))| {
        let in_full = count.strip_suffix('k').map(|thousands| format!("{thousands}000"));
        Some((name, in_full.unwrap_or(count).parse().ok()?))
    });
    let has_old_pods =
        drain::on_delete_pods(api, node, &inventory).await?.iter().any(|pod| !pod.is_updated);
    Ok(SiteResponse {
        lock,
        release,
        done,
        is_cordoned_by_upgrade: object.annotation(drain::CORDONED_ANNOTATION).is_some(),
        has_old_pods,
        devices: devices.collect(),
    })
}
