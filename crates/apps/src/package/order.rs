//! The order in which releases are applied.

use anyhow::{Result, anyhow};

use super::Release;

pub(super) fn of(releases: &[Release]) -> Result<Vec<usize>> {
    farside_manifest::dependency_order(releases.len(), |at| &releases[at].depends_on).map_err(
        |cycle| {
            let names: Vec<_> = cycle.iter().map(|on| releases[*on].name.as_str()).collect();
            anyhow!("dependsOn forms a cycle: {}; remove one link", names.join(" -> "))
        },
    )
}
