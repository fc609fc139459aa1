//! `farside site delete`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use farside_api::app::OWNER;
use farside_api::app_set::SET;
use farside_api::flux::{KUSTOMIZATION_NAME, KUSTOMIZATION_NAMESPACE};
use farside_api::site::SiteSecret;
use farside_api::{Object, ObjectRef, kinds};

use crate::connection::Hub;
use crate::output::{print, printable};

/// What a person manages `delivery` through, and how to uninstall it from the site for good.
/// Deleting the HelmRelease of an App or a Kustomization would only install it again.
async fn owner(hub: &Hub, site: &Object, delivery: &Object) -> Result<(ObjectRef, String)> {
    let named = |kind, name| ObjectRef::new(kind, site.namespace(), name);
    let (namespace, site_name) = (site.namespace(), site.name());
    let app = hub.cluster.get(&named(kinds::APP, delivery.label(OWNER).unwrap_or("-"))).await?;
    let set = hub
        .cluster
        .get(&named(kinds::APP_SET, app.as_ref().and_then(|app| app.label(SET)).unwrap_or("-")))
        .await?;
    let manager = delivery.label(KUSTOMIZATION_NAMESPACE).zip(delivery.label(KUSTOMIZATION_NAME));
    Ok(match (set, app, manager) {
        (Some(set), ..) => {
            let labels = set.body["spec"]["selector"]["matchLabels"].as_object();
            let how = match labels
                .and_then(|labels| labels.keys().find(|key| site.label(key).is_some()))
            {
                Some(key) => format!(
                    "`kubectl -n {namespace} label site {site_name} {key}-`, which other AppSets may go by too"
                ),
                None => format!("have its selector leave {site_name} out"),
            };
            (set.reference(), how)
        }
        (_, Some(app), _) => {
            (app.reference(), format!("`farside -n {namespace} app remove {}`", app.name()))
        }
        (.., Some((namespace, name))) => (
            delivery.reference(),
            format!("take it out of the source of Kustomization/{namespace}/{name}"),
        ),
        _ => (delivery.reference(), "delete it".into()),
    })
}

pub(super) async fn run(hub: &Hub, site: &str, orphan: bool) -> Result<()> {
    let site = hub.site(site).await?;
    let name = site.reference();
    let kubeconfig = SiteSecret::Kubeconfig.of(&name).name;
    let (mut owners, mut is_delivering) = (BTreeMap::new(), false);
    for kind in [kinds::KUSTOMIZATION, kinds::HELM_RELEASE] {
        let all = match hub.cluster.list(&kind, &name.namespace, "").await {
            Err(error) if error.is_not_found() => Vec::new(),
            listed => listed?,
        };
        for delivery in all
            .iter()
            .filter(|found| found.text("/spec/kubeConfig/secretRef/name") == Some(&kubeconfig))
        {
            is_delivering |= !delivery.is_suspended();
            owners.extend([owner(hub, &site, delivery).await?]);
        }
    }
    let ways: String = owners.iter().map(|(owner, how)| format!("\n  {owner}: {how}")).collect();
    ensure!(
        orphan || !is_delivering,
        "the hub still delivers to {}. To leave all that running there, give --orphan. To uninstall it first, and wait until it is gone:{}",
        name.name,
        printable(&ways)
    );
    hub.cluster.delete(&name).await?;
    let left: String = owners
        .keys()
        .map(|owner| format!("\nLeft running there: what {owner} delivered"))
        .collect();
    print(&format!("{name} is deleted; its cluster runs on without the hub{left}"))
}
