//! The API that nodes dial: `docs/openapi.json`.

mod admission;
mod clock;
mod enrolment;
mod images;
mod openapi;
mod queue;
mod session;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequestParts, Path};
use axum::http::request::Parts;
use axum::routing::{get, post};
use axum::{Extension, Router};
use farside_api::site::{KeyId, RegistrationSpec, SiteSpec, SiteStatus};
use farside_api::{Object, ObjectRef, is_label, kinds};
use farside_artifacts::absent_or;
use farside_cluster::Observer;
use farside_link::protocol::{Reason, Refusal, SignedRelease, path};
use farside_link::tls::{Caller, Server};
use farside_link::{Limiter, Peer};
use jiff::Timestamp;
use serde::Deserialize;
use tokio::net::TcpListener;

pub(crate) use self::images::held;
pub use self::openapi::openapi;
use crate::Fleet;

const IDLE: Duration = Duration::from_secs(15);

#[derive(Default)]
struct Limits {
    /// By address, and by tenant if the site exists, as a balancer may hide who calls.
    strangers: Limiter<(std::net::IpAddr, Option<String>)>,
    /// A node that has a certificate pays for itself, as a fleet may come through one balancer.
    nodes: Limiter<KeyId>,
    enrolling: queue::Queue,
}

fn route(resource: &str) -> String {
    path(&ObjectRef::new(kinds::SITE, "{tenant}", "{site}"), resource)
}

fn signed(release: &Object) -> SignedRelease {
    SignedRelease { name: release.name().into(), spec: release.body["spec"].clone() }
}

pub(crate) async fn serve(fleet: Arc<Fleet>, listener: TcpListener) -> anyhow::Result<()> {
    let routes = Router::new()
        .route(&route("registrations"), post(enrolment::register))
        .route(&route("certificate"), post(enrolment::renew))
        .route(&route("agent"), get(enrolment::agent))
        .route(&route("tunnel"), get(session::open))
        .layer(Extension(Arc::new(Limits::default())))
        .with_state(fleet.clone());
    Server::hub(fleet.authority.clone())?.serve(listener, routes, IDLE).await;
    Ok(())
}

/// A request from someone who has proved a key, about one site.
#[derive(Clone)]
struct Visitor {
    fleet: Arc<Fleet>,
    site: ObjectRef,
    peer: Peer,
    key: KeyId,
    /// Why its certificate is not one that this hub gave and that still holds.
    flaw: Option<String>,
    limits: Arc<Limits>,
}

impl FromRequestParts<Arc<Fleet>> for Visitor {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, fleet: &Arc<Fleet>) -> Result<Self, Refusal> {
        #[derive(Deserialize)]
        struct Names {
            tenant: String,
            site: String,
        }
        let bad = |why| Refusal::new(Reason::BadRequest, why);
        let site = match Path::from_request_parts(request, fleet).await {
            Ok(Path(Names { tenant, site })) if is_label(&tenant) && is_label(&site) => {
                Some(ObjectRef::new(kinds::SITE, &tenant, &site))
            }
            _ => None,
        };
        let caller = request.extensions.get::<Arc<Caller>>().ok_or_else(|| bad("no connection"))?;
        let limits =
            request.extensions.get::<Arc<Limits>>().ok_or_else(|| bad("no limits"))?.clone();
        let now = tokio::time::Instant::now();
        let flaw = caller.peer.as_ref().and_then(|peer| fleet.authority.verify(peer).err());
        let is_admitted = match caller.peer.as_ref().filter(|_| flaw.is_none()) {
            Some(node) => limits.nodes.admits(node.key_id(), now),
            None => {
                let found = match &site {
                    Some(site) => Observer::default().get(fleet.hub(), site).await.ok().flatten(),
                    None => None,
                };
                let tenant = found.map(|own| own.namespace().to_owned());
                limits.strangers.admits((caller.address, tenant), now)
            }
        };
        if !is_admitted {
            return Err(Refusal::put_off(
                "too many requests have come from this address",
                Duration::ZERO,
            ));
        }
        let peer = caller
            .peer
            .clone()
            .ok_or_else(|| bad("prove the node's key with a client certificate"))?;
        let site = site.ok_or_else(|| bad("the tenant or the site is not a valid name"))?;
        let flaw = flaw.map(|own| own.to_string());
        Ok(Self { fleet: fleet.clone(), site, key: peer.key_id(), peer, flaw, limits })
    }
}

