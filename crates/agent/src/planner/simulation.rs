//! Drives the planner through seeded schedules of power cuts, lost and torn writes, partitions,
//! lost responses and stale observations. Observing a site takes many ticks, as does acting on it.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use super::*;

const STAGES: [Stage; 5] =
    [Stage::OperatingSystem, Stage::Etcd, Stage::Kubelet, Stage::Kubernetes, Stage::Workloads];
const FAULTY_TICKS: u64 = 4000;
const MAX_TICKS: u64 = 200_000;
const DEADLINE: u64 = 900;

/// SplitMix64.
struct SeededRng(u64);

impl SeededRng {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % bound
    }
}

fn desired(number: u32, attempt: u32) -> DesiredState {
    let part = |version: String| InstalledPart { version, folder: number.to_string() };
    DesiredState {
        release: number.to_string(),
        attempt,
        os: Some(number.to_string()),
        os_driver: None,
        etcd: part("3.5.0".into()),
        runtime: part("1.7.0".into()),
        kubernetes: part(format!("1.{}.{number}", if number == 1 { 33 } else { 34 })),
    }
}

fn booted(is_control: bool, boot: &str, os: String) -> ObservedNode {
    ObservedNode { is_control, boot: boot.into(), os, ..ObservedNode::default() }
}

#[derive(Clone, Default)]
struct OsSlots {
    default: String,
    other: Option<String>,
    /// The next boot tries the other slot.
    tries_other: bool,
}

#[derive(Clone, Default)]
struct Machine {
    state: UpgradeState,
    slots: OsSlots,
    desired: DesiredState,
    // A power cut loses these.
    local: ObservedNode,
    stage: usize,
    stored_at: u64,
    /// What it has seen so far of its site, and how many nodes it has asked.
    observation: Option<(Result<ObservedSite, &'static str>, usize)>,
    off_until: u64,
    starting_until: u64,
    partitioned_until: u64,
    /// The upgrade, and no accident, is why it is down.
    is_disrupted: bool,
    is_cordoned: bool,
    pods: String,
    observed_at: u64,
    crashed_at: u64,
}

struct World {
    rng: SeededRng,
    now: u64,
    machines: Vec<Machine>,
    lock: Option<usize>,
    has_lock: bool,
    /// What Release 2 breaks, if anything.
    broken: Option<ChangeKind>,
    desired: DesiredState,
}

impl World {
    fn new(seed: u64, has_lock: bool) -> Self {
        let mut rng = SeededRng(seed);
        let old = desired(1, 0);
        let finished = vec![old.release.clone()];
        let state = UpgradeState { running: old.running(), finished, ..UpgradeState::default() };
        let (controls, workers) = [(3, 0), (3, 2), (1, 2), (1, 0)][rng.below(4) as usize];
        let machine = |node| Machine {
            state: state.clone(),
            slots: OsSlots { default: "1".into(), ..OsSlots::default() },
            desired: old.clone(),
            local: booted(node < controls, "", "1".into()),
            stage: STAGES.len(),
            pods: "1".into(),
            ..Machine::default()
        };
        let kinds =
            [ChangeKind::Os, ChangeKind::Etcd, ChangeKind::ControlPlane, ChangeKind::Kubelet];
        let broken = kinds.get(rng.below(12) as usize).copied();
        let machines = (0..controls + workers).map(machine).collect();
        Self { rng, now: 0, machines, lock: None, has_lock, broken, desired: desired(2, 0) }
    }

    fn inject_fault(&mut self, one_in: u64) -> bool {
        self.now < FAULTY_TICKS && self.rng.below(one_in) == 0
    }

    fn is_running(&self, node: usize) -> bool {
        let Machine { state: UpgradeState { running, .. }, local, starting_until, .. } =
            &self.machines[node];
        let part = match self.broken {
            Some(ChangeKind::Os) => &local.os,
            Some(ChangeKind::Etcd) => &running.etcd.folder,
            Some(ChangeKind::ControlPlane) => &running.control_plane.folder,
            Some(_) => &running.kubelet.folder,
            None => "",
        };
        self.now >= *starting_until && part != "2"
    }

