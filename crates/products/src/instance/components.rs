//! Applies and prunes an instance's Components and their HelmRepository.

use std::collections::BTreeMap;
use std::sync::Arc;

use farside_api::flux::REQUESTED_AT;
use farside_api::product::{AVAILABLE, ComponentSpec};
use farside_api::{Kind, Object, ObjectRef, READY, abbreviated_list, fingerprint, kinds};
use farside_cluster::drop_nulls;
use farside_diagnose::{Attempt, attempt};
use serde_json::{Value, json};

use super::state::AdmittedSpec;
use super::{Reconciliation, aggregate};
use crate::owned::{self, DEPENDS_ON, DIGEST, INSTANCE_LABEL, component_name, create_or_replace};
use crate::status::{Availability, NotReadyCause, StepResult, from_condition};

pub(super) struct Progress {
    /// Every Component is written.
    pub applied: StepResult,
    /// Every Component is Ready, and the unwanted ones are gone.
    pub settled: StepResult,
    /// By each Component's title.
    pub availability: Vec<(String, Availability)>,
}

/// What one of a Component's conditions says of its current generation.
fn observe(component: &Object, type_: &str) -> Availability {
    let generation = Some(component.generation());
    match component.conditions().get(type_) {
        Some(condition) if condition.observed_generation == generation => from_condition(condition),
        _ => Err(NotReadyCause::Waiting("it is starting".into())),
    }
}

impl Reconciliation<'_> {
    async fn apply_owned(
        &self,
        name: &ObjectRef,
        annotations: BTreeMap<String, String>,
        spec: Value,
    ) -> StepResult<Arc<Object>> {
        let owners = Some(vec![self.instance.owner_reference()]);
        let mut metadata = owned::metadata(name, self.instance.name(), owners);
        metadata.annotations = Some(annotations);
        create_or_replace(self.cluster, self.observer, name, metadata, spec).await
    }

    pub(super) async fn apply_components(&self, desired: &AdmittedSpec) -> Progress {
        let mut applied = self.apply_helm_repository(desired).await;
        let mut availability = Vec::new();
        let mut readiness = Vec::new();
        for spec in &desired.components {
            // After a failure no more are written, or a dependent could see an old spec as Ready.
            let component = match applied {
                Ok(()) => self.apply_component(spec).await,
                Err(cause) => Err(cause),
            };
            applied = component.clone().map(drop);
            let state = |type_| component.clone().and_then(|component| observe(&component, type_));
            availability.push((spec.title.clone(), state(AVAILABLE)));
            readiness.push((spec.title.clone(), state(READY)));
        }
        let pruned = if applied.is_ok() { self.prune(&desired.components).await } else { Ok(()) };
        Progress { applied, settled: aggregate(&readiness).and(pruned), availability }
    }

    async fn apply_helm_repository(&self, desired: &AdmittedSpec) -> StepResult {
        let AdmittedSpec { registry, version, .. } = desired;
        let is_oci = registry.url.starts_with("oci://");
        let mut spec = json!({"url": registry.url, "interval": "5m", "type": is_oci.then_some("oci"), "insecure": registry.insecure.then_some(true), "secretRef": registry.secret_ref});
        drop_nulls(&mut spec);
        let name = ObjectRef { kind: kinds::HELM_REPOSITORY, ..self.instance.object_ref() };
        let mut annotations = BTreeMap::from([(DIGEST.into(), version.clone())]);
        let found = self.observer.get(self.cluster, &name).await?;
        // A new version's charts are in no index that was fetched before.
        if found.is_some_and(|found| found.annotation(DIGEST) != Some(version)) {
            annotations.insert(REQUESTED_AT.into(), jiff::Timestamp::now().to_string());
        }
        self.apply_owned(&name, annotations, spec).await.map(drop)
    }

    async fn apply_component(&self, spec: &ComponentSpec) -> StepResult<Arc<Object>> {
        let name = component_name(self.instance.name(), &spec.name);
        let name = ObjectRef::new(kinds::COMPONENT, self.instance.namespace(), &name);
        let mut fields = json!(spec);
        let annotations = [(DIGEST.into(), fingerprint(&fields))].into();
        // A null among the values is Helm's way to drop a default.
        drop_nulls(&mut fields);
        fields["values"] = json!(spec.values);
        self.apply_owned(&name, annotations, fields).await
    }

    pub(super) async fn list_owned(&self, kind: &Kind) -> StepResult<Vec<Arc<Object>>> {
        let mut all = self.observer.list(self.cluster, kind, self.instance.namespace(), "").await?;
        all.retain(|object| object.label(INSTANCE_LABEL) == Some(self.instance.name()));
        Ok(all)
    }

    /// Deletes every component but the `desired`, each once nothing that runs depends on it.
    pub(super) async fn prune(&self, desired: &[ComponentSpec]) -> StepResult {
        let name_of = |component: &str| component_name(self.instance.name(), component);
        let is_desired = |found: &Object| desired.iter().any(|c| name_of(&c.name) == found.name());
        for component in self.list_owned(&kinds::COMPONENT).await? {
            if !is_desired(&component) && !component.is_deleting() {
                self.cluster.delete(&component.object_ref()).await?;
            }
        }
        let releases = self.list_owned(&kinds::HELM_RELEASE).await?;
        let stale: Vec<_> = releases.iter().filter(|release| !is_desired(release)).collect();
        for release in stale.iter().filter(|release| !release.is_deleting()) {
            let may_need_it = |other: &Arc<Object>| {
                let mut dependencies = other.annotation(DEPENDS_ON).unwrap_or_default().split(',');
                dependencies.any(|dependency| name_of(dependency) == release.name())
                    || (is_desired(other) && attempt(other) != Attempt::Succeeded)
            };
            if !releases.iter().any(may_need_it) {
                self.cluster.delete(&release.object_ref()).await?;
            }
        }
        if stale.is_empty() {
            return Ok(());
        }
        let failed = stale.iter().find(|old| old.is_deleting() && attempt(old) == Attempt::Failed);
        let ready = failed.and_then(|release| release.ready_condition());
        let cause = ready.map(|ready| format!("; {}", ready.message)).unwrap_or_default();
        let names: Vec<_> = stale.iter().map(|release| release.name()).collect();
        let names = abbreviated_list(&names, names.len());
        Err(NotReadyCause::Waiting(format!("removing {names}{cause}")))
    }
}
