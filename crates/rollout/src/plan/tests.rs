use std::collections::HashMap;

use farside_api::rollout::Strategy;
use proptest::prelude::*;
use serde_json::{Value, from_value, json};

use super::Availability::*;
use super::*;

fn labelled(strategy: &Strategy, labels: BTreeMap<String, String>) -> (Labels, BudgetLabels) {
    let labels = Some(labels);
    let budget_labels = BudgetLabels::new(&strategy.budgets, &labels);
    (labels, budget_labels)
}

fn value<'a>(labels: &'a Labels, key: &str) -> &'a str {
    &labels.as_ref().unwrap()[key]
}

fn pending((labels, budget_labels): &(Labels, BudgetLabels)) -> PlanSite<'_> {
    PlanSite {
        name: value(labels, "name"),
        labels,
        budget_labels,
        is_reachable: true,
        availability: Available,
        phase: Pending,
        wave: None,
        is_window_closed: false,
        has_failed: false,
    }
}

/// Sites `a`, `b` and so on, in pairs. Each letter of `states` is one's state.
fn plan_for(strategy: Value, wave_reached: usize, states: &str) -> (String, Gate, Vec<String>) {
    let name = |index: usize| char::from(b'a' + index as u8).to_string();
    let labels =
        |index| [("name".into(), name(index)), ("pair".into(), (index / 2).to_string())].into();
    let strategy: Strategy = from_value(strategy).unwrap();
    let labels = Vec::from_iter((0..states.len()).map(|index| labelled(&strategy, labels(index))));
    let site = |(state, labels)| {
        let (phase, availability, wave) = match state {
            'C' => (Succeeded, Available, Some(0)),
            'X' => (Failed(String::new()), Down, Some(0)),
            'L' => (Lost, Down, Some(0)),
            'S' => (Soaking, Changing, Some(0)),
            'h' => (Succeeded, Available, None),
            'w' => (InProgress(String::new()), Changing, Some(1)),
            's' => (Soaking, Changing, Some(1)),
            'd' => (Succeeded, Available, Some(1)),
            'x' => (Failed(String::new()), Down, Some(1)),
            'o' => (Excluded, Changing, None),
            'a' => (Pending, Degraded, None),
            'b' | 'f' | '?' => (Pending, Down, None),
            _ => (Pending, Available, None),
        };
        let is_reachable = !matches!(state, '?' | 'L');
        let is_window_closed = state == 'z';
        PlanSite {
            phase,
            availability,
            wave,
            is_reachable,
            is_window_closed,
            has_failed: state == 'f',
            ..pending(labels)
        }
    };
    let sites: Vec<_> = states.chars().zip(&labels).map(site).collect();
    let constraints =
        Constraints { wave_reached, ..Constraints::new(&strategy, &strategy.budgets) };
    let plan = plan(&constraints, &sites);
    let starts =
        plan.starts.iter().map(|(index, wave)| format!("{}{wave}", name(*index))).collect();
    let waits = plan.waits.iter().map(|(index, why)| format!("{}: {why}", name(*index)));
    (starts, plan.gate, waits.collect())
}

