//! Whether a cluster can take Farside, and the health of what is installed there. It changes nothing.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use farside_api::product::Outcome::{self, Fail, Pass, Skip, Warn};
use farside_api::{Kind, MANAGED_BY, ObjectRef, kinds, nephio_crds};
use farside_cluster::health::Status;
use farside_cluster::lease::{HubState, LeaderRole, leader_state};
use farside_cluster::{
    Cluster, ClusterError, ClusterReader, Clusters, Observer, SYSTEM_NAMESPACE, TrustedNamespaces,
};
use farside_link::HubInfo;
use jiff::Timestamp;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SubjectAccessReviewStatus,
};
use k8s_openapi::api::core::v1::PersistentVolumeClaimStatus;
use serde::Serialize;
use serde_json::json;

use crate::{HealthRules, State, assess_object};

const OLDEST_KUBERNETES: u32 = 32;

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub outcome: Outcome,
    pub message: String,
}

impl Check {
    /// An error says what to fix, and counts as `severity`.
    pub fn new(name: &'static str, severity: Outcome, result: Result<String>) -> Self {
        match result {
            Ok(message) => Self { name, outcome: Pass, message },
            Err(error) => Self { name, outcome: severity, message: format!("{error:#}") },
        }
    }
}

/// The Deployment in which the chart runs a role.
pub fn role_deployment(role: LeaderRole) -> ObjectRef {
    ObjectRef::new(kinds::DEPLOYMENT, SYSTEM_NAMESPACE, &format!("farside-{role}"))
}

pub async fn check_cluster(cluster: &Arc<Cluster>) -> Vec<Check> {
    let mut checks = vec![Check::new("cluster", Fail, version(cluster).await)];
    if checks[0].outcome != Pass {
        return checks;
    }
    checks.push(Check::new("rights", Warn, permissions(cluster).await));
    checks.push(Check::new("crds", Fail, crd_ownership(cluster).await));
    checks.push(Check::new("storage", Warn, storage(cluster).await));
    let mut running = Vec::new();
    for (name, role) in [("hub", LeaderRole::Hub), ("operator", LeaderRole::Operator)] {
        let health = role_health(cluster, role).await.transpose();
        running.extend(matches!(health, Some(Ok(_))).then_some(role));
        let message = format!("none runs here; `farside install {role}` starts one");
        let absent = Check { name, outcome: Skip, message };
        checks.push(health.map_or(absent, |health| Check::new(name, Fail, health)));
    }
    if running.contains(&LeaderRole::Hub) {
        checks.push(Check::new("proxy", Warn, proxy(cluster).await));
    }
    if !running.is_empty() {
        checks.push(Check::new("conversion", Warn, conversion_webhook(cluster).await));
    }
    checks
}

async fn version(cluster: &Cluster) -> Result<String> {
    let version = cluster.send(cluster.client().apiserver_version()).await?.git_version;
    let is_recent = farside_api::upgrade::minor(&version) >= Some(OLDEST_KUBERNETES);
    ensure!(is_recent, "Kubernetes {version} is older than 1.{OLDEST_KUBERNETES}; upgrade it");
    Ok(format!("Kubernetes {version} answers"))
}

async fn permissions(cluster: &Cluster) -> Result<String> {
    let any = || Some("*".into());
    let all =
        ResourceAttributes { group: any(), resource: any(), verb: any(), ..Default::default() };
    let mut review = SelfSubjectAccessReview::default();
    review.spec.resource_attributes = Some(all);
    let status = cluster.create(&review).await?.status::<SubjectAccessReviewStatus>();
    let is_allowed = status.is_ok_and(|status| status.allowed);
    ensure!(is_allowed, "you are no administrator here; install, backup and restore need one");
    Ok("you are an administrator".into())
}

async fn crd_ownership(cluster: &Cluster) -> Result<String> {
    let name = ObjectRef::from_manifest(&nephio_crds()[0]);
    let Some(crd) = cluster.get(&name).await? else { return Ok("none is in the way".into()) };
    let is_ours = crd.label(MANAGED_BY) == Some("farside");
    ensure!(is_ours, "{name} is someone else's; `farside install --adopt-crds` takes it over");
    Ok("they are Farside's".into())
}

async fn storage(cluster: &Cluster) -> Result<String> {
    let name = ObjectRef { kind: kinds::VOLUME_CLAIM, ..role_deployment(LeaderRole::Hub) };
    if let Some(claim) = cluster.get(&name).await? {
        let status: PersistentVolumeClaimStatus = claim.status().unwrap_or_default();
        let is_bound = status.phase.as_deref() == Some("Bound");
        ensure!(
            is_bound,
            "{name} has no volume; add a StorageClass or a PersistentVolume that fits it"
        );
        return Ok("the hub's store has a volume".into());
    }
    let classes = cluster.list(&Kind::new("storage.k8s.io/v1", "StorageClass"), "", "").await?;
    let default = classes.iter().find(|class| {
        class.annotation("storageclass.kubernetes.io/is-default-class") == Some("true")
    });
    let default = default.context("there is no default StorageClass; to run a hub as a pod here, give --set store.storageClass=NAME")?;
    Ok(format!("the default StorageClass is {}", default.name()))
}

/// `None` if it is not meant to run.
async fn role_health(cluster: &Arc<Cluster>, role: LeaderRole) -> Result<Option<String>> {
    if let Some(deployment) = cluster.get(&role_deployment(role)).await? {
        let clusters = Clusters::new(cluster.clone(), TrustedNamespaces::Everyone);
        let observer = Observer::default();
        let reader = ClusterReader::hub(&clusters, &observer);
        let rules = HealthRules::default();
        let finding = assess_object(&reader, &deployment, &rules, Timestamp::now()).await;
        ensure!(finding.state == State::Health(Status::Current), "{}", finding.summary());
    }
    let is_expected = role == LeaderRole::Hub && cluster.get(&HubInfo::name()).await?.is_some();
    match leader_state(cluster, role, Timestamp::now()).await? {
        HubState::Running => Ok(Some("it holds its Lease".into())),
        state if is_expected => bail!("it is {state}; start it, or check this machine's clock"),
        _ => Ok(None),
    }
}

async fn proxy(cluster: &Cluster) -> Result<String> {
    let info = HubInfo::read(cluster).await?;
    // Any answer will do.
    match info.proxy(cluster)?.readiness().await {
        Err(error @ ClusterError::Unreachable { .. }) => bail!(
            "{error}; give the hub a proxy address that you can reach, or run `kubectl -n farside-system port-forward service/farside-hub 7444` and set FARSIDE_PROXY_ADDRESS=127.0.0.1:7444"
        ),
        _ => Ok(format!("it answers at {}; nodes dial {}", info.proxy_address, info.sites_address)),
    }
}

async fn conversion_webhook(cluster: &Cluster) -> Result<String> {
    // A dry run stores nothing, and makes the API server call the webhook.
    let name = ObjectRef::new(kinds::NF_DEPLOYMENT_V1ALPHA1, SYSTEM_NAMESPACE, "farside-doctor");
    let manifest = name.manifest(json!({"spec": {"provider": "none"}}));
    let dry_run = cluster.apply_dry_run("farside", &manifest).await;
    dry_run
        .context("NFDeployment v1alpha1 cannot be used; let the API server reach the webhook")?;
    Ok("the API server reaches the webhook".into())
}
