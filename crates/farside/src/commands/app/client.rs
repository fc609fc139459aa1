//! Finding Apps on the hub, and following an operation.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use farside_api::app::{AppSpec, AppStatus, ReleaseStage};
use farside_api::{GoDuration, Object, ObjectRef, READY, RECONCILING, STALLED, kinds};
use farside_cluster::Cluster;

use super::{Waiting, warn};
use crate::connection::{Connection, Hub};
use crate::output::{print, printable};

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

impl App {
    pub fn of(object: impl Into<Arc<Object>>) -> Result<Self> {
        let object: Arc<Object> = object.into();
        let decode = || anyhow::Ok((AppSpec::of(&object)?, object.status()?));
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
                let names: Vec<_> = apps.iter().map(|app| app.object.name()).collect();
                let is_one_site = apps.iter().all(|app| app.spec.site == apps[0].spec.site);
                exact.with_context(|| match is_one_site {
                    true => format!(
                        "{name} has {} Apps{place}; name one of {}",
                        apps.len(),
                        farside_api::some_of(&names, names.len())
                    ),
                    false => format!(
                        "{name} has {} Apps at several sites; give --site, or an App's name",
                        apps.len()
                    ),
                })
            }
        }
    }

    pub async fn require_hub(&self) -> Result<()> {
        ensure!(self.hub.absence().await?.is_none(), "no hub is running; start `farside hub`");
        Ok(())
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
        App::of(self.hub.until(&app.object.reference(), timeout, has_ended).await?)
    }

    /// Says where an App stands; with `--wait`, where it ends, which must be well.
    pub async fn report(&self, app: &App, waiting: &Waiting) -> Result<()> {
        let app = if waiting.wait { self.follow(app, waiting.timeout).await? } else { app.clone() };
        warn(&app.status.warnings);
        ensure!(!waiting.wait || !app.status.conditions.is_true(STALLED), app.summary());
        print(&app.summary())
    }
}