#[test]
fn each_rule_chooses_its_sites() {
    use Gate::*;
    let pairs = || json!({"budgets": [{"label": "pair"}]});
    let named = |name: &str| json!({"selector": {"matchLabels": {"name": name}}});
    for (strategy, wave_reached, states, starts, gate) in [
        (json!({}), 0, "....", "a0", InProgress),
        (json!({}), 0, "S...", "", InProgress),
        (json!({}), 0, "C...", "b1c1d1", InProgress),
        (json!({}), 0, "X...", "", Failure),
        (json!({"tolerate": 3}), 0, "X...", "", Failure),
        (json!({"canaries": {"count": 0}}), 0, "..", "a1b1", InProgress),
        // A canary is reachable, open and well, unless it is the one that needs the fix.
        (json!({}), 0, "?zb.", "d0", InProgress),
        (json!({}), 0, "..f.", "c0", InProgress),
        (json!({}), 0, "L...", "", NoCanary),
        (json!({}), 0, "Lh..", "", NoCanary),
        (json!({"canaries": named("b")}), 0, ".?..", "", NoCanary),
        (json!({"canaries": {"count": 2}}), 0, "LC..", "c1d1", InProgress),
        (json!({"waves": [{"percent": 34}]}), 0, "C.....", "b1c1d1", InProgress),
        (json!({"waves": [named("d")]}), 1, "C...", "d1", InProgress),
        (json!({"waves": [named("d")]}), 1, "C..z", "", InProgress),
        (json!({"waves": [named("d")]}), 1, "C..?", "b2c2", InProgress),
        (json!({"waves": [{"count": 1}]}), 1, "Cs..", "", InProgress),
        (json!({"waves": [{"count": 1}, {"approval": true}]}), 1, "Cd..", "", Approval(2)),
        (json!({"maxInProgress": 2}), 1, "Cws...", "d1", InProgress),
        (json!({}), 1, "Cx..", "", Failure),
        (json!({"tolerate": 1}), 1, "Cx..", "c1d1", InProgress),
        (json!({"toleratePercent": 49}), 1, "Cxx.", "", Failure),
        (json!({}), 1, "Cd?d", "", Complete),
        (pairs(), 1, "C.....", "b1c1e1", InProgress),
        (pairs(), 1, "Cds.o.", "", InProgress),
        (pairs(), 1, "Cd?...", "e1", InProgress),
        (pairs(), 1, "Cd?.", "", Complete),
        // One that is down already gets the fix, but not beside a partner that is worse off.
        (pairs(), 1, "Cdb.aa?b", "c1e1h1", InProgress),
        (pairs(), 1, "Cd?awb", "", InProgress),
    ] {
        let (found, found_gate, _) = plan_for(strategy.clone(), wave_reached, states);
        assert_eq!((found.as_str(), found_gate), (starts, gate), "{strategy} {states}");
    }
    let waits = plan_for(pairs(), 1, "Cz?.").2;
    assert_eq!(
        waits,
        ["b: its maintenance window is closed", "d: its budget (pair=1) is used up by c"]
    );
}

/// One site's scenario: its availability, when it is unreachable, its window's phase, and its slowness.
type Scenario = (u8, u8, u8, u8);

