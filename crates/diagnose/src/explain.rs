//! Follows an object of any kind down to the cause of its state, assessing it anew.

use anyhow::{Context, Result};
use farside_api::app_set::{AppSetStatus, SET};
use farside_api::nephio::NfDeploymentStatus;
use farside_api::rollout::{DecodedRollout, Outcome, Phase};
use farside_api::site::{RegistrationSpec, SiteState};
use farside_api::{Object, ObjectRef, READY, kinds};
use farside_cluster::ClusterReader;
use farside_cluster::health::{Status, delivered};
use farside_cluster::lease::{HubState, hub_state};
use futures::future::BoxFuture;
use jiff::Timestamp;

use crate::{
    Finding, FluxHealth, HealthRules, SiteSummary, State, assess_flux_object, assess_object,
    is_flux_source, is_flux_workload, source_finding,
};

/// Each is followed down to its pods, and a fleet may have thousands.
const MAX_SITES_FOLLOWED: usize = 5;

type ExplainKind<T> = for<'a> fn(&'a ClusterReader<'a>, &'a Object) -> BoxFuture<'a, Result<T>>;

/// The functions come from the crates that own those kinds, which this one cannot import.
pub struct Explainer<'a> {
    pub hub: ClusterReader<'a>,
    pub explain_app: ExplainKind<Finding>,
    /// `None` for an NFDeployment whose status is someone else's.
    pub explain_function: ExplainKind<Option<Finding>>,
    /// The name of an application's App at a site.
    pub app_name: fn(&str, Option<&str>) -> String,
}

fn ready_message(object: &Object) -> String {
    object
        .ready_condition()
        .map_or("the hub has not reconciled it yet".into(), |ready| ready.message)
}

fn is_ready(object: &Object) -> bool {
    object.conditions().is_true(READY)
}

