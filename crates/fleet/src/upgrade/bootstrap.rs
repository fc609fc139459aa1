//! A change to the variables of a site's bootstrap files waits for its turn in a Rollout.

use farside_api::bootstrap::Variables;
use farside_api::release::ReleaseSpec;
use farside_api::rollout::{DecodedRollout, Track};
use farside_api::site::SiteStatus;
use farside_api::{Object, ObjectRef, kinds};
use serde::de::IgnoredAny;

use super::rollouts;
use crate::{Fleet, Result, SiteContext};

async fn read_files(fleet: &Fleet, release: &Object) -> anyhow::Result<Vec<String>> {
    let mut contents = Vec::new();
    for file in release.spec::<ReleaseSpec>()?.bootstrap {
        let path = fleet.uploads.releases().get(&file.digest).await?;
        contents.push(tokio::fs::read_to_string(path).await?);
    }
    Ok(contents)
}

farside_api::views! {
    struct ReleaseSpecView { bootstrap: Vec<IgnoredAny> }
}

/// Updates `status.bootstrap`, and says what it waits for.
pub(crate) async fn reconcile(
    context: SiteContext<'_>,
    variables: &Variables,
    status: &mut SiteStatus,
) -> Result<Option<String>> {
    let SiteContext { fleet, observer, site } = context;
    let Some(name) = &status.release else { return Ok(None) };
    let release = observer.get(fleet.hub(), &ObjectRef::new(kinds::RELEASE, "", name)).await?;
    let is_read = status.bootstrap.as_ref().is_some_and(|bootstrap| bootstrap.release == *name);
    match release {
        Some(release) if release.spec_view::<ReleaseSpecView>().bootstrap.is_empty() => {
            status.bootstrap = None
        }
        Some(release) if !is_read => {
            // Files that cannot be read may use any variable.
            let every = || variables.keys().map(|name| format!("${{{name}}}")).collect();
            let contents = read_files(fleet, &release).await.unwrap_or_else(|_| every());
            status.bootstrap.get_or_insert_default().switch_release(name, &contents, variables);
        }
        _ => {}
    }
    let Some(bootstrap) = &mut status.bootstrap else { return Ok(None) };
    let assignment = Track::Bootstrap.assignment(site);
    if let Some(name) = bootstrap.apply_assignment(variables, assignment.as_ref()) {
        return Ok(Some(format!(
            "its bootstrap files keep the last value of {name}; put that back in spec.variables"
        )));
    }
    if bootstrap.pending.is_none() {
        return Ok(None);
    }
    let find = |all: &[DecodedRollout]| {
        let is_open = |other: &&DecodedRollout| {
            other.status.completed_at.is_none() && !other.is_stopped() && !other.is_undoing()
        };
        let mut live = all
            .iter()
            .filter(|other| other.spec.track() == Track::Bootstrap && !other.is_superseded());
        let named = live.clone().find(|other| Some(&other.name) == bootstrap.rollout.as_ref());
        let found = named.or(live.next_back().filter(is_open));
        found.map(|found| (found.name.clone(), found.is_stopped()))
    };
    let is_expected = |name: &String| bootstrap.rollout.as_ref().is_none_or(|named| named == name);
    let all = context.rollouts(|all| find(all).is_some_and(|(name, _)| is_expected(&name))).await?;
    let (rollout, is_stopped) = match find(&all) {
        Some(found) => found,
        None => {
            let manifest = DecodedRollout::for_bootstrap(site, &all);
            (rollouts::create(fleet, manifest, Track::Bootstrap, &all).await?, false)
        }
    };
    let how = if is_stopped { "are held by the stopped" } else { "wait for their turn in" };
    let message = format!("new variables for its bootstrap files {how} Rollout {rollout}");
    bootstrap.rollout = Some(rollout);
    Ok(Some(message))
}