/// Runs a rollout to its end, and checks every step by a count of its own.
fn simulate(scenarios: &[Scenario], strategy: &Strategy) -> Result<(), TestCaseError> {
    let label = |key: &str, value: usize| (key.to_owned(), value.to_string());
    let labels = |index| {
        [
            label("name", index),
            label("pair", index / 2),
            label("ring", index / 7),
            label("zone", index % 3),
        ]
        .into()
    };
    let labels =
        Vec::from_iter((0..scenarios.len()).map(|index| labelled(strategy, labels(index))));
    let mut sites: Vec<_> = labels.iter().map(pending).collect();
    let mut constraints = Constraints::new(strategy, &strategy.budgets);
    let mut ends = vec![0; scenarios.len()];
    let down = |sites: &[PlanSite], budget: &Budget, floor: Availability| {
        let mut counts = HashMap::<String, u32>::new();
        for site in sites.iter().filter(|site| site.availability >= floor) {
            *counts.entry(value(site.labels, &budget.label).into()).or_default() += 1;
        }
        counts
    };
    for tick in 0..100_000 {
        for ((site, (health, away, window, _)), end) in sites.iter_mut().zip(scenarios).zip(&ends) {
            site.is_window_closed = *window < 4 && tick % 4 != usize::from(*window);
            match site.phase {
                // A few are away for good, and a few only at first.
                Pending => site.is_reachable = *away > 1 || (*away == 1 && tick > 5),
                InProgress(_) if tick >= *end => site.phase = Soaking,
                Soaking => site.phase = Succeeded,
                _ => {}
            }
            site.availability = match (&site.phase, health) {
                (InProgress(_) | Soaking, _) => Changing,
                _ if !site.is_reachable => Down,
                (Pending, 0) => Down,
                (_, 1) => Degraded,
                _ => Available,
            };
        }
        let plan = plan(&constraints, &sites);
        let before = sites.clone();
        prop_assert!(plan.wave >= constraints.wave_reached);
        constraints.wave_reached = plan.wave;
        let is_completed = sites.iter().any(|site| site.phase == Succeeded && site.wave == Some(0));
        for &(index, wave) in &plan.starts {
            let site = &mut sites[index];
            prop_assert!(site.phase == Pending && site.is_reachable && !site.is_window_closed);
            prop_assert!(wave == 0 || is_completed);
            prop_assert!(
                !strategy.all_waves()[wave].approval || constraints.approved >= Some(wave)
            );
            site.phase = InProgress(String::new());
            site.availability = Changing;
            site.wave = Some(wave);
            ends[index] = tick + 1 + usize::from(scenarios[index].3);
        }
        let working = sites.iter().filter(|site| matches!(site.phase, InProgress(_))).count();
        prop_assert!(working as u32 <= strategy.max_in_progress.unwrap());
        for budget in constraints.budgets {
            let most = budget.max_down.unwrap();
            prop_assert!(down(&sites, budget, Changing).values().all(|count| *count <= most));
            let [old, new] = [&before, &sites].map(|sites| down(sites, budget, Degraded));
            // Where too many were down already, no more are.
            prop_assert!(
                new.iter().all(|(group, count)| *count <= most || old.get(group) == Some(count))
            );
        }
        match plan.gate {
            Gate::Approval(wave) => constraints.approved = Some(wave),
            Gate::Complete | Gate::NoCanary if tick > 6 => {
                prop_assert!(
                    plan.gate == Gate::Complete || sites.iter().all(|site| site.wave.is_none())
                );
                let floors = [Degraded, Down, Changing];
                let worse: Vec<_> = constraints
                    .budgets
                    .iter()
                    .map(|budget| floors.map(|floor| down(&sites, budget, floor)))
                    .collect();
                for site in sites.iter().filter(|site| site.is_reachable && site.phase != Succeeded)
                {
                    let is_held = constraints.budgets.iter().zip(&worse).any(|(budget, worse)| {
                        worse[site.availability as usize].get(value(site.labels, &budget.label))
                            >= budget.max_down.as_ref()
                    });
                    prop_assert!(is_held, "{} was never reached", site.name);
                }
                return Ok(());
            }
            _ => {}
        }
    }
    Err(TestCaseError::fail("it never ends"))
}

fn fleet(
    sizes: std::ops::RangeInclusive<usize>,
) -> impl proptest::strategy::Strategy<Value = (Vec<Scenario>, Strategy)> {
    use proptest::strategy::Strategy as _;
    let wave = (0..4u8, 1..40u32, any::<bool>()).prop_map(|(kind, amount, approval)| match kind {
        0 => json!({"count": amount, "approval": approval}),
        1 => json!({"percent": amount, "approval": approval}),
        zone => json!({"selector": {"matchLabels": {"zone": (zone - 2).to_string()}}}),
    });
    let scenarios = prop::collection::vec((0..25u8, 0..25u8, 0..12u8, 0..3u8), sizes);
    (scenarios, prop::collection::vec(wave, 0..4), 1..4u32, 1..4u32, 1..30usize).prop_map(|(scenarios, waves, canaries, ring, limit)| {
        let budgets = json!([{"label": "pair", "maxDown": 1}, {"label": "ring", "maxDown": ring}]);
        let limit = limit * scenarios.len().div_ceil(50);
        let strategy = json!({"canaries": {"count": canaries}, "waves": waves, "budgets": budgets, "maxInProgress": limit});
        (scenarios, from_value(strategy).unwrap())
    })
}

proptest! {
    #[test]
    fn no_budget_or_window_is_broken_and_every_site_is_reached((scenarios, strategy) in fleet(1..=60)) {
        simulate(&scenarios, &strategy)?;
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2, max_shrink_iters: 0, ..ProptestConfig::default() })]

    #[test]
    fn the_same_holds_of_ten_thousand_sites((scenarios, strategy) in fleet(10_000..=10_000)) {
        simulate(&scenarios, &strategy)?;
    }
}
