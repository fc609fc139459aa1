//! The Registration's controller: stores what a node reports, less what is only passing.

use std::sync::Arc;

use farside_api::restored::UNCONFIRMED;
use farside_api::site::{
    Progress, RegistrationSpec, RegistrationStatus, SiteSpec, SiteState, SiteStatus, Stage,
};
use farside_api::{Condition, ObjectRef, READY, Truth, kinds};
use farside_cluster::{ClusterError, Next, Notice, Observer, Reconciler, Subject};
use jiff::Timestamp;

use crate::{Fleet, upgrade, verdict};

pub(crate) struct Reporter(pub Arc<Fleet>);

impl Reconciler for Reporter {
    fn takes_turns(_: &farside_api::Object) -> bool {
        true
    }
    async fn pass(
        &mut self,
        subject: &mut Subject,
        observer: &Observer,
    ) -> Result<Next, ClusterError> {
        let (fleet, object) = (&*self.0, subject.object().clone());
        let spec: RegistrationSpec =
            object.spec().map_err(|error| ClusterError::Invalid(error.to_string()))?;
        let site = observer
            .get(fleet.hub(), &ObjectRef::new(kinds::SITE, object.namespace(), &spec.site))
            .await?;
        let Some(site) = site.filter(|site| object.is_owned_by(site)) else {
            return Ok(Next::OnChange);
        };
        let standing = site.status::<SiteStatus>().unwrap_or_default();
        let member = standing.nodes.iter().find(|member| member.key_id == spec.key_id);
        let line =
            fleet.switchboard.lines(&site).read(observer).remove(&spec.key_id).unwrap_or_default();

        let mut status: RegistrationStatus = object.status().unwrap_or_default();
        let ready = match member {
            _ if spec.revoked => {
                Condition::new(READY, Truth::False, "Revoked", "it is shut out for good")
            }
            _ if !spec.approved => Condition::new(
                READY,
                Truth::False,
                "AwaitingApproval",
                "approve it with `farside site approve`",
            ),
            None => return Ok(Next::OnChange),
            Some(_)
                if let Some(settles) = fleet.switchboard.settles()
                    && line.is_new()
                    && status.node.is_some() =>
            {
                return Ok(Next::At(settles));
            }
            Some(member) => {
                let mut by =
                    upgrade::judged(&SiteSpec::in_effect(&site).unwrap_or_default(), &standing);
                // It has no orders, so it is not installing the Release that a backup names.
                by.release.take_if(|_| site.annotation(UNCONFIRMED).is_some());
                // A node that is yet to set out is as it was, and says so itself when it does.
                let done = line.report.as_ref().and_then(|report| report.progress.as_ref());
                let done = done.filter(|own| own.has_passed(Stage::Finish));
                by.release.take_if(|next| done.is_some_and(|own| own.release != *next));
                let (state, mut message) = verdict::of_node(&by, (member, line.report.as_ref()));
                if let Some(since) = line.last_heard.filter(|_| state == SiteState::Unknown) {
                    message = format!("{message}; it was last heard at {since:.0}");
                }
                Condition::new(READY, verdict::truth(state), state, message)
            }
        };
        if let Some(report) = line.report {
            let progress = report.progress.map(lasting).or(status.progress.clone());
            let is_lasting = progress.as_ref().is_some_and(|progress| !progress.stages.is_empty());
            if is_lasting || progress != status.progress {
                status.versions = report.versions.or(status.versions);
            }
            status.progress = progress;
            status.clock_offset_seconds = Some(line.clock_offset_seconds);
        }
        (status.node, status.role) =
            (member.map(|member| member.name.clone()), member.and_then(|member| member.role));
        status.observed_generation = object.generation();
        // The Site has the Events of all that goes well.
        let usual = ["Waiting", "Provisioning", "Upgrading", "Ready"];
        let both = [status.conditions.get(READY), Some(&ready)];
        let is_usual = both.into_iter().flatten().all(|own| usual.contains(&own.reason.as_str()));
        status.conditions.set(ready, object.generation(), Timestamp::now());
        let notice = if is_usual { Notice::LogOnly } else { Notice::Event };
        subject.write_status_with(&status, notice).await?;
        Ok(Next::OnChange)
    }
}

/// The start, a blockage or the outcome.
fn lasting(mut progress: Progress) -> Progress {
    if progress.blockage.is_none() && !progress.has_passed(Stage::Finish) {
        progress.stages.clear();
    }
    progress
}
