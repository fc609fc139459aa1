//! A Site from a backup sends no node config until its nodes have reported what they run. No I/O.

use farside_api::site::{SiteStatus, Stage};
use farside_api::upgrade::Upgrade;
use farside_link::protocol::Report;
use jiff::Timestamp;

#[derive(Debug, PartialEq)]
pub(crate) enum RestoreCheck {
    AwaitingReports,
    Confirmed,
    /// It runs this Release, which the backup does not give it.
    Ahead(String),
}

fn release_of(report: &Report) -> Option<&String> {
    let installing = report.progress.as_ref().map(|progress| &progress.release);
    installing.or_else(|| report.versions.as_ref()?.release.as_ref())
}

/// `desired` is the spec's Release. Where the nodes have gone on to that, the status catches up.
/// Once the hub `is_settled`, it waits no longer for nodes that are silent.
pub(crate) fn check(
    desired: Option<&String>,
    status: &mut SiteStatus,
    reports: &[Option<&Report>],
    is_settled: bool,
) -> RestoreCheck {
    // An upgrade that had not started let a node download, and no more.
    let is_known = |report: &Report| {
        let only_downloads =
            report.progress.as_ref().is_some_and(|progress| !progress.has_passed(Stage::Agent));
        let is_allowed = |upgrade: &&Upgrade| upgrade.started_at.is_some() || only_downloads;
        let target = status.upgrade.as_ref().filter(is_allowed);
        [status.release.as_ref(), target.map(|upgrade| &upgrade.release)]
            .contains(&release_of(report))
    };
    let unknown = reports.iter().flatten().filter(|report| !is_known(report));
    let newer: Vec<_> = unknown.filter_map(|report| release_of(report)).collect();
    if let Some(release) = newer.iter().find(|release| Some(**release) != desired) {
        return RestoreCheck::Ahead((*release).clone());
    }
    if reports.iter().any(Option::is_none) && !(is_settled && reports.iter().any(Option::is_some)) {
        return RestoreCheck::AwaitingReports;
    }
    if let Some(release) = newer.first().map(|release| (*release).clone()) {
        let has_finished = |report: &&Report| {
            release_of(report) == Some(&release)
                && report
                    .progress
                    .as_ref()
                    .is_none_or(|progress| progress.has_passed(Stage::Finish))
        };
        if reports.iter().flatten().all(has_finished) {
            status.previous_release = status.release.replace(release);
            status.upgrade = None;
        } else {
            let started_at = Timestamp::from_second(Timestamp::now().as_second()).ok();
            status.upgrade = Some(Upgrade::new(&release, started_at));
        }
    }
    RestoreCheck::Confirmed
}

#[cfg(test)]
mod tests {
    use farside_api::site::{PassedStage, Progress};

    use super::*;

    /// `-` for a node that is silent, or its Release, with a `?` while it downloads that.
    fn report(text: &str) -> Option<Report> {
        let time = Timestamp::UNIX_EPOCH;
        let passed = |stage| PassedStage { stage, started_at: None, finished_at: time };
        let stages = match text.ends_with('?') {
            true => Vec::new(),
            false => [Stage::Agent, Stage::Finish].map(passed).into(),
        };
        let release = text.trim_end_matches('?').into();
        let progress = Progress { release, started_at: time, stages, blockage: None };
        (text != "-").then(|| Report { progress: Some(progress), ..Report::default() })
    }

    #[test]
    fn a_release_that_the_backup_only_had_downloading_is_ahead_once_it_runs() {
        for (node, started_at, expected) in [
            ("b?", None, RestoreCheck::Confirmed),
            ("b", None, RestoreCheck::Ahead("b".into())),
            ("b", Some(Timestamp::UNIX_EPOCH), RestoreCheck::Confirmed),
        ] {
            let upgrade = Some(Upgrade::new("b", started_at));
            let mut status =
                SiteStatus { release: Some("a".into()), upgrade, ..SiteStatus::default() };
            let result = check(Some(&"a".into()), &mut status, &[report(node).as_ref()], false);
            assert_eq!(result, expected);
        }
    }

    #[test]
    fn only_what_the_backup_or_a_person_names_is_confirmed() {
        for (desired, nodes, is_settled, expected, target) in [
            ("a", "", false, RestoreCheck::Confirmed, "a"),
            ("a", "a a", false, RestoreCheck::Confirmed, "a"),
            ("a", "a -", false, RestoreCheck::AwaitingReports, "a"),
            ("a", "a -", true, RestoreCheck::Confirmed, "a"),
            ("a", "-", true, RestoreCheck::AwaitingReports, "a"),
            ("a", "a b? -", false, RestoreCheck::Ahead("b".into()), "a"),
            ("b", "c", true, RestoreCheck::Ahead("c".into()), "a"),
            ("b", "b b", false, RestoreCheck::Confirmed, "b"),
            ("b", "a b?", false, RestoreCheck::Confirmed, "b?"),
        ] {
            let reports = Vec::from_iter(nodes.split_whitespace().map(report));
            let mut status = SiteStatus { release: Some("a".into()), ..SiteStatus::default() };
            let reports = Vec::from_iter(reports.iter().map(Option::as_ref));
            let result = check(Some(&desired.into()), &mut status, &reports, is_settled);
            let found =
                status.upgrade.map(|upgrade| upgrade.release + "?").or(status.release).unwrap();
            assert_eq!((result, found.as_str()), (expected, target), "{nodes}");
        }
    }
}
