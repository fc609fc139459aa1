//! From a seed to the work and its faults.

use std::time::Duration;

use farside_sandbox::Link;
use farside_testkit::SeededRng;

/// Its faults need no shared store, and it changes no site's Release.
pub const SHORT: u64 = 0;
const FAULTS_IN_A_RUN: u64 = 3;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Work {
    Install,
    Upgrade,
    Release,
}

/// Each names a site by its index, or a replica by its number. Times are in seconds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    KillHub { number: u16, down_for: u64 },
    KillAgent(usize),
    KillNode(usize),
    CompactAndRestartApiServer,
    Impair(usize, Link, u64),
    FillDisk(usize, u64),
    CorruptBlobs,
}

#[derive(Debug, PartialEq)]
pub struct Schedule {
    pub work: Work,
    /// Each follows the end of the last, after a pause.
    pub faults: Vec<(Duration, Fault)>,
}

impl Schedule {
    pub fn of(seed: u64, sites: u64, hubs: u64) -> Self {
        let mut rng = SeededRng(seed);
        let mut below = |bound: u64| rng.below(bound as usize) as u64;
        let fault = |lock: u64| {
            let site = below(sites) as usize;
            let seconds = 2 + below(6);
            // The first, which surely lands in the work, goes through every kind for each kind of work.
            let fault = match if lock == 0 { seed / 3 + seed % 3 * 3 } else { below(9) } % 9 {
                0 => {
                    // One in three stays down until the other has taken the Lease.
                    let is_long = hubs > 1 && below(3) == 0;
                    Fault::KillHub {
                        number: 1 + below(hubs) as u16,
                        down_for: if is_long { 35 } else { 0 },
                    }
                }
                1 => Fault::KillAgent(site),
                2 => Fault::KillNode(site),
                3 => Fault::CompactAndRestartApiServer,
                4 => Fault::Impair(site, Link::Off, seconds),
                5 => Fault::Impair(site, Link::Slow, seconds),
                6 => Fault::Impair(site, Link::HalfClosed, seconds),
                7 => Fault::CorruptBlobs,
                _ => Fault::FillDisk(site, seconds),
            };
            (Duration::from_millis(below(2500)), fault)
        };
        let work = [Work::Install, Work::Upgrade, Work::Release][(seed % 3) as usize];
        Self { work, faults: (0..FAULTS_IN_A_RUN).map(fault).collect() }
    }
}

#[test]
fn twenty_seeds_have_every_fault_and_are_always_the_same() {
    let all = || Vec::from_iter((1..=20).map(|seed| Schedule::of(seed, 2, 2)));
    assert_eq!(all(), all());
    let text = format!("{:?}", all());
    let faults = [
        "down_for: 0",
        "down_for: 35",
        "Agent",
        "Node",
        "Compact",
        "Off",
        "Slow",
        "Half",
        "Disk",
        "Corrupt",
    ];
    crate::apps::assert_contains(&text, &faults);
}