    fn is_connected(&self, node: usize) -> bool {
        self.now >= self.machines[node].partitioned_until.max(self.machines[node].off_until)
    }

    fn controls(&self) -> impl Iterator<Item = usize> + use<> {
        0..self.machines.iter().filter(|machine| machine.local.is_control).count()
    }

    fn has_quorum(&self) -> bool {
        let is_up = |node: &usize| self.is_running(*node) && self.is_connected(*node);
        2 * self.controls().filter(is_up).count() > self.controls().count()
    }

    fn reaches_api(&self, node: usize) -> bool {
        self.is_connected(node) && self.has_quorum()
    }

    fn health_error(&self, node: usize) -> Option<String> {
        (!self.is_running(node) || !(self.machines.len() == 1 || self.reaches_api(node)))
            .then(|| "it is not up".into())
    }

    fn peer_status(&self, node: usize) -> PeerStatus {
        let Machine { state, local, desired, stage, .. } = &self.machines[node];
        PeerStatus {
            versions: state.versions(local.is_control, local.os.clone()),
            health_error: self.health_error(node),
            release: desired.release.clone(),
            passed: STAGES[..*stage].into(),
            failed: state.failure_for(desired).map(|failure| failure.of.clone()),
            ..PeerStatus::default()
        }
    }

    fn boot(&mut self, node: usize) {
        let off = 20 + self.rng.below(100);
        let now = self.now;
        let machine = &mut self.machines[node];
        let slots = &mut machine.slots;
        let tried = slots.other.clone().filter(|_| slots.tries_other);
        let os = tried.unwrap_or_else(|| slots.default.clone());
        slots.tries_other = false;
        machine.local = booted(machine.local.is_control, &now.to_string(), os);
        (machine.off_until, machine.starting_until, machine.stored_at) =
            (now + off, now + off + 30, now + off);
        machine.observation = None;
        machine.stage = if machine.stage == STAGES.len() { machine.stage } else { 0 };
    }

    fn cut_power(&mut self, node: usize) {
        self.machines[node].crashed_at = self.now;
        self.boot(node);
    }

    /// Takes the node down on purpose. Any other that is down must have crashed since it was
    /// observed.
    fn disrupt(&mut self, node: usize) -> Result<()> {
        let observed_at = self.machines[node].observed_at;
        let others = (0..self.machines.len()).filter(|other| *other != node);
        for other in others.filter(|other| !self.is_running(*other)) {
            if self.machines[other].is_disrupted || self.machines[other].crashed_at < observed_at {
                bail!("{node} went down while {other} was down, which risks the quorum");
            }
        }
        self.machines[node].is_disrupted = true;
        Ok(())
    }

    /// Gives the effect's own error, if any. It fails only when an invariant is broken.
    fn perform(&mut self, node: usize, effect: Effect) -> Result<Option<String>> {
        use Effect::*;
        let needs_api = matches!(effect, Lock | Unlock | Drain | Uncordon | ReplacePods);
        if (needs_api && !self.reaches_api(node)) || self.inject_fault(15) {
            return Ok(Some("no answer".into()));
        }
        let is_torn = self.inject_fault(10);
        let machine = &mut self.machines[node];
        let change = machine.state.change.as_ref();
        let desired_os = change.map_or(&machine.desired, |change| &change.desired).os.clone();
        match effect {
            Lock => self.lock = self.lock.or(Some(node)),
            Unlock => drop(self.lock.take_if(|holder| *holder == node)),
            Drain | Uncordon => machine.is_cordoned = effect == Drain,
            Snapshot => {}
            ReplacePods => machine.pods = machine.desired.release.clone(),
            StageOs if machine.local.os != machine.slots.default => {
                bail!("{node} wrote over the slot that it runs from");
            }
            StageOs if is_torn => {
                machine.slots.other = Some("torn".into());
                self.cut_power(node);
                return Ok(Some("the power went".into()));
            }
            StageOs => machine.slots.other = desired_os,
            ConfirmOs => machine.slots.default = machine.local.os.clone(),
            Reboot if machine.slots.other != desired_os => {
                bail!("{node} booted a slot that was not staged whole");
            }
            Reboot | RollBackOs => {
                machine.slots.tries_other = effect == Reboot;
                if let Some(change) = change.filter(|_| effect == RollBackOs) {
                    machine.slots.default = change.os_before.clone();
                } else {
                    self.disrupt(node)?;
                }
                self.boot(node);
            }
        }
        // It was done, and the answer was lost.
        Ok((needs_api && self.inject_fault(15)).then(|| "no answer".into()))
    }

