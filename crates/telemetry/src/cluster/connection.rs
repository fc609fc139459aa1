//! The operator's connection to one pod: it watches what the pod reports, and gives it its configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use farside_api::gnmic::rest::{
    self, ApiErrors, Config, EventType, Lease, Section, State, StateEvent,
};
use farside_api::{Error, Result, permanent, transient};
use farside_cluster::{Backoff, Observer, Signal};
use futures::future::try_join_all;
use parking_lot::Mutex;
use reqwest::{Certificate, Client, Identity, Response, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::collector_state::{AppliedConfig, CollectorState, Connectivity, secrets_in};
use crate::{read_limited, request_error};

/// gnmic drops events for a reader that is slow, so its list is read too.
const POLL_INTERVAL: Duration = Duration::from_secs(15);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const MAX_RESPONSE_BYTES: usize = 128 << 20;
const MAX_EVENT_BYTES: usize = 1 << 20;
const MAX_STATES: usize = 200_000;

/// In PEM.
#[derive(PartialEq)]
pub(super) struct ClientTls {
    pub identity: String,
    pub roots: BTreeSet<String>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Address {
    pub uid: String,
    pub socket: SocketAddr,
    /// The name in its certificate.
    pub host: String,
    pub tls: Option<Arc<ClientTls>>,
}

/// gnmic cannot decode a history's times, and would refuse every Pipeline for one. This is the rest
/// of a configuration, and the keys that are left out.
fn without_history(config: &Config) -> Option<(Config, Vec<String>)> {
    let mut rest = config.clone();
    let removed = rest.subscriptions.extract_if(.., |_, entry| entry.get("history").is_some());
    let keys: Vec<_> = removed.map(|(key, _)| key).collect();
    // With no subscription of its own, a target would get them all.
    let has_more = |target: &mut Value| {
        target["subscriptions"].as_array_mut().is_some_and(|all| {
            all.retain(|name| !keys.iter().any(|key| name == key));
            !all.is_empty()
        })
    };
    rest.targets.retain(|_, target| has_more(target));
    rest.tunnel_target_matches.retain(|_, target| has_more(&mut target["config"]));
    (!keys.is_empty()).then_some((rest, keys))
}

#[derive(Default)]
struct Shared {
    collector: Mutex<CollectorState>,
    lease: Mutex<Lease>,
    changed: Signal,
    config_changed: Notify,
}

impl Shared {
    /// Returns the previous connectivity.
    fn disconnect(&self, cause: Error) -> Connectivity {
        let mut collector = self.collector.lock();
        // It may have restarted with nothing, and its targets may move meanwhile.
        collector.desired = None;
        collector.applied = None;
        collector.apply_error = None;
        let before = std::mem::replace(&mut collector.connectivity, Connectivity::Lost(cause));
        if before != collector.connectivity {
            self.changed.notify();
        }
        before
    }
}

/// Dropping it disconnects.
pub(super) struct PodConnection {
    pub address: Address,
    shared: Arc<Shared>,
    _task: JoinSet<()>,
}

impl PodConnection {
    pub fn new(address: Address) -> Self {
        let shared = Arc::<Shared>::default();
        let mut task = JoinSet::new();
        let session_state = shared.clone();
        let to = address.clone();
        task.spawn(async move {
            let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
            loop {
                let Err(cause) = Session::run(&session_state, &to).await;
                if session_state.disconnect(cause) == Connectivity::Connected {
                    backoff.reset();
                }
                tokio::time::sleep(backoff.next_delay()).await;
            }
        });
        Self { address, shared, _task: task }
    }

    pub fn observe(&self, observer: &Observer) -> CollectorState {
        observer.subscribe(&self.shared.changed);
        self.shared.collector.lock().clone()
    }

    pub fn set_peers(&self, peers: Vec<SocketAddr>) {
        self.shared.lease.lock().peers = peers;
    }

    pub fn set_config(&self, config: Config) {
        let mut collector = self.shared.collector.lock();
        if collector.connectivity == Connectivity::Connected
            && collector.desired.as_deref() != Some(&config)
        {
            collector.sent_targets.extend(config.targets.keys().cloned());
            collector.desired = Some(config.into());
            self.shared.config_changed.notify_one();
        }
    }
}

struct Session<'a> {
    shared: &'a Shared,
    client: Client,
    base: String,
}

#[derive(Deserialize)]
struct ListedTarget {
    name: String,
    state: Option<State>,
}

impl Session<'_> {
    async fn run(shared: &Shared, address: &Address) -> Result<Infallible> {
        let Address { socket, host, tls, .. } = address;
        let builder = Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .resolve(host, *socket)
            .connect_timeout(Duration::from_secs(3))
            .read_timeout(REQUEST_TIMEOUT + POLL_INTERVAL);
        let builder = match tls.as_deref() {
            Some(ClientTls { identity, roots }) => {
                let identity = Identity::from_pem(identity.as_bytes()).map_err(request_error)?;
                let pem = Vec::from_iter(roots.clone()).join("\n");
                let roots = Certificate::from_pem_bundle(pem.as_bytes()).map_err(request_error)?;
                builder.identity(identity).tls_certs_only(roots)
            }
            None => builder.tls_certs_only([]),
        };
        let scheme = if tls.is_some() { "https" } else { "http" };
        let base = format!("{scheme}://{host}:{}", socket.port());
        let session = Session { shared, client: builder.build().map_err(request_error)?, base };
        let mut streams = Vec::new();
        for section in [Section::Targets, Section::Outputs, Section::Inputs] {
            let url = format!("{}{}/{section}?store=state", session.base, rest::EVENTS);
            let response = timeout(RETRY_INTERVAL, session.client.get(url).send()).await;
            let response = response.map_err(|_| transient!("no answer"))?.map_err(request_error)?;
            // The first versions of gnmic's collector have no events, and are only polled.
            streams.extend(response.error_for_status().ok());
        }
        let states = session.list().await?;
        session.update(|collector| {
            collector.connectivity = Connectivity::Connected;
            collector.states = Some(states);
            collector.sent_targets.clear();
        });
        let watch = async {
            try_join_all(streams.into_iter().map(|stream| session.watch_events(stream))).await?;
            std::future::pending().await
        };
        tokio::select! {
            end = watch => end,
            end = session.poll() => end,
            end = session.push() => end,
            end = session.renew_lease() => end,
        }
    }

    fn update(&self, change: impl FnOnce(&mut CollectorState)) {
        let mut collector = self.shared.collector.lock();
        collector.revision += 1;
        change(&mut collector);
        self.shared.changed.notify();
    }

    fn redact(&self, state: State) -> State {
        let failed_reason = self.shared.collector.lock().redact(&state.failed_reason);
        State { failed_reason, last_updated: None, ..state }
    }

    async fn list(&self) -> Result<BTreeMap<(Section, String), State>> {
        let request = self.client.get(self.base.clone() + rest::TARGETS).timeout(RETRY_INTERVAL);
        let response = request.send().await.and_then(Response::error_for_status);
        let body = read_limited(response.map_err(request_error)?, MAX_RESPONSE_BYTES).await?;
        let targets: Option<Vec<ListedTarget>> = serde_json::from_slice(&body)
            .map_err(|_| permanent!("its list of targets is not as gnmic's"))?;
        let entry = |ListedTarget { name, state }| {
            ((Section::Targets, name), self.redact(state.unwrap_or_default()))
        };
        Ok(targets.into_iter().flatten().map(entry).collect())
    }

    async fn renew_lease(&self) -> Result<Infallible> {
        loop {
            let lease = json!(*self.shared.lease.lock()).to_string();
            let request = self.client.post(self.base.clone() + rest::LEASE).body(lease);
            let response = request.timeout(rest::LEASE_DURATION).send().await;
            // gnmic has no such route.
            if !response.map_err(request_error)?.status().is_success() {
                return std::future::pending().await;
            }
            tokio::time::sleep(RENEW_INTERVAL).await;
        }
    }

    async fn poll(&self) -> Result<Infallible> {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let before = self.shared.collector.lock().revision;
            let mut states = self.list().await?;
            let mut collector = self.shared.collector.lock();
            if collector.revision != before {
                continue;
            }
            let others =
                collector.states.iter().flatten().filter(|(key, _)| key.0 != Section::Targets);
            states.extend(others.map(|(key, state)| (key.clone(), state.clone())));
            if collector.has_dropped(|key| !states.contains_key(&(Section::Targets, key.clone()))) {
                collector.applied = None;
                self.shared.config_changed.notify_one();
            }
            if collector.states.as_ref() != Some(&states) {
                collector.states = Some(states);
                self.shared.changed.notify();
            }
        }
    }

    async fn watch_events(&self, mut stream: Response) -> Result<Infallible> {
        let mut buffer = Vec::new();
        loop {
            let chunk = stream.chunk().await.map_err(request_error)?;
            buffer.extend(chunk.ok_or_else(|| transient!("it hung up"))?);
            let end = buffer.iter().rposition(|byte| *byte == b'\n').map_or(0, |index| index + 1);
            let lines = buffer[..end].split(|byte| *byte == b'\n');
            let parse = |line: &[u8]| serde_json::from_slice(line.strip_prefix(b"data:")?).ok();
            for StateEvent { kind, name, event_type, object, .. } in lines.filter_map(parse) {
                let state = object.filter(|_| event_type != EventType::Delete);
                let state = state.map(|state| self.redact(state));
                self.update(|collector| {
                    let is_target_gone = state.is_none() && kind == Section::Targets;
                    if is_target_gone && collector.has_dropped(|key| *key == name) {
                        collector.applied = None;
                        self.shared.config_changed.notify_one();
                    }
                    let states = collector.states.get_or_insert_default();
                    match state.filter(|_| states.len() < MAX_STATES) {
                        Some(state) => states.insert((kind, name), state),
                        None => states.remove(&(kind, name)),
                    };
                });
            }
            buffer.drain(..end);
            if buffer.len() > MAX_EVENT_BYTES {
                return Err(transient!("it sent an event of over 1 MiB"));
            }
        }
    }

    async fn post(&self, config: &Value) -> Result<(StatusCode, Vec<String>)> {
        farside_cluster::lease::check_leadership().map_err(Error::transient)?;
        let request = self.client.post(self.base.clone() + rest::APPLY).timeout(REQUEST_TIMEOUT);
        let request = request.header("content-type", "application/json").body(config.to_string());
        let response = request.send().await.map_err(request_error)?;
        let status = response.status();
        let body = read_limited(response, MAX_RESPONSE_BYTES).await?;
        Ok((status, serde_json::from_slice::<ApiErrors>(&body).unwrap_or_default().errors))
    }

    async fn push(&self) -> Result<Infallible> {
        loop {
            let Some(config) = self.shared.collector.lock().unapplied_config() else {
                self.shared.config_changed.notified().await;
                continue;
            };
            let secrets = secrets_in(&config).into();
            self.shared.collector.lock().secrets = secrets;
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
            self.update(|collector| {
                let errors: Vec<_> =
                    errors.iter().map(|error| collector.redact_rejection(error, &body)).collect();
                collector.apply_error = (!status.is_success())
                    .then(|| format!("{status}: {}", crate::summarize(&errors)));
                if status.is_success() {
                    let configs = collector.desired.iter().chain([&config]);
                    collector.sent_targets =
                        configs.flat_map(|sent| sent.targets.keys().cloned()).collect();
                    collector.applied = Some(AppliedConfig { config, rejections: errors });
                }
            });
            if !status.is_success() {
                let _ = timeout(RETRY_INTERVAL, self.shared.config_changed.notified()).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removing_a_history_drops_only_targets_with_no_other_subscription() {
        let config = json!({
            "subscriptions": {"old": {"history": {}}, "new": {}},
            "targets": {"a": {"subscriptions": ["old"]}, "b": {"subscriptions": ["new", "old"]}},
        });
        let (rest, keys) = without_history(&serde_json::from_value(config).unwrap()).unwrap();
        assert_eq!(json!(rest.targets), json!({"b": {"subscriptions": ["new"]}}));
        assert_eq!(keys, ["old"]);
        assert!(without_history(&rest).is_none());
    }
}
