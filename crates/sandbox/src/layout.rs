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
    pub privilege: Option<Privilege>,
    pub programs: Programs,
    /// The start of the block of loopback ports, once the keeper has claimed one.
    pub first_port: Option<u16>,
}

/// The ports of one sandbox. Holding the first claims them all against other sandboxes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PortBlock(pub u16);

impl PortBlock {
    pub const SIZE: u16 = 64;
    pub const MAX_SITES: u16 = Self::SIZE - 5;

    pub fn origin(self) -> u16 {
        self.0
    }

    pub fn origin_tls(self) -> u16 {
        self.0 + 1
    }

    pub fn hub(self) -> farside_node::Ports {
        farside_node::Ports { api: self.0 + 2, etcd: self.0 + 3, etcd_peer: self.0 + 4 }
    }

    /// Sites count from 1.
    pub fn site(self, number: u16) -> u16 {
        self.0 + 4 + number
    }
}

pub(crate) fn site_name(number: u16) -> String {
    format!("site-{number}")
}

impl Plan {
    pub fn new(sites: u16, privilege: Option<Privilege>, programs: Programs) -> Self {
        Self { version: FORMAT, sites, privilege, programs, first_port: None }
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

    /// The logs and process ids of a cluster's programs.
    pub fn logs(&self, cluster: &str) -> PathBuf {
        self.0.join(cluster).join("log")
    }

    pub(crate) fn var_lib(&self, cluster: &str) -> PathBuf {
        self.0.join(cluster).join("lib")
    }

    pub(crate) fn state(&self, cluster: &str) -> PathBuf {
        self.var_lib(cluster).join("farside")
    }

    /// While this file exists, the site is not started again.
    pub(crate) fn off_switch(&self, site: &str) -> PathBuf {
        self.0.join(site).join("off")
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
