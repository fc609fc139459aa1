//! The operator's hold on one pod: it follows what the pod reports, and gives it its configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use farside_api::gnmic::rest::{
    self, Change, Config, Errors, Phase, Section, State, StateEvent, mask,
};
use farside_cluster::{Backoff, Observer, Signal};
use farside_manifest::Secrets;
use parking_lot::Mutex;
use reqwest::{Certificate, Client, Response, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::{cause, read_within};

/// gnmic drops events for a reader that is slow, so its list is read too.
const POLL: Duration = Duration::from_secs(15);
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 128 << 20;
const MAX_EVENT_BYTES: usize = 1 << 20;
const MOST_STATES: usize = 200_000;

/// In PEM.
#[derive(PartialEq)]
pub(super) struct Tls {
    pub identity: String,
    pub roots: BTreeSet<String>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Address {
    pub uid: String,
    pub socket: SocketAddr,
    /// The name in its certificate.
    pub host: String,
    pub tls: Option<Arc<Tls>>,
}

#[derive(Clone, Default, PartialEq)]
pub(super) enum Contact {
    #[default]
    Untried,
    Made,
    Lost(String),
}

/// What is known of a pod.
#[derive(Clone, Default)]
pub(super) struct Knowledge {
    pub contact: Contact,
    /// `None` until it has first listed its targets.
    pub states: Option<BTreeMap<(Section, String), State>>,
    /// The targets that it has been told of, and may not have reported yet.
    promised: BTreeSet<String>,
    pub wanted: Option<Arc<Config>>,
    /// With what it left out.
    pub applied: Option<(Arc<Config>, Vec<String>)>,
    /// Why it does not take `wanted`.
    pub refusal: Option<String>,
    /// Counts whatever a list that is on its way may have missed.
    news: u64,
    secrets: Arc<Secrets>,
}

impl Knowledge {
    pub fn holds(&self) -> Option<BTreeSet<String>> {
        let reported = self
            .states
            .as_ref()?
            .iter()
            .filter(|(key, own)| key.0 == Section::Targets && own.state != Phase::Stopped);
        Some(reported.map(|(key, _)| key.1.clone()).chain(self.promised.iter().cloned()).collect())
    }

    fn cleaned(&self, message: &str) -> String {
        let message = self.secrets.redact(message);
        message[..message.floor_char_boundary(1000)].into()
    }

    /// The key at its head says whose it is, so that stays even if a password is a word of it.
    fn cleaned_refusal(&self, message: &str, config: &Value) -> String {
        let is_entry = |head: &str| {
            head.split_once(' ').is_some_and(|(section, key)| config[section].get(key).is_some())
        };
        match message.split_once(": ") {
            Some((head, why)) if is_entry(head) => format!("{head}: {}", self.cleaned(why)),
            _ => self.cleaned(message),
        }
    }

    /// Whether it no longer has a target that it took, and is still to have.
    fn has_lost(&self, is_gone: impl Fn(&String) -> bool) -> bool {
        let both = self.wanted.as_ref().zip(self.applied.as_ref());
        both.is_some_and(|(wanted, (applied, _))| {
            Arc::ptr_eq(wanted, applied) && applied.targets.keys().any(is_gone)
        })
    }
}

/// All that `mask` hides in a configuration, as a pod's messages may quote it.
fn secrets_in(config: &Config) -> Secrets {
    fn differences<'a>(plain: &'a Value, masked: &Value, found: &mut BTreeSet<&'a str>) {
        match plain {
            _ if plain == masked => {}
            Value::Object(fields) => fields
                .iter()
                .filter(|(key, _)| *key != "username")
                .for_each(|(key, own)| differences(own, &masked[key], found)),
            other => found.extend(other.as_str()),
        }
    }
    let (plain, mut masked, mut found, mut secrets) =
        (json!(config), json!(config), BTreeSet::new(), Secrets::default());
    mask(&mut masked);
    differences(&plain, &masked, &mut found);
    secrets.note(&json!(found));
    secrets
}

/// gnmic cannot decode a history's times, and would refuse every Pipeline for one. This is the rest
/// of a configuration, and the keys that are left out.
fn without_history(config: &Config) -> Option<(Config, Vec<String>)> {
    let mut rest = config.clone();
    let keys: Vec<_> = rest
        .subscriptions
        .extract_if(.., |_, own| own.get("history").is_some())
        .map(|(key, _)| key)
        .collect();
    // With no subscription of its own, a target would get them all.
    let has_more = |own: &mut Value| {
        own["subscriptions"].as_array_mut().is_some_and(|all| {
            all.retain(|name| !keys.iter().any(|key| name == key));
            !all.is_empty()
        })
    };
    rest.targets.retain(|_, own| has_more(own));
    rest.tunnel_target_matches.retain(|_, own| has_more(&mut own["config"]));
    (!keys.is_empty()).then_some((rest, keys))
}

#[derive(Default)]
struct Shared {
    known: Mutex<Knowledge>,
    learnt: Signal,
    told: Notify,
}

impl Shared {
    /// Gives what the contact was before.
    fn lose(&self, why: String) -> Contact {
        let mut known = self.known.lock();
        // It may have restarted with nothing, and its targets may move meanwhile.
        (known.wanted, known.applied, known.refusal) = (None, None, None);
        let before = std::mem::replace(&mut known.contact, Contact::Lost(why));
        if before != known.contact {
            self.learnt.raise();
        }
        before
    }
}

/// Dropping it lets go of the pod.
pub(super) struct Link {
    pub address: Address,
    shared: Arc<Shared>,
    _task: JoinSet<()>,
}

impl Link {
    pub fn new(address: Address) -> Self {
        let (shared, mut task) = (Arc::<Shared>::default(), JoinSet::new());
        let (own, to) = (shared.clone(), address.clone());
        task.spawn(async move {
            let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
            loop {
                let Err(why) = Session::run(&own, &to).await;
                if own.lose(why) == Contact::Made {
                    backoff.reset();
                }
                tokio::time::sleep(backoff.step()).await;
            }
        });
        Self { address, shared, _task: task }
    }

    pub fn look(&self, observer: &Observer) -> Knowledge {
        observer.follow(&self.shared.learnt);
        self.shared.known.lock().clone()
    }

    pub fn tell(&self, config: Config) {
        let mut known = self.shared.known.lock();
        if known.contact == Contact::Made && known.wanted.as_deref() != Some(&config) {
            known.promised.extend(config.targets.keys().cloned());
            known.wanted = Some(config.into());
            self.shared.told.notify_one();
        }
    }
}

struct Session<'a> {
    shared: &'a Shared,
    client: Client,
    base: String,
}

