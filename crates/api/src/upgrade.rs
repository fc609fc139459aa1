//! A Site's fields for upgrades and backups, and the rules that the hub, nodes and commands share.

use jiff::civil::{Time, Weekday};
use jiff::{Timestamp, ToSpan};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

use crate::release::ReleaseSpec;
use crate::{Digest, GoDuration, Result, permanent};

/// When an upgrade may start. One that has started goes on.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    /// The days on which it opens; by default every day.
    #[serde(default)]
    pub days: Vec<Day>,
    /// The time at which it opens, such as 02:00.
    #[schemars(with = "String", extend("pattern" = "^([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9])?$"))]
    pub start: Time,
    /// How long it stays open.
    pub duration: GoDuration,
    /// The zone of those days and that time, such as Europe/Oslo.
    pub time_zone: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Day {
    Mon,
    Tue,
    Wed,
    Thu,
    Fri,
    Sat,
    Sun,
}

impl Window {
    /// `None` while it is open.
    pub fn opens(&self, now: Timestamp) -> Result<Option<Timestamp>> {
        let find = || {
            let zone = jiff::tz::TimeZone::get(&self.time_zone).ok()?;
            let first = now.to_zoned(zone.clone()).date().checked_sub(7.days()).ok()?;
            let is_day = |weekday: Weekday| {
                self.days.is_empty()
                    || self.days.iter().any(|day| *day as i8 == weekday.to_monday_zero_offset())
            };
            let dates = first.series(1.day()).take(16).filter(|date| is_day(date.weekday()));
            let mut starts =
                dates.filter_map(|date| zone.to_timestamp(date.to_datetime(self.start)).ok());
            starts.find(|start| start.checked_add(self.duration.0).map_or(true, |end| end > now))
        };
        let zone = &self.time_zone;
        let start = find().ok_or_else(|| permanent!("the maintenance window's time zone {zone:?} is not known; write it like Europe/Oslo"))?;
        Ok(Some(start).filter(|start| *start > now))
    }
}

/// Snapshots of etcd that each control node keeps.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BackupSchedule {
    /// The time between two.
    pub interval: GoDuration,
    /// How many to keep.
    #[schemars(range(min = 1))]
    pub keep: u16,
}

/// A request to restore etcd from a snapshot.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Restore {
    /// The snapshot that `farside site restore` gave the control nodes.
    pub snapshot: Digest,
    /// Identifies this request. Each is carried out once.
    pub id: String,
}

/// A site's upgrade to a Release.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Upgrade {
    /// The Release that the nodes are told to run. It may be one on the way to the spec's.
    pub release: String,
    /// When the window let it start.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub started_at: Option<Timestamp>,
    /// The stage before which the nodes wait, for the window or for Apps.
    pub hold: Option<Stage>,
    /// The Apps that must be updated by now.
    #[serde(default)]
    pub applications: Vec<Assignment>,
}

impl Upgrade {
    pub fn new(release: &str, started_at: Option<Timestamp>) -> Self {
        Self { release: release.into(), started_at, hold: None, applications: Vec::new() }
    }
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display, VariantArray,
)]
pub enum Stage {
    Agent,
    OperatingSystem,
    Etcd,
    DataPlane,
    Kubelet,
    Election,
    Kubernetes,
    CloudProvider,
    Certificates,
    Workloads,
    Storage,
    Finish,
}

impl Stage {
    pub const ALL: [Self; Self::VARIANTS.len()] = *Self::VARIANTS.first_chunk().unwrap();
}

/// An update that a Release asks of an App.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Assignment {
    /// The App.
    pub app: String,
    /// The AppPackage.
    pub package: String,
    /// The Site's attempt. An update that failed is tried again when this changes.
    pub attempt: u32,
}

/// What a node runs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Versions {
    /// The last Release that it finished.
    pub release: Option<String>,
    /// Its operating system.
    pub os: String,
    /// Its etcd, on a control node.
    pub etcd: Option<String>,
    /// Its API server, on a control node.
    pub control_plane: Option<String>,
    /// Its kubelet.
    pub kubelet: String,
}

/// The 34 of `v1.34.3`.
pub fn minor(version: &str) -> Option<u32> {
    version.split('.').nth(1)?.parse().ok()
}

impl Versions {
    /// Why a node that runs these cannot go straight to a Release.
    pub fn upgrade_blocker(&self, to: &ReleaseSpec) -> Option<String> {
        let step = |component: &str, from: &str, to: &str, max_step: u32| {
            match minor(to)?.checked_sub(minor(from)?) {
None => Some(format!("{component} cannot go back from {from} to {to}, as what it has stored may not open there")),
Some(steps) => (steps > max_step).then(|| format!("{component} cannot go from {from} to {to}; it must pass through each minor version")),
}
        };
        let kubernetes = &to.kubernetes.version;
        (self.control_plane.as_ref().and_then(|version| step("Kubernetes", version, kubernetes, 1)))
            .or_else(|| step("the kubelet", &self.kubelet, kubernetes, 3))
            .or_else(|| step("etcd", self.etcd.as_ref()?, &to.etcd.version, 1))
    }
}

