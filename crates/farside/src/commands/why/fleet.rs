//! Why a Site, an AppSet or a Rollout is as it is.

use anyhow::{Context, Result};
use farside_api::app_set::{AppSetStatus, SET};
use farside_api::rollout::{Known, Outcome, Phase};
use farside_api::site::SiteState;
use farside_api::{Object, ObjectRef, READY, kinds};
use farside_cluster::Live;
use farside_cluster::health::{Status, delivered};
use farside_cluster::lease::hub_state;
use farside_diagnose::{Finding, SiteSummary, State};
use jiff::Timestamp;

/// Each is followed down to its pods, and a fleet may have thousands.
const SITES_FOLLOWED: usize = 5;

fn ready_message(object: &Object) -> String {
    object
        .conditions()
        .get(READY)
        .map_or("the hub has not looked at it yet".into(), |ready| ready.message.clone())
}

fn is_ready(object: &Object) -> bool {
    object.conditions().is_true(READY)
}

/// With no hub running, nothing keeps the status of these kinds true.
pub(super) async fn explain(hub: &Live<'_>, object: &Object) -> Result<Finding> {
    let state = hub_state(hub.cluster(), Timestamp::now()).await?;
    if state.is_absent() {
        let message = format!("no hub is running ({state}); start `farside hub`");
        return Ok(Finding::new(object.reference(), State::Health(Status::Unknown), message));
    }
    match object.type_of() {
        kind if kind.is(&kinds::SITE) => {
            site(hub, object, SiteSummary::of(object, state).aged()).await
        }
        kind if kind.is(&kinds::APP_SET) => app_set(hub, object).await,
        _ => {
            rollout(
                hub,
                object.namespace(),
                &Known::of(object)
                    .with_context(|| format!("cannot read {}", object.reference()))?,
            )
            .await
        }
    }
}

/// Its nodes and its functions that are not Ready.
async fn site(hub: &Live<'_>, site: &Object, summary: SiteSummary) -> Result<Finding> {
    let mut finding = Finding::new(site.reference(), State::Site(summary.state), summary.message);
    for node in hub.cluster().list(&kinds::REGISTRATION, site.namespace(), "").await? {
        if node.is_owned_by(site) && !is_ready(&node) && node.body["spec"]["revoked"] != true {
            let reason = node.conditions().get(READY).map(|ready| ready.reason.clone());
            let state = serde_json::from_value(reason.into()).unwrap_or(SiteState::Waiting);
            finding.causes.push(Finding::new(
                node.reference(),
                State::Site(state),
                ready_message(&node),
            ));
        }
    }
    let is_there = |function: &Object| {
        function
            .text("/status/deployedCluster")
            .is_some_and(|sites| sites.split(',').any(|name| name == site.name()))
    };
    // What runs at a site that is out of reach has no cause of its own.
    if summary.state != SiteState::Unknown {
        for function in hub.cluster().list(&kinds::NF_DEPLOYMENT, site.namespace(), "").await? {
            if is_there(&function) && !is_ready(&function) {
                let assessment = farside_nf::assess(hub, &function, Timestamp::now()).await?;
                finding.causes.extend(assessment.map(|assessment| assessment.finding));
            }
        }
    }
    Ok(finding)
}

/// Its Rollouts that have not completed, and its other Apps that are not Ready.
async fn app_set(hub: &Live<'_>, set: &Object) -> Result<Finding> {
    let state = State::Health(delivered(set, Timestamp::now()).status);
    let mut finding = Finding::new(set.reference(), state, ready_message(set));
    let blockages = set.status::<AppSetStatus>()?.blockages;
    finding.detail = blockages
        .into_iter()
        .map(|why| format!("blocked: {why}"))
        .reduce(|all, line| all + "\n" + &line);
    let mut rollouts = Known::all(&hub.cluster().list(&kinds::ROLLOUT, set.namespace(), "").await?);
    rollouts.retain(|own| {
        own.spec.app_set.as_deref() == Some(set.name())
            && !own.is_superseded()
            && own.status.phase != Some(Phase::Completed)
    });
    for own in rollouts.iter().rev() {
        finding.causes.push(rollout(hub, set.namespace(), own).await?);
    }
    let mut apps =
        hub.cluster().list(&kinds::APP, set.namespace(), &format!("{SET}={}", set.name())).await?;
    apps.retain(|app| {
        !is_ready(app)
            && !finding
                .causes
                .iter()
                .flat_map(|own| &own.causes)
                .any(|shown| shown.object.is(&app.reference()))
    });
    for app in apps.iter().take(SITES_FOLLOWED) {
        finding.causes.push(farside_apps::explain(hub, app).await?);
    }
    Ok(finding)
}

/// The sites where it has failed, and then those that it is changing or has taken back.
async fn rollout(hub: &Live<'_>, namespace: &str, rollout: &Known) -> Result<Finding> {
    let name = ObjectRef::new(kinds::ROLLOUT, namespace, &rollout.name);
    let mut finding = Finding::new(
        name,
        State::Rollout(rollout.status.phase.unwrap_or(Phase::Running)),
        rollout.message(),
    );
    let causes = [("failed", &rollout.status.failures), ("waiting", &rollout.status.waits)];
    let lines = causes
        .iter()
        .flat_map(|(word, causes)| causes.iter().map(move |cause| (word, cause.to_string())));
    let lines = lines
        .filter(|(_, cause)| !rollout.message().contains(cause))
        .map(|(word, cause)| format!("{word}: {cause}"));
    finding.detail = lines.reduce(|all, line| all + "\n" + &line);

    let track = rollout.spec.track();
    let rank = |site: &Object| {
        let assigned =
            track.assignment(site).filter(|assigned| assigned.rollout == rollout.name)?;
        let is_blamed = rollout
            .status
            .cause
            .as_ref()
            .is_some_and(|cause| cause.contains(&format!("{}:", site.name())));
        match assigned.outcome {
            Some(Outcome::Failed(_)) => Some(0),
            None => Some(1),
            Some(Outcome::Succeeded) => is_blamed.then_some(0),
        }
    };
    let mut sites = hub.cluster().list(&kinds::SITE, namespace, "").await?;
    sites.retain(|site| rank(site).is_some());
    sites.sort_by_cached_key(rank);
    for site in sites.iter().take(SITES_FOLLOWED) {
        let Some(set) = track.app_set() else {
            finding.causes.push(Box::pin(explain(hub, site)).await?);
            continue;
        };
        let app = ObjectRef::new(
            kinds::APP,
            namespace,
            &farside_apps::names::app(set, Some(site.name())),
        );
        if let Some(app) = hub.cluster().get(&app).await? {
            finding.causes.push(farside_apps::explain(hub, &app).await?);
        }
    }
    Ok(finding)
}
