//! From the health of a function's objects to its status. No I/O.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use farside_api::app::OWNER;
use farside_api::nephio::{
    FluxCondition, GitOpsStatus, NfDeploymentSpec, NfDeploymentStatus, NfReason, NfState,
};
use farside_api::{
    Cause, Condition, ConditionStatus, Object, READY, RECONCILING, STALLED, command_in,
};
use farside_cluster::lease::HubState;
use farside_diagnose::{Finding, State};
use jiff::Timestamp;

use crate::locals::locals;
use crate::selection::{SelectedObject, Selection};

pub struct Assessment {
    pub status: NfDeploymentStatus,
    /// The function, with each of its objects as a cause, the worst first.
    pub finding: Finding,
    /// One of its sources has a change that it has not fetched yet.
    pub awaits_source: bool,
    pub(crate) workloads: Vec<farside_diagnose::WorkloadRef>,
    /// `workloads` is all there is: it has objects, none is going, and their sites are in view.
    pub(crate) knows_all_workloads: bool,
    /// It is being deleted, and nothing of it remains.
    pub(crate) is_gone: bool,
}

/// `remains` says what is left of a function that is being deleted.
pub(crate) fn report(
    function: &Object,
    selection: &Selection,
    remains: Option<String>,
    previous: &NfDeploymentStatus,
    now: Timestamp,
) -> Assessment {
    let Selection { spec_error, members, missing, unreachable_sites, applying_app } = selection;
    let locals = locals(selection, previous, now);
    let mut causes: Vec<_> = (locals.findings.iter().map(|(state, finding)| (*state, finding)))
        .chain(members.iter().map(|member| (member.health.state, &member.health.finding)))
        .chain(unreachable_sites.iter().chain(missing).map(|finding| (NfState::Unknown, finding)))
        .chain(applying_app.iter().map(|finding| (NfState::Deploying, finding)))
        .collect();
    // Among equals, the one that leads to a cause goes first.
    causes.sort_by_key(|(state, finding)| (Reverse(*state), finding.causes.is_empty()));
    let names = members.iter().map(|member| member.object.object_ref().to_string());
    let names = names.reduce(|all, name| format!("{all}, {name}"));
    let all_deleting =
        unreachable_sites.is_empty() && members.iter().all(|member| member.object.is_deleting());

    let (state, own_message) = match (spec_error, causes.first(), names) {
        _ if function.is_deleting() => {
            (NfState::Terminating, remains.clone().or(Some("it is being deleted".into())))
        }
        (_, _, Some(names)) if all_deleting => {
            (NfState::Terminating, Some(format!("being deleted: {names}")))
        }
        (Some(why), ..) => (NfState::Stalled, Some(why.clone())),
        (_, None, _) => {
            let message = "the selector matches no HelmRelease or Kustomization in this namespace; label them, or correct spec.selector";
            (NfState::Unknown, Some(message.into()))
        }
        (_, Some((NfState::Ready, _)), Some(names)) => {
            (NfState::Ready, Some(format!("applied and healthy: {names}")))
        }
        (_, Some((worst, _)), _) => (*worst, None),
    };
    let text = own_message.as_deref().unwrap_or_default();
    let mut finding = Finding::new(function.object_ref(), State::Delivery(state), text);
    finding.causes = causes.into_iter().map(|(_, cause)| cause.clone()).collect();
    finding.is_root_cause = own_message.is_some();
    let cause = match own_message {
        Some(message) => Cause::new(&message, "", Vec::new()),
        None => finding.causes.first().map(Finding::root_cause).unwrap_or_default(),
    };
    let message = cause.to_string();

    let mut copied = Vec::new();
    for (place, member) in members.iter().enumerate() {
        // Objects of one name at several sites are told apart by their order.
        let namesakes = members[..place].iter().filter(|other| {
            other.object.kind == member.object.kind && other.object.name() == member.object.name()
        });
        copied.extend(flux_conditions(member, namesakes.count(), previous));
    }
    let mut status = NfDeploymentStatus {
        observed_generation: function.generation(),
        deployed_cluster: joined(
            (members.iter().filter_map(|member| member.cluster.clone()))
                .chain(unreachable_sites.iter().map(|site| site.object.name.clone())),
        ),
        deployed_namespace: match unreachable_sites[..] {
            [] => joined(members.iter().flat_map(|member| member.health.namespaces.clone())),
            _ => previous.deployed_namespace.clone(),
        },
        nfo_nf_deployment_status: Some(state),
        local_nf_deployment_status: Some(locals.conditions).filter(|copies| !copies.is_empty()),
        git_ops_specific_status: (!members.is_empty())
            .then(|| vec![GitOpsStatus { flux_conditions: copied }]),
        root_cause: None,
        conditions: previous.conditions.clone(),
    };
    if state != NfState::Ready {
        let advice = Some(advice(function, &cause));
        let site = status.deployed_cluster.as_deref().unwrap_or_default();
        status.root_cause = Some(Cause { advice, ..cause }.at_site(site));
    }
    set_conditions(&mut status, state, &message, now);
    // Ready has been Unknown since the last fact, which tells the reader its age.
    if let Some(since) = status.conditions.get(READY).and_then(|ready| ready.last_transition_time)
        && (!unreachable_sites.is_empty()
            || members.iter().any(|member| member.health.state == NfState::Unknown))
        && state == NfState::Unknown
    {
        let message = format!("{message} (nothing is known since {since})");
        set_conditions(&mut status, state, &message, now);
    }
    let in_view =
        |member: &SelectedObject| member.health.workloads.is_some() && !member.object.is_deleting();
    let workloads = members.iter().flat_map(|member| member.health.workloads.iter().flatten());
    Assessment {
        status,
        finding,
        awaits_source: members.iter().any(|member| member.health.awaits_source),
        workloads: workloads.cloned().collect(),
        knows_all_workloads: !members.is_empty()
            && unreachable_sites.is_empty()
            && members.iter().all(in_view),
        is_gone: function.is_deleting() && remains.is_none(),
    }
}

