//! Keys and certificates: a node's own, the hub's authority, and whoever is on the other end.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result};
use farside_api::site::KeyId;
use farside_api::{ObjectRef, kinds, sha256_hex};
use farside_cluster::{Cluster, SYSTEM_NAMESPACE, data_value, new_key};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SubjectPublicKeyInfo,
};
use tokio_rustls::rustls::crypto::{self, CryptoProvider};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{CipherSuite, RootCertStore};

/// The name in a replica's certificate. A node's is in hex, so it can never be this.
const REPLICA_NAME: &str = "farside-replica";

pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = crypto::aws_lc_rs::default_provider();
        // As Kubernetes itself prefers. It takes a quarter less processor time than AES-256.
        let preferred = CipherSuite::TLS13_AES_128_GCM_SHA256;
        provider.cipher_suites.sort_by_key(|suite| suite.suite() != preferred);
        Arc::new(provider)
    });
    PROVIDER.clone()
}

/// Unless dates are set, a certificate is good at any time. A node's clock may be far out, and
/// it must still know its hub, whose key lives only as long as its process.
fn certificate_params(common_name: &str, names: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.not_before = rcgen::date_time_ymd(1970, 1, 1);
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    Ok(params)
}

fn certified_key(chain: Vec<CertificateDer<'static>>, key: &KeyPair) -> Result<Arc<CertifiedKey>> {
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    Ok(Arc::new(CertifiedKey::from_der(chain, key, &provider())?))
}

fn client_verifier(authorities: &str) -> Result<Arc<dyn ClientCertVerifier>> {
    let mut roots = RootCertStore::empty();
    let certificates = CertificateDer::pem_slice_iter(authorities.as_bytes());
    roots.add_parsable_certificates(certificates.flatten());
    Ok(WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).build()?)
}

/// The key that is a node's identity.
pub struct NodeKey(KeyPair);

impl NodeKey {
    pub fn generate() -> Result<Self> {
        Ok(Self(new_key()?))
    }

    pub fn from_pem(pem: &str) -> Result<Self> {
        Ok(Self(KeyPair::from_pem(pem).ok().context("it is not a private key")?))
    }

    pub fn to_pem(&self) -> String {
        self.0.serialize_pem()
    }

    pub fn public_key(&self) -> Vec<u8> {
        self.0.subject_public_key_info()
    }

    pub fn id(&self) -> KeyId {
        KeyId::from_public_key(&self.public_key())
    }

    /// The TLS client certificate: the one that the hub issued if it is usable, else a self-signed
    /// one.
    pub fn proof(&self, certificate: Option<&str>) -> Result<Arc<CertifiedKey>> {
        let issued =
            certificate.and_then(|pem| CertificateDer::from_pem_slice(pem.as_bytes()).ok());
        if let Some(issued) = issued.and_then(|issued| certified_key(vec![issued], &self.0).ok()) {
            return Ok(issued);
        }
        let self_signed = certificate_params("node", Vec::new())?.self_signed(&self.0)?;
        certified_key(vec![self_signed.into()], &self.0)
    }
}

pub struct HubAuthority {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
    verifier: Arc<dyn ClientCertVerifier>,
    serving_key: KeyPair,
}

impl HubAuthority {
    /// A new key and its certificate, in PEM.
    pub fn generate() -> Result<(String, String)> {
        let key = new_key()?;
        let mut params = certificate_params("farside-hub-ca", Vec::new())?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        Ok((key.serialize_pem(), params.self_signed(&key)?.pem()))
    }

    pub fn from_pem(key: &str, certificate: &str) -> Result<Self> {
        let issuer = Issuer::from_ca_cert_pem(certificate, NodeKey::from_pem(key)?.0)?;
        let verifier = client_verifier(certificate)?;
        Ok(Self { issuer, certificate: certificate.into(), verifier, serving_key: new_key()? })
    }

