//! Signing Releases, with Ed25519.
//!
//! What is signed is the spec as JSON, not as our type, so that an agent can check a Release that
//! has fields it does not know.

use anyhow::{Context, Result, anyhow, ensure};
use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::ObjectRef;
use farside_api::release::{ReleaseSpec, Signature};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const PRIVATE_PREFIX: &str = "farside-release-key-v1:";
const PUBLIC_PREFIX: &str = "ed25519:";

pub struct ReleaseKey(Ed25519KeyPair);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PublicKey(Vec<u8>);

fn decode(text: &str, prefix: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(text.trim_start_matches('\u{feff}').trim().strip_prefix(prefix)?).ok()
}

fn signed_bytes(name: &str, spec: &Value) -> Vec<u8> {
    let mut spec = spec.clone();
    spec.as_object_mut().map(|fields| fields.remove("signature"));
    spec.sort_all_objects();
    json!(["farside-release-v1", name, spec]).to_string().into_bytes()
}

fn permit_bytes(site: &ObjectRef, from: &str, to: &str) -> Vec<u8> {
    json!(["farside-permit-v1", site.namespace, site.name, from, to]).to_string().into_bytes()
}

impl ReleaseKey {
    /// Signs permission for one site to downgrade from one Release to an older one.
    pub fn permit(&self, site: &ObjectRef, from: &str, to: &str) -> Signature {
        self.sign_bytes(&permit_bytes(site, from, to))
    }

    /// The text of a new private key's file.
    pub fn generate() -> Result<String> {
        let key = Ed25519KeyPair::generate()?.to_pkcs8()?;
        Ok(format!("{PRIVATE_PREFIX}{}\n", BASE64_STANDARD.encode(key)))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let key =
            decode(text, PRIVATE_PREFIX).and_then(|der| Ed25519KeyPair::from_pkcs8(&der).ok());
        key.map(Self).context("not a private release key; `farside release keygen` makes one")
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.public_key().as_ref().into())
    }

    pub fn sign(&self, name: &str, spec: &Value) -> Signature {
        self.sign_bytes(&signed_bytes(name, spec))
    }

    fn sign_bytes(&self, bytes: &[u8]) -> Signature {
        let value = BASE64_STANDARD.encode(self.0.sign(bytes));
        Signature { public_key: self.public().into(), value }
    }
}

impl PublicKey {
    fn has_signed(&self, bytes: &[u8], signature: &str) -> bool {
        let signature = decode(signature, "").unwrap_or_default();
        UnparsedPublicKey::new(&ED25519, &self.0).verify(bytes, &signature).is_ok()
    }

    pub fn permits(&self, permit: &Signature, site: &ObjectRef, from: &str, to: &str) -> bool {
        self.has_signed(&permit_bytes(site, from, to), &permit.value)
    }

    /// The key that a Release says it is signed by.
    pub fn from_release(name: &str, spec: &Value) -> Result<Self> {
        let signer = spec["signature"]["publicKey"].as_str();
        let signer = signer.with_context(|| {
            format!("the Release {name} is not signed; run `farside release sign`")
        })?;
        Self::try_from(signer.to_owned())
            .map_err(|error| anyhow!("the key of the Release {name} is {error}"))
    }

    /// The spec, if this key signed it under this name.
    pub fn verify(&self, name: &str, spec: &Value) -> Result<ReleaseSpec> {
        let signer = Self::from_release(name, spec)?;
        ensure!(
            signer == *self,
            "the Release {name} is signed by {signer}, and only {self} is trusted"
        );
        let signature = spec["signature"]["value"].as_str().unwrap_or_default();
        ensure!(
            self.has_signed(&signed_bytes(name, spec), signature),
            "the Release {name} was altered after it was signed; sign it again"
        );
        ReleaseSpec::deserialize(spec)
            .with_context(|| format!("the Release {name} does not decode"))
    }
}

impl TryFrom<String> for PublicKey {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let key = decode(&text, PUBLIC_PREFIX).filter(|key| key.len() == 32);
        key.map(Self).ok_or("not a public release key, which starts with ed25519:")
    }
}

impl std::fmt::Display for PublicKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{PUBLIC_PREFIX}{}", BASE64_STANDARD.encode(&self.0))
    }
}

impl From<PublicKey> for String {
    fn from(key: PublicKey) -> Self {
        key.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_trusted_key_signed_passes() {
        let [key, other] =
            [(); 2].map(|()| ReleaseKey::parse(&ReleaseKey::generate().unwrap()).unwrap());
        let part = json!({"version": "1", "files": []});
        let unsigned =
            json!({"agent": part, "etcd": part, "kubernetes": part, "runtime": part, "later": 1});
        let with = |spec: &Value, field: &str, value: Value| {
            let mut spec = spec.clone();
            spec[field] = value;
            spec
        };
        let signed = with(&unsigned, "signature", json!(key.sign("r1", &unsigned)));
        assert!(key.public().verify("r1", &signed).is_ok());
        for (name, spec, expected) in [
            ("r1", unsigned.clone(), "not signed"),
            ("r2", signed.clone(), "altered"),
            ("r1", with(&signed, "later", json!(2)), "altered"),
            ("r1", with(&unsigned, "signature", json!(other.sign("r1", &unsigned))), "is trusted"),
        ] {
            let error = key.public().verify(name, &spec).unwrap_err();
            assert!(error.to_string().contains(expected), "{expected}");
        }
    }
}
