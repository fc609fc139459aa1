//! What lies where in a sandbox's folder, and the plan that its processes share.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use farside_artifacts::Programs;
use farside_cluster::Cluster;
use serde::{Deserialize, Serialize};

use crate::Privilege;

const FORMAT: u32 = 1;

#[derive(Debug, Clone)]
pub struct Layout(PathBuf);

/// `sandbox.json`, written by `up`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    version: u32,
    pub sites: u16,
    /// Of each site.
    pub nodes: u16,
    /// Above 1, they are replicas.
    #[serde(default)]
    pub hubs: u16,
    pub privilege: Option<Privilege>,
    pub programs: Programs,
    /// The start of the block of loopback ports, once the keeper has claimed one.
    pub first_port: Option<u16>,
}

/// The ports of one sandbox. Holding the first claims them all against other sandboxes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PortBlock(pub u16);

impl PortBlock {
    pub const MAX_HUBS: u16 = 3;
    pub const SIZE: u16 = 8 + 4 * Self::MAX_HUBS;

    pub fn origin(self) -> u16 {
        self.0
    }

    pub fn origin_tls(self) -> u16 {
        self.0 + 1
    }

    pub fn hub(self) -> farside_node::Ports {
        farside_node::Ports { api: self.0 + 2, etcd: self.0 + 3, etcd_peer: self.0 + 4 }
    }

    /// Where the hub listens for nodes.
    pub fn sites(self) -> u16 {
        self.0 + 5
    }

    pub fn proxy(self) -> u16 {
        self.0 + 6
    }

    /// Where a replica listens, behind those two: for nodes, as the proxy, and for the others. Each
    /// webhook takes the port after its proxy's.
    pub fn of_replica(self, index: u16) -> [u16; 3] {
        [0, 1, 3].map(|own| self.0 + 8 + 4 * index + own)
    }
}

/// Sites and their nodes count from 1.
#[derive(Debug, Clone, Copy)]
pub(crate) struct NodeId {
    pub site: u16,
    pub node: u16,
}

impl NodeId {
    pub const MAX_PER_SITE: u16 = 100;

    /// Also its host name.
    pub fn name(self) -> String {
        format!("node-{}", self.node)
    }

    /// Its folder, within the sandbox's.
    pub fn folder(self) -> String {
        format!("{}/{}", site_name(self.site), self.name())
    }

    pub fn address(self) -> String {
        format!("10.99.0.{}", 10 + self.node)
    }

    pub fn mac(self) -> String {
        format!("02:00:00:00:00:{:02x}", self.node)
    }
}

/// Ends the names of a replica's log and state folder. Replicas count from 1.
pub(crate) fn replica_suffix(number: usize) -> String {
    if number == 1 { String::new() } else { format!("-{number}") }
}

pub(crate) fn site_name(number: u16) -> String {
    format!("site-{number}")
}

impl Plan {
    pub fn new(sites: u16, nodes: u16, privilege: Option<Privilege>, programs: Programs) -> Self {
        Self { version: FORMAT, sites, nodes, hubs: 1, privilege, programs, first_port: None }
    }

    pub fn read(file: &Path) -> Result<Self> {
        let read = || {
            let plan: serde_json::Value = serde_json::from_slice(&std::fs::read(file)?)?;
            ensure!(
                plan["version"] == FORMAT,
                "its format is {}, and this Farside knows {FORMAT}",
                plan["version"]
            );
            Ok(serde_json::from_value(plan)?)
        };
        read()
            .with_context(|| format!("cannot read {}; is this a sandbox's folder?", file.display()))
    }

    pub fn write(&self, file: PathBuf) -> Result<()> {
        farside_node::write_private(file, serde_json::to_vec_pretty(self)?).map(drop)
    }

    pub fn ports(&self) -> Result<PortBlock> {
        self.first_port
            .map(PortBlock)
            .context("the sandbox has not started; run `farside sandbox up`")
    }
}

