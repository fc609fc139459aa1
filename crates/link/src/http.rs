//! HTTP/1.1 over any stream, be it TLS or a stream of a tunnel.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::{Extensions, StatusCode, header};
use axum::response::{IntoResponse, Response};
use farside_cluster::{Cluster, SITE_UNREACHABLE, SITE_UNREACHABLE_PREFIX, innermost_error};
use http_body_util::LengthLimitError;
use hyper::service::{Service, service_fn};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{self, AsyncRead, AsyncWrite};

use crate::coalescing_writer::WRITE_BUFFER_BYTES;
use crate::protocol::{
    HUB_NAME, HubError, LONGEST_PAUSE, MAX_MESSAGE_BYTES, MIN_RETRY_AFTER, Reason,
};

/// The API server itself takes 3 MiB.
pub(crate) const MAX_API_REQUEST_BYTES: usize = 8 << 20;
const MAX_RESPONSE_BYTES: usize = 4 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

/// A router that many connections share, and the extensions of each request on this connection.
#[derive(Clone)]
pub struct Routes(Router, Extensions);

impl Routes {
    /// Handlers find `context` as an extension. A layer would copy the router for each connection.
    pub fn with(shared: &Router, context: impl Clone + Send + Sync + 'static) -> Self {
        let mut extensions = Extensions::new();
        extensions.insert(context);
        Self(shared.clone(), extensions)
    }
}

impl From<Router> for Routes {
    fn from(router: Router) -> Self {
        Self(router, Extensions::new())
    }
}

/// A JSON response. axum's own needs serde_json's feature `raw_value`, with which one key in a
/// tenant's object makes a whole list unreadable.
pub struct Json<T>(pub T);

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        match serde_json::to_vec(&self.0) {
            Ok(body) => ([(header::CONTENT_TYPE, "application/json")], body).into_response(),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
        }
    }
}

impl IntoResponse for HubError {
    fn into_response(self) -> Response {
        use Reason::*;
        let status = match self.reason {
            BadRequest | Other => StatusCode::BAD_REQUEST,
            TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            TooManyRequests => {
                let seconds = self.retry_after.unwrap_or(MIN_RETRY_AFTER).as_secs();
                let headers = [(header::RETRY_AFTER, seconds)];
                return (StatusCode::TOO_MANY_REQUESTS, headers, Json(self)).into_response();
            }
            TokenMalformed | TokenUnsigned | TokenAltered | TokenExpired | TokenRevoked => {
                StatusCode::UNAUTHORIZED
            }
            NotRegistered | CertificateInvalid => StatusCode::UNAUTHORIZED,
            WrongSite | AwaitingApproval | Revoked => StatusCode::FORBIDDEN,
            NoSuchSite | NotFound => StatusCode::NOT_FOUND,
            SiteFull | ClockOffset | AgentVersion => StatusCode::CONFLICT,
            Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, Json(self)).into_response()
    }
}

pub(crate) async fn serve(stream: impl Stream, Routes(router, context): Routes, idle: Duration) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: Request<hyper::body::Incoming>| {
        request.extensions_mut().extend(context.clone());
        router.call(request)
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(idle);
    let _ = server.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}

/// One exchange. The stream lives as long as the answer's body, or its upgrade.
pub async fn send(stream: impl Stream, mut request: Request) -> Result<Response> {
    request.headers_mut().insert(header::HOST, header::HeaderValue::from_static(HUB_NAME));
    // A tunnel's stream clears all of hyper's buffer before each read, so that is kept small.
    let mut client = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) =
        client.max_buf_size(WRITE_BUFFER_BYTES).handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    let response = sender.send_request(request).await;
    Ok(response.map_err(|error| anyhow!(innermost_error(&error)))?.map(Body::new))
}

pub fn post(path: &str, message: &impl Serialize) -> Result<Request> {
    let request = Request::post(path).header(header::CONTENT_TYPE, "application/json");
    Ok(request.body(serde_json::to_vec(message)?.into())?)
}

