//! Kustomization: build, apply, prune, and wait for health.

mod apply;
mod build;
mod confine;
mod remote_bases;
mod sops;
mod substitute;

use std::collections::BTreeMap;
use std::time::Duration;

use farside_api::ConditionStatus::{False, True, Unknown};
use farside_api::flux::{
    DeletionPolicy, HEALTHY, Inventory, KustomizationSpec, KustomizationStatus, Reason, SourceRef,
    non_empty,
};
use farside_api::{Kind, Object, ObjectRef, READY, RECONCILING, kinds, views};
use farside_cluster::{Cluster, ClusterReader, ObjectReader, data_value};
use serde::de::IgnoredAny;
use serde_json::Value;

use self::apply::Applier;
use self::build::{BuildInputs, build_tree};
pub use self::build::{build_kustomization, kustomize_build};
use self::sops::Decryptor;
use self::substitute::Variables;
use crate::controller::FluxReconciler;
use crate::dependencies;
use crate::error::{Outcome, ReconcileResult, retryable, target_error};
use crate::source::ReadySource;
use crate::target::DeliveryLocation;
use crate::wait::{HealthState, HealthTarget, HealthWait};

type Context<'a> = crate::context::Context<'a, KustomizationStatus>;

pub(crate) const MAX_CONCURRENT_APPLIES: usize = 16;

#[derive(Default)]
pub(crate) struct KustomizationReconciler {
    /// It outlives its deadline, so that a late recovery is seen at once.
    wait: Option<HealthWait>,
    /// What the last build decrypted.
    decrypted: farside_manifest::Redactor,
}

impl FluxReconciler for KustomizationReconciler {
    type Spec = KustomizationSpec;
    type Status = KustomizationStatus;
    const KIND: Kind = kinds::KUSTOMIZATION;
    const HAS_FINALIZER: bool = true;

    fn interval(spec: &Self::Spec) -> Duration {
        spec.interval.0
    }

    fn retry_interval(spec: &Self::Spec) -> Option<Duration> {
        Some(spec.retry_interval.unwrap_or(spec.interval).0)
    }

    async fn reconcile(&mut self, ctx: &mut Context<'_>, spec: &Self::Spec) -> ReconcileResult {
        ctx.health_rules()?;
        let allowed = [kinds::GIT_REPOSITORY, kinds::OCI_REPOSITORY];
        let name = ctx.source_name("spec.sourceRef", &spec.source_ref, &allowed)?;
        let source = ReadySource::get(ctx, &name, Reason::ArtifactFailed).await?;
        let revision = source.artifact.revision.as_str();
        let variables = Variables::load(ctx, &spec.post_build).await?;
        let decryptor = Decryptor::load(ctx, spec.decryption.as_ref()).await?;
        let inputs =
            (revision, &source.artifact.digest, variables.digest(), &decryptor.secret_version);
        let is_due = ctx.start_if_due(inputs);
        let inputs = BuildInputs { variables, decryptor };
        if is_due {
            self.wait = None;
            let is_behind = |dependency: &Object| behind_reason(dependency, &name, revision);
            dependencies::check(ctx, is_new(ctx, revision), is_behind).await?;
        } else if self.wait.is_none() {
            return Ok(Outcome::Idle);
        }
        let site = ctx.target_cluster(Reason::ReconciliationFailed).await?;
        let wait = match &mut self.wait {
            Some(wait) => wait,
            idle => {
                report_attempt(ctx, revision).await?;
                let queue = (ctx.object.namespace().into(), site.cluster().name().into());
                let _permit = ctx.engine.applies.get(queue).acquire_owned().await;
                // Boxed, so that one which waits for its permit takes little memory.
                let result = Box::pin(build_and_apply(ctx, spec, &source, &inputs, &site)).await;
                self.decrypted = inputs.decryptor.decrypted.lock().clone();
                idle.insert(result.map_err(|error| inputs.redact(error))?)
            }
        };

        match wait.check(&site).await? {
            HealthState::Waiting(pending) => {
                // A retry keeps showing why the last try failed.
                if !ctx.has_reason(READY, Reason::HealthCheckFailed) {
                    ctx.mark_progressing(&pending);
                    ctx.set_condition(HEALTHY, Unknown, Reason::Progressing, &pending);
                }
                Ok(Outcome::Waiting(wait.deadline))
            }
            HealthState::Failed(cause) => {
                let cause = self.decrypted.redact(&inputs.variables.secrets.redact(&cause));
                ctx.set_condition(HEALTHY, False, Reason::HealthCheckFailed, &cause);
                Err(retryable(Reason::HealthCheckFailed, cause))
            }
            HealthState::Healthy => {
                self.wait = None;
                let has_objects = !inventory(&ctx.status).is_empty();
                let has_checks =
                    if spec.wait { has_objects } else { !spec.health_checks.is_empty() };
                if has_checks {
                    let message = "every health check passed";
                    ctx.set_condition(HEALTHY, True, Reason::Succeeded, message);
                } else {
                    ctx.remove_condition(HEALTHY);
                }
                ctx.status.last_applied_revision = Some(revision.into());
                let message = format!("Applied revision: {revision}");
                ctx.mark_ready(Reason::ReconciliationSucceeded, &message);
                Ok(Outcome::Done)
            }
        }
    }

