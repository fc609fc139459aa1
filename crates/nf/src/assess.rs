//! Finds a function's objects and has each judged.

use std::sync::Arc;

use farside_api::nephio::{NfDeploymentSpec, NfDeploymentStatus, NfState, kubeconfig_secret_name};
use farside_api::{Object, ObjectRef, READY, kinds};
use farside_cluster::{ClusterError, Objects};
use farside_diagnose::{Earlier, Finding, State, Verdict, judge};
use jiff::Timestamp;

use crate::report::{self, Survey};

pub struct Assessment {
    pub status: NfDeploymentStatus,
    /// The function, with each of its objects as a cause, the worst first.
    pub finding: Finding,
    /// The sources that its objects read.
    pub sources: Vec<ObjectRef>,
    pub(crate) footprints: Vec<farside_diagnose::Footprint>,
    /// `footprints` is all there is: it has objects, none is going, and their sites are in view.
    pub(crate) sees_all: bool,
    /// It is being deleted, and nothing of it remains.
    pub(crate) is_gone: bool,
}

pub(crate) struct Member {
    pub object: Arc<Object>,
    pub verdict: Verdict,
    /// The WorkloadCluster that it delivers to.
    pub cluster: Option<String>,
}

/// `None` for a function whose status is its provider's to write.
pub async fn assess(
    hub: &impl Objects,
    function: &Object,
    now: Timestamp,
) -> Result<Option<Assessment>, ClusterError> {
    let earlier: NfDeploymentStatus = function.status().unwrap_or_default();
    let survey = match function.spec::<NfDeploymentSpec>() {
        // A verdict of ours must not outlive the selector that it came from.
        Ok(spec) if !spec.is_delivered_by_flux() && earlier.nfo_nf_deployment_status.is_none() => {
            return Ok(None);
        }
        Ok(spec) => match spec.selector.as_ref().and_then(|selector| selector.unknown_part()) {
            Some(part) => Survey::Invalid(format!(
                "spec.selector.{part} is not part of a selector; use matchLabels or matchExpressions"
            )),
            None => survey(hub, function, &spec, &earlier, now).await?,
        },
        Err(error) => Survey::Invalid(error.to_string()),
    };
    let mut remains = None;
    if function.is_deleting() {
        let members: Vec<_> = survey.members().iter().map(|member| &*member.object).collect();
        remains = crate::termination::remains(hub, function, &members).await;
    }
    Ok(Some(report::report(function, &survey, remains, &earlier, now)))
}

async fn survey(
    hub: &impl Objects,
    function: &Object,
    spec: &NfDeploymentSpec,
    earlier: &NfDeploymentStatus,
    now: Timestamp,
) -> Result<Survey, ClusterError> {
    let namespace = function.namespace();
    let mut selected = Vec::new();
    for kind in [kinds::HELM_RELEASE, kinds::KUSTOMIZATION] {
        selected
            .extend(hub.list(&kind, namespace, "").await?.into_iter().filter(|o| spec.selects(o)));
    }
    selected.sort_by_key(|object| object.reference());

    let said = earlier.conditions.get(READY).map_or("", |ready| &ready.message);
    let blamed =
        selected.iter().find(|object| said.starts_with(&format!("{}:", object.reference())));
    let mut members = Vec::new();
    for object in &selected {
        let blamed = blamed.is_none_or(|blamed| Arc::ptr_eq(blamed, object));
        let earlier = earlier.nfo_nf_deployment_status.map(|state| Earlier { state, blamed });
        let verdict = judge(hub, object, earlier, now).await?;
        let cluster = cluster_of(hub, namespace, verdict.kubeconfig.as_deref()).await?;
        members.push(Member { object: object.clone(), verdict, cluster });
    }
    let named =
        spec.named_members().into_iter().map(|(kind, name)| ObjectRef::new(kind, namespace, name));
    let is_found = |name: &ObjectRef| {
        selected.iter().any(|o| o.name() == name.name && o.type_of().is(&name.kind))
    };
    let missing = named.filter(|name| !is_found(name)).map(|name| {
        let message = "it does not exist; create it, or take it out of spec.parametersRefs";
        Finding::new(name, State::Delivery(NfState::Unknown), message)
    });
    Ok(Survey::Found { members, missing: missing.collect() })
}

async fn cluster_of(
    hub: &impl Objects,
    namespace: &str,
    secret: Option<&str>,
) -> Result<Option<String>, ClusterError> {
    let Some(secret) = secret else { return Ok(None) };
    if let Some(name) = secret.strip_suffix(&kubeconfig_secret_name(""))
        && hub.get(&ObjectRef::new(kinds::WORKLOAD_CLUSTER, namespace, name)).await?.is_some()
    {
        return Ok(Some(name.into()));
    }
    let clusters = hub.list(&kinds::WORKLOAD_CLUSTER, namespace, "").await?;
    let fits = |name: &str| kubeconfig_secret_name(name) == secret;
    let found = clusters.iter().find(|cluster| cluster.text("/spec/clusterName").is_some_and(fits));
    Ok(found.map(|cluster| cluster.name().into()))
}
