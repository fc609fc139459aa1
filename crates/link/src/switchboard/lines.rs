//! One site's nodes, and which replica's word counts for each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::body::Body;
use axum::http::{Request, Response};
use farside_api::site::KeyId;
use farside_cluster::{Observer, Signal};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Common;
use super::feed::Place;
use super::replicas::Replica;
use crate::Tunnel;
use crate::protocol::Report;

/// The nodes of one site that the hub has heard from.
pub struct Lines {
    site: String,
    // Boxed, as a map takes room for eleven at once, and most sites have one.
    nodes: Mutex<BTreeMap<KeyId, Box<Line>>>,
    changed: Signal,
    common: Arc<Common>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Line {
    /// Set while it has a tunnel. Of two, the later counts.
    pub opened: Option<Timestamp>,
    pub report: Option<Report>,
    pub clock_offset_seconds: i64,
    /// Set when its tunnel ends.
    pub last_heard: Option<Timestamp>,
    #[serde(skip)]
    tunnel: Option<Tunnel>,
    /// The replica that says all this, if that is not this one.
    #[serde(skip)]
    holder: Option<Arc<Replica>>,
}

/// How a request reaches a node.
pub struct Way(Route);

enum Route {
    Here(Tunnel),
    Through(Arc<Replica>, Place),
}

impl Way {
    pub async fn send(&self, request: Request<Body>) -> Result<Response<Body>> {
        match &self.0 {
            Route::Here(tunnel) => tunnel.send(request).await,
            Route::Through(replica, place) => replica.pass(place, request).await,
        }
    }

    pub(super) fn quiet_for(&self) -> Duration {
        match &self.0 {
            Route::Here(tunnel) => tunnel.quiet_for(),
            Route::Through(..) => Duration::MAX,
        }
    }
}

impl Line {
    pub fn closed(last_heard: Option<Timestamp>) -> Self {
        Self { last_heard, ..Self::default() }
    }

    /// The hub has neither had a report from the node nor seen it go.
    pub fn is_new(&self) -> bool {
        self.report.is_none() && self.last_heard.is_none()
    }

    fn is_held_by(&self, replica: &Arc<Replica>) -> bool {
        self.holder.as_ref().is_some_and(|own| Arc::ptr_eq(own, replica))
    }

    pub(super) fn is_live(&self) -> bool {
        self.opened.is_some() || self.report.is_some()
    }
}

impl Lines {
    pub(super) fn new(site: &str, common: Arc<Common>) -> Self {
        Self { site: site.into(), nodes: Mutex::default(), changed: Signal::default(), common }
    }

    /// `observer` is woken when a report changes, or a tunnel ends or takes another's place.
    pub fn read(&self, observer: &Observer) -> BTreeMap<KeyId, Line> {
        observer.follow(&self.changed);
        self.nodes.lock().iter().map(|(node, line)| (node.clone(), Line::clone(line))).collect()
    }

    /// `change` tells whether it changed anything.
    pub fn update(&self, node: &KeyId, change: impl FnOnce(&mut Line) -> bool) {
        if change(self.nodes.lock().entry(node.clone()).or_default()) {
            self.changed.raise();
            self.common.feeds.note(|| self.place(node));
        }
    }

    /// Gives the line's `opened`, which is later than that of its last tunnel whatever the clocks say.
    pub fn open(&self, node: &KeyId, tunnel: Tunnel) -> Timestamp {
        let (mut nodes, now) = (self.nodes.lock(), Timestamp::now());
        let line = nodes.entry(node.clone()).or_default();
        let next = line.opened.and_then(|own| own.checked_add(SignedDuration::from_nanos(1)).ok());
        let (opened, was_live) = (now.max(next.unwrap_or(now)), line.is_live());
        self.note_arrival(line);
        (line.opened, line.tunnel, line.holder) = (Some(opened), Some(tunnel), None);
        drop(nodes);
        // A first tunnel changes nothing for readers until its report, which wakes them.
        if was_live {
            self.changed.raise();
        }
        self.common.feeds.note(|| self.place(node));
        opened
    }

