//! The Apps that move with the platform. The Site's status assigns each its package, and the App's
//! own controller does the rest.

use farside_api::app::{AppPackageStatus, AppState, AppStatus, Contents, Form, Timing};
use farside_api::release::Application;
use farside_api::site::{SiteSpec, SiteState, Stage};
use farside_api::upgrade::Assignment;
use farside_api::{Object, kinds};
use farside_cluster::{ClusterError, Observer};

use crate::Fleet;

#[derive(Default)]
pub(super) struct Updates {
    /// Those that are not done.
    open: Vec<(Assignment, Timing, AppStatus)>,
    /// The Release's packages that the hub lacks.
    lacking: Vec<String>,
}

impl Updates {
    pub async fn of(
        fleet: &Fleet,
        observer: &Observer,
        site: &Object,
        spec: &SiteSpec,
        named: &[Application],
    ) -> Result<Self, ClusterError> {
        let mut updates = Self::default();
        if named.is_empty() {
            return Ok(updates);
        }
        let packages =
            observer.list(fleet.hub(), &kinds::APP_PACKAGE, site.namespace(), "").await?;
        let packages: Vec<(_, Contents)> = packages
            .iter()
            .filter_map(|package| {
                Some((package.name(), package.status::<AppPackageStatus>().ok()?.contents?))
            })
            .collect();
        let apps = observer.list(fleet.hub(), &kinds::APP, site.namespace(), "").await?;
        // Decoding the whole fleet's statuses, for each site, would grow with its square.
        for app in apps.iter().filter(|app| app.text("/spec/site") == Some(site.name())) {
            let status: AppStatus = app.status().unwrap_or_default();
            let own = packages.iter().find(|(name, _)| Some(*name) == status.package.as_deref());
            let is_managed = own.is_some_and(|(_, own)| own.rules.platform_managed)
                && status.state.is_installed();
            let wanted =
                named.iter().find(|wanted| Some(&wanted.name) == status.application.as_ref());
            let Some(wanted) = wanted.filter(|_| is_managed) else { continue };
            // So going back to an older Release leaves Apps as they are.
            if status.version.as_ref().is_some_and(|own| {
                farside_api::app::versions::compare(own, &wanted.version).is_gt()
            }) {
                continue;
            }
            let fitting = packages.iter().filter(|(_, new)| {
                (&new.application, &new.version) == (&wanted.name, &wanted.version)
            });
            match fitting.max_by_key(|(_, new)| new.format == Form::Flux) {
                None => updates.lacking.push(format!("{} {}", wanted.name, wanted.version)),
                Some((name, _))
                    if Some(*name) == status.package.as_deref()
                        && status.state == AppState::Applied => {}
                Some((name, new)) if let Some(timing) = new.rules.with_platform => {
                    let assignment = Assignment {
                        app: app.name().into(),
                        package: (*name).into(),
                        attempt: spec.attempt,
                    };
                    updates.open.push((assignment, timing, status));
                }
                Some(_) => {}
            }
        }
        Ok(updates)
    }

    /// Where the nodes must wait, and the updates that are due. One that was due stays so.
    pub fn plan(
        &self,
        has_kubernetes: bool,
        before: &[Assignment],
    ) -> (Option<Stage>, Vec<Assignment>) {
        let is_due = |own: &Assignment, timing| {
            timing == Timing::Pre || has_kubernetes || before.iter().any(|old| old.app == own.app)
        };
        let due = self
            .open
            .iter()
            .filter(|(own, timing, _)| is_due(own, *timing))
            .map(|(own, ..)| own.clone());
        let goes_first = !self.lacking.is_empty()
            || self.open.iter().any(|(_, timing, _)| *timing == Timing::Pre);
        let hold = if goes_first && !has_kubernetes { Stage::Agent } else { Stage::Finish };
        ((goes_first || !self.open.is_empty()).then_some(hold), due.collect())
    }

    pub fn verdict(&self, due: &[Assignment]) -> Option<(SiteState, String)> {
        if !self.lacking.is_empty() {
            return Some((
                SiteState::Blocked,
                format!(
                    "the hub lacks {}; run `farside app upload --package-only`",
                    self.lacking.join(", ")
                ),
            ));
        }
        let failed = self.open.iter().find(|(own, _, status)| {
            status.assignment.as_ref() == Some(own) && status.operation.is_none()
        });
        match failed {
            Some((own, _, status)) => Some((
                SiteState::Blocked,
                format!(
                    "App {}: {}",
                    own.app,
                    status.cause.as_deref().unwrap_or("it was not updated")
                ),
            )),
            None => due
                .first()
                .map(|own| (SiteState::Upgrading, format!("updating the App {}", own.app))),
        }
    }
}
