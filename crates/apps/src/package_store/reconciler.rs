//! The controller of an AppPackage: fetches its archive, parses it, and publishes its charts.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use farside_api::app::{
    AppPackageReason, AppPackageSpec, AppPackageStatus, AppSpec, AppStatus, IMPORTED,
};
use farside_api::{Digest, Object, STALLED, kinds, transient, views};
use farside_artifacts::BlobRepository;
use farside_cluster::{
    Backoff, ClusterError, ObjectHandle, Observer, Readiness, Reconciler, Requeue, run_controller,
};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::PackageStore;
use crate::lifecycle::last_good;
use crate::{FINALIZER, is_transient};

/// An upload comes before its AppPackage, so a new file that none names may still be wanted.
const GRACE_PERIOD: Duration = Duration::from_secs(3600);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(300));

pub(crate) async fn run(store: Arc<PackageStore>) {
    let hub = store.hub().clone();
    let new =
        move || AppPackageReconciler { store: store.clone(), backoff: BACKOFF, failure: None };
    run_controller(hub, kinds::APP_PACKAGE, new).await;
}

struct AppPackageReconciler {
    store: Arc<PackageStore>,
    backoff: Backoff,
    failure: Option<FetchFailure>,
}

/// A download that is tried again at a time, or when its Secrets or its annotations change.
struct FetchFailure {
    retry_at: Instant,
    cause: String,
    inputs: Value,
}

views! {
    /// The `digest` of an AppPackage's spec or status, even if another field does not decode.
    struct DigestView { digest: Option<Digest> }
}

impl Reconciler for AppPackageReconciler {
    async fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue, ClusterError> {
        let package = handle.object().clone();
        let mut status: AppPackageStatus = package.status().unwrap_or_default();
        let mut users = String::new();
        if package.is_deleting() {
            let apps =
                observer.list(self.store.hub(), &kinds::APP, package.namespace(), "").await?;
            let apps = apps.iter().filter(|app| uses_package(app, package.name()));
            users = Vec::from_iter(apps.map(|app| app.name())).join(", ");
            if users.is_empty() {
                self.finalize(&package).await?;
                handle.set_finalizer(FINALIZER, false).await?;
                return Ok(Requeue::OnChange);
            }
        } else {
            handle.set_finalizer(FINALIZER, true).await?;
        }
        // Its spec cannot change, so a rejection is final.
        if status.conditions.is_true(STALLED) && status.contents.is_none() {
            return Ok(Requeue::OnChange);
        }
        let mut requeue = Requeue::OnChange;
        let readiness = match self.fetch_and_publish(&package, observer, &mut status).await {
            Ok(()) if users.is_empty() => {
                Readiness::Ready(AppPackageReason::Uploaded, "its charts are served".into())
            }
            Ok(()) => Readiness::Progressing(format!("it stays while these Apps use it: {users}")),
            Err(error) if is_transient(&error) => match &self.failure {
                Some(failure) => {
                    requeue = Requeue::At(failure.retry_at);
                    Readiness::NotReady(AppPackageReason::FetchFailed, format!("{error:#}"))
                }
                None => {
                    requeue = Requeue::At(Instant::now() + self.backoff.next_delay());
                    Readiness::Progressing(format!("{error:#}"))
                }
            },
            Err(error) => Readiness::Stalled(AppPackageReason::UploadFailed, format!("{error:#}")),
        };
        status.observed_generation = package.generation();
        readiness.write(&mut status.conditions, package.generation());
        handle.write_status(&status).await?;
        Ok(requeue)
    }
}

fn spec_with_digests(package: &Object) -> Result<AppPackageSpec> {
    let mut spec: AppPackageSpec = package.spec()?;
    let imported = package.annotation(IMPORTED).and_then(|text| serde_json::from_str(text).ok());
    let imported: AppPackageSpec = imported.unwrap_or_default();
    spec.digest = spec.digest.or(imported.digest);
    for image in spec.images.iter_mut().filter(|image| image.digest.is_none()) {
        let imported = imported.images.iter().find(|other| other.name == image.name);
        image.digest = imported.and_then(|image| image.digest.clone());
    }
    Ok(spec)
}

