//! Runs this program in a Job, and reads its result from the pod's log.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use farside_api::{Error, Object, ObjectRef, Result, kinds, permanent, transient};
use farside_cluster::{Cluster, Observer, SYSTEM_NAMESPACE};
use k8s_openapi::ByteString;
use k8s_openapi::api::apps::v1::DeploymentSpec;
use k8s_openapi::api::batch::v1::{Job, JobSpec};
use k8s_openapi::api::core::v1::{self as core, Container, PodSpec, Volume, VolumeMount};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, RoleRef, Subject};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::MANAGER;

pub(crate) const DISCOVERY_ACCOUNT: &str = "farside-discovery";
pub(crate) const CRD_INSTALLER_ACCOUNT: &str = "farside-crd-installer";
/// Each names a ServiceAccount, its ClusterRole and their binding.
pub const JOB_ACCOUNTS: [&str; 2] = [DISCOVERY_ACCOUNT, CRD_INSTALLER_ACCOUNT];
const PURPOSE_LABEL: &str = "farside.dev/job-for";
const TIMEOUT_SECONDS: u32 = 120;
const MAX_LOG_BYTES: usize = 4 << 20;
/// The namespace and name of each Deployment that may run this program. The last one found is used.
const DEPLOYMENTS: [(&str, &str); 2] =
    [("farside-agent", "farside-agent"), (SYSTEM_NAMESPACE, "farside-operator")];

/// The last line of a Job's log. The field's name gives the version of the format.
#[derive(Serialize, Deserialize)]
struct ResultLine<T> {
    v1: Result<T, String>,
}

/// The line that a Job prints last.
pub fn answer(result: Result<impl Serialize>) -> String {
    json!(ResultLine { v1: result.map_err(|error| error.to_string()) }).to_string()
}

pub(crate) fn policy_rule(group: &str, resources: &[&str], verbs: &[&str]) -> PolicyRule {
    PolicyRule {
        api_groups: Some(vec![group.into()]),
        resources: Some(resources.iter().map(ToString::to_string).collect()),
        verbs: verbs.iter().map(ToString::to_string).collect(),
        ..Default::default()
    }
}

/// Runs the Jobs of one purpose, such as one instance's discovery.
pub struct Jobs {
    pub(crate) cluster: Arc<Cluster>,
    namespace: String,
    purpose: String,
    image: Option<String>,
    image_pull_policy: Option<String>,
    image_pull_secrets: Option<Vec<core::LocalObjectReference>>,
}

impl Jobs {
    /// With no `image`, Jobs run the one that Farside has on this cluster.
    pub async fn prepare(
        cluster: Arc<Cluster>,
        image: Option<String>,
        purpose: String,
    ) -> Result<Self> {
        let get = async |kind, space, name| cluster.get(&ObjectRef::new(kind, space, name)).await;
        let mut deployment = None;
        for (namespace, name) in DEPLOYMENTS.into_iter().filter(|_| image.is_none()) {
            deployment = get(kinds::DEPLOYMENT, namespace, name).await?.or(deployment);
        }
        let spec = deployment.as_ref().and_then(|found| found.spec::<DeploymentSpec>().ok());
        let pod = spec.and_then(|spec| spec.template.spec);
        if image.is_none() && pod.is_none() {
            return Err(permanent!("no image of Farside is known on this cluster; give --image"));
        }
        let PodSpec { containers, image_pull_secrets, .. } = pod.unwrap_or_default();
        let container = containers.into_iter().next().unwrap_or_default();
        let namespace = match deployment {
            Some(deployment) => deployment.namespace().into(),
            None if get(kinds::NAMESPACE, "", SYSTEM_NAMESPACE).await?.is_some() => {
                SYSTEM_NAMESPACE.into()
            }
            None => "kube-system".into(),
        };
        let image = image.or(container.image);
        let image_pull_policy = container.image_pull_policy;
        Ok(Self { cluster, namespace, purpose, image, image_pull_policy, image_pull_secrets })
    }

    /// Deletes the Jobs of earlier runs, and with them their input.
    pub async fn clear(&self) -> Result<()> {
        let selector = format!("{PURPOSE_LABEL}={}", self.purpose);
        for job in self.cluster.list(&kinds::JOB, &self.namespace, &selector).await? {
            self.cluster.delete(&job.object_ref()).await?;
        }
        Ok(())
    }

    /// Applies a ServiceAccount with these rules, and returns a pod spec that runs as it.
    pub(crate) async fn apply_rbac(&self, name: &str, rules: Vec<PolicyRule>) -> Result<PodSpec> {
        let namespace = Some(self.namespace.clone());
        let metadata = ObjectMeta { name: Some(name.into()), ..Default::default() };
        let account = core::ServiceAccount {
            metadata: ObjectMeta { namespace: namespace.clone(), ..metadata.clone() },
            ..Default::default()
        };
        let role =
            ClusterRole { metadata: metadata.clone(), rules: Some(rules), aggregation_rule: None };
        let api_group = "rbac.authorization.k8s.io".into();
        let role_ref = RoleRef { api_group, kind: "ClusterRole".into(), name: name.into() };
        let kind = "ServiceAccount".into();
        let subject = Subject { api_group: None, kind, namespace, name: name.into() };
        let binding = ClusterRoleBinding { metadata, role_ref, subjects: Some(vec![subject]) };
        self.cluster.apply(MANAGER, &account).await?;
        self.cluster.apply(MANAGER, &role).await?;
        self.cluster.apply(MANAGER, &binding).await?;
        Ok(PodSpec { service_account_name: Some(name.into()), ..Default::default() })
    }

    fn metadata(&self, task: &str) -> ObjectMeta {
        let generate_name = Some(format!("farside-{task}-"));
        ObjectMeta { generate_name, namespace: Some(self.namespace.clone()), ..Default::default() }
    }

