//! The controller of a Component: one HelmRelease, written once those that it depends on are Ready.
//!
//! The instance owns that HelmRelease, so deleting a Component disturbs nothing that runs.

use std::sync::Arc;
use std::time::Duration;

use farside_api::flux::REQUESTED_AT;
use farside_api::nephio::NfState;
use farside_api::product::{ComponentSpec, ComponentStatus};
use farside_api::{Object, ObjectRef, READY, fingerprint, kinds};
use farside_cluster::{
    ClusterError, Clusters, Live, Next, Objects, Observer, Reconciler, Subject, drop_nulls,
};
use farside_diagnose::{Footprint, judge};
use farside_manifest::Integers;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::owned::{DIGEST, INSTANCE, NEEDS, part_name, put};
use crate::standing::{Availability, Short, Standing};

const RETRY: Duration = Duration::from_secs(10);

pub(crate) struct Keeper {
    clusters: Arc<Clusters>,
    /// Its workloads' uids and generations, as last seen under one generation of the HelmRelease.
    seen: Option<(i64, Value)>,
}

/// The key of the ConfigMap that gives a release its large integers, which Helm would garble.
const INTEGERS: &str = "integers";

/// New integers get a new ConfigMap, so that the HelmRelease changes all at once.
fn integers_holder(component: &Object, path: &str, text: &str) -> ObjectRef {
    let name = format!("{}-{INTEGERS}-{}", component.name(), fingerprint(&json!([path, text])));
    ObjectRef::new(kinds::CONFIG_MAP, component.namespace(), &name)
}

fn helm_release(component: &Object, instance: &str, spec: &ComponentSpec) -> Value {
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
        "postRenderers": spec.dpu_taint.as_deref().map(crate::placement::post_renderers),
    });
    drop_nulls(&mut fields);
    fields["values"] = json!(spec.values);
    let integers = Integers::large(&fields["values"]);
    if let Some((path, text)) = integers.target_path() {
        let holder = integers_holder(component, path, &text).name;
        fields["valuesFrom"] = json!([{"kind": "ConfigMap", "name": holder, "valuesKey": INTEGERS, "targetPath": path}]);
        // Flux would lay these floats over the integers again.
        if let Value::Object(values) = &mut fields["values"] {
            values.retain(|key, value| {
                !value.is_number() || Integers::large(&json!({key: value})).target_path().is_none()
            });
        }
    }
    let metadata = json!({
        "labels": {INSTANCE: instance},
        "annotations": {DIGEST: component.annotation(DIGEST), NEEDS: spec.depends_on.join(",")},
        "ownerReferences": component.metadata.owner_references,
    });
    ObjectRef { kind: kinds::HELM_RELEASE, ..component.reference() }
        .manifest(json!({"metadata": metadata, "spec": fields}))
}

/// Whether it runs, healthily, the spec that its instance gave it.
pub(crate) fn is_ready(component: &Object) -> bool {
    let conditions = component.conditions();
    conditions
        .get(READY)
        .is_some_and(|ready| ready.is_true() && ready.describes(component.generation()))
}

