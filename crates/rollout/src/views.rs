//! The fields of other kinds that a Rollout reads. Decoding whole objects would
//! be too slow for a large fleet.

use compact_str::CompactString;
use farside_api::nephio::NfState;
use farside_api::rollout::Budget;
use farside_api::site::{Emergency, SiteState};
use farside_api::upgrade::Window;
use farside_api::{ConditionStatus, Error, permanent, views};
use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

// Decoded for every object.
views! {
    pub struct SiteView { pub spec: SiteSpecView, pub status: SiteStatusView }
    pub struct SiteSpecView {
        pub mode: Option<CompactString>,
        pub release: Option<CompactString>,
        pub attempt: u32,
        pub emergency: Option<Box<Emergency>>,
        pub maintenance_window: Option<Box<DecodedWindow>>,
        pub pull_from_hub: bool,
    }
    pub struct SiteStatusView { pub state: Option<SiteState>, pub release: Option<CompactString> }

    pub struct AppView { pub spec: AppSpecView, pub status: AppStatusView }
    pub struct AppSpecView { pub site: CompactString, pub attempt: Option<u32> }
    pub struct AppStatusView { pub conditions: Vec<ConditionView> }
    pub struct ConditionView { pub r#type: CompactString, pub status: Option<ConditionStatus>, pub reason: CompactString }

    pub struct AppSetView { pub spec: AppSetSpecView }
    pub struct AppSetSpecView { pub rollout: StrategyView }
    pub struct StrategyView { pub budgets: Vec<ValidBudget> }

    pub struct NfDeploymentView { pub status: NfStatusView }
    pub struct NfStatusView { pub deployed_cluster: CompactString, pub nfo_nf_deployment_status: Option<NfState> }
}

// Parts of a status that are decoded on demand, mostly for the few sites that are changing.
views! {
    pub struct SiteDetails {
        pub assignment: Option<u32>,
        pub upgrade: Option<UpgradeView>,
        pub bootstrap: BootstrapView,
        pub last_contact: Option<Timestamp>,
    }
    pub struct UpgradeView { pub started_at: Option<IgnoredAny> }
    pub struct BootstrapView {
        pub digest: Option<String>,
        pub assignment: Option<u32>,
        pub pending: Option<String>,
        pub rollout: Option<String>,
    }

    pub struct AppDetails {
        pub revision: Option<u32>,
        pub operation: Option<OperationView>,
        pub history: Vec<OperationView>,
        pub releases: Vec<IgnoredAny>,
    }
    pub struct OperationView { pub attempt: Option<u32>, pub failure: Option<String> }
}

/// `None` for one that does not decode, so that the others still bind.
#[derive(Deserialize)]
pub struct ValidBudget(#[serde(deserialize_with = "farside_api::or_default")] pub Option<Budget>);

/// One that does not decode holds its site back, so it must not read as no window.
pub struct DecodedWindow(pub Result<Window, Error>);

impl<'de> Deserialize<'de> for DecodedWindow {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let window = Window::deserialize(deserializer);
        Ok(Self(window.map_err(|error| permanent!("its maintenance window: {error}"))))
    }
}
