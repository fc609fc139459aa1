//! Finds a function's objects, on the hub or at the sites that it names, and assesses each.

use std::sync::Arc;

use farside_api::app::{OWNER, OperationKind};
use farside_api::flux::Access;
use farside_api::nephio::{
    ENGINE_SITE, NfDeploymentSpec, NfDeploymentStatus, NfState, WorkloadClusterSpec,
    kubeconfig_secret_name,
};
use farside_api::{LabelSelector, Object, ObjectRef, is_dns_label, kinds};
use farside_cluster::{AccessError, ObjectReader, Result};
use farside_diagnose::{Finding, PreviousState, State, assess_flux_object};
use jiff::Timestamp;

use crate::report::{Assessment, report};
use crate::selection::{SelectedObject, Selection};

farside_api::views! {
    struct AppStatus { operation: Operation }
    struct Operation { kind: Option<OperationKind> }
}

/// A site whose own engine delivers the function, and the namespace of its Flux objects there.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct EngineSite<'a> {
    name: &'a str,
    namespace: &'a str,
}

fn engine_sites(function: &Object) -> farside_api::Result<Vec<EngineSite<'_>>> {
    let mut sites = Vec::new();
    for entry in function.annotation(ENGINE_SITE).into_iter().flat_map(|text| text.split(',')) {
        let (name, namespace) =
            entry.trim().split_once('/').unwrap_or((entry.trim(), function.namespace()));
        if !name.split('.').all(is_dns_label) || !is_dns_label(namespace) {
            return Err(farside_api::permanent!(
                "the annotation {ENGINE_SITE} holds {entry:?}; write it as SITE or SITE/NAMESPACE, with commas between several"
            ));
        }
        sites.push(EngineSite { name, namespace });
    }
    sites.sort();
    sites.dedup();
    Ok(sites)
}

/// `None` for a function whose status is its provider's to write.
pub async fn assess(
    hub: &impl ObjectReader,
    function: &Object,
    now: Timestamp,
) -> Result<Option<Assessment>> {
    let previous: NfDeploymentStatus = function.status().unwrap_or_default();
    let invalid = |why: String| Selection { spec_error: Some(why), ..Selection::default() };
    // A status of ours must not outlive the selector that it came from.
    let has_our_status = previous.nfo_nf_deployment_status.is_some();
    let selection = match (function.spec::<NfDeploymentSpec>(), engine_sites(function)) {
        (Ok(spec), _) if !spec.is_delivered_by_flux() && !has_our_status => return Ok(None),
        (Ok(spec), Ok(sites)) => match spec.selector.as_ref().map(LabelSelector::check) {
            Some(Err(error)) => invalid(format!("spec.selector.{error}")),
            _ => Selector { function, spec, previous: &previous, now }.run(hub, &sites).await?,
        },
        (Err(error), _) => invalid(error.to_string()),
        (_, Err(error)) => invalid(error.to_string()),
    };
    let mut remains = None;
    if function.is_deleting() {
        remains = crate::termination::remains(hub, function, &selection).await;
    }
    Ok(Some(report(function, &selection, remains, &previous, now)))
}

struct Selector<'a> {
    function: &'a Object,
    spec: NfDeploymentSpec,
    previous: &'a NfDeploymentStatus,
    now: Timestamp,
}

fn unknown(name: ObjectRef, message: impl ToString) -> Finding {
    Finding::new(name, State::Delivery(NfState::Unknown), message)
}

