//! Sources: fetch something, keep it in the store, and publish it as the artifact.

mod charts;
mod git;
mod ignore;
mod index;
mod keys;
mod losses;
mod oci;
mod registry;
mod web;

use std::sync::Arc;
use std::time::Duration;

use farside_api::flux::{Artifact, Reason, SourceStatus};
use farside_api::{GoDuration, Object, ObjectRef, READY, Truth};
use jiff::Timestamp;
use url::Url;

pub(crate) use charts::Shelf;
pub(crate) use git::{GitRepository, fetch_commit};
pub(crate) use ignore::Patterns;
pub(crate) use index::{HelmRepository, Listing, listings};
pub(crate) use keys::Keys;
pub(crate) use losses::Losses;
pub(crate) use oci::OciRepository;
use web::Remote;
pub(crate) use web::Web;

use crate::Engine;
use crate::driver::{Outcome, Status};
use crate::halt::Halt;
use crate::pass::{Pass, Schedule};
use crate::tool::disk_error;

const IN_STORAGE: &str = "ArtifactInStorage";
const FETCH_FAILED: &str = "FetchFailed";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// A revision, and its content unless the store has it already.
struct Fetched {
    revision: String,
    content: Option<Vec<u8>>,
}

fn checked_url(parsed: Result<Url, &str>) -> Result<Url, Halt> {
    parsed.map_err(|why| Halt::Stalled(Reason::URLInvalid, format!("spec.url {why}")))
}

/// One round of a source. `fetch` is told which revision is stored.
async fn refresh<F: Future<Output = Result<Fetched, Halt>>>(
    pass: &mut Pass<'_, SourceStatus>,
    url: &str,
    keys: &Keys,
    timeout: Option<GoDuration>,
    fetch: impl FnOnce(Option<String>) -> F,
) -> Result<Outcome, Halt> {
    let (store, owner) = (&pass.engine.store, pass.object.uid().to_owned());
    pass.engine.losses.follow(pass.observer, &pass.object);
    let is_lost = pass.status.artifact.as_ref().is_some_and(|own| !store.has(&owner, &own.digest));
    // One that is failing keeps its pauses.
    if is_lost && pass.has_reason(READY, Reason::Succeeded) {
        *pass.schedule = Schedule::default();
    }
    if !pass.begins(keys.version()) {
        return Ok(Outcome::Idle);
    }
    if pass.condition(READY).is_none() {
        pass.progress(&format!("fetching {url}"));
        pass.save().await?;
    }
    // A changed spec may make another artifact of the same revision.
    let stored = pass
        .status
        .artifact
        .as_ref()
        .filter(|artifact| pass.is_observed() && store.has(&owner, &artifact.digest));
    let timeout = timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0);
    let fetched =
        tokio::time::timeout(timeout, fetch(stored.map(|artifact| artifact.revision.clone())))
            .await;
    let fetched = fetched.unwrap_or_else(|_| {
        let message = format!(
            "{url} did not deliver in {}; check it, or raise spec.timeout",
            GoDuration(timeout)
        );
        Err(Halt::Failed(Reason::Failed, message))
    });
    if let Err(Halt::Failed(reason, message)) = &fetched {
        pass.set(FETCH_FAILED, Truth::True, reason, message);
    }
    let Fetched { revision, content } = fetched?;
    let message = format!("stored revision {revision}");
    if let Some(content) = content {
        let blob = store
            .put(&owner, &content)
            .map_err(|e| Halt::Failed(Reason::StorageOperationFailed, disk_error(e)))?;
        pass.status.artifact = Some(Artifact {
            revision,
            digest: blob.digest,
            url: format!("store:{}", blob.path),
            path: blob.path,
            size: content.len() as i64,
            // It changes even for a revision that is stored again, which wakes those who wait.
            last_update_time: Timestamp::now(),
        });
    }
    pass.clear(FETCH_FAILED);
    pass.set(IN_STORAGE, Truth::True, Reason::Succeeded, &message);
    pass.succeed(Reason::Succeeded, &message);
    Ok(Outcome::Done)
}

/// A source whose artifact is in the store.
pub(crate) struct Available {
    pub source: Arc<Object>,
    pub artifact: Artifact,
    /// With which its reader waits.
    reason: Reason,
}

impl Available {
    /// Waits, with `reason`, for the source to have an artifact.
    pub async fn of<S: Status>(
        pass: &Pass<'_, S>,
        name: &ObjectRef,
        reason: Reason,
    ) -> Result<Self, Halt> {
        let lacking =
            |why| Halt::Blocked(reason, format!("source artifact not found: {name} {why}"));
        let source = pass.referred(name).await?.ok_or_else(|| lacking("does not exist"))?;
        let artifact = source.status::<SourceStatus>().ok().and_then(|status| status.artifact);
        let artifact = artifact.ok_or_else(|| lacking("has fetched nothing yet"))?;
        // Its artifact may be of another branch, tag or address than its spec now names.
        let conditions = source.conditions();
        let is_current =
            conditions.get(IN_STORAGE).is_some_and(|stored| stored.describes(source.generation()));
        if !is_current && !source.is_suspended() {
            return Err(lacking("has not fetched its present spec"));
        }
        let found = Self { source, artifact, reason };
        match pass.engine.store.has(found.source.uid(), &found.artifact.digest) {
            true => Ok(found),
            false => Err(found.lost(pass.engine)),
        }
    }

    pub fn read(&self, engine: &Engine) -> Result<Vec<u8>, Halt> {
        engine.store.get(self.source.uid(), &self.artifact.digest).ok_or_else(|| self.lost(engine))
    }

    fn lost(&self, engine: &Engine) -> Halt {
        engine.losses.report(&self.source);
        let name = self.source.reference();
        Halt::Blocked(
            self.reason,
            format!(
                "source artifact not found: the copy of {name} is damaged or gone, and is being fetched again"
            ),
        )
    }
}
