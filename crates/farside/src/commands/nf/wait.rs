//! `farside nf wait`, for pipelines.

use anyhow::{Result, bail};
use farside_api::nephio::NfState;
use farside_api::{GoDuration, Object, ObjectRef, kinds};
use farside_cluster::lease::hub_state;
use farside_cluster::{Files, Observer};
use jiff::Timestamp;

use super::Function;
use crate::connection::Hub;
use crate::output::{print, printable};

#[derive(clap::Args)]
pub struct Args {
    name: String,
    /// What to wait for
    #[arg(long = "for", value_enum, default_value_t = Goal::Ready)]
    goal: Goal,
    /// When to give up
    #[arg(long, default_value = "10m", value_parser = |text: &str| GoDuration::try_from(text.to_owned()))]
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
    let mut last = String::new();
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
                    match (state, by_flux_alone(hub, &observer, &object).await?) {
                        (NfState::Ready, Some(NfState::Ready)) => {
                            return print(&format!("{name} is Ready"));
                        }
                        (
                            NfState::Failed | NfState::Stalled,
                            Some(NfState::Failed | NfState::Stalled),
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

/// The state by the Flux objects as they are now. The stored one may be from before the change that
/// the pipeline has just made.
async fn by_flux_alone(
    hub: &Hub,
    observer: &Observer,
    function: &Object,
) -> Result<Option<NfState>> {
    let mut objects = Vec::new();
    for kind in
        [kinds::HELM_RELEASE, kinds::KUSTOMIZATION, kinds::GIT_REPOSITORY, kinds::HELM_REPOSITORY]
    {
        objects.extend(observer.list(&hub.cluster, &kind, function.namespace(), "").await?);
    }
    let is_behind = |object: &Object| {
        farside_diagnose::is_flux_source(&object.type_of())
            && farside_diagnose::source_finding(object).state
                == farside_diagnose::State::Delivery(NfState::Deploying)
    };
    let files: Files = objects.iter().map(|object| (**object).clone()).collect();
    let Some(assessment) = farside_nf::assess(&files, function, Timestamp::now()).await? else {
        return Ok(None);
    };
    let reads = |source: &Object| assessment.sources.contains(&source.reference());
    Ok(assessment
        .status
        .nfo_nf_deployment_status
        .filter(|_| !objects.iter().any(|source| reads(source) && is_behind(source))))
}
