//! The operator's lease on a pod. The operator gives the targets of a pod that it cannot reach to
//! others, so a pod that is cut off stops first. One that only lacks an operator goes on.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use farside_api::gnmic::rest::{LEASE_DURATION, Lease};
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::engine::Engine;

/// Of a lease. If a peer answers throughout, the operator is down, and its list of peers grows stale.
const CHECKED_AGES: Range<Duration> = LEASE_DURATION..LEASE_DURATION.saturating_mul(3);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// Within a pod's usual 30 seconds.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(20);

/// The last renewal.
pub(crate) type Renewals = watch::Sender<Option<(Lease, Instant)>>;

/// A refusal is an answer too.
async fn reaches_any(peers: &[SocketAddr]) -> bool {
    let probes = FuturesUnordered::from_iter(peers.iter().map(TcpStream::connect));
    let answered = probes.any(async |probe| {
        probe.err().is_none_or(|error| error.kind() == ErrorKind::ConnectionRefused)
    });
    timeout(PROBE_TIMEOUT, answered).await.unwrap_or(false)
}

pub(crate) async fn stop_when_cut_off(engine: &Engine) -> Infallible {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let lapsed = || {
            let last = engine.renewals.borrow().clone();
            last.filter(|(lease, time)| {
                CHECKED_AGES.contains(&time.elapsed()) && !lease.peers.is_empty()
            })
        };
        if let Some((Lease { peers }, _)) = lapsed()
            && !reaches_any(&peers).await
            && lapsed().is_some()
        {
            tracing::warn!(
                "it reaches neither the operator nor another pod, and releases its targets"
            );
            engine.renewals.send_replace(None);
            engine.release_targets().await;
        }
    }
}

/// Before it exits: waits until the operator has moved its targets, if there is a pod to take them.
pub(crate) async fn hand_over(engine: &Engine) {
    let mut renewals = engine.renewals.subscribe();
    let has_peers = renewals
        .borrow_and_update()
        .as_ref()
        .is_some_and(|(lease, time)| !lease.peers.is_empty() && time.elapsed() < LEASE_DURATION);
    let wait = async {
        // By its next renewal, the operator has seen that they are released.
        while engine.has_assigned_targets().await {
            if timeout(LEASE_DURATION, renewals.changed()).await.is_err() {
                return;
            }
        }
    };
    if has_peers {
        let _ = timeout(HANDOVER_TIMEOUT, wait).await;
    }
}
