//! Running this program in a Job, and reading its answer from the log.

use std::sync::Arc;
use std::time::Duration;

use farside_api::{Kind, Object, ObjectRef, kinds};
use farside_cluster::{Cluster, ClusterError, Observer, SYSTEM_NAMESPACE, drop_nulls};
use farside_manifest::merge_values;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::MANAGER;

pub(crate) const DISCOVERY: &str = "farside-discovery";
pub(crate) const CRD_INSTALLER: &str = "farside-crd-installer";
/// Each names a ServiceAccount, its ClusterRole and their binding.
pub const JOB_ACCOUNTS: [&str; 2] = [DISCOVERY, CRD_INSTALLER];
/// The label that says whom a Job works for.
const FOR: &str = "farside.dev/job-for";
const DEADLINE: Duration = Duration::from_secs(120);
const MAX_LOG_BYTES: usize = 4 << 20;
/// The namespace and name of each Deployment that may run this program.
const OWN: [(&str, &str); 2] =
    [(SYSTEM_NAMESPACE, "farside-operator"), ("farside-agent", "farside-agent")];

/// A Job's last line. The field gives the version of the format.
#[derive(Serialize, Deserialize)]
struct Answer<T> {
    v1: Result<T, String>,
}

/// The line that a Job ends with.
pub fn answer(outcome: Result<impl Serialize, String>) -> String {
    json!(Answer { v1: outcome }).to_string()
}

/// The Jobs of one purpose.
pub struct Jobs {
    pub(crate) cluster: Arc<Cluster>,
    namespace: String,
    purpose: String,
    /// The image, and what its pod needs to pull it.
    container: Value,
    pull_secrets: Value,
}

impl Jobs {
    /// With no `image`, they run the one that Farside has on this cluster.
    pub async fn prepare(
        cluster: Arc<Cluster>,
        image: Option<String>,
        purpose: String,
    ) -> Result<Self, String> {
        let get = async |kind, namespace, name| {
            cluster
                .get(&ObjectRef::new(kind, namespace, name))
                .await
                .map_err(|error| error.to_string())
        };
        let mut own = None;
        for (namespace, name) in OWN.into_iter().rev().filter(|_| image.is_none()) {
            own = get(kinds::DEPLOYMENT, namespace, name).await?.or(own);
        }
        let pod =
            own.as_ref().and_then(|own| own.at("/spec/template/spec")).unwrap_or(&Value::Null);
        let container = match image {
            Some(image) => json!({"image": image}),
            None if pod.is_null() => {
                return Err("no image of Farside is known on this cluster; give --image".into());
            }
            None => {
                json!({"image": pod["containers"][0]["image"], "imagePullPolicy": pod["containers"][0]["imagePullPolicy"]})
            }
        };
        let namespace = match &own {
            Some(own) => own.namespace(),
            None if get(kinds::NAMESPACE, "", SYSTEM_NAMESPACE).await?.is_some() => {
                SYSTEM_NAMESPACE
            }
            None => "kube-system",
        };
        let (namespace, pull_secrets) = (namespace.into(), pod["imagePullSecrets"].clone());
        Ok(Self { cluster, namespace, purpose, container, pull_secrets })
    }

    /// Deletes those of earlier runs, and their files.
    pub async fn clear(&self) -> Result<(), String> {
        let clear = async {
            for job in self
                .cluster
                .list(&kinds::JOB, &self.namespace, &format!("{FOR}={}", self.purpose))
                .await?
            {
                self.cluster.delete(&job.reference()).await?;
            }
            Ok(())
        };
        clear.await.map_err(|error: ClusterError| error.to_string())
    }

