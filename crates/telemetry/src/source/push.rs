//! Changes that an inventory sends.

use std::sync::Arc;

use aws_lc_rs::{constant_time, hmac};
use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::routing::post;
use farside_api::gnmic::{self, Algorithm, Labels, PushAuth, TargetSourceSpec};
use farside_api::{Object, kinds};
use farside_cluster::{Cluster, Observer};
use farside_link::http::Json;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::inventory::Inventory;
use super::mapping::{Entry, port};
use super::read_key;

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
struct Pushed {
    name: String,
    #[serde(default)]
    address: String,
    operation: Operation,
    #[serde(default)]
    port: Value,
    target_profile: Option<String>,
    labels: Option<Vec<Labels>>,
}

pub(super) enum Guard {
    Bearer(String),
    Signature { header: String, key: Box<hmac::Key> },
}

impl Guard {
    pub async fn read(
        api: &Arc<Cluster>,
        observer: &Observer,
        source: &Object,
        auth: &PushAuth,
    ) -> Result<Self, String> {
        if let Some(own) = &auth.signature {
            let algorithm = match own.algorithm {
                Algorithm::Sha1 => hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY,
                Algorithm::Sha256 => hmac::HMAC_SHA256,
                Algorithm::Sha512 => hmac::HMAC_SHA512,
            };
            let key = read_key(api, observer, kinds::SECRET, source, &own.secret_ref).await?;
            return Ok(Self::Signature {
                header: own.header.clone(),
                key: hmac::Key::new(algorithm, key.as_bytes()).into(),
            });
        }
        let key = auth
            .bearer
            .as_ref()
            .and_then(|own| own.token_secret_ref.as_ref())
            .ok_or("push.auth.bearer has no tokenSecretRef")?;
        Ok(Self::Bearer(read_key(api, observer, kinds::SECRET, source, key).await?.trim().into()))
    }

    fn admits(&self, headers: &HeaderMap, body: &[u8]) -> bool {
        let text =
            |name: &str| headers.get(name).and_then(|own| own.to_str().ok()).unwrap_or_default();
        match self {
            Self::Bearer(token) => {
                text(header::AUTHORIZATION.as_str()).strip_prefix("Bearer ").is_some_and(|own| {
                    !token.is_empty()
                        && constant_time::verify_slices_are_equal(
                            own.trim().as_bytes(),
                            token.as_bytes(),
                        )
                        .is_ok()
                })
            }
            Self::Signature { header, key } => text(header)
                .rsplit('=')
                .next()
                .and_then(|own| hex::decode(own.trim()).ok())
                .is_some_and(|own| hmac::verify(key, body, &own).is_ok()),
        }
    }
}

type Refusal = (StatusCode, String);

async fn apply(
    api: Arc<Cluster>,
    (namespace, name): (String, String),
    headers: &HeaderMap,
    body: &[u8],
) -> Result<usize, Refusal> {
    let (bad, unable) = (
        |why: String| (StatusCode::BAD_REQUEST, why),
        |why: String| (StatusCode::SERVICE_UNAVAILABLE, why),
    );
    // Its controller holds these watches, so a stranger's request costs the API server nothing.
    let observer = Observer::default();
    let all = observer
        .list(&api, &gnmic::TARGET_SOURCE, "", "")
        .await
        .map_err(|error| unable(error.to_string()))?;
    let source = all
        .into_iter()
        .find(|own| (own.namespace(), own.name()) == (&namespace, &name) && !own.is_deleting());
    let read = |source: Arc<Object>| {
        let spec: TargetSourceSpec = source.spec().ok()?;
        Some((
            spec.provider.http.as_ref()?.push.clone().filter(|own| own.enabled)?,
            Inventory { api: api.clone(), source, spec },
        ))
    };
    let (push, inventory) = source
        .and_then(read)
        .ok_or_else(|| bad("there is no TargetSource of that name with push.enabled".into()))?;
    if let Some(auth) = &push.auth
        && !Guard::read(&api, &observer, &inventory.source, auth)
            .await
            .is_ok_and(|guard| guard.admits(headers, body))
    {
        return Err((StatusCode::UNAUTHORIZED, "the token or the signature is wrong".into()));
    }

    let all: Vec<Pushed> = serde_json::from_slice(body)
        .map_err(|error| bad(format!("the body is not a list of targets: {error}")))?;
    let change = |own: Pushed| {
        let (profile, labels) = (
            own.target_profile.filter(|own| !own.is_empty()),
            own.labels.into_iter().flatten().flatten().collect(),
        );
        let read = || {
            let entry = Entry {
                name: own.name.clone(),
                address: own.address,
                port: port(&own.port)?,
                profile,
                labels,
            };
            Ok((
                inventory.name(&entry.name)?,
                (own.operation != Operation::Deleted)
                    .then(|| inventory.manifest(&entry))
                    .transpose()?,
            ))
        };
        read().map_err(|why: String| bad(format!("{:?}: {why}", own.name)))
    };
    let changes: Vec<_> = all.into_iter().map(change).collect::<Result<_, _>>()?;
    for (name, manifest) in &changes {
        let found = api.get(name).await.map_err(|error| unable(error.to_string()))?;
        inventory
            .write(found.as_ref(), manifest.as_ref())
            .await
            .map_err(|why| bad(format!("{why}; those before it were applied")))?;
    }
    Ok(changes.len())
}

async fn take(
    State(api): State<Arc<Cluster>>,
    Path(source): Path<(String, String)>,
    headers: HeaderMap,
    body: Bytes,
) -> (StatusCode, Json<Value>) {
    match apply(api, source, &headers, &body).await {
        Ok(count) => (StatusCode::OK, Json(json!({"applied": count}))),
        Err((code, why)) => (code, Json(json!({"error": why}))),
    }
}

pub(crate) async fn serve_pushes(api: Arc<Cluster>, listener: TcpListener) {
    let routes =
        Router::new().route("/api/v1/{namespace}/target-source/{name}/applyTargets", post(take));
    let _ =
        axum::serve(listener, routes.layer(DefaultBodyLimit::max(MAX_BODY_BYTES)).with_state(api))
            .await;
}
