//! `farside doctor`. It changes nothing.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use farside_api::product::Outcome;
use farside_api::{Kind, MANAGED_BY, Object, ObjectRef, kinds, nephio_crds};
use farside_artifacts::Supply;
use farside_cluster::health::Status;
use farside_cluster::lease::{HubState, Seat, seat_state};
use farside_cluster::{Cluster, ClusterError, Clusters, Live, Observer, Trust};
use farside_diagnose::{HealthRules, State, examine};
use farside_link::HubInfo;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::install::deployment;
use crate::connection::Connection;
use crate::output::{Output, table};

/// A hub and two sites, and the programs.
const DEMO_GIB: u64 = 6;
const OLDEST_KUBERNETES: u32 = 32;

#[derive(clap::Args)]
pub struct Args {
    /// What to check [default: both]
    subject: Option<Subject>,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Subject {
    /// Whether this machine can run the demo and sandboxes
    Machine,
    /// Whether the cluster can take Farside, and how what is installed there stands
    Cluster,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    outcome: Outcome,
    message: String,
}

/// An error is what to mend.
fn check(name: &'static str, severity: Outcome, found: Result<String>) -> Check {
    match found {
        Ok(message) => Check { name, outcome: Outcome::Pass, message },
        Err(why) => Check { name, outcome: severity, message: format!("{why:#}") },
    }
}

fn machine() -> Vec<Check> {
    let architecture = || {
        let own = std::env::consts::ARCH;
        ensure!(
            own == "x86_64",
            "on {own} only the commands for a hub elsewhere work; use an x86-64 machine for the rest"
        );
        Ok(own.into())
    };
    let pods = || {
        let privilege = farside_sandbox::privilege(&std::env::current_exe()?)
            .context("a sandbox here is a hub alone")?;
        Ok(format!("sites can run ({privilege:?})"))
    };
    let room = |folder: &std::path::Path, way_out: &str| {
        let nearest = folder.ancestors().find(|own| own.exists()).unwrap_or(folder);
        let is_writable =
            rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK).is_ok() && nearest.is_dir();
        ensure!(is_writable, "{} cannot be written; {way_out}", folder.display());
        let free =
            rustix::fs::statvfs(nearest).map(|disk| (disk.f_bavail * disk.f_frsize) >> 30)?;
        ensure!(
            free >= DEMO_GIB,
            "{} has {free} GiB free, and the demo needs {DEMO_GIB}; free some, or {way_out}",
            folder.display()
        );
        Ok(format!("{} has {free} GiB free", folder.display()))
    };
    let watches = || {
        let most: u32 =
            std::fs::read_to_string("/proc/sys/fs/inotify/max_user_instances")?.trim().parse()?;
        ensure!(
            most >= 128,
            "{most} inotify instances are too few for kubelets; raise fs.inotify.max_user_instances to 128"
        );
        Ok(format!("{most} inotify instances"))
    };
    vec![
        check("architecture", Outcome::Fail, architecture()),
        check("pods", Outcome::Warn, pods()),
        check(
            "cache",
            Outcome::Fail,
            Supply::of_this_machine().and_then(|own| room(own.cache(), "set FARSIDE_CACHE")),
        ),
        check("scratch", Outcome::Warn, room(&std::env::temp_dir(), "set TMPDIR")),
        check("watches", Outcome::Warn, watches()),
    ]
}

async fn version(cluster: &Cluster) -> Result<String> {
    let own = cluster.send(cluster.client().apiserver_version()).await?.git_version;
    let is_recent =
        farside_api::upgrade::minor(&own).is_some_and(|minor| minor >= OLDEST_KUBERNETES);
    ensure!(is_recent, "Kubernetes {own} is older than 1.{OLDEST_KUBERNETES}; upgrade it");
    Ok(format!("Kubernetes {own} answers"))
}

async fn rights(cluster: &Cluster) -> Result<String> {
    let review =
        ObjectRef::new(Kind::new("authorization.k8s.io/v1", "SelfSubjectAccessReview"), "", "");
    let asked =
        json!({"spec": {"resourceAttributes": {"group": "*", "resource": "*", "verb": "*"}}});
    let answer = cluster.create(&Object::from_value(review.manifest(asked))?).await?;
    ensure!(
        answer.body["status"]["allowed"] == true,
        "you are no administrator here; install, backup and restore need one"
    );
    Ok("you are an administrator".into())
}

async fn definitions(cluster: &Cluster) -> Result<String> {
    let name = ObjectRef::of_manifest(&nephio_crds()[0]);
    let Some(found) = cluster.get(&name).await? else { return Ok("none is in the way".into()) };
    ensure!(
        found.label(MANAGED_BY) == Some("farside"),
        "{name} is someone else's; `farside install --adopt-crds` takes it over"
    );
    Ok("they are Farside's".into())
}

