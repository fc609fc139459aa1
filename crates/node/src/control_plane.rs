//! The commands that run etcd and Kubernetes's control plane.

use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use farside_artifacts::{Program, Programs};

use crate::authority::{KUBERNETES_CA, load_or_create_key};
use crate::etcd::Membership;
use crate::pki::{ETCD_CA, SERVICE_ACCOUNT_KEY};
use crate::{Component, Host, Pki, Ports, flag, write_private};

pub const SERVICE_RANGE: &str = "10.96.0.0/16";

pub struct ControlPlane<'a> {
    pub programs: &'a Programs,
    pub state: &'a Path,
    /// With a loopback address, nothing listens on any other.
    pub host: &'a Host,
    pub ports: Ports,
    /// Other nodes run a control plane too.
    pub is_shared: bool,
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
        let pki = self.pki();
        let peer = crate::etcd::peer_url(self.host, self.ports);
        let cluster_state = if membership.founds { "new" } else { "existing" };
        let mut etcd = self.programs.command(Program::Etcd)?;
        etcd.arg(flag("data-dir", self.state.join("etcd"))).args([
            format!("--name={}", self.host.name),
            format!("--listen-client-urls={}", self.etcd_url()),
            format!("--advertise-client-urls={}", self.etcd_url()),
            format!("--listen-peer-urls={peer}"),
            format!("--initial-advertise-peer-urls={peer}"),
            format!("--initial-cluster={}", membership.initial_cluster),
            format!("--initial-cluster-state={cluster_state}"),
            // Without this, etcd 3.4 ends idle watches with "Too large resource version".
            "--experimental-watch-progress-notify-interval=500ms".into(),
            // As kubeadm has it. etcd holds this many entries in memory, and by default ten times as many.
            "--snapshot-count=10000".into(),
        ]);
        for side in ["", "peer-"] {
            etcd.arg(format!("--{side}client-cert-auth")).args([
                flag(&format!("{side}cert-file"), pki.certificate(Component::Etcd)),
                flag(&format!("{side}key-file"), pki.key(Component::Etcd)),
                flag(&format!("{side}trusted-ca-file"), pki.ca_file(ETCD_CA)),
            ]);
        }
        Ok(etcd)
    }

    pub fn api_server(&self) -> Result<Command> {
        let pki = self.pki();
        let mut server = self.programs.command(Program::ApiServer)?;
        let signing_key = pki.path(SERVICE_ACCOUNT_KEY);
        let public_key = load_or_create_key(signing_key.clone())?.public_key_pem();
        let public_key = write_private(signing_key.with_extension("pub"), public_key)?;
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
            flag("etcd-cafile", pki.ca_file(ETCD_CA)),
            flag("etcd-certfile", pki.certificate(Component::EtcdClient)),
            flag("etcd-keyfile", pki.key(Component::EtcdClient)),
            flag("tls-cert-file", pki.certificate(Component::ApiServer)),
            flag("tls-private-key-file", pki.key(Component::ApiServer)),
            flag("client-ca-file", pki.ca_file(KUBERNETES_CA)),
            flag("service-account-key-file", public_key),
            flag("service-account-signing-key-file", signing_key),
            flag("kubelet-client-certificate", pki.certificate(Component::KubeletClient)),
            flag("kubelet-client-key", pki.key(Component::KubeletClient)),
            flag("kubelet-certificate-authority", pki.ca_file(KUBERNETES_CA)),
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
            flag("service-account-private-key-file", self.pki().path(SERVICE_ACCOUNT_KEY)),
            flag("root-ca-file", self.pki().ca_file(KUBERNETES_CA)),
            flag("flex-volume-plugin-dir", self.state.join("flex")),
        ]);
        Ok(manager)
    }

    pub fn scheduler(&self) -> Result<Command> {
        self.controller(Program::Scheduler, Component::Scheduler)
    }
}
