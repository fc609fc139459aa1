//! HTTP for sources. Credentials go only to the source's own origin, and never into a message.

use std::collections::HashMap;

use farside_api::flux::Reason;
use farside_cluster::root_cause;
use parking_lot::Mutex;
use reqwest::{Certificate, Client, Identity, RequestBuilder, Response, StatusCode};
use url::{Host, Url};

use super::Keys;
use super::registry::{Registry, api_url};
use crate::halt::Halt;

pub(super) const MAX_DOWNLOAD_BYTES: usize = 256 << 20;
const MAX_CLIENTS: usize = 64;

/// Clients, kept because making one reads every trusted certificate.
#[derive(Default)]
pub(crate) struct Web(Mutex<HashMap<Route, Client>>);

#[derive(PartialEq, Eq, Hash)]
struct Route {
    authority: Option<Vec<u8>>,
    identity: Option<Vec<u8>>,
    is_loopback: bool,
}

pub(super) enum Credentials {
    None,
    Basic(String, String),
    Bearer(String),
}

pub(crate) struct Remote {
    pub url: Url,
    /// Sends the credentials to any origin.
    pub passes_credentials: bool,
    pub(super) client: Client,
    credentials: Credentials,
}

pub(super) fn parse_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or(
        "must start with http:// or https://; for Git, ssh://; or with `type: oci`, oci://",
    )?;
    if url.password().is_some() || !url.username().is_empty() {
        return Err("holds credentials; move them to a Secret, and name it in spec.secretRef");
    }
    Ok(url)
}

fn refused(why: String) -> Halt {
    Halt::Blocked(Reason::AuthenticationFailed, why)
}

impl Web {
    pub(super) fn remote(&self, url: Url, keys: &Keys) -> Result<Remote, Halt> {
        let credentials = keys.credentials(&url).map_err(refused)?;
        self.remote_with(url, keys, credentials)
    }

    pub async fn file(&self, url: &str, keys: &Keys) -> Result<Vec<u8>, Halt> {
        let url = super::checked_url(parse_url(url))?;
        Ok(self.remote(url.clone(), keys)?.get(url, Reason::Failed).await?.0)
    }

    /// `repository` is `HOST/PATH`.
    pub fn registry(
        &self,
        repository: &str,
        is_insecure: bool,
        keys: &Keys,
    ) -> Result<Registry, Halt> {
        let url = super::checked_url(api_url(&format!("oci://{repository}"), is_insecure))?;
        Ok(Registry::new(self.remote(url, keys)?))
    }

    pub(super) fn remote_with(
        &self,
        url: Url,
        keys: &Keys,
        credentials: Credentials,
    ) -> Result<Remote, Halt> {
        let is_loopback = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        let route = Route { authority: keys.authority(), identity: keys.identity(), is_loopback };
        let client = self.client(route).map_err(|error| {
            refused(format!(
                "cannot set up TLS; check the certificates in {}: {}",
                keys.name(),
                root_cause(&error)
            ))
        })?;
        Ok(Remote { url, passes_credentials: false, client, credentials })
    }

    fn client(&self, route: Route) -> reqwest::Result<Client> {
        let mut clients = self.0.lock();
        if let Some(client) = clients.get(&route) {
            return Ok(client.clone());
        }
        // Some Git hosts serve their protocol only to an agent whose name starts so.
        let mut builder =
            Client::builder().user_agent(concat!("git/farside-", env!("CARGO_PKG_VERSION")));
        if let Some(authority) = &route.authority {
            builder = builder.tls_certs_merge(Certificate::from_pem_bundle(authority)?);
        }
        if let Some(identity) = &route.identity {
            builder = builder.identity(Identity::from_pem(identity)?);
        }
        let client = if route.is_loopback { builder.no_proxy() } else { builder }.build()?;
        if clients.len() >= MAX_CLIENTS {
            clients.clear();
        }
        clients.insert(route, client.clone());
        Ok(client)
    }
}

impl Remote {
    /// An address relative to the source's folder.
    pub fn at(&self, relative: &str) -> Result<Url, String> {
        let mut folder = self.url.clone();
        folder.set_path(&format!("{}/", self.url.path().trim_end_matches('/')));
        folder
            .join(relative)
            .map_err(|error| format!("an address that it lists is not a URL: {error}"))
    }

    /// Gives the body, and the address that any redirects led to.
    pub async fn get(&self, url: Url, reason: Reason) -> Result<(Vec<u8>, Url), Halt> {
        let response =
            send(self.signed_for(self.client.get(url.clone()), &url), &url, reason).await?;
        let landed = response.url().clone();
        Ok((body(response, reason).await?, landed))
    }

    pub async fn post(
        &self,
        url: Url,
        content_type: &str,
        content: Vec<u8>,
        reason: Reason,
    ) -> Result<Vec<u8>, Halt> {
        let request =
            self.client.post(url.clone()).header("content-type", content_type).body(content);
        body(send(self.signed_for(request, &url), &url, reason).await?, reason).await
    }

    fn signed_for(&self, request: RequestBuilder, url: &Url) -> RequestBuilder {
        if url.origin() == self.url.origin() || self.passes_credentials {
            self.signed(request)
        } else {
            request
        }
    }

    pub(super) fn signed(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.credentials {
            Credentials::None => request,
            Credentials::Basic(user, password) => request.basic_auth(user, Some(password)),
            Credentials::Bearer(token) => request.bearer_auth(token),
        }
    }
}

fn failure(url: &Url, reason: Reason, why: &str) -> Halt {
    // A query may hold a signature.
    Halt::Failed(
        reason,
        format!("cannot fetch {}{}: {why}", url.origin().ascii_serialization(), url.path()),
    )
}

pub(super) async fn send(
    request: RequestBuilder,
    url: &Url,
    reason: Reason,
) -> Result<Response, Halt> {
    request.send().await.map_err(|error| failure(url, reason, &root_cause(&error.without_url())))
}

/// The body of a success.
pub(super) async fn body(mut response: Response, reason: Reason) -> Result<Vec<u8>, Halt> {
    let url = response.url().clone();
    match response.status() {
        status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
            return Err(failure(
                &url,
                Reason::AuthenticationFailed,
                &format!("{status}; check spec.secretRef"),
            ));
        }
        status if !status.is_success() => {
            return Err(failure(&url, reason, &format!("{status}; check spec.url")));
        }
        _ => {}
    }
    let broken = |error: reqwest::Error| failure(&url, reason, &root_cause(&error.without_url()));
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(broken)? {
        if body.len() + chunk.len() > MAX_DOWNLOAD_BYTES {
            return Err(failure(&url, reason, "it is larger than 256 MiB"));
        }
        body.extend(chunk);
    }
    Ok(body)
}
