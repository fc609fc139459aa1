//! The files, and the API behind them. A request for a view waits until that differs from what the page has.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use axum::Router;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use farside_api::rollout::{Action, DecodedRollout};
use farside_api::{ObjectRef, kinds, sha256_hex};
use farside_cluster::Observer;
use serde_json::json;
use tokio::time::{Instant, timeout, timeout_at};

use crate::Console;
use crate::guard::{self, Guard, SESSION};
use crate::views::Page;

/// After this it says that nothing has changed, so that a page can tell quiet from stale.
const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(5);
/// For what no watch tells of: the hub's Lease, and whatever is read from a site.
const RESYNC_PERIOD: Duration = Duration::from_secs(2);
const READ_TIMEOUT: Duration = Duration::from_secs(12);
const FILES: [(&str, &str, &str); 5] = [
    ("/console.css", "text/css", include_str!("../assets/console.css")),
    ("/console.js", "text/javascript", include_str!("../assets/console.js")),
    ("/dom.js", "text/javascript", include_str!("../assets/dom.js")),
    ("/pages.js", "text/javascript", include_str!("../assets/pages.js")),
    ("/icon.svg", "image/svg+xml", include_str!("../assets/icon.svg")),
];

pub(crate) fn all(console: Arc<Console>, guard: Arc<Guard>) -> Router {
    let session_guard = guard.clone();
    let redeem =
        async move |token: String| session_guard.redeem(&token).ok_or(StatusCode::UNAUTHORIZED);
    let file = |type_: &'static str, text: &'static str| {
        get(async move || ([(header::CONTENT_TYPE, format!("{type_}; charset=utf-8"))], text))
    };
    FILES
        .into_iter()
        .fold(Router::new(), |routes, (path, type_, text)| routes.route(path, file(type_, text)))
        .route(SESSION, post(redeem))
        .route("/api/view/{*page}", get(view))
        .route("/api/rollout/{namespace}/{name}/{action}/{wave}", post(act_on_rollout))
        .fallback(file("text/html", include_str!("../assets/index.html")))
        .layer(axum::middleware::from_fn_with_state(guard, guard::check))
        .with_state(console)
}

async fn view(
    State(console): State<Arc<Console>>,
    Path(page): Path<String>,
    request: HeaderMap,
) -> Response {
    let Some(page) = Page::at(&page) else {
        return (StatusCode::NOT_FOUND, "There is no such page.").into_response();
    };
    let observer = Observer::default();
    let end = Instant::now() + LONG_POLL_TIMEOUT;
    loop {
        let read = timeout(READ_TIMEOUT, console.read(&page, &observer)).await;
        let text = match read.unwrap_or_else(|_| Err(anyhow!("the hub's cluster does not answer")))
        {
            Ok(text) => text,
            Err(error) => {
                return (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}")).into_response();
            }
        };
        let tag = format!("\"{}\"", sha256_hex(text.as_bytes()));
        if request.get(header::IF_NONE_MATCH).is_none_or(|known| *known != *tag) {
            let headers = [(header::ETAG, &*tag), (header::CONTENT_TYPE, "application/json")];
            return (headers, text).into_response();
        }
        if Instant::now() >= end {
            return StatusCode::NOT_MODIFIED.into_response();
        }
        let _ = timeout_at(end.min(Instant::now() + RESYNC_PERIOD), observer.changed()).await;
    }
}

/// `wave` is the one that the person saw, so that a late click approves no other.
async fn act_on_rollout(
    State(console): State<Arc<Console>>,
    Path((namespace, name, action, wave)): Path<(String, String, Action, u32)>,
) -> Result<(), (StatusCode, String)> {
    let act = async {
        let name = ObjectRef::new(kinds::ROLLOUT, &namespace, &name);
        let known = console.hub.get(&name).await?.as_ref().and_then(DecodedRollout::from_object);
        let known = known.with_context(|| format!("{name} does not exist"))?;
        let is_stale = action == Action::Approve && known.status.wave != wave;
        ensure!(!is_stale, "it has moved on to another wave; look again");
        let (spec, _) = known.action_patch(action).map_err(|why| anyhow!(why))?;
        console.hub.merge_patch(&name, &json!({"spec": spec})).await?;
        Ok(())
    };
    act.await.map_err(|error| (StatusCode::CONFLICT, format!("{error:#}")))
}
