//! Where the hub fetches a package and its images.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::flux::LocalRef;
use crate::{Digest, Result, permanent};

/// One version of a plain chart.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ChartSource {
    /// A Helm repository's address, or `oci://HOST/PATH` without the chart's name.
    pub repository: String,
    /// The chart's name.
    pub name: String,
    /// Its exact version.
    pub version: String,
    /// Reaches an OCI registry over plain HTTP.
    #[serde(default)]
    pub insecure: bool,
}

/// A folder in Git that kustomize builds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GitSource {
    /// The repository's HTTP, HTTPS or SSH address.
    pub url: String,
    /// A tag, or a whole commit id. A branch would change sites with no change here.
    #[serde(rename = "ref")]
    pub reference: String,
    /// The folder; by default the top.
    pub path: Option<String>,
}

/// An image that the hub stores for sites.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Image {
    /// As pods name it, with its registry's host and a tag or digest.
    pub name: String,
    /// Its manifest's digest. Nothing is fetched while the hub's store has that.
    pub digest: Option<Digest>,
    /// The name under which the hub fetches it, if that is another.
    pub from: Option<String>,
    /// A Secret with the registry's login, its `ca.crt`, or both.
    pub secret_ref: Option<LocalRef>,
    /// Reaches the registry over plain HTTP.
    #[serde(default)]
    pub insecure: bool,
}

/// An image in the hub's store.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StoredImage {
    /// As pods name it.
    pub name: String,
    /// Its manifest's digest.
    pub digest: Digest,
}

/// `HOST/PATH:TAG`, or `HOST/PATH@DIGEST`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ImageName<'a> {
    /// With the host.
    pub repository: &'a str,
    /// The digest if it has one, else the tag.
    pub reference: &'a str,
}

impl<'a> ImageName<'a> {
    pub fn parse(name: &'a str) -> Result<Self> {
        let parse = || {
            let (tagged, digest) = name.split_once('@').map_or((name, None), |(a, b)| (a, Some(b)));
            let tag = tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
            let repository = tag.map_or(tagged, |(repository, _)| repository);
            let (host, _) = repository.split_once('/')?;
            let is_valid_part = |part: &str| {
                part.starts_with(|c: char| c.is_ascii_alphanumeric())
                    && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-:".contains(c))
            };
            let reference = digest.or(tag.map(|(_, tag)| tag))?;
            let is_valid = (host.contains(['.', ':']) || host == "localhost")
                && repository.split('/').chain([reference]).all(is_valid_part);
            is_valid.then_some(Self { repository, reference })
        };
        parse().ok_or_else(|| {
            permanent!("{name:?} must be written as HOST/PATH:TAG or HOST/PATH@DIGEST")
        })
    }
}

impl fmt::Display for ImageName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.reference.contains(':') { '@' } else { ':' };
        write!(f, "{}{separator}{}", self.repository, self.reference)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_a_host_and_a_tag_or_digest() {
        for (name, parsed) in [
            ("r.test/a/b:1.2", Some("r.test/a/b:1.2")),
            ("r:5000/a:1@sha256:ab", Some("r:5000/a@sha256:ab")),
            ("localhost/a@sha256:ab", Some("localhost/a@sha256:ab")),
            ("r:5000/a", None),
            ("library/a:1", None),
            ("r.test/../a:1", None),
            ("-r.test/a:1", None),
            ("r.test/a:1?x", None),
        ] {
            let found = ImageName::parse(name).ok().map(|name| name.to_string());
            assert_eq!(found.as_deref(), parsed, "{name}");
        }
    }
}
