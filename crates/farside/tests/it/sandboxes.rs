//! The demo and the benchmark, and that a sandbox leaves nothing behind however it ends.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;

use crate::lab::{FARSIDE, HEAVY, Own, eventually, failed, succeeded};

/// The processes below a keeper, and the cgroups that they are in. A sandbox's namespaces and
/// mounts have no names, so they last only as long as its processes.
struct Footprint {
    processes: BTreeSet<u32>,
    cgroups: BTreeSet<PathBuf>,
}

fn stat_field(pid: u32, index: usize) -> Option<String> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(") ")?.1.split(' ').nth(index)?.into())
}

fn keeper(folder: &Path) -> u32 {
    std::fs::read_to_string(folder.join("keeper.pid")).unwrap().parse().unwrap()
}

impl Footprint {
    fn of(folder: &Path) -> Self {
        let (keeper, parent) = (keeper(folder), |pid: &u32| stat_field(*pid, 1)?.parse().ok());
        let all = std::fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let processes: BTreeSet<u32> = all
            .filter(|pid| std::iter::successors(Some(*pid), parent).any(|up| up == keeper))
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

    fn living(&self) -> Vec<&u32> {
        self.processes
            .iter()
            .filter(|pid| stat_field(**pid, 0).is_some_and(|state| state != "Z"))
            .collect()
    }

    fn assert_gone(&self, folder: &Path) {
        assert_eq!(self.living(), [&0; 0]);
        assert_eq!(self.cgroups.iter().find(|cgroup| cgroup.exists()), None);
        assert!(
            !std::fs::read_to_string("/proc/self/mountinfo")
                .unwrap()
                .contains(folder.to_str().unwrap())
        );
    }
}

/// Starts the demo in a process group of its own, as a terminal would, and reads up to a line.
fn demo_until(folder: &Path, line: &str) -> (Child, String) {
    let (reader, writer) = std::io::pipe().unwrap();
    let mut demo = Command::new(FARSIDE);
    demo.args(["demo", "--dir"])
        .arg(folder)
        .process_group(0)
        .stdout(writer.try_clone().unwrap())
        .stderr(writer);
    let (child, mut reader, mut said) =
        (demo.stdin(Stdio::null()).spawn().unwrap(), BufReader::new(reader), String::new());
    drop(demo);
    while !said.contains(line) {
        assert!(reader.read_line(&mut said).unwrap() > 0, "the demo ended early:\n{said}");
    }
    std::thread::spawn(move || std::io::copy(&mut reader, &mut std::io::sink()));
    (child, said)
}

fn press_ctrl_c(mut demo: Child, folder: &Path) -> Option<i32> {
    let footprint = Footprint::of(folder);
    kill_process_group(Pid::from_child(&demo), Signal::INT).unwrap();
    let code = demo.wait().unwrap().code();
    footprint.assert_gone(folder);
    code
}

#[tokio::test]
#[ignore = "long; .ci/sandboxes runs it"]
async fn the_demo_runs_its_tour_and_leaves_nothing() {
    let own = Own::folder("demo").await;
    let (demo, said) = demo_until(own.layout.root(), "Ctrl-C tears");
    let code = press_ctrl_c(demo, own.layout.root());
    let mut rest = said.as_str();
    for step in [
        "Beacon 1.0.0 at site-1 serves 42",
        "$ farside why",
        "cannot pull the image",
        "Beacon 1.1.1 at site-2",
        "pager 1.0-1 at site-1 is applied",
        "pager 2.0-1 at site-1 is applied",
        "\"mayday\"",
        "site-2 runs next",
        "interfaces_interface_state_counters_in_octets{",
        "Rollout siren-1 of appset/siren",
        "is Completed: 2 of 2 sites",
        "is Stopped: a canary failed; site-1: ",
        "cannot pull the image localhost/beacon/siren:2",
        "0 succeeded, 1 failed, 0 in progress, 1 pending",
        "Its console, for one browser",
    ] {
        rest = rest.split_once(step).unwrap_or_else(|| panic!("no {step:?} in:\n{said}")).1;
    }
    assert_eq!(code, Some(0));
}

#[tokio::test]
async fn a_hub_alone_has_a_tour_and_removes_its_folder() {
    let (_turn, temporary) = (HEAVY.lock().await, tempfile::tempdir().unwrap());
    let mut demo = Command::new(FARSIDE);
    demo.args(["demo", "--exit", "--hub-only"]).env("TMPDIR", temporary.path());
    assert!(succeeded(demo.output().unwrap()).contains("has no folder"));
    assert_eq!(std::fs::read_dir(temporary.path()).unwrap().count(), 0);
}

#[tokio::test]
#[ignore = "long; .ci/sandboxes runs it"]
async fn ctrl_c_in_the_middle_leaves_nothing() {
    for line in ["hub is Ready", "$ kubectl wait"] {
        let own = Own::folder("interrupted").await;
        let folder = own.layout.root();
        assert_eq!(press_ctrl_c(demo_until(folder, line).0, folder), Some(1));
    }
}

#[tokio::test]
#[ignore = "long; .ci/sandboxes runs it"]
async fn a_killed_sandbox_is_swept_up_and_resumes() {
    let own = Own::folder("killed").await;
    let folder = own.layout.root().to_owned();
    let sandbox = |verb| {
        Command::new(FARSIDE).args(["sandbox", verb, "--dir"]).arg(&folder).output().unwrap()
    };
    let kubectl = |line: &str| {
        let mut kubectl = Command::new(folder.join("bin/kubectl"));
        kubectl
            .env_clear()
            .env("HOME", &folder)
            .env("KUBECONFIG", folder.join("site-1.kubeconfig"));
        kubectl.args(line.split(' ')).output().unwrap()
    };
    succeeded(sandbox("up"));
    let (again, made, first) =
        (sandbox("up"), kubectl("create configmap kept"), Footprint::of(&folder));
    kill_process(Pid::from_raw(keeper(&folder).cast_signed()).unwrap(), Signal::KILL).unwrap();
    eventually("every process dies with the keeper", async || first.living().is_empty()).await;
    assert!(String::from_utf8_lossy(&again.stderr).contains("already running"));
    succeeded(made);

    succeeded(sandbox("up"));
    let (kept, second) = (kubectl("get configmap kept"), Footprint::of(&folder));
    succeeded(sandbox("down"));
    succeeded(kept);
    first.assert_gone(&folder);
    second.assert_gone(&folder);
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
    let _turn = HEAVY.lock().await;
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
