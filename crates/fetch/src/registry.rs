//! An OCI registry's API. It goes through `http`, whose limits and care for credentials hold.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use farside_api::{Digest, sha256_hex};
use oci_spec::distribution::Reference;
use reqwest::header::{ACCEPT, CONTENT_TYPE, LINK, LOCATION, WWW_AUTHENTICATE};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::Deserialize;
use url::Url;

use crate::http::{check_status, parse_url, read_body, send, unless_stalled};
use crate::{Download, FetchError, FetchResult, Fetcher, HttpClient, SourceSecrets, http_url};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json";
const INDEX_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.docker.distribution.manifest.list.v2+json";
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_PAGES: usize = 1000;

/// One repository of a registry.
pub struct Registry {
    client: HttpClient,
    auth: Auth,

    /// The actions in a token's scope.
    actions: &'static str,
}

/// What the registry's challenge has asked for.
enum Auth {
    Anonymous,
    Credentials,
    Token(String),
}

#[derive(Default, Deserialize)]
pub(crate) struct TokenResponse {
    pub token: Option<String>,
    access_token: Option<String>,
}

#[derive(Default, Deserialize)]
struct TagList {
    tags: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct ArtifactManifest {
    pub layers: Vec<Descriptor>,
    /// An index has these instead.
    pub manifests: Vec<Descriptor>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    pub media_type: Option<String>,
    pub digest: Option<String>,
    platform: Option<Platform>,
    #[serde(default)]
    pub annotations: BTreeMap<String, String>,
}

/// Where the API of the repository `oci://HOST/PATH` is.
pub fn registry_url(url: &str, is_insecure: bool) -> FetchResult<Url> {
    let parts =
        url.strip_prefix("oci://").and_then(|rest| rest.trim_end_matches('/').split_once('/'));
    let (host, path) = parts.ok_or(FetchError::InvalidUrl("must be written as oci://HOST/PATH"))?;
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    if !path.split('/').all(is_name) {
        let cause = "must name a repository alone; a tag or digest goes in spec.ref";
        return Err(FetchError::InvalidUrl(cause));
    }
    // Docker Hub's short name is not its API's host, and its official images are under library/.
    let parsed = format!("{host}/{path}").parse::<Reference>().ok().filter(|_| host.contains('.'));
    let (host, path) =
        parsed.as_ref().map_or((host, path), |name| (name.resolve_registry(), name.repository()));
    http_url(&format!("{}://{host}/v2/{path}", if is_insecure { "http" } else { "https" }))
}

/// One parameter of a WWW-Authenticate header.
fn challenge_parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    challenge.split_once(&format!("{name}=\""))?.1.split('"').next()
}

fn check_pushed(response: Response) -> FetchResult<Response> {
    match response.status() {
        status if status.is_success() => Ok(response),
        status => Err(FetchError::Failed(format!(
            "the registry answered {status}; check the name, and log in to it"
        ))),
    }
}

impl Registry {
    /// `url` is what [`registry_url`] gives.
    pub fn new(fetcher: &Fetcher, url: Url, secrets: &SourceSecrets) -> FetchResult<Self> {
        let client = HttpClient::new(fetcher, url, secrets)?;
        Ok(Self { client, auth: Auth::Anonymous, actions: "pull" })
    }

    /// An error that names this repository.
    pub fn error(&self, cause: impl std::fmt::Display) -> FetchError {
        FetchError::Failed(format!("{}: {cause}", self.client.url))
    }

    async fn get(&mut self, path: &str) -> FetchResult<Response> {
        self.request(Method::GET, path, |request| request).await
    }

