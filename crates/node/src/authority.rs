//! A certificate authority whose key is stored in a folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_cluster::new_key;
use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
};
use serde_json::{Value, json};

use crate::write_private;

pub(crate) const KUBERNETES_CA: &str = "kubernetes-ca";
const YEAR: time::Duration = time::Duration::days(365);

pub struct Authority {
    folder: PathBuf,
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
}

/// Who a certificate says its holder is.
#[derive(Debug, Clone, Copy)]
pub struct Identity<'a> {
    pub user: &'a str,
    pub group: Option<&'a str>,
}

impl<'a> Identity<'a> {
    pub const fn user(user: &'a str) -> Self {
        Self { user, group: None }
    }

    pub const fn administrator(user: &'a str) -> Self {
        Self { user, group: Some("system:masters") }
    }
}

/// The files of a certificate and its key.
pub struct Credential {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Authority {
    /// The authority of the Kubernetes cluster whose state is in `state`.
    pub fn from_state_dir(state: &Path) -> Result<Self> {
        Self::open(state, KUBERNETES_CA)
    }

    /// Opens the authority `name`, making it on first use.
    pub fn open(state: &Path, name: &str) -> Result<Self> {
        let folder = state.join("pki");
        let key = load_or_create_key(folder.join(format!("{name}.key")))?;
        let mut params = certificate_params(Identity::user(name), Timestamp::now(), 20)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let file = folder.join(format!("{name}.crt"));
        if !file.exists() {
            write_private(file.clone(), params.self_signed(&key)?.pem())?;
        }
        let certificate = std::fs::read_to_string(file)?;
        Ok(Self { folder, issuer: Issuer::new(params, key), certificate })
    }

    /// A certificate for a key, in PEM. One that has `names` is for a server as well as a client.
    pub(crate) fn sign_certificate(
        &self,
        key: &impl PublicKeyData,
        identity: Identity,
        names: Vec<String>,
        now: Timestamp,
    ) -> Result<String> {
        let server_auth = (!names.is_empty()).then_some(ExtendedKeyUsagePurpose::ServerAuth);
        let mut params = certificate_params(identity, now, 1)?;
        params.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        params.extended_key_usages =
            server_auth.into_iter().chain([ExtendedKeyUsagePurpose::ClientAuth]).collect();
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }

    pub fn issue(&self, file: &str, identity: Identity, names: Vec<String>) -> Result<Credential> {
        let key = new_key()?;
        let certificate = self.sign_certificate(&key, identity, names, Timestamp::now())?;
        Ok(Credential {
            certificate: write_private(self.folder.join(format!("{file}.crt")), certificate)?,
            key: write_private(self.folder.join(format!("{file}.key")), key.serialize_pem())?,
        })
    }

    /// A self-contained kubeconfig, with the context `cluster`, for an API server on loopback.
    pub fn kubeconfig(&self, cluster: &str, port: u16, identity: Identity) -> Result<String> {
        let key = new_key()?;
        let certificate = self.sign_certificate(&key, identity, Vec::new(), Timestamp::now())?;
        let key = key.serialize_pem();
        let inline = |pem: &str| BASE64_STANDARD.encode(pem);
        let trust = json!({"certificate-authority-data": inline(&self.certificate)});
        let user = json!({"client-certificate-data": inline(&certificate), "client-key-data": inline(&key)});
        Ok(serde_json::to_string_pretty(&loopback_kubeconfig(cluster, port, trust, user))?)
    }
}

/// `cluster` holds how the server is trusted.
pub(crate) fn loopback_kubeconfig(name: &str, port: u16, mut cluster: Value, user: Value) -> Value {
    cluster["server"] = format!("https://127.0.0.1:{port}").into();
    farside_cluster::single_context(name, &cluster, &user)
}

/// The key in `file`, made on first use.
pub(crate) fn load_or_create_key(file: PathBuf) -> Result<KeyPair> {
    if !file.exists() {
        write_private(file.clone(), new_key()?.serialize_pem())?;
    }
    KeyPair::from_pem(&std::fs::read_to_string(&file)?)
        .with_context(|| format!("{} is not a private key; restore it", file.display()))
}

/// Valid from a year ago, so that a slow clock accepts it, until `years` from now.
fn certificate_params(identity: Identity, now: Timestamp, years: i32) -> Result<CertificateParams> {
    let mut params = CertificateParams::default();
    let now = time::OffsetDateTime::from_unix_timestamp(now.as_second())?;
    params.not_before = now.saturating_sub(YEAR);
    params.not_after = now.saturating_add(YEAR * years);
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, identity.user);
    if let Some(group) = identity.group {
        params.distinguished_name.push(DnType::OrganizationName, group);
    }
    Ok(params)
}
