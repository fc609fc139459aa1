//! Leases: one hub, and one operator, acts at a time, and readers can tell when no hub does.

use std::time::Duration;

use farside_api::{Kind, Object, ObjectRef, kinds};
use jiff::{SignedDuration, Timestamp};
use kube::api::{Patch, PatchParams};
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{Cluster, ClusterError};

use crate::SYSTEM_NAMESPACE as NAMESPACE;
/// How long a renewal holds.
pub const DURATION: Duration = Duration::from_secs(30);
/// The holder stops acting well before anyone else may start.
const RENEW_DEADLINE: Duration = Duration::from_secs(22);
const RENEW_EVERY: Duration = Duration::from_secs(7);

pub(crate) const LEASE: Kind = Kind::known("coordination.k8s.io/v1", "Lease");

/// Set once this process leads: the time from which another may, for all that it knows.
static TERM_ENDS: Mutex<Option<Deadline>> = Mutex::new(None);

/// One moment on two clocks, as that of timers stands still while the machine is suspended.
#[derive(Clone, Copy)]
struct Deadline {
    timer: Instant,
    since_boot: Duration,
}

impl Deadline {
    fn after(time: Duration) -> Self {
        let since_boot = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        Self { timer: Instant::now() + time, since_boot: since_boot + time }
    }

    fn now() -> Self {
        Self::after(Duration::ZERO)
    }

    fn has_passed(self) -> bool {
        self.since_boot <= Self::now().since_boot
    }
}

/// Asked before each write. A process that was frozen wakes with all its tasks at once, and they
/// must not get ahead of the one that would end it.
pub fn check_term() -> Result<(), ClusterError> {
    match TERM_ENDS.lock().is_some_and(Deadline::has_passed) {
        true => Err(ClusterError::Invalid("this process's Lease has lapsed".into())),
        false => Ok(()),
    }
}

/// Makes the namespace that the Leases lie in.
pub async fn ensure_namespace(cluster: &Cluster) -> Result<(), ClusterError> {
    let name = ObjectRef::new(kinds::NAMESPACE, "", NAMESPACE);
    if cluster.get(&name).await?.is_none() {
        cluster.apply("farside", &name.manifest(json!({}))).await?;
    }
    Ok(())
}

/// A role that one process holds at a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Seat {
    Hub,
    Operator,
}

impl Seat {
    fn lease(self) -> ObjectRef {
        ObjectRef::new(LEASE, NAMESPACE, &format!("farside-{self}"))
    }
}

impl std::fmt::Display for Seat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == Self::Hub { "hub" } else { "operator" })
    }
}

/// Whether a hub is keeping status true.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HubState {
    Running,
    StoppedSince(Timestamp),
    NeverRan,
    /// The reader may not see the Lease.
    Hidden,
}

impl HubState {
    /// Whether it is known that none runs.
    pub fn is_absent(self) -> bool {
        matches!(self, Self::StoppedSince(_) | Self::NeverRan)
    }
}

impl std::fmt::Display for HubState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Running => f.write_str("running"),
            Self::StoppedSince(time) => write!(f, "stopped since {time:.0}"),
            Self::NeverRan => f.write_str("never started"),
            Self::Hidden => write!(f, "not checked, as you may not read {}", Seat::Hub.lease()),
        }
    }
}

pub async fn hub_state(cluster: &Cluster, now: Timestamp) -> Result<HubState, ClusterError> {
    seat_state(cluster, Seat::Hub, now).await
}

pub async fn seat_state(
    cluster: &Cluster,
    seat: Seat,
    now: Timestamp,
) -> Result<HubState, ClusterError> {
    match cluster.get(&seat.lease()).await {
        Err(ClusterError::Refused { code: 403, .. }) => Ok(HubState::Hidden),
        found => Ok(found?.map_or(HubState::NeverRan, |lease| judge(&lease, now))),
    }
}

pub(crate) fn judge(lease: &Object, now: Timestamp) -> HubState {
    let Some(renewed) = lease.text("/spec/renewTime").and_then(|time| time.parse().ok()) else {
        return HubState::NeverRan;
    };
    let duration =
        SignedDuration::from_secs(lease.integer("/spec/leaseDurationSeconds").unwrap_or(0));
    if holder(lease).is_some() && now.duration_since(renewed) <= duration {
        HubState::Running
    } else {
        HubState::StoppedSince(renewed)
    }
}

fn holder(lease: &Object) -> Option<&str> {
    lease.text("/spec/holderIdentity").filter(|holder| !holder.is_empty())
}

pub struct Leadership<'a> {
    cluster: &'a Cluster,
    identity: &'a str,
    lease: Object,
    /// When it must stop acting, unless it has renewed.
    deadline: Deadline,
    is_fenced: bool,
}

/// A Lease's version, and when that was first seen. Expiry is timed so, on our own clock.
type Seen = (Option<String>, Instant);

