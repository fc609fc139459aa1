//! Makes what runs agree with a configuration, and disturbs nothing that has not changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use farside_api::gnmic::rest::{
    Config, Entries, PROCESSORS_KEY, Section, SubscriptionConfig, TargetConfig,
};
use futures::future::join_all;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::watch;

use crate::board::Board;
use crate::event::Origin;
use crate::outputs::{Queue, Queues};
use crate::settings::{decode, lacks};
use crate::targets::{Request, Target, Wish};
use crate::worker::Worker;
use crate::{input, outputs};

/// An output's or an input's entry, and those of its processors.
#[derive(Clone, PartialEq)]
pub(crate) struct Recipe {
    pub entry: Value,
    pub processors: Vec<(String, Option<Value>)>,
}

impl Recipe {
    fn new(entry: &Value, processors: &Entries) -> Self {
        let names =
            entry[PROCESSORS_KEY].as_array().into_iter().flatten().filter_map(Value::as_str);
        Self {
            entry: entry.clone(),
            processors: names.map(|name| (name.into(), processors.get(name).cloned())).collect(),
        }
    }
}

#[derive(Default)]
struct Running {
    targets: BTreeMap<String, Target>,
    outputs: BTreeMap<String, (Recipe, Arc<Queue>, Worker)>,
    inputs: BTreeMap<String, (Recipe, watch::Sender<Queues>, Worker)>,
}

/// What the API shows.
#[derive(Default)]
pub(crate) struct View {
    pub config: Config,
    pub origins: Vec<Arc<Origin>>,
    pub gauges: Vec<(String, Arc<outputs::Gauge>)>,
}

pub(crate) struct Engine {
    pub board: Arc<Board>,
    pub view: Mutex<Arc<View>>,
    running: tokio::sync::Mutex<Running>,
    /// What was refused at the start, which each answer repeats.
    standing: Vec<String>,
}

/// Those that are named, or with no name, all.
fn pick(queues: &BTreeMap<String, Arc<Queue>>, names: &[String]) -> Queues {
    match names {
        [] => queues.values().cloned().collect(),
        names => names.iter().filter_map(|name| queues.get(name).cloned()).collect(),
    }
}

impl Engine {
    pub fn new(standing: Vec<String>) -> Self {
        Self {
            board: Arc::default(),
            view: Mutex::default(),
            running: Default::default(),
            standing,
        }
    }

    /// Gives why each entry that it left out was so. After an error nothing has changed.
    pub async fn apply(&self, config: Config) -> Result<Vec<String>, String> {
        if config.subscriptions.is_empty()
            && !(config.targets.is_empty() && config.tunnel_target_matches.is_empty())
        {
            return Err("targets need a subscription".into());
        }
        if config.outputs.is_empty() && !config.inputs.is_empty() {
            return Err("inputs need an output".into());
        }
        let running = &mut *self.running.lock().await;
        let mut refused = self.standing.clone();
        refused.extend(
            config
                .tunnel_target_matches
                .keys()
                .map(|name| format!("tunnel-target-matches {name}: {}", lacks("dial-in tunnels"))),
        );

        // A new queue fills while the output that it replaces lets go of its port.
        let (mut queues, mut arriving) = (BTreeMap::new(), Vec::new());
        let mut leaving = std::mem::take(&mut running.outputs);
        for (name, entry) in &config.outputs {
            let recipe = Recipe::new(entry, &config.processors);
            let queue = if leaving.get(name).is_some_and(|(known, ..)| *known == recipe) {
                running.outputs.extend(leaving.remove_entry(name));
                running.outputs[name].1.clone()
            } else {
                let (queue, inbox) = Queue::new(entry);
                arriving.push((name, recipe, queue.clone(), inbox));
                queue
            };
            queues.insert(name.clone(), queue);
        }
        let origins = self.apply_targets(running, &config, &queues, &mut refused).await;
        self.apply_inputs(running, &config, &queues, &mut refused).await;
        let stop = |(name, (_, _, worker)): (String, (Recipe, Arc<Queue>, Worker))| async move {
            worker.stop().await;
            self.board.slot(Section::Outputs, &name).clear();
        };
        join_all(leaving.into_iter().map(stop)).await;
        for (name, recipe, queue, inbox) in arriving {
            match outputs::start(recipe.clone(), inbox, self.board.slot(Section::Outputs, name))
                .await
            {
                Ok(worker) => drop(running.outputs.insert(name.clone(), (recipe, queue, worker))),
                Err(why) => refused.push(format!("outputs {name}: {why}")),
            }
        }
        let gauges = running
            .outputs
            .iter()
            .map(|(name, (_, queue, _))| (name.clone(), queue.gauge.clone()))
            .collect();
        *self.view.lock() = Arc::new(View { config, origins, gauges });
        refused.iter().for_each(|why| tracing::warn!(?why, "refused"));
        Ok(refused)
    }

