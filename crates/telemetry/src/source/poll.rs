//! Reading every page of an inventory.

use std::collections::HashSet;
use std::sync::Arc;

use farside_api::gnmic::{Http, Method, Span};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, LINK};
use reqwest::{Certificate, Client, StatusCode};
use url::Url;

use super::mapping::{Entry, Mapping, Unread};
use crate::{cause, read_within};

const MAX_PAGE_BYTES: usize = 32 << 20;
const MOST_PAGES: usize = 10_000;
const MOST_ENTRIES: usize = 200_000;

#[derive(Default)]
pub(super) struct Listing {
    pub entries: Vec<Result<Entry, Unread>>,
    /// Why it ended early.
    pub fault: Option<String>,
}

pub(super) struct Poll {
    http: Http,
    first: Url,
    headers: HeaderMap,
    roots: Option<Vec<Certificate>>,
    mapping: Arc<Mapping>,
}

/// The address that a Link header gives as next.
fn linked(header: &str) -> Option<&str> {
    let is_next = |part: &str| {
        part.trim().strip_prefix("rel=").is_some_and(|own| {
            own.trim_matches(['"', ',', ' ']).split(' ').any(|own| own == "next")
        })
    };
    header
        .split('<')
        .filter_map(|link| link.split_once('>'))
        .find(|(_, rest)| rest.split(';').any(is_next))
        .map(|(url, _)| url)
}

impl Poll {
    pub fn new(http: Http, [login, roots]: [Option<String>; 2]) -> Result<Self, String> {
        let first = http
            .url
            .as_deref()
            .and_then(|own| Url::parse(own).ok())
            .filter(|own| ["http", "https"].contains(&own.scheme()));
        if http.body.as_ref().is_some_and(|own| !own.is_empty())
            && http.method != Some(Method::Post)
        {
            return Err("only the method POST sends a body".into());
        }
        let mut headers = HeaderMap::new();
        let usual = [("accept", "application/json")]
            .into_iter()
            .chain(http.body.as_ref().map(|_| (CONTENT_TYPE.as_str(), "application/json")));
        let given = http.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        for (name, value) in
            usual.chain(given).chain(login.as_deref().map(|own| (AUTHORIZATION.as_str(), own)))
        {
            let (Ok(own), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value))
            else {
                return Err(format!("the header {name:?} has a character that it may not"));
            };
            headers.insert(own, value);
        }
        let read = |pem: String| {
            Certificate::from_pem_bundle(pem.as_bytes())
                .ok()
                .filter(|own| !own.is_empty())
                .ok_or("its caBundleRef holds no certificate in PEM")
        };
        Ok(Self {
            first: first.ok_or("its url must start with http:// or https://")?,
            headers,
            roots: roots.map(read).transpose()?,
            mapping: Mapping::new(&http)?.into(),
            http,
        })
    }

    pub async fn list(self) -> Listing {
        let mut listing = Listing::default();
        listing.fault = self.read(&mut listing.entries).await.err();
        listing
    }

    fn client(&self) -> Result<Client, String> {
        // Its headers may hold a key, so they go to no other server.
        let origin = self.first.origin();
        let redirects = reqwest::redirect::Policy::custom(move |next| {
            if next.url().origin() == origin && next.previous().len() < 10 {
                next.follow()
            } else {
                next.stop()
            }
        });
        let builder = Client::builder()
            .timeout(Span::or(self.http.timeout, 30))
            .redirect(redirects)
            .default_headers(self.headers.clone());
        let builder = builder.tls_danger_accept_invalid_certs(
            self.http.tls.as_ref().is_some_and(|own| own.insecure_skip_verify),
        );
        match self.roots.clone().or((self.first.scheme() == "http").then(Vec::new)) {
            Some(roots) => builder.tls_certs_only(roots),
            None => builder,
        }
        .build()
        .map_err(cause)
    }

    fn following(&self, page: &Url, next: &str, is_link: bool) -> Result<Url, String> {
        let parameter = &self.http.pagination.request_param;
        let url =
            if is_link || next.contains("://") || (next.starts_with('/') && parameter.is_empty()) {
                page.join(next).map_err(|_| "the next page's address is not one")?
            } else if parameter.is_empty() {
                return Err("the next page is a token, which needs pagination.requestParam".into());
            } else {
                let mut url = page.clone();
                url.query_pairs_mut()
                    .clear()
                    .extend_pairs(page.query_pairs().filter(|(key, _)| key != parameter))
                    .append_pair(parameter, next);
                url
            };
        if url.origin() == self.first.origin() {
            Ok(url)
        } else {
            Err(format!(
                "the next page is at {}, another server",
                url.origin().ascii_serialization()
            ))
        }
    }

    async fn read(&self, entries: &mut Vec<Result<Entry, Unread>>) -> Result<(), String> {
        let (client, mut page, mut seen) = (self.client()?, self.first.clone(), HashSet::new());
        while seen.insert(page.clone()) {
            if seen.len() > MOST_PAGES || entries.len() > MOST_ENTRIES {
                return Err(format!("it has over {MOST_PAGES} pages, or {MOST_ENTRIES} entries"));
            }
            let failed = |why: String| format!("page {}: {why}", seen.len());
            let request = match self.http.method {
                Some(Method::Post) => {
                    client.post(page.clone()).body(self.http.body.clone().unwrap_or_default())
                }
                _ => client.get(page.clone()),
            };
            let response = request.send().await.map_err(cause).map_err(failed)?;
            if response.status() != StatusCode::OK {
                return Err(failed(format!("the server answered {}", response.status())));
            }
            let link = response
                .headers()
                .get_all(LINK)
                .iter()
                .find_map(|own| linked(own.to_str().ok()?))
                .map(String::from);
            let (body, mapping, has_link) = (
                read_within(response, MAX_PAGE_BYTES).await.map_err(failed)?,
                self.mapping.clone(),
                link.is_some(),
            );
            let map = move || {
                let reply = serde_json::from_slice(&body).map_err(|_| "the reply is not JSON")?;
                Ok((
                    mapping.entries(&reply)?,
                    link.map_or_else(|| mapping.next(&reply), |own| Ok(Some(own))),
                ))
            };
            let (found, next) = tokio::task::spawn_blocking(map)
                .await
                .unwrap_or_else(|error| Err(error.to_string()))
                .map_err(failed)?;
            entries.extend(found);
            let Some(next) = next.map_err(failed)? else { return Ok(()) };
            page = self.following(&page, &next, has_link).map_err(failed)?;
        }
        Err("its pages go round in a circle".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn the_next_page_is_on_the_same_server() {
        assert_eq!(
            linked(
                r#"<http://a/1>; rel="prev", <http://a/3?x=1,2>; title="x"; rel="next", <http://a/9>; rel=last"#
            ),
            Some("http://a/3?x=1,2")
        );
        let http = json!({"url": "http://a.test/list?after=1&n=5", "pagination": {"requestParam": "after"}});
        let poll = Poll::new(serde_json::from_value(http).unwrap(), [None, None]).unwrap();
        for (next, is_link, expected) in [
            ("b&c", false, Some("http://a.test/list?n=5&after=b%26c")),
            ("http://a.test/two", false, Some("http://a.test/two")),
            ("?page=2", true, Some("http://a.test/list?page=2")),
            ("http://b.test/two", false, None),
            ("//b.test/two", true, None),
        ] {
            assert_eq!(
                poll.following(&poll.first, next, is_link).ok().as_ref().map(Url::as_str),
                expected
            );
        }
    }
}
