//! Gathers what bears on one Flux object: its source, and its workloads at the site.

use std::collections::BTreeSet;
use std::sync::Arc;

use farside_api::flux::{
    Access, HealthCheck, HelmReleaseSpec, Inventory, KUSTOMIZATION_NAME, KUSTOMIZATION_NAMESPACE,
    ReleaseAddress, SQL_STORAGE, SourceRef,
};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::health::Status;
use farside_cluster::helm_storage::{RECENT_RECORDS, Release};
use farside_cluster::{AccessError, ClusterError, Objects};
use jiff::Timestamp;
use serde::de::DeserializeOwned;

use super::Footprint;
use crate::local::is_local;
use crate::workload::{Rollout, WORKLOADS, is_owner, is_workload, operated, rollout};
use crate::{Finding, HealthRules, LocalFunction, State, examine, health};

pub(super) struct Snapshot<'a> {
    pub object: &'a Object,
    pub source: Option<Arc<Object>>,
    pub site: Site,
    pub delivered: Delivered,
}

#[derive(Default)]
pub(super) struct Delivered {
    pub footprints: Vec<Footprint>,
    pub locals: Vec<LocalFunction>,
}

pub(super) enum Site {
    Unreachable(String),
    /// Its kubeconfig is missing or lacks a right.
    Closed(String),
    /// Files that hold none of the workloads.
    Unseen,
    /// The workloads that are not healthy, those with a known cause first.
    Seen(Vec<Trouble>),
}

pub(super) struct Trouble {
    pub finding: Finding,
    pub rollout: Rollout,
}

/// Each field is read alone, so that one which does not decode hides no other.
fn field<T: DeserializeOwned>(object: &Object, pointer: &str) -> Option<T> {
    T::deserialize(object.at(pointer)?).ok()
}

pub(super) async fn snapshot<'a>(
    hub: &impl Objects,
    object: &'a Object,
    now: Timestamp,
) -> Result<Snapshot<'a>, ClusterError> {
    let pointers = ["/spec/sourceRef", "/spec/chart/spec/sourceRef", "/spec/chartRef"];
    let source = (pointers.iter().find_map(|pointer| field::<SourceRef>(object, pointer)))
        .map(|source| source.seen_from(object.namespace()))
        .filter(|source| crate::is_flux_source(&source.kind))
        .filter(|source| hub.may_refer(&object.reference(), source));
    // Flux reports a chart that is missing on a HelmChart, which it makes beside the repository.
    let chart =
        source.as_ref().zip(object.text("/status/helmChart")).and_then(|(source, chart)| {
            let name = chart.strip_prefix(&source.namespace)?.strip_prefix('/')?;
            Some(ObjectRef::new(kinds::HELM_CHART, &source.namespace, name))
        });
    let mut sources = Vec::new();
    for name in source.iter().chain(&chart) {
        sources.extend(hub.get(name).await?);
    }
    let is_unready = |source: &&Arc<Object>| !source.conditions().is_true(farside_api::READY);
    let source = sources.iter().find(is_unready).or(sources.first()).cloned();
    let (mut access, mut delivered) = (Access::of(object), Delivered::default());
    // One set of watches serves a site, whatever accounts its functions are delivered as.
    access.service_account_name.take_if(|_| access.kube_config.is_some());
    let visit = async {
        let site = hub.target(object.namespace(), &access).await?;
        Ok(workloads(&site, object, &access, now, &mut delivered).await?)
    };
    let site = visit.await.unwrap_or_else(|error| match error {
        AccessError::Cluster(ClusterError::Unreachable { .. }) => {
            Site::Unreachable(error.to_string())
        }
        _ => Site::Closed(error.to_string()),
    });
    Ok(Snapshot { object, source, site, delivered })
}

