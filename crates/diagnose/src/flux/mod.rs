//! The one module that knows Flux's conditions. `observe` gathers a snapshot of a HelmRelease or
//! a Kustomization, `rules` decides its state, and this file follows dependencies.

mod attempt;
mod observe;
mod rules;
#[cfg(test)]
mod tests;
mod view;

use std::collections::BTreeSet;

use farside_api::flux::Access;
use farside_api::nephio::NfState;
use farside_api::{ConditionStatus, Kind, Object, ObjectRef, READY, STALLED, kinds};
use farside_cluster::{ObjectReader, Result};
use futures::future::BoxFuture;
use jiff::Timestamp;
use serde::Deserialize;

pub use self::attempt::{Attempt, attempt};
use crate::{Finding, State};

const MAX_DEPENDENCIES_FOLLOWED: usize = 64;

/// The state that the function had before, as far as it bears on one of its objects.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PreviousState {
    pub state: NfState,
    /// False if another object was named as the cause.
    pub was_cause: bool,
}

#[derive(Debug)]
pub struct FluxHealth {
    pub state: NfState,
    pub finding: Finding,
    /// The Secret through which the object reaches its cluster.
    pub kubeconfig: Option<String>,
    pub namespaces: BTreeSet<String>,
    /// Flux is reconciling it with nothing new to apply, so its conditions are no news.
    pub is_routine: bool,
    /// Its workloads, unless its site cannot be seen.
    pub workloads: Option<Vec<WorkloadRef>>,
    /// Its source has a change that it has not fetched yet.
    pub awaits_source: bool,
    /// The local NFDeployments that it delivers, unless its site cannot be seen. They do not count
    /// in `state`.
    pub locals: Option<Vec<crate::LocalFunction>>,
}

/// Enough to find a workload and its pods again once its Flux object is gone.
#[derive(Debug, Clone, PartialEq, serde::Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadRef {
    pub access: Access,
    api_version: String,
    kind: String,
    namespace: String,
    name: String,
    pub pods: Option<farside_api::LabelSelector>,
}

impl WorkloadRef {
    fn new(workload: &Object, access: &Access) -> Self {
        Self {
            access: access.clone(),
            api_version: workload.api_version.clone(),
            kind: workload.kind.clone(),
            namespace: workload.namespace().into(),
            name: workload.name().into(),
            pods: crate::workload::pod_selector(workload),
        }
    }

    pub fn workload(&self) -> ObjectRef {
        ObjectRef::new(Kind::new(&self.api_version, &self.kind), &self.namespace, &self.name)
    }
}

pub fn is_flux_workload(kind: &Kind) -> bool {
    kind.is(&kinds::HELM_RELEASE) || kind.is(&kinds::KUSTOMIZATION)
}

pub fn is_flux_source(kind: &Kind) -> bool {
    kind.group() == kinds::GIT_REPOSITORY.group()
}

/// The state of a HelmRelease or a Kustomization. Fails only if the hub cannot be read.
pub async fn assess_flux_object(
    hub: &impl ObjectReader,
    object: &Object,
    previous: Option<PreviousState>,
    now: Timestamp,
) -> Result<FluxHealth> {
    follow(hub, object, previous, now, &mut BTreeSet::new()).await
}

fn follow<'a>(
    hub: &'a impl ObjectReader,
    object: &'a Object,
    previous: Option<PreviousState>,
    now: Timestamp,
    seen: &'a mut BTreeSet<ObjectRef>,
) -> BoxFuture<'a, Result<FluxHealth>> {
    Box::pin(async move {
        let name = object.object_ref();
        seen.insert(name.clone());
        let snapshot = observe::snapshot(hub, object, now).await?;
        let rules::Decision { state, mut finding, is_routine, awaits_dependency } =
            rules::decide(&snapshot, previous);
        let mut unready = Vec::new();
        for dependency in snapshot.view.spec.depends_on.iter().filter(|_| awaits_dependency) {
            let dependency = dependency.resolve(&name);
            if hub.may_refer(&name, &dependency)
                && !seen.contains(&dependency)
                && seen.len() < MAX_DEPENDENCIES_FOLLOWED
                && let Some(found) = hub.get(&dependency).await?
            {
                let health = follow(hub, &found, None, now, seen).await?;
                unready.extend((health.state != NfState::Ready).then_some(health.finding));
            }
        }
        finding.causes.splice(..0, unready);
        let is_seen = matches!(snapshot.site, observe::SiteView::Seen(_));
        let kube_config = Access::from_object(object).kube_config;
        let source_state = snapshot.source.as_deref().map(|source| source_finding(source).state);
        Ok(FluxHealth {
            state,
            finding,
            kubeconfig: kube_config.and_then(|config| Some(config.secret_ref?.name)),
            namespaces: snapshot.namespaces(),
            is_routine,
            awaits_source: source_state == Some(State::Delivery(NfState::Deploying)),
            workloads: is_seen.then_some(snapshot.workloads),
            locals: is_seen.then_some(snapshot.locals),
        })
    })
}

/// The state of a GitRepository or another source.
pub fn source_finding(source: &Object) -> Finding {
    let conditions = source.conditions();
    let current =
        |type_| conditions.get(type_).filter(|c| c.is_for_generation(source.generation()));
    let ready = current(READY).filter(|ready| ready.status != ConditionStatus::Unknown);
    let (state, message) = match (current(STALLED).filter(|c| c.is_true()), ready) {
        (Some(stalled), _) => (NfState::Stalled, &*stalled.message),
        (_, Some(ready)) if ready.is_true() => (NfState::Ready, &*ready.message),
        (_, Some(ready)) => (NfState::Failed, &*ready.message),
        // A registry of charts is not fetched, so Flux gives it no status.
        _ if source.spec_view::<view::Spec>().type_ == "oci" => {
            (NfState::Ready, "a registry of charts")
        }
        _ if source.is_suspended() => (NfState::NotReady, "suspended; clear spec.suspend to fetch"),
        _ => (NfState::Deploying, "not fetched yet"),
    };
    Finding::new(source.object_ref(), State::Delivery(state), message)
}
