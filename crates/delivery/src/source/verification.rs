//! What a source's `verify` names, read from its Secrets.

use std::sync::Arc;

use farside_api::ConditionStatus::{False, True};
use farside_api::flux::{
    GitVerification, LocalRef, OciVerification, Reason, SOURCE_VERIFIED, SignatureProvider,
};
use farside_api::{Object, ObjectRef, kinds};
use farside_fetch::{CosignVerifier, GitVerifier};

use crate::context::Context;
use crate::error::{Outcome, ReconcileError, ReconcileResult, blocked, fetch_error, stalled};
use crate::status::FluxStatus;

/// A verifier, and the version of the Secret that it was made from.
pub(crate) type Versioned<T> = (T, Option<String>);

async fn secret(
    ctx: &Context<'_, impl FluxStatus>,
    reference: &LocalRef,
) -> ReconcileResult<Arc<Object>> {
    let name = ObjectRef::new(kinds::SECRET, ctx.object.namespace(), &reference.name);
    let missing = format!("{name} does not exist; create it, or correct verify");
    ctx.get_referenced(&name).await?.ok_or(blocked(Reason::VerificationError, missing))
}

/// Only a change of the Secret or the spec can mend it.
fn unusable(error: farside_fetch::FetchError) -> ReconcileError {
    fetch_error(Reason::VerificationError)(error)
        .wrap(|error| blocked(Reason::VerificationError, error))
}

pub(super) async fn git_verifier(
    ctx: &Context<'_, impl FluxStatus>,
    verify: Option<&GitVerification>,
) -> ReconcileResult<Versioned<Option<GitVerifier>>> {
    let Some(verify) = verify else { return Ok((None, None)) };
    let keys = secret(ctx, &verify.secret_ref).await?;
    let verifier = GitVerifier::new(verify.mode, &keys).map_err(unusable)?;
    Ok((Some(verifier), keys.metadata.resource_version.clone()))
}

pub(crate) async fn cosign_verifier(
    ctx: &Context<'_, impl FluxStatus>,
    verify: Option<&OciVerification>,
) -> ReconcileResult<Versioned<Option<CosignVerifier>>> {
    let Some(verify) = verify else { return Ok((None, None)) };
    if verify.provider != SignatureProvider::Cosign {
        let message = "the embedded engine does not support this verify.provider; sign with cosign, or run Flux";
        return Err(stalled(Reason::UnsupportedField, message));
    }
    let is_keyless = !verify.identities.is_empty() || verify.trusted_root_secret_ref.is_some();
    if verify.secret_ref.is_some() && is_keyless {
        let message = "verify.secretRef is for keys, and matchOIDCIdentity and trustedRootSecretRef are for keyless signatures; remove one";
        return Err(stalled(Reason::InvalidSpec, message));
    }
    let found = match verify.secret_ref.as_ref().or(verify.trusted_root_secret_ref.as_ref()) {
        Some(reference) => Some(secret(ctx, reference).await?),
        None => None,
    };
    let verifier = match found.as_deref() {
        Some(keys) if !is_keyless => CosignVerifier::with_keys(keys),
        root => CosignVerifier::keyless(root, &verify.identities),
    };
    let version = found.and_then(|secret| secret.metadata.resource_version.clone());
    Ok((Some(verifier.map_err(unusable)?), version))
}

pub(super) fn is_refusal(reason: Reason) -> bool {
    use Reason::*;
    matches!(
        reason,
        VerificationError
            | InvalidCommitSignature
            | InvalidTagSignature
            | InvalidGitObject
            | InvalidVerificationMode
    )
}

/// Sets SourceVerified by how a reconcile ended.
pub(super) fn report(ctx: &mut super::Context<'_>, is_verified: bool, outcome: &ReconcileResult) {
    match outcome {
        _ if !is_verified => ctx.remove_condition(SOURCE_VERIFIED),
        Ok(Outcome::Done) => {
            let revision = ctx.status.artifact.as_ref().map_or("", |artifact| &artifact.revision);
            let message = format!("verified the signature of {revision}");
            ctx.set_condition(SOURCE_VERIFIED, True, Reason::Succeeded, message);
        }
        Err(error @ (ReconcileError::Failed(reason, _) | ReconcileError::Blocked(reason, _)))
            if is_refusal(*reason) =>
        {
            ctx.set_condition(SOURCE_VERIFIED, False, *reason, error);
        }
        _ => {}
    }
}
