//! `dependsOn`. Reading a dependency is what wakes a dependent when it turns Ready.

use std::collections::{BTreeMap, VecDeque};

use farside_api::flux::{Dependency, Reason, given};
use farside_api::{Object, ObjectRef, READY};
use farside_expression::Expression;
use serde::Deserialize;
use serde_json::json;

use crate::driver::Status;
use crate::halt::Halt;
use crate::pass::Pass;

type Graph = BTreeMap<ObjectRef, Vec<ObjectRef>>;

fn listed(object: &Object) -> impl Iterator<Item = Dependency> {
    object.items("/spec/dependsOn").iter().filter_map(|item| Dependency::deserialize(item).ok())
}

fn dependencies_of(object: &Object) -> Vec<ObjectRef> {
    listed(object).map(|dependency| dependency.of(&object.reference())).collect()
}

/// Halts unless every dependency is Ready. `lags` may find fault with one that is.
pub(crate) async fn check<S: Status>(
    pass: &Pass<'_, S>,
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
