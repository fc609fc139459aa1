//! cosign's signatures in a registry, in both of its formats, by a key or keyless. Nothing but the
//! registry is asked: a keyless signature carries the transparency log's promise with it.

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::flux::{OidcIdentity, Reason};
use farside_api::{Digest, Object, Result, permanent, transient};
use regex::Regex;
use serde::Deserialize;
use serde_json::{Value, json};
use sigstore_verify::crypto::VerificationKey;
use sigstore_verify::trust_root::{SIGSTORE_PRODUCTION_TRUSTED_ROOT, TrustedRoot};
use sigstore_verify::types::{
    Artifact, Bundle, DerCertificate, DerPublicKey, Sha256Hash, SignatureBytes, SignatureContent,
    Statement,
};
use sigstore_verify::{VerificationPolicy, Verifier};

use crate::registry::Descriptor;
use crate::secrets::text_entries;
use crate::{FetchError, FetchResult, Registry};

const BUNDLE_TYPE: &str = "application/vnd.dev.sigstore.bundle";
const TRUSTED_ROOT: &str = "trusted_root.json";
/// Of each format. Each costs a download.
const MAX_SIGNATURES: usize = 100;

pub enum CosignVerifier {
    Keys(Vec<VerificationKey>),
    /// With a pattern for the issuer and one for the subject of each signer that is allowed.
    Keyless(Box<Verifier>, Vec<[Regex; 2]>),
}

/// The annotation in which cosign 2 keeps the transparency log's promise.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct LogPromise {
    signed_entry_timestamp: String,
    payload: LogEntry,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LogEntry {
    body: String,
    integrated_time: i64,
    log_index: i64,
    #[serde(rename = "logID")]
    log_id: String,
}

fn unverified(message: impl ToString) -> FetchError {
    FetchError::Unverified(Reason::VerificationError, message.to_string())
}

impl CosignVerifier {
    pub fn with_keys(secret: &Object) -> FetchResult<Self> {
        let name = secret.object_ref();
        let parse = |(key, text): (&str, String)| {
            let parsed = DerPublicKey::from_pem(&text).ok();
            let parsed = parsed.and_then(|der| VerificationKey::from_spki(&der).ok());
            parsed.ok_or_else(|| {
                unverified(format!("{key} in {name} is not a public key in PEM; give cosign.pub"))
            })
        };
        let entries = text_entries(secret).filter(|(key, _)| key.ends_with(".pub"));
        let keys: Vec<_> = entries.map(parse).collect::<FetchResult<_>>()?;
        if keys.is_empty() {
            return Err(unverified(format!("{name} has no key whose name ends in .pub; add one")));
        }
        Ok(Self::Keys(keys))
    }

    /// With no Secret for the root, Sigstore's public one is trusted.
    pub fn keyless(root: Option<&Object>, identities: &[OidcIdentity]) -> FetchResult<Self> {
        let origin =
            root.map_or("the built-in root".into(), |secret| secret.object_ref().to_string());
        let root = match root {
            Some(secret) => {
                text_entries(secret).find(|(key, _)| *key == TRUSTED_ROOT).map(|entry| entry.1)
            }
            None => Some(SIGSTORE_PRODUCTION_TRUSTED_ROOT.into()),
        };
        let root =
            root.ok_or_else(|| unverified(format!("{origin} has no key {TRUSTED_ROOT}; add it")))?;
        let root = TrustedRoot::from_json(&root).ok().and_then(|root| Verifier::new(&root).ok());
        let advice = "make one with `cosign trusted-root create`";
        let verifier =
            root.ok_or_else(|| unverified(format!("{origin} is not a trusted root; {advice}")))?;
        let pattern = |text: &str| {
            let message =
                format!("matchOIDCIdentity: {text:?} is not a regular expression; correct it");
            Regex::new(text).map_err(|_| unverified(message))
        };
        let patterns =
            identities.iter().map(|one| Ok([pattern(&one.issuer)?, pattern(&one.subject)?]));
        Ok(Self::Keyless(verifier.into(), patterns.collect::<FetchResult<_>>()?))
    }

    /// Succeeds if any one signature of the manifest `digest` does.
    pub async fn verify(&self, registry: &mut Registry, digest: &Digest) -> FetchResult<()> {
        let mut refusal = permanent!("it is not signed; sign it with cosign");
        let digest_of = |descriptor: &Descriptor| Digest::try_from(descriptor.digest.clone()?).ok();
        let referrers = registry.referrers(digest).await?;
        for referrer in referrers.iter().rev().filter_map(digest_of).take(MAX_SIGNATURES) {
            let layers = registry.optional_manifest(&referrer.to_string()).await?.layers;
            let is_bundle = |layer: &&Descriptor| {
                layer.media_type.as_ref().is_some_and(|type_| type_.starts_with(BUNDLE_TYPE))
            };
            if let Some(layer) = layers.iter().find(is_bundle).and_then(digest_of) {
                match self.check_bundle(&registry.read_blob(&layer).await?, digest) {
                    Ok(()) => return Ok(()),
                    Err(error) => refusal = error,
                }
            }
        }
        let layers =
            registry.optional_manifest(&format!("sha256-{}.sig", digest.hex())).await?.layers;
        for layer in layers.iter().rev().take(MAX_SIGNATURES) {
            if let Some(payload) = digest_of(layer) {
                match self.check_layer(layer, &registry.read_blob(&payload).await?, digest) {
                    Ok(()) => return Ok(()),
                    Err(error) => refusal = error,
                }
            }
        }
        Err(unverified(registry.error(format_args!("{digest}: {refusal}"))))
    }

