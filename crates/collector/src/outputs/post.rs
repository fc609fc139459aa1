//! Writing to a database over HTTP.

use std::time::Duration;

use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use farside_cluster::root_cause;
use url::Url;

use super::Fault;
use crate::settings::Keys;
use crate::tls::{Limits, TlsFiles};

pub(super) struct Poster {
    client: reqwest::Client,
    /// The first is used until it fails.
    pub urls: Vec<Url>,
    headers: HeaderMap,
}

impl Poster {
    pub fn read(keys: &mut Keys, usual_url: &str, timeout: Duration) -> Result<Self, String> {
        let read = |text: &str| {
            Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()))
        };
        let urls = keys
            .text("url", usual_url)?
            .split(',')
            .map(read)
            .collect::<Option<_>>()
            .ok_or("url: it must start with http:// or https://")?;
        let tls = keys.take::<TlsFiles>("tls")?.client(Limits::default())?;
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .timeout(timeout)
            .redirect(reqwest::redirect::Policy::none())
            .build();
        Ok(Self {
            client: client.map_err(|error| root_cause(&error))?,
            urls,
            headers: HeaderMap::new(),
        })
    }

    pub fn header(&mut self, name: &str, value: &str) -> Result<(), String> {
        let (Ok(own), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value))
        else {
            return Err(format!("the header {name:?} has a character that it may not"));
        };
        self.headers.insert(own, value);
        Ok(())
    }

    pub async fn post(&mut self, body: Vec<u8>) -> Result<(), Fault> {
        let url = &self.urls[0];
        let failed = |why: &dyn std::fmt::Display| {
            format!("cannot write to {}: {why}", url.origin().ascii_serialization())
        };
        let why = match self
            .client
            .post(url.clone())
            .headers(self.headers.clone())
            .body(body)
            .send()
            .await
            .map(|own| own.status())
        {
            Ok(status) if status.is_success() => return Ok(()),
            Ok(status) if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                failed(&status)
            }
            Ok(status) => return Err(Fault::Lasting(failed(&status))),
            Err(error) => failed(&root_cause(&error.without_url())),
        };
        self.urls.rotate_left(1);
        Err(Fault::Passing(why))
    }
}