    async fn request(
        &mut self,
        method: Method,
        path: &str,
        build: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> FetchResult<Response> {
        let url = self.client.join(path).map_err(|error| self.error(error))?;
        loop {
            let request = self.client.inner.request(method.clone(), url.clone());
            let request = build(request.header(ACCEPT, format!("{INDEX_TYPES}, {MANIFEST_TYPES}")));
            let request = match &self.auth {
                _ if url.origin() != self.client.url.origin() => request,
                Auth::Anonymous => request,
                Auth::Credentials => self.client.authorize(request),
                Auth::Token(token) => request.bearer_auth(token),
            };
            let response = send(request, &url).await?;
            let is_anonymous = matches!(self.auth, Auth::Anonymous);
            if response.status() != StatusCode::UNAUTHORIZED || !is_anonymous {
                return Ok(response);
            }
            let header = response.headers().get(WWW_AUTHENTICATE);
            self.auth = match header.and_then(|header| header.to_str().ok()) {
                Some(challenge) if challenge.to_lowercase().starts_with("bearer ") => {
                    Auth::Token(self.fetch_token(challenge).await?)
                }
                _ => Auth::Credentials,
            };
        }
    }

    async fn fetch_token(&self, challenge: &str) -> FetchResult<String> {
        let url = &self.client.url;
        let realm = challenge_parameter(challenge, "realm").and_then(|realm| parse_url(realm).ok());
        let realm = realm.filter(|realm| realm.scheme() == "https" || url.scheme() == "http");
        let mut realm =
            realm.ok_or_else(|| self.error("it names no token service that may be used"))?;
        let path = url.path().trim_start_matches("/v2/");
        let scope = format!("repository:{path}:{}", self.actions);
        let service = challenge_parameter(challenge, "service").map(|name| ("service", name));
        realm.query_pairs_mut().append_pair("scope", &scope).extend_pairs(service);
        let request = self.client.authorize(self.client.inner.get(realm.clone()));
        let body = read_body(send(request, &realm).await?).await?;
        let TokenResponse { token, access_token } =
            serde_json::from_slice(&body).unwrap_or_default();
        token.or(access_token).ok_or_else(|| self.error("its token service gave no token"))
    }

    /// Helm writes a version's `+` as `_` in a tag; these have the `+`.
    pub async fn tags(&mut self) -> FetchResult<Vec<String>> {
        let mut tags = Vec::new();
        let mut query = String::from("n=1000");
        for _ in 0..MAX_PAGES {
            let response = self.get(&format!("tags/list?{query}")).await?;
            let link = response.headers().get(LINK).and_then(|link| link.to_str().ok());
            let next =
                link.and_then(|link| Some(link.split_once('?')?.1.split_once('>')?.0.to_owned()));
            let page: TagList =
                serde_json::from_slice(&read_body(response).await?).unwrap_or_default();
            tags.extend(page.tags.iter().map(|tag| tag.replace('_', "+")));
            let Some(next) = next else { return Ok(tags) };
            query = next;
        }
        Err(self.error("its list of tags does not end"))
    }

    fn manifest_path(&self, reference: &str) -> FetchResult<String> {
        let reference = reference.replace('+', "_");
        if !reference.chars().all(|c| c.is_ascii_alphanumeric() || "._-:".contains(c))
            || reference.starts_with('.')
        {
            return Err(self.error(format!("{reference:?} is neither a tag nor a digest")));
        }
        Ok(format!("manifests/{reference}"))
    }

    /// The digest of a tag, if the registry tells it. Unlike a download, asking is not rate limited.
    pub async fn digest(&mut self, reference: &str) -> FetchResult<Option<String>> {
        let path = self.manifest_path(reference)?;
        let response = self.request(Method::HEAD, &path, |request| request).await?;
        let digest = response.headers().get("docker-content-digest");
        let digest = digest.filter(|_| response.status().is_success());
        Ok(digest.and_then(|digest| digest.to_str().ok()).map(String::from))
    }

    /// The manifest or the index of a tag or a digest, and its digest.
    pub async fn manifest(&mut self, reference: &str) -> FetchResult<(Vec<u8>, String)> {
        let response = self.get(&self.manifest_path(reference)?).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Err(self.error(format!("it has no {reference}; push that, or name another")));
        }
        let manifest = read_body(response).await?;
        let digest = format!("sha256:{}", sha256_hex(&manifest));
        if reference.contains(':') && reference != digest {
            return Err(self.error(format!("it sent {digest} for {reference}")));
        }
        Ok((manifest, digest))
    }

