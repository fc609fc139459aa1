//! What the hub asks of a node for `site backup`, `restore` and `support-bundle`.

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
use farside_node::etcd::{Etcd, newest_backup};
use farside_node::{Pki, Ports};
use regex::Regex;

use crate::{Agent, supervisor};

const LOG_TAIL_BYTES: u64 = 512 << 10;
/// The state files that hold no secret.
const SHOWN: [&str; 4] = ["progress.json", "ledger.json", "services.json", "installed.json"];

pub(crate) fn routes() -> Router<Arc<Agent>> {
    Router::new()
        .route(&format!("{MAINTENANCE}/snapshot/{{which}}"), get(snapshot))
        .route(&format!("{MAINTENANCE}/restore/{{digest}}/{{size}}"), put(receive))
        .route(&format!("{MAINTENANCE}/bundle"), get(bundle))
}

/// A request for the site's API always names its caller, and gets no further than this.
async fn answer(
    agent: &Agent,
    request: &HeaderMap,
    work: impl Future<Output = Result<Response>>,
) -> Response {
    if request.contains_key("impersonate-user") || agent.digest.is_none() {
        return status(
            StatusCode::NOT_FOUND,
            "NotFound",
            "only a managed node has this, and only for the hub",
        );
    }
    work.await.unwrap_or_else(|error| {
        status(StatusCode::UNPROCESSABLE_ENTITY, "Invalid", format_args!("{error:#}"))
    })
}

async fn snapshot(
    State(agent): State<Arc<Agent>>,
    Path(which): Path<String>,
    request: HeaderMap,
) -> Response {
    let work = async {
        let folder = agent.state.backups();
        let file = match which.as_str() {
            "now" => {
                Etcd::local(&Pki::at(agent.state.folder()), Ports::STANDARD)?
                    .back_up(&folder, "manual", 1)
                    .await?
            }
            _ => newest_backup(&folder, "").context("it has kept no snapshot")?,
        };
        Ok(farside_link::blobs::answer(&file, &HeaderMap::new())?)
    };
    answer(&agent, &request, work).await
}

async fn receive(
    State(agent): State<Arc<Agent>>,
    Path((digest, size)): Path<(Digest, u64)>,
    request: Request,
) -> Response {
    let (parts, body) = request.into_parts();
    let work = async {
        let mut blob = agent.state.blobs().receive(&digest)?;
        blob.start_over()?;
        farside_link::blobs::write(blob, &mut body.into_data_stream(), size, true).await?;
        Ok(StatusCode::NO_CONTENT.into_response())
    };
    answer(&agent, &parts.headers, work).await
}

/// Programs should log no secret, and this is for those that do.
fn scrub(log: &str) -> Result<String> {
    static SECRETS: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
        Regex::new(
            r#"(?s-u)eyJ[\w-]+\.[\w-]+\.[\w-]*|-----BEGIN [A-Z ]*PRIVATE KEY-----[\x00-\x7f]*?-----END|(?i)(bearer |(password|token|secret)"?[=:] ?"?)[!#-~]+|://[\w.%-]+:[!-.0-?A-~]+@"#,
        )
    });
    Ok(SECRETS.as_ref().map_err(Clone::clone)?.replace_all(log, "***").into())
}

async fn bundle(State(agent): State<Arc<Agent>>, request: HeaderMap) -> Response {
    let work = async {
        let mut files = Tree::default();
        files.insert("facts.json", serde_json::to_string_pretty(&farside_node::facts())?)?;
        for name in SHOWN {
            files
                .insert(name, std::fs::read(agent.state.folder().join(name)).unwrap_or_default())?;
        }
        for path in supervisor::logs()
            .read_dir()?
            .flatten()
            .map(|entry| entry.path())
            .filter(|path| path.extension().is_some_and(|end| end == "log"))
        {
            let (mut log, mut tail) = (std::fs::File::open(&path)?, Vec::new());
            log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(LOG_TAIL_BYTES)))?;
            log.take(LOG_TAIL_BYTES).read_to_end(&mut tail)?;
            files.insert(
                &path.file_name().unwrap_or_default().to_string_lossy(),
                scrub(&String::from_utf8_lossy(&tail))?,
            )?;
        }
        Ok(Body::from(files.pack()?).into_response())
    };
    answer(&agent, &request, work).await
}

#[cfg(test)]
mod tests {
    #[test]
    fn secrets_are_scrubbed_from_logs() {
        for line in [
            "t eyJhorse.horse.horse é",
            "Authorization: Bearer horse",
            r#"{"password": "horse"} token=horse"#,
            "via http://me:horse@proxy",
            "-----BEGIN EC PRIVATE KEY-----\nhorse\n-----END EC PRIVATE KEY-----",
        ] {
            assert!(!super::scrub(line).unwrap().contains("horse"), "{line}");
        }
        assert_eq!(
            super::scrub("https://10.0.0.1:6443/a b@c").unwrap(),
            "https://10.0.0.1:6443/a b@c"
        );
    }
}
