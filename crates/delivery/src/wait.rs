//! Waiting for health. A wait is a list and a deadline; watches do the rest.

use std::time::Duration;

use farside_api::flux::Reason;
use farside_api::{GoDuration, Object, ObjectRef, kinds};
use farside_cluster::health::Status;
use farside_cluster::{ClusterError, Live, Objects};
use farside_diagnose::{HealthRules, examine, health};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::Instant;

use crate::halt::Halt;

const NAMES_SHOWN: usize = 3;

pub(crate) struct Wait {
    /// What was not healthy at first. The rest needs no watch.
    pending: Vec<Pending>,
    rules: HealthRules,
    timeout: Duration,
    pub deadline: Instant,
}

/// An object whose health is awaited.
#[derive(Clone)]
pub(crate) struct Checked {
    pub name: ObjectRef,
    /// It is a Job that its TTL removes once it has ended, which may be before anyone looks.
    may_vanish: bool,
}

impl Checked {
    pub fn named(name: ObjectRef) -> Self {
        Self { name, may_vanish: false }
    }

    pub fn of_manifest(manifest: &serde_json::Value) -> Self {
        let name = ObjectRef::of_manifest(manifest);
        let has_ttl = !manifest["spec"]["ttlSecondsAfterFinished"].is_null();
        Self { may_vanish: has_ttl && name.kind.is(&kinds::JOB), name }
    }
}

struct Pending {
    name: ObjectRef,
    /// A watch that shows an older generation is behind.
    generation: i64,
    may_vanish: bool,
}

pub(crate) enum Progress {
    Healthy,
    /// Names what is awaited.
    Waiting(String),
    /// Gives the cause at the site.
    Failed(String),
}

fn unreadable(reason: Reason, name: &ObjectRef) -> impl Fn(ClusterError) -> Halt {
    move |error| Halt::at_target(reason, format_args!("cannot check the health of {name}"), &error)
}

impl Wait {
    /// `reason` is for objects that cannot be read.
    pub async fn begin(
        site: &Live<'_>,
        checked: Vec<Checked>,
        rules: HealthRules,
        timeout: Duration,
        reason: Reason,
    ) -> Result<Self, Halt> {
        let fetch =
            |checked: Checked| async move { (site.cluster().get(&checked.name).await, checked) };
        let mut fetched = stream::iter(checked).map(fetch).buffered(8);
        let mut pending = Vec::new();
        while let Some((found, Checked { name, may_vanish })) = fetched.next().await {
            let found = found.map_err(unreadable(reason, &name))?;
            let is_healthy = match &found {
                Some(found) => health(site, found, &rules, Timestamp::now()).await.is_current(),
                None => false,
            };
            if !is_healthy {
                let generation = found.as_ref().map_or(0, Object::generation);
                let has_ttl =
                    found.is_some_and(|found| found.at("/spec/ttlSecondsAfterFinished").is_some());
                pending.push(Pending {
                    may_vanish: may_vanish || (has_ttl && name.kind.is(&kinds::JOB)),
                    name,
                    generation,
                });
            }
        }
        Ok(Self { pending, rules, timeout, deadline: Instant::now() + timeout })
    }

    pub async fn look(&self, site: &Live<'_>, reason: Reason) -> Result<Progress, Halt> {
        let (now, mut unhealthy) = (Timestamp::now(), Vec::new());
        for Pending { name, generation, may_vanish } in &self.pending {
            let mut found = site.get(name).await.map_err(unreadable(reason, name))?;
            if found.as_ref().is_none_or(|found| found.generation() < *generation) {
                found = site
                    .cluster()
                    .get(name)
                    .await
                    .map_err(unreadable(reason, name))?
                    .map(Into::into);
            }
            match found {
                None if *may_vanish => {
                    if let Some(cause) = farside_diagnose::job_failure(site.cluster(), name).await {
                        return Ok(Progress::Failed(format!(
                            "{name} failed, and its TTL removed it: {cause}"
                        )));
                    }
                }
                None => unhealthy.push((name, None)),
                Some(found) => match health(site, &found, &self.rules, now).await.status {
                    Status::Current => {}
                    Status::Failed => {
                        return Ok(Progress::Failed(
                            examine(site, &found, &self.rules, now).await.summary(),
                        ));
                    }
                    _ => unhealthy.push((name, Some(found))),
                },
            }
        }
        if unhealthy.is_empty() {
            return Ok(Progress::Healthy);
        }
        let more = match unhealthy.len().saturating_sub(NAMES_SHOWN) {
            0 => String::new(),
            count => format!(", and {count} more"),
        };
        let shown = unhealthy.iter().take(NAMES_SHOWN);
        if Instant::now() < self.deadline {
            let names: Vec<_> = shown.map(|(name, _)| name.to_string()).collect();
            return Ok(Progress::Waiting(format!("waiting for {}{more}", names.join(", "))));
        }
        let mut causes = Vec::new();
        for (name, found) in shown {
            causes.push(match found {
                Some(found) => examine(site, found, &self.rules, now).await.summary(),
                None => format!("{name} does not exist"),
            });
        }
        Ok(Progress::Failed(format!(
            "not healthy after {}: {}{more}",
            GoDuration(self.timeout),
            causes.join("; ")
        )))
    }
}
