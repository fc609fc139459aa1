//! Finding Apps and packages on the hub, storing packages, and following an operation.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use farside_api::app::{AppPackageSpec, AppSpec, AppStatus, ReleaseStage};
use farside_api::{Digest, GoDuration, Object, ObjectRef, READY, RECONCILING, STALLED, kinds};
use farside_apps::package::{Files, Hints, Package};
use farside_apps::{Shelved, names};
use farside_cluster::lease::{HubState, hub_state};
use farside_cluster::{Cluster, Observer, drop_nulls};
use farside_link::HubInfo;
use futures::AsyncReadExt;
use serde_json::json;

use super::{Waiting, warn};
use crate::commands::store;
use crate::connection::{Connection, Hub};
use crate::output::{print, printable};

/// How long a running hub may take to look at something.
pub(super) const PATIENCE: GoDuration = GoDuration(Duration::from_secs(120));

/// The Apps of one namespace.
pub(super) struct Apps {
    pub hub: Hub,
    pub site: Option<String>,
    /// With no site, only the hub's own cluster is meant.
    pub is_strict: bool,
}

#[derive(Clone)]
pub(super) struct App {
    pub object: Arc<Object>,
    pub spec: AppSpec,
    pub status: AppStatus,
}

/// A package that has been read and checked.
pub(super) struct Source {
    pub files: Files,
    pub package: Package,
    /// The AppPackage, if that is where it came from.
    pub stored_as: Option<Shelved>,
}

impl Source {
    pub async fn read(path: &Path, hints: Hints) -> Result<Self> {
        let read = async { Self::of(Files::load(path).await?, &hints) };
        let source = read.await.with_context(|| super::offline::shown(path))?;
        warn(&source.package.contents.warnings);
        Ok(source)
    }

    pub fn of(files: Files, hints: &Hints) -> Result<Self> {
        Ok(Self { package: Package::whole(&files, hints)?, files, stored_as: None })
    }

    /// That of its AppPackage.
    pub fn name(&self) -> String {
        self.stored_as.as_ref().map_or_else(
            || names::package(&self.package.contents),
            |stored| stored.object.name().into(),
        )
    }
}

impl App {
    pub fn of(object: impl Into<Arc<Object>>) -> Result<Self> {
        let object: Arc<Object> = object.into();
        let decode = || anyhow::Ok((object.spec()?, object.status()?));
        let (spec, status) = decode().with_context(|| object.reference().to_string())?;
        Ok(Self { object, spec, status })
    }

    pub fn application(&self) -> &str {
        self.status.application.as_deref().unwrap_or(self.object.name())
    }

    /// The AppPackage that it has, which after a failed update is not the one in its spec.
    pub fn package(&self) -> &str {
        self.status.package.as_deref().unwrap_or(&self.spec.package)
    }

    pub fn message(&self) -> String {
        self.status.conditions.get(READY).map(|ready| ready.message.clone()).unwrap_or_default()
    }

    pub fn summary(&self) -> String {
        let version =
            self.status.version.as_ref().map(|version| format!(" {version}")).unwrap_or_default();
        let site = self.spec.site.as_ref().map(|site| format!(" at {site}")).unwrap_or_default();
        let message = Some(self.message()).filter(|message| message != "completed");
        let message = message.map(|message| format!(": {message}")).unwrap_or_default();
        printable(&format!(
            "{}{version}{site} is {}{message}",
            self.application(),
            self.status.state
        ))
    }
}

impl Apps {
    pub async fn open(connection: &Connection, site: Option<String>) -> Result<Self> {
        Ok(Self {
            hub: connection.open().await?,
            site: site.filter(|site| !site.is_empty()),
            is_strict: false,
        })
    }

    pub fn cluster(&self) -> &Arc<Cluster> {
        &self.hub.cluster
    }

    pub fn name(&self, kind: farside_api::Kind, name: &str) -> ObjectRef {
        ObjectRef::new(kind, &self.hub.namespace, name)
    }

