//! Makes what runs agree with a configuration, and disturbs nothing that has not changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use farside_api::gnmic::rest::{Config, Section, SubscriptionConfig, TargetConfig};
use farside_api::{Result, permanent};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::config::{PluginConfig, decode, unsupported};
use crate::event::EventMeta;
use crate::outputs::{Queue, Queues};
use crate::state::StateStore;
use crate::targets::{Request, Target, TargetSubscription};
use crate::worker::Worker;
use crate::{input, outputs};

/// An output or an input that runs. `sender` is an output's queue, or tells an input of its queues.
struct Started<T> {
    plugin: PluginConfig,
    sender: T,
    worker: Worker,
}

#[derive(Default)]
struct Running {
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
    /// What was refused at the start, which each answer repeats.
    startup_errors: Vec<String>,
}

/// Those that are named, or with no name, all.
fn select_queues(queues: &BTreeMap<String, Arc<Queue>>, names: &[String]) -> Queues {
    match names {
        [] => queues.values().cloned().collect(),
        names => names.iter().filter_map(|name| queues.get(name).cloned()).collect(),
    }
}

impl Engine {
    pub fn new(startup_errors: Vec<String>) -> Self {
        Self { startup_errors, ..Self::default() }
    }

    /// Gives why each entry that it left out was so. After an error nothing has changed.
    pub async fn apply(&self, config: Config) -> Result<Vec<String>> {
        let has_targets = !config.targets.is_empty() || !config.tunnel_target_matches.is_empty();
        if has_targets && config.subscriptions.is_empty() {
            return Err(permanent!("targets need a subscription"));
        }
        if config.outputs.is_empty() && !config.inputs.is_empty() {
            return Err(permanent!("inputs need an output"));
        }
        let running = &mut *self.running.lock().await;
        let mut rejected = self.startup_errors.clone();
        for name in config.tunnel_target_matches.keys() {
            let cause = unsupported("dial-in tunnels");
            rejected.push(format!("tunnel-target-matches {name}: {cause}"));
        }

        // A new queue fills while the output that it replaces lets go of its port.
        let mut queues = BTreeMap::new();
        let mut added = Vec::new();
        let mut removed = std::mem::take(&mut running.outputs);
        for (name, entry) in &config.outputs {
            let plugin = PluginConfig::new(entry, &config.processors);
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
        let event_metas = self.apply_targets(running, &config, &queues, &mut rejected).await;
        self.apply_inputs(running, &config, &queues, &mut rejected).await;
        let stop = |(name, Started { worker, .. }): (String, Started<Arc<Queue>>)| async move {
            worker.stop().await;
            self.store.handle(Section::Outputs, &name).clear();
        };
        join_all(removed.into_iter().map(stop)).await;
        for (name, plugin, sender, receiver) in added {
            let handle = self.store.handle(Section::Outputs, name);
            match outputs::start(plugin.clone(), receiver, handle).await {
                Ok(worker) => {
                    _ = running.outputs.insert(name.clone(), Started { plugin, sender, worker })
                }
                Err(cause) => rejected.push(format!("outputs {name}: {cause}")),
            }
        }
        let outputs = running.outputs.iter();
        let output_metrics =
            outputs.map(|(name, output)| (name.clone(), output.sender.metrics.clone())).collect();
        *self.snapshot.lock() = Arc::new(Snapshot { config, event_metas, output_metrics });
        rejected.iter().for_each(|cause| tracing::warn!(?cause, "refused"));
        Ok(rejected)
    }

    async fn apply_targets(
        &self,
        running: &mut Running,
        config: &Config,
        queues: &BTreeMap<String, Arc<Queue>>,
        rejected: &mut Vec<String>,
    ) -> Vec<Arc<EventMeta>> {
        let mut subscriptions = BTreeMap::new();
        for (name, entry) in &config.subscriptions {
            let parsed = decode::<SubscriptionConfig>(entry);
            match parsed.and_then(|parsed| Ok((Arc::new(Request::new(&parsed)?), parsed.outputs))) {
                Ok(parsed) => drop(subscriptions.insert(name, parsed)),
                Err(cause) => rejected.push(format!("subscriptions {name}: {cause}")),
            }
        }
        let mut removed = std::mem::take(&mut running.targets);
        let mut event_metas = Vec::new();
        for (name, entry) in &config.targets {
            let handle = self.store.handle(Section::Targets, name);
            let existing = removed.remove(name);
            let parsed = decode::<TargetConfig>(entry).and_then(|target| {
                let names: Vec<_> = match &target.subscriptions[..] {
                    [] => config.subscriptions.keys().collect(),
                    names => names.iter().collect(),
                };
                let mut desired = BTreeMap::new();
                for key in names {
                    let Some((request, outputs)) = subscriptions.get(key) else { continue };
                    let old = existing.as_ref().and_then(|existing| existing.meta(key));
                    let meta = match old {
                        Some(old) if old.tags == target.event_tags => old,
                        _ => Arc::new(EventMeta::new(name.clone(), key, target.event_tags.clone())),
                    };
                    event_metas.push(meta.clone());
                    let outputs = if outputs.is_empty() { &target.outputs } else { outputs };
                    let queues = select_queues(queues, outputs);
                    let request = request.clone();
                    desired.insert(key.clone(), TargetSubscription { request, meta, queues });
                }
                if desired.is_empty() {
                    return Err(permanent!("each of its subscriptions is missing, or was refused"));
                }
                Ok((target, desired))
            });
            match Target::update(existing, name, parsed, &handle).await {
                Ok(target) => drop(running.targets.insert(name.clone(), target)),
                Err(cause) => {
                    rejected.push(format!("targets {name}: {cause}"));
                    handle.report(Some(cause.to_string()));
                }
            }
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
        rejected: &mut Vec<String>,
    ) {
        let plugin = |entry| PluginConfig::new(entry, &config.processors);
        for (name, input) in std::mem::take(&mut running.inputs) {
            if config.inputs.get(&name).is_some_and(|entry| plugin(entry) == input.plugin) {
                running.inputs.insert(name, input);
            } else {
                input.worker.stop().await;
                self.store.handle(Section::Inputs, &name).clear();
            }
        }
        for (name, entry) in &config.inputs {
            let outputs: Vec<String> = decode(&entry["outputs"]).unwrap_or_default();
            let queues = select_queues(queues, &outputs);
            if let Some(input) = running.inputs.get(name) {
                input.sender.send_replace(queues);
                continue;
            }
            let (sender, receiver) = watch::channel(queues);
            let plugin = plugin(entry);
            let handle = self.store.handle(Section::Inputs, name);
            match input::start(plugin.clone(), receiver, handle).await {
                Ok(worker) => {
                    _ = running.inputs.insert(name.clone(), Started { plugin, sender, worker })
                }
                Err(cause) => rejected.push(format!("inputs {name}: {cause}")),
            }
        }
    }
}
