//! Listing and downloading the versions of a chart, from a Helm repository of either type.

use std::time::Duration;

use farside_api::flux::{HelmRepositorySpec, HelmRepositoryType};
use farside_api::{Digest, sha256_hex};

use crate::index::{ChartVersion, chart_versions, compact};
use crate::local::run_blocking;
use crate::{
    CosignVerifier, DEFAULT_TIMEOUT, FetchError, FetchResult, Fetcher, HttpClient, Registry,
    SourceSecrets, http_url, registry_url, with_timeout,
};

const CHART_LAYER: &str = "application/vnd.cncf.helm.chart.content.v1.tar+gzip";

/// The client for one chart in a repository.
pub struct ChartRepository {
    chart: String,
    backend: Backend,
    timeout: Duration,
}

enum Backend {
    Index(HttpClient),
    Registry(Registry),
}

impl ChartRepository {
    pub fn new(
        fetcher: &Fetcher,
        secrets: &SourceSecrets,
        spec: &HelmRepositorySpec,
        chart: &str,
    ) -> FetchResult<Self> {
        let backend = if spec.type_ == HelmRepositoryType::Oci {
            let url = format!("{}/{chart}", spec.url.trim_end_matches('/'));
            Backend::Registry(Registry::new(fetcher, registry_url(&url, spec.insecure)?, secrets)?)
        } else {
            let mut client = HttpClient::new(fetcher, http_url(&spec.url)?, secrets)?;
            client.pass_credentials = spec.pass_credentials;
            Backend::Index(client)
        };
        let timeout = spec.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0);
        Ok(Self { chart: chart.into(), backend, timeout })
    }

    /// Asks the repository itself, not a stored index.
    pub async fn versions(&mut self) -> FetchResult<Vec<ChartVersion>> {
        let list = async {
            match &mut self.backend {
                Backend::Registry(registry) => {
                    Ok(registry.tags().await?.into_iter().map(ChartVersion::from_tag).collect())
                }
                Backend::Index(client) => {
                    let index = client.get("index.yaml").await?;
                    Ok(chart_versions(&run_blocking(move || compact(&index)).await?, &self.chart)?)
                }
            }
        };
        with_timeout(self.timeout, list).await?
    }

    /// Pins the entry to the manifest that was verified, as its tag may move.
    pub async fn verify(
        &mut self,
        entry: &mut ChartVersion,
        verifier: &CosignVerifier,
    ) -> FetchResult<()> {
        let Backend::Registry(registry) = &mut self.backend else {
            return Err(FetchError::Failed("only a chart in a registry can be verified".into()));
        };
        let verify = async {
            let digest = Digest::sha256(&registry.manifest(&entry.version).await?.0);
            verifier.verify(registry, &digest).await.map(|()| digest)
        };
        entry.url = with_timeout(self.timeout, verify).await??.to_string();
        Ok(())
    }

    pub async fn download(&mut self, entry: &ChartVersion) -> FetchResult<Vec<u8>> {
        let download = async {
            match &mut self.backend {
                Backend::Registry(registry) => {
                    let (manifest, _) = registry.manifest(entry.reference()).await?;
                    registry.layer(&manifest, Some(CHART_LAYER)).await
                }
                Backend::Index(client) => client.get(&entry.url).await,
            }
        };
        let archive = with_timeout(self.timeout, download).await??;
        if entry.sha256.as_ref().is_some_and(|listed| *listed != sha256_hex(&archive)) {
            let message = "its SHA-256 is not the one in the index; publish both again";
            return Err(FetchError::Failed(message.into()));
        }
        Ok(archive)
    }
}
