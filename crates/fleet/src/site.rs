//! The Site's controller: keeps its access and its roster, and says how it is.

use std::sync::Arc;

use farside_api::site::{Mode, RegistrationSpec, SiteSpec, SiteState, SiteStatus};
use farside_api::{Condition, Object, ObjectRef, READY, kinds};
use farside_cluster::{AccessError, ClusterError, Next, Notice, Observer, Reconciler, Subject};
use jiff::Timestamp;
use tokio::time::Instant;

use crate::access::{self, Access};
use crate::{Fleet, roster, upgrade, verdict};

pub(crate) struct Keeper {
    fleet: Arc<Fleet>,
    access: Option<access::Checked>,
}

impl Keeper {
    pub fn new(fleet: Arc<Fleet>) -> Self {
        Self { fleet, access: None }
    }
}

/// The Registrations of a site that decode.
pub(crate) async fn registrations(
    fleet: &Fleet,
    observer: &Observer,
    site: &Object,
) -> Result<Vec<RegistrationSpec>, ClusterError> {
    let all = observer.owned_by(fleet.hub(), &kinds::REGISTRATION, site).await?;
    Ok(all.iter().filter_map(|node| node.spec().ok()).collect())
}

impl Reconciler for Keeper {
    async fn pass(
        &mut self,
        subject: &mut Subject,
        observer: &Observer,
    ) -> Result<Next, ClusterError> {
        let (fleet, site, now) = (&*self.fleet, subject.object().clone(), Timestamp::now());
        if site.is_deleting() {
            return Ok(Next::OnChange);
        }
        let invalid = |error: farside_api::DecodeError| ClusterError::Invalid(error.to_string());
        // Roles must never be given out anew because the roster could not be read.
        let (spec, mut status): (SiteSpec, SiteStatus) =
            (SiteSpec::in_effect(&site).map_err(invalid)?, site.status().map_err(invalid)?);
        let access = access::keep(fleet, observer, &site, spec.mode, &mut self.access).await?;
        let registered = registrations(fleet, observer, &site).await?;
        status.nodes = roster::assign(&spec, status.nodes, registered.iter().collect());

        let lines = fleet.switchboard.lines(&site).read(observer);
        let members = status.nodes.clone();
        let present = members.iter().filter(|member| !member.removed);
        let heard: Vec<_> = present
            .map(|member| (member, lines.get(&member.key_id).and_then(|line| line.report.as_ref())))
            .collect();
        let unapproved = registered.iter().filter(|node| !node.approved && !node.revoked).count();
        let delay = upgrade::advance(fleet, observer, &site, &spec, &mut status, &heard).await?;
        let release = spec.release.as_ref().map(|name| ObjectRef::new(kinds::RELEASE, "", name));
        let (state, mut message) = match (&access, release) {
            (Access::Taken(name), _) => (
                SiteState::Blocked,
                format!("{name} belongs to something else; delete it, or name the Site otherwise"),
            ),
            _ if spec.mode == Mode::Imported => imported(fleet, observer, &site).await,
            (_, Some(release)) if fleet.find(observer, &release).await?.is_none() => (
                SiteState::Blocked,
                format!("{release} does not exist; run `farside release push`"),
            ),
            (_, None) if spec.mode == Mode::Managed => {
                (SiteState::Waiting, "waiting for spec.initialRelease to name a Release".into())
            }
            _ => match (
                verdict::of_site(&upgrade::judged(&spec, &status), &heard, unapproved),
                delay.verdict,
            ) {
                (
                    (SiteState::Ready | SiteState::Upgrading | SiteState::Provisioning, _),
                    Some(verdict),
                )
                | (verdict, _) => verdict,
            },
        };
        if let Some((opens, upgrade)) = delay.until.zip(status.upgrade.as_ref()) {
            message = format!("{message}; the upgrade to {} starts at {opens}", upgrade.release);
        }

        if let (_, Some(fault)) = fleet.pulling(observer, &site, &spec).await? {
            message = format!("{message}; spec.registries: {fault}");
        }
        let files =
            upgrade::bootstrap::keep(fleet, observer, &site, &spec.variables, &mut status).await?;
        for turn in delay.turn.iter().chain(&files) {
            message = format!("{message}; {turn}");
        }
        let cordoned =
            heard.iter().filter(|(_, report)| report.is_some_and(|report| report.is_cordoned));
        status.cordoned = cordoned.map(|(member, _)| member.name.clone()).collect();
        if !status.cordoned.is_empty() {
            message = format!("{message}; cordoned: {}", status.cordoned.join(", "));
        }
        let assigned = farside_api::rollout::Assignment::of_release(&site);
        status.assignment = assigned.as_ref().map(|assigned| assigned.attempt);

        // Nodes that have not yet found a hub that has just started are not gone.
        let is_unheard = status.state.is_some()
            && status.nodes == site.status::<SiteStatus>().map_err(invalid)?.nodes
            && matches!(state, SiteState::Unknown | SiteState::Degraded)
            && heard
                .iter()
                .any(|(member, _)| lines.get(&member.key_id).is_none_or(|line| line.is_new()));
        if let Some(settles) = fleet.switchboard.settles().filter(|_| is_unheard) {
            return Ok(Next::At(settles));
        }
        let last_heard = lines.values().filter_map(|line| line.last_heard).max();
        status.last_contact = last_heard
            .or(status.last_contact)
            .or(Some(now))
            .filter(|_| state == SiteState::Unknown);
        status.last_contact =
            status.last_contact.and_then(|time| Timestamp::from_second(time.as_second()).ok());
        if let Some(since) = status.last_contact {
            message = format!("{message}; nothing is known since {since}");
        }
        // The Rollout has the Events of an upgrade that goes well.
        let notice = match (status.state, state) {
            (None | Some(SiteState::Waiting), SiteState::Waiting | SiteState::Provisioning) => {
                Notice::LogOnly
            }
            (Some(SiteState::Ready), SiteState::Upgrading)
            | (Some(SiteState::Upgrading), SiteState::Ready)
                if assigned.as_ref().is_some_and(|own| own.outcome.is_none()) =>
            {
                Notice::LogOnly
            }
            _ => Notice::Event,
        };
        (status.observed_generation, status.state) = (site.generation(), Some(state));
        status.conditions.set(
            Condition::new(READY, verdict::truth(state), state, message),
            site.generation(),
            now,
        );
        subject.write_status_with(&status, notice).await?;
        if delay.is_confirmed {
            let confirmed = serde_json::json!({"metadata": {"annotations": {farside_api::restored::UNCONFIRMED: null}}});
            fleet.hub().merge(&site.reference(), &confirmed).await?;
        }
        Ok(match access {
            Access::Kept(until_rotation) => {
                let until_window =
                    delay.until.map(|opens| opens.duration_since(now).unsigned_abs());
                Next::At(
                    Instant::now() + until_rotation.min(until_window.unwrap_or(until_rotation)),
                )
            }
            Access::Taken(_) => Next::OnChange,
        })
    }

    /// An imported one waits for its own API server.
    fn takes_turns(site: &Object) -> bool {
        site.text("/spec/mode") != Some("Imported")
    }

    fn gone(&mut self, site: &Object) {
        self.fleet.switchboard.forget(site);
    }
}

async fn imported(fleet: &Fleet, observer: &Observer, site: &Object) -> (SiteState, String) {
    match fleet.clusters.imported(observer, &site.reference()).await {
        Ok(_) => (SiteState::Ready, "its API server answers".into()),
        Err(error @ AccessError::Cluster(_)) => (SiteState::Unknown, error.to_string()),
        Err(AccessError::NoSecret(name)) => {
            (SiteState::Waiting, format!("waiting for {name}; `farside site import` makes it"))
        }
        Err(error) => (SiteState::Blocked, error.to_string()),
    }
}
