//! Getting a Release's files from the hub, and laying them out.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::http::{Request, Response, StatusCode, header};
use farside_api::release::File;
use farside_api::site::{Member, Stage};
use farside_link::http::accepted;
use farside_link::protocol::path;
use farside_manifest::clean_path;
use futures::StreamExt;
use futures::future::try_join_all;
use tokio::time::Instant;

use crate::Agent;
use crate::planner::Answer;
use crate::stages::{Hopeless, Node, Queued};

/// Orders reach a site's nodes at about the same time.
const SENIOR_PATIENCE: Duration = Duration::from_secs(10);
/// A node that is busy storing a large file, or changing its agent, misses an answer or two.
const SHARER_PATIENCE: Duration = Duration::from_secs(30);

const AT_ONCE: usize = 4;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

fn awaiting(senior: &Member) -> anyhow::Error {
    Queued(format!("waiting for {} to download the Release", senior.name)).into()
}

impl Node {
    /// The first control node fetches from the hub, and the others from it.
    pub(crate) async fn fetch_all(&self, files: &[&File]) -> Result<()> {
        let (senior, limit) = (self.sharer().await?, self.orders().download_limit);
        let fetch = async |file: &File| {
            if let Some((senior, has_all)) = senior {
                let shared = self
                    .agent
                    .obtain(file, &format!("/v1/blobs/{}", file.digest), |request| {
                        self.send(senior, request)
                    })
                    .await;
                if shared.is_ok() || !has_all {
                    return shared.map_err(|_| awaiting(senior));
                }
            }
            let tunnel = self.agent.tunnel.borrow().clone();
            let send = async |request| {
                Ok(tunnel
                    .context("there is no tunnel to the hub")?
                    .send(request)
                    .await?
                    .map(|body| paced(body, limit)))
            };
            self.agent
                .obtain(file, &path(&self.site, &format!("blobs/{}", file.digest)), send)
                .await
        };
        for some in files.chunks(if limit.is_some() { 1 } else { AT_ONCE }) {
            try_join_all(some.iter().map(|file| fetch(file))).await?;
        }
        Ok(())
    }

    /// The node to fetch from, and whether it has all that it is going to get.
    async fn sharer(&self) -> Result<Option<(&Member, bool)>> {
        for senior in self.seniors() {
            match self.ask::<Answer>(senior, "ping", &false).await {
                Ok(answer) if answer.is_blocked => {}
                Ok(answer) if answer.release == self.orders().release.name => {
                    self.sharer.send_replace(Some((senior.key_id.clone(), Instant::now())));
                    return Ok(Some((senior, answer.passed.contains(&Stage::Agent))));
                }
                Err(_)
                    if self.sharer.borrow().as_ref().is_some_and(|(key, heard)| {
                        *key == senior.key_id && heard.elapsed() < SHARER_PATIENCE
                    }) =>
                {
                    return Err(awaiting(senior));
                }
                _ => anyhow::ensure!(
                    self.ordered_at.elapsed() > SENIOR_PATIENCE,
                    "waiting for {} to get its orders",
                    senior.name
                ),
            }
        }
        Ok(None)
    }
}

pub(crate) fn paced(body: Body, bytes_a_second: Option<u64>) -> Body {
    let Some(limit) = bytes_a_second else { return body };
    let (started, mut bytes) = (Instant::now(), 0);
    Body::from_stream(body.into_data_stream().then(move |chunk| {
        bytes += chunk.as_ref().map_or(0, |chunk| chunk.len());
        let due = tokio::time::sleep_until(
            started + Duration::from_secs_f64(bytes as f64 / limit.max(1) as f64),
        );
        futures::FutureExt::map(due, |()| chunk)
    }))
}

impl Agent {
    /// The file's place in the store. If it is not there, `send` asks the hub for the rest of it.
    pub(crate) async fn obtain<F: Future<Output = Result<Response<Body>>>>(
        &self,
        file: &File,
        path: &str,
        send: impl FnOnce(Request<Body>) -> F,
    ) -> Result<PathBuf> {
        let blobs = self.state.blobs();
        let fetch = async {
            let mut blob = blobs.receive(&file.digest)?;
            let request =
                Request::get(path).header(header::RANGE, format!("bytes={}-", blob.received()));
            let response =
                tokio::time::timeout(ANSWER_TIMEOUT, send(request.body(Body::empty())?)).await??;
            let response = accepted(response).await?;
            if response.status() != StatusCode::PARTIAL_CONTENT {
                blob.start_over()?;
            }
            let mut chunks = response.into_body().into_data_stream();
            match farside_link::blobs::write(blob, &mut chunks, file.size, true).await {
                Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                    Err(Hopeless(format!("{error}. Run `farside release push` again")).into())
                }
                written => anyhow::Ok(written.map(drop)?),
            }
        };
        if !blobs.has(&file.digest) {
            fetch.await.with_context(|| format!("cannot fetch {}", file.name))?;
        }
        Ok(blobs.path(&file.digest))
    }

    /// Makes a folder of files that are in the store. One that is in place is whole.
    pub(crate) fn install(&self, folder: &str, files: &[&File]) -> Result<()> {
        let place = self.state.parts().join(folder);
        if place.is_dir() {
            return Ok(());
        }
        let work = place.with_extension("partial");
        let _ = std::fs::remove_dir_all(&work);
        std::fs::create_dir_all(&work)?;
        for file in files {
            let link = work.join(
                clean_path("", &file.name)
                    .with_context(|| format!("{:?} is not a relative path", file.name))?,
            );
            std::fs::create_dir_all(link.parent().unwrap_or(&work))?;
            std::fs::hard_link(self.state.blobs().path(&file.digest), link)?;
        }
        let folders: std::collections::BTreeSet<_> = files
            .iter()
            .flat_map(|file| std::path::Path::new(&file.name).ancestors().skip(1))
            .collect();
        for folder in folders {
            std::fs::File::open(work.join(folder))?.sync_all()?;
        }
        std::fs::rename(work, &place)?;
        Ok(std::fs::File::open(self.state.parts())?.sync_all()?)
    }
}
