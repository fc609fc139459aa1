//! HelmRepository. Its artifact is the index, cut down to what choosing and fetching a chart needs.

use std::collections::BTreeMap;
use std::time::Duration;

use farside_api::flux::{HelmRepositorySpec, HelmRepositoryType, Reason, SourceStatus};
use farside_api::{Kind, kinds, sha256_hex};
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::registry::api_url;
use super::web::parse_url;
use super::{Fetched, Keys, checked_url, refresh};
use crate::driver::{Delivery, Outcome};
use crate::halt::Halt;
use crate::pass::Pass;
use crate::tool::off_thread;

#[derive(Default)]
pub(crate) struct HelmRepository;

/// One version of a chart.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub version: String,
    pub url: String,
    /// In hex.
    pub sha256: Option<String>,
}

impl Listing {
    /// In a registry, a chart's tag is all there is to know.
    pub fn tagged(version: String) -> Self {
        Self { version, url: String::new(), sha256: None }
    }
}

impl Delivery for HelmRepository {
    type Spec = HelmRepositorySpec;
    type Status = SourceStatus;
    const KIND: Kind = kinds::HELM_REPOSITORY;

    fn interval(spec: &Self::Spec) -> Duration {
        spec.interval.map_or(Duration::from_secs(60), |interval| interval.0)
    }

    async fn deliver(
        &mut self,
        pass: &mut Pass<'_, SourceStatus>,
        spec: &Self::Spec,
    ) -> Result<Outcome, Halt> {
        let keys = Keys::of(pass, pass.object.namespace(), &spec.secret_ref, &spec.cert_secret_ref)
            .await?;
        if spec.type_ == HelmRepositoryType::Oci {
            let url = api_url(&format!("{}/chart", spec.url.trim_end_matches('/')), spec.insecure);
            pass.engine.web.remote(checked_url(url)?, &keys)?;
            pass.status.artifact = None;
            pass.succeed(
                Reason::Succeeded,
                "a registry has no index; its charts are fetched as they are needed",
            );
            return Ok(Outcome::Idle);
        }
        let remote = &pass.engine.web.remote(checked_url(parse_url(&spec.url))?, &keys)?;
        let fetch = |stored: Option<String>| async move {
            let unusable = |why| {
                Halt::Failed(
                    Reason::IndexationFailed,
                    format!("index.yaml at {}: {why}", remote.url),
                )
            };
            let (index, _) =
                remote.get(remote.at("index.yaml").map_err(unusable)?, Reason::Failed).await?;
            let revision = format!("sha256:{}", sha256_hex(&index));
            if stored.as_ref() == Some(&revision) {
                return Ok(Fetched { revision, content: None });
            }
            let content = off_thread(move || compact(&index)).await.map_err(unusable)?;
            Ok(Fetched { revision, content: Some(content) })
        };
        refresh(pass, remote.url.as_str(), &keys, spec.timeout, fetch).await
    }
}

/// Entries that lack a version or an address are left out, as Helm leaves them.
pub(super) fn compact(index: &[u8]) -> Result<Vec<u8>, String> {
    let index = farside_manifest::parse_rendered(index)
        .map_err(|e| e.to_string())?
        .pop()
        .unwrap_or_default();
    if !index["apiVersion"].is_string() {
        return Err("it is not a chart repository's index; check spec.url".into());
    }
    let listing = |entry: &serde_json::Value| {
        let digest = entry["digest"].as_str().filter(|digest| !digest.is_empty());
        Some(Listing {
            version: entry["version"].as_str()?.into(),
            url: entry["urls"][0].as_str()?.into(),
            sha256: digest.map(|digest| digest.trim_start_matches("sha256:").to_lowercase()),
        })
    };
    let charts = index["entries"].as_object().into_iter().flatten();
    let charts: BTreeMap<_, Vec<_>> = charts
        .map(|(name, entries)| {
            (name, entries.as_array().into_iter().flatten().filter_map(listing).collect())
        })
        .collect();
    serde_json::to_vec(&charts).map_err(|e| e.to_string())
}

/// The versions of one chart in an artifact.
pub(crate) fn listings(artifact: &[u8], chart: &str) -> serde_json::Result<Vec<Listing>> {
    serde_json::Deserializer::from_slice(artifact).deserialize_map(OneChart(chart))
}

/// Passes over the other charts, which may be thousands.
struct OneChart<'a>(&'a str);

impl<'de> Visitor<'de> for OneChart<'_> {
    type Value = Vec<Listing>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("charts by name")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut charts: A) -> Result<Vec<Listing>, A::Error> {
        let mut versions = Vec::new();
        while let Some(name) = charts.next_key::<String>()? {
            if name == self.0 {
                versions = charts.next_value()?;
            } else {
                charts.next_value::<IgnoredAny>()?;
            }
        }
        Ok(versions)
    }
}
