//! Changes that an inventory sends.

use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::hmac;
use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use farside_api::gnmic::{self, HmacAlgorithm, Labels, PushAuth, TargetSourceSpec};
use farside_api::{Object, Result, kinds, permanent};
use farside_cluster::{Cluster, ClusterError, Observer};
use farside_link::http::Json;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::KeyReader;
use super::inventory::Inventory;
use super::mapping::{Entry, port};

const MAX_BODY_BYTES: usize = 8 << 20;

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Operation {
    Created,
    Updated,
    Deleted,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct PushedTarget {
    name: String,
    #[serde(default)]
    address: String,
    operation: Operation,
    #[serde(default)]
    port: Value,
    target_profile: Option<String>,
    labels: Option<Vec<Labels>>,
}

pub(super) enum Authenticator {
    Bearer(String),
    Signature { header: String, key: Box<hmac::Key> },
}

impl Authenticator {
    pub async fn read(keys: &KeyReader<'_>, auth: &PushAuth) -> Result<Self> {
        if let Some(signature) = &auth.signature {
            let algorithm = match signature.algorithm {
                HmacAlgorithm::Sha1 => hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY,
                HmacAlgorithm::Sha256 => hmac::HMAC_SHA256,
                HmacAlgorithm::Sha512 => hmac::HMAC_SHA512,
            };
            let key = keys.read(kinds::SECRET, &signature.secret_ref).await?;
            let key = hmac::Key::new(algorithm, key.as_bytes()).into();
            return Ok(Self::Signature { header: signature.header.clone(), key });
        }
        let key = auth.bearer.as_ref().and_then(|bearer| bearer.token_secret_ref.as_ref());
        let key = key.ok_or(permanent!("push.auth.bearer has no tokenSecretRef"))?;
        Ok(Self::Bearer(keys.read(kinds::SECRET, key).await?.trim().into()))
    }

    fn accepts(&self, headers: &HeaderMap, body: &[u8]) -> bool {
        let header_text = |name: &str| headers.get(name)?.to_str().ok();
        match self {
            Self::Bearer(token) => {
                let given =
                    header_text("authorization").and_then(|text| text.strip_prefix("Bearer "));
                given.filter(|_| !token.is_empty()).is_some_and(|given| {
                    verify_slices_are_equal(given.trim().as_bytes(), token.as_bytes()).is_ok()
                })
            }
            Self::Signature { header, key } => header_text(header)
                .and_then(|text| hex::decode(text.rsplit('=').next()?.trim()).ok())
                .is_some_and(|signature| hmac::verify(key, body, &signature).is_ok()),
        }
    }
}

type ErrorResponse = (StatusCode, String);

async fn apply(
    api: Arc<Cluster>,
    (namespace, name): (String, String),
    headers: &HeaderMap,
    body: &[u8],
) -> Result<usize, ErrorResponse> {
    let bad_request = |cause: String| (StatusCode::BAD_REQUEST, cause);
    let unavailable = |error: ClusterError| (StatusCode::SERVICE_UNAVAILABLE, error.to_string());
    // Its controller holds these watches, so a stranger's request costs the API server nothing.
    let observer = Observer::default();
    let all = observer.list(&api, &gnmic::TARGET_SOURCE, "", "").await.map_err(unavailable)?;
    let source = all.into_iter().find(|source| {
        source.namespace() == namespace && source.name() == name && !source.is_deleting()
    });
    let read = |source: Arc<Object>| {
        let spec: TargetSourceSpec = source.spec().ok()?;
        let push = spec.provider.http.as_ref()?.push.clone().filter(|push| push.enabled)?;
        Some((push, Inventory { api: api.clone(), source, spec }))
    };
    let (push, inventory) = source.and_then(read).ok_or_else(|| {
        bad_request("there is no TargetSource of that name with push.enabled".into())
    })?;
    if let Some(auth) = &push.auth {
        let keys = KeyReader { api: &api, observer: &observer, namespace: &namespace };
        let authenticator = Authenticator::read(&keys, auth).await;
        if !authenticator.is_ok_and(|authenticator| authenticator.accepts(headers, body)) {
            return Err((StatusCode::UNAUTHORIZED, "the token or the signature is wrong".into()));
        }
    }

    let all: Vec<PushedTarget> = serde_json::from_slice(body)
        .map_err(|error| bad_request(format!("the body is not a list of targets: {error}")))?;
    let change = |pushed: PushedTarget| {
        let PushedTarget { name, address, operation, .. } = pushed;
        let profile = pushed.target_profile.filter(|profile| !profile.is_empty());
        let labels = pushed.labels.into_iter().flatten().flatten().collect();
        let parsed = port(&pushed.port).and_then(|port| {
            let entry = Entry { name: name.clone(), address, port, profile, labels };
            let target = (operation != Operation::Deleted).then(|| inventory.target(&entry));
            Ok((inventory.name(&name)?, target.transpose()?))
        });
        parsed.map_err(|error| bad_request(format!("{name:?}: {error}")))
    };
    let changes: Vec<_> = all.into_iter().map(change).collect::<Result<_, _>>()?;
    for (name, manifest) in &changes {
        let found = api.get(name).await.map_err(unavailable)?;
        let written = inventory.write(found.as_ref(), manifest.as_ref()).await;
        written.map_err(|cause| bad_request(format!("{cause}; those before it were applied")))?;
    }
    Ok(changes.len())
}

async fn handle_push(
    State(api): State<Arc<Cluster>>,
    Path(source): Path<(String, String)>,
    headers: HeaderMap,
    body: Bytes,
) -> (StatusCode, Json<Value>) {
    match apply(api, source, &headers, &body).await {
        Ok(count) => (StatusCode::OK, Json(json!({"applied": count}))),
        Err((code, cause)) => (code, Json(json!({"error": cause}))),
    }
}

pub(crate) async fn serve_pushes(api: Arc<Cluster>, listener: TcpListener) {
    let routes = Router::new()
        .route("/api/v1/{namespace}/target-source/{name}/applyTargets", post(handle_push))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES));
    let _ = axum::serve(listener, routes.with_state(api)).await;
}
