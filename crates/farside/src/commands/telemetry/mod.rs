//! `farside telemetry`, and the operator's settings for it.

mod router;
mod status;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use farside_api::gnmic;
use farside_cluster::{Clusters, Files};
use farside_telemetry::{Identity, Operator, Preview, cluster_domain, preview};
use serde_json::json;

use super::files::read_objects;
use crate::connection::Connection;
use crate::output::{Output, table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what each collector would be given, with credentials masked; it needs no cluster
    Plan {
        /// A file or folder of the gNMIc operator's resources, their Secrets and their Services, or - for standard input; may repeat
        #[arg(short = 'f', long = "filename", value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
        #[command(flatten)]
        output: Output,
    },
    /// Show the targets on each collector, and whatever is failing
    Status(status::Args),
    /// Run simulated routers, to try things on
    Router(router::Args),
}

#[derive(clap::Args)]
pub struct OperatorArgs {
    /// Where inventories push to TargetSources [default: nowhere]
    #[arg(long, value_name = "ADDRESS:PORT")]
    push_listen: Option<SocketAddr>,
    /// The certificate that collectors are shown [default: one that it makes]
    #[arg(long, env = "GNMIC_TLS_CERT", value_name = "FILE", requires_all = ["gnmic_tls_key", "gnmic_tls_ca"])]
    gnmic_tls_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, env = "GNMIC_TLS_KEY", value_name = "FILE", requires = "gnmic_tls_cert")]
    gnmic_tls_key: Option<PathBuf>,
    /// The CA that they check it against
    #[arg(long, env = "GNMIC_TLS_CA", value_name = "FILE", requires = "gnmic_tls_cert")]
    gnmic_tls_ca: Option<PathBuf>,
}

impl OperatorArgs {
    pub async fn run(&self, clusters: Arc<Clusters>) -> Result<()> {
        let read = |file: &PathBuf| {
            std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
        };
        let identity = match (&self.gnmic_tls_cert, &self.gnmic_tls_key, &self.gnmic_tls_ca) {
            (Some(certificate), Some(key), Some(authority)) => Some(Identity {
                certificate: read(certificate)?,
                key: read(key)?,
                authority: read(authority)?,
            }),
            _ => None,
        };
        let pushes = match self.push_listen {
            Some(address) => Some(
                tokio::net::TcpListener::bind(address)
                    .await
                    .with_context(|| format!("cannot listen on {address}; change --push-listen"))?,
            ),
            None => None,
        };
        Operator::new(clusters, cluster_domain(), identity).run(pushes).await;
        Ok(())
    }
}

fn described(Preview { name, pods, unassigned, problems }: &Preview) -> String {
    let keys = |pod: &serde_json::Value, section: &str| {
        Vec::from_iter(pod[section].as_object().into_iter().flat_map(|own| own.keys().cloned()))
    };
    let listed = |all: &[String]| farside_api::some_of(all, all.len());
    let row = |(at, pod)| {
        [
            format!("gnmic-{name}-{at}"),
            listed(&keys(pod, "targets")),
            keys(pod, "subscriptions").len().to_string(),
            keys(pod, "outputs").len().to_string(),
        ]
    };
    let left_out =
        (!unassigned.is_empty()).then(|| format!("No pod has room for {}", listed(unassigned)));
    let notes = left_out.iter().chain(problems).map(|own| format!("\n{own}"));
    [table(["POD", "TARGETS", "SUBSCRIPTIONS", "OUTPUTS"], pods.iter().enumerate().map(row))]
        .into_iter()
        .chain(notes)
        .collect()
}

async fn plan(paths: &[PathBuf], output: &Output) -> Result<()> {
    let (all, mut clusters, mut seen) =
        (read_objects(paths)?, Vec::new(), std::collections::BTreeMap::new());
    let known: Vec<_> = gnmic::crds()
        .iter()
        .map(|crd| {
            farside_api::Kind::new(
                gnmic::CLUSTER.api_version,
                crd["spec"]["names"]["kind"].as_str().unwrap_or_default(),
            )
        })
        .collect();
    let place = |own: &farside_api::Object| {
        Some(own.namespace()).filter(|own| !own.is_empty()).unwrap_or("default").to_owned()
    };
    for (object, document) in
        all.iter().filter(|(object, _)| object.type_of().group() == gnmic::CLUSTER.group())
    {
        let origin = &document.origin;
        ensure!(
            known.contains(&object.type_of()),
            "{origin}: {} has no kind {}; correct it",
            object.api_version,
            object.kind
        );
        ensure!(!object.name().is_empty(), "{origin}: it has no metadata.name");
        if let Some(first) = seen.insert((object.type_of(), place(object), object.name()), origin) {
            eprintln!(
                "warning: {origin}: {}/{} takes the place of the one in {first}",
                object.kind,
                object.name()
            );
        }
    }
    let files: Files = all.iter().map(|(object, _)| object.clone()).collect();
    for (object, document) in
        all.iter().filter(|(object, _)| object.type_of().group() == gnmic::CLUSTER.group())
    {
        let is_last = |kind, name| {
            seen.get(&(kind, place(object), name))
                .is_some_and(|last| std::ptr::eq(*last, &document.origin))
        };
        if is_last(gnmic::CLUSTER, object.name()) {
            clusters.push(
                preview(&files, object, &cluster_domain())
                    .await
                    .map_err(|why| anyhow!("{}: {why}", document.origin))?,
            );
        }
        let cluster = object.text("/spec/clusterRef").unwrap_or_default();
        if object.type_of() == gnmic::PIPELINE
            && !seen.contains_key(&(gnmic::CLUSTER, place(object), cluster))
        {
            eprintln!(
                "warning: {}: the input holds no Cluster {cluster:?}, which this Pipeline names",
                document.origin
            );
        }
    }
    let text = || clusters.iter().map(described).collect::<Vec<_>>().join("\n\n");
    output.print(&json!({"clusters": clusters}), || {
        if clusters.is_empty() { "The input holds no Cluster".into() } else { text() }
    })
}

pub async fn run(command: Command, connection: &Connection) -> Result<()> {
    match command {
        Command::Plan { files, output } => plan(&files, &output).await,
        Command::Status(args) => args.run(connection).await,
        Command::Router(args) => args.run().await,
    }
}
