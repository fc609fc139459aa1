//! Git, OCI and HTTP downloads.
//!
//! [`Fetcher`] downloads one file, chart or commit in one call. A controller that polls a source
//! uses the client of its protocol: [`HttpClient`], [`GitClient`], [`Registry`] or
//! [`ChartRepository`].

mod chart_repository;
mod cosign;
mod error;
mod git;
mod http;
pub mod ignore;
pub mod index;
pub mod local;
mod registry;
mod remote_base;
mod secrets;
mod webhook;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use chart_repository::ChartRepository;
pub use cosign::CosignVerifier;
pub use error::{FetchError, FetchResult};
use farside_api::app::{ChartSource, GitSource};
use farside_api::flux::{GitProvider, GitRef, HelmRepositorySpec};
use farside_api::{GoDuration, Object, Result, abbreviated_list, permanent, transient};
use farside_manifest::Tree;
pub use git::{GitClient, GitSelector, GitVerifier, git_url};
pub use http::{Download, HttpClient, http_url};
pub use registry::{Registry, registry_url};
pub use remote_base::{RemoteBase, RemoteContent};
pub use secrets::SourceSecrets;
pub use webhook::WebhookRequest;

use self::index::ChartVersion;

/// Of a source whose spec sets none.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const FETCHER_TIMEOUT: Duration = Duration::from_secs(300);

/// A revision of a source, and its content unless the caller has that revision already.
pub struct Fetched {
    pub revision: String,
    pub content: Option<Vec<u8>>,
}

/// A Secret with a login, a `ca.crt`, or both.
pub type Login = Option<Arc<Object>>;

/// Keep one for as long as possible: it caches HTTP clients.
#[derive(Default)]
pub struct Fetcher {
    clients: http::ClientCache,
    proxies_loopback: bool,
}

async fn with_timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T> {
    let result = tokio::time::timeout(limit, work).await;
    result.map_err(|_| transient!("it did not arrive in {}", GoDuration(limit)))
}

impl Fetcher {
    /// Follows the proxy variables for every address, as apt does. Flux leaves out loopback.
    pub fn for_mirrors() -> Self {
        Self { proxies_loopback: true, ..Self::default() }
    }

    pub async fn file(&self, url: &str, secret: Login) -> Result<Vec<u8>> {
        let client = HttpClient::new(self, http_url(url)?, &secret.into())?;
        Ok(with_timeout(FETCHER_TIMEOUT, client.get(client.url.as_str())).await??)
    }

    /// The archive of one exact version of a chart.
    pub async fn chart(&self, source: &ChartSource, secret: Login) -> Result<Vec<u8>> {
        let ChartSource { repository, name, version, insecure } = source;
        let is_oci = repository.starts_with("oci://");
        if *insecure && !is_oci {
            return Err(permanent!("insecure is for an OCI registry; write http:// instead"));
        }
        let mut spec = HelmRepositorySpec::from_url(repository);
        spec.insecure = *insecure;
        spec.timeout = Some(GoDuration(FETCHER_TIMEOUT));
        let mut repository = ChartRepository::new(self, &secret.into(), &spec, name)?;
        let versions = match is_oci {
            true => vec![ChartVersion::from_tag(version.clone())],
            false => repository.versions().await?,
        };
        let entry = versions.iter().find(|entry| entry.version == *version).ok_or_else(|| {
            let available: Vec<_> = versions.iter().map(|entry| &entry.version).collect();
            match abbreviated_list(&available, available.len()) {
                list if list.is_empty() => transient!("it has no chart {name:?}; correct the name"),
                list => transient!("it has no version {version} of {name}; give one of {list}"),
            }
        })?;
        Ok(repository.download(entry).await?)
    }

    /// The files of the whole repository at a tag or a commit. Temporary files go in `scratch`.
    pub async fn git_tree(&self, git: &GitSource, secret: Login, scratch: &Path) -> Result<Tree> {
        let GitSource { url, reference, .. } = git;
        let is_commit = reference.len() == 40 && reference.chars().all(|c| c.is_ascii_hexdigit());
        let commit = is_commit.then(|| reference.clone());
        let tag = (!is_commit).then(|| reference.clone());
        let reference = GitRef { commit, tag, ..GitRef::default() };
        let selector = GitSelector::new(&reference)?;
        let secrets = secret.into();
        let url = git_url(url, GitProvider::Generic)?;
        let client = GitClient::new(self, &url, GitProvider::Generic, &secrets, scratch)?;
        let fetched = with_timeout(FETCHER_TIMEOUT, client.fetch(&selector, None, None)).await??;
        local::unpack(fetched.content.unwrap_or_default()).await
    }

    /// `name` is the repository's, as `HOST/PATH`.
    pub fn registry(&self, name: &str, insecure: bool, secret: Login) -> FetchResult<Registry> {
        let url = registry_url(&format!("oci://{name}"), insecure)?;
        Registry::new(self, url, &secret.into())
    }
}
