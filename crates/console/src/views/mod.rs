//! What each page shows.

mod fleet;
mod rollouts;
mod site;

use anyhow::{Context, Result};
use farside_api::{ObjectRef, is_label, kinds};
use farside_cluster::Observer;
use farside_cluster::lease::{HubState, hub_state};
use farside_diagnose::TelemetryOverview;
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
        let (word, namespace, name) = match path.split('/').collect::<Vec<_>>()[..] {
            ["fleet"] => return Some(Self::Fleet),
            ["rollouts"] => return Some(Self::Rollouts),
            ["telemetry"] => return Some(Self::Telemetry(None)),
            [word, namespace, name] if is_label(namespace) && name.split('.').all(is_label) => {
                (word, namespace, name)
            }
            _ => return None,
        };
        let own = |kind| ObjectRef::new(kind, namespace, name);
        match word {
            "site" => Some(Self::Site(own(kinds::SITE))),
            "function" => Some(Self::Function(own(kinds::NF_DEPLOYMENT))),
            "rollout" => Some(Self::Rollout(own(kinds::ROLLOUT))),
            "telemetry" => Some(Self::Telemetry(Some(own(kinds::SITE)))),
            _ => None,
        }
    }
}

#[derive(Serialize)]
struct Answer<T> {
    /// Why no status can be trusted.
    absence: Option<String>,
    view: T,
}

fn answer(hub: HubState, view: impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(&Answer { absence: hub.is_absent().then(|| hub.to_string()), view })?)
}

/// A part of a page that may be out of reach, or beyond the user's rights, while the rest is not.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
enum Part<T> {
    Read(T),
    Unread(String),
}

impl<T> Part<T> {
    async fn of(read: impl Future<Output = Result<T>>) -> Self {
        let outcome = tokio::time::timeout(std::time::Duration::from_secs(5), read).await;
        outcome
            .context("no answer")
            .flatten()
            .map_or_else(|error| Self::Unread(format!("{error:#}")), Self::Read)
    }
}

#[derive(Serialize)]
struct Telemetry {
    overview: Part<TelemetryOverview>,
    /// Each as `namespace/name`.
    sites: Vec<String>,
}

impl Console {
    /// As JSON.
    pub(crate) async fn read(&self, page: &Page, observer: &Observer) -> Result<String> {
        let hub = hub_state(&self.hub, Timestamp::now()).await?;
        match page {
            Page::Fleet => answer(hub, self.fleet(observer, hub).await?),
            Page::Site(name) => answer(hub, self.site(observer, hub, name).await?),
            Page::Function(name) => answer(hub, (self.explain)(name.clone()).await?),
            Page::Rollouts => answer(hub, self.rollouts(observer, hub).await?),
            Page::Rollout(name) => answer(hub, self.rollout(observer, hub, name).await?),
            Page::Telemetry(site) => {
                let overview = Part::of(async {
                    Ok(match site {
                        Some(site) => {
                            TelemetryOverview::read(&*self.way_to(site).await?, "").await?
                        }
                        None => TelemetryOverview::read(&self.hub, &self.namespace).await?,
                    })
                });
                let sites = observer.list(&self.hub, &kinds::SITE, &self.namespace, "").await?;
                let sites =
                    sites.iter().map(|own| format!("{}/{}", own.namespace(), own.name())).collect();
                answer(hub, Telemetry { overview: overview.await, sites })
            }
        }
    }
}
