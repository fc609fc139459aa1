//! The state of a node and of a site, from what the hub last heard. No I/O.

use farside_api::Truth;
use farside_api::site::{Member, Mode, Role, SiteSpec, SiteState, Stage};
use farside_link::protocol::Report;

use crate::roster::control_nodes;

/// A member, and its report if it is connected.
pub(crate) type Heard<'a> = (&'a Member, Option<&'a Report>);

pub(crate) fn truth(state: SiteState) -> Truth {
    match state {
        SiteState::Ready => Truth::True,
        SiteState::Unknown => Truth::Unknown,
        _ => Truth::False,
    }
}

pub(crate) fn of_node(site: &SiteSpec, (member, report): Heard) -> (SiteState, String) {
    let Some(report) = report else {
        return (SiteState::Unknown, "it has no tunnel to the hub".into());
    };
    if let Some(objection) = &report.objection {
        return (SiteState::Blocked, format!("it refuses its orders: {objection}"));
    }
    let progress = report
        .progress
        .as_ref()
        .filter(|progress| site.release.as_ref().is_none_or(|own| *own == progress.release));
    let has_been_up = report.versions.as_ref().is_some_and(|versions| versions.release.is_some());
    let is_up = site.mode != Mode::Managed
        || (has_been_up && site.release.is_none())
        || progress.is_some_and(|progress| progress.has_passed(Stage::Finish));
    let blockage = progress.and_then(|progress| progress.blockage.as_ref());
    match (
        blockage.filter(|blockage| {
            blockage.failed_attempt.is_none_or(|attempt| attempt == site.attempt)
        }),
        &report.trouble,
    ) {
        (Some(blockage), _) if blockage.failed_attempt.is_some() => (
            SiteState::Blocked,
            format!(
                "stage {} failed: {}; `farside site retry` tries again",
                blockage.stage, blockage.message
            ),
        ),
        (Some(blockage), _) => {
            (SiteState::Blocked, format!("stage {}: {}", blockage.stage, blockage.message))
        }
        _ if !is_up && member.role.is_none() => {
            (SiteState::Waiting, "it waits for the site's other nodes".into())
        }
        _ if !is_up => (
            if has_been_up { SiteState::Upgrading } else { SiteState::Provisioning },
            format!("it is installing {}", site.release.as_deref().unwrap_or_default()),
        ),
        (_, Some(trouble)) => (SiteState::Degraded, trouble.clone()),
        (_, None) => (SiteState::Ready, "it is connected and healthy".into()),
    }
}

/// `unapproved` counts the nodes that wait for a person.
pub(crate) fn of_site(site: &SiteSpec, nodes: &[Heard], unapproved: usize) -> (SiteState, String) {
    let approval = match unapproved {
        0 => String::new(),
        count => format!("; {count} more must be approved with `farside site approve`"),
    };
    let is_managed = site.mode == Mode::Managed;
    if nodes.iter().all(|(member, _)| is_managed && member.role.is_none()) {
        let awaited = match (is_managed, nodes.len()) {
            (true, admitted) => {
                format!("waiting for nodes: {admitted} of {} admitted", control_nodes(site))
            }
            (false, _) => "waiting for the agent; apply what `farside site attach` prints".into(),
        };
        return (SiteState::Waiting, awaited + &approval);
    }
    if nodes.iter().all(|(_, report)| report.is_none()) {
        return (SiteState::Unknown, "no node has a tunnel to the hub".into());
    }
    let judged: Vec<_> = nodes.iter().map(|heard| (&heard.0.name, of_node(site, *heard))).collect();
    for state in [
        SiteState::Blocked,
        SiteState::Unknown,
        SiteState::Degraded,
        SiteState::Upgrading,
        SiteState::Provisioning,
    ] {
        if let Some((name, (_, why))) = judged.iter().find(|(_, (found, _))| *found == state) {
            let state = if state == SiteState::Unknown { SiteState::Degraded } else { state };
            // Naming each node as it finishes would cost a write apiece.
            let what = if matches!(state, SiteState::Provisioning | SiteState::Upgrading) {
                why.replacen("it is", "its nodes are", 1)
            } else {
                format!("{name}: {why}")
            };
            return (state, what + &approval);
        }
    }
    let controls = nodes.iter().filter(|(member, _)| member.role == Some(Role::Control)).count();
    if is_managed && controls < control_nodes(site) {
        return (
            SiteState::Degraded,
            format!(
                "it has {controls} of {} control nodes; enrol another{approval}",
                control_nodes(site)
            ),
        );
    }
    if let Some(failing) =
        nodes.iter().find_map(|(_, report)| report.as_ref()?.failing_workload.as_ref())
    {
        return (
            SiteState::Degraded,
            format!("a workload of its Release fails: {failing}{approval}"),
        );
    }
    let ready = if is_managed {
        format!("{0} of {0} nodes ready", nodes.len())
    } else {
        "its agent is connected".into()
    };
    (SiteState::Ready, ready + &approval)
}

#[cfg(test)]
mod tests {
    use farside_api::site::{Blockage, KeyId, PassedStage, Progress};

    use super::SiteState::*;
    use super::*;

    #[test]
    fn the_worst_node_decides_and_is_named() {
        let member = |role| Member {
            name: "n".into(),
            key_id: KeyId::of(&[]),
            role,
            address: None,
            subnet: 1,
            founder: false,
            removed: false,
        };
        let (control, undecided, time) =
            (member(Some(Role::Control)), member(None), jiff::Timestamp::UNIX_EPOCH);
        let report = |stages: &[Stage], blockage, trouble: Option<&str>| {
            let stages = stages
                .iter()
                .map(|stage| PassedStage { stage: *stage, started_at: None, finished_at: time })
                .collect();
            let progress =
                Some(Progress { release: "r".into(), started_at: time, stages, blockage });
            Report {
                progress,
                serves_api: true,
                trouble: trouble.map(String::from),
                ..Report::default()
            }
        };
        let (up, new) = (report(&Stage::ALL, None, None), report(&[], None, Some("starting")));
        let sick = report(&Stage::ALL, None, Some("disk"));
        let stuck = report(
            &[],
            Some(Blockage { stage: Stage::Etcd, message: "no".into(), failed_attempt: None }),
            None,
        );
        let of = |reports: &[Option<&'static Report>]| {
            reports.iter().map(|report| (&control, *report)).collect::<Vec<_>>()
        };
        let [up, new, sick, stuck] =
            [up, new, sick, stuck].map(|report| Some(&*Box::leak(Box::new(report))));
        for (nodes, expected, says) in [
            (vec![], Waiting, "0 of 3"),
            (vec![(&undecided, new), (&undecided, None)], Waiting, "2 of 3"),
            (of(&[up, up, new]), Provisioning, "its nodes are installing"),
            (of(&[up, up, up]), Ready, "3 of 3"),
            (of(&[up, up]), Degraded, "2 of 3 control nodes"),
            (of(&[up, None, up]), Degraded, "n: it has no tunnel"),
            (of(&[up, sick, new]), Degraded, "n: disk"),
            (of(&[None, sick, stuck]), Blocked, "n: stage Etcd: no"),
            (of(&[None, None, None]), Unknown, "no node"),
        ] {
            let (state, message) =
                of_site(&SiteSpec { high_availability: true, ..SiteSpec::default() }, &nodes, 0);
            assert!(state == expected && message.contains(says), "{state}: {message}");
        }
    }
}
