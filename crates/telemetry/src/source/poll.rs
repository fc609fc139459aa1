//! Reading every page of an inventory.

use std::collections::HashSet;
use std::sync::Arc;

use farside_api::gnmic::{GnmicDuration, HttpMethod, HttpProvider};
use farside_api::{Error, Result, permanent, transient};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue, LINK};
use reqwest::{Certificate, Client, StatusCode};
use url::Url;

use super::mapping::{Entry, InvalidEntry, Mapping};
use crate::{read_limited, request_error};

const MAX_PAGE_BYTES: usize = 32 << 20;
const MAX_PAGES: usize = 10_000;
const MAX_ENTRIES: usize = 200_000;

#[derive(Default)]
pub(super) struct Listing {
    pub entries: Vec<Result<Entry, InvalidEntry>>,
    /// Why it ended early.
    pub error: Option<Error>,
}

#[derive(Default, serde::Serialize)]
pub(super) struct Credentials {
    /// The value of the Authorization header.
    pub authorization: Option<String>,
    pub ca_bundle: Option<String>,
}

pub(super) struct Poll {
    http: HttpProvider,
    first: Url,
    headers: HeaderMap,
    roots: Option<Vec<Certificate>>,
    mapping: Arc<Mapping>,
}

/// The address that a Link header gives as next.
fn next_link(header: &str) -> Option<&str> {
    let is_next = |part: &str| {
        part.trim().strip_prefix("rel=").is_some_and(|relations| {
            relations.trim_matches(['"', ',', ' ']).split(' ').any(|relation| relation == "next")
        })
    };
    let mut links = header.split('<').filter_map(|link| link.split_once('>'));
    links.find_map(|(url, parameters)| parameters.split(';').any(is_next).then_some(url))
}

impl Poll {
    pub fn new(http: HttpProvider, credentials: Credentials) -> Result<Self> {
        let first = http.url.as_deref().and_then(|url| Url::parse(url).ok());
        let first = first.filter(|url| ["http", "https"].contains(&url.scheme()));
        let has_body = http.body.as_ref().is_some_and(|body| !body.is_empty());
        if has_body && http.method != Some(HttpMethod::Post) {
            return Err(permanent!("only the method POST sends a body"));
        }
        let mut headers = HeaderMap::new();
        let mut insert = |name: &str, value: &str| {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            let (name, value) =
                header.ok_or(permanent!("the header {name:?} has a character that it may not"))?;
            headers.insert(name, value);
            Ok::<_, Error>(())
        };
        insert("accept", "application/json")?;
        http.body.iter().try_for_each(|_| insert("content-type", "application/json"))?;
        http.headers.iter().try_for_each(|(name, value)| insert(name, value))?;
        credentials.authorization.iter().try_for_each(|value| insert("authorization", value))?;
        let parse_roots = |pem: String| match Certificate::from_pem_bundle(pem.as_bytes()) {
            Ok(roots) if !roots.is_empty() => Ok(roots),
            _ => Err(permanent!("its caBundleRef holds no certificate in PEM")),
        };
        Ok(Self {
            first: first.ok_or(permanent!("its url must start with http:// or https://"))?,
            headers,
            roots: credentials.ca_bundle.map(parse_roots).transpose()?,
            mapping: Mapping::new(&http)?.into(),
            http,
        })
    }

    pub async fn list(self) -> Listing {
        let mut listing = Listing::default();
        listing.error = self.read(&mut listing.entries).await.err();
        listing
    }

    fn client(&self) -> Result<Client> {
        // Its headers may hold a key, so they go to no other server.
        let origin = self.first.origin();
        let redirects = reqwest::redirect::Policy::custom(move |next| {
            let is_allowed = next.url().origin() == origin && next.previous().len() < 10;
            if is_allowed { next.follow() } else { next.stop() }
        });
        let skip_verify = self.http.tls.as_ref().is_some_and(|tls| tls.insecure_skip_verify);
        let mut builder = Client::builder()
            .timeout(GnmicDuration::or(self.http.timeout, 30))
            .redirect(redirects)
            .default_headers(self.headers.clone())
            .tls_danger_accept_invalid_certs(skip_verify);
        if let Some(roots) = self.roots.clone().or((self.first.scheme() == "http").then(Vec::new)) {
            builder = builder.tls_certs_only(roots);
        }
        builder.build().map_err(request_error)
    }

