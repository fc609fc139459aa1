//! `farside release push`: whoever may create Releases may add their files to the store.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Extension, Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use farside_api::Digest;
use farside_artifacts::digest_of;
use farside_cluster::Observer;
use farside_link::blobs::Held;
use farside_link::http::status;
use farside_link::tls::Caller;
use serde_json::json;

use crate::access::Visitor;
use crate::{Denial, Proxy};

const MAX_BLOB_BYTES: u64 = 16 << 30;

async fn admit(proxy: &Proxy, caller: &Caller, request: &HeaderMap) -> Result<String, Denial> {
    match proxy.identify(&Observer::default(), caller, request, None).await? {
        Visitor::Person(user)
            if proxy.may(&user, json!({"resource": "releases", "verb": "create"})).await? =>
        {
            Ok(user.username)
        }
        other => Err(Denial::Forbidden(format!("{} may not create Releases", other.name()))),
    }
}

fn failure(error: std::io::Error) -> Response {
    status(
        StatusCode::UNPROCESSABLE_ENTITY,
        "Invalid",
        format_args!("the hub cannot store it: {error}"),
    )
}

/// How much of a blob the store holds. One that is damaged counts as missing.
pub(crate) async fn check(
    State(proxy): State<Arc<Proxy>>,
    Extension(caller): Extension<Arc<Caller>>,
    Path(digest): Path<Digest>,
    request: HeaderMap,
) -> Result<Response, Denial> {
    admit(&proxy, &caller, &request).await?;
    let file = proxy.blobs.path(&digest);
    let held = match tokio::task::spawn_blocking(move || digest_of(&file)).await {
        Ok(Ok((found, _))) if found == digest => Ok(Held::Whole),
        _ => proxy.blobs.receive(&digest).map(|blob| Held::Bytes(blob.received())),
    };
    Ok(held.map_or_else(failure, |held| Json(held).into_response()))
}

/// Takes the piece of a blob of `size` bytes that starts at `offset`.
pub(crate) async fn receive(
    State(proxy): State<Arc<Proxy>>,
    Extension(caller): Extension<Arc<Caller>>,
    Path((digest, size, offset)): Path<(Digest, u64, u64)>,
    request: HeaderMap,
    body: Body,
) -> Result<Response, Denial> {
    let user = admit(&proxy, &caller, &request).await?;
    let store = async {
        let mut blob = proxy.blobs.receive(&digest)?;
        if offset == 0 {
            blob.start_over()?;
        }
        if blob.received() != offset || size > MAX_BLOB_BYTES {
            return Err(std::io::Error::other(
                "a piece is out of order, or the file is over 16 GiB",
            ));
        }
        farside_link::blobs::write(blob, body, size, false).await
    };
    let outcome = store.await;
    tracing::info!(user, from = %caller.address, %digest, offset, stored = outcome.is_ok(), "audit");
    Ok(outcome.map_or_else(failure, |()| StatusCode::NO_CONTENT.into_response()))
}
