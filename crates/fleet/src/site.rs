//! The Site's controller: reconciles its credentials, its members and its upgrade, and reports its state.

use std::sync::Arc;

use farside_api::site::SiteState::*;
use farside_api::site::{Mode, RegistrationSpec, SiteSpec, SiteState, SiteStatus};
use farside_api::{Condition, Object, ObjectRef, READY, kinds};
use farside_cluster::{
    AccessError, ClusterError, EventPolicy, ObjectHandle, Observer, Reconciler, Requeue,
};
use jiff::Timestamp;
use tokio::time::Instant;

use crate::credentials::{self, Credentials};
use crate::{Fleet, Result, SiteContext, health, membership, upgrade};

pub(crate) struct SiteReconciler {
    fleet: Arc<Fleet>,
    verified: Option<credentials::Verified>,
}

impl SiteReconciler {
    pub fn new(fleet: Arc<Fleet>) -> Self {
        Self { fleet, verified: None }
    }
}

impl SiteContext<'_> {
    /// Those that decode.
    pub async fn registrations(self) -> Result<Vec<RegistrationSpec>> {
        let all = self.observer.owned_by(self.fleet.hub(), &kinds::REGISTRATION, self.site).await?;
        Ok(all.iter().filter_map(|node| node.spec().ok()).collect())
    }
}

