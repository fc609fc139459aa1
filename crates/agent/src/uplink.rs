//! The way to the hub: enrol if need be, open the tunnel, and report through it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{Response, StatusCode, header};
use axum::routing::get;
use farside_api::site::Facts;
use farside_cluster::Backoff;
use farside_link::http::{
    self, Stream, accepted, answer, post, relay, site_unreachable, to_cluster,
};
use farside_link::protocol::{
    Application, Credential, News, PING, Reason, Refusal, SignedRelease, Sync, TUNNEL, path,
};
use farside_link::tls::{self, Pin};
use farside_link::token::{Ticket, Token};
use farside_link::{Side, Tunnel, dial, dial_from};
use farside_node::{network, write_private};
use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout};

use crate::stages::Hopeless;
use crate::state::Ordered;
use crate::{Agent, token_source};

const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(20));
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// A tunnel that lasted this long was a success, so its loss starts the pauses anew.
const STEADY: Duration = Duration::from_secs(5);
const SYNC_SPACING: Duration = Duration::from_millis(100);

/// Returns only when another agent has been put in this one's place.
pub(crate) async fn keep(agent: &Arc<Agent>) {
    let (mut retries, mut complaint) = (RETRIES, String::new());
    loop {
        let counters = agent.stand_in.as_ref().map(|own| &own.counters);
        let error = match Box::pin(connect(agent)).await {
            Ok(None) => return,
            Ok(Some((ticket, stream))) => {
                tracing::info!(hub = ticket.endpoint, "the tunnel is open");
                counters.map(|own| own.tunnels_opened.fetch_add(1, Relaxed));
                let (opened, error) = (Instant::now(), carry(agent, &ticket, stream).await);
                if opened.elapsed() > STEADY {
                    retries.reset();
                }
                complaint.clear();
                error.context("the tunnel closed")
            }
            Err(error) => error,
        };
        let why = format!("{error:#}");
        if why != complaint {
            tracing::warn!("{why}");
            complaint = why;
        }
        // At random, so that a fleet does not come back all at once.
        let share = u8::from_str_radix(&farside_link::random_hex(1), 16)
            .map_or(1.0, |byte| 0.5 + f64::from(byte) / 512.0);
        let slow = if error.is::<Hopeless>() { Hopeless::PAUSE } else { Duration::ZERO };
        let told = error.downcast_ref::<Refusal>().and_then(|refusal| refusal.retry_after);
        told.and(counters).map(|own| own.put_off.fetch_add(1, Relaxed));
        sleep(told.unwrap_or_default() + retries.step().max(slow).mul_f64(share)).await;
    }
}

/// Requests outside the tunnel, each on a connection of its own.
struct Direct<'a> {
    agent: &'a Agent,
    ticket: &'a Ticket,
}

/// `None` once the agent has been replaced.
async fn connect(agent: &Agent) -> Result<Option<(Ticket, impl Stream + use<>)>> {
    let ticket = token_source::ticket(&agent.options).await?;
    let hub = Direct { agent, ticket: &ticket };
    let is = |error: &anyhow::Error, reason| Refusal::reason_in(error) == Some(reason);
    if agent.state.certificate().exists() {
        match hub.open_tunnel().await {
            Err(error)
                if is(&error, Reason::CertificateInvalid) || is(&error, Reason::NotRegistered) => {}
            opened => return Ok(Some((ticket.clone(), opened?))),
        }
    }
    let renewal = async { answer(hub.send(post(&hub.path("certificate"), &())?).await?).await };
    let credential: Credential = match renewal.await {
        Err(error) if is(&error, Reason::NotRegistered) => {
            match hub.register(&token_source::find(&agent.options).await.context(error)?).await? {
                Some(credential) => credential,
                None => return Ok(None),
            }
        }
        renewed => renewed?,
    };
    agent.state.write(&ticket)?;
    write_private(agent.state.certificate(), credential.certificate)?;
    let _ = std::fs::remove_file(agent.state.token());
    let stream = hub.open_tunnel().await?;
    Ok(Some((ticket, stream)))
}

