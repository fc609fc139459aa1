//! The Apps that move with the platform. The Site's status assigns each its package, and the App's
//! own controller does the rest.

use farside_api::app::{AppPackageStatus, AppState, AppStatus, PackageFormat, Timing, versions};
use farside_api::release::Application;
use farside_api::site::{SiteSpec, SiteState, Stage};
use farside_api::upgrade::Assignment;
use farside_api::{Object, kinds};
use serde::Deserialize;

use crate::{Result, SiteContext};

#[derive(Default)]
pub(super) struct AppUpdates {
    /// Those that are not done.
    open: Vec<(Assignment, Timing, AppStatus)>,
    /// The Release's packages that the hub lacks.
    missing_packages: Vec<String>,
}

fn site_of(app: &Object) -> Option<&str> {
    #[derive(Deserialize)]
    struct Spec<'a> {
        site: Option<&'a str>,
    }
    Spec::deserialize(app.body.get("spec")?).ok()?.site
}

impl AppUpdates {
    pub async fn observe(
        SiteContext { fleet, observer, site }: SiteContext<'_>,
        spec: &SiteSpec,
        applications: &[Application],
    ) -> Result<Self> {
        let mut updates = Self::default();
        if applications.is_empty() {
            return Ok(updates);
        }
        let packages =
            observer.list(fleet.hub(), &kinds::APP_PACKAGE, site.namespace(), "").await?;
        let contents = |package: &Object| package.status::<AppPackageStatus>().ok()?.contents;
        let packages =
            Vec::from_iter(packages.iter().filter_map(|p| Some((p.name(), contents(p)?))));
        let apps = observer.list(fleet.hub(), &kinds::APP, site.namespace(), "").await?;
        // Decoding the whole fleet's statuses, for each site, would grow with its square.
        for app in apps.iter().filter(|app| site_of(app) == Some(site.name())) {
            let status: AppStatus = app.status().unwrap_or_default();
            let current =
                packages.iter().find(|(name, _)| Some(*name) == status.package.as_deref());
            let is_managed = current.is_some_and(|(_, contents)| contents.rules.platform_managed)
                && status.state.is_installed();
            let desired = applications
                .iter()
                .find(|desired| Some(&desired.name) == status.application.as_ref());
            let Some(desired) = desired.filter(|_| is_managed) else { continue };
            // So going back to an older Release leaves Apps as they are.
            let is_newer = |version: &String| versions::compare(version, &desired.version).is_gt();
            if status.version.as_ref().is_some_and(is_newer) {
                continue;
            }
            let candidates = packages.iter().filter(|(_, new)| {
                (&new.application, &new.version) == (&desired.name, &desired.version)
            });
            match candidates.max_by_key(|(_, new)| new.format == PackageFormat::Flux) {
                None => {
                    updates.missing_packages.push(format!("{} {}", desired.name, desired.version))
                }
                Some((name, _))
                    if Some(*name) == status.package.as_deref()
                        && status.state == AppState::Applied => {}
                Some((name, new)) if let Some(timing) = new.rules.with_platform => {
                    let app = app.name().into();
                    let package = (*name).into();
                    let assignment = Assignment { app, package, attempt: spec.attempt };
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
        old: &[Assignment],
    ) -> (Option<Stage>, Vec<Assignment>) {
        let is_due = |update: &Assignment, timing| {
            timing == Timing::Pre || has_kubernetes || old.iter().any(|due| due.app == update.app)
        };
        let due = self.open.iter().filter(|(update, timing, _)| is_due(update, *timing));
        let due = due.map(|(update, ..)| update.clone());
        let goes_first = !self.missing_packages.is_empty()
            || self.open.iter().any(|(_, timing, _)| *timing == Timing::Pre);
        let hold = if goes_first && !has_kubernetes { Stage::Agent } else { Stage::Finish };
        ((goes_first || !self.open.is_empty()).then_some(hold), due.collect())
    }

    pub fn site_state(&self, due: &[Assignment]) -> Option<(SiteState, String)> {
        if !self.missing_packages.is_empty() {
            let missing = self.missing_packages.join(", ");
            let message =
                format!("the hub lacks {missing}; run `farside app upload --package-only`");
            return Some((SiteState::Blocked, message));
        }
        let failed = self.open.iter().find(|(update, _, status)| {
            status.assignment.as_ref() == Some(update) && status.operation.is_none()
        });
        if let Some((update, _, status)) = failed {
            let cause = status.cause.as_deref().unwrap_or("it was not updated");
            let message = farside_api::with_context(cause, format_args!("App {}", update.app));
            return Some((SiteState::Blocked, message));
        }
        due.first().map(|update| (SiteState::Upgrading, format!("updating the App {}", update.app)))
    }
}
