//! One commit is one change.
//!
//! A Kustomization applies a commit object by object, and each object's own task wakes at once. So
//! before a task acts, it makes sure that the Kustomizations which manage its inputs have finished,
//! and that each dependency's Ready describes that dependency's present inputs.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use farside_api::flux::{KUSTOMIZATION_NAME, KUSTOMIZATION_NAMESPACE};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{Observer, Signal};
use parking_lot::Mutex;

use crate::driver::Status;
use crate::halt::Halt;
use crate::pass::Pass;

/// The objects on the hub that one pass has read.
pub(crate) type Reads = BTreeMap<ObjectRef, Option<Arc<Object>>>;

/// What each Kustomization and HelmRelease last acted on, by its uid.
#[derive(Default)]
pub(crate) struct LastPasses(Mutex<HashMap<String, Entry>>);

#[derive(Default)]
struct Entry {
    last: Option<Arc<LastPass>>,
    /// The uid of the object that it is deferred for.
    waits_for: Option<String>,
    changed: Signal,
}

struct LastPass {
    generation: i64,
    /// Its resourceVersion, with the status of that pass.
    version: Option<u128>,
    reads: Vec<(ObjectRef, Option<u128>)>,
}

fn version_of(found: Option<&Object>) -> Option<u128> {
    found?.version()
}

impl LastPasses {
    /// `generation` is the one that the pass acted on, and `stored` the object as it left it.
    pub fn record(&self, generation: i64, stored: &Object, reads: &Reads) {
        let reads = reads.iter().map(|(name, found)| (name.clone(), version_of(found.as_deref())));
        let last = LastPass { generation, version: stored.version(), reads: reads.collect() };
        let mut entries = self.0.lock();
        let entry = entries.entry(stored.uid().into()).or_default();
        entry.last = Some(last.into());
        entry.waits_for = None;
        entry.changed.raise();
    }

    /// It has work to do that none of its inputs shows.
    pub fn invalidate(&self, object: &Object) {
        self.0.lock().entry(object.uid().into()).or_default().last = None;
    }

    pub fn forget(&self, object: &Object) {
        self.0.lock().remove(object.uid()).inspect(|entry| entry.changed.raise());
    }

    fn follow(&self, observer: &Observer, object: &Object) -> Option<Arc<LastPass>> {
        let mut entries = self.0.lock();
        let entry = entries.entry(object.uid().into()).or_default();
        observer.follow(&entry.changed);
        entry.last.clone()
    }

    /// False if `other` is itself waiting for `waiter`, so that one of them must go first.
    fn start_waiting(&self, waiter: &str, other: &str) -> bool {
        let mut entries = self.0.lock();
        let next = |uid: &&str| entries.get(*uid)?.waits_for.as_deref();
        let mut chain = std::iter::successors(Some(other), next).take(entries.len() + 1);
        let is_cycle = chain.any(|uid| uid == waiter);
        if !is_cycle {
            entries.entry(waiter.into()).or_default().waits_for = Some(other.into());
        }
        !is_cycle
    }
}

impl<S: Status> Pass<'_, S> {
    /// Defers this pass until the status of `other` describes all that `other` reads.
    pub async fn wait_until_reconciled(&self, other: &Object) -> Result<(), Halt> {
        if other.is_suspended() {
            return Ok(());
        }
        let passes = &self.engine.last_passes;
        let last = passes.follow(self.observer, other);
        let last = last.filter(|last| {
            last.generation == other.generation() && last.version <= other.version()
        });
        let mut is_current = last.is_some();
        for (name, version) in last.iter().flat_map(|last| &last.reads) {
            let found = self.observer.get(self.engine.clusters.hub(), name).await?;
            is_current &= version_of(found.as_deref()) == *version;
        }
        match is_current || !passes.start_waiting(self.object.uid(), other.uid()) {
            true => Ok(()),
            false => Err(Halt::Deferred(None)),
        }
    }

    /// The Kustomization on this cluster that applies `object`, unless that is this very one.
    pub async fn manager_of(&self, object: &Object) -> Result<Option<Arc<Object>>, Halt> {
        let labels = object.label(KUSTOMIZATION_NAMESPACE).zip(object.label(KUSTOMIZATION_NAME));
        let name =
            labels.map(|(namespace, name)| ObjectRef::new(kinds::KUSTOMIZATION, namespace, name));
        let trust = self.engine.clusters.trust();
        let Some(name) = name.filter(|name| trust.may_refer(name, &object.reference())) else {
            return Ok(None);
        };
        let manager = self.observer.get(self.engine.clusters.hub(), &name).await?;
        Ok(manager.filter(|manager| manager.uid() != self.object.uid()))
    }

    /// Defers this pass while a Kustomization is applying this object or one that the pass has read.
    pub async fn wait_for_managers(&self) -> Result<(), Halt> {
        let mut reads = self.reads.lock().clone();
        reads.insert(self.object.reference(), Some(self.object.clone()));
        let mut managers = BTreeMap::new();
        for object in reads.values().flatten() {
            managers.extend(
                self.manager_of(object).await?.map(|manager| (manager.reference(), manager)),
            );
        }
        if managers.is_empty() {
            return Ok(());
        }
        for manager in managers.values() {
            self.wait_until_reconciled(manager).await?;
        }
        // Each kind has a watch of its own, and one may not show yet what they have applied.
        for (name, read) in &reads {
            let stored = self.engine.clusters.hub().get(name).await?;
            if version_of(stored.as_ref()) != version_of(read.as_deref()) {
                return Err(Halt::Deferred(None));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn objects_that_manage_each_other_do_not_all_wait() {
        let passes = LastPasses::default();
        assert!(passes.start_waiting("a", "b") && passes.start_waiting("b", "c"));
        assert!(!passes.start_waiting("c", "a") && passes.start_waiting("d", "a"));
    }
}
