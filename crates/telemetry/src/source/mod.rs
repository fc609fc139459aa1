//! The controller of a TargetSource.

mod inventory;
mod mapping;
mod poll;
mod push;

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::flux::REQUESTED_AT;
use farside_api::gnmic::{
    self, Authentication, GnmicDuration, HttpProvider, KeySelector, TargetSourceReason as Reason,
    TargetSourceSpec, TargetSourceStatus,
};
use farside_api::{Kind, Object, ObjectRef, Result, fingerprint, kinds, permanent};
use farside_cluster::{
    BackgroundTask, Cluster, ClusterError, ObjectHandle, Observer, Reconciler, Requeue,
};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;

use self::inventory::Inventory;
use self::poll::{Credentials, Poll};
use self::push::Authenticator;
pub(crate) use self::push::serve_pushes;
use crate::decode::{data_text, strict_spec};
use crate::{set_condition, summarize};

const FINALIZER: &str = "operator.gnmic.dev/targetsource-finalizer";

const RETRY_INTERVAL: Duration = Duration::from_secs(60);

/// How a poll ended.
#[derive(Clone)]
struct SyncResult {
    /// When, if its list was whole.
    time: Option<Timestamp>,
    errors: Vec<String>,
}

#[derive(Deserialize)]
struct BasicCredentials {
    username: String,
    password: String,
}

pub(crate) struct TargetSourceReconciler {
    api: Arc<Cluster>,
    poll: BackgroundTask<SyncResult>,
}

/// Reads from the Secrets and ConfigMaps of a TargetSource's namespace.
struct KeyReader<'a> {
    api: &'a Arc<Cluster>,
    observer: &'a Observer,
    namespace: &'a str,
}

fn basic_header(json: String) -> Result<String> {
    let fields = serde_json::from_str::<serde_json::Map<_, _>>(&json);
    let invalid = permanent!("its credentialSecretRef must be JSON with a username and a password");
    let BasicCredentials { username, password } =
        fields.and_then(BasicCredentials::deserialize).or(Err(invalid))?;
    Ok(format!("Basic {}", BASE64_STANDARD.encode([username, password].join(":"))))
}

impl KeyReader<'_> {
    async fn read(&self, kind: Kind, key: &KeySelector) -> Result<String> {
        let name = ObjectRef::new(kind, self.namespace, &key.name);
        let found = self.observer.get(self.api, &name).await?;
        data_text(&*found.ok_or(permanent!("{name} does not exist"))?, &key.key)
    }

    async fn credentials(&self, http: &HttpProvider) -> Result<Credentials> {
        let read = async |kind, key: &KeySelector| {
            let text = self.read(kind, key).await;
            if key.optional { Ok(text.ok()) } else { text.map(Some) }
        };
        let Authentication { basic, token } = http.authentication.clone().unwrap_or_default();
        let mut credentials = Credentials::default();
        if let Some(basic) = basic {
            let text = read(kinds::SECRET, &basic.credential_secret_ref).await?;
            credentials.authorization = text.map(basic_header).transpose()?;
        } else if let Some(auth) = token {
            let token = read(kinds::SECRET, &auth.token_secret_ref).await?;
            credentials.authorization =
                token.map(|token| format!("{} {}", auth.scheme, token.trim()));
        }
        if let Some(key) = http.tls.as_ref().and_then(|tls| tls.ca_bundle_ref.as_ref()) {
            credentials.ca_bundle = read(kinds::CONFIG_MAP, key).await?;
        }
        Ok(credentials)
    }
}

impl TargetSourceReconciler {
    pub fn new(api: Arc<Cluster>) -> Self {
        Self { api, poll: BackgroundTask::default() }
    }

    /// The type of the condition that holds, and its message.
    async fn sync(
        &mut self,
        source: &Arc<Object>,
        observer: &Observer,
        last: &mut Option<Timestamp>,
    ) -> Result<(Reason, String)> {
        let spec: TargetSourceSpec = strict_spec(source)?;
        let http = spec.provider.http.clone().ok_or(permanent!("spec.provider has no http"))?;
        let keys = KeyReader { api: &self.api, observer, namespace: source.namespace() };
        let pushes = match http.push.as_ref().filter(|push| push.enabled).map(|push| &push.auth) {
            Some(Some(auth)) => {
                Authenticator::read(&keys, auth).await.map(|_| "it takes pushes")?
            }
            Some(None) => "it takes pushes from anyone, as it has no push.auth",
            None => "",
        };
        if http.url.as_ref().is_none_or(String::is_empty) {
            self.poll = BackgroundTask::default();
            let ready = (!pushes.is_empty()).then(|| (Reason::Ready, pushes.into()));
            return ready.ok_or(permanent!("it has no url, and push.enabled is false"));
        }
        let credentials = keys.credentials(&http).await?;
        let requested_at = source.annotation(REQUESTED_AT);
        let key = fingerprint(&json!([source.generation(), requested_at, credentials]));
        let interval = GnmicDuration::or(http.interval, 1800).max(Duration::from_secs(1));
        let poll = Poll::new(http, credentials)?;
        let inventory = Inventory { api: self.api.clone(), source: source.clone(), spec };
        let lifetime = |result: &SyncResult| {
            Some(result.time.map_or(interval.min(RETRY_INTERVAL), |_| interval))
        };
        let run = || async move { inventory.replace(poll.list().await).await };
        let Some(SyncResult { time, errors }) = self.poll.outcome(observer, key, lifetime, run)
        else {
            return Ok((Reason::Reconciling, "its first poll is under way".into()));
        };
        *last = time.or(*last);
        Ok(match errors.is_empty() {
            true => (Reason::Ready, pushes.into()),
            false => (Reason::Degraded, summarize(&errors)),
        })
    }
}

impl Reconciler for TargetSourceReconciler {
    async fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue, ClusterError> {
        let source = handle.object().clone();
        let mut targets = observer.list(&self.api, &gnmic::TARGET, source.namespace(), "").await?;
        targets.retain(|target| target.is_owned_by(&source));
        if source.is_deleting() {
            self.poll = BackgroundTask::default();
            for target in targets.iter().filter(|_| !handle.has_finalizer("orphan")) {
                self.api.delete(&target.object_ref()).await?;
            }
            return handle.set_finalizer(FINALIZER, false).await.map(|()| Requeue::OnChange);
        }
        handle.set_finalizer(FINALIZER, true).await?;
        let mut status: TargetSourceStatus = source.status().unwrap_or_default();
        let outcome = self.sync(&source, observer, &mut status.last_sync).await;
        let (reason, message) = outcome.unwrap_or_else(|error| {
            self.poll = BackgroundTask::default();
            (Reason::Stalled, error.to_string())
        });
        let conditions = &mut status.conditions;
        for state in [Reason::Ready, Reason::Reconciling, Reason::Degraded, Reason::Stalled] {
            let type_ = state.to_string();
            if state == reason || state == Reason::Ready {
                set_condition(conditions, &source, &type_, state == reason, reason, &message);
            } else {
                conditions.remove(&type_);
            }
        }
        status.observed_generation = source.generation();
        status.status = Some(reason.to_string());
        status.targets_count = Some(targets.len() as i32);
        handle.write_status(&status).await?;
        Ok(self.poll.due().map_or(Requeue::OnChange, Requeue::At))
    }
}
