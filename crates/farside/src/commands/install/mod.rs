//! `farside install` and `uninstall`: the hub or the operator as a pod, or the CRDs alone.

pub mod chart;
pub mod crds;
pub mod remove;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use farside_api::{GoDuration, Kind, Object, ObjectRef, kinds};
use farside_artifacts::{Program, Programs, Supply, find_on_path};
use farside_cluster::health::Status;
use farside_cluster::lease::Seat;
use farside_cluster::{Cluster, Clusters, Live, Observer, SYSTEM_NAMESPACE, Trust, drop_nulls};
use farside_diagnose::{HealthRules, State, examine};
use farside_manifest::{SetMode, merge_values, parse_document, set_values, to_yaml};
use serde_json::{Value, json};

use super::controllers::host_and_port;
use crate::connection::Connection;
use crate::output::print;

const PATIENCE: GoDuration = GoDuration(Duration::from_secs(300));
const MANAGER: &str = "farside-install";
/// In the record. Its name gives the version of the format.
const VALUES: &str = "v1.json";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Role {
    /// Runs a fleet
    Hub,
    /// Runs one cluster's products, telemetry and local functions
    Operator,
}

impl From<Role> for Seat {
    fn from(role: Role) -> Self {
        match role {
            Role::Hub => Self::Hub,
            Role::Operator => Self::Operator,
        }
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// What to run as a pod; run it again to upgrade [default: install the CRDs alone]
    role: Option<Role>,
    /// The image that `farside image` makes
    #[arg(long, requires = "role")]
    image: Option<String>,
    /// Where nodes will reach the hub [default: only from within the cluster]
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port, requires = "role")]
    sites_address: Option<String>,
    /// A file of the chart's values; may repeat
    #[arg(short = 'f', long = "values", value_name = "FILE", requires = "role")]
    files: Vec<PathBuf>,
    /// One of the chart's values, as Helm takes it; may repeat
    #[arg(long = "set", value_name = "KEY=VALUE", requires = "role")]
    settings: Vec<String>,
    /// Forget the values of earlier runs
    #[arg(long, requires = "role")]
    reset_values: bool,
    /// Print the manifests for the values given here; it needs no cluster
    #[arg(long, requires = "role", conflicts_with = "adopt_crds")]
    dry_run: bool,
    /// When to stop waiting for the pod
    #[arg(long, default_value = "5m", requires = "role")]
    timeout: GoDuration,
    /// Take over the CRDs that Nephio and gNMIc's operator installed, keeping their objects
    #[arg(long)]
    adopt_crds: bool,
}

fn own(kind: Kind, name: &str) -> ObjectRef {
    ObjectRef::new(kind, SYSTEM_NAMESPACE, name)
}

fn rbac(kind: &'static str) -> Kind {
    Kind::new("rbac.authorization.k8s.io/v1", kind)
}

pub fn deployment(role: Seat) -> ObjectRef {
    own(kinds::DEPLOYMENT, &format!("farside-{role}"))
}

/// It holds the values that were given.
fn record(role: Seat) -> ObjectRef {
    own(kinds::CONFIG_MAP, &format!("farside-{role}-values"))
}

pub fn namespace() -> Value {
    ObjectRef::new(kinds::NAMESPACE, "", SYSTEM_NAMESPACE).manifest(json!({}))
}

/// Deletes what the chart has made for a role, but for `kept` and the store.
async fn prune(cluster: &Cluster, role: Seat, kept: &[Value]) -> Result<()> {
    let wide = ["ClusterRoleBinding", "ClusterRole"].map(|kind| (rbac(kind), ""));
    let near =
        [rbac("RoleBinding"), rbac("Role"), Kind::new("v1", "ServiceAccount"), kinds::SERVICE];
    let labels = format!("app.kubernetes.io/name=farside-{role},app.kubernetes.io/part-of=farside");
    for (kind, namespace) in wide.into_iter().chain(near.map(|kind| (kind, SYSTEM_NAMESPACE))) {
        for found in cluster.list(&kind, namespace, &labels).await?.iter().map(Object::reference) {
            if !kept.iter().any(|manifest| ObjectRef::of_manifest(manifest) == found) {
                cluster.delete(&found).await?;
            }
        }
    }
    Ok(())
}