    async fn finalize(ctx: &mut Context<'_>, spec: &Self::Spec) -> ReconcileResult {
        if !prunes_on_deletion(spec) {
            return Ok(Outcome::Done);
        }
        let Some(site) = ctx.cluster_for_deletion().await? else { return Ok(Outcome::Done) };
        if ctx.start_if_due("finalize") {
            prune(ctx, spec, site.cluster(), inventory(&ctx.status)).await?;
        } else if ctx.schedule.due.is_some() {
            return Ok(Outcome::Idle);
        }
        // As in Flux, it lets go at the timeout.
        if let Some(left) = termination_time_left(ctx, spec).await {
            for name in inventory(&ctx.status) {
                let failed = |error| target_error(Reason::PruneFailed, &name.to_string(), error);
                if site.get(&name).await.map_err(failed)?.is_some()
                    && let Ok(Some(live)) = site.cluster().get(&name).await
                    && live.is_deleting()
                {
                    ctx.mark_progressing(&format!("waiting for the deletion of {name}"));
                    return Ok(Outcome::Waiting(tokio::time::Instant::now() + left));
                }
            }
        }
        Ok(Outcome::Done)
    }
}

fn prunes_on_deletion(spec: &KustomizationSpec) -> bool {
    match spec.deletion_policy {
        DeletionPolicy::Orphan => false,
        DeletionPolicy::MirrorPrune => spec.prune,
        DeletionPolicy::Delete | DeletionPolicy::WaitForTermination => true,
    }
}

/// How much longer a deletion waits for its objects to go. A dependency that is deleted with it
/// waits for this one, and so for them.
async fn termination_time_left(ctx: &Context<'_>, spec: &KustomizationSpec) -> Option<Duration> {
    let mut waits = spec.deletion_policy == DeletionPolicy::WaitForTermination;
    for name in dependencies::dependencies_of(&ctx.object) {
        let found = ctx.get_referenced(&name).await;
        waits |= matches!(found, Ok(Some(found)) if found.is_deleting());
    }
    let grace = (!spec.depends_on.is_empty()).then_some(dependencies::DELETION_GRACE);
    let deleted = ctx.object.metadata.deletion_timestamp.as_ref().map(|time| time.0);
    let waited = jiff::Timestamp::now().duration_since(deleted.unwrap_or_default());
    waits.then(|| spec.timeout()).or(grace)?.checked_sub(waited.try_into().unwrap_or_default())
}

async fn prune(
    ctx: &Context<'_>,
    spec: &KustomizationSpec,
    cluster: &Cluster,
    objects: Vec<ObjectRef>,
) -> ReconcileResult<()> {
    for name in Applier::new(cluster, &ctx.object, spec).prune(objects).await? {
        let message =
            format!("left {name} on {}: this Kustomization did not create it", cluster.name());
        ctx.handle.report_left_behind(ctx.observer, &message).await;
    }
    Ok(())
}

/// After a change of `kubeConfig`, does to the cluster that it was on what a deletion would.
async fn clean_up_old_cluster(
    ctx: &mut Context<'_>,
    spec: &KustomizationSpec,
    cluster: &Cluster,
) -> ReconcileResult<()> {
    let objects = inventory(&ctx.status);
    let delivered = ctx.locate_delivered(cluster, &objects).await?;
    match &delivered {
        DeliveryLocation::Here | DeliveryLocation::Nowhere => {}
        DeliveryLocation::On(old) if prunes_on_deletion(spec) => {
            prune(ctx, spec, old, objects).await?
        }
        DeliveryLocation::On(_) => {
            ctx.report_orphaned("spec.prune or spec.deletionPolicy keeps them").await
        }
        DeliveryLocation::Unreachable(cause) => ctx.report_orphaned(cause).await,
    }
    if !matches!(delivered, DeliveryLocation::Here) {
        ctx.status.inventory = None;
    }
    ctx.status.delivered_to = Some(ctx.delivered_to(cluster));
    Ok(())
}

fn is_new(ctx: &Context<'_>, revision: &str) -> bool {
    !ctx.is_generation_observed() || ctx.status.last_applied_revision.as_deref() != Some(revision)
}

