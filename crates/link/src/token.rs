//! The enrolment token: a JWT, signed with a key that belongs to one site.
//!
//! The key is stored in the site's own namespace, so a tenant makes tokens with no rights beyond
//! it.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::Context;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use farside_api::release::ReleaseSpec;
use farside_api::{ObjectRef, kinds, permanent, sha256_hex};
use farside_artifacts::PublicKey;
use jiff::Timestamp;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use serde::{Deserialize, Serialize};

use crate::HttpProxy;
use crate::protocol::{HubError, Reason, SignedRelease};

const VERSION: u32 = 1;
/// Each place where a token may start costs a pass over the text.
const MAX_CANDIDATES: usize = 32;
/// Of an HS256 signature in base64.
const SIGNATURE_LENGTH: usize = 43;

/// What a token tells a node. The node keeps this for life, and the token only until it enrols.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EnrolmentConfig {
    pub site: String,
    pub tenant: String,
    /// The hub's host and port.
    pub endpoint: String,
    /// The SHA-256 of the hub's CA certificate, in hex.
    pub ca_hash: String,
    /// Absent for an attached cluster, which installs nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release_key: Option<PublicKey>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy: Option<HttpProxy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<ipnet::Ipv4Net>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gateway: Option<Ipv4Addr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dns: Vec<IpAddr>,
}

impl EnrolmentConfig {
    pub fn site_name(&self) -> ObjectRef {
        ObjectRef::new(kinds::SITE, &self.tenant, &self.site)
    }

    /// Checks that the pinned key signed the Release.
    pub fn verify_release(&self, release: &SignedRelease) -> anyhow::Result<ReleaseSpec> {
        let key = self.release_key.as_ref();
        let key = key.context("the node's token has no release key, so it installs nothing")?;
        key.verify(&release.name, &release.spec)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Claims {
    v: u32,
    #[serde(rename = "jti")]
    pub id: String,
    #[serde(rename = "iat", with = "jiff::fmt::serde::timestamp::second::required")]
    pub issued: Timestamp,
    #[serde(rename = "exp", with = "jiff::fmt::serde::timestamp::second::required")]
    pub expires: Timestamp,
    /// Tells a key that was replaced from a signature that was forged.
    kid: String,
    #[serde(flatten)]
    pub enrolment: EnrolmentConfig,
}

/// A secret, so it has no `Debug` and no `Display`.
#[derive(Clone)]
pub struct Token {
    text: String,
    pub claims: Claims,
}

fn key_id(key: &[u8]) -> String {
    sha256_hex(key)[..8].into()
}

impl Token {
    pub fn mint(
        enrolment: EnrolmentConfig,
        key: &[u8],
        issued: Timestamp,
        expires: Timestamp,
    ) -> anyhow::Result<Self> {
        let id = crate::random_hex(6);
        let claims = Claims { v: VERSION, id, issued, expires, kid: key_id(key), enrolment };
        let key = EncodingKey::from_secret(key)?;
        let text = jsonwebtoken::encode(&Header::new(Algorithm::HS256), &claims, &key)?;
        Ok(Self { text, claims })
    }

    /// The token in a text, bare or within user data, however it was wrapped. It is not verified.
    pub fn find_in(text: &str) -> farside_api::Result<Self> {
        let text: String = text.chars().filter(|c| !c.is_whitespace()).collect();
        let mut failure = "it holds no token; `farside site token` prints one";
        for (start, _) in text.match_indices("eyJ").take(MAX_CANDIDATES) {
            let is_base64 = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
            let candidate = text[start..].split(|c| !is_base64(c)).next().unwrap_or_default();
            let [header, payload, signature, ..] = candidate.split('.').collect::<Vec<_>>()[..]
            else {
                failure = "its token is cut short; copy all of it";
                continue;
            };
            let decoded = BASE64_URL_SAFE_NO_PAD.decode(payload).ok();
            match decoded.and_then(|json| serde_json::from_slice::<Claims>(&json).ok()) {
                Some(claims) if claims.v > VERSION => {
                    return Err(permanent!("its token is for a later Farside; use a newer image"));
                }
                Some(claims) => {
                    let signature = signature.get(..SIGNATURE_LENGTH).unwrap_or(signature);
                    return Ok(Self { text: format!("{header}.{payload}.{signature}"), claims });
                }
                None => failure = "its token is damaged; copy it again",
            }
        }
        Err(permanent!("{failure}"))
    }

    pub fn expose(&self) -> &str {
        &self.text
    }

    /// Checks that `key` signed this token, and that it is still good.
    pub fn verify(&self, key: &[u8], revoked: &str, now: Timestamp) -> Result<(), HubError> {
        let refuse = |reason, cause: &str| {
            Err(HubError::new(reason, format!("{cause}; make a new one with `farside site token`")))
        };
        let mut validation = Validation::new(Algorithm::HS256);
        validation.validate_exp = false;
        let verified = DecodingKey::from_secret(key).and_then(|key| {
            jsonwebtoken::decode::<serde_json::Value>(&self.text, &key, &validation)
        });
        let Claims { id, expires, kid, .. } = &self.claims;
        if self.text.ends_with('.') {
            refuse(Reason::TokenUnsigned, "the token is not signed")
        } else if *kid != key_id(key) {
            refuse(
                Reason::TokenRevoked,
                "the token is not from the site's present key: all its tokens were revoked, or it is another site's",
            )
        } else if verified.is_err() {
            refuse(Reason::TokenAltered, "the token's signature does not match, so it was altered")
        } else if revoked.split_whitespace().any(|revoked| revoked == id) {
            refuse(Reason::TokenRevoked, &format!("the token {id} was revoked"))
        } else if now >= *expires {
            let message = format!("the token {id} expired at {expires:.0}, by the hub's clock");
            refuse(Reason::TokenExpired, &message)
        } else {
            Ok(())
        }
    }
}
