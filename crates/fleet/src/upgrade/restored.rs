//! A Site from a backup gives no orders until its nodes have said what they run. No I/O.

use farside_api::site::{SiteStatus, Stage};
use farside_api::upgrade::Upgrade;
use farside_link::protocol::Report;
use jiff::Timestamp;

#[derive(Debug, PartialEq)]
pub(crate) enum Standing {
    Unheard,
    Confirmed,
    /// It runs this Release, which the backup does not give it.
    Ahead(String),
}

fn release_of(report: &Report) -> Option<&String> {
    report
        .progress
        .as_ref()
        .map(|own| &own.release)
        .or_else(|| report.versions.as_ref()?.release.as_ref())
}

/// `wanted` is the spec's Release. Where the nodes have gone on to that, the status catches up.
/// Once the hub `is_settled`, it waits no longer for nodes that are silent.
pub(crate) fn judge(
    wanted: Option<&String>,
    status: &mut SiteStatus,
    reports: &[Option<&Report>],
    is_settled: bool,
) -> Standing {
    // An upgrade that had not started gave a node leave to download, and no more.
    let is_known = |report: &Report| {
        let only_downloads =
            report.progress.as_ref().is_some_and(|own| !own.has_passed(Stage::Agent));
        let ordered =
            status.upgrade.as_ref().filter(|own| own.started_at.is_some() || only_downloads);
        [status.release.as_ref(), ordered.map(|own| &own.release)].contains(&release_of(report))
    };
    let newer: Vec<_> = reports
        .iter()
        .flatten()
        .filter(|own| !is_known(own))
        .filter_map(|own| release_of(own))
        .collect();
    if let Some(release) = newer.iter().find(|own| Some(**own) != wanted) {
        return Standing::Ahead((*release).clone());
    }
    if reports.iter().any(Option::is_none) && !(is_settled && reports.iter().any(Option::is_some)) {
        return Standing::Unheard;
    }
    if let Some(release) = newer.first().map(|own| (*own).clone()) {
        let has_finished = |report: &&Report| {
            release_of(report) == Some(&release)
                && report.progress.as_ref().is_none_or(|own| own.has_passed(Stage::Finish))
        };
        if reports.iter().flatten().all(has_finished) {
            (status.previous_release, status.upgrade) = (status.release.replace(release), None);
        } else {
            let started_at = Timestamp::from_second(Timestamp::now().as_second()).ok();
            status.upgrade =
                Some(Upgrade { release, started_at, hold: None, applications: Vec::new() });
        }
    }
    Standing::Confirmed
}

#[cfg(test)]
mod tests {
    use farside_api::site::{PassedStage, Progress};

    use super::*;

    /// `-` for a node that is silent, or its Release, with a `?` while it downloads that.
    fn report(word: &str) -> Option<Report> {
        let passed =
            |stage| PassedStage { stage, started_at: None, finished_at: Timestamp::UNIX_EPOCH };
        let stages = if word.ends_with('?') {
            Vec::new()
        } else {
            [Stage::Agent, Stage::Finish].map(passed).into()
        };
        let progress = Progress {
            release: word.trim_end_matches('?').into(),
            started_at: Timestamp::UNIX_EPOCH,
            stages,
            blockage: None,
        };
        (word != "-").then(|| Report { progress: Some(progress), ..Report::default() })
    }

    #[test]
    fn a_release_that_the_backup_only_had_downloading_is_ahead_once_it_runs() {
        for (node, started_at, expected) in [
            ("b?", None, Standing::Confirmed),
            ("b", None, Standing::Ahead("b".into())),
            ("b", Some(Timestamp::UNIX_EPOCH), Standing::Confirmed),
        ] {
            let upgrade = Some(Upgrade {
                release: "b".into(),
                started_at,
                hold: None,
                applications: Vec::new(),
            });
            let mut status =
                SiteStatus { release: Some("a".into()), upgrade, ..SiteStatus::default() };
            assert_eq!(
                judge(Some(&"a".into()), &mut status, &[report(node).as_ref()], false),
                expected
            );
        }
    }

    #[test]
    fn only_what_the_backup_or_a_person_names_is_confirmed() {
        for (wanted, nodes, is_settled, expected, ordered) in [
            ("a", "", false, Standing::Confirmed, "a"),
            ("a", "a a", false, Standing::Confirmed, "a"),
            ("a", "a -", false, Standing::Unheard, "a"),
            ("a", "a -", true, Standing::Confirmed, "a"),
            ("a", "-", true, Standing::Unheard, "a"),
            ("a", "a b? -", false, Standing::Ahead("b".into()), "a"),
            ("b", "c", true, Standing::Ahead("c".into()), "a"),
            ("b", "b b", false, Standing::Confirmed, "b"),
            ("b", "a b?", false, Standing::Confirmed, "b?"),
        ] {
            let (reports, mut status) = (
                Vec::from_iter(nodes.split_whitespace().map(report)),
                SiteStatus { release: Some("a".into()), ..SiteStatus::default() },
            );
            let standing = judge(
                Some(&wanted.into()),
                &mut status,
                &Vec::from_iter(reports.iter().map(Option::as_ref)),
                is_settled,
            );
            let found = status.upgrade.map(|own| own.release + "?").or(status.release).unwrap();
            assert_eq!((standing, found.as_str()), (expected, ordered), "{nodes}");
        }
    }
}