impl Visitor {
    fn key(&self) -> KeyId {
        self.key.clone()
    }

    async fn site(&self, observer: &Observer) -> Result<Arc<Object>, Refusal> {
        let site = self.fleet.find(observer, &self.site).await?.filter(|site| !site.is_deleting());
        site.ok_or_else(|| {
            Refusal::new(
                Reason::NoSuchSite,
                format!("{} does not exist, or was deleted", self.site),
            )
        })
    }

    /// The site, if this node is registered there, approved and not revoked.
    async fn standing(&self, observer: &Observer) -> Result<Arc<Object>, Refusal> {
        let (site, key) = (self.site(observer).await?, self.key());
        let name = key.registration(&self.site);
        // A caller with no certificate must cost the API server nothing, as they come in thousands.
        let found = match self.flaw {
            Some(_) => observer.get(self.fleet.hub(), &name).await?,
            None => self.fleet.find(observer, &name).await?,
        };
        let spec = found
            .filter(|found| found.is_owned_by(&site))
            .and_then(|found| found.spec::<RegistrationSpec>().ok())
            .filter(|spec| spec.key_id == key);
        let roster = site.status::<SiteStatus>().unwrap_or_default().nodes;
        let was_removed = roster.iter().any(|member| member.key_id == key && member.removed);
        match spec {
            _ if was_removed || spec.as_ref().is_some_and(|spec| spec.revoked) => {
                Err(Refusal::new(
                    Reason::Revoked,
                    "this node was revoked; to enrol it again, empty its state folder",
                ))
            }
            None => Err(Refusal::new(
                Reason::NotRegistered,
                format!("there is no {name}; give the node a token"),
            )),
            Some(spec) if !spec.approved => Err(Refusal::new(
                Reason::AwaitingApproval,
                format!("{name} waits for `farside site approve`"),
            )),
            Some(_) => Ok(site),
        }
    }

    async fn release(
        &self,
        observer: &Observer,
        site: &Object,
        is_new: bool,
    ) -> Result<Option<Arc<Object>>, Refusal> {
        let (spec, status): (SiteSpec, SiteStatus) =
            (SiteSpec::in_effect(site).unwrap_or_default(), site.status().unwrap_or_default());
        // While the others wait to start an upgrade, a new node becomes what they are.
        let is_held = status
            .upgrade
            .as_ref()
            .is_some_and(|upgrade| upgrade.hold == Some(farside_api::site::Stage::Agent));
        let present = status.release.as_ref().filter(|_| is_new && is_held);
        let Some(name) = present.or(crate::upgrade::ordered(&spec, &status)).cloned() else {
            return Ok(None);
        };
        Ok(observer.get(self.fleet.hub(), &ObjectRef::new(kinds::RELEASE, "", &name)).await?)
    }

    fn certificate(&self) -> Result<String, Refusal> {
        Ok(self.fleet.authority.issue(
            &self.peer.public_key,
            Timestamp::now(),
            self.fleet.certificate_lifetime,
        )?)
    }

    async fn blob(
        &self,
        digest: &farside_api::Digest,
        request: &axum::http::HeaderMap,
    ) -> Result<axum::response::Response, Refusal> {
        let file = absent_or(self.fleet.depot.releases().get(digest).await)
            .map_err(anyhow::Error::from)?;
        file.and_then(|file| farside_link::blobs::answer(&file, request).ok()).ok_or_else(|| {
            Refusal::new(
                Reason::NotFound,
                format!("the hub's store lacks {digest}; run `farside release push` again"),
            )
        })
    }
}
