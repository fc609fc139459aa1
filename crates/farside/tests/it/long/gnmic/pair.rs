//! One file, run by the collector and by `gnmic subscribe`, each with a router of its own.

use std::path::{Path, PathBuf};

use farside_collector::router::Router;
use farside_sandbox::peer;
use serde_json::{Value, json};
use tokio::process::{Child, Command};

use super::recording;
use crate::harness::{FARSIDE, TIMEOUT, free_port};
use crate::manifests::merged;
use crate::telemetry::rig::Device;

pub struct Side {
    pub device: Device,
    /// One that the file may listen on.
    pub port: u16,
    folder: tempfile::TempDir,
    _process: Child,
}

impl Side {
    async fn start(program: &Path, verb: &str, file: &impl Fn(u16) -> Value) -> Self {
        let router = Router::new(0, Vec::new()).with_recording(&recording::responses());
        let device = Device::start(router, 0).await;
        let folder = tempfile::tempdir().unwrap();
        let port = free_port();
        let usual = json!({"log": true, "insecure": true, "port": device.port, "targets": {"Leaf1": {"address": "127.0.0.1"}}});
        let mut file = merged(usual, file(port));
        farside_cluster::drop_nulls(&mut file);
        std::fs::write(folder.path().join("config.yaml"), file.to_string()).unwrap();
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("TZ", "UTC")
            .env("HOME", folder.path())
            .env("GNMIC_USERNAME", "Operator");
        command.current_dir(&folder).args([verb, "--config", "config.yaml"]).kill_on_drop(true);
        let log = std::fs::File::create(folder.path().join("log")).unwrap();
        let process = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        Self { device, port, folder, _process: process }
    }

    pub fn read(&self, name: &str) -> String {
        let path: PathBuf = self.folder.path().join(name);
        std::fs::read_to_string(path).unwrap_or_default()
    }
}

pub struct Pair {
    pub farside: Side,
    pub gnmic: Side,
}

impl Pair {
    /// `file` is given the side's port.
    pub async fn start(file: impl Fn(u16) -> Value) -> Self {
        let gnmic = Side::start(&peer("gnmic").unwrap(), "subscribe", &file).await;
        Self { gnmic, farside: Side::start(Path::new(FARSIDE), "collector", &file).await }
    }

    /// Waits until both have done with the stream, by `is_complete`, and `read` gives the same
    /// lines for each of `names`. Neither keeps an order.
    pub async fn assert_same(
        &self,
        names: &[String],
        is_complete: impl AsyncFn(&Side) -> bool,
        read: impl AsyncFn(&Side, &str) -> Vec<String>,
    ) {
        let mut differences = vec!["the stream has not ended".to_owned()];
        let compare = async {
            while !differences.is_empty() {
                tokio::time::sleep(std::time::Duration::from_millis(200)).await;
                if !is_complete(&self.farside).await || !is_complete(&self.gnmic).await {
                    continue;
                }
                let mut found = Vec::new();
                for name in names {
                    let mut ours = read(&self.farside, name).await;
                    let mut theirs = read(&self.gnmic, name).await;
                    ours.retain(|line| {
                        theirs
                            .iter()
                            .position(|other| other == line)
                            .map(|at| theirs.remove(at))
                            .is_none()
                    });
                    found.extend(ours.iter().map(|line| format!("{name}, only Farside: {line}")));
                    found.extend(theirs.iter().map(|line| format!("{name}, only gnmic:   {line}")));
                }
                differences = found;
            }
        };
        let outcome = tokio::time::timeout(TIMEOUT / 4, compare).await;
        let logs = [&self.farside, &self.gnmic].map(|side| side.read("log"));
        let logs = if differences.len() == 1 { logs.concat() } else { String::new() };
        assert!(outcome.is_ok(), "{}\n{logs}", differences.join("\n"));
    }
}

/// An output that shows how far the stream has come, for [`has_ended`].
pub fn progress() -> Value {
    json!({"type": "file", "filename": "progress", "format": "json"})
}

pub async fn has_ended(side: &Side) -> bool {
    side.read("progress").lines().count() == recording::responses().len()
}
