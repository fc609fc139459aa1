//! Which chart a release should run, and getting it.

mod assemble;
mod crds;
mod package;

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use farside_api::flux::{
    ChartSpec, HelmReleaseSpec, HelmRepositorySpec, HelmRepositoryType, RELEASED, REQUESTED_AT,
    Reason, ReconcileStrategy, non_empty,
};
use farside_api::{Error, Object, Result, kinds, permanent, sha256_hex, transient, views};
use farside_fetch::ChartRepository;
use farside_fetch::index::{ChartVersion, chart_versions};
use farside_fetch::local::{disk_error, run_blocking};
use farside_manifest::{VersionRange, clean_path};
use tokio::time::Instant;

use self::assemble::{ChartFiles, ChartMetadata, with_dependencies};
pub(super) use self::crds::CrdFile;
pub(crate) use self::package::{ChartHints, PackagedChart};
use super::Context;
use crate::error::{
    ReconcileError, ReconcileResult, blocked, fetch_error, invalid_spec, retryable,
};
use crate::source::verification::cosign_verifier;
use crate::source::{ReadySource, read_secrets};
use crate::unsupported_fields::supported_spec;

/// One version of a chart.
pub(super) struct ResolvedChart {
    source: ChartSource,
    pub name: String,
    /// As Helm records it, with build metadata for whatever else makes this chart what it is.
    pub version: String,
    /// Absent where the source's artifact holds the chart itself.
    entry: Option<ChartVersion>,
}

enum ChartSource {
    Index(ReadySource),
    Registry(Arc<Object>),
    Git(ReadySource),
    Oci(ReadySource),
}

/// The last resolution. It is valid until its inputs change, and in a registry, for an interval.
pub(super) struct CachedResolution {
    inputs: String,
    resolved_at: Instant,
    metadata: ChartMetadata,
    entry: Option<ChartVersion>,
}

