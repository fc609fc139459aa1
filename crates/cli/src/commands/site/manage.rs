//! Creating and importing sites, and approving and removing their nodes.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use farside_api::site::{Mode, RegistrationSpec, SiteSecret, SiteSpec, SiteStatus};
use farside_api::{Object, is_dns_label};
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use crate::connection::Hub;
use crate::output::print;

/// Creates a Site, or returns the one that exists with the same spec.
pub(super) async fn ensure_site(hub: &Hub, site: &str, spec: SiteSpec) -> Result<Object> {
    let name = hub.object_ref(farside_api::kinds::SITE, site);
    ensure!(is_dns_label(site), "a site's name has lower-case letters, digits and inner dashes");
    if let Some(found) = hub.cluster.get(&name).await? {
        let is_same = json!(found.spec::<SiteSpec>()?) == json!(spec);
        ensure!(is_same, "{name} exists with other settings; choose another name, or delete it");
        return Ok(found);
    }
    hub.create(&name, json!({"spec": spec})).await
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
    let name = SiteSecret::Import.object_ref(&site.object_ref());
    let is_free = hub.cluster.get(&name).await?.is_none_or(|found| found.is_owned_by(&site));
    ensure!(is_free, "{name} belongs to something else; delete it, or name the site otherwise");
    let mut secret = Secret { metadata: name.metadata(), ..Default::default() };
    secret.metadata.owner_references = Some(vec![site.owner_reference()]);
    secret.string_data = Some([("value".into(), kubeconfig.to_string())].into());
    hub.cluster.apply("farside-cli", &secret).await?;
    print(&format!("{} is imported", site.object_ref()))
}

pub(super) async fn approve(hub: &Hub, site: &str, node: &str) -> Result<()> {
    let nodes = hub.nodes(&hub.site(site).await?).await?;
    let named = nodes.iter().filter(|found| {
        !found.spec.revoked && (found.object.name() == node || found.spec.facts.hostname == node)
    });
    let show = hub.command(format_args!("site show {site}"));
    match named.collect::<Vec<_>>()[..] {
        [only] => {
            hub.patch_spec(&only.object.object_ref(), json!({"approved": true})).await?;
            print(&format!("{} is approved", only.object.object_ref()))
        }
        [] => bail!("{site} has no node {node:?}; {show} lists them"),
        _ => bail!("several nodes are called {node:?}; name a Registration, as {show} lists them"),
    }
}

pub(super) async fn remove_node(hub: &Hub, site: &str, node: &str, force: bool) -> Result<()> {
    let site = hub.site(site).await?;
    let members = site.status::<SiteStatus>()?.nodes;
    let nodes = hub.nodes(&site).await?;
    let name = site.object_ref();
    let key_id = farside_fleet::plan_node_removal(&name, &members, &nodes, node, force)?;
    let registration = key_id.registration(&name);
    if nodes.iter().any(|found| found.spec.key_id == key_id) {
        hub.patch_spec(&registration, json!({"revoked": true})).await?;
    } else {
        // Someone deleted its Registration, and only a revoked one takes a node out.
        let spec = RegistrationSpec {
            site: name.name.clone(),
            key_id,
            registered_at: jiff::Timestamp::now(),
            facts: Default::default(),
            approved: false,
            revoked: true,
        };
        let body = json!({"metadata": {"ownerReferences": [site.owner_reference()]}, "spec": spec});
        hub.create(&registration, body).await?;
    }
    print(&format!(
        "{node} is revoked. Power it off and wipe it, as it still holds the site's own certificates"
    ))
}
