//! The node's connection to the hub: enrol if need be, open the tunnel, and report through it.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::Response;
use axum::routing::get;
use farside_api::site::Facts;
use farside_cluster::Backoff;
use farside_cluster::metrics::{GaugeGuard, METRICS};
use farside_link::http::{
    self, Stream, accepted, answer, forward_to_cluster, post, relay, site_unreachable,
};
use farside_link::protocol::{
    Credential, EnrolRequest, HubError, PING, Reason, SyncRequest, SyncResponse, TUNNEL, path,
};
use farside_link::tls::{self, Pin};
use farside_link::token::{EnrolmentConfig, Token};
use farside_link::{Side, Tunnel, dial, dial_from};
use farside_node::{network, write_private};
use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout};

use crate::error::{PERMANENT_RETRY_DELAY, describe, is_permanent};
use crate::state::StoredConfig;
use crate::{Agent, token_source};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(20));
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
/// A tunnel that lasted this long was a success, so its loss resets the backoff.
const STABLE_AFTER: Duration = Duration::from_secs(5);
const MIN_SYNC_INTERVAL: Duration = Duration::from_millis(100);

/// Returns only when another agent has been put in this one's place.
pub(crate) async fn run(agent: &Arc<Agent>) {
    let mut backoff = BACKOFF;
    let mut last_message = String::new();
    loop {
        let counters = agent.simulated.as_ref().map(|machine| &machine.counters);
        let error = match Box::pin(connect(agent)).await {
            Ok(None) => return,
            Ok(Some((hub, stream))) => {
                tracing::info!(hub = hub.enrolment.endpoint, "the tunnel is open");
                counters.map(|counters| counters.tunnels_opened.fetch_add(1, Relaxed));
                let opened = Instant::now();
                let error = hub.run_tunnel(stream).await;
                if opened.elapsed() > STABLE_AFTER {
                    backoff.reset();
                }
                last_message.clear();
                error.context("the tunnel closed")
            }
            Err(error) => error,
        };
        let message = format!("{error:#}");
        if message != last_message {
            tracing::warn!("{message}");
            last_message = message;
        }
        // At random, so that a fleet does not come back all at once.
        let jitter = u8::from_str_radix(&farside_link::random_hex(1), 16)
            .map_or(1.0, |byte| 0.5 + f64::from(byte) / 512.0);
        let min_delay = if is_permanent(&error) { PERMANENT_RETRY_DELAY } else { Duration::ZERO };
        let retry_after = error.downcast_ref::<HubError>().and_then(|refusal| refusal.retry_after);
        retry_after.and(counters).map(|counters| counters.throttled.fetch_add(1, Relaxed));
        let delay = backoff.next_delay().max(min_delay).mul_f64(jitter);
        sleep(retry_after.unwrap_or_default() + delay).await;
    }
}

struct HubClient<'a> {
    agent: &'a Arc<Agent>,
    enrolment: EnrolmentConfig,
}

/// `None` once the agent has been replaced.
async fn connect(agent: &Arc<Agent>) -> Result<Option<(HubClient<'_>, impl Stream + use<>)>> {
    use Reason::{CertificateInvalid, NotRegistered};
    let hub = HubClient { agent, enrolment: token_source::enrolment(&agent.options).await? };
    if agent.state.certificate().exists() {
        let opened = hub.open_tunnel().await;
        let reason = opened.as_ref().err().and_then(HubError::reason_of);
        if !matches!(reason, Some(CertificateInvalid | NotRegistered)) {
            return Ok(Some((hub, opened?)));
        }
    }
    let renewal = async { answer(hub.send(post(&hub.path("certificate"), &())?).await?).await };
    let credential: Credential = match renewal.await {
        Err(error) if HubError::reason_of(&error) == Some(NotRegistered) => {
            let token = token_source::find(&agent.options).await.context(error)?;
            let Some(credential) = hub.register(&token).await? else { return Ok(None) };
            credential
        }
        renewed => renewed?,
    };
    agent.state.write(&hub.enrolment)?;
    write_private(agent.state.certificate(), credential.certificate)?;
    let _ = std::fs::remove_file(agent.state.token());
    let stream = hub.open_tunnel().await?;
    Ok(Some((hub, stream)))
}

