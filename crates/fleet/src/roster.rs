//! Names, roles and subnets for a site's nodes.
//!
//! The roster lies in the Site's status, so all of it changes in one write by one task, and what
//! is in it is never assigned again.

use farside_api::site::{KeyId, Member, Mode, RegistrationSpec, Role, SiteSpec};

/// One for each pod subnet.
pub(crate) const MAX_NODES: usize = 250;
/// A removed node is listed so that the cluster forgets it; an old one has been.
const MAX_REMOVED: usize = 50;

pub(crate) fn control_nodes(site: &SiteSpec) -> usize {
    if site.high_availability { 3 } else { 1 }
}

/// Only revoking removes a node. A Registration that is missing, as during a restore, does not.
pub(crate) fn assign(
    site: &SiteSpec,
    mut roster: Vec<Member>,
    mut registered: Vec<&RegistrationSpec>,
) -> Vec<Member> {
    registered.sort_by_key(|node| (node.registered_at, &node.key_id));
    let is_revoked =
        |key: &KeyId| registered.iter().any(|node| node.key_id == *key && node.revoked);
    for member in &mut roster {
        member.removed |= is_revoked(&member.key_id);
    }
    for node in registered.iter().filter(|node| node.approved && !is_revoked(&node.key_id)) {
        let is_free =
            |subnet: &u8| roster.iter().all(|member| member.removed || member.subnet != *subnet);
        if roster.iter().all(|member| member.key_id != node.key_id)
            && let Some(subnet) = (1..=MAX_NODES as u8).find(is_free)
        {
            let (key_id, name) =
                (node.key_id.clone(), name_for(&node.facts.hostname, &node.key_id, &roster));
            roster.push(Member {
                name,
                key_id,
                role: None,
                address: node.facts.address,
                subnet,
                founder: false,
                removed: false,
            });
        }
    }
    let present = roster.iter().filter(|member| !member.removed).count();
    let mut is_founded = roster.iter().any(|member| member.founder);
    if site.mode == Mode::Managed && (is_founded || present >= control_nodes(site)) {
        let mut controls =
            roster.iter().filter(|m| !m.removed && m.role == Some(Role::Control)).count();
        for member in roster.iter_mut().filter(|member| !member.removed && member.role.is_none()) {
            let is_control = controls < control_nodes(site);
            member.role = Some(if is_control { Role::Control } else { Role::Worker });
            member.founder = !std::mem::replace(&mut is_founded, true);
            controls += usize::from(is_control);
        }
    }
    let mut surplus = (roster.len() - present).saturating_sub(MAX_REMOVED);
    roster.retain(|member| {
        let is_dropped = surplus > 0 && member.removed && !member.founder;
        surplus -= usize::from(is_dropped);
        !is_dropped
    });
    roster
}

/// Its host name, made fit for Kubernetes, and with part of its key if another node has that.
fn name_for(hostname: &str, key: &KeyId, roster: &[Member]) -> String {
    let label = hostname.split('.').next().unwrap_or_default().to_ascii_lowercase();
    let label: String =
        label.chars().take(48).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
    match label.trim_matches('-') {
        "" | "localhost" => format!("node-{}", key.short()),
        taken if roster.iter().any(|member| member.name == taken) => {
            format!("{taken}-{}", key.short())
        }
        free => free.into(),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use farside_api::site::Facts;
    use proptest::prelude::*;

    use super::*;

    fn node(number: u8) -> RegistrationSpec {
        RegistrationSpec {
            site: "a".into(),
            key_id: KeyId::of(&[number]),
            registered_at: jiff::Timestamp::from_second(number.into()).unwrap(),
            facts: Facts { hostname: "Edge_Box.example.org".into(), ..Facts::default() },
            approved: true,
            revoked: false,
        }
    }

    #[test]
    fn the_first_nodes_are_control_nodes_once_there_are_enough() {
        let (control, worker) = (Some(Role::Control), Some(Role::Worker));
        for (high_availability, expected) in [
            (false, vec![control, worker]),
            (true, vec![None, None]),
            (true, vec![control, control, control, worker]),
        ] {
            let nodes: Vec<_> = (0..expected.len() as u8).rev().map(node).collect();
            let roster = assign(
                &SiteSpec { high_availability, ..SiteSpec::default() },
                Vec::new(),
                nodes.iter().collect(),
            );
            assert_eq!(roster.iter().map(|member| member.role).collect::<Vec<_>>(), expected);
            assert_eq!((&roster[0].key_id, &*roster[0].name), (&node(0).key_id, "edge-box"));
        }
    }

    proptest! {
        /// Each look sees any subset of the Registrations, in any state, with repeats.
        #[test]
        fn nothing_assigned_ever_changes_and_no_node_counts_twice(
            high_availability: bool,
            looks in prop::collection::vec(prop::collection::vec((0..8u8, any::<bool>(), prop::bool::weighted(0.1)), 0..8), 1..8),
        ) {
            let (site, mut roster) = (SiteSpec { high_availability, ..SiteSpec::default() }, Vec::<Member>::new());
            for look in looks {
                let seen: Vec<_> = look.into_iter().map(|(n, approved, revoked)| RegistrationSpec { approved, revoked, ..node(n) }).collect();
                let next = assign(&site, roster.clone(), seen.iter().collect());
                for (old, new) in roster.iter().zip(&next) {
                    prop_assert_eq!((&old.key_id, &old.name, old.subnet), (&new.key_id, &new.name, new.subnet));
                    prop_assert!((old.role.is_none() || old.role == new.role) && new.removed >= old.removed);
                }
                let present = || next.iter().filter(|member| !member.removed);
                prop_assert_eq!(next.iter().map(|m| &m.key_id).collect::<BTreeSet<_>>().len(), next.len());
                prop_assert_eq!(next.iter().map(|m| &m.name).collect::<BTreeSet<_>>().len(), next.len());
                prop_assert_eq!(present().map(|m| m.subnet).collect::<BTreeSet<_>>().len(), present().count());
                prop_assert!(present().filter(|m| m.role == Some(Role::Control)).count() <= control_nodes(&site));
                prop_assert_eq!(next.iter().filter(|m| m.founder).count(), usize::from(next.iter().any(|m| m.role.is_some())));
                prop_assert_eq!(&assign(&site, next.clone(), seen.iter().collect()), &next);
                roster = next;
            }
        }
    }
}
