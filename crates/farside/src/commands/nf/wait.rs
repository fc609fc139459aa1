//! `farside nf wait`, for pipelines.

use anyhow::{Result, bail};
use farside_api::nephio::NfState;
use farside_api::{GoDuration, Object, ObjectRef, READY, kinds};
use farside_cluster::lease::hub_state;
use farside_cluster::{Clusters, Files, Live, Observer};
use farside_nf::{Assessment, assess};
use jiff::Timestamp;

use super::Function;
use crate::connection::Hub;
use crate::output::{print, printable};

#[derive(clap::Args)]
pub struct Args {
    /// The function
    name: String,
    /// What to wait for
    #[arg(long = "for", value_enum, default_value_t = Goal::Ready)]
    goal: Goal,
    /// When to give up
    #[arg(long, default_value = "10m")]
    timeout: GoDuration,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Goal {
    /// Fails as soon as it is Failed or Stalled
    Ready,
    Deleted,
}

pub(super) async fn run(hub: &Hub, args: Args) -> Result<()> {
    let (name, observer) =
        (ObjectRef::new(kinds::NF_DEPLOYMENT, &hub.namespace, &args.name), Observer::default());
    let (clusters, mut last) = (hub.own_clusters(&hub.namespace).await, String::new());
    let watch = async {
        loop {
            let found = observer.get(&hub.cluster, &name).await?;
            let (Some(object), goal) = (found, args.goal) else {
                anyhow::ensure!(
                    args.goal == Goal::Deleted,
                    "{name} does not exist; check the name, and -n"
                );
                return print(&format!("{name} is gone"));
            };
            let function = Function::shown(
                (*object).clone(),
                hub_state(&hub.cluster, Timestamp::now()).await?,
            );
            let said = format!("{}: {}", function.state(), function.message());
            match function.status.nfo_nf_deployment_status {
                Some(state)
                    if goal == Goal::Ready
                        && function.status.observed_generation == object.generation() =>
                {
                    match (state, judged_now(&clusters, &observer, &object).await?) {
                        (NfState::Ready, Some(NfState::Ready | NfState::Unknown)) => {
                            return print(&format!("{name} is Ready"));
                        }
                        (
                            NfState::Failed | NfState::Stalled,
                            Some(NfState::Failed | NfState::Stalled | NfState::Unknown),
                        ) => bail!("{name} is {said}"),
                        _ => {}
                    }
                }
                _ => {}
            }
            if said != last && function.status.nfo_nf_deployment_status.is_some() {
                eprintln!("{}", printable(&said));
                last = said;
            }
            observer.changed().await;
        }
    };
    match tokio::time::timeout(args.timeout.0, watch).await {
        Ok(outcome) => outcome,
        Err(_) => bail!("after {}, {name} is still {last}", args.timeout),
    }
}

/// The state as the caller's own rights show it now. The stored one may be from before the change
/// that the pipeline has just made. Unknown means that they show nothing against it.
async fn judged_now(
    clusters: &Clusters,
    observer: &Observer,
    function: &Object,
) -> Result<Option<NfState>> {
    let state = |found: Option<Assessment>| {
        found.filter(|found| !found.awaits_source)?.status.nfo_nf_deployment_status
    };
    let live = assess(&Live::hub(clusters, observer), function, Timestamp::now()).await;
    if let Ok(seen) = live.map(state)
        && seen != Some(NfState::Unknown)
    {
        return Ok(seen);
    }
    // With no way to the site, the Flux objects on the hub still tell of a change.
    let mut objects = Vec::new();
    for kind in [
        kinds::HELM_RELEASE,
        kinds::KUSTOMIZATION,
        kinds::GIT_REPOSITORY,
        kinds::HELM_REPOSITORY,
        kinds::OCI_REPOSITORY,
    ] {
        objects.extend(
            observer
                .list(clusters.hub(), &kind, function.namespace(), "")
                .await
                .unwrap_or_default(),
        );
    }
    let files: Files = objects.iter().map(|object| (**object).clone()).collect();
    let blames_local = function
        .conditions()
        .get(READY)
        .is_some_and(|ready| ready.message.starts_with("NFDeployment/"));
    Ok(match state(assess(&files, function, Timestamp::now()).await?) {
        Some(NfState::Ready) if blames_local => Some(NfState::Unknown),
        seen => seen,
    })
}