/// Fails unless the status is a success. The error holds a [`HubError`] if the body is one.
pub async fn accepted(response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
        return Ok(response);
    }
    let retry_after = response.headers().get(header::RETRY_AFTER);
    let seconds = retry_after.and_then(|value| value.to_str().ok()?.parse().ok());
    let retry_after = seconds.map(|seconds| Duration::from_secs(seconds).min(LONGEST_PAUSE));
    let body = to_bytes(response.into_body(), MAX_RESPONSE_BYTES).await.unwrap_or_default();
    Err(match serde_json::from_slice(&body) {
        Ok(refusal) => HubError { retry_after, ..refusal }.into(),
        Err(_) => anyhow!("it answered {status}"),
    })
}

pub async fn answer<T: DeserializeOwned>(response: Response) -> Result<T> {
    let body = to_bytes(accepted(response).await?.into_body(), MAX_RESPONSE_BYTES).await?;
    serde_json::from_slice(&body).ok().context("its answer does not decode")
}

/// A request's JSON, within limits of size and time.
pub async fn message<T: DeserializeOwned>(body: Body) -> Result<T, HubError> {
    let bytes = tokio::time::timeout(BODY_TIMEOUT, to_bytes(body, MAX_MESSAGE_BYTES)).await;
    let bytes = bytes
        .map_err(|_| HubError::new(Reason::BadRequest, "the request did not arrive in time"))?;
    let bytes =
        bytes.map_err(|_| HubError::new(Reason::TooLarge, "a request may hold at most 64 KiB"))?;
    serde_json::from_slice(&bytes).map_err(|error| HubError::new(Reason::BadRequest, error))
}

/// Passes a request on by `send`. If that is upgraded, as exec and port-forward are, the two
/// connections are joined.
pub async fn relay<F: Future<Output = Result<Response>>>(
    mut request: Request,
    send: impl FnOnce(Request) -> F,
) -> Result<Response> {
    let client = request.extensions_mut().remove::<OnUpgrade>();
    let mut response = send(request).await?;
    if let Some(client) = client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let (client, server) = tokio::try_join!(client, server).map_err(io::Error::other)?;
            io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await
        });
    }
    Ok(response)
}

/// Sends a request to a cluster's API server, with that client's own credentials.
pub async fn forward_to_cluster(cluster: &Cluster, request: Request) -> Result<Response> {
    let (mut head, body) = request.into_parts();
    let body = match to_bytes(body, MAX_API_REQUEST_BYTES).await.map_err(axum::Error::into_inner) {
        // An error from here would be taken for an outage of the site.
        Err(error) if error.is::<LengthLimitError>() => {
            let message = "a request to a site may hold at most 8 MiB; send less";
            return Ok(status(StatusCode::PAYLOAD_TOO_LARGE, "RequestEntityTooLarge", message));
        }
        body => body.ok().context("the request is cut short")?,
    };
    use header::{AUTHORIZATION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
    for name in [HOST, AUTHORIZATION, TRANSFER_ENCODING, CONTENT_LENGTH] {
        head.headers.remove(name);
    }
    let response = cluster.bulk_client().send(Request::from_parts(head, body.into())).await;
    Ok(response.map_err(|error| anyhow!(innermost_error(&error)))?.map(Body::new))
}

/// An error as Kubernetes's clients read it.
pub fn status(code: StatusCode, reason: &str, message: impl std::fmt::Display) -> Response {
    let status = serde_json::json!({
        "apiVersion": "v1", "kind": "Status", "status": "Failure",
        "code": code.as_u16(), "reason": reason, "message": message.to_string(),
    });
    (code, Json(status)).into_response()
}

pub fn site_unreachable(message: impl std::fmt::Display) -> Response {
    let message = format_args!("{SITE_UNREACHABLE_PREFIX}{message}");
    status(StatusCode::SERVICE_UNAVAILABLE, SITE_UNREACHABLE, message)
}
