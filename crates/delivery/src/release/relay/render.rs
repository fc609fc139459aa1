//! What helm reads of a cluster while it renders. It may change nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use axum::body::Bytes;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use farside_api::{Error, Result, sha256_hex, transient};
use farside_cluster::helm_storage::Release;
use farside_cluster::{Cluster, ClusterError, SITE_UNREACHABLE_PREFIX};
use k8s_openapi::List;
use parking_lot::Mutex;

use super::cluster::RECORD_SELECTOR;
use crate::release::helm::ReleaseRequest;

/// Every render reads these.
const DISCOVERY_PATHS: [&str; 3] = ["/version", "/api", "/apis"];

/// A request of helm's: its path, and the types that it accepts.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Read(String, String);

#[derive(Clone)]
struct Answer(StatusCode, HeaderMap, Bytes);

/// The requests for a cluster's version and kinds that helm has been seen to make.
#[derive(Default)]
pub struct DiscoveryReads(Mutex<BTreeSet<Read>>);

pub struct RenderReads {
    cluster: Arc<Cluster>,
    /// The list of Secrets that stands for the release's history.
    records: Bytes,
    /// helm looks for each new object, to learn only whether it would take that over.
    needs_objects: bool,
    /// helm asks for the cluster's version and kinds several times.
    answers: Mutex<BTreeMap<Read, Answer>>,
}

/// Whether a path is that of an object or a list, and not of discovery or a schema.
fn is_for_objects(path: &str) -> bool {
    let mut parts = path.split('?').next().unwrap_or_default().split('/').skip(1);
    match parts.next() {
        Some("api") => parts.count() > 1,
        Some("apis") => parts.count() > 2,
        _ => false,
    }
}

impl RenderReads {
    pub fn new(cluster: Arc<Cluster>, change: &ReleaseRequest, takes_ownership: bool) -> Arc<Self> {
        let items = Vec::from_iter(change.previous.map(Release::outline));
        let records = serde_json::to_vec(&List { items, ..List::default() }).unwrap_or_default();
        let needs_objects = !takes_ownership || change.hints().has_lookups;
        Arc::new(Self {
            cluster,
            records: records.into(),
            needs_objects,
            answers: Mutex::default(),
        })
    }

    pub(super) async fn answer(&self, request: &Parts, path: &str) -> Result<Response> {
        if request.method != Method::GET {
            return Ok(StatusCode::METHOD_NOT_ALLOWED.into_response());
        }
        // `lookup` takes no selector.
        if path.contains(RECORD_SELECTOR) {
            let headers = [(header::CONTENT_TYPE, "application/json")];
            return Ok((headers, self.records.clone()).into_response());
        }
        if !self.needs_objects && is_for_objects(path) {
            return Ok(StatusCode::NOT_FOUND.into_response());
        }
        // Some of helm's clients ask with a timeout, and some without.
        let path = path.split_once("?timeout=").map_or(path, |(path, _)| path);
        let accept = request.headers.get(header::ACCEPT).and_then(|types| types.to_str().ok());
        let Answer(status, headers, body) =
            self.read(Read(path.into(), accept.unwrap_or("*/*").into())).await?;
        Ok((status, headers, body).into_response())
    }

    async fn read(&self, read: Read) -> Result<Answer> {
        if let Some(answer) = self.answers.lock().get(&read) {
            return Ok(answer.clone());
        }
        let encoding = if self.cluster.config().disable_compression { "identity" } else { "gzip" };
        let request = Request::get(&read.0).header(header::ACCEPT, &read.1);
        let request = request.header(header::ACCEPT_ENCODING, encoding).body(Vec::new().into());
        let fetch = async {
            let request = request.map_err(kube::Error::HttpError)?;
            let (head, body) = self.cluster.client().send(request).await?.into_parts();
            let kept = [header::CONTENT_TYPE, header::CONTENT_ENCODING, header::RETRY_AFTER];
            let kept = kept
                .into_iter()
                .filter_map(|name| Some((name.clone(), head.headers.get(name)?.clone())));
            Ok(Answer(head.status, kept.collect(), body.collect_bytes().await?))
        };
        let answer = self.cluster.send(fetch).await.map_err(|error| match error {
            ClusterError::Unreachable { cause, .. } => Error::Transient(cause),
            other => Error::transient(other),
        })?;
        // helm asks again after these.
        if !answer.0.is_server_error() && answer.0 != StatusCode::TOO_MANY_REQUESTS {
            self.answers.lock().insert(read, answer.clone());
        }
        Ok(answer)
    }

    /// Reads what helm will ask for, so that it holds no slot while a slow link answers. Tells
    /// whether that is all that it needs of the cluster.
    pub async fn prefetch(&self, discovery: &DiscoveryReads) -> Result<bool> {
        let reads = discovery.0.lock().clone();
        let is_known = !reads.is_empty();
        // One at a time, as each more connection is one more to time out when the link goes silent.
        for read in reads {
            self.read(read)
                .await
                .map_err(|error| transient!("{SITE_UNREACHABLE_PREFIX}{error}"))?;
        }
        Ok(is_known && !self.needs_objects)
    }

    pub fn record_discovery(&self, discovery: &DiscoveryReads) {
        let answers = self.answers.lock();
        let reads = answers.keys().filter(|read| DISCOVERY_PATHS.contains(&read.0.as_str()));
        discovery.0.lock().extend(reads.cloned());
    }

    /// Each read so far, with a digest of its answer.
    pub fn digests(&self) -> Vec<(Read, String)> {
        self.answers.lock().iter().map(|(read, answer)| (read.clone(), answer.digest())).collect()
    }

    /// Whether this cluster gives the answers that another gave.
    pub async fn matches(&self, digests: &[(Read, String)]) -> bool {
        for (read, digest) in digests {
            if !self.read(read.clone()).await.is_ok_and(|answer| answer.digest() == *digest) {
                return false;
            }
        }
        true
    }
}

impl Answer {
    fn digest(&self) -> String {
        format!("{} {}", self.0, sha256_hex(&self.2))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn discovery_is_told_from_objects() {
        for path in
            ["/version", "/api?timeout=1s", "/api/v1", "/apis/apps/v1", "/openapi/v3/api/v1"]
        {
            assert!(!super::is_for_objects(path), "{path}");
        }
        for path in ["/api/v1/nodes", "/apis/apps/v1/namespaces/a/deployments/b"] {
            assert!(super::is_for_objects(path), "{path}");
        }
    }
}
