//! `farside telemetry status`.

use std::collections::BTreeMap;

use anyhow::Result;
use farside_api::gnmic::{self, TargetStatus};
use farside_api::{Object, READY, group_causes};
use serde::Serialize;
use serde_json::json;

use crate::connection::Connection;
use crate::output::{Output, table};

#[derive(clap::Args)]
pub struct Args {
    /// Those of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    output: Output,
}

/// A Cluster, a Pipeline or a TargetSource.
#[derive(Serialize)]
struct Summary {
    namespace: String,
    name: String,
    targets: i64,
    ready: bool,
    message: String,
}

#[derive(Default, Serialize)]
struct Pod {
    namespace: String,
    name: String,
    ready: Vec<String>,
    /// Why, by target.
    failing: BTreeMap<String, String>,
}

fn summary(object: &Object) -> Summary {
    let conditions = object.conditions();
    let ready = conditions.get(READY).filter(|own| own.describes(object.generation()));
    Summary {
        namespace: object.namespace().into(),
        name: object.name().into(),
        targets: object.integer("/status/targetsCount").unwrap_or_default(),
        ready: ready.is_some_and(|own| own.is_true()),
        message: ready.map_or("waiting for `farside operator`".into(), |own| own.message.clone()),
    }
}

fn pods(targets: &[Object]) -> Vec<Pod> {
    let mut all = BTreeMap::new();
    for target in targets {
        for state in
            target.status::<TargetStatus>().unwrap_or_default().cluster_states.into_values()
        {
            let pod = all.entry((target.namespace(), state.pod.clone())).or_insert_with(|| Pod {
                namespace: target.namespace().into(),
                name: state.pod.clone(),
                ..Pod::default()
            });
            if state.is_ready() && state.failed_reason.is_none() {
                pod.ready.push(target.name().into());
            } else {
                pod.failing.insert(
                    target.name().into(),
                    state.failed_reason.or(state.state).unwrap_or_default(),
                );
            }
        }
    }
    all.into_values().collect()
}

impl Args {
    pub(super) async fn run(self, connection: &Connection) -> Result<()> {
        let hub = connection.open().await?;
        let list = async |kind| {
            hub.cluster.list(&kind, if self.all_namespaces { "" } else { &hub.namespace }, "").await
        };
        let (clusters, pipelines, sources, targets) = tokio::try_join!(
            list(gnmic::CLUSTER),
            list(gnmic::PIPELINE),
            list(gnmic::TARGET_SOURCE),
            list(gnmic::TARGET)
        )?;
        let [clusters, pipelines, sources] =
            [clusters, pipelines, sources].map(|all| Vec::from_iter(all.iter().map(summary)));
        let name = |namespace: &str, name: &str| {
            if self.all_namespaces { format!("{namespace}/{name}") } else { name.into() }
        };
        let (pods, idle) = (
            pods(&targets),
            targets.iter().filter(|own| own.integer("/status/clusters").unwrap_or_default() == 0),
        );
        let idle: Vec<_> = idle.map(|own| name(own.namespace(), own.name())).collect();
        self.output.print(&json!({"clusters": clusters, "pipelines": pipelines, "sources": sources, "pods": pods, "uncollected": idle}), || {
            let mut parts = Vec::new();
            for (kind, all) in [("CLUSTER", &clusters), ("PIPELINE", &pipelines), ("SOURCE", &sources)].into_iter().filter(|(_, all)| !all.is_empty()) {
                let row = |own: &Summary| [name(&own.namespace, &own.name), own.targets.to_string(), if own.ready { "yes" } else { "no" }.into(), own.message.clone()];
                parts.push(table([kind, "TARGETS", "READY", "MESSAGE"], all.iter().map(row)));
            }
            let row = |own: &Pod| [name(&own.namespace, &own.name), own.ready.len().to_string(), own.failing.len().to_string()];
            parts.extend((!pods.is_empty()).then(|| table(["POD", "READY", "FAILING"], pods.iter().map(row))));
            let failing = pods.iter().flat_map(|own| &own.failing).map(|(target, why)| (target.as_str(), why));
            let mut notes: Vec<_> = group_causes(failing, 20, 5).iter().map(ToString::to_string).collect();
            notes.extend((!idle.is_empty()).then(|| format!("No collector has {}", farside_api::some_of(&idle, idle.len()))));
            parts.extend((!notes.is_empty()).then(|| notes.join("\n")));
            if parts.is_empty() { format!("The namespace {} has no telemetry; -A shows them all", hub.namespace) } else { parts.join("\n\n") }
        })
    }
}