    /// By application, then by site.
    pub async fn list(&self) -> Result<Vec<App>> {
        let found = self.cluster().list(&kinds::APP, &self.hub.namespace, "").await?;
        let mut apps = found.into_iter().map(App::of).collect::<Result<Vec<_>>>()?;
        apps.retain(|app| app.spec.site == self.site || (self.site.is_none() && !self.is_strict));
        apps.sort_by(|a, b| (a.application(), &a.spec.site).cmp(&(b.application(), &b.spec.site)));
        Ok(apps)
    }

    pub async fn find(&self, name: &str) -> Result<App> {
        let mut apps = self.list().await?;
        apps.retain(|app| app.application() == name || app.object.name() == name);
        let place = self.site.as_ref().map(|site| format!(" at {site}")).unwrap_or_default();
        match &apps[..] {
            [only] => Ok(only.clone()),
            [] => bail!(
                "there is no application {name}{place}; upload it, or check --site and --namespace"
            ),
            _ => {
                let exact = apps.iter().find(|app| app.object.name() == name).cloned();
                exact.with_context(|| format!("{name} is at {} sites; give --site", apps.len()))
            }
        }
    }

    /// Only a running hub acts on a change, or keeps a status true.
    pub async fn absent_hub(&self) -> Result<Option<HubState>> {
        let state = hub_state(self.cluster(), jiff::Timestamp::now()).await?;
        Ok(Some(state)
            .filter(|state| matches!(state, HubState::StoppedSince(_) | HubState::NeverRan)))
    }

    pub async fn require_hub(&self) -> Result<()> {
        ensure!(self.absent_hub().await?.is_none(), "no hub is running; start `farside hub`");
        Ok(())
    }

    /// Takes `apppackage/NAME` too.
    pub async fn source(&self, path: &Path, hints: Hints) -> Result<Source> {
        match path
            .to_str()
            .and_then(|text| text.strip_prefix("apppackage/"))
            .filter(|_| !path.exists())
        {
            Some(name) => self.fetch(name).await,
            None => Source::read(path, hints).await,
        }
    }

    pub async fn shelved(&self, name: &str) -> Result<Shelved> {
        let name = self.name(kinds::APP_PACKAGE, name);
        Shelved::of(
            self.cluster()
                .get(&name)
                .await?
                .with_context(|| format!("{name} does not exist; upload it"))?
                .into(),
        )
    }

    fn store_path(&self) -> Result<String> {
        ensure!(
            farside_api::is_label(&self.hub.namespace),
            "{:?} is not a namespace's name",
            self.hub.namespace
        );
        Ok(format!("/packages/{}", self.hub.namespace))
    }

    pub async fn fetch(&self, name: &str) -> Result<Source> {
        let (shelved, proxy) = (
            self.shelved(name).await?,
            HubInfo::read(self.cluster()).await?.proxy(self.cluster())?,
        );
        let request =
            axum::http::Request::get(format!("{}/{}/archive", self.store_path()?, shelved.digest))
                .body(Vec::new())?;
        let mut archive = Vec::new();
        Box::pin(proxy.send_slowly(proxy.client().request_stream(request)).await?)
            .read_to_end(&mut archive)
            .await?;
        let (files, package) =
            shelved.read(&archive).with_context(|| shelved.object.reference().to_string())?;
        Ok(Source { files, package, stored_as: Some(shelved) })
    }

