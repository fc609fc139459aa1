//! Reading an OCI registry, and pushing Farside's own image. It goes through `web`, so its limits and its care for credentials hold.

use bytes::Bytes;
use farside_api::flux::Reason;
use farside_api::{Digest, sha256_hex};
use farside_artifacts::{Blobs, Image, MAX_MANIFEST_BYTES, Manifest};
use oci_spec::distribution::Reference;
use reqwest::header::{ACCEPT, CONTENT_TYPE, LINK, LOCATION, WWW_AUTHENTICATE};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde_json::Value;
use url::Url;

use super::web::{Remote, body, parse_url, send};
use crate::halt::Halt;
use crate::tool::{disk_error, off_thread};

pub(crate) const CHART_LAYER: &str = "application/vnd.cncf.helm.chart.content.v1.tar+gzip";
const MANIFESTS: &str = "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json";
const INDEXES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.docker.distribution.manifest.list.v2+json";
/// With more than this, an index is no image of one platform.
const MAX_MANIFESTS: usize = 32;
const STALL_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);
const UPLOAD_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(3600);
const MAX_PAGES: usize = 1000;
const FAILED: Reason = Reason::OCIArtifactPullFailed;

/// One repository of a registry.
pub(crate) struct Registry {
    remote: Remote,
    pass: Pass,
    accepts: String,
    /// What a token is asked for.
    actions: &'static str,
}

/// What the registry has asked for.
enum Pass {
    None,
    Credentials,
    Token(String),
}

/// Where the API of the repository `oci://HOST/PATH` is.
pub(crate) fn api_url(url: &str, is_insecure: bool) -> Result<Url, &'static str> {
    let parts =
        url.strip_prefix("oci://").and_then(|rest| rest.trim_end_matches('/').split_once('/'));
    let (host, path) = parts.ok_or("must be written as oci://HOST/PATH")?;
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    if !path.split('/').all(is_name) {
        return Err("must name a repository alone; a tag or digest goes in spec.ref");
    }
    // Docker Hub's short name is not its API's host, and its own images lie one folder down.
    let usual = format!("{host}/{path}").parse::<Reference>().ok().filter(|_| host.contains('.'));
    let (host, path) =
        usual.as_ref().map_or((host, path), |own| (own.resolve_registry(), own.repository()));
    parse_url(&format!("{}://{host}/v2/{path}", if is_insecure { "http" } else { "https" }))
}

/// One parameter of a WWW-Authenticate header.
fn parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    challenge.split_once(&format!("{name}=\""))?.1.split('"').next()
}

impl Registry {
    pub fn new(remote: Remote) -> Self {
        Self { remote, pass: Pass::None, accepts: MANIFESTS.into(), actions: "pull" }
    }

    pub fn failed(&self, why: impl std::fmt::Display) -> Halt {
        Halt::Failed(FAILED, format!("{}: {why}", self.remote.url))
    }

    async fn get(&mut self, relative: &str) -> Result<Response, Halt> {
        self.ask(Method::GET, relative, |request| request).await
    }

