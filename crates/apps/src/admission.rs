//! Admission checks from metadata.yaml: Kubernetes versions, update paths and dependencies.

use anyhow::{Result, bail, ensure};
use farside_api::app::{AppDependency, AppState, Contents, DependencyAction, PackageFormat, Rules};
use farside_cluster::Cluster;

use crate::{names, versions};

/// Another App of the same site.
#[derive(Debug, Clone, Default)]
pub(crate) struct SiblingApp {
    pub name: String,
    pub application: String,
    pub version: String,
    pub state: AppState,
    /// Its spec sets no state, so it is applied when a dependent needs it.
    pub is_on_demand: bool,
    /// The Apps that it waits for.
    pub needs: Vec<String>,
    pub dependencies: Vec<Vec<AppDependency>>,
}

impl SiblingApp {
    fn satisfies(&self, need: &AppDependency) -> bool {
        versions::satisfies(need, &self.application, &self.version)
    }
}

pub async fn reject_retired_version(
    hub: &Cluster,
    namespace: &str,
    site: Option<&str>,
    contents: &Contents,
) -> Result<()> {
    let is_retired = contents.format == PackageFormat::Armada
        && hub.get(&names::migration(namespace, site)).await?.is_some();
    ensure!(
        !is_retired,
        "{} has completed its migration, and takes no Armada package; rewrite {} with `farside app convert`",
        site.unwrap_or("this cluster"),
        contents.application
    );
    Ok(())
}

pub(crate) fn check_kubernetes(contents: &Contents, actual: &str) -> Result<()> {
    let Contents { application, version, rules, .. } = contents;
    let from =
        rules.minimum_kubernetes.as_ref().map_or(String::new(), |min| format!(" from {min}"));
    let to = rules.maximum_kubernetes.as_ref().map_or(String::new(), |max| format!(" up to {max}"));
    ensure!(
        versions::supports(rules, actual),
        "{application} {version} supports Kubernetes{from}{to}, and the cluster runs {actual}; use another version"
    );
    Ok(())
}

pub(crate) fn check_update_path(contents: &Contents, old: &str) -> Result<()> {
    let Contents { application, version, rules, .. } = contents;
    ensure!(
        versions::allows_upgrade_from(rules, old),
        "{application} {version} can be updated to only from {}, not from {old}; go through one of those",
        rules.from_versions.join(" or ")
    );
    Ok(())
}

/// The Apps that must be applied before the one called `app_name`.
pub(crate) fn pending_dependencies(
    app_name: &str,
    rules: &Rules,
    siblings: &[SiblingApp],
    warnings: &mut Vec<String>,
) -> Result<Vec<String>> {
    let mut awaited = Vec::new();
    for alternatives in &rules.dependencies {
        let candidates = || {
            alternatives.iter().flat_map(|need| {
                siblings.iter().filter(|app| app.satisfies(need)).map(move |app| (need, app))
            })
        };
        let Some(action) = alternatives.iter().map(|need| need.action).max() else { continue };
        if action == DependencyAction::Ignore
            || candidates().any(|(_, sibling)| sibling.state == AppState::Applied)
        {
            continue;
        }
        let will_be_applied = |need: &AppDependency, sibling: &SiblingApp| match sibling.state {
            AppState::Applying | AppState::Updating | AppState::Recovering => {
                need.action >= DependencyAction::Error
            }
            AppState::Uploaded => need.action == DependencyAction::Apply && sibling.is_on_demand,
            _ => false,
        };
        let names: Vec<_> =
            alternatives.iter().map(|need| format!("{} {}", need.name, need.version)).collect();
        let requirement = format!("it needs {}", names.join(" or "));
        // One that is already being applied is preferred to starting another.
        let upcoming = candidates().filter(|(need, sibling)| will_be_applied(need, sibling));
        match upcoming.min_by_key(|(_, sibling)| sibling.state == AppState::Uploaded) {
            Some((_, sibling)) if waits_for(sibling, app_name, siblings, siblings.len()) => {
                bail!(
                    "{requirement}, which waits for it in turn; apply one whose dependent_apps only warn"
                )
            }
            Some((_, sibling)) => awaited.push(sibling.name.clone()),
            None if action == DependencyAction::Warn => {
                warnings.push(format!("{requirement}, which is not applied"))
            }
            None => bail!("{requirement}; upload and apply that first"),
        }
    }
    Ok(awaited)
}

fn waits_for(app: &SiblingApp, app_name: &str, siblings: &[SiblingApp], depth: usize) -> bool {
    let dependencies = siblings.iter().filter(|other| depth > 0 && app.needs.contains(&other.name));
    app.needs.iter().any(|name| name == app_name)
        || dependencies.into_iter().any(|other| waits_for(other, app_name, siblings, depth - 1))
}