    /// Makes a ServiceAccount with these rights, and gives the fields of a pod that runs as it.
    pub(crate) async fn account(&self, name: &str, rules: Value) -> Result<Value, String> {
        let rbac = "rbac.authorization.k8s.io";
        let wide = |kind| ObjectRef::new(Kind::new(format!("{rbac}/v1"), kind), "", name);
        let binding = json!({
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "ServiceAccount", "namespace": self.namespace, "name": name}],
        });
        for manifest in [
            ObjectRef::new(Kind::new("v1", "ServiceAccount"), &self.namespace, name)
                .manifest(json!({})),
            wide("ClusterRole").manifest(json!({"rules": rules})),
            wide("ClusterRoleBinding").manifest(binding),
        ] {
            self.cluster.apply(MANAGER, &manifest).await.map_err(|error| error.to_string())?;
        }
        Ok(json!({"serviceAccountName": name, "automountServiceAccountToken": true}))
    }

    fn manifest(&self, task: &str, more: Value, mounts: Value) -> Value {
        let mut container = json!({
            "name": "main",
            "args": ["product", "job", task],
            "volumeMounts": mounts,
            "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
        });
        merge_values(&mut container, self.container.clone());
        let mut pod = json!({
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
            "imagePullSecrets": self.pull_secrets,
            "securityContext": {"runAsNonRoot": true, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [container],
        });
        merge_values(&mut pod, more);
        let labels = json!({FOR: self.purpose});
        let spec = json!({
            "backoffLimit": 0, "activeDeadlineSeconds": 2 * DEADLINE.as_secs(), "ttlSecondsAfterFinished": 600,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        });
        let metadata = json!({"generateName": format!("farside-{task}-"), "labels": labels});
        let mut job = ObjectRef::new(kinds::JOB, &self.namespace, "")
            .manifest(json!({"metadata": metadata, "spec": spec}));
        drop_nulls(&mut job);
        job
    }

    async fn create(&self, manifest: Value) -> Result<Object, String> {
        let object = Object::from_value(manifest).map_err(|error| error.to_string())?;
        self.cluster.create(&object).await.map_err(|error| error.to_string())
    }

    /// Runs `farside product job TASK`. Errors name no Job or pod, so that they are the same each time.
    pub(crate) async fn run<T: DeserializeOwned>(
        &self,
        task: &str,
        pod: Value,
        mounts: Value,
    ) -> Result<T, String> {
        self.outcome(&self.create(self.manifest(task, pod, mounts)).await?).await
    }

    /// The same, with `input` as the file `/input/file`.
    pub(crate) async fn run_on<T: DeserializeOwned>(
        &self,
        task: &str,
        mut pod: Value,
        input: &[u8],
    ) -> Result<T, String> {
        let data =
            json!({"file": base64::Engine::encode(&base64::prelude::BASE64_STANDARD, input)});
        let metadata = json!({"generateName": format!("farside-{task}-")});
        let file = ObjectRef::new(kinds::CONFIG_MAP, &self.namespace, "")
            .manifest(json!({"metadata": metadata, "binaryData": data}));
        let file = self.create(file).await?;
        pod["volumes"] = json!([{"name": "input", "configMap": {"name": file.name()}}]);
        let job = self
            .create(self.manifest(task, pod, json!([{"name": "input", "mountPath": "/input"}])))
            .await;
        let tied = match &job {
            Ok(job) => self
                .cluster
                .merge(&file.reference(), &json!({"metadata": {"ownerReferences": job.as_owner()}}))
                .await
                .map(drop),
            Err(_) => self.cluster.delete(&file.reference()).await,
        };
        tied.map_err(|error| error.to_string())?;
        self.outcome(&job?).await
    }

    async fn outcome<T: DeserializeOwned>(&self, job: &Object) -> Result<T, String> {
        let observer = Observer::default();
        let mut late =
            format!("its pod was not made; the namespace {} must admit it", self.namespace);
        let watch = async {
            loop {
                let pods = observer
                    .list(&self.cluster, &kinds::POD, &self.namespace, "")
                    .await
                    .unwrap_or_default();
                if let Some(pod) = pods.into_iter().find(|pod| pod.is_owned_by(job)) {
                    let trouble =
                        farside_diagnose::pod_trouble(&pod).map(|finding| finding.message);
                    let waits_for = pod.text("/status/containerStatuses/0/state/waiting/reason");
                    match trouble {
                        _ if pod.at("/status/containerStatuses/0/state/terminated").is_some() => {
                            return Ok(pod);
                        }
                        Some(why)
                            if waits_for.is_some_and(|reason| reason.contains("Image"))
                                || pod.text("/status/phase") == Some("Failed") =>
                        {
                            return Err(why);
                        }
                        trouble => {
                            late = trouble.unwrap_or_else(|| {
                                format!("its pod did not end in {}s", DEADLINE.as_secs())
                            })
                        }
                    }
                }
                observer.changed().await;
            }
        };
        let pod = tokio::time::timeout(DEADLINE, watch).await;
        let pod = pod.map_err(|_| late)??;
        let log = self.cluster.log_tail(&pod.reference(), "main", 1000, MAX_LOG_BYTES).await;
        let log = log.map_err(|error| {
            format!("cannot read its log: {}", error.to_string().replace(pod.name(), "its pod"))
        })?;
        let answer =
            log.lines().rev().find_map(|line| serde_json::from_str::<Answer<T>>(line).ok());
        let said = || log.lines().next().unwrap_or("nothing").chars().take(200).collect::<String>();
        answer.ok_or_else(|| format!("it gave no answer, and said: {}", said()))?.v1
    }
}
