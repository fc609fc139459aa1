//! One cluster, seen with one identity: requests for objects of any kind.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use farside_api::{Kind, Object, ObjectRef};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResource;
use kube::api::{ApiResource, DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, Client, Config};
use parking_lot::Mutex;
use serde_json::Value;

use crate::informer::{Informer, Scope};
use crate::lease::{LEASE, check_term};
use crate::reachability::Reachability;
use crate::turns::{Turns, Verb};
use crate::{ClusterError, root_cause};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const DEAD_LINK: Duration = Duration::from_secs(45);

pub struct Cluster {
    name: String,
    config: Config,
    client: Client,
    bulk_client: OnceLock<Option<Client>>,
    resources: Mutex<HashMap<String, Vec<APIResource>>>,
    informers: Mutex<HashMap<Scope, Weak<Informer>>>,
    turns: OnceLock<Turns>,
    pub(crate) reachability: Reachability,
    /// Set for a site, where one watch of a kind serves every namespace. It holds the kinds that
    /// the credential may not watch so widely.
    pub(crate) narrow_kinds: Mutex<Option<BTreeSet<Kind>>>,
}

impl Cluster {
    /// `name` is what messages call the cluster.
    pub fn connect(name: impl Into<String>, mut config: Config) -> Result<Arc<Self>, ClusterError> {
        if matches!(config.cluster_url.host(), Some("127.0.0.1" | "localhost" | "[::1]")) {
            config.proxy_url = None;
        }
        // A log that is followed, or a shell, may be silent for hours.
        config.read_timeout = None;
        config.connect_timeout = Some(Duration::from_secs(10));
        // Controllers retry by themselves, and say why while they do.
        config.default_retry = false;
        let client =
            Client::try_from(config.clone()).map_err(|e| ClusterError::Invalid(root_cause(&e)))?;
        Ok(Arc::new(Self {
            name: name.into(),
            config,
            client,
            bulk_client: OnceLock::new(),
            resources: Mutex::default(),
            informers: Mutex::default(),
            turns: OnceLock::new(),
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
        self.bulk_client
            .get_or_init(|| crate::bulk::client(&self.config, None))
            .as_ref()
            .unwrap_or(&self.client)
    }

    /// The same, for one run of a program that times no request itself. Its connections end when
    /// it is dropped, or when their link goes silent.
    pub fn passing_client(&self) -> Client {
        crate::bulk::client(&self.config, Some(DEAD_LINK)).unwrap_or_else(|| self.client.clone())
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// A kubeconfig with this identity, for a program such as kubectl.
    pub fn kubeconfig(&self) -> Value {
        crate::kubeconfig::from_config(&self.config)
    }

    /// From now on its requests take turns. This is for the client that all controllers share.
    pub fn take_turns(&self) {
        self.turns.get_or_init(Turns::default);
    }

    /// An API server answers a list's first page from its cache, and often the others from etcd, at
    /// twice the cost. So the controllers' own cluster is asked for a fleet's objects at once.
    pub(crate) fn page_size(&self) -> u32 {
        if self.turns.get().is_some() { 25_000 } else { 500 }
    }

    /// Like `send`, in its turn. A Lease waits for nothing, as all the rest depends on it.
    pub(crate) async fn ask<T>(
        &self,
        verb: Verb,
        (kind, namespace): (&Kind, &str),
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ClusterError> {
        let _turn = match self.turns.get().filter(|_| *kind != LEASE) {
            Some(turns) => Some(turns.take(verb, kind, namespace).await),
            None => None,
        };
        if verb != Verb::Read {
            check_term()?;
        }
        self.send(request).await
    }

    /// Runs a request with a deadline, and names this cluster if it fails.
    pub async fn send<T>(
        &self,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ClusterError> {
        match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
            Ok(result) => result.map_err(|error| ClusterError::of(&self.name, error)),
            Err(_) => Err(self.silent()),
        }
    }

    /// Like `send`, with no deadline, for a transfer whose length depends on the link.
    pub async fn send_slowly<T>(
        &self,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ClusterError> {
        request.await.map_err(|error| ClusterError::of(&self.name, error))
    }

    /// Fails unless the API server is ready to serve.
    pub async fn readiness(&self) -> Result<(), ClusterError> {
        let request = http::Request::get("/readyz").body(Vec::new()).unwrap_or_default();
        self.send(self.client.request_text(request)).await.map(drop)
    }

    pub(crate) fn silent(&self) -> ClusterError {
        ClusterError::Unreachable { cluster: self.name.clone(), cause: "no answer".into() }
    }

    async fn resource(&self, kind: &Kind) -> Result<APIResource, ClusterError> {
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

    pub async fn is_namespaced(&self, kind: &Kind) -> Result<bool, ClusterError> {
        Ok(self.resource(kind).await?.namespaced)
    }

    /// An empty namespace means all of them.
    pub(crate) async fn api(
        &self,
        kind: &Kind,
        namespace: &str,
    ) -> Result<Api<Object>, ClusterError> {
        self.api_of(kind, namespace).await
    }

    pub(crate) async fn api_of<T>(
        &self,
        kind: &Kind,
        namespace: &str,
    ) -> Result<Api<T>, ClusterError>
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

    pub(crate) async fn api_for(&self, object: &ObjectRef) -> Result<Api<Object>, ClusterError> {
        self.api(&object.kind, &object.namespace).await
    }

    pub async fn get(&self, object: &ObjectRef) -> Result<Option<Object>, ClusterError> {
        let fetch = async {
            let api = self.api_for(object).await?;
            self.ask(Verb::Read, lane(object), api.get(&object.name)).await
        };
        match fetch.await {
            Err(error) if error.is_not_found() => Ok(None),
            result => result.map(Some),
        }
    }

    pub async fn list(
        &self,
        kind: &Kind,
        namespace: &str,
        labels: &str,
    ) -> Result<Vec<Object>, ClusterError> {
        self.list_by(kind, namespace, ListParams::default().labels(labels)).await
    }

    /// The objects that match a field selector.
    pub async fn list_where(
        &self,
        kind: &Kind,
        namespace: &str,
        fields: &str,
    ) -> Result<Vec<Object>, ClusterError> {
        self.list_by(kind, namespace, ListParams::default().fields(fields)).await
    }

    pub async fn log_tail(
        &self,
        pod: &ObjectRef,
        container: &str,
        lines: usize,
        most_bytes: usize,
    ) -> Result<String, ClusterError> {
        let pods =
            Api::<k8s_openapi::api::core::v1::Pod>::namespaced(self.client.clone(), &pod.namespace);
        let (container, tail_lines) = (Some(container.into()), Some(lines as i64));
        let params = kube::api::LogParams {
            container,
            tail_lines,
            limit_bytes: Some(most_bytes as i64),
            ..Default::default()
        };
        self.send(pods.logs(&pod.name, &params)).await
    }

    async fn list_by(
        &self,
        kind: &Kind,
        namespace: &str,
        params: ListParams,
    ) -> Result<Vec<Object>, ClusterError> {
        let (api, mut pause) = (self.api(kind, namespace).await?, Duration::from_millis(100));
        let list = loop {
            match self.ask(Verb::Read, (kind, namespace), api.list(&params)).await {
                Err(error) if error.is_busy() && pause < REQUEST_TIMEOUT / 2 => {
                    tokio::time::sleep(pause).await
                }
                answer => break answer?,
            }
            pause *= 2;
        };
        Ok(list.items.into_iter().map(|object| with_kind(object, kind)).collect())
    }

    /// Server-side apply, taking over any field that another manager holds.
    pub async fn apply(&self, manager: &str, manifest: &Value) -> Result<Object, ClusterError> {
        self.apply_with(PatchParams::apply(manager).force(), manifest).await
    }

    /// What `apply` would do, with nothing stored.
    pub async fn rehearse(&self, manager: &str, manifest: &Value) -> Result<Object, ClusterError> {
        self.apply_with(PatchParams::apply(manager).force().dry_run(), manifest).await
    }

    async fn apply_with(
        &self,
        params: PatchParams,
        manifest: &Value,
    ) -> Result<Object, ClusterError> {
        let object = ObjectRef::of_manifest(manifest);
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
        self.ask(Verb::Change, lane(&object), apply).await
    }

    pub async fn create(&self, object: &Object) -> Result<Object, ClusterError> {
        let name = object.reference();
        let api = self.api_for(&name).await?;
        self.ask(Verb::Create, lane(&name), api.create(&PostParams::default(), object)).await
    }

    /// A JSON merge patch. Put a resourceVersion in it to make it conditional.
    pub async fn merge(&self, object: &ObjectRef, patch: &Value) -> Result<Object, ClusterError> {
        self.merge_with(PatchParams::default(), object, patch).await
    }

    /// What `merge` would do, with nothing stored.
    pub async fn rehearse_merge(
        &self,
        object: &ObjectRef,
        patch: &Value,
    ) -> Result<Object, ClusterError> {
        self.merge_with(PatchParams::default().dry_run(), object, patch).await
    }

    async fn merge_with(
        &self,
        params: PatchParams,
        object: &ObjectRef,
        patch: &Value,
    ) -> Result<Object, ClusterError> {
        let (api, patch) = (self.api_for(object).await?, Patch::Merge(patch));
        self.ask(Verb::Change, lane(object), api.patch(&object.name, &params, &patch)).await
    }

    /// The same, of the status subresource.
    pub async fn merge_status(
        &self,
        object: &ObjectRef,
        patch: &Value,
    ) -> Result<(), ClusterError> {
        let (api, patch) = (self.api_for(object).await?, Patch::Merge(patch));
        self.ask(
            Verb::Status,
            lane(object),
            api.patch_status(&object.name, &PatchParams::default(), &patch),
        )
        .await
        .map(drop)
    }

    /// A JSON patch, made as `manager`.
    pub async fn patch(
        &self,
        manager: &str,
        object: &ObjectRef,
        operations: Value,
    ) -> Result<Object, ClusterError> {
        let operations =
            serde_json::from_value(operations).map_err(|e| ClusterError::Invalid(e.to_string()))?;
        let params = PatchParams { field_manager: Some(manager.into()), ..Default::default() };
        let api = self.api_for(object).await?;
        let patch = Patch::<()>::Json(operations);
        self.ask(Verb::Change, lane(object), api.patch(&object.name, &params, &patch)).await
    }

    /// Deletes in the background. An object that is already gone is no error.
    pub async fn delete(&self, object: &ObjectRef) -> Result<(), ClusterError> {
        let params = DeleteParams::background();
        let delete = async {
            let api = self.api_for(object).await?;
            self.ask(Verb::Change, lane(object), api.delete(&object.name, &params)).await
        };
        match delete.await {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }

    /// The shared watch that covers `scope`. It runs for as long as anyone holds it.
    pub(crate) fn informer(self: &Arc<Self>, scope: Scope) -> Arc<Informer> {
        let mut informers = self.informers.lock();
        let everywhere = Scope { namespace: String::new(), ..scope.clone() };
        let is_narrow =
            self.narrow_kinds.lock().as_ref().is_some_and(|kinds| kinds.contains(&scope.kind));
        let running = |scope| informers.get(scope)?.upgrade();
        if let Some(running) =
            running(&everywhere).filter(|_| !is_narrow).or_else(|| running(&scope))
        {
            return running;
        }
        informers.retain(|_, informer| informer.strong_count() > 0);
        let informer = Informer::start(self.clone(), scope.clone());
        informers.insert(scope, Arc::downgrade(&informer));
        informer
    }
}

pub(crate) fn lane(object: &ObjectRef) -> (&Kind, &str) {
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