fn inventory(status: &KustomizationStatus) -> Vec<ObjectRef> {
    status.inventory.as_ref().map(Inventory::objects).unwrap_or_default()
}

/// The keys of a ConfigMap or Secret, each with its text.
fn text_data(object: &Object) -> impl Iterator<Item = (String, String)> {
    object.view::<DataView>().data.into_keys().map(|key| {
        let value = data_value(object, &key).unwrap_or_default();
        (key, String::from_utf8_lossy(&value).into())
    })
}

views! {
    struct DataView { data: BTreeMap<String, IgnoredAny> }
    struct SpecView { source_ref: Option<SourceRef> }
    struct StatusView { last_applied_revision: Option<String> }
}

/// A dependency that reads the same source must have applied the same revision.
fn behind_reason(dependency: &Object, source: &ObjectRef, revision: &str) -> Option<String> {
    let SpecView { source_ref } = dependency.spec_view();
    let StatusView { last_applied_revision } = dependency.status_view();
    let is_behind = source_ref?.resolve(dependency.namespace()) == *source
        && last_applied_revision.as_deref() != Some(revision);
    is_behind.then(|| format!("has not applied {revision}"))
}

async fn report_attempt(ctx: &mut Context<'_>, revision: &str) -> ReconcileResult<()> {
    let is_retry = ctx.has_reason(RECONCILING, Reason::ProgressingWithRetry)
        && ctx.status.last_attempted_revision.as_deref() == Some(revision);
    ctx.status.last_attempted_revision = Some(revision.into());
    // A routine reconcile or a retry writes no status unless its outcome changes.
    if is_new(ctx, revision) && !is_retry {
        ctx.mark_progressing(&format!("applying revision {revision}"));
        ctx.remove_condition(HEALTHY);
        ctx.write_status().await?;
    }
    Ok(())
}

/// Builds, applies and prunes, and gives what is left to wait for.
async fn build_and_apply(
    ctx: &mut Context<'_>,
    spec: &KustomizationSpec,
    source: &ReadySource,
    inputs: &BuildInputs,
    site: &ClusterReader<'_>,
) -> ReconcileResult<HealthWait> {
    let revision = &source.artifact.revision;
    let is_new = is_new(ctx, revision);
    let tree = source.unpack(ctx.engine, |error| retryable(Reason::ArtifactFailed, error)).await?;
    let origin = format!("{} at {revision}", source.object.object_ref());
    let manifests =
        build_tree(&ctx.tools(), Some(&ctx.engine.fetcher), tree, &origin, spec, inputs).await?;
    clean_up_old_cluster(ctx, spec, site.cluster()).await?;
    let applied = apply_all(ctx, spec, site, manifests, is_new).await?;
    let namespace = non_empty(&spec.target_namespace).unwrap_or(ctx.object.namespace());
    let checks = spec.health_checks.iter().map(|check| check.resolve(namespace));
    // A Job that it has just applied may be gone already.
    let checks = checks.map(|name| {
        let same = applied.iter().find(|applied| applied.name.is(&name));
        same.cloned().unwrap_or(HealthTarget::new(name))
    });
    let mut pending = if spec.wait { applied } else { checks.collect() };
    // One that applies itself, as after `flux bootstrap`, would wait for ever.
    pending.retain(|target| !target.name.is(&ctx.object.object_ref()));
    HealthWait::start(site, pending, ctx.health_rules()?, spec.timeout(), Reason::HealthCheckFailed)
        .await
}

/// Gives the objects that were applied.
async fn apply_all(
    ctx: &mut Context<'_>,
    spec: &KustomizationSpec,
    site: &ClusterReader<'_>,
    manifests: Vec<Value>,
    is_new: bool,
) -> ReconcileResult<Vec<HealthTarget>> {
    let applier = Applier::new(site.cluster(), &ctx.object, spec);
    let earlier = inventory(&ctx.status);
    let mut desired = Vec::new();
    let mut applied = Vec::new();
    for stage in apply::stages(manifests) {
        let stage = applier.prepare(stage).await?;
        if is_new {
            applier.dry_run(&stage).await?;
        }
        // Listed before they are made, so that a crash orphans nothing.
        desired.extend(stage.iter().map(ObjectRef::from_manifest));
        if !stage.is_empty() {
            ctx.status.inventory = Some(Inventory::from_objects(desired.iter().chain(&earlier)));
            ctx.write_status().await?;
        }
        applied.extend(applier.apply(&stage).await?);
    }
    if spec.prune {
        let dropped = earlier.into_iter().filter(|old| !desired.iter().any(|new| old.is(new)));
        prune(ctx, spec, site.cluster(), dropped.collect()).await?;
    }
    ctx.status.inventory = Some(Inventory::from_objects(&desired));
    Ok(applied)
}
