//! A chart changes together with its values. They lie in several objects, which nobody can write at
//! once, so an upgrade waits until the change looks complete.

use std::time::Duration;

use farside_api::app::OWNER;
use farside_api::flux::{HelmReleaseSpec, Reason};
use farside_api::{Object, READY, Truth};
use tokio::time::Instant;

use super::Pass;
use crate::halt::Halt;

/// Longer than `kubectl apply` takes from one object to the next.
const QUIET: Duration = Duration::from_secs(1);

/// `change` stands for all that the upgrade would apply, and `seen` is the last such, with its time.
pub(super) async fn wait(
    pass: &Pass<'_>,
    spec: &HelmReleaseSpec,
    change: String,
    seen: &mut Option<(String, Instant)>,
) -> Result<(), Halt> {
    // An App writes its values first, under new names, and its releases in order.
    let is_complete = pass.object.label(OWNER).is_some()
        || (spec.values_from.is_empty() && spec.depends_on.is_empty());
    if is_complete {
        return Ok(());
    }
    seen.take_if(|(last, _)| *last != change);
    let (_, since) = seen.get_or_insert((change, Instant::now()));
    if since.elapsed() < QUIET {
        return Err(Halt::Deferred(Some(*since + QUIET)));
    }
    // A new generation shows that its Kustomization has come this far, past ConfigMaps and Secrets.
    if pass.status.last_attempted_generation != Some(pass.object.generation()) {
        return Ok(());
    }
    for from in &spec.values_from {
        let name = from.kind.named(pass.object.namespace(), &from.name);
        if let Some(values) = pass.referred(&name).await?
            && let Some(manager) = pass.manager_of(&values).await?
            && has_not_applied(&manager)
        {
            let manager = manager.reference();
            let message = format!(
                "waiting for {manager}, which manages {name} and has not applied its revision; mend it, or suspend it"
            );
            return Err(Halt::Blocked(Reason::DependencyNotReady, message));
        }
    }
    Ok(())
}

fn has_not_applied(kustomization: &Object) -> bool {
    let conditions = kustomization.conditions();
    let is_after_apply = |reason| {
        matches!(Reason::parse(reason), Some(Reason::HealthCheckFailed | Reason::PruneFailed))
    };
    !kustomization.is_suspended()
        && conditions
            .get(READY)
            .is_some_and(|ready| ready.status == Truth::False && !is_after_apply(&ready.reason))
}
