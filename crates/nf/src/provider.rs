//! Farside's own local controller: it turns an NFDeployment and its NFConfigs into a Deployment, and
//! reports as kstatus asks.

use std::collections::BTreeMap;
use std::sync::Arc;

use farside_api::nephio::{NfConfigSpec, NfDeploymentSpec, NfDeploymentStatus, NfReason, NfState};
use farside_api::{Condition, Error, Kind, Object, ObjectRef, kinds, permanent, sha256_hex};
use farside_cluster::health::Status;
use farside_cluster::{
    ClusterError, ClusterReader, Clusters, ObjectHandle, ObjectReader, Observer, Reconciler,
    Requeue, Result, run_controller,
};
use farside_diagnose::{HealthRules, State, assess_object};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec, DeploymentStatus};
use k8s_openapi::api::core::v1::{
    Container, DownwardAPIVolumeFile, DownwardAPIVolumeSource, EnvVar, ObjectFieldSelector,
    PodSpec, PodTemplateSpec, Probe, TCPSocketAction, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::conversion::{Version, convert};
use crate::report::set_conditions;

const PROVIDER: &str = "workload.farside.dev";
const MANAGER: &str = "farside-operator";
/// This provider's own condition, which stays at the site.
const SERVING: &str = "Serving";
const WORKLOAD: Kind = Kind::from_static("farside.dev/v1alpha1", "Workload");

/// The spec of the `Workload` among an NFConfig's configRefs.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Workload {
    image: String,
    command: Option<Vec<String>>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    replicas: Option<u16>,
    /// A pod is ready once it listens here.
    port: Option<u16>,
    /// How long a rollout may stand still before it has failed.
    deadline_seconds: Option<i32>,
    /// How long a pod gets to stop.
    grace_seconds: Option<u32>,
}

/// Runs every local NFDeployment whose provider is ours, until dropped.
pub async fn run_provider(clusters: Arc<Clusters>) {
    let cluster = clusters.hub().clone();
    let new = move || ProviderReconciler { clusters: clusters.clone(), applied: None };
    run_controller(cluster, kinds::NF_DEPLOYMENT, new).await;
}

struct ProviderReconciler {
    clusters: Arc<Clusters>,
    /// The manifest last applied, and the Deployment that it gave.
    applied: Option<(Deployment, Object)>,
}

/// Why the Deployment is not as the function asks.
enum NotDeployed {
    Waiting(String),
    Invalid(Error),
    Cluster(ClusterError),
}

impl From<ClusterError> for NotDeployed {
    fn from(error: ClusterError) -> Self {
        let general = Error::from(error.clone());
        if general.is_permanent() { Self::Invalid(general) } else { Self::Cluster(error) }
    }
}

impl Reconciler for ProviderReconciler {
    async fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue> {
        let function = handle.object().clone();
        let clusters = self.clusters.clone();
        let is_ours = |spec: &NfDeploymentSpec| {
            spec.provider.as_deref() == Some(PROVIDER) && !spec.is_delivered_by_flux()
        };
        let spec = function.spec().ok().filter(|spec| is_ours(spec) && !function.is_deleting());
        let Some(spec) = spec else { return Ok(Requeue::OnChange) };
        let site = ClusterReader::hub(&clusters, observer);
        let now = Timestamp::now();
        let previous: NfDeploymentStatus = function.status().unwrap_or_default();
        let mut status = NfDeploymentStatus {
            observed_generation: function.generation(),
            conditions: previous.conditions,
            ..Default::default()
        };
        let not_deployed = match self.deploy(&site, &function, &spec).await {
            Err(NotDeployed::Cluster(error)) => return Err(error),
            Err(NotDeployed::Waiting(message)) => Some((NfState::Deploying, message)),
            Err(NotDeployed::Invalid(error)) => Some((NfState::Stalled, error.to_string())),
            Ok(()) => None,
        };
        let running =
            self.deployment(&site, &function).await?.filter(|found| found.is_owned_by(&function));
        let (state, message) = match (not_deployed, &running) {
            (Some(not_deployed), _) => not_deployed,
            (None, None) => (NfState::Deploying, "its Deployment is being made".into()),
            (None, Some(running)) => {
                let finding = assess_object(&site, running, &HealthRules::default(), now).await;
                let state = match finding.state {
                    State::Health(Status::Current) => NfState::Ready,
                    State::Health(Status::Failed) => NfState::Failed,
                    _ => NfState::Deploying,
                };
                (state, finding.summary())
            }
        };
        set_conditions(&mut status, state, &message, now);
        let kstatus = status.conditions.iter().filter(|condition| condition.type_ != SERVING);
        status.local_nf_deployment_status = Some(kstatus.cloned().map(Into::into).collect());
        let observed = running.map(|running| running.status_view::<DeploymentStatus>());
        let pods = observed.and_then(|observed| observed.ready_replicas).unwrap_or(0);
        let reason = if pods > 0 { NfReason::PodsServe } else { NfReason::NoPodServes };
        let serving =
            Condition::new(SERVING, (pods > 0).into(), reason, format!("pods that serve: {pods}"));
        status.conditions.set(serving, function.generation(), now);
        handle.write_status(&status).await?;
        Ok(Requeue::OnChange)
    }
}

