//! Leases: one hub, and one operator, acts at a time, and readers can tell when no hub does.

use std::time::Duration;

use farside_api::{Kind, Object, ObjectRef, kinds};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{Cluster, ClusterError};

use crate::SYSTEM_NAMESPACE as NAMESPACE;
/// How long a renewal holds.
pub const DURATION: Duration = Duration::from_secs(30);
/// The holder stops acting well before anyone else may start.
const RENEW_DEADLINE: Duration = Duration::from_secs(22);
const RENEW_EVERY: Duration = Duration::from_secs(7);

/// A role that one process holds at a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Seat {
    Hub,
    Operator,
}

impl Seat {
    fn lease(self) -> ObjectRef {
        ObjectRef::new(
            Kind::new("coordination.k8s.io/v1", "Lease"),
            NAMESPACE,
            &format!("farside-{self}"),
        )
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

fn judge(lease: &Object, now: Timestamp) -> HubState {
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
}

impl<'a> Leadership<'a> {
    /// Waits for the Lease. The caller must know that no other live process has its `identity`,
    /// for a Lease in that name is taken at once.
    pub async fn acquire(
        cluster: &'a Cluster,
        seat: Seat,
        identity: &'a str,
    ) -> Result<Self, ClusterError> {
        if cluster.get(&ObjectRef::new(kinds::NAMESPACE, "", NAMESPACE)).await?.is_none() {
            let namespace =
                json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}});
            cluster.apply("farside", &namespace).await?;
        }
        // Expiry is timed on our own clock, from when the Lease was last seen to change.
        let mut seen = (None, Instant::now());
        loop {
            let name = seat.lease();
            let lease = match cluster.get(&name).await? {
                Some(lease) => lease,
                None => {
                    let metadata = json!({"namespace": name.namespace, "name": name.name});
                    let lease = json!({"apiVersion": name.kind.api_version, "kind": "Lease", "metadata": metadata});
                    cluster.apply("farside", &lease).await?
                }
            };
            if seen.0 != lease.metadata.resource_version {
                if seen.0.is_none() && holder(&lease).is_some_and(|other| other != identity) {
                    tracing::info!(holder = holder(&lease), "waiting for the Lease");
                }
                seen = (lease.metadata.resource_version.clone(), Instant::now());
            }
            if holder(&lease).is_none_or(|holder| holder == identity) || seen.1.elapsed() > DURATION
            {
                let mut leadership = Self { cluster, identity, lease };
                match leadership.write(identity.into()).await {
                    Err(error) if error.is_conflict() => continue,
                    result => return result.map(|()| leadership),
                }
            }
            sleep(Duration::from_secs(2)).await;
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
        self.lease = self.cluster.merge(&self.lease.reference(), &patch).await?;
        Ok(())
    }

    /// Renews the Lease, and ends only when it is lost, with the reason.
    pub async fn hold(&mut self) -> ClusterError {
        let mut deadline = Instant::now() + RENEW_DEADLINE;
        loop {
            sleep(RENEW_EVERY).await;
            let started = Instant::now();
            match timeout_at(deadline, self.renew()).await {
                Ok(Ok(())) => deadline = started + RENEW_DEADLINE,
                Ok(Err(taken)) => return taken,
                Err(_) => return self.cluster.silent(),
            }
        }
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
        self.write(Value::Null).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
