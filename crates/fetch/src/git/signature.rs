//! The OpenPGP or SSH signature of a commit or a tag.

use farside_api::Object;
use farside_api::flux::{GitVerificationMode, Reason};
use gix_hash::{Kind, ObjectId};
use gix_object::{CommitRefIter, TagRef, TagRefIter};
use pgp::composed::{Deserializable, DetachedSignature, SignedPublicKey};
use pgp::packet::{Signature, SignatureType};
use pgp::types::{KeyDetails, Timestamp};
use russh::keys::ssh_key::authorized_keys::Entry;
use russh::keys::ssh_key::{PublicKey, SshSig};

use super::checkout::ReadObject;
use crate::secrets::text_entries;
use crate::{FetchError, FetchResult};

const SSH_SUFFIX: &str = ".sshpub";
const PGP_HEADER: &str = "-----BEGIN PGP PUBLIC KEY BLOCK-----";

pub struct GitVerifier {
    mode: GitVerificationMode,
    /// The Secret that the keys are from.
    secret: String,
    pgp_keys: Vec<SignedPublicKey>,
    ssh_keys: Vec<PublicKey>,
}

fn pgp_keys(text: &str) -> Option<Vec<SignedPublicKey>> {
    let mut keys = Vec::new();
    for (start, _) in text.match_indices(PGP_HEADER) {
        let (block, _) = SignedPublicKey::from_string_many(&text[start..]).ok()?;
        keys.extend(block.collect::<Result<Vec<_>, _>>().ok()?);
    }
    Some(keys).filter(|keys| !keys.is_empty())
}

fn ssh_keys(text: &str) -> Option<Vec<PublicKey>> {
    let lines =
        text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| Some(line.parse::<Entry>().ok()?.public_key().clone())).collect()
}

/// By the newest of a key's self-signatures.
fn has_expired<'a>(key: &impl KeyDetails, bindings: impl Iterator<Item = &'a Signature>) -> bool {
    let newest = bindings.max_by_key(|binding| binding.created().map(Timestamp::as_secs));
    let lifetime = newest.and_then(|binding| binding.key_expiration_time()?.as_secs());
    lifetime.is_some_and(|seconds| {
        key.created_at().as_secs().saturating_add(seconds) < Timestamp::now().as_secs()
    })
}

/// By the key or one of its subkeys, neither of which may be revoked or have expired.
fn is_signed_by(key: &SignedPublicKey, signature: &DetachedSignature, data: &[u8]) -> bool {
    let primary = &key.primary_key;
    let certifications = key.details.users.iter().flat_map(|user| &user.signatures);
    let own = certifications.chain(&key.details.direct_signatures).filter(|certification| {
        certification.issuer_key_id().contains(&&primary.legacy_key_id())
            || certification.issuer_fingerprint().contains(&&primary.fingerprint())
    });
    if !key.details.revocation_signatures.is_empty() || has_expired(primary, own) {
        return false;
    }
    signature.verify(primary, data).is_ok()
        || key.public_subkeys.iter().any(|subkey| {
            let bindings = &subkey.signatures;
            signature.verify(&subkey.key, data).is_ok()
                && subkey.verify_bindings(primary).is_ok()
                && bindings
                    .iter()
                    .all(|binding| binding.typ() == Some(SignatureType::SubkeyBinding))
                && bindings.iter().any(|binding| binding.key_flags().sign())
                && !has_expired(&subkey.key, bindings.iter())
        })
}

impl GitVerifier {
    pub fn new(mode: GitVerificationMode, secret: &Object) -> FetchResult<Self> {
        let name = secret.object_ref().to_string();
        let mut verifier = Self { mode, secret: name, pgp_keys: Vec::new(), ssh_keys: Vec::new() };
        for (key, text) in text_entries(secret) {
            let invalid = |expected: &str| {
                let message = format!("{key} in {} is not {expected}", secret.object_ref());
                FetchError::Unverified(Reason::VerificationError, message)
            };
            if key.ends_with(SSH_SUFFIX) {
                let expected = "a list of SSH public keys; give one on each line";
                verifier.ssh_keys.extend(ssh_keys(&text).ok_or_else(|| invalid(expected))?);
            } else {
                let expected = "an OpenPGP public key; use `gpg --export --armor`, or for SSH keys, a name that ends in .sshpub";
                verifier.pgp_keys.extend(pgp_keys(&text).ok_or_else(|| invalid(expected))?);
            }
        }
        Ok(verifier)
    }

    /// `tag` is the name that selected the commit, and the object that it points to.
    pub(super) fn verify(
        &self,
        read: &mut impl ReadObject,
        commit: ObjectId,
        tag: Option<(String, ObjectId)>,
    ) -> FetchResult<()> {
        let refuse = |reason, message: String| Err(FetchError::Unverified(reason, message));
        if self.mode.covers_tag() {
            let Some((name, id)) = tag else {
                let message = "spec.verify.mode needs a tag; name one in spec.ref".into();
                return refuse(Reason::InvalidVerificationMode, message);
            };
            let object = read(id)?;
            // A server could offer a signed tag under another name, or with another commit.
            let is_it = TagRef::from_bytes(&object, Kind::Sha1)
                .is_ok_and(|tag| tag.name == name && tag.target() == commit);
            let Some((signature, data)) = TagRefIter::signature(&object).filter(|_| is_it) else {
                let message =
                    format!("the tag {name} is not signed; make it with `git tag --sign`");
                return refuse(Reason::InvalidGitObject, message);
            };
            if !self.accepts(signature.data, &data.to_bstring()) {
                return refuse(
                    Reason::InvalidTagSignature,
                    self.refusal(&format!("the tag {name}")),
                );
            }
        }
        if self.mode.covers_commit() {
            let object = read(commit)?;
            let signed = CommitRefIter::signature(&object, Kind::Sha1).ok().flatten();
            if !signed.is_some_and(|(signature, data)| self.accepts(&signature, &data.to_bstring()))
            {
                let message = self.refusal(&format!("the commit {commit}"));
                return refuse(Reason::InvalidCommitSignature, message);
            }
        }
        Ok(())
    }

    fn refusal(&self, what: &str) -> String {
        format!("{what} is not signed by a valid key in {}; sign it, or add its key", self.secret)
    }

    fn accepts(&self, signature: &[u8], data: &[u8]) -> bool {
        if let Ok(signature) = SshSig::from_pem(signature) {
            return self.ssh_keys.iter().any(|key| key.verify("git", data, &signature).is_ok());
        }
        DetachedSignature::from_armor_single(signature).is_ok_and(|(signature, _)| {
            matches!(signature.signature.typ(), Some(SignatureType::Binary | SignatureType::Text))
                && self.pgp_keys.iter().any(|key| is_signed_by(key, &signature, data))
        })
    }
}
