//! Whether a node with a valid token may register. No I/O.

use farside_api::release::ReleaseSpec;
use farside_api::site::{Mode, SiteSpec};
use farside_link::protocol::{EnrolRequest, HubError, Reason, SignedRelease};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use crate::membership::MAX_NODES;

/// A node dates its site's certificates, so past this its clock would spoil them.
const MAX_CLOCK_OFFSET: SignedDuration = SignedDuration::from_hours(24);
const MIN_REPORTED_OFFSET: SignedDuration = SignedDuration::from_secs(60);

/// Describes a node's clock offset, if it is large enough to explain a refusal.
pub(super) fn describe_clock_offset(node: Timestamp, hub: Timestamp) -> Option<String> {
    let offset = SignedDuration::from_secs(node.duration_since(hub).as_secs());
    let side = if offset.is_negative() { "behind" } else { "ahead of" };
    (offset.abs() >= MIN_REPORTED_OFFSET)
        .then(|| format!("the node's clock is {:#} {side} the hub's", offset.abs()))
}

/// `others` holds the address of each node that the site has.
pub(super) fn admit(
    site: &SiteSpec,
    release: Option<SignedRelease>,
    others: &[Option<std::net::Ipv4Addr>],
    application: &EnrolRequest,
    now: Timestamp,
) -> Result<(), HubError> {
    let EnrolRequest { facts, time } = application;
    if others.len() >= if site.mode == Mode::Managed { MAX_NODES } else { 1 } {
        return Err(HubError::new(
            Reason::SiteFull,
            "the site has all the nodes that it can take; remove one with `farside site remove-node`",
        ));
    }
    if site.mode != Mode::Managed {
        return Ok(());
    }
    let no_release = || {
        let message = "the site's Release does not exist yet; run `farside release push`";
        HubError::new(Reason::Unavailable, message)
    };
    let release = release.ok_or_else(no_release)?;
    let spec = ReleaseSpec::deserialize(&release.spec).map_err(|_| no_release())?;
    let agent = spec.agent_file().ok_or_else(no_release)?;
    if facts.agent_digest.as_ref() != Some(&agent.digest) {
        let needed = format!("the agent {} ({})", spec.agent.version, agent.digest);
        let message = format!("the Release {} needs {needed}", release.name);
        let refusal = HubError::new(Reason::AgentVersion, message);
        return Err(HubError { release: Some(Box::new(release)), ..refusal });
    }
    let is_too_far = time.duration_since(now).abs() > MAX_CLOCK_OFFSET;
    if let Some(words) = describe_clock_offset(*time, now).filter(|_| is_too_far) {
        return Err(HubError::new(Reason::ClockOffset, format!("{words}; set it")));
    }
    // The site's CA will certify the node at this address.
    let problem = match facts.address {
        None => "it has no IPv4 address on its outside interface".into(),
        Some(address) if matches!(address.octets(), [0 | 127, ..] | [10, 96 | 244, ..]) => {
            format!(
                "its address {address} is loopback's, or in the ranges of Services and pods (10.96/16, 10.244/16)"
            )
        }
        Some(address) if others.contains(&facts.address) => {
            format!(
                "another node has its address {address}; if that one is gone, run `farside site remove-node`"
            )
        }
        Some(_) => return Ok(()),
    };
    Err(HubError::new(Reason::BadRequest, format!("the node cannot join: {problem}")))
}

#[cfg(test)]
mod tests {
    use farside_api::Digest;
    use farside_api::site::Facts;
    use serde_json::json;

    use super::*;

    #[test]
    fn each_unfit_node_has_its_reason() {
        let right = Digest::from_hash([1; 32]);
        let wrong = Digest::from_hash([2; 32]);
        let part =
            json!({"version": "7", "files": [{"name": "bin/farside", "digest": right, "size": 1}]});
        let release = SignedRelease {
            name: "r".into(),
            spec: json!({"agent": part, "etcd": part, "kubernetes": part, "runtime": part}),
        };
        for (mode, registered, digest, hours, address, expected) in [
            (Mode::Managed, 249, &right, 23, "10.0.0.1", None),
            (Mode::Managed, 250, &right, 0, "10.0.0.1", Some("all the nodes")),
            (Mode::Managed, 0, &wrong, 0, "10.0.0.1", Some("needs the agent 7")),
            (Mode::Managed, 0, &right, -25, "10.0.0.1", Some("clock is 25h behind")),
            (Mode::Managed, 1, &right, 0, "10.0.0.2", Some("another node has")),
            (Mode::Managed, 0, &right, 0, "10.96.0.1", Some("ranges of Services")),
            (Mode::Managed, 0, &right, 0, "", Some("no IPv4 address")),
            (Mode::Attached, 0, &wrong, 99, "", None),
            (Mode::Attached, 1, &right, 0, "", Some("all the nodes")),
        ] {
            let address = address.parse().ok();
            let facts = Facts { agent_digest: Some(digest.clone()), address, ..Facts::default() };
            let application =
                EnrolRequest { facts, time: Timestamp::from_second(hours * 3600).unwrap() };
            let site = SiteSpec { mode, ..SiteSpec::default() };
            let others = vec![Some([10, 0, 0, 2].into()); registered];
            let now = Timestamp::UNIX_EPOCH;
            match (admit(&site, Some(release.clone()), &others, &application, now), expected) {
                (Ok(()), None) => {}
                (Err(refusal), Some(words)) if refusal.message.contains(words) => {}
                (found, _) => panic!("{expected:?}: {found:?}"),
            }
        }
    }
}
