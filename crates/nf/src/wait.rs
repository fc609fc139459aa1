//! Whether a pipeline that waits for a function can trust its stored state.

use farside_api::nephio::NfState;
use farside_api::{Object, kinds};
use farside_cluster::{ClusterReader, Clusters, FileReader, Observer, Result};
use jiff::Timestamp;

use crate::{Assessment, assess};

/// Whether `stored` is Ready or a failure, and the caller's own rights show nothing against that
/// now. It may be from before the change that the pipeline has just made.
pub async fn is_final_state(
    clusters: &Clusters,
    observer: &Observer,
    function: &Object,
    stored: NfState,
) -> Result<bool> {
    use NfState::{Failed, Ready, Stalled, Unknown};
    let Some(current) = reassess(clusters, observer, function).await? else { return Ok(false) };
    Ok(matches!(
        (stored, current),
        (Ready, Ready | Unknown) | (Failed | Stalled, Failed | Stalled | Unknown)
    ))
}

async fn reassess(
    clusters: &Clusters,
    observer: &Observer,
    function: &Object,
) -> Result<Option<NfState>> {
    let state = |assessment: Option<Assessment>| {
        assessment.filter(|assessment| !assessment.awaits_source)?.status.nfo_nf_deployment_status
    };
    let live = assess(&ClusterReader::hub(clusters, observer), function, Timestamp::now()).await;
    if let Ok(observed) = live.map(state)
        && observed != Some(NfState::Unknown)
    {
        return Ok(observed);
    }
    // With no connection to the site, the Flux objects on the hub still show a change.
    let mut objects = Vec::new();
    for kind in [
        kinds::HELM_RELEASE,
        kinds::KUSTOMIZATION,
        kinds::GIT_REPOSITORY,
        kinds::HELM_REPOSITORY,
        kinds::OCI_REPOSITORY,
    ] {
        let listed = observer.list(clusters.hub(), &kind, function.namespace(), "").await;
        objects.extend(listed.unwrap_or_default());
    }
    let on_hub: FileReader = objects.iter().map(|object| (**object).clone()).collect();
    let blames_local =
        function.ready_condition().is_some_and(|ready| ready.message.starts_with("NFDeployment/"));
    Ok(match state(assess(&on_hub, function, Timestamp::now()).await?) {
        Some(NfState::Ready) if blames_local => Some(NfState::Unknown),
        observed => observed,
    })
}
