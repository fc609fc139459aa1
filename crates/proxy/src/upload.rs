//! The hub's stores. Whoever may create or read Releases, or a namespace's AppPackages, may add or
//! read their files.

use std::io;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Extension, Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use farside_api::{Digest, is_label};
use farside_artifacts::absent_or;
use farside_cluster::Observer;
use farside_link::blobs::Held;
use farside_link::http::{Json, status};
use farside_link::tls::Caller;
use serde::Deserialize;
use serde_json::json;

use crate::access::Visitor;
use crate::{Denial, Proxy};

const MAX_RELEASE_FILE_MIB: u64 = 16 << 10;
const MAX_PACKAGE_MIB: u64 = 256;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Shelf {
    Archives,
    Images,
}

/// The parts of a request's path.
#[derive(Deserialize)]
pub(crate) struct Place {
    /// Absent for a Release's file.
    namespace: Option<String>,
    shelf: Option<Shelf>,
    digest: Digest,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    offset: u64,
}

/// The caller's name, and the store that they may use.
async fn admit(
    proxy: &Proxy,
    caller: &Caller,
    request: &HeaderMap,
    place: &Place,
    verb: &str,
) -> Result<(String, farside_artifacts::Shelf), Denial> {
    let (resource, blobs) = match &place.namespace {
        None => ("Releases", proxy.depot.releases()),
        Some(namespace) if is_label(namespace) => match place.shelf {
            Some(Shelf::Images) => ("AppPackages", proxy.depot.images(namespace)),
            _ => ("AppPackages", proxy.depot.archives(namespace)),
        },
        Some(_) => return Err(Denial::NotFound("that is not a namespace's name".into())),
    };
    let right =
        json!({"resource": resource.to_lowercase(), "verb": verb, "namespace": place.namespace});
    match proxy.identify(&Observer::default(), caller, request, None).await? {
        Visitor::Person(user) if proxy.may(&user, right).await? => Ok((user.username, blobs)),
        other => Err(Denial::Forbidden(format!("{} may not {verb} {resource}", other.name()))),
    }
}

fn failure(error: io::Error) -> Response {
    let (code, reason) = match error.kind() {
        io::ErrorKind::NotSeekable => (StatusCode::CONFLICT, "Conflict"),
        _ => (StatusCode::UNPROCESSABLE_ENTITY, "Invalid"),
    };
    status(code, reason, format_args!("the hub cannot store it: {error}"))
}

/// How much of a blob the store holds. One that is damaged counts as missing.
pub(crate) async fn check(
    State(proxy): State<Arc<Proxy>>,
    Extension(caller): Extension<Arc<Caller>>,
    Path(place): Path<Place>,
    request: HeaderMap,
) -> Result<Response, Denial> {
    let (_, blobs) = admit(&proxy, &caller, &request, &place, "create").await?;
    let held = match blobs.holds_whole(&place.digest).await {
        Ok(true) => Ok(Held::Whole),
        Ok(false) => blobs.local.receive(&place.digest).map(|blob| Held::Bytes(blob.received())),
        Err(error) => Err(error),
    };
    Ok(held.map_or_else(failure, |held| Json(held).into_response()))
}

/// Takes the piece of a blob of `size` bytes that starts at `offset`.
pub(crate) async fn receive(
    State(proxy): State<Arc<Proxy>>,
    Extension(caller): Extension<Arc<Caller>>,
    Path(place): Path<Place>,
    request: HeaderMap,
    body: Body,
) -> Result<Response, Denial> {
    let (user, blobs) = admit(&proxy, &caller, &request, &place, "create").await?;
    let Place { namespace, shelf, digest, size, offset } = place;
    let most = if shelf == Some(Shelf::Archives) { MAX_PACKAGE_MIB } else { MAX_RELEASE_FILE_MIB };
    let mut chunks = body.into_data_stream();
    let store = async {
        let mut blob = blobs.local.receive(&digest)?;
        if offset == 0 {
            blob.start_over()?;
        }
        if size > most << 20 {
            return Err(io::Error::other(format!("the file is over {most} MiB")));
        }
        if blob.received() != offset {
            return Err(io::Error::new(io::ErrorKind::NotSeekable, "a piece is out of order"));
        }
        match farside_link::blobs::write(blob, &mut chunks, size, false).await? {
            Held::Whole => blobs.replace(&digest).await,
            Held::Bytes(_) => Ok(()),
        }
    };
    let outcome = store.await;
    if outcome.is_err() {
        farside_link::blobs::discard(&mut chunks).await;
    }
    tracing::info!(user, from = %caller.address, namespace, %digest, offset, stored = outcome.is_ok(), "audit");
    Ok(outcome.map_or_else(failure, |()| StatusCode::NO_CONTENT.into_response()))
}

pub(crate) async fn send(
    State(proxy): State<Arc<Proxy>>,
    Extension(caller): Extension<Arc<Caller>>,
    Path(place): Path<Place>,
    request: HeaderMap,
) -> Result<Response, Denial> {
    let (_, blobs) = admit(&proxy, &caller, &request, &place, "get").await?;
    let file = absent_or(blobs.get(&place.digest).await)
        .map_err(|error| Denial::Unreachable(error.into()))?;
    file.and_then(|file| farside_link::blobs::answer(&file, &request).ok())
        .ok_or_else(|| Denial::NotFound("the hub's store lacks it; upload it again".into()))
}
