//! What the simulated router holds: OpenConfig's interfaces, and its own connections.

use std::sync::atomic::Ordering::Relaxed;

use super::Router;
use crate::gnmi::PathElem;

/// Each of an interface's counters, and by how much it grows in a second.
pub const COUNTERS: [(&str, u64); 16] = [
    ("in-octets", 91_000_000),
    ("in-pkts", 120_000),
    ("in-unicast-pkts", 118_000),
    ("in-broadcast-pkts", 500),
    ("in-multicast-pkts", 1500),
    ("in-discards", 2),
    ("in-errors", 0),
    ("in-fcs-errors", 0),
    ("out-octets", 67_000_000),
    ("out-pkts", 90_000),
    ("out-unicast-pkts", 89_000),
    ("out-broadcast-pkts", 200),
    ("out-multicast-pkts", 800),
    ("out-discards", 1),
    ("out-errors", 0),
    ("carrier-transitions", 0),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Leaf {
    Count(u64),
    Text(&'static str),
}

#[derive(Clone)]
pub(super) struct Container {
    pub path: Vec<PathElem>,
    pub leaves: Vec<(&'static str, Leaf)>,
}

pub(super) fn element(name: &str) -> PathElem {
    PathElem { name: name.into(), ..PathElem::default() }
}

fn interface(name: String, rest: &[&str], leaves: Vec<(&'static str, Leaf)>) -> Container {
    let interface = PathElem { name: "interface".into(), key: [("name".into(), name)].into() };
    let mut path = vec![element("interfaces"), interface];
    path.extend(rest.iter().copied().map(element));
    Container { path, leaves }
}

impl Container {
    /// With only the leaves at or below a path, if it has any.
    fn filter(mut self, wanted: &[PathElem]) -> Option<Self> {
        match wanted.get(self.path.len()..) {
            _ if !wanted.iter().zip(&self.path).all(|(wanted, actual)| wanted.selects(actual)) => {
                return None;
            }
            None | Some([]) => {}
            Some([leaf]) => self.leaves.retain(|(name, _)| leaf.selects(&element(name))),
            Some(_) => return None,
        }
        Some(self).filter(|container| !container.leaves.is_empty())
    }
}

impl Router {
    /// The interface `tunnel0` comes and goes each second, so that there is always a change to see.
    pub(super) fn read(&self, wanted: &[PathElem]) -> impl Iterator<Item = Container> + Send {
        let elapsed = self.start.elapsed();
        let up = || vec![("oper-status", Leaf::Text("UP")), ("mtu", Leaf::Count(9000))];
        let ports = (0..self.interfaces).flat_map(move |index| {
            let name = format!("ethernet-{}/{}", index / 48 + 1, index % 48 + 1);
            let milliseconds = elapsed.as_millis() as u64 + 3_600_000 * (u64::from(index) + 1);
            let counters = COUNTERS
                .map(|(name, rate)| (name, Leaf::Count(rate.wrapping_mul(milliseconds) / 1000)));
            [
                interface(name.clone(), &["state"], up()),
                interface(name, &["state", "counters"], counters.into()),
            ]
        });
        let has_tunnel = elapsed.as_secs().is_multiple_of(2);
        let tunnel = has_tunnel.then(|| interface("tunnel0".into(), &["state"], up()));
        let leaves = vec![
            ("connections", Leaf::Count(self.connections.load(Relaxed))),
            ("streams", Leaf::Count(self.streams.load(Relaxed))),
        ];
        let state = Container { path: ["system", "gnmi", "state"].map(element).into(), leaves };
        ports.chain(tunnel).chain([state]).filter_map(move |container| container.filter(wanted))
    }
}