    /// Gives the AppPackage once the hub has read it, and whether it is new.
    pub async fn store(&self, source: &Source) -> Result<(Shelved, bool)> {
        if let Some(stored) = &source.stored_as {
            return Ok((self.shelved(stored.object.name()).await?, false));
        }
        self.require_hub().await?;
        let (archive, contents) = (source.files.pack()?, &source.package.contents);
        let (digest, name) = (Digest::of(&archive), self.name(kinds::APP_PACKAGE, &source.name()));
        let known = self.cluster().get(&name).await?;
        ensure!(
            known
                .as_ref()
                .is_none_or(|known| known.text("/spec/digest") == Some(&digest.to_string())
                    && !known.is_deleting()),
            "the hub has {name} already, with other content; give this one a new version"
        );
        let (proxy, size) =
            (HubInfo::read(self.cluster()).await?.proxy(self.cluster())?, archive.len() as u64);
        let bar = store::progress_bar(size)?;
        store::upload(
            &proxy,
            &self.store_path()?,
            (&digest, size),
            || Ok(std::io::Cursor::new(archive)),
            &bar,
        )
        .await?;
        bar.finish_and_clear();
        match &known {
            None => {
                let (application, version) =
                    (Some(contents.application.clone()), Some(contents.version.clone()));
                let spec = AppPackageSpec {
                    url: None,
                    digest: Some(digest),
                    application,
                    version,
                    format: Some(contents.format),
                };
                let mut manifest = name.manifest(json!({"spec": spec}));
                drop_nulls(&mut manifest);
                self.cluster().create(&Object::from_value(manifest)?).await?;
            }
            // The store may have lost it, and nothing else would tell the hub that it is back.
            Some(known) if !known.conditions().is_true(READY) => {
                let annotations = json!({"farside.dev/uploaded-at": jiff::Timestamp::now()});
                self.cluster()
                    .merge(&name, &json!({"metadata": {"annotations": annotations}}))
                    .await?;
            }
            Some(_) => {}
        }
        let is_read = |package: &Object| {
            [READY, STALLED].iter().any(|type_| package.conditions().is_true(type_))
        };
        let stored = self.until(&name, PATIENCE, is_read).await.and_then(Shelved::of);
        if stored.is_err() && known.is_none() {
            self.cluster().delete(&name).await?;
        }
        Ok((stored?, known.is_none()))
    }

    pub async fn until(
        &self,
        name: &ObjectRef,
        timeout: GoDuration,
        mut holds: impl FnMut(&Object) -> bool,
    ) -> Result<Arc<Object>> {
        let (observer, mut last) = (Observer::default(), None);
        let watch = async {
            loop {
                // A watch that breaks starts again, and the operation goes on meanwhile.
                match observer.get(self.cluster(), name).await {
                    Ok(Some(found)) if holds(&found) => return Ok(found),
                    Ok(Some(found)) => {
                        last = found.conditions().get(READY).map(|ready| ready.message.clone())
                    }
                    Ok(None) => ensure!(
                        self.cluster().get(name).await?.is_some(),
                        "{name} has been deleted"
                    ),
                    Err(error) => last = Some(error.to_string()),
                }
                observer.changed().await;
            }
        };
        match tokio::time::timeout(timeout.0, watch).await {
            Ok(outcome) => outcome,
            Err(_) => bail!(
                "after {timeout}, {name} still says: {}",
                last.as_deref().unwrap_or("nothing; is `farside hub` running?")
            ),
        }
    }

    /// Prints each chart's progress until the operation ends.
    pub async fn follow(&self, app: &App, timeout: GoDuration) -> Result<App> {
        let mut said = Vec::new();
        let has_ended = |found: &Object| {
            let status: AppStatus = found.status().unwrap_or_default();
            let is_over = status.observed_generation >= app.object.generation()
                && !status.conditions.is_true(RECONCILING);
            let begun =
                status.releases.iter().filter(|release| release.state != ReleaseStage::Pending);
            let mut lines: Vec<_> = begun
                .map(|release| {
                    let message = release
                        .message
                        .as_ref()
                        .map(|message| format!(": {message}"))
                        .unwrap_or_default();
                    format!("  {} {}{message}", release.name, release.state)
                })
                .collect();
            if status.operation.is_none() && !is_over {
                lines.extend(
                    status.conditions.get(READY).map(|ready| format!("  {}", ready.message)),
                );
            }
            lines.splice(0..0, (!is_over).then(|| status.state.to_string()));
            lines
                .iter()
                .filter(|line| !said.contains(*line))
                .for_each(|line| eprintln!("{}", printable(line)));
            said = lines;
            is_over
        };
        App::of(self.until(&app.object.reference(), timeout, has_ended).await?)
    }

    /// Says where an App stands; with `--wait`, where it ends, which must be well.
    pub async fn report(&self, app: &App, waiting: &Waiting) -> Result<()> {
        let app = if waiting.wait { self.follow(app, waiting.timeout).await? } else { app.clone() };
        warn(&app.status.warnings);
        ensure!(!waiting.wait || !app.status.conditions.is_true(STALLED), app.summary());
        print(&app.summary())
    }
}
