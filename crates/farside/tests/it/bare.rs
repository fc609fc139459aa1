//! An API server that Farside has never seen.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::sync::Arc;

use farside_artifacts::{Program, Programs, Supply};
use farside_cluster::Cluster;
use farside_node::etcd::Membership;
use farside_node::{Authority, Component, ControlPlane, Host, Identity, Pki, Ports, Supervisor};

use crate::lab::{FARSIDE, eventually, free_port, fresh_folder};

/// It stops when dropped.
pub struct Bare {
    pub cluster: Arc<Cluster>,
    folder: PathBuf,
    _supervisor: Supervisor,
}

impl Bare {
    pub async fn start(name: &str) -> Self {
        let (folder, wanted) = (fresh_folder(name), [Program::Etcd, Program::ApiServer]);
        let programs = Programs::get(&Supply::of_this_machine().unwrap(), &wanted).await.unwrap();
        let (pki, host) =
            (Pki::at(&folder), Host { name: name.into(), address: Ipv4Addr::LOCALHOST });
        pki.found().unwrap();
        pki.renew(&host, jiff::Timestamp::now()).unwrap();
        let ports = Ports { api: free_port(), etcd: free_port(), etcd_peer: free_port() };
        let plane = ControlPlane {
            programs: &programs,
            state: &folder,
            host: &host,
            ports,
            is_shared: false,
        };
        let mut supervisor = Supervisor::new(&folder.join("log")).unwrap();
        supervisor.keep("etcd", plane.etcd(&Membership::founding(&host, ports)).unwrap()).unwrap();
        supervisor.keep("kube-apiserver", plane.api_server().unwrap()).unwrap();
        let cluster = pki.connect(Component::Agent, ports.api).await.unwrap();
        eventually("the API server is ready", async || cluster.readiness().await.is_ok()).await;
        let kubeconfig = Authority::of_cluster(&folder).unwrap().kubeconfig(
            name,
            ports.api,
            Identity::administrator("admin"),
        );
        std::fs::write(folder.join("kubeconfig"), kubeconfig.unwrap()).unwrap();
        Self { cluster, folder, _supervisor: supervisor }
    }

    fn command(&self, line: &str) -> Command {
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
    pub fn start_hub(&self, flags: &str) -> (tokio::process::Child, PathBuf) {
        self.keep("hub", &format!("--sites-listen 127.0.0.1:0 --proxy-listen 127.0.0.1:0 {flags}"))
    }

    /// The same, of `hub` or `operator`.
    pub fn keep(&self, role: &str, flags: &str) -> (tokio::process::Child, PathBuf) {
        let line = format!("{role} --state-dir {role} {flags}");
        let (mut own, log) = (
            tokio::process::Command::from(self.command(&line)),
            self.folder.join(format!("log/{role}.log")),
        );
        (own.stderr(std::fs::File::create(&log).unwrap()).kill_on_drop(true).spawn().unwrap(), log)
    }
}
