//! Waiting for health. A wait is a list and a deadline; watches do the rest.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use farside_api::flux::Reason;
use farside_api::{Cause, GoDuration, Object, ObjectRef, kinds};
use farside_cluster::health::Status;
use farside_cluster::{ClusterError, ClusterReader, ObjectReader};
use farside_diagnose::{HealthRules, assess_object, health};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::Instant;

use crate::error::{ReconcileError, ReconcileResult, target_error};

const NAMES_SHOWN: usize = 3;

pub(crate) struct HealthWait {
    /// What was not healthy at first, each with its generation then: a watch that shows an older
    /// one is behind. The rest needs no watch.
    pending: Vec<(HealthTarget, i64)>,
    /// For objects that cannot be read.
    reason: Reason,
    rules: HealthRules,
    timeout: Duration,
    pub deadline: Instant,
}

/// An object whose health is awaited.
#[derive(Clone)]
pub(crate) struct HealthTarget {
    pub name: ObjectRef,
    /// It is a Job that its TTL removes once it has ended, which may be before anyone looks.
    may_vanish: bool,
    /// What an apply has just answered, which spares a first read.
    applied: Option<Arc<Object>>,
    /// When an earlier rollout of this Deployment passed its deadline. The condition stays until
    /// the new rollout has made progress, and is no failure of that one.
    earlier_deadline: Option<Timestamp>,
}

impl HealthTarget {
    pub fn new(name: ObjectRef) -> Self {
        Self { name, may_vanish: false, applied: None, earlier_deadline: None }
    }

    pub fn from_manifest(manifest: &serde_json::Value) -> Self {
        let name = ObjectRef::from_manifest(manifest);
        Self { may_vanish: has_ttl(&name, manifest), ..Self::new(name) }
    }

    pub fn applied(manifest: &serde_json::Value, mut live: Object) -> Self {
        live.metadata.managed_fields = None;
        let earlier_deadline = exceeded_deadline(&live).filter(|_| !live.is_observed());
        Self { applied: Some(live.into()), earlier_deadline, ..Self::from_manifest(manifest) }
    }
}

/// When a Deployment passed its progress deadline.
pub(crate) fn exceeded_deadline(object: &Object) -> Option<Timestamp> {
    let conditions = object.conditions();
    let progressing = conditions.get("Progressing")?;
    progressing.last_transition_time.filter(|_| progressing.reason == "ProgressDeadlineExceeded")
}

fn has_ttl(name: &ObjectRef, manifest: &serde_json::Value) -> bool {
    name.kind.is(&kinds::JOB) && !manifest["spec"]["ttlSecondsAfterFinished"].is_null()
}

pub(crate) enum HealthState {
    Healthy,
    /// Names what is awaited.
    Waiting(String),
    /// Gives the cause at the site.
    Failed(String),
}

fn unreadable(reason: Reason, name: &ObjectRef) -> impl Fn(ClusterError) -> ReconcileError {
    move |error| target_error(reason, &format!("cannot check the health of {name}"), error)
}

impl HealthWait {
    pub async fn start(
        site: &ClusterReader<'_>,
        targets: Vec<HealthTarget>,
        rules: HealthRules,
        timeout: Duration,
        reason: Reason,
    ) -> ReconcileResult<Self> {
        let fetch = |mut target: HealthTarget| async move {
            let found = match target.applied.take() {
                None => site.cluster().get(&target.name).await.map(|found| found.map(Arc::new)),
                applied => Ok(applied),
            };
            (found, target)
        };
        let mut fetched = stream::iter(targets).map(fetch).buffered(8);
        let mut pending = Vec::new();
        while let Some((found, mut target)) = fetched.next().await {
            let found = found.map_err(unreadable(reason, &target.name))?;
            match found {
                None => pending.push((target, 0)),
                Some(found)
                    if health(site, &found, &rules, Timestamp::now()).await.is_current() => {}
                Some(found) => {
                    target.may_vanish |= has_ttl(&target.name, &found.body);
                    pending.push((target, found.generation()));
                }
            }
        }
        Ok(Self { pending, reason, rules, timeout, deadline: Instant::now() + timeout })
    }

    pub async fn check(&self, site: &ClusterReader<'_>) -> ReconcileResult<HealthState> {
        let now = Timestamp::now();
        let mut unhealthy = Vec::new();
        for (HealthTarget { name, may_vanish, earlier_deadline, .. }, generation) in &self.pending {
            let unreadable = unreadable(self.reason, name);
            let mut found = site.get(name).await.map_err(&unreadable)?;
            if found.as_ref().is_none_or(|found| found.generation() < *generation) {
                found = site.cluster().get(name).await.map_err(&unreadable)?.map(Into::into);
            }
            match found {
                None if *may_vanish => {
                    if let Some(cause) = farside_diagnose::job_failure(site.cluster(), name).await {
                        let message = format!("{name} failed, and its TTL removed it: {cause}");
                        return Ok(HealthState::Failed(message));
                    }
                }
                None => unhealthy.push((name, None)),
                Some(found) => match health(site, &found, &self.rules, now).await.status {
                    Status::Current => {}
                    Status::Failed
                        if earlier_deadline.is_none()
                            || exceeded_deadline(&found) != *earlier_deadline =>
                    {
                        let finding = assess_object(site, &found, &self.rules, now).await;
                        return Ok(HealthState::Failed(finding.summary()));
                    }
                    _ => unhealthy.push((name, Some(found))),
                },
            }
        }
        if unhealthy.is_empty() {
            return Ok(HealthState::Healthy);
        }
        let more = match unhealthy.len().saturating_sub(NAMES_SHOWN) {
            0 => String::new(),
            count => format!(", and {count} more"),
        };
        let shown = unhealthy.iter().take(NAMES_SHOWN);
        if Instant::now() < self.deadline {
            let names: Vec<_> = shown.map(|(name, _)| name.to_string()).collect();
            return Ok(HealthState::Waiting(format!("waiting for {}{more}", names.join(", "))));
        }
        let mut causes = Vec::new();
        for (name, found) in shown {
            causes.push(match found {
                Some(found) => assess_object(site, found, &self.rules, now).await.root_cause(),
                None => Cause::new("it does not exist", name, Vec::new()),
            });
        }
        // One that leads to a pod says more than one that is only slow.
        causes.sort_by_key(|cause| cause.chain.is_empty());
        let mut keys = HashSet::new();
        causes.retain(|cause| keys.insert(cause.key.clone()) || cause.chain.is_empty());
        let causes = Vec::from_iter(causes.iter().map(Cause::to_string)).join("; ");
        let timeout = GoDuration(self.timeout);
        Ok(HealthState::Failed(format!("{causes}{more}; not healthy after {timeout}")))
    }
}