impl Direct<'_> {
    fn path(&self, resource: &str) -> String {
        path(&self.ticket.site_name(), resource)
    }

    async fn send(&self, request: Request<Body>) -> Result<Response<Body>> {
        let Ticket { endpoint, proxy, ca_hash, .. } = self.ticket;
        let exchange = async {
            let stream = match &self.agent.stand_in {
                Some(own) => dial_from(own.source, endpoint).await?,
                None => dial(endpoint, proxy.as_ref()).await?,
            };
            let certificate = std::fs::read_to_string(self.agent.state.certificate()).ok();
            let proof = self.agent.key.proof(certificate.as_deref())?;
            let stream = tls::connect(stream, Pin::Hub(ca_hash.clone()), Some(proof)).await?;
            timeout(ANSWER_TIMEOUT, http::send(stream, request)).await.context("no answer")?
        };
        exchange.await.with_context(|| format!("cannot reach the hub at {endpoint}"))
    }

    async fn send_with(&self, token: &Token, mut request: Request<Body>) -> Result<Response<Body>> {
        request
            .headers_mut()
            .insert(header::AUTHORIZATION, format!("Bearer {}", token.expose()).parse()?);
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
        if let Some(stand_in) = &agent.stand_in {
            facts = stand_in.facts();
        } else if agent.digest.is_some() {
            let interface = network::outside(agent.options.interface.as_deref())?;
            facts = Facts {
                address: network::addresses(&interface).await?.first().copied(),
                ..farside_node::facts()
            };
        }
        (facts.agent_version, facts.agent_digest) =
            (env!("CARGO_PKG_VERSION").into(), agent.digest.clone());
        let request =
            post(&self.path("registrations"), &Application { facts, time: Timestamp::now() })?;
        let error = match answer(self.send_with(token, request).await?).await {
            Ok(credential) => return Ok(Some(credential)),
            Err(error) => error,
        };
        let Some(release) =
            error.downcast_ref::<Refusal>().and_then(|refusal| refusal.release.as_ref())
        else {
            return Err(error);
        };
        tracing::info!("{error}; fetching it");
        let release = verified(self.ticket, release)?;
        let file = release.agent_file().filter(|file| Some(&file.digest) != agent.digest.as_ref());
        let file = file.context("the hub refuses the very agent that its Release names")?;
        let program = agent
            .obtain(file, &self.path("agent"), |request| self.send_with(token, request))
            .await?;
        agent.state.set_link(crate::state::Link::Agent, &program).map(|()| None)
    }
}

pub(crate) fn verified(
    ticket: &Ticket,
    release: &SignedRelease,
) -> Result<farside_api::release::ReleaseSpec> {
    let Some(key) = &ticket.release_key else {
        bail!("the node's token has no release key, so it installs nothing")
    };
    key.verify(&release.name, &release.spec)
}

/// Runs the tunnel, and tells why it ended.
async fn carry(agent: &Arc<Agent>, ticket: &Ticket, stream: impl Stream) -> anyhow::Error {
    let routes = Router::new()
        .route(PING, get(ping))
        .merge(crate::maintenance::routes())
        .fallback(pass_on)
        .with_state(agent.clone());
    let (tunnel, carry) = Tunnel::new(stream, Side::Node, routes);
    agent.tunnel.send_replace(Some(tunnel.clone()));
    let _counted =
        farside_cluster::metrics::Counted::new(&farside_cluster::metrics::METRICS.tunnels);
    let error = tokio::select! {
        error = carry => error,
        Err(error) = sync(agent, ticket, &tunnel) => error,
    };
    agent.tunnel.send_replace(None);
    error
}

/// Keeps one request for news open, and makes it anew whenever the report changes.
async fn sync(agent: &Agent, ticket: &Ticket, tunnel: &Tunnel) -> Result<std::convert::Infallible> {
    let (mut reports, mut orders_hash) =
        (agent.report.subscribe(), agent.orders.borrow().as_ref().map(|known| known.hash.clone()));
    let mut renewals = 0;
    loop {
        let report = reports.borrow_and_update().clone();
        let request = post(
            &path(&ticket.site_name(), "sync"),
            &Sync { report, orders_hash: orders_hash.clone(), renewals, time: Timestamp::now() },
        )?;
        let news: News = tokio::select! {
            news = async { answer(tunnel.send(request).await?).await } => news?,
            _ = async { sleep(SYNC_SPACING).await; reports.changed().await } => continue,
        };
        if let Some(certificate) = news.certificate {
            write_private(agent.state.certificate(), certificate)?;
            renewals += 1;
        }
        if let Some((orders, hash)) = news.orders.zip(news.orders_hash) {
            orders_hash = Some(hash.clone());
            let objection =
                verified(ticket, &orders.release).err().map(|error| format!("{error:#}"));
            if objection.is_none() {
                // Stored before they are acted on.
                let ordered = Ordered { hash, orders };
                agent.state.write(&ordered)?;
                agent.orders.send_replace(Some(Arc::new(ordered)));
            }
            agent.update_report(|report| report.objection = objection);
        }
    }
}

async fn ping(State(agent): State<Arc<Agent>>) -> StatusCode {
    if agent.report.borrow().serves_api { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

async fn pass_on(State(agent): State<Arc<Agent>>, request: Request) -> Response<Body> {
    let Some(api) = agent.api.borrow().clone() else {
        return site_unreachable("this node has no API server");
    };
    let answer = relay(request, |request| to_cluster(&api, request)).await;
    answer.unwrap_or_else(|error| {
        site_unreachable(format_args!("its agent cannot reach its API server: {error:#}"))
    })
}
