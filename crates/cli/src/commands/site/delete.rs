//! `farside site delete`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use farside_api::app::OWNER;
use farside_api::app_set::SET;
use farside_api::flux::{Access, KUSTOMIZATION_NAME, KUSTOMIZATION_NAMESPACE};
use farside_api::site::SiteSecret;
use farside_api::{Object, ObjectRef, kinds};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::connection::{Hub, list_if_installed};
use crate::output::{print, printable};

farside_api::views! {
    struct AppSetSpecView { selector: LabelSelector }
}

/// What a person manages `delivery` through, and how to uninstall it from the site for good.
/// Deleting the HelmRelease of an App or a Kustomization would only install it again.
async fn owner(hub: &Hub, site: &Object, delivery: &Object) -> Result<(ObjectRef, String)> {
    let namespace = site.namespace();
    let site_name = site.name();
    let app = hub.get(kinds::APP, delivery.label(OWNER).unwrap_or("-")).await?;
    let set = app.as_ref().and_then(|app| app.label(SET));
    let set = hub.get(kinds::APP_SET, set.unwrap_or("-")).await?;
    let manager = delivery.label(KUSTOMIZATION_NAMESPACE).zip(delivery.label(KUSTOMIZATION_NAME));
    Ok(match (set, app, manager) {
        (Some(set), ..) => {
            let labels = set.spec_view::<AppSetSpecView>().selector.match_labels;
            let how = match labels.unwrap_or_default().keys().find(|key| site.label(key).is_some())
            {
                Some(key) => format!(
                    "`kubectl -n {namespace} label site {site_name} {key}-`, which other AppSets may go by too"
                ),
                None => format!("have its selector leave {site_name} out"),
            };
            (set.object_ref(), how)
        }
        (_, Some(app), _) => {
            (app.object_ref(), format!("`farside -n {namespace} app remove {}`", app.name()))
        }
        (.., Some((namespace, name))) => (
            delivery.object_ref(),
            format!("take it out of the source of Kustomization/{namespace}/{name}"),
        ),
        _ => (delivery.object_ref(), "delete it".into()),
    })
}

pub(super) async fn run(hub: &Hub, site: &str, orphan: bool) -> Result<()> {
    let site = hub.site(site).await?;
    let name = site.object_ref();
    let kubeconfig = SiteSecret::Kubeconfig.object_ref(&name).name;
    let mut owners = BTreeMap::new();
    let mut is_delivering = false;
    for kind in [kinds::KUSTOMIZATION, kinds::HELM_RELEASE] {
        for delivery in list_if_installed(&hub.cluster, &kind, &name.namespace).await? {
            let config = Access::from_object(&delivery).kube_config;
            if config.and_then(|c| c.secret_ref).is_some_and(|secret| secret.name == kubeconfig) {
                is_delivering |= !delivery.is_suspended();
                owners.extend([owner(hub, &site, &delivery).await?]);
            }
        }
    }
    let advice: String = owners.iter().map(|(owner, how)| format!("\n  {owner}: {how}")).collect();
    ensure!(
        orphan || !is_delivering,
        "the hub still delivers to {}. To leave all that running there, give --orphan. To uninstall it first, and wait until it is gone:{}",
        name.name,
        printable(&advice)
    );
    hub.cluster.delete(&name).await?;
    let left: String = owners
        .keys()
        .map(|owner| format!("\nLeft running there: what {owner} delivered"))
        .collect();
    print(&format!("{name} is deleted; its cluster runs on without the hub{left}"))
}
