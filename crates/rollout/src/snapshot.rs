//! All that one Rollout's decisions depend on.

use std::sync::Arc;

use farside_api::app_set::{AppSetSpec, Renderer, Revision};
use farside_api::release::ReleaseSpec;
use farside_api::rollout::Budget;
use farside_api::rollout::{Known, RolloutSpec, Track};
use farside_api::{LabelSelector, Object, ObjectRef, kinds};
use farside_cluster::{Cluster, ClusterError, Observer};

/// The objects of one namespace.
pub struct Snapshot {
    pub sites: Vec<Arc<Object>>,
    pub apps: Vec<Arc<Object>>,
    pub functions: Vec<Arc<Object>>,
    /// Oldest first.
    pub rollouts: Vec<Known>,
    /// Those in the AppSets' specs, which may be newer than any Rollout.
    pub budgets: Vec<Budget>,
    pub selector: LabelSelector,
    pub cargo: Cargo,
}

/// What there is to know of what a Rollout carries.
pub enum Cargo {
    /// All that the hub has.
    Releases(Vec<(String, ReleaseSpec)>),
    Revision {
        renderer: Box<Renderer>,
        removal_limit: u32,
    },
    /// The Apps or the Sites say all that there is to know.
    Values,
}

impl Snapshot {
    /// The inner error says why the spec cannot be acted on.
    pub async fn read(
        hub: &Arc<Cluster>,
        observer: &Observer,
        namespace: &str,
        spec: &RolloutSpec,
    ) -> Result<Result<Self, String>, ClusterError> {
        let list = async |kind| observer.list(hub, &kind, namespace, "").await;
        let carried = match spec.track() {
            Track::Values(_) | Track::Bootstrap => Ok((LabelSelector::default(), Cargo::Values)),
            Track::Release | Track::Pinned => releases(spec, &list(kinds::RELEASE).await?),
            Track::AppSet(name) => {
                let name = ObjectRef::new(kinds::APP_SET, namespace, name);
                let stored = observer.get(hub, &Revision::place(&name, spec.goal())).await?;
                revision(&name, observer.get(hub, &name).await?, stored)
            }
        };
        let (selector, cargo) = match carried {
            Ok(carried) => carried,
            Err(why) => return Ok(Err(why)),
        };
        let budgets_of = |set: &Arc<Object>| {
            set.items("/spec/rollout/budgets")
                .iter()
                .filter_map(|budget| serde::Deserialize::deserialize(budget).ok())
                .collect::<Vec<_>>()
        };
        Ok(Ok(Self {
            budgets: list(kinds::APP_SET).await?.iter().flat_map(budgets_of).collect(),
            sites: list(kinds::SITE).await?,
            apps: list(kinds::APP).await?,
            functions: list(kinds::NF_DEPLOYMENT).await?,
            rollouts: Known::all(list(kinds::ROLLOUT).await?.iter().map(AsRef::as_ref)),
            selector,
            cargo,
        }))
    }
}

fn releases(spec: &RolloutSpec, all: &[Arc<Object>]) -> Result<(LabelSelector, Cargo), String> {
    let all: Vec<_> =
        all.iter().filter_map(|own| Some((own.name().to_owned(), own.spec().ok()?))).collect();
    if !all.iter().any(|(name, _)| name == spec.goal()) {
        return Err(format!("there is no Release {}; run `farside release push`", spec.goal()));
    }
    Ok((spec.selector.clone().unwrap_or_default(), Cargo::Releases(all)))
}

fn revision(
    name: &ObjectRef,
    set: Option<Arc<Object>>,
    stored: Option<Arc<Object>>,
) -> Result<(LabelSelector, Cargo), String> {
    let set = set.filter(|set| !set.is_deleting());
    let set = set.ok_or_else(|| format!("{name} does not exist, or is being deleted"))?;
    let spec: AppSetSpec = set.spec().map_err(|error| format!("{name}: {error}"))?;
    let stored = stored.filter(|stored| stored.is_owned_by(&set));
    let stored =
        stored.ok_or_else(|| format!("{name} has no such revision; its status has the newest"))?;
    let (renderer, removal_limit) =
        (Renderer::new(Revision::read(&stored)?)?.into(), spec.removal_limit());
    Ok((spec.selector, Cargo::Revision { renderer, removal_limit }))
}