impl Reconciler for SiteReconciler {
    async fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue> {
        let fleet = &*self.fleet;
        let site = handle.object().clone();
        let now = Timestamp::now();
        if site.is_deleting() {
            return Ok(Requeue::OnChange);
        }
        let invalid = |error: farside_api::DecodeError| ClusterError::Invalid(error.to_string());
        // Roles must never be given out anew because the members could not be read.
        let spec: SiteSpec = SiteSpec::effective(&site).map_err(invalid)?;
        let mut status: SiteStatus = site.status().map_err(invalid)?;
        let is_new = status.state.is_none();
        let context = SiteContext { fleet, observer, site: &site };
        let credentials =
            credentials::reconcile(context, spec.mode, is_new, &mut self.verified).await?;
        let registered = context.registrations().await?;
        status.nodes = membership::assign_members(&spec, status.nodes, registered.iter().collect());

        let connections = fleet.connections.site(&site).read(observer);
        let members = status.nodes.clone();
        let present = members.iter().filter(|member| !member.removed);
        let report_of =
            |key| connections.get(key).and_then(|connection| connection.report.as_ref());
        let reports: Vec<_> = present.map(|member| (member, report_of(&member.key_id))).collect();
        let unapproved = registered.iter().filter(|node| !node.approved && !node.revoked).count();
        let wait = upgrade::advance(context, &spec, &mut status, &reports).await?;
        let release = spec.release.as_ref().map(|name| ObjectRef::new(kinds::RELEASE, "", name));
        let (state, mut message) = match (&credentials, release) {
            (Credentials::NameConflict(name), _) => (
                Blocked,
                format!("{name} belongs to something else; delete it, or name the Site otherwise"),
            ),
            _ if spec.mode == Mode::Imported => imported_state(fleet, observer, &site).await,
            (_, Some(release)) if fleet.get_confirmed(observer, &release).await?.is_none() => {
                (Blocked, format!("{release} does not exist; run `farside release push`"))
            }
            (_, None) if spec.mode == Mode::Managed => {
                (Waiting, "waiting for spec.initialRelease to name a Release".into())
            }
            _ => {
                let checked_spec = upgrade::spec_for_health_check(&spec, &status);
                let health =
                    health::site_state(&site.object_ref(), &checked_spec, &reports, unapproved);
                match (health, wait.state) {
                    ((Ready | Upgrading | Provisioning, _), Some(state)) | (state, _) => state,
                }
            }
        };
        if let Some((opens, upgrade)) = wait.window_opens_at.zip(status.upgrade.as_ref()) {
            message = format!("{message}; the upgrade to {} starts at {opens}", upgrade.release);
        }

        if let (_, Some(error)) = context.image_pull(&spec).await? {
            message = format!("{message}; spec.registries: {error}");
        }
        let files = upgrade::bootstrap::reconcile(context, &spec.variables, &mut status).await?;
        for waits_for in wait.rollout_message.iter().chain(&files) {
            message = format!("{message}; {waits_for}");
        }
        let cordoned =
            reports.iter().filter(|(_, report)| report.is_some_and(|report| report.is_cordoned));
        status.cordoned = cordoned.map(|(member, _)| member.name.clone()).collect();
        if !status.cordoned.is_empty() {
            message = format!("{message}; cordoned: {}", status.cordoned.join(", "));
        }
        let assignment = farside_api::rollout::Assignment::for_release(&site);
        status.assignment = assignment.as_ref().map(|assignment| assignment.attempt);

        // Nodes that have not yet found a hub that has just started are not gone.
        let awaits_reconnect = status.state.is_some()
            && status.nodes == site.status::<SiteStatus>().map_err(invalid)?.nodes
            && matches!(state, Unknown | Degraded)
            && reports.iter().any(|(member, _)| {
                connections.get(&member.key_id).is_none_or(|connection| connection.is_new())
            });
        if let Some(settles) = fleet.connections.grace_period_end().filter(|_| awaits_reconnect) {
            return Ok(Requeue::At(settles));
        }
        let last_heard = connections.values().filter_map(|connection| connection.last_heard).max();
        let last_contact = last_heard.or(status.last_contact).unwrap_or(now);
        status.last_contact =
            Timestamp::from_second(last_contact.as_second()).ok().filter(|_| state == Unknown);
        if let Some(since) = status.last_contact {
            message = format!("{message}; nothing is known since {since}");
        }
        // The Rollout has the Events of an upgrade that goes well.
        let in_rollout = assignment.is_some_and(|assignment| assignment.is_open());
        let event_policy = match (status.state, state) {
            (None | Some(Waiting), Waiting | Provisioning) => EventPolicy::LogOnly,
            (Some(Ready), Upgrading) | (Some(Upgrading), Ready) if in_rollout => {
                EventPolicy::LogOnly
            }
            _ => EventPolicy::Event,
        };
        status.observed_generation = site.generation();
        status.state = Some(state);
        let ready = Condition::new(READY, health::condition_status(state), state, message);
        status.conditions.set(ready, site.generation(), now);
        handle.write_status_with(&status, event_policy).await?;
        if wait.is_confirmed {
            let confirmed = serde_json::json!({"metadata": {"annotations": {farside_api::restored::UNCONFIRMED: null}}});
            fleet.hub().merge_patch(&site.object_ref(), &confirmed).await?;
        }
        Ok(match credentials {
            Credentials::Ready(until_rotation) => {
                let until_window =
                    wait.window_opens_at.map(|opens| opens.duration_since(now).unsigned_abs());
                let delay = until_rotation.min(until_window.unwrap_or(until_rotation));
                Requeue::At(Instant::now() + delay)
            }
            Credentials::NameConflict(_) => Requeue::OnChange,
        })
    }

    /// An imported one waits for its own API server.
    fn is_concurrency_limited(site: &Object) -> bool {
        Mode::from_site(site) != Some(Mode::Imported)
    }

    fn on_deleted(&mut self, site: &Object) {
        self.fleet.connections.forget(site);
    }
}

async fn imported_state(fleet: &Fleet, observer: &Observer, site: &Object) -> (SiteState, String) {
    match fleet.clusters.imported(observer, &site.object_ref()).await {
        Ok(_) => (Ready, "its API server answers".into()),
        Err(error @ AccessError::Cluster(_)) => (Unknown, error.to_string()),
        Err(AccessError::NoSecret(name)) => {
            (Waiting, format!("waiting for {name}; `farside site import` makes it"))
        }
        Err(error) => (Blocked, error.to_string()),
    }
}
