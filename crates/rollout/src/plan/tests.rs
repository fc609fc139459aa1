use std::collections::HashMap;

use farside_api::rollout::Strategy;
use proptest::prelude::*;
use serde_json::{Value, from_value, json};

use super::*;

fn labelled(strategy: &Strategy, labels: BTreeMap<String, String>) -> (Labels, Groups) {
    let labels = Some(labels);
    let groups = Groups::of(&strategy.budgets, &labels);
    (labels, groups)
}

fn value<'a>(labels: &'a Labels, key: &str) -> &'a str {
    &labels.as_ref().unwrap()[key]
}

fn pending((labels, groups): &(Labels, Groups)) -> Site<'_> {
    Site {
        name: value(labels, "name"),
        labels,
        groups,
        is_reachable: true,
        standing: Standing::Up,
        stage: Stage::Pending,
        wave: None,
        is_window_closed: false,
        has_failed: false,
    }
}

/// Sites `a`, `b` and so on, in pairs. Each letter of `states` is one's state.
fn plan_of(strategy: Value, reached: usize, states: &str) -> (String, Gate, Vec<String>) {
    let name = |at: usize| char::from(b'a' + at as u8).to_string();
    let labels = |at| [("name".into(), name(at)), ("pair".into(), (at / 2).to_string())].into();
    let strategy: Strategy = from_value(strategy).unwrap();
    let labels = Vec::from_iter((0..states.len()).map(|at| labelled(&strategy, labels(at))));
    let site = |(state, labels)| {
        let (stage, standing, wave) = match state {
            'C' => (Stage::Succeeded, Standing::Up, Some(0)),
            'X' => (Stage::Failed(String::new()), Standing::Broken, Some(0)),
            'L' => (Stage::Lost, Standing::Broken, Some(0)),
            'S' => (Stage::Soaking, Standing::Busy, Some(0)),
            'h' => (Stage::Succeeded, Standing::Up, None),
            'w' => (Stage::Working(String::new()), Standing::Busy, Some(1)),
            's' => (Stage::Soaking, Standing::Busy, Some(1)),
            'd' => (Stage::Succeeded, Standing::Up, Some(1)),
            'x' => (Stage::Failed(String::new()), Standing::Broken, Some(1)),
            'o' => (Stage::Outside, Standing::Busy, None),
            'a' => (Stage::Pending, Standing::Ailing, None),
            'b' | 'f' | '?' => (Stage::Pending, Standing::Broken, None),
            _ => (Stage::Pending, Standing::Up, None),
        };
        let (is_reachable, is_window_closed) = (!matches!(state, '?' | 'L'), state == 'z');
        Site {
            stage,
            standing,
            wave,
            is_reachable,
            is_window_closed,
            has_failed: state == 'f',
            ..pending(labels)
        }
    };
    let sites: Vec<_> = states.chars().zip(&labels).map(site).collect();
    let terms = Terms {
        strategy: &strategy,
        budgets: &strategy.budgets,
        reached,
        approved: None,
        is_halted: false,
        is_stopped: false,
    };
    let plan = plan(&terms, &sites);
    let starts = plan.starts.iter().map(|(at, wave)| format!("{}{wave}", name(*at))).collect();
    (
        starts,
        plan.gate,
        plan.waits.iter().map(|(at, why)| format!("{}: {why}", name(*at))).collect(),
    )
}

