//! A Helm repository's index, cut down to what choosing and fetching a chart needs.

use std::collections::BTreeMap;

use farside_api::{Error, Result, permanent};
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ChartVersion {
    pub version: String,
    /// In a registry, the digest of its manifest if that is pinned.
    pub url: String,
    /// In hex.
    pub sha256: Option<String>,
}

impl ChartVersion {
    /// In a registry, a chart's tag is all there is to know.
    pub fn from_tag(version: String) -> Self {
        Self { version, url: String::new(), sha256: None }
    }

    /// What to ask a registry for.
    pub(crate) fn reference(&self) -> &str {
        if self.url.is_empty() { &self.version } else { &self.url }
    }
}

/// Turns index.yaml into JSON.
/// Entries that lack a version or an address are left out, as Helm leaves them.
pub fn compact(index: &[u8]) -> Result<Vec<u8>> {
    let mut documents = farside_manifest::parse_rendered(index).map_err(Error::permanent)?;
    let index = documents.pop().unwrap_or_default();
    if !index["apiVersion"].is_string() {
        return Err(permanent!("it is not a chart repository's index; check spec.url"));
    }
    let entry = |entry: &serde_json::Value| {
        let digest = entry["digest"].as_str().filter(|digest| !digest.is_empty());
        Some(ChartVersion {
            version: entry["version"].as_str()?.into(),
            url: entry["urls"][0].as_str()?.into(),
            sha256: digest.map(|digest| digest.trim_start_matches("sha256:").to_lowercase()),
        })
    };
    let charts = index["entries"].as_object().into_iter().flatten();
    let charts: BTreeMap<_, Vec<_>> = charts
        .map(|(name, entries)| {
            (name, entries.as_array().into_iter().flatten().filter_map(entry).collect())
        })
        .collect();
    serde_json::to_vec(&charts).map_err(Error::permanent)
}

/// The versions of one chart in what [`compact`] made.
pub fn chart_versions(index: &[u8], chart: &str) -> Result<Vec<ChartVersion>> {
    let mut index = serde_json::Deserializer::from_slice(index);
    index.deserialize_map(OneChart(chart)).map_err(Error::permanent)
}

/// Skips the other charts, which may be thousands.
struct OneChart<'a>(&'a str);

impl<'de> Visitor<'de> for OneChart<'_> {
    type Value = Vec<ChartVersion>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("charts by name")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut charts: A) -> Result<Vec<ChartVersion>, A::Error> {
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
