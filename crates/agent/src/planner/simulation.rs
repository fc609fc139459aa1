//! Drives the planner through seeded schedules of power cuts, lost and torn writes, partitions,
//! lost answers and stale facts. A node's look at its site takes many ticks, as does acting on it.

use std::collections::BTreeMap;

use super::*;

const STAGES: [Stage; 5] =
    [Stage::OperatingSystem, Stage::Etcd, Stage::Kubelet, Stage::Kubernetes, Stage::Workloads];
const STORMY_TICKS: u64 = 4000;
const ALL_TICKS: u64 = 200_000;
const DEADLINE: u64 = 900;

/// SplitMix64.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % bound
    }
}

fn goal(number: u32, attempt: u32) -> Goal {
    let build = |version: String| Build { version, folder: number.to_string() };
    Goal {
        release: number.to_string(),
        attempt,
        os: Some(number.to_string()),
        os_driver: None,
        etcd: build("3.5.0".into()),
        runtime: build("1.7.0".into()),
        kubernetes: build(format!("1.{}.{number}", if number == 1 { 33 } else { 34 })),
    }
}

#[derive(Clone)]
struct Machine {
    ledger: Ledger,
    /// The OS that boots by default, the one in the other slot, and whether the next boot tries that.
    slots: (String, Option<String>, bool),
    goal: Goal,
    // A power cut loses these.
    own: Own,
    stage: usize,
    stored_at: u64,
    /// What it has seen so far of its site, and how many nodes it has asked.
    look: Option<(Result<Site, &'static str>, usize)>,
    off_until: u64,
    starting_until: u64,
    cut_off_until: u64,
    /// The upgrade, and no accident, is why it is down.
    is_disturbed: bool,
    is_cordoned: bool,
    pods: String,
    looked_at: u64,
    fell_at: u64,
}

struct World {
    dice: Dice,
    now: u64,
    machines: Vec<Machine>,
    lock: Option<usize>,
    has_lock: bool,
    /// What Release 2 breaks, if anything.
    broken: Option<Kind>,
    orders: Goal,
}

impl World {
    fn new(seed: u64, has_lock: bool) -> Self {
        let (mut dice, old) = (Dice(seed), goal(1, 0));
        let (controls, workers) = [(3, 0), (3, 2), (1, 2), (1, 0)][dice.below(4) as usize];
        let machine = |at| Machine {
            ledger: Ledger {
                running: old.running(),
                finished: vec![old.release.clone()],
                ..Ledger::default()
            },
            slots: ("1".into(), None, false),
            goal: old.clone(),
            own: Own { is_control: at < controls, os: "1".into(), ..Own::default() },
            stage: STAGES.len(),
            stored_at: 0,
            look: None,
            off_until: 0,
            starting_until: 0,
            cut_off_until: 0,
            is_disturbed: false,
            is_cordoned: false,
            pods: "1".into(),
            looked_at: 0,
            fell_at: 0,
        };
        let kinds = [Kind::Os, Kind::Etcd, Kind::ControlPlane, Kind::Kubelet];
        let broken = kinds.get(dice.below(12) as usize).copied();
        Self {
            dice,
            now: 0,
            machines: (0..controls + workers).map(machine).collect(),
            lock: None,
            has_lock,
            broken,
            orders: goal(2, 0),
        }
    }

    fn is_stormy(&self) -> bool {
        self.now < STORMY_TICKS
    }

    fn strikes(&mut self, one_in: u64) -> bool {
        self.is_stormy() && self.dice.below(one_in) == 0
    }

    fn runs(&self, at: usize) -> bool {
        let Machine { ledger: Ledger { running, .. }, own, starting_until, .. } =
            &self.machines[at];
        let part = match self.broken {
            Some(Kind::Os) => &own.os,
            Some(Kind::Etcd) => &running.etcd.folder,
            Some(Kind::ControlPlane) => &running.control_plane.folder,
            Some(_) => &running.kubelet.folder,
            None => "",
        };
        self.now >= *starting_until && part != "2"
    }

    fn is_linked(&self, at: usize) -> bool {
        self.now >= self.machines[at].cut_off_until.max(self.machines[at].off_until)
    }

    fn controls(&self) -> impl Iterator<Item = usize> + use<> {
        0..self.machines.iter().filter(|machine| machine.own.is_control).count()
    }

    fn has_quorum(&self) -> bool {
        2 * self.controls().filter(|at| self.runs(*at) && self.is_linked(*at)).count()
            > self.controls().count()
    }

    fn reaches_api(&self, at: usize) -> bool {
        self.is_linked(at) && self.has_quorum()
    }

    fn trouble(&self, at: usize) -> Option<String> {
        (!self.runs(at) || !(self.machines.len() == 1 || self.reaches_api(at)))
            .then(|| "it is not up".into())
    }

