//! `farside telemetry`.

mod router;
mod status;

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use farside_api::{Object, gnmic};
use farside_cluster::FileReader;
use farside_collector::Findings;
use farside_manifest::Document;
use farside_telemetry::{Preview, cluster_domain, preview};
use serde_json::json;

use crate::connection::ClusterArgs;
use crate::input::read_objects;
use crate::output::{OutputArgs, cells, table, warn};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what each collector would be given, with credentials masked; it needs no cluster
    Plan {
        /// A file or folder of the gNMIc operator's resources, their Secrets and their Services, or - for standard input; may repeat
        #[arg(short = 'f', long = "filename", value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
        #[command(flatten)]
        output: OutputArgs,
    },
    /// Show the targets on each collector, and whatever is failing
    Status(status::Args),
    /// Run simulated routers, to try things on
    Router(router::Args),
}

fn describe(Preview { name, pods, unassigned, problems, .. }: &Preview) -> String {
    let keys = |pod: &serde_json::Value, section: &str| {
        Vec::from_iter(pod[section].as_object().into_iter().flatten().map(|(key, _)| key.clone()))
    };
    let listed = |all: &[String]| farside_api::abbreviated_list(all, all.len());
    let row = |(at, pod)| {
        let [targets, subscriptions, outputs] =
            ["targets", "subscriptions", "outputs"].map(|section| keys(pod, section));
        cells([
            &format!("gnmic-{name}-{at}"),
            &listed(&targets),
            &subscriptions.len(),
            &outputs.len(),
        ])
    };
    let left_out =
        (!unassigned.is_empty()).then(|| format!("No pod has room for {}", listed(unassigned)));
    let notes: String = left_out.iter().chain(problems).map(|note| format!("\n{note}")).collect();
    table(["POD", "TARGETS", "SUBSCRIPTIONS", "OUTPUTS"], pods.iter().enumerate().map(row)) + &notes
}

farside_api::views! {
    struct PipelineSpecView { cluster_ref: String }
}

async fn plan(paths: &[PathBuf], output: &OutputArgs) -> Result<()> {
    let all = read_objects(paths)?;
    let mut clusters = Vec::new();
    let mut seen = std::collections::BTreeMap::new();
    let known = super::install::crds::stored_kinds(&gnmic::crds());
    let namespace_of = |object| crate::input::namespace_or(object, "default");
    let ours = all.iter().filter(|(object, _)| object.gvk().group() == gnmic::CLUSTER.group());
    for (object, Document { origin, .. }) in ours.clone() {
        let Object { api_version, kind, .. } = object;
        let name = object.name();
        ensure!(
            known.contains(&object.gvk()),
            "{origin}: {api_version} has no kind {kind}; correct it"
        );
        ensure!(!name.is_empty(), "{origin}: it has no metadata.name");
        if let Some(first) = seen.insert((object.gvk(), namespace_of(object), name), origin) {
            warn(format!("{origin}: {kind}/{name} takes the place of the one in {first}"));
        }
    }
    let files: FileReader = all.iter().map(|(object, _)| object.clone()).collect();
    for (object, Document { origin, .. }) in ours {
        let namespace = namespace_of(object);
        let last = seen.get(&(gnmic::CLUSTER, namespace, object.name()));
        if last.is_some_and(|last| std::ptr::eq(*last, origin)) {
            let previewed = preview(&files, object, &cluster_domain()).await;
            let mut previewed = previewed.map_err(|why| anyhow!("{origin}: {why}"))?;
            if let Some(config) = &previewed.builtin_config {
                let Findings { refusals, warnings } = farside_collector::check(config);
                previewed.problems.extend(refusals);
                warnings.iter().for_each(|warning| warn(format!("{origin}: {warning}")));
            }
            clusters.push(previewed);
        }
        let cluster = object.spec_view::<PipelineSpecView>().cluster_ref;
        let has_cluster = seen.contains_key(&(gnmic::CLUSTER, namespace, &cluster));
        if object.gvk() == gnmic::PIPELINE && !has_cluster {
            warn(format!(
                "{origin}: the input holds no Cluster {cluster:?}, which this Pipeline names"
            ));
        }
    }
    let text = || clusters.iter().map(describe).collect::<Vec<_>>().join("\n\n");
    output.print(&json!({"clusters": clusters}), || {
        if clusters.is_empty() { "The input holds no Cluster".into() } else { text() }
    })
}

pub async fn run(command: Command, connection: &ClusterArgs) -> Result<()> {
    match command {
        Command::Plan { files, output } => plan(&files, &output).await,
        Command::Status(args) => args.run(connection).await,
        Command::Router(args) => args.run().await,
    }
}
