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

use super::Part;
use super::fleet::Function;
use crate::Console;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Site {
    summary: SiteSummary,
    since: Option<Timestamp>,
    labels: BTreeMap<String, String>,
    upgrade: Option<Upgrade>,
    stages: [Stage; 12],
    nodes: Vec<Node>,
    functions: Vec<Function>,
    products: Part<Vec<Product>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    spec: RegistrationSpec,
    status: RegistrationStatus,
    /// Whether `progress` is the node's own word of this moment. Only its start, a blockage and its outcome are stored.
    is_live: bool,
    progress: Option<Progress>,
    doing: Option<String>,
}

#[derive(Serialize)]
struct Product {
    name: String,
    version: Option<String>,
    checks: BTreeMap<String, Outcome>,
    findings: Vec<Condition>,
}

fn product(instance: &Object) -> Product {
    let ProductInstanceStatus { version, checks, conditions, .. } =
        instance.status().unwrap_or_default();
    let findings = conditions
        .iter()
        .filter(|own| own.type_ == READY || own.type_.starts_with("EnvDiscovery"))
        .cloned()
        .collect();
    Product {
        name: format!("{}/{}", instance.namespace(), instance.name()),
        version,
        checks,
        findings,
    }
}

impl Console {
    /// Through the proxy, as the user.
    pub(super) async fn way_to(&self, site: &ObjectRef) -> Result<Arc<Cluster>> {
        let config = HubInfo::read(&self.hub).await?.config(&self.hub, Some(site))?;
        Ok(Cluster::connect(&site.name, config)?)
    }

    pub(super) async fn site(
        &self,
        observer: &Observer,
        hub: HubState,
        name: &ObjectRef,
    ) -> Result<Site> {
        let site = observer
            .get(&self.hub, name)
            .await?
            .with_context(|| format!("{name} does not exist"))?;
        let reports = Part::of(async {
            farside_link::node_reports(&*HubInfo::read(&self.hub).await?.proxy(&self.hub)?, name)
                .await
        });
        let products = Part::of(async {
            match self.way_to(name).await?.list(&kinds::PRODUCT_INSTANCE, "", "").await {
                Err(error) if error.is_not_found() => Ok(Vec::new()),
                listed => Ok(listed?.iter().map(product).collect()),
            }
        });
        let (reports, products) = tokio::join!(reports, products);
        let node = |object: &Arc<Object>| {
            let status: RegistrationStatus = object.status().unwrap_or_default();
            let report: Option<&Report> = match &reports {
                Part::Read(all) => status.node.as_ref().and_then(|name| all.get(name)?.as_ref()),
                Part::Unread(_) => None,
            };
            Some(Node {
                spec: object.spec().ok()?,
                is_live: report.is_some(),
                progress: report.and_then(|own| own.progress.clone()).or(status.progress.clone()),
                doing: report.and_then(|own| own.doing.clone()),
                status,
            })
        };
        let registrations = observer.owned_by(&self.hub, &kinds::REGISTRATION, &site).await?;
        let mut nodes: Vec<_> = registrations.iter().filter_map(node).collect();
        nodes.sort_by_key(|own| own.spec.registered_at);
        let functions =
            observer.list(&self.hub, &kinds::NF_DEPLOYMENT, &name.namespace, "").await?;
        let status: SiteStatus = site.status().unwrap_or_default();
        Ok(Site {
            summary: SiteSummary::of(&site, hub),
            since: status
                .conditions
                .get(READY)
                .and_then(|own| own.last_transition_time)
                .filter(|_| !hub.is_absent()),
            labels: site.metadata.labels.clone().unwrap_or_default(),
            upgrade: status.upgrade,
            stages: Stage::ALL,
            nodes,
            functions: functions
                .iter()
                .map(|own| Function::of(own, hub))
                .filter(|own| own.sites.contains(&name.name))
                .collect(),
            products,
        })
    }
}
