//! Sources: fetch something, keep it in the store, and publish it as the artifact.

mod git;
mod handover;
mod helm;
mod lost_artifacts;
mod oci;
pub(crate) mod verification;

use std::sync::Arc;

use farside_api::flux::{Artifact, LocalRef, Reason, SOURCE_VERIFIED, SourceStatus};
use farside_api::{ConditionStatus, GoDuration, Object, ObjectRef, READY, kinds};
use farside_fetch::local::disk_error;
use farside_fetch::{DEFAULT_TIMEOUT, Fetched, SourceSecrets};
pub(crate) use git::GitRepositoryReconciler;
pub use handover::withdraw_artifacts;
pub(crate) use helm::HelmRepositoryReconciler;
use jiff::Timestamp;
pub(crate) use lost_artifacts::LostArtifacts;
pub(crate) use oci::OciRepositoryReconciler;

use crate::Engine;
use crate::context::{self, Schedule};
use crate::error::{Outcome, ReconcileError, ReconcileResult, blocked, retryable};
use crate::status::FluxStatus;

const ARTIFACT_IN_STORAGE: &str = "ArtifactInStorage";
const STORE_SCHEME: &str = "store:";
const FETCH_FAILED: &str = "FetchFailed";

type Context<'a> = context::Context<'a, SourceStatus>;

pub(crate) async fn read_secrets(
    ctx: &context::Context<'_, impl FluxStatus>,
    namespace: &str,
    secret_ref: &Option<LocalRef>,
    cert_secret_ref: &Option<LocalRef>,
) -> ReconcileResult<SourceSecrets> {
    let mut secrets = SourceSecrets::default();
    for (field, reference, secret) in [
        ("secretRef", secret_ref, &mut secrets.login),
        ("certSecretRef", cert_secret_ref, &mut secrets.certificates),
    ] {
        let Some(reference) = reference else { continue };
        let name = ObjectRef::new(kinds::SECRET, namespace, &reference.name);
        let missing = format!("{name} does not exist; create it, or correct spec.{field}");
        let found = ctx.get_referenced(&name).await?;
        *secret = Some(found.ok_or(blocked(Reason::AuthenticationFailed, missing))?);
    }
    Ok(secrets)
}

/// Without its Secrets, a source cannot fetch.
async fn own_secrets(
    ctx: &mut Context<'_>,
    secret_ref: &Option<LocalRef>,
    cert_secret_ref: &Option<LocalRef>,
) -> ReconcileResult<SourceSecrets> {
    let secrets = read_secrets(ctx, ctx.object.namespace(), secret_ref, cert_secret_ref).await;
    if let Err(ReconcileError::Blocked(reason, error)) = &secrets {
        ctx.set_condition(FETCH_FAILED, ConditionStatus::True, *reason, error);
    }
    secrets
}

