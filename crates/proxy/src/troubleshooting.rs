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
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, RoleRef, Subject};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroupList, ObjectMeta};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::access::{Grant, Principal};
use crate::{Proxy, impersonation};

const GROUP: &str = impersonation::TROUBLESHOOTERS;
const RBAC: &str = "rbac.authorization.k8s.io";
const ROLE_TTL: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 4 << 20;

/// The core group less Secrets, and less the subresources that lead into a pod or a node.
const CORE_RESOURCES: &str = "configmaps endpoints events limitranges namespaces nodes persistentvolumeclaims \
    persistentvolumes pods pods/log podtemplates replicationcontrollers resourcequotas serviceaccounts services";

/// When each site's role was last written, by the Site's uid.
#[derive(Default)]
pub(crate) struct RoleCache(Mutex<HashMap<String, Instant>>);

impl Proxy {
    pub(crate) async fn ensure_troubleshooting_role(&self, site: &Object) -> Result<()> {
        let written_at = self.role_cache.0.lock().get(site.uid()).copied();
        if written_at.is_some_and(|at| at.elapsed() < ROLE_TTL) {
            return Ok(());
        }
        let listed = self.request_as_hub(site, Method::GET, "/apis".into(), Value::Null).await?;
        let groups = APIGroupList::deserialize(listed).unwrap_or_default().groups;
        let groups = groups.into_iter().map(|group| group.name);
        // KubeVirt and its like serve consoles there, by GET.
        let groups =
            groups.filter(|group| !group.is_empty() && !group.starts_with("subresources."));
        let reads = |groups: Vec<String>, resources: &str| PolicyRule {
            api_groups: Some(groups),
            resources: Some(resources.split_whitespace().map(String::from).collect()),
            verbs: ["get", "list", "watch"].map(String::from).into(),
            ..Default::default()
        };
        let rules =
            Some(vec![reads(vec!["".into()], CORE_RESOURCES), reads(groups.collect(), "*")]);
        let metadata = ObjectMeta { name: Some(GROUP.into()), ..Default::default() };
        let role = ClusterRole { metadata: metadata.clone(), rules, aggregation_rule: None };
        let role_ref =
            RoleRef { api_group: RBAC.into(), kind: "ClusterRole".into(), name: GROUP.into() };
        let subject = Subject {
            api_group: Some(RBAC.into()),
            kind: "Group".into(),
            name: GROUP.into(),
            namespace: None,
        };
        let binding = ClusterRoleBinding { metadata, role_ref, subjects: Some(vec![subject]) };
        for (plural, manifest) in
            [("clusterroles", json!(role)), ("clusterrolebindings", json!(binding))]
        {
            let path = format!("/apis/{RBAC}/v1/{plural}/{GROUP}?fieldManager=farside&force=true");
            self.request_as_hub(site, Method::PATCH, path, manifest).await?;
        }
        let mut written = self.role_cache.0.lock();
        written.retain(|_, at| at.elapsed() < ROLE_TTL);
        written.insert(site.uid().into(), Instant::now());
        Ok(())
    }

    async fn request_as_hub(
        &self,
        site: &Object,
        method: Method,
        path: String,
        body: Value,
    ) -> Result<Value> {
        let request = Request::builder().method(method).uri(&path);
        let request = request.header(header::CONTENT_TYPE, "application/apply-patch+yaml");
        let mut request =
            request.body(if body.is_null() { Body::empty() } else { body.to_string().into() })?;
        let grant = Grant { as_self: true, troubleshoots: false };
        impersonation::set_headers(request.headers_mut(), &Principal::SiteCredential, grant)?;
        let response = self.send(site, request).await?;
        let code = response.status();
        ensure!(code.is_success(), "cannot set up the troubleshooting role: {path} gave {code}");
        serde_json::from_slice(&to_bytes(response.into_body(), MAX_ANSWER_BYTES).await?)
            .context("the site's answer is not JSON")
    }
}
