//! A chart changes together with its values. They lie in several objects, which nobody can write at
//! once, so an upgrade waits until the change looks complete.

use std::time::Duration;

use farside_api::app::OWNER;
use farside_api::flux::{HelmReleaseSpec, Reason};
use farside_api::{ConditionStatus, Object};
use tokio::time::Instant;

use super::Context;
use crate::error::{ReconcileError, ReconcileResult, blocked};

/// Longer than `kubectl apply` takes from one object to the next.
const DEBOUNCE: Duration = Duration::from_secs(1);

/// `change` stands for all that the upgrade would apply, and `pending` is the last such, with its time.
pub(super) async fn wait(
    ctx: &Context<'_>,
    spec: &HelmReleaseSpec,
    change: String,
    pending: &mut Option<(String, Instant)>,
) -> ReconcileResult<()> {
    // An App writes its values first, under new names, and its releases in order.
    let is_complete = ctx.object.label(OWNER).is_some()
        || (spec.values_from.is_empty() && spec.depends_on.is_empty());
    if is_complete {
        return Ok(());
    }
    pending.take_if(|(last, _)| *last != change);
    let (_, since) = pending.get_or_insert((change, Instant::now()));
    if since.elapsed() < DEBOUNCE {
        return Err(ReconcileError::Deferred(Some(*since + DEBOUNCE)));
    }
    // A new generation shows that its Kustomization has come this far, past ConfigMaps and Secrets.
    if ctx.status.last_attempted_generation != Some(ctx.object.generation()) {
        return Ok(());
    }
    for from in &spec.values_from {
        let name = from.kind.object_ref(ctx.object.namespace(), &from.name);
        if let Some(values) = ctx.get_referenced(&name).await?
            && let Some(manager) = ctx.manager_of(&values).await?
            && has_not_applied(&manager)
        {
            let manager = manager.object_ref();
            let message = format!(
                "waiting for {manager}, which manages {name} and has not applied its revision; fix it, or suspend it"
            );
            return Err(blocked(Reason::DependencyNotReady, message));
        }
    }
    Ok(())
}

fn has_not_applied(kustomization: &Object) -> bool {
    let after_apply = [Some(Reason::HealthCheckFailed), Some(Reason::PruneFailed)];
    !kustomization.is_suspended()
        && kustomization.ready_condition().is_some_and(|ready| {
            ready.status == ConditionStatus::False && !after_apply.contains(&ready.reason())
        })
}
