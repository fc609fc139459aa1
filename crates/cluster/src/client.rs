//! One cluster, seen with one identity: requests for objects of any kind.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use farside_api::kinds::LEASE;
use farside_api::{Kind, Object, ObjectRef};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIResource, ObjectMeta};
use kube::api::{ApiResource, DeleteParams, ListParams, LogParams, Patch, PatchParams, PostParams};
use kube::{Api, Client, Config};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};

use crate::fair_queue::{FairQueue, Verb};
use crate::fence::check_leadership;
use crate::informer::{Informer, Scope};
use crate::reachability::Reachability;
use crate::{ClusterError, Result, innermost_error};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const DEAD_CONNECTION_TIMEOUT: Duration = Duration::from_secs(45);

pub struct Cluster {
    name: String,
    config: Config,
    client: Client,
    bulk_client: OnceLock<Option<Client>>,
    resources: Mutex<HashMap<String, Vec<APIResource>>>,
    pub(crate) informers: Mutex<HashMap<Scope, Weak<Informer>>>,
    queue: OnceLock<FairQueue>,
    pub(crate) reachability: Reachability,
    /// Set for a site, where one watch of a kind serves every namespace. It holds the kinds that
    /// the credential may not watch so widely.
    pub(crate) narrow_kinds: Mutex<Option<BTreeSet<Kind>>>,
}