/// Fetches and stores a source's artifact, if that is due. `fetch` is told the stored revision,
/// unless that must be verified again. `keys` is the version of the Secret that verifies it.
async fn reconcile_artifact<F: Future<Output = ReconcileResult<Fetched>>>(
    ctx: &mut Context<'_>,
    url: &str,
    secrets: &SourceSecrets,
    keys: Option<String>,
    timeout: Option<GoDuration>,
    fetch: impl FnOnce(Option<String>) -> F,
) -> ReconcileResult {
    // A query may hold a signature.
    let url = url.split('?').next().unwrap_or(url);
    let store = &ctx.engine.store;
    let owner = ctx.object.uid().to_owned();
    ctx.engine.lost_artifacts.subscribe(ctx.observer, &ctx.object);
    let is_stored = |artifact: &Artifact| store.has(&owner, &artifact.digest);
    let is_lost = !ctx.status.artifact.as_ref().is_none_or(is_stored);
    // One that is failing keeps its backoff.
    if is_lost && ctx.has_reason(READY, Reason::Succeeded) {
        *ctx.schedule = Schedule::default();
    }
    let inputs = (secrets.resource_versions(), keys);
    let is_verified = ctx
        .condition(SOURCE_VERIFIED)
        .is_none_or(|verified| verified.is_true() && ctx.has_inputs(&inputs));
    if !ctx.start_if_due(inputs) {
        return Ok(Outcome::Idle);
    }
    if ctx.condition(READY).is_none() {
        ctx.mark_progressing(&format!("fetching {url}"));
        ctx.write_status().await?;
    }
    // A changed spec may make another artifact of the same revision.
    let stored =
        ctx.status.artifact.as_ref().filter(|_| ctx.is_generation_observed() && is_verified);
    let stored = stored.filter(|stored| is_stored(stored)).map(|stored| stored.revision.clone());
    let timeout = timeout.unwrap_or(GoDuration(DEFAULT_TIMEOUT));
    let fetched = tokio::time::timeout(timeout.0, fetch(stored)).await.unwrap_or_else(|_| {
        let message =
            format!("{url} did not deliver in {timeout}; check it, or raise spec.timeout");
        Err(retryable(Reason::Failed, message))
    });
    if let Err(ReconcileError::Failed(reason, error)) = &fetched
        && !error.is_permanent()
        && !verification::is_refusal(*reason)
    {
        ctx.set_condition(FETCH_FAILED, ConditionStatus::True, *reason, error);
    }
    let Fetched { revision, content } = fetched?;
    let message = format!("stored revision {revision}");
    if let Some(content) = content {
        let blob = store.put(&owner, &content).map_err(disk_error);
        let blob = blob.map_err(|error| retryable(Reason::StorageOperationFailed, error))?;
        if ctx.has_reason(READY, Reason::Succeeded)
            && ctx.status.artifact.as_ref().is_some_and(|stored| stored.revision != revision)
        {
            ctx.handle.record_event_at(true, Reason::NewArtifact, &message, Some(&revision));
        }
        ctx.status.artifact = Some(Artifact {
            revision,
            digest: blob.digest,
            url: format!("{STORE_SCHEME}{}", blob.path),
            path: blob.path,
            size: content.len() as i64,
            // It changes even for a revision that is stored again, which wakes those who wait.
            last_update_time: Timestamp::now(),
        });
    }
    ctx.remove_condition(FETCH_FAILED);
    ctx.set_condition(ARTIFACT_IN_STORAGE, ConditionStatus::True, Reason::Succeeded, &message);
    ctx.mark_ready(Reason::Succeeded, &message);
    Ok(Outcome::Done)
}

/// A source whose artifact is in the store.
pub(crate) struct ReadySource {
    pub object: Arc<Object>,
    pub artifact: Artifact,
    /// The reason that its consumer reports while the artifact is missing.
    reason: Reason,
}

impl ReadySource {
    /// Is blocked, with `reason`, until the source has an artifact.
    pub async fn get(
        ctx: &context::Context<'_, impl FluxStatus>,
        name: &ObjectRef,
        reason: Reason,
    ) -> ReconcileResult<Self> {
        let missing = |cause| blocked(reason, format!("source artifact not found: {name} {cause}"));
        let object = ctx.get_referenced(name).await?.ok_or_else(|| missing("does not exist"))?;
        let artifact = object.status::<SourceStatus>().ok().and_then(|status| status.artifact);
        let artifact = artifact.ok_or_else(|| missing("has fetched nothing yet"))?;
        // Its artifact may be of another branch, tag or address than its spec now names.
        let conditions = object.conditions();
        let stored = conditions.get(ARTIFACT_IN_STORAGE);
        let is_current = stored.is_some_and(|stored| stored.is_for_generation(object.generation()));
        if !is_current && !object.is_suspended() {
            return Err(missing("has not fetched its present spec"));
        }
        let source = Self { object, artifact, reason };
        let is_stored = ctx.engine.store.has(source.object.uid(), &source.artifact.digest);
        if is_stored { Ok(source) } else { Err(source.report_lost(ctx.engine)) }
    }

    pub fn read_artifact(&self, engine: &Engine) -> ReconcileResult<Vec<u8>> {
        let content = engine.store.get(self.object.uid(), &self.artifact.digest);
        content.ok_or_else(|| self.report_lost(engine))
    }

    /// `unreadable` reports an artifact that is not an archive.
    pub async fn unpack(
        &self,
        engine: &Engine,
        unreadable: impl FnOnce(farside_api::Error) -> ReconcileError,
    ) -> ReconcileResult<Arc<farside_manifest::Tree>> {
        let unpack = async {
            farside_fetch::local::unpack(self.read_artifact(engine)?).await.map_err(unreadable)
        };
        let key = format!("{} {}", self.object.uid(), self.artifact.digest);
        engine.trees.get_or_make(key, unpack).await
    }

    fn report_lost(&self, engine: &Engine) -> ReconcileError {
        engine.lost_artifacts.report(&self.object);
        let name = self.object.object_ref();
        let message = format!(
            "source artifact not found: the copy of {name} is damaged or gone, and is being fetched again"
        );
        blocked(self.reason, message)
    }
}
