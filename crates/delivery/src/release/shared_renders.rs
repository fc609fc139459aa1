//! One run of helm serves every site that gives it the same input: the same arguments and files,
//! and the same answer to each of its reads.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use farside_api::Result;
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::relay::{Read, RenderReads};

/// Long enough for the next wave of a rollout. A render holds its values' secrets.
const LIFETIME: Duration = Duration::from_secs(600);
const MAX_BYTES: usize = 32 << 20;
/// The first site to ask may be slow to answer helm, which must not hold up the others.
const MAX_WAIT: Duration = Duration::from_secs(5);

struct Render {
    output: Bytes,
    reads: Vec<(Read, String)>,
}

#[derive(Default)]
pub(crate) struct SharedRenders(Mutex<HashMap<String, Arc<SetOnce<Render>>>>);

impl SharedRenders {
    /// `render` runs helm with `reads`.
    pub(super) async fn get_or_render(
        self: &Arc<Self>,
        key: String,
        reads: &RenderReads,
        render: impl Future<Output = Result<Bytes>>,
    ) -> Result<Bytes> {
        let (cell, is_first) = self.entry(key);
        if !is_first
            && let Ok(shared) = tokio::time::timeout(MAX_WAIT, cell.wait()).await
            && reads.matches(&shared.reads).await
        {
            return Ok(shared.output.clone());
        }
        let output = render.await?;
        let _ = cell.set(Render { output: output.clone(), reads: reads.digests() });
        Ok(output)
    }

    fn entry(self: &Arc<Self>, key: String) -> (Arc<SetOnce<Render>>, bool) {
        let mut renders = self.0.lock();
        // With no render and nobody at work on one, the last try failed.
        let is_useful = |cell: &&Arc<SetOnce<_>>| cell.initialized() || Arc::strong_count(cell) > 1;
        if let Some(cell) = renders.get(&key).filter(is_useful) {
            return (cell.clone(), false);
        }
        let sizes = renders.values().filter_map(|cell| Some(cell.get()?.output.len()));
        if sizes.sum::<usize>() > MAX_BYTES {
            renders.clear();
        }
        let cell = Arc::new(SetOnce::new());
        renders.insert(key.clone(), cell.clone());
        let this = Arc::downgrade(self);
        tokio::spawn(async move {
            tokio::time::sleep(LIFETIME).await;
            this.upgrade().map(|this| this.0.lock().remove(&key));
        });
        (cell, true)
    }
}
