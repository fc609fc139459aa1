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
use farside_cluster::{Observer, data_of};
use serde_json::json;

use super::{Library, Shelved};
use crate::package::Package;
use crate::{MANAGER, names};

const USER: &str = "charts";

impl Library {
    /// To be served at the proxy's address.
    pub fn routes(self: &Arc<Self>) -> Router {
        Router::new()
            .route("/charts/{namespace}/{package}/{file}", get(serve))
            .with_state(self.clone())
    }

    /// Keeps the package's HelmRepository, and the Secret that opens it.
    pub(super) async fn offer(&self, observer: &Observer, package: &Object) -> Result<()> {
        let [repository, login] = names::repository(&package.reference());
        observer.get(self.hub(), &login).await?;
        let found = self.hub().get(&login).await?;
        let kept = found.as_ref().and_then(|found| data_of(found, "password"));
        let password = kept.unwrap_or_else(|| farside_link::random_hex(24).into());
        let encode = |bytes: &[u8]| BASE64_STANDARD.encode(bytes);
        let data = json!({"username": encode(USER.as_bytes()), "password": encode(&password), "ca.crt": encode(self.info.authority.as_bytes())});
        let url = format!(
            "https://{}/charts/{}/{}",
            self.info.proxy_address,
            package.namespace(),
            package.name()
        );
        let spec = json!({"url": url, "interval": "24h", "secretRef": {"name": login.name}, "certSecretRef": {"name": login.name}});
        let watched = observer.get(self.hub(), &repository).await?;
        for (mut manifest, found) in [
            (login.manifest(json!({"data": data})), found.as_ref()),
            (repository.manifest(json!({"spec": spec})), watched.as_deref()),
        ] {
            manifest["metadata"]["ownerReferences"] = package.as_owner();
            if found.is_none_or(|found| !found.includes(&manifest)) {
                self.hub().apply(MANAGER, &manifest).await?;
            }
        }
        Ok(())
    }

    /// The package, if the request shows its password.
    async fn admit(&self, name: &ObjectRef, request: &HeaderMap) -> Result<Option<Arc<Package>>> {
        let shown = request.get(header::AUTHORIZATION).and_then(|value| {
            BASE64_STANDARD.decode(value.as_bytes().strip_prefix(b"Basic ")?).ok()
        });
        // Looking at the package first keeps a stranger from starting watches of other namespaces.
        let (observer, [_, login]) = (Observer::default(), names::repository(name));
        let (Some(shown), Some(_)) = (shown, observer.get(self.hub(), name).await?) else {
            return Ok(None);
        };
        // Hashes are compared, so that the time it takes tells nothing.
        let fits = |secret: &Object| {
            data_of(secret, "password").is_some_and(|password| {
                sha256_hex(&[USER.as_bytes(), b":", &password].concat()) == sha256_hex(&shown)
            })
        };
        // A watch may not show a new password yet.
        if !observer.get(self.hub(), &login).await?.is_some_and(|secret| fits(&secret))
            && !self.hub().get(&login).await?.is_some_and(|secret| fits(&secret))
        {
            return Ok(None);
        }
        let Shelved { object, digest, .. } =
            self.find(&observer, &name.namespace, &name.name).await?;
        self.open(&object, &digest).await.map(Some)
    }
}

async fn serve(
    State(library): State<Arc<Library>>,
    Path((namespace, package, file)): Path<(String, String, String)>,
    request: HeaderMap,
) -> Result<Vec<u8>, StatusCode> {
    if !farside_api::is_label(&namespace) {
        return Err(StatusCode::UNAUTHORIZED);
    }
    let admitted =
        library.admit(&ObjectRef::new(kinds::APP_PACKAGE, &namespace, &package), &request).await;
    let package =
        admitted.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?.ok_or(StatusCode::UNAUTHORIZED)?;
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
