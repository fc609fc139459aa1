//! An AppSet's revisions, and the Rollouts that carry them.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use farside_api::app_set::{PendingChange, REVISION, Renderer, Revision, SET};
use farside_api::rollout::{DecodedRollout, Phase, RolloutSpec, Strategy, Track, Wave};
use farside_api::{Object, kinds};
use farside_cluster::drop_nulls;
use serde_json::json;

use super::AppSetContext;
use crate::MANAGER;

const HISTORY_LIMIT: usize = 10;

impl AppSetContext<'_> {
    pub(super) async fn store_revision(&self) -> Result<()> {
        let name = Revision::object_ref(&self.set.object_ref(), &Revision::current_name(&self.set));
        if self.observer.get(self.store.hub(), &name).await?.is_none() {
            let config_map = Revision::from_spec(&self.spec).config_map(&self.set);
            self.store.hub().apply(MANAGER, &config_map).await?;
        }
        Ok(())
    }

    /// `None` for a revision that is not of this AppSet.
    pub(super) async fn renderer(&mut self, revision: &str) -> Result<Option<Arc<Renderer>>> {
        if !self.cache.renderers.contains_key(revision) {
            let name = Revision::object_ref(&self.set.object_ref(), revision);
            let Some(stored) = self.observer.get(self.store.hub(), &name).await? else {
                return Ok(None);
            };
            let renderer = Renderer::new(Revision::read(&stored)?)?;
            self.cache.renderers.insert(revision.into(), renderer.into());
        }
        Ok(self.cache.renderers.get(revision).cloned())
    }

    /// It asks the server, so that neither a late watch nor a restart starts one twice.
    async fn list_rollouts(&self) -> Result<Vec<DecodedRollout>> {
        let all = self.store.hub().list(&kinds::ROLLOUT, self.set.namespace(), "").await?;
        Ok(DecodedRollout::all(&all))
    }

    pub(super) async fn start_rollout(&mut self) -> Result<()> {
        let set = &self.set;
        let all = self.list_rollouts().await?;
        let newest = all.iter().rfind(|rollout| rollout.spec.track() == Track::AppSet(set.name()));
        if newest.is_none_or(|newest| newest.spec.revision != self.status.revision) {
            let spec = RolloutSpec {
                revision: self.status.revision.clone(),
                strategy: self.spec.rollout.clone(),
                ..RolloutSpec::default()
            };
            let created = self.store.hub().create(&self.next_rollout(spec, &all)?).await?;
            self.rollouts.extend(DecodedRollout::from_object(&created));
        }
        self.status.started.clone_from(&self.status.revision);
        Ok(())
    }

    fn next_rollout(&self, spec: RolloutSpec, all: &[DecodedRollout]) -> Result<Object> {
        let set = &self.set;
        let spec = RolloutSpec { app_set: Some(set.name().into()), ..spec };
        let name = self.local_ref(kinds::ROLLOUT, &DecodedRollout::next_name(set.name(), all));
        let metadata = json!({"ownerReferences": [set.owner_reference()]});
        let mut manifest = name.manifest(json!({"metadata": metadata, "spec": spec}));
        drop_nulls(&mut manifest);
        Ok(Object::from_value(manifest)?)
    }

    /// The name of the Rollout that is to carry new changes to sites' values, and that Rollout, if it has
    /// yet to be made. Changes count as one until the first site has been assessed.
    pub(super) async fn value_rollout(
        &mut self,
        causes: &BTreeSet<String>,
    ) -> Result<(String, Option<Object>)> {
        let all = self.list_rollouts().await?;
        let newest =
            all.iter().rfind(|rollout| rollout.spec.track().app_set() == Some(self.set.name()));
        let is_open = |rollout: &&DecodedRollout| {
            let DecodedRollout { spec, status, .. } = rollout;
            let is_undone = rollout.is_undoing() || spec.aborted;
            let phase = status.phase.unwrap_or(Phase::Running);
            spec.changes.is_some()
                && !(rollout.is_superseded() || is_undone || spec.overrides().is_some())
                && matches!(phase, Phase::Running | Phase::Paused | Phase::Completed)
                && status.counts.succeeded + status.counts.failed == 0
        };
        if let Some(open) = newest.filter(is_open) {
            return Ok((open.name.clone(), None));
        }
        // The sites that a selector names as canaries may not be among those that have changed.
        let strategy = &self.spec.rollout;
        let canaries = strategy.canaries.clone().map(|canaries| match canaries.count {
            Some(0) => canaries,
            _ => Wave { selector: None, count: Some(1), percent: None, ..canaries },
        });
        let causes = Vec::from_iter(causes);
        let spec = RolloutSpec {
            changes: Some(farside_api::abbreviated_list(&causes, causes.len())),
            strategy: Strategy { canaries, ..strategy.clone() },
            ..RolloutSpec::default()
        };
        let rollout = self.next_rollout(spec, &all)?;
        self.blocking_rollouts.insert(rollout.name().into());
        Ok((rollout.name().into(), Some(rollout)))
    }

    /// A change stays with the Rollout that has it. A new one names none yet.
    pub(super) fn track_pending(
        &mut self,
        existing: Option<PendingChange>,
        inputs: Option<String>,
    ) -> PendingChange {
        let is_live = |name: &str| self.live_value_rollouts().any(|rollout| rollout.name == name);
        let pending = match existing.filter(|existing| existing.inputs == inputs) {
            Some(existing) if is_live(&existing.rollout) => existing,
            // In manual mode it waits for a person to start a Rollout later than this one.
            existing if self.spec.manual && inputs.is_some() => existing.unwrap_or_else(|| {
                let rollout =
                    self.rollouts.last().map(|newest| newest.name.clone()).unwrap_or_default();
                PendingChange { inputs, rollout }
            }),
            _ => PendingChange { inputs, rollout: String::new() },
        };
        self.blocking_rollouts.insert(pending.rollout.clone());
        pending
    }

    /// Deletes old Rollouts, and then the revisions that nothing has or could go back to.
    pub(super) async fn prune_history(&mut self, apps: &[Arc<Object>]) -> Result<()> {
        let hub = self.store.hub();
        let set = self.set.clone();
        let beyond_limit = self.value_rollouts.iter().rev().skip(HISTORY_LIMIT);
        for old in beyond_limit.filter(|old| old.is_superseded()) {
            hub.delete(&self.local_ref(kinds::ROLLOUT, &old.name)).await?;
        }
        let proven = self.rollouts.iter().rposition(DecodedRollout::is_completed);
        let old = self.rollouts.iter().enumerate().rev().skip(HISTORY_LIMIT);
        let mut old =
            old.filter(|(index, rollout)| Some(*index) != proven && rollout.is_superseded());
        let Some((_, old)) = old.next_back() else { return Ok(()) };
        let sites = self.observer.list(hub, &kinds::SITE, set.namespace(), "").await?;
        let assigned = sites.iter().filter_map(|site| old.spec.track().assignment(site));
        let others = self.rollouts.iter().filter(|rollout| rollout.name != old.name);
        let used: BTreeSet<String> = assigned
            .flat_map(|assigned| [assigned.goal, assigned.previous])
            .chain(apps.iter().map(|app| app.annotation(REVISION).map(String::from)))
            .chain(others.map(|rollout| rollout.spec.revision.clone()))
            .chain([self.status.revision.clone()])
            .flatten()
            .map(|revision| Revision::object_ref(&set.object_ref(), &revision).name)
            .collect();
        let selector = format!("{SET}={}", set.name());
        for stored in hub.list(&kinds::CONFIG_MAP, set.namespace(), &selector).await? {
            if stored.is_owned_by(&set) && !used.contains(stored.name()) {
                hub.delete(&stored.object_ref()).await?;
            }
        }
        self.cache.renderers.clear();
        Ok(hub.delete(&self.local_ref(kinds::ROLLOUT, &old.name)).await?)
    }
}
