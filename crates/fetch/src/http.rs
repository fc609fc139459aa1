//! HTTP. Credentials go only to the source's own origin, and never into a message.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use farside_api::{Result, permanent, transient};
use farside_cluster::innermost_error;
use parking_lot::Mutex;
use reqwest::{Certificate, Client, Identity, RequestBuilder, Response, StatusCode};
use url::{Host, Url};

use crate::secrets::Credentials;
use crate::{FetchError, FetchResult, Fetcher, SourceSecrets};

pub(crate) const MAX_DOWNLOAD_BYTES: usize = 256 << 20;
const MAX_CLIENTS: usize = 64;
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// Making a client reads every trusted certificate.
#[derive(Default)]
pub(crate) struct ClientCache(Mutex<HashMap<ClientConfig, Client>>);

#[derive(PartialEq, Eq, Hash)]
struct ClientConfig {
    ca_bundle: Option<Vec<u8>>,
    identity: Option<Vec<u8>>,
    bypasses_proxy: bool,
}

/// The client of one source, with its URL and credentials.
pub struct HttpClient {
    pub url: Url,
    /// Sends the credentials to any origin.
    pub(crate) pass_credentials: bool,
    pub(crate) inner: Client,
    credentials: Credentials,
}

pub fn http_url(text: &str) -> FetchResult<Url> {
    parse_url(text).map_err(FetchError::InvalidUrl)
}

pub(crate) fn parse_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let mut url = url.ok_or(
        "must start with http:// or https://; for Git, ssh://; or with `type: oci`, oci://",
    )?;
    // Azure DevOps puts the organisation's name there. The Secret's user is the one that counts.
    if url.password().is_some() || url.set_username("").is_err() {
        return Err("holds credentials; move them to a Secret, and name it in spec.secretRef");
    }
    Ok(url)
}

impl ClientCache {
    fn get(&self, config: ClientConfig) -> reqwest::Result<Client> {
        let mut clients = self.0.lock();
        if let Some(client) = clients.get(&config) {
            return Ok(client.clone());
        }
        // Some Git hosts serve their protocol only to an agent whose name starts so.
        let mut builder =
            Client::builder().user_agent(concat!("git/farside-", env!("CARGO_PKG_VERSION")));
        if let Some(ca_bundle) = &config.ca_bundle {
            builder = builder.tls_certs_merge(Certificate::from_pem_bundle(ca_bundle)?);
        }
        if let Some(identity) = &config.identity {
            builder = builder.identity(Identity::from_pem(identity)?);
        }
        let client = if config.bypasses_proxy { builder.no_proxy() } else { builder }.build()?;
        if clients.len() >= MAX_CLIENTS {
            clients.clear();
        }
        clients.insert(config, client.clone());
        Ok(client)
    }
}

impl HttpClient {
    pub fn new(fetcher: &Fetcher, url: Url, secrets: &SourceSecrets) -> FetchResult<Self> {
        let credentials = secrets.credentials(&url)?;
        Self::with_credentials(fetcher, url, secrets, credentials)
    }

    /// Takes only the certificates from `secrets`.
    pub(crate) fn with_credentials(
        fetcher: &Fetcher,
        url: Url,
        secrets: &SourceSecrets,
        credentials: Credentials,
    ) -> FetchResult<Self> {
        let is_loopback = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        let bypasses_proxy = is_loopback && !fetcher.proxies_loopback;
        let ca_bundle = secrets.ca_bundle();
        let config = ClientConfig { ca_bundle, identity: secrets.tls_identity(), bypasses_proxy };
        let inner = fetcher.clients.get(config).map_err(|error| {
            let cause = innermost_error(&error);
            FetchError::InvalidSecret(format!(
                "cannot set up TLS; check the certificates in {secrets}: {cause}"
            ))
        })?;
        Ok(Self { url, pass_credentials: false, inner, credentials })
    }

    /// Resolves an address against the source's URL, taken as a folder.
    pub(crate) fn join(&self, address: &str) -> Result<Url> {
        let mut folder = self.url.clone();
        folder.set_path(&format!("{}/", self.url.path().trim_end_matches('/')));
        let url = folder.join(address);
        let mut url =
            url.map_err(|error| permanent!("an address that it lists is not a URL: {error}"))?;
        // The source's query may be its credential, such as a signature.
        if url.query().is_none()
            && url.origin() == self.url.origin()
            && Url::parse(address).is_err()
        {
            url.set_query(self.url.query());
        }
        Ok(url)
    }

