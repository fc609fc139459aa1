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
    self, Authentication, Http, KeyRef, Span, TargetSourceSpec, TargetSourceStatus,
};
use farside_api::{
    Condition, Kind, Object, ObjectRef, READY, RECONCILING, STALLED, Truth, fingerprint, kinds,
};
use farside_cluster::{
    Cluster, ClusterError, Errand, Next, Observer, Reconciler, Subject, data_of,
};
use jiff::Timestamp;
use serde_json::{Value, json};

use self::inventory::Inventory;
use self::poll::Poll;
pub(crate) use self::push::serve_pushes;
use crate::sum_up;

const FINALIZER: &str = "operator.gnmic.dev/targetsource-finalizer";
const DEGRADED: &str = "Degraded";
const RETRY: Duration = Duration::from_secs(60);

/// How a poll ended.
#[derive(Clone)]
struct Synced {
    /// When, if its list was whole.
    time: Option<Timestamp>,
    troubles: Vec<String>,
}

pub(crate) struct Keeper {
    api: Arc<Cluster>,
    poll: Errand<Synced>,
}

/// One key of a Secret or a ConfigMap of the source's namespace.
async fn read_key(
    api: &Arc<Cluster>,
    observer: &Observer,
    kind: Kind,
    source: &Object,
    key: &KeyRef,
) -> Result<String, String> {
    let name = ObjectRef::new(kind, source.namespace(), &key.name);
    let found = observer
        .get(api, &name)
        .await
        .map_err(|error| error.to_string())?
        .ok_or_else(|| format!("{name} does not exist"))?;
    data_of(&found, &key.key)
        .and_then(|own| String::from_utf8(own).ok())
        .filter(|own| !own.is_empty())
        .ok_or_else(|| format!("{name} has no {}", key.key))
}

impl Keeper {
    pub fn new(api: Arc<Cluster>) -> Self {
        Self { api, poll: Errand::default() }
    }

    /// The Authorization header, and the CAs.
    async fn access(
        &self,
        observer: &Observer,
        source: &Object,
        http: &Http,
    ) -> Result<[Option<String>; 2], String> {
        let read = async |kind, key: &KeyRef| {
            read_key(&self.api, observer, kind, source, key)
                .await
                .map(Some)
                .or_else(|why| if key.optional { Ok(None) } else { Err(why) })
        };
        let basic = |text: String| {
            let pair: Value = text.parse().unwrap_or_default();
            let pair = pair["username"]
                .as_str()
                .zip(pair["password"].as_str())
                .ok_or("its credentialSecretRef must be JSON with a username and a password")?;
            Ok::<_, String>(format!(
                "Basic {}",
                BASE64_STANDARD.encode(format!("{}:{}", pair.0, pair.1))
            ))
        };
        let login = match &http.authentication {
            Some(Authentication { basic: Some(own), .. }) => {
                read(kinds::SECRET, &own.credential_secret_ref).await?.map(basic).transpose()?
            }
            Some(Authentication { token: Some(own), .. }) => {
                read(kinds::SECRET, &own.token_secret_ref)
                    .await?
                    .map(|token| format!("{} {}", own.scheme, token.trim()))
            }
            _ => None,
        };
        let roots = match http.tls.as_ref().and_then(|own| own.ca_bundle_ref.as_ref()) {
            Some(key) => read(kinds::CONFIG_MAP, key).await?,
            None => None,
        };
        Ok([login, roots])
    }

    /// The type of the condition that holds, and its message.
    async fn sync(
        &mut self,
        source: &Arc<Object>,
        observer: &Observer,
        last: &mut Option<Timestamp>,
    ) -> Result<(&'static str, String), String> {
        let spec: TargetSourceSpec = crate::plan::spec_of(source)?;
        let http = spec.provider.http.clone().ok_or("spec.provider has no http")?;
        let pushes = match http.push.as_ref().filter(|own| own.enabled).map(|own| &own.auth) {
            Some(Some(auth)) => push::Guard::read(&self.api, observer, source, auth)
                .await
                .map(|_| "it takes pushes")?,
            Some(None) => "it takes pushes from anyone, as it has no push.auth",
            None => "",
        };
        if http.url.as_ref().is_none_or(String::is_empty) {
            self.poll = Errand::default();
            return if pushes.is_empty() {
                Err("it has no url, and push.enabled is false".into())
            } else {
                Ok((READY, pushes.into()))
            };
        }
        let access = self.access(observer, source, &http).await?;
        let key =
            fingerprint(&json!([source.generation(), source.annotation(REQUESTED_AT), access]));
        let interval = Span::or(http.interval, 1800).max(Duration::from_secs(1));
        let (poll, inventory) = (
            Poll::new(http, access)?,
            Inventory { api: self.api.clone(), source: source.clone(), spec },
        );
        let lasts =
            |own: &Synced| Some(if own.time.is_some() { interval } else { interval.min(RETRY) });
        Ok(
            match self.poll.outcome(observer, key, lasts, || async move {
                inventory.replace(poll.list().await).await
            }) {
                None => (RECONCILING, "its first poll is under way".into()),
                Some(Synced { time, troubles }) => {
                    *last = time.or(*last);
                    if troubles.is_empty() {
                        (READY, pushes.into())
                    } else {
                        (DEGRADED, sum_up(&troubles))
                    }
                }
            },
        )
    }
}

impl Reconciler for Keeper {
    async fn pass(
        &mut self,
        subject: &mut Subject,
        observer: &Observer,
    ) -> Result<Next, ClusterError> {
        let source = subject.object().clone();
        let mut targets = observer.list(&self.api, &gnmic::TARGET, source.namespace(), "").await?;
        targets.retain(|own| own.is_owned_by(&source));
        if source.is_deleting() {
            self.poll = Errand::default();
            for target in targets.iter().filter(|_| !subject.has_finalizer("orphan")) {
                self.api.delete(&target.reference()).await?;
            }
            return subject.set_finalizer(FINALIZER, false).await.map(|()| Next::OnChange);
        }
        subject.set_finalizer(FINALIZER, true).await?;
        let mut status = source.status().unwrap_or_else(|_| TargetSourceStatus::default());
        let outcome = self.sync(&source, observer, &mut status.last_sync).await;
        let (state, message) = outcome.unwrap_or_else(|why| {
            self.poll = Errand::default();
            (STALLED, why)
        });
        for type_ in [READY, RECONCILING, DEGRADED, STALLED] {
            if type_ == state || type_ == READY {
                status.conditions.set(
                    Condition::new(
                        type_,
                        if type_ == state { Truth::True } else { Truth::False },
                        state,
                        &message,
                    ),
                    source.generation(),
                    Timestamp::now(),
                );
            } else {
                status.conditions.remove(type_);
            }
        }
        (status.observed_generation, status.status, status.targets_count) =
            (source.generation(), Some(state.into()), Some(targets.len() as i32));
        subject.write_status(&status).await?;
        Ok(self.poll.due().map_or(Next::OnChange, Next::At))
    }
}
