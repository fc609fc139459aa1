//! Which programs there are, and which pinned packages hold them.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Program {
    Etcd,
    ApiServer,
    ControllerManager,
    Scheduler,
    Kubelet,
    KubeProxy,
    Containerd,
    ContainerdShim,
    Ctr,
    Runc,
    /// The `ptp` plugin; the others are beside it.
    CniPlugins,
    CoreDns,
    Iptables,
    Busybox,
    Helm,
    Kustomize,
    Kubectl,
    Flux,
    Git,
}

/// Each program, its name, the package that holds it, and the packages of its libraries.
const CATALOG: &[(Program, &str, &[&str])] = &[
    (Program::Etcd, "etcd", &["etcd-server"]),
    (Program::ApiServer, "kube-apiserver", &["kubernetes-server"]),
    (Program::ControllerManager, "kube-controller-manager", &["kubernetes-server"]),
    (Program::Scheduler, "kube-scheduler", &["kubernetes-server"]),
    (Program::Kubelet, "kubelet", &["kubernetes-node"]),
    (Program::KubeProxy, "kube-proxy", &["kubernetes-node"]),
    (Program::Containerd, "containerd", &["containerd"]),
    (Program::ContainerdShim, "containerd-shim-runc-v2", &["containerd"]),
    (Program::Ctr, "ctr", &["containerd"]),
    (Program::Runc, "runc", &["runc", "libseccomp"]),
    (Program::CniPlugins, "ptp", &["cni-plugins"]),
    (Program::CoreDns, "coredns", &["coredns"]),
    (Program::Iptables, "iptables", &["iptables", "libxtables12", "libmnl0", "libnftnl11"]),
    (Program::Busybox, "busybox", &["busybox-static"]),
    (Program::Helm, "helm", &["kubernetes-helm"]),
    (Program::Kustomize, "kustomize", &["kustomize"]),
    (Program::Kubectl, "kubectl", &["kubernetes-client"]),
    (Program::Flux, "flux", &["flux"]),
    (Program::Git, "git", &["git"]),
];

impl Program {
    /// The programs in each of these parts of a Release.
    pub const KUBERNETES: [Self; 5] =
        [Self::ApiServer, Self::ControllerManager, Self::Scheduler, Self::Kubelet, Self::KubeProxy];
    pub const RUNTIME: [Self; 7] = [
        Self::Containerd,
        Self::ContainerdShim,
        Self::Ctr,
        Self::Runc,
        Self::CniPlugins,
        Self::CoreDns,
        Self::Iptables,
    ];

    pub fn all() -> impl Iterator<Item = Self> {
        CATALOG.iter().map(|(program, ..)| *program)
    }

    pub fn name(self) -> &'static str {
        CATALOG[self as usize].1
    }

    pub(super) fn packages(self) -> &'static [&'static str] {
        CATALOG[self as usize].2
    }

    /// The file's name inside its package.
    pub(super) fn file(self) -> &'static str {
        if self == Self::Iptables { "xtables-nft-multi" } else { self.name() }
    }

    pub(super) fn requirement(self) -> &'static str {
        if self == Self::Busybox { "a statically linked busybox" } else { self.name() }
    }

    /// Whether a copy found on PATH will do. busybox goes into images that have no C library.
    pub(super) fn accepts(self, path: &Path) -> bool {
        if self != Self::Busybox {
            return true;
        }
        let mut head = Vec::new();
        let read =
            std::fs::File::open(path).and_then(|file| file.take(4096).read_to_end(&mut head));
        read.is_ok() && !head.windows(4).any(|bytes| bytes == b"/ld-")
    }
}

/// The builds of one package.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Builds {
    pub debian: Option<Pin>,
    pub conda: Option<Pin>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Pin {
    /// Set for Debian's packages alone.
    pub suite: Option<String>,
    pub file: String,
    pub sha256: String,
}

impl Pin {
    pub fn file_name(&self) -> &str {
        self.file.rsplit('/').next().unwrap_or_default()
    }
}

pub(super) fn pins() -> Result<BTreeMap<String, Builds>> {
    let pins = farside_manifest::parse_document(include_bytes!("../../programs.yaml"))?;
    Ok(serde_json::from_value(pins)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_program_has_its_row_and_its_pins() {
        let pins = pins().unwrap();
        for (row, program) in Program::all().enumerate() {
            assert_eq!(program as usize, row);
            for builds in program.packages().iter().map(|name| &pins[*name]) {
                let mut all = builds.conda.iter().chain(&builds.debian);
                assert!(all.all(|pin| pin.sha256.len() == 64));
                assert!(builds.debian.iter().all(|pin| pin.suite.is_some()));
            }
        }
    }
}
