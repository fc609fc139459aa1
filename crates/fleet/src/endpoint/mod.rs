//! The API that nodes dial: `docs/openapi.json`.

mod admission;
mod clock;
mod enrolment;
mod enrolment_queue;
mod images;
mod openapi;
mod session;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequestParts, Path};
use axum::http::HeaderMap;
use axum::http::request::Parts;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Router};
use farside_api::site::{KeyId, RegistrationSpec, SiteSpec, SiteStatus, Stage};
use farside_api::{Digest, Object, ObjectRef, is_dns_label, kinds};
use farside_artifacts::ignore_not_found;
use farside_cluster::Observer;
use farside_link::protocol::{HubError, Reason, SignedRelease, path};
use farside_link::tls::{Caller, Server};
use farside_link::{Peer, RateLimiter};
use jiff::Timestamp;
use serde::Deserialize;
use tokio::net::TcpListener;

pub(crate) use self::images::stored_images;
pub use self::openapi::openapi;
use crate::Fleet;

const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

type Result<T, E = HubError> = std::result::Result<T, E>;

#[derive(Default)]
struct RateLimits {
    /// By address, and by tenant if the site exists, as a balancer may hide who calls.
    anonymous: RateLimiter<(std::net::IpAddr, Option<String>)>,
    /// A node that has a certificate has its own limit, as a fleet may come through one balancer.
    nodes: RateLimiter<KeyId>,
    enrolments: enrolment_queue::EnrolmentQueue,
}

fn route(resource: &str) -> String {
    path(&ObjectRef::new(kinds::SITE, "{tenant}", "{site}"), resource)
}

fn signed_release(release: &Object) -> SignedRelease {
    SignedRelease { name: release.name().into(), spec: release.body["spec"].clone() }
}

pub(crate) async fn serve(fleet: Arc<Fleet>, listener: TcpListener) -> anyhow::Result<()> {
    let routes = Router::new()
        .route(&route("registrations"), post(enrolment::register))
        .route(&route("certificate"), post(enrolment::renew))
        .route(&route("agent"), get(enrolment::agent))
        .route(&route("tunnel"), get(session::open))
        .layer(Extension(Arc::new(RateLimits::default())))
        .with_state(fleet.clone());
    Server::hub(fleet.authority.clone())?.serve(listener, routes, IDLE_TIMEOUT).await;
    Ok(())
}

/// A request about one site, from a caller who has proved that it holds a key.
#[derive(Clone)]
struct NodeRequest {
    fleet: Arc<Fleet>,
    site: ObjectRef,
    peer: Peer,
    key: KeyId,
    /// Why its certificate is not one that this hub gave and that is still valid.
    certificate_error: Option<String>,
    limits: Arc<RateLimits>,
}

impl FromRequestParts<Arc<Fleet>> for NodeRequest {
    type Rejection = HubError;

    async fn from_request_parts(request: &mut Parts, fleet: &Arc<Fleet>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Names {
            tenant: String,
            site: String,
        }
        let bad_request = |why| HubError::new(Reason::BadRequest, why);
        let site = match Path::from_request_parts(request, fleet).await {
            Ok(Path(Names { tenant, site })) if is_dns_label(&tenant) && is_dns_label(&site) => {
                Some(ObjectRef::new(kinds::SITE, &tenant, &site))
            }
            _ => None,
        };
        let caller =
            request.extensions.get::<Arc<Caller>>().ok_or_else(|| bad_request("no connection"))?;
        let limits = request.extensions.get::<Arc<RateLimits>>().cloned();
        let limits = limits.ok_or_else(|| bad_request("no limits"))?;
        let now = tokio::time::Instant::now();
        let certificate_error =
            caller.peer.as_ref().and_then(|peer| fleet.authority.verify(peer).err());
        let is_admitted = match caller.peer.as_ref().filter(|_| certificate_error.is_none()) {
            Some(node) => limits.nodes.allow(node.key_id(), now),
            None => {
                let found = match &site {
                    Some(site) => Observer::default().get(fleet.hub(), site).await.ok().flatten(),
                    None => None,
                };
                let tenant = found.map(|site| site.namespace().to_owned());
                limits.anonymous.allow((caller.address, tenant), now)
            }
        };
        if !is_admitted {
            let why = "too many requests have come from this address";
            return Err(HubError::too_many_requests(why, Duration::ZERO));
        }
        let peer = caller.peer.clone();
        let peer =
            peer.ok_or_else(|| bad_request("prove the node's key with a client certificate"))?;
        let site = site.ok_or_else(|| bad_request("the tenant or the site is not a valid name"))?;
        let certificate_error = certificate_error.map(|error| error.to_string());
        Ok(Self { fleet: fleet.clone(), site, key: peer.key_id(), peer, certificate_error, limits })
    }
}