    /// It runs `farside product job TASK`.
    pub(crate) fn job(&self, task: &str, pod: PodSpec, mounts: Option<Vec<VolumeMount>>) -> Job {
        let capabilities = core::Capabilities { add: None, drop: Some(vec!["ALL".into()]) };
        let container = Container {
            name: "main".into(),
            image: self.image.clone(),
            image_pull_policy: self.image_pull_policy.clone(),
            args: Some(["product", "job", task].map(String::from).into()),
            volume_mounts: mounts,
            security_context: Some(core::SecurityContext {
                allow_privilege_escalation: Some(false),
                read_only_root_filesystem: Some(true),
                capabilities: Some(capabilities),
                ..Default::default()
            }),
            ..Default::default()
        };
        let seccomp = core::SeccompProfile { type_: "RuntimeDefault".into(), ..Default::default() };
        let pod = PodSpec {
            restart_policy: Some("Never".into()),
            termination_grace_period_seconds: Some(1),
            automount_service_account_token: Some(pod.service_account_name.is_some()),
            image_pull_secrets: self.image_pull_secrets.clone(),
            security_context: Some(core::PodSecurityContext {
                run_as_non_root: Some(true),
                run_as_user: Some(65532),
                seccomp_profile: Some(seccomp),
                ..Default::default()
            }),
            containers: vec![container],
            ..pod
        };
        let labels = Some(BTreeMap::from([(PURPOSE_LABEL.into(), self.purpose.clone())]));
        let pod_metadata = ObjectMeta { labels: labels.clone(), ..Default::default() };
        let spec = Some(JobSpec {
            backoff_limit: Some(0),
            active_deadline_seconds: Some((2 * TIMEOUT_SECONDS).into()),
            ttl_seconds_after_finished: Some(600),
            template: core::PodTemplateSpec { metadata: Some(pod_metadata), spec: Some(pod) },
            ..Default::default()
        });
        Job { metadata: ObjectMeta { labels, ..self.metadata(task) }, spec, status: None }
    }

    /// Errors name no Job or pod, so that they are the same each time.
    pub(crate) async fn run<T: DeserializeOwned>(&self, job: Job) -> Result<T> {
        self.read_result(&self.cluster.create(&job).await?).await
    }

    /// Like `run`, with `input` as the file `/input/file`.
    pub(crate) async fn run_with_input<T: DeserializeOwned>(
        &self,
        task: &str,
        mut pod: PodSpec,
        input: Vec<u8>,
    ) -> Result<T> {
        let binary_data = Some([("file".into(), ByteString(input))].into());
        let input =
            core::ConfigMap { metadata: self.metadata(task), binary_data, ..Default::default() };
        let input = self.cluster.create(&input).await?.object_ref();
        let config_map =
            Some(core::ConfigMapVolumeSource { name: input.name.clone(), ..Default::default() });
        pod.volumes = Some(vec![Volume { name: "input".into(), config_map, ..Default::default() }]);
        let mount =
            VolumeMount { name: "input".into(), mount_path: "/input".into(), ..Default::default() };
        let job = self.cluster.create(&self.job(task, pod, Some(vec![mount]))).await;
        if let Ok(job) = &job {
            let patch = json!({"metadata": {"ownerReferences": [job.owner_reference()]}});
            self.cluster.merge_patch(&input, &patch).await?;
        } else {
            self.cluster.delete(&input).await?;
        }
        self.read_result(&job?).await
    }

    /// The Job's pod, once its container has terminated.
    async fn wait_for_pod(&self, job: &Object) -> Result<Arc<Object>> {
        let observer = Observer::default();
        let mut timeout_cause =
            format!("its pod was not made; the namespace {} must admit it", self.namespace);
        let watch = async {
            loop {
                let pods = observer.list(&self.cluster, &kinds::POD, &self.namespace, "").await;
                if let Some(pod) = pods.into_iter().flatten().find(|pod| pod.is_owned_by(job)) {
                    let status: core::PodStatus = pod.status().unwrap_or_default();
                    let container = status.container_statuses.into_iter().flatten().next();
                    let state = container.and_then(|status| status.state).unwrap_or_default();
                    let waiting_reason = state.waiting.and_then(|waiting| waiting.reason);
                    let has_failed = status.phase.as_deref() == Some("Failed")
                        || waiting_reason.is_some_and(|reason| reason.contains("Image"));
                    timeout_cause = match farside_diagnose::pod_failure(&pod) {
                        _ if state.terminated.is_some() => return Ok(pod),
                        Some(finding) if has_failed => {
                            return Err(Error::transient(finding.message));
                        }
                        Some(finding) => finding.message,
                        None => format!("its pod did not end in {TIMEOUT_SECONDS}s"),
                    };
                }
                observer.changed().await;
            }
        };
        let pod = tokio::time::timeout(Duration::from_secs(TIMEOUT_SECONDS.into()), watch).await;
        pod.map_err(|_| Error::Transient(timeout_cause))?
    }

    async fn read_result<T: DeserializeOwned>(&self, job: &Object) -> Result<T> {
        let pod = self.wait_for_pod(job).await?;
        let log = self.cluster.log_tail(&pod.object_ref(), "main", 1000, MAX_LOG_BYTES).await;
        let log = log.map_err(|error| {
            transient!("cannot read its log: {}", error.to_string().replace(pod.name(), "its pod"))
        })?;
        let line = log.lines().rev().find_map(|line| serde_json::from_str(line).ok());
        let start: String = log.lines().next().unwrap_or("nothing").chars().take(200).collect();
        let line: ResultLine<T> = line.ok_or(transient!("it gave no answer, and said: {start}"))?;
        line.v1.map_err(Error::Transient)
    }
}