impl Selector<'_> {
    async fn run(&self, hub: &impl ObjectReader, sites: &[EngineSite<'_>]) -> Result<Selection> {
        let namespace = self.function.namespace();
        let mut selection = Selection::default();
        if sites.is_empty() {
            selection = self.select_in(hub, namespace).await?;
            for member in &mut selection.members {
                member.cluster =
                    cluster_of(hub, namespace, member.health.kubeconfig.as_deref()).await?;
            }
        }
        for site in sites {
            let name = ObjectRef::new(kinds::WORKLOAD_CLUSTER, namespace, site.name);
            let listed = hub.get(&name).await?;
            let known_as = listed.as_deref().and_then(cluster_name);
            let secret = kubeconfig_secret_name(known_as.as_deref().unwrap_or(site.name));
            let access = Access::with_kubeconfig(secret);
            let visit = async {
                let cluster = hub.target(namespace, &access).await?;
                Ok::<_, AccessError>(self.select_in(&cluster, site.namespace).await?)
            };
            let found = match visit.await {
                Ok(found) => found,
                Err(error) => {
                    selection.unreachable_sites.push(unknown(name, error));
                    continue;
                }
            };
            if found.members.is_empty() && found.missing.is_empty() {
                selection.missing.push(unknown(name, format!("the selector matches no HelmRelease or Kustomization in its namespace {}; label them, or correct {ENGINE_SITE}", site.namespace)));
            }
            selection.missing.extend(found.missing);
            for mut member in found.members {
                member.cluster = member.health.kubeconfig.is_none().then(|| site.name.into());
                for workload in member.health.workloads.iter_mut().flatten() {
                    workload.access = access.clone();
                }
                // The command would go to the hub, and the object is at the site.
                member.health.finding.advice = None;
                selection.members.push(member);
            }
        }
        // An App writes its HelmReleases one after another, so those that exist may not be all.
        let app =
            ObjectRef::new(kinds::APP, namespace, self.function.label(OWNER).unwrap_or_default());
        let operation =
            hub.get(&app).await?.and_then(|app| app.status_view::<AppStatus>().operation.kind);
        let applying =
            Finding::new(app, State::Delivery(NfState::Deploying), "it is being applied");
        selection.applying_app =
            operation.filter(|kind| *kind != OperationKind::Remove).and(Some(applying));
        Ok(selection)
    }

    /// The selected objects of one namespace, and those that are named and missing.
    async fn select_in(&self, cluster: &impl ObjectReader, namespace: &str) -> Result<Selection> {
        let mut selected = Vec::new();
        for kind in [kinds::HELM_RELEASE, kinds::KUSTOMIZATION] {
            selected.extend(cluster.list(&kind, namespace, "").await?);
        }
        selected.retain(|object| self.spec.selects(object));
        selected.sort_by_key(|object| object.object_ref());

        let cause = self.previous.root_cause.as_ref();
        let culprit = cause.map_or("", |cause| cause.chain.last().unwrap_or(&cause.object));
        let blames = |object: &Arc<Object>| culprit == object.object_ref().to_string();
        let blames_none = !culprit.starts_with("NFDeployment/") && !selected.iter().any(blames);
        let mut members = Vec::new();
        for object in &selected {
            let was_cause = blames_none || blames(object);
            let state = self.previous.nfo_nf_deployment_status;
            let previous = state.map(|state| PreviousState { state, was_cause });
            let health = assess_flux_object(cluster, object, previous, self.now).await?;
            members.push(SelectedObject { object: object.clone(), health, cluster: None });
        }
        let mut missing = Vec::new();
        let message = "it does not exist; create it, or take it out of spec.parametersRefs";
        for (kind, name) in self.spec.referenced_objects() {
            if !selected.iter().any(|object| object.name() == name && object.gvk().is(&kind)) {
                missing.push(unknown(ObjectRef::new(kind, namespace, name), message));
            }
        }
        Ok(Selection { members, missing, ..Selection::default() })
    }
}

async fn cluster_of(
    hub: &impl ObjectReader,
    namespace: &str,
    secret: Option<&str>,
) -> Result<Option<String>> {
    let Some(secret) = secret else { return Ok(None) };
    if let Some(name) = secret.strip_suffix(&kubeconfig_secret_name(""))
        && hub.get(&ObjectRef::new(kinds::WORKLOAD_CLUSTER, namespace, name)).await?.is_some()
    {
        return Ok(Some(name.into()));
    }
    let clusters = hub.list(&kinds::WORKLOAD_CLUSTER, namespace, "").await?;
    let fits = |name: String| kubeconfig_secret_name(&name) == secret;
    let found = clusters.iter().find(|cluster| cluster_name(cluster).is_some_and(fits));
    Ok(found.map(|cluster| cluster.name().into()))
}

fn cluster_name(workload_cluster: &Object) -> Option<String> {
    workload_cluster.spec_view::<WorkloadClusterSpec>().cluster_name
}
