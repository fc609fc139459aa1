//! A chart's install and upgrade hooks, run as Helm runs them.

use farside_api::flux::ReleaseAction;
use farside_api::{GoDuration, Object, ObjectRef, Result, kinds, transient};
use farside_cluster::helm_storage::{Hook, HookPhase, Release};
use farside_cluster::{ClusterError, ClusterReader, ObjectReader, Observer};
use farside_diagnose::{HealthRules, assess_object};
use jiff::Timestamp;
use serde_json::Value;
use tokio::time::Instant;

use super::objects::{apply_error, prepare};
use super::{RevisionApplier, is_same, next_change};
use crate::release::outage::request_error;

#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub(in crate::release) enum HookEvent {
    PreInstall,
    PostInstall,
    PreUpgrade,
    PostUpgrade,
}

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
enum DeletePolicy {
    BeforeHookCreation,
    HookSucceeded,
    HookFailed,
}

impl HookEvent {
    pub fn before(action: ReleaseAction) -> Self {
        if action == ReleaseAction::Install { Self::PreInstall } else { Self::PreUpgrade }
    }

    pub fn after(action: ReleaseAction) -> Self {
        if action == ReleaseAction::Install { Self::PostInstall } else { Self::PostUpgrade }
    }
}

impl DeletePolicy {
    fn applies_to(self, hook: &Hook) -> bool {
        let is_default = hook.delete_policies.is_empty() && self == Self::BeforeHookCreation;
        is_default || hook.delete_policies.contains(&self.to_string())
    }
}

/// The hooks of an event in the order in which they run, each with its index in the record.
fn hooks_of(release: &Release, event: HookEvent) -> Vec<(usize, Hook)> {
    let mut hooks = Vec::from_iter(release.hooks().into_iter().enumerate());
    hooks.retain(|(_, hook)| hook.events.contains(&event.to_string()));
    hooks.sort_by(|(_, a), (_, b)| (a.weight, &a.name).cmp(&(b.weight, &b.name)));
    hooks
}

pub(in crate::release) fn has_hooks(release: &Release, event: HookEvent) -> bool {
    !hooks_of(release, event).is_empty()
}

/// Only Jobs and Pods run. Any other hook has succeeded once it exists.
fn phase_of(live: &Object) -> HookPhase {
    let (has_succeeded, has_failed) = if live.gvk().is(&kinds::JOB) {
        let conditions = live.conditions();
        (conditions.is_true("Complete"), conditions.is_true("Failed"))
    } else if live.gvk().is(&kinds::POD) {
        let phase = live.text("/status/phase");
        (phase == Some("Succeeded"), phase == Some("Failed"))
    } else {
        (true, false)
    };
    match (has_succeeded, has_failed) {
        (true, _) => HookPhase::Succeeded,
        (_, true) => HookPhase::Failed,
        _ => HookPhase::Running,
    }
}

