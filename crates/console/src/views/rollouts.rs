//! Rollouts, and the sites in each of one's waves.

use anyhow::{Context, Result};
use farside_api::rollout::{Action, Known, Outcome, RolloutStatus};
use farside_api::{Object, ObjectRef, READY, kinds};
use farside_cluster::Observer;
use farside_cluster::lease::HubState;
use jiff::Timestamp;
use serde::Serialize;

use crate::Console;

#[derive(Serialize)]
pub(super) struct Brief {
    namespace: String,
    name: String,
    carries: String,
    born: Timestamp,
    message: String,
    status: RolloutStatus,
}

#[derive(Serialize)]
pub(super) struct Rollout {
    #[serde(flatten)]
    brief: Brief,
    waves: Vec<Wave>,
    /// Those that make sense now.
    actions: Vec<Action>,
}

#[derive(Serialize)]
struct Wave {
    #[serde(flatten)]
    spec: farside_api::rollout::Wave,
    /// Those that it has started.
    sites: Vec<Member>,
}

#[derive(Serialize)]
struct Member {
    name: String,
    state: &'static str,
}

fn brief(object: &Object, known: &Known, hub: HubState) -> Brief {
    let mut status = known.status.clone();
    status.phase = status.phase.filter(|_| !hub.is_absent());
    let message = status.conditions.get(READY).map(|own| own.message.clone()).unwrap_or_default();
    Brief {
        namespace: object.namespace().into(),
        name: known.name.clone(),
        carries: known.spec.carried(),
        born: known.born,
        message,
        status,
    }
}

impl Console {
    /// The newest first.
    pub(super) async fn rollouts(&self, observer: &Observer, hub: HubState) -> Result<Vec<Brief>> {
        let all = observer.list(&self.hub, &kinds::ROLLOUT, &self.namespace, "").await?;
        let mut all: Vec<_> =
            all.iter().filter_map(|own| Some(brief(own, &Known::of(own)?, hub))).collect();
        all.sort_by_key(|own| std::cmp::Reverse(own.born));
        Ok(all)
    }

    pub(super) async fn rollout(
        &self,
        observer: &Observer,
        hub: HubState,
        name: &ObjectRef,
    ) -> Result<Rollout> {
        let object = observer
            .get(&self.hub, name)
            .await?
            .with_context(|| format!("{name} does not exist"))?;
        let known = Known::of(&object).with_context(|| format!("cannot read {name}"))?;
        let mut waves: Vec<_> = known
            .spec
            .strategy
            .all_waves()
            .into_iter()
            .map(|spec| Wave { spec, sites: Vec::new() })
            .collect();
        for site in observer.list(&self.hub, &kinds::SITE, &name.namespace, "").await? {
            let own = known
                .spec
                .track()
                .assignment(&site)
                .filter(|own| (&own.rollout, own.born) == (&known.name, known.born));
            let Some((wave, own)) = own.and_then(|own| Some((waves.get_mut(own.wave)?, own)))
            else {
                continue;
            };
            let state = match own.outcome {
                None => "In progress",
                Some(Outcome::Failed(_)) => "Failed",
                Some(Outcome::Succeeded) if own.undoes => "Undone",
                Some(Outcome::Succeeded) => "Succeeded",
            };
            wave.sites.push(Member { name: site.name().into(), state });
        }
        let is_useful = |action: &Action| {
            known.steer(*action).is_ok() && (*action != Action::Pause || known.is_moving())
        };
        let actions = [Action::Approve, Action::Pause, Action::Resume]
            .into_iter()
            .filter(is_useful)
            .collect();
        Ok(Rollout { brief: brief(&object, &known, hub), waves, actions })
    }
}