/// Rejects a removal, or an update to `next`, that would break another App's dependency.
pub(crate) fn check_dependents(
    contents: &Contents,
    next: Option<&str>,
    siblings: &[SiblingApp],
) -> Result<()> {
    let Contents { application, version, rules, .. } = contents;
    let is_exempt =
        |app: &SiblingApp| rules.exempt_dependents.iter().any(|need| app.satisfies(need));
    for dependent in siblings.iter().filter(|app| app.state.is_installed() && !is_exempt(app)) {
        for alternatives in &dependent.dependencies {
            let needs = || alternatives.iter();
            let admits =
                |version| needs().any(|need| versions::satisfies(need, application, version));
            let mut applied = siblings.iter().filter(|other| other.state == AppState::Applied);
            let has_other = applied.any(|other| needs().any(|need| other.satisfies(need)));
            let is_required = needs().any(|need| need.action >= DependencyAction::Error);
            ensure!(
                !is_required || !admits(version) || has_other || next.is_some_and(admits),
                "{} {} needs {application} {version}; remove or update that first{}",
                dependent.application,
                dependent.version,
                if next.is_none() { ", or use force" } else { "" }
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use AppState::*;
    use DependencyAction::*;

    use super::*;

    fn need(name: &str, action: DependencyAction) -> AppDependency {
        AppDependency { name: name.into(), version: r"2\.\d+".into(), action }
    }

    fn either(action: DependencyAction) -> Vec<Vec<AppDependency>> {
        vec![vec![need("a", action), need("b", action)]]
    }

    fn app(name: &str, version: &str, state: AppState) -> SiblingApp {
        let mut app = SiblingApp { state, is_on_demand: true, ..SiblingApp::default() };
        app.name = name.into();
        app.application = name.into();
        app.version = version.into();
        app
    }

    #[test]
    fn a_dependency_is_met_awaited_warned_of_or_refused() {
        let pinned = SiblingApp { is_on_demand: false, ..app("a", "2.1", Uploaded) };
        let circular = SiblingApp { needs: vec!["self".into()], ..app("a", "2.1", Applying) };
        for (action, siblings, expected) in [
            (Error, vec![app("b", "2.1", Applied)], ""),
            (Error, vec![app("a", "12.1", Applied)], "upload and apply"),
            (Error, vec![app("a", "2.1", Uploaded)], "upload and apply"),
            (Error, vec![app("a", "2.1", Applying)], "awaits a"),
            (Apply, vec![app("a", "2.1", Uploaded)], "awaits a"),
            (Apply, vec![app("a", "2.1", Uploaded), app("b", "2.1", Applying)], "awaits b"),
            (Apply, vec![pinned], "upload and apply"),
            (Apply, vec![app("a", "2.1", ApplyFailed)], "upload and apply"),
            (Apply, vec![circular], "in turn"),
            (Warn, vec![], "which is not applied"),
            (Ignore, vec![], ""),
        ] {
            let rules = Rules { dependencies: either(action), ..Rules::default() };
            let mut messages = Vec::new();
            match pending_dependencies("self", &rules, &siblings, &mut messages) {
                Ok(names) => messages.extend(names.iter().map(|name| format!("awaits {name}"))),
                Err(error) => messages.push(error.to_string()),
            }
            assert!(
                messages.concat().contains(expected) && messages.is_empty() == expected.is_empty(),
                "{messages:?}, not {expected}"
            );
        }
    }

    #[test]
    fn a_dependency_of_another_app_cannot_be_removed() {
        let mut contents = crate::package::tests::armada("").unwrap().contents;
        contents.application = "a".into();
        contents.version = "2.1".into();
        let dependent =
            |action, state| SiblingApp { dependencies: either(action), ..app("c", "2.0", state) };
        for (next, siblings, is_allowed) in [
            (None, vec![dependent(Error, Applied)], false),
            (Some("3.0"), vec![dependent(Apply, Applied)], false),
            (Some("2.2"), vec![dependent(Error, Applied)], true),
            (None, vec![dependent(Warn, Applied)], true),
            (None, vec![dependent(Error, Uploaded)], true),
            (None, vec![dependent(Error, Applied), app("b", "2.0", Applied)], true),
        ] {
            let result = check_dependents(&contents, next, &siblings);
            assert_eq!(result.is_ok(), is_allowed, "{next:?} {siblings:?}");
        }
        contents.rules.exempt_dependents.push(need("c", Warn));
        assert!(check_dependents(&contents, None, &[dependent(Error, Applied)]).is_ok());
    }
}