impl RevisionApplier<'_> {
    pub(super) async fn run_hooks(&mut self, event: HookEvent) -> Result<()> {
        let hooks =
            if self.settings.runs_hooks { hooks_of(&self.release, event) } else { Vec::new() };
        let mut outcome = Ok(());
        let mut succeeded = Vec::new();
        for (index, hook) in &hooks {
            outcome = self.run_hook(*index, hook).await;
            let phase = if outcome.is_ok() { HookPhase::Succeeded } else { HookPhase::Failed };
            self.release.set_hook_phase(*index, phase);
            if let Err(error) = outcome {
                outcome = Err(error.context(format_args!("the {event} hook {} failed", hook.path)));
                self.store_progress().await;
                break;
            }
            succeeded.push(hook);
        }
        // An outage is no reason to take from a Job that runs what it needs.
        if let Err(error) = &outcome {
            self.helm.check_reachable(error.message()).map_err(|_| error.clone())?;
        }
        for hook in succeeded.into_iter().rev() {
            let deleted = self.delete_hook(hook, DeletePolicy::HookSucceeded).await;
            outcome = outcome.and(deleted);
        }
        outcome
    }

    /// What a record says of its hooks is only for people to read.
    async fn store_progress(&mut self) {
        if let Err(error) = self.helm.store(&mut self.release).await {
            tracing::debug!(%error, "cannot record a hook's phase");
        }
    }

    async fn hook_manifests(&self, hook: &Hook) -> Result<Vec<Value>> {
        let mut manifests = self.release.hook_manifests(hook)?;
        for manifest in &mut manifests {
            prepare(self.helm.cluster, manifest).await?;
        }
        Ok(manifests)
    }

    async fn run_hook(&mut self, index: usize, hook: &Hook) -> Result<()> {
        self.delete_hook(hook, DeletePolicy::BeforeHookCreation).await?;
        self.release.set_hook_phase(index, HookPhase::Running);
        for manifest in self.hook_manifests(hook).await? {
            let name = ObjectRef::from_manifest(&manifest);
            let applied =
                self.apply_one(&manifest).await.map_err(|error| apply_error(&name, error))?;
            if phase_of(&applied) == HookPhase::Running {
                self.store_progress().await;
            }
            if let Some(cause) = self.wait_for_hook(&name, &applied).await? {
                // The cause matters more than a failure to clean up.
                let _ = self.delete_hook(hook, DeletePolicy::HookFailed).await;
                return Err(transient!("{cause}"));
            }
        }
        Ok(())
    }

    /// Gives the cause, if the hook fails or does not end in time.
    async fn wait_for_hook(&self, name: &ObjectRef, applied: &Object) -> Result<Option<String>> {
        if phase_of(applied) == HookPhase::Succeeded {
            return Ok(None);
        }
        let observer = Observer::default();
        let site = self.site.with_observer(&observer);
        let has_ended =
            |live: &Object| !is_same(live, applied) || phase_of(live) != HookPhase::Running;
        let live = self.wait_until(&site, &observer, name, has_ended).await;
        let live =
            live.map_err(|error| request_error(format_args!("cannot read {name}"), error))?;
        let Some(live) = live.filter(|live| is_same(live, applied)) else {
            if applied.at("/spec/ttlSecondsAfterFinished").is_none() {
                return Ok(Some(format!("{name} was deleted before it ended")));
            }
            let failure = farside_diagnose::job_failure(self.helm.cluster, name).await;
            return Ok(
                failure.map(|cause| format!("{name} failed, and its TTL removed it: {cause}"))
            );
        };
        let outcome = match phase_of(&live) {
            HookPhase::Succeeded => return Ok(None),
            HookPhase::Failed => "failed".into(),
            _ => format!("has not ended after {}", GoDuration(self.settings.timeout)),
        };
        let finding = assess_object(&site, &live, &HealthRules::default(), Timestamp::now()).await;
        let cause = (!finding.causes.is_empty()).then(|| format!("{}; ", finding.summary()));
        Ok(Some(format!("{}{name} {outcome}", cause.unwrap_or_default())))
    }

    /// Never a CRD, which would take all its objects with it.
    async fn delete_hook(&self, hook: &Hook, policy: DeletePolicy) -> Result<()> {
        if !policy.applies_to(hook) {
            return Ok(());
        }
        let manifests = self.hook_manifests(hook).await?;
        let names = manifests.iter().map(ObjectRef::from_manifest);
        for name in names.filter(|name| !name.kind.is(&kinds::CRD)) {
            let observer = Observer::default();
            let site = self.site.with_observer(&observer);
            let delete = async {
                self.helm.cluster.delete(&name).await?;
                self.wait_until(&site, &observer, &name, |_| false).await
            };
            let step = format!("cannot delete {name}");
            if delete.await.map_err(|error| request_error(&step, error))?.is_some() {
                let timeout = GoDuration(self.settings.timeout);
                return Err(transient!(
                    "{step}: it is still there after {timeout}; check its finalizers"
                ));
            }
        }
        Ok(())
    }

    /// The object once it `is_done`, is gone, or the time is up. It sits out a brief outage, as the
    /// hook runs on. A watch only tells when to look, as it may still show the hook's last run.
    async fn wait_until(
        &self,
        site: &ClusterReader<'_>,
        observer: &Observer,
        name: &ObjectRef,
        is_done: impl Fn(&Object) -> bool,
    ) -> Result<Option<Object>, ClusterError> {
        let deadline = Instant::now() + self.settings.timeout;
        let mut is_watched = false;
        loop {
            match self.helm.cluster.get(name).await {
                Ok(Some(live)) if !is_done(&live) && Instant::now() < deadline => {}
                Err(ClusterError::Unreachable { .. }) if Instant::now() < deadline => {}
                outcome => return outcome,
            }
            if is_watched {
                next_change(observer, deadline).await;
            }
            let _ = site.get(name).await;
            is_watched = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn hooks_run_by_weight_then_name_then_kind() {
        let hook = |name, weight, event| json!({"name": name, "weight": weight, "events": ["test", event]});
        let hooks = [
            hook("b", 0, "pre-install"),
            hook("a", 1, "pre-install"),
            hook("b", 0, "pre-install"),
            hook("a", 0, "post-install"),
            hook("z", -1, "pre-install"),
            hook("a", 0, "pre-install"),
        ];
        let release = Release::from_record(json!({"hooks": hooks}));
        let order = hooks_of(&release, HookEvent::PreInstall).into_iter().map(|(index, _)| index);
        assert_eq!(Vec::from_iter(order), [4, 5, 0, 2, 1]);
        assert!(!has_hooks(&release, HookEvent::PostUpgrade));
    }
}