/// The blobs of all these packages' images.
async fn image_blobs(images: &BlobRepository, packages: &[Object]) -> io::Result<BTreeSet<Digest>> {
    let mut roots = BTreeSet::new();
    let mut all = BTreeSet::new();
    for package in packages {
        let spec: AppPackageSpec = package.spec().unwrap_or_default();
        let status: AppPackageStatus = package.status().unwrap_or_default();
        roots.extend(spec.images.into_iter().filter_map(|image| image.digest));
        roots.extend(status.images.into_iter().map(|image| image.digest));
    }
    for root in roots {
        all.extend(images.parts(&root).await?);
    }
    Ok(all)
}

/// Whether an App runs the package, is to, or could have to go back to it.
fn uses_package(app: &Object, package: &str) -> bool {
    let status: AppStatus = app.status().unwrap_or_default();
    let operations = status.operation.iter().chain(last_good(&status.history));
    AppSpec::from_app(app).is_ok_and(|spec| spec.package == package)
        || status.package.as_deref() == Some(package)
        || operations.into_iter().any(|operation| operation.package == package)
}

impl AppPackageReconciler {
    async fn fetch_and_publish(
        &mut self,
        package: &Object,
        observer: &Observer,
        status: &mut AppPackageStatus,
    ) -> Result<()> {
        let store = self.store.clone();
        let spec = spec_with_digests(package)?;
        let mut logins = vec![store.login(observer, package, &spec.secret_ref).await];
        for image in &spec.images {
            logins.push(store.login(observer, package, &image.secret_ref).await);
        }
        let secrets = logins.iter().flatten().flatten();
        let versions = secrets.map(|secret| secret.metadata.resource_version.clone());
        let versions = json!([versions.collect::<Vec<_>>(), package.metadata.annotations]);
        if let Some(failure) = &self.failure
            && Instant::now() < failure.retry_at
            && failure.inputs == versions
        {
            return Err(transient!("{}", failure.cause).into());
        }
        let outcome = store.fetch_missing(package, &spec, logins, status).await;
        self.failure =
            outcome.as_ref().err().filter(|error| is_transient(error)).map(|error| FetchFailure {
                retry_at: Instant::now() + self.backoff.next_delay(),
                cause: format!("{error:#}"),
                inputs: versions,
            });
        let digest = outcome?;
        if status.contents.is_none()
            || !store.storage.archives(package.namespace()).local.has(&digest)
        {
            let mut contents = store.open(package, &digest).await?.contents.clone();
            contents.warnings.truncate(100);
            status.contents = Some(contents);
        }
        store.publish(observer, package).await
    }

    /// Deletes its repository, its archive, and any other archive that was uploaded and never claimed.
    async fn finalize(&self, package: &Object) -> Result<(), ClusterError> {
        let hub = self.store.hub();
        for name in crate::names::repository(&package.object_ref()) {
            hub.delete(&name).await?;
        }
        let refers_to = |package: &Object, digest: &Digest| {
            let views: [DigestView; 2] = [package.spec_view(), package.status_view()];
            views.iter().any(|view| view.digest.as_ref() == Some(digest))
        };
        let mut others = hub.list(&kinds::APP_PACKAGE, package.namespace(), "").await?;
        others.retain(|other| other.uid() != package.uid());
        let archives = self.store.storage.archives(package.namespace());
        let images = self.store.storage.images(package.namespace());
        let prune = async {
            let is_wanted = |digest: &Digest, age| {
                others.iter().any(|other| refers_to(other, digest))
                    || (age < GRACE_PERIOD && !refers_to(package, digest))
            };
            archives.retain(is_wanted).await?;
            let deleted = image_blobs(&images, std::slice::from_ref(package)).await?;
            let kept = image_blobs(&images, &others).await?;
            let is_wanted = |digest: &Digest, age| {
                kept.contains(digest) || (age < GRACE_PERIOD && !deleted.contains(digest))
            };
            images.retain(is_wanted).await
        };
        prune.await.map_err(|error| ClusterError::Invalid(error.to_string()))
    }
}
