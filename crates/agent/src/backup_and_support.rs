//! The routes that the hub calls for `site backup`, `restore` and `support-bundle`.

use std::io::{Read, Seek, SeekFrom};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};
use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, put};
use farside_api::Digest;
use farside_link::http::status;
use farside_link::protocol::MAINTENANCE;
use farside_manifest::Tree;
use farside_node::etcd::{Etcd, newest_snapshot};
use farside_node::{Pki, Ports};
use regex::Regex;

use crate::{Agent, supervisor};

const LOG_TAIL_BYTES: u64 = 512 << 10;
/// The state files that hold no secret.
const BUNDLED_FILES: [&str; 4] =
    ["progress.json", "ledger.json", "services.json", "installed.json"];

type Shared = State<Arc<Agent>>;

pub(crate) fn routes() -> Router<Arc<Agent>> {
    Router::new()
        .route(&format!("{MAINTENANCE}/snapshot/{{which}}"), get(snapshot))
        .route(&format!("{MAINTENANCE}/restore/{{digest}}/{{size}}"), put(receive))
        .route(&format!("{MAINTENANCE}/bundle"), get(bundle))
}

/// A proxied request for the site's API always impersonates a user, and is refused here.
async fn respond(
    agent: &Agent,
    request: &HeaderMap,
    work: impl Future<Output = Result<Response>>,
) -> Response {
    if request.contains_key("impersonate-user") || agent.digest.is_none() {
        let message = "only a managed node has this, and only for the hub";
        return status(StatusCode::NOT_FOUND, "NotFound", message);
    }
    work.await.unwrap_or_else(|error| {
        status(StatusCode::UNPROCESSABLE_ENTITY, "Invalid", format_args!("{error:#}"))
    })
}

async fn snapshot(State(agent): Shared, Path(which): Path<String>, request: HeaderMap) -> Response {
    let work = async {
        let folder = agent.state.backups();
        let file = match which.as_str() {
            "now" => {
                let etcd = Etcd::local(&Pki::at(agent.state.folder()), Ports::STANDARD)?;
                etcd.save_snapshot(&folder, "manual", 1).await?
            }
            _ => newest_snapshot(&folder, "").context("it has no snapshot")?,
        };
        Ok(farside_link::blobs::answer(&file, &HeaderMap::new())?)
    };
    respond(&agent, &request, work).await
}

async fn receive(
    State(agent): Shared,
    Path((digest, size)): Path<(Digest, u64)>,
    request: Request,
) -> Response {
    let (parts, body) = request.into_parts();
    let work = async {
        let mut blob = agent.state.blobs().receive(&digest)?;
        blob.truncate()?;
        farside_link::blobs::write(blob, &mut body.into_data_stream(), size, true).await?;
        Ok(StatusCode::NO_CONTENT.into_response())
    };
    respond(&agent, &parts.headers, work).await
}

/// Programs should log no secret, and this is for those that do.
fn redact(log: &str) -> Result<String> {
    static SECRETS: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
        Regex::new(
            r#"(?s-u)eyJ[\w-]+\.[\w-]+\.[\w-]*|-----BEGIN [A-Z ]*PRIVATE KEY-----[\x00-\x7f]*?-----END|(?i)(bearer |(password|token|secret)"?[=:] ?"?)[!#-~]+|://[\w.%-]+:[!-.0-?A-~]+@"#,
        )
    });
    Ok(SECRETS.as_ref().map_err(Clone::clone)?.replace_all(log, "***").into())
}

async fn bundle(State(agent): Shared, request: HeaderMap) -> Response {
    let work = async {
        let mut files = Tree::default();
        files.insert("facts.json", serde_json::to_string_pretty(&farside_node::facts())?)?;
        for name in BUNDLED_FILES {
            let content = std::fs::read(agent.state.folder().join(name));
            files.insert(name, content.unwrap_or_default())?;
        }
        let paths = supervisor::log_folder().read_dir()?.flatten().map(|entry| entry.path());
        for path in paths.filter(|path| path.extension() == Some("log".as_ref())) {
            let mut log = std::fs::File::open(&path)?;
            let mut tail = Vec::new();
            log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(LOG_TAIL_BYTES)))?;
            log.take(LOG_TAIL_BYTES).read_to_end(&mut tail)?;
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            files.insert(&name, redact(&String::from_utf8_lossy(&tail))?)?;
        }
        Ok(Body::from(files.pack()?).into_response())
    };
    respond(&agent, &request, work).await
}

#[cfg(test)]
mod tests {
    #[test]
    fn secrets_are_redacted_from_logs() {
        for line in [
            "t eyJhorse.horse.horse é",
            "Authorization: Bearer horse",
            r#"{"password": "horse"} token=horse"#,
            "via http://me:horse@proxy",
            "-----BEGIN EC PRIVATE KEY-----\nhorse\n-----END EC PRIVATE KEY-----",
        ] {
            assert!(!super::redact(line).unwrap().contains("horse"), "{line}");
        }
        assert_eq!(
            super::redact("https://10.0.0.1:6443/a b@c").unwrap(),
            "https://10.0.0.1:6443/a b@c"
        );
    }
}
