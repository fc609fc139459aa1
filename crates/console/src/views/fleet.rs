//! Every site, with the causes of its troubles.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use farside_api::nephio::NfState;
use farside_api::site::SiteState;
use farside_api::{Object, READY, gist, kinds};
use farside_cluster::Observer;
use farside_cluster::lease::HubState;
use farside_diagnose::SiteSummary;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Console;

#[derive(Clone, Serialize)]
pub(super) struct Function {
    namespace: String,
    name: String,
    state: NfState,
    message: String,
    since: Option<Timestamp>,
    #[serde(skip)]
    pub sites: Vec<String>,
}

impl Function {
    pub fn of(object: &Object, hub: HubState) -> Self {
        let state = NfState::deserialize(&object.body["status"]["nfoNfDeploymentStatus"]).ok();
        let conditions = object.conditions();
        let ready = conditions.get(READY).filter(|_| !hub.is_absent());
        Self {
            namespace: object.namespace().into(),
            name: object.name().into(),
            state: state.filter(|_| !hub.is_absent()).unwrap_or(NfState::Unknown),
            message: ready.map(|own| own.message.clone()).unwrap_or_default(),
            since: ready.and_then(|own| own.last_transition_time),
            sites: object
                .text("/status/deployedCluster")
                .into_iter()
                .flat_map(|all| all.split(','))
                .map(String::from)
                .collect(),
        }
    }

    fn is_failing(&self) -> bool {
        !matches!(self.state, NfState::Ready | NfState::Deploying | NfState::Terminating)
    }
}

#[derive(Serialize)]
struct Cell {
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
pub(super) struct Fleet {
    sites: Vec<Cell>,
    /// Each in the words of its first site.
    causes: Vec<String>,
    /// Those that run at none of the sites.
    elsewhere: Vec<Function>,
}

impl Console {
    pub(super) async fn fleet(&self, observer: &Observer, hub: HubState) -> Result<Fleet> {
        let sites = observer.list(&self.hub, &kinds::SITE, &self.namespace, "").await?;
        let functions =
            observer.list(&self.hub, &kinds::NF_DEPLOYMENT, &self.namespace, "").await?;
        let mut by_site: HashMap<_, Vec<String>> = sites
            .iter()
            .map(|own| ((own.namespace().to_owned(), own.name().to_owned()), Vec::new()))
            .collect();
        let (mut fleet, mut by_gist) = (Fleet::default(), HashMap::new());
        for function in functions.iter().map(|own| Function::of(own, hub)) {
            let mut is_placed = false;
            for site in &function.sites {
                if let Some(troubles) = by_site.get_mut(&(function.namespace.clone(), site.clone()))
                {
                    troubles.extend(function.is_failing().then(|| function.message.clone()));
                    is_placed = true;
                }
            }
            fleet.elsewhere.extend((!is_placed).then_some(function));
        }
        for site in &sites {
            let SiteSummary { namespace, name, state, message, .. } = SiteSummary::of(site, hub);
            // What runs at a site that is out of reach has no cause of its own.
            let of_functions = by_site
                .remove(&(namespace.clone(), name.clone()))
                .filter(|_| state != SiteState::Unknown)
                .unwrap_or_default();
            let is_well =
                matches!(state, SiteState::Ready | SiteState::Provisioning | SiteState::Upgrading);
            let own = (!is_well).then(|| SiteSummary::cause(&message));
            let mut index = |message: &str| {
                *by_gist.entry(gist(&name, message)).or_insert_with(|| {
                    fleet.causes.push(message.into());
                    fleet.causes.len() - 1
                })
            };
            let mut causes: Vec<_> = own
                .into_iter()
                .chain(of_functions.iter().map(String::as_str))
                .map(&mut index)
                .collect();
            causes.sort_unstable();
            causes.dedup();
            let labels = site.metadata.labels.clone().unwrap_or_default();
            fleet.sites.push(Cell {
                namespace,
                name,
                state,
                labels,
                failing: !of_functions.is_empty(),
                causes,
            });
        }
        Ok(fleet)
    }
}
