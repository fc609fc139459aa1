//! A node's certificates: one for each component.
//!
//! A component's key never changes and its kubeconfig names files, so renewing replaces one file,
//! which Kubernetes and etcd read again with no restart.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use farside_cluster::Cluster;
use jiff::{SignedDuration, Timestamp};
use kube::config::{KubeConfigOptions, Kubeconfig};
use rcgen::{PublicKeyData, SubjectPublicKeyInfo};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::authority::{KUBERNETES_CA, load_or_create_key, loopback_kubeconfig};
use crate::{Authority, Host, Identity, write_private};

/// An authority of its own, or any client of the cluster could read etcd.
pub(crate) const ETCD_CA: &str = "etcd-ca";
pub(crate) const SERVICE_ACCOUNT_KEY: &str = "service-accounts.key";
/// What every control node holds, and no other machine.
const SECRET_FILES: [&str; 5] =
    ["kubernetes-ca.crt", "kubernetes-ca.key", "etcd-ca.crt", "etcd-ca.key", SERVICE_ACCOUNT_KEY];
/// A certificate is valid for a year.
const RENEW_BEFORE_EXPIRY: SignedDuration = SignedDuration::from_hours(240 * 24);
const API_SERVER_NAMES: [&str; 5] = [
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

impl Component {
    pub const CONTROL_PLANE: [Self; 7] = {
        use Component::*;
        [Etcd, EtcdClient, ApiServer, KubeletClient, ControllerManager, Scheduler, Agent]
    };
    pub const WORKER: [Self; 3] = [Self::Kubelet, Self::Proxy, Self::Dns];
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

    pub(crate) fn ca_file(&self, name: &str) -> PathBuf {
        self.path(&format!("{name}.crt"))
    }

    /// Makes a new cluster's secrets, unless they are there.
    pub fn init(&self) -> Result<()> {
        Authority::open(&self.state, KUBERNETES_CA)?;
        Authority::open(&self.state, ETCD_CA)?;
        load_or_create_key(self.path(SERVICE_ACCOUNT_KEY)).map(drop)
    }

    pub fn has_secrets(&self) -> bool {
        SECRET_FILES.iter().all(|file| self.path(file).exists())
    }

    pub fn secrets(&self) -> Result<BTreeMap<String, String>> {
        let read = |file: &str| Ok((file.into(), std::fs::read_to_string(self.path(file))?));
        SECRET_FILES.into_iter().map(read).collect()
    }

    /// Stores the secrets that another control node sent.
    pub fn store_secrets(&self, secrets: &BTreeMap<String, String>) -> Result<()> {
        for file in SECRET_FILES {
            let text = secrets.get(file).with_context(|| format!("{file} is missing"))?;
            write_private(self.path(file), text)?;
        }
        Ok(())
    }

    /// The certificate of the cluster's CA.
    pub fn ca_certificate(&self) -> Result<String> {
        Ok(std::fs::read_to_string(self.ca_file(KUBERNETES_CA))?)
    }

    pub fn store_ca_certificate(&self, authority: &str) -> Result<()> {
        write_private(self.ca_file(KUBERNETES_CA), authority).map(drop)
    }

    /// In DER. The key is made on first use.
    pub fn public_key(&self, component: Component) -> Result<Vec<u8>> {
        Ok(load_or_create_key(self.key(component))?.subject_public_key_info())
    }

    pub fn needs_renewal(&self, component: Component, now: Timestamp) -> bool {
        let valid = || {
            let text = std::fs::read(self.certificate(component)).ok()?;
            let (_, pem) = x509_parser::pem::parse_x509_pem(&text).ok()?;
            let validity = pem.parse_x509().ok()?.validity().clone();
            let renew_at = validity.not_after.timestamp() - RENEW_BEFORE_EXPIRY.as_secs();
            Some(validity.not_before.timestamp()..renew_at)
        };
        !valid().is_some_and(|valid| valid.contains(&now.as_second()))
    }

    pub fn store_certificate(&self, component: Component, certificate: &str) -> Result<()> {
        write_private(self.certificate(component), certificate).map(drop)
    }

    /// The certificate of a component of `host`, which may be another node.
    pub fn sign_certificate(
        &self,
        component: Component,
        host: &Host,
        public_key: &[u8],
        now: Timestamp,
    ) -> Result<String> {
        ensure!(self.has_secrets(), "this node does not hold the site's CA yet");
        let node = format!("system:node:{}", host.name);
        let identity = match component {
            Component::Etcd => Identity::user("etcd"),
            Component::EtcdClient => Identity::user("etcd-client"),
            Component::ApiServer => Identity::user("kube-apiserver"),
            Component::KubeletClient => Identity::administrator("kube-apiserver"),
            Component::ControllerManager => Identity::user("system:kube-controller-manager"),
            Component::Scheduler => Identity::user("system:kube-scheduler"),
            Component::Agent => Identity::administrator("farside:agent"),
            Component::Kubelet => Identity { user: &node, group: Some("system:nodes") },
            Component::Proxy => Identity::user("system:kube-proxy"),
            Component::Dns => Identity::user(Component::DNS_USER),
        };
        let address = host.address.to_string();
        let names = match component {
            Component::Etcd => vec![&address, "127.0.0.1"],
            Component::ApiServer => [&[&address, "127.0.0.1"][..], &API_SERVER_NAMES].concat(),
            Component::Kubelet => vec![address.as_str()],
            _ => Vec::new(),
        };
        let names = names.into_iter().map(String::from).collect();
        let is_for_etcd = matches!(component, Component::Etcd | Component::EtcdClient);
        let authority = if is_for_etcd { ETCD_CA } else { KUBERNETES_CA };
        let authority = Authority::open(&self.state, authority)?;
        let key = SubjectPublicKeyInfo::from_der(public_key)?;
        authority.sign_certificate(&key, identity, names, now)
    }

    /// Issues those of a control node's certificates that are missing, or a third through their
    /// life.
    pub fn renew(&self, host: &Host, now: Timestamp) -> Result<()> {
        let all = Component::CONTROL_PLANE.into_iter().chain(Component::WORKER);
        for component in all.filter(|component| self.needs_renewal(*component, now)) {
            let certificate =
                self.sign_certificate(component, host, &self.public_key(component)?, now)?;
            self.store_certificate(component, &certificate)?;
        }
        Ok(())
    }

    fn kubeconfig_text(&self, component: Component, port: u16) -> String {
        let user = json!({"client-certificate": self.certificate(component), "client-key": self.key(component)});
        let trust = json!({"certificate-authority": self.ca_file(KUBERNETES_CA)});
        loopback_kubeconfig("local", port, trust, user).to_string()
    }

    /// Writes a component's kubeconfig. Its context is `local`.
    pub(crate) fn kubeconfig(&self, component: Component, port: u16) -> Result<PathBuf> {
        let text = self.kubeconfig_text(component, port);
        write_private(self.path(&component.file("kubeconfig")), text)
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
        let pki = Pki::at(folder.path());
        let host = Host { name: "a".into(), address: std::net::Ipv4Addr::LOCALHOST };
        assert!(pki.renew(&host, Timestamp::now()).is_err());
        pki.init().unwrap();
        let on_day = |day: i64| {
            pki.renew(&host, Timestamp::now() + SignedDuration::from_hours(24 * day)).unwrap();
            [pki.certificate(Component::Kubelet), pki.key(Component::Kubelet)]
                .map(|file| std::fs::read(file).unwrap())
        };
        let [first, soon, later] = [0, 120, 130].map(on_day);
        assert!(first == soon && first[0] != later[0] && first[1] == later[1]);
    }
}
