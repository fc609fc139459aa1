//! What each pod is told now, so that a target moves with no moment at which two pods collect it.

use std::collections::{BTreeSet, HashMap};

use crate::placement::{PreviousPod, place};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum PodHealth {
    Up,
    /// It keeps its targets for a grace period.
    #[default]
    Down,
    /// That is over, and what it holds no longer counts.
    Lost,
}

/// One pod, by ordinal.
#[derive(Debug, Clone, Default)]
pub(crate) struct PodState {
    pub health: PodHealth,
    /// It is being deleted, as for an upgrade or an eviction.
    pub is_terminating: bool,
    /// All that it may be collecting.
    pub targets: BTreeSet<String>,
}

pub(crate) struct PlannedTarget<'a> {
    pub key: &'a str,
    /// The pod that the Target's status names.
    pub recorded_pod: Option<usize>,
}

pub(crate) struct Assignment {
    /// For each target, the pod that it is to end with.
    pub desired: Vec<Option<usize>>,
    /// And the one that has it now.
    pub current: Vec<Option<usize>>,
    /// For each pod, the indexes of its targets.
    pub pod_targets: Vec<Vec<usize>>,
}

/// Pods with ordinals from `replicas` on are being emptied, and so are those that are terminating.
pub(crate) fn assign_targets(
    targets: &[PlannedTarget],
    pod_states: &[PodState],
    replicas: usize,
    capacity: Option<usize>,
) -> Assignment {
    let mut pods_by_target = HashMap::<&str, Vec<usize>>::new();
    let is_counted = |pod: &usize| pod_states[*pod].health != PodHealth::Lost;
    for (pod, state) in pod_states.iter().enumerate().filter(|(pod, _)| is_counted(pod)) {
        state.targets.iter().for_each(|name| pods_by_target.entry(name).or_default().push(pod));
    }
    let pods_with = |name: &str| pods_by_target.get(name).map_or(&[][..], Vec::as_slice);
    let current_pod = |PlannedTarget { key, recorded_pod }: &PlannedTarget| {
        recorded_pod.filter(|pod| pods_with(key).contains(pod)).or(pods_with(key).first().copied())
    };
    let current: Vec<_> = targets.iter().map(current_pod).collect();
    let previous = targets.iter().zip(&current).map(|(target, current_pod)| {
        let is_collecting = current_pod.is_some();
        let pod = current_pod.or(target.recorded_pod);
        (target.key, pod.map(|pod| PreviousPod { pod, is_collecting }))
    });
    let mut pods: Vec<_> = (0..replicas).filter(is_counted).collect();
    if pods.iter().any(|pod| pod_states[*pod].health == PodHealth::Up) {
        pods.retain(|pod| !pod_states[*pod].is_terminating);
    }
    if pods.is_empty() {
        pods.extend(0..replicas);
    }
    let desired = place(&previous.collect::<Vec<_>>(), &pods, capacity);
    let mut pod_targets = vec![Vec::new(); pod_states.len()];
    for (index, desired_pod) in desired.iter().enumerate() {
        let Some(desired_pod) = *desired_pod else { continue };
        let pod = match current[index] {
            None => Some(desired_pod),
            Some(_) if pods_with(targets[index].key).contains(&desired_pod) => Some(desired_pod),
            // It is let go only once its new pod can take it, and given only once it has been let go.
            current_pod => current_pod.filter(|_| pod_states[desired_pod].health != PodHealth::Up),
        };
        pod.into_iter().for_each(|pod| pod_targets[pod].push(index));
    }
    Assignment { desired, current, pod_targets }
}

#[cfg(test)]
mod tests {
    use PodHealth::*;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_target_waits_for_both_its_pods() {
        let state = |health, keys: &[&str]| PodState {
            health,
            is_terminating: false,
            targets: keys.iter().map(|key| (*key).into()).collect(),
        };
        // The second pod is being emptied into the first.
        for (first, second, expected) in [
            (state(Down, &[]), state(Up, &["a"]), [0, 1]),
            (state(Up, &[]), state(Up, &["a"]), [0, 0]),
            (state(Up, &[]), state(Down, &["a"]), [0, 0]),
            (state(Up, &[]), state(Lost, &["a"]), [1, 0]),
            (state(Up, &[]), state(Up, &[]), [1, 0]),
            (state(Up, &["a"]), state(Up, &["a"]), [1, 0]),
            (state(Lost, &[]), state(Up, &["a"]), [0, 1]),
        ] {
            let pod_states = [first, second];
            let target = PlannedTarget { key: "a", recorded_pod: Some(1) };
            let pod_targets = assign_targets(&[target], &pod_states, 1, None).pod_targets;
            assert_eq!([pod_targets[0].len(), pod_targets[1].len()], expected, "{pod_states:?}");
        }
    }

    #[test]
    fn a_terminating_pod_releases_its_targets_only_to_one_that_is_up() {
        let target = [PlannedTarget { key: "a", recorded_pod: Some(1) }];
        for (other, held, expected) in
            [(Up, 1, [0, 0]), (Up, 0, [1, 0]), (Down, 1, [0, 1]), (Lost, 1, [0, 1])]
        {
            let targets = ["a".to_owned()].into_iter().take(held).collect();
            let terminating = PodState { health: Down, is_terminating: true, targets };
            let pod_states = [PodState { health: other, ..PodState::default() }, terminating];
            let pod_targets = assign_targets(&target, &pod_states, 2, None).pod_targets;
            assert_eq!([pod_targets[0].len(), pod_targets[1].len()], expected, "{pod_states:?}");
        }
    }

    proptest! {
        /// Pods obey in any order, and statuses are written late or never.
        #[test]
        fn no_target_is_collected_twice_or_moved_needlessly(count in 0..30usize, from in 1..6usize, to in 1..6usize, turns in prop::collection::vec((0..6usize, any::<bool>()), 0..30)) {
            let names: Vec<_> = (0..count).map(|index| format!("t{index:02}")).collect();
            let mut targets: Vec<_> = names.iter().map(|key| PlannedTarget { key, recorded_pod: None }).collect();
            let mut pod_states = vec![PodState { health: Up, ..PodState::default() }; 6];
            let keys_of = |indexes: &Vec<usize>| indexes.iter().map(|index| names[*index].clone()).collect::<BTreeSet<_>>();
            for (pod, indexes) in assign_targets(&targets, &pod_states, from, None).pod_targets.iter().enumerate() {
                pod_states[pod].targets = keys_of(indexes);
            }
            let first = assign_targets(&targets, &pod_states, to, None);
            let needed = first.desired.iter().zip(&first.current).filter(|(a, b)| a != b).count();
            let mut moves = 0;
            for (pod, is_recorded) in turns.into_iter().chain((0..18).map(|turn| (turn % 6, false))) {
                let next = assign_targets(&targets, &pod_states, to, None);
                if is_recorded {
                    targets.iter_mut().zip(&next.current).for_each(|(target, current_pod)| target.recorded_pod = current_pod.or(target.recorded_pod));
                }
                let keys = keys_of(&next.pod_targets[pod]);
                moves += keys.difference(&pod_states[pod].targets).count();
                pod_states[pod].targets = keys;
                prop_assert!(names.iter().all(|name| pod_states.iter().filter(|state| state.targets.contains(name)).count() <= 1));
            }
            prop_assert_eq!(moves, needed);
            prop_assert_eq!(pod_states[..to].iter().map(|state| state.targets.len()).sum::<usize>(), count);
        }
    }
}
