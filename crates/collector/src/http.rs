//! HTTP to a database, or to any other server that a configuration names.

use std::time::Duration;

use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use farside_api::{Error, Result, permanent, transient};
use farside_cluster::innermost_error;
use url::Url;

use crate::config::ConfigKeys;
use crate::tls::TlsFiles;

pub(crate) struct HttpClient {
    /// Made at the first request, when the files of `tls` are read.
    client: Option<reqwest::Client>,
    pub tls: TlsFiles,
    timeout: Duration,
    /// The first is used until it fails.
    pub urls: Vec<Url>,
    headers: HeaderMap,
}

impl HttpClient {
    /// `text` holds the URLs, with commas between them.
    pub fn new(text: &str, timeout: Duration) -> Result<Self> {
        let read = |text: &str| {
            Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()))
        };
        // A comma in a query separates no URLs.
        let parts = text.split(',').filter(|part| part.contains("://")).count();
        let urls = text.splitn(parts.max(1), ',').map(read).collect::<Option<_>>();
        let urls = urls.ok_or(permanent!("it must start with http:// or https://"))?;
        Ok(Self {
            client: None,
            tls: TlsFiles::default(),
            timeout,
            urls,
            headers: HeaderMap::new(),
        })
    }

    /// `key` holds the URLs.
    pub fn read(
        keys: &mut ConfigKeys,
        key: &str,
        default: &str,
        timeout: Duration,
    ) -> Result<Self> {
        let client =
            Self::new(&keys.text(key, default)?, timeout).map_err(|error| error.context(key))?;
        Ok(Self { tls: keys.take("tls")?, ..client })
    }

    pub fn header(&mut self, name: &str, value: &str) -> Result<()> {
        let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
        let invalid = permanent!("the header {name:?} has a character that it may not");
        let (name, value) = header.ok_or(invalid)?;
        self.headers.insert(name, value);
        Ok(())
    }

    async fn send(&mut self, method: Method, body: Vec<u8>) -> Result<reqwest::Response> {
        let client = match &mut self.client {
            Some(client) => client,
            none => none.insert(
                reqwest::Client::builder()
                    .tls_backend_preconfigured(self.tls.client().map_err(Error::transient)?)
                    .timeout(self.timeout)
                    .redirect(reqwest::redirect::Policy::none())
                    .build()
                    .map_err(|error| Error::Transient(innermost_error(&error)))?,
            ),
        };
        let url = &self.urls[0];
        let verb = if method == Method::GET { "read from" } else { "write to" };
        let failed = |cause: &dyn std::fmt::Display| {
            format!("cannot {verb} {}: {cause}", url.origin().ascii_serialization())
        };
        let request = client.request(method, url.clone()).headers(self.headers.clone()).body(body);
        let cause = match request.send().await.map(|response| (response.status(), response)) {
            Ok((status, response)) if status.is_success() => return Ok(response),
            Ok((status, _))
                if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS =>
            {
                failed(&status)
            }
            Ok((status, _)) => return Err(Error::Permanent(failed(&status))),
            Err(error) => failed(&innermost_error(&error.without_url())),
        };
        self.urls.rotate_left(1);
        Err(Error::Transient(cause))
    }

    pub async fn post(&mut self, body: Vec<u8>) -> Result<()> {
        self.send(Method::POST, body).await.map(drop)
    }

    /// Gives the answer's body, which may have `limit` bytes.
    pub async fn request(
        &mut self,
        method: Method,
        body: Vec<u8>,
        limit: usize,
    ) -> Result<Vec<u8>> {
        let body = axum::body::Body::new(reqwest::Body::from(self.send(method, body).await?));
        let read = axum::body::to_bytes(body, limit).await;
        read.map(Vec::from)
            .map_err(|_| transient!("the answer is cut short, or over {} MiB", limit >> 20))
    }
}
