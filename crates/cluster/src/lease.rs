//! Leases: one hub, and one operator, acts at a time, and readers can tell when no hub does.

use std::time::Duration;

use farside_api::{Object, ObjectRef, kinds};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};

pub use crate::fence::check_leadership;
use crate::fence::{Deadline, LEADER_UNTIL};
use crate::{Cluster, ClusterError, Result, SYSTEM_NAMESPACE};

/// How long a renewal holds.
pub const DURATION: Duration = Duration::from_secs(30);
/// The holder stops acting well before anyone else may start.
const RENEW_DEADLINE: Duration = Duration::from_secs(22);
const RENEW_EVERY: Duration = Duration::from_secs(7);

/// Makes the namespace that the Leases lie in.
pub async fn ensure_namespace(cluster: &Cluster) -> Result<()> {
    let name = ObjectRef::new(kinds::NAMESPACE, "", SYSTEM_NAMESPACE);
    if cluster.get(&name).await?.is_none() {
        let namespace = Namespace { metadata: name.metadata(), ..Default::default() };
        cluster.apply("farside", &namespace).await?;
    }
    Ok(())
}

/// A role that one process holds at a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum LeaderRole {
    Hub,
    Operator,
}

impl LeaderRole {
    fn lease(self) -> ObjectRef {
        ObjectRef::new(kinds::LEASE, SYSTEM_NAMESPACE, &format!("farside-{self}"))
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
            Self::Hidden => {
                write!(f, "not checked, as you may not read {}", LeaderRole::Hub.lease())
            }
        }
    }
}

pub async fn hub_state(cluster: &Cluster, now: Timestamp) -> Result<HubState> {
    leader_state(cluster, LeaderRole::Hub, now).await
}

pub async fn leader_state(cluster: &Cluster, role: LeaderRole, now: Timestamp) -> Result<HubState> {
    match cluster.get(&role.lease()).await {
        Err(ClusterError::Refused { code: 403, .. }) => Ok(HubState::Hidden),
        found => Ok(found?.map_or(HubState::NeverRan, |lease| lease_state(&lease, now))),
    }
}

pub(crate) fn lease_state(lease: &Object, now: Timestamp) -> HubState {
    let spec: LeaseSpec = lease.spec_view();
    let Some(renewed) = spec.renew_time.map(|time| time.0) else {
        return HubState::NeverRan;
    };
    let duration = SignedDuration::from_secs(spec.lease_duration_seconds.unwrap_or(0).into());
    if holder(lease).is_some() && now.duration_since(renewed) <= duration {
        HubState::Running
    } else {
        HubState::StoppedSince(renewed)
    }
}

pub(crate) fn holder(lease: &Object) -> Option<String> {
    lease.spec_view::<LeaseSpec>().holder_identity.filter(|holder| !holder.is_empty())
}

pub struct Leadership<'a> {
    cluster: &'a Cluster,
    identity: &'a str,
    lease: Object,
    /// When it must stop acting, unless it has renewed.
    deadline: Deadline,
    is_fenced: bool,
}

/// A Lease expires when it has not changed for its duration, on our own clock.
struct ObservedLease {
    resource_version: Option<String>,
    since: Instant,
}

impl<'a> Leadership<'a> {
    /// Waits for the Lease. The caller must know that no other live process has its `identity`,
    /// for a Lease in that name is taken at once.
    pub async fn acquire(
        cluster: &'a Cluster,
        role: LeaderRole,
        identity: &'a str,
    ) -> Result<Self> {
        ensure_namespace(cluster).await?;
        let mut seen = ObservedLease { resource_version: None, since: Instant::now() };
        loop {
            match Self::try_acquire(cluster, role, identity, &mut seen).await {
                Ok(Some(leadership)) => return Ok(leadership),
                Err(error) if error.is_conflict() => continue,
                Err(error @ ClusterError::Refused { code: 401 | 403, .. })
                    if seen.resource_version.is_none() =>
                {
                    return Err(error);
                }
                // A replica that waits has nodes to serve, even while the API server is down.
                Err(error) => tracing::warn!(%error, "cannot acquire the Lease"),
                Ok(None) => {}
            }
            sleep(Duration::from_secs(2)).await;
        }
    }

