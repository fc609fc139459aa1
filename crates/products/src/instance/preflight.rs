//! What a change must pass before any component is touched: discovery, CRDs, and DPU node labels.

use std::sync::Arc;
use std::time::Duration;

use farside_api::flux::REQUESTED_AT;
use farside_api::product::{ComponentSpec, DpuNodeSpec, Outcome};
use farside_api::{Object, ObjectRef, READY, Result, abbreviated_list, fingerprint, kinds};
use farside_cluster::BackgroundTask;
use serde_json::json;

use super::state::AdmittedSpec;
use super::{RETRY, Reconciliation};
use crate::crds::{Bundle, has_charts};
use crate::discovery::{self, DiscoverySnapshot};
use crate::dpu::{DPU_LABEL, mark_patch, unmark_patch};
use crate::status::{Availability, NotReadyCause, StepResult};
use crate::{CompiledProduct, ResolvedInstance};

const MIN_UNTRUSTED_INTERVAL: Duration = Duration::from_secs(60);
const DEFAULT_INTERVAL: Duration = Duration::from_secs(300);

/// What follows from the discovered facts.
struct Assessment {
    /// Whether discovery lets a change through.
    gate: StepResult,
    components: StepResult<Vec<ComponentSpec>>,
}

impl Reconciliation<'_> {
    /// Admits the spec into the state, unless something blocks it.
    pub(super) async fn preflight(&mut self) -> StepResult {
        let (product_uid, product) = self.find_product().await?;
        let instance = self.instance;
        let spec = self.spec;
        let resolved = product.resolve(instance.name(), instance.namespace(), spec);
        let resolved = resolved.map_err(NotReadyCause::rejected)?;
        self.check_trust(&product)?;
        let nodes = self.observer.list(self.cluster, &kinds::NODE, "", "").await?;
        let is_fresh = self.run_discovery(&product_uid, &nodes);
        let Assessment { gate, components } = self.assess(&resolved, is_fresh);
        let running = self.state.admitted.clone();
        if running.as_ref().is_none_or(|running| running.version != spec.version) {
            gate.clone()?;
        }
        let mut components = components.map_err(|cause| gate.clone().err().unwrap_or(cause))?;

        let crds = self.install_crds(&product_uid, &product).await;
        self.crd_installer.insert(crds).clone()?;
        let mut running_components = running.iter().flat_map(|running| &running.components);
        let was_on_dpus = running_components.any(|component| component.dpu_taint.is_some());
        let uses_dpus = spec.dpu != Some(false) && components.iter().any(|spec| spec.data_plane);
        let is_labelled = nodes.iter().any(|node| node.label(DPU_LABEL) == Some("true"));
        // Losing its last DPU must not move the data plane to the hosts.
        let mut is_on_dpus = uses_dpus && (spec.dpu == Some(true) || was_on_dpus || is_labelled);
        let dpu = &product.spec.dpu;
        if gate.is_ok() {
            let dpus = if uses_dpus { self.mark_dpus(dpu, &nodes).await } else { Ok(vec![]) };
            is_on_dpus |= dpus.as_ref().is_ok_and(|names| !names.is_empty());
            let state = dpus.and_then(|names| match names.len() {
                0 if is_on_dpus => Err(NotReadyCause::Waiting(format!(
                    "no DPU node is known; add one, label it {DPU_LABEL}=true, or set spec.dpu to false"
                ))),
                0 => Ok("the data plane may run on any node".into()),
                count => Ok(format!("the data plane runs on {}", abbreviated_list(&names, count))),
            });
            self.node_labeler.insert(state).clone()?;
        }
        for component in components.iter_mut().filter(|spec| spec.data_plane && is_on_dpus) {
            component.dpu_taint = Some(dpu.taint().into());
        }
        let registry = spec.registry.clone();
        let desired = Some(AdmittedSpec { version: spec.version.clone(), registry, components });
        if desired != running {
            gate?;
            self.state.admitted = desired;
        }
        Ok(())
    }

    /// Rejects a spec that only a trusted namespace may have.
    fn check_trust(&self, product: &CompiledProduct) -> StepResult {
        let interval = self.spec.discovery.interval;
        let action = if self.is_trusted() {
            return Ok(());
        } else if self.spec.full_cleanup {
            "spec.fullCleanup: it"
        } else if has_charts(&product.spec) {
            "spec.registry: taking CRDs from it"
        } else if interval.is_some_and(|interval| interval.0 < MIN_UNTRUSTED_INTERVAL) {
            "spec.discovery.interval: running Jobs on each node more than once a minute"
        } else {
            return Ok(());
        };
        Err(NotReadyCause::Rejected(self.untrusted_message(action)))
    }

    fn untrusted_message(&self, action: &str) -> String {
        let name = self.instance.namespace();
        format!("{action} reaches beyond the namespace {name}, which the operator does not trust")
    }

    fn needs_trust(&self, action: &str) -> NotReadyCause {
        let cause = self.untrusted_message(action);
        NotReadyCause::Failed(format!("{cause}; let an instance in a trusted one do it first"))
    }

    /// Returns whether the state's snapshot was taken since the last change.
    fn run_discovery(&mut self, product_uid: &str, nodes: &[Arc<Object>]) -> bool {
        let settings = &self.spec.discovery;
        if settings.enabled == Some(false) {
            self.cache.discovery = BackgroundTask::default();
            return true;
        }
        let requested_at = self.instance.annotation(REQUESTED_AT);
        let nodes = discovery::nodes_key(nodes);
        let key =
            fingerprint(&json!([self.instance.generation(), requested_at, product_uid, nodes]));
        let jobs = self.reset_jobs("discovery");
        let interval = settings.interval.map_or(DEFAULT_INTERVAL, |interval| interval.0);
        let collect = || async move {
            match jobs.await {
                Ok(jobs) => DiscoverySnapshot::collect_with_jobs(&jobs).await,
                Err(error) => DiscoverySnapshot::failed(error),
            }
        };
        let valid_for = |snapshot: &DiscoverySnapshot| {
            Some(if snapshot.cluster.error.is_some() { interval.min(4 * RETRY) } else { interval })
        };
        let snapshot = self.cache.discovery.outcome(self.observer, key, valid_for, collect);
        self.requeue_at(self.cache.discovery.due());
        let Some(snapshot) = snapshot else { return false };
        let previous = self.state.snapshot.take().unwrap_or_default();
        self.state.snapshot = Some(snapshot.with_fallback(&previous));
        true
    }

    /// Runs the checks, and records their results for the status.
    fn assess(&mut self, resolved: &ResolvedInstance, is_fresh: bool) -> Assessment {
        let settings = &self.spec.discovery;
        let stored = self.state.snapshot.as_ref();
        let components = resolved.components(Some(&stored.cloned().unwrap_or_default().facts()));
        self.planned =
            components.clone().or_else(|_| resolved.components(None)).unwrap_or_default();
        let snapshot = stored.filter(|_| settings.enabled != Some(false));
        let results =
            snapshot.map_or(vec![], |snapshot| resolved.evaluate_checks(snapshot, &self.planned));
        self.discovery_conditions = discovery::conditions(settings, snapshot, &results);
        self.status.checks = discovery::worst_outcomes(&results);
        self.status.hosts = snapshot.map(DiscoverySnapshot::hosts).unwrap_or_default();
        let run = self.cache.discovery.due();
        if run.is_some() && self.cache.logged_run != run {
            self.cache.logged_run = run;
            results.iter().for_each(|result| tracing::info!(object = %self.instance.object_ref(), check = ?result.to_string()));
        }
        let has_failed = results.iter().any(|result| result.outcome == Outcome::Fail);
        let gate = if !is_fresh {
            Err(NotReadyCause::Waiting("waiting for environment discovery".into()))
        } else if has_failed && settings.halt_on_fail != Some(false) {
            let summary = &self.discovery_conditions[0].message;
            Err(NotReadyCause::Failed(format!("environment discovery: {summary}")))
        } else {
            Ok(())
        };
        let components =
            components.map_err(|error| match snapshot.is_none_or(DiscoverySnapshot::is_complete) {
                true => NotReadyCause::rejected(error),
                false => NotReadyCause::Waiting(format!("some facts are unknown; {error}")),
            });
        Assessment { gate, components }
    }

    fn fetch_crds(&mut self, uid: &str, product: &Arc<CompiledProduct>) -> StepResult<Arc<Bundle>> {
        let product = product.clone();
        let registry = self.registry();
        let key = fingerprint(&json!([uid, self.spec.registry]));
        let fetch = || async move { Bundle::fetch(&product.spec, &registry).await.map(Arc::new) };
        let valid_for = |fetched: &Result<_>| fetched.is_err().then_some(RETRY);
        let bundle = self.cache.fetch_crds.outcome(self.observer, key, valid_for, fetch);
        let bundle = bundle.ok_or(NotReadyCause::Waiting("fetching its CRDs".into()))?;
        bundle.map_err(NotReadyCause::failed)
    }

    /// The Job runs only when there is something to write. `uid` is the Product's.
    async fn install_crds(&mut self, uid: &str, product: &Arc<CompiledProduct>) -> Availability {
        let required = match self.state.crds.clone().filter(|(stored_uid, _)| stored_uid == uid) {
            Some((_, required)) => required,
            None if has_charts(&product.spec) => self.fetch_crds(uid, product)?.needs.clone(),
            None => Bundle::from_inline(&product.spec).map_err(NotReadyCause::rejected)?.needs,
        };
        self.state.crds = Some((uid.into(), required.clone()));
        self.status.crds = required.crds.iter().map(|crd| crd.name.clone()).collect();
        let mut installed = Vec::new();
        for crd in &required.crds {
            let name = ObjectRef::new(kinds::CRD, "", &crd.name);
            installed.extend(self.observer.get(self.cluster, &name).await?);
        }
        let writes = required.plan(&installed).map_err(NotReadyCause::failed)?;
        if writes.is_empty() {
            self.cache.install_crds = BackgroundTask::default();
            let pending = installed.iter().find(|crd| !crd.conditions().is_true("Established"));
            let Some(crd) = pending else { return Ok(String::new()) };
            let name = crd.object_ref();
            return Err(match crd.conditions().get("NamesAccepted").filter(|c| !c.is_true()) {
                Some(conflict) => NotReadyCause::Failed(format!("{name}: {}", conflict.message)),
                None => NotReadyCause::Waiting(format!("waiting for {name} to be served")),
            });
        }
        let exists = |name: &str| installed.iter().any(|crd| crd.name() == name);
        if let Some(crd) = writes.iter().find(|crd| !self.is_trusted() && exists(&crd.name)) {
            return Err(self.needs_trust(&format!("upgrading the CRD {}", crd.name)));
        }
        let bundle = self.fetch_crds(uid, product)?;
        let jobs = self.reset_jobs("crds");
        let install = || async move { bundle.install_with_job(&jobs.await?).await };
        let task = &mut self.cache.install_crds;
        Err(match task.outcome(self.observer, uid.into(), |_| Some(4 * RETRY), install) {
            Some(Err(error)) => {
                NotReadyCause::failed(error.context("the installer of CRDs failed"))
            }
            _ => NotReadyCause::Waiting("installing its CRDs".into()),
        })
    }

    /// Labels and taints the DPU nodes, and returns their names.
    async fn mark_dpus(&self, dpu: &DpuNodeSpec, nodes: &[Arc<Object>]) -> StepResult<Vec<String>> {
        let discovered = |node: &Object| self.state.snapshot.as_ref()?.nodes.get(node.name());
        let is_dpu = |node: &&Arc<Object>| match node.label(DPU_LABEL) {
            Some(label) => label == "true",
            None => discovered(node).is_some_and(|node| node.is_dpu()),
        };
        let dpus: Vec<_> = nodes.iter().filter(is_dpu).collect();
        let is_unknown = |node: &&Arc<Object>| {
            node.conditions().is_true(READY)
                && node.label(DPU_LABEL).is_none()
                && discovered(node).is_none_or(|node| node.host.facts.is_none())
        };
        // A DPU that is tainted late would keep the pods that had landed on it.
        if self.state.admitted.is_none()
            && self.spec.discovery.enabled != Some(false)
            && self.spec.discovery.halt_on_fail != Some(false)
            && let Some(name) = nodes.iter().find(is_unknown).map(|node| node.name())
        {
            return Err(NotReadyCause::Waiting(format!(
                "discovery cannot tell whether {name} is a DPU; fix its Job, or give it the label {DPU_LABEL}"
            )));
        }
        // Where every node is a DPU, a taint would leave the rest nowhere to run.
        let needs_taint = dpus.len() < nodes.len();

        let marks =
            dpus.iter().filter_map(|&node| Some((node, mark_patch(node, dpu, needs_taint)?)));
        let opted_out = nodes.iter().filter(|node| node.label(DPU_LABEL) == Some("false"));
        let unmarks = opted_out.filter_map(|node| Some((node, unmark_patch(node)?)));
        for (node, patch) in Vec::from_iter(marks.chain(unmarks)) {
            if !self.is_trusted() {
                return Err(self.needs_trust(&format!("marking the node {}", node.name())));
            }
            self.cluster.merge_patch(&node.object_ref(), &patch).await?;
        }
        Ok(dpus.iter().map(|node| node.name().into()).collect())
    }
}
