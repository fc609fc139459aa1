//! A deleted function stays, as Terminating, until what it selected is gone from its sites. Nothing
//! here deletes anything: that is for whoever owns it.

use farside_api::{Object, kinds};
use farside_cluster::Objects;
use farside_diagnose::Footprint;

use crate::report::Survey;

pub(crate) const FINALIZER: &str = "farside.dev/workloads";
/// The workloads that are awaited, which outlive the Flux objects that named them.
pub(crate) const AWAITED: &str = "farside.dev/awaited";
const NAMES_SHOWN: usize = 3;

pub(crate) fn awaited(function: &Object) -> Vec<Footprint> {
    function
        .annotation(AWAITED)
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default()
}

fn listed(names: &[String]) -> String {
    let more = names
        .len()
        .checked_sub(NAMES_SHOWN)
        .filter(|more| *more > 0)
        .map(|more| format!(", and {more} more"));
    names[..names.len().min(NAMES_SHOWN)].join(", ") + &more.unwrap_or_default()
}

/// What remains and how to get past it; `None` once nothing does.
pub(crate) async fn remains(
    hub: &impl Objects,
    function: &Object,
    survey: &Survey,
) -> Option<String> {
    let members: Vec<_> = survey.members().iter().map(|member| &member.object).collect();
    let way_out = format!(
        "or let the function go with `kubectl -n {} patch nfdeployment {} --type merge -p '{{\"metadata\":{{\"finalizers\":null}}}}'`",
        function.namespace(),
        function.name()
    );
    let names = |is_deleting: bool| {
        members
            .iter()
            .filter(|member| member.is_deleting() == is_deleting)
            .map(|member| member.reference().to_string())
            .collect::<Vec<_>>()
    };
    let unseen = |why: &dyn std::fmt::Display| {
        Some(format!(
            "cannot tell what remains: {why}. If the site is gone for good, delete its Site and Flux objects, {way_out}"
        ))
    };
    if let Some(site) = survey.hidden().first() {
        return unseen(&site.message);
    }
    let (mut untouched, mut going) = (names(false), names(true));
    for footprint in awaited(function) {
        let look = async {
            let site = hub.target(function.namespace(), &footprint.access).await?;
            let workload = site.get(&footprint.workload()).await?;
            let pods = site.list(&kinds::POD, &footprint.workload().namespace, "").await?;
            let pods = pods.into_iter().filter(|pod| {
                footprint.pods.as_ref().is_some_and(|selector| selector.matches(pod))
            });
            Ok::<_, farside_cluster::AccessError>((workload, pods.collect::<Vec<_>>()))
        };
        match look.await {
            // With its Site deleted, nothing more will be seen of it.
            Err(farside_cluster::AccessError::NoSecret(_)) => {}
            Err(error) => return unseen(&error),
            // While its Flux object is there, that is the one to name.
            Ok(_) if !members.is_empty() => {}
            Ok((Some(workload), _)) => {
                if workload.is_deleting() { &mut going } else { &mut untouched }
                    .push(workload.reference().to_string())
            }
            Ok((None, pods)) => going.extend(pods.iter().map(|pod| pod.reference().to_string())),
        }
    }
    match (untouched.as_slice(), going.as_slice()) {
        ([], []) => None,
        ([], going) => Some(format!("waiting for these to go: {}", listed(going))),
        (untouched, _) => {
            Some(format!("nobody is deleting {}; delete them, {way_out}", listed(untouched)))
        }
    }
}
