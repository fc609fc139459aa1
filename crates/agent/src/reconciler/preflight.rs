//! What comes before anything is touched: the checks, and the downloads.

use anyhow::{Context, Result, bail, ensure};
use farside_api::release::{File, ReleaseSpec};
use farside_api::{permanent, sha256_hex};
use farside_artifacts::Program;
use farside_link::protocol::NodeConfig;
use farside_node::os;
use serde_json::json;

use super::NodeReconciler;
use crate::planner::{DesiredState, InstalledPart};

/// A worker has no use for these, so it does not fetch them.
const CONTROL_PROGRAMS: [Program; 3] =
    [Program::ApiServer, Program::ControllerManager, Program::Scheduler];
const SPARE_BYTES: u64 = 512 << 20;

/// etcd, the runtime and Kubernetes: each one's folder, and the files that this node needs in it.
fn parts(release: &ReleaseSpec, is_control: bool) -> [(InstalledPart, Vec<&File>); 3] {
    let ReleaseSpec { etcd, runtime, kubernetes, .. } = release;
    [("etcd", etcd), ("runtime", runtime), ("kubernetes", kubernetes)].map(|(name, part)| {
        let is_for_controls = |file: &File| {
            let is_file = |program: &Program| file.name == format!("bin/{}", program.name());
            name == "etcd" || CONTROL_PROGRAMS.iter().any(is_file)
        };
        let files: Vec<_> =
            part.files.iter().filter(|file| is_control || !is_for_controls(file)).collect();
        let folder = format!("{name}-{}", &sha256_hex(json!(files).to_string().as_bytes())[..12]);
        (InstalledPart { version: part.version.clone(), folder }, files)
    })
}

pub fn desired_state(config: &NodeConfig, release: &ReleaseSpec, is_control: bool) -> DesiredState {
    let [etcd, runtime, kubernetes] = parts(release, is_control).map(|(part, _)| part);
    let os = release.os.as_ref().filter(|os| os.driver.is_some());
    DesiredState {
        release: config.release.name.clone(),
        attempt: config.attempt,
        os: os.map(|os| os.version.clone()),
        os_driver: os.and_then(|os| os.driver),
        etcd,
        runtime,
        kubernetes,
    }
}

impl NodeReconciler {
    pub async fn preflight(&self) -> Result<()> {
        let upgrade_state = self.upgrade_state()?;
        let name = &self.desired.release;
        let release = &self.release;

        if let Some(last) = upgrade_state.finished.last() {
            let permit =
                self.node_config().permit.as_ref().zip(self.enrolment.release_key.as_ref());
            let is_allowed = upgrade_state.finished.contains(name)
                || permit.is_some_and(|(permit, key)| key.permits(permit, &self.site, last, name));
            if release.serial < upgrade_state.serial && !is_allowed {
                bail!(permanent!(
                    "{name} is older than what this node has run, and it never ran it; allow it with `farside site upgrade --allow-older KEY`"
                ));
            }
            let versions = upgrade_state.versions(self.is_control(), os::version());
            if let Some(cause) = versions.upgrade_blocker(release) {
                bail!(permanent!("{cause}"));
            }
        }
        if self.desired.os.is_none() {
            self.check_operating_system()?;
        }
        let parts = parts(release, self.is_control());
        let mut files = Vec::from_iter(&release.agent.files);
        files.extend(parts.iter().flat_map(|(_, files)| files));
        files.extend(release.images.iter().chain(&release.bootstrap));
        // The first control node also fetches for the others, whose OS may differ.
        files.extend(release.os.iter().flat_map(|os| &os.files));
        files.extend(release.site_wide_files().filter(|_| self.is_control()));
        files.sort_by_key(|file| &file.digest);
        files.dedup_by_key(|file| &file.digest);
        files.retain(|file| !self.state.blobs().has(&file.digest));

        // An image or an OS needs space twice: as downloaded, and unpacked.
        let is_unpacked = |file: &File| {
            release.images.contains(file) || release.os.iter().any(|os| os.files.contains(file))
        };
        let needed = files.iter().fold(SPARE_BYTES, |sum, file| {
            sum.saturating_add(file.size.saturating_mul(1 + u64::from(is_unpacked(file))))
        });
        let disk =
            rustix::fs::statvfs(self.state.folder()).context("cannot read its free disk space")?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        ensure!(
            files.is_empty() || free >= needed,
            permanent!("{name} needs {} MiB of disk, and there is less; free some", needed >> 20)
        );
        if !files.is_empty() {
            self.download_all(&files).await?;
        }
        self.bootstrap_files(&release.bootstrap)?;
        parts.iter().try_for_each(|(part, files)| self.agent.install(&part.folder, files))
    }
}
