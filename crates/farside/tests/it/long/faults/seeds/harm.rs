//! Each fault, and its end. The sleeps here are how long a fault lasts.

use std::path::Path;
use std::time::Duration;

use farside_api::READY;
use farside_artifacts::{Mirrors, Program, Programs};
use farside_node::Pki;
use farside_node::etcd::Etcd;
use farside_sandbox::{Link, set_link, set_power};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::time::sleep;

use super::Run;
use super::schedule::Fault;
use crate::fleet::site;
use crate::harness::{eventually, succeeded, until};

/// What is there stays readable, and nothing more fits. The links lead to hard links, as a node's
/// mounts are shared: the tmpfs would cover a bind mount too.
pub(super) const FILL: &str = r#"set -e; cd /var/lib/farside/blobs/v1/sha256; set -- *[0-9a-f]
    kept=/var/lib/farside/kept full=/var/lib/farside/full
    mkdir -p $kept $full; ln "$@" $kept 2>/dev/null || true
    mount -t tmpfs -o size=64k full $full; ln -s $(printf "$kept/%s " "$@") $full
    dd if=/dev/zero of=$full/filler bs=1k count=64
    mount --bind $full "$PWD"; umount $full; test -s "$PWD/$1""#;
/// A reboot has freed it already.
pub(super) const FREE: &str =
    "cd /var/lib/farside/blobs/v1 && if [ -e sha256/filler ]; then umount -l sha256; fi";

/// Overwrites the start of each small file below a folder.
fn corrupt(folder: &Path) -> usize {
    let damage = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => corrupt(&entry.path()),
        Ok(found) if found.len() < 1 << 20 && entry.file_name().len() == 64 => {
            let file = std::fs::File::options().write(true).open(entry.path());
            file.and_then(|mut file| std::io::Write::write_all(&mut file, b"torn")).is_ok().into()
        }
        _ => 0,
    };
    folder.read_dir().into_iter().flatten().flatten().map(damage).sum()
}

impl Run {
    pub async fn inflict(&self, fault: Fault) {
        let case = &self.case;
        let layout = self.case.layout;
        eprintln!("  {:.3} {fault:?}", jiff::Timestamp::now());
        match fault {
            Fault::KillHub { number, down_for } => {
                let name = format!("hub-{number}");
                set_power(layout, &name, false).await.unwrap();
                sleep(Duration::from_secs(down_for)).await;
                set_power(layout, &name, true).await.unwrap();
            }
            Fault::KillAgent(at) => {
                let agent = || case.process_at(&self.sites[at], "node-1", "agent");
                eventually("it has an agent to kill", async || {
                    agent().is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok())
                })
                .await;
            }
            Fault::KillNode(at) => {
                set_power(layout, &self.sites[at], false).await.unwrap();
                self.is_not_called_ready(at).await;
                set_power(layout, &self.sites[at], true).await.unwrap();
            }
            Fault::Impair(at, link, seconds) => {
                set_link(layout, &self.sites[at], link).unwrap();
                sleep(Duration::from_secs(seconds)).await;
                if link != Link::Slow {
                    self.is_not_called_ready(at).await;
                }
                set_link(layout, &self.sites[at], Link::On).unwrap();
            }
            Fault::CompactAndRestartApiServer => self.restart_api_server().await,
            Fault::FillDisk(at, seconds) => {
                self.run_on_node(at, FILL).await;
                sleep(Duration::from_secs(seconds)).await;
                self.run_on_node(at, FREE).await;
            }
            Fault::CorruptBlobs => {
                // With no shared store, an upload has no second copy to be mended from.
                let stores = if self.hubs > 1 {
                    &["artifacts", "releases", "packages"][..]
                } else {
                    &["artifacts"]
                };
                let folders = ["hub", "hub-2"]
                    .iter()
                    .flat_map(|hub| stores.iter().map(move |store| format!("{hub}/{store}")));
                let count: usize =
                    folders.map(|folder| corrupt(&layout.state("hub").join(folder))).sum();
                assert!(count > 0, "there was nothing to corrupt");
            }
        }
    }

    /// The fault lasts until the hub has owned up to it.
    async fn is_not_called_ready(&self, at: usize) {
        for name in [site(&self.sites[at]), self.function(&self.sites[at])] {
            until(&self.case.hub, &name, |found| {
                found.is_none_or(|object| !object.conditions().is_true(READY))
            })
            .await;
        }
    }

    /// Every watch breaks, and cannot go on from where it was.
    async fn restart_api_server(&self) {
        let layout = self.case.layout;
        let hub = &self.case.hub;
        let etcd =
            Etcd::local(&Pki::at(&layout.state("hub")), layout.hub_ports().unwrap()).unwrap();
        let mark = json!({"metadata": {"annotations": {"faults": farside_link::random_hex(4)}}});
        let revision =
            hub.merge_patch(&site("site-1"), &mark).await.unwrap().resource_version().unwrap();
        etcd.compact(revision).await.unwrap();
        let pid = || std::fs::read_to_string(layout.logs("hub").join("kube-apiserver.pid")).ok();
        let old = pid().unwrap();
        kill_process(Pid::from_raw(old.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
        eventually("it is back", async || {
            pid().is_some_and(|new| new != old) && hub.readiness().await.is_ok()
        })
        .await;
    }

    /// In the node's own mount namespace, so the machine's stays as it is.
    pub(super) async fn run_on_node(&self, at: usize, script: &str) {
        let programs =
            Programs::get(&Mirrors::from_env().unwrap(), &[Program::Busybox]).await.unwrap();
        let agent = || self.case.process_at(&self.sites[at], "node-1", "agent");
        eventually("the node is up", async || {
            let Some(pid) = agent() else { return false };
            let mut enter = programs.command(Program::Busybox).unwrap();
            enter.args(["nsenter", "-m", "-t", &pid.as_raw_pid().to_string()]);
            if !rustix::process::geteuid().is_root() {
                enter.args(["-U", "--preserve-credentials"]);
            }
            let output = enter.args(["--", "/opt/bin/sh", "-c", script]).output().unwrap();
            // It may have gone down for its upgrade just then.
            let has_run = output.status.success() || agent() == Some(pid);
            has_run.then(|| succeeded(output)).is_some()
        })
        .await;
    }
}
