//! Getting a Release's files from the hub, and laying them out.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::http::{Request, Response, StatusCode, header};
use farside_api::release::File;
use farside_api::{ObjectRef, sha256_hex};
use farside_link::http::accepted;
use farside_link::protocol::path;
use farside_manifest::clean_path;
use futures::future::try_join_all;

use crate::Agent;
use crate::stages::Hopeless;

const AT_ONCE: usize = 4;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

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
            match farside_link::blobs::write(blob, response.into_body(), file.size, true).await {
                Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                    Err(Hopeless(format!("{error}. Run `farside release push` again")).into())
                }
                written => anyhow::Ok(written?),
            }
        };
        if !blobs.has(&file.digest) {
            fetch.await.with_context(|| format!("cannot fetch {}", file.name))?;
        }
        Ok(blobs.path(&file.digest))
    }

    pub(crate) async fn fetch(&self, site: &ObjectRef, file: &File) -> Result<PathBuf> {
        let tunnel = self.tunnel.borrow().clone();
        let send =
            async |request| tunnel.context("there is no tunnel to the hub")?.send(request).await;
        self.obtain(file, &path(site, &format!("blobs/{}", file.digest)), send).await
    }

    /// A folder that holds exactly these files. One that is in place is whole.
    pub(crate) async fn install(
        &self,
        site: &ObjectRef,
        name: &str,
        files: &[&File],
    ) -> Result<PathBuf> {
        let hash = sha256_hex(&serde_json::to_vec(files)?);
        let place = self.state.folder().join(format!("parts/{name}-{}", &hash[..12]));
        if place.is_dir() {
            return Ok(place);
        }
        let distinct: Vec<_> = files
            .iter()
            .map(|file| (&file.digest, *file))
            .collect::<BTreeMap<_, _>>()
            .into_values()
            .collect();
        for some in distinct.chunks(AT_ONCE) {
            try_join_all(some.iter().map(|file| self.fetch(site, file))).await?;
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
        Ok(place)
    }
}
