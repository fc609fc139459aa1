//! Gathers what bears on one Flux object: its source, and its workloads at the site.

use std::collections::BTreeSet;
use std::sync::Arc;

use farside_api::flux::{
    Access, HelmReleaseSpec, KUSTOMIZATION_NAME, KUSTOMIZATION_NAMESPACE, ReleaseAddress,
    SQL_STORAGE, non_empty,
};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::health::Status;
use farside_cluster::helm_storage::{RECENT_RECORDS, Release};
use farside_cluster::{AccessError, ClusterError, ObjectReader, Result};
use jiff::Timestamp;

use super::view::{FluxObject, InventoryStatus};
use crate::local::is_local;
use crate::workload::{
    RolloutProgress, WORKLOADS, is_owner, is_workload, owned_workloads, rollout,
};
use crate::{Finding, HealthRules, LocalFunction, State, WorkloadRef, assess_object, health};

pub(super) struct Snapshot<'a> {
    pub object: &'a Object,
    pub view: FluxObject,
    pub source: Option<Arc<Object>>,
    pub site: SiteView,
    pub workloads: Vec<WorkloadRef>,
    pub locals: Vec<LocalFunction>,
}

pub(super) enum SiteView {
    Unreachable(String),
    /// Its kubeconfig is missing or lacks a right.
    Denied(String),
    /// Files that hold none of the workloads.
    Unseen,
    /// The workloads that are not healthy, those with a known cause first.
    Seen(Vec<UnhealthyWorkload>),
}

pub(super) struct UnhealthyWorkload {
    pub finding: Finding,
    pub rollout: RolloutProgress,
}

pub(super) async fn snapshot<'a>(
    hub: &impl ObjectReader,
    object: &'a Object,
    now: Timestamp,
) -> Result<Snapshot<'a>> {
    let view: FluxObject = object.view();
    let spec = &view.spec;
    let source = spec.source_ref.as_ref().or(spec.chart.spec.source_ref.as_ref());
    let source = source
        .or(spec.chart_ref.as_ref())
        .map(|source| source.resolve(object.namespace()))
        .filter(|source| crate::is_flux_source(&source.kind))
        .filter(|source| hub.may_refer(&object.object_ref(), source));
    // Flux reports a chart that is missing on a HelmChart, which it makes beside the repository.
    let chart = source.as_ref().zip(view.status.helm_chart.as_ref()).and_then(|(source, chart)| {
        let name = chart.strip_prefix(&source.namespace)?.strip_prefix('/')?;
        Some(ObjectRef::new(kinds::HELM_CHART, &source.namespace, name))
    });
    let mut sources = Vec::new();
    for name in source.iter().chain(&chart) {
        sources.extend(hub.get(name).await?);
    }
    let is_unready = |source: &&Arc<Object>| !source.conditions().is_true(farside_api::READY);
    let source = sources.iter().find(is_unready).or(sources.first()).cloned();
    let mut access = Access::from_object(object);
    // One set of watches serves a site, whatever accounts its functions are delivered as.
    access.service_account_name.take_if(|_| access.kube_config.is_some());
    let mut snapshot = Snapshot {
        object,
        view,
        source,
        site: SiteView::Unseen,
        workloads: vec![],
        locals: vec![],
    };
    let read_site = async {
        let site = hub.target(object.namespace(), &access).await?;
        Ok(snapshot.read_workloads(&site, &access, now).await?)
    };
    let site = read_site.await.unwrap_or_else(|error| match error {
        AccessError::Cluster(ClusterError::Unreachable { .. }) => {
            SiteView::Unreachable(error.to_string())
        }
        _ => SiteView::Denied(error.to_string()),
    });
    Ok(Snapshot { site, ..snapshot })
}

