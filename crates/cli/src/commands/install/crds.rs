//! Installing the CRDs, and taking over other people's.

use std::sync::Arc;

use anyhow::{Context, Result};
use farside_api::{
    Kind, MANAGED_BY, Object, ObjectRef, farside_crds, flux_crds, gnmic, nephio_crds, product_crds,
};
use farside_cluster::lease::{HubState, hub_state};
use farside_cluster::{Cluster, Observer, ensure_crds, update_crd};
use farside_nf::conversion::{self, Adoption, is_settled};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinitionSpec;
use serde::Deserialize;
use serde_json::Value;

use super::WAIT_TIMEOUT;
use crate::output::print;

pub(super) async fn adopt(cluster: &Arc<Cluster>) -> Result<()> {
    if let Adoption::Begun { objects } = conversion::adopt(cluster).await? {
        let name = ObjectRef::from_manifest(&nephio_crds()[0]);
        print(&format!("Adopted {name}, with {objects} objects"))?;
    }
    for crd in gnmic::crds() {
        if cluster.get(&ObjectRef::from_manifest(&crd)).await?.is_some() {
            update_crd(cluster, crd).await?;
        }
    }
    Ok(())
}

/// Returns whether NFDeployment's is ours.
pub async fn ensure(cluster: &Arc<Cluster>) -> Result<bool> {
    let mut crds = nephio_crds();
    let found = cluster.get(&ObjectRef::from_manifest(&crds[0])).await?;
    let is_ours = found.as_ref().map(|found| found.label(MANAGED_BY) == Some("farside"));
    // Once it is ours, only whoever serves its webhook knows what it should say.
    if is_ours == Some(true) {
        crds.remove(0);
    }
    crds.extend([farside_crds(), product_crds(), gnmic::crds()].concat());
    if !farside_delivery::flux_is_deployed(&Observer::default(), cluster).await? {
        crds.extend(flux_crds());
    }
    ensure_crds(cluster, crds).await?;
    Ok(is_ours != Some(false))
}

pub(super) async fn install(cluster: &Arc<Cluster>) -> Result<()> {
    let name = ObjectRef::from_manifest(&nephio_crds()[0]);
    let observer = Observer::default();
    if !ensure(cluster).await? {
        return print(&format!(
            "The CRDs are installed. {name} is someone else's, and was left alone"
        ));
    }
    if hub_state(cluster, jiff::Timestamp::now()).await? != HubState::Running {
        return print(
            "The CRDs are installed. NFDeployment has both its versions once `farside hub` or `farside operator` runs",
        );
    }
    let settle = async {
        let is_served = |crd: &Object| {
            let spec = crd.spec::<CustomResourceDefinitionSpec>().ok();
            let ca_bundle =
                spec.and_then(|spec| spec.conversion?.webhook?.client_config?.ca_bundle);
            is_settled(crd) && ca_bundle.is_some()
        };
        while !observer.get(cluster, &name).await?.is_some_and(|crd| is_served(&crd)) {
            observer.changed().await;
        }
        anyhow::Ok(())
    };
    let settled = tokio::time::timeout(WAIT_TIMEOUT.0, settle).await;
    settled.context("the hub has not converted the objects; its log says why, and the API server must reach its --webhook-address")??;
    print("The CRDs are installed, and the hub converts between NFDeployment's versions")
}

/// Each CRD's kind, in the version that is stored, which needs no webhook.
pub(crate) fn stored_kinds(crds: &[Value]) -> Vec<Kind> {
    let kind = |crd: &Value| {
        let spec = CustomResourceDefinitionSpec::deserialize(crd.get("spec")?).ok()?;
        let version = spec.versions.iter().find(|version| version.storage)?;
        Some(Kind::new(format!("{}/{}", spec.group, version.name), &spec.names.kind))
    };
    crds.iter().filter_map(kind).collect()
}
