//! A site's nodes themselves: what each last reported, and its backups and logs.

use std::collections::BTreeMap;

use axum::extract::{Path, Request};
use axum::response::Response;
use farside_api::site::{Member, SiteStatus};
use farside_api::{ObjectRef, is_dns_label, kinds};
use farside_cluster::Observer;
use farside_link::NodeRoute;
use farside_link::http::Json;
use farside_link::protocol::{MAINTENANCE, Report};

use crate::access::{Principal, site_right};
use crate::audit::AuditEntry;
use crate::{Call, ProxyError, Result};

struct NodeConnection {
    report: Option<Report>,
    tunnel: Option<NodeRoute>,
}

impl Call {
    /// The caller's name, and the site's nodes by name, if the caller has this right over the Site.
    async fn authorized_nodes(
        &self,
        site: &ObjectRef,
        [verb, subresource]: [&str; 2],
    ) -> Result<(String, BTreeMap<String, NodeConnection>)> {
        let Self { proxy, caller, headers } = self;
        let observer = Observer::default();
        let right = site_right(site, verb, subresource);
        let user = match proxy.authenticate(&observer, caller, headers, None).await? {
            Principal::User(user)
                if is_dns_label(&site.namespace) && proxy.is_allowed(&user, right).await? =>
            {
                user.username
            }
            other => {
                let message =
                    format!("{} may not {verb} sites/{subresource} for {site}", other.name());
                return Err(ProxyError::Forbidden(message));
            }
        };
        let found = observer.get(proxy.clusters.hub(), site).await?;
        let found = found.ok_or_else(|| ProxyError::NotFound(format!("{site} does not exist")))?;
        let connections = proxy.connections.site(&found);
        let mut by_key = connections.read(&observer);
        let status: SiteStatus = found.status().unwrap_or_default();
        let members = status.nodes.into_iter().filter(|member| !member.removed);
        let node = |Member { name, key_id, .. }| {
            let report = by_key.remove(&key_id).and_then(|connection| connection.report);
            (name, NodeConnection { report, tunnel: connections.route(&key_id) })
        };
        Ok((user, members.map(node).collect()))
    }
}

/// A node with no tunnel has no report.
pub(crate) async fn reports(
    call: Call,
    Path((namespace, site)): Path<(String, String)>,
) -> Result<Json<BTreeMap<String, Option<Report>>>> {
    let site = ObjectRef::new(kinds::SITE, &namespace, &site);
    let (_, nodes) = call.authorized_nodes(&site, ["get", ""]).await?;
    Ok(Json(nodes.into_iter().map(|(name, node)| (name, node.report)).collect()))
}

/// A snapshot holds every Secret of the site, so this has a right of its own.
pub(crate) async fn forward_maintenance(
    call: Call,
    Path((namespace, site, node, path)): Path<(String, String, String, String)>,
    request: Request,
) -> Result<Response> {
    let mut audit = AuditEntry::new(call.caller.address, &request);
    let site = ObjectRef::new(kinds::SITE, &namespace, &site);
    audit.site = format!("{namespace}/{}", site.name);
    let (parts, body) = request.into_parts();
    let (user, mut nodes) = call.authorized_nodes(&site, ["create", "maintenance"]).await?;
    audit.user = user;
    let send = async {
        anyhow::ensure!(
            path.chars().all(|c| c.is_ascii_alphanumeric() || "/:".contains(c)),
            "a node has no {path:?}"
        );
        let tunnel = nodes.remove(&node).and_then(|node| node.tunnel);
        let tunnel = tunnel.ok_or_else(|| anyhow::anyhow!("{node} has no tunnel to the hub"))?;
        let request = Request::builder().method(parts.method).uri(format!("{MAINTENANCE}/{path}"));
        tunnel.send(request.body(body)?).await
    };
    let mut response = send.await.map_err(ProxyError::Unreachable)?;
    // A client would follow it, and take its credentials along.
    response.headers_mut().remove(axum::http::header::LOCATION);
    audit.status = Some(response.status());
    Ok(response)
}
