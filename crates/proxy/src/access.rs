//! Who is calling, and whether they may. The hub's cluster decides both.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use axum::http::{HeaderMap, header};
use farside_api::site::SiteSecret;
use farside_api::{ObjectRef, kinds, sha256_hex};
use farside_cluster::{ClusterError, Observer, data_value};
use farside_link::SITE_CREDENTIAL;
use farside_link::tls::Caller;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{Proxy, ProxyError, Result};

pub(crate) const SITE_CREDENTIAL_USER: &str = "farside:hub";
pub(crate) const MASTERS: &str = "system:masters";
/// How long a right that was taken away may still work.
const REVIEW_TTL: Duration = Duration::from_secs(5);
const MAX_CACHED_REVIEWS: usize = 10_000;
const CLIENT_CA_CONFIG_MAP: &str = "extension-apiserver-authentication";

pub(crate) enum Principal {
    /// The credential in this site's own `<site>-kubeconfig`.
    SiteCredential,
    User(User),
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct User {
    pub username: String,
    pub groups: Vec<String>,
    uid: String,
    extra: BTreeMap<String, Vec<String>>,
}

impl Principal {
    pub fn name(&self) -> &str {
        match self {
            Self::SiteCredential => SITE_CREDENTIAL_USER,
            Self::User(user) => &user.username,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Grant {
    pub as_self: bool,
    pub troubleshoots: bool,
}

/// The status of a TokenReview or a SubjectAccessReview.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct ReviewStatus {
    authenticated: bool,
    user: Option<User>,
    allowed: bool,
}

/// Recent answers of the hub's cluster, by the hash of the review.
#[derive(Default)]
pub(crate) struct ReviewCache(Mutex<HashMap<String, (Instant, ReviewStatus)>>);

pub(crate) fn site_right(site: &ObjectRef, verb: &str, subresource: &str) -> ResourceAttributes {
    ResourceAttributes {
        resource: Some("sites".into()),
        subresource: Some(subresource.into()),
        verb: Some(verb.into()),
        namespace: Some(site.namespace.clone()),
        name: Some(site.name.clone()),
        ..Default::default()
    }
}

impl Proxy {
    async fn review(&self, review: Value) -> Result<ReviewStatus, ClusterError> {
        let key = sha256_hex(review.to_string().as_bytes());
        let cached = self.review_cache.0.lock().get(&key).cloned();
        if let Some((_, status)) = cached.filter(|(at, _)| at.elapsed() < REVIEW_TTL) {
            return Ok(status);
        }
        let status: ReviewStatus =
            self.clusters.hub().create(&review).await?.status().unwrap_or_default();
        let mut cache = self.review_cache.0.lock();
        if cache.len() >= MAX_CACHED_REVIEWS {
            cache.clear();
        }
        cache.insert(key, (Instant::now(), status.clone()));
        Ok(status)
    }

    pub(crate) async fn authenticate(
        &self,
        observer: &Observer,
        caller: &Caller,
        request: &HeaderMap,
        site: Option<&ObjectRef>,
    ) -> Result<Principal> {
        let refuse = |why: &str| Err(ProxyError::Unauthenticated(why.into()));
        let authorization = request.get(header::AUTHORIZATION);
        let bearer = authorization.and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        match (bearer, &caller.peer) {
            (Some(token), _) if token.starts_with(SITE_CREDENTIAL) => {
                // Reading the Site first keeps an anonymous caller from starting watches of other namespaces.
                let secret = match site {
                    Some(site) if observer.get(self.clusters.hub(), site).await?.is_some() => {
                        let name = SiteSecret::Kubeconfig.object_ref(site);
                        observer.get(self.clusters.hub(), &name).await?
                    }
                    _ => None,
                };
                // Hashes are compared, so that the time it takes tells nothing.
                let fits = |key| {
                    let stored = secret.as_ref().and_then(|secret| data_value(secret, key));
                    stored.is_some_and(|stored| sha256_hex(&stored) == sha256_hex(token.as_bytes()))
                };
                if fits("token") || fits("previousToken") {
                    return Ok(Principal::SiteCredential);
                }
                refuse(
                    "the credential is another site's, or has been rotated; read the site's kubeconfig Secret again",
                )
            }
            (Some(token), _) => {
                if self.bad_tokens.is_exhausted(caller.address, Instant::now()) {
                    return refuse(
                        "too many bad tokens have come from this address; try again shortly",
                    );
                }
                let spec = TokenReviewSpec { token: Some(token.into()), audiences: None };
                let status = self.review(json!(TokenReview { spec, ..Default::default() })).await?;
                match status.user {
                    Some(user) if status.authenticated => Ok(Principal::User(user)),
                    _ => {
                        self.bad_tokens.allow(caller.address, Instant::now());
                        refuse("the hub's cluster does not accept the token")
                    }
                }
            }
            (None, Some(peer)) => {
                let name = ObjectRef::new(kinds::CONFIG_MAP, "kube-system", CLIENT_CA_CONFIG_MAP);
                let config_map = self.client_ca_watch.get(self.clusters.hub(), &name).await?;
                let authorities = config_map.and_then(|map| data_value(&map, "client-ca-file"));
                match peer.verify(&String::from_utf8_lossy(&authorities.unwrap_or_default())) {
                    Ok(()) if !peer.common_name.is_empty() => {
                        let mut groups = peer.organisations.clone();
                        groups.push("system:authenticated".into());
                        let username = peer.common_name.clone();
                        Ok(Principal::User(User { username, groups, ..User::default() }))
                    }
                    _ => refuse(
                        "the certificate has expired, or is not from the client CA of the hub's cluster",
                    ),
                }
            }
            (None, None) => refuse("give a token or a client certificate of the hub's cluster"),
        }
    }

    /// Whether `user` has this right, in our API group.
    pub(crate) async fn is_allowed(&self, user: &User, right: ResourceAttributes) -> Result<bool> {
        let group = Some(kinds::SITE.group().into());
        let spec = SubjectAccessReviewSpec {
            user: Some(user.username.clone()),
            groups: Some(user.groups.clone()),
            uid: Some(user.uid.clone()),
            extra: Some(user.extra.clone()),
            resource_attributes: Some(ResourceAttributes { group, ..right }),
            non_resource_attributes: None,
        };
        Ok(self.review(json!(SubjectAccessReview { spec, ..Default::default() })).await?.allowed)
    }

    pub(crate) async fn authorize(
        &self,
        principal: &Principal,
        site: &ObjectRef,
        is_read_only: bool,
    ) -> Result<Grant> {
        let Principal::User(user) = principal else {
            return Ok(Grant { as_self: true, troubleshoots: false });
        };
        let verb = if is_read_only { "get" } else { "create" };
        let right = |subresource| site_right(site, verb, subresource);
        let as_self = self.is_allowed(user, right("proxy")).await?;
        let needs_no_more = as_self && user.groups.iter().any(|group| group == MASTERS);
        let troubleshoots =
            is_read_only && !needs_no_more && self.is_allowed(user, right("troubleshoot")).await?;
        if as_self || troubleshoots {
            return Ok(Grant { as_self, troubleshoots });
        }
        Err(ProxyError::Forbidden(format!(
            "{} may not {verb} sites/proxy for {site}; bind the role farside-site-user, or farside-site-troubleshooter to read",
            user.username
        )))
    }
}
