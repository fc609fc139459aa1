//! etcd, the API server and the controller manager, for a cluster of one machine.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use farside_artifacts::{Program, Programs};
use farside_cluster::Cluster;
use kube::config::{KubeConfigOptions, Kubeconfig};

use crate::pki::stored_key;
use crate::{Authority, Identity, Supervisor, until, write_private};

pub const SERVICE_RANGE: &str = "10.96.0.0/16";
const API_SERVICE_ADDRESS: &str = "10.96.0.1";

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
    pub ports: Ports,
    /// The address at which pods reach the API server. With none, it listens on loopback alone.
    pub address: Option<Ipv4Addr>,
    pub extra_api_flags: Vec<OsString>,
}

/// `--name=path`, whatever bytes the path holds.
pub fn flag(name: &str, path: impl AsRef<Path>) -> OsString {
    let mut flag = OsString::from(format!("--{name}="));
    flag.push(path.as_ref());
    flag
}

pub async fn connect(name: &str, kubeconfig: &str) -> Result<Arc<Cluster>> {
    let kubeconfig: Kubeconfig = serde_json::from_str(kubeconfig)?;
    let config =
        kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
    Ok(Cluster::connect(name, config)?)
}

impl ControlPlane<'_> {
    /// Returns an administrator's client once the API server is ready.
    pub async fn start(&self, supervisor: &mut Supervisor) -> Result<Arc<Cluster>> {
        let authority = Authority::of_cluster(self.state)?;
        // An authority of its own, or any client of the cluster could read etcd.
        let etcd_authority = Authority::open(self.state, "etcd-ca")?;
        let tokens = self.state.join("pki/service-accounts.key");
        stored_key(tokens.clone())?;

        supervisor.keep("etcd", self.etcd(&etcd_authority)?)?;
        // An API server that finds etcd closed waits whole seconds before it tries again.
        until(|| async {
            tokio::net::TcpStream::connect(("127.0.0.1", self.ports.etcd)).await.ok()
        })
        .await;
        supervisor
            .keep("kube-apiserver", self.api_server(&authority, &etcd_authority, &tokens)?)?;
        let administrator = authority.kubeconfig(
            "local",
            self.ports.api,
            Identity::administrator("farside-node"),
        )?;
        let cluster = connect("the local API server", &administrator).await?;
        until(|| async { cluster.readiness().await.ok() }).await;

        let identity = Identity::user("system:kube-controller-manager");
        let mut manager = self.programs.command(Program::ControllerManager)?;
        manager
            .args(["--leader-elect=false", "--secure-port=0", "--use-service-account-credentials"])
            .args([
                flag(
                    "kubeconfig",
                    authority.component("controller-manager", self.ports.api, identity)?,
                ),
                flag("service-account-private-key-file", &tokens),
                flag("root-ca-file", authority.certificate_file()),
                flag("flex-volume-plugin-dir", self.state.join("flex")),
            ]);
        supervisor.keep("kube-controller-manager", manager)?;
        Ok(cluster)
    }

    fn etcd(&self, authority: &Authority) -> Result<std::process::Command> {
        let own = authority.issue("etcd", Identity::user("etcd"), vec!["127.0.0.1".into()])?;
        let [client, peer] =
            [self.ports.etcd, self.ports.etcd_peer].map(|port| format!("https://127.0.0.1:{port}"));
        let mut etcd = self.programs.command(Program::Etcd)?;
        etcd.arg(flag("data-dir", self.state.join("etcd"))).args([
            "--name=local".into(),
            format!("--listen-client-urls={client}"),
            format!("--advertise-client-urls={client}"),
            format!("--listen-peer-urls={peer}"),
            format!("--initial-advertise-peer-urls={peer}"),
            format!("--initial-cluster=local={peer}"),
            // Without this, etcd 3.4 ends idle watches with "Too large resource version".
            "--experimental-watch-progress-notify-interval=500ms".into(),
        ]);
        for side in ["", "peer-"] {
            etcd.arg(format!("--{side}client-cert-auth")).args([
                flag(&format!("{side}cert-file"), &own.certificate),
                flag(&format!("{side}key-file"), &own.key),
                flag(&format!("{side}trusted-ca-file"), authority.certificate_file()),
            ]);
        }
        Ok(etcd)
    }

    fn api_server(
        &self,
        authority: &Authority,
        etcd: &Authority,
        tokens: &Path,
    ) -> Result<std::process::Command> {
        let address = self.address.unwrap_or(Ipv4Addr::LOCALHOST).to_string();
        let names = [
            &address,
            "127.0.0.1",
            API_SERVICE_ADDRESS,
            "kubernetes",
            "kubernetes.default",
            "kubernetes.default.svc",
        ];
        let serving = authority.issue(
            "api-server",
            Identity::user("kube-apiserver"),
            names.map(String::from).into(),
        )?;
        let to_kubelet = authority.issue(
            "kubelet-client",
            Identity::administrator("kube-apiserver"),
            Vec::new(),
        )?;
        let to_etcd = etcd.issue("etcd-client", Identity::user("kube-apiserver"), Vec::new())?;
        let public_key = write_private(
            tokens.with_extension("pub"),
            stored_key(tokens.into())?.public_key_pem(),
        )?;

        let mut server = self.programs.command(Program::ApiServer)?;
        server.args([
            format!("--advertise-address={address}"),
            format!("--secure-port={}", self.ports.api),
            format!("--etcd-servers=https://127.0.0.1:{}", self.ports.etcd),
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
            flag("etcd-cafile", etcd.certificate_file()),
            flag("etcd-certfile", to_etcd.certificate),
            flag("etcd-keyfile", to_etcd.key),
            flag("tls-cert-file", serving.certificate),
            flag("tls-private-key-file", serving.key),
            flag("client-ca-file", authority.certificate_file()),
            flag("service-account-key-file", public_key),
            flag("service-account-signing-key-file", tokens),
            flag("kubelet-client-certificate", to_kubelet.certificate),
            flag("kubelet-client-key", to_kubelet.key),
            flag("kubelet-certificate-authority", authority.certificate_file()),
        ]);
        if self.address.is_none() {
            server.args(["--bind-address=127.0.0.1", "--endpoint-reconciler-type=none"]);
        }
        server.args(&self.extra_api_flags);
        Ok(server)
    }
}