impl Snapshot<'_> {
    async fn read_workloads<O: ObjectReader>(
        &mut self,
        site: &O,
        access: &Access,
        now: Timestamp,
    ) -> Result<SiteView> {
        // Rules that do not compile stall the object, which is then reported.
        let rules = HealthRules::from_object(self.object).unwrap_or_default();
        // Helm's records are Secrets. Someone who may not read those goes by the marks on workloads.
        let (mut names, by_labels) = match self.delivered(site, &rules).await {
            Err(ClusterError::Refused { code: 403, .. }) if site.cluster_for_logs().is_some() => {
                (BTreeSet::new(), true)
            }
            names => (names?, !O::COMPLETE),
        };
        if by_labels {
            let namespace = if O::COMPLETE { self.address().namespace } else { String::new() };
            for kind in WORKLOADS.iter().chain([&kinds::NF_DEPLOYMENT]) {
                let found = site.list(kind, &namespace, "").await?;
                names.extend(found.iter().filter(|w| self.is_marked(w)).map(|w| w.object_ref()));
            }
        }
        let mut unhealthy = Vec::new();
        let mut any_seen = O::COMPLETE;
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
                    unhealthy
                        .push(UnhealthyWorkload { finding, rollout: RolloutProgress::Unknown });
                }
                continue;
            };
            any_seen = true;
            // A health check may name what someone else delivers.
            if (is_workload(&name.kind) || name.kind.is_custom())
                && (!self.object.gvk().is(&kinds::KUSTOMIZATION) || self.is_marked(&workload))
            {
                let operated = owned_workloads(site, &workload).await.unwrap_or_default();
                let owned = operated.iter().filter(|operated| is_owner(&workload, operated));
                let all = [&workload].into_iter().chain(owned);
                self.workloads.extend(all.map(|w| WorkloadRef::new(w, access)));
            }
            let finding = assess_object(site, &workload, &rules, now).await;
            if is_local(&workload) {
                let health = health(site, &workload, &rules, now).await;
                if !self.locals.iter().any(|local| local.name == workload.object_ref()) {
                    self.locals.push(LocalFunction::new(&workload, &health, finding));
                }
            } else if finding.state != State::Health(Status::Current) {
                unhealthy.push(UnhealthyWorkload { finding, rollout: rollout(&workload) });
            }
        }
        unhealthy.sort_by_key(|workload| workload.finding.causes.is_empty());
        Ok(if any_seen { SiteView::Seen(unhealthy) } else { SiteView::Unseen })
    }

    async fn delivered(
        &self,
        site: &impl ObjectReader,
        rules: &HealthRules,
    ) -> Result<BTreeSet<ObjectRef>> {
        let Self { object, view: FluxObject { spec, .. }, .. } = self;
        // Flux's own objects are left out, as each of their routine passes reads as InProgress.
        let is_checked = |name: &ObjectRef| {
            let is_vendors = name.kind.is_custom() && !name.kind.group().ends_with(".fluxcd.io");
            is_workload(&name.kind) || is_vendors || rules.covers(&name.kind)
        };
        if object.gvk().is(&kinds::KUSTOMIZATION) {
            let checks = spec.health_checks.iter().filter(|_| !spec.wait);
            let namespace = non_empty(&spec.target_namespace).unwrap_or(object.namespace());
            let applied = self.inventory().into_iter().filter(is_checked);
            return Ok(applied.chain(checks.map(|check| check.resolve(namespace))).collect());
        }
        if object.annotation(SQL_STORAGE).is_some() {
            return Ok(self.inventory().into_iter().filter(is_checked).collect());
        }
        let address = self.address();
        let records = site.list(&kinds::SECRET, &address.storage_namespace, RECENT_RECORDS).await?;
        let Some(release) = Release::latest(records.iter().map(Arc::as_ref), &address.name)? else {
            return Ok(BTreeSet::new());
        };
        let hooks = release.unfinished_hooks()?.into_iter().filter(|hook| is_workload(&hook.kind));
        Ok(release.objects()?.into_iter().filter(is_checked).chain(hooks).collect())
    }

    /// Whether Flux or Helm marked `workload` as this object's.
    fn is_marked(&self, workload: &Object) -> bool {
        let object = self.object;
        let labelled = |name, namespace| {
            workload.label(name) == Some(object.name())
                && workload.label(namespace).is_none_or(|found| found == object.namespace())
        };
        if object.gvk().is(&kinds::KUSTOMIZATION) {
            return labelled(KUSTOMIZATION_NAME, KUSTOMIZATION_NAMESPACE);
        }
        let release = self.address();
        labelled("helm.toolkit.fluxcd.io/name", "helm.toolkit.fluxcd.io/namespace")
            || (workload.annotation("meta.helm.sh/release-name") == Some(&release.name)
                && workload.annotation("meta.helm.sh/release-namespace")
                    == Some(&release.namespace))
    }

    fn inventory(&self) -> Vec<ObjectRef> {
        self.object.status_view::<InventoryStatus>().inventory.objects()
    }

    fn address(&self) -> ReleaseAddress {
        let spec = &self.view.spec;
        let spec = HelmReleaseSpec {
            release_name: spec.release_name.clone(),
            target_namespace: spec.target_namespace.clone(),
            storage_namespace: spec.storage_namespace.clone(),
            ..HelmReleaseSpec::default()
        };
        spec.address(&self.object.object_ref())
    }

    /// The namespaces that the object delivers into.
    pub fn namespaces(&self) -> BTreeSet<String> {
        let object = self.object;
        let mut namespaces: BTreeSet<String> = match non_empty(&self.view.spec.target_namespace) {
            Some(namespace) => [namespace.into()].into(),
            None if object.gvk().is(&kinds::HELM_RELEASE) => [object.namespace().into()].into(),
            None => self.inventory().into_iter().map(|applied| applied.namespace).collect(),
        };
        namespaces.remove("");
        namespaces
    }
}
