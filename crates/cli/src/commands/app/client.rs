//! Finding Apps on the hub, and following an operation.

use std::sync::Arc;

use anyhow::{Result, ensure};
use farside_api::app::{AppStatus, ReleaseStage};
use farside_api::{GoDuration, Object, READY, RECONCILING, STALLED, kinds};
use farside_apps::ObservedApp;
use farside_cluster::Cluster;

use super::WaitArgs;
use crate::connection::{ClusterArgs, Hub};
use crate::output::{prefixed, print, printable, warn};

/// The Apps of one namespace.
pub(super) struct AppClient {
    pub hub: Hub,
    pub site: Option<String>,
    /// With no site, only the hub's own cluster is meant.
    pub hub_only_by_default: bool,
}

impl AppClient {
    pub async fn open(connection: &ClusterArgs, site: Option<String>) -> Result<Self> {
        let site = site.filter(|site| !site.is_empty());
        Ok(Self { hub: connection.open().await?, site, hub_only_by_default: false })
    }

    pub fn cluster(&self) -> &Arc<Cluster> {
        &self.hub.cluster
    }

    /// Those of every site.
    pub async fn all(&self) -> Result<Vec<ObservedApp>> {
        self.hub.list(kinds::APP).await?.into_iter().map(ObservedApp::from_object).collect()
    }

    /// By application, then by site.
    pub async fn list(&self) -> Result<Vec<ObservedApp>> {
        let mut apps = self.all().await?;
        let wants_all = self.site.is_none() && !self.hub_only_by_default;
        apps.retain(|app| wants_all || app.spec.site == self.site);
        apps.sort_by(|a, b| (a.application(), &a.spec.site).cmp(&(b.application(), &b.spec.site)));
        Ok(apps)
    }

    pub async fn find(&self, name: &str) -> Result<ObservedApp> {
        ObservedApp::select(self.list().await?, name, self.site.as_deref())
    }

    pub async fn require_hub(&self) -> Result<()> {
        ensure!(self.hub.is_running().await?, "no hub is running; start `farside hub`");
        Ok(())
    }

    /// Prints each chart's progress until the operation ends.
    pub async fn follow(&self, app: &ObservedApp, timeout: GoDuration) -> Result<ObservedApp> {
        let mut printed = Vec::new();
        let has_ended = |found: &Object| {
            let status: AppStatus = found.status().unwrap_or_default();
            let is_over = status.observed_generation >= app.object.generation()
                && !status.conditions.is_true(RECONCILING);
            let begun =
                status.releases.iter().filter(|release| release.state != ReleaseStage::Pending);
            let mut lines = Vec::from_iter((!is_over).then(|| status.state.to_string()));
            for release in begun {
                let message = prefixed(": ", &release.message);
                lines.push(format!("  {} {}{message}", release.name, release.state));
            }
            let ready =
                status.conditions.get(READY).filter(|_| status.operation.is_none() && !is_over);
            lines.extend(ready.map(|ready| format!("  {}", ready.message)));
            for line in lines.iter().filter(|line| !printed.contains(*line)) {
                eprintln!("{}", printable(line));
            }
            printed = lines;
            is_over
        };
        let ended = self.hub.wait_for(&app.object.object_ref(), timeout, has_ended).await?;
        ObservedApp::from_object(ended)
    }

    /// Prints an App's state; with `--wait`, its final state, and fails if that is Stalled.
    pub async fn report(&self, app: &ObservedApp, waiting: &WaitArgs) -> Result<()> {
        let app = if waiting.wait { self.follow(app, waiting.timeout).await? } else { app.clone() };
        app.status.warnings.iter().for_each(warn);
        ensure!(!waiting.wait || !app.status.conditions.is_true(STALLED), app.summary());
        print(&printable(&app.summary()))
    }
}
