//! What each page shows.

mod fleet;
mod rollouts;
mod site;

use anyhow::{Context, Result};
use farside_api::{ObjectRef, is_dns_label, kinds};
use farside_cluster::Observer;
use farside_cluster::lease::{HubState, hub_state};
use farside_diagnose::{Explanation, TelemetryOverview};
use jiff::Timestamp;
use serde::Serialize;

use crate::Console;

pub(crate) enum Page {
    Fleet,
    Site(ObjectRef),
    Function(ObjectRef),
    Rollouts,
    Rollout(ObjectRef),
    /// Of a site, or of the hub's own cluster.
    Telemetry(Option<ObjectRef>),
}

impl Page {
    pub fn at(path: &str) -> Option<Self> {
        let (kind, namespace, name) = match path.split('/').collect::<Vec<_>>()[..] {
            ["fleet"] => return Some(Self::Fleet),
            ["rollouts"] => return Some(Self::Rollouts),
            ["telemetry"] => return Some(Self::Telemetry(None)),
            [kind, namespace, name]
                if is_dns_label(namespace) && name.split('.').all(is_dns_label) =>
            {
                (kind, namespace, name)
            }
            _ => return None,
        };
        let object = |kind| ObjectRef::new(kind, namespace, name);
        match kind {
            "site" => Some(Self::Site(object(kinds::SITE))),
            "function" => Some(Self::Function(object(kinds::NF_DEPLOYMENT))),
            "rollout" => Some(Self::Rollout(object(kinds::ROLLOUT))),
            "telemetry" => Some(Self::Telemetry(Some(object(kinds::SITE)))),
            _ => None,
        }
    }
}

#[derive(Serialize)]
struct PageResponse<T> {
    /// Why no status can be trusted.
    absence: Option<String>,
    view: T,
}

fn response(hub: HubState, view: impl Serialize) -> Result<String> {
    let absence = hub.is_absent().then(|| hub.to_string());
    Ok(serde_json::to_string(&PageResponse { absence, view })?)
}

/// A part of a page that may be unreachable, or beyond the user's rights, while the rest is not.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
enum Section<T> {
    Read(T),
    Unread(String),
}

impl<T> Section<T> {
    async fn load(read: impl Future<Output = Result<T>>) -> Self {
        let outcome = tokio::time::timeout(std::time::Duration::from_secs(5), read).await;
        let outcome = outcome.context("no answer").flatten();
        outcome.map_or_else(|error| Self::Unread(format!("{error:#}")), Self::Read)
    }
}

#[derive(Serialize)]
struct Telemetry {
    overview: Section<TelemetryOverview>,
    /// Each as `namespace/name`.
    sites: Vec<String>,
}

impl Console {
    /// As JSON.
    pub(crate) async fn read(&self, page: &Page, observer: &Observer) -> Result<String> {
        let hub = hub_state(&self.hub, Timestamp::now()).await?;
        match page {
            Page::Fleet => response(hub, self.fleet(observer, hub).await?),
            Page::Site(name) => response(hub, self.site(observer, hub, name).await?),
            Page::Function(name) => {
                response(hub, Explanation::from((self.explain)(name.clone()).await?))
            }
            Page::Rollouts => response(hub, self.rollouts(observer, hub).await?),
            Page::Rollout(name) => response(hub, self.rollout(observer, hub, name).await?),
            Page::Telemetry(site) => {
                let overview = Section::load(async {
                    let Some(site) = site else {
                        return Ok(TelemetryOverview::read(&self.hub, &self.namespace).await?);
                    };
                    Ok(TelemetryOverview::read(&*self.connect_to(site).await?, "").await?)
                });
                let sites = observer.list(&self.hub, &kinds::SITE, &self.namespace, "").await?;
                let sites =
                    sites.iter().map(|site| format!("{}/{}", site.namespace(), site.name()));
                response(hub, Telemetry { sites: sites.collect(), overview: overview.await })
            }
        }
    }
}
