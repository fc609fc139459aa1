//! An AppSet's revisions, and the Rollouts that carry them.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use farside_api::app_set::{REVISION, Renderer, Revision, SET};
use farside_api::rollout::{Known, Phase, RolloutSpec};
use farside_api::rollout::{Strategy, Track, Wave};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::drop_nulls;
use serde_json::json;

use super::Pass;
use crate::MANAGER;

const ROLLOUTS_KEPT: usize = 10;

impl Pass<'_> {
    pub(super) async fn store_revision(&self) -> Result<()> {
        let name = Revision::place(&self.set.reference(), &Revision::name_in(&self.set));
        if self.observer.get(self.library.hub(), &name).await?.is_none() {
            self.library
                .hub()
                .apply(MANAGER, &Revision::of(&self.spec).manifest(&self.set))
                .await?;
        }
        Ok(())
    }

    /// `None` for a revision that is not of this AppSet.
    pub(super) async fn renderer(&mut self, revision: &str) -> Result<Option<Arc<Renderer>>> {
        if !self.memory.renderers.contains_key(revision) {
            let name = Revision::place(&self.set.reference(), revision);
            let Some(stored) = self.observer.get(self.library.hub(), &name).await? else {
                return Ok(None);
            };
            let renderer =
                Revision::read(&stored).and_then(Renderer::new).map_err(|why| anyhow!(why))?;
            self.memory.renderers.insert(revision.into(), renderer.into());
        }
        Ok(self.memory.renderers.get(revision).cloned())
    }

    /// It asks the server, so that neither a late watch nor a restart starts one twice.
    pub(super) async fn start_rollout(&mut self) -> Result<()> {
        let (hub, set) = (self.library.hub(), &self.set);
        let all = Known::all(&hub.list(&kinds::ROLLOUT, set.namespace(), "").await?);
        let newest = all.iter().rfind(|rollout| rollout.spec.track() == Track::AppSet(set.name()));
        if newest.is_none_or(|newest| newest.spec.revision != self.status.revision) {
            let spec = RolloutSpec {
                revision: self.status.revision.clone(),
                strategy: self.spec.rollout.clone(),
                ..RolloutSpec::default()
            };
            self.rollouts.extend(Known::of(&hub.create(&self.next_rollout(spec, &all)?).await?));
        }
        self.status.started.clone_from(&self.status.revision);
        Ok(())
    }

    fn next_rollout(&self, spec: RolloutSpec, all: &[Known]) -> Result<Object> {
        let set = &self.set;
        let spec = RolloutSpec { app_set: Some(set.name().into()), ..spec };
        let name =
            ObjectRef::new(kinds::ROLLOUT, set.namespace(), &Known::next_name(set.name(), all));
        let mut manifest =
            name.manifest(json!({"metadata": {"ownerReferences": set.as_owner()}, "spec": spec}));
        drop_nulls(&mut manifest);
        Ok(Object::from_value(manifest)?)
    }

    /// The name of the Rollout that is to carry new changes to sites' values, and that Rollout, if it has
    /// yet to be made. Changes count as one until the first site has been judged.
    pub(super) async fn rollout_for(
        &mut self,
        causes: &BTreeSet<String>,
    ) -> Result<(String, Option<Object>)> {
        let all =
            Known::all(&self.library.hub().list(&kinds::ROLLOUT, self.set.namespace(), "").await?);
        let newest =
            all.iter().rfind(|rollout| rollout.spec.track().app_set() == Some(self.set.name()));
        let is_open = |rollout: &&Known| {
            let (spec, status) = (&rollout.spec, &rollout.status);
            spec.changes.is_some()
                && !(rollout.is_superseded()
                    || rollout.is_undoing()
                    || spec.aborted
                    || spec.overrides().is_some())
                && matches!(
                    status.phase,
                    None | Some(Phase::Running | Phase::Paused | Phase::Completed)
                )
                && status.counts.succeeded + status.counts.failed == 0
        };
        if let Some(open) = newest.filter(is_open) {
            return Ok((open.name.clone(), None));
        }
        // The sites that a selector names as canaries may not be among those that have changed.
        let given = &self.spec.rollout;
        let canaries = given.canaries.clone().map(|canaries| match canaries.count {
            Some(0) => canaries,
            _ => Wave { selector: None, count: Some(1), percent: None, ..canaries },
        });
        let causes = Vec::from_iter(causes);
        let spec = RolloutSpec {
            changes: Some(farside_api::some_of(&causes, causes.len())),
            strategy: Strategy { canaries, ..given.clone() },
            ..RolloutSpec::default()
        };
        let rollout = self.next_rollout(spec, &all)?;
        self.holders.insert(rollout.name().into());
        Ok((rollout.name().into(), Some(rollout)))
    }

    /// Deletes old Rollouts, and then the revisions that nothing has or could go back to.
    pub(super) async fn forget_old(&mut self, apps: &[Arc<Object>]) -> Result<()> {
        let (hub, set) = (self.library.hub(), self.set.clone());
        for old in
            self.value_rollouts.iter().rev().skip(ROLLOUTS_KEPT).filter(|old| old.is_superseded())
        {
            hub.delete(&ObjectRef::new(kinds::ROLLOUT, set.namespace(), &old.name)).await?;
        }
        let proven = self.rollouts.iter().rposition(Known::is_proven);
        let old = self.rollouts.iter().enumerate().rev().skip(ROLLOUTS_KEPT);
        let mut old = old.filter(|(at, own)| Some(*at) != proven && own.is_superseded());
        let Some((_, old)) = old.next_back() else { return Ok(()) };
        let sites = self.observer.list(hub, &kinds::SITE, set.namespace(), "").await?;
        let assigned = sites.iter().filter_map(|site| old.spec.track().assignment(site));
        let used: BTreeSet<String> = (assigned.flat_map(|own| [own.goal, own.previous]))
            .chain(apps.iter().map(|app| app.annotation(REVISION).map(String::from)))
            .chain(
                self.rollouts
                    .iter()
                    .filter(|own| own.name != old.name)
                    .map(|own| own.spec.revision.clone()),
            )
            .chain([self.status.revision.clone()])
            .flatten()
            .map(|revision| Revision::place(&set.reference(), &revision).name)
            .collect();
        for stored in
            hub.list(&kinds::CONFIG_MAP, set.namespace(), &format!("{SET}={}", set.name())).await?
        {
            if stored.is_owned_by(&set) && !used.contains(stored.name()) {
                hub.delete(&stored.reference()).await?;
            }
        }
        self.memory.renderers.clear();
        Ok(hub.delete(&ObjectRef::new(kinds::ROLLOUT, set.namespace(), &old.name)).await?)
    }
}
