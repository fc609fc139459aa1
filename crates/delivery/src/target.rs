//! Which cluster holds what an object has delivered, when its `kubeConfig` may have changed since.

use std::sync::Arc;

use farside_api::flux::{Access, DeliveredTo, ORPHANED, Reason};
use farside_api::{ConditionStatus, Error, ObjectRef, transient};
use farside_cluster::{AccessError, Cluster, ClusterReader};

use crate::context::Context;
use crate::error::{ReconcileResult, access_error, target_error};
use crate::status::FluxStatus;

/// Where the objects of an earlier reconcile are, seen from the cluster that the spec names now.
pub(crate) enum DeliveryLocation {
    Here,
    Nowhere,
    On(Arc<Cluster>),
    /// With the cause.
    Unreachable(String),
}

fn cluster_name(access: &Access) -> String {
    match access.kube_config.as_ref().and_then(|config| config.secret_ref.as_ref()) {
        Some(secret) => format!("the cluster of the Secret {}", secret.name),
        None => "this cluster".into(),
    }
}

impl<'a, S: FluxStatus> Context<'a, S> {
    /// What to record of the cluster that the spec names.
    pub fn delivered_to(&self, cluster: &Cluster) -> DeliveredTo {
        let Access { kube_config, service_account_name } = Access::from_object(&self.object);
        let url = &cluster.config().cluster_url;
        let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
        let server = format!("{}{port}{}", url.host().unwrap_or_default(), url.path());
        let server = kube_config.is_some().then_some(server);
        DeliveredTo { server, kube_config, service_account_name }
    }

    /// Two kubeconfigs may lead to one cluster, so clusters are told apart by the uids of `objects`.
    pub async fn locate_delivered(
        &mut self,
        cluster: &Cluster,
        objects: &[ObjectRef],
    ) -> ReconcileResult<DeliveryLocation> {
        if self.condition(ORPHANED).is_none() {
            self.remove_condition(ORPHANED);
        }
        let current = self.delivered_to(cluster);
        let differs = |old: &&DeliveredTo| {
            old.kube_config != current.kube_config || old.server != current.server
        };
        let Some(old) = self.status.delivered_to().filter(differs) else {
            return Ok(DeliveryLocation::Here);
        };
        let live = async |name| {
            let step = format!("cannot read {name}");
            let found = cluster.get(name).await;
            found.map_err(|error| target_error(Reason::ReconciliationFailed, &step, error))
        };
        let compare = async {
            if old.kube_config == current.kube_config {
                return Err(transient!("that Secret now names another server"));
            }
            let old = self.connect(&old.access()).await.map_err(Error::transient)?;
            let old = old.cluster().clone();
            for name in objects {
                if let Some(old_live) = old.get(name).await.map_err(Error::transient)? {
                    return Ok(Some((old, name, old_live)));
                }
            }
            Ok(None)
        };
        match compare.await {
            Ok(None) => Ok(DeliveryLocation::Nowhere),
            Ok(Some((old, name, old_live))) => Ok(match live(name).await? {
                Some(live) if live.uid() == old_live.uid() => DeliveryLocation::Here,
                _ => DeliveryLocation::On(old),
            }),
            Err(cause) => {
                for name in objects {
                    if live(name).await?.is_none() {
                        return Ok(DeliveryLocation::Unreachable(cause.to_string()));
                    }
                }
                Ok(DeliveryLocation::Here)
            }
        }
    }

    /// The cluster that holds what was delivered, for a deletion. Once no kubeconfig leads there,
    /// that is reported as orphaned.
    pub async fn cluster_for_deletion(&mut self) -> ReconcileResult<Option<ClusterReader<'a>>> {
        let current = Access::from_object(&self.object);
        let old = self.status.delivered_to().map(DeliveredTo::access);
        let old = old.filter(|old| old.kube_config != current.kube_config);
        for access in old.into_iter().chain([current]) {
            match self.connect(&access).await {
                Ok(site) => return Ok(Some(site)),
                Err(AccessError::NoSecret(_)) => {}
                Err(error) => return Err(access_error(Reason::RESTClientError, &error)),
            }
        }
        self.report_orphaned("that Secret is gone").await;
        Ok(None)
    }

    /// Says in the status, the log and an Event that what was delivered stays where it is.
    pub async fn report_orphaned(&mut self, cause: &str) {
        let access = self.status.delivered_to().map(DeliveredTo::access);
        let cluster = cluster_name(&access.unwrap_or_else(|| Access::from_object(&self.object)));
        let delivered = self.status.describe_delivered().unwrap_or_default();
        let message = format!("left {delivered} on {cluster}: {cause}");
        self.set_condition(ORPHANED, ConditionStatus::True, Reason::LeftBehind, &message);
        self.handle.report_left_behind(self.observer, &message).await;
    }
}