impl NodeRequest {
    async fn site(&self, observer: &Observer) -> Result<Arc<Object>> {
        let site = self.fleet.get_confirmed(observer, &self.site).await?;
        let site = site.filter(|site| !site.is_deleting());
        let message = || format!("{} does not exist, or was deleted", self.site);
        site.ok_or_else(|| HubError::new(Reason::NoSuchSite, message()))
    }

    /// The site, if this node is registered there, approved and not revoked.
    async fn check_registration(&self, observer: &Observer) -> Result<Arc<Object>> {
        let site = self.site(observer).await?;
        let key = self.key.clone();
        let name = key.registration(&self.site);
        // A caller with no certificate must cost the API server nothing, as they come in thousands.
        let found = match self.certificate_error {
            Some(_) => observer.get(self.fleet.hub(), &name).await?,
            None => self.fleet.get_confirmed(observer, &name).await?,
        };
        let spec = found
            .filter(|found| found.is_owned_by(&site))
            .and_then(|found| found.spec::<RegistrationSpec>().ok())
            .filter(|spec| spec.key_id == key);
        let members = site.status::<SiteStatus>().unwrap_or_default().nodes;
        let was_removed = members.iter().any(|member| member.key_id == key && member.removed);
        let (reason, message) = match spec {
            _ if was_removed || spec.as_ref().is_some_and(|spec| spec.revoked) => (
                Reason::Revoked,
                "this node was revoked; to enrol it again, empty its state folder".into(),
            ),
            None => (Reason::NotRegistered, format!("there is no {name}; give the node a token")),
            Some(spec) if !spec.approved => {
                let approve = format_args!("site approve {} {}", spec.site, name.name);
                let approve = farside_api::command_in(&name.namespace, approve);
                (Reason::AwaitingApproval, format!("{name} waits for `{approve}`"))
            }
            Some(_) => return Ok(site),
        };
        Err(HubError::new(reason, message))
    }

    async fn release(
        &self,
        observer: &Observer,
        site: &Object,
        is_new: bool,
    ) -> Result<Option<Arc<Object>>> {
        let spec: SiteSpec = SiteSpec::effective(site).unwrap_or_default();
        let status: SiteStatus = site.status().unwrap_or_default();
        // While the others wait to start an upgrade, a new node becomes what they are.
        let is_held =
            status.upgrade.as_ref().and_then(|upgrade| upgrade.hold) == Some(Stage::Agent);
        let present = status.release.as_ref().filter(|_| is_new && is_held);
        let Some(name) = present.or(crate::upgrade::target_release(&spec, &status)).cloned() else {
            return Ok(None);
        };
        Ok(observer.get(self.fleet.hub(), &ObjectRef::new(kinds::RELEASE, "", &name)).await?)
    }

    fn issue_certificate(&self) -> Result<String> {
        let lifetime = self.fleet.certificate_lifetime;
        Ok(self.fleet.authority.issue(&self.peer.public_key, Timestamp::now(), lifetime)?)
    }

    async fn serve_blob(&self, digest: &Digest, request: &HeaderMap) -> Result<Response> {
        let file = ignore_not_found(self.fleet.uploads.releases().get(digest).await);
        let file = file.map_err(anyhow::Error::from)?;
        let answer = file.and_then(|file| farside_link::blobs::answer(&file, request).ok());
        let message =
            || format!("the hub's store lacks {digest}; run `farside release push` again");
        answer.ok_or_else(|| HubError::new(Reason::NotFound, message()))
    }
}
