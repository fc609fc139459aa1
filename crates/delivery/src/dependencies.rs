//! `dependsOn`. Reading a dependency is what wakes a dependent when it turns Ready.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use farside_api::flux::{Dependency, Reason, given};
use farside_api::{Object, ObjectRef, READY};
use farside_expression::Expression;
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;

use crate::driver::Status;
use crate::halt::Halt;
use crate::pass::Pass;

/// How long a deletion waits for others to be asked for, as by one `kubectl delete`.
pub(crate) const DELETION_GRACE: Duration = Duration::from_secs(3);

type Graph = BTreeMap<ObjectRef, Vec<ObjectRef>>;

fn listed(object: &Object) -> impl Iterator<Item = Dependency> {
    object.items("/spec/dependsOn").iter().filter_map(|item| Dependency::deserialize(item).ok())
}

pub(crate) fn dependencies_of(object: &Object) -> Vec<ObjectRef> {
    listed(object).map(|dependency| dependency.of(&object.reference())).collect()
}

/// Halts unless every dependency is Ready. `lags` may find fault with one that is. `is_change`
/// tells a round that has something new to apply from a routine one.
pub(crate) async fn check<S: Status>(
    pass: &Pass<'_, S>,
    is_change: bool,
    lags: impl Fn(&Object) -> Option<String>,
) -> Result<(), Halt> {
    let (own, direct) = (pass.object.reference(), dependencies_of(&pass.object));
    let (mut graph, mut unread) = (Graph::from([(own.clone(), direct.clone())]), direct.clone());
    while let Some(name) = unread.pop() {
        if !graph.contains_key(&name) && pass.engine.clusters.trust().may_refer(&own, &name) {
            let next = pass
                .referred(&name)
                .await?
                .map(|found| dependencies_of(&found))
                .unwrap_or_default();
            unread.extend(next.clone());
            graph.insert(name, next);
        }
    }
    if let Some(cycle) = cycle_through(&own, &graph) {
        let names: Vec<_> =
            cycle.iter().map(|name| format!("{}/{}", name.namespace, name.name)).collect();
        let message = format!("dependsOn forms a cycle: {}; remove one link", names.join(" -> "));
        return Err(Halt::Stalled(Reason::DependencyCycle, message));
    }
    pass.wait_for_managers().await?;
    for dependency in listed(&pass.object) {
        let name = dependency.of(&own);
        let test = given(&dependency.ready_expr).map(Expression::compile).transpose();
        let test = test.map_err(|why| {
            Halt::Stalled(Reason::InvalidCELExpression, format!("the readyExpr for {name}: {why}"))
        })?;
        let fault = match pass.referred(&name).await? {
            None => Some("does not exist".into()),
            Some(found) if let Some(test) = test => {
                match test.holds(&json!({"self": pass.object, "dep": found})) {
                    Ok(true) => None,
                    Ok(false) => Some("does not meet its readyExpr".into()),
                    Err(why) => Some(format!("does not meet its readyExpr: {why}")),
                }
            }
            Some(found) if !is_ready(&found) => Some("is not Ready".into()),
            Some(found) => lags(&found),
        };
        if let Some(fault) = fault {
            return Err(Halt::Blocked(
                Reason::DependencyNotReady,
                format!("waiting for {name}, which {fault}"),
            ));
        }
    }
    wait_for_changes(pass, is_change).await
}

/// A dependency's Ready may be from before its inputs changed. And one that has not changed stays
/// Ready while its own dependency is being upgraded.
async fn wait_for_changes<S: Status>(pass: &Pass<'_, S>, is_change: bool) -> Result<(), Halt> {
    let plain = |object: &Object| -> Vec<_> {
        let links = listed(object).filter(|link| given(&link.ready_expr).is_none());
        links.map(|link| link.of(&object.reference())).collect()
    };
    let mut unread = plain(&pass.object);
    let mut reads = pass.reads.lock().clone();
    while let Some(name) = unread.pop() {
        let Some(found) = reads.remove(&name).flatten() else { continue };
        let conditions = found.conditions();
        let ready = conditions.get(READY).filter(|ready| ready.describes(found.generation()));
        let is_changing = ready.is_none_or(|ready| ready.status == farside_api::Truth::Unknown);
        if is_changing && is_change && !found.is_suspended() {
            let message = format!("waiting for {name}, which is being changed");
            return Err(Halt::Blocked(Reason::DependencyNotReady, message));
        }
        if !is_changing {
            pass.wait_until_reconciled(&found).await?;
        }
        unread.extend(plain(&found));
    }
    Ok(())
}

/// Halts a deletion, which began at `since`, until the dependents that are deleted with it are gone.
pub(crate) async fn wait_for_dependents<S: Status>(
    pass: &Pass<'_, S>,
    since: Instant,
) -> Result<(), Halt> {
    let name = pass.object.reference();
    let trust = pass.engine.clusters.trust();
    let mut all = pass.observer.list(pass.engine.clusters.hub(), &name.kind, "", "").await?;
    all.retain(|other| {
        other.body["spec"]["dependsOn"].is_array() && trust.may_refer(&other.reference(), &name)
    });
    let dependents = all.iter().filter(|other| dependencies_of(other).contains(&name));
    let (deleted, live): (Vec<_>, Vec<_>) = dependents.partition(|other| other.is_deleting());
    if let Some(dependent) = deleted.first() {
        let all_deleted = all.iter().filter(|other| other.is_deleting());
        let graph: Graph =
            all_deleted.map(|other| (other.reference(), dependencies_of(other))).collect();
        if cycle_through(&name, &graph).is_none() {
            let message = format!(
                "waiting for {}, which depends on it, to be deleted",
                dependent.reference()
            );
            return Err(Halt::Blocked(Reason::DependencyNotReady, message));
        }
    }
    if !live.is_empty() && Instant::now() < since + DELETION_GRACE {
        return Err(Halt::Deferred(Some(since + DELETION_GRACE)));
    }
    // A Kustomization that prunes both may not have come to the dependent yet.
    for dependent in live {
        if let Some(manager) = pass.manager_of(dependent).await? {
            pass.wait_until_reconciled(&manager).await?;
        }
    }
    Ok(())
}

fn is_ready(object: &Object) -> bool {
    object.integer("/status/observedGeneration") == Some(object.generation())
        && object.conditions().is_true(READY)
}

/// The shortest way from `start` back to itself, with `start` at both ends.
fn cycle_through<'a, T: Ord>(start: &'a T, graph: &'a BTreeMap<T, Vec<T>>) -> Option<Vec<&'a T>> {
    let (mut came_from, mut queue) = (BTreeMap::new(), VecDeque::from([start]));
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
                prop_assert!(cycle.windows(2).all(|link| next(link[0]).contains(link[1])));
            }
        }
    }
}
