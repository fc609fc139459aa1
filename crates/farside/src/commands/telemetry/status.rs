//! `farside telemetry status`.

use anyhow::Result;
use farside_api::{group_causes, some_of};
use farside_diagnose::TelemetryOverview;

use crate::connection::Connection;
use crate::output::{Output, table};

#[derive(clap::Args)]
pub struct Args {
    /// Show every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    output: Output,
}

impl Args {
    pub(super) async fn run(self, connection: &Connection) -> Result<()> {
        let hub = connection.open().await?;
        let overview = TelemetryOverview::read(
            &hub.cluster,
            if self.all_namespaces { "" } else { &hub.namespace },
        )
        .await?;
        self.output.print(&overview, || match self.parts(&overview) {
            none if none.is_empty() => {
                format!("The namespace {} has no telemetry; -A shows them all", hub.namespace)
            }
            parts => parts.join("\n\n"),
        })
    }

    fn parts(
        &self,
        TelemetryOverview { clusters, pipelines, sources, pods, uncollected }: &TelemetryOverview,
    ) -> Vec<String> {
        let name = |namespace: &str, name: &str| {
            if self.all_namespaces { format!("{namespace}/{name}") } else { name.into() }
        };
        let mut parts = Vec::new();
        for (kind, all) in [("CLUSTER", clusters), ("PIPELINE", pipelines), ("SOURCE", sources)] {
            let rows = all.iter().map(|own| {
                [
                    name(&own.namespace, &own.name),
                    own.targets.to_string(),
                    if own.ready { "yes" } else { "no" }.into(),
                    own.message.clone(),
                ]
            });
            parts.extend(
                (!all.is_empty()).then(|| table([kind, "TARGETS", "READY", "MESSAGE"], rows)),
            );
        }
        let rows = pods.iter().map(|own| {
            [
                name(&own.namespace, &own.name),
                own.ready.len().to_string(),
                own.failing.len().to_string(),
            ]
        });
        parts.extend((!pods.is_empty()).then(|| table(["POD", "READY", "FAILING"], rows)));
        let failing =
            pods.iter().flat_map(|own| &own.failing).map(|(target, why)| (target.as_str(), why));
        let mut notes: Vec<_> =
            group_causes(failing, 20, 5).iter().map(ToString::to_string).collect();
        notes.extend(
            (!uncollected.is_empty())
                .then(|| format!("No collector has {}", some_of(uncollected, uncollected.len()))),
        );
        parts.extend((!notes.is_empty()).then(|| notes.join("\n")));
        parts
    }
}
