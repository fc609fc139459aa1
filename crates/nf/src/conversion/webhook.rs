//! The conversion webhook, and keeping the CRD pointed at it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::routing::post;
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::{MANAGED_BY, ObjectRef, RawObject, nephio_crds};
use farside_cluster::{
    Backoff, Cluster, ClusterError, Observer, ensure_crds, is_current_crd, update_crd,
};
use farside_link::HubAuthority;
use farside_link::http::Json;
use farside_link::tls::Server;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::adoption::{definition, is_settled, migrate};
use super::{Version, serve};

/// A review holds a whole list.
const MAX_REVIEW_BYTES: usize = 256 << 20;
const IDLE: Duration = Duration::from_secs(120);

/// How the API server reaches the webhook.
pub enum WebhookAddress {
    /// A host and a port.
    Address(String),
    /// A Service of Farside's own namespace.
    Service(String),
}

pub struct Webhook {
    cluster: Arc<Cluster>,
    server: Server,
    crd: Value,
}

impl Webhook {
    /// The certificate is made anew at each start, under a CA that is kept.
    pub async fn new(cluster: Arc<Cluster>, reach: &WebhookAddress) -> Result<Self> {
        let authority = HubAuthority::load_or_create(&cluster, "farside-webhook-ca").await?;
        let mut crd = definition();
        let client = &mut crd["spec"]["conversion"]["webhook"]["clientConfig"];
        client["caBundle"] = BASE64_STANDARD.encode(authority.certificate()).into();
        let host = match reach {
            WebhookAddress::Address(address) => {
                (client["url"], client["service"]) =
                    (format!("https://{address}/convert").into(), Value::Null);
                let (host, _) =
                    address.rsplit_once(':').context("the webhook's address has no port")?;
                host.trim_matches(['[', ']']).to_owned()
            }
            WebhookAddress::Service(name) => {
                (client["url"], client["service"]["name"]) = (Value::Null, name.as_str().into());
                format!("{name}.{}.svc", farside_cluster::SYSTEM_NAMESPACE)
            }
        };
        Ok(Self { cluster, server: Server::for_host(&authority, &host)?, crd })
    }

    /// Installs Nephio's CRDs, pointed at this webhook.
    pub async fn install(&self) -> Result<()> {
        let mut crds = nephio_crds();
        crds[0] = self.crd.clone();
        Ok(ensure_crds(&self.cluster, crds).await?)
    }

    /// Serves until dropped. Any replica may.
    pub async fn serve(&self, listener: TcpListener) {
        let convert = async |body: Bytes| match serde_json::from_slice(&body) {
            Ok(asked) => Ok(Json(review(asked))),
            Err(error) => {
                Err((StatusCode::BAD_REQUEST, format!("it is no ConversionReview: {error}")))
            }
        };
        let routes = axum::Router::new().route("/convert", post(convert));
        let routes = routes.layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES));
        self.server.clone().serve(listener, routes, IDLE).await;
    }

    /// Keeps the CRD up to date, until dropped.
    pub async fn run(&self) {
        let observer = Observer::default();
        let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(60));
        loop {
            match self.update_crd(&observer).await {
                Ok(()) => observer.changed().await,
                Err(error) => {
                    tracing::warn!(%error, "cannot bring the NFDeployment CRD up to date; retrying");
                    tokio::time::sleep(backoff.next_delay()).await;
                }
            }
        }
    }

    /// A CRD that was deleted, or that is someone else's, is left alone.
    async fn update_crd(&self, observer: &Observer) -> Result<(), ClusterError> {
        let found = observer.get(&self.cluster, &ObjectRef::from_manifest(&self.crd)).await?;
        let found = found.filter(|found| found.label(MANAGED_BY) == Some("farside"));
        match found.filter(|found| !found.is_deleting()) {
            Some(found) if !is_current_crd(&found, &self.crd) => {
                update_crd(&self.cluster, self.crd.clone()).await
            }
            Some(found) if !is_settled(&found) => migrate(&self.cluster, &found).await,
            _ => Ok(()),
        }
    }
}

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
struct Request {
    uid: String,
    #[serde(rename = "desiredAPIVersion")]
    version: String,
    objects: Vec<RawObject>,
}

fn review(Review { request }: Review) -> Value {
    let converted = Version::from_api_version(&request.version).and_then(|to| {
        let one = |object: RawObject| {
            serve(&object, to)
                .map_err(|error| error.context(ObjectRef::from_manifest(&object.value)))
        };
        request.objects.into_iter().map(one).collect::<Result<Vec<_>, _>>()
    });
    let mut response = match converted {
        Ok(objects) => json!({"result": {"status": "Success"}, "convertedObjects": objects}),
        Err(error) => json!({"result": {"status": "Failure", "message": error.message()}}),
    };
    response["uid"] = request.uid.into();
    json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview", "response": response})
}
