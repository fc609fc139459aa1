//! Choosing and downloading a chart, from a repository of either type.

use std::time::Duration;

use farside_api::flux::{HelmRepositorySpec, HelmRepositoryType, Reason};
use farside_api::{GoDuration, sha256_hex};

use super::index::{Listing, compact, listings};
use super::registry::{CHART_LAYER, Registry, api_url};
use super::{DEFAULT_TIMEOUT, Keys, Remote, Web, checked_url, web};
use crate::driver::Status;
use crate::halt::Halt;
use crate::pass::Pass;
use crate::tool::off_thread;

/// The place of one chart's versions.
pub(crate) struct Shelf {
    chart: String,
    place: Place,
    timeout: Duration,
}

enum Place {
    Index(Remote),
    Registry(Registry),
}

fn failed(why: String) -> Halt {
    Halt::Failed(Reason::ArtifactFailed, why)
}

impl Shelf {
    /// `namespace` is the repository's.
    pub async fn of<S: Status>(
        pass: &Pass<'_, S>,
        namespace: &str,
        spec: &HelmRepositorySpec,
        chart: &str,
    ) -> Result<Self, Halt> {
        let keys = Keys::of(pass, namespace, &spec.secret_ref, &spec.cert_secret_ref).await?;
        Self::with(&pass.engine.web, &keys, spec, chart)
    }

    pub fn with(
        web: &Web,
        keys: &Keys,
        spec: &HelmRepositorySpec,
        chart: &str,
    ) -> Result<Self, Halt> {
        let place = if spec.type_ == HelmRepositoryType::Oci {
            let url =
                api_url(&format!("{}/{chart}", spec.url.trim_end_matches('/')), spec.insecure);
            Place::Registry(Registry::new(web.remote(checked_url(url)?, keys)?))
        } else {
            let mut remote = web.remote(checked_url(web::parse_url(&spec.url))?, keys)?;
            remote.passes_credentials = spec.pass_credentials;
            Place::Index(remote)
        };
        Ok(Self {
            chart: chart.into(),
            place,
            timeout: spec.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0),
        })
    }

    /// Asks the repository itself, not a stored index.
    pub async fn versions(&mut self) -> Result<Vec<Listing>, Halt> {
        let list = async {
            match &mut self.place {
                Place::Registry(registry) => {
                    Ok(registry.versions().await?.into_iter().map(Listing::tagged).collect())
                }
                Place::Index(remote) => {
                    let (index, _) = remote
                        .get(remote.at("index.yaml").map_err(failed)?, Reason::ArtifactFailed)
                        .await?;
                    let index = off_thread(move || compact(&index)).await.map_err(failed)?;
                    listings(&index, &self.chart).map_err(|error| failed(error.to_string()))
                }
            }
        };
        within(self.timeout, list).await
    }

    pub async fn download(&mut self, listing: &Listing) -> Result<Vec<u8>, Halt> {
        let download = async {
            match &mut self.place {
                Place::Registry(registry) => {
                    let (manifest, _) = registry.manifest(&listing.version).await?;
                    registry.layer(&manifest, Some(CHART_LAYER)).await
                }
                Place::Index(remote) => Ok(remote
                    .get(remote.at(&listing.url).map_err(failed)?, Reason::ArtifactFailed)
                    .await?
                    .0),
            }
        };
        let archive = within(self.timeout, download).await?;
        if listing.sha256.as_ref().is_some_and(|listed| *listed != sha256_hex(&archive)) {
            return Err(failed(
                "its SHA-256 is not the one in the index; publish both again".into(),
            ));
        }
        Ok(archive)
    }
}

async fn within<T>(
    timeout: Duration,
    work: impl Future<Output = Result<T, Halt>>,
) -> Result<T, Halt> {
    let late = |_| failed(format!("it did not arrive in {}", GoDuration(timeout)));
    tokio::time::timeout(timeout, work).await.map_err(late)?
}
