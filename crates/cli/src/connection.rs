//! Finding the hub, as kubectl would.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use farside_api::site::SiteSecret;
use farside_api::{GoDuration, Kind, Object, ObjectRef, kinds};
use farside_cluster::lease::{HubState, hub_state};
use farside_cluster::{Cluster, Clusters, Observer, innermost_error};
use farside_link::HubInfo;
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use serde_json::{Value, json};

use crate::output::{prefixed, shell_quote};

/// How long a running hub may take to observe a change.
pub const RECONCILE_TIMEOUT: GoDuration = GoDuration(std::time::Duration::from_secs(120));

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster options")]
pub struct ClusterArgs {
    /// The hub's kubeconfig [default: $KUBECONFIG, then ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context in the kubeconfig
    #[arg(long, global = true)]
    context: Option<String>,
    /// The namespace [default: the context's]
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
}

pub struct Hub {
    pub cluster: Arc<Cluster>,
    pub namespace: String,
    /// The cluster options that the user gave, as a shell takes them.
    pub flags: String,
}

impl Hub {
    pub fn object_ref(&self, kind: Kind, name: &str) -> ObjectRef {
        ObjectRef::new(kind, &self.namespace, name)
    }

    /// A `farside` command that reaches this hub and namespace as printed.
    pub fn command(&self, arguments: impl std::fmt::Display) -> String {
        format!("`farside {arguments}{}`", self.flags)
    }

    /// The namespace to list, which is empty for all.
    pub fn scope(&self, all_namespaces: bool) -> &str {
        if all_namespaces { "" } else { &self.namespace }
    }

    pub async fn get(&self, kind: Kind, name: &str) -> Result<Option<Object>> {
        Ok(self.cluster.get(&self.object_ref(kind, name)).await?)
    }

    pub async fn list(&self, kind: Kind) -> Result<Vec<Object>> {
        Ok(self.cluster.list(&kind, &self.namespace, "").await?)
    }

    /// An object that the user has named.
    pub async fn get_existing(&self, name: &ObjectRef) -> Result<Object> {
        let found = self.cluster.get(name).await?;
        found.with_context(|| format!("{name} does not exist; check the name, and -n"))
    }

    /// Nulls in `body` are left out.
    pub async fn create(&self, name: &ObjectRef, mut body: Value) -> Result<Object> {
        farside_cluster::drop_nulls(&mut body);
        Ok(self.cluster.create(&name.manifest(body)).await?)
    }

    pub async fn patch_spec(&self, name: &ObjectRef, spec: Value) -> Result<Object> {
        Ok(self.cluster.merge_patch(name, &json!({"spec": spec})).await?)
    }

    pub async fn state(&self) -> Result<HubState> {
        Ok(hub_state(&self.cluster, jiff::Timestamp::now()).await?)
    }

    /// Only a running hub acts on a change, or keeps a status true.
    pub async fn is_running(&self) -> Result<bool> {
        Ok(!self.state().await?.is_absent())
    }

    pub async fn proxy(&self) -> Result<Arc<Cluster>> {
        HubInfo::read(&self.cluster).await?.proxy(&self.cluster)
    }

    /// The object, once the hub has observed this generation of it.
    pub async fn wait_until_observed(&self, object: &Object) -> Result<Arc<Object>> {
        let is_observed = |found: &Object| found.observed_generation() >= Some(object.generation());
        self.wait_for(&object.object_ref(), RECONCILE_TIMEOUT, is_observed).await
    }

    pub async fn wait_for(
        &self,
        name: &ObjectRef,
        timeout: GoDuration,
        mut condition: impl FnMut(&Object) -> bool,
    ) -> Result<Arc<Object>> {
        let observer = Observer::default();
        let mut last = None;
        let watch = async {
            loop {
                // A watch that breaks starts again, and the operation goes on meanwhile.
                match observer.get(&self.cluster, name).await {
                    Ok(Some(found)) if condition(&found) => return Ok(found),
                    Ok(Some(found)) => last = found.ready_condition().map(|ready| ready.message),
                    Ok(None) => {
                        ensure!(self.cluster.get(name).await?.is_some(), "{name} has been deleted")
                    }
                    Err(error) => last = Some(error.to_string()),
                }
                observer.changed().await;
            }
        };
        let outcome = tokio::time::timeout(timeout.0, watch).await;
        let last = last.as_deref().unwrap_or("nothing; is `farside hub` running?");
        outcome.map_err(|_| anyhow!("after {timeout}, {name} still says: {last}"))?
    }

    /// Reaches each Site of a namespace through the proxy, as the caller. Any other cluster is
    /// reached by its Secret, if the caller may read that.
    pub async fn clusters_as_caller(&self, namespace: &str) -> Clusters {
        let configs = async {
            let info = HubInfo::read(&self.cluster).await?;
            let mut configs = HashMap::new();
            for site in self.cluster.list(&kinds::SITE, namespace, "").await? {
                let site = site.object_ref();
                let config = info.config(&self.cluster, Some(&site))?;
                configs.insert(SiteSecret::Kubeconfig.object_ref(&site), config);
            }
            anyhow::Ok(configs)
        };
        Clusters::for_user(self.cluster.clone(), configs.await.unwrap_or_default())
    }
}

impl ClusterArgs {
    pub async fn open(&self) -> Result<Hub> {
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let read = self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        let config = match read {
            Ok(kubeconfig) => Config::from_custom_kubeconfig(kubeconfig, &options).await,
            Err(error) if self.kubeconfig.is_none() => Config::incluster().map_err(|_| error),
            Err(error) => Err(error),
        };
        let config = config.map_err(|error| {
            let given = self
                .kubeconfig
                .clone()
                .or_else(|| std::env::var_os("KUBECONFIG").map(PathBuf::from));
            let file = given.unwrap_or_else(|| "~/.kube/config".into());
            let cause = match error {
                // The parser's own message quotes the file, which holds credentials.
                KubeconfigError::Parse(_) => "it is not a well-formed kubeconfig".into(),
                other => innermost_error(&other),
            };
            let file = file.display();
            anyhow!("cannot use {file}: {cause}; name the hub with --kubeconfig and --context")
        })?;
        let namespace = self.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        let kubeconfig = self.kubeconfig.as_ref().map(shell_quote);
        let flags = prefixed(" --kubeconfig ", &kubeconfig)
            + &prefixed(" --context ", &self.context.as_deref().map(shell_quote))
            + &prefixed(" -n ", &self.namespace);
        Ok(Hub { cluster: Cluster::connect("the hub", config)?, namespace, flags })
    }
}

type ListResult = Result<Vec<Object>, farside_cluster::ClusterError>;

/// No objects, where their CRD is not installed.
pub async fn list_if_installed(hub: &Cluster, kind: &Kind, namespace: &str) -> ListResult {
    let listed = hub.list(kind, namespace, "").await;
    listed.or_else(|error| if error.is_not_found() { Ok(Vec::new()) } else { Err(error) })
}
