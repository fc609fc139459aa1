//! What every pass asks of every object. It is read once for each version, as few of a fleet's
//! objects change between two passes. Short texts lie inline, since a pass spends its time waiting
//! for memory.

use std::sync::{Arc, OnceLock};

use compact_str::CompactString;
use farside_api::app_set::{REVISION, SET};
use farside_api::rollout::{Assignment, Known, Track};
use farside_api::site::SiteState;
use farside_api::{LabelSelector, Object};
use serde::Deserialize;

use crate::Snapshot;
use crate::signs::{ready, state_of, text};

pub(crate) struct Read<T> {
    pub object: Arc<Object>,
    pub facts: T,
}

pub(crate) struct SiteFacts {
    pub name: CompactString,
    pub state: Option<SiteState>,
    pub release: Option<CompactString>,
    pub assigned: Option<Assignment>,
    /// Some Rollout's assignment has no outcome yet.
    pub is_awaited: bool,
    /// What it has been told to download.
    pub ahead: Option<String>,
    pub is_selected: bool,
    /// It is not being deleted, and is of a mode that takes what the Rollout carries.
    pub is_fit: bool,
    pub is_pinned: bool,
    pub pulls_from_hub: bool,
    /// As JSON, so that equal ones are judged once.
    pub window: Option<String>,
    /// Why the revision cannot be filled in for it, once that has been asked.
    pub lack: OnceLock<Option<String>>,
}

pub(crate) struct AppFacts {
    pub site: CompactString,
    pub revision: Option<CompactString>,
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
    /// The AppSet, the goal and the selector that they were read for.
    basis: (Option<String>, String, LabelSelector),
    pub sites: Vec<Read<SiteFacts>>,
    /// `None` for the App of another AppSet.
    pub apps: Vec<Read<Option<AppFacts>>>,
    pub functions: Vec<Read<FunctionFacts>>,
}

/// Any order gives the right result, and that of names a quick one.
fn refresh<T>(known: &mut Vec<Read<T>>, objects: &[Arc<Object>], read: impl Fn(&Object) -> T) {
    // Mostly no object has come or gone.
    if known.len() == objects.len() {
        let changed =
            known.iter_mut().zip(objects).filter(|(own, new)| !Arc::ptr_eq(&own.object, new));
        for (own, object) in changed.take_while(|(own, new)| own.object.name() == new.name()) {
            *own = Read { object: object.clone(), facts: read(object) };
        }
        if known.iter().zip(objects).all(|(own, new)| Arc::ptr_eq(&own.object, new)) {
            return;
        }
    }
    let mut earlier = std::mem::take(known).into_iter().peekable();
    known.extend(objects.iter().map(|object| {
        let is_same = |own: &Read<T>| Arc::ptr_eq(&own.object, object);
        while earlier.next_if(|own| !is_same(own) && own.object.name() <= object.name()).is_some() {
        }
        earlier
            .next_if(is_same)
            .unwrap_or_else(|| Read { object: object.clone(), facts: read(object) })
    }));
}

impl Facts {
    pub fn refresh(&mut self, snapshot: &Snapshot, own: &Known) {
        let basis = (own.spec.app_set.clone(), own.spec.goal().into(), snapshot.selector.clone());
        if self.basis != basis {
            *self = Self { basis, ..Self::default() };
        }
        let track = own.spec.track();
        let (assigned_key, ahead_key) = (track.assigned(), track.ahead());
        refresh(&mut self.sites, &snapshot.sites, |site| {
            let (spec, status) = (&site.body["spec"], &site.body["status"]);
            let is_open = |(key, text): (&String, &String)| {
                key.starts_with(Track::ASSIGNED) && Assignment::open(text).is_some()
            };
            let is_managed = spec["mode"].as_str().is_none_or(|mode| mode == "Managed");
            let window = Some(&spec["maintenanceWindow"]).filter(|window| !window.is_null());
            SiteFacts {
                name: site.name().into(),
                state: SiteState::deserialize(&status["state"]).ok(),
                release: status["release"].as_str().map(Into::into),
                assigned: site
                    .annotation(&assigned_key)
                    .and_then(|text| serde_json::from_str(text).ok()),
                is_awaited: site.metadata.annotations.iter().flatten().any(is_open),
                ahead: site.annotation(&ahead_key).map(String::from),
                is_selected: snapshot.selector.matches(site),
                is_fit: !site.is_deleting() && (is_managed || track != Track::Release),
                is_pinned: !spec["release"].is_null(),
                pulls_from_hub: spec["pullFromHub"] == true,
                window: window.map(ToString::to_string),
                lack: OnceLock::new(),
            }
        });
        refresh(&mut self.apps, &snapshot.apps, |app| {
            (app.label(SET).map(Track::AppSet) == Some(track)).then(|| AppFacts {
                site: text(&app.body["spec"]["site"]).into(),
                revision: app.annotation(REVISION).map(Into::into),
                is_ready: ready(app)["status"] == "True",
            })
        });
        refresh(&mut self.functions, &snapshot.functions, |function| {
            let (places, state) =
                (text(&function.body["status"]["deployedCluster"]), state_of(function));
            // One site out of reach would otherwise count against all that share a function.
            let counts = !function.is_deleting() && (!places.contains(',') || state != "Unknown");
            FunctionFacts {
                places: if counts { places } else { "" }.into(),
                is_ready: state == "Ready",
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;

    use super::*;

    fn named(name: u8, generation: i64) -> Arc<Object> {
        let metadata = serde_json::json!({"name": format!("{name:03}"), "generation": generation});
        Object::from_value(serde_json::json!({"metadata": metadata})).unwrap().into()
    }

    proptest! {
        /// Each round leaves each name out, keeps its object, or gives it a new one.
        #[test]
        fn only_what_has_changed_is_read_again(
            rounds in prop::collection::vec((prop::collection::vec(0..3u8, 12), any::<bool>()), 1..8),
        ) {
            let (mut known, mut held) = (Vec::new(), vec![None; 12]);
            let mut is_ordered = true;
            for (round, (fates, is_reversed)) in rounds.into_iter().enumerate() {
                let mut new = 0;
                for (name, fate) in fates.into_iter().enumerate() {
                    held[name] = held[name].take().filter(|_| fate == 1).or_else(|| {
                        new += usize::from(fate > 0);
                        (fate > 0).then(|| named(name as u8, round as i64))
                    });
                }
                let (mut objects, reads) = (Vec::from_iter(held.iter().flatten().cloned()), Cell::new(0));
                if is_reversed {
                    objects.reverse();
                }
                let read = |object: &Object| (object.name().to_owned(), object.generation());
                refresh(&mut known, &objects, |object| {
                    reads.set(reads.get() + 1);
                    read(object)
                });
                prop_assert!(known.iter().map(|own| own.facts.clone()).eq(objects.iter().map(|own| read(own))));
                let was_ordered = std::mem::replace(&mut is_ordered, !is_reversed);
                prop_assert!(reads.get() == new || !(was_ordered && is_ordered));
            }
        }
    }
}
