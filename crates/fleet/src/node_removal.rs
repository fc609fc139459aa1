//! Whether a node can be taken out of its site without costing etcd its quorum.

use anyhow::{Context, Result, ensure};
use farside_api::site::{KeyId, Member, RegistrationSpec, RegistrationStatus, Role, Stage};
use farside_api::{Object, ObjectRef, READY};

/// A Registration, decoded.
pub struct RegisteredNode {
    pub object: Object,
    pub spec: RegistrationSpec,
    pub status: RegistrationStatus,
}

impl RegisteredNode {
    pub fn from_object(object: Object) -> Option<Self> {
        let status = object.status().unwrap_or_default();
        Some(Self { spec: object.spec().ok()?, status, object })
    }
}

/// The key to revoke, to remove the node or Registration called `name` from a site's `members`.
pub fn plan_node_removal(
    site: &ObjectRef,
    members: &[Member],
    nodes: &[RegisteredNode],
    name: &str,
    force: bool,
) -> Result<KeyId> {
    let is_named =
        |member: &&Member| member.name == name || member.key_id.registration(site).name == name;
    let Some(removed) = members.iter().find(is_named) else {
        let node = nodes.iter().find(|node| node.object.name() == name);
        let key = node.map(|node| node.spec.key_id.clone());
        return key.with_context(|| {
            format!("{site} has no node {name:?}; `farside site show` lists them")
        });
    };
    let key = removed.key_id.clone();
    let is_control = |member: &Member| member.role == Some(Role::Control) && !member.removed;
    if !is_control(removed) {
        return Ok(key);
    }
    let others =
        Vec::from_iter(members.iter().filter(|other| is_control(other) && other.key_id != key));
    let is_last = others.is_empty();
    ensure!(!is_last, "{name} is the site's only control node; use `farside site delete`");
    let node_of = |member: &Member| nodes.iter().find(|node| node.spec.key_id == member.key_id);
    let is_ready = |member: &Member| {
        node_of(member)
            .is_some_and(|node| !node.spec.revoked && node.status.conditions.is_true(READY))
    };
    ensure!(
        force || others.iter().any(|other| is_ready(other)),
        "no other control node is Ready, so removing {name} would cost the site its quorum; fix one, or give --force and then run `farside site restore`"
    );
    for other in others {
        // One that is stuck before it has joined etcd has no vote, and may be waiting for just this.
        let progress = node_of(other).and_then(|node| node.status.progress.as_ref());
        let has_no_vote = progress.is_some_and(|progress| {
            progress.blockage.is_some() && !progress.has_passed(Stage::Etcd)
        });
        ensure!(
            force || is_ready(other) || has_no_vote,
            "the control node {} is not Ready, so removing {name} could cost the site its quorum; fix that first",
            other.name
        );
    }
    Ok(key)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_control_node_goes_only_if_the_others_are_ready() {
        let site = ObjectRef::new(farside_api::kinds::SITE, "default", "oslo");
        let member =
            |name| from_value(json!({"name": name, "keyId": name, "role": "Control", "subnet": 0}));
        let members: [Member; 3] = ["a", "b", "c"].map(|name| member(name).unwrap());
        let nodes = ["b", "c"].map(|name| {
            let spec = json!({"site": "oslo", "keyId": name, "registeredAt": "2026-01-01T00:00:00Z"});
            let node = json!({"spec": spec, "status": {"conditions": [{"type": "Ready", "status": "True"}]}});
            RegisteredNode::from_object(Object::from_value(node).unwrap()).unwrap()
        });
        for (size, ready, force, is_allowed) in
            [(3, 2, false, true), (3, 1, false, false), (3, 0, true, true), (1, 0, true, false)]
        {
            let plan = plan_node_removal(&site, &members[..size], &nodes[..ready], "a", force);
            assert_eq!(plan.is_ok(), is_allowed, "{ready} of {size}");
        }
    }
}
