//! The state of a node and of a site, from the nodes' last reports. No I/O.

use farside_api::site::SiteState::*;
use farside_api::site::{Blockage, Member, Mode, Role, SiteSpec, SiteState, Stage};
use farside_api::{ConditionStatus, ObjectRef, command_in};
use farside_link::protocol::Report;

use crate::membership::desired_control_nodes;

/// A member, and its report if it is connected.
pub(crate) type NodeReport<'a> = (&'a Member, Option<&'a Report>);

pub(crate) fn condition_status(state: SiteState) -> ConditionStatus {
    match state {
        Ready => ConditionStatus::True,
        Unknown => ConditionStatus::Unknown,
        Waiting | Provisioning | Upgrading | Degraded | Blocked => ConditionStatus::False,
    }
}

fn site_command(verb: &str, site: &ObjectRef) -> String {
    command_in(&site.namespace, format_args!("site {verb} {}", site.name))
}

pub(crate) fn node_state(
    name: &ObjectRef,
    site: &SiteSpec,
    (member, report): NodeReport,
) -> (SiteState, String) {
    let Some(report) = report else {
        return (Unknown, "it has no tunnel to the hub".into());
    };
    if let Some(config_error) = &report.config_error {
        return (Blocked, format!("it refuses its node config: {config_error}"));
    }
    let progress = report.progress.as_ref().filter(|progress| {
        site.release.as_ref().is_none_or(|release| *release == progress.release)
    });
    let has_been_up = report.versions.as_ref().is_some_and(|versions| versions.release.is_some());
    let is_up = site.mode != Mode::Managed
        || (has_been_up && site.release.is_none())
        || progress.is_some_and(|progress| progress.has_passed(Stage::Finish));
    let blockage = progress.and_then(|progress| progress.blockage.as_ref());
    let blockage =
        blockage.filter(|b| b.failed_attempt.is_none_or(|attempt| attempt == site.attempt));
    match (blockage, &report.health_error) {
        (Some(Blockage { stage, message, failed_attempt: Some(_) }), _) => {
            let retry = site_command("retry", name);
            (Blocked, format!("stage {stage} failed: {message}; `{retry}` tries again"))
        }
        (Some(Blockage { stage, message, .. }), _) => {
            (Blocked, format!("stage {stage}: {message}"))
        }
        _ if !is_up && member.role.is_none() => {
            (Waiting, "it waits for the site's other nodes".into())
        }
        _ if !is_up => (
            if has_been_up { Upgrading } else { Provisioning },
            format!("it is installing {}", site.release.as_deref().unwrap_or_default()),
        ),
        (_, Some(health_error)) => (Degraded, health_error.clone()),
        (_, None) => (Ready, "it is connected and healthy".into()),
    }
}

/// `unapproved` counts the nodes that wait for a person.
pub(crate) fn site_state(
    name: &ObjectRef,
    site: &SiteSpec,
    nodes: &[NodeReport],
    unapproved: usize,
) -> (SiteState, String) {
    let show = || site_command("show", name);
    let approval = match unapproved {
        0 => String::new(),
        count => format!("; {count} more must be approved; `{}` lists them", show()),
    };
    let is_managed = site.mode == Mode::Managed;
    let desired = desired_control_nodes(site);
    if nodes.iter().all(|(member, _)| is_managed && member.role.is_none()) {
        let awaited = if is_managed {
            format!("waiting for nodes: {} of {desired} admitted", nodes.len())
        } else {
            format!("waiting for the agent; apply what `{}` prints", site_command("attach", name))
        };
        return (Waiting, awaited + &approval);
    }
    if nodes.iter().all(|(_, report)| report.is_none()) {
        return (Unknown, "no node has a tunnel to the hub".into());
    }
    let node_states: Vec<_> =
        nodes.iter().map(|node| (&node.0.name, node_state(name, site, *node))).collect();
    for state in [Blocked, Unknown, Degraded, Upgrading, Provisioning] {
        let found = node_states.iter().find(|(_, (found, _))| *found == state);
        if let Some((name, (_, message))) = found {
            let state = if state == Unknown { Degraded } else { state };
            // Naming each node as it finishes would cost a write apiece.
            let what = if matches!(state, Provisioning | Upgrading) {
                message.replacen("it is", "its nodes are", 1)
            } else {
                format!("{name}: {message}")
            };
            return (state, what + &approval);
        }
    }
    let controls = nodes.iter().filter(|(member, _)| member.role == Some(Role::Control)).count();
    if is_managed && controls < desired {
        let message = format!("it has {controls} of {desired} control nodes; enrol another");
        return (Degraded, message + &approval);
    }
    let failing = nodes.iter().find_map(|(_, report)| report.as_ref()?.failing_workload.as_ref());
    if let Some(failing) = failing {
        return (
            Degraded,
            farside_api::with_context(failing, "a workload of its Release fails") + &approval,
        );
    }
    let ready = if is_managed {
        format!("{0} of {0} nodes ready", nodes.len())
    } else {
        "its agent is connected".into()
    };
    (Ready, ready + &approval)
}

#[cfg(test)]
mod tests {
    use farside_api::site::{KeyId, PassedStage, Progress};

    use super::*;

    #[test]
    fn the_worst_node_decides_and_is_named() {
        let member = |role| Member {
            name: "n".into(),
            key_id: KeyId::from_public_key(&[]),
            role,
            address: None,
            subnet: 1,
            founder: false,
            removed: false,
        };
        let control = member(Some(Role::Control));
        let undecided = member(None);
        let time = jiff::Timestamp::UNIX_EPOCH;
        let report = |stages: &[Stage], blockage, health_error: Option<&str>| {
            let passed = |&stage| PassedStage { stage, started_at: None, finished_at: time };
            let stages = stages.iter().map(passed).collect();
            let progress =
                Some(Progress { release: "r".into(), started_at: time, stages, blockage });
            let health_error = health_error.map(String::from);
            Report { progress, serves_api: true, health_error, ..Report::default() }
        };
        let up = report(&Stage::ALL, None, None);
        let new = report(&[], None, Some("starting"));
        let unhealthy = report(&Stage::ALL, None, Some("disk"));
        let blockage = Blockage { stage: Stage::Etcd, message: "no".into(), failed_attempt: None };
        let stuck = report(&[], Some(blockage), None);
        let of = |reports: &[Option<&'static Report>]| {
            reports.iter().map(|report| (&control, *report)).collect::<Vec<_>>()
        };
        let [up, new, unhealthy, stuck] =
            [up, new, unhealthy, stuck].map(|report| Some(&*Box::leak(Box::new(report))));
        for (nodes, expected, words) in [
            (vec![], Waiting, "0 of 3"),
            (vec![(&undecided, new), (&undecided, None)], Waiting, "2 of 3"),
            (of(&[up, up, new]), Provisioning, "its nodes are installing"),
            (of(&[up, up, up]), Ready, "3 of 3"),
            (of(&[up, up]), Degraded, "2 of 3 control nodes"),
            (of(&[up, None, up]), Degraded, "n: it has no tunnel"),
            (of(&[up, unhealthy, new]), Degraded, "n: disk"),
            (of(&[None, unhealthy, stuck]), Blocked, "n: stage Etcd: no"),
            (of(&[None, None, None]), Unknown, "no node"),
        ] {
            let name = ObjectRef::new(farside_api::kinds::SITE, "default", "edge");
            let site = SiteSpec { high_availability: true, ..SiteSpec::default() };
            let (state, message) = site_state(&name, &site, &nodes, 0);
            assert!(state == expected && message.contains(words), "{state}: {message}");
        }
    }
}
