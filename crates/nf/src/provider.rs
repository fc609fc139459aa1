//! Farside's own local controller: it turns an NFDeployment and its NFConfigs into a Deployment, and
//! reports as kstatus asks.

use std::collections::BTreeMap;
use std::sync::Arc;

use farside_api::nephio::{NfConfigSpec, NfDeploymentSpec, NfDeploymentStatus, NfState};
use farside_api::{Condition, Object, ObjectRef, Truth, kinds, sha256_hex};
use farside_cluster::health::Status;
use farside_cluster::{
    ClusterError, Clusters, Live, Next, Objects, Observer, Reconciler, Subject, drop_nulls,
    run_controller,
};
use farside_diagnose::{HealthRules, State, examine};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::conversion::{Version, convert};
use crate::report::set_conditions;

const PROVIDER: &str = "workload.farside.dev";
const MANAGER: &str = "farside-operator";
/// This provider's own condition, which stays at the site.
const SERVING: &str = "Serving";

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
    deadline_seconds: Option<u32>,
    /// How long a pod gets to stop.
    grace_seconds: Option<u32>,
}

/// Runs every local NFDeployment whose provider is ours, until dropped.
pub async fn provide(clusters: Arc<Clusters>) {
    let own = clusters.hub().clone();
    run_controller(own, kinds::NF_DEPLOYMENT, move || Provider {
        clusters: clusters.clone(),
        applied: None,
    })
    .await;
}

struct Provider {
    clusters: Arc<Clusters>,
    /// The manifest last applied, and the Deployment that it gave.
    applied: Option<(Value, Object)>,
}

enum Halt {
    Short(NfState, String),
    Cluster(ClusterError),
}

impl From<ClusterError> for Halt {
    fn from(error: ClusterError) -> Self {
        match error {
            ClusterError::Refused { code: 400 | 422, message } => {
                Self::Short(NfState::Stalled, message)
            }
            other => Self::Cluster(other),
        }
    }
}

impl Reconciler for Provider {
    async fn pass(
        &mut self,
        subject: &mut Subject,
        observer: &Observer,
    ) -> Result<Next, ClusterError> {
        let (function, clusters) = (subject.object().clone(), self.clusters.clone());
        let is_ours = |spec: &NfDeploymentSpec| {
            spec.provider.as_deref() == Some(PROVIDER) && !spec.is_delivered_by_flux()
        };
        let Some(spec) = function.spec().ok().filter(is_ours).filter(|_| !function.is_deleting())
        else {
            return Ok(Next::OnChange);
        };
        let (site, now) = (Live::hub(&clusters, observer), Timestamp::now());
        let earlier: NfDeploymentStatus = function.status().unwrap_or_default();
        let mut status = NfDeploymentStatus {
            observed_generation: function.generation(),
            conditions: earlier.conditions,
            ..Default::default()
        };
        let (state, message) = match self.deploy(&site, &function, &spec).await {
            Err(Halt::Cluster(error)) => return Err(error),
            Err(Halt::Short(state, message)) => (state, message),
            Ok(()) => (NfState::Ready, String::new()),
        };
        let running =
            self.deployment(&site, &function).await?.filter(|found| found.is_owned_by(&function));
        let (state, message) = match &running {
            Some(running) if state == NfState::Ready => {
                let finding = examine(&site, running, &HealthRules::default(), now).await;
                let state = match finding.state {
                    State::Health(Status::Current) => NfState::Ready,
                    State::Health(Status::Failed) => NfState::Failed,
                    _ => NfState::Deploying,
                };
                (state, finding.summary())
            }
            None if state == NfState::Ready => {
                (NfState::Deploying, "its Deployment is being made".into())
            }
            _ => (state, message),
        };
        set_conditions(&mut status, state, &message, now);
        let kstatus = status.conditions.iter().filter(|condition| condition.type_ != SERVING);
        status.local_nf_deployment_status = Some(kstatus.cloned().map(Into::into).collect());
        let pods =
            running.and_then(|running| running.integer("/status/readyReplicas")).unwrap_or(0);
        let (truth, reason) =
            if pods > 0 { (Truth::True, "PodsServe") } else { (Truth::False, "NoPodServes") };
        status.conditions.set(
            Condition::new(SERVING, truth, reason, format!("pods that serve: {pods}")),
            function.generation(),
            now,
        );
        subject.write_status(&status).await?;
        Ok(Next::OnChange)
    }
}

