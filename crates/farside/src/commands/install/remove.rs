//! `farside uninstall`. Objects, workloads, CRDs, keys and the store all stay.

use anyhow::{Context, Result, ensure};
use farside_api::{
    Kind, ObjectRef, farside_crds, flux_crds, gnmic, kinds, nephio_crds, product_crds,
};
use farside_cluster::lease::{HubState, Seat, seat_state};
use farside_cluster::{Cluster, Observer, SYSTEM_NAMESPACE};
use serde_json::{Value, json};

use super::{PATIENCE, Role, deployment, earlier_values, own, prune, rbac, record};
use crate::connection::Connection;
use crate::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// What to stop
    role: Role,
}

/// In the version that is stored, which needs no webhook.
pub fn kinds_of(crds: &[Value]) -> Vec<Kind> {
    let kind = |spec: &Value| {
        let version = spec["versions"].as_array()?.iter().find(|own| own["storage"] == true)?;
        Some(Kind::new(
            format!("{}/{}", spec["group"].as_str()?, version["name"].as_str()?),
            spec["names"]["kind"].as_str()?,
        ))
    };
    crds.iter().filter_map(|crd| kind(&crd["spec"])).collect()
}

/// Gives from how many objects it took a finalizer that starts with one of `ours`.
async fn release(cluster: &Cluster, crds: &[Value], ours: &[&str]) -> Result<usize> {
    let (mut count, is_ours) = (0, |own: &String| ours.iter().any(|start| own.starts_with(start)));
    for kind in kinds_of(crds) {
        let all = match cluster.list(&kind, "", "").await {
            Err(error) if error.is_not_found() => continue,
            listed => listed?,
        };
        for object in all {
            let held = object.metadata.finalizers.as_deref().unwrap_or_default();
            if held.iter().any(is_ours) {
                let kept: Vec<_> = held.iter().filter(|own| !is_ours(own)).collect();
                let patch = json!({"metadata": {"resourceVersion": object.metadata.resource_version, "finalizers": kept}});
                cluster
                    .merge(&object.reference(), &patch)
                    .await
                    .with_context(|| format!("{}; run this again", object.reference()))?;
                count += 1;
            }
        }
    }
    Ok(count)
}

pub async fn run(args: Args, connection: &Connection) -> Result<()> {
    let (cluster, role, observer) =
        (connection.open().await?.cluster, Seat::from(args.role), Observer::default());
    earlier_values(&cluster, role).await?;
    cluster.delete(&deployment(role)).await?;
    let is_running = async |seat| {
        anyhow::Ok(seat_state(&cluster, seat, jiff::Timestamp::now()).await? == HubState::Running)
    };
    let name = deployment(role).name;
    let stop = async {
        let pods = async || observer.list(&cluster, &kinds::POD, SYSTEM_NAMESPACE, "").await;
        while pods().await?.iter().any(|pod| pod.label("app.kubernetes.io/name") == Some(&name)) {
            observer.changed().await;
        }
        anyhow::Ok(())
    };
    tokio::time::timeout(PATIENCE.0, stop)
        .await
        .context("its pod has not stopped; see to its node, and run this again")??;
    ensure!(
        !is_running(role).await?,
        "a {role} still holds its Lease; stop that process, and run this again"
    );

    let (mut count, other) = match role {
        Seat::Hub => (
            release(&cluster, &[farside_crds(), nephio_crds()].concat(), &["farside.dev/"]).await?,
            Seat::Operator,
        ),
        Seat::Operator => (
            release(
                &cluster,
                &[product_crds(), gnmic::crds()].concat(),
                &["farside.dev/", "operator.gnmic.dev/"],
            )
            .await?,
            Seat::Hub,
        ),
    };
    let has_engine = (other == Seat::Hub && is_running(other).await?)
        || farside_delivery::flux_is_deployed(&observer, &cluster).await?;
    if !has_engine {
        count += release(&cluster, &flux_crds(), &[farside_api::flux::FINALIZER]).await?;
    }
    if role == Seat::Hub {
        // An operator beside it then takes over conversion and the engine.
        cluster.delete(&farside_link::HubInfo::name()).await?;
    }
    if role == Seat::Operator {
        for name in farside_products::JOB_ACCOUNTS {
            for kind in ["ClusterRoleBinding", "ClusterRole"] {
                cluster.delete(&ObjectRef::new(rbac(kind), "", name)).await?;
            }
            cluster.delete(&own(Kind::new("v1", "ServiceAccount"), name)).await?;
        }
    }
    prune(&cluster, role, &[]).await?;
    cluster.delete(&record(role)).await?;
    print(&format!(
        "The {role} is gone, and its finalizers are off {count} objects. Those objects, their workloads, the CRDs, and the keys and volume in {SYSTEM_NAMESPACE} stay"
    ))
}
