//! OCIRepository. Its artifact is one layer of a manifest.

use std::time::Duration;

use farside_api::flux::{
    LayerOperation, OciRef, OciRepositorySpec, Reason, SourceStatus, non_empty,
};
use farside_api::{Digest, Error, Kind, Result, kinds, permanent};
use farside_fetch::local::run_blocking;
use farside_fetch::{CosignVerifier, FetchResult, Fetched, Registry, ignore, registry_url};
use farside_manifest::{Tree, VersionRange};
use regex::Regex;

use super::{Context, own_secrets, reconcile_artifact, verification};
use crate::controller::FluxReconciler;
use crate::error::{ReconcileResult, fetch_error, invalid_spec};

#[derive(Default)]
pub(crate) struct OciRepositoryReconciler;

/// The field of `spec.ref` that takes precedence.
enum OciSelector<'a> {
    TagOrDigest(&'a str),
    Semver { text: &'a str, range: VersionRange, filter: Regex },
}

impl<'a> OciSelector<'a> {
    fn new(reference: &'a OciRef) -> Result<Self> {
        Ok(match (non_empty(&reference.digest), non_empty(&reference.semver)) {
            (Some(digest), _) => Self::TagOrDigest(digest),
            (None, Some(text)) => Self::Semver {
                text,
                range: VersionRange::parse(text)
                    .map_err(|cause| permanent!("spec.ref.semver: {cause}"))?,
                filter: Regex::new(non_empty(&reference.semver_filter).unwrap_or_default())
                    .map_err(|_| permanent!("spec.ref.semverFilter is not a regular expression"))?,
            },
            (None, None) => Self::TagOrDigest(non_empty(&reference.tag).unwrap_or("latest")),
        })
    }

    async fn resolve(&self, registry: &mut Registry) -> FetchResult<String> {
        match self {
            Self::TagOrDigest(reference) => Ok((*reference).into()),
            Self::Semver { text, range, filter } => {
                let tags = registry.tags().await?.into_iter().filter(|tag| filter.is_match(tag));
                range.highest_semver(tags, |tag| tag).ok_or_else(|| {
                    registry.error(format!("it has no tag in the range {text}; correct spec.ref"))
                })
            }
        }
    }
}

impl FluxReconciler for OciRepositoryReconciler {
    type Spec = OciRepositorySpec;
    type Status = SourceStatus;
    const KIND: Kind = kinds::OCI_REPOSITORY;

    fn interval(spec: &Self::Spec) -> Duration {
        spec.interval.0
    }

    async fn reconcile(&mut self, ctx: &mut Context<'_>, spec: &Self::Spec) -> ReconcileResult {
        let failed = fetch_error(Reason::OCIArtifactPullFailed);
        let selector = OciSelector::new(&spec.reference).map_err(invalid_spec)?;
        let url = registry_url(&spec.url, spec.insecure).map_err(failed)?;
        let secrets = own_secrets(ctx, &spec.secret_ref, &spec.cert_secret_ref).await?;
        let registry = Registry::new(&ctx.engine.fetcher, url, &secrets).map_err(failed)?;
        let outcome = async {
            let (verifier, keys) = verification::cosign_verifier(ctx, spec.verify.as_ref()).await?;
            let fetch = async |stored| {
                pull(registry, &selector, spec, verifier, stored).await.map_err(failed)
            };
            reconcile_artifact(ctx, &spec.url, &secrets, keys, spec.timeout, fetch).await
        };
        let outcome = outcome.await;
        verification::report(ctx, spec.verify.is_some(), &outcome);
        outcome
    }
}

async fn pull(
    mut registry: Registry,
    selector: &OciSelector<'_>,
    spec: &OciRepositorySpec,
    verifier: Option<CosignVerifier>,
    stored: Option<String>,
) -> FetchResult<Fetched> {
    let reference = selector.resolve(&mut registry).await?;
    let revision_of =
        |digest: String| if reference == digest { digest } else { format!("{reference}@{digest}") };
    if let Some(revision) = stored.clone()
        && registry.digest(&reference).await?.map(revision_of) == stored
    {
        return Ok(Fetched { revision, content: None });
    }
    let (manifest, digest) = registry.manifest(&reference).await?;
    let revision = revision_of(digest);
    if stored.as_ref() == Some(&revision) {
        return Ok(Fetched { revision, content: None });
    }
    if let Some(verifier) = verifier {
        verifier.verify(&mut registry, &Digest::sha256(&manifest)).await?;
    }
    let mut layer = registry.layer(&manifest, non_empty(&spec.layer_selector.media_type)).await?;
    if spec.layer_selector.operation == LayerOperation::Extract {
        let patterns = spec.ignore.clone();
        let repack = run_blocking(move || {
            ignore::pack(Tree::unpack(&layer).map_err(Error::permanent)?, patterns.as_deref())
        });
        layer = repack.await.map_err(|error| registry.error(error))?;
    }
    Ok(Fetched { revision, content: Some(layer) })
}
