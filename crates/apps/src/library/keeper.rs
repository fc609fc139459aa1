//! The controller of an AppPackage: gets its archive, reads it, and offers its charts.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use farside_api::app::{AppPackageSpec, AppPackageStatus, AppSpec, AppStatus, IMPORTED};
use farside_api::{Digest, Object, STALLED, kinds};
use farside_artifacts::Shelf;
use farside_cluster::{Backoff, ClusterError, Next, Observer, Reconciler, Subject, run_controller};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::Library;
use crate::lifecycle::last_good;

use crate::{FETCH_FAILED, FINALIZER, Report, Wait, is_passing};

/// An upload comes before its AppPackage, so a new file that none names may still be wanted.
const GRACE: Duration = Duration::from_secs(3600);

pub(crate) async fn keep(library: Arc<Library>) {
    let retries = Backoff::new(Duration::from_millis(250), Duration::from_secs(300));
    let hub = library.hub().clone();
    run_controller(hub, kinds::APP_PACKAGE, move || Keeper {
        library: library.clone(),
        retries: retries.clone(),
        failure: None,
    })
    .await;
}

struct Keeper {
    library: Arc<Library>,
    retries: Backoff,
    failure: Option<Failure>,
}

/// A download that is tried again at a time, or when its Secrets or its annotations change.
struct Failure {
    retry_at: Instant,
    why: String,
    inputs: Value,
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
                let due = self.failure.as_ref().map(|failure| failure.retry_at);
                let message = format!("{error:#}");
                (
                    if due.is_some() {
                        Report::Unhealthy(FETCH_FAILED, message)
                    } else {
                        Report::Working(message)
                    },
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

fn spec_with_digests(package: &Object) -> Result<AppPackageSpec> {
    let mut spec: AppPackageSpec = package.spec()?;
    let imported = package.annotation(IMPORTED).and_then(|text| serde_json::from_str(text).ok());
    let imported: AppPackageSpec = imported.unwrap_or_default();
    spec.digest = spec.digest.or(imported.digest);
    for image in spec.images.iter_mut().filter(|image| image.digest.is_none()) {
        image.digest = imported
            .images
            .iter()
            .find(|own| own.name == image.name)
            .and_then(|own| own.digest.clone());
    }
    Ok(spec)
}

/// The blobs of all these packages' images.
async fn parts(images: &Shelf, packages: &[Object]) -> std::io::Result<BTreeSet<Digest>> {
    let (mut roots, mut all) = (BTreeSet::new(), BTreeSet::new());
    for package in packages {
        let (spec, status): (AppPackageSpec, AppPackageStatus) =
            (package.spec().unwrap_or_default(), package.status().unwrap_or_default());
        roots.extend(spec.images.into_iter().filter_map(|image| image.digest));
        roots.extend(status.images.into_iter().map(|image| image.digest));
    }
    for root in roots {
        all.extend(images.parts(&root).await?);
    }
    Ok(all)
}

/// Whether an App runs the package, is to, or could have to go back to it.
fn uses(app: &Object, package: &str) -> bool {
    let status: AppStatus = app.status().unwrap_or_default();
    let operations = status.operation.iter().chain(last_good(&status.history));
    AppSpec::of(app).is_ok_and(|spec| spec.package == package)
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
        let (library, spec) = (self.library.clone(), spec_with_digests(package)?);
        let mut logins = vec![library.login(observer, package, &spec.secret_ref).await];
        for image in &spec.images {
            logins.push(library.login(observer, package, &image.secret_ref).await);
        }
        let versions =
            logins.iter().flatten().flatten().map(|own| own.metadata.resource_version.clone());
        let versions = json!([versions.collect::<Vec<_>>(), package.metadata.annotations]);
        if let Some(failure) = &self.failure
            && Instant::now() < failure.retry_at
            && failure.inputs == versions
        {
            return Err(Wait(failure.why.clone()).into());
        }
        let outcome = library.gather(package, &spec, logins, status).await;
        self.failure =
            outcome.as_ref().err().filter(|error| is_passing(error)).map(|error| Failure {
                retry_at: Instant::now() + self.retries.step(),
                why: format!("{error:#}"),
                inputs: versions,
            });
        let digest = outcome?;
        if status.contents.is_none()
            || !library.depot.archives(package.namespace()).local.has(&digest)
        {
            let mut contents = library.open(package, &digest).await?.contents.clone();
            contents.warnings.truncate(100);
            status.contents = Some(contents);
        }
        library.offer(observer, package).await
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
        let (depot, namespace) = (&self.library.depot, package.namespace());
        let (archives, images) = (depot.archives(namespace), depot.images(namespace));
        let clear = async {
            let is_wanted = |digest: &Digest, age| {
                others.iter().any(|other| names(other, digest))
                    || (age < GRACE && !names(package, digest))
            };
            archives.retain(is_wanted).await?;
            let own = parts(&images, std::slice::from_ref(package)).await?;
            let kept = parts(&images, &others).await?;
            images
                .retain(|digest, age| {
                    kept.contains(digest) || (age < GRACE && !own.contains(digest))
                })
                .await
        };
        clear.await.map_err(|error| ClusterError::Invalid(error.to_string()))
    }
}
