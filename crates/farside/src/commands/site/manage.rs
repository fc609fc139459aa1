//! Creating and deleting sites, and admitting and removing their nodes.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use farside_api::site::{Mode, RegistrationSpec, Role, SiteSecret, SiteSpec, SiteStatus, Stage};
use farside_api::{Object, READY};
use serde_json::json;

use crate::connection::Hub;
use crate::output::print;

/// Creates a Site, or gives the one that is already just so.
pub(super) async fn ensure_site(hub: &Hub, site: &str, spec: SiteSpec) -> Result<Object> {
    let name = hub.site_name(site);
    ensure!(
        farside_api::is_label(site),
        "a site's name has lower-case letters, digits and inner dashes"
    );
    if let Some(found) = hub.cluster.get(&name).await? {
        ensure!(
            json!(found.spec::<SiteSpec>()?) == json!(spec),
            "{name} exists with other settings; choose another name, or delete it"
        );
        return Ok(found);
    }
    let mut manifest = name.manifest(json!({"spec": spec}));
    farside_cluster::drop_nulls(&mut manifest);
    Ok(hub.cluster.create(&Object::from_value(manifest)?).await?)
}

pub(super) async fn import(hub: &Hub, site: &str, file: &Path) -> Result<()> {
    let read = async {
        let text = std::fs::read(file)?;
        let config = farside_cluster::from_tenant(&text).await.map_err(|why| anyhow!(why))?;
        // Only the current context goes to the hub, whatever else the file holds.
        anyhow::Ok(farside_cluster::Cluster::connect(site, config)?.kubeconfig())
    };
    let kubeconfig = read.await.with_context(|| format!("cannot use {}", file.display()))?;
    let site =
        ensure_site(hub, site, SiteSpec { mode: Mode::Imported, ..SiteSpec::default() }).await?;
    let name = SiteSecret::Import.of(&site.reference());
    let is_free = hub.cluster.get(&name).await?.is_none_or(|found| found.is_owned_by(&site));
    ensure!(is_free, "{name} belongs to something else; delete it, or name the site otherwise");
    let secret = json!({"metadata": {"ownerReferences": site.as_owner()}, "stringData": {"value": kubeconfig.to_string()}});
    hub.cluster.apply("farside-cli", &name.manifest(secret)).await?;
    print(&format!("{} is imported", site.reference()))
}

pub(super) async fn approve(hub: &Hub, site: &str, node: &str) -> Result<()> {
    let nodes = hub.nodes(&hub.site(site).await?).await?;
    let named = nodes.iter().filter(|found| {
        !found.spec.revoked && (found.object.name() == node || found.spec.facts.hostname == node)
    });
    match named.collect::<Vec<_>>()[..] {
        [only] => {
            hub.cluster
                .merge(&only.object.reference(), &json!({"spec": {"approved": true}}))
                .await?;
            print(&format!("{} is approved", only.object.reference()))
        }
        [] => bail!("{site} has no node {node:?}; `farside site show {site}` lists them"),
        _ => bail!(
            "several nodes are called {node:?}; name a Registration, as `farside site show {site}` lists them"
        ),
    }
}

pub(super) async fn remove_node(hub: &Hub, site: &str, node: &str, force: bool) -> Result<()> {
    let site = hub.site(site).await?;
    let (roster, nodes, name) =
        (site.status::<SiteStatus>()?.nodes, hub.nodes(&site).await?, site.reference());
    let member = roster
        .iter()
        .find(|member| member.name == node || member.key_id.registration(&name).name == node);
    let key = member
        .map(|member| &member.key_id)
        .or_else(|| Some(&nodes.iter().find(|found| found.object.name() == node)?.spec.key_id));
    let key = key
        .with_context(|| format!("{name} has no node {node:?}; `farside site show` lists them"))?;

    if member.is_some_and(|member| member.role == Some(Role::Control) && !member.removed) {
        let others: Vec<_> = roster
            .iter()
            .filter(|m| m.role == Some(Role::Control) && !m.removed && m.key_id != *key)
            .collect();
        let is_ready = |key: &farside_api::site::KeyId| {
            nodes.iter().any(|found| {
                found.spec.key_id == *key
                    && !found.spec.revoked
                    && found.status.conditions.is_true(READY)
            })
        };
        ensure!(
            !others.is_empty(),
            "{node} is the site's only control node; use `farside site delete`"
        );
        // One that is stuck before it has joined etcd has no vote, and may be waiting for just this.
        let is_outside = |key: &farside_api::site::KeyId| {
            let progress = nodes
                .iter()
                .find(|found| found.spec.key_id == *key)
                .and_then(|found| found.status.progress.as_ref());
            progress.is_some_and(|progress| {
                progress.blockage.is_some() && !progress.has_passed(Stage::Etcd)
            })
        };
        ensure!(
            force || others.iter().any(|other| is_ready(&other.key_id)),
            "no other control node is Ready, so removing {node} would cost the site its quorum; mend one, or give --force and then run `farside site restore`"
        );
        if let Some(sick) = others
            .iter()
            .find(|other| !force && !is_ready(&other.key_id) && !is_outside(&other.key_id))
        {
            bail!(
                "the control node {} is not Ready, so removing {node} could cost the site its quorum; mend that first",
                sick.name
            );
        }
    }
    let registration = key.registration(&name);
    if nodes.iter().any(|found| found.spec.key_id == *key) {
        hub.cluster.merge(&registration, &json!({"spec": {"revoked": true}})).await?;
    } else {
        // Someone deleted its Registration, and only a revoked one takes a node out.
        let (key_id, registered_at) = (key.clone(), jiff::Timestamp::now());
        let spec = RegistrationSpec {
            site: name.name.clone(),
            key_id,
            registered_at,
            facts: Default::default(),
            approved: false,
            revoked: true,
        };
        let mut manifest = registration
            .manifest(json!({"metadata": {"ownerReferences": site.as_owner()}, "spec": spec}));
        farside_cluster::drop_nulls(&mut manifest);
        hub.cluster.create(&Object::from_value(manifest)?).await?;
    }
    print(&format!(
        "{node} is revoked. Power it off and wipe it, as it still holds the site's own certificates"
    ))
}
