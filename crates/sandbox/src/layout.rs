//! The paths in a sandbox's folder, and the configuration that its processes share.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use farside_artifacts::Programs;
use farside_cluster::Cluster;
use farside_node::write_private;
use serde::{Deserialize, Serialize};

pub(crate) const FORMAT: u32 = 1;
pub(crate) const MAX_HUBS: u16 = 3;
/// In each site.
pub(crate) const MAX_NODES: u16 = 100;

#[derive(Debug, Clone, Default)]
pub struct Layout(PathBuf);

/// `sandbox.json`, written by `up`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SandboxConfig {
    /// The folder that it is stored in.
    #[serde(skip)]
    pub layout: Layout,
    pub version: u32,
    pub sites: u16,
    /// The number of nodes in each site.
    pub nodes: u16,
    /// The number of replicas of the hub.
    #[serde(default)]
    pub hubs: u16,
    pub privilege: Option<Privilege>,
    pub programs: Programs,
    /// The start of the block of loopback ports, once the daemon has claimed one.
    pub first_port: Option<u16>,
}

/// How a user can run pods.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Privilege {
    Root,
    IdRange,
}

/// Where one replica of the hub listens. Its webhook takes the port after its proxy's.
#[derive(Clone, Copy)]
pub(crate) struct ReplicaPorts {
    pub sites: u16,
    pub proxy: u16,
    pub peers: u16,
}

/// The ports of one sandbox. Holding the first claims them all against other sandboxes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PortBlock(pub u16);

impl PortBlock {
    pub const SIZE: u16 = 8 + 4 * MAX_HUBS;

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

    /// A load balancer forwards `sites` and `proxy` to these.
    pub fn replica(self, index: u16) -> ReplicaPorts {
        let first = self.0 + 8 + 4 * index;
        ReplicaPorts { sites: first, proxy: first + 1, peers: first + 3 }
    }
}

/// Sites and their nodes count from 1.
#[derive(Debug, Clone, Copy)]
pub(crate) struct NodeId {
    pub site: u16,
    pub node: u16,
}

impl NodeId {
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

impl SandboxConfig {
    pub fn write(&self) -> Result<()> {
        write_private(self.layout.config_file(), serde_json::to_vec_pretty(self)?).map(drop)
    }

    pub fn node_ids(&self, site: u16) -> impl Iterator<Item = NodeId> + use<> {
        (1..=self.nodes).map(move |node| NodeId { site, node })
    }

    pub fn ports(&self) -> Result<PortBlock> {
        let block = self.first_port.map(PortBlock);
        block.context("the sandbox has not started; run `farside sandbox up`")
    }
}

impl Layout {
    pub fn new(folder: &Path) -> Result<Self> {
        Ok(Self(std::path::absolute(folder)?))
    }

    pub(crate) fn config(&self) -> Result<SandboxConfig> {
        let file = self.config_file();
        let read = || {
            let config: serde_json::Value = serde_json::from_slice(&std::fs::read(&file)?)?;
            let version = &config["version"];
            ensure!(*version == FORMAT, "its format is {version}, and this Farside knows {FORMAT}");
            Ok(SandboxConfig { layout: self.clone(), ..serde_json::from_value(config)? })
        };
        read()
            .with_context(|| format!("cannot read {}; is this a sandbox's folder?", file.display()))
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
        Ok(format!("127.0.0.1:{}", self.config()?.ports()?.sites()))
    }

    /// The addresses of one replica's own proxy, and of its port for the others.
    pub fn replica(&self, number: u16) -> Result<[String; 2]> {
        let ReplicaPorts { proxy, peers, .. } = self.config()?.ports()?.replica(number - 1);
        Ok([proxy, peers].map(|port| format!("127.0.0.1:{port}")))
    }

    /// The ports of the hub's control plane.
    pub fn hub_ports(&self) -> Result<farside_node::Ports> {
        Ok(self.config()?.ports()?.hub())
    }

    /// The private key that signs its Releases.
    pub fn release_key(&self) -> PathBuf {
        self.0.join("release/signing.key")
    }

    pub fn console_log(&self) -> PathBuf {
        self.logs("hub").join("console.log")
    }

    /// The console's URL, with which the next browser logs in.
    pub fn console(&self) -> Option<String> {
        let log = std::fs::read_to_string(self.console_log()).ok()?;
        log.lines().rev().find_map(|line| Some(line[line.find("http://127.0.0.1:")?..].into()))
    }

    /// A running node's file system, as this machine sees it.
    pub fn inside(&self, site: &str, node: &str) -> Result<PathBuf> {
        let launcher = std::fs::read_to_string(self.logs(site).join(format!("{node}.pid")));
        let launcher = launcher.with_context(|| format!("{site}/{node} is off"))?;
        Ok(format!("/proc/{launcher}/root").into())
    }

    pub(crate) fn user_data(&self, node: NodeId) -> PathBuf {
        self.0.join(node.folder()).join("user_data")
    }

    /// While this file exists, the node is not started again.
    pub(crate) fn power_off_marker(&self, node: NodeId) -> PathBuf {
        self.0.join(node.folder()).join("off")
    }

    /// While this file exists, that replica of the hub is not started again.
    pub(crate) fn hub_power_off_marker(&self, number: usize) -> PathBuf {
        self.0.join(format!("hub/off-{number}"))
    }

    /// While this file exists, it holds the state of the site's link to the hub.
    pub(crate) fn link_file(&self, site: &str) -> PathBuf {
        self.0.join(site).join("cut")
    }

    pub(crate) fn config_file(&self) -> PathBuf {
        self.0.join("sandbox.json")
    }

    /// Locked by the daemon for as long as it lives, and holding its process id. Sandboxes of
    /// format version 1 have a file of this name.
    pub(crate) fn daemon_lock(&self) -> PathBuf {
        self.0.join("keeper.pid")
    }

    pub(crate) fn daemon_log(&self) -> PathBuf {
        self.0.join("keeper.log")
    }

    pub(crate) fn origin(&self) -> PathBuf {
        self.0.join("origin")
    }
}