#[derive(Deserialize)]
struct Listed {
    name: String,
    state: Option<State>,
}

impl Session<'_> {
    async fn run(
        shared: &Shared,
        Address { socket, host, tls, .. }: &Address,
    ) -> Result<Infallible, String> {
        let builder = Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .resolve(host, *socket)
            .connect_timeout(Duration::from_secs(3))
            .read_timeout(PATIENCE + POLL);
        let builder = match tls {
            Some(tls) => builder
                .identity(reqwest::Identity::from_pem(tls.identity.as_bytes()).map_err(cause)?)
                .tls_certs_only(
                    Certificate::from_pem_bundle(
                        Vec::from_iter(tls.roots.clone()).join("\n").as_bytes(),
                    )
                    .map_err(cause)?,
                ),
            None => builder.tls_certs_only([]),
        };
        let base =
            format!("{}://{host}:{}", if tls.is_some() { "https" } else { "http" }, socket.port());
        let session = Session { shared, client: builder.build().map_err(cause)?, base };
        let mut streams = Vec::new();
        for section in [Section::Targets, Section::Outputs, Section::Inputs] {
            let opened = tokio::time::timeout(
                RETRY,
                session
                    .client
                    .get(format!("{}{}/{section}?store=state", session.base, rest::EVENTS))
                    .send(),
            )
            .await;
            // The first versions of gnmic's collector have no events, and are only polled.
            streams
                .extend(opened.map_err(|_| "no answer")?.map_err(cause)?.error_for_status().ok());
        }
        let states = session.list().await?;
        session.learn(|known| {
            (known.contact, known.states, known.promised) =
                (Contact::Made, Some(states), BTreeSet::new())
        });
        let follow = async {
            futures::future::try_join_all(streams.into_iter().map(|own| session.follow(own)))
                .await?;
            std::future::pending().await
        };
        tokio::select! {
            end = follow => end,
            end = session.poll() => end,
            end = session.push() => end,
        }
    }

    fn learn(&self, change: impl FnOnce(&mut Knowledge)) {
        let mut known = self.shared.known.lock();
        known.news += 1;
        change(&mut known);
        self.shared.learnt.raise();
    }

    fn cleaned(&self, state: State) -> State {
        State {
            failed_reason: self.shared.known.lock().cleaned(&state.failed_reason),
            last_updated: None,
            ..state
        }
    }

    async fn list(&self) -> Result<BTreeMap<(Section, String), State>, String> {
        let response = self
            .client
            .get(format!("{}{}", self.base, rest::TARGETS))
            .timeout(RETRY)
            .send()
            .await
            .and_then(Response::error_for_status);
        let body = read_within(response.map_err(cause)?, MAX_ANSWER_BYTES).await?;
        let all: Option<Vec<Listed>> =
            serde_json::from_slice(&body).map_err(|_| "its list of targets is not as gnmic's")?;
        Ok(all
            .into_iter()
            .flatten()
            .map(|own| ((Section::Targets, own.name), self.cleaned(own.state.unwrap_or_default())))
            .collect())
    }

    async fn poll(&self) -> Result<Infallible, String> {
        loop {
            tokio::time::sleep(POLL).await;
            let before = self.shared.known.lock().news;
            let (mut states, mut known) = (self.list().await?, self.shared.known.lock());
            states.extend(
                known
                    .states
                    .iter()
                    .flatten()
                    .filter(|(key, _)| key.0 != Section::Targets)
                    .map(|(key, own)| (key.clone(), own.clone())),
            );
            if known.news == before
                && known.has_lost(|key| !states.contains_key(&(Section::Targets, key.clone())))
            {
                known.applied = None;
                self.shared.told.notify_one();
            }
            if known.news == before && known.states.as_ref() != Some(&states) {
                known.states = Some(states);
                self.shared.learnt.raise();
            }
        }
    }

    async fn follow(&self, mut stream: Response) -> Result<Infallible, String> {
        let mut unread = Vec::new();
        loop {
            unread.extend(stream.chunk().await.map_err(cause)?.ok_or("it hung up")?);
            let whole = unread.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
            let lines = unread[..whole]
                .split(|byte| *byte == b'\n')
                .filter_map(|line| line.strip_prefix(b"data:"));
            for event in lines.filter_map(|data| serde_json::from_slice::<StateEvent>(data).ok()) {
                let state = event
                    .object
                    .filter(|_| event.event_type != Change::Delete)
                    .map(|own| self.cleaned(own));
                self.learn(|known| {
                    if state.is_none()
                        && event.kind == Section::Targets
                        && known.has_lost(|key| *key == event.name)
                    {
                        known.applied = None;
                        self.shared.told.notify_one();
                    }
                    match (known.states.get_or_insert_default(), state) {
                        (states, Some(state)) if states.len() < MOST_STATES => {
                            drop(states.insert((event.kind, event.name), state))
                        }
                        (states, _) => drop(states.remove(&(event.kind, event.name))),
                    }
                });
            }
            unread.drain(..whole);
            if unread.len() > MAX_EVENT_BYTES {
                return Err("it sent an event of over 1 MiB".into());
            }
        }
    }

    async fn post(&self, config: &Value) -> Result<(StatusCode, Vec<String>), String> {
        farside_cluster::lease::check_term().map_err(|error| error.to_string())?;
        let request = self
            .client
            .post(format!("{}{}", self.base, rest::APPLY))
            .timeout(PATIENCE)
            .header("content-type", "application/json");
        let response = request.body(config.to_string()).send().await.map_err(cause)?;
        let status = response.status();
        let Errors { errors } =
            serde_json::from_slice(&read_within(response, MAX_ANSWER_BYTES).await?)
                .unwrap_or_default();
        Ok((status, errors))
    }

    async fn push(&self) -> Result<Infallible, String> {
        loop {
            let due = {
                let known = self.shared.known.lock();
                known.wanted.clone().filter(|own| {
                    known.refusal.is_some()
                        || known.applied.as_ref().is_none_or(|(last, _)| !Arc::ptr_eq(own, last))
                })
            };
            let Some(config) = due else {
                self.shared.told.notified().await;
                continue;
            };
            let secrets = secrets_in(&config).into();
            self.shared.known.lock().secrets = secrets;
            let body = json!(config);
            let (mut status, mut errors) = self.post(&body).await?;
            if status == StatusCode::BAD_REQUEST
                && let Some((rest, keys)) = without_history(&config)
            {
                (status, errors) = self.post(&json!(rest)).await?;
                errors.extend(keys.iter().map(|key| {
                    format!("subscriptions {key}: its collector cannot read a history; remove that")
                }));
            }
            self.learn(|known| {
                let errors: Vec<_> =
                    errors.iter().map(|own| known.cleaned_refusal(own, &body)).collect();
                known.refusal =
                    (!status.is_success()).then(|| format!("{status}: {}", crate::sum_up(&errors)));
                if status.is_success() {
                    known.promised = known
                        .wanted
                        .iter()
                        .chain([&config])
                        .flat_map(|own| own.targets.keys().cloned())
                        .collect();
                    known.applied = Some((config, errors));
                }
            });
            if !status.is_success() {
                let _ = tokio::time::timeout(RETRY, self.shared.told.notified()).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_keeps_its_key_and_loses_each_secret() {
        let body = json!({"outputs": {"horse-farm/p/o": {"password": "horse-farm"}}});
        let known = Knowledge {
            secrets: secrets_in(&serde_json::from_value(body.clone()).unwrap()).into(),
            ..Knowledge::default()
        };
        let cleaned = known.cleaned_refusal("outputs horse-farm/p/o: horse-farm is wrong", &body);
        assert_eq!(cleaned, "outputs horse-farm/p/o: *** is wrong");
        assert!(!known.cleaned_refusal("outputs horse-farm: wrong", &body).contains("horse"));
    }

    #[test]
    fn a_history_takes_with_it_only_the_targets_that_have_nothing_else() {
        let config = json!({
            "subscriptions": {"old": {"history": {}}, "new": {}},
            "targets": {"a": {"subscriptions": ["old"]}, "b": {"subscriptions": ["new", "old"]}},
        });
        let (rest, keys) = without_history(&serde_json::from_value(config).unwrap()).unwrap();
        assert_eq!(
            (json!(rest.targets), keys),
            (json!({"b": {"subscriptions": ["new"]}}), vec!["old".into()])
        );
        assert!(without_history(&rest).is_none());
    }
}
