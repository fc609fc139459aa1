//! What a change must pass before any part is touched: discovery, CRDs, and the nodes' marks.

use std::sync::Arc;
use std::time::Duration;

use farside_api::flux::REQUESTED_AT;
use farside_api::product::{ComponentSpec, Outcome};
use farside_api::{Object, ObjectRef, READY, fingerprint, kinds, some_of};
use farside_cluster::Errand;
use serde_json::json;

use super::record::Delivered;
use super::{Pass, RETRY};
use crate::crds::{Bundle, has_charts};
use crate::discovery::{self, Survey};

use crate::placement::{DPU, mark, unmark};
use crate::standing::{Availability, Short};
use crate::{Order, Recipe};

const TENANTS_INTERVAL: Duration = Duration::from_secs(60);
const USUAL_INTERVAL: Duration = Duration::from_secs(300);

impl Pass<'_> {
    /// Puts the spec in the record, unless something holds it back.
    pub(super) async fn advance(&mut self) -> Result<(), Short> {
        let (uid, recipe) = self.recipe().await?;
        let (instance, spec) = (self.instance, self.spec);
        let order =
            recipe.order(instance.name(), instance.namespace(), spec).map_err(Short::Refused)?;
        let untrusted = |what: &str| {
            Err(Short::Refused(format!(
                "{what} reaches beyond the namespace {}, which the operator does not trust",
                instance.namespace()
            )))
        };
        match self.is_trusted() {
            false if spec.full_cleanup => return untrusted("spec.fullCleanup: it"),
            false if has_charts(&recipe.spec) => {
                return untrusted("spec.registry: taking CRDs from it");
            }
            false if spec.discovery.interval.is_some_and(|own| own.0 < TENANTS_INTERVAL) => {
                return untrusted(
                    "spec.discovery.interval: running Jobs on each node more than once a minute",
                );
            }
            _ => {}
        }
        let nodes = self.observer.list(self.cluster, &kinds::NODE, "", "").await?;
        let is_fresh = self.discover(&uid, &nodes);
        let (gate, components) = self.judge(&order, is_fresh);
        let running = self.record.delivered.clone();
        if running.as_ref().is_none_or(|running| running.version != spec.version) {
            gate.clone()?;
        }
        let mut components = components.map_err(|short| gate.clone().err().unwrap_or(short))?;

        let crds = self.install_crds(&uid, &recipe).await;
        self.installer.insert(crds).clone()?;
        let was_on_dpus =
            running.iter().flat_map(|own| &own.components).any(|own| own.dpu_taint.is_some());
        let uses_dpus = spec.dpu != Some(false) && components.iter().any(|own| own.data_plane);
        let is_labelled = nodes.iter().any(|node| node.label(DPU) == Some("true"));
        // Losing its last DPU must not move the data plane to the hosts.
        let mut is_on_dpus = uses_dpus && (spec.dpu == Some(true) || was_on_dpus || is_labelled);
        if gate.is_ok() {
            let marked =
                if uses_dpus { self.mark_nodes(&recipe, &nodes).await } else { Ok(Vec::new()) };
            is_on_dpus |= marked.as_ref().is_ok_and(|names| !names.is_empty());
            let state = marked.and_then(|names| match &names[..] {
                [] if is_on_dpus => Err(Short::Waiting(format!(
                    "no DPU node is known; add one, label it {DPU}=true, or set spec.dpu to false"
                ))),
                [] => Ok("the data plane may run on any node".into()),
                _ => Ok(format!("the data plane runs on {}", some_of(&names, names.len()))),
            });
            self.labeler.insert(state).clone()?;
        }
        for own in components.iter_mut().filter(|own| own.data_plane && is_on_dpus) {
            own.dpu_taint = Some(recipe.spec.dpu.taint().into());
        }
        let wanted = Some(Delivered {
            version: spec.version.clone(),
            registry: spec.registry.clone(),
            components,
        });
        if wanted != running {
            gate?;
            self.record.delivered = wanted;
        }
        Ok(())
    }

    /// Whether the record's facts are from since the last change.
    fn discover(&mut self, product: &str, nodes: &[Arc<Object>]) -> bool {
        let settings = &self.spec.discovery;
        if settings.enabled == Some(false) {
            self.memory.survey = Errand::default();
            return true;
        }
        let key = fingerprint(&json!([
            self.instance.generation(),
            self.instance.annotation(REQUESTED_AT),
            product,
            discovery::outline(nodes)
        ]));
        let (jobs, interval) =
            (self.jobs("discovery"), settings.interval.map_or(USUAL_INTERVAL, |own| own.0));
        let run = || async move {
            match jobs.await {
                Ok(jobs) => Survey::by_jobs(&jobs).await,
                Err(why) => Survey::failed(why),
            }
        };
        let lasts = |survey: &Survey| {
            Some(if survey.cluster.error.is_some() { interval.min(4 * RETRY) } else { interval })
        };
        let survey = self.memory.survey.outcome(self.observer, key, lasts, run);
        self.wake_at(self.memory.survey.due());
        let Some(survey) = survey else { return false };
        self.record.survey = Some(survey.after(&self.record.survey.take().unwrap_or_default()));
        true
    }

    /// Whether discovery lets a change through, and the parts as the facts make them.
    fn judge(
        &mut self,
        order: &Order,
        is_fresh: bool,
    ) -> (Result<(), Short>, Result<Vec<ComponentSpec>, Short>) {
        let (settings, known) = (&self.spec.discovery, self.record.survey.as_ref());
        let components = order.components(Some(&known.cloned().unwrap_or_default().facts()));
        self.planned = components.clone().or_else(|_| order.components(None)).unwrap_or_default();
        let survey = known.filter(|_| settings.enabled != Some(false));
        let findings = survey.map(|survey| order.judge(survey, &self.planned)).unwrap_or_default();
        self.discovery = discovery::conditions(settings, survey, &findings);
        (self.status.checks, self.status.hosts) =
            (discovery::worst(&findings), survey.map(Survey::hosts).unwrap_or_default());
        if let Some(run) = self.memory.survey.due().filter(|run| self.memory.logged != Some(*run)) {
            self.memory.logged = Some(run);
            findings.iter().for_each(|finding| tracing::info!(object = %self.instance.reference(), check = ?finding.to_string()));
        }
        let has_failed = findings.iter().any(|own| own.outcome == Outcome::Fail);
        let gate = match () {
            _ if !is_fresh => Err(Short::Waiting("waiting for environment discovery".into())),
            _ if has_failed && settings.halt_on_fail != Some(false) => {
                Err(Short::Failed(format!("environment discovery: {}", self.discovery[0].message)))
            }
            _ => Ok(()),
        };
        let is_whole = survey.is_none_or(Survey::is_whole);
        (
            gate,
            components.map_err(|why| {
                if is_whole {
                    Short::Refused(why)
                } else {
                    Short::Waiting(format!("some facts are unknown; {why}"))
                }
            }),
        )
    }

    fn bundle(&mut self, product: &str, recipe: &Arc<Recipe>) -> Result<Arc<Bundle>, Short> {
        let (recipe, depot, key) =
            (recipe.clone(), self.depot(), fingerprint(&json!([product, self.spec.registry])));
        let gather = || async move { Bundle::gather(&recipe.spec, &depot).await.map(Arc::new) };
        let bundle = self.memory.bundle.outcome(
            self.observer,
            key,
            |outcome| outcome.is_err().then_some(RETRY),
            gather,
        );
        bundle.ok_or(Short::Waiting("fetching its CRDs".into()))?.map_err(Short::Failed)
    }

    /// The Job runs only when there is something to write.
    async fn install_crds(&mut self, product: &str, recipe: &Arc<Recipe>) -> Availability {
        let needs = match self.record.crds.clone().filter(|(known, _)| known == product) {
            Some((_, needs)) => needs,
            None if has_charts(&recipe.spec) => self.bundle(product, recipe)?.needs.clone(),
            None => Bundle::inline(&recipe.spec).map_err(Short::Refused)?.needs,
        };
        self.record.crds = Some((product.into(), needs.clone()));
        self.status.crds = needs.crds.iter().map(|need| need.name.clone()).collect();
        let mut found = Vec::new();
        for need in &needs.crds {
            found.extend(
                self.observer
                    .get(self.cluster, &ObjectRef::new(kinds::CRD, "", &need.name))
                    .await?,
            );
        }
        let writes = needs
            .plan(|name| found.iter().find(|own| own.name() == name).map(AsRef::as_ref))
            .map_err(Short::Failed)?;
        if writes.is_empty() {
            self.memory.installer = Errand::default();
            let Some(crd) = found.iter().find(|own| !own.conditions().is_true("Established"))
            else {
                return Ok(String::new());
            };
            let conditions = crd.conditions();
            return Err(match conditions.get("NamesAccepted").filter(|own| !own.is_true()) {
                Some(clash) => Short::Failed(format!("{}: {}", crd.reference(), clash.message)),
                None => Short::Waiting(format!("waiting for {} to be served", crd.reference())),
            });
        }
        let is_there = |name: &str| found.iter().any(|own| own.name() == name);
        if let Some(need) = writes.iter().find(|own| !self.is_trusted() && is_there(&own.name)) {
            return Err(self.needs_trust(&format!("upgrading the CRD {}", need.name)));
        }
        let (bundle, jobs) = (self.bundle(product, recipe)?, self.jobs("crds"));
        let install = || async move { bundle.install_by_job(&jobs.await?).await };
        match self.memory.installer.outcome(
            self.observer,
            product.into(),
            |_| Some(4 * RETRY),
            install,
        ) {
            Some(Err(why)) => Err(Short::Failed(format!("the installer of CRDs failed: {why}"))),
            _ => Err(Short::Waiting("installing its CRDs".into())),
        }
    }

    fn needs_trust(&self, what: &str) -> Short {
        Short::Failed(format!(
            "{what} reaches beyond the namespace {}, which the operator does not trust; let an instance in a trusted one do it first",
            self.instance.namespace()
        ))
    }

    /// Gives the DPU nodes' names.
    async fn mark_nodes(
        &self,
        recipe: &Recipe,
        nodes: &[Arc<Object>],
    ) -> Result<Vec<String>, Short> {
        let was_found = |node: &Object| {
            self.record
                .survey
                .as_ref()
                .and_then(|all| all.nodes.get(node.name()))
                .is_some_and(|own| own.is_dpu())
        };
        let dpus: Vec<_> = nodes
            .iter()
            .filter(|node| node.label(DPU).map_or_else(|| was_found(node), |label| label == "true"))
            .collect();
        // A DPU that is marked late would keep the pods that had landed on it.
        let is_careful =
            ![self.spec.discovery.enabled, self.spec.discovery.halt_on_fail].contains(&Some(false));
        let is_unread = |node: &&Arc<Object>| {
            let known = self.record.survey.as_ref().and_then(|all| all.nodes.get(node.name()));
            node.conditions().is_true(READY)
                && node.label(DPU).is_none()
                && known.is_none_or(|own| own.host.facts.is_none())
        };
        if let Some(node) =
            nodes.iter().find(is_unread).filter(|_| is_careful && self.record.delivered.is_none())
        {
            return Err(Short::Waiting(format!(
                "discovery cannot tell whether {} is a DPU; mend its Job, or give it the label {DPU}",
                node.name()
            )));
        }
        // Where every node is a DPU, a taint would leave the rest nowhere to run.
        let marked =
            dpus.iter().map(|node| (*node, mark(node, &recipe.spec.dpu, dpus.len() < nodes.len())));
        let disowned = nodes
            .iter()
            .filter(|node| node.label(DPU) == Some("false"))
            .map(|node| (node, unmark(node)));
        let patches: Vec<_> =
            marked.chain(disowned).filter_map(|(node, patch)| Some((node, patch?))).collect();
        for (node, patch) in patches {
            if !self.is_trusted() {
                return Err(self.needs_trust(&format!("marking the node {}", node.name())));
            }
            self.cluster.merge(&node.reference(), &patch).await?;
        }
        Ok(dpus.iter().map(|node| node.name().into()).collect())
    }
}
