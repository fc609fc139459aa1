//! An API server that Farside has never seen.

use std::path::PathBuf;
use std::process::{Command, Output};
use std::sync::Arc;

use farside_api::ObjectRef;
use farside_cluster::Cluster;
use farside_sandbox::ApiServer;
use farside_testkit::PanicGuard;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::process::Child;

use crate::harness::{FARSIDE, eventually, fresh_folder};

pub fn pid_of(process: &Child) -> Pid {
    Pid::from_raw(process.id().unwrap().cast_signed()).unwrap()
}

pub fn signal(process: &Child, signal: Signal) {
    kill_process(pid_of(process), signal).unwrap();
}

/// It stops when dropped.
pub struct Bare {
    pub cluster: Arc<Cluster>,
    pub folder: PathBuf,
    _server: ApiServer,
    _panics: PanicGuard,
}

impl Bare {
    pub async fn start(name: &str) -> Self {
        let folder = fresh_folder(name);
        let server = ApiServer::start(&folder).await.unwrap();
        let _panics = PanicGuard::new(Some(&folder));
        Self { cluster: server.cluster.clone(), folder, _server: server, _panics }
    }

    pub async fn put(&self, manifest: &Value) -> ObjectRef {
        eventually("its kind is served", async || {
            self.cluster.apply("test", manifest).await.is_ok()
        })
        .await;
        ObjectRef::from_manifest(manifest)
    }

    /// A field that is null is left out.
    pub async fn put_in_default(&self, mut manifest: Value) -> ObjectRef {
        manifest["metadata"]["namespace"] = "default".into();
        farside_cluster::drop_nulls(&mut manifest);
        self.put(&manifest).await
    }

    /// As the Job controller would, were it here.
    pub async fn finish_job(&self, job: &ObjectRef) {
        let now = format!("{:.0}", jiff::Timestamp::now());
        let conditions = ["SuccessCriteriaMet", "Complete"]
            .map(|type_| json!({"type": type_, "status": "True"}));
        let status = json!({"startTime": now, "completionTime": now, "succeeded": 1, "conditions": conditions});
        self.cluster.merge_patch_status(job, &json!({"status": status})).await.unwrap();
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(FARSIDE);
        command
            .env("KUBECONFIG", "kubeconfig")
            .current_dir(&self.folder)
            .args(line.split_whitespace());
        command
    }

    pub fn farside(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    /// It runs until dropped. Gives its log too.
    pub fn start_hub(&self, flags: &str) -> (Child, PathBuf) {
        self.start_role(
            "hub",
            &format!("--sites-listen 127.0.0.1:0 --proxy-listen 127.0.0.1:0 {flags}"),
        )
    }

    /// The same, of `hub` or `operator`.
    pub fn start_role(&self, role: &str, flags: &str) -> (Child, PathBuf) {
        let line = format!("{role} --state-dir {role} {flags}");
        let mut process = tokio::process::Command::from(self.command(&line));
        let log = self.folder.join(format!("log/{role}.log"));
        (
            process
                .stderr(std::fs::File::create(&log).unwrap())
                .kill_on_drop(true)
                .spawn()
                .unwrap(),
            log,
        )
    }
}
