//! Whether an operation may begin: what metadata.yaml says of Kubernetes, origins and other Apps.

use anyhow::{Result, bail, ensure};
use farside_api::app::{AppState, Contents, Form, Need, NeedAction, Rules};
use farside_cluster::Cluster;

use crate::{names, versions};

/// Another App of the same site.
#[derive(Debug, Clone)]
pub(crate) struct Neighbour {
    pub name: String,
    pub application: String,
    pub version: String,
    pub state: AppState,
    /// Its spec leaves it to others whether it is applied.
    pub is_free: bool,
    /// The Apps that it waits for.
    pub needs: Vec<String>,
    pub dependencies: Vec<Vec<Need>>,
}

impl Neighbour {
    fn meets(&self, need: &Need) -> bool {
        versions::meets(need, &self.application, &self.version)
    }
}

pub async fn refuse_retired(
    hub: &Cluster,
    namespace: &str,
    site: Option<&str>,
    contents: &Contents,
) -> Result<()> {
    let is_retired = contents.format == Form::Armada
        && hub.get(&names::migration(namespace, site)).await?.is_some();
    ensure!(
        !is_retired,
        "{} has completed its migration, and takes no Armada package; rewrite {} with `farside app convert`",
        site.unwrap_or("this cluster"),
        contents.application
    );
    Ok(())
}

pub(crate) fn check_kubernetes(
    Contents { application, version, rules, .. }: &Contents,
    found: &str,
) -> Result<()> {
    let [from, to] = [("from", &rules.minimum_kubernetes), ("up to", &rules.maximum_kubernetes)]
        .map(|(word, bound)| {
            bound.as_ref().map(|bound| format!(" {word} {bound}")).unwrap_or_default()
        });
    ensure!(
        versions::supports(rules, found),
        "{application} {version} supports Kubernetes{from}{to}, and the cluster runs {found}; use another version"
    );
    Ok(())
}

pub(crate) fn check_origin(
    Contents { application, version, rules, .. }: &Contents,
    old: &str,
) -> Result<()> {
    ensure!(
        versions::may_follow(rules, old),
        "{application} {version} can be updated to only from {}, not from {old}; go through one of those",
        rules.from_versions.join(" or ")
    );
    Ok(())
}

/// The Apps that must be applied before the one called `own`.
pub(crate) fn awaited(
    own: &str,
    rules: &Rules,
    neighbours: &[Neighbour],
    warnings: &mut Vec<String>,
) -> Result<Vec<String>> {
    let mut awaited = Vec::new();
    for choices in &rules.dependencies {
        let candidates = || {
            choices.iter().flat_map(|need| {
                neighbours.iter().filter(|n| n.meets(need)).map(move |n| (need, n))
            })
        };
        let Some(action) = choices.iter().map(|need| need.action).max() else { continue };
        if action == NeedAction::Ignore
            || candidates().any(|(_, found)| found.state == AppState::Applied)
        {
            continue;
        }
        let is_coming = |need: &Need, found: &Neighbour| match found.state {
            AppState::Applying | AppState::Updating | AppState::Recovering => {
                need.action >= NeedAction::Error
            }
            AppState::Uploaded => need.action == NeedAction::Apply && found.is_free,
            _ => false,
        };
        let names: Vec<_> =
            choices.iter().map(|need| format!("{} {}", need.name, need.version)).collect();
        let lack = format!("it needs {}", names.join(" or "));
        // One that is under way already is preferred to starting another.
        let coming = candidates().filter(|(need, found)| is_coming(need, found));
        match coming.min_by_key(|(_, found)| found.state == AppState::Uploaded) {
            Some((_, found)) if waits_for(found, own, neighbours, neighbours.len()) => {
                bail!(
                    "{lack}, which waits for it in turn; apply one whose dependent_apps only warn"
                )
            }
            Some((_, found)) => awaited.push(found.name.clone()),
            None if action == NeedAction::Warn => {
                warnings.push(format!("{lack}, which is not applied"))
            }
            None => bail!("{lack}; upload and apply that first"),
        }
    }
    Ok(awaited)
}

fn waits_for(app: &Neighbour, own: &str, neighbours: &[Neighbour], depth: usize) -> bool {
    let further = neighbours.iter().filter(|other| depth > 0 && app.needs.contains(&other.name));
    app.needs.iter().any(|name| name == own)
        || further.into_iter().any(|other| waits_for(other, own, neighbours, depth - 1))
}

