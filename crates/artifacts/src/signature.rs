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

const PRIVATE: &str = "farside-release-key-v1:";
const PUBLIC: &str = "ed25519:";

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
    /// Leave for one site to go from one Release to an older one.
    pub fn permit(&self, site: &ObjectRef, from: &str, to: &str) -> Signature {
        let value = BASE64_STANDARD.encode(self.0.sign(&permit_bytes(site, from, to)));
        Signature { public_key: self.public().into(), value }
    }
    /// The text of a new private key's file.
    pub fn generate() -> Result<String> {
        let key = Ed25519KeyPair::generate()?.to_pkcs8()?;
        Ok(format!("{PRIVATE}{}\n", BASE64_STANDARD.encode(key)))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let key = decode(text, PRIVATE).and_then(|der| Ed25519KeyPair::from_pkcs8(&der).ok());
        key.map(Self).context("not a private release key; `farside release keygen` makes one")
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.public_key().as_ref().into())
    }

    pub fn sign(&self, name: &str, spec: &Value) -> Signature {
        let value = BASE64_STANDARD.encode(self.0.sign(&signed_bytes(name, spec)));
        Signature { public_key: self.public().into(), value }
    }
}

impl PublicKey {
    pub fn permits(&self, permit: &Signature, site: &ObjectRef, from: &str, to: &str) -> bool {
        let signature = decode(&permit.value, "").unwrap_or_default();
        UnparsedPublicKey::new(&ED25519, &self.0)
            .verify(&permit_bytes(site, from, to), &signature)
            .is_ok()
    }
    /// The key that a Release says it is signed by.
    pub fn named_in(name: &str, spec: &Value) -> Result<Self> {
        let named = spec["signature"]["publicKey"].as_str();
        let named = named.with_context(|| {
            format!("the Release {name} is not signed; run `farside release sign`")
        })?;
        Self::try_from(named.to_owned())
            .map_err(|why| anyhow!("the key of the Release {name} is {why}"))
    }

    /// The spec, if this key signed it under this name.
    pub fn verify(&self, name: &str, spec: &Value) -> Result<ReleaseSpec> {
        let named = Self::named_in(name, spec)?;
        ensure!(
            named == *self,
            "the Release {name} is signed by {named}, and only {self} is trusted"
        );
        let signature =
            decode(spec["signature"]["value"].as_str().unwrap_or_default(), "").unwrap_or_default();
        let verified =
            UnparsedPublicKey::new(&ED25519, &self.0).verify(&signed_bytes(name, spec), &signature);
        ensure!(
            verified.is_ok(),
            "the Release {name} was altered after it was signed; sign it again"
        );
        ReleaseSpec::deserialize(spec)
            .with_context(|| format!("the Release {name} does not decode"))
    }
}

impl TryFrom<String> for PublicKey {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let key = decode(&text, PUBLIC).filter(|key| key.len() == 32);
        key.map(Self).ok_or("not a public release key, which starts with ed25519:")
    }
}

impl std::fmt::Display for PublicKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{PUBLIC}{}", BASE64_STANDARD.encode(&self.0))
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
        for (name, spec, says) in [
            ("r1", unsigned.clone(), "not signed"),
            ("r2", signed.clone(), "altered"),
            ("r1", with(&signed, "later", json!(2)), "altered"),
            ("r1", with(&unsigned, "signature", json!(other.sign("r1", &unsigned))), "is trusted"),
        ] {
            assert!(
                key.public().verify(name, &spec).unwrap_err().to_string().contains(says),
                "{says}"
            );
        }
    }
}
