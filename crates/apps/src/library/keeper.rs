//! The controller of an AppPackage: gets its archive, reads it, and offers its charts.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use farside_api::app::{AppPackageSpec, AppPackageStatus, AppStatus};
use farside_api::{Digest, Object, STALLED, kinds};
use farside_cluster::{Backoff, ClusterError, Next, Observer, Reconciler, Subject, run_controller};
use tokio::time::Instant;

use super::Library;
use crate::lifecycle::last_good;
use crate::package::{Files, Package, download};
use crate::{FINALIZER, Report, Wait, is_passing};

/// An upload comes before its AppPackage, so a new file that none names may still be wanted.
const GRACE: Duration = Duration::from_secs(3600);

pub(crate) async fn keep(library: Arc<Library>) {
    let retries = Backoff::new(Duration::from_millis(250), Duration::from_secs(300));
    let hub = library.hub().clone();
    run_controller(hub, kinds::APP_PACKAGE, move || Keeper {
        library: library.clone(),
        retries: retries.clone(),
        retry_at: None,
    })
    .await;
}

struct Keeper {
    library: Arc<Library>,
    retries: Backoff,
    /// When a download that failed is tried again, and why it failed.
    retry_at: Option<(Instant, String)>,
}

impl Reconciler for Keeper {
    async fn pass(
        &mut self,
        subject: &mut Subject,
        observer: &Observer,
    ) -> Result<Next, ClusterError> {
        let package = subject.object().clone();
        let mut status: AppPackageStatus = package.status().unwrap_or_default();
        let mut users = Vec::new();
        if package.is_deleting() {
            let apps =
                observer.list(self.library.hub(), &kinds::APP, package.namespace(), "").await?;
            users.extend(
                apps.iter()
                    .filter(|app| uses(app, package.name()))
                    .map(|app| app.name().to_owned()),
            );
            if users.is_empty() {
                self.discard(&package).await?;
                subject.set_finalizer(FINALIZER, false).await?;
                return Ok(Next::OnChange);
            }
        } else {
            subject.set_finalizer(FINALIZER, true).await?;
        }
        // Its spec cannot change, so a refusal stands.
        if status.conditions.is_true(STALLED) && status.contents.is_none() {
            return Ok(Next::OnChange);
        }
        let (report, next) = match self.shelve(&package, observer, &mut status).await {
            Ok(()) if users.is_empty() => {
                (Report::Ready("Uploaded", "its charts are served".into()), Next::OnChange)
            }
            Ok(()) => (
                Report::Working(format!("it stays while these Apps use it: {}", users.join(", "))),
                Next::OnChange,
            ),
            Err(error) if is_passing(&error) => {
                let due = self.retry_at.as_ref().map(|(due, _)| *due);
                (
                    Report::Working(format!("{error:#}")),
                    Next::At(due.unwrap_or_else(|| Instant::now() + self.retries.step())),
                )
            }
            Err(error) => (Report::Stalled("UploadFailed", format!("{error:#}")), Next::OnChange),
        };
        status.observed_generation = package.generation();
        report.write(&mut status.conditions, package.generation());
        subject.write_status(&status).await?;
        Ok(next)
    }
}

/// Whether an App runs the package, is to, or could have to go back to it.
fn uses(app: &Object, package: &str) -> bool {
    let status: AppStatus = app.status().unwrap_or_default();
    let operations = status.operation.iter().chain(last_good(&status.history));
    app.text("/spec/package") == Some(package)
        || status.package.as_deref() == Some(package)
        || operations.into_iter().any(|operation| operation.package == package)
}

impl Keeper {
    async fn shelve(
        &mut self,
        package: &Arc<Object>,
        observer: &Observer,
        status: &mut AppPackageStatus,
    ) -> Result<()> {
        let (spec, blobs): (AppPackageSpec, _) =
            (package.spec()?, self.library.blobs(package.namespace()));
        // What an address gave once is what it must give again.
        let digest = match (status.digest.clone().or(spec.digest), &spec.url) {
            (Some(digest), url) if url.is_none() || blobs.has(&digest) => digest,
            (known, url) => {
                self.fetch(url.as_deref().context("give spec.url or spec.digest")?, known, package)
                    .await?
            }
        };
        status.digest = Some(digest.clone());
        if status.contents.is_none() || !blobs.has(&digest) {
            let mut contents = self.library.open(package, &digest).await?.contents.clone();
            contents.warnings.truncate(100);
            status.contents = Some(contents);
        }
        self.library.offer(observer, package).await
    }

    async fn fetch(
        &mut self,
        url: &str,
        known: Option<Digest>,
        package: &Object,
    ) -> Result<Digest> {
        if let Some((_, why)) = self.retry_at.as_ref().filter(|(due, _)| Instant::now() < *due) {
            return Err(Wait(why.clone()).into());
        }
        let outcome = download(url).await.map_err(|error| format!("spec.url: {error:#}"));
        self.retry_at =
            outcome.as_ref().err().map(|why| (Instant::now() + self.retries.step(), why.clone()));
        let archive = outcome.map_err(Wait)?;
        let digest = Digest::of(&archive);
        ensure!(
            known.as_ref().is_none_or(|known| *known == digest),
            "spec.url now gives {digest}; make a new AppPackage for that"
        );
        // Whatever else an address gives must not be kept, as a tenant could then read it.
        let hints = super::hints(package)?;
        let check = move || Package::whole(&Files::unpack(&archive)?, &hints).map(|_| archive);
        let archive = tokio::task::spawn_blocking(check).await??;
        let blobs = self.library.blobs(package.namespace());
        blobs
            .put(&digest, &archive)
            .map_err(|error| Wait(format!("cannot write to the hub's state folder: {error}")))?;
        Ok(digest)
    }

    /// Takes away its repository, its archive, and any other that was uploaded and never claimed.
    async fn discard(&self, package: &Object) -> Result<(), ClusterError> {
        let hub = self.library.hub();
        for name in crate::names::repository(&package.reference()) {
            hub.delete(&name).await?;
        }
        let names = |package: &Object, digest: &Digest| {
            ["/spec/digest", "/status/digest"]
                .iter()
                .any(|field| package.text(field) == Some(&digest.to_string()))
        };
        let mut others = hub.list(&kinds::APP_PACKAGE, package.namespace(), "").await?;
        others.retain(|other| other.uid() != package.uid());
        self.library.blobs(package.namespace()).retain(|digest, age| {
            others.iter().any(|other| names(other, digest))
                || (age < GRACE && !names(package, digest))
        });
        Ok(())
    }
}
