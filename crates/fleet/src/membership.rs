//! Names, roles and subnets for a site's nodes.
//!
//! The members are listed in the Site's status, so all of it changes in one write by one task, and what
//! is in it is never assigned again.

use farside_api::site::{KeyId, Member, Mode, RegistrationSpec, Role, SiteSpec};

/// One for each pod subnet.
pub(crate) const MAX_NODES: usize = 250;
/// A removed node is listed so that the cluster forgets it; an old one has been.
const MAX_REMOVED: usize = 50;

pub(crate) fn desired_control_nodes(site: &SiteSpec) -> usize {
    if site.high_availability { 3 } else { 1 }
}

/// Only revoking removes a node. A Registration that is missing, as during a restore, does not.
pub(crate) fn assign_members(
    site: &SiteSpec,
    mut members: Vec<Member>,
    mut registered: Vec<&RegistrationSpec>,
) -> Vec<Member> {
    registered.sort_by_key(|node| (node.registered_at, &node.key_id));
    let is_revoked =
        |key: &KeyId| registered.iter().any(|node| node.key_id == *key && node.revoked);
    for member in &mut members {
        member.removed |= is_revoked(&member.key_id);
    }
    for node in registered.iter().filter(|node| node.approved && !is_revoked(&node.key_id)) {
        let is_free =
            |subnet: &u8| members.iter().all(|member| member.removed || member.subnet != *subnet);
        if members.iter().all(|member| member.key_id != node.key_id)
            && let Some(subnet) = (1..=MAX_NODES as u8).find(is_free)
        {
            members.push(Member {
                name: node_name(&node.facts.hostname, &node.key_id, &members),
                key_id: node.key_id.clone(),
                role: None,
                address: node.facts.address,
                subnet,
                founder: false,
                removed: false,
            });
        }
    }
    let present = members.iter().filter(|member| !member.removed).count();
    let mut is_founded = members.iter().any(|member| member.founder);
    if site.mode == Mode::Managed && (is_founded || present >= desired_control_nodes(site)) {
        let mut controls =
            members.iter().filter(|m| !m.removed && m.role == Some(Role::Control)).count();
        for member in members.iter_mut().filter(|member| !member.removed && member.role.is_none()) {
            let is_control = controls < desired_control_nodes(site);
            member.role = Some(if is_control { Role::Control } else { Role::Worker });
            member.founder = !std::mem::replace(&mut is_founded, true);
            controls += usize::from(is_control);
        }
    }
    let mut surplus = (members.len() - present).saturating_sub(MAX_REMOVED);
    members.retain(|member| {
        let is_dropped = surplus > 0 && member.removed && !member.founder;
        surplus -= usize::from(is_dropped);
        !is_dropped
    });
    members
}

/// Its host name, made fit for Kubernetes, and with part of its key if another node has that.
fn node_name(hostname: &str, key: &KeyId, members: &[Member]) -> String {
    let label = hostname.split('.').next().unwrap_or_default().to_ascii_lowercase();
    let valid = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
    let label: String = label.chars().take(48).map(valid).collect();
    match label.trim_matches('-') {
        "" | "localhost" => format!("node-{}", key.short()),
        taken if members.iter().any(|member| member.name == taken) => {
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
            key_id: KeyId::from_public_key(&[number]),
            registered_at: jiff::Timestamp::from_second(number.into()).unwrap(),
            facts: Facts { hostname: "Edge_Box.example.org".into(), ..Facts::default() },
            approved: true,
            revoked: false,
        }
    }

    #[test]
    fn the_first_nodes_are_control_nodes_once_there_are_enough() {
        let control = Some(Role::Control);
        let worker = Some(Role::Worker);
        for (high_availability, expected) in [
            (false, vec![control, worker]),
            (true, vec![None, None]),
            (true, vec![control, control, control, worker]),
        ] {
            let nodes: Vec<_> = (0..expected.len() as u8).rev().map(node).collect();
            let site = SiteSpec { high_availability, ..SiteSpec::default() };
            let members = assign_members(&site, Vec::new(), nodes.iter().collect());
            assert_eq!(members.iter().map(|member| member.role).collect::<Vec<_>>(), expected);
            assert_eq!((&members[0].key_id, &*members[0].name), (&node(0).key_id, "edge-box"));
        }
    }

    proptest! {
        /// Each reconcile sees any subset of the Registrations, in any state, with repeats.
        #[test]
        fn nothing_assigned_ever_changes_and_no_node_counts_twice(
            high_availability: bool,
            observations in prop::collection::vec(prop::collection::vec((0..8u8, any::<bool>(), prop::bool::weighted(0.1)), 0..8), 1..8),
        ) {
            let site = SiteSpec { high_availability, ..SiteSpec::default() };
            let mut members = Vec::<Member>::new();
            for observation in observations {
                let seen: Vec<_> = observation.into_iter().map(|(n, approved, revoked)| RegistrationSpec { approved, revoked, ..node(n) }).collect();
                let next = assign_members(&site, members.clone(), seen.iter().collect());
                for (old, new) in members.iter().zip(&next) {
                    prop_assert_eq!((&old.key_id, &old.name, old.subnet), (&new.key_id, &new.name, new.subnet));
                    prop_assert!((old.role.is_none() || old.role == new.role) && new.removed >= old.removed);
                }
                let present = || next.iter().filter(|member| !member.removed);
                prop_assert_eq!(next.iter().map(|m| &m.key_id).collect::<BTreeSet<_>>().len(), next.len());
                prop_assert_eq!(next.iter().map(|m| &m.name).collect::<BTreeSet<_>>().len(), next.len());
                prop_assert_eq!(present().map(|m| m.subnet).collect::<BTreeSet<_>>().len(), present().count());
                prop_assert!(present().filter(|m| m.role == Some(Role::Control)).count() <= desired_control_nodes(&site));
                prop_assert_eq!(next.iter().filter(|m| m.founder).count(), usize::from(next.iter().any(|m| m.role.is_some())));
                prop_assert_eq!(&assign_members(&site, next.clone(), seen.iter().collect()), &next);
                members = next;
            }
        }
    }
}
