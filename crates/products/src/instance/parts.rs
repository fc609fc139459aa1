//! An instance's Components and their source: making them, putting them back, and removing them.

use std::sync::Arc;

use farside_api::product::{AVAILABLE, ComponentSpec};
use farside_api::{Kind, Object, ObjectRef, READY, fingerprint, kinds, some_of};
use farside_cluster::drop_nulls;
use farside_diagnose::{Attempt, attempt};
use serde_json::{Value, json};

use super::record::Delivered;
use super::{Pass, roll_up};
use crate::owned::{DIGEST, INSTANCE, NEEDS, part_name, put};
use crate::standing::{Availability, Short, availability};

fn said(component: &Object, type_: &str) -> Availability {
    let conditions = component.conditions();
    let current =
        conditions.get(type_).filter(|own| own.observed_generation == Some(component.generation()));
    current.map_or(Err(Short::Waiting("it is starting".into())), availability)
}

impl Pass<'_> {
    fn own(&self, kind: Kind, name: &str, annotations: Value, spec: Value) -> Value {
        let metadata = json!({"labels": {INSTANCE: self.instance.name()}, "annotations": annotations, "ownerReferences": self.instance.as_owner()});
        ObjectRef::new(kind, self.instance.namespace(), name)
            .manifest(json!({"metadata": metadata, "spec": spec}))
    }

    /// Adds each part's state to `parts`. Gives whether all are written, and then whether all are done.
    pub(super) async fn keep_parts(
        &self,
        delivered: &Delivered,
        parts: &mut Vec<(String, Availability)>,
    ) -> (Result<(), Short>, Result<(), Short>) {
        let (mut written, mut readiness) = (self.keep_source(delivered).await, Vec::new());
        for spec in &delivered.components {
            // Its dependents must not see it Ready for a spec that it has yet to get.
            let kept = match written.clone() {
                Ok(()) => self.keep_component(spec).await,
                Err(short) => Err(short),
            };
            written = kept.clone().map(drop);
            parts.push((
                spec.title.clone(),
                kept.clone().and_then(|component| said(&component, AVAILABLE)),
            ));
            readiness
                .push((spec.title.clone(), kept.and_then(|component| said(&component, READY))));
        }
        let pruned = if written.is_ok() { self.prune(&delivered.components).await } else { Ok(()) };
        (written, roll_up(&readiness).and(pruned))
    }

    async fn keep_source(
        &self,
        Delivered { registry, version, .. }: &Delivered,
    ) -> Result<(), Short> {
        let is_oci = registry.url.starts_with("oci://");
        let mut spec = json!({"url": registry.url, "interval": "5m", "type": is_oci.then_some("oci"), "insecure": registry.insecure.then_some(true), "secretRef": registry.secret_ref});
        drop_nulls(&mut spec);
        let mut source =
            self.own(kinds::HELM_REPOSITORY, self.instance.name(), json!({DIGEST: version}), spec);
        let found = self.observer.get(self.cluster, &ObjectRef::of_manifest(&source)).await?;
        // A new version's charts are in no index that was fetched before.
        if found.is_some_and(|found| found.annotation(DIGEST) != Some(version)) {
            source["metadata"]["annotations"][farside_api::flux::REQUESTED_AT] =
                json!(jiff::Timestamp::now());
        }
        put(self.cluster, self.observer, source).await.map(drop)
    }

    async fn keep_component(&self, spec: &ComponentSpec) -> Result<Arc<Object>, Short> {
        let mut fields = json!(spec);
        let annotations = json!({DIGEST: fingerprint(&fields)});
        // A null among the values is Helm's way to drop a default.
        drop_nulls(&mut fields);
        fields["values"] = json!(spec.values);
        put(
            self.cluster,
            self.observer,
            self.own(
                kinds::COMPONENT,
                &part_name(self.instance.name(), &spec.name),
                annotations,
                fields,
            ),
        )
        .await
    }

    pub(super) async fn owned(&self, kind: &Kind) -> Result<Vec<Arc<Object>>, Short> {
        let mut all = self.observer.list(self.cluster, kind, self.instance.namespace(), "").await?;
        all.retain(|own| own.label(INSTANCE) == Some(self.instance.name()));
        Ok(all)
    }

    /// Removes every part but `kept`, each once nothing that runs depends on it.
    pub(super) async fn prune(&self, kept: &[ComponentSpec]) -> Result<(), Short> {
        let name = self.instance.name();
        let is_kept =
            |own: &Object| kept.iter().any(|spec| part_name(name, &spec.name) == own.name());
        for component in self
            .owned(&kinds::COMPONENT)
            .await?
            .iter()
            .filter(|own| !is_kept(own) && !own.is_deleting())
        {
            self.cluster.delete(&component.reference()).await?;
        }
        let releases = self.owned(&kinds::HELM_RELEASE).await?;
        let doomed: Vec<_> = releases.iter().filter(|own| !is_kept(own)).collect();
        for release in doomed.iter().filter(|own| !own.is_deleting()) {
            let holds_it = |other: &Arc<Object>| {
                let mut needs = other.annotation(NEEDS).unwrap_or_default().split(',');
                needs.any(|part| part_name(name, part) == release.name())
                    || (is_kept(other) && attempt(other) != Attempt::Succeeded)
            };
            if !releases.iter().any(holds_it) {
                self.cluster.delete(&release.reference()).await?;
            }
        }
        let failure =
            doomed.iter().find(|own| own.is_deleting() && attempt(own) == Attempt::Failed);
        let cause =
            failure.and_then(|own| Some(format!("; {}", own.conditions().get(READY)?.message)));
        match doomed.iter().map(|own| own.name()).collect::<Vec<_>>() {
            none if none.is_empty() => Ok(()),
            names => Err(Short::Waiting(format!(
                "removing {}{}",
                some_of(&names, names.len()),
                cause.unwrap_or_default()
            ))),
        }
    }
}
