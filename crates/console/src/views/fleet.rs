//! Every site, with the causes of its failures.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use farside_api::nephio::NfState;
use farside_api::site::SiteState;
use farside_api::{Cause, Object, kinds};
use farside_cluster::Observer;
use farside_cluster::lease::HubState;
use farside_diagnose::SiteSummary;
use jiff::Timestamp;
use serde::Serialize;

use crate::Console;

farside_api::views! {
struct FunctionStatus {
    nfo_nf_deployment_status: Option<NfState>,
    deployed_cluster: Option<String>,
    root_cause: Option<Cause>, } }

#[derive(Clone, Serialize)]
pub(super) struct FunctionRow {
    namespace: String,
    name: String,
    state: NfState,
    message: String,
    since: Option<Timestamp>,
    #[serde(skip)]
    cause: Option<Cause>,
    #[serde(skip)]
    pub sites: Vec<String>,
}

impl FunctionRow {
    pub fn new(object: &Object, hub: HubState) -> Self {
        let status: FunctionStatus = object.status_view();
        let ready = object.ready_condition().filter(|_| !hub.is_absent());
        let state = status.nfo_nf_deployment_status.filter(|_| !hub.is_absent());
        let sites = status.deployed_cluster.iter().flat_map(|names| names.split(','));
        Self {
            namespace: object.namespace().into(),
            name: object.name().into(),
            state: state.unwrap_or(NfState::Unknown),
            since: ready.as_ref().and_then(|ready| ready.last_transition_time),
            message: ready.map(|ready| ready.message).unwrap_or_default(),
            sites: sites.map(String::from).collect(),
            cause: status.root_cause,
        }
    }

    fn failure(&self) -> Option<Cause> {
        let is_failing =
            !matches!(self.state, NfState::Ready | NfState::Deploying | NfState::Terminating);
        is_failing.then(|| self.cause.clone().unwrap_or_else(|| Cause::from_message(&self.message)))
    }
}

#[derive(Serialize)]
struct SiteCell {
    namespace: String,
    name: String,
    state: SiteState,
    labels: BTreeMap<String, String>,
    /// Whether a function there fails.
    failing: bool,
    /// Indexes of `causes`.
    causes: Vec<usize>,
}

#[derive(Default, Serialize)]
pub(super) struct FleetPage {
    sites: Vec<SiteCell>,
    /// One for each key, as its first site has it.
    causes: Vec<Cause>,
    /// The functions that run at none of the sites.
    elsewhere: Vec<FunctionRow>,
}

impl Console {
    pub(super) async fn fleet(&self, observer: &Observer, hub: HubState) -> Result<FleetPage> {
        let sites = observer.list(&self.hub, &kinds::SITE, &self.namespace, "").await?;
        let functions =
            observer.list(&self.hub, &kinds::NF_DEPLOYMENT, &self.namespace, "").await?;
        let mut failures_by_site: HashMap<_, Vec<Cause>> = sites
            .iter()
            .map(|site| ((site.namespace().to_owned(), site.name().to_owned()), Vec::new()))
            .collect();
        let mut page = FleetPage::default();
        for function in functions.iter().map(|function| FunctionRow::new(function, hub)) {
            let mut is_at_a_site = false;
            for site in &function.sites {
                let site = (function.namespace.clone(), site.clone());
                if let Some(failures) = failures_by_site.get_mut(&site) {
                    failures.extend(function.failure());
                    is_at_a_site = true;
                }
            }
            page.elsewhere.extend((!is_at_a_site).then_some(function));
        }
        let mut index_by_key = HashMap::new();
        for site in &sites {
            let SiteSummary { namespace, name, state, message, .. } = SiteSummary::new(site, hub);
            // What runs at a site that is unreachable has no cause of its own.
            let failures = failures_by_site.remove(&(namespace.clone(), name.clone()));
            let failures = failures.filter(|_| state != SiteState::Unknown).unwrap_or_default();
            let failing = !failures.is_empty();
            let is_healthy =
                matches!(state, SiteState::Ready | SiteState::Provisioning | SiteState::Upgrading);
            let site_failure = (!is_healthy)
                .then(|| Cause::from_message(SiteSummary::cause(&message)).at_site(&name));
            let index = |cause: Cause| {
                *index_by_key.entry(cause.key.clone()).or_insert_with(|| {
                    page.causes.push(cause);
                    page.causes.len() - 1
                })
            };
            let mut causes: Vec<_> = site_failure.into_iter().chain(failures).map(index).collect();
            causes.sort_unstable();
            causes.dedup();
            let labels = site.metadata.labels.clone().unwrap_or_default();
            page.sites.push(SiteCell { namespace, name, state, labels, failing, causes });
        }
        Ok(page)
    }
}
