//! Reconciles a Component: one HelmRelease, written once those that it depends on are Ready.
//!
//! The instance owns that HelmRelease, so deleting a Component disturbs nothing that runs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use farside_api::flux::{LocalRef, REQUESTED_AT};
use farside_api::nephio::NfState;
use farside_api::product::{ComponentSpec, ComponentStatus};
use farside_api::{Object, ObjectRef, fingerprint, kinds};
use farside_cluster::{
    ClusterError, ClusterReader, Clusters, ObjectHandle, ObjectReader, Observer, Reconciler,
    Requeue, drop_nulls,
};
use farside_diagnose::{WorkloadRef, assess_flux_object};
use farside_manifest::Integers;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::owned::{self, DEPENDS_ON, DIGEST, INSTANCE_LABEL, component_name, create_or_replace};
use crate::status::{Availability, NotReadyCause, StatusReport, StepResult};

const RETRY: Duration = Duration::from_secs(10);
/// The key of the ConfigMap that gives a release its large integers, which Helm would garble.
const INTEGERS: &str = "integers";

pub(crate) struct ComponentReconciler {
    clusters: Arc<Clusters>,
    /// The generation of the HelmRelease under which `workloads` was observed.
    release_generation: Option<i64>,
    /// The uid and generation of each workload.
    workloads: Vec<(String, i64)>,
}

farside_api::views! {
    struct HelmReleaseView {
        release_name: String,
        kube_config: Option<Value>,
        values_from: Vec<LocalRef>,
    }
}

/// New integers get a new ConfigMap, so that the HelmRelease changes all at once.
fn integers_config_map(component: &Object, path: &str, text: &str) -> ObjectRef {
    let name = format!("{}-{INTEGERS}-{}", component.name(), fingerprint(&json!([path, text])));
    ObjectRef::new(kinds::CONFIG_MAP, component.namespace(), &name)
}

/// Not a `HelmReleaseSpec`, which would write out every default.
fn helm_release_spec(component: &Object, instance: &str, spec: &ComponentSpec) -> Value {
    let retries = json!({"strategy": {"name": "RetryOnFailure", "retryInterval": "30s"}});
    let source = json!({"kind": kinds::HELM_REPOSITORY.name, "name": instance});
    let mut fields = json!({
        "chart": {"spec": {"chart": spec.chart.name, "version": spec.chart.version, "sourceRef": source}},
        "releaseName": format!("{instance}-{}", spec.name),
        "interval": "5m",
        "timeout": spec.timeout,
        "serviceAccountName": spec.service_account_name,
        "install": retries,
        "upgrade": retries,
        "driftDetection": {"mode": "enabled"},
        "postRenderers": spec.dpu_taint.as_deref().map(crate::dpu::post_renderers),
    });
    drop_nulls(&mut fields);
    let mut values = spec.values.clone();
    if let Some((path, text)) = Integers::large(&json!(values)).target_path() {
        let name = integers_config_map(component, path, &text).name;
        fields["valuesFrom"] =
            json!([{"kind": "ConfigMap", "name": name, "valuesKey": INTEGERS, "targetPath": path}]);
        // Flux would merge these, as floats, over the integers again.
        values.retain(|key, value| {
            !value.is_number() || Integers::large(&json!({key: value})).target_path().is_none()
        });
    }
    fields["values"] = values.into();
    fields
}

/// Whether it is running its current spec, and is healthy.
fn is_ready(component: &Object) -> bool {
    let ready = component.ready_condition();
    ready.is_some_and(|ready| ready.is_true() && ready.is_for_generation(component.generation()))
}

/// A new spec waits for its dependencies, and must not take over another Helm release.
async fn check_can_release(
    reader: &ClusterReader<'_>,
    component: &Object,
    instance: &str,
    spec: &ComponentSpec,
) -> StepResult {
    let namespace = component.namespace();
    // A dependency that has not changed stays Ready, so indirect ones are checked too.
    let mut pending = spec.depends_on.clone();
    let mut seen = BTreeSet::new();
    while let Some(next) = pending.pop() {
        let name = ObjectRef::new(kinds::COMPONENT, namespace, &component_name(instance, &next));
        let found = reader.get(&name).await?.filter(|found| is_ready(found));
        let found = found.ok_or_else(|| NotReadyCause::Waiting(format!("waiting for {next}")))?;
        let indirect = found.spec::<ComponentSpec>().unwrap_or_default().depends_on;
        pending.extend(indirect.into_iter().filter(|name| seen.insert(name.clone())));
    }
    let release_name = format!("{instance}-{}", spec.name);
    for other in reader.list(&kinds::HELM_RELEASE, namespace, "").await? {
        let view: HelmReleaseView = other.spec_view();
        let is_same_release = view.release_name == release_name && view.kube_config.is_none();
        if is_same_release && other.name() != component.name() {
            let cause = "has a release of the same name; give the instance another name";
            return Err(NotReadyCause::Failed(format!("{} {cause}", other.object_ref())));
        }
    }
    Ok(())
}

