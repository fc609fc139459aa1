//! The API that a site's nodes serve to each other, over their own network and with no hub.
//!
//! Both ends know each other by the keys in their node config. The site's CA key is sent to control
//! nodes alone; a worker gets only certificates, in the name that the config gives it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::Router;
use axum::body::Body;
use axum::extract::{Extension, Path, Request, State};
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::{get, post};
use farside_api::site::{KeyId, Member, Role, Stage};
use farside_link::dial;
use farside_link::http::{self, Json, answer, message};
use farside_link::protocol::{HubError, Reason};
use farside_link::tls::{self, Caller, Pin, Server};
use farside_node::etcd::Membership;
use farside_node::{Component, Host, os, until};
use futures::future::join_all;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use super::{NodeReconciler, member_host};
use crate::coordination::{self, SiteRequest, SiteResponse};
use crate::planner::{ObservedPeer, PeerStatus};

const PORT: u16 = 6444;
const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct CertificateRequest {
    component: Component,
    public_key: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Issued {
    certificate: String,
    authority: String,
}

type Shared = State<Arc<NodeReconciler>>;
type ClientInfo = Extension<Arc<Caller>>;
type Reply<T> = Result<Json<T>, HubError>;

/// Serves until dropped.
pub(super) async fn serve(node: Arc<NodeReconciler>) -> Result<()> {
    let routes = Router::new()
        .route("/v1/ping", post(ping))
        .route("/v1/site", post(site))
        .route("/v1/blobs/{digest}", get(blob))
        .route("/v1/secrets", post(secrets))
        .route("/v1/etcd", post(join_etcd))
        .route("/v1/certificate", post(issue_certificate));
    let listener =
        until(|| async { TcpListener::bind((node.host.address, PORT)).await.ok() }).await;
    Server::node(&node.agent.key)?.serve(listener, routes.with_state(node), TIMEOUT).await;
    Ok(())
}

async fn ping(State(node): Shared, client: ClientInfo, body: Body) -> Reply<PeerStatus> {
    node.authorize(&client, None)?;
    Ok(Json(node.status(message(body).await?).await?))
}

async fn site(State(node): Shared, client: ClientInfo, body: Body) -> Reply<SiteResponse> {
    let host = node.authorize(&client, None)?;
    let api = node.agent.api.borrow().clone().context("its API server is not up")?;
    let request = message(body).await?;
    Ok(Json(coordination::handle(&api, &node.node_config().nodes, &host.name, request).await?))
}

async fn blob(
    State(node): Shared,
    client: ClientInfo,
    Path(digest): Path<farside_api::Digest>,
    request: HeaderMap,
) -> Result<Response, HubError> {
    node.authorize(&client, None)?;
    // The store also holds snapshots, which are not for workers.
    let file = node.release.files().find(|file| file.digest == digest);
    file.and_then(|file| farside_link::blobs::answer(&node.blob_path(file), &request).ok())
        .ok_or_else(|| HubError::new(Reason::NotFound, "it has no such file"))
}

async fn secrets(State(node): Shared, client: ClientInfo) -> Reply<BTreeMap<String, String>> {
    node.authorize(&client, Some(Role::Control))?;
    Ok(Json(node.pki.secrets().context("it does not hold the site's CA yet")?))
}

async fn join_etcd(State(node): Shared, client: ClientInfo) -> Reply<Membership> {
    let host = node.authorize(&client, Some(Role::Control))?;
    Ok(Json(node.etcd()?.add_or_promote(&host).await?))
}

async fn issue_certificate(State(node): Shared, client: ClientInfo, body: Body) -> Reply<Issued> {
    let host = node.authorize(&client, None)?;
    let CertificateRequest { component, public_key } = message(body).await?;
    if !Component::WORKER.contains(&component) {
        let message = "that certificate is for control nodes, which issue their own";
        return Err(HubError::new(Reason::BadRequest, message));
    }
    let certificate = node.pki.sign_certificate(component, &host, &public_key, Timestamp::now())?;
    Ok(Json(Issued { certificate, authority: node.pki.ca_certificate()? }))
}

/// The member with this key, if it has `role`.
fn find_member(nodes: &[Member], key: Option<KeyId>, role: Option<Role>) -> Option<&Member> {
    let mut with_role = nodes.iter().filter(|member| role.is_none() || member.role == role);
    with_role.find(|member| Some(&member.key_id) == key.as_ref() && !member.removed)
}

impl NodeReconciler {
    fn authorize(&self, caller: &Caller, role: Option<Role>) -> Result<Host, HubError> {
        let key = caller.peer.as_ref().map(farside_link::Peer::key_id);
        let member = find_member(&self.node_config().nodes, key, role);
        let message = "the caller is not a node that may ask for this";
        Ok(member_host(member.ok_or_else(|| HubError::new(Reason::NotRegistered, message))?)?)
    }

    pub async fn send(&self, peer: &Member, request: Request) -> Result<Response> {
        let stream = dial(&format!("{}:{PORT}", member_host(peer)?.address), None).await?;
        let pin = Pin::Node(peer.key_id.clone());
        let stream = tls::connect(stream, pin, Some(self.agent.key.proof(None)?)).await?;
        http::send(stream, request).await
    }

    async fn call<T: DeserializeOwned>(&self, peer: &Member, request: Request) -> Result<T> {
        let exchange = async { answer(self.send(peer, request).await?).await };
        let outcome = tokio::time::timeout(TIMEOUT, exchange).await;
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("no answer")));
        outcome.with_context(|| format!("waiting for {}", peer.name))
    }

    /// The response of the first other control node that succeeds, or else the first error.
    pub async fn call_any_control<T: DeserializeOwned>(
        &self,
        resource: &str,
        request: &(impl Serialize + Sync),
    ) -> Result<T> {
        let mut failure = None;
        for peer in self.controls().filter(|peer| peer.key_id != self.me.key_id) {
            match self.call(peer, http::post(&format!("/v1/{resource}"), request)?).await {
                Ok(response) => return Ok(response),
                Err(error) => drop(failure.get_or_insert(error)),
            }
        }
        Err(failure.unwrap_or_else(|| {
            anyhow!("no control node is left to join; delete the site and create it again")
        }))
    }

    /// Gets a worker the certificates that are missing or due for renewal.
    pub async fn renew_certificates_from_peers(&self) -> Result<()> {
        let is_due = |component: &_| self.pki.needs_renewal(*component, Timestamp::now());
        for component in Component::WORKER.into_iter().filter(is_due) {
            let request =
                CertificateRequest { component, public_key: self.pki.public_key(component)? };
            let issued: Issued = self.call_any_control("certificate", &request).await?;
            self.pki.store_ca_certificate(&issued.authority)?;
            self.pki.store_certificate(component, &issued.certificate)?;
        }
        Ok(())
    }

    /// Through this node's own API server if it can, and otherwise through a control node.
    pub async fn site_request(&self, request: SiteRequest) -> Result<SiteResponse> {
        let is_only = self.is_control() && self.controls().count() == 1;
        if !is_only && !self.agent.report.borrow().serves_api {
            return self.call_any_control("site", &request).await;
        }
        let api = self.agent.api.borrow().clone().context("its API server is not up")?;
        coordination::handle(&api, &self.node_config().nodes, &self.me.name, request).await
    }

    /// Health is checked afresh, and only if it is asked for.
    pub async fn status(&self, with_health: bool) -> Result<PeerStatus> {
        let upgrade_state = self.upgrade_state()?;
        let progress = self.progress();
        let passed = progress.iter().flat_map(|progress| &progress.stages);
        Ok(PeerStatus {
            versions: upgrade_state.versions(self.is_control(), os::version()),
            health_error: if with_health { self.health_error().await } else { None },
            release: self.desired.release.clone(),
            passed: passed.map(|passed| passed.stage).collect(),
            failed: upgrade_state.failure_for(&self.desired).map(|failure| failure.of.clone()),
            is_blocked: progress.is_some_and(|progress| progress.blockage.is_some()),
            has_images: self.has_images.load(Ordering::Relaxed)
                || self.has_passed(Stage::Workloads),
        })
    }

    pub async fn observe_peers(&self, with_health: bool) -> Vec<ObservedPeer> {
        let observe = async |peer: &Member| ObservedPeer {
            name: peer.name.clone(),
            is_control: peer.role == Some(Role::Control),
            status: self.peer_status(peer, with_health).await.ok(),
        };
        join_all(self.peers().map(observe)).await
    }

    pub async fn peer_status(&self, peer: &Member, with_health: bool) -> Result<PeerStatus> {
        self.call(peer, http::post("/v1/ping", &with_health)?).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sites_secrets_are_for_its_present_control_nodes_alone() {
        let member = |key: u8, role, removed| Member {
            name: "n".into(),
            key_id: KeyId::from_public_key(&[key]),
            role: Some(role),
            address: None,
            subnet: key,
            founder: false,
            removed,
        };
        let nodes = [
            member(1, Role::Control, false),
            member(2, Role::Worker, false),
            member(3, Role::Control, true),
        ];
        let allowed = |role| {
            [Some(1), Some(2), Some(3), Some(4), None].map(|key| {
                find_member(&nodes, key.map(|key| KeyId::from_public_key(&[key])), role).is_some()
            })
        };
        assert_eq!(allowed(Some(Role::Control)), [true, false, false, false, false]);
        assert_eq!(allowed(None), [true, true, false, false, false]);
    }
}
