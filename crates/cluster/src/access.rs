//! Which cluster an object of a tenant may reach, and as whom.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::flux::{Access, KubeConfigRef, SecretKeyRef, non_empty};
use farside_api::site::SiteSecret;
use farside_api::{Object, ObjectRef, kinds, sha256_hex};
use parking_lot::Mutex;

use crate::{Cluster, ClusterError, Observer, Result, kubeconfig};

/// Whose objects may act with our own rights, and refer to other namespaces.
#[derive(Debug, Clone)]
pub enum TrustedNamespaces {
    Namespaces(BTreeSet<String>),
    /// For a command that already runs with its caller's rights.
    Everyone,
}

impl TrustedNamespaces {
    pub fn contains(&self, namespace: &str) -> bool {
        match self {
            Self::Namespaces(trusted) => trusted.contains(namespace),
            Self::Everyone => true,
        }
    }

    pub fn may_refer(&self, from: &ObjectRef, to: &ObjectRef) -> bool {
        from.namespace == to.namespace || self.contains(&from.namespace)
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
    trust: TrustedNamespaces,
    connected: Mutex<HashMap<Identity, Weak<Cluster>>>,
    user_configs: HashMap<ObjectRef, kube::Config>,
}

#[derive(PartialEq, Eq, Hash)]
enum Identity {
    OnHub { user: String },
    Kubeconfig { secret: ObjectRef, digest: String, user: Option<String> },
}

fn impersonating(mut config: kube::Config, user: Option<String>) -> kube::Config {
    if user.is_some() {
        config.auth_info.impersonate = user;
        config.auth_info.impersonate_uid = None;
        config.auth_info.impersonate_groups = None;
    }
    config
}

impl Clusters {
    pub fn new(hub: Arc<Cluster>, trust: TrustedNamespaces) -> Arc<Self> {
        Arc::new(Self { hub, trust, connected: Mutex::default(), user_configs: HashMap::new() })
    }

    /// For a user's command. `user_configs` holds, for each kubeconfig Secret that Flux objects name,
    /// the config with which the user reaches that site under their own identity.
    pub fn for_user(hub: Arc<Cluster>, user_configs: HashMap<ObjectRef, kube::Config>) -> Self {
        Self { hub, trust: TrustedNamespaces::Everyone, connected: Mutex::default(), user_configs }
    }

    pub fn hub(&self) -> &Arc<Cluster> {
        &self.hub
    }

    pub fn trust(&self) -> &TrustedNamespaces {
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
            None if self.trust.contains(namespace) && user.is_none() => self.hub.clone(),
            None => self.hub_as(user.unwrap_or_else(|| account("default")))?,
            Some(KubeConfigRef { secret_ref: None }) => return Err(AccessError::NoSecretRef),
            Some(KubeConfigRef { secret_ref: Some(key) }) => {
                self.site(observer, namespace, key, user).await?
            }
        };
        observer.check_reachable(&cluster).await?;
        Ok(cluster)
    }

    /// The cluster of an imported Site, if it answers.
    pub async fn imported(
        &self,
        observer: &Observer,
        site: &ObjectRef,
    ) -> Result<Arc<Cluster>, AccessError> {
        let secret = SiteSecret::Import.object_ref(site);
        let access = Access::with_kubeconfig(secret.name.clone());
        let cluster = self.target(observer, &site.namespace, &access).await?;
        let user = &cluster.config().auth_info;
        // The proxy says who each caller is, and these would be added to that.
        if user.impersonate.is_some() || user.impersonate_groups.is_some() {
            let why = "it sets as or as-groups; import one that does not";
            return Err(AccessError::Unusable(secret, why.into()));
        }
        Ok(cluster)
    }

    fn hub_as(&self, user: String) -> Result<Arc<Cluster>> {
        self.share(Identity::OnHub { user: user.clone() }, || {
            Cluster::connect(self.hub.name(), impersonating(self.hub.config().clone(), Some(user)))
        })
    }

    async fn site(
        &self,
        observer: &Observer,
        namespace: &str,
        key: &SecretKeyRef,
        user: Option<String>,
    ) -> Result<Arc<Cluster>, AccessError> {
        let name = ObjectRef::new(kinds::SECRET, namespace, &key.name);
        let identity = |digest, user| Identity::Kubeconfig { secret: name.clone(), digest, user };
        let connect = |config| Cluster::connect(format!("the cluster of {name}"), config);
        if let Some(config) = self.user_configs.get(&name) {
            return Ok(self.share(identity(String::new(), None), || connect(config.clone()))?);
        }
        let unusable =
            |why: &dyn std::fmt::Display| AccessError::Unusable(name.clone(), why.to_string());
        let secret = observer.get(&self.hub, &name).await?;
        let secret = secret.ok_or_else(|| AccessError::NoSecret(name.clone()))?;
        let keys = non_empty(&key.key).map_or(vec!["value", "value.yaml"], |key| vec![key]);
        let bytes = keys.iter().find_map(|key| data_value(&secret, key));
        let bytes =
            bytes.ok_or_else(|| unusable(&format!("it has no key {}", keys.join(" or "))))?;

        let identity = identity(sha256_hex(&bytes), user.clone());
        if let Some(connected) = self.connected.lock().get(&identity).and_then(Weak::upgrade) {
            return Ok(connected);
        }
        let config = kubeconfig::from_tenant(&bytes).await.map_err(|error| unusable(&error))?;
        let connect_and_probe = || {
            let site = connect(impersonating(config, user))?;
            crate::probe::start(&site);
            *site.narrow_kinds.lock() = Some(BTreeSet::new());
            Ok(site)
        };
        self.share(identity, connect_and_probe).map_err(|error| unusable(&error))
    }

    fn share(
        &self,
        identity: Identity,
        connect: impl FnOnce() -> Result<Arc<Cluster>>,
    ) -> Result<Arc<Cluster>> {
        let mut connected = self.connected.lock();
        if let Some(cluster) = connected.get(&identity).and_then(Weak::upgrade) {
            return Ok(cluster);
        }
        connected.retain(|_, cluster| cluster.strong_count() > 0);
        let cluster = connect()?;
        connected.insert(identity, Arc::downgrade(&cluster));
        Ok(cluster)
    }
}

/// The bytes under one key of a Secret or ConfigMap.
pub fn data_value(object: &Object, key: &str) -> Option<Vec<u8>> {
    let text = object.body["data"][key].as_str()?;
    if object.gvk().is(&kinds::SECRET) {
        BASE64_STANDARD.decode(text).ok()
    } else {
        Some(text.into())
    }
}