    async fn ask(
        &mut self,
        method: Method,
        relative: &str,
        fill: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, Halt> {
        let url = self.remote.at(relative).map_err(|why| self.failed(why))?;
        loop {
            let request = fill(
                self.remote
                    .client
                    .request(method.clone(), url.clone())
                    .header(ACCEPT, &self.accepts),
            );
            let request = match &self.pass {
                _ if url.origin() != self.remote.url.origin() => request,
                Pass::None => request,
                Pass::Credentials => self.remote.signed(request),
                Pass::Token(token) => request.bearer_auth(token),
            };
            let response = send(request, &url, FAILED).await?;
            if response.status() != StatusCode::UNAUTHORIZED || !matches!(self.pass, Pass::None) {
                return Ok(response);
            }
            let challenge =
                response.headers().get(WWW_AUTHENTICATE).and_then(|header| header.to_str().ok());
            self.pass = match challenge
                .filter(|challenge| challenge.to_lowercase().starts_with("bearer "))
            {
                Some(challenge) => Pass::Token(self.token(challenge).await?),
                None => Pass::Credentials,
            };
        }
    }

    async fn token(&self, challenge: &str) -> Result<String, Halt> {
        let realm = parameter(challenge, "realm").and_then(|realm| parse_url(realm).ok());
        let realm =
            realm.filter(|realm| realm.scheme() == "https" || self.remote.url.scheme() == "http");
        let mut realm =
            realm.ok_or_else(|| self.failed("it names no token service that may be used"))?;
        let scope = format!(
            "repository:{}:{}",
            self.remote.url.path().trim_start_matches("/v2/"),
            self.actions
        );
        realm
            .query_pairs_mut()
            .append_pair("scope", &scope)
            .extend_pairs(parameter(challenge, "service").map(|name| ("service", name)));
        let request = self.remote.signed(self.remote.client.get(realm.clone()));
        let answer = body(send(request, &realm, FAILED).await?, FAILED).await?;
        let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
        let token = answer["token"].as_str().or(answer["access_token"].as_str());
        Ok(token.ok_or_else(|| self.failed("its token service gave no token"))?.into())
    }

    /// Helm writes a version's `+` as `_` in a tag; these have the `+`.
    pub async fn versions(&mut self) -> Result<Vec<String>, Halt> {
        let (mut versions, mut query) = (Vec::new(), String::from("n=1000"));
        for _ in 0..MAX_PAGES {
            let response = self.get(&format!("tags/list?{query}")).await?;
            let link = response.headers().get(LINK).and_then(|link| link.to_str().ok());
            let next =
                link.and_then(|link| Some(link.split_once('?')?.1.split_once('>')?.0.to_owned()));
            let page: Value =
                serde_json::from_slice(&body(response, FAILED).await?).unwrap_or_default();
            let tags = page["tags"].as_array().into_iter().flatten().filter_map(Value::as_str);
            versions.extend(tags.map(|tag| tag.replace('_', "+")));
            match next {
                Some(next) => query = next,
                None => return Ok(versions),
            }
        }
        Err(self.failed("its list of tags does not end"))
    }

    /// The manifest of a tag or a digest, and its digest.
    pub async fn manifest(&mut self, reference: &str) -> Result<(Value, String), Halt> {
        let (bytes, digest) = self.manifest_text(reference).await?;
        Ok((serde_json::from_slice(&bytes).unwrap_or_default(), digest))
    }

    async fn manifest_text(&mut self, reference: &str) -> Result<(Vec<u8>, String), Halt> {
        let reference = reference.replace('+', "_");
        if !reference.chars().all(|c| c.is_ascii_alphanumeric() || "._-:".contains(c))
            || reference.starts_with('.')
        {
            return Err(self.failed(format_args!("{reference:?} is neither a tag nor a digest")));
        }
        let response = self.get(&format!("manifests/{reference}")).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Err(
                self.failed(format_args!("it has no {reference}; push that, or name another"))
            );
        }
        let bytes = body(response, FAILED).await?;
        let digest = format!("sha256:{}", sha256_hex(&bytes));
        if reference.contains(':') && reference != digest {
            return Err(self.failed(format_args!("it sent {digest} for {reference}")));
        }
        Ok((bytes, digest))
    }

    async fn soon<T>(work: impl Future<Output = Result<T, Halt>>) -> Result<T, Halt> {
        let outcome = tokio::time::timeout(STALL_TIMEOUT, work).await;
        outcome.map_err(|_| Halt::failed(FAILED, "the registry has stopped answering"))?
    }

    /// Copies an image to a store, and gives its digest. Blobs that are there are not fetched.
    pub async fn copy_image(mut self, reference: &str, to: &Blobs) -> Result<Digest, Halt> {
        self.accepts = format!("{INDEXES}, {MANIFESTS}");
        let (mut wanted, mut root) = (vec![reference.to_owned()], None);
        for _ in 0..MAX_MANIFESTS {
            let Some(reference) = wanted.pop() else { break };
            let (text, _) = Self::soon(self.manifest_text(&reference)).await?;
            let manifest =
                Manifest::parse(&text).filter(|_| text.len() as u64 <= MAX_MANIFEST_BYTES);
            let manifest =
                manifest.ok_or_else(|| self.failed("it has no image for Linux on x86-64"))?;
            for (digest, size) in manifest.blobs.iter().filter(|(digest, _)| !to.has(digest)) {
                self.copy_blob(digest, *size, to).await?;
            }
            wanted.extend(manifest.manifests.iter().map(Digest::to_string));
            let digest = Digest::of(&text);
            to.put(&digest, &text).map_err(|error| self.failed(disk_error(error)))?;
            root.get_or_insert(digest);
        }
        root.filter(|root| to.image(root).is_ok())
            .ok_or_else(|| self.failed("its index has too many parts"))
    }