    /// The authority in a Secret of our own namespace, made on first use.
    pub async fn load_or_create(cluster: &Cluster, secret: &str) -> Result<Self> {
        let name = ObjectRef::new(kinds::SECRET, SYSTEM_NAMESPACE, secret);
        let secret = match cluster.get(&name).await? {
            Some(secret) => secret,
            None => {
                let (key, certificate) = Self::generate()?;
                let data = [("tls.key".into(), key), ("tls.crt".into(), certificate)];
                let secret = Secret {
                    metadata: name.metadata(),
                    type_: Some("kubernetes.io/tls".into()),
                    string_data: Some(data.into()),
                    ..Secret::default()
                };
                match cluster.create(&secret).await {
                    // Another replica has just made it.
                    Err(error) if error.is_conflict() => {
                        cluster.get(&name).await?.context(error)?
                    }
                    created => created?,
                }
            }
        };
        let text = |key| {
            String::from_utf8_lossy(&data_value(&secret, key).unwrap_or_default()).into_owned()
        };
        Self::from_pem(&text("tls.key"), &text("tls.crt"))
            .with_context(|| format!("{name} is damaged; restore it"))
    }

    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    pub fn ca_hash(certificate: &str) -> Result<String> {
        Ok(sha256_hex(&CertificateDer::from_pem_slice(certificate.as_bytes())?))
    }

    /// A certificate for a node's key, good from `from` for `lifetime`.
    pub fn issue(&self, public_key: &[u8], from: Timestamp, lifetime: Duration) -> Result<String> {
        let mut params =
            certificate_params(KeyId::from_public_key(public_key).short(), Vec::new())?;
        params.not_before = time::OffsetDateTime::from_unix_timestamp(from.as_second())?;
        let not_after = params.not_before.checked_add(lifetime.try_into()?);
        params.not_after = not_after.context("the lifetime is too long")?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        Ok(params.signed_by(&SubjectPublicKeyInfo::from_der(public_key)?, &self.issuer)?.pem())
    }

    /// The client certificate with which one replica of the hub calls another.
    pub(crate) fn replica_key(&self) -> Result<Arc<CertifiedKey>> {
        let mut params = certificate_params(REPLICA_NAME, Vec::new())?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        let certificate = params.signed_by(&self.serving_key, &self.issuer)?;
        certified_key(vec![certificate.into()], &self.serving_key)
    }

    /// Checks that this authority vouches for the client now.
    pub fn verify(&self, peer: &Peer) -> Result<()> {
        peer.verify_with(&*self.verifier)
    }

    pub(crate) fn is_replica(&self, peer: &Peer) -> bool {
        peer.common_name == REPLICA_NAME && self.verify(peer).is_ok()
    }

    /// The CA goes along, as a node has only its hash.
    pub(crate) fn server_key(&self, name: &str, alias: Option<&str>) -> Result<Arc<CertifiedKey>> {
        let names = [name].into_iter().chain(alias).map(String::from).collect();
        let mut params = certificate_params("farside-hub", names)?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let leaf = params.signed_by(&self.serving_key, &self.issuer)?;
        let authority = CertificateDer::from_pem_slice(self.certificate.as_bytes())?;
        certified_key(vec![leaf.into(), authority], &self.serving_key)
    }
}

/// A TLS peer that has proved that it holds a key. Its certificate is not yet verified.
#[derive(Debug, Clone)]
pub struct Peer {
    chain: Vec<CertificateDer<'static>>,
    pub public_key: Vec<u8>,
    pub common_name: String,
    pub organisations: Vec<String>,
    pub valid: std::ops::Range<Timestamp>,
}

impl Peer {
    pub fn from_chain(chain: &[CertificateDer<'_>]) -> Option<Self> {
        let (_, leaf) = x509_parser::parse_x509_certificate(chain.first()?).ok()?;
        let text = |attribute: &x509_parser::x509::AttributeTypeAndValue| {
            attribute.as_str().ok().map(String::from)
        };
        let time = |time: x509_parser::time::ASN1Time| {
            Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX)
        };
        Some(Self {
            chain: chain.iter().map(|certificate| certificate.clone().into_owned()).collect(),
            public_key: leaf.public_key().raw.into(),
            common_name: leaf.subject().iter_common_name().find_map(text).unwrap_or_default(),
            organisations: leaf.subject().iter_organization().filter_map(text).collect(),
            valid: time(leaf.validity().not_before)..time(leaf.validity().not_after),
        })
    }

    pub fn key_id(&self) -> KeyId {
        KeyId::from_public_key(&self.public_key)
    }

    /// Checks that one of the authorities in a PEM text vouches for this client now.
    pub fn verify(&self, authorities: &str) -> Result<()> {
        self.verify_with(&*client_verifier(authorities)?)
    }

    fn verify_with(&self, verifier: &dyn ClientCertVerifier) -> Result<()> {
        let (leaf, intermediates) = self.chain.split_first().context("no certificate")?;
        verifier.verify_client_cert(leaf, intermediates, UnixTime::now())?;
        Ok(())
    }
}