impl Explainer<'_> {
    pub async fn explain(&self, object: &Object) -> Result<Finding> {
        let kind = object.gvk();
        let now = Timestamp::now();
        Ok(if is_flux_workload(&kind) {
            let FluxHealth { mut finding, locals, .. } =
                assess_flux_object(&self.hub, object, None, now).await?;
            for local in locals.into_iter().flatten() {
                if !finding.causes.contains(&local.finding) {
                    finding.causes.push(local.finding);
                }
            }
            finding
        } else if [kinds::SITE, kinds::APP_SET, kinds::ROLLOUT].contains(&kind) {
            self.explain_fleet_object(object).await?
        } else if kind == kinds::APP {
            (self.explain_app)(&self.hub, object).await?
        } else if is_flux_source(&kind) {
            source_finding(object)
        } else if kind == kinds::NF_DEPLOYMENT
            && let Some(finding) = (self.explain_function)(&self.hub, object).await?
        {
            finding
        } else {
            assess_object(&self.hub, object, &HealthRules::default(), now).await
        })
    }

    /// With no hub running, nothing keeps the status of these kinds true.
    async fn explain_fleet_object(&self, object: &Object) -> Result<Finding> {
        let name = object.object_ref();
        let state = hub_state(self.hub.cluster(), Timestamp::now()).await?;
        if state.is_absent() {
            let message = format!("no hub is running ({state}); start `farside hub`");
            Ok(Finding::new(name, State::Health(Status::Unknown), message))
        } else if name.kind == kinds::SITE {
            self.explain_site(object, state).await
        } else if name.kind == kinds::APP_SET {
            self.explain_app_set(object, state).await
        } else {
            let rollout = DecodedRollout::from_object(object)
                .with_context(|| format!("cannot read {name}"))?;
            self.explain_rollout(&rollout, state).await
        }
    }

    /// Its nodes and its functions that are not Ready.
    async fn explain_site(&self, site: &Object, hub_state: HubState) -> Result<Finding> {
        let cluster = self.hub.cluster();
        let SiteSummary { state, message, .. } = SiteSummary::new(site, hub_state).with_age();
        let mut finding = Finding::new(site.object_ref(), State::Site(state), message);
        for node in cluster.list(&kinds::REGISTRATION, site.namespace(), "").await? {
            let is_revoked = || node.spec::<RegistrationSpec>().is_ok_and(|spec| spec.revoked);
            if node.is_owned_by(site) && !is_ready(&node) && !is_revoked() {
                let reason = node.ready_condition().map(|ready| ready.reason);
                let state = serde_json::from_value(reason.into()).unwrap_or(SiteState::Waiting);
                let message = ready_message(&node);
                finding.causes.push(Finding::new(node.object_ref(), State::Site(state), message));
            }
        }
        let runs_here = |function: &Object| {
            let sites =
                function.status::<NfDeploymentStatus>().unwrap_or_default().deployed_cluster;
            sites.is_some_and(|sites| sites.split(',').any(|name| name == site.name()))
        };
        // What runs at a site that is unreachable has no cause of its own.
        if state != SiteState::Unknown {
            for function in cluster.list(&kinds::NF_DEPLOYMENT, site.namespace(), "").await? {
                if !is_ready(&function) && runs_here(&function) {
                    finding.causes.extend((self.explain_function)(&self.hub, &function).await?);
                }
            }
        }
        Ok(finding)
    }

    /// Its Rollouts that have not completed, and its other Apps that are not Ready.
    async fn explain_app_set(&self, set: &Object, hub_state: HubState) -> Result<Finding> {
        let cluster = self.hub.cluster();
        let namespace = set.namespace();
        let state = State::Health(delivered(set, Timestamp::now()).status);
        let mut finding = Finding::new(set.object_ref(), state, ready_message(set));
        let blockages = set.status::<AppSetStatus>()?.blockages.into_iter();
        finding.detail = join_lines(blockages.map(|why| format!("blocked: {why}")));
        let rollouts = cluster.list(&kinds::ROLLOUT, namespace, "").await?;
        for rollout in DecodedRollout::all(&rollouts).iter().rev() {
            if rollout.spec.app_set.as_deref() == Some(set.name())
                && !rollout.is_superseded()
                && rollout.status.phase != Some(Phase::Completed)
            {
                finding.causes.push(self.explain_rollout(rollout, hub_state).await?);
            }
        }
        let mut apps =
            cluster.list(&kinds::APP, namespace, &format!("{SET}={}", set.name())).await?;
        apps.retain(|app| {
            let mut explained = finding.causes.iter().flat_map(|rollout| &rollout.causes);
            !is_ready(app) && !explained.any(|cause| cause.object.is(&app.object_ref()))
        });
        for app in apps.iter().take(MAX_SITES_FOLLOWED) {
            finding.causes.push((self.explain_app)(&self.hub, app).await?);
        }
        finding.extract_recorded_cause();
        Ok(finding)
    }

    /// The sites where it has failed, and then those that it is changing or has rolled back.
    async fn explain_rollout(&self, rollout: &DecodedRollout, hub: HubState) -> Result<Finding> {
        let DecodedRollout { namespace, status, .. } = rollout;
        let name = ObjectRef::new(kinds::ROLLOUT, namespace, &rollout.name);
        let state = State::Rollout(status.phase.unwrap_or(Phase::Running));
        let mut finding = Finding::new(name, state, rollout.message());
        let failures = status.failures.iter().map(|cause| ("failed", cause));
        let causes = failures.chain(status.waits.iter().map(|cause| ("waiting", cause)));
        let causes = causes.filter(|(_, cause)| !rollout.message().contains(&cause.message));
        finding.detail = join_lines(causes.map(|(heading, cause)| format!("{heading}: {cause}")));
        finding.advice = rollout.advice();
        let track = rollout.spec.track();
        let rank = |site: &Object| {
            let assigned =
                track.assignment(site).filter(|assigned| assigned.rollout == rollout.name)?;
            let mut words = status.cause.iter().flat_map(|cause| cause.split([' ', ',', ';', ':']));
            let is_blamed = words.any(|word| word == site.name());
            match assigned.outcome {
                Some(Outcome::Failed(_)) => Some(0),
                None => Some(1),
                Some(Outcome::Succeeded) => is_blamed.then_some(0),
            }
        };
        let mut sites = self.hub.cluster().list(&kinds::SITE, namespace, "").await?;
        sites.retain(|site| rank(site).is_some());
        sites.sort_by_cached_key(rank);
        for site in sites.iter().take(MAX_SITES_FOLLOWED) {
            let Some(set) = track.app_set() else {
                finding.causes.push(self.explain_site(site, hub).await?);
                continue;
            };
            let app =
                ObjectRef::new(kinds::APP, namespace, &(self.app_name)(set, Some(site.name())));
            if let Some(app) = self.hub.cluster().get(&app).await? {
                finding.causes.push((self.explain_app)(&self.hub, &app).await?);
            }
        }
        finding.extract_recorded_cause();
        Ok(finding)
    }
}

fn join_lines(lines: impl Iterator<Item = String>) -> Option<String> {
    lines.reduce(|text, line| text + "\n" + &line)
}
