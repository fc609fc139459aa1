//! gnmic's REST API, as far as an operator uses it.

use std::convert::Infallible;
use std::fmt::Write;
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Path, RawQuery, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use farside_api::gnmic::rest::{self, Errors, Phase, Section, mask};
use farside_link::http::Json;
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::engine::Engine;
use crate::outputs::{TEXT_FORMAT, escaped_label};
use crate::settings::{decode, lacks};

const MAX_CONFIG_BYTES: usize = 128 << 20;

type Shared = State<Arc<Engine>>;

pub(crate) fn routes(engine: Arc<Engine>, has_metrics: bool) -> Router {
    let routes = Router::new()
        .route(rest::APPLY, post(apply))
        .route(rest::HEALTH, get(async || Json(json!({"status": "healthy"}))))
        .route(
            "/api/v1/config",
            get(async |State(engine): Shared| masked(json!(engine.view.lock().config))),
        )
        .route(rest::TARGETS, get(targets))
        .route(&format!("{}/{{*name}}", rest::TARGETS), get(target))
        .route(&format!("{}/{{section}}", rest::EVENTS), get(events))
        .fallback(async || refusal(StatusCode::NOT_FOUND, lacks("this route")));
    if has_metrics { routes.route("/metrics", get(metrics)) } else { routes }.with_state(engine)
}

fn refusal(code: StatusCode, why: impl ToString) -> Response {
    (code, Json(Errors { errors: vec![why.to_string()] })).into_response()
}

fn masked(mut value: Value) -> Json<Value> {
    mask(&mut value);
    Json(value)
}

async fn apply(State(engine): Shared, headers: HeaderMap, body: Body) -> Response {
    let too_large = || refusal(StatusCode::BAD_REQUEST, "the body is cut short, or over 128 MiB");
    let Ok(mut body) = to_bytes(body, MAX_CONFIG_BYTES).await else { return too_large() };
    if headers.get(header::CONTENT_ENCODING).is_some_and(|own| own == "gzip") {
        let mut plain = Vec::new();
        match flate2::read::GzDecoder::new(&body[..])
            .take(MAX_CONFIG_BYTES as u64)
            .read_to_end(&mut plain)
        {
            Ok(MAX_CONFIG_BYTES) => return too_large(),
            Ok(_) => body = plain.into(),
            Err(error) => {
                return refusal(
                    StatusCode::INTERNAL_SERVER_ERROR,
                    format!("the body is not gzip: {error}"),
                );
            }
        }
    }
    let config = serde_json::from_slice(&body)
        .map_err(|error| format!("the body is not JSON: {error}"))
        .and_then(|own| decode(&own));
    // A caller that hangs up must not leave it half done.
    match tokio::spawn(async move { engine.apply(config?).await }).await {
        Ok(Ok(errors)) if errors.is_empty() => StatusCode::OK.into_response(),
        Ok(Ok(errors)) => Json(Errors { errors }).into_response(),
        Ok(Err(why)) => refusal(StatusCode::BAD_REQUEST, why),
        Err(error) => refusal(StatusCode::INTERNAL_SERVER_ERROR, error),
    }
}

fn described(engine: &Engine, name: &str, config: &Value) -> Value {
    json!({"name": name, "config": masked(config.clone()).0, "state": engine.board.get(Section::Targets, name)})
}

async fn targets(State(engine): Shared) -> Json<Vec<Value>> {
    let view = engine.view.lock().clone();
    Json(
        view.config.targets.iter().map(|(name, config)| described(&engine, name, config)).collect(),
    )
}

async fn target(State(engine): Shared, Path(name): Path<String>) -> Response {
    match engine.view.lock().clone().config.targets.get(&name) {
        Some(config) => Json([described(&engine, &name, config)]).into_response(),
        None => refusal(StatusCode::NOT_FOUND, format!("there is no target {name}")),
    }
}

async fn events(
    State(engine): Shared,
    Path(section): Path<String>,
    RawQuery(query): RawQuery,
) -> Response {
    let is_config = query.is_some_and(|own| own.contains("store=config"));
    let Some(section) = decode(&section.into()).ok().filter(|_| !is_config) else {
        return refusal(
            StatusCode::BAD_REQUEST,
            lacks("events but for the state of targets, outputs and inputs"),
        );
    };
    let changes = stream::unfold(engine.board.follow(section), async |mut follower| {
        Some((stream::iter(follower.changes().await), follower))
    });
    let events = changes.flatten().map(|own| {
        let name = format!("{:?}", own.event_type).to_lowercase();
        Ok::<_, Infallible>(Event::default().event(name).data(json!(own).to_string()))
    });
    Sse::new(events).keep_alive(KeepAlive::new().interval(Duration::from_secs(15))).into_response()
}

async fn metrics(State(engine): Shared) -> impl IntoResponse {
    let (view, mut page) = (engine.view.lock().clone(), String::new());
    let mut family = |name: &str, type_: &str, rows: &mut dyn Iterator<Item = (String, u64)>| {
        let _ = writeln!(page, "# TYPE {name} {type_}");
        page.extend(rows.map(|(labels, value)| format!("{name}{{{labels}}} {value}\n")));
    };
    let label = |name: &str, value: &str| format!("{name}=\"{}\"", escaped_label(value));
    let is_up = |name| {
        engine.board.get(Section::Targets, name).is_some_and(|own| own.state == Phase::Running)
    };
    family(
        "gnmic_target_up",
        "gauge",
        &mut view.config.targets.keys().map(|name| (label("name", name), is_up(name).into())),
    );
    let mut received = view.origins.iter().map(|own| {
        (
            [label("subscription", &own.subscription), label("target", &own.source)].join(","),
            own.received.load(Relaxed),
        )
    });
    family("gnmic_targets_subscribe_response_received_count", "counter", &mut received);
    for (at, (name, type_)) in [
        ("values_total", "counter"),
        ("dropped_messages_total", "counter"),
        ("lost_values_total", "counter"),
        ("queued_bytes", "gauge"),
    ]
    .into_iter()
    .enumerate()
    {
        let mut rows = view.gauges.iter().map(|(output, own)| {
            (
                label("output", output),
                [&own.values, &own.dropped, &own.lost, &own.bytes][at].load(Relaxed),
            )
        });
        family(&format!("farside_collector_output_{name}"), type_, &mut rows);
    }
    ([(header::CONTENT_TYPE, TEXT_FORMAT)], page)
}
