//! OCIRepository. Its artifact is one layer of a manifest.

use std::time::Duration;

use farside_api::flux::{LayerOperation, OciRef, OciRepositorySpec, Reason, SourceStatus, given};
use farside_api::{Kind, kinds};
use farside_manifest::Tree;
use regex::Regex;

use super::registry::{Registry, api_url};
use super::{Fetched, Keys, checked_url, ignore, refresh};
use crate::driver::{Delivery, Outcome};
use crate::halt::Halt;
use crate::pass::Pass;
use crate::tool::off_thread;
use farside_manifest::VersionRange;

#[derive(Default)]
pub(crate) struct OciRepository;

enum Wanted<'a> {
    Exact(&'a str),
    Range(&'a str, VersionRange, Regex),
}

impl<'a> Wanted<'a> {
    fn of(reference: &'a OciRef) -> Result<Self, String> {
        Ok(match (given(&reference.digest), given(&reference.semver)) {
            (Some(digest), _) => Self::Exact(digest),
            (None, Some(range)) => Self::Range(
                range,
                VersionRange::parse(range).map_err(|why| format!("spec.ref.semver: {why}"))?,
                Regex::new(given(&reference.semver_filter).unwrap_or_default())
                    .map_err(|_| "spec.ref.semverFilter is not a regular expression")?,
            ),
            (None, None) => Self::Exact(given(&reference.tag).unwrap_or("latest")),
        })
    }

    async fn resolve(&self, registry: &mut Registry) -> Result<String, Halt> {
        match self {
            Self::Exact(reference) => Ok((*reference).into()),
            Self::Range(text, range, filter) => {
                let versions =
                    registry.versions().await?.into_iter().filter(|tag| filter.is_match(tag));
                let lacking = || {
                    registry
                        .failed(format_args!("it has no tag in the range {text}; correct spec.ref"))
                };
                range.highest_semver(versions, |tag| tag).ok_or_else(lacking)
            }
        }
    }
}

impl Delivery for OciRepository {
    type Spec = OciRepositorySpec;
    type Status = SourceStatus;
    const KIND: Kind = kinds::OCI_REPOSITORY;

    fn interval(spec: &Self::Spec) -> Duration {
        spec.interval.0
    }

    async fn deliver(
        &mut self,
        pass: &mut Pass<'_, SourceStatus>,
        spec: &Self::Spec,
    ) -> Result<Outcome, Halt> {
        let wanted =
            Wanted::of(&spec.reference).map_err(|why| Halt::Stalled(Reason::InvalidSpec, why))?;
        let url = checked_url(api_url(&spec.url, spec.insecure))?;
        let keys = Keys::of(pass, pass.object.namespace(), &spec.secret_ref, &spec.cert_secret_ref)
            .await?;
        let mut registry = Registry::new(pass.engine.web.remote(url, &keys)?);
        let fetch = |stored: Option<String>| async move {
            let reference = wanted.resolve(&mut registry).await?;
            let (manifest, digest) = registry.manifest(&reference).await?;
            let revision =
                if reference == digest { digest } else { format!("{reference}@{digest}") };
            if stored.as_ref() == Some(&revision) {
                return Ok(Fetched { revision, content: None });
            }
            let mut layer =
                registry.layer(&manifest, given(&spec.layer_selector.media_type)).await?;
            if spec.layer_selector.operation == LayerOperation::Extract {
                let patterns = spec.ignore.clone();
                let filter = move || {
                    ignore::pack(
                        Tree::unpack(&layer).map_err(|e| e.to_string())?,
                        patterns.as_deref(),
                    )
                };
                layer = off_thread(filter).await.map_err(|why| registry.failed(why))?;
            }
            Ok(Fetched { revision, content: Some(layer) })
        };
        refresh(pass, &spec.url, &keys, spec.timeout, fetch).await
    }
}
