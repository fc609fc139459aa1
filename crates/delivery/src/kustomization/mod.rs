//! Kustomization: build, apply, prune, and wait for health.

mod apply;
mod build;
mod confine;
mod sops;
mod substitute;

use std::time::Duration;

use farside_api::flux::{
    DeletionPolicy, HEALTHY, Inventory, KustomizationSpec, KustomizationStatus, Reason, SourceRef,
    given,
};
use farside_api::{GoDuration, Kind, Object, ObjectRef, READY, RECONCILING, Truth, kinds};
use farside_cluster::Cluster;
use farside_cluster::{Live, Objects};
use serde::Deserialize;
use serde_json::Value;

use self::apply::Applier;
use self::build::Fillings;
pub(crate) use self::build::build_plain;
use self::sops::Decryptor;
use self::substitute::Variables;
use crate::dependencies;
use crate::driver::{Delivery, Outcome};
use crate::halt::Halt;
use crate::source::Available;
use crate::target::Delivered;
use crate::wait::Checked;
use crate::wait::{Progress, Wait};

type Pass<'a> = crate::pass::Pass<'a, KustomizationStatus>;

#[derive(Default)]
pub(crate) struct Kustomization {
    /// It outlives its deadline, so that a late recovery is seen at once.
    wait: Option<Wait>,
    /// What the round's build decrypted.
    revealed: farside_manifest::Secrets,
}

impl Delivery for Kustomization {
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

    async fn deliver(&mut self, pass: &mut Pass<'_>, spec: &Self::Spec) -> Result<Outcome, Halt> {
        pass.health_rules()?;
        let name = pass.source_name(
            "spec.sourceRef",
            &spec.source_ref,
            &[kinds::GIT_REPOSITORY, kinds::OCI_REPOSITORY],
        )?;
        let source = Available::of(pass, &name, Reason::ArtifactFailed).await?;
        let revision = source.artifact.revision.as_str();
        let variables = Variables::of(pass, &spec.post_build).await?;
        let decryptor = Decryptor::of(pass, spec.decryption.as_ref()).await?;
        let begins = pass.begins((
            revision,
            &source.artifact.digest,
            variables.digest(),
            &decryptor.secret_version,
        ));
        let fillings = Fillings { variables, decryptor };
        if begins {
            self.wait = None;
            dependencies::check(pass, is_new(pass, revision), |dependency| {
                lags(dependency, &name, revision)
            })
            .await?;
        } else if self.wait.is_none() {
            return Ok(Outcome::Idle);
        }
        let site = pass.target(Reason::ReconciliationFailed).await?;
        let wait = match &mut self.wait {
            Some(wait) => wait,
            idle => {
                let round = start_round(pass, spec, &source, &fillings, &site).await;
                self.revealed = fillings.decryptor.revealed.lock().clone();
                idle.insert(round.map_err(|halt| fillings.redact(halt))?)
            }
        };

        match wait.look(&site, Reason::HealthCheckFailed).await? {
            Progress::Waiting(awaited) => {
                // A retry keeps showing why the last try failed.
                if !pass.has_reason(READY, Reason::HealthCheckFailed) {
                    pass.progress(&awaited);
                    pass.set(HEALTHY, Truth::Unknown, Reason::Progressing, &awaited);
                }
                Ok(Outcome::Waiting(wait.deadline))
            }
            Progress::Failed(cause) => {
                let cause = self.revealed.redact(&fillings.variables.secrets.redact(&cause));
                pass.set(HEALTHY, Truth::False, Reason::HealthCheckFailed, &cause);
                Err(Halt::Failed(Reason::HealthCheckFailed, cause))
            }
            Progress::Healthy => {
                self.wait = None;
                if spec.wait || !spec.health_checks.is_empty() {
                    pass.set(HEALTHY, Truth::True, Reason::Succeeded, "every health check passed");
                } else {
                    pass.clear(HEALTHY);
                }
                pass.status.last_applied_revision = Some(revision.into());
                pass.succeed(
                    Reason::ReconciliationSucceeded,
                    &format!("Applied revision: {revision}"),
                );
                Ok(Outcome::Done)
            }
        }
    }

