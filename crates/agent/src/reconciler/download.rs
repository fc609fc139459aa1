//! Chooses where a Release's files come from: another control node, or the hub.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use farside_api::release::File;
use farside_api::site::{Member, Stage};
use farside_link::protocol::path;
use futures::future::try_join_all;
use tokio::time::Instant;

use super::NodeReconciler;
use crate::download::throttle;
use crate::error::Queued;

/// A site's nodes get their node config at about the same time.
const PEER_CONFIG_TIMEOUT: Duration = Duration::from_secs(10);
/// A node that is busy storing a large file, or changing its agent, misses an answer or two.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(30);

const CONCURRENT_DOWNLOADS: usize = 4;

struct PeerSource<'a> {
    peer: &'a Member,
    /// It has all the files that it is going to get.
    is_complete: bool,
}

fn queued_behind(control: &Member) -> anyhow::Error {
    Queued(format!("waiting for {} to download the Release", control.name)).into()
}

impl NodeReconciler {
    /// The first control node fetches from the hub, and the others from it.
    pub async fn download_all(&self, files: &[&File]) -> Result<()> {
        let source = self.choose_source().await?;
        let limit = self.node_config().download_limit;
        let fetch = async |file: &File| {
            if let Some(PeerSource { peer, is_complete }) = source {
                let path = format!("/v1/blobs/{}", file.digest);
                let downloaded =
                    self.agent.download(file, &path, |request| self.send(peer, request)).await;
                if downloaded.is_ok() || !is_complete {
                    return downloaded.map_err(|_| queued_behind(peer));
                }
            }
            let tunnel = self.agent.tunnel.borrow().clone();
            let send = async |request| {
                let tunnel = tunnel.context("there is no tunnel to the hub")?;
                Ok(tunnel.send(request).await?.map(|body| throttle(body, limit)))
            };
            let path = path(&self.site, &format!("blobs/{}", file.digest));
            self.agent.download(file, &path, send).await
        };
        for batch in files.chunks(if limit.is_some() { 1 } else { CONCURRENT_DOWNLOADS }) {
            try_join_all(batch.iter().map(|file| fetch(file))).await?;
        }
        Ok(())
    }

    /// `None` is the hub.
    async fn choose_source(&self) -> Result<Option<PeerSource<'_>>> {
        for control in self.earlier_controls() {
            let is_recent = |(key, seen): &(_, Instant)| {
                *key == control.key_id && seen.elapsed() < SOURCE_TIMEOUT
            };
            match self.peer_status(control, false).await {
                Ok(status) if status.is_blocked => {}
                Ok(status) if status.release == self.node_config().release.name => {
                    self.last_source.send_replace(Some((control.key_id.clone(), Instant::now())));
                    let is_complete = status.passed.contains(&Stage::Agent);
                    return Ok(Some(PeerSource { peer: control, is_complete }));
                }
                Err(_) if self.last_source.borrow().as_ref().is_some_and(is_recent) => {
                    return Err(queued_behind(control));
                }
                _ if self.configured_at.elapsed() > PEER_CONFIG_TIMEOUT => {}
                _ => bail!("waiting for {} to get its node config", control.name),
            }
        }
        Ok(None)
    }
}
