//! The hub's other replicas. Each follows every other's feed, and passes it the requests for its
//! nodes, over TLS in which both sides show that they hold the hub's CA.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::body::Body;
use axum::extract::{Extension, Request, State};
use axum::http::{HeaderValue, Response, StatusCode};
use farside_cluster::{Cluster, Observer, replicas};
use futures::TryStreamExt;
use tokio::io::AsyncBufReadExt;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_util::io::StreamReader;

use super::Switchboard;
use super::feed::{BEAT, Entry, Place, feed};
use crate::http::{self, accepted, relay, site_unreachable, status};
use crate::tls::{self, Caller, Pin, Server};
use crate::{HubAuthority, dial};

const FEED: &str = "/v1/lines";
/// It marks a request that is for a node, and holds that one's [`Place`].
const FOR_NODE: &str = "farside-node";
const SILENCE: Duration = BEAT.saturating_mul(4);
const BETWEEN_TRIES: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_secs(15);

pub struct Replicas {
    pub cluster: Arc<Cluster>,
    pub authority: Arc<HubAuthority>,
    pub switchboard: Arc<Switchboard>,
    /// Where the others reach this one.
    pub address: String,
}

pub(super) struct Replica {
    address: String,
    pin: Pin,
    proof: Arc<CertifiedKey>,
}

impl Replica {
    fn at(address: &str, authority: &HubAuthority) -> Result<Arc<Self>> {
        let pin = Pin::Hub(HubAuthority::hash_of(authority.certificate())?);
        Ok(Arc::new(Self { address: address.into(), pin, proof: authority.replica_proof()? }))
    }

    async fn send(&self, request: Request<Body>) -> Result<Response<Body>> {
        let exchange = async {
            let (stream, proof) = (dial(&self.address, None).await?, Some(self.proof.clone()));
            http::send(tls::connect(stream, self.pin.clone(), proof).await?, request).await
        };
        exchange.await.with_context(|| format!("the hub's replica at {}", self.address))
    }

    pub async fn pass(&self, place: &Place, mut request: Request<Body>) -> Result<Response<Body>> {
        let place = HeaderValue::try_from(serde_json::to_string(place)?)?;
        request.headers_mut().insert(FOR_NODE, place);
        self.send(request).await
    }

    async fn listen(self: &Arc<Self>, switchboard: &Switchboard) -> Result<Infallible> {
        let asked = self.send(Request::get(FEED).body(Body::empty())?);
        let answer = accepted(tokio::time::timeout(SILENCE, asked).await??).await?;
        tracing::info!(replica = self.address, "following");
        let _lost_when_dropped = Followed(self, switchboard);
        let body = answer.into_body().into_data_stream().map_err(std::io::Error::other);
        let mut entries = StreamReader::new(body).lines();
        while let Some(text) = tokio::time::timeout(SILENCE, entries.next_line()).await?? {
            if text.is_empty() {
                continue;
            }
            let Entry { place, line } = serde_json::from_str(&text)?;
            // The end of a tunnel may be told after its Site is forgotten.
            let lines = match line.is_live() {
                true => Some(switchboard.lines_of(&place.site)),
                false => switchboard.known(&place.site),
            };
            lines.inspect(|lines| lines.hear(place.node, line, self));
        }
        bail!("its feed has ended")
    }

    async fn follow(self: Arc<Self>, switchboard: Arc<Switchboard>) {
        let mut complaint = String::new();
        loop {
            let Err(error) = self.listen(&switchboard).await;
            let why = format!("{error:#}");
            if std::mem::replace(&mut complaint, why) != complaint {
                tracing::warn!(replica = self.address, why = complaint, "cannot follow");
            }
            tokio::time::sleep(BETWEEN_TRIES).await;
        }
    }
}

struct Followed<'a>(&'a Arc<Replica>, &'a Switchboard);

impl Drop for Followed<'_> {
    fn drop(&mut self) {
        self.1.all().iter().for_each(|lines| lines.lose(self.0));
    }
}

impl Replicas {
    /// Serves the others on `listener`, and follows them, until dropped.
    pub async fn run(self, listener: TcpListener) -> Result<()> {
        let own = Arc::new(self);
        let routes = axum::Router::new().fallback(answer).with_state(own.clone());
        tokio::select! {
            () = Server::hub(own.authority.clone())?.serve(listener, routes, IDLE) => Ok(()),
            never = replicas::announce(&own.cluster, &own.address) => match never {},
            Err(error) = own.follow_all() => Err(error),
        }
    }

    async fn follow_all(&self) -> Result<Infallible> {
        let (observer, mut followed) = (Observer::default(), BTreeMap::new());
        loop {
            // While the cluster cannot be read, those that are known are kept.
            if let Ok(mut addresses) = replicas::addresses(&observer, &self.cluster).await {
                addresses.remove(&self.address);
                followed.retain(|address, _| addresses.remove(address));
                for address in addresses {
                    let (replica, mut task) =
                        (Replica::at(&address, &self.authority)?, JoinSet::new());
                    task.spawn(replica.follow(self.switchboard.clone()));
                    followed.insert(address, task);
                }
            }
            observer.changed().await;
        }
    }
}

async fn answer(
    State(own): State<Arc<Replicas>>,
    Extension(caller): Extension<Arc<Caller>>,
    mut request: Request,
) -> Response<Body> {
    if !caller.peer.as_ref().is_some_and(|peer| own.authority.is_replica(peer)) {
        return status(StatusCode::FORBIDDEN, "Forbidden", "this port is for the hub's replicas");
    }
    let Some(place) = request.headers_mut().remove(FOR_NODE) else {
        return match request.uri().path() {
            FEED => Response::new(feed(own.switchboard.clone())),
            _ => status(StatusCode::NOT_FOUND, "NotFound", "this replica has no such path"),
        };
    };
    let pass = async {
        let Place { site, node } = serde_json::from_slice(place.as_bytes())?;
        let tunnel = own.switchboard.known(&site).and_then(|lines| lines.own_tunnel(&node));
        let tunnel = tunnel.context("its tunnel has just closed")?;
        relay(request, |request| tunnel.send(request)).await
    };
    pass.await.unwrap_or_else(|error| site_unreachable(format_args!("{error:#}")))
}

#[cfg(test)]
impl Replica {
    pub fn example() -> Arc<Self> {
        let (key, certificate) = HubAuthority::generate().unwrap();
        Self::at("127.0.0.1:1", &HubAuthority::from_pem(&key, &certificate).unwrap()).unwrap()
    }
}
