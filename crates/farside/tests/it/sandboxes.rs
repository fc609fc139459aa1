//! The demo and the benchmark, and that a sandbox leaves nothing behind however it ends.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::harness::{FARSIDE, HEAVY, failed, succeeded};

/// The processes below a daemon, and the cgroups that they are in. A sandbox's namespaces and
/// mounts have no names, so they last only as long as its processes.
pub struct Footprint {
    processes: BTreeSet<u32>,
    cgroups: BTreeSet<PathBuf>,
}

fn stat_field(pid: u32, index: usize) -> Option<String> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(") ")?.1.split(' ').nth(index)?.into())
}

pub fn daemon(folder: &Path) -> u32 {
    std::fs::read_to_string(folder.join("keeper.pid")).unwrap().parse().unwrap()
}

impl Footprint {
    pub fn of(folder: &Path) -> Self {
        let daemon = daemon(folder);
        let parent = |pid: &u32| stat_field(*pid, 1)?.parse().ok();
        let all = std::fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let processes: BTreeSet<u32> = all
            .filter(|pid| std::iter::successors(Some(*pid), parent).any(|up| up == daemon))
            .collect();
        let mut cgroups = BTreeSet::new();
        for pid in &processes {
            for line in
                std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default().lines()
            {
                let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
                    continue;
                };
                if let Some(start) = path.find("/farside-") {
                    let end = path[start + 1..].find('/').map_or(path.len(), |end| start + 1 + end);
                    cgroups.insert(
                        format!(
                            "/sys/fs/cgroup/{}{}",
                            controllers.trim_start_matches("name="),
                            &path[..end]
                        )
                        .into(),
                    );
                }
            }
        }
        assert!(processes.len() > 3);
        Self { processes, cgroups }
    }

    pub fn living(&self) -> Vec<&u32> {
        self.processes
            .iter()
            .filter(|pid| stat_field(**pid, 0).is_some_and(|state| state != "Z"))
            .collect()
    }

    pub fn assert_gone(&self, folder: &Path) {
        assert_eq!(self.living(), [&0; 0]);
        assert_eq!(self.cgroups.iter().find(|cgroup| cgroup.exists()), None);
        assert!(
            !std::fs::read_to_string("/proc/self/mountinfo")
                .unwrap()
                .contains(folder.to_str().unwrap())
        );
    }
}

#[tokio::test]
async fn a_hub_alone_has_a_tour_and_removes_its_folder() {
    let _lock = HEAVY.lock().await;
    let temporary = tempfile::tempdir().unwrap();
    let mut demo = Command::new(FARSIDE);
    demo.args(["demo", "--exit", "--hub-only"]).env("TMPDIR", temporary.path());
    assert!(succeeded(demo.output().unwrap()).contains("has no folder"));
    assert_eq!(std::fs::read_dir(temporary.path()).unwrap().count(), 0);
}

#[test]
fn a_sandbox_that_the_disk_cannot_hold_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let mut up = Command::new(FARSIDE);
    up.args(["sandbox", "up", "--sites=60000", "--nodes=100", "--dir"]).arg(folder.path());
    assert!(failed(up.output().unwrap()).contains("needs 9000001500 MiB of disk"));
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn the_benchmark_reports_what_it_measured() {
    let _lock = HEAVY.lock().await;
    let output =
        Command::new(FARSIDE).args(["bench", "dependencies", "-o", "json"]).output().unwrap();
    let measured: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(measured[0]["met"], output.status.success());
    let value = measured[0]["value"].as_f64().unwrap();
    assert_eq!(
        (&measured[0]["name"], &measured[0]["unit"]),
        (&"dependencies".into(), &"ms".into())
    );
    assert!(value > 0.0 && measured[0]["met"] == (value <= 200.0), "{measured}");
}