    fn answer(&self, at: usize) -> Answer {
        let Machine { ledger, own, goal, stage, .. } = &self.machines[at];
        Answer {
            versions: ledger.versions(own.is_control, own.os.clone()),
            trouble: self.trouble(at),
            release: goal.release.clone(),
            passed: STAGES[..*stage].into(),
            failed: ledger.failure_of(goal).map(|failure| failure.of.clone()),
            ..Answer::default()
        }
    }

    fn boot(&mut self, at: usize) {
        let (off, now, machine) = (20 + self.dice.below(100), self.now, &mut self.machines[at]);
        let tried = std::mem::take(&mut machine.slots.2).then(|| machine.slots.1.clone()).flatten();
        let os = tried.unwrap_or_else(|| machine.slots.0.clone());
        machine.own =
            Own { is_control: machine.own.is_control, boot: now.to_string(), os, ..Own::default() };
        (machine.off_until, machine.starting_until, machine.stored_at) =
            (now + off, now + off + 30, now + off);
        (machine.look, machine.stage) =
            (None, if machine.stage == STAGES.len() { machine.stage } else { 0 });
    }

    fn cut_power(&mut self, at: usize) {
        self.machines[at].fell_at = self.now;
        self.boot(at);
    }

    /// Takes the node down on purpose. Whoever else is down must have fallen since it looked.
    fn disturb(&mut self, at: usize) -> Result<(), String> {
        let looked_at = self.machines[at].looked_at;
        let others = (0..self.machines.len()).filter(|other| *other != at);
        for other in others.filter(|other| !self.runs(*other)) {
            if self.machines[other].is_disturbed || self.machines[other].fell_at < looked_at {
                return Err(format!(
                    "{at} went down while {other} was down, which risks the quorum"
                ));
            }
        }
        self.machines[at].is_disturbed = true;
        Ok(())
    }

    fn perform(&mut self, at: usize, effect: Effect) -> Result<Result<(), String>, String> {
        use Effect::*;
        let needs_api = matches!(effect, Lock | Unlock | Drain | Uncordon | ReplacePods);
        if (needs_api && !self.reaches_api(at)) || self.strikes(15) {
            return Ok(Err("no answer".into()));
        }
        let is_torn = self.strikes(10);
        let machine = &mut self.machines[at];
        let wanted =
            machine.ledger.change.as_ref().map_or(&machine.goal, |change| &change.goal).clone();
        match effect {
            Lock => self.lock = self.lock.or(Some(at)),
            Unlock => drop(self.lock.take_if(|holder| *holder == at)),
            Drain | Uncordon => machine.is_cordoned = effect == Drain,
            Snapshot => {}
            ReplacePods => machine.pods = machine.goal.release.clone(),
            Stage if machine.own.os != machine.slots.0 => {
                return Err(format!("{at} wrote over the slot that it runs from"));
            }
            Stage if is_torn => {
                machine.slots.1 = Some("torn".into());
                self.cut_power(at);
                return Ok(Err("the power went".into()));
            }
            Stage => machine.slots.1 = wanted.os,
            Confirm => machine.slots.0 = machine.own.os.clone(),
            Reboot if machine.slots.1 != wanted.os => {
                return Err(format!("{at} booted a slot that was not staged whole"));
            }
            Reboot | FallBack => {
                machine.slots.2 = effect == Reboot;
                if let Some(change) = machine.ledger.change.as_ref().filter(|_| effect == FallBack)
                {
                    machine.slots.0 = change.os_before.clone();
                } else {
                    self.disturb(at)?;
                }
                self.boot(at);
            }
        }
        // It was done, and the answer was lost.
        Ok(if needs_api && self.strikes(15) { Err("no answer".into()) } else { Ok(()) })
    }

    /// The lock is read first, and then one node is asked in each turn. True once all have been.
    fn look(&mut self, at: usize) -> bool {
        let count = self.machines.len();
        let (mut site, asked) = self.machines[at].look.take().unwrap_or_else(|| {
            let (machine, devices) = (&self.machines[at], BTreeMap::new());
            let lock = match self.lock {
                _ if count == 1 || !self.has_lock => Lock::Needless,
                Some(holder) if holder == at => Lock::Ours,
                Some(holder) => Lock::Theirs(holder.to_string()),
                None => Lock::Free,
            };
            let has_old_pods = count > 1 && machine.pods != machine.goal.release;
            let site = Site {
                lock,
                is_cordoned: machine.is_cordoned,
                has_old_pods,
                devices,
                peers: Vec::new(),
            };
            let site = Some(site).filter(|_| count == 1 || self.reaches_api(at)).ok_or("no API");
            self.machines[at].looked_at = self.now;
            (site, 0)
        });
        if let Ok(site) = &mut site
            && asked < count
            && asked != at
        {
            let answer = (self.is_linked(at) && self.is_linked(asked)).then(|| self.answer(asked));
            site.peers.push(Peer {
                name: asked.to_string(),
                is_control: self.machines[asked].own.is_control,
                answer,
            });
        }
        self.machines[at].look = Some((site, asked + 1));
        asked >= count
    }

