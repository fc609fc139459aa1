//! From the verdicts on a function's objects to its status. No I/O.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use farside_api::nephio::NfDeploymentSpec;
use farside_api::nephio::{FluxCondition, GitOpsStatus, NfDeploymentStatus, NfState};
use farside_api::{Condition, Object, READY, RECONCILING, STALLED, Truth};
use farside_cluster::lease::HubState;
use farside_diagnose::{Finding, State};
use jiff::Timestamp;

use crate::Assessment;
use crate::assess::Member;
use crate::locals::locals;

pub(crate) enum Survey {
    /// The function's own spec is at fault.
    Invalid(String),
    Found {
        members: Vec<Member>,
        missing: Vec<Finding>,
        /// Sites that should hold Flux objects, and cannot be seen.
        hidden: Vec<Finding>,
        /// The App that it belongs to, while that has more to deliver.
        coming: Option<Box<Finding>>,
    },
}

impl Survey {
    pub fn members(&self) -> &[Member] {
        match self {
            Self::Found { members, .. } => members,
            Self::Invalid(_) => &[],
        }
    }

    pub fn hidden(&self) -> &[Finding] {
        match self {
            Self::Found { hidden, .. } => hidden,
            Self::Invalid(_) => &[],
        }
    }
}

/// `remains` says what is left of a function that is being deleted.
pub(crate) fn report(
    function: &Object,
    survey: &Survey,
    remains: Option<String>,
    earlier: &NfDeploymentStatus,
    now: Timestamp,
) -> Assessment {
    let (members, hidden) = (survey.members(), survey.hidden());
    let (missing, coming) = match survey {
        Survey::Found { missing, coming, .. } => (missing.as_slice(), coming.as_deref()),
        Survey::Invalid(_) => (&[][..], None),
    };
    let locals = locals(survey, earlier, now);
    let mut causes: Vec<_> = (locals.verdicts.iter().map(|(state, finding)| (*state, finding)))
        .chain(members.iter().map(|member| (member.verdict.state, &member.verdict.finding)))
        .chain(hidden.iter().chain(missing).map(|finding| (NfState::Unknown, finding)))
        .chain(coming.map(|finding| (NfState::Deploying, finding)))
        .collect();
    // Among equals, the one that leads to a cause goes first.
    causes.sort_by_key(|(state, finding)| (Reverse(*state), finding.causes.is_empty()));
    let names = || {
        members
            .iter()
            .map(|member| member.object.reference().to_string())
            .reduce(|all, name| format!("{all}, {name}"))
    };
    let all_deleting =
        hidden.is_empty() && members.iter().all(|member| member.object.is_deleting());

    let (state, own) = match (survey, causes.first(), names()) {
        _ if function.is_deleting() => {
            (NfState::Terminating, remains.clone().or(Some("it is being deleted".into())))
        }
        (_, _, Some(names)) if all_deleting => {
            (NfState::Terminating, Some(format!("being deleted: {names}")))
        }
        (Survey::Invalid(why), ..) => (NfState::Stalled, Some(why.clone())),
        (_, None, _) => {
            let message = "the selector matches no HelmRelease or Kustomization in this namespace; label them, or correct spec.selector";
            (NfState::Unknown, Some(message.into()))
        }
        (_, Some((NfState::Ready, _)), Some(names)) => {
            (NfState::Ready, Some(format!("applied and healthy: {names}")))
        }
        (_, Some((worst, _)), _) => (*worst, None),
    };
    let mut finding =
        Finding::new(function.reference(), State::Delivery(state), own.clone().unwrap_or_default());
    finding.causes = causes.into_iter().map(|(_, cause)| cause.clone()).collect();
    let message = own.or_else(|| finding.causes.first().map(Finding::summary)).unwrap_or_default();

    let mut copied = Vec::new();
    for (place, member) in members.iter().enumerate() {
        // Objects of one name at several sites are told apart by their order.
        let namesakes = members[..place].iter().filter(|other| {
            other.object.kind == member.object.kind && other.object.name() == member.object.name()
        });
        copied.extend(flux_conditions(member, namesakes.count(), earlier));
    }
    let mut status = NfDeploymentStatus {
        observed_generation: function.generation(),
        deployed_cluster: joined(
            (members.iter().filter_map(|member| member.cluster.clone()))
                .chain(hidden.iter().map(|site| site.object.name.clone())),
        ),
        deployed_namespace: match hidden {
            [] => joined(members.iter().flat_map(|member| member.verdict.namespaces.clone())),
            _ => earlier.deployed_namespace.clone(),
        },
        nfo_nf_deployment_status: Some(state),
        local_nf_deployment_status: Some(locals.conditions).filter(|copies| !copies.is_empty()),
        git_ops_specific_status: (!members.is_empty())
            .then(|| vec![GitOpsStatus { flux_conditions: copied }]),
        conditions: earlier.conditions.clone(),
    };
    set_conditions(&mut status, state, &message, now);
    // Ready has been Unknown since the last fact, which tells the reader its age.
    if let Some(since) = status.conditions.get(READY).and_then(|ready| ready.last_transition_time)
        && (!hidden.is_empty()
            || members.iter().any(|member| member.verdict.state == NfState::Unknown))
        && state == NfState::Unknown
    {
        set_conditions(
            &mut status,
            state,
            &format!("{message} (nothing is known since {since})"),
            now,
        );
    }
    let in_view =
        |member: &Member| member.verdict.footprints.is_some() && !member.object.is_deleting();
    Assessment {
        status,
        finding,
        awaits_source: members.iter().any(|member| member.verdict.awaits_source),
        footprints: members
            .iter()
            .flat_map(|member| member.verdict.footprints.iter().flatten().cloned())
            .collect(),
        sees_all: !members.is_empty() && hidden.is_empty() && members.iter().all(in_view),
        is_gone: function.is_deleting() && remains.is_none(),
    }
}

