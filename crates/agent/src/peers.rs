//! What a site's nodes ask of each other, over their own network and with no hub.
//!
//! Both ends know each other by the keys in their orders. The site's CA key goes this way to
//! control nodes alone; a worker gets only certificates, in the name that the orders give it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::Router;
use axum::body::Body;
use axum::extract::{Extension, Path, State};
use axum::http::{HeaderMap, Request, Response};
use axum::routing::{get, post};
use farside_api::site::{Member, Role};
use farside_link::dial;
use farside_link::http::{self, Json, answer, message};
use farside_link::protocol::{Reason, Refusal};
use farside_link::tls::{self, Caller, Pin, Server};
use farside_node::etcd::{Etcd, Membership};
use farside_node::{Component, Host, Ports, until};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use crate::board::{self, Seen};
use crate::planner::Answer;
use crate::stages::{Node, host_of};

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

type Asker = Extension<Arc<Caller>>;

/// Serves until dropped.
pub(crate) async fn serve(node: Arc<Node>) -> Result<()> {
    let routes = Router::new()
        .route("/v1/ping", post(ping))
        .route("/v1/site", post(site))
        .route("/v1/blobs/{digest}", get(blob))
        .route("/v1/secrets", post(secrets))
        .route("/v1/etcd", post(join_etcd))
        .route("/v1/certificate", post(certify));
    let listener =
        until(|| async { TcpListener::bind((node.host.address, PORT)).await.ok() }).await;
    Server::node(&node.agent.key)?.serve(listener, routes.with_state(node), TIMEOUT).await;
    Ok(())
}

async fn ping(
    State(node): State<Arc<Node>>,
    asker: Asker,
    body: Body,
) -> Result<Json<Answer>, Refusal> {
    node.member(&asker, None)?;
    Ok(Json(node.answer(message(body).await?).await?))
}

async fn site(
    State(node): State<Arc<Node>>,
    asker: Asker,
    body: Body,
) -> Result<Json<Seen>, Refusal> {
    let host = node.member(&asker, None)?;
    let api = node.agent.api.borrow().clone().context("its API server is not up")?;
    Ok(Json(board::serve(&api, &node.orders().nodes, &host.name, message(body).await?).await?))
}

async fn blob(
    State(node): State<Arc<Node>>,
    asker: Asker,
    Path(digest): Path<farside_api::Digest>,
    request: HeaderMap,
) -> Result<Response<Body>, Refusal> {
    node.member(&asker, None)?;
    // The store also holds snapshots, which are not for workers.
    let file = node
        .release
        .files()
        .any(|file| file.digest == digest)
        .then(|| node.agent.state.blobs().path(&digest));
    file.and_then(|file| farside_link::blobs::answer(&file, &request).ok())
        .ok_or_else(|| Refusal::new(Reason::NotFound, "it has no such file"))
}

async fn secrets(
    State(node): State<Arc<Node>>,
    asker: Asker,
) -> Result<Json<BTreeMap<String, String>>, Refusal> {
    node.member(&asker, Some(Role::Control))?;
    Ok(Json(node.pki.secrets().context("it does not hold the site's CA yet")?))
}

async fn join_etcd(
    State(node): State<Arc<Node>>,
    asker: Asker,
) -> Result<Json<Membership>, Refusal> {
    let host = node.member(&asker, Some(Role::Control))?;
    Ok(Json(Etcd::local(&node.pki, Ports::STANDARD)?.admit(&host).await?))
}

async fn certify(
    State(node): State<Arc<Node>>,
    asker: Asker,
    body: Body,
) -> Result<Json<Issued>, Refusal> {
    let host = node.member(&asker, None)?;
    let CertificateRequest { component, public_key } = message(body).await?;
    if !Component::OF_EVERY_NODE.contains(&component) {
        return Err(Refusal::new(
            Reason::BadRequest,
            "that certificate is for control nodes, which issue their own",
        ));
    }
    let certificate = node.pki.certify(component, &host, &public_key, Timestamp::now())?;
    Ok(Json(Issued { certificate, authority: node.pki.trusted()? }))
}

/// The member that has proved this key, if it has `role`.
fn member_with(
    nodes: &[Member],
    key: Option<farside_api::site::KeyId>,
    role: Option<Role>,
) -> Option<&Member> {
    nodes.iter().find(|member| {
        Some(&member.key_id) == key.as_ref()
            && !member.removed
            && (role.is_none() || member.role == role)
    })
}

impl Node {
    fn member(&self, Extension(caller): &Asker, role: Option<Role>) -> Result<Host, Refusal> {
        let member = member_with(
            &self.ordered.orders.nodes,
            caller.peer.as_ref().map(farside_link::Peer::key_id),
            role,
        );
        Ok(host_of(member.ok_or_else(|| {
            Refusal::new(Reason::NotRegistered, "its orders give the caller no such right")
        })?)?)
    }

    pub(crate) async fn send(
        &self,
        peer: &Member,
        request: Request<Body>,
    ) -> Result<Response<Body>> {
        let stream = dial(&format!("{}:{PORT}", host_of(peer)?.address), None).await?;
        let stream =
            tls::connect(stream, Pin::Node(peer.key_id.clone()), Some(self.agent.key.proof(None)?))
                .await?;
        http::send(stream, request).await
    }

    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        peer: &Member,
        resource: &str,
        request: &(impl Serialize + Sync),
    ) -> Result<T> {
        let exchange = async {
            answer(self.send(peer, http::post(&format!("/v1/{resource}"), request)?).await?).await
        };
        let outcome = tokio::time::timeout(TIMEOUT, exchange)
            .await
            .unwrap_or_else(|_| Err(anyhow!("no answer")));
        outcome.with_context(|| format!("waiting for {}", peer.name))
    }

    /// The answer of the first other control node that gives one, or the first one's failure.
    pub(crate) async fn ask_any<T: DeserializeOwned>(
        &self,
        resource: &str,
        request: &(impl Serialize + Sync),
    ) -> Result<T> {
        let mut failure = None;
        for peer in self.controls().filter(|peer| peer.key_id != self.me.key_id) {
            match self.ask(peer, resource, request).await {
                Ok(answer) => return Ok(answer),
                Err(error) => drop(failure.get_or_insert(error)),
            }
        }
        Err(failure.unwrap_or_else(|| {
            anyhow!("no control node is left to join; delete the site and create it again")
        }))
    }

    /// Gets a worker the certificates that it lacks or has partly spent.
    pub(crate) async fn renew_from_peers(&self) -> Result<()> {
        for component in Component::OF_EVERY_NODE
            .into_iter()
            .filter(|component| self.pki.is_due(*component, Timestamp::now()))
        {
            let request =
                CertificateRequest { component, public_key: self.pki.public_key(component)? };
            let issued: Issued = self.ask_any("certificate", &request).await?;
            self.pki.trust(&issued.authority)?;
            self.pki.store(component, &issued.certificate)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use farside_api::site::KeyId;

    use super::*;

    #[test]
    fn the_sites_secrets_are_for_its_present_control_nodes_alone() {
        let member = |key: u8, role, removed| Member {
            name: "n".into(),
            key_id: KeyId::of(&[key]),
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
        let may = |role| {
            [Some(1), Some(2), Some(3), Some(4), None]
                .map(|key| member_with(&nodes, key.map(|key| KeyId::of(&[key])), role).is_some())
        };
        assert_eq!(may(Some(Role::Control)), [true, false, false, false, false]);
        assert_eq!(may(None), [true, true, false, false, false]);
    }
}
