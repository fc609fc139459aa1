//! The Registration's controller: stores what a node reports, without the intermediate stages.

use std::sync::Arc;

use farside_api::restored::UNCONFIRMED;
use farside_api::site::{
    Progress, RegistrationReason, RegistrationSpec, RegistrationStatus, SiteSpec, SiteState,
    SiteStatus, Stage,
};
use farside_api::{Condition, ConditionStatus, ObjectRef, READY, command_in, kinds};
use farside_cluster::{ClusterError, EventPolicy, ObjectHandle, Observer, Reconciler, Requeue};
use jiff::Timestamp;

use crate::{Fleet, Result, health, upgrade};

pub(crate) struct RegistrationReconciler(pub Arc<Fleet>);

impl Reconciler for RegistrationReconciler {
    fn is_concurrency_limited(_: &farside_api::Object) -> bool {
        true
    }

    async fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue> {
        use RegistrationReason::*;
        let fleet = &*self.0;
        let object = handle.object().clone();
        let spec: RegistrationSpec =
            object.spec().map_err(|error| ClusterError::Invalid(error.to_string()))?;
        let site_name = ObjectRef::new(kinds::SITE, object.namespace(), &spec.site);
        let site = observer.get(fleet.hub(), &site_name).await?;
        let Some(site) = site.filter(|site| object.is_owned_by(site)) else {
            return Ok(Requeue::OnChange);
        };
        let site_status = site.status::<SiteStatus>().unwrap_or_default();
        let member = site_status.nodes.iter().find(|member| member.key_id == spec.key_id);
        let connection =
            fleet.connections.site(&site).read(observer).remove(&spec.key_id).unwrap_or_default();

        let mut status: RegistrationStatus = object.status().unwrap_or_default();
        let not_ready =
            |reason, message: &str| Condition::new(READY, ConditionStatus::False, reason, message);
        let ready = match member {
            _ if spec.revoked => not_ready(Revoked, "its access is revoked permanently"),
            _ if !spec.approved => {
                let approve = format_args!("site approve {} {}", spec.site, object.name());
                let approve = command_in(object.namespace(), approve);
                not_ready(AwaitingApproval, &format!("approve it with `{approve}`"))
            }
            None => return Ok(Requeue::OnChange),
            Some(_)
                if let Some(settles) = fleet.connections.grace_period_end()
                    && connection.is_new()
                    && status.node.is_some() =>
            {
                return Ok(Requeue::At(settles));
            }
            Some(member) => {
                let effective = SiteSpec::effective(&site).unwrap_or_default();
                let mut site_spec = upgrade::spec_for_health_check(&effective, &site_status);
                // It has no node config, so it is not installing the Release that a backup names.
                site_spec.release.take_if(|_| site.annotation(UNCONFIRMED).is_some());
                // A node that has not started the upgrade keeps its state, and reports when it starts.
                let report = connection.report.as_ref();
                let finished = report.and_then(|report| report.progress.as_ref());
                let finished = finished.filter(|progress| progress.has_passed(Stage::Finish));
                site_spec
                    .release
                    .take_if(|next| finished.is_some_and(|last| last.release != *next));
                let (state, mut message) =
                    health::node_state(&site_name, &site_spec, (member, report));
                if let Some(since) = connection.last_heard.filter(|_| state == SiteState::Unknown) {
                    message = format!("{message}; it was last heard at {since:.0}");
                }
                let reason = RegistrationReason::from(state);
                Condition::new(READY, health::condition_status(state), reason, message)
            }
        };
        if let Some(report) = connection.report {
            let progress =
                report.progress.map(without_intermediate_stages).or(status.progress.clone());
            let has_stages = progress.as_ref().is_some_and(|progress| !progress.stages.is_empty());
            if has_stages || progress != status.progress {
                status.versions = report.versions.or(status.versions);
            }
            status.progress = progress;
            status.clock_offset_seconds = Some(connection.clock_offset_seconds);
        }
        status.node = member.map(|member| member.name.clone());
        status.role = member.and_then(|member| member.role);
        status.observed_generation = object.generation();
        // The Site has the Events of all that goes well.
        let is_routine = |condition: &Condition| match condition.reason() {
            Some(Waiting | Provisioning | Upgrading | Ready) => true,
            Some(AwaitingApproval | Revoked | Degraded | Blocked | Unknown) | None => false,
        };
        let is_expected = status.conditions.get(READY).is_none_or(is_routine) && is_routine(&ready);
        status.conditions.set(ready, object.generation(), Timestamp::now());
        let event_policy = if is_expected { EventPolicy::LogOnly } else { EventPolicy::Event };
        handle.write_status_with(&status, event_policy).await?;
        Ok(Requeue::OnChange)
    }
}

/// The start, a blockage or the outcome.
fn without_intermediate_stages(mut progress: Progress) -> Progress {
    if progress.blockage.is_none() && !progress.has_passed(Stage::Finish) {
        progress.stages.clear();
    }
    progress
}
