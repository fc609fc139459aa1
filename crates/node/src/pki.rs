//! A cluster's certificate authority, and the certificates and kubeconfigs that it issues.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use serde_json::json;

use crate::write_private;

pub struct Authority {
    folder: PathBuf,
    name: &'static str,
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
        Self::open(state, "kubernetes-ca")
    }

    /// Opens the authority `name`, making it on first use.
    pub fn open(state: &Path, name: &'static str) -> Result<Self> {
        let folder = state.join("pki");
        let key = stored_key(folder.join(format!("{name}.key")))?;
        let mut params = subject(Identity::user(name), Vec::new(), 20)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let file = folder.join(format!("{name}.crt"));
        if !file.exists() {
            write_private(file.clone(), params.self_signed(&key)?.pem())?;
        }
        let certificate = std::fs::read_to_string(file)?;
        Ok(Self { folder, name, issuer: Issuer::new(params, key), certificate })
    }

    pub fn certificate_file(&self) -> PathBuf {
        self.folder.join(format!("{}.crt", self.name))
    }

    /// A certificate and its key, in PEM. One that has `names` can serve as well as call.
    fn sign(&self, identity: Identity, names: Vec<String>) -> Result<(String, String)> {
        let serves = (!names.is_empty()).then_some(ExtendedKeyUsagePurpose::ServerAuth);
        let mut params = subject(identity, names, 2)?;
        params.extended_key_usages =
            serves.into_iter().chain([ExtendedKeyUsagePurpose::ClientAuth]).collect();
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        Ok((params.signed_by(&key, &self.issuer)?.pem(), key.serialize_pem()))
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
        let user = format!("{}@{cluster}", identity.user);
        Ok(serde_json::to_string_pretty(&json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": cluster, "cluster": {
                "server": format!("https://127.0.0.1:{port}"),
                "certificate-authority-data": inline(&self.certificate),
            }}],
            "users": [{"name": user, "user": {
                "client-certificate-data": inline(&certificate),
                "client-key-data": inline(&key),
            }}],
            "contexts": [{"name": cluster, "context": {"cluster": cluster, "user": user}}],
            "current-context": cluster,
        }))?)
    }

    /// Writes the kubeconfig of one of the cluster's own components. Its context is `local`.
    pub(crate) fn component(&self, file: &str, port: u16, identity: Identity) -> Result<PathBuf> {
        write_private(
            self.folder.join(format!("{file}.kubeconfig")),
            self.kubeconfig("local", port, identity)?,
        )
    }
}

/// The key in `file`, made on first use.
pub(crate) fn stored_key(file: PathBuf) -> Result<KeyPair> {
    if !file.exists() {
        write_private(file.clone(), KeyPair::generate()?.serialize_pem())?;
    }
    KeyPair::from_pem(&std::fs::read_to_string(&file)?)
        .with_context(|| format!("{} is not a private key; restore it", file.display()))
}

/// Valid from the start of last year, so that a slow clock accepts it, to that of `years` hence.
fn subject(identity: Identity, names: Vec<String>, years: i32) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    let year = i32::from(jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC).year());
    params.not_before = rcgen::date_time_ymd(year - 1, 1, 1);
    params.not_after = rcgen::date_time_ymd(year + years, 1, 1);
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, identity.user);
    if let Some(group) = identity.group {
        params.distinguished_name.push(DnType::OrganizationName, group);
    }
    Ok(params)
}
