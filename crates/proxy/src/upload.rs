//! The hub's stores. Whoever may create or read Releases, or a namespace's AppPackages, may add or
//! read their files.

use std::io;

use axum::body::Body;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use farside_api::{Digest, is_dns_label};
use farside_artifacts::{BlobRepository, ignore_not_found};
use farside_cluster::Observer;
use farside_link::blobs::UploadProgress;
use farside_link::http::{Json, status};
use k8s_openapi::api::authorization::v1::ResourceAttributes;
use serde::Deserialize;

use crate::access::Principal;
use crate::{Call, ProxyError, Result};

const MAX_RELEASE_FILE_MIB: u64 = 16 << 10;
const MAX_PACKAGE_MIB: u64 = 256;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum BlobKind {
    Archives,
    Images,
}

/// The parts of a request's path.
#[derive(Deserialize)]
pub(crate) struct BlobPath {
    /// Absent for a Release's file.
    namespace: Option<String>,
    repository: Option<BlobKind>,
    digest: Digest,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    offset: u64,
}

/// The caller's name, and the store that they may use.
async fn authorize(call: &Call, path: &BlobPath, verb: &str) -> Result<(String, BlobRepository)> {
    let Call { proxy, caller, headers } = call;
    let (resource, blobs) = match &path.namespace {
        None => ("Releases", proxy.uploads.releases()),
        Some(namespace) if is_dns_label(namespace) => match path.repository {
            Some(BlobKind::Images) => ("AppPackages", proxy.uploads.images(namespace)),
            _ => ("AppPackages", proxy.uploads.archives(namespace)),
        },
        Some(_) => return Err(ProxyError::NotFound("that is not a namespace's name".into())),
    };
    let right = ResourceAttributes {
        resource: Some(resource.to_lowercase()),
        verb: Some(verb.into()),
        namespace: path.namespace.clone(),
        ..Default::default()
    };
    match proxy.authenticate(&Observer::default(), caller, headers, None).await? {
        Principal::User(user) if proxy.is_allowed(&user, right).await? => {
            Ok((user.username, blobs))
        }
        other => Err(ProxyError::Forbidden(format!("{} may not {verb} {resource}", other.name()))),
    }
}

fn store_error(error: io::Error) -> Response {
    let (code, reason) = match error.kind() {
        io::ErrorKind::NotSeekable => (StatusCode::CONFLICT, "Conflict"),
        _ => (StatusCode::UNPROCESSABLE_ENTITY, "Invalid"),
    };
    status(code, reason, format_args!("the hub cannot store it: {error}"))
}

/// How much of a blob the store holds. One that is damaged counts as missing.
pub(crate) async fn check(call: Call, Path(path): Path<BlobPath>) -> Result<Response> {
    let (_, blobs) = authorize(&call, &path, "create").await?;
    let held = match blobs.is_intact(&path.digest).await {
        Ok(true) => Ok(UploadProgress::Whole),
        Ok(false) => {
            blobs.local.receive(&path.digest).map(|blob| UploadProgress::Bytes(blob.received()))
        }
        Err(error) => Err(error),
    };
    Ok(held.map_or_else(store_error, |held| Json(held).into_response()))
}

/// Takes the piece of a blob of `size` bytes that starts at `offset`.
pub(crate) async fn receive(
    call: Call,
    Path(path): Path<BlobPath>,
    body: Body,
) -> Result<Response> {
    let (user, blobs) = authorize(&call, &path, "create").await?;
    let BlobPath { namespace, repository, digest, size, offset } = path;
    let max_mib =
        if repository == Some(BlobKind::Archives) { MAX_PACKAGE_MIB } else { MAX_RELEASE_FILE_MIB };
    let mut chunks = body.into_data_stream();
    let store = async {
        let mut blob = blobs.local.receive(&digest)?;
        if offset == 0 {
            blob.truncate()?;
        }
        if size > max_mib << 20 {
            return Err(io::Error::other(format!("the file is over {max_mib} MiB")));
        }
        if blob.received() != offset {
            return Err(io::Error::new(io::ErrorKind::NotSeekable, "a piece is out of order"));
        }
        match farside_link::blobs::write(blob, &mut chunks, size, false).await? {
            UploadProgress::Whole => blobs.replace(&digest).await,
            UploadProgress::Bytes(_) => Ok(()),
        }
    };
    let outcome = store.await;
    if outcome.is_err() {
        farside_link::blobs::discard(&mut chunks).await;
    }
    tracing::info!(user, from = %call.caller.address, namespace, %digest, offset, stored = outcome.is_ok(), "audit");
    Ok(outcome.map_or_else(store_error, |()| StatusCode::NO_CONTENT.into_response()))
}

pub(crate) async fn send(call: Call, Path(path): Path<BlobPath>) -> Result<Response> {
    let (_, blobs) = authorize(&call, &path, "get").await?;
    let file = ignore_not_found(blobs.get(&path.digest).await)
        .map_err(|error| ProxyError::Unreachable(error.into()))?;
    file.and_then(|file| farside_link::blobs::answer(&file, &call.headers).ok())
        .ok_or_else(|| ProxyError::NotFound("the hub's store lacks it; upload it again".into()))
}
