//! `dependsOn`. Reading a dependency is what wakes a dependent when it turns Ready.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use farside_api::flux::{Dependency, Reason, non_empty};
use farside_api::{ConditionStatus, Object, ObjectRef, READY, views};
use farside_expression::Expression;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::context::Context;
use crate::error::{ReconcileError, ReconcileResult, blocked, stalled};
use crate::status::FluxStatus;

/// How long a deletion waits for others to be asked for, as by one `kubectl delete`.
pub(crate) const DELETION_GRACE: Duration = Duration::from_secs(3);

type Graph = BTreeMap<ObjectRef, Vec<ObjectRef>>;

views! {
    struct SpecView { depends_on: Vec<Value> }
}

/// An entry that does not decode hides no other.
fn depends_on(object: &Object) -> impl Iterator<Item = Dependency> + use<> {
    let SpecView { depends_on } = object.spec_view();
    depends_on.into_iter().filter_map(|entry| serde_json::from_value(entry).ok())
}

pub(crate) fn dependencies_of(object: &Object) -> Vec<ObjectRef> {
    depends_on(object).map(|dependency| dependency.resolve(&object.object_ref())).collect()
}

/// Fails unless every dependency is Ready. `is_behind` may say why one that is does not count.
/// `is_change` tells a reconcile that has something new to apply from a routine one.
pub(crate) async fn check<S: FluxStatus>(
    ctx: &Context<'_, S>,
    is_change: bool,
    is_behind: impl Fn(&Object) -> Option<String>,
) -> ReconcileResult<()> {
    let this = ctx.object.object_ref();
    let mut queue = dependencies_of(&ctx.object);
    let mut graph = Graph::from([(this.clone(), queue.clone())]);
    while let Some(name) = queue.pop() {
        if !graph.contains_key(&name) && ctx.engine.clusters.trust().may_refer(&this, &name) {
            let found = ctx.get_referenced(&name).await?;
            let next = found.map(|found| dependencies_of(&found)).unwrap_or_default();
            queue.extend(next.clone());
            graph.insert(name, next);
        }
    }
    if let Some(cycle) = cycle_through(&this, &graph) {
        let names: Vec<_> =
            cycle.iter().map(|name| format!("{}/{}", name.namespace, name.name)).collect();
        let message = format!("dependsOn forms a cycle: {}; remove one link", names.join(" -> "));
        return Err(stalled(Reason::DependencyCycle, message));
    }
    ctx.wait_for_managers().await?;
    for dependency in depends_on(&ctx.object) {
        let name = dependency.resolve(&this);
        let expression = non_empty(&dependency.ready_expr).map(Expression::compile).transpose();
        let expression = expression.map_err(|error| {
            stalled(Reason::InvalidCELExpression, format!("the readyExpr for {name}: {error}"))
        })?;
        let problem = match ctx.get_referenced(&name).await? {
            None => Some("does not exist".into()),
            Some(found) if let Some(expression) = expression => {
                match expression.evaluate_bool(&json!({"self": ctx.object, "dep": found})) {
                    Ok(true) => None,
                    Ok(false) => Some("does not meet its readyExpr".into()),
                    Err(error) => Some(format!("does not meet its readyExpr: {error}")),
                }
            }
            Some(found) if found.is_observed() && found.conditions().is_true(READY) => {
                is_behind(&found)
            }
            Some(_) => Some("is not Ready".into()),
        };
        if let Some(problem) = problem {
            let message = format!("waiting for {name}, which {problem}");
            return Err(blocked(Reason::DependencyNotReady, message));
        }
    }
    wait_for_changes(ctx, is_change).await
}

