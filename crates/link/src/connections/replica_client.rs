//! A client of another replica of the hub.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::http::{HeaderValue, Request, Response};
use tokio_rustls::rustls::sign::CertifiedKey;

use super::NodeId;
use crate::tls::{self, Pin};
use crate::{HubAuthority, dial, http};

/// It marks a request that is for a node, and holds that one's [`NodeId`].
pub(super) const NODE_HEADER: &str = "farside-node";

pub(super) struct ReplicaClient {
    pub address: String,
    pin: Pin,
    key: Arc<CertifiedKey>,
}

impl ReplicaClient {
    pub fn new(address: &str, authority: &HubAuthority) -> Result<Arc<Self>> {
        let pin = Pin::Hub(HubAuthority::ca_hash(authority.certificate())?);
        Ok(Arc::new(Self { address: address.into(), pin, key: authority.replica_key()? }))
    }

    pub async fn send(&self, request: Request<Body>) -> Result<Response<Body>> {
        let exchange = async {
            let stream = dial(&self.address, None).await?;
            let key = Some(self.key.clone());
            http::send(tls::connect(stream, self.pin.clone(), key).await?, request).await
        };
        exchange.await.with_context(|| format!("the hub's replica at {}", self.address))
    }

    pub async fn forward(&self, id: &NodeId, mut request: Request<Body>) -> Result<Response<Body>> {
        let id = HeaderValue::try_from(serde_json::to_string(id)?)?;
        request.headers_mut().insert(NODE_HEADER, id);
        self.send(request).await
    }
}

#[cfg(test)]
impl ReplicaClient {
    pub fn example() -> Arc<Self> {
        let (key, certificate) = HubAuthority::generate().unwrap();
        Self::new("127.0.0.1:1", &HubAuthority::from_pem(&key, &certificate).unwrap()).unwrap()
    }
}