impl Cluster {
    /// `name` is what messages call the cluster.
    pub fn connect(name: impl Into<String>, mut config: Config) -> Result<Arc<Self>> {
        if matches!(config.cluster_url.host(), Some("127.0.0.1" | "localhost" | "[::1]")) {
            config.proxy_url = None;
        }
        // A log that is followed, or a shell, may be silent for hours.
        config.read_timeout = None;
        config.connect_timeout = Some(Duration::from_secs(10));
        // Controllers retry by themselves, and say why while they do.
        config.default_retry = false;
        let client = Client::try_from(config.clone())
            .map_err(|e| ClusterError::Invalid(innermost_error(&e)))?;
        Ok(Arc::new(Self {
            name: name.into(),
            config,
            client,
            bulk_client: OnceLock::new(),
            resources: Mutex::default(),
            informers: Mutex::default(),
            queue: OnceLock::new(),
            reachability: Reachability::default(),
            narrow_kinds: Mutex::default(),
        }))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The same, at more memory for each connection and less work for each byte.
    pub fn bulk_client(&self) -> &Client {
        let bulk = self.bulk_client.get_or_init(|| crate::bulk::client(&self.config, None));
        bulk.as_ref().unwrap_or(&self.client)
    }

    /// The same, for one run of a program that times no request itself. Its connections end when
    /// it is dropped, or when their link goes silent.
    pub fn untimed_client(&self) -> Client {
        crate::bulk::client(&self.config, Some(DEAD_CONNECTION_TIMEOUT))
            .unwrap_or_else(|| self.client.clone())
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// A kubeconfig with this identity, for a program such as kubectl.
    pub fn kubeconfig(&self) -> Value {
        crate::kubeconfig::from_config(&self.config)
    }

    /// From now on its requests go through a [`FairQueue`]. This is for the client that all controllers share.
    pub fn enable_fair_queuing(&self) {
        self.queue.get_or_init(FairQueue::default);
    }

    /// An API server answers a list's first page from its cache, and often the others from etcd, at
    /// twice the cost. So the controllers' own cluster is asked for a fleet's objects at once.
    pub(crate) fn page_size(&self) -> u32 {
        if self.queue.get().is_some() { 25_000 } else { 500 }
    }

    /// Like `send`, through the queue. A Lease skips the queue, as all the rest depends on it.
    fn send_queued<T>(
        &self,
        verb: Verb,
        (kind, namespace): (&Kind, &str),
        request: impl Future<Output = kube::Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        let send = self.send(request);
        async move {
            let _permit = match self.queue.get().filter(|_| *kind != LEASE) {
                Some(queue) => Some(queue.acquire(verb, kind, namespace).await),
                None => None,
            };
            if verb != Verb::Read {
                check_leadership()?;
            }
            send.await
        }
    }

    /// Runs a request with a deadline, and names this cluster if it fails.
    pub fn send<T>(
        &self,
        request: impl Future<Output = kube::Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        // An `async fn` would keep room for copies of the request in each caller's future, and
        // thousands of those wait at once.
        let request = Box::pin(request);
        async move {
            let answer = tokio::time::timeout(REQUEST_TIMEOUT, self.send_without_timeout(request));
            answer.await.map_err(|_| ClusterError::timed_out(&self.name))?
        }
    }

    /// Like `send`, with no deadline, for a transfer whose length depends on the link.
    pub async fn send_without_timeout<T>(
        &self,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T> {
        request.await.map_err(|error| ClusterError::from_kube(&self.name, error))
    }

    /// Fails unless the API server is ready to serve.
    pub async fn readiness(&self) -> Result<()> {
        let request = http::Request::get("/readyz").body(Vec::new()).unwrap_or_default();
        self.send(self.client.request_text(request)).await.map(drop)
    }

    async fn resource(&self, kind: &Kind) -> Result<APIResource> {
        let find = |resources: &[APIResource]| {
            resources.iter().find(|r| r.kind == kind.name && !r.name.contains('/')).cloned()
        };
        if let Some(known) = self.resources.lock().get(&*kind.api_version).and_then(|r| find(r)) {
            return Ok(known);
        }
        let unknown = || ClusterError::UnknownKind(kind.clone());
        if !is_dns_name(kind.version()) || !(kind.group().is_empty() || is_dns_name(kind.group())) {
            return Err(unknown());
        }
        let listed = match kind.group() {
            "" => self.send(self.client.list_core_api_resources(kind.version())).await,
            _ => self.send(self.client.list_api_group_resources(&kind.api_version)).await,
        };
        let resources = listed.map_err(|e| if e.is_not_found() { unknown() } else { e })?.resources;
        let found = find(&resources);
        self.resources.lock().insert(kind.api_version.to_string(), resources);
        found.ok_or_else(unknown)
    }

    /// The same kind in a version that the cluster serves, if there is one.
    pub async fn served_version(&self, kind: &Kind) -> Result<Option<Kind>> {
        let groups = self.send(self.client.list_api_groups()).await?.groups;
        let group = groups.into_iter().find(|group| group.name == kind.group());
        for version in group.into_iter().flat_map(|group| group.versions) {
            let served = Kind::new(version.group_version, kind.name.clone());
            match self.resource(&served).await {
                Err(ClusterError::UnknownKind(_)) => {}
                found => return found.map(|_| Some(served)),
            }
        }
        Ok(None)
    }

    pub async fn is_namespaced(&self, kind: &Kind) -> Result<bool> {
        Ok(self.resource(kind).await?.namespaced)
    }

    /// An empty namespace means all of them.
    pub(crate) async fn api<T>(&self, kind: &Kind, namespace: &str) -> Result<Api<T>>
    where
        T: kube::Resource<DynamicType = ApiResource, Scope = kube::core::DynamicResourceScope>,
    {
        let found = self.resource(kind).await?;
        let resource = ApiResource {
            group: kind.group().into(),
            version: kind.version().into(),
            api_version: kind.api_version.to_string(),
            kind: found.kind,
            plural: found.name,
        };
        if !found.namespaced || namespace.is_empty() {
            Ok(Api::all_with(self.client.clone(), &resource))
        } else if is_dns_name(namespace) {
            Ok(Api::namespaced_with(self.client.clone(), namespace, &resource))
        } else {
            Err(ClusterError::Invalid(format!("{namespace:?} is not a valid namespace name")))
        }
    }

    pub(crate) async fn api_for(&self, object: &ObjectRef) -> Result<Api<Object>> {
        self.api(&object.kind, &object.namespace).await
    }

    pub async fn get(&self, object: &ObjectRef) -> Result<Option<Object>> {
        let fetch = async {
            let api = self.api_for(object).await?;
            self.send_queued(Verb::Read, flow(object), api.get(&object.name)).await
        };
        match fetch.await {
            Err(error) if error.is_not_found() => Ok(None),
            result => result.map(Some),
        }
    }

    /// For a large object, of which only the existence matters.
    pub async fn exists(&self, object: &ObjectRef) -> Result<bool> {
        let api = self.api_for(object).await?;
        let found = api.get_metadata_opt(&object.name);
        Ok(self.send_queued(Verb::Read, flow(object), found).await?.is_some())
    }

    /// Like `list`, with nothing but each object's metadata.
    pub async fn list_metadata(
        &self,
        kind: &Kind,
        namespace: &str,
        labels: &str,
    ) -> Result<Vec<ObjectMeta>> {
        let api = self.api::<Object>(kind, namespace).await?;
        let params = ListParams::default().labels(labels);
        let list = self.send_queued(Verb::Read, (kind, namespace), api.list_metadata(&params));
        Ok(list.await?.items.into_iter().map(|item| item.metadata).collect())
    }

    pub async fn list(&self, kind: &Kind, namespace: &str, labels: &str) -> Result<Vec<Object>> {
        self.list_by(kind, namespace, ListParams::default().labels(labels)).await
    }

    /// The objects that match a field selector.
    pub async fn list_by_fields(
        &self,
        kind: &Kind,
        namespace: &str,
        fields: &str,
    ) -> Result<Vec<Object>> {
        self.list_by(kind, namespace, ListParams::default().fields(fields)).await
    }

    pub async fn log_tail(
        &self,
        pod: &ObjectRef,
        container: &str,
        lines: usize,
        max_bytes: usize,
    ) -> Result<String> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace);
        let params = LogParams {
            container: Some(container.into()),
            tail_lines: Some(lines as i64),
            limit_bytes: Some(max_bytes as i64),
            ..Default::default()
        };
        self.send(pods.logs(&pod.name, &params)).await
    }

    async fn list_by(
        &self,
        kind: &Kind,
        namespace: &str,
        params: ListParams,
    ) -> Result<Vec<Object>> {
        let api = self.api::<Object>(kind, namespace).await?;
        let mut delay = Duration::from_millis(100);
        let list = loop {
            match self.send_queued(Verb::Read, (kind, namespace), api.list(&params)).await {
                Err(error) if error.is_throttled() && delay < REQUEST_TIMEOUT / 2 => {
                    tokio::time::sleep(delay).await
                }
                answer => break answer?,
            }
            delay *= 2;
        };
        Ok(list.items.into_iter().map(|object| with_kind(object, kind)).collect())
    }

    /// Server-side apply, taking over any field that another manager holds.
    pub async fn apply(&self, manager: &str, object: &(impl Serialize + Sync)) -> Result<Object> {
        self.apply_with(PatchParams::apply(manager).force(), &json!(object)).await
    }

    /// What `apply` would do, with nothing stored.
    pub async fn apply_dry_run(
        &self,
        manager: &str,
        object: &(impl Serialize + Sync),
    ) -> Result<Object> {
        self.apply_with(PatchParams::apply(manager).force().dry_run(), &json!(object)).await
    }

    async fn apply_with(&self, params: PatchParams, manifest: &Value) -> Result<Object> {
        let object = ObjectRef::from_manifest(manifest);
        let folded = crate::fold_string_data(manifest);
        let api = self.api_for(&object).await?;
        let apply = async {
            let mut request = kube::core::Request::new(api.resource_url())
                .patch(&object.name, &params, &Patch::Apply(()))
                .map_err(kube::Error::BuildRequest)?;
            // The API server reads this body as YAML, and kube would send plain JSON.
            let body = farside_manifest::to_flow_yaml(folded.as_ref().unwrap_or(manifest));
            *request.body_mut() = body.into_bytes();
            self.client.request(request).await
        };
        self.send_queued(Verb::Change, flow(&object), apply).await
    }

    pub async fn create(&self, object: &(impl Serialize + Sync)) -> Result<Object> {
        let object = Object::from_value(json!(object)).map_err(ClusterError::invalid)?;
        let name = object.object_ref();
        let api = self.api_for(&name).await?;
        let params = PostParams::default();
        self.send_queued(Verb::Create, flow(&name), api.create(&params, &object)).await
    }

    /// A JSON merge patch. Put a resourceVersion in it to make it conditional.
    pub async fn merge_patch(&self, object: &ObjectRef, patch: &Value) -> Result<Object> {
        self.patch(object, PatchParams::default(), Patch::Merge(patch)).await
    }

    /// What `merge_patch` would do, with nothing stored.
    pub async fn merge_patch_dry_run(&self, object: &ObjectRef, patch: &Value) -> Result<Object> {
        self.patch(object, PatchParams::default().dry_run(), Patch::Merge(patch)).await
    }

    async fn patch(
        &self,
        object: &ObjectRef,
        params: PatchParams,
        patch: Patch<&Value>,
    ) -> Result<Object> {
        let api = self.api_for(object).await?;
        self.send_queued(Verb::Change, flow(object), api.patch(&object.name, &params, &patch)).await
    }

    /// A JSON merge patch of the status subresource.
    pub async fn merge_patch_status(&self, object: &ObjectRef, patch: &Value) -> Result<()> {
        self.patch_status(object, PatchParams::default(), Patch::Merge(patch)).await.map(drop)
    }

    pub(crate) async fn patch_status(
        &self,
        object: &ObjectRef,
        params: PatchParams,
        patch: Patch<&Value>,
    ) -> Result<Object> {
        let api = self.api_for(object).await?;
        let write = api.patch_status(&object.name, &params, &patch);
        self.send_queued(Verb::Status, flow(object), write).await
    }

    /// A JSON patch, made as `manager`.
    pub async fn json_patch(
        &self,
        manager: &str,
        object: &ObjectRef,
        operations: Value,
    ) -> Result<Object> {
        let operations = serde_json::from_value(operations).map_err(ClusterError::invalid)?;
        let params = PatchParams { field_manager: Some(manager.into()), ..Default::default() };
        self.patch(object, params, Patch::Json(operations)).await
    }

    /// Deletes in the background. An object that is already gone is no error.
    pub async fn delete(&self, object: &ObjectRef) -> Result<()> {
        let params = DeleteParams::background();
        let delete = async {
            let api = self.api_for(object).await?;
            self.send_queued(Verb::Change, flow(object), api.delete(&object.name, &params)).await
        };
        match delete.await {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }
}

fn flow(object: &ObjectRef) -> (&Kind, &str) {
    (&object.kind, &object.namespace)
}

/// The items of a list do not say their kind.
pub(crate) fn with_kind(mut object: Object, kind: &Kind) -> Object {
    object.api_version = kind.api_version.to_string();
    object.kind = kind.name.to_string();
    object
}

/// Users' text goes into request paths, where it must stay one segment.
fn is_dns_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '.')
}