/// The status to show in place of a stored one that no hub is keeping true.
pub fn unattended(function: &Object, hub: HubState, now: Timestamp) -> Option<NfDeploymentStatus> {
    let is_ours = function.spec::<NfDeploymentSpec>().is_ok_and(|spec| spec.is_delivered_by_flux());
    if !is_ours || matches!(hub, HubState::Running | HubState::Hidden) {
        return None;
    }
    let mut status: NfDeploymentStatus = function.status().unwrap_or_default();
    let last = status.nfo_nf_deployment_status.replace(NfState::Unknown);
    let last = last.map(|state| format!("; it last said {state}")).unwrap_or_default();
    set_conditions(
        &mut status,
        NfState::Unknown,
        &format!("no hub is running ({hub}){last}; start `farside hub`"),
        now,
    );
    Some(status)
}

fn joined(names: impl Iterator<Item = String>) -> Option<String> {
    names.collect::<BTreeSet<_>>().into_iter().reduce(|all, name| format!("{all},{name}"))
}

/// A routine pass keeps what was copied before, or every interval would cost two writes.
fn flux_conditions(
    member: &Member,
    namesakes_before: usize,
    earlier: &NfDeploymentStatus,
) -> Vec<FluxCondition> {
    let object = &member.object;
    let before = earlier.git_ops_specific_status.iter().flatten().flat_map(|s| &s.flux_conditions);
    let (mut types, mut place) = (BTreeSet::new(), 0);
    let is_its = |c: &&FluxCondition| {
        if !types.insert(c.type_.clone()) {
            (types, place) = ([c.type_.clone()].into(), place + 1);
        }
        place == namesakes_before
    };
    let before: Vec<_> = before
        .filter(|c| c.kind == object.kind && c.name == object.name())
        .filter(is_its)
        .collect();
    if member.verdict.is_routine && !before.is_empty() {
        return before.into_iter().cloned().collect();
    }
    let copy = |condition: &Condition| {
        let same = |old: &&&FluxCondition| {
            (&old.type_, old.status, &old.reason)
                == (&condition.type_, condition.status, &condition.reason)
        };
        // Flux's message says how long each pass took.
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
    let (ready, beside) = match state {
        NfState::Ready => (Truth::True, None),
        NfState::Unknown => (Truth::Unknown, None),
        NfState::Deploying => (Truth::False, Some(RECONCILING)),
        NfState::Failed | NfState::Stalled => (Truth::False, Some(STALLED)),
        NfState::NotReady | NfState::Terminating => (Truth::False, None),
    };
    let (generation, reason) = (status.observed_generation, format!("{state:?}"));
    status.conditions.set(Condition::new(READY, ready, &reason, message), generation, now);
    for type_ in [RECONCILING, STALLED] {
        if beside == Some(type_) {
            status.conditions.set(
                Condition::new(type_, Truth::True, &reason, message),
                generation,
                now,
            );
        } else {
            status.conditions.remove(type_);
        }
    }
}