async fn workloads<O: Objects>(
    site: &O,
    object: &Object,
    access: &Access,
    now: Timestamp,
    delivered: &mut Delivered,
) -> Result<Site, ClusterError> {
    // Rules that do not compile stall the object, which is then judged by that.
    let rules = HealthRules::of(object).unwrap_or_default();
    // Helm's records are Secrets. Someone who may not read those goes by the marks on workloads.
    let (mut names, by_marks) = match delivered_by(site, object, &rules).await {
        Err(ClusterError::Refused { code: 403, .. }) if site.witness().is_some() => {
            (BTreeSet::new(), true)
        }
        names => (names?, !O::COMPLETE),
    };
    if by_marks {
        let namespace = if O::COMPLETE { address(object).namespace } else { String::new() };
        for kind in WORKLOADS.iter().chain([&kinds::NF_DEPLOYMENT]) {
            let found = site.list(kind, &namespace, "").await?;
            names.extend(found.iter().filter(|w| is_marked(w, object)).map(|w| w.reference()));
        }
    }
    let (mut troubles, mut any_seen) = (Vec::new(), O::COMPLETE);
    for name in names {
        let mut found = site.get(&name).await?;
        if name.kind.is(&kinds::NF_DEPLOYMENT)
            && found.as_deref().is_some_and(|found| !is_local(found))
        {
            // Files hold the hub's object and the site's, often under one name.
            let same = site.list(&name.kind, &name.namespace, "").await?;
            found = same.into_iter().find(|other| other.name() == name.name && is_local(other));
            if found.is_none() {
                continue;
            }
        }
        let Some(workload) = found else {
            // Jobs and pods may be cleared away once they have run.
            if O::COMPLETE && !name.kind.is(&kinds::JOB) && !name.kind.is(&kinds::POD) {
                let finding =
                    Finding::new(name, State::Health(Status::InProgress), "it does not exist");
                troubles.push(Trouble { finding, rollout: Rollout::Unknown });
            }
            continue;
        };
        any_seen = true;
        // A health check may name what someone else delivers.
        if (is_workload(&name.kind) || name.kind.is_custom())
            && (!object.type_of().is(&kinds::KUSTOMIZATION) || is_marked(&workload, object))
        {
            let operated = operated(site, &workload).await.unwrap_or_default();
            let owned = operated.iter().filter(|operated| is_owner(&workload, operated));
            delivered
                .footprints
                .extend([&workload].into_iter().chain(owned).map(|w| Footprint::of(w, access)));
        }
        let finding = examine(site, &workload, &rules, now).await;
        if is_local(&workload) {
            let health = health(site, &workload, &rules, now).await;
            if !delivered.locals.iter().any(|local| local.name == workload.reference()) {
                delivered.locals.push(LocalFunction::of(&workload, &health, finding));
            }
        } else if finding.state != State::Health(Status::Current) {
            troubles.push(Trouble { finding, rollout: rollout(&workload) });
        }
    }
    troubles.sort_by_key(|trouble| trouble.finding.causes.is_empty());
    Ok(if any_seen { Site::Seen(troubles) } else { Site::Unseen })
}

async fn delivered_by(
    site: &impl Objects,
    object: &Object,
    rules: &HealthRules,
) -> Result<BTreeSet<ObjectRef>, ClusterError> {
    // Flux's own objects are left out, as each of their routine passes reads as InProgress.
    let is_judged = |name: &ObjectRef| {
        let is_vendors = name.kind.is_custom() && !name.kind.group().ends_with(".fluxcd.io");
        is_workload(&name.kind) || is_vendors || rules.covers(&name.kind)
    };
    if object.type_of().is(&kinds::KUSTOMIZATION) {
        let checks = field::<Vec<HealthCheck>>(object, "/spec/healthChecks").into_iter().flatten();
        let checks = checks.filter(|_| field(object, "/spec/wait") != Some(true));
        let namespace = target_namespace(object).unwrap_or(object.namespace());
        let applied = inventory(object).into_iter().filter(is_judged);
        return Ok(applied.chain(checks.map(|check| check.seen_from(namespace))).collect());
    }
    if object.annotation(SQL_STORAGE).is_some() {
        return Ok(inventory(object).into_iter().filter(is_judged).collect());
    }
    let address = address(object);
    let records = site.list(&kinds::SECRET, &address.storage_namespace, RECENT_RECORDS).await?;
    let Some(release) = Release::latest(records.iter().map(Arc::as_ref), &address.name)? else {
        return Ok(BTreeSet::new());
    };
    let hooks = release.unfinished_hooks()?.into_iter().filter(|hook| is_workload(&hook.kind));
    Ok(release.objects()?.into_iter().filter(is_judged).chain(hooks).collect())
}

/// Whether Flux or Helm marked `workload` as this object's.
fn is_marked(workload: &Object, object: &Object) -> bool {
    let labelled = |name, namespace| {
        workload.label(name) == Some(object.name())
            && workload.label(namespace).is_none_or(|found| found == object.namespace())
    };
    if object.type_of().is(&kinds::KUSTOMIZATION) {
        return labelled(KUSTOMIZATION_NAME, KUSTOMIZATION_NAMESPACE);
    }
    let release = address(object);
    labelled("helm.toolkit.fluxcd.io/name", "helm.toolkit.fluxcd.io/namespace")
        || (workload.annotation("meta.helm.sh/release-name") == Some(&release.name)
            && workload.annotation("meta.helm.sh/release-namespace") == Some(&release.namespace))
}

fn inventory(object: &Object) -> Vec<ObjectRef> {
    field::<Inventory>(object, "/status/inventory").unwrap_or_default().objects()
}

fn target_namespace(object: &Object) -> Option<&str> {
    object.text("/spec/targetNamespace").filter(|namespace| !namespace.is_empty())
}

fn address(object: &Object) -> ReleaseAddress {
    let spec = HelmReleaseSpec {
        release_name: field(object, "/spec/releaseName"),
        target_namespace: field(object, "/spec/targetNamespace"),
        storage_namespace: field(object, "/spec/storageNamespace"),
        ..HelmReleaseSpec::default()
    };
    spec.address(&object.reference())
}

/// The namespaces that the object delivers into.
pub(super) fn namespaces(object: &Object) -> BTreeSet<String> {
    let mut namespaces: BTreeSet<String> = match target_namespace(object) {
        Some(namespace) => [namespace.into()].into(),
        None if object.type_of().is(&kinds::HELM_RELEASE) => [object.namespace().into()].into(),
        None => inventory(object).into_iter().map(|applied| applied.namespace).collect(),
    };
    namespaces.remove("");
    namespaces
}