    async fn try_acquire(
        cluster: &'a Cluster,
        role: LeaderRole,
        identity: &'a str,
        seen: &mut ObservedLease,
    ) -> Result<Option<Self>> {
        let lease = match cluster.get(&role.lease()).await? {
            Some(lease) => lease,
            None => {
                if seen.resource_version.is_some() {
                    // It was deleted, and its holder may not know yet.
                    sleep(RENEW_DEADLINE).await;
                }
                let empty = Lease { metadata: role.lease().metadata(), spec: None };
                cluster.apply("farside", &empty).await?
            }
        };
        let is_taken = holder(&lease).is_some_and(|other| other != identity);
        if seen.resource_version != lease.metadata.resource_version {
            if seen.resource_version.is_none() && is_taken {
                tracing::info!(holder = holder(&lease), "waiting for the Lease");
            }
            seen.resource_version = lease.metadata.resource_version.clone();
            seen.since = Instant::now();
        }
        if is_taken && seen.since.elapsed() <= DURATION {
            return Ok(None);
        }
        let deadline = Deadline::after(RENEW_DEADLINE);
        let mut leadership = Self { cluster, identity, lease, deadline, is_fenced: false };
        leadership.write(identity.into()).await.map(|()| Some(leadership))
    }

    /// From now on, this whole process writes only while it holds the Lease.
    pub fn fence(&mut self) {
        self.is_fenced = true;
        self.set_deadline(self.deadline);
    }

    fn set_deadline(&mut self, deadline: Deadline) {
        self.deadline = deadline;
        if self.is_fenced {
            *LEADER_UNTIL.lock() = Some(deadline);
        }
    }

    async fn write(&mut self, holder: Value) -> Result<()> {
        let patch = json!({
            "metadata": {"resourceVersion": self.lease.metadata.resource_version},
            "spec": {
                "holderIdentity": holder,
                "leaseDurationSeconds": DURATION.as_secs(),
                "renewTime": format!("{:.6}", Timestamp::now()),
            },
        });
        // The one write that is not fenced.
        let name = self.lease.object_ref();
        let params = PatchParams::default();
        let api = self.cluster.api_for(&name).await?;
        self.lease =
            self.cluster.send(api.patch(&name.name, &params, &Patch::Merge(patch))).await?;
        Ok(())
    }

    /// Renews the Lease, and ends only when it is lost, with the reason.
    pub async fn keep_renewing(&mut self) -> ClusterError {
        let lost = loop {
            sleep(RENEW_EVERY).await;
            let next = Deadline::after(RENEW_DEADLINE);
            match timeout_at(self.deadline.timer, self.renew()).await {
                Ok(Ok(())) => self.set_deadline(next),
                Ok(Err(taken)) => break taken,
                Err(_) => break ClusterError::Invalid("it could not be renewed in time".into()),
            }
        };
        self.set_deadline(Deadline::now());
        lost
    }

    fn is_holder(&self, lease: &Object) -> bool {
        holder(lease).as_deref() == Some(self.identity)
    }

    async fn renew(&mut self) -> Result<()> {
        while self.write(self.identity.into()).await.is_err() {
            sleep(Duration::from_secs(1)).await;
            // A write that timed out may have gone through.
            match self.cluster.get(&self.lease.object_ref()).await {
                Ok(Some(lease)) if self.is_holder(&lease) => self.lease = lease,
                Ok(_) => return Err(ClusterError::Invalid("it was taken or deleted".into())),
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Lets a successor start, and readers know, at once.
    pub async fn release(mut self) -> Result<()> {
        self.set_deadline(Deadline::now());
        loop {
            match self.write(Value::Null).await {
                // A renewal that was dropped on its way may have gone through.
                Err(error) if error.is_conflict() => {}
                outcome => return outcome,
            }
            match self.cluster.get(&self.lease.object_ref()).await? {
                Some(lease) if self.is_holder(&lease) => self.lease = lease,
                _ => return Ok(()),
            }
        }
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
            assert_eq!(lease_state(&lease, renewed + SignedDuration::from_secs(age)), expected);
        }
    }
}