/// The Releases that lead from one to another, the last included: for each minor version of
/// Kubernetes between them, the newest that the same key signed.
pub fn path<'a>(
    from: &ReleaseSpec,
    to: (&'a str, &ReleaseSpec),
    all: &'a [(String, ReleaseSpec)],
) -> Result<Vec<&'a str>> {
    let key = |release: &ReleaseSpec| {
        release.signature.as_ref().map(|signature| signature.public_key.clone())
    };
    let between = minor(&from.kubernetes.version)
        .zip(minor(&to.1.kubernetes.version))
        .map_or(0..0, |(old, new)| old.saturating_add(1)..new);
    let newest_for_minor = |wanted: u32| {
        let candidates = all.iter().filter(|(_, release)| {
            minor(&release.kubernetes.version) == Some(wanted)
                && key(release) == key(to.1)
                && (from.serial..=to.1.serial).contains(&release.serial)
        });
        let newest =
            candidates.max_by_key(|(_, release)| release.serial).map(|(name, _)| name.as_str());
        newest.ok_or_else(|| permanent!("the upgrade to {} passes through Kubernetes 1.{wanted}; push a Release of that, with a serial between the two", to.0))
    };
    between.map(newest_for_minor).chain([Ok(to.0)]).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn release(kubernetes: &str, serial: u64) -> ReleaseSpec {
        let part = |version| json!({"version": version, "files": []});
        let spec = json!({"serial": serial, "agent": part("1"), "etcd": part("3.5.16"), "runtime": part("1"), "kubernetes": part(kubernetes)});
        serde_json::from_value(spec).unwrap()
    }

    #[test]
    fn a_window_opens_by_its_own_zone() {
        let window =
            json!({"days": ["Sat"], "start": "23:00", "duration": "3h", "timeZone": "Europe/Oslo"});
        let window: Window = serde_json::from_value(window).unwrap();
        for (now, opens) in [
            ("2030-01-05T21:59:00Z", Some("2030-01-05T22:00:00Z")),
            ("2030-01-05T22:00:00Z", None),
            ("2030-01-06T00:59:00Z", None),
            ("2030-01-06T01:00:00Z", Some("2030-01-12T22:00:00Z")),
            ("2030-07-03T12:00:00Z", Some("2030-07-06T21:00:00Z")),
        ] {
            let opens = opens.map(|time| time.parse().unwrap());
            assert_eq!(window.opens(now.parse().unwrap()), Ok(opens), "{now}");
        }
        let unknown_zone = Window { time_zone: "Oslo".into(), ..window };
        assert!(unknown_zone.opens(Timestamp::UNIX_EPOCH).is_err());
    }

    #[test]
    fn a_path_stops_at_each_minor() {
        let all =
            [("a", "1.32.1", 2), ("b", "1.32.4", 3), ("c", "1.33.0", 4), ("late", "1.33.9", 9)];
        let all = all.map(|(name, version, serial)| (name.to_owned(), release(version, serial)));
        let to = release("1.34.3", 5);
        assert_eq!(path(&release("1.31.0", 1), ("to", &to), &all).unwrap(), ["b", "c", "to"]);
        assert_eq!(path(&release("1.33.0", 4), ("to", &to), &all).unwrap(), ["to"]);
        let error = path(&release("1.30.0", 1), ("to", &to), &all).unwrap_err();
        assert!(error.message().contains("Kubernetes 1.31"));
    }

    #[test]
    fn a_minor_is_neither_skipped_nor_undone() {
        for (control_plane, kubelet, etcd, expected) in [
            (Some("1.33.4"), "1.33.4", Some("3.4.16"), None),
            (Some("1.34.9"), "1.34.9", Some("3.5.30"), None),
            (None, "1.31.0", None, None),
            (Some("1.32.0"), "1.32.0", None, Some("each minor")),
            (Some("1.35.0"), "1.34.0", None, Some("Kubernetes cannot go back")),
            (Some("1.34.0"), "1.34.0", Some("3.6.1"), Some("etcd cannot go back")),
        ] {
            let [control_plane, etcd] =
                [control_plane, etcd].map(|version| version.map(String::from));
            let running =
                Versions { control_plane, etcd, kubelet: kubelet.into(), ..Versions::default() };
            let found = running.upgrade_blocker(&release("1.34.3", 1));
            assert_eq!(found.is_some(), expected.is_some(), "{kubelet}");
            assert!(found.unwrap_or_default().contains(expected.unwrap_or_default()), "{kubelet}");
        }
    }
}
