//! What a node may ask with no certificate: to register, for the right agent, and for a
//! certificate on the strength of its key.

use std::sync::Arc;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::Response;
use farside_api::Object;
use farside_api::release::ReleaseSpec;
use farside_api::site::{RegistrationSpec, SITE_LABEL, SiteSecret, SiteSpec};
use farside_cluster::{Observer, data_of};
use farside_link::http::{Json, message};
use farside_link::protocol::{Application, Credential, Reason, Refusal, Report};
use farside_link::token::Token;
use jiff::Timestamp;

use serde_json::json;

use super::{Visitor, admission, signed};

const MAX_TOKEN_BYTES: usize = 8 << 10;
const TIME_TO_CONNECT: std::time::Duration = std::time::Duration::from_secs(45);

impl Visitor {
    /// The site, if the request bears a good token for it.
    async fn invited(
        &self,
        observer: &Observer,
        request: &HeaderMap,
    ) -> Result<Arc<Object>, Refusal> {
        let bearer = request
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok())
            .unwrap_or_default();
        if bearer.len() > MAX_TOKEN_BYTES {
            return Err(Refusal::new(Reason::TooLarge, "a token may be at most 8 KiB"));
        }
        let token = Token::find_in(bearer).map_err(|why| {
            Refusal::new(Reason::TokenMalformed, format!("the request is refused, as {why}"))
        })?;
        let named = token.claims.ticket.site_name();
        if named != self.site {
            return Err(Refusal::new(
                Reason::WrongSite,
                format!("the token is for {named}, not for {}", self.site),
            ));
        }
        let site = self.site(observer).await?;
        let secret = self.fleet.find(observer, &SiteSecret::Enrolment.of(&self.site)).await?;
        let data = |key| data_of(secret.as_ref().filter(|secret| secret.is_owned_by(&site))?, key);
        let key = data("key").ok_or_else(|| {
            Refusal::new(Reason::TokenRevoked, "the site takes no tokens just now")
        })?;
        token.verify(
            &key,
            &String::from_utf8_lossy(&data("revoked").unwrap_or_default()),
            Timestamp::now(),
        )?;
        Ok(site)
    }

    async fn enrol(
        &self,
        request: &HeaderMap,
        application: Application,
    ) -> Result<Credential, Refusal> {
        let (observer, now) = (&Observer::default(), Timestamp::now());
        let site = self.invited(observer, request).await.map_err(|mut refusal| {
            if let Some(words) = admission::clock_words(application.time, now)
                .filter(|_| refusal.reason == Reason::TokenExpired)
            {
                refusal.message = format!("{} ({words})", refusal.message);
            }
            refusal
        })?;
        if self
            .standing(observer)
            .await
            .is_err_and(|refusal| refusal.reason == Reason::NotRegistered)
        {
            let place =
                self.limits.enrolling.join(&self.site.namespace, tokio::time::Instant::now());
            let _place = place.map_err(|pause| {
                Refusal::put_off("many of this tenant's nodes are enrolling", pause)
            })?;
            let spec: SiteSpec = site.spec().unwrap_or_default();
            let others = crate::site::registrations(&self.fleet, observer, &site).await?;
            let others = others.iter().filter(|other| !other.revoked && other.key_id != self.key());
            let others: Vec<_> = others.map(|other| other.facts.address).collect();
            admission::admit(
                &spec,
                self.release(observer, &site, true).await?.as_deref().map(signed),
                &others,
                &application,
                now,
            )?;
            self.expect_on(&site);
            let registration = RegistrationSpec {
                site: self.site.name.clone(),
                key_id: self.key(),
                registered_at: now,
                facts: application.facts,
                approved: !spec.require_approval,
                revoked: false,
            };
            let metadata =
                json!({"labels": {SITE_LABEL: self.site.name}, "ownerReferences": site.as_owner()});
            let mut manifest = self
                .key()
                .registration(&self.site)
                .manifest(json!({"metadata": metadata, "spec": registration}));
            farside_cluster::drop_nulls(&mut manifest);
            match self
                .fleet
                .hub()
                .create(&Object::from_value(manifest).map_err(anyhow::Error::from)?)
                .await
            {
                // The same node, asking twice at once.
                Err(error) if error.is_conflict() => {}
                Ok(_) if registration.approved => {
                    return Ok(Credential { certificate: self.certificate()? });
                }
                created => drop(created?),
            }
        }
        // Its token has been checked, so the server may be asked for what the watch lacks.
        Self { flaw: None, ..self.clone() }.standing(observer).await?;
        Ok(Credential { certificate: self.certificate()? })
    }

    /// A node that has just registered is about to connect, and is not called gone meanwhile.
    fn expect_on(&self, site: &Object) {
        let (lines, key) = (self.fleet.switchboard.lines(site), self.key());
        let report = Report { trouble: Some("it is connecting".into()), ..Report::default() };
        lines.update(&key, |line| line.is_new() && line.report.replace(report).is_none());
        tokio::spawn(async move {
            tokio::time::sleep(TIME_TO_CONNECT).await;
            lines.update(&key, |line| line.opened.is_none() && line.report.take().is_some());
        });
    }
}

pub(super) async fn register(
    visitor: Visitor,
    request: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<Credential>), Refusal> {
    let outcome = visitor.enrol(&request, message(body).await?).await;
    match &outcome {
        Ok(_) => tracing::info!(site = %visitor.site, node = visitor.key().short(), "registered"),
        Err(refusal) => {
            tracing::info!(site = %visitor.site, node = visitor.key().short(), refusal = ?refusal.to_string(), "refused")
        }
    }
    Ok((StatusCode::CREATED, Json(outcome?)))
}

pub(super) async fn renew(visitor: Visitor) -> Result<Json<Credential>, Refusal> {
    visitor.standing(&Observer::default()).await?;
    Ok(Json(Credential { certificate: visitor.certificate()? }))
}

pub(super) async fn agent(visitor: Visitor, request: HeaderMap) -> Result<Response, Refusal> {
    let observer = &Observer::default();
    let site = visitor.invited(observer, &request).await?;
    let release = visitor.release(observer, &site, true).await?;
    let agent =
        release.and_then(|release| release.spec::<ReleaseSpec>().ok()?.agent_file().cloned());
    let agent = agent.ok_or_else(|| Refusal::new(Reason::NotFound, "the site has no Release"))?;
    visitor.blob(&agent.digest, &request).await
}