    /// A manifest that may well not be there, as that of signatures. It is then empty.
    pub(crate) async fn optional_manifest(
        &mut self,
        reference: &str,
    ) -> FetchResult<ArtifactManifest> {
        let response = self.get(&self.manifest_path(reference)?).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(ArtifactManifest::default());
        }
        Ok(serde_json::from_slice(&read_body(response).await?).unwrap_or_default())
    }

    /// The manifests that refer to one. A registry that has no API for those keeps them under a tag.
    pub(crate) async fn referrers(&mut self, digest: &Digest) -> FetchResult<Vec<Descriptor>> {
        let response = self.get(&format!("referrers/{digest}")).await?;
        let index = match response.status() {
            StatusCode::OK => {
                serde_json::from_slice(&read_body(response).await?).unwrap_or_default()
            }
            _ => self.optional_manifest(&format!("sha256-{}", digest.hex())).await?,
        };
        Ok(index.manifests)
    }

    /// An image may have an index of platforms in place of a manifest.
    pub async fn manifest_or_index(&mut self, reference: &str) -> FetchResult<Vec<u8>> {
        Ok(unless_stalled("registry", self.manifest(reference)).await??.0)
    }

    /// The first layer of the `wanted` media type, or of any.
    pub async fn layer(&mut self, manifest: &[u8], wanted: Option<&str>) -> FetchResult<Vec<u8>> {
        let mut manifest: ArtifactManifest = serde_json::from_slice(manifest).unwrap_or_default();
        // As in Flux, an index stands for its entry for linux/amd64, or for no platform.
        let is_default = |entry: &&Descriptor| {
            entry
                .platform
                .as_ref()
                .is_none_or(|platform| platform.os == "linux" && platform.architecture == "amd64")
        };
        if let Some(digest) =
            manifest.manifests.iter().find(is_default).and_then(|entry| entry.digest.clone())
        {
            manifest = serde_json::from_slice(&self.manifest(&digest).await?.0).unwrap_or_default();
        }
        let mut layers = manifest.layers;
        layers.retain(|layer| wanted.is_none() || layer.media_type.as_deref() == wanted);
        let digest = layers.into_iter().next().and_then(|layer| layer.digest);
        let Some(Ok(digest)) = digest.map(Digest::try_from) else {
            let media_type = wanted.unwrap_or("any type");
            return Err(self.error(format!("it has no layer of {media_type}")));
        };
        self.read_blob(&digest).await
    }

    pub(crate) async fn read_blob(&mut self, digest: &Digest) -> FetchResult<Vec<u8>> {
        let layer = read_body(self.get(&format!("blobs/{digest}")).await?).await?;
        if sha256_hex(&layer) != digest.hex() {
            let cause = format!("its layer is not {digest}; it is damaged or was altered");
            return Err(self.error(cause));
        }
        Ok(layer)
    }

    /// Starts to download a blob of any size. The caller checks its digest.
    pub async fn blob(&mut self, digest: &Digest) -> FetchResult<Download> {
        // A token may not outlast the blob before.
        self.auth = Auth::Anonymous;
        let response = unless_stalled("registry", self.get(&format!("blobs/{digest}"))).await??;
        check_status(&response)?;
        Ok(Download { response, peer: "registry", address: self.client.url.to_string() })
    }

    /// Uploads the blobs, and then the manifest that lists them.
    pub async fn push(
        mut self,
        tag: &str,
        blobs: Vec<Vec<u8>>,
        media_type: &str,
        manifest: &[u8],
    ) -> FetchResult<()> {
        self.actions = "pull,push";
        for blob in blobs.into_iter().map(Bytes::from) {
            // A token may not outlast the blob before.
            self.auth = Auth::Anonymous;
            let start = self.request(Method::POST, "blobs/uploads/", |request| request.body(""));
            let started = check_pushed(start.await?)?;
            let location = started.headers().get(LOCATION).and_then(|header| header.to_str().ok());
            let url = location.and_then(|location| started.url().join(location).ok());
            let mut url = url.ok_or_else(|| self.error("it names no place to upload to"))?;
            url.query_pairs_mut().append_pair("digest", &Digest::sha256(&blob).to_string());
            let build = |request: RequestBuilder| {
                let request = request.header(CONTENT_TYPE, "application/octet-stream");
                request.timeout(UPLOAD_TIMEOUT).body(blob.clone())
            };
            check_pushed(self.request(Method::PUT, url.as_str(), build).await?)?;
        }
        self.auth = Auth::Anonymous;
        let build =
            |put: RequestBuilder| put.header(CONTENT_TYPE, media_type).body(manifest.to_vec());
        check_pushed(self.request(Method::PUT, &format!("manifests/{tag}"), build).await?).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repository_is_asked_for_where_flux_would_ask() {
        let bare: Reference = "nginx".parse().unwrap();
        let short = bare.registry();
        let api = bare.resolve_registry();
        assert_ne!(short, api);
        for (given, asked) in [
            (format!("{short}/nginx"), format!("{api}/v2/library/nginx")),
            (format!("{short}/team/chart/"), format!("{api}/v2/team/chart")),
            (format!("{api}/nginx"), format!("{api}/v2/library/nginx")),
            ("registry.example/nginx".into(), "registry.example/v2/nginx".into()),
            ("registry.example:5000/a/B".into(), "registry.example:5000/v2/a/B".into()),
            ("registry/nginx".into(), "registry/v2/nginx".into()),
        ] {
            let url = registry_url(&format!("oci://{given}"), false).unwrap();
            assert_eq!(url.as_str(), format!("https://{asked}"));
        }
    }

    #[test]
    fn the_login_with_the_longest_path_that_covers_a_repository_wins() {
        let entries =
            ["r.example", "r.example/team", "https://r.example/team/core/", "r.example/z"];
        let auths: serde_json::Value = entries
            .iter()
            .map(|key| (*key, serde_json::json!({"username": key, "password": "p"})))
            .collect();
        let config = serde_json::json!({"auths": auths}).to_string();
        for (repository, entry) in [
            ("r.example/team/core/upf", 2),
            ("r.example/team/upf", 1),
            ("r.example/teams/upf", 0),
            ("r.example", 0),
        ] {
            let (user, _) = farside_cluster::registry_login(&config, repository).unwrap();
            assert_eq!(user, entries[entry], "{repository}");
        }
    }

    #[test]
    fn a_login_under_any_of_a_registrys_names_is_found() {
        let bare: Reference = "nginx".parse().unwrap();
        let short = bare.registry();
        let api = bare.resolve_registry();
        for (key, is_found) in
            [(short, true), (&format!("https://{api}/v1/"), true), ("registry.example", false)]
        {
            let config = serde_json::json!({"auths": {key: {"username": "u", "password": "p"}}});
            let login = farside_cluster::registry_login(&config.to_string(), api);
            assert_eq!(login.is_some(), is_found, "{key}");
        }
    }
}