impl<'a> Leadership<'a> {
    /// Waits for the Lease. The caller must know that no other live process has its `identity`,
    /// for a Lease in that name is taken at once.
    pub async fn acquire(
        cluster: &'a Cluster,
        seat: Seat,
        identity: &'a str,
    ) -> Result<Self, ClusterError> {
        ensure_namespace(cluster).await?;
        let mut seen = (None, Instant::now());
        loop {
            match Self::try_for(cluster, seat, identity, &mut seen).await {
                Ok(Some(leadership)) => return Ok(leadership),
                Err(error) if error.is_conflict() => continue,
                Err(error @ ClusterError::Refused { code: 401 | 403, .. }) if seen.0.is_none() => {
                    return Err(error);
                }
                // A replica that waits has nodes to serve, whatever befalls the API server.
                Err(error) => tracing::warn!(%error, "cannot try for the Lease"),
                Ok(None) => {}
            }
            sleep(Duration::from_secs(2)).await;
        }
    }

    async fn try_for(
        cluster: &'a Cluster,
        seat: Seat,
        identity: &'a str,
        seen: &mut Seen,
    ) -> Result<Option<Self>, ClusterError> {
        let lease = match cluster.get(&seat.lease()).await? {
            Some(lease) => lease,
            None => {
                if seen.0.is_some() {
                    // It was deleted, and its holder may not know yet.
                    sleep(RENEW_DEADLINE).await;
                }
                cluster.apply("farside", &seat.lease().manifest(json!({}))).await?
            }
        };
        let is_taken = holder(&lease).is_some_and(|other| other != identity);
        if seen.0 != lease.metadata.resource_version {
            if seen.0.is_none() && is_taken {
                tracing::info!(holder = holder(&lease), "waiting for the Lease");
            }
            *seen = (lease.metadata.resource_version.clone(), Instant::now());
        }
        if is_taken && seen.1.elapsed() <= DURATION {
            return Ok(None);
        }
        let deadline = Deadline::after(RENEW_DEADLINE);
        let mut leadership = Self { cluster, identity, lease, deadline, is_fenced: false };
        leadership.write(identity.into()).await.map(|()| Some(leadership))
    }

    /// From now on, this whole process writes only while it holds the Lease.
    pub fn fence(&mut self) {
        self.is_fenced = true;
        self.last_until(self.deadline);
    }

    fn last_until(&mut self, deadline: Deadline) {
        self.deadline = deadline;
        if self.is_fenced {
            *TERM_ENDS.lock() = Some(deadline);
        }
    }

    async fn write(&mut self, holder: Value) -> Result<(), ClusterError> {
        let patch = json!({
            "metadata": {"resourceVersion": self.lease.metadata.resource_version},
            "spec": {
                "holderIdentity": holder,
                "leaseDurationSeconds": DURATION.as_secs(),
                "renewTime": format!("{:.6}", Timestamp::now()),
            },
        });
        // The one write that needs no term.
        let (name, params) = (self.lease.reference(), PatchParams::default());
        let api = self.cluster.api_for(&name).await?;
        self.lease =
            self.cluster.send(api.patch(&name.name, &params, &Patch::Merge(patch))).await?;
        Ok(())
    }

    /// Renews the Lease, and ends only when it is lost, with the reason.
    pub async fn hold(&mut self) -> ClusterError {
        let lost = loop {
            sleep(RENEW_EVERY).await;
            let next = Deadline::after(RENEW_DEADLINE);
            match timeout_at(self.deadline.timer, self.renew()).await {
                Ok(Ok(())) => self.last_until(next),
                Ok(Err(taken)) => break taken,
                Err(_) => break ClusterError::Invalid("it could not be renewed in time".into()),
            }
        };
        self.last_until(Deadline::now());
        lost
    }

    async fn renew(&mut self) -> Result<(), ClusterError> {
        while self.write(self.identity.into()).await.is_err() {
            sleep(Duration::from_secs(1)).await;
            // A write that timed out may have gone through.
            match self.cluster.get(&self.lease.reference()).await {
                Ok(Some(lease)) if holder(&lease) == Some(self.identity) => self.lease = lease,
                Ok(_) => return Err(ClusterError::Invalid("it was taken or deleted".into())),
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Lets a successor start, and readers know, at once.
    pub async fn release(mut self) -> Result<(), ClusterError> {
        self.last_until(Deadline::now());
        loop {
            match self.write(Value::Null).await {
                // A renewal that was dropped on its way may have gone through.
                Err(error) if error.is_conflict() => {}
                outcome => return outcome,
            }
            match self.cluster.get(&self.lease.reference()).await? {
                Some(lease) if holder(&lease) == Some(self.identity) => self.lease = lease,
                _ => return Ok(()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_spent_suspended_counts_towards_a_deadline() {
        let far = Deadline::after(Duration::from_secs(3600));
        let slept_through = Deadline { since_boot: Deadline::now().since_boot, ..far };
        assert!(!far.has_passed() && slept_through.has_passed());
    }

    #[test]
    fn a_hub_runs_only_while_its_lease_is_held_and_fresh() {
        let renewed: Timestamp = "2026-01-01T00:00:00Z".parse().unwrap();
        for (holder, age, expected) in [
            ("hub", 30, HubState::Running),
            ("hub", 31, HubState::StoppedSince(renewed)),
            ("", 1, HubState::StoppedSince(renewed)),
        ] {
            let spec =
                json!({"holderIdentity": holder, "leaseDurationSeconds": 30, "renewTime": renewed});
            let lease = Object::from_value(json!({"spec": spec})).unwrap();
            assert_eq!(judge(&lease, renewed + SignedDuration::from_secs(age)), expected);
        }
    }
}
