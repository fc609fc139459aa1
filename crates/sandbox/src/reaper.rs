//! The children of a killed program become the daemon's, and nothing else waits for them.

use std::convert::Infallible;
use std::time::Duration;

use rustix::process::{Pid, WaitOptions, getpid, waitpid};
use tokio::signal::unix::{SignalKind, signal};

/// The runtime takes the status of a child that it started well within this.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

fn zombies() -> std::io::Result<Vec<Pid>> {
    let ours = format!(") Z {} ", getpid().as_raw_pid());
    let zombie = |entry: std::fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        std::fs::read_to_string(entry.path().join("stat")).ok()?.contains(&ours).then_some(pid)
    };
    Ok(std::fs::read_dir("/proc")?.flatten().filter_map(zombie).collect())
}

pub(crate) async fn reap() -> std::io::Result<Infallible> {
    let mut sigchld = signal(SignalKind::child())?;
    loop {
        sigchld.recv().await;
        let found = zombies()?;
        tokio::time::sleep(GRACE_PERIOD).await;
        for pid in found {
            let _ = waitpid(Some(pid), WaitOptions::NOHANG);
        }
    }
}
