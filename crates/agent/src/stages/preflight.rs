//! What comes before anything is touched: the checks, and the downloads.

use anyhow::{Context, Result, ensure};
use farside_api::release::{File, Part, ReleaseSpec};
use farside_api::sha256_hex;
use farside_artifacts::Program;
use farside_link::protocol::Orders;
use farside_node::os;
use serde_json::json;

use super::{Hopeless, Node};
use crate::planner::{Build, Goal};

/// A worker has no use for these, so it does not fetch them.
const CONTROL_PROGRAMS: [Program; 3] =
    [Program::ApiServer, Program::ControllerManager, Program::Scheduler];
const SPARE_BYTES: u64 = 512 << 20;

/// etcd, the runtime and Kubernetes: each one's folder, and the files that this node needs in it.
fn parts(release: &ReleaseSpec, is_control: bool) -> [(Build, Vec<&File>); 3] {
    let parts: [(&str, &Part); 3] = [
        ("etcd", &release.etcd),
        ("runtime", &release.runtime),
        ("kubernetes", &release.kubernetes),
    ];
    parts.map(|(name, part)| {
        let is_for_controls = |file: &File| {
            name == "etcd"
                || CONTROL_PROGRAMS
                    .iter()
                    .any(|program| file.name == format!("bin/{}", program.name()))
        };
        let files: Vec<_> =
            part.files.iter().filter(|file| is_control || !is_for_controls(file)).collect();
        let folder = format!("{name}-{}", &sha256_hex(json!(files).to_string().as_bytes())[..12]);
        (Build { version: part.version.clone(), folder }, files)
    })
}

pub(super) fn goal_of(orders: &Orders, release: &ReleaseSpec, is_control: bool) -> Goal {
    let [etcd, runtime, kubernetes] = parts(release, is_control).map(|(build, _)| build);
    let os = release.os.as_ref().filter(|os| os.driver.is_some());
    Goal {
        release: orders.release.name.clone(),
        attempt: orders.attempt,
        os: os.map(|os| os.version.clone()),
        os_driver: os.and_then(|os| os.driver),
        etcd,
        runtime,
        kubernetes,
    }
}

impl Node {
    pub(super) async fn preflight(&self) -> Result<()> {
        let (ledger, name, release) = (self.ledger()?, &self.goal.release, &self.release);
        let refuse = |why: String| Err(Hopeless(why).into());
        if let Some(last) = ledger.finished.last() {
            let permit = self.orders().permit.as_ref().zip(self.ticket.release_key.as_ref());
            let is_allowed = ledger.finished.contains(name)
                || permit.is_some_and(|(permit, key)| key.permits(permit, &self.site, last, name));
            if release.serial < ledger.serial && !is_allowed {
                return refuse(format!(
                    "{name} is older than what this node has run, and it never ran it; `farside site upgrade --allow-older KEY` signs leave for that"
                ));
            }
            if let Some(why) = ledger.versions(self.is_control(), os::version()).obstacle(release) {
                return refuse(why);
            }
        }
        if self.goal.os.is_none() {
            self.check_operating_system()?;
        }
        let parts = parts(release, self.is_control());
        let mut files: Vec<_> = release
            .agent
            .files
            .iter()
            .chain(parts.iter().flat_map(|(_, files)| files.iter().copied()))
            .collect();
        files.extend(release.images.iter().chain(&release.bootstrap));
        // The first control node also fetches for the others, whose OS may differ.
        files.extend(release.os.iter().flat_map(|os| &os.files));
        files.extend(release.site_wide_files().filter(|_| self.is_control()));
        files.sort_by_key(|file| &file.digest);
        files.dedup_by_key(|file| &file.digest);
        files.retain(|file| !self.agent.state.blobs().has(&file.digest));

        // An image or an OS takes its room twice: as it arrives, and unpacked.
        let is_unpacked = |file: &File| {
            release.images.contains(file) || release.os.iter().any(|os| os.files.contains(file))
        };
        let needed = files.iter().fold(SPARE_BYTES, |sum, file| {
            sum.saturating_add(file.size.saturating_mul(1 + u64::from(is_unpacked(file))))
        });
        let disk = rustix::fs::statvfs(self.agent.state.folder()).context("cannot see its disk")?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        ensure!(
            files.is_empty() || free >= needed,
            Hopeless(format!(
                "{name} needs {} MiB of disk, and there is less; free some",
                needed >> 20
            ))
        );
        if !files.is_empty() {
            self.fetch_all(&files).await?;
        }
        self.bootstrap_files(&release.bootstrap)?;
        parts.iter().try_for_each(|(build, files)| self.agent.install(&build.folder, files))
    }
}
