//! An object's state, and the states that cause it.

use std::fmt;

use farside_api::app::AppState;
use farside_api::nephio::NfState;
use farside_api::rollout::Phase;
use farside_api::site::SiteState;
use farside_api::{Cause, Kind, Object, ObjectRef};
use farside_cluster::health::Status;
use serde::{Serialize, Serializer};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum State {
    Delivery(NfState),
    Health(Status),
    App(AppState),
    Site(SiteState),
    Rollout(Phase),
}

impl State {
    fn is_healthy(self) -> bool {
        match self {
            Self::Delivery(state) => state == NfState::Ready,
            Self::Health(status) => status == Status::Current,
            Self::App(state) => matches!(state, AppState::Applied | AppState::Uploaded),
            Self::Site(state) => state == SiteState::Ready,
            Self::Rollout(phase) => phase == Phase::Completed,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Delivery(state) => state.fmt(f),
            Self::Health(status) => status.fmt(f),
            Self::App(state) => state.fmt(f),
            Self::Site(state) => state.fmt(f),
            Self::Rollout(phase) => phase.fmt(f),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Finding {
    #[serde(serialize_with = "as_text")]
    pub object: ObjectRef,
    pub state: State,
    /// Stays the same for as long as the failure does, so that storing it is one write.
    pub message: String,
    /// More about it, which may change at any time. It is shown and never stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// The likeliest comes first.
    pub causes: Vec<Finding>,
    /// Its own message is the root cause, and `causes` are only what else is wrong.
    #[serde(skip)]
    pub is_root_cause: bool,
    /// A command that acts on this object.
    #[serde(skip)]
    pub advice: Option<String>,
}

fn as_text<S: Serializer>(object: &ObjectRef, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(object)
}

impl Finding {
    pub fn new(object: ObjectRef, state: State, message: impl ToString) -> Self {
        let message = message.to_string();
        Self {
            object,
            state,
            message,
            detail: None,
            causes: Vec::new(),
            is_root_cause: false,
            advice: None,
        }
    }

    pub(crate) fn health(object: &Object, status: Status, message: impl ToString) -> Self {
        Self::new(object.object_ref(), State::Health(status), message)
    }

    pub fn with_causes(self, causes: Vec<Finding>) -> Self {
        Self { causes, ..self }
    }

    pub(crate) fn add_detail(&mut self, line: &str) {
        self.detail =
            Some(self.detail.take().map_or(line.into(), |detail| format!("{detail}\n{line}")));
    }

    /// Whether it, or anything below it, is not healthy.
    pub fn has_cause(&self) -> bool {
        self.is_root_cause || !self.state.is_healthy() || self.causes.iter().any(Self::has_cause)
    }

    /// A stored message starts with the root cause, which outlasts the pods. This moves it to
    /// `causes`, unless they show it already, and returns whether there was one. A wait can end
    /// before a pod says what is wrong, so a cause below the recorded object takes its place.
    pub fn extract_recorded_cause(&mut self) -> bool {
        let Some((mut recorded, rest)) = Cause::parse(&self.message) else { return false };
        self.message = rest.trim_start_matches("; ").into();
        recorded.chain.retain(|name| *name != self.object.to_string());
        let explains = |live: &Self| {
            let live = live.root_cause();
            live.key == recorded.key || live.chain.contains(&recorded.object)
        };
        if recorded.object == self.object.to_string() {
            self.message = [recorded.message, self.message.clone()].join("; ");
            self.is_root_cause = true;
        } else if let Some(index) = self.causes.iter().position(explains) {
            self.causes[..=index].rotate_right(1);
        } else {
            self.causes.insert(0, Self::from_cause(recorded));
        }
        true
    }

    /// Follows the likeliest causes down to the root. The advice is that of the outermost object
    /// that has any, as that is the one which the user owns.
    pub fn root_cause(&self) -> Cause {
        let mut cause =
            match self.causes.iter().find(|below| !self.is_root_cause && below.has_cause()) {
                Some(below) => below.root_cause(),
                None => Cause::new(&self.message, &self.object, Vec::new()),
            };
        let object = self.object.to_string();
        if cause.object != object {
            cause.chain.push(object);
        }
        cause.advice = self.advice.clone().or(cause.advice);
        cause
    }

    /// One line, with the root cause first.
    pub fn summary(&self) -> String {
        self.root_cause().to_string()
    }

    /// A cause that was stored as text, as findings again.
    fn from_cause(cause: Cause) -> Self {
        let failed = |name: &str, message: &str| {
            let (kind, name) = name.split_once('/').unwrap_or_default();
            let (namespace, name) = name.split_once('/').unwrap_or(("", name));
            let object = ObjectRef::new(Kind::new("", kind), namespace, name);
            Self::new(object, State::Health(Status::Failed), message)
        };
        let root = failed(&cause.object, &cause.message);
        let mut top =
            cause.chain.iter().fold(root, |below, name| failed(name, "").with_causes(vec![below]));
        top.add_detail("as recorded when it failed");
        top
    }
}

/// What `farside why` shows.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    /// Absent if all is healthy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root_cause: Option<Cause>,
    #[serde(flatten)]
    pub finding: Finding,
}

impl From<Finding> for Explanation {
    fn from(finding: Finding) -> Self {
        Self { root_cause: finding.has_cause().then(|| finding.root_cause()), finding }
    }
}

#[cfg(test)]
mod tests {
    use farside_api::kinds;

    use super::*;

    #[test]
    fn a_recorded_cause_comes_first_and_once_whether_or_not_its_pod_is_left() {
        let finding = |kind, name, status, message| {
            Finding::new(ObjectRef::new(kind, "a", name), State::Health(status), message)
        };
        let release =
            |status, causes| finding(kinds::HELM_RELEASE, "web", status, "").with_causes(causes);
        let pod = finding(kinds::POD, "web-new", Status::Failed, "it crashes");
        let recorded = "it crashes (Pod/a/web-old; affects HelmRelease/a/web); the update failed";
        for (live, object, count) in [
            (release(Status::Failed, vec![pod]), "Pod/a/web-new", 1),
            (release(Status::Current, Vec::new()), "Pod/a/web-old", 2),
        ] {
            let mut app =
                finding(kinds::APP, "web", Status::Failed, recorded).with_causes(vec![live]);
            assert!(app.extract_recorded_cause());
            assert_eq!(app.summary(), format!("it crashes ({object}; affects App/a/web)"));
            assert_eq!((&*app.message, app.causes.len()), ("the update failed", count));
        }
    }

    #[test]
    fn a_pod_that_fails_after_the_wait_ended_is_the_cause() {
        let failed = |kind, name, message| {
            Finding::new(ObjectRef::new(kind, "a", name), State::Health(Status::Failed), message)
        };
        let recorded = "0 of 1 pods run (Deployment/a/web); not healthy after 2s";
        for (deployment, expected) in [
            ("web", "it crashes (Pod/a/x1; affects HelmRelease/a/web)"),
            ("other", "0 of 1 pods run (Deployment/a/web; affects HelmRelease/a/web)"),
        ] {
            let pod = failed(kinds::POD, "x1", "it crashes");
            let live = failed(kinds::DEPLOYMENT, deployment, "").with_causes(vec![pod]);
            let mut release = failed(kinds::HELM_RELEASE, "web", recorded).with_causes(vec![live]);
            assert!(release.extract_recorded_cause());
            assert_eq!(release.summary(), expected);
        }
    }
}
