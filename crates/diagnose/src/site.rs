//! A Site in brief, as every reader shows it.

use farside_api::site::{Mode, SiteSpec, SiteState, SiteStatus};
use farside_api::{Object, READY};
use farside_cluster::lease::HubState;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SiteSummary {
    pub namespace: String,
    pub name: String,
    pub mode: Mode,
    pub state: SiteState,
    pub nodes: usize,
    pub release: Option<String>,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_contact: Option<Timestamp>,
}

impl SiteSummary {
    pub fn new(site: &Object, hub: HubState) -> Self {
        let spec = SiteSpec::effective(site).unwrap_or_default();
        let status = site.status::<SiteStatus>().unwrap_or_default();
        let (state, message) = match status.conditions.get(READY) {
            _ if hub.is_absent() => {
                (None, format!("no hub is running ({hub}); start `farside hub`"))
            }
            Some(ready) => (status.state, ready.message.clone()),
            None => (status.state, "the hub has not reconciled it yet".into()),
        };
        Self {
            namespace: site.namespace().into(),
            name: site.name().into(),
            mode: spec.mode,
            state: state.unwrap_or(SiteState::Unknown),
            nodes: status.nodes.iter().filter(|member| !member.removed).count(),
            release: status.release.or(spec.release),
            message,
            last_contact: status.last_contact.filter(|_| !hub.is_absent()),
        }
    }

    /// With the age of the last contact in its message.
    pub fn with_age(mut self) -> Self {
        if let Some(since) = self.last_contact {
            let age = SignedDuration::from_secs(Timestamp::now().duration_since(since).as_secs());
            self.message += &format!(" ({age:#} ago)");
        }
        self
    }

    /// A site's message, less the time that it may end with.
    pub fn cause(message: &str) -> &str {
        message.split("; nothing is known").next().unwrap_or_default()
    }
}
