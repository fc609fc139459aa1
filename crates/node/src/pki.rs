//! A node's certificates: one for each component.
//!
//! A component's key never changes and its kubeconfig names files, so renewing replaces one file,
//! which Kubernetes and etcd read again with no restart.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use farside_cluster::Cluster;
use jiff::{SignedDuration, Timestamp};
use kube::config::{KubeConfigOptions, Kubeconfig};
use rcgen::{PublicKeyData, SubjectPublicKeyInfo};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::authority::{loopback_kubeconfig, stored_key};
use crate::{Authority, Identity, write_private};

pub(crate) const KUBERNETES_CA: &str = "kubernetes-ca";
/// An authority of its own, or any client of the cluster could read etcd.
pub(crate) const ETCD_CA: &str = "etcd-ca";
pub(crate) const TOKEN_KEY: &str = "service-accounts.key";
/// What every control node holds, and no other machine.
const SECRETS: [&str; 5] =
    ["kubernetes-ca.crt", "kubernetes-ca.key", "etcd-ca.crt", "etcd-ca.key", TOKEN_KEY];
/// Of a year.
const RENEW_WITH_LEFT: SignedDuration = SignedDuration::from_hours(240 * 24);
const API_NAMES: [&str; 5] = [
    "10.96.0.1",
    "kubernetes",
    "kubernetes.default",
    "kubernetes.default.svc",
    "kubernetes.default.svc.cluster.local",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Component {
    Etcd,
    EtcdClient,
    ApiServer,
    KubeletClient,
    ControllerManager,
    Scheduler,
    Agent,
    Kubelet,
    Proxy,
    Dns,
}

/// The node that a certificate is for.
#[derive(Debug, Clone)]
pub struct Host {
    pub name: String,
    pub address: Ipv4Addr,
}

impl Component {
    pub const OF_CONTROL_NODES: [Self; 7] = {
        use Component::*;
        [Etcd, EtcdClient, ApiServer, KubeletClient, ControllerManager, Scheduler, Agent]
    };
    pub const OF_EVERY_NODE: [Self; 3] = [Self::Kubelet, Self::Proxy, Self::Dns];
    pub(crate) const DNS_USER: &str = "farside:dns";

    fn file(self, extension: &str) -> String {
        format!("{self:?}.{extension}").to_lowercase()
    }
}

pub async fn connect(name: &str, kubeconfig: &str) -> Result<Arc<Cluster>> {
    let kubeconfig: Kubeconfig =
        serde_json::from_value(farside_manifest::parse_document(kubeconfig.as_bytes())?)?;
    let config =
        kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
    Ok(Cluster::connect(name, config)?)
}

#[derive(Debug, Clone)]
pub struct Pki {
    state: PathBuf,
}

impl Pki {
    pub fn at(state: &Path) -> Self {
        Self { state: state.into() }
    }

    pub(crate) fn path(&self, file: &str) -> PathBuf {
        self.state.join("pki").join(file)
    }

    pub(crate) fn certificate(&self, component: Component) -> PathBuf {
        self.path(&component.file("crt"))
    }

    pub(crate) fn key(&self, component: Component) -> PathBuf {
        self.path(&component.file("key"))
    }

    pub(crate) fn authority(&self, name: &str) -> PathBuf {
        self.path(&format!("{name}.crt"))
    }

    /// Makes a new cluster's secrets, unless they are there.
    pub fn found(&self) -> Result<()> {
        Authority::open(&self.state, KUBERNETES_CA)?;
        Authority::open(&self.state, ETCD_CA)?;
        stored_key(self.path(TOKEN_KEY)).map(drop)
    }

    pub fn has_secrets(&self) -> bool {
        SECRETS.iter().all(|file| self.path(file).exists())
    }

    pub fn secrets(&self) -> Result<BTreeMap<String, String>> {
        SECRETS
            .iter()
            .map(|file| Ok((file.to_string(), std::fs::read_to_string(self.path(file))?)))
            .collect()
    }

    /// Takes over the secrets of another control node.
    pub fn adopt(&self, secrets: &BTreeMap<String, String>) -> Result<()> {
        for file in SECRETS {
            write_private(
                self.path(file),
                secrets.get(file).with_context(|| format!("{file} is missing"))?,
            )?;
        }
        Ok(())
    }

    /// The certificate of the cluster's CA.
    pub fn trusted(&self) -> Result<String> {
        Ok(std::fs::read_to_string(self.authority(KUBERNETES_CA))?)
    }

    pub fn trust(&self, authority: &str) -> Result<()> {
        write_private(self.authority(KUBERNETES_CA), authority).map(drop)
    }

    /// In DER. The key is made on first use.
    pub fn public_key(&self, component: Component) -> Result<Vec<u8>> {
        Ok(stored_key(self.key(component))?.subject_public_key_info())
    }

    pub fn is_due(&self, component: Component, now: Timestamp) -> bool {
        let valid = || {
            let text = std::fs::read(self.certificate(component)).ok()?;
            let (_, pem) = x509_parser::pem::parse_x509_pem(&text).ok()?;
            let validity = pem.parse_x509().ok()?.validity().clone();
            Some(
                validity.not_before.timestamp()
                    ..validity.not_after.timestamp() - RENEW_WITH_LEFT.as_secs(),
            )
        };
        !valid().is_some_and(|valid| valid.contains(&now.as_second()))
    }

    pub fn store(&self, component: Component, certificate: &str) -> Result<()> {
        write_private(self.certificate(component), certificate).map(drop)
    }

    /// The certificate of a component of `host`, which may be another node.
    pub fn certify(
        &self,
        component: Component,
        host: &Host,
        public_key: &[u8],
        now: Timestamp,
    ) -> Result<String> {
        ensure!(self.has_secrets(), "this node does not hold the site's CA yet");
        let (node, own) = (
            format!("system:node:{}", host.name),
            vec![host.address.to_string(), "127.0.0.1".into()],
        );
        let (identity, names) = match component {
            Component::Etcd => (Identity::user("etcd"), own),
            Component::EtcdClient => (Identity::user("etcd-client"), Vec::new()),
            Component::ApiServer => (
                Identity::user("kube-apiserver"),
                own.into_iter().chain(API_NAMES.map(String::from)).collect(),
            ),
            Component::KubeletClient => (Identity::administrator("kube-apiserver"), Vec::new()),
            Component::ControllerManager => {
                (Identity::user("system:kube-controller-manager"), Vec::new())
            }
            Component::Scheduler => (Identity::user("system:kube-scheduler"), Vec::new()),
            Component::Agent => (Identity::administrator("farside:agent"), Vec::new()),
            Component::Kubelet => (
                Identity { user: &node, group: Some("system:nodes") },
                vec![host.address.to_string()],
            ),
            Component::Proxy => (Identity::user("system:kube-proxy"), Vec::new()),
            Component::Dns => (Identity::user(Component::DNS_USER), Vec::new()),
        };
        let authority = if matches!(component, Component::Etcd | Component::EtcdClient) {
            ETCD_CA
        } else {
            KUBERNETES_CA
        };
        Authority::open(&self.state, authority)?.certify(
            &SubjectPublicKeyInfo::from_der(public_key)?,
            identity,
            names,
            now,
        )
    }

    /// Issues those of a control node's certificates that are missing or a third spent.
    pub fn renew(&self, host: &Host, now: Timestamp) -> Result<()> {
        let all = Component::OF_CONTROL_NODES.into_iter().chain(Component::OF_EVERY_NODE);
        for component in all.filter(|component| self.is_due(*component, now)) {
            self.store(
                component,
                &self.certify(component, host, &self.public_key(component)?, now)?,
            )?;
        }
        Ok(())
    }

    fn kubeconfig_text(&self, component: Component, port: u16) -> String {
        let user = json!({"client-certificate": self.certificate(component), "client-key": self.key(component)});
        let trust = json!({"certificate-authority": self.authority(KUBERNETES_CA)});
        loopback_kubeconfig("local", port, trust, &user).to_string()
    }

    /// Writes a component's kubeconfig. Its context is `local`.
    pub(crate) fn kubeconfig(&self, component: Component, port: u16) -> Result<PathBuf> {
        write_private(
            self.path(&component.file("kubeconfig")),
            self.kubeconfig_text(component, port),
        )
    }

    pub async fn connect(&self, component: Component, port: u16) -> Result<Arc<Cluster>> {
        connect("the site's API server", &self.kubeconfig_text(component, port)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn certificates_renew_early_and_keep_their_keys() {
        let folder = tempfile::tempdir().unwrap();
        let (pki, host) =
            (Pki::at(folder.path()), Host { name: "a".into(), address: Ipv4Addr::LOCALHOST });
        assert!(pki.renew(&host, Timestamp::now()).is_err());
        pki.found().unwrap();
        let on_day = |day: i64| {
            pki.renew(&host, Timestamp::now() + SignedDuration::from_hours(24 * day)).unwrap();
            [pki.certificate(Component::Kubelet), pki.key(Component::Kubelet)]
                .map(|file| std::fs::read(file).unwrap())
        };
        let (first, soon, later) = (on_day(0), on_day(120), on_day(130));
        assert!(first == soon && first[0] != later[0] && first[1] == later[1]);
    }
}