    /// The body at an address, which may be relative to the source's URL.
    pub async fn get(&self, address: &str) -> FetchResult<Vec<u8>> {
        read_body(self.send_get(address).await?).await
    }

    pub(crate) async fn send_get(&self, address: &str) -> FetchResult<Response> {
        let url = self.join(address)?;
        send(self.authorize_for(self.inner.get(url.clone()), &url), &url).await
    }

    pub(crate) async fn post(&self, url: Url, mime: &str, body: Vec<u8>) -> FetchResult<Vec<u8>> {
        let request = self.inner.post(url.clone()).header("content-type", mime).body(body);
        read_body(send(self.authorize_for(request, &url), &url).await?).await
    }

    fn authorize_for(&self, request: RequestBuilder, url: &Url) -> RequestBuilder {
        let is_trusted = url.origin() == self.url.origin() || self.pass_credentials;
        if is_trusted { self.authorize(request) } else { request }
    }

    pub(crate) fn authorize(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.credentials {
            Credentials::None => request,
            Credentials::Basic(user, password) => request.basic_auth(user, Some(password)),
            Credentials::Bearer(token) => request.bearer_auth(token),
        }
    }
}

impl Fetcher {
    /// Starts to download a body of any size, or gives `None` if the server does not have it.
    /// Errors name neither the URL's path nor its login, which may be secret.
    pub async fn open(&self, url: &str) -> Result<Option<Download>> {
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or(permanent!("its address must start with http:// or https://"))?;
        let client = HttpClient::new(self, url.clone(), &None.into())?;
        let address = url.origin().ascii_serialization();
        let failed = |error| transient!("cannot fetch it: {}", cause(error));
        let response = unless_stalled("server", client.inner.get(url).send()).await?;
        let response = response.map_err(failed)?;
        match response.status() {
            StatusCode::NOT_FOUND | StatusCode::GONE => Ok(None),
            status if status.is_success() => {
                Ok(Some(Download { response, peer: "server", address }))
            }
            status => Err(transient!("cannot fetch it: {status}; check the address")),
        }
    }
}

/// A body that is read chunk by chunk, with no limit on its size.
pub struct Download {
    pub(crate) response: Response,
    /// What messages call the server, and its address.
    pub(crate) peer: &'static str,
    pub(crate) address: String,
}

impl Download {
    pub fn content_length(&self) -> Option<u64> {
        self.response.content_length()
    }

    pub async fn chunk(&mut self) -> FetchResult<Option<Bytes>> {
        let failed = |error| FetchError::Failed(format!("{}: {}", self.address, cause(error)));
        unless_stalled(self.peer, self.response.chunk()).await?.map_err(failed)
    }
}

pub(crate) async fn unless_stalled<T>(peer: &str, work: impl Future<Output = T>) -> Result<T> {
    let result = tokio::time::timeout(STALL_TIMEOUT, work).await;
    result.map_err(|_| transient!("the {peer} has stopped answering"))
}

pub(crate) fn cause(error: reqwest::Error) -> String {
    innermost_error(&error.without_url())
}

fn cannot_fetch(url: &Url, cause: &str) -> String {
    // A query may hold a signature.
    format!("cannot fetch {}{}: {cause}", url.origin().ascii_serialization(), url.path())
}

pub(crate) async fn send(request: RequestBuilder, url: &Url) -> FetchResult<Response> {
    request.send().await.map_err(|error| FetchError::Failed(cannot_fetch(url, &cause(error))))
}

pub(crate) fn check_status(response: &Response) -> FetchResult<()> {
    let status = response.status();
    let message = |field| cannot_fetch(response.url(), &format!("{status}; check spec.{field}"));
    match status.as_u16() {
        200..300 => Ok(()),
        401 | 403 => Err(FetchError::Unauthorized(message("secretRef"))),
        429 => Err(FetchError::Failed(cannot_fetch(
            response.url(),
            &format!("{status}; log in with spec.secretRef, or raise spec.interval"),
        ))),
        _ => Err(FetchError::Failed(message("url"))),
    }
}

/// The body of a successful response.
pub(crate) async fn read_body(mut response: Response) -> FetchResult<Vec<u8>> {
    check_status(&response)?;
    let url = response.url().clone();
    let failed = |cause: &str| FetchError::Failed(cannot_fetch(&url, cause));
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| failed(&cause(error)))? {
        if body.len() + chunk.len() > MAX_DOWNLOAD_BYTES {
            return Err(failed("it is larger than 256 MiB"));
        }
        body.extend(chunk);
    }
    Ok(body)
}
