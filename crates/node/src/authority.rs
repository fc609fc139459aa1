//! A certificate authority whose key lies in a folder.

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
    pub fn of_cluster(state: &Path) -> Result<Self> {
        Self::open(state, crate::pki::KUBERNETES_CA)
    }

    /// Opens the authority `name`, making it on first use.
    pub fn open(state: &Path, name: &str) -> Result<Self> {
        let folder = state.join("pki");
        let key = stored_key(folder.join(format!("{name}.key")))?;
        let mut params = subject(Identity::user(name), Vec::new(), Timestamp::now(), YEAR * 20)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let file = folder.join(format!("{name}.crt"));
        if !file.exists() {
            write_private(file.clone(), params.self_signed(&key)?.pem())?;
        }
        let certificate = std::fs::read_to_string(file)?;
        Ok(Self { folder, issuer: Issuer::new(params, key), certificate })
    }

    /// A certificate for a key, in PEM. One that has `names` can serve as well as call.
    pub(crate) fn certify(
        &self,
        key: &impl PublicKeyData,
        identity: Identity,
        names: Vec<String>,
        now: Timestamp,
    ) -> Result<String> {
        let serves = (!names.is_empty()).then_some(ExtendedKeyUsagePurpose::ServerAuth);
        let mut params = subject(identity, names, now, YEAR)?;
        params.extended_key_usages =
            serves.into_iter().chain([ExtendedKeyUsagePurpose::ClientAuth]).collect();
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }

    /// A certificate and its new key, in PEM.
    fn sign(&self, identity: Identity, names: Vec<String>) -> Result<(String, String)> {
        let key = new_key()?;
        Ok((self.certify(&key, identity, names, Timestamp::now())?, key.serialize_pem()))
    }

    pub fn issue(&self, file: &str, identity: Identity, names: Vec<String>) -> Result<Credential> {
        let (certificate, key) = self.sign(identity, names)?;
        Ok(Credential {
            certificate: write_private(self.folder.join(format!("{file}.crt")), certificate)?,
            key: write_private(self.folder.join(format!("{file}.key")), key)?,
        })
    }

    /// A self-contained kubeconfig, with the context `cluster`, for an API server on loopback.
    pub fn kubeconfig(&self, cluster: &str, port: u16, identity: Identity) -> Result<String> {
        let (certificate, key) = self.sign(identity, Vec::new())?;
        let inline = |pem: &str| BASE64_STANDARD.encode(pem);
        let trust = json!({"certificate-authority-data": inline(&self.certificate)});
        let user = json!({"client-certificate-data": inline(&certificate), "client-key-data": inline(&key)});
        Ok(serde_json::to_string_pretty(&loopback_kubeconfig(cluster, port, trust, &user))?)
    }
}

/// `cluster` holds how the server is trusted.
pub(crate) fn loopback_kubeconfig(
    name: &str,
    port: u16,
    mut cluster: Value,
    user: &Value,
) -> Value {
    cluster["server"] = format!("https://127.0.0.1:{port}").into();
    farside_cluster::single_context(name, &cluster, user)
}

/// The key in `file`, made on first use.
pub(crate) fn stored_key(file: PathBuf) -> Result<KeyPair> {
    if !file.exists() {
        write_private(file.clone(), new_key()?.serialize_pem())?;
    }
    KeyPair::from_pem(&std::fs::read_to_string(&file)?)
        .with_context(|| format!("{} is not a private key; restore it", file.display()))
}

/// Valid from a year ago, so that a slow clock accepts it.
fn subject(
    identity: Identity,
    names: Vec<String>,
    now: Timestamp,
    lifetime: time::Duration,
) -> Result<CertificateParams> {
    let (mut params, now) = (
        CertificateParams::new(names)?,
        time::OffsetDateTime::from_unix_timestamp(now.as_second())?,
    );
    (params.not_before, params.not_after) =
        (now.saturating_sub(YEAR), now.saturating_add(lifetime));
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, identity.user);
    if let Some(group) = identity.group {
        params.distinguished_name.push(DnType::OrganizationName, group);
    }
    Ok(params)
}