    /// The format of cosign 3.
    fn check_bundle(&self, bundle: &[u8], digest: &Digest) -> Result<()> {
        let bundle: Bundle = serde_json::from_slice(bundle).map_err(damaged)?;
        let digest = Sha256Hash::from_hex(digest.hex()).map_err(damaged)?;
        let SignatureContent::DsseEnvelope(envelope) = &bundle.content else {
            return Err(damaged("it has no envelope"));
        };
        let statement: Statement =
            serde_json::from_slice(envelope.payload.as_bytes()).map_err(damaged)?;
        if !statement.matches_sha256(&digest) {
            return Err(for_another());
        }
        match self {
            Self::Keys(keys) => check_keys(keys, &envelope.pae(), &envelope.signature.sig),
            Self::Keyless(verifier, signers) => {
                check_keyless(verifier, signers, digest.into(), &bundle)
            }
        }
    }

    /// The format of cosign 2.
    fn check_layer(&self, layer: &Descriptor, payload: &[u8], digest: &Digest) -> Result<()> {
        let claim: Value = serde_json::from_slice(payload).map_err(damaged)?;
        if claim.pointer("/critical/image/docker-manifest-digest") != Some(&json!(digest)) {
            return Err(for_another());
        }
        let annotation = |key| layer.annotations.get(key).map_or("", String::as_str);
        let signature = annotation("dev.cosignproject.cosign/signature");
        match self {
            Self::Keys(keys) => {
                check_keys(keys, payload, &SignatureBytes::from_base64(signature).map_err(damaged)?)
            }
            Self::Keyless(verifier, signers) => {
                let certificate =
                    DerCertificate::from_pem(annotation("dev.sigstore.cosign/certificate"));
                let certificate = certificate.map_err(|_| {
                    permanent!("it is signed with a key; name that in verify.secretRef")
                })?;
                let promise = serde_json::from_str(annotation("dev.sigstore.cosign/bundle"));
                let promise =
                    promise.map_err(|_| permanent!("its signature is in no transparency log"))?;
                let bundle = as_bundle(signature, payload, &certificate, promise)?;
                check_keyless(verifier, signers, payload.into(), &bundle)
            }
        }
    }
}

fn damaged(error: impl std::fmt::Display) -> farside_api::Error {
    transient!("its signature is damaged: {error}")
}

fn for_another() -> farside_api::Error {
    permanent!("its signature is that of another manifest; sign this one")
}

fn check_keys(keys: &[VerificationKey], data: &[u8], signature: &SignatureBytes) -> Result<()> {
    let is_signed = keys.iter().any(|key| key.verify(data, signature).is_ok());
    is_signed
        .then_some(())
        .ok_or(permanent!("no key in verify.secretRef signed it; sign it, or add its key"))
}

fn check_keyless(
    verifier: &Verifier,
    signers: &[[Regex; 2]],
    artifact: Artifact,
    bundle: &Bundle,
) -> Result<()> {
    let signer = verifier.verify(artifact, bundle, &VerificationPolicy::any_identity());
    let signer = signer.map_err(|error| {
        permanent!("the trusted root does not vouch for its signature: {error}")
    })?;
    let issuer = signer.issuer().unwrap_or_default();
    let subject = signer.identity().map_or("", |identity| identity.as_str());
    let matches =
        |[issuers, subjects]: &[Regex; 2]| issuers.is_match(issuer) && subjects.is_match(subject);
    if signers.is_empty() || signers.iter().any(matches) {
        return Ok(());
    }
    Err(permanent!(
        "it is signed by {subject:?} of {issuer:?}, which matchOIDCIdentity does not allow"
    ))
}

/// The first version of Sigstore's bundle holds just what cosign 2 keeps in annotations.
fn as_bundle(
    signature: &str,
    payload: &[u8],
    certificate: &DerCertificate,
    promise: LogPromise,
) -> Result<Bundle> {
    let LogEntry { body, integrated_time, log_index, log_id } = promise.payload;
    let in_base64 = |hex: &str| {
        Sha256Hash::from_hex(hex)
            .map(|hash| BASE64_STANDARD.encode(hash.as_bytes()))
            .map_err(damaged)
    };
    let entry = json!({
        "logIndex": log_index.to_string(),
        "logId": {"keyId": in_base64(&log_id)?},
        "kindVersion": {"kind": "hashedrekord", "version": "0.0.1"},
        "integratedTime": integrated_time.to_string(),
        "inclusionPromise": {"signedEntryTimestamp": promise.signed_entry_timestamp},
        "canonicalizedBody": body,
    });
    let digest =
        json!({"algorithm": "SHA2_256", "digest": in_base64(Digest::sha256(payload).hex())?});
    let bundle = json!({
        "mediaType": format!("{BUNDLE_TYPE}+json;version=0.1"),
        "verificationMaterial": {
            "x509CertificateChain": {"certificates": [{"rawBytes": certificate}]},
            "tlogEntries": [entry],
        },
        "messageSignature": {"messageDigest": digest, "signature": signature},
    });
    Bundle::from_json(&bundle.to_string()).map_err(damaged)
}
