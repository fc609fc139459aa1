//! Which pod gets which target: rendezvous hashing, with loads that differ by at most one.

use std::cmp::Reverse;

/// The pod that had a target.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Claim {
    pub pod: usize,
    /// It is collecting it now, so moving it costs a reconnection.
    pub is_held: bool,
}

pub(crate) fn fnv(text: &str) -> u64 {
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
    targets: &[(&str, Option<Claim>)],
    pods: &[usize],
    capacity: Option<usize>,
) -> Vec<Option<usize>> {
    let mut owners = vec![None; targets.len()];
    let placed = targets.len().min(capacity.unwrap_or(usize::MAX).saturating_mul(pods.len()));
    let Some(even) = placed.checked_div(pods.len()) else { return owners };
    let (mut spare, hashes): (_, Vec<_>) =
        (placed % pods.len(), targets.iter().map(|(name, _)| fnv(name)).collect());

    let mut claimed = vec![Vec::new(); pods.len()];
    for (at, claim) in
        targets.iter().enumerate().filter_map(|(at, (_, claim))| Some((at, (*claim)?)))
    {
        if let Ok(seat) = pods.binary_search(&claim.pod) {
            claimed[seat].push((Reverse((claim.is_held, score(hashes[at], claim.pod))), at));
        }
    }
    claimed.iter_mut().for_each(|own| own.sort_unstable());
    // A spare place goes first where it saves a reconnection.
    let mut seats: Vec<_> = (0..pods.len()).collect();
    seats.sort_by_key(|seat| {
        Reverse(claimed[*seat].get(even).map(|(Reverse((is_held, _)), _)| *is_held))
    });
    let mut loads = vec![0; pods.len()];
    for seat in seats {
        loads[seat] = claimed[seat].len().min(even + usize::from(spare > 0));
        spare -= usize::from(loads[seat] > even);
        claimed[seat][..loads[seat]].iter().for_each(|(_, at)| owners[*at] = Some(pods[seat]));
    }

    let mut waiting: Vec<_> = (0..targets.len()).filter(|at| owners[*at].is_none()).collect();
    waiting.sort_by_key(|at| (Reverse(targets[*at].1.map(|claim| claim.is_held)), targets[*at].0));
    for at in waiting {
        let open = (0..pods.len()).filter(|seat| loads[*seat] < even + usize::from(spare > 0));
        let Some(seat) = open.max_by_key(|seat| score(hashes[at], pods[*seat])) else { break };
        loads[seat] += 1;
        spare -= usize::from(loads[seat] > even);
        owners[at] = Some(pods[seat]);
    }
    owners
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn again(owners: &[Option<usize>], pods: usize, capacity: Option<usize>) -> Vec<Option<usize>> {
        let names: Vec<_> = (0..owners.len()).map(|at| format!("default/leaf{at}")).collect();
        let targets: Vec<_> = names
            .iter()
            .zip(owners)
            .map(|(name, pod)| (name.as_str(), pod.map(|pod| Claim { pod, is_held: true })))
            .collect();
        place(&targets, &Vec::from_iter(0..pods), capacity)
    }

    fn loads(owners: &[Option<usize>], pods: usize) -> Vec<usize> {
        (0..pods).map(|pod| owners.iter().filter(|own| **own == Some(pod)).count()).collect()
    }

    #[test]
    fn every_pod_is_as_likely_a_first_choice() {
        for pods in [3, 5, 10, 11] {
            let first =
                |at| (0..pods).max_by_key(|pod| score(fnv(&format!("default/leaf{at}")), *pod));
            let loads = loads(&(0..100_000).map(first).collect::<Vec<_>>(), pods);
            assert!(loads.iter().all(|load| (load * pods).abs_diff(100_000) < 5000), "{loads:?}");
        }
    }

    #[test]
    fn a_new_pod_gets_its_share_whatever_the_capacity() {
        for (targets, capacity, share) in [(100, None, 9), (10_000, Some(1500), 909), (11, None, 1)]
        {
            let before = again(&vec![None; targets], 10, capacity);
            let after = again(&before, 11, capacity);
            assert_eq!(loads(&after, 11)[10], share);
            assert_eq!(before.iter().zip(&after).filter(|(a, b)| a != b).count(), share);
        }
    }

    proptest! {
        #[test]
        fn it_is_even_full_and_moves_the_fewest(before in prop::collection::vec(prop::option::of(0..8usize), 0..60), pods in 1..8usize, capacity in prop::option::of(1..12usize)) {
            let after = again(&before, pods, capacity);
            let (mut had, mut has) = (loads(&before, pods), loads(&after, pods));
            had.sort();
            has.sort();
            prop_assert!(has[pods - 1] - has[0] <= 1);
            prop_assert_eq!(has.iter().sum::<usize>(), before.len().min(capacity.unwrap_or(99) * pods));
            let most_kept: usize = had.iter().zip(&has).map(|(had, has)| had.min(has)).sum();
            prop_assert_eq!(before.iter().zip(&after).filter(|(a, b)| a.is_some() && a == b).count(), most_kept);
            let is_cut_off = before.iter().zip(&after).any(|(a, b)| a.is_some() && b.is_none());
            prop_assert!(!is_cut_off || before.iter().zip(&after).all(|(a, b)| a.is_some() || b.is_none()));
            prop_assert_eq!(again(&after, pods, capacity), after);
        }
    }
}
