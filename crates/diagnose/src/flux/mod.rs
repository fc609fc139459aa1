//! The one module that knows Flux's conditions. `observe` gathers a snapshot of a HelmRelease or
//! a Kustomization, `rules` judges it, and this file follows dependencies.

mod attempt;
mod observe;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use farside_api::flux::Dependency;
use farside_api::nephio::NfState;
use farside_api::{Kind, Object, ObjectRef, READY, STALLED, Truth, kinds};
use farside_cluster::{ClusterError, Objects};
use futures::future::BoxFuture;
use jiff::Timestamp;
use serde::Deserialize;

pub use self::attempt::{Attempt, attempt};
use crate::{Finding, State};

const MAX_DEPENDENCIES_FOLLOWED: usize = 64;

/// The state that the function had before, as far as it bears on one of its objects.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Earlier {
    pub state: NfState,
    /// False if another object was named as the cause.
    pub blamed: bool,
}

#[derive(Debug)]
pub struct Verdict {
    pub state: NfState,
    pub finding: Finding,
    /// The Secret through which the object reaches its cluster.
    pub kubeconfig: Option<String>,
    pub namespaces: BTreeSet<String>,
    /// Flux is making a pass with nothing new to apply, so its conditions are no news.
    pub is_routine: bool,
    /// Its workloads, unless its site cannot be seen.
    pub footprints: Option<Vec<Footprint>>,
    /// Its source has a change that it has not fetched yet.
    pub awaits_source: bool,
    /// The local NFDeployments that it delivers, unless its site cannot be seen. They do not count
    /// in `state`.
    pub locals: Option<Vec<crate::LocalFunction>>,
}

/// Enough to find a workload and its pods again once its Flux object is gone.
#[derive(Debug, Clone, PartialEq, serde::Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Footprint {
    pub access: farside_api::flux::Access,
    api_version: String,
    kind: String,
    namespace: String,
    name: String,
    pub pods: Option<farside_api::LabelSelector>,
}

impl Footprint {
    fn of(workload: &Object, access: &farside_api::flux::Access) -> Self {
        Self {
            access: access.clone(),
            api_version: workload.api_version.clone(),
            kind: workload.kind.clone(),
            namespace: workload.namespace().into(),
            name: workload.name().into(),
            pods: workload
                .at("/spec/selector")
                .filter(|_| crate::is_workload(&workload.type_of()))
                .and_then(|selector| Deserialize::deserialize(selector).ok()),
        }
    }

    pub fn workload(&self) -> ObjectRef {
        ObjectRef::new(Kind::new(&self.api_version, &self.kind), &self.namespace, &self.name)
    }
}

pub fn is_flux_member(kind: &Kind) -> bool {
    kind.is(&kinds::HELM_RELEASE) || kind.is(&kinds::KUSTOMIZATION)
}

pub fn is_flux_source(kind: &Kind) -> bool {
    kind.group() == kinds::GIT_REPOSITORY.group()
}

/// Judges a HelmRelease or a Kustomization. Fails only if the hub cannot be read.
pub async fn judge(
    hub: &impl Objects,
    object: &Object,
    earlier: Option<Earlier>,
    now: Timestamp,
) -> Result<Verdict, ClusterError> {
    follow(hub, object, earlier, now, &mut BTreeSet::new()).await
}

fn follow<'a>(
    hub: &'a impl Objects,
    object: &'a Object,
    earlier: Option<Earlier>,
    now: Timestamp,
    seen: &'a mut BTreeSet<ObjectRef>,
) -> BoxFuture<'a, Result<Verdict, ClusterError>> {
    Box::pin(async move {
        let name = object.reference();
        seen.insert(name.clone());
        let snapshot = observe::snapshot(hub, object, now).await?;
        let ruling = rules::rule(&snapshot, earlier);
        let mut finding = Finding::new(name.clone(), State::Delivery(ruling.state), ruling.message);
        finding.causes = ruling.causes;

        let dependencies =
            object.items("/spec/dependsOn").iter().filter(|_| ruling.awaits_dependency);
        for dependency in dependencies.filter_map(|item| Dependency::deserialize(item).ok()) {
            let dependency = dependency.of(&name);
            if hub.may_refer(&name, &dependency)
                && !seen.contains(&dependency)
                && seen.len() < MAX_DEPENDENCIES_FOLLOWED
                && let Some(found) = hub.get(&dependency).await?
            {
                let verdict = follow(hub, &found, None, now, seen).await?;
                finding.causes.extend((verdict.state != NfState::Ready).then_some(verdict.finding));
            }
        }
        let is_seen = matches!(snapshot.site, observe::Site::Seen(_));
        Ok(Verdict {
            state: ruling.state,
            finding,
            kubeconfig: object.text("/spec/kubeConfig/secretRef/name").map(String::from),
            namespaces: observe::namespaces(object),
            is_routine: ruling.is_routine,
            awaits_source: (snapshot.source.as_deref()).is_some_and(|source| {
                source_finding(source).state == State::Delivery(NfState::Deploying)
            }),
            footprints: is_seen.then_some(snapshot.delivered.footprints),
            locals: is_seen.then_some(snapshot.delivered.locals),
        })
    })
}

/// The state of a GitRepository or another source.
pub fn source_finding(source: &Object) -> Finding {
    let conditions = source.conditions();
    let current = |type_| conditions.get(type_).filter(|c| c.describes(source.generation()));
    let (state, message) = match (current(STALLED).filter(|c| c.is_true()), current(READY)) {
        (Some(stalled), _) => (NfState::Stalled, &*stalled.message),
        (_, Some(ready)) if ready.status == Truth::True => (NfState::Ready, &*ready.message),
        (_, Some(ready)) if ready.status == Truth::False => (NfState::Failed, &*ready.message),
        // A registry of charts is not fetched, so Flux gives it no status.
        _ if source.text("/spec/type") == Some("oci") => (NfState::Ready, "a registry of charts"),
        _ if source.is_suspended() => (NfState::NotReady, "suspended; clear spec.suspend to fetch"),
        _ => (NfState::Deploying, "not fetched yet"),
    };
    Finding::new(source.reference(), State::Delivery(state), message)
}