    /// The lock is read first, and then one node is asked in each turn. True once all have been.
    fn observe(&mut self, node: usize) -> bool {
        let count = self.machines.len();
        let (mut site, asked) = self.machines[node].observation.take().unwrap_or_else(|| {
            let machine = &self.machines[node];
            let lock = match self.lock {
                _ if count == 1 || !self.has_lock => LockState::NotNeeded,
                Some(holder) if holder == node => LockState::Ours,
                Some(holder) => LockState::Theirs(holder.to_string()),
                None => LockState::Free,
            };
            let has_old_pods = count > 1 && machine.pods != machine.desired.release;
            let is_cordoned_by_upgrade = machine.is_cordoned;
            let site = ObservedSite {
                lock,
                is_cordoned_by_upgrade,
                has_old_pods,
                ..ObservedSite::default()
            };
            let site = Some(site).filter(|_| count == 1 || self.reaches_api(node)).ok_or("no API");
            self.machines[node].observed_at = self.now;
            (site, 0)
        });
        if let Ok(site) = &mut site
            && asked < count
            && asked != node
        {
            let status = (self.is_connected(node) && self.is_connected(asked))
                .then(|| self.peer_status(asked));
            let is_control = self.machines[asked].local.is_control;
            site.peers.push(ObservedPeer { name: asked.to_string(), is_control, status });
        }
        self.machines[node].observation = Some((site, asked + 1));
        asked >= count
    }

