//! The hub's memory of who is connected, and what each last said. Nothing here is stored.
//!
//! With several replicas, each has all of it: `feed` tells the others of its own nodes, and
//! `replicas` listens to theirs.

mod feed;
mod lines;
mod replicas;
mod settling;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use axum::body::Body;
use axum::http::Request;
use farside_api::Object;
use farside_cluster::Observer;
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use self::feed::Feeds;
pub use self::lines::{Line, Lines, Way};
pub use self::replicas::Replicas;
use self::settling::Settling;
use crate::protocol::PING;

/// While nodes are finding the hub, how long a request waits for its site.
const HOLD: Duration = Duration::from_secs(8);
/// A tunnel that spoke this recently is taken to be alive.
const FRESH: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(8);

pub struct Switchboard {
    /// By the Site's uid.
    sites: Mutex<HashMap<String, Arc<Lines>>>,
    common: Arc<Common>,
}

/// What a change to any site's lines bears on.
struct Common {
    feeds: Feeds,
    settling: Mutex<Settling>,
}

impl Default for Switchboard {
    fn default() -> Self {
        let settling = Mutex::new(Settling::from(Instant::now()));
        Self {
            sites: Mutex::default(),
            common: Common { feeds: Feeds::default(), settling }.into(),
        }
    }
}

impl Switchboard {
    pub fn lines(&self, site: &Object) -> Arc<Lines> {
        self.lines_of(site.uid())
    }

    fn lines_of(&self, uid: &str) -> Arc<Lines> {
        let new = || Lines::new(uid, self.common.clone()).into();
        self.sites.lock().entry(uid.into()).or_insert_with(new).clone()
    }

    fn known(&self, uid: &str) -> Option<Arc<Lines>> {
        self.sites.lock().get(uid).cloned()
    }

    fn all(&self) -> Vec<Arc<Lines>> {
        self.sites.lock().values().cloned().collect()
    }

    pub fn forget(&self, site: &Object) {
        self.sites.lock().remove(site.uid());
    }

    /// Set while nodes may still be finding a hub that has just started, or leaving one that has
    /// died. Until then, one that has not been heard from is not called gone.
    pub fn settles(&self) -> Option<Instant> {
        self.common.settling.lock().end(Instant::now())
    }

    /// A live way to the site's API server.
    pub async fn way_to(&self, site: &Object) -> Result<Way> {
        let (lines, observer, now) = (self.lines(site), Observer::default(), Instant::now());
        let deadline = self.settles().unwrap_or(now).min(now + HOLD);
        let mut ways = loop {
            let nodes = lines.read(&observer);
            let serves = |line: &Line| line.report.as_ref().is_some_and(|report| report.serves_api);
            let serving = nodes.iter().filter(|(_, line)| serves(line));
            let ways: Vec<_> = serving.filter_map(|(node, _)| lines.way(node)).collect();
            if !ways.is_empty() {
                break ways;
            }
            if timeout_at(deadline, observer.changed()).await.is_err() {
                ensure!(
                    nodes.values().all(|line| line.opened.is_none()),
                    "the API server of {} is not ready",
                    site.name()
                );
                bail!("{} has no tunnel to the hub", site.name());
            }
        };
        ways.sort_by_cached_key(Way::quiet_for);
        if ways.len() == 1 || ways[0].quiet_for() < FRESH {
            return Ok(ways.swap_remove(0));
        }
        // A node that lost its power looks connected for a while, so the first to answer is taken.
        let ping = |way: Way| async move {
            ensure!(way.send(Request::get(PING).body(Body::empty())?).await?.status().is_success());
            Ok(way)
        };
        let first = futures::future::select_ok(ways.into_iter().map(|way| ping(way).boxed()));
        match timeout(PING_TIMEOUT, first).await {
            Ok(Ok((way, _))) => Ok(way),
            _ => bail!("no control node of {} answers", site.name()),
        }
    }
}
