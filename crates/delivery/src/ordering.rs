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

use crate::context::{Context, Reads};
use crate::error::{ReconcileError, ReconcileResult};
use crate::status::FluxStatus;

/// What each Kustomization and HelmRelease last acted on, by its uid.
#[derive(Default)]
pub(crate) struct LastReconciles(Mutex<HashMap<String, Entry>>);

#[derive(Default)]
struct Entry {
    last: Option<Arc<LastReconcile>>,
    /// The uid of the object that it is deferred for.
    waits_for: Option<String>,
    changed: Signal,
}

struct LastReconcile {
    generation: i64,
    /// Its resourceVersion, with the status of that reconcile.
    version: Option<u128>,
    reads: Vec<(ObjectRef, Option<u128>)>,
}

fn version_of(found: Option<&Object>) -> Option<u128> {
    found?.resource_version()
}

impl LastReconciles {
    /// `generation` is the one that the reconcile acted on, and `stored` the object as it left it.
    pub fn record(&self, generation: i64, stored: &Object, reads: &Reads) {
        let reads = reads.iter().map(|(name, found)| (name.clone(), version_of(found.as_deref())));
        let version = stored.resource_version();
        let last = LastReconcile { generation, version, reads: reads.collect() };
        let mut entries = self.0.lock();
        let entry = entries.entry(stored.uid().into()).or_default();
        entry.last = Some(last.into());
        entry.waits_for = None;
        entry.changed.notify();
    }

    /// It has work to do that none of its inputs shows.
    pub fn invalidate(&self, object: &Object) {
        self.0.lock().entry(object.uid().into()).or_default().last = None;
    }

    pub fn forget(&self, object: &Object) {
        self.0.lock().remove(object.uid()).inspect(|entry| entry.changed.notify());
    }

    fn subscribe(&self, observer: &Observer, object: &Object) -> Option<Arc<LastReconcile>> {
        let mut entries = self.0.lock();
        let entry = entries.entry(object.uid().into()).or_default();
        observer.subscribe(&entry.changed);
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

impl<S: FluxStatus> Context<'_, S> {
    /// Defers this reconcile until the status of `other` describes all that `other` reads.
    pub async fn wait_until_reconciled(&self, other: &Object) -> ReconcileResult<()> {
        if other.is_suspended() {
            return Ok(());
        }
        let reconciles = &self.engine.last_reconciles;
        let last = reconciles.subscribe(self.observer, other);
        let last = last.filter(|last| {
            last.generation == other.generation() && last.version <= other.resource_version()
        });
        let mut is_current = last.is_some();
        for (name, version) in last.iter().flat_map(|last| &last.reads) {
            let found = self.observer.get(self.hub(), name).await?;
            is_current &= version_of(found.as_deref()) == *version;
        }
        match is_current || !reconciles.start_waiting(self.object.uid(), other.uid()) {
            true => Ok(()),
            false => Err(ReconcileError::Deferred(None)),
        }
    }

    /// The Kustomization on this cluster that applies `object`, unless that is this very one.
    pub async fn manager_of(&self, object: &Object) -> ReconcileResult<Option<Arc<Object>>> {
        let labels = object.label(KUSTOMIZATION_NAMESPACE).zip(object.label(KUSTOMIZATION_NAME));
        let Some((namespace, name)) = labels else { return Ok(None) };
        let name = ObjectRef::new(kinds::KUSTOMIZATION, namespace, name);
        if !self.engine.clusters.trust().may_refer(&name, &object.object_ref()) {
            return Ok(None);
        }
        let manager = self.observer.get(self.hub(), &name).await?;
        Ok(manager.filter(|manager| manager.uid() != self.object.uid()))
    }

    /// Defers this reconcile while a Kustomization is applying this object or one that the reconcile has read.
    pub async fn wait_for_managers(&self) -> ReconcileResult<()> {
        let mut reads = self.reads.lock().clone();
        reads.insert(self.object.object_ref(), Some(self.object.clone()));
        let mut managers = BTreeMap::new();
        for object in reads.values().flatten() {
            if let Some(manager) = self.manager_of(object).await? {
                managers.insert(manager.object_ref(), manager);
            }
        }
        if managers.is_empty() {
            return Ok(());
        }
        for manager in managers.values() {
            self.wait_until_reconciled(manager).await?;
        }
        // Each kind has a watch of its own, and one may not show yet what they have applied.
        for (name, read) in &reads {
            let stored = self.hub().get(name).await?;
            if version_of(stored.as_ref()) != version_of(read.as_deref()) {
                return Err(ReconcileError::Deferred(None));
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
        let reconciles = LastReconciles::default();
        assert!(reconciles.start_waiting("a", "b") && reconciles.start_waiting("b", "c"));
        assert!(!reconciles.start_waiting("c", "a") && reconciles.start_waiting("d", "a"));
    }
}
