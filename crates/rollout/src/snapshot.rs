//! All that one Rollout's decisions depend on.

use std::collections::BTreeSet;
use std::sync::Arc;

use farside_api::app_set::{AppSetSpec, Renderer, Revision};
use farside_api::release::ReleaseSpec;
use farside_api::rollout::{Budget, DecodedRollout, RolloutSpec, Track};
use farside_api::{Error, LabelSelector, Object, ObjectRef, Result, kinds, permanent};
use farside_cluster::{Cluster, ClusterError, Observer};

use crate::views::AppSetView;

/// The objects of one namespace.
pub struct Snapshot {
    pub sites: Vec<Arc<Object>>,
    pub apps: Vec<Arc<Object>>,
    pub functions: Vec<Arc<Object>>,
    /// Oldest first.
    pub rollouts: Vec<DecodedRollout>,
    /// Those in the AppSets' specs, which may be newer than any Rollout.
    pub budgets: Vec<Budget>,
    pub selector: LabelSelector,
    pub payload: Payload,
}

/// What a Rollout delivers.
pub enum Payload {
    /// Every Release on the hub.
    Releases(Vec<(String, ReleaseSpec)>),
    Revision {
        renderer: Box<Renderer>,
        removal_limit: u32,
    },
    /// The new values are recorded on the Apps or the Sites themselves.
    Values,
}

impl Snapshot {
    /// The inner error says why the spec cannot be acted on.
    pub async fn read(
        hub: &Arc<Cluster>,
        observer: &Observer,
        namespace: &str,
        spec: &RolloutSpec,
    ) -> Result<Result<Self>, ClusterError> {
        let list = async |kind| observer.list(hub, &kind, namespace, "").await;
        let payload = match spec.track() {
            Track::Values(_) | Track::Bootstrap => Ok((LabelSelector::default(), Payload::Values)),
            Track::Release | Track::Pinned => release_payload(spec, &list(kinds::RELEASE).await?),
            Track::AppSet(name) => {
                let name = ObjectRef::new(kinds::APP_SET, namespace, name);
                let stored = observer.get(hub, &Revision::object_ref(&name, spec.goal())).await?;
                revision_payload(&name, observer.get(hub, &name).await?, stored)
            }
        };
        let (selector, payload) = match payload {
            Ok(payload) => payload,
            Err(error) => return Ok(Err(error)),
        };
        let budgets_of = |set: &Arc<Object>| set.view::<AppSetView>().spec.rollout.budgets;
        let sets = list(kinds::APP_SET).await?;
        Ok(Ok(Self {
            budgets: sets.iter().flat_map(budgets_of).filter_map(|budget| budget.0).collect(),
            sites: list(kinds::SITE).await?,
            apps: list(kinds::APP).await?,
            functions: list(kinds::NF_DEPLOYMENT).await?,
            rollouts: DecodedRollout::all(list(kinds::ROLLOUT).await?.iter().map(AsRef::as_ref)),
            selector,
            payload,
        }))
    }

    /// The budgets that bind `rollout`: those of every Rollout and AppSet in its namespace.
    pub(crate) fn budgets_for(&self, rollout: &DecodedRollout) -> Vec<Budget> {
        let others = self.rollouts.iter().filter(|other| !other.is_superseded());
        let from_rollouts = others.chain([rollout]).flat_map(|one| &one.spec.strategy.budgets);
        let all = from_rollouts.chain(&self.budgets).filter(|_| !rollout.spec.ignore_budgets);
        BTreeSet::from_iter(all).into_iter().cloned().collect()
    }
}

fn release_payload(spec: &RolloutSpec, all: &[Arc<Object>]) -> Result<(LabelSelector, Payload)> {
    let decode = |release: &Arc<Object>| Some((release.name().to_owned(), release.spec().ok()?));
    let all: Vec<_> = all.iter().filter_map(decode).collect();
    if !all.iter().any(|(name, _)| name == spec.goal()) {
        return Err(permanent!("there is no Release {}; run `farside release push`", spec.goal()));
    }
    Ok((spec.selector.clone().unwrap_or_default(), Payload::Releases(all)))
}

fn revision_payload(
    name: &ObjectRef,
    set: Option<Arc<Object>>,
    stored: Option<Arc<Object>>,
) -> Result<(LabelSelector, Payload)> {
    let set = set.filter(|set| !set.is_deleting());
    let set = set.ok_or_else(|| permanent!("{name} does not exist, or is being deleted"))?;
    let spec: AppSetSpec = set.spec().map_err(|error| permanent!("{name}: {error}"))?;
    let stored = stored.filter(|stored| stored.is_owned_by(&set));
    let stored = stored
        .ok_or_else(|| permanent!("{name} has no such revision; its status has the newest"))?;
    let renderer =
        Revision::read(&stored).and_then(Renderer::new).map_err(Error::permanent)?.into();
    let removal_limit = spec.removal_limit();
    Ok((spec.selector, Payload::Revision { renderer, removal_limit }))
}