    async fn apply_targets(
        &self,
        running: &mut Running,
        config: &Config,
        queues: &BTreeMap<String, Arc<Queue>>,
        refused: &mut Vec<String>,
    ) -> Vec<Arc<Origin>> {
        let mut subscriptions = BTreeMap::new();
        for (name, entry) in &config.subscriptions {
            match decode::<SubscriptionConfig>(entry)
                .and_then(|own| Ok((Arc::new(Request::new(&own)?), own.outputs)))
            {
                Ok(read) => drop(subscriptions.insert(name, read)),
                Err(why) => refused.push(format!("subscriptions {name}: {why}")),
            }
        }
        let (mut leaving, mut origins) = (std::mem::take(&mut running.targets), Vec::new());
        for (name, entry) in &config.targets {
            let (slot, known) = (self.board.slot(Section::Targets, name), leaving.remove(name));
            let read = decode::<TargetConfig>(entry).and_then(|own| {
                let names: Vec<_> = if own.subscriptions.is_empty() {
                    config.subscriptions.keys().collect()
                } else {
                    own.subscriptions.iter().collect()
                };
                let wish = |wanted: &String| {
                    let (request, outputs) = subscriptions.get(wanted)?;
                    let fresh = || {
                        Arc::new(Origin {
                            source: name.clone(),
                            subscription: wanted.as_str().into(),
                            tags: own.event_tags.clone(),
                            ..Origin::default()
                        })
                    };
                    let origin = known
                        .as_ref()
                        .and_then(|known| known.origin(wanted))
                        .filter(|old| old.tags == own.event_tags)
                        .unwrap_or_else(fresh);
                    origins.push(origin.clone());
                    let queues =
                        pick(queues, if outputs.is_empty() { &own.outputs } else { outputs });
                    Some((wanted.clone(), Wish { request: request.clone(), origin, queues }))
                };
                let wishes: BTreeMap<_, _> = names.into_iter().filter_map(wish).collect();
                if wishes.is_empty() {
                    return Err("each of its subscriptions is missing, or was refused".into());
                }
                Ok((own, wishes))
            });
            match Target::update(known, name, read, &slot).await {
                Ok(target) => drop(running.targets.insert(name.clone(), target)),
                Err(why) => {
                    refused.push(format!("targets {name}: {why}"));
                    slot.report(Some(why));
                }
            }
        }
        join_all(leaving.into_values().map(Target::stop)).await;
        let before = self.view.lock().clone();
        for name in before.config.targets.keys().filter(|name| !config.targets.contains_key(*name))
        {
            self.board.slot(Section::Targets, name).clear();
        }
        origins
    }

    async fn apply_inputs(
        &self,
        running: &mut Running,
        config: &Config,
        queues: &BTreeMap<String, Arc<Queue>>,
        refused: &mut Vec<String>,
    ) {
        let recipe = |entry| Recipe::new(entry, &config.processors);
        for (name, input) in std::mem::take(&mut running.inputs) {
            if config.inputs.get(&name).is_some_and(|entry| recipe(entry) == input.0) {
                running.inputs.insert(name, input);
            } else {
                input.2.stop().await;
                self.board.slot(Section::Inputs, &name).clear();
            }
        }
        for (name, entry) in &config.inputs {
            let queues =
                pick(queues, &decode::<Vec<String>>(&entry["outputs"]).unwrap_or_default());
            if let Some((_, sender, _)) = running.inputs.get(name) {
                sender.send_replace(queues);
                continue;
            }
            let (sender, receiver) = watch::channel(queues);
            match input::start(recipe(entry), receiver, self.board.slot(Section::Inputs, name))
                .await
            {
                Ok(worker) => {
                    drop(running.inputs.insert(name.clone(), (recipe(entry), sender, worker)))
                }
                Err(why) => refused.push(format!("inputs {name}: {why}")),
            }
        }
    }
}
