//! What the objects on the hub say of one site.

use std::cell::LazyCell;

use farside_api::app::APP_REVISION;
use farside_api::app_set::REVISION;
use farside_api::rollout::{Assignment, Track};
use farside_api::site::SiteState;
use farside_api::{Object, READY};
use foldhash::HashMap;
use jiff::Timestamp;
use serde_json::Value;

use crate::facts::{AppFacts, Facts, FunctionFacts, SiteFacts};
use crate::reading::{Read, field};

/// What a site shows of the change that it was assigned.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Sign {
    /// Since this time at the latest.
    Good(Option<Timestamp>),
    Working(String),
    /// It is in place, and not healthy.
    Unwell(String),
    /// It waits for its maintenance window, which is no fault of the change.
    Dormant,
    Unseen,
    Failed(String),
}

/// One site's objects.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub site: &'a Object,
    pub facts: &'a SiteFacts,
    /// That of the Rollout's AppSet.
    pub app: Option<(&'a Object, &'a AppFacts)>,
    functions: &'a [Runs<'a>],
}

/// A site's place among all, and a function that runs there.
type Runs<'a> = (usize, &'a Read<FunctionFacts>);

/// Apps and NFDeployments, by site.
pub(crate) struct Index<'a> {
    sites: &'a [Read<SiteFacts>],
    apps: Vec<Option<(&'a Object, &'a AppFacts)>>,
    /// In the sites' order.
    functions: Vec<Runs<'a>>,
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn ready_in(status: &Value) -> &Value {
    let all = field(status, "conditions").as_array().map_or(&[][..], Vec::as_slice);
    all.iter().find(|condition| text(field(condition, "type")) == READY).unwrap_or(&Value::Null)
}

fn ready(object: &Object) -> &Value {
    ready_in(&object.body["status"])
}

fn message(object: &Object) -> String {
    text(&ready(object)["message"]).into()
}

fn since(object: &Object) -> Option<Timestamp> {
    text(&ready(object)["lastTransitionTime"]).parse().ok()
}

fn is_observed(object: &Object) -> bool {
    object.body["status"]["observedGeneration"] == object.generation()
}

pub(crate) fn state_in(status: &Value) -> &str {
    text(field(status, "nfoNfDeploymentStatus"))
}

fn sign_of(function: &Object) -> Sign {
    let said = || format!("{}: {}", function.reference(), message(function));
    match state_in(&function.body["status"]) {
        _ if !is_observed(function) => {
            Sign::Working(format!("waiting for {}", function.reference()))
        }
        "Ready" => Sign::Good(since(function)),
        "Deploying" => Sign::Working(said()),
        "Unknown" => Sign::Unseen,
        _ => Sign::Unwell(said()),
    }
}

impl<'a> Index<'a> {
    pub fn of(all: &'a Facts) -> Self {
        let name = |site: &'a Read<SiteFacts>| site.facts.name.as_str();
        let places = LazyCell::new(|| HashMap::from_iter(all.sites.iter().map(name).zip(0..)));
        // Apps and functions are named after their sites, so mostly the next site is the one.
        let mut next = 0;
        let mut find = |site: &str| {
            let is_next = all.sites.get(next).map(name) == Some(site);
            let at = if is_next { next } else { *places.get(site)? };
            next = (at + 1) % all.sites.len();
            Some(at)
        };
        let mut apps = vec![None; all.sites.len()];
        for Read { object, facts } in &all.apps {
            if let Some(own) = facts
                && let Some(at) = find(&own.site)
            {
                apps[at] = Some((&**object, own));
            }
        }
        let mut functions = Vec::with_capacity(all.functions.len());
        for function in &all.functions {
            let sites = function.facts.places.split(',').filter_map(&mut find);
            functions.extend(sites.map(|at| (at, function)));
        }
        functions.sort_by_key(|(at, _)| *at);
        Self { sites: &all.sites, apps, functions }
    }

    /// In the snapshot's order.
    pub fn places(&'a self) -> impl Iterator<Item = Place<'a>> {
        let mut rest = &self.functions[..];
        self.sites.iter().enumerate().map(move |(at, Read { object: site, facts })| {
            let functions;
            (functions, rest) = rest.split_at(rest.iter().take_while(|own| own.0 == at).count());
            Place { site, facts, app: self.apps[at], functions }
        })
    }
}

impl<'a> Place<'a> {
    pub fn is(&self, state: SiteState) -> bool {
        self.facts.state == Some(state)
    }

    pub fn is_reachable(&self) -> bool {
        use SiteState::*;
        matches!(self.facts.state, Some(Ready | Degraded | Blocked | Upgrading))
    }

    fn functions(&self) -> impl Iterator<Item = &'a Object> {
        self.functions.iter().map(|(_, function)| &*function.object)
    }

    pub fn last_contact(&self) -> Option<Timestamp> {
        text(&self.site.body["status"]["lastContact"]).parse().ok()
    }

    pub fn attempt(&self) -> u32 {
        self.site.body["spec"]["attempt"].as_u64().unwrap_or_default() as u32
    }

    /// Someone has had its failed upgrade tried again, as `farside site retry` does.
    pub fn is_retried(&self) -> bool {
        let assigned = self
            .facts
            .assigned
            .as_ref()
            .filter(|assigned| assigned.pin.as_deref() == self.facts.pin.as_deref());
        assigned
            .and_then(|assigned| assigned.failed_attempt)
            .is_some_and(|failed| failed != self.attempt())
    }