impl HubClient<'_> {
    fn path(&self, resource: &str) -> String {
        path(&self.enrolment.site_name(), resource)
    }

    /// Outside the tunnel, on a connection of its own.
    async fn send(&self, request: Request) -> Result<Response> {
        let EnrolmentConfig { endpoint, proxy, ca_hash, .. } = &self.enrolment;
        let exchange = async {
            let stream = match &self.agent.simulated {
                Some(machine) => dial_from(machine.source, endpoint).await?,
                None => dial(endpoint, proxy.as_ref()).await?,
            };
            let certificate = std::fs::read_to_string(self.agent.state.certificate()).ok();
            let key = self.agent.key.proof(certificate.as_deref())?;
            let stream = tls::connect(stream, Pin::Hub(ca_hash.clone()), Some(key)).await?;
            timeout(RESPONSE_TIMEOUT, http::send(stream, request)).await.context("no answer")?
        };
        exchange.await.with_context(|| format!("cannot reach the hub at {endpoint}"))
    }

    async fn send_with_token(&self, token: &Token, mut request: Request) -> Result<Response> {
        let bearer = format!("Bearer {}", token.expose()).parse()?;
        request.headers_mut().insert(header::AUTHORIZATION, bearer);
        self.send(request).await
    }

    async fn open_tunnel(&self) -> Result<impl Stream + use<>> {
        let request = Request::get(self.path("tunnel"))
            .header(header::CONNECTION, "upgrade")
            .header(header::UPGRADE, TUNNEL);
        let response = accepted(self.send(request.body(Body::empty())?).await?).await?;
        Ok(hyper_util::rt::TokioIo::new(hyper::upgrade::on(response).await?))
    }

    /// `None` if the hub asked for another agent, which is now in place.
    async fn register(&self, token: &Token) -> Result<Option<Credential>> {
        let agent = self.agent;
        let mut facts = Facts { hostname: "agent".into(), ..Facts::default() };
        if let Some(simulated) = &agent.simulated {
            facts = simulated.facts();
        } else if agent.digest.is_some() {
            let interface = network::uplink_interface(agent.options.interface.as_deref())?;
            let address = network::addresses(&interface).await?.first().copied();
            facts = Facts { address, ..farside_node::facts() };
        }
        facts.agent_version = env!("CARGO_PKG_VERSION").into();
        facts.agent_digest = agent.digest.clone();
        let request =
            post(&self.path("registrations"), &EnrolRequest { facts, time: Timestamp::now() })?;
        let error = match answer(self.send_with_token(token, request).await?).await {
            Ok(credential) => return Ok(Some(credential)),
            Err(error) => error,
        };
        let release = error.downcast_ref::<HubError>().and_then(|refusal| refusal.release.as_ref());
        let Some(release) = release else { return Err(error) };
        tracing::info!("{error}; fetching it");
        let release = self.enrolment.verify_release(release)?;
        let file = release.agent_file().filter(|file| Some(&file.digest) != agent.digest.as_ref());
        let file = file.context("the hub refuses this agent, though its Release names it")?;
        let send = |request| self.send_with_token(token, request);
        let program = agent.download(file, &self.path("agent"), send).await?;
        agent.state.set_link(crate::state::AgentLink::Current, &program).map(|()| None)
    }

    /// Runs the tunnel, and returns why it ended.
    async fn run_tunnel(&self, stream: impl Stream) -> anyhow::Error {
        let agent = self.agent;
        let routes = Router::new()
            .route(PING, get(ping))
            .merge(crate::backup_and_support::routes())
            .fallback(proxy_to_api)
            .with_state(agent.clone());
        let (tunnel, driver) = Tunnel::new(stream, Side::Node, routes);
        agent.tunnel.send_replace(Some(tunnel.clone()));
        let _gauge = GaugeGuard::new(&METRICS.tunnels);
        let error = tokio::select! {
            error = driver => error,
            Err(error) = self.sync(&tunnel) => error,
        };
        agent.tunnel.send_replace(None);
        error
    }

    /// Keeps one long poll open, and restarts it whenever the report changes.
    async fn sync(&self, tunnel: &Tunnel) -> Result<Infallible> {
        let Self { agent, enrolment } = self;
        let mut reports = agent.report.subscribe();
        let mut config_hash = agent.config.borrow().as_ref().map(|config| config.hash.clone());
        let mut renewals = 0;
        loop {
            let report = reports.borrow_and_update().clone();
            let time = Timestamp::now();
            let body = SyncRequest { report, config_hash: config_hash.clone(), renewals, time };
            let request = post(&self.path("sync"), &body)?;
            let response: SyncResponse = tokio::select! {
                response = async { answer(tunnel.send(request).await?).await } => response?,
                _ = async { sleep(MIN_SYNC_INTERVAL).await; reports.changed().await } => continue,
            };
            if let Some(certificate) = response.certificate {
                write_private(agent.state.certificate(), certificate)?;
                renewals += 1;
            }
            if let Some((node_config, hash)) = response.node_config.zip(response.config_hash) {
                config_hash = Some(hash.clone());
                let verified = enrolment.verify_release(&node_config.release);
                let config_error = verified.err().map(describe);
                if config_error.is_none() {
                    // It is stored before it is acted on.
                    let config = StoredConfig { hash, node_config };
                    agent.state.write(&config)?;
                    agent.config.send_replace(Some(Arc::new(config)));
                }
                agent.update_report(|report| report.config_error = config_error);
            }
        }
    }
}

async fn ping(State(agent): State<Arc<Agent>>) -> StatusCode {
    if agent.report.borrow().serves_api { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

async fn proxy_to_api(State(agent): State<Arc<Agent>>, request: Request) -> Response {
    let Some(api) = agent.api.borrow().clone() else {
        return site_unreachable("this node has no API server");
    };
    let response = relay(request, |request| forward_to_cluster(&api, request)).await;
    response.unwrap_or_else(|error| {
        site_unreachable(format_args!("its agent cannot reach its API server: {error:#}"))
    })
}
