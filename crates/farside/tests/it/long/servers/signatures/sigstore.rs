//! What a private Sigstore's three services sign for one keyless signature. That Flux accepts it,
//! in the suite that compares the two, shows that it is what the real services make.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::sha256_hex;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, CustomExtension, DistinguishedName,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose, PublicKeyData, SanType, SigningKey,
};
use serde_json::{Value, json};

const OIDC_ISSUER: &[u64] = &[1, 3, 6, 1, 4, 1, 57264, 1, 1];
const CERTIFICATE_TIMESTAMPS: &[u64] = &[1, 3, 6, 1, 4, 1, 11129, 2, 4, 2];

pub struct PrivateSigstore {
    fulcio: CertifiedIssuer<'static, KeyPair>,
    certificate_log: KeyPair,
    rekor: KeyPair,
}

fn base64(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

fn key_id(key: &KeyPair) -> Vec<u8> {
    hex::decode(sha256_hex(&key.subject_public_key_info())).unwrap()
}

/// As TLS writes it, with a length of `size` bytes before it.
fn with_length(size: usize, bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_be_bytes()[8 - size..], bytes].concat()
}

impl PrivateSigstore {
    pub fn new() -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Self {
            fulcio: CertifiedIssuer::self_signed(authority, new_key()).unwrap(),
            certificate_log: new_key(),
            rekor: new_key(),
        }
    }

    pub fn trusted_root(&self) -> Value {
        let since = json!({"start": "2020-01-01T00:00:00Z"});
        let log = |key: &KeyPair| {
            let public = json!({"rawBytes": base64(key.subject_public_key_info()), "keyDetails": "PKIX_ECDSA_P256_SHA_256", "validFor": since});
            json!({"baseUrl": "http://127.0.0.1:1", "hashAlgorithm": "SHA2_256", "publicKey": public, "logId": {"keyId": base64(key_id(key))}})
        };
        let chain = json!({"certificates": [{"rawBytes": base64(self.fulcio.der())}]});
        json!({
            "mediaType": "application/vnd.dev.sigstore.trustedroot+json;version=0.1",
            "tlogs": [log(&self.rekor)],
            "ctlogs": [log(&self.certificate_log)],
            "certificateAuthorities": [{"subject": {"commonName": "test"}, "uri": "http://127.0.0.1:1", "certChain": chain, "validFor": since}],
        })
    }

    /// In PEM, with the certificate log's timestamp in it, as RFC 6962 has that.
    fn certify(&self, key: &KeyPair, now: i64) -> String {
        let mut leaf = CertificateParams::default();
        leaf.distinguished_name = DistinguishedName::new();
        // Fulcio issues for ten minutes, and a verifier judges the chain as of their start.
        leaf.not_before = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(now as u64 - 1);
        leaf.not_after = leaf.not_before + Duration::from_secs(600);
        leaf.subject_alt_names = vec![SanType::Rfc822Name("ci@example.org".try_into().unwrap())];
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::CodeSigning];
        leaf.custom_extensions =
            vec![CustomExtension::from_oid_content(OIDC_ISSUER, "https://issuer.example".into())];
        let draft = leaf.signed_by(key, &self.fulcio).unwrap();
        let (_, draft) = x509_parser::parse_x509_certificate(draft.der()).unwrap();
        let time = (now * 1000).to_be_bytes();
        let entry = [
            &[0, 0][..],
            &time,
            &[0, 1],
            &key_id(self.fulcio.key()),
            &with_length(3, draft.tbs_certificate.as_ref()),
            &[0, 0],
        ]
        .concat();
        let signature = with_length(2, &self.certificate_log.sign(&entry).unwrap());
        let timestamp =
            [&[0][..], &key_id(&self.certificate_log), &time, &[0, 0, 4, 3], &signature].concat();
        let octet_string =
            [vec![4], with_length(1, &with_length(2, &with_length(2, &timestamp)))].concat();
        leaf.custom_extensions
            .push(CustomExtension::from_oid_content(CERTIFICATE_TIMESTAMPS, octet_string));
        leaf.signed_by(key, &self.fulcio).unwrap().pem()
    }

    /// The annotations of cosign 2's layer.
    pub fn sign(&self, payload: &[u8]) -> Value {
        let key = new_key();
        let now = jiff::Timestamp::now().as_second() - 1;
        let certificate = self.certify(&key, now);
        let signature = base64(key.sign(payload).unwrap());
        let spec = json!({
            "data": {"hash": {"algorithm": "sha256", "value": sha256_hex(payload)}},
            "signature": {"content": signature, "publicKey": {"content": base64(&certificate)}},
        });
        let body = json!({"apiVersion": "0.0.1", "kind": "hashedrekord", "spec": spec}).to_string();
        let entry = json!({"body": base64(body), "integratedTime": now, "logID": hex::encode(key_id(&self.rekor)), "logIndex": 1});
        let promise = base64(self.rekor.sign(entry.to_string().as_bytes()).unwrap());
        json!({
            "dev.cosignproject.cosign/signature": signature,
            "dev.sigstore.cosign/certificate": certificate,
            "dev.sigstore.cosign/bundle": json!({"SignedEntryTimestamp": promise, "Payload": entry}).to_string(),
        })
    }
}
