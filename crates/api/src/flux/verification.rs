//! The signatures that a source must have.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::LocalRef;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GitVerification {
    /// What must be signed: `HEAD`, the default, `Tag` or `TagAndHEAD`.
    #[serde(default)]
    pub mode: GitVerificationMode,
    /// A Secret of public keys: SSH keys under names that end in `.sshpub`, and OpenPGP keys under any other.
    pub secret_ref: LocalRef,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum GitVerificationMode {
    #[default]
    #[serde(rename = "HEAD")]
    Head,
    #[serde(rename = "head")]
    LowerCaseHead,
    Tag,
    #[serde(rename = "TagAndHEAD")]
    TagAndHead,
}

impl GitVerificationMode {
    pub fn covers_commit(self) -> bool {
        self != Self::Tag
    }

    pub fn covers_tag(self) -> bool {
        matches!(self, Self::Tag | Self::TagAndHead)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct OciVerification {
    /// `cosign`, the default.
    pub provider: SignatureProvider,
    /// A Secret of public keys, under names that end in `.pub`. With none, the signature is keyless.
    pub secret_ref: Option<LocalRef>,
    /// Who may have made a keyless signature; by default anyone.
    #[serde(rename = "matchOIDCIdentity")]
    pub identities: Vec<OidcIdentity>,
    /// A Secret with `trusted_root.json`, for a keyless signature; by default Sigstore's public root.
    pub trusted_root_secret_ref: Option<LocalRef>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SignatureProvider {
    #[default]
    Cosign,
    Notation,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct OidcIdentity {
    /// A regular expression for the certificate's OIDC issuer.
    pub issuer: String,
    /// A regular expression for the certificate's subject.
    pub subject: String,
}
