//! Requests to a site's nodes, through the hub's proxy.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use anyhow::{Result, bail};
use axum::body::Body;
use axum::http::Request;
use farside_api::site::{Role, SiteStatus};
use farside_api::{Object, ObjectRef};
use farside_cluster::Cluster;
use farside_link::protocol::Report;
use futures::StreamExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;

use crate::connection::Hub;

type NodeRequest = Request<kube::client::Body>;

pub(super) struct NodeClient {
    proxy: Arc<Cluster>,
    site: ObjectRef,
    pub control_nodes: Vec<String>,
}

impl NodeClient {
    pub async fn new(hub: &Hub, site: &Object) -> Result<Self> {
        let mut members = site.status::<SiteStatus>()?.nodes;
        members.retain(|member| member.role == Some(Role::Control) && !member.removed);
        let control_nodes = members.into_iter().map(|member| member.name).collect();
        Ok(Self { proxy: hub.proxy().await?, site: site.object_ref(), control_nodes })
    }

    pub async fn reports(&self) -> Result<BTreeMap<String, Option<Report>>> {
        farside_link::node_reports(&self.proxy, &self.site).await
    }

    pub async fn get(&self, node: &str, path: &str, to: &mut impl Write) -> Result<()> {
        self.send(node, Request::get(self.uri(node, path)).body(Vec::new().into())?, to).await
    }

    pub async fn put(&self, node: &str, path: &str, body: kube::client::Body) -> Result<()> {
        self.send(node, Request::put(self.uri(node, path)).body(body)?, &mut std::io::sink()).await
    }

    fn uri(&self, node: &str, path: &str) -> String {
        format!("/nodes/{}/{}/{node}/{path}", self.site.namespace, self.site.name)
    }

    async fn send(&self, node: &str, request: NodeRequest, to: &mut impl Write) -> Result<()> {
        let (parts, body) =
            self.proxy.bulk_client().send(request).await?.map(Body::new).into_parts();
        if !parts.status.is_success() {
            let body = axum::body::to_bytes(body, 1 << 16).await?;
            let status: Status = serde_json::from_slice(&body).unwrap_or_default();
            bail!("{node}: {}", status.message.as_deref().unwrap_or(parts.status.as_str()));
        }
        let mut chunks = body.into_data_stream();
        while let Some(chunk) = chunks.next().await {
            to.write_all(&chunk?)?;
        }
        Ok(())
    }
}
