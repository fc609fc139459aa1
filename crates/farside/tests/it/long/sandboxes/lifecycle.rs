//! The demo, and sandboxes that are interrupted or killed.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::harness::{DedicatedSandbox, FARSIDE, eventually, succeeded};
use crate::sandboxes::{Footprint, daemon};

/// Starts the demo in a process group of its own, as a terminal would, and reads up to a line.
fn demo_until(folder: &Path, line: &str) -> (Child, String) {
    let (reader, writer) = std::io::pipe().unwrap();
    let mut demo = Command::new(FARSIDE);
    demo.args(["demo", "--dir"])
        .arg(folder)
        .process_group(0)
        .stdout(writer.try_clone().unwrap())
        .stderr(writer);
    let child = demo.stdin(Stdio::null()).spawn().unwrap();
    let mut reader = BufReader::new(reader);
    let mut output = String::new();
    drop(demo);
    while !output.contains(line) {
        assert!(reader.read_line(&mut output).unwrap() > 0, "the demo ended early:\n{output}");
    }
    std::thread::spawn(move || std::io::copy(&mut reader, &mut std::io::sink()));
    (child, output)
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
    let sandbox = DedicatedSandbox::folder("demo").await;
    let (demo, output) = demo_until(sandbox.layout.root(), "Ctrl-C tears");
    let code = press_ctrl_c(demo, sandbox.layout.root());
    let mut rest = output.as_str();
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
        "cannot pull the image localhost/beacon/siren:2",
        "is Stopped: at site-1; a canary failed",
        "0 succeeded, 1 failed, 0 in progress, 1 pending",
        "Its console, for one browser",
    ] {
        rest = rest.split_once(step).unwrap_or_else(|| panic!("no {step:?} in:\n{output}")).1;
    }
    assert_eq!(code, Some(0));
}

#[tokio::test]
#[ignore = "long; .ci/sandboxes runs it"]
async fn ctrl_c_in_the_middle_leaves_nothing() {
    for line in ["hub is Ready", "$ kubectl wait"] {
        let sandbox = DedicatedSandbox::folder("interrupted").await;
        let folder = sandbox.layout.root();
        assert_eq!(press_ctrl_c(demo_until(folder, line).0, folder), Some(1));
    }
}

#[tokio::test]
#[ignore = "long; .ci/sandboxes runs it"]
async fn a_killed_sandbox_is_swept_up_and_resumes() {
    let sandbox = DedicatedSandbox::folder("killed").await;
    let folder = sandbox.layout.root().to_owned();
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
    let again = sandbox("up");
    let made = kubectl("create configmap kept");
    let first = Footprint::of(&folder);
    kill_process(Pid::from_raw(daemon(&folder).cast_signed()).unwrap(), Signal::KILL).unwrap();
    eventually("every process dies with the daemon", async || first.living().is_empty()).await;
    assert!(String::from_utf8_lossy(&again.stderr).contains("already running"));
    succeeded(made);

    succeeded(sandbox("up"));
    let kept = kubectl("get configmap kept");
    let second = Footprint::of(&folder);
    succeeded(sandbox("down"));
    succeeded(kept);
    first.assert_gone(&folder);
    second.assert_gone(&folder);
}