impl ProviderReconciler {
    /// From the watch, unless that is still behind our own write.
    async fn deployment(
        &self,
        site: &ClusterReader<'_>,
        function: &Object,
    ) -> Result<Option<Arc<Object>>> {
        let name = ObjectRef::new(kinds::DEPLOYMENT, function.namespace(), function.name());
        let watched = site.get(&name).await?;
        let is_behind = |written: &Object| {
            watched.as_ref().is_none_or(|seen| {
                seen.uid() != written.uid() || seen.generation() < written.generation()
            })
        };
        match &self.applied {
            Some((_, written)) if is_behind(written) => {
                Ok(site.cluster().get(&name).await?.map(Into::into))
            }
            _ => Ok(watched),
        }
    }

    async fn deploy(
        &mut self,
        site: &ClusterReader<'_>,
        function: &Object,
        spec: &NfDeploymentSpec,
    ) -> Result<(), NotDeployed> {
        let mut settings = Vec::new();
        for named in spec.parameters_refs.iter().flatten() {
            let name = named.name.as_deref().unwrap_or_default();
            if named.kind.as_deref() != Some("NFConfig") {
                return Err(NotDeployed::Invalid(permanent!(
                    "spec.parametersRefs names {name:?}, which is no NFConfig; {PROVIDER} reads no other kind"
                )));
            }
            let name = ObjectRef::new(kinds::NF_CONFIG, function.namespace(), name);
            let absent =
                || NotDeployed::Waiting(format!("waiting for {name}, which does not exist"));
            let config = site.get(&name).await?.ok_or_else(absent)?;
            settings.extend(config.spec_view::<NfConfigSpec>().config_refs);
        }
        let manifest = plan(function, settings).map_err(NotDeployed::Invalid)?;
        let found = self.deployment(site, function).await?;
        if let Some(other) = found.as_ref().filter(|found| !found.is_owned_by(function)) {
            let name = other.object_ref();
            let why =
                permanent!("{name} belongs to something else; delete it, or rename the function");
            return Err(NotDeployed::Invalid(why));
        }
        let stands = |(applied, written): &(Deployment, Object)| {
            *applied == manifest
                && found.as_ref().is_some_and(|found| found.generation() == written.generation())
        };
        if !self.applied.as_ref().is_some_and(stands) {
            let written = site.cluster().apply(MANAGER, &manifest).await?;
            self.applied = Some((manifest, written));
        }
        Ok(())
    }
}

/// The pods read all other settings, and the fields of v1alpha1, from `/etc/nf/parameters.json`.
fn plan(function: &Object, settings: Vec<Value>) -> farside_api::Result<Deployment> {
    let is_workload = |item: &Value| ObjectRef::from_manifest(item).kind == WORKLOAD;
    let (workloads, others): (Vec<_>, Vec<_>) = settings.into_iter().partition(is_workload);
    let [workload] = &workloads[..] else {
        return Err(permanent!(
            "its NFConfigs hold {} objects of kind Workload in farside.dev/v1alpha1; give one",
            workloads.len()
        ));
    };
    let workload = Workload::deserialize(&workload["spec"])
        .map_err(|error| permanent!("its Workload: {error}"))?;
    let parameters =
        json!({"spec": convert(json!(function), Version::V1alpha1)?["spec"], "configRefs": others});
    // A name may be longer than a label's value.
    let label = sha256_hex(function.name().as_bytes())[..16].to_owned();
    let labels = Some(BTreeMap::from([("farside.dev/function".into(), label)]));
    let variable = |(name, value)| EnvVar { name, value: Some(value), value_from: None };
    let probe = |port: u16| Probe {
        tcp_socket: Some(TCPSocketAction { port: IntOrString::Int(port.into()), host: None }),
        period_seconds: Some(2),
        ..Default::default()
    };
    let mount = VolumeMount {
        name: "parameters".into(),
        mount_path: "/etc/nf".into(),
        ..Default::default()
    };
    let container = Container {
        name: "function".into(),
        image: Some(workload.image),
        command: workload.command,
        env: Some(workload.env.into_iter().map(variable).collect()),
        readiness_probe: workload.port.map(probe),
        volume_mounts: Some(vec![mount]),
        ..Default::default()
    };
    let field_path = "metadata.annotations['farside.dev/parameters']".into();
    let field_ref = Some(ObjectFieldSelector { field_path, api_version: None });
    let file =
        DownwardAPIVolumeFile { path: "parameters.json".into(), field_ref, ..Default::default() };
    let downward_api =
        Some(DownwardAPIVolumeSource { items: Some(vec![file]), default_mode: None });
    let volume = Volume { name: "parameters".into(), downward_api, ..Default::default() };
    let pod = PodSpec {
        automount_service_account_token: Some(false),
        termination_grace_period_seconds: workload.grace_seconds.map(i64::from),
        containers: vec![container],
        volumes: Some(vec![volume]),
        ..Default::default()
    };
    let annotations = Some([("farside.dev/parameters".into(), parameters.to_string())].into());
    let pod_metadata = ObjectMeta { labels: labels.clone(), annotations, ..Default::default() };
    let spec = DeploymentSpec {
        replicas: Some(workload.replicas.unwrap_or(1).into()),
        progress_deadline_seconds: workload.deadline_seconds,
        selector: LabelSelector { match_labels: labels, match_expressions: None },
        template: PodTemplateSpec { metadata: Some(pod_metadata), spec: Some(pod) },
        ..Default::default()
    };
    let owner_references = Some(vec![function.owner_reference()]);
    let metadata = ObjectMeta { owner_references, ..function.object_ref().metadata() };
    Ok(Deployment { metadata, spec: Some(spec), status: None })
}
