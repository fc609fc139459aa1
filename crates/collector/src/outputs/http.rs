//! Writing to a database over HTTP.

use std::time::Duration;

use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use farside_api::{Error, Result, permanent};
use farside_cluster::innermost_error;
use url::Url;

use crate::config::ConfigKeys;
use crate::tls::{TlsFiles, TlsLimits};

pub(super) struct HttpWriter {
    client: reqwest::Client,
    /// The first is used until it fails.
    pub urls: Vec<Url>,
    headers: HeaderMap,
}

impl HttpWriter {
    pub fn read(keys: &mut ConfigKeys, default_url: &str, timeout: Duration) -> Result<Self> {
        let read = |text: &str| {
            Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()))
        };
        let urls = keys.text("url", default_url)?.split(',').map(read).collect::<Option<_>>();
        let urls = urls.ok_or(permanent!("url: it must start with http:// or https://"))?;
        let tls = keys.take::<TlsFiles>("tls")?.client(TlsLimits::default())?;
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .timeout(timeout)
            .redirect(reqwest::redirect::Policy::none())
            .build()
            .map_err(|error| Error::Permanent(innermost_error(&error)))?;
        Ok(Self { client, urls, headers: HeaderMap::new() })
    }

    pub fn header(&mut self, name: &str, value: &str) -> Result<()> {
        let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
        let invalid = permanent!("the header {name:?} has a character that it may not");
        let (name, value) = header.ok_or(invalid)?;
        self.headers.insert(name, value);
        Ok(())
    }

    pub async fn post(&mut self, body: Vec<u8>) -> Result<()> {
        let url = &self.urls[0];
        let failed = |cause: &dyn std::fmt::Display| {
            format!("cannot write to {}: {cause}", url.origin().ascii_serialization())
        };
        let request = self.client.post(url.clone()).headers(self.headers.clone()).body(body);
        let cause = match request.send().await.map(|response| response.status()) {
            Ok(status) if status.is_success() => return Ok(()),
            Ok(status) if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                failed(&status)
            }
            Ok(status) => return Err(Error::Permanent(failed(&status))),
            Err(error) => failed(&innermost_error(&error.without_url())),
        };
        self.urls.rotate_left(1);
        Err(Error::Transient(cause))
    }
}
