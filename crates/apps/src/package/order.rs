//! The order in which releases are applied.

use anyhow::{Result, bail};

use super::Release;

/// The package's own order, with each release's dependencies moved ahead of it.
pub(super) fn of(releases: &[Release]) -> Result<Vec<usize>> {
    let mut order = Vec::new();
    (0..releases.len()).try_for_each(|at| visit(releases, at, &mut Vec::new(), &mut order))?;
    Ok(order)
}

fn visit(
    releases: &[Release],
    at: usize,
    path: &mut Vec<usize>,
    order: &mut Vec<usize>,
) -> Result<()> {
    if let Some(start) = path.iter().position(|on| *on == at) {
        let names: Vec<_> =
            path[start..].iter().chain([&at]).map(|on| releases[*on].name.as_str()).collect();
        bail!("dependsOn forms a cycle: {}; remove one link", names.join(" -> "));
    }
    if !order.contains(&at) {
        path.push(at);
        releases[at].depends_on.iter().try_for_each(|next| visit(releases, *next, path, order))?;
        path.pop();
        order.push(at);
    }
    Ok(())
}
