//! The web pages. `guard` says who may ask, `routes` answers, and `views` reads what each page shows,
//! with the rights of whoever started it. The scripts in `assets` draw that, and only ever as text.

mod guard;
mod routes;
mod views;

use std::sync::Arc;

use anyhow::{Context, Result};
use farside_api::{ObjectRef, kinds};
use farside_cluster::{Cluster, ClusterError, Observer};
use farside_diagnose::Finding;
use futures::future::BoxFuture;
use tokio::net::TcpListener;

use crate::guard::Guard;

/// What `farside why` says of an object.
pub type Explain = Box<dyn Fn(ObjectRef) -> BoxFuture<'static, Result<Finding>> + Send + Sync>;

pub struct Console {
    hub: Arc<Cluster>,
    /// Empty for all of them.
    namespace: String,
    explain: Explain,
    /// Holds the watches between requests.
    _watches: Observer,
}

impl Console {
    /// Shows the first of `namespaces` that the user may read. It returns once it has read that.
    pub async fn sync(hub: Arc<Cluster>, namespaces: &[&str], explain: Explain) -> Result<Self> {
        for (at, namespace) in namespaces.iter().enumerate() {
            let watches = Observer::default();
            match watches.list(&hub, &kinds::SITE, namespace, "").await {
                Err(ClusterError::Refused { code: 403, .. }) if at + 1 < namespaces.len() => {
                    continue;
                }
                listed => drop(listed.context("cannot list sites")?),
            }
            for kind in [kinds::NF_DEPLOYMENT, kinds::REGISTRATION, kinds::ROLLOUT] {
                // A page that needs them says why it cannot have them.
                let _ = watches.list(&hub, &kind, namespace, "").await;
            }
            return Ok(Self { hub, namespace: (*namespace).into(), explain, _watches: watches });
        }
        anyhow::bail!("there is no namespace to show")
    }

    /// Serves until dropped. `announce` gets an address that lets one browser in, and then the next.
    pub async fn serve(
        self,
        listener: TcpListener,
        announce: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<()> {
        let guard = Guard::new(listener.local_addr()?.port(), Box::new(announce));
        Ok(axum::serve(listener, routes::all(self.into(), guard.into())).await?)
    }
}
