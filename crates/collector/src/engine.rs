//! Makes what runs agree with a configuration, and disturbs nothing that has not changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use farside_api::Result;
use farside_api::gnmic::rest::{Config, Entries, Section};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::check::{Findings, check_sections, select_subscriptions, target_matches};
use crate::config::{PluginConfig, decode};
use crate::event::{EventMeta, SUBSCRIPTION_TARGET};
use crate::file::{GNMI_SERVER, Settings};
use crate::lease::Renewals;
use crate::outputs::{Queue, Queues};
use crate::state::StateStore;
use crate::targets::{Subscription, Target, TargetSubscription};
use crate::tunnel::{Device, Devices, GNMI_TYPE};
use crate::worker::Worker;
use crate::{inputs, outputs};

/// An output or an input that runs. `sender` is an output's queue, or tells an input of its queues.
struct Started<T> {
    plugin: PluginConfig,
    sender: T,
    worker: Worker,
}

/// Where a configuration came from.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Origin {
    File,
    #[default]
    Api,
}

pub(crate) struct RunningCounts {
    /// Targets and inputs.
    pub sources: usize,
    pub outputs: usize,
}

#[derive(Default)]
struct Running {
    /// The last configuration that was given.
    given: Config,
    origin: Origin,
    is_stopping: bool,
    /// The loader's targets, which are added to it.
    loaded: Entries,
    targets: BTreeMap<String, Target>,
    outputs: BTreeMap<String, Started<Arc<Queue>>>,
    inputs: BTreeMap<String, Started<watch::Sender<Queues>>>,
}

/// What the API shows.
#[derive(Default)]
pub(crate) struct Snapshot {
    pub config: Config,
    pub event_metas: Vec<Arc<EventMeta>>,
    pub output_metrics: Vec<(String, Arc<outputs::OutputMetrics>)>,
}

#[derive(Default)]
pub(crate) struct Engine {
    pub store: Arc<StateStore>,
    pub snapshot: Mutex<Arc<Snapshot>>,
    running: tokio::sync::Mutex<Running>,
    settings: Settings,
    pub devices: Arc<Devices>,
    pub renewals: Renewals,
}

/// Those that are named, or with no name, all. The gNMI server gets everything.
fn select_queues(queues: &BTreeMap<String, Arc<Queue>>, names: &[String]) -> Queues {
    let is_selected =
        |name: &String| names.is_empty() || names.contains(name) || name == GNMI_SERVER;
    queues.iter().filter(|(name, _)| is_selected(name)).map(|(_, queue)| queue.clone()).collect()
}

impl Engine {
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    /// Gives why each entry that it left out was so. After an error nothing has changed.
    pub async fn apply(&self, config: Config, origin: Origin) -> Result<Vec<String>> {
        check_sections(&config)?;
        let running = &mut *self.running.lock().await;
        running.given = config;
        running.origin = origin;
        Ok(self.reconcile(running).await)
    }

    pub async fn set_loaded_targets(&self, targets: Entries) {
        let running = &mut *self.running.lock().await;
        if running.loaded != targets {
            running.loaded = targets;
            self.reconcile(running).await;
        }
    }

