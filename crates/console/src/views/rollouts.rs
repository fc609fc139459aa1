//! Rollouts, and the sites in each of one's waves.

use anyhow::{Context, Result};
use farside_api::rollout::{Action, DecodedRollout, Outcome, RolloutStatus};
use farside_api::{ObjectRef, READY, kinds};
use farside_cluster::Observer;
use farside_cluster::lease::HubState;
use jiff::Timestamp;
use serde::Serialize;

use crate::Console;

#[derive(Serialize)]
pub(super) struct RolloutRow {
    namespace: String,
    name: String,
    carries: String,
    born: Timestamp,
    message: String,
    status: RolloutStatus,
}

#[derive(Serialize)]
pub(super) struct RolloutPage {
    #[serde(flatten)]
    brief: RolloutRow,
    waves: Vec<WaveRow>,
    /// Those that make sense now.
    actions: Vec<Action>,
}

#[derive(Serialize)]
struct WaveRow {
    #[serde(flatten)]
    spec: farside_api::rollout::Wave,
    /// Those that it has started.
    sites: Vec<SiteRow>,
}

#[derive(Serialize)]
struct SiteRow {
    name: String,
    state: &'static str,
}

fn row(known: &DecodedRollout, hub: HubState) -> RolloutRow {
    let mut status = known.status.clone();
    status.phase = status.phase.filter(|_| !hub.is_absent());
    let message =
        status.conditions.get(READY).map(|ready| ready.message.clone()).unwrap_or_default();
    RolloutRow {
        namespace: known.namespace.clone(),
        name: known.name.clone(),
        carries: known.spec.describe_payload(),
        born: known.born,
        message,
        status,
    }
}

impl Console {
    /// The newest first.
    pub(super) async fn rollouts(
        &self,
        observer: &Observer,
        hub: HubState,
    ) -> Result<Vec<RolloutRow>> {
        let all = observer.list(&self.hub, &kinds::ROLLOUT, &self.namespace, "").await?;
        let all = all.iter().filter_map(|object| DecodedRollout::from_object(object));
        let mut all: Vec<_> = all.map(|known| row(&known, hub)).collect();
        all.sort_by_key(|row| std::cmp::Reverse(row.born));
        Ok(all)
    }

    pub(super) async fn rollout(
        &self,
        observer: &Observer,
        hub: HubState,
        name: &ObjectRef,
    ) -> Result<RolloutPage> {
        let object = observer.get(&self.hub, name).await?;
        let object = object.with_context(|| format!("{name} does not exist"))?;
        let known =
            DecodedRollout::from_object(&object).with_context(|| format!("cannot read {name}"))?;
        let waves = known.spec.strategy.all_waves().into_iter();
        let mut waves: Vec<_> = waves.map(|spec| WaveRow { spec, sites: Vec::new() }).collect();
        for site in observer.list(&self.hub, &kinds::SITE, &name.namespace, "").await? {
            let assignment = known.spec.track().assignment(&site).filter(|assignment| {
                (&assignment.rollout, assignment.born) == (&known.name, known.born)
            });
            let Some(assignment) = assignment else { continue };
            let Some(wave) = waves.get_mut(assignment.wave) else { continue };
            let state = match assignment.outcome {
                None => "In progress",
                Some(Outcome::Failed(_)) => "Failed",
                Some(Outcome::Succeeded) if assignment.undoes => "Undone",
                Some(Outcome::Succeeded) => "Succeeded",
            };
            wave.sites.push(SiteRow { name: site.name().into(), state });
        }
        let is_useful = |action: &Action| {
            known.action_patch(*action).is_ok()
                && (*action != Action::Pause || known.is_progressing())
        };
        let mut actions = vec![Action::Approve, Action::Pause, Action::Resume];
        actions.retain(is_useful);
        Ok(RolloutPage { brief: row(&known, hub), waves, actions })
    }
}