    fn step(&mut self, node: usize) -> Result<()> {
        if self.machines[node].desired != self.desired && self.rng.below(20) == 0 {
            let machine = &mut self.machines[node];
            machine.desired = self.desired.clone();
            (machine.stage, machine.observation, machine.stored_at) = (0, None, self.now);
            machine.local.record_upgrade_state(&UpgradeState::default());
        }
        if self.machines[node].stage == STAGES.len() || !self.observe(node) {
            return Ok(());
        }
        let health_error = self.health_error(node);
        let machine = &mut self.machines[node];
        machine.local.health_error = health_error;
        machine.local.is_timed_out = self.now - machine.stored_at > DEADLINE;
        let site = machine.observation.take().map_or(Err("not observed"), |(site, _)| site);
        let planner = Planner {
            state: &machine.state,
            desired: &machine.desired,
            local: &machine.local,
            site: site.as_ref().map_err(|cause| *cause),
        };
        match planner.plan(Some(STAGES[machine.stage])) {
            Action::Done => (machine.stage, machine.stored_at) = (machine.stage + 1, self.now),
            Action::Stop | Action::Wait(_) | Action::Queue(_) => {}
            Action::Perform(effect) => {
                let boot = machine.local.boot.clone();
                let outcome = self.perform(node, effect)?;
                if self.machines[node].local.boot == boot {
                    self.machines[node].local.record_effect(effect, outcome);
                }
            }
            Action::Store(state) => {
                let is_cut = self.inject_fault(25);
                let is_lost = self.rng.below(2) == 0;
                // A torn file is never renamed into place, and a rename that is not synced may be lost.
                if !(is_cut && is_lost) {
                    let phase = state.change.as_ref().map(|change| &change.phase);
                    let is_reverting = matches!(phase, Some(Phase::Reverting { .. }));
                    let restarts = state.running != self.machines[node].state.running;
                    if restarts && !is_reverting {
                        self.disrupt(node)?;
                    }
                    let machine = &mut self.machines[node];
                    machine.starting_until =
                        machine.starting_until.max(if restarts { self.now + 40 } else { 0 });
                    machine.local.record_upgrade_state(&state);
                    (machine.state, machine.stored_at) = (*state, self.now);
                }
                if is_cut {
                    self.cut_power(node);
                }
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let changing = self.machines.iter().filter_map(|machine| machine.state.applied_change());
        ensure!(changing.count() <= 1, "two nodes act as the holder of the lock");
        let running = |node: usize| &self.machines[node].state.running;
        let apis = self.controls().map(|node| minor(&running(node).control_plane.version));
        let oldest_api = apis.min().flatten();
        for node in 0..self.machines.len() {
            let kubelet = minor(&running(node).kubelet.version);
            ensure!(kubelet <= oldest_api, "the kubelet of {node} is newer than an API server");
        }
        Ok(())
    }

    fn run(mut self) -> Result<()> {
        let count = self.machines.len();
        while self.now < MAX_TICKS {
            self.now += 1;
            let node = self.rng.below(count as u64) as usize;
            if self.inject_fault(600) {
                self.cut_power(node);
            } else if self.inject_fault(600) && count > 1 {
                self.machines[node].partitioned_until = self.now + self.rng.below(400);
            } else if self.now >= self.machines[node].off_until {
                self.machines[node].is_disrupted &= !self.is_running(node);
                self.step(node)?;
                self.check()?;
            }
            let machines = || self.machines.iter();
            let is_busy = |machine: &Machine| machine.state.change.is_some() || machine.is_cordoned;
            let is_idle = self.lock.is_none() && !machines().any(is_busy);
            let is_finished = |machine: &Machine| machine.stage == STAGES.len();
            if machines().all(|machine| machine.desired == self.desired && is_finished(machine)) {
                let is_upgraded = |machine: &Machine| {
                    let expected = self.desired.running();
                    Some(&machine.slots.default) == self.desired.os.as_ref()
                        && machine.state.running.kubelet == expected.kubelet
                        && (!machine.local.is_control || machine.state.running == expected)
                };
                let is_done = is_idle && machines().all(is_upgraded);
                ensure!(is_done, "it finished short of its Release");
                return Ok(());
            }
            // Once the site is idle, a user sees the failure, and retries or sends a fix.
            let has_failed = |machine: &Machine| machine.state.failure_for(&self.desired).is_some();
            if is_idle && machines().any(has_failed) && (0..count).all(|node| self.is_running(node))
            {
                let number = if self.broken.is_some() { 3 } else { 2 };
                self.desired = desired(number, self.desired.attempt + 1);
            }
        }
        bail!("it never ended")
    }
}

fn run(seeds: std::ops::Range<u64>) {
    for seed in seeds {
        World::new(seed, true).run().unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    }
}

#[test]
fn some_schedules_end_safely() {
    run(0..200);
}

mod long {
    #[test]
    #[ignore = "long; .ci/upgrades runs it"]
    fn ten_thousand_schedules_end_safely() {
        super::run(0..10_000);
    }
}

#[test]
fn without_the_lock_two_nodes_go_down_together() {
    let fault = |seed| Some(World::new(seed, false).run().err()?.to_string());
    let faults: Vec<_> = (0..40).filter_map(fault).collect();
    assert!(
        faults.len() >= 10
            && faults.iter().all(|fault| fault.contains("lock") || fault.contains("quorum")),
        "{faults:?}"
    );
}

#[test]
fn neither_of_two_control_nodes_goes_down() {
    let mut worlds = (0..).map(|seed| World::new(seed, true));
    let mut world = worlds.find(|world| world.controls().count() == 3).unwrap();
    world.machines.truncate(2);
    let Machine { state, local, .. } = &world.machines[0];
    let status = Some(world.peer_status(1));
    let peers = vec![ObservedPeer { name: "1".into(), is_control: true, status }];
    let site = ObservedSite { peers, ..ObservedSite::default() };
    let action =
        Planner { state, desired: &world.desired, local, site: Ok(&site) }.plan(Some(Stage::Etcd));
    assert!(matches!(&action, Action::Wait(cause) if cause.contains("quorum")), "{action:?}");
}

#[test]
fn a_change_waits_for_the_nodes_devices() {
    let desired = desired(2, 0);
    let had = BTreeMap::from([("example.com/vf".to_owned(), 8)]);
    let phase = Phase::Applied { boots: 0, left_from: None };
    let change = Change {
        kind: ChangeKind::Kubelet,
        desired: desired.clone(),
        before: RunningParts::default(),
        os_before: String::new(),
        devices: had.clone(),
        phase,
    };
    let state = UpgradeState { change: Some(change), ..UpgradeState::default() };
    let plan = |devices| {
        let lock = LockState::Ours;
        let site =
            ObservedSite { lock, is_cordoned_by_upgrade: true, devices, ..ObservedSite::default() };
        let local = &ObservedNode::default();
        Planner { state: &state, desired: &desired, local, site: Ok(&site) }.plan(None)
    };
    assert_eq!(plan(BTreeMap::new()), Action::Wait("it has 0 of its 8 example.com/vf".into()));
    assert_eq!(plan(had), Action::Store(UpgradeState::default().into()));
}

#[test]
fn a_new_configuration_is_a_change_under_the_lock_that_can_be_reverted() {
    let desired = desired(2, 0);
    let mut state = UpgradeState { running: desired.running(), ..UpgradeState::default() };
    let mut local = ObservedNode {
        is_control: true,
        outdated: [ChangeKind::Etcd].into(),
        done: [Effect::Snapshot].into(),
        ..ObservedNode::default()
    };
    let plan = |state: &UpgradeState, local: &ObservedNode, lock, health_error: Option<&str>| {
        let health_error = health_error.map(String::from);
        let status = Some(PeerStatus { health_error, ..PeerStatus::default() });
        let peers = vec![ObservedPeer { name: "peer".into(), is_control: true, status }; 2];
        let site = ObservedSite { lock, peers, ..ObservedSite::default() };
        Planner { state, desired: &desired, local, site: Ok(&site) }.plan(Some(Stage::Etcd))
    };
    let other_kind = ObservedNode { outdated: [ChangeKind::Runtime].into(), ..local.clone() };
    assert_eq!(plan(&state, &other_kind, LockState::Free, None), Action::Done);
    let theirs = LockState::Theirs("peer".into());
    assert!(matches!(plan(&state, &local, theirs, None), Action::Queue(_)));
    assert!(matches!(plan(&state, &local, LockState::Free, Some("down")), Action::Wait(_)));
    assert_eq!(plan(&state, &local, LockState::Free, None), Action::Perform(Effect::Lock));

    local.health_error = Some("its etcd is not running".into());
    local.is_timed_out = true;
    let mut phases = Vec::new();
    while let Action::Store(stored) = plan(&state, &local, LockState::Ours, None) {
        state = *stored;
        phases.extend(state.change.as_ref().map(|change| change.phase.clone()));
    }
    assert!(
        matches!(phases[..], [Phase::Begun, Phase::Applied { .. }, Phase::Reverting { .. }]),
        "{phases:?}"
    );
    assert!(state.is_reconfigured && state.failure_for(&desired).is_some());
}
