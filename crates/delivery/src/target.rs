//! Which cluster holds what an object has delivered, when its `kubeConfig` may have changed since.

use std::sync::Arc;

use farside_api::flux::{Access, DeliveredTo, ORPHANED, Reason};
use farside_api::{ObjectRef, Truth};
use farside_cluster::{AccessError, Cluster};

use crate::driver::Status;
use crate::halt::Halt;
use crate::pass::Pass;

/// Where the objects of an earlier round are, seen from the cluster that the spec names now.
pub(crate) enum Delivered {
    Here,
    Nowhere,
    On(Arc<Cluster>),
    /// With the cause.
    OutOfReach(String),
}

pub(crate) fn cluster_name(access: &Access) -> String {
    match access.kube_config.as_ref().and_then(|config| config.secret_ref.as_ref()) {
        Some(secret) => format!("the cluster of the Secret {}", secret.name),
        None => "this cluster".into(),
    }
}

impl<S: Status> Pass<'_, S> {
    /// What to record of the cluster that the spec names.
    pub fn delivered_to(&self, cluster: &Cluster) -> DeliveredTo {
        let Access { kube_config, service_account_name } = Access::of(&self.object);
        let url = &cluster.config().cluster_url;
        let server = format!("{}{}", url.host().unwrap_or_default(), url.path());
        let server =
            url.port().map_or(server.clone(), |port| server.replacen('/', &format!(":{port}/"), 1));
        DeliveredTo {
            server: kube_config.is_some().then_some(server),
            kube_config,
            service_account_name,
        }
    }

    /// Two kubeconfigs may lead to one cluster, so clusters are told apart by the uids of `objects`.
    pub async fn locate(
        &mut self,
        cluster: &Cluster,
        objects: &[ObjectRef],
    ) -> Result<Delivered, Halt> {
        if self.condition(ORPHANED).is_none() {
            self.clear(ORPHANED);
        }
        let now = self.delivered_to(cluster);
        let differs =
            |old: &&DeliveredTo| old.kube_config != now.kube_config || old.server != now.server;
        let Some(old) = self.status.delivered_to().filter(differs) else {
            return Ok(Delivered::Here);
        };
        let here = async |name| {
            let unreadable = |error| {
                Halt::at_target(
                    Reason::ReconciliationFailed,
                    format_args!("cannot read {name}"),
                    &error,
                )
            };
            cluster.get(name).await.map_err(unreadable)
        };
        let compare = async {
            if old.kube_config == now.kube_config {
                return Err("that Secret now names another server".into());
            }
            let old = self.cluster_of(&old.access()).await.map_err(|error| error.to_string())?;
            for name in objects {
                if let Some(there) = old.get(name).await.map_err(|error| error.to_string())? {
                    return Ok(Some((old, name, there)));
                }
            }
            Ok(None)
        };
        match compare.await {
            Ok(None) => Ok(Delivered::Nowhere),
            Ok(Some((old, name, there))) => Ok(match here(name).await? {
                Some(here) if here.uid() == there.uid() => Delivered::Here,
                _ => Delivered::On(old),
            }),
            Err(why) => {
                for name in objects {
                    if here(name).await?.is_none() {
                        return Ok(Delivered::OutOfReach(why));
                    }
                }
                Ok(Delivered::Here)
            }
        }
    }

    async fn cluster_of(&self, access: &Access) -> Result<Arc<Cluster>, AccessError> {
        self.engine.clusters.target(self.observer, self.object.namespace(), access).await
    }

    /// The way to what was delivered, for a deletion. `None` once no kubeconfig leads there.
    pub async fn access_for_deletion(&self) -> Result<Option<Access>, Halt> {
        let now = Access::of(&self.object);
        let old = self.status.delivered_to().map(DeliveredTo::access);
        for access in old.filter(|old| old.kube_config != now.kube_config).into_iter().chain([now])
        {
            match self.cluster_of(&access).await {
                Ok(_) => return Ok(Some(access)),
                Err(AccessError::NoSecret(_)) => {}
                Err(error) => return Err(Halt::no_access(Reason::RESTClientError, &error)),
            }
        }
        Ok(None)
    }

    /// Says in the status, the log and an Event that what was delivered stays where it is.
    pub async fn leave_behind(&mut self, why: &str) {
        let access = self
            .status
            .delivered_to()
            .map_or_else(|| Access::of(&self.object), DeliveredTo::access);
        let message = format!(
            "left {} on {}: {why}",
            self.status.describe_delivered(),
            cluster_name(&access)
        );
        self.set(ORPHANED, Truth::True, Reason::LeftBehind, &message);
        self.subject.report_left_behind(self.observer, &message).await;
    }
}
