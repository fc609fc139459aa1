//! Finds a function's objects, on the hub or at the sites that it names, and has each judged.

use std::sync::Arc;

use farside_api::app::OWNER;
use farside_api::flux::Access;
use farside_api::nephio::{
    ENGINE_SITE, NfDeploymentSpec, NfDeploymentStatus, NfState, kubeconfig_secret_name,
};
use farside_api::{Object, ObjectRef, READY, is_label, kinds};
use farside_cluster::{AccessError, ClusterError, Objects};
use farside_diagnose::{Earlier, Finding, State, Verdict, judge};
use jiff::Timestamp;

use crate::report::{self, Survey};

pub struct Assessment {
    pub status: NfDeploymentStatus,
    /// The function, with each of its objects as a cause, the worst first.
    pub finding: Finding,
    /// One of its sources has a change that it has not fetched yet.
    pub awaits_source: bool,
    pub(crate) footprints: Vec<farside_diagnose::Footprint>,
    /// `footprints` is all there is: it has objects, none is going, and their sites are in view.
    pub(crate) sees_all: bool,
    /// It is being deleted, and nothing of it remains.
    pub(crate) is_gone: bool,
}

pub(crate) struct Member {
    pub object: Arc<Object>,
    pub verdict: Verdict,
    /// The WorkloadCluster that it delivers to.
    pub cluster: Option<String>,
}

/// A site whose own engine delivers the function, and the namespace of its Flux objects there.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct EngineSite<'a> {
    name: &'a str,
    namespace: &'a str,
}

