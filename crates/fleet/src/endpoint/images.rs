//! A read-only registry inside each tunnel, of the images that the tenant's packages hold.

use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::Response;
use farside_api::app::{AppPackageStatus, HeldImage};
use farside_api::{Digest, Object, kinds};
use farside_artifacts::absent_or;
use farside_cluster::Observer;
use farside_link::protocol::{Reason, Refusal};

use crate::Fleet;

impl Fleet {
    /// `path` is `<host>/<repository>/manifests/<tag or digest>`, or has `blobs` for `manifests`.
    pub(super) async fn serve_image(
        &self,
        site: &Object,
        path: &str,
        request: &HeaderMap,
    ) -> Result<Response, Refusal> {
        let absent = || Refusal::new(Reason::NotFound, "no package of this namespace holds that");
        let parts: Vec<_> = path.rsplitn(3, '/').collect();
        let ([reference, what, repository], true) =
            (&parts[..], site.body["spec"]["pullFromHub"] == true)
        else {
            return Err(absent());
        };
        let digest = match Digest::try_from(reference.to_string()) {
            Ok(digest) => digest,
            Err(_) => {
                let all = Observer::default()
                    .list(self.hub(), &kinds::APP_PACKAGE, site.namespace(), "")
                    .await?;
                let (name, mut held) =
                    (format!("{repository}:{reference}"), all.iter().flat_map(|own| held(own)));
                held.find(|image| image.name == name).ok_or_else(absent)?.digest
            }
        };
        let store = self.depot.images(site.namespace());
        let file =
            absent_or(store.get(&digest).await).map_err(anyhow::Error::from)?.ok_or_else(absent)?;
        let media_type = match *what {
            "manifests" => store.local.manifest(&digest).ok_or_else(absent)?.media_type,
            _ => "application/octet-stream".into(),
        };
        let mut response = farside_link::blobs::answer(&file, request).map_err(|_| absent())?;
        for (name, value) in [
            (header::CONTENT_TYPE.as_str(), media_type),
            ("docker-content-digest", digest.to_string()),
        ] {
            response
                .headers_mut()
                .insert(name, HeaderValue::try_from(value).map_err(|_| absent())?);
        }
        Ok(response)
    }
}

pub(crate) fn held(package: &Object) -> Vec<HeldImage> {
    package.status::<AppPackageStatus>().unwrap_or_default().images
}