/// The values of the last run. One that someone else manages is refused.
async fn earlier_values(cluster: &Cluster, role: Seat) -> Result<Value> {
    let (name, running) = (record(role), cluster.get(&deployment(role)).await?);
    let Some(found) = cluster.get(&name).await? else {
        ensure!(
            running.is_none(),
            "{} was made by Helm or a Release; change it there",
            deployment(role)
        );
        return Ok(json!({}));
    };
    let values = found.body["data"][VALUES].as_str().and_then(|text| text.parse().ok());
    values.with_context(|| {
        format!("{name} is damaged, or from a later Farside; use that, or delete it")
    })
}

async fn until_ready(cluster: &Arc<Cluster>, role: Seat, timeout: GoDuration) -> Result<()> {
    let (clusters, observer) =
        (Clusters::new(cluster.clone(), Trust::Everyone), Observer::default());
    let (live, mut said) = (Live::hub(&clusters, &observer), String::new());
    let generation = cluster.get(&deployment(role)).await?.map_or(0, |own| own.generation());
    let watch = async {
        loop {
            if let Some(found) = observer
                .get(cluster, &deployment(role))
                .await?
                .filter(|own| own.generation() >= generation)
            {
                let finding =
                    examine(&live, &found, &HealthRules::default(), jiff::Timestamp::now()).await;
                if finding.state == State::Health(Status::Current) {
                    return anyhow::Ok(());
                }
                if std::mem::replace(&mut said, finding.summary()) != said {
                    eprintln!("{}", crate::output::printable(&said));
                }
            }
            observer.changed().await;
        }
    };
    match tokio::time::timeout(timeout.0, watch).await {
        Ok(outcome) => outcome,
        Err(_) => bail!("after {timeout}, {said}; `farside doctor` may say more"),
    }
}

impl Args {
    async fn manifests(&self, role: Seat, mut values: Value) -> Result<Vec<Value>> {
        for file in &self.files {
            let read = || {
                let given = parse_document(&std::fs::read(file)?)?;
                ensure!(
                    given.is_object() || given.is_null(),
                    "it must be a map of the chart's values"
                );
                Ok(given)
            };
            let given = read().with_context(|| file.display().to_string())?;
            merge_values(&mut values, if given.is_null() { json!({}) } else { given });
        }
        for setting in &self.settings {
            set_values(&mut values, setting, SetMode::Typed)
                .map_err(|why| anyhow!("--set: {why}"))?;
        }
        let mut flags = json!({"image": self.image, "sites": self.sites_address.as_ref().map(|own| json!({"address": own}))});
        drop_nulls(&mut flags);
        merge_values(&mut values, flags);
        ensure!(
            values["image"].is_string(),
            "give --image; `farside image --push --name REGISTRY/farside:TAG` makes one"
        );
        ensure!(
            values["role"].is_null() || values["role"] == role.to_string(),
            "the values name another role; leave that out"
        );
        let helm = match find_on_path("helm") {
            Some(own) => own,
            None => Programs::get(&Supply::of_this_machine()?, &[Program::Helm])
                .await?
                .path(Program::Helm)?
                .into(),
        };
        let recorded = record(role).manifest(json!({"data": {VALUES: values.to_string()}}));
        Ok([vec![namespace(), recorded], chart::render(&helm, role, &values).await?].concat())
    }
}

pub async fn run(args: Args, connection: &Connection) -> Result<()> {
    if let Some(role) = args.role.filter(|_| args.dry_run) {
        let all = args.manifests(role.into(), json!({})).await?;
        return print(&all.iter().map(to_yaml).collect::<Result<Vec<_>, _>>()?.join("---\n"));
    }
    let cluster = connection.open().await?.cluster;
    if args.adopt_crds {
        crds::adopt(&cluster).await?;
    }
    let Some(role) = args.role.map(Seat::from) else { return crds::install(&cluster).await };
    let earlier = earlier_values(&cluster, role).await?;
    let all = args.manifests(role, if args.reset_values { json!({}) } else { earlier }).await?;
    cluster.apply(MANAGER, &all[0]).await?;
    // Nothing changes unless the API server would take it all.
    for manifest in &all {
        cluster
            .rehearse(MANAGER, manifest)
            .await
            .with_context(|| ObjectRef::of_manifest(manifest).to_string())?;
    }
    for manifest in &all {
        cluster
            .apply(MANAGER, manifest)
            .await
            .with_context(|| ObjectRef::of_manifest(manifest).to_string())?;
    }
    prune(&cluster, role, &all).await?;
    until_ready(&cluster, role, args.timeout).await?;
    print(&format!("The {role} is running, as {}", deployment(role)))
}