fn engine_sites(function: &Object) -> Result<Vec<EngineSite<'_>>, String> {
    let mut sites = Vec::new();
    for entry in function.annotation(ENGINE_SITE).into_iter().flat_map(|text| text.split(',')) {
        let (name, namespace) =
            entry.trim().split_once('/').unwrap_or((entry.trim(), function.namespace()));
        if !name.split('.').all(is_label) || !is_label(namespace) {
            return Err(format!(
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
    hub: &impl Objects,
    function: &Object,
    now: Timestamp,
) -> Result<Option<Assessment>, ClusterError> {
    let earlier: NfDeploymentStatus = function.status().unwrap_or_default();
    let survey = match (function.spec::<NfDeploymentSpec>(), engine_sites(function)) {
        // A verdict of ours must not outlive the selector that it came from.
        (Ok(spec), _)
            if !spec.is_delivered_by_flux() && earlier.nfo_nf_deployment_status.is_none() =>
        {
            return Ok(None);
        }
        (Ok(spec), Ok(sites)) => {
            match spec.selector.as_ref().and_then(|selector| selector.unknown_part()) {
                Some(part) => Survey::Invalid(format!(
                    "spec.selector.{part} is not part of a selector; use matchLabels or matchExpressions"
                )),
                None => {
                    Search { function, spec: &spec, earlier: &earlier, now }
                        .run(hub, &sites)
                        .await?
                }
            }
        }
        (Err(error), _) => Survey::Invalid(error.to_string()),
        (_, Err(why)) => Survey::Invalid(why),
    };
    let mut remains = None;
    if function.is_deleting() {
        remains = crate::termination::remains(hub, function, &survey).await;
    }
    Ok(Some(report::report(function, &survey, remains, &earlier, now)))
}

struct Search<'a> {
    function: &'a Object,
    spec: &'a NfDeploymentSpec,
    earlier: &'a NfDeploymentStatus,
    now: Timestamp,
}

fn unknown(name: ObjectRef, message: impl ToString) -> Finding {
    Finding::new(name, State::Delivery(NfState::Unknown), message)
}

impl Search<'_> {
    async fn run(
        &self,
        hub: &impl Objects,
        sites: &[EngineSite<'_>],
    ) -> Result<Survey, ClusterError> {
        let namespace = self.function.namespace();
        let (mut members, mut missing, mut hidden) = (Vec::new(), Vec::new(), Vec::new());
        if sites.is_empty() {
            (members, missing) = self.within(hub, namespace).await?;
            for member in &mut members {
                member.cluster =
                    cluster_of(hub, namespace, member.verdict.kubeconfig.as_deref()).await?;
            }
        }
        for site in sites {
            let name = ObjectRef::new(kinds::WORKLOAD_CLUSTER, namespace, site.name);
            let listed = hub.get(&name).await?;
            let known_as = listed.as_ref().and_then(|listed| listed.text("/spec/clusterName"));
            let access = Access::through(kubeconfig_secret_name(known_as.unwrap_or(site.name)));
            let visit = async {
                Ok::<_, AccessError>(
                    self.within(&hub.target(namespace, &access).await?, site.namespace).await?,
                )
            };
            match visit.await {
                Ok((found, lacking)) if found.is_empty() && lacking.is_empty() => missing.push(unknown(
                    name,
                    format!("the selector matches no HelmRelease or Kustomization in its namespace {}; label them, or correct {ENGINE_SITE}", site.namespace),
                )),
                Ok((found, lacking)) => {
                    missing.extend(lacking);
                    for mut member in found {
                        member.cluster = member.verdict.kubeconfig.is_none().then(|| site.name.into());
                        member.verdict.footprints.iter_mut().flatten().for_each(|footprint| footprint.access = access.clone());
                        members.push(member);
                    }
                }
                Err(error) => hidden.push(unknown(name, error)),
            }
        }
        // An App writes its HelmReleases one after another, so those that exist may not be all.
        let app =
            ObjectRef::new(kinds::APP, namespace, self.function.label(OWNER).unwrap_or_default());
        let is_at_work = |app: &Arc<Object>| {
            app.text("/status/operation/kind").is_some_and(|kind| kind != "remove")
        };
        let coming = hub.get(&app).await?.filter(is_at_work);
        let coming = coming.map(|_| {
            Finding::new(app, State::Delivery(NfState::Deploying), "it is being applied").into()
        });
        Ok(Survey::Found { members, missing, hidden, coming })
    }

    /// The selected objects of one namespace, and those that are named and missing.
    async fn within(
        &self,
        cluster: &impl Objects,
        namespace: &str,
    ) -> Result<(Vec<Member>, Vec<Finding>), ClusterError> {
        let mut selected = Vec::new();
        for kind in [kinds::HELM_RELEASE, kinds::KUSTOMIZATION] {
            selected.extend(
                cluster
                    .list(&kind, namespace, "")
                    .await?
                    .into_iter()
                    .filter(|o| self.spec.selects(o)),
            );
        }
        selected.sort_by_key(|object| object.reference());

        let said = self.earlier.conditions.get(READY).map_or("", |ready| &ready.message);
        let blames = |object: &Arc<Object>| said.starts_with(&format!("{}:", object.reference()));
        let blames_none = !said.starts_with("NFDeployment/") && !selected.iter().any(blames);
        let mut members = Vec::new();
        for object in &selected {
            let blamed = blames_none || blames(object);
            let earlier =
                self.earlier.nfo_nf_deployment_status.map(|state| Earlier { state, blamed });
            let verdict = judge(cluster, object, earlier, self.now).await?;
            members.push(Member { object: object.clone(), verdict, cluster: None });
        }
        let named = self
            .spec
            .named_members()
            .into_iter()
            .map(|(kind, name)| ObjectRef::new(kind, namespace, name));
        let is_found = |name: &ObjectRef| {
            selected.iter().any(|o| o.name() == name.name && o.type_of().is(&name.kind))
        };
        let message = "it does not exist; create it, or take it out of spec.parametersRefs";
        Ok((
            members,
            named.filter(|name| !is_found(name)).map(|name| unknown(name, message)).collect(),
        ))
    }
}

async fn cluster_of(
    hub: &impl Objects,
    namespace: &str,
    secret: Option<&str>,
) -> Result<Option<String>, ClusterError> {
    let Some(secret) = secret else { return Ok(None) };
    if let Some(name) = secret.strip_suffix(&kubeconfig_secret_name(""))
        && hub.get(&ObjectRef::new(kinds::WORKLOAD_CLUSTER, namespace, name)).await?.is_some()
    {
        return Ok(Some(name.into()));
    }
    let clusters = hub.list(&kinds::WORKLOAD_CLUSTER, namespace, "").await?;
    let fits = |name: &str| kubeconfig_secret_name(name) == secret;
    let found = clusters.iter().find(|cluster| cluster.text("/spec/clusterName").is_some_and(fits));
    Ok(found.map(|cluster| cluster.name().into()))
}
