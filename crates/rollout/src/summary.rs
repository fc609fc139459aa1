//! What every reconcile reads of every object. Short strings lie inline, and values that many sites
//! share are held once.

use std::sync::Arc;

use compact_str::CompactString;
use farside_api::app::AppReason;
use farside_api::app_set::{PendingChange, REVISION, SET};
use farside_api::nephio::NfState;
use farside_api::rollout::{Assignment, Budget, DecodedRollout, Track};
use farside_api::site::{Mode, SiteState};
use farside_api::{ConditionStatus, LabelSelector, Object, READY};
use foldhash::HashMap;
use serde::de::IgnoredAny;

use crate::cache::{Cached, refresh};
use crate::plan::BudgetLabels;
use crate::snapshot::{Payload, Snapshot};
use crate::views::{
    AppDetails, AppView, DecodedWindow, NfDeploymentView, SiteDetails, SiteView, UpgradeView,
};

pub(crate) type CachedSite = Cached<SiteSummary, SiteDetails>;
/// The summary is `None` for the App of another AppSet.
pub(crate) type CachedApp = Cached<Option<AppSummary>, AppDetails>;
pub(crate) type CachedNfDeployment = Cached<NfDeploymentSummary, IgnoredAny>;

impl CachedSite {
    pub fn upgrade(&self) -> Option<&UpgradeView> {
        self.status().details.upgrade.as_ref()
    }
}

pub(crate) struct SiteSummary {
    pub name: CompactString,
    pub budget_labels: BudgetLabels,
    pub state: Option<SiteState>,
    pub release: Option<CompactString>,
    pub assignment: Option<Arc<Assignment>>,
    /// Some Rollout's assignment has no outcome yet.
    pub has_open_assignment: bool,
    /// What it has been told to download before its window.
    pub prefetch: Option<String>,
    pub is_selected: bool,
    /// It is not being deleted, and its mode takes the Rollout's payload.
    pub is_eligible: bool,
    /// Its `spec.release`.
    pub pin: Option<CompactString>,
    /// Its `spec.attempt`.
    pub attempt: u32,
    /// Its upgrade to the pinned Release is an emergency that overrides its window.
    pub ignores_window: bool,
    pub pulls_from_hub: bool,
    pub window: Option<Box<DecodedWindow>>,
    /// Why the revision cannot be rendered for it.
    pub render_error: Option<Box<str>>,
}

pub(crate) struct AppSummary {
    pub site: CompactString,
    pub revision: Option<CompactString>,
    pub attempt: Option<u32>,
    pub pending: Option<Box<PendingChange>>,
    pub is_ready: bool,
}

pub(crate) struct NfDeploymentSummary {
    /// The sites that it counts for, separated by commas.
    pub sites: CompactString,
    pub state: Option<NfState>,
}

/// Each list is in the snapshot's order.
#[derive(Default)]
pub(crate) struct SummaryCache {
    /// The AppSet, the goal, the selector and the budgets that the summaries depend on.
    key: (Option<String>, String, LabelSelector, Vec<Budget>),
    pub sites: Vec<CachedSite>,
    pub apps: Vec<CachedApp>,
    pub nf_deployments: Vec<CachedNfDeployment>,
}

fn site_summarizer<'a>(
    snapshot: &'a Snapshot,
    track: Track<'a>,
    budgets: &'a [Budget],
) -> impl FnMut(&'a Object) -> SiteSummary {
    let assignment_key = track.assignment_key();
    let prefetch_key = track.prefetch_key();
    let mut assignments = HashMap::<&str, Option<Arc<Assignment>>>::default();
    move |site| {
        let SiteView { spec, status } = site.view();
        let mut assignment = None;
        let mut prefetch = None;
        let mut has_open_assignment = false;
        for (key, text) in site.metadata.annotations.iter().flatten() {
            if *key == assignment_key {
                let parse = || serde_json::from_str(text).ok().map(Arc::new);
                assignment = assignments.entry(text).or_insert_with(parse).clone();
                has_open_assignment |= assignment.as_ref().is_some_and(|a| a.is_open());
            } else if *key == prefetch_key {
                prefetch = Some(text.clone());
            } else if key.starts_with(Track::ASSIGNMENT_PREFIX) {
                has_open_assignment |= Assignment::open(text).is_some();
            }
        }
        let is_managed = spec.mode.is_none_or(|mode| mode.parse() == Ok(Mode::Managed));
        let is_selected = snapshot.selector.matches(site);
        let emergency = spec.emergency.filter(|e| spec.release.as_deref() == Some(&e.release));
        SiteSummary {
            name: site.name().into(),
            budget_labels: BudgetLabels::new(budgets, &site.metadata.labels),
            state: status.state,
            release: status.release,
            assignment,
            has_open_assignment,
            prefetch,
            is_selected,
            is_eligible: !site.is_deleting() && (is_managed || track.app_set().is_some()),
            pin: spec.release,
            attempt: spec.attempt,
            ignores_window: track == Track::Pinned && emergency.is_some_and(|e| e.ignore_windows),
            pulls_from_hub: spec.pull_from_hub,
            window: spec.maintenance_window,
            render_error: match &snapshot.payload {
                Payload::Revision { renderer, .. } if is_selected => {
                    renderer.check(site).err().map(|error| error.to_string().into())
                }
                _ => None,
            },
        }
    }
}

fn summarize_app(app: &Object, track: Track) -> Option<AppSummary> {
    track.app_set().filter(|set| app.label(SET) == Some(set))?;
    let AppView { spec, status } = app.view();
    let ready = status.conditions.iter().find(|condition| condition.r#type == READY);
    Some(AppSummary {
        site: spec.site,
        revision: app.annotation(REVISION).map(Into::into),
        attempt: spec.attempt,
        pending: PendingChange::from_app(app).map(Box::new),
        is_ready: ready.is_some_and(|ready| is_app_ready(ready.status, ready.reason.parse().ok())),
    })
}

/// A reason that this version does not know never counts as ready.
fn is_app_ready(status: Option<ConditionStatus>, reason: Option<AppReason>) -> bool {
    use AppReason::*;
    match reason {
        Some(Uploaded | Applied) => status == Some(ConditionStatus::True),
        Some(Progressing | NotReady | Unknown | Refused | Aborted) | None => false,
        Some(UploadFailed | ApplyFailed | UpdateFailed | RemoveFailed) => false,
    }
}

fn summarize_nf_deployment(nf: &Object) -> NfDeploymentSummary {
    let NfDeploymentView { status } = nf.view();
    let state = status.nfo_nf_deployment_status;
    let sites = status.deployed_cluster;
    // One unreachable site would otherwise count against all that share an NFDeployment.
    let counts = !nf.is_deleting() && (!sites.contains(',') || state != Some(NfState::Unknown));
    NfDeploymentSummary { sites: if counts { sites } else { "".into() }, state }
}

impl SummaryCache {
    pub fn refresh(&mut self, snapshot: &Snapshot, rollout: &DecodedRollout, budgets: &[Budget]) {
        let spec = &rollout.spec;
        let key =
            (spec.app_set.clone(), spec.goal().into(), snapshot.selector.clone(), budgets.into());
        if self.key != key {
            *self = Self { key, ..Self::default() };
        }
        let track = spec.track();
        refresh(&mut self.sites, &snapshot.sites, || site_summarizer(snapshot, track, budgets));
        refresh(&mut self.apps, &snapshot.apps, || |app| summarize_app(app, track));
        refresh(&mut self.nf_deployments, &snapshot.functions, || summarize_nf_deployment);
    }
}
