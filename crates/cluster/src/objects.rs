//! One way to read objects, live or from files, so that the same code assesses both.

use std::sync::Arc;

use farside_api::flux::Access;
use farside_api::{Kind, Object, ObjectRef};

use crate::{AccessError, Cluster, Clusters, Observer, Result};

type Objects = Vec<Arc<Object>>;

pub trait ObjectReader: Sized + Send + Sync {
    /// Whether an object that is not found is known not to exist.
    const COMPLETE: bool;

    fn get(&self, object: &ObjectRef) -> impl Future<Output = Result<Option<Arc<Object>>>> + Send;

    /// `labels` only spares a live cluster some work: callers check what they need of it.
    fn list(
        &self,
        kind: &Kind,
        namespace: &str,
        labels: &'static str,
    ) -> impl Future<Output = Result<Objects>> + Send;

    /// The objects of the cluster that a Flux object of `namespace` delivers to.
    fn target(
        &self,
        namespace: &str,
        access: &Access,
    ) -> impl Future<Output = Result<Self, AccessError>> + Send;

    /// Whether what `from` refers to may be read on its behalf.
    fn may_refer(&self, from: &ObjectRef, to: &ObjectRef) -> bool;

    /// The cluster, if the reader wants events and logs from it too.
    fn cluster_for_logs(&self) -> Option<&Cluster> {
        None
    }
}

/// A running cluster.
pub struct ClusterReader<'a> {
    clusters: &'a Clusters,
    observer: &'a Observer,
    cluster: Arc<Cluster>,
    reads_logs: bool,
}

impl<'a> ClusterReader<'a> {
    pub fn hub(clusters: &'a Clusters, observer: &'a Observer) -> Self {
        Self { clusters, observer, cluster: clusters.hub().clone(), reads_logs: false }
    }

    /// For a wait inside a reconcile, which must not use up the reconciler's own wake-ups.
    pub fn with_observer<'b>(&'b self, observer: &'b Observer) -> ClusterReader<'b> {
        ClusterReader { observer, cluster: self.cluster.clone(), ..*self }
    }

    pub fn with_events_and_logs(self) -> Self {
        Self { reads_logs: true, ..self }
    }

    fn is_hub(&self) -> bool {
        Arc::ptr_eq(&self.cluster, self.clusters.hub())
    }

    /// For writes, and for reads that must not lag.
    pub fn cluster(&self) -> &Arc<Cluster> {
        &self.cluster
    }
}

impl ObjectReader for ClusterReader<'_> {
    const COMPLETE: bool = true;

    async fn get(&self, object: &ObjectRef) -> Result<Option<Arc<Object>>> {
        self.observer.get(&self.cluster, object).await
    }

    async fn list(&self, kind: &Kind, namespace: &str, labels: &'static str) -> Result<Objects> {
        self.observer.list(&self.cluster, kind, namespace, labels).await
    }

    async fn target(&self, namespace: &str, access: &Access) -> Result<Self, AccessError> {
        let cluster = match &access.kube_config {
            _ if self.is_hub() => self.clusters.target(self.observer, namespace, access).await?,
            None => self.cluster.clone(),
            Some(_) => return Err(AccessError::BeyondSite),
        };
        Ok(Self { cluster, ..*self })
    }

    fn may_refer(&self, from: &ObjectRef, to: &ObjectRef) -> bool {
        !self.is_hub() || self.clusters.trust().may_refer(from, to)
    }

    fn cluster_for_logs(&self) -> Option<&Cluster> {
        self.reads_logs.then_some(&self.cluster)
    }
}

/// Objects from files, standing for the hub and its sites alike.
#[derive(Clone)]
pub struct FileReader(Arc<[Arc<Object>]>);

impl FromIterator<Object> for FileReader {
    fn from_iter<I: IntoIterator<Item = Object>>(objects: I) -> Self {
        Self(objects.into_iter().map(Arc::new).collect())
    }
}

impl FileReader {
    /// An object that names no namespace is in `default`, as kubectl would put it.
    fn matching(
        &self,
        kind: &Kind,
        namespace: &str,
    ) -> impl DoubleEndedIterator<Item = &Arc<Object>> {
        self.0.iter().filter(move |object| {
            let found = Some(object.namespace()).filter(|n| !n.is_empty()).unwrap_or("default");
            object.gvk().is(kind) && (namespace.is_empty() || found == namespace)
        })
    }
}

impl ObjectReader for FileReader {
    const COMPLETE: bool = false;

    async fn get(&self, object: &ObjectRef) -> Result<Option<Arc<Object>>> {
        let mut candidates = self.matching(&object.kind, &object.namespace);
        Ok(candidates.rfind(|found| found.name() == object.name).cloned())
    }

    async fn list(&self, kind: &Kind, namespace: &str, _: &'static str) -> Result<Objects> {
        Ok(self.matching(kind, namespace).cloned().collect())
    }

    async fn target(&self, _: &str, _: &Access) -> Result<Self, AccessError> {
        Ok(self.clone())
    }

    fn may_refer(&self, _: &ObjectRef, _: &ObjectRef) -> bool {
        true
    }
}
