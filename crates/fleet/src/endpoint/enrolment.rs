//! What a node may ask with no certificate: to register, for the right agent, and for a
//! certificate for its key.

use std::sync::Arc;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::Response;
use farside_api::Object;
use farside_api::release::ReleaseSpec;
use farside_api::site::{RegistrationSpec, SITE_LABEL, SiteSecret, SiteSpec};
use farside_cluster::{Observer, data_value};
use farside_link::http::{Json, message};
use farside_link::protocol::{Credential, EnrolRequest, HubError, Reason, Report};
use farside_link::token::Token;
use jiff::Timestamp;
use serde_json::json;

use super::{NodeRequest, Result, admission, signed_release};
use crate::SiteContext;

const MAX_TOKEN_BYTES: usize = 8 << 10;
const CONNECT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(45);

impl NodeRequest {
    /// The site, if the request bears a valid token for it.
    async fn check_token(&self, observer: &Observer, request: &HeaderMap) -> Result<Arc<Object>> {
        let bearer = request.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let bearer = bearer.unwrap_or_default();
        if bearer.len() > MAX_TOKEN_BYTES {
            return Err(HubError::new(Reason::TooLarge, "a token may be at most 8 KiB"));
        }
        let token = Token::find_in(bearer).map_err(|why| {
            HubError::new(Reason::TokenMalformed, format!("the request is refused, as {why}"))
        })?;
        let named = token.claims.enrolment.site_name();
        if named != self.site {
            let message = format!("the token is for {named}, not for {}", self.site);
            return Err(HubError::new(Reason::WrongSite, message));
        }
        let site = self.site(observer).await?;
        let name = SiteSecret::Enrolment.object_ref(&self.site);
        let secret = self.fleet.get_confirmed(observer, &name).await?;
        let data =
            |key| data_value(secret.as_ref().filter(|secret| secret.is_owned_by(&site))?, key);
        let key = data("key").ok_or_else(|| {
            HubError::new(Reason::TokenRevoked, "the site takes no tokens just now")
        })?;
        let revoked = data("revoked").unwrap_or_default();
        token.verify(&key, &String::from_utf8_lossy(&revoked), Timestamp::now())?;
        Ok(site)
    }

    async fn enrol(&self, request: &HeaderMap, application: EnrolRequest) -> Result<Credential> {
        let observer = &Observer::default();
        let now = Timestamp::now();
        let site = self.check_token(observer, request).await.map_err(|mut refusal| {
            let offset = admission::describe_clock_offset(application.time, now);
            if let Some(offset) = offset.filter(|_| refusal.reason == Reason::TokenExpired) {
                refusal.message = format!("{} ({offset})", refusal.message);
            }
            refusal
        })?;
        let registered = self.check_registration(observer).await;
        if registered.is_err_and(|refusal| refusal.reason == Reason::NotRegistered) {
            let permit =
                self.limits.enrolments.try_admit(&self.site.namespace, tokio::time::Instant::now());
            let _permit = permit.map_err(|delay| {
                HubError::too_many_requests("many of this tenant's nodes are enrolling", delay)
            })?;
            let spec: SiteSpec = site.spec().unwrap_or_default();
            let context = SiteContext { fleet: &self.fleet, observer, site: &site };
            let others = context.registrations().await?;
            let others = others.iter().filter(|other| !other.revoked && other.key_id != self.key);
            let others: Vec<_> = others.map(|other| other.facts.address).collect();
            let release = self.release(observer, &site, true).await?.as_deref().map(signed_release);
            admission::admit(&spec, release, &others, &application, now)?;
            self.mark_connecting(&site);
            let registration = RegistrationSpec {
                site: self.site.name.clone(),
                key_id: self.key.clone(),
                registered_at: now,
                facts: application.facts,
                approved: !spec.require_approval,
                revoked: false,
            };
            let metadata = json!({"labels": {SITE_LABEL: self.site.name}, "ownerReferences": [site.owner_reference()]});
            let name = self.key.registration(&self.site);
            let mut manifest = name.manifest(json!({"metadata": metadata, "spec": registration}));
            farside_cluster::drop_nulls(&mut manifest);
            match self.fleet.hub().create(&manifest).await {
                // The same node, asking twice at once.
                Err(error) if error.is_conflict() => {}
                Ok(_) if registration.approved => {
                    return Ok(Credential { certificate: self.issue_certificate()? });
                }
                created => drop(created?),
            }
        }
        // Its token has been checked, so the server may be asked for what the watch lacks.
        Self { certificate_error: None, ..self.clone() }.check_registration(observer).await?;
        Ok(Credential { certificate: self.issue_certificate()? })
    }

    /// A node that has just registered is about to connect, and is not called gone meanwhile.
    fn mark_connecting(&self, site: &Object) {
        let connections = self.fleet.connections.site(site);
        let key = self.key.clone();
        let report = Report { health_error: Some("it is connecting".into()), ..Report::default() };
        connections.update(&key, |connection| {
            connection.is_new() && connection.report.replace(report).is_none()
        });
        tokio::spawn(async move {
            tokio::time::sleep(CONNECT_TIMEOUT).await;
            connections.update(&key, |connection| {
                connection.opened.is_none() && connection.report.take().is_some()
            });
        });
    }
}

pub(super) async fn register(
    node: NodeRequest,
    request: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<Credential>)> {
    let outcome = node.enrol(&request, message(body).await?).await;
    match &outcome {
        Ok(_) => tracing::info!(site = %node.site, node = node.key.short(), "registered"),
        Err(refusal) => {
            tracing::info!(site = %node.site, node = node.key.short(), refusal = ?refusal.to_string(), "refused")
        }
    }
    Ok((StatusCode::CREATED, Json(outcome?)))
}

pub(super) async fn renew(node: NodeRequest) -> Result<Json<Credential>> {
    node.check_registration(&Observer::default()).await?;
    Ok(Json(Credential { certificate: node.issue_certificate()? }))
}

pub(super) async fn agent(node: NodeRequest, request: HeaderMap) -> Result<Response> {
    let observer = &Observer::default();
    let site = node.check_token(observer, &request).await?;
    let release = node.release(observer, &site, true).await?;
    let agent =
        release.and_then(|release| release.spec::<ReleaseSpec>().ok()?.agent_file().cloned());
    let agent = agent.ok_or_else(|| HubError::new(Reason::NotFound, "the site has no Release"))?;
    node.serve_blob(&agent.digest, &request).await
}