    fn has_delivered(status: &Self::Status) -> bool {
        !inventory(status).is_empty()
    }

    async fn withdraw(pass: &mut Pass<'_>, spec: &Self::Spec) -> Result<Outcome, Halt> {
        if !prunes_on_deletion(spec) {
            return Ok(Outcome::Done);
        }
        let Some(access) = pass.access_for_deletion().await? else {
            pass.leave_behind("that Secret is gone").await;
            return Ok(Outcome::Done);
        };
        let site = pass.target_by(&access, Reason::ReconciliationFailed).await?;
        if pass.begins("withdraw") {
            prune(pass, spec, site.cluster(), inventory(&pass.status)).await?;
        } else if pass.schedule.due.is_some() {
            return Ok(Outcome::Idle);
        }
        let deleted =
            pass.object.metadata.deletion_timestamp.as_ref().map(|time| time.0).unwrap_or_default();
        let waited =
            Duration::try_from(jiff::Timestamp::now().duration_since(deleted)).unwrap_or_default();
        // As in Flux, it lets go at the timeout.
        if let Some(left) =
            termination_timeout(pass, spec).await?.and_then(|timeout| timeout.checked_sub(waited))
        {
            for name in inventory(&pass.status) {
                let live = site
                    .get(&name)
                    .await
                    .map_err(|error| Halt::at_target(Reason::PruneFailed, &name, &error))?;
                let live = if live.is_some() {
                    site.cluster().get(&name).await.unwrap_or_default()
                } else {
                    None
                };
                if live.is_some_and(|live| live.is_deleting()) {
                    pass.progress(&format!("waiting for {name} to go"));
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

/// How long a deletion waits for its objects to go. A dependency that is deleted with it waits for
/// this one, and so for them.
async fn termination_timeout(
    pass: &Pass<'_>,
    spec: &KustomizationSpec,
) -> Result<Option<Duration>, Halt> {
    let mut waits = spec.deletion_policy == DeletionPolicy::WaitForTermination;
    for name in dependencies::dependencies_of(&pass.object) {
        waits |= pass
            .referred(&name)
            .await
            .is_ok_and(|found| found.is_some_and(|found| found.is_deleting()));
    }
    let grace = (!spec.depends_on.is_empty()).then_some(dependencies::DELETION_GRACE);
    Ok(waits.then(|| spec.timeout()).or(grace))
}

async fn prune(
    pass: &Pass<'_>,
    spec: &KustomizationSpec,
    cluster: &Cluster,
    objects: Vec<ObjectRef>,
) -> Result<(), Halt> {
    for name in Applier::new(cluster, &pass.object, spec).prune(objects).await? {
        let message =
            format!("left {name} on {}: this Kustomization did not create it", cluster.name());
        pass.subject.report_left_behind(pass.observer, &message).await;
    }
    Ok(())
}

/// After a change of `kubeConfig`, does to the cluster that it was on what a deletion would.
async fn leave_old_cluster(
    pass: &mut Pass<'_>,
    spec: &KustomizationSpec,
    cluster: &Cluster,
) -> Result<(), Halt> {
    let objects = inventory(&pass.status);
    let delivered = pass.locate(cluster, &objects).await?;
    match &delivered {
        Delivered::Here | Delivered::Nowhere => {}
        Delivered::On(old) if prunes_on_deletion(spec) => prune(pass, spec, old, objects).await?,
        Delivered::On(_) => pass.leave_behind("spec.prune or spec.deletionPolicy keeps them").await,
        Delivered::OutOfReach(why) => pass.leave_behind(why).await,
    }
    if !matches!(delivered, Delivered::Here) {
        pass.status.inventory = None;
    }
    pass.status.delivered_to = Some(pass.delivered_to(cluster));
    Ok(())
}

fn is_new(pass: &Pass<'_>, revision: &str) -> bool {
    !pass.is_observed() || pass.status.last_applied_revision.as_deref() != Some(revision)
}

fn inventory(status: &KustomizationStatus) -> Vec<ObjectRef> {
    status.inventory.as_ref().map(Inventory::objects).unwrap_or_default()
}

/// A dependency that reads the same source must have applied the same revision.
fn lags(dependency: &Object, source: &ObjectRef, revision: &str) -> Option<String> {
    let its_source = SourceRef::deserialize(dependency.at("/spec/sourceRef")?).ok()?;
    let is_behind = its_source.seen_from(dependency.namespace()) == *source
        && dependency.text("/status/lastAppliedRevision") != Some(revision);
    is_behind.then(|| format!("has not applied {revision}"))
}

/// Builds, applies and prunes, and gives what is left to wait for.
async fn start_round(
    pass: &mut Pass<'_>,
    spec: &KustomizationSpec,
    source: &Available,
    fillings: &Fillings,
    site: &Live<'_>,
) -> Result<Wait, Halt> {
    let revision = &source.artifact.revision;
    let is_new = is_new(pass, revision);
    let is_retry = pass.has_reason(RECONCILING, Reason::ProgressingWithRetry)
        && pass.status.last_attempted_revision.as_ref() == Some(revision);
    pass.status.last_attempted_revision = Some(revision.clone());
    // A routine pass and a retry are no news, and cost no write unless their outcome is.
    if is_new && !is_retry {
        pass.progress(&format!("applying revision {revision}"));
        pass.clear(HEALTHY);
        pass.save().await?;
    }

    let manifests = build::build(pass.engine, &pass.tools(), source, spec, fillings).await?;
    leave_old_cluster(pass, spec, site.cluster()).await?;
    let applied =
        tokio::time::timeout(spec.timeout(), apply_all(pass, spec, site, manifests, is_new)).await;
    let applied = applied.map_err(|_| {
        let message =
            format!("applying took more than {}; raise spec.timeout", GoDuration(spec.timeout()));
        Halt::Failed(Reason::ReconciliationFailed, message)
    })??;
    let namespace = given(&spec.target_namespace).unwrap_or(pass.object.namespace());
    let checked = spec.health_checks.iter().map(|check| check.seen_from(namespace));
    // A Job that it has just applied may be gone already.
    let checked = checked.map(|name| {
        applied
            .iter()
            .find(|applied| applied.name.is(&name))
            .cloned()
            .unwrap_or(Checked::named(name))
    });
    let checked: Vec<_> = checked.collect();
    let awaited = if spec.wait { applied } else { checked };
    Wait::begin(site, awaited, pass.health_rules()?, spec.timeout(), Reason::HealthCheckFailed)
        .await
}

/// Gives the objects that were applied.
async fn apply_all(
    pass: &mut Pass<'_>,
    spec: &KustomizationSpec,
    site: &Live<'_>,
    manifests: Vec<Value>,
    is_new: bool,
) -> Result<Vec<Checked>, Halt> {
    let (applier, earlier) =
        (Applier::new(site.cluster(), &pass.object, spec), inventory(&pass.status));
    let (mut wanted, mut applied) = (Vec::new(), Vec::new());
    for stage in apply::stages(manifests) {
        let stage = applier.prepare(stage).await?;
        if is_new {
            applier.rehearse(&stage).await?;
        }
        // Listed before they are made, so that a crash orphans nothing.
        wanted.extend(stage.iter().map(ObjectRef::of_manifest));
        if !stage.is_empty() {
            pass.status.inventory = Some(Inventory::of(wanted.iter().chain(&earlier)));
            pass.save().await?;
        }
        applied.extend(applier.apply(&stage).await?);
    }
    if spec.prune {
        let dropped = earlier.into_iter().filter(|old| !wanted.iter().any(|new| old.is(new)));
        prune(pass, spec, site.cluster(), dropped.collect()).await?;
    }
    pass.status.inventory = Some(Inventory::of(&wanted));
    Ok(applied)
}
