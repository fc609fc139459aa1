//! A change to the variables of a site's bootstrap files waits for its turn in a Rollout.

use farside_api::bootstrap::Variables;
use farside_api::release::ReleaseSpec;
use farside_api::rollout::{Known, Track};
use farside_api::site::SiteStatus;
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{ClusterError, Observer};

use super::rollouts;
use crate::Fleet;

async fn texts(fleet: &Fleet, release: &Object) -> anyhow::Result<Vec<String>> {
    let mut texts = Vec::new();
    for file in release.spec::<ReleaseSpec>()?.bootstrap {
        let path = fleet.depot.releases().get(&file.digest).await?;

        texts.push(tokio::fs::read_to_string(path).await?);
    }
    Ok(texts)
}

/// Keeps `status.bootstrap`, and says what it waits for.
pub(crate) async fn keep(
    fleet: &Fleet,
    observer: &Observer,
    site: &Object,
    variables: &Variables,
    status: &mut SiteStatus,
) -> Result<Option<String>, ClusterError> {
    let Some(name) = &status.release else { return Ok(None) };
    let release = observer.get(fleet.hub(), &ObjectRef::new(kinds::RELEASE, "", name)).await?;
    let is_read = status.bootstrap.as_ref().is_some_and(|own| own.release == *name);
    match release {
        Some(release) if release.items("/spec/bootstrap").is_empty() => status.bootstrap = None,
        Some(release) if !is_read => {
            // Files that cannot be read may use any variable.
            let every = || variables.keys().map(|name| format!("${{{name}}}")).collect();
            let texts = texts(fleet, &release).await.unwrap_or_else(|_| every());
            status.bootstrap.get_or_insert_default().use_files(name, &texts, variables);
        }
        _ => {}
    }
    let Some(own) = &mut status.bootstrap else { return Ok(None) };
    if let Err(name) = own.follow(variables, Track::Bootstrap.assignment(site).as_ref()) {
        return Ok(Some(format!(
            "its bootstrap files keep the last value of {name}; put that back in spec.variables"
        )));
    }
    if own.pending.is_none() {
        return Ok(None);
    }
    let find = |all: &[Known]| {
        let is_open = |other: &&Known| {
            other.status.completed_at.is_none() && !other.is_stopped() && !other.is_undoing()
        };
        let mut live = all
            .iter()
            .filter(|other| other.spec.track() == Track::Bootstrap && !other.is_superseded());
        let named = live.clone().find(|other| Some(&other.name) == own.rollout.as_ref());
        named
            .or(live.next_back().filter(is_open))
            .map(|found| (found.name.clone(), found.is_stopped()))
    };
    let all = rollouts::list(fleet, observer, site, |all| {
        find(all).is_some_and(|(name, _)| own.rollout.as_ref().is_none_or(|own| *own == name))
    })
    .await?;
    let (rollout, is_stopped) = match find(&all) {
        Some(found) => found,
        None => (
            rollouts::create(fleet, Known::for_bootstrap(site, &all), Track::Bootstrap, &all)
                .await?,
            false,
        ),
    };
    let how = if is_stopped { "are held by the stopped" } else { "wait for their turn in" };
    let message = format!("new variables for its bootstrap files {how} Rollout {rollout}");
    own.rollout = Some(rollout);
    Ok(Some(message))
}
