//! One site: what the hub has stored of it, and what its nodes and its cluster say now.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use farside_api::product::{Outcome, ProductInstanceStatus};
use farside_api::site::{Progress, RegistrationSpec, RegistrationStatus, SiteStatus, Stage};
use farside_api::upgrade::Upgrade;
use farside_api::{Condition, Object, ObjectRef, READY, kinds};
use farside_cluster::lease::HubState;
use farside_cluster::{Cluster, Observer};
use farside_diagnose::SiteSummary;
use farside_link::HubInfo;
use farside_link::protocol::Report;
use jiff::Timestamp;
use serde::Serialize;

use super::Section;
use super::fleet::FunctionRow;
use crate::Console;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct SitePage {
    summary: SiteSummary,
    since: Option<Timestamp>,
    labels: BTreeMap<String, String>,
    upgrade: Option<Upgrade>,
    stages: [Stage; 12],
    nodes: Vec<NodeRow>,
    functions: Vec<FunctionRow>,
    products: Section<Vec<ProductRow>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NodeRow {
    spec: RegistrationSpec,
    status: RegistrationStatus,
    /// Whether `progress` is what the node reports now. Only its start, a blockage and its outcome are stored.
    is_live: bool,
    progress: Option<Progress>,
    waiting_for: Option<String>,
}

#[derive(Serialize)]
struct ProductRow {
    name: String,
    version: Option<String>,
    checks: BTreeMap<String, Outcome>,
    findings: Vec<Condition>,
}

fn product(instance: &Object) -> ProductRow {
    let ProductInstanceStatus { version, checks, conditions, .. } =
        instance.status().unwrap_or_default();
    let name = format!("{}/{}", instance.namespace(), instance.name());
    let is_finding = |c: &&Condition| c.type_ == READY || c.type_.starts_with("EnvDiscovery");
    let findings = conditions.iter().filter(is_finding).cloned().collect();
    ProductRow { name, version, checks, findings }
}

impl Console {
    /// Through the proxy, as the user.
    pub(super) async fn connect_to(&self, site: &ObjectRef) -> Result<Arc<Cluster>> {
        let config = HubInfo::read(&self.hub).await?.config(&self.hub, Some(site))?;
        Ok(Cluster::connect(&site.name, config)?)
    }

    pub(super) async fn site(
        &self,
        observer: &Observer,
        hub: HubState,
        name: &ObjectRef,
    ) -> Result<SitePage> {
        let site = observer.get(&self.hub, name).await?;
        let site = site.with_context(|| format!("{name} does not exist"))?;
        let reports = Section::load(async {
            farside_link::node_reports(&*HubInfo::read(&self.hub).await?.proxy(&self.hub)?, name)
                .await
        });
        let products = Section::load(async {
            match self.connect_to(name).await?.list(&kinds::PRODUCT_INSTANCE, "", "").await {
                Err(error) if error.is_not_found() => Ok(Vec::new()),
                listed => Ok(listed?.iter().map(product).collect()),
            }
        });
        let (reports, products) = tokio::join!(reports, products);
        let node = |object: &Arc<Object>| {
            let status: RegistrationStatus = object.status().unwrap_or_default();
            let report: Option<&Report> = match &reports {
                Section::Read(all) => status.node.as_ref().and_then(|name| all.get(name)?.as_ref()),
                Section::Unread(_) => None,
            };
            let live_progress = report.and_then(|report| report.progress.clone());
            Some(NodeRow {
                spec: object.spec().ok()?,
                is_live: report.is_some(),
                progress: live_progress.or(status.progress.clone()),
                waiting_for: report.and_then(|report| report.waiting_for.clone()),
                status,
            })
        };
        let registrations = observer.owned_by(&self.hub, &kinds::REGISTRATION, &site).await?;
        let mut nodes: Vec<_> = registrations.iter().filter_map(node).collect();
        nodes.sort_by_key(|node| node.spec.registered_at);
        let functions =
            observer.list(&self.hub, &kinds::NF_DEPLOYMENT, &name.namespace, "").await?;
        let status: SiteStatus = site.status().unwrap_or_default();
        let functions = functions.iter().map(|function| FunctionRow::new(function, hub));
        let ready = status.conditions.get(READY).filter(|_| !hub.is_absent());
        Ok(SitePage {
            summary: SiteSummary::new(&site, hub),
            since: ready.and_then(|ready| ready.last_transition_time),
            labels: site.metadata.labels.clone().unwrap_or_default(),
            upgrade: status.upgrade,
            stages: Stage::ALL,
            nodes,
            functions: functions.filter(|row| row.sites.contains(&name.name)).collect(),
            products,
        })
    }
}
