//! What each pod is told now, so that a target moves with no moment at which two pods collect it.

use std::collections::{BTreeSet, HashMap};

use crate::placement::{Claim, place};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Health {
    Up,
    /// It keeps its targets for a grace period.
    #[default]
    Down,
    /// That is over, and what it holds no longer counts.
    Lost,
}

/// One pod, by ordinal.
#[derive(Debug, Clone, Default)]
pub(crate) struct Seat {
    pub health: Health,
    /// All that it may be collecting.
    pub holds: BTreeSet<String>,
}

pub(crate) struct Step {
    /// For each target, the pod that it is to end with.
    pub owners: Vec<Option<usize>>,
    /// And the one that has it now.
    pub holders: Vec<Option<usize>>,
    /// For each pod, the indexes of its targets.
    pub orders: Vec<Vec<usize>>,
}

/// Each target comes with the pod that its status names. Seats from `replicas` on are being emptied.
pub(crate) fn step(
    targets: &[(&str, Option<usize>)],
    seats: &[Seat],
    replicas: usize,
    capacity: Option<usize>,
) -> Step {
    let mut held = HashMap::<&str, Vec<usize>>::new();
    for (pod, seat) in seats.iter().enumerate().filter(|(_, seat)| seat.health != Health::Lost) {
        seat.holds.iter().for_each(|name| held.entry(name).or_default().push(pod));
    }
    let holding = |name: &str| held.get(name).map_or(&[][..], Vec::as_slice);
    let holder = |(name, recorded): &(&str, Option<usize>)| {
        recorded.filter(|pod| holding(name).contains(pod)).or(holding(name).first().copied())
    };
    let holders: Vec<_> = targets.iter().map(holder).collect();
    let claims = targets.iter().zip(&holders).map(|((name, recorded), holder)| {
        (*name, holder.or(*recorded).map(|pod| Claim { pod, is_held: holder.is_some() }))
    });
    let mut pods: Vec<_> = (0..replicas).filter(|pod| seats[*pod].health != Health::Lost).collect();
    if pods.is_empty() {
        pods.extend(0..replicas);
    }
    let (owners, mut orders) =
        (place(&claims.collect::<Vec<_>>(), &pods, capacity), vec![Vec::new(); seats.len()]);
    for (at, owner) in owners.iter().enumerate().filter_map(|(at, owner)| Some((at, (*owner)?))) {
        let pod = match holders[at] {
            None => Some(owner),
            Some(_) if holding(targets[at].0).contains(&owner) => Some(owner),
            // It is let go only once its new pod can take it, and given only once it has been let go.
            Some(holder) => (seats[owner].health != Health::Up).then_some(holder),
        };
        pod.into_iter().for_each(|pod| orders[pod].push(at));
    }
    Step { owners, holders, orders }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Health::*;
    use proptest::prelude::*;

    #[test]
    fn a_target_waits_for_both_its_pods() {
        let seat = |health, holds: &[&str]| Seat {
            health,
            holds: holds.iter().map(|own| (*own).into()).collect(),
        };
        // The second pod is being emptied into the first.
        for (first, second, expected) in [
            (seat(Down, &[]), seat(Up, &["a"]), [0, 1]),
            (seat(Up, &[]), seat(Up, &["a"]), [0, 0]),
            (seat(Up, &[]), seat(Down, &["a"]), [0, 0]),
            (seat(Up, &[]), seat(Lost, &["a"]), [1, 0]),
            (seat(Up, &[]), seat(Up, &[]), [1, 0]),
            (seat(Up, &["a"]), seat(Up, &["a"]), [1, 0]),
            (seat(Lost, &[]), seat(Up, &["a"]), [0, 1]),
        ] {
            let seats = [first, second];
            let orders = step(&[("a", Some(1))], &seats, 1, None).orders;
            assert_eq!([orders[0].len(), orders[1].len()], expected, "{seats:?}");
        }
    }

    proptest! {
        /// Pods obey in any order, and statuses are written late or never.
        #[test]
        fn no_target_is_doubled_or_moved_in_vain(count in 0..30usize, from in 1..6usize, to in 1..6usize, turns in prop::collection::vec((0..6usize, any::<bool>()), 0..30)) {
            let names: Vec<_> = (0..count).map(|at| format!("t{at:02}")).collect();
            let mut targets: Vec<_> = names.iter().map(|name| (name.as_str(), None)).collect();
            let mut seats = vec![Seat { health: Up, holds: BTreeSet::new() }; 6];
            let held = |order: &Vec<usize>| order.iter().map(|at| names[*at].clone()).collect::<BTreeSet<_>>();
            for (pod, order) in step(&targets, &seats, from, None).orders.iter().enumerate() {
                seats[pod].holds = held(order);
            }
            let first = step(&targets, &seats, to, None);
            let needed = first.owners.iter().zip(&first.holders).filter(|(a, b)| a != b).count();
            let mut taken_up = 0;
            for (pod, is_recorded) in turns.into_iter().chain((0..18).map(|turn| (turn % 6, false))) {
                let next = step(&targets, &seats, to, None);
                if is_recorded {
                    targets.iter_mut().zip(&next.holders).for_each(|(own, holder)| own.1 = holder.or(own.1));
                }
                let holds = held(&next.orders[pod]);
                taken_up += holds.difference(&seats[pod].holds).count();
                seats[pod].holds = holds;
                prop_assert!(names.iter().all(|name| seats.iter().filter(|seat| seat.holds.contains(name)).count() <= 1));
            }
            prop_assert_eq!(taken_up, needed);
            prop_assert_eq!(seats[..to].iter().map(|seat| seat.holds.len()).sum::<usize>(), count);
        }
    }
}
