//! A read-only registry inside each tunnel, of the images that the tenant's packages hold.

use axum::http::{HeaderMap, HeaderValue};
use axum::response::Response;
use farside_api::app::{AppPackageStatus, StoredImage};
use farside_api::{Digest, Object, kinds};
use farside_artifacts::ignore_not_found;
use farside_cluster::Observer;
use farside_link::protocol::{HubError, Reason};

use crate::Fleet;

farside_api::views! {
    struct SiteSpecView { pull_from_hub: bool }
}

impl Fleet {
    /// `path` is `<host>/<repository>/manifests/<tag or digest>`, or has `blobs` for `manifests`.
    pub(super) async fn serve_image(
        &self,
        site: &Object,
        path: &str,
        request: &HeaderMap,
    ) -> Result<Response, HubError> {
        let absent = || HubError::new(Reason::NotFound, "no package of this namespace holds that");
        let parts: Vec<_> = path.rsplitn(3, '/').collect();
        let pulls_from_hub = site.spec_view::<SiteSpecView>().pull_from_hub;
        let ([reference, what, repository], true) = (&parts[..], pulls_from_hub) else {
            return Err(absent());
        };
        let digest = match Digest::try_from(reference.to_string()) {
            Ok(digest) => digest,
            Err(_) => {
                let observer = Observer::default();
                let all =
                    observer.list(self.hub(), &kinds::APP_PACKAGE, site.namespace(), "").await?;
                let name = format!("{repository}:{reference}");
                let mut held = all.iter().flat_map(|package| stored_images(package));
                held.find(|image| image.name == name).ok_or_else(absent)?.digest
            }
        };
        let store = self.uploads.images(site.namespace());
        let file = ignore_not_found(store.get(&digest).await).map_err(anyhow::Error::from)?;
        let file = file.ok_or_else(absent)?;
        let media_type = match *what {
            "manifests" => store.local.manifest(&digest).ok_or_else(absent)?.media_type,
            _ => "application/octet-stream".into(),
        };
        let mut response = farside_link::blobs::answer(&file, request).map_err(|_| absent())?;
        let headers = [("content-type", media_type), ("docker-content-digest", digest.to_string())];
        for (name, value) in headers {
            let value = HeaderValue::try_from(value).map_err(|_| absent())?;
            response.headers_mut().insert(name, value);
        }
        Ok(response)
    }
}

pub(crate) fn stored_images(package: &Object) -> Vec<StoredImage> {
    package.status::<AppPackageStatus>().unwrap_or_default().images
}
