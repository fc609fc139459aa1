//! gnmic's REST API, as far as an operator uses it.

use std::convert::Infallible;
use std::fmt::Write;
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Path, RawQuery, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use farside_api::gnmic::rest::{self, ApiErrors, Phase, Section, mask_secrets};
use farside_api::permanent;
use farside_link::http::Json;
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::config::{decode, unsupported};
use crate::engine::{Engine, Origin};
use crate::outputs::{OutputMetrics, TEXT_FORMAT, escaped_label};

const MAX_CONFIG_BYTES: usize = 128 << 20;

type Shared = State<Arc<Engine>>;

pub(crate) fn routes(engine: Arc<Engine>, has_metrics: bool) -> Router {
    let config = async |State(engine): Shared| masked(json!(engine.snapshot.lock().config));
    let routes = Router::new()
        .route(rest::APPLY, post(apply))
        .route(rest::LEASE, post(renew_lease))
        .route(rest::HEALTH, get(async || Json(json!({"status": "healthy"}))))
        .route("/api/v1/config", get(config))
        .route(rest::TARGETS, get(targets))
        .route(&format!("{}/{{*name}}", rest::TARGETS), get(target))
        .route(&format!("{}/{{section}}", rest::EVENTS), get(events))
        .fallback(async || error_response(StatusCode::NOT_FOUND, unsupported("this route")));
    if has_metrics { routes.route("/metrics", get(metrics)) } else { routes }.with_state(engine)
}

fn error_response(code: StatusCode, cause: impl ToString) -> Response {
    (code, Json(ApiErrors { errors: vec![cause.to_string()] })).into_response()
}

fn masked(mut value: Value) -> Json<Value> {
    mask_secrets(&mut value);
    Json(value)
}

async fn apply(State(engine): Shared, headers: HeaderMap, body: Body) -> Response {
    let too_large =
        || error_response(StatusCode::BAD_REQUEST, "the body is cut short, or over 128 MiB");
    let Ok(mut body) = to_bytes(body, MAX_CONFIG_BYTES).await else { return too_large() };
    if headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding == "gzip") {
        let mut plain = Vec::new();
        let mut decoder = flate2::read::GzDecoder::new(&body[..]).take(MAX_CONFIG_BYTES as u64);
        match decoder.read_to_end(&mut plain) {
            Ok(MAX_CONFIG_BYTES) => return too_large(),
            Ok(_) => body = plain.into(),
            Err(error) => {
                let message = format!("the body is not gzip: {error}");
                return error_response(StatusCode::INTERNAL_SERVER_ERROR, message);
            }
        }
    }
    let config = serde_json::from_slice(&body)
        .map_err(|error| permanent!("the body is not JSON: {error}"))
        .and_then(|body| decode(&body));
    // A caller that hangs up must not leave it half done.
    match tokio::spawn(async move { engine.apply(config?, Origin::Api).await }).await {
        Ok(Ok(errors)) if errors.is_empty() => StatusCode::OK.into_response(),
        Ok(Ok(errors)) => Json(ApiErrors { errors }).into_response(),
        Ok(Err(cause)) => error_response(StatusCode::BAD_REQUEST, cause),
        Err(error) => error_response(StatusCode::INTERNAL_SERVER_ERROR, error),
    }
}

async fn renew_lease(State(engine): Shared, body: bytes::Bytes) -> Response {
    match serde_json::from_slice(&body) {
        Ok(lease) => {
            engine.renewals.send_replace(Some((lease, tokio::time::Instant::now())));
            StatusCode::OK.into_response()
        }
        Err(error) => {
            error_response(StatusCode::BAD_REQUEST, format!("the body is no lease: {error}"))
        }
    }
}

fn target_json(engine: &Engine, name: &str, config: &Value) -> Value {
    json!({"name": name, "config": masked(config.clone()).0, "state": engine.store.get(Section::Targets, name)})
}

async fn targets(State(engine): Shared) -> Json<Vec<Value>> {
    let snapshot = engine.snapshot.lock().clone();
    let targets = snapshot.config.targets.iter();
    Json(targets.map(|(name, config)| target_json(&engine, name, config)).collect())
}

async fn target(State(engine): Shared, Path(name): Path<String>) -> Response {
    match engine.snapshot.lock().clone().config.targets.get(&name) {
        Some(config) => Json([target_json(&engine, &name, config)]).into_response(),
        None => error_response(StatusCode::NOT_FOUND, format!("there is no target {name}")),
    }
}

async fn events(
    State(engine): Shared,
    Path(section): Path<String>,
    RawQuery(query): RawQuery,
) -> Response {
    let is_config = query.is_some_and(|query| query.contains("store=config"));
    let Some(section) = decode(&section.into()).ok().filter(|_| !is_config) else {
        let error = unsupported("events but for the state of targets, outputs and inputs");
        return error_response(StatusCode::BAD_REQUEST, error);
    };
    let changes = stream::unfold(engine.store.watch(section), async |mut watcher| {
        Some((stream::iter(watcher.next_events().await), watcher))
    });
    let events = changes.flatten().map(|change| {
        let name = format!("{:?}", change.event_type).to_lowercase();
        Ok::<_, Infallible>(Event::default().event(name).data(json!(change).to_string()))
    });
    Sse::new(events).keep_alive(KeepAlive::new().interval(Duration::from_secs(15))).into_response()
}

async fn metrics(State(engine): Shared) -> impl IntoResponse {
    let snapshot = engine.snapshot.lock().clone();
    let mut page = String::new();
    let mut family = |name: &str, type_: &str, rows: &mut dyn Iterator<Item = (String, u64)>| {
        let _ = writeln!(page, "# TYPE {name} {type_}");
        page.extend(rows.map(|(labels, value)| format!("{name}{{{labels}}} {value}\n")));
    };
    let label = |name: &str, value: &str| format!("{name}=\"{}\"", escaped_label(value));
    let is_up = |name| {
        engine
            .store
            .get(Section::Targets, name)
            .is_some_and(|target| target.state == Phase::Running)
    };
    let mut up =
        snapshot.config.targets.keys().map(|name| (label("name", name), is_up(name).into()));
    family("gnmic_target_up", "gauge", &mut up);
    let mut received = snapshot.event_metas.iter().map(|meta| {
        let labels = [label("subscription", &meta.subscription), label("target", &meta.source)];
        (labels.join(","), meta.received.load(Relaxed))
    });
    family("gnmic_targets_subscribe_response_received_count", "counter", &mut received);
    let mut output_family = |name: &str, type_, pick: fn(&OutputMetrics) -> &AtomicU64| {
        let outputs = snapshot.output_metrics.iter();
        let mut rows =
            outputs.map(|(name, metrics)| (label("output", name), pick(metrics).load(Relaxed)));
        family(&format!("farside_collector_output_{name}"), type_, &mut rows);
    };
    output_family("values_total", "counter", |metrics| &metrics.values);
    output_family("dropped_messages_total", "counter", |metrics| &metrics.dropped);
    output_family("lost_values_total", "counter", |metrics| &metrics.lost);
    output_family("queued_bytes", "gauge", |metrics| &metrics.bytes);
    ([(header::CONTENT_TYPE, TEXT_FORMAT)], page)
}
