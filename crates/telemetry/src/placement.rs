//! Which pod gets which target: rendezvous hashing, with loads that differ by at most one.

use std::cmp::Reverse;

/// The pod that had a target.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PreviousPod {
    pub pod: usize,
    /// It is collecting it now, so moving it costs a reconnection.
    pub is_collecting: bool,
}

fn fnv(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

/// SplitMix64's output for the pod's step from the name's hash. FNV alone barely mixes a last digit.
fn score(name: u64, pod: usize) -> u64 {
    let mixed = name.wrapping_add((pod as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

/// Each target's pod, or none where there is no room. `pods` must be in order. It moves as few
/// targets as balance allows, and those that had a pod come before those that had none.
pub fn place(
    targets: &[(&str, Option<PreviousPod>)],
    pods: &[usize],
    capacity: Option<usize>,
) -> Vec<Option<usize>> {
    let mut assigned = vec![None; targets.len()];
    let placed = targets.len().min(capacity.unwrap_or(usize::MAX).saturating_mul(pods.len()));
    let Some(even) = placed.checked_div(pods.len()) else { return assigned };
    let mut spare = placed % pods.len();
    let hashes: Vec<_> = targets.iter().map(|(name, _)| fnv(name)).collect();

    let mut previous_targets = vec![Vec::new(); pods.len()];
    for (index, (_, previous)) in targets.iter().enumerate() {
        let Some(PreviousPod { pod, is_collecting }) = *previous else { continue };
        let Ok(slot) = pods.binary_search(&pod) else { continue };
        previous_targets[slot].push((Reverse((is_collecting, score(hashes[index], pod))), index));
    }
    previous_targets.iter_mut().for_each(|targets| targets.sort_unstable());
    // A spare place goes first where it saves a reconnection.
    let mut slots: Vec<_> = (0..pods.len()).collect();
    slots.sort_by_key(|slot| {
        let first_extra = previous_targets[*slot].get(even);
        Reverse(first_extra.map(|(Reverse((is_collecting, _)), _)| *is_collecting))
    });
    let mut loads = vec![0; pods.len()];
    for slot in slots {
        loads[slot] = previous_targets[slot].len().min(even + usize::from(spare > 0));
        spare -= usize::from(loads[slot] > even);
        previous_targets[slot][..loads[slot]]
            .iter()
            .for_each(|(_, index)| assigned[*index] = Some(pods[slot]));
    }

    let mut waiting: Vec<_> =
        (0..targets.len()).filter(|index| assigned[*index].is_none()).collect();
    waiting.sort_by_key(|index| {
        (Reverse(targets[*index].1.map(|previous| previous.is_collecting)), targets[*index].0)
    });
    for index in waiting {
        let open = (0..pods.len()).filter(|slot| loads[*slot] < even + usize::from(spare > 0));
        let Some(slot) = open.max_by_key(|slot| score(hashes[index], pods[*slot])) else { break };
        loads[slot] += 1;
        spare -= usize::from(loads[slot] > even);
        assigned[index] = Some(pods[slot]);
    }
    assigned
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    type Placement = Vec<Option<usize>>;

    fn place_again(assigned: &Placement, pods: usize, capacity: Option<usize>) -> Placement {
        let names = Vec::from_iter((0..assigned.len()).map(|index| format!("default/leaf{index}")));
        let collecting = |pod| PreviousPod { pod, is_collecting: true };
        let previous = assigned.iter().map(|pod| pod.map(collecting));
        let targets: Vec<_> = names.iter().map(String::as_str).zip(previous).collect();
        place(&targets, &Vec::from_iter(0..pods), capacity)
    }

    fn loads(assigned: &[Option<usize>], pods: usize) -> Vec<usize> {
        (0..pods).map(|pod| assigned.iter().filter(|owner| **owner == Some(pod)).count()).collect()
    }

    #[test]
    fn every_pod_is_as_likely_a_first_choice() {
        for pods in [3, 5, 10, 11] {
            let first = |index| {
                (0..pods).max_by_key(|pod| score(fnv(&format!("default/leaf{index}")), *pod))
            };
            let loads = loads(&(0..100_000).map(first).collect::<Vec<_>>(), pods);
            assert!(loads.iter().all(|load| (load * pods).abs_diff(100_000) < 5000), "{loads:?}");
        }
    }

    #[test]
    fn a_new_pod_gets_its_share_whatever_the_capacity() {
        for (targets, capacity, share) in [(100, None, 9), (10_000, Some(1500), 909), (11, None, 1)]
        {
            let before = place_again(&vec![None; targets], 10, capacity);
            let after = place_again(&before, 11, capacity);
            assert_eq!(loads(&after, 11)[10], share);
            assert_eq!(before.iter().zip(&after).filter(|(a, b)| a != b).count(), share);
        }
    }

    proptest! {
        #[test]
        fn placement_is_even_and_complete_and_moves_the_fewest(before in prop::collection::vec(prop::option::of(0..8usize), 0..60), pods in 1..8usize, capacity in prop::option::of(1..12usize)) {
            let after = place_again(&before, pods, capacity);
            let mut old_loads = loads(&before, pods);
            let mut new_loads = loads(&after, pods);
            old_loads.sort();
            new_loads.sort();
            prop_assert!(new_loads[pods - 1] - new_loads[0] <= 1);
            prop_assert_eq!(new_loads.iter().sum::<usize>(), before.len().min(capacity.unwrap_or(99) * pods));
            let most_kept: usize = old_loads.iter().zip(&new_loads).map(|(old, new)| old.min(new)).sum();
            prop_assert_eq!(before.iter().zip(&after).filter(|(a, b)| a.is_some() && a == b).count(), most_kept);
            let is_cut_off = before.iter().zip(&after).any(|(a, b)| a.is_some() && b.is_none());
            prop_assert!(!is_cut_off || before.iter().zip(&after).all(|(a, b)| a.is_some() || b.is_none()));
            prop_assert_eq!(place_again(&after, pods, capacity), after);
        }
    }
}