    async fn copy_blob(&mut self, digest: &Digest, size: u64, to: &Blobs) -> Result<(), Halt> {
        // A token may not outlast the blob before.
        self.pass = Pass::None;
        let mut response = Self::soon(self.get(&format!("blobs/{digest}"))).await?;
        if !response.status().is_success() {
            return body(response, FAILED).await.map(drop);
        }
        let failed = |why: std::io::Error| self.failed(format_args!("its blob {digest}: {why}"));
        let mut blob = to.receive(digest).map_err(failed)?;
        blob.start_over().map_err(failed)?;
        let broken =
            |error: reqwest::Error| self.failed(farside_cluster::root_cause(&error.without_url()));
        while let Some(chunk) = Self::soon(async { response.chunk().await.map_err(broken) }).await?
            && blob.received() < size
        {
            blob.write(&chunk).map_err(failed)?;
        }
        off_thread(move || blob.finish().map_err(|why| why.to_string()))
            .await
            .map_err(|why| self.failed(why))
    }

    pub async fn push(
        mut self,
        tag: &str,
        Image { layer, config, manifest }: Image,
    ) -> Result<(), Halt> {
        self.actions = "pull,push";
        let taken = |response: Response| match response.status() {
            status if status.is_success() => Ok(response),
            status => Err(Halt::failed(
                FAILED,
                format!("the registry answered {status}; check the name, and log in to it"),
            )),
        };
        for blob in [layer, config].map(Bytes::from) {
            // A token may not outlast the blob before.
            self.pass = Pass::None;
            let opened =
                taken(self.ask(Method::POST, "blobs/uploads/", |own| own.body("")).await?)?;
            let place = opened
                .headers()
                .get(LOCATION)
                .and_then(|own| opened.url().join(own.to_str().ok()?).ok());
            let mut place = place.ok_or_else(|| self.failed("it names no place to upload to"))?;
            place.query_pairs_mut().append_pair("digest", &Digest::of(&blob).to_string());
            let fill = |own: RequestBuilder| {
                own.header(CONTENT_TYPE, "application/octet-stream")
                    .timeout(UPLOAD_TIMEOUT)
                    .body(blob.clone())
            };
            taken(self.ask(Method::PUT, place.as_str(), fill).await?)?;
        }
        self.pass = Pass::None;
        let fill = |own: RequestBuilder| {
            own.header(CONTENT_TYPE, Image::MEDIA_TYPE).body(manifest.clone())
        };
        taken(self.ask(Method::PUT, &format!("manifests/{tag}"), fill).await?).map(drop)
    }

    /// The first layer of a type, or of any.
    pub async fn layer(
        &mut self,
        manifest: &Value,
        media_type: Option<&str>,
    ) -> Result<Vec<u8>, Halt> {
        let mut layers = manifest["layers"].as_array().into_iter().flatten();
        let layer =
            layers.find(|layer| media_type.is_none_or(|wanted| layer["mediaType"] == wanted));
        let digest =
            layer.and_then(|layer| Digest::try_from(layer["digest"].as_str()?.to_owned()).ok());
        let digest = digest.ok_or_else(|| {
            self.failed(format_args!("it has no layer of {}", media_type.unwrap_or("any type")))
        })?;
        let bytes = body(self.get(&format!("blobs/{digest}")).await?, FAILED).await?;
        if sha256_hex(&bytes) != digest.hex() {
            return Err(self
                .failed(format_args!("its layer is not {digest}; it is damaged or was altered")));
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repository_is_asked_for_where_flux_would_ask() {
        let bare: Reference = "nginx".parse().unwrap();
        let (short, api) = (bare.registry(), bare.resolve_registry());
        assert_ne!(short, api);
        for (given, asked) in [
            (format!("{short}/nginx"), format!("{api}/v2/library/nginx")),
            (format!("{short}/team/chart/"), format!("{api}/v2/team/chart")),
            (format!("{api}/nginx"), format!("{api}/v2/library/nginx")),
            ("registry.example/nginx".into(), "registry.example/v2/nginx".into()),
            ("registry.example:5000/a/B".into(), "registry.example:5000/v2/a/B".into()),
            ("registry/nginx".into(), "registry/v2/nginx".into()),
        ] {
            let url = api_url(&format!("oci://{given}"), false).unwrap();
            assert_eq!(url.as_str(), format!("https://{asked}"));
        }
    }

    #[test]
    fn a_login_under_any_of_a_registrys_names_is_found() {
        let bare: Reference = "nginx".parse().unwrap();
        let (short, api) = (bare.registry(), bare.resolve_registry());
        for (key, is_found) in
            [(short, true), (&format!("https://{api}/v1/"), true), ("registry.example", false)]
        {
            let config = serde_json::json!({"auths": {key: {"username": "u", "password": "p"}}});
            let login = farside_cluster::registry_login(&config.to_string(), api);
            assert_eq!(login.is_some(), is_found, "{key}");
        }
    }
}
