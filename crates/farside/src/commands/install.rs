//! `farside install`: the CRDs, and their conversion webhook.

use std::time::Duration;

use anyhow::{Context, Result};
use farside_api::{
    MANAGED_BY, ObjectRef, farside_crds, flux_crds, gnmic, nephio_crds, product_crds,
};
use farside_cluster::lease::{HubState, hub_state};
use farside_cluster::{Observer, ensure_crds, update_crd};
use farside_nf::conversion::{Adoption, adopt, is_settled};

use crate::connection::Connection;
use crate::output::print;

const PATIENCE: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Args {
    /// Take over the CRDs that Nephio and gNMIc's operator installed, keeping their objects
    #[arg(long)]
    adopt_crds: bool,
}

pub async fn run(args: Args, connection: &Connection) -> Result<()> {
    let (cluster, observer) = (connection.open().await?.cluster, Observer::default());
    let adoption = if args.adopt_crds { adopt(&cluster).await? } else { Adoption::NotNeeded };
    let mut crds = nephio_crds();
    let name = ObjectRef::of_manifest(&crds[0]);
    let found = cluster.get(&name).await?;
    let is_ours = found.as_ref().map(|found| found.label(MANAGED_BY) == Some("farside"));
    // Once it is ours, only whoever serves its webhook knows what it should say.
    if is_ours == Some(true) {
        crds.remove(0);
    }
    for crd in gnmic::crds().into_iter().filter(|_| args.adopt_crds) {
        if cluster.get(&ObjectRef::of_manifest(&crd)).await?.is_some() {
            update_crd(&cluster, crd).await?;
        }
    }
    crds.extend([farside_crds(), product_crds(), gnmic::crds()].concat());
    if !farside_delivery::flux_is_deployed(&observer, &cluster).await? {
        crds.extend(flux_crds());
    }
    ensure_crds(&cluster, crds).await?;
    if let Adoption::Begun { objects } = adoption {
        print(&format!("Adopted {name}, with {objects} objects"))?;
    }
    if is_ours == Some(false) {
        return print(&format!(
            "The CRDs are installed. {name} is someone else's, and was left alone"
        ));
    }
    if hub_state(&cluster, jiff::Timestamp::now()).await? != HubState::Running {
        return print(
            "The CRDs are installed. NFDeployment has both its versions once `farside hub` or `farside operator` runs",
        );
    }
    let settle = async {
        let is_served = |crd: &farside_api::Object| {
            is_settled(crd) && crd.at("/spec/conversion/webhook/clientConfig/caBundle").is_some()
        };
        while !observer.get(&cluster, &name).await?.is_some_and(|crd| is_served(&crd)) {
            observer.changed().await;
        }
        anyhow::Ok(())
    };
    let settled = tokio::time::timeout(PATIENCE, settle).await;
    settled.context("the hub has not converted the objects; its log says why, and the API server must reach its --webhook-address")??;
    print("The CRDs are installed, and the hub converts between NFDeployment's versions")
}
