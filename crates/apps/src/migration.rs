//! The plan of a site's migration from Armada packages to Flux ones.

use anyhow::{Result, ensure};
use farside_api::app::{AppState, PackageFormat};

use crate::{ObservedApp, StoredPackage, versions};

/// How an App moves to its Flux package.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MigrationStep {
    /// It is applied, so it is updated in place.
    Update,
    /// It is only uploaded, so it just names the new package.
    ReplacePackage,
}

/// `None` for an App that need not move. `form` is its package's, unless that failed to upload.
/// One App that is not at rest stops the whole migration.
pub fn plan_step(app: &ObservedApp, form: Option<PackageFormat>) -> Result<Option<MigrationStep>> {
    let is_armada = form == Some(PackageFormat::Armada);
    let step = match app.status.state {
        AppState::Applied => Some(MigrationStep::Update),
        AppState::Uploaded => Some(MigrationStep::ReplacePackage),
        _ => None,
    };
    let can_stay = !is_armada && app.status.operation.is_none();
    ensure!(step.is_some() || can_stay, "{}; it must be applied or uploaded first", app.summary());
    Ok(step.filter(|_| is_armada))
}

/// The newest Flux package of the application that its present version may be updated to.
pub fn newest_flux_package(
    app: &ObservedApp,
    packages: Vec<StoredPackage>,
) -> Option<StoredPackage> {
    let current = app.version();
    let candidates = packages.into_iter().filter(|StoredPackage { contents, .. }| {
        (contents.application.as_str(), contents.format) == (app.application(), PackageFormat::Flux)
            && versions::compare(&contents.version, current).is_ge()
            && (contents.version == current
                || versions::allows_upgrade_from(&contents.rules, current))
    });
    candidates.max_by(|a, b| versions::compare(&a.contents.version, &b.contents.version))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_armada_apps_move_and_only_at_rest() {
        for (state, form, expected) in [
            (AppState::Applied, PackageFormat::Armada, Some(Some(MigrationStep::Update))),
            (AppState::Uploaded, PackageFormat::Armada, Some(Some(MigrationStep::ReplacePackage))),
            (AppState::Applied, PackageFormat::Flux, Some(None)),
            (AppState::Recovering, PackageFormat::Armada, None),
        ] {
            let status = farside_api::app::AppStatus { state, ..Default::default() };
            let app = ObservedApp { object: Default::default(), spec: Default::default(), status };
            assert_eq!(plan_step(&app, Some(form)).ok(), expected, "{state} {form}");
        }
    }
}