#[test]
fn each_rule_chooses_its_sites() {
    use Gate::*;
    let pairs = || json!({"budgets": [{"label": "pair"}]});
    let named = |name: &str| json!({"selector": {"matchLabels": {"name": name}}});
    for (strategy, reached, states, starts, gate) in [
        (json!({}), 0, "....", "a0", Working),
        (json!({}), 0, "S...", "", Working),
        (json!({}), 0, "C...", "b1c1d1", Working),
        (json!({}), 0, "X...", "", Failure),
        (json!({"tolerate": 3}), 0, "X...", "", Failure),
        (json!({"canaries": {"count": 0}}), 0, "..", "a1b1", Working),
        // A canary is reachable, open and well, unless it is the one that needs the fix.
        (json!({}), 0, "?zb.", "d0", Working),
        (json!({}), 0, "..f.", "c0", Working),
        (json!({}), 0, "L...", "", NoCanary),
        (json!({}), 0, "Lh..", "", NoCanary),
        (json!({"canaries": named("b")}), 0, ".?..", "", NoCanary),
        (json!({"canaries": {"count": 2}}), 0, "LC..", "c1d1", Working),
        (json!({"waves": [{"percent": 34}]}), 0, "C.....", "b1c1d1", Working),
        (json!({"waves": [named("d")]}), 1, "C...", "d1", Working),
        (json!({"waves": [named("d")]}), 1, "C..z", "", Working),
        (json!({"waves": [named("d")]}), 1, "C..?", "b2c2", Working),
        (json!({"waves": [{"count": 1}]}), 1, "Cs..", "", Working),
        (json!({"waves": [{"count": 1}, {"approval": true}]}), 1, "Cd..", "", Approval(2)),
        (json!({"maxInProgress": 2}), 1, "Cws...", "d1", Working),
        (json!({}), 1, "Cx..", "", Failure),
        (json!({"tolerate": 1}), 1, "Cx..", "c1d1", Working),
        (json!({"toleratePercent": 49}), 1, "Cxx.", "", Failure),
        (json!({}), 1, "Cd?d", "", End),
        (pairs(), 1, "C.....", "b1c1e1", Working),
        (pairs(), 1, "Cds.o.", "", Working),
        (pairs(), 1, "Cd?...", "e1", Working),
        (pairs(), 1, "Cd?.", "", End),
        // One that is down already is mended, but not beside a partner that is worse off.
        (pairs(), 1, "Cdb.aa?b", "c1e1h1", Working),
        (pairs(), 1, "Cd?awb", "", Working),
    ] {
        let (found, found_gate, _) = plan_of(strategy.clone(), reached, states);
        assert_eq!((found.as_str(), found_gate), (starts, gate), "{strategy} {states}");
    }
    let waits = plan_of(pairs(), 1, "Cz?.").2;
    assert_eq!(
        waits,
        ["b: its maintenance window is closed", "d: its budget (pair=1) is used up by c"]
    );
}

/// One site's lot: its standing, when it is out of reach, its window's phase, and its slowness.
type Lot = (u8, u8, u8, u8);

