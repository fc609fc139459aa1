//! The commands that run etcd and Kubernetes's control plane.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use farside_artifacts::{Program, Programs};

use crate::authority::stored_key;
use crate::etcd::Membership;
use crate::pki::{ETCD_CA, KUBERNETES_CA, TOKEN_KEY};
use crate::{Component, Host, Pki, write_private};

pub const SERVICE_RANGE: &str = "10.96.0.0/16";

#[derive(Debug, Clone, Copy)]
pub struct Ports {
    pub api: u16,
    pub etcd: u16,
    pub etcd_peer: u16,
}

impl Ports {
    pub const STANDARD: Self = Self { api: 6443, etcd: 2379, etcd_peer: 2380 };
}

pub struct ControlPlane<'a> {
    pub programs: &'a Programs,
    pub state: &'a Path,
    /// With a loopback address, nothing listens on any other.
    pub host: &'a Host,
    pub ports: Ports,
    /// Other nodes run a control plane too.
    pub is_shared: bool,
}

/// `--name=path`, whatever bytes the path holds.
pub fn flag(name: &str, path: impl AsRef<Path>) -> OsString {
    let mut flag = OsString::from(format!("--{name}="));
    flag.push(path.as_ref());
    flag
}

impl ControlPlane<'_> {
    fn pki(&self) -> Pki {
        Pki::at(self.state)
    }

    /// Only this node's own API server is a client.
    fn etcd_url(&self) -> String {
        format!("https://{}:{}", Ipv4Addr::LOCALHOST, self.ports.etcd)
    }

    pub fn etcd(&self, membership: &Membership) -> Result<Command> {
        let (pki, peer) = (self.pki(), crate::etcd::peer_url(self.host, self.ports));
        let mut etcd = self.programs.command(Program::Etcd)?;
        etcd.arg(flag("data-dir", self.state.join("etcd"))).args([
            format!("--name={}", self.host.name),
            format!("--listen-client-urls={}", self.etcd_url()),
            format!("--advertise-client-urls={}", self.etcd_url()),
            format!("--listen-peer-urls={peer}"),
            format!("--initial-advertise-peer-urls={peer}"),
            format!("--initial-cluster={}", membership.initial_cluster),
            format!(
                "--initial-cluster-state={}",
                if membership.founds { "new" } else { "existing" }
            ),
            // Without this, etcd 3.4 ends idle watches with "Too large resource version".
            "--experimental-watch-progress-notify-interval=500ms".into(),
            // As kubeadm has it. etcd holds this many entries in memory, and by default ten times as many.
            "--snapshot-count=10000".into(),
        ]);
        for side in ["", "peer-"] {
            etcd.arg(format!("--{side}client-cert-auth")).args([
                flag(&format!("{side}cert-file"), pki.certificate(Component::Etcd)),
                flag(&format!("{side}key-file"), pki.key(Component::Etcd)),
                flag(&format!("{side}trusted-ca-file"), pki.authority(ETCD_CA)),
            ]);
        }
        Ok(etcd)
    }

    pub fn api_server(&self) -> Result<Command> {
        let (pki, mut server) = (self.pki(), self.programs.command(Program::ApiServer)?);
        let tokens = pki.path(TOKEN_KEY);
        let public_key = write_private(
            tokens.with_extension("pub"),
            stored_key(tokens.clone())?.public_key_pem(),
        )?;
        server.args([
            format!("--advertise-address={}", self.host.address),
            format!("--secure-port={}", self.ports.api),
            format!("--etcd-servers={}", self.etcd_url()),
            format!("--service-cluster-ip-range={SERVICE_RANGE}"),
        ]);
        server.args([
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--kubelet-preferred-address-types=InternalIP",
            "--allow-privileged",
        ]);
        server.args([
            flag("etcd-cafile", pki.authority(ETCD_CA)),
            flag("etcd-certfile", pki.certificate(Component::EtcdClient)),
            flag("etcd-keyfile", pki.key(Component::EtcdClient)),
            flag("tls-cert-file", pki.certificate(Component::ApiServer)),
            flag("tls-private-key-file", pki.key(Component::ApiServer)),
            flag("client-ca-file", pki.authority(KUBERNETES_CA)),
            flag("service-account-key-file", public_key),
            flag("service-account-signing-key-file", tokens),
            flag("kubelet-client-certificate", pki.certificate(Component::KubeletClient)),
            flag("kubelet-client-key", pki.key(Component::KubeletClient)),
            flag("kubelet-certificate-authority", pki.authority(KUBERNETES_CA)),
        ]);
        if self.host.address.is_loopback() {
            server.args(["--bind-address=127.0.0.1", "--endpoint-reconciler-type=none"]);
        }
        Ok(server)
    }

    fn controller(&self, program: Program, component: Component) -> Result<Command> {
        let mut command = self.programs.command(program)?;
        command.arg(format!("--leader-elect={}", self.is_shared)).arg("--secure-port=0");
        command.arg(flag("kubeconfig", self.pki().kubeconfig(component, self.ports.api)?));
        Ok(command)
    }

    pub fn controller_manager(&self) -> Result<Command> {
        let mut manager =
            self.controller(Program::ControllerManager, Component::ControllerManager)?;
        manager.arg("--use-service-account-credentials").args([
            flag("service-account-private-key-file", self.pki().path(TOKEN_KEY)),
            flag("root-ca-file", self.pki().authority(KUBERNETES_CA)),
            flag("flex-volume-plugin-dir", self.state.join("flex")),
        ]);
        Ok(manager)
    }

    pub fn scheduler(&self) -> Result<Command> {
        self.controller(Program::Scheduler, Component::Scheduler)
    }
}