    pub fn way(&self, node: &KeyId) -> Option<Way> {
        let nodes = self.nodes.lock();
        let line = nodes.get(node).filter(|line| line.opened.is_some())?;
        let through = || Some(Route::Through(line.holder.clone()?, self.place(node)));
        line.tunnel.clone().map(Route::Here).or_else(through).map(Way)
    }

    fn place(&self, node: &KeyId) -> Place {
        Place { site: self.site.clone(), node: node.clone() }
    }

    fn note_arrival(&self, line: &Line) {
        if line.is_new() {
            self.common.settling.lock().note_arrival(Instant::now());
        }
    }

    /// The line, unless it is another replica's to tell of.
    pub(super) fn own(&self, node: &KeyId) -> Option<Line> {
        self.nodes.lock().get(node).filter(|line| line.holder.is_none()).map(|own| Line::clone(own))
    }

    pub(super) fn own_tunnel(&self, node: &KeyId) -> Option<Tunnel> {
        self.nodes.lock().get(node)?.tunnel.clone()
    }

    pub(super) fn live_places(&self) -> Vec<Place> {
        let nodes = self.nodes.lock();
        nodes.iter().filter(|(_, line)| line.is_live()).map(|(node, _)| self.place(node)).collect()
    }

    /// Takes a replica's word, unless the node has a later tunnel elsewhere.
    pub(super) fn hear(&self, node: KeyId, told: Line, from: &Arc<Replica>) {
        let mut nodes = self.nodes.lock();
        let line = nodes.entry(node).or_default();
        if line.is_held_by(from) || line.opened <= told.opened {
            self.note_arrival(line);
            **line = Line { holder: told.is_live().then(|| from.clone()), ..told };
            drop(nodes);
            self.changed.raise();
        }
    }

    /// Nothing is known any more of the nodes that a replica held.
    pub(super) fn lose(&self, replica: &Arc<Replica>) {
        let mut nodes = self.nodes.lock();
        if nodes.values().any(|line| line.is_held_by(replica)) {
            self.common.settling.lock().note_loss(Instant::now());
            nodes.retain(|_, line| !line.is_held_by(replica));
            drop(nodes);
            self.changed.raise();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Switchboard;

    fn open_at(second: i64) -> Line {
        Line { opened: Timestamp::from_second(second).ok(), ..Line::default() }
    }

    proptest! {
        /// A node opens a tunnel at each replica in turn. Each replica's news keeps its own order,
        /// and no other.
        #[test]
        fn the_last_tunnel_counts_in_whatever_order_the_news_comes(
            order in Just(vec![0, 0, 0, 1, 1, 1, 2, 2]).prop_shuffle(),
        ) {
            let (lines, node) = (Switchboard::default().lines_of("site"), KeyId::of(b"key"));
            let (replicas, mut told) = ([(); 3].map(|()| Replica::example()), [0; 3]);
            for from in order {
                told[from] += 1;
                let news = match told[from] {
                    3 => Line::closed(Some(Timestamp::UNIX_EPOCH)),
                    _ => open_at(from as i64),
                };
                lines.hear(node.clone(), news, &replicas[from]);
            }
            let line = || lines.read(&Observer::default()).remove(&node);
            prop_assert!(line().unwrap().is_held_by(&replicas[2]));
            lines.lose(&replicas[0]);
            prop_assert_eq!(line().unwrap().opened, open_at(2).opened);
            lines.lose(&replicas[2]);
            prop_assert!(line().is_none() && lines.way(&node).is_none());
        }
    }

    #[tokio::test]
    async fn a_new_tunnel_outranks_that_of_a_replica_whose_clock_is_ahead() {
        let (lines, node) = (Switchboard::default().lines_of("site"), KeyId::of(b"key"));
        let (replica, ahead) = (Replica::example(), open_at(Timestamp::now().as_second() + 3600));
        lines.hear(node.clone(), ahead.clone(), &replica);
        let (tunnel, _) =
            Tunnel::new(tokio::io::duplex(1).0, crate::Side::Hub, axum::Router::new());
        assert!(Some(lines.open(&node, tunnel)) > ahead.opened);
        lines.hear(node.clone(), ahead, &replica);
        lines.hear(node.clone(), Line::closed(None), &replica);
        assert!(lines.own_tunnel(&node).is_some());
    }
}