    /// Makes a target of each device that dials in, for as long as it is connected.
    pub async fn follow_devices(&self) -> std::convert::Infallible {
        loop {
            self.devices.changed.notified().await;
            self.reconcile(&mut *self.running.lock().await).await;
            // A reconcile goes over every target, and devices come by the thousand.
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
    }

    /// Whether it has targets that an operator could give to another pod.
    pub async fn has_assigned_targets(&self) -> bool {
        !self.running.lock().await.given.targets.is_empty()
    }

    pub async fn release_targets(&self) {
        let running = &mut *self.running.lock().await;
        running.given.targets.clear();
        self.reconcile(running).await;
    }

    pub async fn running_counts(&self) -> RunningCounts {
        let Running { targets, inputs, outputs, .. } = &*self.running.lock().await;
        RunningCounts { sources: targets.len() + inputs.len(), outputs: outputs.len() }
    }

    pub async fn stop(&self) {
        let running = &mut *self.running.lock().await;
        running.given = Config::default();
        running.loaded.clear();
        running.is_stopping = true;
        self.reconcile(running).await;
    }

    async fn reconcile(&self, running: &mut Running) -> Vec<String> {
        let mut config = running.given.clone();
        for (name, entry) in &running.loaded {
            config.targets.entry(name.clone()).or_insert_with(|| entry.clone());
        }
        let mut findings = Findings::for_references(&config);
        let devices = self.add_devices(&mut config, &mut findings);
        let gnmi_server = self.settings.gnmi_server.clone().filter(|_| !running.is_stopping);
        config.outputs.extend(gnmi_server.map(|entry| (GNMI_SERVER.into(), entry)));

        // A new queue fills while the output that it replaces lets go of its port.
        let mut queues = BTreeMap::new();
        let mut added = Vec::new();
        let mut removed = std::mem::take(&mut running.outputs);
        for (name, entry) in &config.outputs {
            let plugin = self.settings.plugin(name, entry, &config);
            let queue = if removed.get(name).is_some_and(|output| output.plugin == plugin) {
                running.outputs.extend(removed.remove_entry(name));
                running.outputs[name].sender.clone()
            } else {
                let (queue, receiver) = Queue::new(entry);
                added.push((name, plugin, queue.clone(), receiver));
                queue
            };
            queues.insert(name.clone(), queue);
        }
        let event_metas =
            self.apply_targets(running, &config, &devices, &queues, &mut findings).await;
        self.apply_inputs(running, &config, &queues, &mut findings).await;
        let stop = |(name, Started { worker, .. }): (String, Started<Arc<Queue>>)| async move {
            worker.stop().await;
            self.store.handle(Section::Outputs, &name).clear();
        };
        join_all(removed.into_iter().map(stop)).await;
        for (name, plugin, sender, receiver) in added {
            let handle = self.store.handle(Section::Outputs, name);
            let started = outputs::start(plugin.clone(), receiver, handle).await;
            let ignored = started.map(|(worker, ignored)| {
                running.outputs.insert(name.clone(), Started { plugin, sender, worker });
                ignored
            });
            findings.record(format!("outputs {name}"), ignored);
        }
        let outputs = running.outputs.iter();
        let output_metrics =
            outputs.map(|(name, output)| (name.clone(), output.sender.metrics.clone())).collect();
        *self.snapshot.lock() = Arc::new(Snapshot { config, event_metas, output_metrics });
        findings.log();
        findings.refusals
    }

    /// Adds the devices that match as targets, and gives them by name. None replaces a target.
    fn add_devices(
        &self,
        config: &mut Config,
        findings: &mut Findings,
    ) -> BTreeMap<String, Arc<Device>> {
        let matches = target_matches(config, &self.settings, findings);
        let mut added = BTreeMap::new();
        let connected = self.devices.connected.lock().clone();
        // Of the types that a device registers, gNMI's is tried first.
        let (gnmi, others): (Vec<_>, Vec<_>) =
            connected.into_iter().partition(|((_, type_), _)| type_ == GNMI_TYPE);
        for ((id, type_), device) in gnmi.into_iter().chain(others) {
            if !config.targets.contains_key(&id)
                && let Some(entry) = matches.iter().find_map(|rule| rule.target(&id, &type_))
            {
                config.targets.insert(id.clone(), entry);
                added.insert(id, device);
            }
        }
        added
    }

    async fn apply_targets(
        &self,
        running: &mut Running,
        config: &Config,
        devices: &BTreeMap<String, Arc<Device>>,
        queues: &BTreeMap<String, Arc<Queue>>,
        findings: &mut Findings,
    ) -> Vec<Arc<EventMeta>> {
        let mut subscriptions = BTreeMap::new();
        for (name, entry) in &config.subscriptions {
            let ignored = Subscription::read(entry).map(|(subscription, keys)| {
                subscriptions.insert(name, subscription);
                keys.finish()
            });
            findings.record(format!("subscriptions {name}"), ignored);
        }
        let mut removed = std::mem::take(&mut running.targets);
        let mut event_metas = Vec::new();
        for (name, entry) in &config.targets {
            let handle = self.store.handle(Section::Targets, name);
            let existing = removed.remove(name);
            let mut ignored = Vec::new();
            let parsed = self.settings.defaults.read(name, entry).and_then(|(target, keys)| {
                ignored = keys.finish();
                let mut desired = BTreeMap::new();
                for (key, subscription) in select_subscriptions(&target, &subscriptions)? {
                    let mut tags = target.event_tags.clone();
                    // `gnmic subscribe` adds this tag, and `gnmic collector` does not.
                    if running.origin == Origin::File && !subscription.target().is_empty() {
                        tags.entry(SUBSCRIPTION_TARGET.into())
                            .or_insert(subscription.target().into());
                    }
                    let meta = match existing.as_ref().and_then(|existing| existing.meta(key)) {
                        Some(old) if old.tags == tags && old.source == target.name => old,
                        _ => Arc::new(EventMeta::new(target.name.clone(), key, tags)),
                    };
                    event_metas.push(meta.clone());
                    let outputs = &subscription.outputs;
                    let outputs = if outputs.is_empty() { &target.outputs } else { outputs };
                    let queues = select_queues(queues, outputs);
                    let request = subscription.request(&target.name);
                    desired.insert(key.clone(), TargetSubscription { request, meta, queues });
                }
                Ok((target, desired))
            });
            let updated =
                Target::update(existing, parsed, devices.get(name).cloned(), &handle).await;
            let updated = updated.inspect_err(|cause| handle.report(Some(cause.to_string())));
            let ignored = updated.map(|target| {
                running.targets.insert(name.clone(), target);
                ignored
            });
            findings.record(format!("targets {name}"), ignored);
        }
        join_all(removed.into_values().map(Target::stop)).await;
        let before = self.snapshot.lock().clone();
        for name in before.config.targets.keys().filter(|name| !config.targets.contains_key(*name))
        {
            self.store.handle(Section::Targets, name).clear();
        }
        event_metas
    }

    async fn apply_inputs(
        &self,
        running: &mut Running,
        config: &Config,
        queues: &BTreeMap<String, Arc<Queue>>,
        findings: &mut Findings,
    ) {
        let plugin = |name: &str, entry| self.settings.plugin(name, entry, config);
        for (name, input) in std::mem::take(&mut running.inputs) {
            if config.inputs.get(&name).is_some_and(|entry| plugin(&name, entry) == input.plugin) {
                running.inputs.insert(name, input);
            } else {
                input.worker.stop().await;
                self.store.handle(Section::Inputs, &name).clear();
            }
        }
        for (name, entry) in &config.inputs {
            let outputs: Vec<String> = decode(&entry["outputs"]).unwrap_or_default();
            let mut queues = queues.clone();
            // It takes no events, and must not pass for an output that works.
            queues.remove(GNMI_SERVER);
            let queues = select_queues(&queues, &outputs);
            if let Some(input) = running.inputs.get(name) {
                input.sender.send_replace(queues);
                continue;
            }
            let (sender, receiver) = watch::channel(queues);
            let plugin = plugin(name, entry);
            let handle = self.store.handle(Section::Inputs, name);
            let started = inputs::start(plugin.clone(), receiver, handle).await;
            let ignored = started.map(|(worker, ignored)| {
                running.inputs.insert(name.clone(), Started { plugin, sender, worker });
                ignored
            });
            findings.record(format!("inputs {name}"), ignored);
        }
    }
}