async fn storage(cluster: &Cluster) -> Result<String> {
    if let Some(claim) =
        cluster.get(&ObjectRef { kind: kinds::VOLUME_CLAIM, ..deployment(Seat::Hub) }).await?
    {
        ensure!(
            claim.text("/status/phase") == Some("Bound"),
            "{} has no volume; add a StorageClass or a PersistentVolume that fits it",
            claim.reference()
        );
        return Ok("the hub's store has a volume".into());
    }
    let classes = cluster.list(&Kind::new("storage.k8s.io/v1", "StorageClass"), "", "").await?;
    let usual = classes
        .iter()
        .find(|own| own.annotation("storageclass.kubernetes.io/is-default-class") == Some("true"));
    let usual = usual.context("there is no default StorageClass; to run a hub as a pod here, give --set store.storageClass=NAME")?;
    Ok(format!("the default StorageClass is {}", usual.name()))
}

/// `None` if it is not meant to run.
async fn role(cluster: &Arc<Cluster>, seat: Seat) -> Result<Option<String>> {
    if let Some(found) = cluster.get(&deployment(seat)).await? {
        let (clusters, observer) =
            (Clusters::new(cluster.clone(), Trust::Everyone), Observer::default());
        let finding = examine(
            &Live::hub(&clusters, &observer),
            &found,
            &HealthRules::default(),
            Timestamp::now(),
        )
        .await;
        ensure!(finding.state == State::Health(Status::Current), "{}", finding.summary());
    }
    let is_expected = seat == Seat::Hub && cluster.get(&HubInfo::name()).await?.is_some();
    match seat_state(cluster, seat, Timestamp::now()).await? {
        HubState::Running => Ok(Some("it holds its Lease".into())),
        state if is_expected => bail!("it is {state}; start it, or check this machine's clock"),
        _ => Ok(None),
    }
}

async fn proxy(cluster: &Cluster) -> Result<String> {
    let info = HubInfo::read(cluster).await?;
    // Any answer will do.
    match info.proxy(cluster)?.readiness().await {
        Err(error @ ClusterError::Unreachable { .. }) => bail!(
            "{error}; give the hub a proxy address that you can reach, or run `kubectl -n farside-system port-forward service/farside-hub 7444` and set FARSIDE_PROXY_ADDRESS=127.0.0.1:7444"
        ),
        _ => Ok(format!("it answers at {}; nodes dial {}", info.proxy_address, info.sites_address)),
    }
}

async fn conversion(cluster: &Cluster) -> Result<String> {
    // A rehearsal stores nothing, and makes the API server call the webhook.
    let name = ObjectRef::new(
        kinds::NF_DEPLOYMENT_V1ALPHA1,
        farside_cluster::SYSTEM_NAMESPACE,
        "farside-doctor",
    );
    let rehearsal =
        cluster.rehearse("farside", &name.manifest(json!({"spec": {"provider": "none"}}))).await;
    rehearsal
        .context("NFDeployment v1alpha1 cannot be used; let the API server reach the webhook")?;
    Ok("the API server reaches the webhook".into())
}

async fn cluster(connection: &Connection, severity: Outcome) -> Vec<Check> {
    let cluster = &match connection.open().await {
        Ok(hub) => hub.cluster,
        Err(why) => return vec![check("cluster", severity, Err(why))],
    };
    let mut all = vec![check("cluster", Outcome::Fail, version(cluster).await)];
    if all[0].outcome != Outcome::Pass {
        return all;
    }
    all.push(check("rights", Outcome::Warn, rights(cluster).await));
    all.push(check("crds", Outcome::Fail, definitions(cluster).await));
    all.push(check("storage", Outcome::Warn, storage(cluster).await));
    let mut running = Vec::new();
    for (name, seat) in [("hub", Seat::Hub), ("operator", Seat::Operator)] {
        let found = role(cluster, seat).await.transpose();
        running.extend(matches!(found, Some(Ok(_))).then_some(seat));
        let absent = || Check {
            name,
            outcome: Outcome::Skip,
            message: format!("none runs here; `farside install {seat}` starts one"),
        };
        all.push(found.map_or_else(absent, |found| check(name, Outcome::Fail, found)));
    }
    if running.contains(&Seat::Hub) {
        all.push(check("proxy", Outcome::Warn, proxy(cluster).await));
    }
    if !running.is_empty() {
        all.push(check("conversion", Outcome::Warn, conversion(cluster).await));
    }
    all
}

pub async fn run(args: Args, connection: &Connection) -> Result<()> {
    let all = match args.subject {
        Some(Subject::Machine) => machine(),
        Some(Subject::Cluster) => cluster(connection, Outcome::Fail).await,
        None => machine().into_iter().chain(cluster(connection, Outcome::Warn).await).collect(),
    };
    let row = |own: &Check| [own.name.into(), own.outcome.to_string(), own.message.clone()];
    args.output.print(&all, || table(["CHECK", "OUTCOME", "MESSAGE"], all.iter().map(row)))?;
    ensure!(all.iter().all(|own| own.outcome != Outcome::Fail), "a check has failed");
    Ok(())
}