async fn deliver(
    live: &Live<'_>,
    observer: &Observer,
    component: &Object,
    release: &mut Option<Arc<Object>>,
) -> Result<(), Short> {
    let foreign = || Short::Refused("only a ProductInstance may make or change a Component".into());
    let instance = component.label(INSTANCE).ok_or_else(foreign)?;
    let spec: ComponentSpec = component.spec().map_err(|_| foreign())?;
    if component.annotation(DIGEST) != Some(&fingerprint(&json!(spec))) {
        return Err(foreign());
    }
    let manifest = helm_release(component, instance, &spec);
    if release.as_ref().is_none_or(|found| found.annotation(DIGEST) != component.annotation(DIGEST))
    {
        // A part that has not changed stays Ready, so those behind it are looked at too.
        let (mut unseen, mut seen) = (spec.depends_on.clone(), std::collections::BTreeSet::new());
        while let Some(part) = unseen.pop() {
            let name = ObjectRef::new(
                kinds::COMPONENT,
                component.namespace(),
                &part_name(instance, &part),
            );
            let found = live.get(&name).await?.filter(|found| is_ready(found));
            let found = found.ok_or_else(|| Short::Waiting(format!("waiting for {part}")))?;
            let behind =
                found.items("/spec/dependsOn").iter().filter_map(Value::as_str).map(String::from);
            unseen.extend(behind.filter(|own| seen.insert(own.clone())));
        }
        let all = live.list(&kinds::HELM_RELEASE, component.namespace(), "").await?;
        let clashes = |other: &&Arc<Object>| {
            other.name() != component.name()
                && other.body["spec"]["releaseName"] == manifest["spec"]["releaseName"]
                && other.at("/spec/kubeConfig").is_none()
        };
        if let Some(other) = all.iter().find(clashes) {
            return Err(Short::Failed(format!(
                "{} has a release of the same name; name the instance otherwise",
                other.reference()
            )));
        }
    }
    if let Some((path, text)) = Integers::large(&json!(spec.values)).target_path() {
        let holder = integers_holder(component, path, &text);
        if live.get(&holder).await?.is_none() {
            let metadata = json!({"labels": {INSTANCE: instance}, "ownerReferences": component.metadata.owner_references});
            live.cluster()
                .apply(
                    crate::MANAGER,
                    &holder.manifest(json!({"metadata": metadata, "data": {INTEGERS: text}})),
                )
                .await?;
        }
    }
    let written = put(live.cluster(), observer, manifest).await?;
    let holder_of = |release: &Object| release.text("/spec/valuesFrom/0/name").map(String::from);
    let is_stale = |old: &String| {
        old.starts_with(&format!("{}-{INTEGERS}-", component.name()))
            && Some(old) != holder_of(&written).as_ref()
    };
    if let Some(old) = release.as_deref().and_then(holder_of).filter(is_stale) {
        live.cluster()
            .delete(&ObjectRef::new(kinds::CONFIG_MAP, component.namespace(), &old))
            .await?;
    }
    *release = Some(written);
    Ok(())
}

impl Keeper {
    pub fn new(clusters: Arc<Clusters>) -> Self {
        Self { clusters, seen: None }
    }

    async fn assess(
        &mut self,
        live: &Live<'_>,
        release: &Object,
    ) -> Result<Availability, ClusterError> {
        let verdict = judge(live, release, None, Timestamp::now()).await?;
        if matches!(verdict.state, NfState::Ready | NfState::NotReady) {
            self.heal(live, release, &verdict.footprints.unwrap_or_default()).await?;
        }
        Ok(match verdict.state {
            NfState::Ready => Ok(String::new()),
            NfState::Failed | NfState::Stalled => Err(Short::Failed(verdict.finding.summary())),
            _ => Err(Short::Waiting(verdict.finding.summary())),
        })
    }

    /// Flux looks for drift at its interval. When a workload is changed or deleted, it is asked to look now.
    async fn heal(
        &mut self,
        live: &Live<'_>,
        release: &Object,
        workloads: &[Footprint],
    ) -> Result<(), ClusterError> {
        let mut now = Vec::new();
        for workload in workloads {
            now.extend(
                live.get(&workload.workload())
                    .await?
                    .map(|found| json!([found.uid(), found.generation()])),
            );
        }
        let now = json!(now);
        if self
            .seen
            .as_ref()
            .is_some_and(|(generation, seen)| *generation == release.generation() && *seen != now)
        {
            let request = json!({"metadata": {"annotations": {REQUESTED_AT: Timestamp::now()}}});
            live.cluster().merge(&release.reference(), &request).await?;
        }
        self.seen = Some((release.generation(), now));
        Ok(())
    }
}

impl Reconciler for Keeper {
    async fn pass(
        &mut self,
        subject: &mut Subject,
        observer: &Observer,
    ) -> Result<Next, ClusterError> {
        let (component, clusters) = (subject.object().clone(), self.clusters.clone());
        if component.is_deleting() {
            return Ok(Next::OnChange);
        }
        let live = Live::hub(&clusters, observer);
        let mut release =
            live.get(&ObjectRef { kind: kinds::HELM_RELEASE, ..component.reference() }).await?;
        let reconciled = deliver(&live, observer, &component, &mut release).await;
        let available = match (release.filter(|found| !found.is_deleting()), &reconciled) {
            (Some(release), _) => self.assess(&live, &release).await?,
            (None, reconciled) => reconciled.clone().map(|()| String::new()),
        };
        let next =
            if reconciled.is_ok() { Next::OnChange } else { Next::At(Instant::now() + RETRY) };
        let mut status: ComponentStatus = component.status().unwrap_or_default();
        status.observed_generation = component.generation();
        Standing { reconciled, available, rest: Ok(()), more: Vec::new() }
            .write(&mut status.conditions, component.generation());
        subject.write_status(&status).await?;
        Ok(next)
    }
}
