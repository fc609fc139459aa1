//! The hub's stores. Whoever may create or read Releases, or a namespace's AppPackages, may add or
//! read their files.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Extension, Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use farside_api::{Digest, is_label};
use farside_artifacts::{Blobs, digest_of};
use farside_cluster::Observer;
use farside_link::blobs::Held;
use farside_link::http::status;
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
) -> Result<(String, Blobs), Denial> {
    let packages = &proxy.stores.packages;
    let (resource, blobs) = match &place.namespace {
        None => ("Releases", proxy.stores.releases.clone()),
        Some(namespace) if is_label(namespace) => match place.shelf {
            Some(Shelf::Images) => ("AppPackages", Blobs::of_images(packages, namespace)),
            _ => ("AppPackages", Blobs::at(&packages.join(namespace))),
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
    Path(place): Path<Place>,
    request: HeaderMap,
) -> Result<Response, Denial> {
    let (_, blobs) = admit(&proxy, &caller, &request, &place, "create").await?;
    let file = blobs.path(&place.digest);
    let held = match tokio::task::spawn_blocking(move || digest_of(&file)).await {
        Ok(Ok((found, _))) if found == place.digest => Ok(Held::Whole),
        _ => blobs.receive(&place.digest).map(|blob| Held::Bytes(blob.received())),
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
    let store = async {
        let mut blob = blobs.receive(&digest)?;
        if offset == 0 {
            blob.start_over()?;
        }
        if blob.received() != offset || size > most << 20 {
            return Err(std::io::Error::other(format!(
                "a piece is out of order, or the file is over {most} MiB"
            )));
        }
        farside_link::blobs::write(blob, body, size, false).await
    };
    let outcome = store.await;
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
    farside_link::blobs::answer(&blobs.path(&place.digest), &request)
        .map_err(|_| Denial::NotFound("the hub's store lacks it; upload it again".into()))
}
