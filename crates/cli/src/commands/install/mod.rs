//! `farside install` and `uninstall`: the hub or the operator as a pod, or the CRDs alone.

pub mod chart;
pub mod crds;
pub mod uninstall;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use farside_api::{GoDuration, Kind, Object, ObjectRef, kinds};
use farside_artifacts::{Mirrors, Program, Programs, find_on_path};
use farside_cluster::health::Status;
use farside_cluster::lease::LeaderRole;
use farside_cluster::{
    Cluster, ClusterReader, Clusters, Observer, SYSTEM_NAMESPACE, TrustedNamespaces, drop_nulls,
};
use farside_diagnose::doctor::role_deployment;
use farside_diagnose::{HealthRules, State, assess_object};
use farside_manifest::{SetMode, merge_values, parse_document, set_values};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use serde_json::{Value, json};

use crate::connection::ClusterArgs;
use crate::flags::host_and_port;
use crate::input::read_file;
use crate::output::{print, print_manifests};

const WAIT_TIMEOUT: GoDuration = GoDuration(Duration::from_secs(300));
const MANAGER: &str = "farside-install";
/// The key in the ConfigMap of values. Its name gives the version of the format.
const VALUES: &str = "v1.json";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Role {
    /// Runs a fleet
    Hub,
    /// Runs one cluster's products, telemetry and local functions
    Operator,
}

impl From<Role> for LeaderRole {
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

fn in_system_namespace(kind: Kind, name: &str) -> ObjectRef {
    ObjectRef::new(kind, SYSTEM_NAMESPACE, name)
}

fn rbac(kind: &'static str) -> Kind {
    Kind::new("rbac.authorization.k8s.io/v1", kind)
}

/// The ConfigMap that holds the values that were given.
fn values_config_map(role: LeaderRole) -> ObjectRef {
    in_system_namespace(kinds::CONFIG_MAP, &format!("farside-{role}-values"))
}

pub fn namespace() -> Value {
    let metadata = ObjectRef::new(kinds::NAMESPACE, "", SYSTEM_NAMESPACE).metadata();
    json!(Namespace { metadata, ..Default::default() })
}

/// Deletes what the chart has made for a role, but for `kept` and the store.
async fn prune(cluster: &Cluster, role: LeaderRole, kept: &[Value]) -> Result<()> {
    let cluster_scoped = ["ClusterRoleBinding", "ClusterRole"].map(|kind| (rbac(kind), ""));
    let namespaced =
        [rbac("RoleBinding"), rbac("Role"), Kind::new("v1", "ServiceAccount"), kinds::SERVICE];
    let labels = format!("app.kubernetes.io/name=farside-{role},app.kubernetes.io/part-of=farside");
    for (kind, namespace) in
        cluster_scoped.into_iter().chain(namespaced.map(|kind| (kind, SYSTEM_NAMESPACE)))
    {
        for found in cluster.list(&kind, namespace, &labels).await?.iter().map(Object::object_ref) {
            if !kept.iter().any(|manifest| ObjectRef::from_manifest(manifest) == found) {
                cluster.delete(&found).await?;
            }
        }
    }
    Ok(())
}

/// The values of the last run. One that someone else manages is refused.
async fn previous_values(cluster: &Cluster, role: LeaderRole) -> Result<Value> {
    let name = values_config_map(role);
    let deployment = role_deployment(role);
    let running = cluster.get(&deployment).await?;
    let Some(found) = cluster.get(&name).await? else {
        ensure!(running.is_none(), "{deployment} was made by Helm or a Release; change it there");
        return Ok(json!({}));
    };
    let values =
        found.parse::<ConfigMap>().ok().and_then(|map| map.data?.get(VALUES)?.parse().ok());
    values.with_context(|| {
        format!("{name} is damaged, or from a later Farside; use that, or delete it")
    })
}

async fn wait_until_ready(
    cluster: &Arc<Cluster>,
    name: &ObjectRef,
    timeout: GoDuration,
) -> Result<()> {
    let clusters = Clusters::new(cluster.clone(), TrustedNamespaces::Everyone);
    let observer = Observer::default();
    let live = ClusterReader::hub(&clusters, &observer);
    let mut summary = String::new();
    let generation = cluster.get(name).await?.map_or(0, |found| found.generation());
    let rules = HealthRules::default();
    let watch = async {
        loop {
            let found = observer.get(cluster, name).await?;
            if let Some(found) = found.filter(|found| found.generation() >= generation) {
                let finding = assess_object(&live, &found, &rules, jiff::Timestamp::now()).await;
                if finding.state == State::Health(Status::Current) {
                    return anyhow::Ok(());
                }
                if std::mem::replace(&mut summary, finding.summary()) != summary {
                    eprintln!("{}", crate::output::printable(&summary));
                }
            }
            observer.changed().await;
        }
    };
    let outcome = tokio::time::timeout(timeout.0, watch).await;
    outcome.map_err(|_| anyhow!("after {timeout}, {summary}; `farside doctor` may say more"))?
}

impl Args {
    async fn manifests(&self, role: LeaderRole, mut values: Value) -> Result<Vec<Value>> {
        for file in &self.files {
            let given = read_file(file, |text| {
                let given = parse_document(text)?;
                ensure!(
                    given.is_object() || given.is_null(),
                    "it must be a map of the chart's values"
                );
                Ok(given)
            })?;
            merge_values(&mut values, if given.is_null() { json!({}) } else { given });
        }
        for setting in &self.settings {
            set_values(&mut values, setting, SetMode::Typed)
                .map_err(|why| anyhow!("--set: {why}"))?;
        }
        let mut flags = json!({"image": self.image, "sites": self.sites_address.as_ref().map(|address| json!({"address": address}))});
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
            Some(installed) => installed,
            None => {
                let programs = Programs::get(&Mirrors::from_env()?, &[Program::Helm]).await?;
                programs.path(Program::Helm)?.into()
            }
        };
        let data = Some([(VALUES.into(), values.to_string())].into());
        let metadata = values_config_map(role).metadata();
        let recorded = json!(ConfigMap { metadata, data, ..Default::default() });
        Ok([vec![namespace(), recorded], chart::render(&helm, role, &values).await?].concat())
    }
}

pub async fn run(args: Args, connection: &ClusterArgs) -> Result<()> {
    if let Some(role) = args.role.filter(|_| args.dry_run) {
        let all = args.manifests(role.into(), json!({})).await?;
        return print_manifests(&all, None);
    }
    let cluster = connection.open().await?.cluster;
    if args.adopt_crds {
        crds::adopt(&cluster).await?;
    }
    let Some(role) = args.role.map(LeaderRole::from) else { return crds::install(&cluster).await };
    let earlier = previous_values(&cluster, role).await?;
    let all = args.manifests(role, if args.reset_values { json!({}) } else { earlier }).await?;
    cluster.apply(MANAGER, &all[0]).await?;
    let name = |manifest| ObjectRef::from_manifest(manifest).to_string();
    // Nothing changes unless the API server would take it all.
    for manifest in &all {
        cluster.apply_dry_run(MANAGER, manifest).await.with_context(|| name(manifest))?;
    }
    for manifest in &all {
        cluster.apply(MANAGER, manifest).await.with_context(|| name(manifest))?;
    }
    prune(&cluster, role, &all).await?;
    wait_until_ready(&cluster, &role_deployment(role), args.timeout).await?;
    print(&format!("The {role} is running, as {}", role_deployment(role)))
}
