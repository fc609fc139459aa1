//! `farside telemetry status`.

use anyhow::Result;
use farside_api::{abbreviated_list, group_causes};
use farside_diagnose::TelemetryOverview;

use crate::connection::ClusterArgs;
use crate::output::{OutputArgs, cells, table};

#[derive(clap::Args)]
pub struct Args {
    /// Show every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    output: OutputArgs,
}

impl Args {
    pub(super) async fn run(self, connection: &ClusterArgs) -> Result<()> {
        let hub = connection.open().await?;
        let overview =
            TelemetryOverview::read(&hub.cluster, hub.scope(self.all_namespaces)).await?;
        self.output.print(&overview, || match self.parts(&overview) {
            none if none.is_empty() => {
                format!("The namespace {} has no telemetry; -A shows them all", hub.namespace)
            }
            parts => parts.join("\n\n"),
        })
    }

    fn parts(&self, overview: &TelemetryOverview) -> Vec<String> {
        let TelemetryOverview { clusters, pipelines, sources, pods, uncollected } = overview;
        let name = |namespace: &str, name: &str| {
            if self.all_namespaces { format!("{namespace}/{name}") } else { name.into() }
        };
        let mut parts = Vec::new();
        for (kind, all) in [("CLUSTER", clusters), ("PIPELINE", pipelines), ("SOURCE", sources)] {
            let rows = all.iter().map(|row| {
                let ready = if row.ready { "yes" } else { "no" };
                cells([&name(&row.namespace, &row.name), &row.targets, &ready, &row.message])
            });
            let header = [kind, "TARGETS", "READY", "MESSAGE"];
            parts.extend((!all.is_empty()).then(|| table(header, rows)));
        }
        let rows = pods.iter().map(|pod| {
            cells([&name(&pod.namespace, &pod.name), &pod.ready.len(), &pod.failing.len()])
        });
        parts.extend((!pods.is_empty()).then(|| table(["POD", "READY", "FAILING"], rows)));
        let failing =
            pods.iter().flat_map(|pod| &pod.failing).map(|(target, why)| (target.as_str(), why));
        let mut notes: Vec<_> =
            group_causes(failing, 20, 5).iter().map(ToString::to_string).collect();
        notes.extend((!uncollected.is_empty()).then(|| {
            format!("No collector has {}", abbreviated_list(uncollected, uncollected.len()))
        }));
        parts.extend((!notes.is_empty()).then(|| notes.join("\n")));
        parts
    }
}