/// Refuses to take from another App what it needs. `next` is the version that stays, if any does.
pub(crate) fn check_dependents(
    own: &Contents,
    next: Option<&str>,
    neighbours: &[Neighbour],
) -> Result<()> {
    let is_bound = |dependent: &&Neighbour| {
        dependent.state.is_installed()
            && !own.rules.exempt_dependents.iter().any(|exempt| dependent.meets(exempt))
    };
    for dependent in neighbours.iter().filter(is_bound) {
        for choices in &dependent.dependencies {
            let admits = |version| {
                choices.iter().any(|need| versions::meets(need, &own.application, version))
            };
            let has_other = neighbours.iter().any(|other| {
                other.state == AppState::Applied && choices.iter().any(|need| other.meets(need))
            });
            let is_firm = choices.iter().any(|need| need.action >= NeedAction::Error);
            ensure!(
                !is_firm || !admits(&own.version) || has_other || next.is_some_and(admits),
                "{} {} needs {} {}; remove or update that first{}",
                dependent.application,
                dependent.version,
                own.application,
                own.version,
                if next.is_none() { ", or use force" } else { "" }
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use {AppState::*, NeedAction::*};

    use super::*;

    fn need(name: &str, action: NeedAction) -> Need {
        Need { name: name.into(), version: r"2\.\d+".into(), action }
    }

    fn app(name: &str, version: &str, state: AppState) -> Neighbour {
        let (name, application, version) = (name.into(), name.into(), version.into());
        Neighbour {
            name,
            application,
            version,
            state,
            is_free: true,
            needs: Vec::new(),
            dependencies: Vec::new(),
        }
    }

    #[test]
    fn a_dependency_is_met_awaited_warned_of_or_refused() {
        for (action, neighbours, expected) in [
            (Error, vec![app("b", "2.1", Applied)], ""),
            (Error, vec![app("a", "12.1", Applied)], "upload and apply"),
            (Error, vec![app("a", "2.1", Uploaded)], "upload and apply"),
            (Error, vec![app("a", "2.1", Applying)], "awaits a"),
            (Apply, vec![app("a", "2.1", Uploaded)], "awaits a"),
            (Apply, vec![app("a", "2.1", Uploaded), app("b", "2.1", Applying)], "awaits b"),
            (
                Apply,
                vec![Neighbour { is_free: false, ..app("a", "2.1", Uploaded) }],
                "upload and apply",
            ),
            (Apply, vec![app("a", "2.1", ApplyFailed)], "upload and apply"),
            (
                Apply,
                vec![Neighbour { needs: vec!["own".into()], ..app("a", "2.1", Applying) }],
                "in turn",
            ),
            (Warn, vec![], "which is not applied"),
            (Ignore, vec![], ""),
        ] {
            let rules = Rules {
                dependencies: vec![vec![need("a", action), need("b", action)]],
                ..Rules::default()
            };
            let mut said = Vec::new();
            match awaited("own", &rules, &neighbours, &mut said) {
                Ok(names) => said.extend(names.iter().map(|name| format!("awaits {name}"))),
                Err(error) => said.push(error.to_string()),
            }
            assert!(
                said.concat().contains(expected) && said.is_empty() == expected.is_empty(),
                "{said:?}, not {expected}"
            );
        }
    }

    #[test]
    fn what_another_needs_stays() {
        let mut own = crate::package::tests::armada("").unwrap().contents;
        (own.application, own.version) = ("a".into(), "2.1".into());
        let dependent = |action, state| Neighbour {
            dependencies: vec![vec![need("a", action), need("b", action)]],
            ..app("c", "2.0", state)
        };
        for (next, neighbours, may) in [
            (None, vec![dependent(Error, Applied)], false),
            (Some("3.0"), vec![dependent(Apply, Applied)], false),
            (Some("2.2"), vec![dependent(Error, Applied)], true),
            (None, vec![dependent(Warn, Applied)], true),
            (None, vec![dependent(Error, Uploaded)], true),
            (None, vec![dependent(Error, Applied), app("b", "2.0", Applied)], true),
        ] {
            assert_eq!(
                check_dependents(&own, next, &neighbours).is_ok(),
                may,
                "{next:?} {neighbours:?}"
            );
        }
        own.rules.exempt_dependents.push(need("c", Warn));
        assert!(check_dependents(&own, None, &[dependent(Error, Applied)]).is_ok());
    }
}
