//! HTTP for sources. Credentials go only to the source's own origin, and never into a message.

use std::collections::HashMap;

use farside_api::Object;
use farside_api::flux::Reason;
use farside_cluster::{data_of, root_cause};
use parking_lot::Mutex;
use reqwest::{Certificate, Client, RequestBuilder, StatusCode};
use url::{Host, Url};

use crate::halt::Halt;

const MAX_DOWNLOAD_BYTES: usize = 256 << 20;
const MAX_CLIENTS: usize = 64;

/// Clients, kept because making one reads every trusted certificate.
#[derive(Default)]
pub(crate) struct Web(Mutex<HashMap<Route, Client>>);

#[derive(PartialEq, Eq, Hash)]
struct Route {
    authority: Option<Vec<u8>>,
    is_loopback: bool,
}

enum Credentials {
    None,
    Basic(String, String),
    Bearer(String),
}

pub(crate) struct Remote {
    pub url: Url,
    pub secret_version: Option<String>,
    /// Sends the credentials to any origin.
    pub passes_credentials: bool,
    client: Client,
    credentials: Credentials,
}

pub(super) fn parse_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url =
        url.ok_or("must start with http:// or https://; the embedded engine supports no other")?;
    if url.password().is_some() || !url.username().is_empty() {
        return Err("holds credentials; move them to a Secret, and name it in spec.secretRef");
    }
    Ok(url)
}

impl Web {
    pub(super) fn remote(&self, url: Url, secret: Option<&Object>) -> Result<Remote, String> {
        let data = |key| data_of(secret?, key);
        let text = |key| {
            Some(String::from_utf8_lossy(&data(key)?).trim_end_matches(['\r', '\n']).to_owned())
        };
        let name = secret.map(|secret| secret.reference().to_string()).unwrap_or_default();
        let authority = data("ca.crt").or_else(|| data("caFile"));
        let credentials = match (text("bearerToken"), text("username"), text("password")) {
            (Some(token), ..) => Credentials::Bearer(token),
            (_, Some(user), Some(password)) => Credentials::Basic(user, password),
            (_, None, None) if secret.is_none() || authority.is_some() => Credentials::None,
            _ => {
                return Err(format!(
                    "{name} needs the keys username and password, or bearerToken, or ca.crt"
                ));
            }
        };
        let is_loopback = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        let client = (self.client(Route { authority, is_loopback })).map_err(|error| {
            format!("cannot set up TLS; check ca.crt in {name}: {}", root_cause(&error))
        })?;
        let secret_version = secret.and_then(|secret| secret.metadata.resource_version.clone());
        Ok(Remote { url, secret_version, passes_credentials: false, client, credentials })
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
        self.send(self.client.get(url.clone()), url, reason).await
    }

    pub async fn post(
        &self,
        url: Url,
        content_type: &str,
        body: Vec<u8>,
        reason: Reason,
    ) -> Result<Vec<u8>, Halt> {
        let request = self.client.post(url.clone()).header("content-type", content_type).body(body);
        Ok(self.send(request, url, reason).await?.0)
    }

    async fn send(
        &self,
        request: RequestBuilder,
        url: Url,
        reason: Reason,
    ) -> Result<(Vec<u8>, Url), Halt> {
        let request = match &self.credentials {
            _ if url.origin() != self.url.origin() && !self.passes_credentials => request,
            Credentials::None => request,
            Credentials::Basic(user, password) => request.basic_auth(user, Some(password)),
            Credentials::Bearer(token) => request.bearer_auth(token),
        };
        // A query may hold a signature.
        let shown = format!("{}{}", url.origin().ascii_serialization(), url.path());
        let failed =
            |reason, why: &str| Halt::Failed(reason, format!("cannot fetch {shown}: {why}"));
        let broken = |error: reqwest::Error| failed(reason, &root_cause(&error.without_url()));
        let mut response = request.send().await.map_err(broken)?;
        match response.status() {
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                return Err(failed(
                    Reason::AuthenticationFailed,
                    &format!("{status}; check spec.secretRef"),
                ));
            }
            status if !status.is_success() => {
                return Err(failed(reason, &format!("{status}; check spec.url")));
            }
            _ => {}
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            if body.len() + chunk.len() > MAX_DOWNLOAD_BYTES {
                return Err(failed(reason, "it is larger than 256 MiB"));
            }
            body.extend(chunk);
        }
        Ok((body, response.url().clone()))
    }
}
