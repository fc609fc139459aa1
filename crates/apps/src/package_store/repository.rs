//! Each package's charts, as a Helm repository of its own. It never changes, so no index is stale.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::routing::get;
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::{Object, ObjectRef, kinds, sha256_hex};
use farside_cluster::{Observer, data_value};
use serde_json::json;

use super::{PackageStore, StoredPackage};
use crate::package::Package;
use crate::{MANAGER, names, secret};

const USER: &str = "charts";

impl PackageStore {
    /// To be served at the proxy's address.
    pub fn routes(self: &Arc<Self>) -> Router {
        Router::new()
            .route("/charts/{namespace}/{package}/{file}", get(serve))
            .with_state(self.clone())
    }

    /// Applies the package's HelmRepository, and the Secret with its credentials.
    pub(super) async fn publish(&self, observer: &Observer, package: &Object) -> Result<()> {
        let [repository, login] = names::repository(&package.object_ref());
        observer.get(self.hub(), &login).await?;
        let existing = self.hub().get(&login).await?;
        let stored_password =
            existing.as_ref().and_then(|existing| data_value(existing, "password"));
        let password = stored_password.unwrap_or_else(|| farside_link::random_hex(24).into());
        let data = [
            ("username", USER.as_bytes()),
            ("password", &password),
            ("ca.crt", self.info.authority.as_bytes()),
        ];
        let secret = secret::new(&login, None, Some(package), data);
        let address = &self.info.proxy_address;
        let url = format!("https://{address}/charts/{}/{}", package.namespace(), package.name());
        let spec = json!({"url": url, "interval": "24h", "secretRef": {"name": login.name}, "certSecretRef": {"name": login.name}});
        let cached = observer.get(self.hub(), &repository).await?;
        let metadata = json!({"ownerReferences": [package.owner_reference()]});
        let repository = repository.manifest(json!({"metadata": metadata, "spec": spec}));
        for (manifest, existing) in
            [(json!(secret), existing.as_ref()), (repository, cached.as_deref())]
        {
            if existing.is_none_or(|existing| !existing.includes(&manifest)) {
                self.hub().apply(MANAGER, &manifest).await?;
            }
        }
        Ok(())
    }

    /// The package, if the request has its password.
    async fn authorize(
        &self,
        name: &ObjectRef,
        headers: &HeaderMap,
    ) -> Result<Option<Arc<Package>>> {
        let credentials = headers.get(header::AUTHORIZATION).and_then(|value| {
            BASE64_STANDARD.decode(value.as_bytes().strip_prefix(b"Basic ")?).ok()
        });
        // Looking at the package first keeps an unauthenticated client from starting watches of other namespaces.
        let observer = Observer::default();
        let [_, login] = names::repository(name);
        let package = observer.get(self.hub(), name).await?;
        let Some(credentials) = package.and(credentials) else { return Ok(None) };
        // Hashes are compared, so that the time it takes tells nothing.
        let matches = |secret: &Object| {
            data_value(secret, "password").is_some_and(|password| {
                sha256_hex(&[USER.as_bytes(), b":", &password].concat()) == sha256_hex(&credentials)
            })
        };
        // A watch may not show a new password yet.
        if !observer.get(self.hub(), &login).await?.is_some_and(|secret| matches(&secret))
            && !self.hub().get(&login).await?.is_some_and(|secret| matches(&secret))
        {
            return Ok(None);
        }
        let StoredPackage { object, digest, .. } =
            self.find(&observer, &name.namespace, &name.name).await?;
        self.open(&object, &digest).await.map(Some)
    }
}

async fn serve(
    State(store): State<Arc<PackageStore>>,
    Path((namespace, package, file)): Path<(String, String, String)>,
    headers: HeaderMap,
) -> Result<Vec<u8>, StatusCode> {
    if !farside_api::is_dns_label(&namespace) {
        return Err(StatusCode::UNAUTHORIZED);
    }
    let name = ObjectRef::new(kinds::APP_PACKAGE, &namespace, &package);
    let package =
        store.authorize(&name, &headers).await.or(Err(StatusCode::SERVICE_UNAVAILABLE))?;
    let package = package.ok_or(StatusCode::UNAUTHORIZED)?;
    if file != "index.yaml" {
        let chart = package.charts().find(|chart| chart.file_name() == file);
        return chart.map(|chart| chart.archive.clone()).ok_or(StatusCode::NOT_FOUND);
    }
    let mut entries = BTreeMap::<_, Vec<_>>::new();
    for chart in package.charts() {
        let entry = json!({"name": chart.name, "version": chart.version, "urls": [chart.file_name()], "digest": sha256_hex(&chart.archive)});
        entries.entry(&chart.name).or_default().push(entry);
    }
    Ok(json!({"apiVersion": "v1", "entries": entries}).to_string().into())
}
