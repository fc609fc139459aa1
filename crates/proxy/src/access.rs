//! Who is calling, and whether they may. The hub's cluster decides both.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use axum::http::{HeaderMap, header};
use farside_api::site::SiteSecret;
use farside_api::{Kind, Object, ObjectRef, kinds, sha256_hex};
use farside_cluster::{ClusterError, Observer, data_of};
use farside_link::SITE_CREDENTIAL;
use farside_link::tls::Caller;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{Denial, Proxy, impersonation};

/// How long a right that was taken away may still work.
const REMEMBERED: Duration = Duration::from_secs(5);
const MAX_REMEMBERED: usize = 10_000;

pub(crate) enum Visitor {
    /// The credential in this site's own `<site>-kubeconfig`.
    SiteCredential,
    Person(User),
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct User {
    pub username: String,
    pub groups: Vec<String>,
    uid: String,
    extra: BTreeMap<String, Vec<String>>,
}

impl Visitor {
    pub fn name(&self) -> &str {
        match self {
            Self::SiteCredential => impersonation::SITE_CREDENTIAL_USER,
            Self::Person(user) => &user.username,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Grant {
    pub as_themselves: bool,
    pub troubleshoots: bool,
}

/// Recent answers of the hub's cluster, by the hash of the question.
#[derive(Default)]
pub(crate) struct Reviews(Mutex<HashMap<String, (Instant, Value)>>);

impl Proxy {
    async fn review(&self, group: &str, kind: &str, spec: Value) -> Result<Value, ClusterError> {
        let question = sha256_hex(spec.to_string().as_bytes());
        if let Some((_, answer)) =
            self.reviews.0.lock().get(&question).filter(|(at, _)| at.elapsed() < REMEMBERED)
        {
            return Ok(answer.clone());
        }
        let review = ObjectRef::new(Kind::new(format!("{group}.k8s.io/v1"), kind), "", "")
            .manifest(json!({"spec": spec}));
        let review =
            Object::from_value(review).map_err(|error| ClusterError::Invalid(error.to_string()))?;
        let answer = self.clusters.hub().create(&review).await?.body["status"].take();
        let mut remembered = self.reviews.0.lock();
        if remembered.len() >= MAX_REMEMBERED {
            remembered.clear();
        }
        remembered.insert(question, (Instant::now(), answer.clone()));
        Ok(answer)
    }

    pub(crate) async fn identify(
        &self,
        observer: &Observer,
        caller: &Caller,
        request: &HeaderMap,
        site: Option<&ObjectRef>,
    ) -> Result<Visitor, Denial> {
        let refuse = |why: &str| Err(Denial::Unauthenticated(why.into()));
        let bearer = request
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        match (bearer, &caller.peer) {
            (Some(token), _) if token.starts_with(SITE_CREDENTIAL) => {
                // Looking at the Site first keeps a stranger from starting watches of other namespaces.
                let secret = match site {
                    Some(site) if observer.get(self.clusters.hub(), site).await?.is_some() => {
                        observer.get(self.clusters.hub(), &SiteSecret::Kubeconfig.of(site)).await?
                    }
                    _ => None,
                };
                // Hashes are compared, so that the time it takes tells nothing.
                let fits = |key| {
                    secret
                        .as_ref()
                        .and_then(|secret| data_of(secret, key))
                        .is_some_and(|own| sha256_hex(&own) == sha256_hex(token.as_bytes()))
                };
                if fits("token") || fits("previousToken") {
                    return Ok(Visitor::SiteCredential);
                }
                refuse(
                    "the credential is another site's, or has been rotated; read the site's kubeconfig Secret again",
                )
            }
            (Some(token), _) => {
                if self.guesses.is_spent(caller.address, Instant::now()) {
                    return refuse(
                        "too many bad tokens have come from this address; try again shortly",
                    );
                }
                let answer =
                    self.review("authentication", "TokenReview", json!({"token": token})).await?;
                match User::deserialize(&answer["user"]) {
                    Ok(user) if answer["authenticated"] == true => Ok(Visitor::Person(user)),
                    _ => {
                        self.guesses.admits(caller.address, Instant::now());
                        refuse("the hub's cluster does not accept the token")
                    }
                }
            }
            (None, Some(peer)) => {
                let name = ObjectRef::new(
                    kinds::CONFIG_MAP,
                    "kube-system",
                    "extension-apiserver-authentication",
                );
                let authorities = self.trust.get(self.clusters.hub(), &name).await?;
                let authorities = authorities
                    .as_ref()
                    .and_then(|map| map.body["data"]["client-ca-file"].as_str());
                match peer.verify(authorities.unwrap_or_default()) {
                    Ok(()) if !peer.common_name.is_empty() => {
                        let groups = peer
                            .organisations
                            .iter()
                            .cloned()
                            .chain(["system:authenticated".into()])
                            .collect();
                        Ok(Visitor::Person(User {
                            username: peer.common_name.clone(),
                            groups,
                            ..User::default()
                        }))
                    }
                    _ => refuse(
                        "the certificate has expired, or is not from the client CA of the hub's cluster",
                    ),
                }
            }
            (None, None) => refuse("give a token or a client certificate of the hub's cluster"),
        }
    }

    /// Whether `user` has a right that `attributes` describes, in our API group.
    pub(crate) async fn may(
        &self,
        user: &User,
        mut attributes: Value,
    ) -> Result<bool, ClusterError> {
        attributes["group"] = kinds::SITE.group().into();
        let User { username, groups, uid, extra } = user;
        let spec = json!({"user": username, "groups": groups, "uid": uid, "extra": extra, "resourceAttributes": attributes});
        Ok(self.review("authorization", "SubjectAccessReview", spec).await?["allowed"] == true)
    }

    pub(crate) async fn authorise(
        &self,
        visitor: &Visitor,
        site: &ObjectRef,
        only_reads: bool,
    ) -> Result<Grant, Denial> {
        let Visitor::Person(user) = visitor else {
            return Ok(Grant { as_themselves: true, troubleshoots: false });
        };
        let verb = if only_reads { "get" } else { "create" };
        let right = |subresource| json!({"resource": "sites", "subresource": subresource, "verb": verb, "namespace": site.namespace, "name": site.name});
        let as_themselves = self.may(user, right("proxy")).await?;
        let needs_no_more =
            as_themselves && user.groups.iter().any(|group| group == impersonation::MASTERS);
        let troubleshoots =
            only_reads && !needs_no_more && self.may(user, right("troubleshoot")).await?;
        if as_themselves || troubleshoots {
            return Ok(Grant { as_themselves, troubleshoots });
        }
        Err(Denial::Forbidden(format!(
            "{} may not {verb} sites/proxy for {site}; bind the role farside-site-user, or farside-site-troubleshooter to read",
            user.username
        )))
    }
}
