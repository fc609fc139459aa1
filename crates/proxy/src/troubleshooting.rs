//! The role that reads everything at a site but Secrets.
//!
//! RBAC cannot say "all but", so the role lists the site's API groups, and is written when a
//! troubleshooter calls. That costs nothing while none does, and takes in a vendor's new CRDs.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::body::{Body, to_bytes};
use axum::http::{Method, Request, header};
use farside_api::Object;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::access::{Grant, Visitor};
use crate::{Proxy, impersonation};

pub(crate) const GROUP: &str = "farside:troubleshooters";
const RBAC: &str = "rbac.authorization.k8s.io";
const FRESH: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 4 << 20;

/// The core group less Secrets, and less the subresources that lead into a pod or a node.
const CORE: &str = "configmaps endpoints events limitranges namespaces nodes persistentvolumeclaims \
    persistentvolumes pods pods/log podtemplates replicationcontrollers resourcequotas serviceaccounts services";

/// When each site's role was last written, by the Site's uid.
#[derive(Default)]
pub(crate) struct Roles(Mutex<HashMap<String, Instant>>);

impl Proxy {
    pub(crate) async fn ensure_role(&self, site: &Object) -> Result<()> {
        if self.roles.0.lock().get(site.uid()).is_some_and(|written| written.elapsed() < FRESH) {
            return Ok(());
        }
        let listed = self.ask(site, Method::GET, "/apis".into(), Value::Null).await?;
        let groups = listed["groups"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|group| group["name"].as_str());
        // KubeVirt and its like serve consoles there, by GET.
        let groups: Vec<_> = groups
            .filter(|group| !group.is_empty() && !group.starts_with("subresources."))
            .collect();
        let reads = ["get", "list", "watch"];
        let rules = json!({"rules": [
            {"apiGroups": [""], "resources": CORE.split_whitespace().collect::<Vec<_>>(), "verbs": reads},
            {"apiGroups": groups, "resources": ["*"], "verbs": reads},
        ]});
        let binding = json!({
            "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": GROUP},
            "subjects": [{"apiGroup": RBAC, "kind": "Group", "name": GROUP}],
        });
        for (kind, body) in [("ClusterRole", rules), ("ClusterRoleBinding", binding)] {
            let manifest = farside_api::ObjectRef::new(
                farside_api::Kind::new(format!("{RBAC}/v1"), kind),
                "",
                GROUP,
            )
            .manifest(body);
            let path = format!(
                "/apis/{RBAC}/v1/{}s/{GROUP}?fieldManager=farside&force=true",
                kind.to_lowercase()
            );
            self.ask(site, Method::PATCH, path, manifest).await?;
        }
        let mut written = self.roles.0.lock();
        written.retain(|_, at| at.elapsed() < FRESH);
        written.insert(site.uid().into(), Instant::now());
        Ok(())
    }

    /// A request of the hub's own.
    async fn ask(&self, site: &Object, method: Method, path: String, body: Value) -> Result<Value> {
        let request = Request::builder()
            .method(method)
            .uri(&path)
            .header(header::CONTENT_TYPE, "application/apply-patch+yaml");
        let mut request =
            request.body(if body.is_null() { Body::empty() } else { body.to_string().into() })?;
        let grant = Grant { as_themselves: true, troubleshoots: false };
        impersonation::rewrite(request.headers_mut(), &Visitor::SiteCredential, grant)
            .map_err(anyhow::Error::msg)?;
        let response = self.send(site, request).await?;
        ensure!(
            response.status().is_success(),
            "cannot set up the troubleshooting role: {path} gave {}",
            response.status()
        );
        serde_json::from_slice(&to_bytes(response.into_body(), MAX_ANSWER_BYTES).await?)
            .context("the site's answer is not JSON")
    }
}
