//! Posting to someone's webhook. Its path is often its password, so no error shows that.

use std::time::Duration;

use farside_api::{Error, Result, permanent, transient};
use reqwest::header::CONTENT_TYPE;
use url::Url;

use crate::http::cause;
use crate::secrets::Credentials;
use crate::{Fetcher, HttpClient, SourceSecrets};

pub struct WebhookRequest {
    pub address: String,
    pub headers: Vec<(String, String)>,
    pub json: Vec<u8>,
    pub timeout: Duration,
}

impl Fetcher {
    /// Gives the start of the answer. An error is permanent if the server refuses this very body.
    pub async fn post(
        &self,
        request: WebhookRequest,
        certificates: &SourceSecrets,
    ) -> Result<Vec<u8>> {
        let url = Url::parse(&request.address)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or(transient!("its address must start with http:// or https://"))?;
        let origin = url.origin().ascii_serialization();
        let client =
            HttpClient::with_credentials(self, url.clone(), certificates, Credentials::None);
        let mut post = client.map_err(Error::transient)?.inner.post(url).timeout(request.timeout);
        for (name, value) in &request.headers {
            post = post.header(name, value);
        }
        let failed = |error| transient!("cannot post to {origin}: {}", cause(error));
        let post = post.header(CONTENT_TYPE, "application/json").body(request.json);
        let mut response = post.send().await.map_err(failed)?;
        let status = response.status();
        match status.as_u16() {
            200..300 => Ok(response.chunk().await.map_err(failed)?.unwrap_or_default().into()),
            400 | 413 | 422 => Err(permanent!("{origin} answered {status}")),
            _ => Err(transient!("{origin} answered {status}; check the address and the Secret")),
        }
    }
}
