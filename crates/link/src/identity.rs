//! Keys and certificates: a node's own, the hub's authority, and whoever is on the other end.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use farside_api::site::KeyId;
use farside_api::{Object, ObjectRef, kinds, sha256_hex};
use farside_cluster::new_key;
use farside_cluster::{Cluster, SYSTEM_NAMESPACE, data_of};
use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SubjectPublicKeyInfo,
};
use serde_json::json;
use tokio_rustls::rustls::RootCertStore;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::sign::CertifiedKey;

use crate::tls::provider;

/// The name in a replica's certificate. A node's is in hex, so it can never be this.
const REPLICA: &str = "farside-replica";

/// Unless dates are set, a certificate is good at any time. A node's clock may be far out, and
/// it must still know its hub, whose key lives only as long as its process.
fn params(common_name: &str, names: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.not_before = rcgen::date_time_ymd(1970, 1, 1);
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    Ok(params)
}

fn certified(chain: Vec<CertificateDer<'static>>, key: &KeyPair) -> Result<Arc<CertifiedKey>> {
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    Ok(Arc::new(CertifiedKey::from_der(chain, key, &provider())?))
}

fn verifier_for(authorities: &str) -> Result<Arc<dyn ClientCertVerifier>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(
        CertificateDer::pem_slice_iter(authorities.as_bytes()).flatten(),
    );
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
        KeyId::of(&self.public_key())
    }

    /// What to show in TLS: the hub's certificate if there is a usable one, else the bare key.
    pub fn proof(&self, certificate: Option<&str>) -> Result<Arc<CertifiedKey>> {
        let issued =
            certificate.and_then(|pem| CertificateDer::from_pem_slice(pem.as_bytes()).ok());
        match issued.and_then(|issued| certified(vec![issued], &self.0).ok()) {
            Some(proof) => Ok(proof),
            None => {
                certified(vec![params("node", Vec::new())?.self_signed(&self.0)?.into()], &self.0)
            }
        }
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
        let (key, mut params) = (new_key()?, params("farside-hub-ca", Vec::new())?);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        Ok((key.serialize_pem(), params.self_signed(&key)?.pem()))
    }

    pub fn from_pem(key: &str, certificate: &str) -> Result<Self> {
        let issuer = Issuer::from_ca_cert_pem(certificate, NodeKey::from_pem(key)?.0)?;
        Ok(Self {
            issuer,
            certificate: certificate.into(),
            verifier: verifier_for(certificate)?,
            serving_key: new_key()?,
        })
    }

    /// The authority in a Secret of our own namespace, made on first use.
    pub async fn kept_in(cluster: &Cluster, secret: &str) -> Result<Self> {
        let name = ObjectRef::new(kinds::SECRET, SYSTEM_NAMESPACE, secret);
        let secret = match cluster.get(&name).await? {
            Some(secret) => secret,
            None => {
                let (key, certificate) = Self::generate()?;
                let data = json!({"type": "kubernetes.io/tls", "stringData": {"tls.key": key, "tls.crt": certificate}});
                match cluster.create(&Object::from_value(name.manifest(data))?).await {
                    // Another replica has just made it.
                    Err(error) if error.is_conflict() => {
                        cluster.get(&name).await?.context(error)?
                    }
                    created => created?,
                }
            }
        };
        let text =
            |key| String::from_utf8_lossy(&data_of(&secret, key).unwrap_or_default()).into_owned();
        Self::from_pem(&text("tls.key"), &text("tls.crt"))
            .with_context(|| format!("{name} is damaged; restore it"))
    }

    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    pub fn hash_of(certificate: &str) -> Result<String> {
        Ok(sha256_hex(&CertificateDer::from_pem_slice(certificate.as_bytes())?))
    }

    /// A certificate for a node's key, good from `from` for `lifetime`.
    pub fn issue(&self, public_key: &[u8], from: Timestamp, lifetime: Duration) -> Result<String> {
        let mut params = params(KeyId::of(public_key).short(), Vec::new())?;
        params.not_before = time::OffsetDateTime::from_unix_timestamp(from.as_second())?;
        params.not_after = params
            .not_before
            .checked_add(lifetime.try_into()?)
            .context("the lifetime is too long")?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        Ok(params.signed_by(&SubjectPublicKeyInfo::from_der(public_key)?, &self.issuer)?.pem())
    }

    /// What one replica of the hub shows another.
    pub(crate) fn replica_proof(&self) -> Result<Arc<CertifiedKey>> {
        let mut params = params(REPLICA, Vec::new())?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        certified(
            vec![params.signed_by(&self.serving_key, &self.issuer)?.into()],
            &self.serving_key,
        )
    }

    /// Checks that this authority vouches for the client now.
    pub fn verify(&self, peer: &Peer) -> Result<()> {
        peer.verify_with(&*self.verifier)
    }

    pub(crate) fn is_replica(&self, peer: &Peer) -> bool {
        peer.common_name == REPLICA && self.verify(peer).is_ok()
    }

    /// The CA goes along, as a node has only its hash.
    pub(crate) fn serving(&self, names: Vec<String>) -> Result<Arc<CertifiedKey>> {
        let mut params = params("farside-hub", names)?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let own = params.signed_by(&self.serving_key, &self.issuer)?;
        certified(
            vec![own.into(), CertificateDer::from_pem_slice(self.certificate.as_bytes())?],
            &self.serving_key,
        )
    }
}

/// Someone who has proved a key in TLS. What their certificate claims is not yet checked.
#[derive(Debug, Clone)]
pub struct Peer {
    chain: Vec<CertificateDer<'static>>,
    pub public_key: Vec<u8>,
    pub common_name: String,
    pub organisations: Vec<String>,
    pub valid: std::ops::Range<Timestamp>,
}

impl Peer {
    pub fn of(chain: &[CertificateDer<'_>]) -> Option<Self> {
        let (_, own) = x509_parser::parse_x509_certificate(chain.first()?).ok()?;
        let text = |attribute: &x509_parser::x509::AttributeTypeAndValue| {
            attribute.as_str().ok().map(String::from)
        };
        let time = |time: x509_parser::time::ASN1Time| {
            Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX)
        };
        Some(Self {
            chain: chain.iter().map(|certificate| certificate.clone().into_owned()).collect(),
            public_key: own.public_key().raw.into(),
            common_name: own.subject().iter_common_name().find_map(text).unwrap_or_default(),
            organisations: own.subject().iter_organization().filter_map(text).collect(),
            valid: time(own.validity().not_before)..time(own.validity().not_after),
        })
    }

    pub fn key_id(&self) -> KeyId {
        KeyId::of(&self.public_key)
    }

    /// Checks that one of the authorities in a PEM text vouches for this client now.
    pub fn verify(&self, authorities: &str) -> Result<()> {
        self.verify_with(&*verifier_for(authorities)?)
    }

    fn verify_with(&self, verifier: &dyn ClientCertVerifier) -> Result<()> {
        let (own, intermediates) = self.chain.split_first().context("no certificate")?;
        verifier.verify_client_cert(own, intermediates, UnixTime::now())?;
        Ok(())
    }
}
