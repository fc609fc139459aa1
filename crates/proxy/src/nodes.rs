//! A site's nodes themselves: what each last reported, and its backups and logs.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Extension, Path, Request, State};
use axum::http::HeaderMap;
use axum::response::Response;
use farside_api::site::SiteStatus;
use farside_api::{ObjectRef, is_label, kinds};
use farside_cluster::Observer;
use farside_link::Way;
use farside_link::http::Json;
use farside_link::protocol::{MAINTENANCE, Report};
use farside_link::tls::Caller;
use serde_json::json;

use crate::access::Visitor;
use crate::audit::Audit;
use crate::{Denial, Proxy};

impl Proxy {
    /// The caller's name, and each node's report and the way to it, if the caller has this right over the Site.
    async fn lines(
        &self,
        caller: &Caller,
        request: &HeaderMap,
        site: &ObjectRef,
        [verb, subresource]: [&str; 2],
    ) -> Result<(String, BTreeMap<String, (Option<Report>, Option<Way>)>), Denial> {
        let observer = Observer::default();
        let right = json!({"resource": "sites", "subresource": subresource, "verb": verb, "namespace": site.namespace, "name": site.name});
        let user = match self.identify(&observer, caller, request, None).await? {
            Visitor::Person(user)
                if is_label(&site.namespace) && self.may(&user, right).await? =>
            {
                user.username
            }
            other => {
                return Err(Denial::Forbidden(format!(
                    "{} may not {verb} sites/{subresource} for {site}",
                    other.name()
                )));
            }
        };
        let found = observer
            .get(self.clusters.hub(), site)
            .await?
            .ok_or_else(|| Denial::NotFound(format!("{site} does not exist")))?;
        let lines = self.switchboard.lines(&found);
        let mut heard = lines.read(&observer);
        let members = found
            .status::<SiteStatus>()
            .unwrap_or_default()
            .nodes
            .into_iter()
            .filter(|member| !member.removed);
        let node = |member: farside_api::site::Member| {
            let report = heard.remove(&member.key_id).and_then(|line| line.report);
            (member.name, (report, lines.way(&member.key_id)))
        };
        Ok((user, members.map(node).collect()))
    }
}

/// A node with no tunnel has no report.
pub(crate) async fn reports(
    State(proxy): State<Arc<Proxy>>,
    Extension(caller): Extension<Arc<Caller>>,
    Path((namespace, site)): Path<(String, String)>,
    request: HeaderMap,
) -> Result<Json<BTreeMap<String, Option<Report>>>, Denial> {
    let (_, lines) = proxy
        .lines(&caller, &request, &ObjectRef::new(kinds::SITE, &namespace, &site), ["get", ""])
        .await?;
    Ok(Json(lines.into_iter().map(|(node, (report, _))| (node, report)).collect()))
}

/// A snapshot holds every Secret of the site, so this has a right of its own.
pub(crate) async fn maintain(
    State(proxy): State<Arc<Proxy>>,
    Extension(caller): Extension<Arc<Caller>>,
    Path((namespace, site, node, what)): Path<(String, String, String, String)>,
    request: Request,
) -> Result<Response, Denial> {
    let (mut audit, site) =
        (Audit::of(caller.address, &request), ObjectRef::new(kinds::SITE, &namespace, &site));
    audit.site = format!("{namespace}/{}", site.name);
    let (parts, body) = request.into_parts();
    let (user, mut lines) =
        proxy.lines(&caller, &parts.headers, &site, ["create", "maintenance"]).await?;
    audit.user = user;
    let send = async {
        anyhow::ensure!(
            what.chars().all(|c| c.is_ascii_alphanumeric() || "/:".contains(c)),
            "a node has no {what:?}"
        );
        let way = lines.remove(&node).and_then(|(_, way)| way);
        way.ok_or_else(|| anyhow::anyhow!("{node} has no tunnel to the hub"))?
            .send(
                Request::builder()
                    .method(parts.method)
                    .uri(format!("{MAINTENANCE}/{what}"))
                    .body(body)?,
            )
            .await
    };
    let mut response = send.await.map_err(Denial::Unreachable)?;
    // A client would follow it, and take its credentials along.
    response.headers_mut().remove(axum::http::header::LOCATION);
    audit.status = Some(response.status());
    Ok(response)
}