    fn next_page_url(&self, page: &Url, next: &str, is_link: bool) -> Result<Url> {
        let parameter = &self.http.pagination.request_param;
        let url =
            if is_link || next.contains("://") || (next.starts_with('/') && parameter.is_empty()) {
                page.join(next).map_err(|_| permanent!("the next page's address is not one"))?
            } else if parameter.is_empty() {
                return Err(permanent!(
                    "the next page is a token, which needs pagination.requestParam"
                ));
            } else {
                let mut url = page.clone();
                url.query_pairs_mut()
                    .clear()
                    .extend_pairs(page.query_pairs().filter(|(key, _)| key != parameter))
                    .append_pair(parameter, next);
                url
            };
        if url.origin() != self.first.origin() {
            let origin = url.origin().ascii_serialization();
            return Err(permanent!("the next page is at {origin}, another server"));
        }
        Ok(url)
    }

    async fn read(&self, entries: &mut Vec<Result<Entry, InvalidEntry>>) -> Result<()> {
        let client = self.client()?;
        let mut page = self.first.clone();
        let mut seen = HashSet::new();
        while seen.insert(page.clone()) {
            if seen.len() > MAX_PAGES || entries.len() > MAX_ENTRIES {
                return Err(permanent!("it has over {MAX_PAGES} pages, or {MAX_ENTRIES} entries"));
            }
            let failed = |error: Error| error.context(format!("page {}", seen.len()));
            let request = match self.http.method {
                Some(HttpMethod::Post) => {
                    client.post(page.clone()).body(self.http.body.clone().unwrap_or_default())
                }
                _ => client.get(page.clone()),
            };
            let response = request.send().await.map_err(request_error).map_err(failed)?;
            if response.status() != StatusCode::OK {
                return Err(failed(transient!("the server answered {}", response.status())));
            }
            let mut links = response.headers().get_all(LINK).iter();
            let link = links.find_map(|header| next_link(header.to_str().ok()?)).map(String::from);
            let body = read_limited(response, MAX_PAGE_BYTES).await.map_err(failed)?;
            let mapping = self.mapping.clone();
            let has_link = link.is_some();
            let map = move || {
                let response = serde_json::from_slice(&body)
                    .map_err(|_| transient!("the reply is not JSON"))?;
                let entries = mapping.entries(&response)?;
                Ok((entries, if has_link { Ok(link) } else { mapping.next(&response) }))
            };
            let mapped = tokio::task::spawn_blocking(map).await.map_err(Error::transient);
            let (found, next) = mapped.flatten().map_err(failed)?;
            entries.extend(found);
            let Some(next) = next.map_err(failed)? else { return Ok(()) };
            page = self.next_page_url(&page, &next, has_link).map_err(failed)?;
        }
        Err(permanent!("its pages go round in a circle"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_next_page_is_on_the_same_server() {
        let header = r#"<http://a/1>; rel="prev", <http://a/3?x=1,2>; title="x"; rel="next", <http://a/9>; rel=last"#;
        assert_eq!(next_link(header), Some("http://a/3?x=1,2"));
        let http = json!({"url": "http://a.test/list?after=1&n=5", "pagination": {"requestParam": "after"}});
        let poll = Poll::new(serde_json::from_value(http).unwrap(), Default::default()).unwrap();
        for (next, is_link, expected) in [
            ("b&c", false, Some("http://a.test/list?n=5&after=b%26c")),
            ("http://a.test/two", false, Some("http://a.test/two")),
            ("?page=2", true, Some("http://a.test/list?page=2")),
            ("http://b.test/two", false, None),
            ("//b.test/two", true, None),
        ] {
            let url = poll.next_page_url(&poll.first, next, is_link).ok();
            assert_eq!(url.as_ref().map(Url::as_str), expected);
        }
    }
}