/// Runs a rollout to its end, and checks every step by a count of its own.
fn simulate(lots: &[Lot], strategy: &Strategy) -> Result<(), TestCaseError> {
    let label = |key: &str, value: usize| (key.to_owned(), value.to_string());
    let labels = |at| {
        [label("name", at), label("pair", at / 2), label("ring", at / 7), label("zone", at % 3)]
            .into()
    };
    let labels = Vec::from_iter((0..lots.len()).map(|at| labelled(strategy, labels(at))));
    let mut sites: Vec<_> = labels.iter().map(pending).collect();
    let mut terms = Terms {
        strategy,
        budgets: &strategy.budgets,
        reached: 0,
        approved: None,
        is_halted: false,
        is_stopped: false,
    };
    let mut ends = vec![0; lots.len()];
    let down = |sites: &[Site], budget: &Budget, floor: Standing| {
        let mut counts = HashMap::<String, u32>::new();
        for site in sites.iter().filter(|site| site.standing >= floor) {
            *counts.entry(value(site.labels, &budget.label).into()).or_default() += 1;
        }
        counts
    };
    for tick in 0..100_000 {
        for ((site, (health, away, window, _)), end) in sites.iter_mut().zip(lots).zip(&ends) {
            site.is_window_closed = *window < 4 && tick % 4 != usize::from(*window);
            match site.stage {
                // A few are away for good, and a few only at first.
                Stage::Pending => site.is_reachable = *away > 1 || (*away == 1 && tick > 5),
                Stage::Working(_) if tick >= *end => site.stage = Stage::Soaking,
                Stage::Soaking => site.stage = Stage::Succeeded,
                _ => {}
            }
            site.standing = match (&site.stage, health) {
                (Stage::Working(_) | Stage::Soaking, _) => Standing::Busy,
                _ if !site.is_reachable => Standing::Broken,
                (Stage::Pending, 0) => Standing::Broken,
                (_, 1) => Standing::Ailing,
                _ => Standing::Up,
            };
        }
        let (plan, before) = (plan(&terms, &sites), sites.clone());
        prop_assert!(plan.wave >= terms.reached);
        terms.reached = plan.wave;
        let is_proven =
            sites.iter().any(|site| site.stage == Stage::Succeeded && site.wave == Some(0));
        for &(at, wave) in &plan.starts {
            let site = &mut sites[at];
            prop_assert!(
                site.stage == Stage::Pending && site.is_reachable && !site.is_window_closed
            );
            prop_assert!(wave == 0 || is_proven);
            prop_assert!(!strategy.all_waves()[wave].approval || terms.approved >= Some(wave));
            (site.stage, site.standing, site.wave) =
                (Stage::Working(String::new()), Standing::Busy, Some(wave));
            ends[at] = tick + 1 + usize::from(lots[at].3);
        }
        let working = sites.iter().filter(|site| matches!(site.stage, Stage::Working(_))).count();
        prop_assert!(working as u32 <= strategy.max_in_progress.unwrap());
        for budget in terms.budgets {
            let most = budget.max_down.unwrap();
            prop_assert!(down(&sites, budget, Standing::Busy).values().all(|count| *count <= most));
            let [old, new] = [&before, &sites].map(|sites| down(sites, budget, Standing::Ailing));
            // Where too many were down already, no more are.
            prop_assert!(
                new.iter().all(|(group, count)| *count <= most || old.get(group) == Some(count))
            );
        }
        match plan.gate {
            Gate::Approval(wave) => terms.approved = Some(wave),
            Gate::End | Gate::NoCanary if tick > 6 => {
                prop_assert!(
                    plan.gate == Gate::End || sites.iter().all(|site| site.wave.is_none())
                );
                let floors = [Standing::Ailing, Standing::Broken, Standing::Busy];
                let worse: Vec<_> = terms
                    .budgets
                    .iter()
                    .map(|own| floors.map(|floor| down(&sites, own, floor)))
                    .collect();
                for site in
                    sites.iter().filter(|site| site.is_reachable && site.stage != Stage::Succeeded)
                {
                    let is_held = terms.budgets.iter().zip(&worse).any(|(budget, worse)| {
                        worse[site.standing as usize].get(value(site.labels, &budget.label))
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
) -> impl proptest::strategy::Strategy<Value = (Vec<Lot>, Strategy)> {
    use proptest::strategy::Strategy as _;
    let wave = (0..4u8, 1..40u32, any::<bool>()).prop_map(|(kind, amount, approval)| match kind {
        0 => json!({"count": amount, "approval": approval}),
        1 => json!({"percent": amount, "approval": approval}),
        zone => json!({"selector": {"matchLabels": {"zone": (zone - 2).to_string()}}}),
    });
    let lots = prop::collection::vec((0..25u8, 0..25u8, 0..12u8, 0..3u8), sizes);
    (lots, prop::collection::vec(wave, 0..4), 1..4u32, 1..4u32, 1..30usize).prop_map(|(lots, waves, canaries, ring, limit)| {
        let budgets = json!([{"label": "pair", "maxDown": 1}, {"label": "ring", "maxDown": ring}]);
        let limit = limit * lots.len().div_ceil(50);
        let strategy = json!({"canaries": {"count": canaries}, "waves": waves, "budgets": budgets, "maxInProgress": limit});
        (lots, from_value(strategy).unwrap())
    })
}

proptest! {
    #[test]
    fn no_budget_or_window_is_broken_and_every_site_is_reached((lots, strategy) in fleet(1..=60)) {
        simulate(&lots, &strategy)?;
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2, max_shrink_iters: 0, ..ProptestConfig::default() })]

    #[test]
    fn the_same_holds_of_ten_thousand_sites((lots, strategy) in fleet(10_000..=10_000)) {
        simulate(&lots, &strategy)?;
    }
}