impl Provider {
    /// From the watch, unless that is still behind our own write.
    async fn deployment(
        &self,
        site: &Live<'_>,
        function: &Object,
    ) -> Result<Option<Arc<Object>>, ClusterError> {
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
        site: &Live<'_>,
        function: &Object,
        spec: &NfDeploymentSpec,
    ) -> Result<(), Halt> {
        let mut settings = Vec::new();
        for named in spec.parameters_refs.iter().flatten() {
            let name = ObjectRef::new(
                kinds::NF_CONFIG,
                function.namespace(),
                named.name.as_deref().unwrap_or_default(),
            );
            if named.kind.as_deref() != Some("NFConfig") {
                let message = format!(
                    "spec.parametersRefs names {:?}, which is no NFConfig; {PROVIDER} reads no other kind",
                    name.name
                );
                return Err(Halt::Short(NfState::Stalled, message));
            }
            let absent = || {
                Halt::Short(NfState::Deploying, format!("waiting for {name}, which does not exist"))
            };
            settings.extend(
                site.get(&name)
                    .await?
                    .ok_or_else(absent)?
                    .spec::<NfConfigSpec>()
                    .unwrap_or_default()
                    .config_refs,
            );
        }
        let manifest =
            plan(function, settings).map_err(|why| Halt::Short(NfState::Stalled, why))?;
        let found = self.deployment(site, function).await?;
        if let Some(other) = found.as_ref().filter(|found| !found.is_owned_by(function)) {
            let message = format!(
                "{} belongs to something else; delete it, or rename the function",
                other.reference()
            );
            return Err(Halt::Short(NfState::Stalled, message));
        }
        let stands = |(applied, written): &(Value, Object)| {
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
fn plan(function: &Object, settings: Vec<Value>) -> Result<Value, String> {
    let is_workload =
        |item: &Value| item["apiVersion"] == "farside.dev/v1alpha1" && item["kind"] == "Workload";
    let (workloads, others): (Vec<_>, Vec<_>) = settings.into_iter().partition(is_workload);
    let [workload] = &workloads[..] else {
        return Err(format!(
            "its NFConfigs hold {} objects of kind Workload in farside.dev/v1alpha1; give one",
            workloads.len()
        ));
    };
    let workload = Workload::deserialize(&workload["spec"])
        .map_err(|error| format!("its Workload: {error}"))?;
    let parameters =
        json!({"spec": convert(json!(function), Version::V1alpha1)?["spec"], "configRefs": others});
    // A name may be longer than a label's value.
    let labels = json!({"farside.dev/function": sha256_hex(function.name().as_bytes())[..16]});
    let file = json!({"path": "parameters.json", "fieldRef": {"fieldPath": "metadata.annotations['farside.dev/parameters']"}});
    let container = json!({
        "name": "function",
        "image": workload.image,
        "command": workload.command,
        "env": workload.env.iter().map(|(name, value)| json!({"name": name, "value": value})).collect::<Vec<_>>(),
        "readinessProbe": workload.port.map(|port| json!({"tcpSocket": {"port": port}, "periodSeconds": 2})),
        "volumeMounts": [{"name": "parameters", "mountPath": "/etc/nf"}],
    });
    let mut manifest = ObjectRef::new(kinds::DEPLOYMENT, function.namespace(), function.name()).manifest(json!({
        "metadata": {"ownerReferences": function.as_owner()},
        "spec": {
            "replicas": workload.replicas.unwrap_or(1),
            "progressDeadlineSeconds": workload.deadline_seconds,
            "selector": {"matchLabels": labels},
            "template": {
                "metadata": {"labels": labels, "annotations": {"farside.dev/parameters": parameters.to_string()}},
                "spec": {
                    "automountServiceAccountToken": false,
                    "terminationGracePeriodSeconds": workload.grace_seconds,
                    "containers": [container],
                    "volumes": [{"name": "parameters", "downwardAPI": {"items": [file]}}],
                },
            },
        },
    }));
    drop_nulls(&mut manifest);
    Ok(manifest)
}