impl Layout {
    pub fn new(folder: &Path) -> Result<Self> {
        Ok(Self(std::path::absolute(folder)?))
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    /// `cluster` is `hub` or a site's name.
    pub fn kubeconfig(&self, cluster: &str) -> PathBuf {
        self.0.join(format!("{cluster}.kubeconfig"))
    }

    pub async fn connect(&self, cluster: &str) -> Result<Arc<Cluster>> {
        farside_node::connect(cluster, &std::fs::read_to_string(self.kubeconfig(cluster))?).await
    }

    /// Links to kubectl, helm and farside.
    pub fn bin(&self) -> PathBuf {
        self.0.join("bin")
    }

    /// The logs and process ids of `hub`, or of a node such as `site-1/node-1`.
    pub fn logs(&self, cluster: &str) -> PathBuf {
        self.0.join(cluster).join("log")
    }

    pub(crate) fn var_lib(&self, cluster: &str) -> PathBuf {
        self.0.join(cluster).join("lib")
    }

    /// The state folder of `hub`, or of a node.
    pub fn state(&self, cluster: &str) -> PathBuf {
        self.var_lib(cluster).join("farside")
    }

    /// The address on this machine of what nodes dial.
    pub fn sites_endpoint(&self) -> Result<String> {
        Ok(format!("127.0.0.1:{}", Plan::read(&self.plan())?.ports()?.sites()))
    }

    /// The addresses of one replica's own proxy, and of its port for the others.
    pub fn replica(&self, number: u16) -> Result<[String; 2]> {
        let [_, proxy, peers] = Plan::read(&self.plan())?.ports()?.of_replica(number - 1);
        Ok([proxy, peers].map(|port| format!("127.0.0.1:{port}")))
    }

    /// The ports of the hub's control plane.
    pub fn hub_ports(&self) -> Result<farside_node::Ports> {
        Ok(Plan::read(&self.plan())?.ports()?.hub())
    }

    /// The private key that signs its Releases.
    pub fn release_key(&self) -> PathBuf {
        self.0.join("release/signing.key")
    }

    pub fn console_log(&self) -> PathBuf {
        self.logs("hub").join("console.log")
    }

    /// The address that lets the next browser into its console.
    pub fn console(&self) -> Option<String> {
        let log = std::fs::read_to_string(self.console_log()).ok()?;
        log.lines().rev().find_map(|line| Some(line[line.find("http://127.0.0.1:")?..].into()))
    }

    /// A running node's file system, as this machine sees it.
    pub fn inside(&self, site: &str, node: &str) -> Result<PathBuf> {
        let launcher = std::fs::read_to_string(self.logs(site).join(format!("{node}.pid")));
        Ok(format!("/proc/{}/root", launcher.with_context(|| format!("{site}/{node} is off"))?)
            .into())
    }

    pub(crate) fn user_data(&self, node: NodeId) -> PathBuf {
        self.0.join(node.folder()).join("user_data")
    }

    /// While this file exists, the node is not started again.
    pub(crate) fn off_switch(&self, node: NodeId) -> PathBuf {
        self.0.join(node.folder()).join("off")
    }

    /// The same, of a replica of the hub.
    pub(crate) fn hub_off_switch(&self, number: usize) -> PathBuf {
        self.0.join(format!("hub/off-{number}"))
    }

    /// While this file exists, the site's link to the hub is as it says.
    pub(crate) fn cut_switch(&self, site: &str) -> PathBuf {
        self.0.join(site).join("cut")
    }

    pub(crate) fn plan(&self) -> PathBuf {
        self.0.join("sandbox.json")
    }

    /// Locked by the keeper for as long as it lives, and holding its process id.
    pub(crate) fn keeper_lock(&self) -> PathBuf {
        self.0.join("keeper.pid")
    }

    pub(crate) fn keeper_log(&self) -> PathBuf {
        self.0.join("keeper.log")
    }

    pub(crate) fn origin(&self) -> PathBuf {
        self.0.join("origin")
    }
}
