//! Installing the CRDs, and taking over other people's.

use std::sync::Arc;

use anyhow::{Context, Result};
use farside_api::{
    MANAGED_BY, Object, ObjectRef, farside_crds, flux_crds, gnmic, nephio_crds, product_crds,
};
use farside_cluster::lease::{HubState, hub_state};
use farside_cluster::{Cluster, Observer, ensure_crds, update_crd};
use farside_nf::conversion::{self, Adoption, is_settled};

use super::PATIENCE;
use crate::output::print;

pub(super) async fn adopt(cluster: &Arc<Cluster>) -> Result<()> {
    if let Adoption::Begun { objects } = conversion::adopt(cluster).await? {
        print(&format!(
            "Adopted {}, with {objects} objects",
            ObjectRef::of_manifest(&nephio_crds()[0])
        ))?;
    }
    for crd in gnmic::crds() {
        if cluster.get(&ObjectRef::of_manifest(&crd)).await?.is_some() {
            update_crd(cluster, crd).await?;
        }
    }
    Ok(())
}

/// Gives whether NFDeployment's is ours.
pub async fn ensure(cluster: &Arc<Cluster>) -> Result<bool> {
    let mut crds = nephio_crds();
    let found = cluster.get(&ObjectRef::of_manifest(&crds[0])).await?;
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
    let (name, observer) = (ObjectRef::of_manifest(&nephio_crds()[0]), Observer::default());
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
            is_settled(crd) && crd.at("/spec/conversion/webhook/clientConfig/caBundle").is_some()
        };
        while !observer.get(cluster, &name).await?.is_some_and(|crd| is_served(&crd)) {
            observer.changed().await;
        }
        anyhow::Ok(())
    };
    let settled = tokio::time::timeout(PATIENCE.0, settle).await;
    settled.context("the hub has not converted the objects; its log says why, and the API server must reach its --webhook-address")??;
    print("The CRDs are installed, and the hub converts between NFDeployment's versions")
}