/// Writes the Component's HelmRelease, and returns it. `current` is the one that exists now.
async fn apply_release(
    reader: &ClusterReader<'_>,
    observer: &Observer,
    component: &Object,
    current: Option<&Object>,
) -> StepResult<Arc<Object>> {
    let reject =
        || NotReadyCause::Rejected("only a ProductInstance may make or change a Component".into());
    let instance = component.label(INSTANCE_LABEL).ok_or_else(reject)?;
    let spec: ComponentSpec = component.spec().map_err(|_| reject())?;
    let digest = fingerprint(&json!(spec));
    if component.annotation(DIGEST) != Some(&digest) {
        return Err(reject());
    }
    if current.is_none_or(|release| release.annotation(DIGEST) != Some(&digest)) {
        check_can_release(reader, component, instance, &spec).await?;
    }
    let cluster = reader.cluster();
    let owners = &component.metadata.owner_references;
    if let Some((path, text)) = Integers::large(&json!(spec.values)).target_path() {
        let name = integers_config_map(component, path, &text);
        if reader.get(&name).await?.is_none() {
            let metadata = owned::metadata(&name, instance, owners.clone());
            let data = Some([(INTEGERS.into(), text)].into());
            let config_map = ConfigMap { metadata, data, ..Default::default() };
            cluster.apply(crate::MANAGER, &config_map).await?;
        }
    }
    let name = ObjectRef { kind: kinds::HELM_RELEASE, ..component.object_ref() };
    let mut metadata = owned::metadata(&name, instance, owners.clone());
    metadata.annotations =
        Some([(DIGEST.into(), digest), (DEPENDS_ON.into(), spec.depends_on.join(","))].into());
    let spec = helm_release_spec(component, instance, &spec);
    let written = create_or_replace(cluster, observer, &name, metadata, spec).await?;
    let values_source = |release: &Object| {
        Some(release.spec_view::<HelmReleaseView>().values_from.into_iter().next()?.name)
    };
    if let Some(old) = current.and_then(values_source)
        && old.starts_with(&format!("{}-{INTEGERS}-", component.name()))
        && Some(&old) != values_source(&written).as_ref()
    {
        cluster.delete(&ObjectRef::new(kinds::CONFIG_MAP, component.namespace(), &old)).await?;
    }
    Ok(written)
}

impl ComponentReconciler {
    pub fn new(clusters: Arc<Clusters>) -> Self {
        Self { clusters, release_generation: None, workloads: Vec::new() }
    }

    async fn assess(
        &mut self,
        reader: &ClusterReader<'_>,
        release: &Object,
    ) -> Result<Availability, ClusterError> {
        let health = assess_flux_object(reader, release, None, Timestamp::now()).await?;
        if matches!(health.state, NfState::Ready | NfState::NotReady) {
            self.correct_drift(reader, release, &health.workloads.unwrap_or_default()).await?;
        }
        Ok(match health.state {
            NfState::Ready => Ok(String::new()),
            NfState::Failed | NfState::Stalled => {
                Err(NotReadyCause::Failed(health.finding.summary()))
            }
            _ => Err(NotReadyCause::Waiting(health.finding.summary())),
        })
    }

    /// Flux detects drift only at its interval, so a changed or deleted workload requests a reconcile.
    async fn correct_drift(
        &mut self,
        reader: &ClusterReader<'_>,
        release: &Object,
        workloads: &[WorkloadRef],
    ) -> Result<(), ClusterError> {
        let mut observed = Vec::new();
        for workload in workloads {
            let found = reader.get(&workload.workload()).await?;
            observed.extend(found.map(|found| (found.uid().to_owned(), found.generation())));
        }
        if self.release_generation == Some(release.generation()) && self.workloads != observed {
            let request = json!({"metadata": {"annotations": {REQUESTED_AT: Timestamp::now()}}});
            reader.cluster().merge_patch(&release.object_ref(), &request).await?;
        }
        self.release_generation = Some(release.generation());
        self.workloads = observed;
        Ok(())
    }
}

impl Reconciler for ComponentReconciler {
    async fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue, ClusterError> {
        let component = handle.object().clone();
        let clusters = self.clusters.clone();
        if component.is_deleting() {
            return Ok(Requeue::OnChange);
        }
        let reader = ClusterReader::hub(&clusters, observer);
        let name = ObjectRef { kind: kinds::HELM_RELEASE, ..component.object_ref() };
        let mut release = reader.get(&name).await?;
        let applied = apply_release(&reader, observer, &component, release.as_deref()).await;
        let reconciled = applied.map(|written| release = Some(written));
        let available = match release.filter(|release| !release.is_deleting()) {
            Some(release) => self.assess(&reader, &release).await?,
            None => reconciled.clone().map(|()| String::new()),
        };
        let retry_at = reconciled.is_err().then(|| Instant::now() + RETRY);
        let mut status: ComponentStatus = component.status().unwrap_or_default();
        let generation = component.generation();
        status.observed_generation = generation;
        StatusReport::new(reconciled, available).write(&mut status.conditions, generation);
        handle.write_status(&status).await?;
        Ok(retry_at.map_or(Requeue::OnChange, Requeue::At))
    }
}
