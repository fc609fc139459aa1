//! Whether a node with a good token may register. No I/O.

use farside_api::release::ReleaseSpec;
use farside_api::site::{Mode, SiteSpec};
use farside_link::protocol::{Application, Reason, Refusal, SignedRelease};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use crate::roster::MAX_NODES;

/// A node dates its site's certificates, so past this its clock would spoil them.
const MAX_CLOCK_OFFSET: SignedDuration = SignedDuration::from_hours(24);
const WORTH_NAMING: SignedDuration = SignedDuration::from_secs(60);

/// Words for a node's clock, if it is far enough out to explain a refusal.
pub(super) fn clock_words(node: Timestamp, hub: Timestamp) -> Option<String> {
    let offset = SignedDuration::from_secs(node.duration_since(hub).as_secs());
    let side = if offset.is_negative() { "behind" } else { "ahead of" };
    (offset.abs() >= WORTH_NAMING)
        .then(|| format!("the node's clock is {:#} {side} the hub's", offset.abs()))
}

pub(super) fn admit(
    site: &SiteSpec,
    release: Option<SignedRelease>,
    registered: usize,
    application: &Application,
    now: Timestamp,
) -> Result<(), Refusal> {
    let Application { facts, time } = application;
    if registered >= if site.mode == Mode::Managed { MAX_NODES } else { 1 } {
        return Err(Refusal::new(
            Reason::SiteFull,
            "the site has all the nodes that it can take; remove one with `farside site remove-node`",
        ));
    }
    if site.mode != Mode::Managed {
        return Ok(());
    }
    let no_release = || {
        Refusal::new(
            Reason::Unavailable,
            "the site's Release does not exist yet; run `farside release push`",
        )
    };
    let release = release.ok_or_else(no_release)?;
    let spec = ReleaseSpec::deserialize(&release.spec).map_err(|_| no_release())?;
    let agent = spec.agent_file().ok_or_else(no_release)?;
    if facts.agent_digest.as_ref() != Some(&agent.digest) {
        let message = format!(
            "the Release {} needs the agent {} ({})",
            release.name, spec.agent.version, agent.digest
        );
        return Err(Refusal {
            release: Some(Box::new(release)),
            ..Refusal::new(Reason::AgentVersion, message)
        });
    }
    if let Some(words) =
        clock_words(*time, now).filter(|_| time.duration_since(now).abs() > MAX_CLOCK_OFFSET)
    {
        return Err(Refusal::new(Reason::ClockOffset, format!("{words}; set it")));
    }
    if facts.address.is_none() {
        return Err(Refusal::new(
            Reason::BadRequest,
            "the node has no IPv4 address on its outside interface",
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use farside_api::Digest;
    use farside_api::site::Facts;
    use serde_json::json;

    use super::*;

    #[test]
    fn each_unfit_node_has_its_reason() {
        let (right, wrong) = (Digest::from_hash([1; 32]), Digest::from_hash([2; 32]));
        let part =
            json!({"version": "7", "files": [{"name": "bin/farside", "digest": right, "size": 1}]});
        let release = SignedRelease {
            name: "r".into(),
            spec: json!({"agent": part, "etcd": part, "kubernetes": part, "runtime": part}),
        };
        for (mode, registered, digest, hours, expected) in [
            (Mode::Managed, 249, &right, 23, None),
            (Mode::Managed, 250, &right, 0, Some("all the nodes")),
            (Mode::Managed, 0, &wrong, 0, Some("needs the agent 7")),
            (Mode::Managed, 0, &right, -25, Some("clock is 25h behind")),
            (Mode::Attached, 0, &wrong, 99, None),
            (Mode::Attached, 1, &right, 0, Some("all the nodes")),
        ] {
            let facts = Facts {
                agent_digest: Some(digest.clone()),
                address: Some([10, 0, 0, 1].into()),
                ..Facts::default()
            };
            let application =
                Application { facts, time: Timestamp::from_second(hours * 3600).unwrap() };
            let site = SiteSpec { mode, ..SiteSpec::default() };
            match (
                admit(
                    &site,
                    Some(release.clone()),
                    registered,
                    &application,
                    Timestamp::UNIX_EPOCH,
                ),
                expected,
            ) {
                (Ok(()), None) => {}
                (Err(refusal), Some(words)) if refusal.message.contains(words) => {}
                (found, _) => panic!("{expected:?}: {found:?}"),
            }
        }
    }
}