    pub fn is_well(&self) -> bool {
        self.is(SiteState::Ready)
            && self.functions.iter().all(|(_, function)| function.facts.is_ready)
    }

    /// Whether what a Rollout on this track carries is failing.
    pub fn is_broken(&self, track: Track) -> bool {
        match track {
            Track::Release | Track::Pinned => !self.is(SiteState::Ready),
            Track::Bootstrap => !self.is_well(),
            Track::AppSet(_) | Track::Values(_) => self.app.is_some_and(|(_, app)| !app.is_ready),
        }
    }

    /// The digest of the variables that its bootstrap files wait to get from this Rollout.
    pub fn pending_variables(&self, rollout: &str) -> Option<&'a str> {
        let pending = self.site.text("/status/bootstrap/pending");
        pending.filter(|_| self.site.text("/status/bootstrap/rollout") == Some(rollout))
    }

    /// The Release, the revision or the digest of variables that it has.
    pub fn runs(&self, track: Track) -> Option<&'a str> {
        match track {
            Track::Release | Track::Pinned => self.facts.release.as_deref(),
            Track::Bootstrap => self.site.text("/status/bootstrap/digest"),
            Track::AppSet(_) | Track::Values(_) => self.app?.1.revision.as_deref(),
        }
    }

    pub fn sign(&self, track: Track, assigned: &Assignment) -> Sign {
        match track {
            _ if !self.is_reachable() => Sign::Unseen,
            Track::Release | Track::Pinned => self.sign_of_release(assigned),
            Track::Bootstrap
                if self.runs(track).is_some()
                    && self.site.body["status"]["bootstrap"]["assignment"] != assigned.attempt =>
            {
                Sign::Working("waiting for its bootstrap files to be written".into())
            }
            Track::Bootstrap => self.sign_of_site(),
            Track::AppSet(_) | Track::Values(_) => self.sign_of_app(assigned),
        }
    }

    fn sign_of_release(&self, assigned: &Assignment) -> Sign {
        let status = &self.site.body["status"];
        let upgrade = &status["upgrade"];
        match self.facts.state {
            _ if status["assignment"] != assigned.attempt
                || (assigned.pin.is_some() && !is_observed(self.site)) =>
            {
                Sign::Working("waiting for its upgrade to start".into())
            }
            Some(SiteState::Blocked) => Sign::Failed(message(self.site)),
            _ if !upgrade.is_null() && upgrade["startedAt"].is_null() => Sign::Dormant,
            _ if !upgrade.is_null() || self.runs(Track::Release) != assigned.goal.as_deref() => {
                Sign::Working(message(self.site))
            }
            _ => self.sign_of_site(),
        }
    }

    /// Its nodes, and every function that runs there.
    fn sign_of_site(&self) -> Sign {
        match self.facts.state {
            Some(SiteState::Ready) => {
                self.functions().fold(Sign::Good(since(self.site)), |all, function| {
                    match (all, sign_of(function)) {
                        (Sign::Good(a), Sign::Good(b)) => Sign::Good(a.max(b)),
                        (Sign::Good(_), worse) | (_, worse @ Sign::Unwell(_)) | (worse, _) => worse,
                    }
                })
            }
            _ => Sign::Unwell(message(self.site)),
        }
    }

    fn sign_of_app(&self, assigned: &Assignment) -> Sign {
        let is_assigned = |app: &Object| {
            app.annotation(REVISION) == assigned.goal.as_deref()
                && app.body["spec"]["attempt"].as_u64() >= Some(assigned.attempt.into())
                && is_observed(app)
        };
        let app = match self.app {
            None if assigned.goal.is_none() => return Sign::Good(None),
            Some((app, _)) if is_assigned(app) => app,
            _ => return Sign::Working("waiting for its App to be changed".into()),
        };
        let (status, ready) = (&app.body["status"], ready(app));
        // A recovery runs to its end, and its failure is not that of the change which waits.
        let last = status.get("operation").unwrap_or(&status["history"][0]);
        let is_earlier =
            last["attempt"].as_u64().is_some_and(|own| own < u64::from(assigned.attempt));
        match (text(&ready["status"]), text(&ready["reason"])) {
            (_, reason)
                if is_earlier
                    && (last["failure"].is_string() || reason.ends_with("Failed"))
                    && reason != "Refused" =>
            {
                Sign::Working("its App is ending an earlier operation".into())
            }
            _ if let Some(cause) = status["operation"]["failure"].as_str() => {
                Sign::Failed(cause.into())
            }
            (_, "Progressing") => Sign::Working(message(app)),
            (_, "NotReady") => Sign::Unwell(message(app)),
            ("False", _) => Sign::Failed(message(app)),
            ("True", _) if app.items("/status/releases").is_empty() => Sign::Good(None),
            ("True", _) => {
                let is_current = |function: &&Object| {
                    function.name() == app.name()
                        && (function.annotation(APP_REVISION))
                            .is_none_or(|own| own.parse().ok() == status["revision"].as_u64())
                };
                match self.functions().find(is_current) {
                    Some(function) => sign_of(function),
                    None => Sign::Working("waiting for its NFDeployment".into()),
                }
            }
            _ => Sign::Unseen,
        }
    }
}