views! {
    struct RepositorySpecView { r#type: HelmRepositoryType }
}

impl ChartSource {
    async fn get(ctx: &Context<'_>, spec: &HelmReleaseSpec) -> ReconcileResult<Self> {
        let name = match (&spec.chart, &spec.chart_ref) {
            (Some(chart), None) => {
                let allowed = [kinds::HELM_REPOSITORY, kinds::GIT_REPOSITORY];
                ctx.source_name("spec.chart.spec.sourceRef", &chart.spec.source_ref, &allowed)?
            }
            (None, Some(source)) => {
                ctx.source_name("spec.chartRef", source, &[kinds::OCI_REPOSITORY])?
            }
            _ => return Err(invalid_spec("give one of spec.chart and spec.chartRef")),
        };
        if let Some(object) = ctx.get_referenced(&name).await?
            && object.spec_view::<RepositorySpecView>().r#type == HelmRepositoryType::Oci
        {
            return Ok(Self::Registry(object));
        }
        let source = ReadySource::get(ctx, &name, Reason::SourceNotReady).await?;
        Ok(match name.kind {
            kind if kind == kinds::GIT_REPOSITORY => Self::Git(source),
            kind if kind == kinds::OCI_REPOSITORY => Self::Oci(source),
            _ => Self::Index(source),
        })
    }

    fn object(&self) -> &Object {
        match self {
            Self::Registry(object) => object,
            Self::Index(source) | Self::Git(source) | Self::Oci(source) => &source.object,
        }
    }

    async fn repository(&self, ctx: &Context<'_>, chart: &str) -> ReconcileResult<ChartRepository> {
        // A field that it refuses, such as a cloud's login, holds for its charts too.
        let spec = supported_spec(self.object())?;
        chart_repository(ctx, self.object().namespace(), &spec, chart).await
    }
}

/// `namespace` is the HelmRepository's.
async fn chart_repository(
    ctx: &Context<'_>,
    namespace: &str,
    spec: &HelmRepositorySpec,
    chart: &str,
) -> ReconcileResult<ChartRepository> {
    let secrets = read_secrets(ctx, namespace, &spec.secret_ref, &spec.cert_secret_ref).await?;
    let repository = ChartRepository::new(&ctx.engine.fetcher, &secrets, spec, chart);
    repository.map_err(fetch_error(Reason::ArtifactFailed))
}

/// The chart's folder in a Git repository.
fn chart_path(chart: &ChartSpec) -> Result<String> {
    clean_path("", chart.chart.trim_start_matches('/'))
        .ok_or_else(|| permanent!("spec.chart.spec.chart leaves the source"))
}

fn select_version(
    versions: &[ChartVersion],
    wanted: &str,
    repository: &dyn Display,
    name: &str,
) -> Result<ChartVersion> {
    let range = VersionRange::parse(wanted).map_err(Error::permanent)?;
    let exact = versions.iter().find(|entry| entry.version == wanted);
    let selected = exact.or_else(|| range.highest_semver(versions, |entry| &entry.version));
    selected.cloned().ok_or_else(|| {
        if versions.is_empty() {
            return transient!(
                "{repository} has no chart {name:?}; publish it, or correct its name"
            );
        }
        let first = Vec::from_iter(versions.iter().take(5).map(|entry| &*entry.version)).join(", ");
        transient!("{repository} has no version {wanted} of the chart {name}; it has {first}")
    })
}

impl ResolvedChart {
    pub async fn resolve(
        ctx: &Context<'_>,
        spec: &HelmReleaseSpec,
        interval: Duration,
        cache: &mut Option<CachedResolution>,
    ) -> ReconcileResult<Self> {
        let source = ChartSource::get(ctx, spec).await?;
        let (content, ttl) = match &source {
            ChartSource::Registry(object) => {
                let request = ctx.object.annotation(REQUESTED_AT);
                (format!("{} {request:?}", object.generation()), interval)
            }
            ChartSource::Index(source) | ChartSource::Git(source) | ChartSource::Oci(source) => {
                (format!("{} {}", source.artifact.revision, source.artifact.digest), Duration::ZERO)
            }
        };
        let chart = spec.chart.as_ref().map(|chart| &chart.spec);
        let verify = chart.and_then(|chart| chart.verify.as_ref());
        if verify.is_some() && !matches!(source, ChartSource::Registry(_)) {
            return Err(invalid_spec(
                "spec.chart.spec.verify needs a HelmRepository of `type: oci`; remove it",
            ));
        }
        let (verifier, keys) = cosign_verifier(ctx, verify).await?;
        let inputs = format!("{} {content} {keys:?}", ctx.object.generation());
        let is_valid = |cached: &CachedResolution| {
            cached.inputs == inputs && (ttl.is_zero() || cached.resolved_at.elapsed() < ttl)
        };
        cache.take_if(|cached| !is_valid(cached));
        let cached = match cache {
            Some(cached) => cached,
            None => {
                let (metadata, mut entry) = resolve_version(ctx, chart, &source).await?;
                if let (Some(verifier), Some(entry), Some(chart)) = (verifier, &mut entry, chart) {
                    let mut repository = source.repository(ctx, &chart.chart).await?;
                    let verified = repository.verify(entry, &verifier).await;
                    verified.map_err(fetch_error(Reason::SourceNotReady))?;
                }
                cache.insert(CachedResolution {
                    inputs,
                    resolved_at: Instant::now(),
                    metadata,
                    entry,
                })
            }
        };
        let ChartMetadata { name, version } = cached.metadata.clone();
        Ok(Self { source, name, version, entry: cached.entry.clone() })
    }

    pub async fn fetch(
        &self,
        ctx: &Context<'_>,
        spec: &HelmReleaseSpec,
        checks_schema: bool,
    ) -> ReconcileResult<Arc<PackagedChart>> {
        let chart = spec.chart.as_ref().map(|chart| &chart.spec);
        let (archive, content) = match (&self.entry, &self.source) {
            (Some(entry), _) => {
                let path = chart.map_or(&self.name, |chart| &chart.chart);
                let archive = self.download(ctx, path, entry).await;
                let archive = archive.map_err(|error| error.wrap(|error| self.failed(error)))?;
                let digest = sha256_hex(&archive);
                (archive, digest)
            }
            (None, ChartSource::Git(source) | ChartSource::Oci(source)) => {
                (Vec::new(), source.artifact.digest.clone())
            }
            _ => return Err(self.failed(transient!("no version was chosen"))),
        };
        let source = self.source.object().uid();
        let key = serde_json::json!([source, content, self.version, chart, checks_schema]);
        let package = Box::pin(self.package(ctx, chart, archive, checks_schema));
        ctx.engine.packages.get_or_make(key.to_string(), package).await
    }

    fn failed(&self, error: Error) -> ReconcileError {
        retryable(Reason::ArtifactFailed, format!("the chart {self}: {error}"))
    }

    /// `archive` is what was downloaded, if the chart is from a repository.
    async fn package(
        &self,
        ctx: &Context<'_>,
        chart: Option<&ChartSpec>,
        archive: Vec<u8>,
        checks_schema: bool,
    ) -> ReconcileResult<PackagedChart> {
        let failed = |error| self.failed(error);
        let mut repository = None;
        let mut files = match (&self.source, &self.entry, chart) {
            (ChartSource::Git(source), _, Some(chart)) => {
                let tree = repository.insert(source.unpack(ctx.engine, failed).await?);
                let path = chart_path(chart).map_err(failed)?;
                let namespace = source.object.namespace();
                let files = with_dependencies(ctx, namespace, tree, &path, 0, &0.into()).await;
                files.map_err(|error| error.wrap(failed))?
            }
            (_, Some(entry), _) => {
                let name = self.name.clone();
                let version = entry.version.clone();
                let unpack = move || ChartFiles::unpack(&archive)?.check_identity(&name, &version);
                run_blocking(unpack).await.map_err(failed)?
            }
            (ChartSource::Oci(source), ..) => {
                let tree = source.unpack(ctx.engine, failed).await?;
                ChartFiles::from_package(&tree).map_err(failed)?
            }
            _ => return Err(failed(transient!("no version was chosen"))),
        };
        if let Some(chart) = chart {
            files.merge_values_files(chart, repository.as_deref()).map_err(failed)?;
        }
        let version = self.version.clone();
        let package =
            move || PackagedChart::new(&files.into_versioned_tree(&version)?, checks_schema);
        run_blocking(package).await.map_err(failed)
    }

    async fn download(
        &self,
        ctx: &Context<'_>,
        path: &str,
        entry: &ChartVersion,
    ) -> ReconcileResult<Vec<u8>> {
        let store = &ctx.engine.store;
        let owner = ctx.object.uid();
        if let Some(stored) = entry.sha256.as_ref().and_then(|digest| store.get(owner, digest)) {
            return Ok(stored);
        }
        let archive = self.source.repository(ctx, path).await?.download(entry).await;
        let archive = archive.map_err(fetch_error(Reason::ArtifactFailed))?;
        let stored = store.put(owner, &archive).map_err(disk_error);
        stored.map(|_| archive).map_err(|error| retryable(Reason::ArtifactFailed, error))
    }
}

/// The chart's name and version, and its entry if a repository lists it.
async fn resolve_version(
    ctx: &Context<'_>,
    chart: Option<&ChartSpec>,
    source: &ChartSource,
) -> ReconcileResult<(ChartMetadata, Option<ChartVersion>)> {
    // A release that runs has not failed because its repository drops the version.
    let is_running = ctx.is_generation_observed() && ctx.status.common.conditions.is_true(RELEASED);
    let reason = if is_running { Reason::SourceNotReady } else { Reason::ArtifactFailed };
    let source_name = source.object().object_ref();
    let unavailable = |error: Error| blocked(reason, error);
    let in_source = |error: Error| blocked(reason, error.context(&source_name));
    let short_revision = |source: &ReadySource| -> String {
        let hash = source.artifact.revision.rsplit(':').next();
        hash.unwrap_or_default().chars().take(12).collect()
    };
    let mut build_metadata = Vec::new();
    let (mut metadata, entry) = match (source, chart) {
        (ChartSource::Git(source), Some(chart)) => {
            let tree = source.unpack(ctx.engine, unavailable).await?;
            let metadata = chart_path(chart)
                .and_then(|path| ChartFiles::from_repository(&tree, &path)?.metadata());
            if chart.reconcile_strategy == ReconcileStrategy::Revision {
                build_metadata.push(short_revision(source));
            }
            (metadata.map_err(in_source)?, None)
        }
        (ChartSource::Oci(source), _) => {
            let tree = source.unpack(ctx.engine, unavailable).await?;
            let metadata = ChartFiles::from_package(&tree).and_then(|chart| chart.metadata());
            build_metadata.push(short_revision(source));
            (metadata.map_err(in_source)?, None)
        }
        (_, Some(chart)) => {
            let name = &chart.chart;
            let wanted = non_empty(&chart.version).unwrap_or("*");
            VersionRange::parse(wanted)
                .map_err(|cause| invalid_spec(format!("spec.chart.spec.version: {cause}")))?;
            let versions = match source {
                ChartSource::Index(index) => {
                    chart_versions(&index.read_artifact(ctx.engine)?, name).map_err(unavailable)?
                }
                _ if semver::Version::parse(wanted).is_ok() => {
                    vec![ChartVersion::from_tag(wanted.into())]
                }
                // No watch tells when a registry has changed, so this is tried again on a timer.
                _ => {
                    let versions = source.repository(ctx, name).await?.versions().await;
                    versions.map_err(|error| retryable(reason, error))?
                }
            };
            let entry = select_version(&versions, wanted, &source_name, name);
            let entry = entry.map_err(|error| match source {
                ChartSource::Registry(_) => retryable(reason, error),
                _ => unavailable(error),
            })?;
            // In a registry, a chart may lie some folders down.
            let name = name.rsplit('/').next().unwrap_or(name).into();
            (ChartMetadata { name, version: entry.version.clone() }, Some(entry))
        }
        (_, None) => return Err(invalid_spec("spec.chart is missing")),
    };
    if let Some(chart) = chart.filter(|chart| !chart.values_files.is_empty()) {
        build_metadata.push(sha256_hex(chart.values_files.join("\n").as_bytes())[..8].to_owned());
    }
    if !build_metadata.is_empty() {
        let plain = metadata.version.split('+').next().unwrap_or_default();
        metadata.version = format!("{plain}+{}", build_metadata.join("."));
    }
    Ok((metadata, entry))
}

impl Display for ResolvedChart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.version)
    }
}
