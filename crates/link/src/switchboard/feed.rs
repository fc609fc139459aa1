//! What one replica tells another of its nodes: all of them, then each that changes.
//!
//! Each line of the feed is one [`Entry`] in JSON, or is empty. A listener that lags costs one
//! mark for each node, however often that changes.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::body::Body;
use farside_api::site::KeyId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::{Line, Switchboard};

/// A feed speaks at least this often.
pub(super) const BEAT: Duration = Duration::from_secs(2);
const ENTRIES_AT_ONCE: usize = 256;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Place {
    /// Its uid.
    pub site: String,
    pub node: KeyId,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub place: Place,
    pub line: Line,
}

#[derive(Default)]
pub(super) struct Feeds(Mutex<Vec<Weak<Feed>>>);

#[derive(Default)]
struct Feed {
    untold: Mutex<BTreeSet<Place>>,
    grown: Notify,
}

impl Feeds {
    pub fn note(&self, place: impl Fn() -> Place) {
        self.0.lock().retain(|feed| {
            let Some(feed) = feed.upgrade() else { return false };
            feed.untold.lock().insert(place());
            feed.grown.notify_one();
            true
        });
    }
}

impl Feed {
    async fn next(&self, switchboard: &Switchboard) -> String {
        if self.untold.lock().is_empty() {
            let _ = tokio::time::timeout(BEAT, self.grown.notified()).await;
        }
        let places = std::iter::from_fn(|| self.untold.lock().pop_first()).take(ENTRIES_AT_ONCE);
        let entries = places.filter_map(|place| {
            let line = switchboard.known(&place.site)?.own(&place.node)?;
            serde_json::to_string(&Entry { place, line }).ok()
        });
        entries.collect::<Vec<_>>().join("\n") + "\n"
    }
}

/// It never ends.
pub(super) fn feed(switchboard: Arc<Switchboard>) -> Body {
    let feed = Arc::new(Feed::default());
    switchboard.common.feeds.0.lock().push(Arc::downgrade(&feed));
    let live = Vec::from_iter(switchboard.all().iter().flat_map(|lines| lines.live_places()));
    feed.untold.lock().extend(live);
    Body::from_stream(futures::stream::unfold((feed, switchboard), async |(feed, switchboard)| {
        Some((Ok::<_, Infallible>(feed.next(&switchboard).await), (feed, switchboard)))
    }))
}
