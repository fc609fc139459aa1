//! Finding the hub, as kubectl would.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use farside_api::site::SiteSecret;
use farside_api::{GoDuration, Object, ObjectRef, READY, kinds};
use farside_cluster::lease::{HubState, hub_state};
use farside_cluster::{Cluster, Clusters, Observer, root_cause};
use farside_link::HubInfo;
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};

/// How long a running hub may take to look at something.
pub const PATIENCE: GoDuration = GoDuration(std::time::Duration::from_secs(120));

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster options")]
pub struct Connection {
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
}

impl Hub {
    /// Only a running hub acts on a change, or keeps a status true.
    pub async fn absence(&self) -> Result<Option<HubState>> {
        let state = hub_state(&self.cluster, jiff::Timestamp::now()).await?;
        Ok(Some(state).filter(|state| state.is_absent()))
    }

    pub async fn until(
        &self,
        name: &ObjectRef,
        timeout: GoDuration,
        mut holds: impl FnMut(&Object) -> bool,
    ) -> Result<Arc<Object>> {
        let (observer, mut last) = (Observer::default(), None);
        let watch = async {
            loop {
                // A watch that breaks starts again, and the operation goes on meanwhile.
                match observer.get(&self.cluster, name).await {
                    Ok(Some(found)) if holds(&found) => return Ok(found),
                    Ok(Some(found)) => {
                        last = found.conditions().get(READY).map(|ready| ready.message.clone())
                    }
                    Ok(None) => {
                        ensure!(self.cluster.get(name).await?.is_some(), "{name} has been deleted")
                    }
                    Err(error) => last = Some(error.to_string()),
                }
                observer.changed().await;
            }
        };
        match tokio::time::timeout(timeout.0, watch).await {
            Ok(outcome) => outcome,
            Err(_) => bail!(
                "after {timeout}, {name} still says: {}",
                last.as_deref().unwrap_or("nothing; is `farside hub` running?")
            ),
        }
    }

    /// Reaches each Site of a namespace through the proxy, as the caller. Any other cluster is
    /// reached by its Secret, if the caller may read that.
    pub async fn own_clusters(&self, namespace: &str) -> Clusters {
        let ways = async {
            let (info, mut ways) = (HubInfo::read(&self.cluster).await?, HashMap::new());
            for site in self.cluster.list(&kinds::SITE, namespace, "").await? {
                let site = site.reference();
                ways.insert(
                    SiteSecret::Kubeconfig.of(&site),
                    info.config(&self.cluster, Some(&site))?,
                );
            }
            anyhow::Ok(ways)
        };
        Clusters::for_person(self.cluster.clone(), ways.await.unwrap_or_default())
    }
}

impl Connection {
    pub async fn open(&self) -> Result<Hub> {
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let config =
            match self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from) {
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
                other => root_cause(&other),
            };
            anyhow!(
                "cannot use {}: {cause}; name the hub with --kubeconfig and --context",
                file.display()
            )
        })?;
        let namespace = self.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        Ok(Hub { cluster: Cluster::connect("the hub", config)?, namespace })
    }
}
