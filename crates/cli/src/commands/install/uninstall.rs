//! `farside uninstall`. Objects, workloads, CRDs, keys and the store all stay.

use anyhow::{Context, Result, ensure};
use farside_api::{
    Kind, ObjectRef, farside_crds, flux_crds, gnmic, kinds, nephio_crds, product_crds,
};
use farside_cluster::lease::{HubState, LeaderRole, leader_state};
use farside_cluster::{Cluster, Observer, SYSTEM_NAMESPACE};
use serde_json::{Value, json};

use super::crds::stored_kinds;
use super::{
    Role, WAIT_TIMEOUT, in_system_namespace, previous_values, prune, rbac, role_deployment,
    values_config_map,
};
use crate::connection::{ClusterArgs, list_if_installed};
use crate::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// What to stop
    role: Role,
}

/// Returns from how many objects it took a finalizer that starts with one of `prefixes`.
async fn remove_finalizers(cluster: &Cluster, crds: &[Value], prefixes: &[&str]) -> Result<usize> {
    let mut count = 0;
    let is_ours = |finalizer: &String| prefixes.iter().any(|start| finalizer.starts_with(start));
    for kind in stored_kinds(crds) {
        for object in list_if_installed(cluster, &kind, "").await? {
            let finalizers = object.metadata.finalizers.as_deref().unwrap_or_default();
            if finalizers.iter().any(is_ours) {
                let kept = Vec::from_iter(finalizers.iter().filter(|one| !is_ours(one)));
                let patch = json!({"metadata": {"resourceVersion": object.metadata.resource_version, "finalizers": kept}});
                let patched = cluster.merge_patch(&object.object_ref(), &patch).await;
                patched.with_context(|| format!("{}; run this again", object.object_ref()))?;
                count += 1;
            }
        }
    }
    Ok(count)
}

pub async fn run(args: Args, connection: &ClusterArgs) -> Result<()> {
    let cluster = connection.open().await?.cluster;
    let role = LeaderRole::from(args.role);
    let observer = Observer::default();
    previous_values(&cluster, role).await?;
    cluster.delete(&role_deployment(role)).await?;
    let is_running = async |role| {
        anyhow::Ok(leader_state(&cluster, role, jiff::Timestamp::now()).await? == HubState::Running)
    };
    let name = role_deployment(role).name;
    let stop = async {
        let pods = async || observer.list(&cluster, &kinds::POD, SYSTEM_NAMESPACE, "").await;
        while pods().await?.iter().any(|pod| pod.label("app.kubernetes.io/name") == Some(&name)) {
            observer.changed().await;
        }
        anyhow::Ok(())
    };
    tokio::time::timeout(WAIT_TIMEOUT.0, stop)
        .await
        .context("its pod has not stopped; see to its node, and run this again")??;
    ensure!(
        !is_running(role).await?,
        "a {role} still holds its Lease; stop that process, and run this again"
    );

    let (crds, prefixes) = match role {
        LeaderRole::Hub => ([farside_crds(), nephio_crds()], &["farside.dev/"][..]),
        LeaderRole::Operator => {
            ([product_crds(), gnmic::crds()], &["farside.dev/", "operator.gnmic.dev/"][..])
        }
    };
    let mut count = remove_finalizers(&cluster, &crds.concat(), prefixes).await?;
    let has_engine = (role == LeaderRole::Operator && is_running(LeaderRole::Hub).await?)
        || farside_delivery::flux_is_deployed(&observer, &cluster).await?;
    if !has_engine {
        count += remove_finalizers(&cluster, &flux_crds(), &[farside_api::flux::FINALIZER]).await?;
    }
    if role == LeaderRole::Hub {
        // An operator beside it then takes over conversion and the engine.
        cluster.delete(&farside_link::HubInfo::name()).await?;
    } else {
        for name in farside_products::JOB_ACCOUNTS {
            for kind in ["ClusterRoleBinding", "ClusterRole"] {
                cluster.delete(&ObjectRef::new(rbac(kind), "", name)).await?;
            }
            cluster.delete(&in_system_namespace(Kind::new("v1", "ServiceAccount"), name)).await?;
        }
    }
    prune(&cluster, role, &[]).await?;
    cluster.delete(&values_config_map(role)).await?;
    print(&format!(
        "The {role} is gone, and its finalizers are off {count} objects. Those objects, their workloads, the CRDs, and the keys and volume in {SYSTEM_NAMESPACE} stay"
    ))
}
