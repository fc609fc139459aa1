//! The hub's memory of who is connected, and what each last said. Nothing here is stored.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use axum::body::Body;
use axum::http::Request;
use farside_api::Object;
use farside_api::site::KeyId;
use farside_cluster::{Observer, Signal};
use futures::FutureExt;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use crate::Tunnel;
use crate::protocol::{PING, Report};

/// How long nodes get to find a hub that has just started, before it calls them gone.
const SETTLING: Duration = Duration::from_secs(45);
/// Within that time, how long a request waits for its site.
const HOLD: Duration = Duration::from_secs(8);
/// A tunnel that spoke this recently is taken to be alive.
const FRESH: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(8);

pub struct Switchboard {
    /// By the Site's uid.
    sites: Mutex<HashMap<String, Arc<Lines>>>,
    pub settled: Instant,
}

/// The nodes of one site that this hub has heard from.
#[derive(Default)]
pub struct Lines {
    nodes: Mutex<BTreeMap<KeyId, Line>>,
    changed: Signal,
}

#[derive(Clone, Default)]
pub struct Line {
    /// With a number that tells it from the node's earlier tunnels.
    pub tunnel: Option<(u64, Tunnel)>,
    pub report: Option<Report>,
    pub clock_offset_seconds: i64,
    /// Set when its tunnel ends.
    pub last_heard: Option<Timestamp>,
}

impl Line {
    /// This hub has neither had a report from the node nor seen it go.
    pub fn is_new(&self) -> bool {
        self.report.is_none() && self.last_heard.is_none()
    }
}

impl Default for Switchboard {
    fn default() -> Self {
        Self { sites: Mutex::default(), settled: Instant::now() + SETTLING }
    }
}

impl Switchboard {
    pub fn lines(&self, site: &Object) -> Arc<Lines> {
        self.sites.lock().entry(site.uid().into()).or_default().clone()
    }

    pub fn forget(&self, site: &Object) {
        self.sites.lock().remove(site.uid());
    }

    /// A live tunnel that leads to the site's API server.
    pub async fn tunnel_to(&self, site: &Object) -> Result<Tunnel> {
        let (lines, observer) = (self.lines(site), Observer::default());
        let deadline = self.settled.min(Instant::now() + HOLD);
        let mut tunnels = loop {
            let nodes = lines.read(&observer);
            let serves =
                |line: &&Line| line.report.as_ref().is_some_and(|report| report.serves_api);
            let tunnels: Vec<_> = nodes
                .values()
                .filter(serves)
                .filter_map(|line| Some(line.tunnel.clone()?.1))
                .collect();
            if !tunnels.is_empty() {
                break tunnels;
            }
            if timeout_at(deadline, observer.changed()).await.is_err() {
                ensure!(
                    nodes.values().all(|line| line.tunnel.is_none()),
                    "the API server of {} is not ready",
                    site.name()
                );
                bail!("{} has no tunnel to the hub", site.name());
            }
        };
        tunnels.sort_by_cached_key(Tunnel::quiet_for);
        if tunnels.len() == 1 || tunnels[0].quiet_for() < FRESH {
            return Ok(tunnels.swap_remove(0));
        }
        // A node that lost its power looks connected for a while, so the first to answer is taken.
        let ping = |tunnel: Tunnel| async move {
            ensure!(
                tunnel.send(Request::get(PING).body(Body::empty())?).await?.status().is_success()
            );
            Ok(tunnel)
        };
        match timeout(
            PING_TIMEOUT,
            futures::future::select_ok(tunnels.into_iter().map(|t| ping(t).boxed())),
        )
        .await
        {
            Ok(Ok((tunnel, _))) => Ok(tunnel),
            _ => bail!("no control node of {} answers", site.name()),
        }
    }
}

impl Lines {
    /// `observer` is woken when any line changes.
    pub fn read(&self, observer: &Observer) -> BTreeMap<KeyId, Line> {
        observer.follow(&self.changed);
        self.nodes.lock().clone()
    }

    /// `change` tells whether it changed anything.
    pub fn update(&self, node: &KeyId, change: impl FnOnce(&mut Line) -> bool) {
        if change(self.nodes.lock().entry(node.clone()).or_default()) {
            self.changed.raise();
        }
    }
}