    fn turn(&mut self, at: usize) -> Result<(), String> {
        if self.machines[at].goal != self.orders && self.dice.below(20) == 0 {
            let machine = &mut self.machines[at];
            (machine.goal, machine.stage, machine.look, machine.stored_at) =
                (self.orders.clone(), 0, None, self.now);
            machine.own.note_stored(&Ledger::default());
        }
        if self.machines[at].stage == STAGES.len() || !self.look(at) {
            return Ok(());
        }
        let (trouble, machine) = (self.trouble(at), &mut self.machines[at]);
        (machine.own.trouble, machine.own.is_overdue) =
            (trouble, self.now - machine.stored_at > DEADLINE);
        let site = machine.look.take().map_or(Err("no look"), |(site, _)| site);
        let planner = Planner {
            ledger: &machine.ledger,
            goal: &machine.goal,
            own: &machine.own,
            site: site.as_ref().map_err(|why| *why),
        };
        match planner.next(Some(STAGES[machine.stage])) {
            Action::Pass => (machine.stage, machine.stored_at) = (machine.stage + 1, self.now),
            Action::Stop | Action::Wait(_) | Action::Queue(_) => {}
            Action::Do(effect) => {
                let (boot, outcome) = (machine.own.boot.clone(), self.perform(at, effect)?);
                if self.machines[at].own.boot == boot {
                    self.machines[at].own.note(effect, outcome);
                }
            }
            Action::Store(ledger) => {
                let (is_cut, is_lost) = (self.strikes(25), self.dice.below(2) == 0);
                // A torn file is never renamed into place, and a rename that is not synced may be lost.
                if !(is_cut && is_lost) {
                    let is_back = ledger
                        .change
                        .as_ref()
                        .is_some_and(|change| matches!(change.phase, Phase::Reverting { .. }));
                    let restarts = ledger.running != self.machines[at].ledger.running;
                    if restarts && !is_back {
                        self.disturb(at)?;
                    }
                    let machine = &mut self.machines[at];
                    machine.starting_until =
                        machine.starting_until.max(if restarts { self.now + 40 } else { 0 });
                    machine.own.note_stored(&ledger);
                    (machine.ledger, machine.stored_at) = (*ledger, self.now);
                }
                if is_cut {
                    self.cut_power(at);
                }
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<(), String> {
        let is_changing = |machine: &&Machine| {
            machine.ledger.change.as_ref().is_some_and(|change| change.phase != Phase::Begun)
        };
        if self.machines.iter().filter(is_changing).count() > 1 {
            return Err("two nodes act as the holder of the lock".into());
        }
        let minors = |build: fn(&Running) -> &Build, at: usize| {
            minor(&build(&self.machines[at].ledger.running).version)
        };
        let oldest_api =
            self.controls().map(|at| minors(|running| &running.control_plane, at)).min().flatten();
        match (0..self.machines.len())
            .find(|at| minors(|running| &running.kubelet, *at) > oldest_api)
        {
            Some(at) => Err(format!("the kubelet of {at} is newer than an API server")),
            None => Ok(()),
        }
    }

    fn run(mut self) -> Result<(), String> {
        let count = self.machines.len();
        while self.now < ALL_TICKS {
            self.now += 1;
            let at = self.dice.below(count as u64) as usize;
            if self.strikes(600) {
                self.cut_power(at);
            } else if self.strikes(600) && count > 1 {
                self.machines[at].cut_off_until = self.now + self.dice.below(400);
            } else if self.now >= self.machines[at].off_until {
                self.machines[at].is_disturbed &= !self.runs(at);
                self.turn(at)?;
                self.check()?;
            }
            let is_tidy = self.lock.is_none()
                && self.machines.iter().all(|m| m.ledger.change.is_none() && !m.is_cordoned);
            if self.machines.iter().all(|m| m.goal == self.orders && m.stage == STAGES.len()) {
                let is_there = |m: &Machine| {
                    let expected = self.orders.running();
                    Some(&m.slots.0) == self.orders.os.as_ref()
                        && m.ledger.running.kubelet == expected.kubelet
                        && (!m.own.is_control || m.ledger.running == expected)
                };
                return (is_tidy && self.machines.iter().all(is_there))
                    .then_some(())
                    .ok_or("it finished short of its Release".into());
            }
            // Someone sees a failure, once the site has come to rest, and tries again or sends a fix.
            if is_tidy
                && (0..count).all(|at| self.runs(at))
                && self.machines.iter().any(|m| m.ledger.failure_of(&self.orders).is_some())
            {
                self.orders =
                    goal(if self.broken.is_some() { 3 } else { 2 }, self.orders.attempt + 1);
            }
        }
        Err("it never ended".into())
    }
}

fn run(seeds: std::ops::Range<u64>) {
    for seed in seeds {
        assert_eq!(World::new(seed, true).run(), Ok(()), "seed {seed}");
    }
}

#[test]
fn some_schedules_end_safely() {
    run(0..200);
}

#[test]
#[ignore = "long; .ci/upgrades runs it"]
fn ten_thousand_schedules_end_safely() {
    run(0..10_000);
}

#[test]
fn without_the_lock_two_nodes_go_down_together() {
    let faults: Vec<_> = (0..40).filter_map(|seed| World::new(seed, false).run().err()).collect();
    assert!(
        faults.len() >= 10
            && faults.iter().all(|fault| fault.contains("lock") || fault.contains("quorum")),
        "{faults:?}"
    );
}

#[test]
fn neither_of_two_control_nodes_goes_down() {
    let mut world = (0..)
        .map(|seed| World::new(seed, true))
        .find(|world| world.controls().count() == 3)
        .unwrap();
    world.machines.truncate(2);
    let (Machine { ledger, own, .. }, answer) = (&world.machines[0], Some(world.answer(1)));
    let peers = vec![Peer { name: "1".into(), is_control: true, answer }];
    let site = Site {
        lock: Lock::Free,
        is_cordoned: false,
        has_old_pods: false,
        devices: BTreeMap::new(),
        peers,
    };
    let next =
        Planner { ledger, goal: &world.orders, own, site: Ok(&site) }.next(Some(Stage::Etcd));
    assert!(matches!(&next, Action::Wait(why) if why.contains("quorum")), "{next:?}");
}

#[test]
fn a_change_waits_for_the_nodes_devices() {
    let (goal, had) = (goal(2, 0), BTreeMap::from([("example.com/vf".to_owned(), 8)]));
    let phase = Phase::Applied { boots: 0, left_from: None };
    let change = Change {
        kind: Kind::Kubelet,
        goal: goal.clone(),
        before: Running::default(),
        os_before: String::new(),
        devices: had.clone(),
        phase,
    };
    let ledger = Ledger { change: Some(change), ..Ledger::default() };
    let next = |devices| {
        let site = Site {
            lock: Lock::Ours,
            is_cordoned: true,
            has_old_pods: false,
            devices,
            peers: Vec::new(),
        };
        Planner { ledger: &ledger, goal: &goal, own: &Own::default(), site: Ok(&site) }.next(None)
    };
    assert_eq!(next(BTreeMap::new()), Action::Wait("it has 0 of its 8 example.com/vf".into()));
    assert_eq!(next(had), Action::Store(Ledger::default().into()));
}

#[test]
fn a_new_configuration_is_a_change_under_the_lock_with_a_way_back() {
    let goal = goal(2, 0);
    let mut ledger = Ledger { running: goal.running(), ..Ledger::default() };
    let mut own = Own {
        is_control: true,
        outdated: [Kind::Etcd].into(),
        done: [Effect::Snapshot].into(),
        ..Own::default()
    };
    let next = |ledger: &Ledger, own: &Own, lock, trouble: Option<&str>| {
        let answer = Answer { trouble: trouble.map(String::from), ..Answer::default() };
        let peers = vec![Peer { name: "peer".into(), is_control: true, answer: Some(answer) }; 2];
        let site =
            Site { lock, is_cordoned: false, has_old_pods: false, devices: BTreeMap::new(), peers };
        Planner { ledger, goal: &goal, own, site: Ok(&site) }.next(Some(Stage::Etcd))
    };
    assert_eq!(
        next(&ledger, &Own { outdated: [Kind::Runtime].into(), ..own.clone() }, Lock::Free, None),
        Action::Pass
    );
    assert!(matches!(next(&ledger, &own, Lock::Theirs("peer".into()), None), Action::Queue(_)));
    assert!(matches!(next(&ledger, &own, Lock::Free, Some("down")), Action::Wait(_)));
    assert_eq!(next(&ledger, &own, Lock::Free, None), Action::Do(Effect::Lock));

    (own.trouble, own.is_overdue) = (Some("its etcd is not running".into()), true);
    let mut phases = Vec::new();
    while let Action::Store(stored) = next(&ledger, &own, Lock::Ours, None) {
        ledger = *stored;
        phases.extend(ledger.change.as_ref().map(|change| change.phase.clone()));
    }
    assert!(
        matches!(phases[..], [Phase::Begun, Phase::Applied { .. }, Phase::Reverting { .. }]),
        "{phases:?}"
    );
    assert!(ledger.is_reconfigured && ledger.failure_of(&goal).is_some());
}
