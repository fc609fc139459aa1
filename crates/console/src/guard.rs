//! Only the browser that was given the address gets in. Other users of the machine lack its token,
//! and other pages in that browser fail the checks of Host and Origin.

use std::collections::HashSet;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use farside_api::sha256_hex;
use farside_link::random_hex;
use parking_lot::Mutex;

pub(crate) const SESSION: &str = "/api/session";
const HEADERS: [(header::HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

/// It holds hashes, so that the time of a comparison tells nothing.
pub(crate) struct Guard {
    port: u16,
    token: Mutex<String>,
    /// A key goes in a header. A cookie would go to every other port of loopback too.
    keys: Mutex<HashSet<String>>,
    announce: Box<dyn Fn(&str) + Send + Sync>,
}

impl Guard {
    pub fn new(port: u16, announce: Box<dyn Fn(&str) + Send + Sync>) -> Self {
        let guard = Self { port, token: Mutex::default(), keys: Mutex::default(), announce };
        *guard.token.lock() = guard.invite();
        guard
    }

    fn invite(&self) -> String {
        let token = random_hex(24);
        (self.announce)(&format!("http://127.0.0.1:{}/#{token}", self.port));
        sha256_hex(token.as_bytes())
    }

    /// Trades the token for a key.
    pub fn redeem(&self, given: &str) -> Option<String> {
        let mut token = self.token.lock();
        (*token == sha256_hex(given.as_bytes())).then(|| {
            *token = self.invite();
            let key = random_hex(24);
            self.keys.lock().insert(sha256_hex(key.as_bytes()));
            key
        })
    }

    fn refusal(&self, request: &Request) -> Option<(StatusCode, &'static str)> {
        let text = |name| Some(request.headers().get(name)?.to_str().unwrap_or_default());
        let host = text(header::HOST).unwrap_or_default();
        let path = request.uri().path();
        if !["127.0.0.1", "localhost"].iter().any(|name| host == format!("{name}:{}", self.port)) {
            let message = "The console answers only to its address on loopback.";
            return Some((StatusCode::FORBIDDEN, message));
        }
        let is_foreign = |origin| origin != format!("http://{host}");
        if text(header::ORIGIN).map_or(request.method() != Method::GET, is_foreign) {
            return Some((StatusCode::FORBIDDEN, "The console answers only to its own pages."));
        }
        let key = text(header::AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
        let is_known =
            key.is_some_and(|key| self.keys.lock().contains(&sha256_hex(key.as_bytes())));
        (path.starts_with("/api") && path != SESSION && !is_known).then_some((
            StatusCode::UNAUTHORIZED,
            "Open the newest address that `farside console` printed. Each works once.",
        ))
    }
}

pub(crate) async fn check(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = match guard.refusal(&request) {
        Some(refusal) => refusal.into_response(),
        None => next.run(request).await,
    };
    let headers = HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value)));
    response.headers_mut().extend(headers);
    response
}
