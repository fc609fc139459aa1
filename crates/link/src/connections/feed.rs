//! The stream in which one replica sends another its nodes: all of them, then each that changes.
//!
//! Each line of the feed is one [`FeedEntry`] in JSON, or is empty. A listener that lags costs one
//! set entry for each node, however often that node changes.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::body::Body;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::{ConnectionTable, NodeConnection, NodeId};

/// A feed sends a line at least this often.
pub(super) const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
const MAX_BATCH_ENTRIES: usize = 256;

#[derive(Serialize, Deserialize)]
pub(super) struct FeedEntry {
    #[serde(rename = "place")]
    pub id: NodeId,
    #[serde(rename = "line")]
    pub connection: NodeConnection,
}

#[derive(Default)]
pub(super) struct Feeds(Mutex<Vec<Weak<Feed>>>);

#[derive(Default)]
struct Feed {
    pending: Mutex<BTreeSet<NodeId>>,
    changed: Notify,
}

impl Feeds {
    pub fn mark_changed(&self, id: impl Fn() -> NodeId) {
        self.0.lock().retain(|feed| {
            let Some(feed) = feed.upgrade() else { return false };
            feed.pending.lock().insert(id());
            feed.changed.notify_one();
            true
        });
    }
}

impl Feed {
    async fn next(&self, table: &ConnectionTable) -> String {
        if self.pending.lock().is_empty() {
            let _ = tokio::time::timeout(KEEPALIVE_INTERVAL, self.changed.notified()).await;
        }
        let ids = std::iter::from_fn(|| self.pending.lock().pop_first()).take(MAX_BATCH_ENTRIES);
        let entries = ids.filter_map(|id| {
            let connection = table.get(&id.site)?.local_connection(&id.node)?;
            serde_json::to_string(&FeedEntry { id, connection }).ok()
        });
        entries.collect::<Vec<_>>().join("\n") + "\n"
    }
}

/// It never ends.
pub(super) fn feed(table: Arc<ConnectionTable>) -> Body {
    let feed = Arc::new(Feed::default());
    table.shared.feeds.0.lock().push(Arc::downgrade(&feed));
    let live = Vec::from_iter(table.all().iter().flat_map(|site| site.live_nodes()));
    feed.pending.lock().extend(live);
    Body::from_stream(futures::stream::unfold((feed, table), async |(feed, table)| {
        Some((Ok::<_, Infallible>(feed.next(&table).await), (feed, table)))
    }))
}
