//! What every pass asks of every object. Short texts lie inline, and what many sites have alike is
//! held once.

use std::sync::Arc;

use compact_str::CompactString;
use farside_api::LabelSelector;
use farside_api::app_set::PendingChange;
use farside_api::app_set::{REVISION, SET};
use farside_api::rollout::{Assignment, Budget, Known, Track};
use farside_api::site::SiteState;
use foldhash::HashMap;
use serde::Deserialize;
use serde_json::Value;

use crate::plan::Groups;
use crate::reading::{Opened, Read, field, refresh};
use crate::signs::{ready_in, state_in, text};
use crate::{Cargo, Snapshot};

pub(crate) struct SiteFacts {
    pub name: CompactString,
    pub groups: Groups,
    pub state: Option<SiteState>,
    pub release: Option<CompactString>,
    pub assigned: Option<Arc<Assignment>>,
    /// Some Rollout's assignment has no outcome yet.
    pub is_awaited: bool,
    /// What it has been told to download.
    pub ahead: Option<String>,
    pub is_selected: bool,
    /// It is not being deleted, and is of a mode that takes what the Rollout carries.
    pub is_fit: bool,
    /// Its `spec.release`.
    pub pin: Option<CompactString>,
    /// Its upgrade to that Release is an emergency that overrides its window.
    pub ignores_window: bool,
    pub pulls_from_hub: bool,
    /// As JSON, so that equal ones are judged once.
    pub window: Option<Arc<str>>,
    /// Why the revision cannot be filled in for it.
    pub lack: Option<Box<str>>,
}

pub(crate) struct AppFacts {
    pub site: CompactString,
    pub revision: Option<CompactString>,
    pub attempt: u32,
    pub pending: Option<Box<PendingChange>>,
    pub is_ready: bool,
}

pub(crate) struct FunctionFacts {
    /// The sites that it counts for, with commas between.
    pub places: CompactString,
    pub is_ready: bool,
}

/// Each list is in the snapshot's order.
#[derive(Default)]
pub(crate) struct Facts {
    /// The AppSet, the goal, the selector and the budgets that they were read for.
    basis: (Option<String>, String, LabelSelector, Vec<Budget>),
    pub sites: Vec<Read<SiteFacts>>,
    /// `None` for the App of another AppSet.
    pub apps: Vec<Read<Option<AppFacts>>>,
    pub functions: Vec<Read<FunctionFacts>>,
}

struct SiteReader<'a> {
    snapshot: &'a Snapshot,
    track: Track<'a>,
    budgets: &'a [Budget],
    assigned_key: String,
    ahead_key: String,
    assignments: HashMap<&'a str, Option<Arc<Assignment>>>,
    windows: HashMap<&'a Value, Arc<str>>,
}

impl<'a> SiteReader<'a> {
    fn new(snapshot: &'a Snapshot, track: Track<'a>, budgets: &'a [Budget]) -> Self {
        let (assigned_key, ahead_key) = (track.assigned(), track.ahead());
        let (assignments, windows) = Default::default();
        Self { snapshot, track, budgets, assigned_key, ahead_key, assignments, windows }
    }

    fn read(&mut self, Opened { object: site, spec, status }: Opened<'a>) -> SiteFacts {
        let (mut assigned, mut ahead, mut is_awaited) = (None, None, false);
        for (key, text) in site.metadata.annotations.iter().flatten() {
            if *key == self.assigned_key {
                let parse = || serde_json::from_str(text).ok().map(Arc::new);
                assigned = self.assignments.entry(text).or_insert_with(parse).clone();
                is_awaited |= assigned.as_ref().is_some_and(|own| own.outcome.is_none());
            } else if *key == self.ahead_key {
                ahead = Some(text.clone());
            } else if key.starts_with(Track::ASSIGNED) {
                is_awaited |= Assignment::open(text).is_some();
            }
        }
        let window = Some(field(spec, "maintenanceWindow")).filter(|window| !window.is_null());
        let is_managed = field(spec, "mode").as_str().is_none_or(|mode| mode == "Managed");
        let is_selected = self.snapshot.selector.matches(site);
        SiteFacts {
            name: site.name().into(),
            groups: Groups::of(self.budgets, &site.metadata.labels),
            state: SiteState::deserialize(field(status, "state")).ok(),
            release: field(status, "release").as_str().map(Into::into),
            assigned,
            is_awaited,
            ahead,
            is_selected,
            is_fit: !site.is_deleting() && (is_managed || self.track.app_set().is_some()),
            pin: field(spec, "release").as_str().map(Into::into),
            ignores_window: self.track == Track::Pinned && {
                let emergency = field(spec, "emergency");
                emergency["ignoreWindows"] == true
                    && emergency["release"] == *field(spec, "release")
            },
            pulls_from_hub: field(spec, "pullFromHub").as_bool() == Some(true),
            window: window.map(|own| {
                self.windows.entry(own).or_insert_with(|| own.to_string().into()).clone()
            }),
            lack: match &self.snapshot.cargo {
                Cargo::Revision { renderer, .. } if is_selected => {
                    renderer.check(site).err().map(Box::from)
                }
                _ => None,
            },
        }
    }
}

fn read_app(Opened { object: app, spec, status }: Opened, track: Track) -> Option<AppFacts> {
    (track.app_set().is_some() && app.label(SET) == track.app_set()).then(|| AppFacts {
        attempt: field(spec, "attempt").as_u64().unwrap_or_default() as u32,
        pending: PendingChange::of(app).map(Box::new),
        site: text(field(spec, "site")).into(),
        revision: app.annotation(REVISION).map(Into::into),
        is_ready: text(field(ready_in(status), "status")) == "True",
    })
}

fn read_function(Opened { object: function, status, .. }: Opened) -> FunctionFacts {
    let (places, state) = (text(field(status, "deployedCluster")), state_in(status));
    // One site out of reach would otherwise count against all that share a function.
    let counts = !function.is_deleting() && (!places.contains(',') || state != "Unknown");
    FunctionFacts { places: if counts { places } else { "" }.into(), is_ready: state == "Ready" }
}

impl Facts {
    pub fn refresh(&mut self, snapshot: &Snapshot, own: &Known, budgets: &[Budget]) {
        let (set, selector) = (own.spec.app_set.clone(), snapshot.selector.clone());
        let basis = (set, own.spec.goal().into(), selector, budgets.into());
        if self.basis != basis {
            *self = Self { basis, ..Self::default() };
        }
        let track = own.spec.track();
        refresh(&mut self.sites, &snapshot.sites, || {
            let mut reader = SiteReader::new(snapshot, track, budgets);
            move |site| reader.read(site)
        });
        refresh(&mut self.apps, &snapshot.apps, || |app| read_app(app, track));
        refresh(&mut self.functions, &snapshot.functions, || read_function);
    }
}
