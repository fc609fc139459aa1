//! Downloads a Release's files into the blob store, with resume, and installs them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::body::Body;
use axum::http::{Request, Response, StatusCode, header};
use farside_api::permanent;
use farside_api::release::File;
use farside_link::http::accepted;
use farside_manifest::clean_path;
use futures::StreamExt;
use tokio::time::Instant;

use crate::Agent;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn throttle(body: Body, bytes_per_second: Option<u64>) -> Body {
    let Some(limit) = bytes_per_second else { return body };
    let started = Instant::now();
    let mut bytes = 0;
    Body::from_stream(body.into_data_stream().then(move |chunk| {
        bytes += chunk.as_ref().map_or(0, |chunk| chunk.len());
        let due = started + Duration::from_secs_f64(bytes as f64 / limit.max(1) as f64);
        futures::FutureExt::map(tokio::time::sleep_until(due), |()| chunk)
    }))
}

impl Agent {
    /// The file's path in the store. If it is missing, `send` requests the rest of it.
    pub(crate) async fn download<F: Future<Output = Result<Response<Body>>>>(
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
                tokio::time::timeout(RESPONSE_TIMEOUT, send(request.body(Body::empty())?))
                    .await??;
            let response = accepted(response).await?;
            if response.status() != StatusCode::PARTIAL_CONTENT {
                blob.truncate()?;
            }
            let mut chunks = response.into_body().into_data_stream();
            match farside_link::blobs::write(blob, &mut chunks, file.size, true).await {
                Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                    bail!(permanent!("{error}. Run `farside release push` again"))
                }
                written => anyhow::Ok(written.map(drop)?),
            }
        };
        if !blobs.has(&file.digest) {
            fetch.await.with_context(|| format!("cannot fetch {}", file.name))?;
        }
        Ok(blobs.path(&file.digest))
    }

    /// Makes a folder of files that are in the store. The folder appears complete or not at all.
    pub(crate) fn install(&self, folder: &str, files: &[&File]) -> Result<()> {
        let target = self.state.parts().join(folder);
        if target.is_dir() {
            return Ok(());
        }
        let partial = target.with_extension("partial");
        let _ = std::fs::remove_dir_all(&partial);
        std::fs::create_dir_all(&partial)?;
        for file in files {
            let name = &file.name;
            let path = clean_path("", name);
            let link =
                partial.join(path.with_context(|| format!("{name:?} is not a relative path"))?);
            std::fs::create_dir_all(link.parent().unwrap_or(&partial))?;
            std::fs::hard_link(self.state.blobs().path(&file.digest), link)?;
        }
        let folders = files.iter().flat_map(|file| Path::new(&file.name).ancestors().skip(1));
        for folder in BTreeSet::from_iter(folders) {
            std::fs::File::open(partial.join(folder))?.sync_all()?;
        }
        std::fs::rename(partial, &target)?;
        Ok(std::fs::File::open(self.state.parts())?.sync_all()?)
    }
}