/// An App's function is the App's to change.
fn advice(function: &Object, cause: &Cause) -> String {
    let why = |kind, name| command_in(function.namespace(), format_args!("why {kind}/{name}"));
    match function.label(OWNER) {
        Some(app) => why("app", app),
        None => cause.advice.clone().unwrap_or_else(|| why("nfdeployment", function.name())),
    }
}

/// The status to show in place of a stored one that no hub is keeping true.
pub fn status_without_hub(
    function: &Object,
    hub: HubState,
    now: Timestamp,
) -> Option<NfDeploymentStatus> {
    let is_ours = function.spec::<NfDeploymentSpec>().is_ok_and(|spec| spec.is_delivered_by_flux());
    if !is_ours || !hub.is_absent() {
        return None;
    }
    let mut status: NfDeploymentStatus = function.status().unwrap_or_default();
    status.root_cause = None;
    let last = status.nfo_nf_deployment_status.replace(NfState::Unknown);
    let last = last.map(|state| format!("; it last said {state}")).unwrap_or_default();
    let message = format!("no hub is running ({hub}){last}; start `farside hub`");
    set_conditions(&mut status, NfState::Unknown, &message, now);
    Some(status)
}

fn joined(names: impl Iterator<Item = String>) -> Option<String> {
    names.collect::<BTreeSet<_>>().into_iter().reduce(|all, name| format!("{all},{name}"))
}

/// A routine reconciliation keeps what was copied before, or every interval would cost two writes.
fn flux_conditions(
    member: &SelectedObject,
    namesakes_before: usize,
    previous: &NfDeploymentStatus,
) -> Vec<FluxCondition> {
    let object = &member.object;
    let before = previous.git_ops_specific_status.iter().flatten().flat_map(|s| &s.flux_conditions);
    let mut types = BTreeSet::new();
    let mut place = 0;
    let is_its = |c: &&FluxCondition| {
        if !types.insert(c.type_.clone()) {
            (types, place) = ([c.type_.clone()].into(), place + 1);
        }
        place == namesakes_before
    };
    let same_name = before.filter(|c| c.kind == object.kind && c.name == object.name());
    let before: Vec<_> = same_name.filter(is_its).collect();
    if member.health.is_routine && !before.is_empty() {
        return before.into_iter().cloned().collect();
    }
    let copy = |condition: &Condition| {
        let same = |old: &&&FluxCondition| {
            (&old.type_, old.status, &old.reason)
                == (&condition.type_, condition.status, &condition.reason)
        };
        // Flux's message says how long each reconcile took.
        let is_same_pass = before.iter().find(same).filter(|old| {
            old.message == condition.message
                || (old.type_ == farside_api::flux::HEALTHY && condition.is_true())
        });
        is_same_pass.map(|old| (*old).clone()).unwrap_or_else(|| FluxCondition {
            api_version: object.api_version.clone(),
            kind: object.kind.clone(),
            name: object.name().into(),
            type_: condition.type_.clone(),
            status: condition.status,
            reason: condition.reason.clone(),
            message: condition.message.clone(),
            last_transition_time: condition.last_transition_time.unwrap_or_default(),
        })
    };
    object.conditions().iter().map(copy).collect()
}

pub(crate) fn set_conditions(
    status: &mut NfDeploymentStatus,
    state: NfState,
    message: &str,
    now: Timestamp,
) {
    let (ready, abnormal) = match state {
        NfState::Ready => (ConditionStatus::True, None),
        NfState::Unknown => (ConditionStatus::Unknown, None),
        NfState::Deploying => (ConditionStatus::False, Some(RECONCILING)),
        NfState::Failed | NfState::Stalled => (ConditionStatus::False, Some(STALLED)),
        NfState::NotReady | NfState::Terminating => (ConditionStatus::False, None),
    };
    let ready = Condition::new(READY, ready, NfReason::from(state), message);
    status.conditions.set_ready(ready, abnormal, status.observed_generation, now);
}