/// A dependency's Ready may be from before its inputs changed. And one that has not changed stays
/// Ready while its own dependency is being upgraded.
async fn wait_for_changes<S: FluxStatus>(
    ctx: &Context<'_, S>,
    is_change: bool,
) -> ReconcileResult<()> {
    let without_ready_expr = |object: &Object| -> Vec<_> {
        let edges = depends_on(object).filter(|edge| non_empty(&edge.ready_expr).is_none());
        edges.map(|edge| edge.resolve(&object.object_ref())).collect()
    };
    let mut queue = without_ready_expr(&ctx.object);
    let mut reads = ctx.reads.lock().clone();
    while let Some(name) = queue.pop() {
        let Some(found) = reads.remove(&name).flatten() else { continue };
        let is_changing = found.ready_condition().is_none_or(|ready| {
            !ready.is_for_generation(found.generation()) || ready.status == ConditionStatus::Unknown
        });
        if is_changing && is_change && !found.is_suspended() {
            let message = format!("waiting for {name}, which is being changed");
            return Err(blocked(Reason::DependencyNotReady, message));
        }
        if !is_changing {
            ctx.wait_until_reconciled(&found).await?;
        }
        queue.extend(without_ready_expr(&found));
    }
    Ok(())
}

/// Blocks a deletion, which began at `since`, until the dependents that are deleted with it are gone.
pub(crate) async fn wait_for_dependents<S: FluxStatus>(
    ctx: &Context<'_, S>,
    since: Instant,
) -> ReconcileResult<()> {
    let name = ctx.object.object_ref();
    let trust = ctx.engine.clusters.trust();
    let mut all = ctx.observer.list(ctx.hub(), &name.kind, "", "").await?;
    all.retain(|other| trust.may_refer(&other.object_ref(), &name));
    let dependents = all.iter().filter(|other| dependencies_of(other).contains(&name));
    let (deleted, live): (Vec<_>, Vec<_>) = dependents.partition(|other| other.is_deleting());
    if let Some(dependent) = deleted.first() {
        let all_deleted = all.iter().filter(|other| other.is_deleting());
        let graph: Graph =
            all_deleted.map(|other| (other.object_ref(), dependencies_of(other))).collect();
        if cycle_through(&name, &graph).is_none() {
            let dependent = dependent.object_ref();
            let message = format!("waiting for {dependent}, which depends on it, to be deleted");
            return Err(blocked(Reason::DependencyNotReady, message));
        }
    }
    if !live.is_empty() && Instant::now() < since + DELETION_GRACE {
        return Err(ReconcileError::Deferred(Some(since + DELETION_GRACE)));
    }
    // A Kustomization that prunes both may not have come to the dependent yet.
    for dependent in live {
        if let Some(manager) = ctx.manager_of(dependent).await? {
            ctx.wait_until_reconciled(&manager).await?;
        }
    }
    Ok(())
}

/// The shortest path from `start` back to itself, with `start` at both ends.
fn cycle_through<'a, T: Ord>(start: &'a T, graph: &'a BTreeMap<T, Vec<T>>) -> Option<Vec<&'a T>> {
    let mut came_from = BTreeMap::new();
    let mut queue = VecDeque::from([start]);
    while let Some(node) = queue.pop_front() {
        for next in graph.get(node).into_iter().flatten() {
            if next == start {
                let back = std::iter::successors(Some(node), |node| came_from.get(node).copied());
                let mut cycle: Vec<_> = [start].into_iter().chain(back).collect();
                cycle.reverse();
                return Some(cycle);
            }
            came_from.entry(next).or_insert_with(|| {
                queue.push_back(next);
                node
            });
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_cycle_is_named_exactly_when_there_is_one(
            graph in prop::collection::btree_map(0..6u8, prop::collection::vec(0..6u8, 0..3), 0..6),
        ) {
            let next = |node: &u8| graph.get(node).cloned().unwrap_or_default();
            let mut reached = next(&0);
            for _ in 0..6 {
                reached.extend(reached.clone().iter().flat_map(next));
                reached.sort();
                reached.dedup();
            }
            let cycle = cycle_through(&0, &graph);
            prop_assert_eq!(cycle.is_some(), reached.contains(&0));
            if let Some(cycle) = cycle {
                prop_assert!(cycle.starts_with(&[&0]) && cycle.ends_with(&[&0]));
                prop_assert!(cycle.windows(2).all(|edge| next(edge[0]).contains(edge[1])));
            }
        }
    }
}
