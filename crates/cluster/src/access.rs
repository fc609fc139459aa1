//! Which cluster an object of a tenant may reach, and as whom.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::flux::{Access, KubeConfigRef, SecretKeyRef, given};
use farside_api::{Object, ObjectRef, kinds, sha256_hex};
use parking_lot::Mutex;

use crate::reachability::Reachability;
use crate::{Cluster, ClusterError, Observer, kubeconfig};

/// Whose objects may act with our own rights, and refer to other namespaces.
#[derive(Debug, Clone)]
pub enum Trust {
    Namespaces(BTreeSet<String>),
    /// For a command that already runs with its caller's rights.
    Everyone,
}

impl Trust {
    pub fn covers(&self, namespace: &str) -> bool {
        match self {
            Self::Namespaces(trusted) => trusted.contains(namespace),
            Self::Everyone => true,
        }
    }

    pub fn may_refer(&self, from: &ObjectRef, to: &ObjectRef) -> bool {
        from.namespace == to.namespace || self.covers(&from.namespace)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum AccessError {
    #[error("the kubeconfig {0} does not exist; create it, or correct spec.kubeConfig")]
    NoSecret(ObjectRef),
    #[error("cannot use the kubeconfig in {0}: {1}")]
    Unusable(ObjectRef, String),
    #[error("spec.kubeConfig has no secretRef, and no other form is supported")]
    NoSecretRef,
    #[error("it delivers from a site to a further cluster, which the hub does not follow")]
    BeyondSite,
    #[error(transparent)]
    Cluster(#[from] ClusterError),
}

/// The hub, and the clusters that its objects point to. Equal credentials share one client and
/// one set of watches.
pub struct Clusters {
    hub: Arc<Cluster>,
    trust: Trust,
    open: Mutex<HashMap<Identity, Weak<Cluster>>>,
    own_ways: HashMap<ObjectRef, kube::Config>,
}

#[derive(PartialEq, Eq, Hash)]
enum Identity {
    OnHub { user: String },
    Kubeconfig { secret: ObjectRef, digest: String, user: Option<String> },
}

fn acting_as(mut config: kube::Config, user: Option<String>) -> kube::Config {
    if user.is_some() {
        let own = &mut config.auth_info;
        (own.impersonate, own.impersonate_uid, own.impersonate_groups) = (user, None, None);
    }
    config
}

impl Clusters {
    pub fn new(hub: Arc<Cluster>, trust: Trust) -> Arc<Self> {
        Arc::new(Self { hub, trust, open: Mutex::default(), own_ways: HashMap::new() })
    }

    /// For a person's command. `own_ways` holds, by the Secret that Flux objects name, how that
    /// person reaches a site as themselves.
    pub fn for_person(hub: Arc<Cluster>, own_ways: HashMap<ObjectRef, kube::Config>) -> Self {
        Self { hub, trust: Trust::Everyone, open: Mutex::default(), own_ways }
    }

    pub fn hub(&self) -> &Arc<Cluster> {
        &self.hub
    }

    pub fn trust(&self) -> &Trust {
        &self.trust
    }

    /// The cluster that a Flux object of `namespace` delivers to, if it answers.
    pub async fn target(
        &self,
        observer: &Observer,
        namespace: &str,
        access: &Access,
    ) -> Result<Arc<Cluster>, AccessError> {
        let account = |name: &str| format!("system:serviceaccount:{namespace}:{name}");
        let user = access.service_account_name.as_deref().map(account);
        let cluster = match &access.kube_config {
            None if self.trust.covers(namespace) && user.is_none() => self.hub.clone(),
            None => self.hub_as(user.unwrap_or_else(|| account("default")))?,
            Some(KubeConfigRef { secret_ref: None }) => return Err(AccessError::NoSecretRef),
            Some(KubeConfigRef { secret_ref: Some(key) }) => {
                self.site(observer, namespace, key, user).await?
            }
        };
        observer.reach(&cluster).await?;
        Ok(cluster)
    }

    /// The cluster of an imported Site, if it answers.
    pub async fn imported(
        &self,
        observer: &Observer,
        site: &ObjectRef,
    ) -> Result<Arc<Cluster>, AccessError> {
        let name = farside_api::site::SiteSecret::Import.of(site).name;
        let cluster = self.target(observer, &site.namespace, &Access::through(name)).await?;
        let user = &cluster.config().auth_info;
        // The proxy says who each caller is, and these would be added to that.
        if user.impersonate.is_some() || user.impersonate_groups.is_some() {
            let name = farside_api::site::SiteSecret::Import.of(site);
            return Err(AccessError::Unusable(
                name,
                "it sets as or as-groups; import one that does not".into(),
            ));
        }
        Ok(cluster)
    }

    fn hub_as(&self, user: String) -> Result<Arc<Cluster>, ClusterError> {
        let connect = || {
            Cluster::connect(
                self.hub.name(),
                acting_as(self.hub.config().clone(), Some(user.clone())),
            )
        };
        self.share(Identity::OnHub { user: user.clone() }, connect)
    }

    async fn site(
        &self,
        observer: &Observer,
        namespace: &str,
        key: &SecretKeyRef,
        user: Option<String>,
    ) -> Result<Arc<Cluster>, AccessError> {
        let name = ObjectRef::new(kinds::SECRET, namespace, &key.name);
        if let Some(own) = self.own_ways.get(&name) {
            let identity =
                Identity::Kubeconfig { secret: name.clone(), digest: String::new(), user: None };
            return Ok(self.share(identity, || {
                Cluster::connect(format!("the cluster of {name}"), own.clone())
            })?);
        }
        let unusable = |why: String| AccessError::Unusable(name.clone(), why);
        let secret = observer.get(&self.hub, &name).await?;
        let secret = secret.ok_or_else(|| AccessError::NoSecret(name.clone()))?;
        let keys = given(&key.key).map_or(vec!["value", "value.yaml"], |key| vec![key]);
        let bytes = keys.iter().find_map(|key| data_of(&secret, key));
        let bytes =
            bytes.ok_or_else(|| unusable(format!("it has no key {}", keys.join(" or "))))?;

        let identity = Identity::Kubeconfig {
            secret: name.clone(),
            digest: sha256_hex(&bytes),
            user: user.clone(),
        };
        if let Some(open) = self.open.lock().get(&identity).and_then(Weak::upgrade) {
            return Ok(open);
        }
        let config = acting_as(kubeconfig::from_tenant(&bytes).await.map_err(unusable)?, user);
        let connect = || {
            let site = Cluster::connect(format!("the cluster of {name}"), config)?;
            Reachability::start_probing(&site);
            *site.narrow_kinds.lock() = Some(BTreeSet::new());
            Ok(site)
        };
        self.share(identity, connect).map_err(|error| unusable(error.to_string()))
    }

    fn share(
        &self,
        identity: Identity,
        connect: impl FnOnce() -> Result<Arc<Cluster>, ClusterError>,
    ) -> Result<Arc<Cluster>, ClusterError> {
        let mut open = self.open.lock();
        if let Some(cluster) = open.get(&identity).and_then(Weak::upgrade) {
            return Ok(cluster);
        }
        open.retain(|_, cluster| cluster.strong_count() > 0);
        let cluster = connect()?;
        open.insert(identity, Arc::downgrade(&cluster));
        Ok(cluster)
    }
}

/// The bytes under one key of a Secret or ConfigMap.
pub fn data_of(object: &Object, key: &str) -> Option<Vec<u8>> {
    let text = object.body["data"][key].as_str()?;
    if object.type_of().is(&kinds::SECRET) {
        BASE64_STANDARD.decode(text).ok()
    } else {
        Some(text.into())
    }
}
