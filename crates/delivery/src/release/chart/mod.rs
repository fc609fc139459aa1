//! Which chart a release is to run, and getting it.

mod assemble;
mod package;

use std::sync::Arc;
use std::time::Duration;

use farside_api::flux::{
    ChartSpec, HelmReleaseSpec, HelmRepositorySpec, RELEASED, REQUESTED_AT, Reason,
    ReconcileStrategy, given,
};
use farside_api::{Object, ObjectRef, kinds, sha256_hex};
use farside_manifest::{Tree, clean_path};
use tokio::time::Instant;

use self::assemble::{Folder, Metadata};
pub(super) use self::package::Package;
use super::Pass;
use crate::halt::Halt;
use crate::source::{Available, Listing, Shelf, listings};
use crate::tool::{disk_error, off_thread};
use farside_manifest::VersionRange;

/// One version of a chart.
pub(super) struct Choice {
    source: Source,
    pub name: String,
    /// As Helm records it, with a mark of whatever else makes this chart what it is.
    pub version: String,
    /// Absent where the source's artifact holds the chart itself.
    listing: Option<Listing>,
}

enum Source {
    Index(Available),
    Registry(Arc<Object>),
    Git(Available),
    Oci(Available),
}

/// The last choice. It stands for as long as its inputs do, and in a registry, for an interval.
pub(super) struct Known {
    inputs: String,
    made: Instant,
    name: String,
    version: String,
    listing: Option<Listing>,
}

fn invalid(why: impl ToString) -> Halt {
    Halt::Stalled(Reason::InvalidSpec, why.to_string())
}

impl Source {
    async fn of(pass: &Pass<'_>, spec: &HelmReleaseSpec) -> Result<Self, Halt> {
        let name = match (&spec.chart, &spec.chart_ref) {
            (Some(chart), None) => {
                let allowed = [kinds::HELM_REPOSITORY, kinds::GIT_REPOSITORY];
                pass.source_name("spec.chart.spec.sourceRef", &chart.spec.source_ref, &allowed)?
            }
            (None, Some(named)) => {
                pass.source_name("spec.chartRef", named, &[kinds::OCI_REPOSITORY])?
            }
            _ => return Err(invalid("give one of spec.chart and spec.chartRef")),
        };
        if let Some(registry) =
            pass.referred(&name).await?.filter(|found| found.text("/spec/type") == Some("oci"))
        {
            return Ok(Self::Registry(registry));
        }
        let available = Available::of(pass, &name, Reason::SourceNotReady).await?;
        Ok(match name.kind {
            kind if kind == kinds::GIT_REPOSITORY => Self::Git(available),
            kind if kind == kinds::OCI_REPOSITORY => Self::Oci(available),
            _ => Self::Index(available),
        })
    }

    fn object(&self) -> &Object {
        match self {
            Self::Registry(object) => object,
            Self::Index(source) | Self::Git(source) | Self::Oci(source) => &source.source,
        }
    }

    async fn shelf(&self, pass: &Pass<'_>, chart: &str) -> Result<Shelf, Halt> {
        // A field that it refuses, such as a cloud's login, holds for its charts too.
        let spec: HelmRepositorySpec = crate::fields::supported_spec(self.object())?;
        Shelf::of(pass, self.object().namespace(), &spec, chart).await
    }
}

async fn files_of(
    pass: &Pass<'_>,
    source: &Available,
    unusable: impl FnOnce(String) -> Halt,
) -> Result<Tree, Halt> {
    let archive = source.read(pass.engine)?;
    off_thread(move || Tree::unpack(&archive).map_err(|error| error.to_string()))
        .await
        .map_err(unusable)
}

/// The chart's folder in a Git repository.
fn path_of(chart: &ChartSpec) -> Result<String, String> {
    clean_path("", chart.chart.trim_start_matches('/'))
        .ok_or_else(|| "spec.chart.spec.chart leaves the source".into())
}

fn pick(
    versions: &[Listing],
    wanted: &str,
    repository: &dyn std::fmt::Display,
    name: &str,
) -> Result<Listing, String> {
    let range = VersionRange::parse(wanted)?;
    let exact = versions.iter().find(|listing| listing.version == wanted);
    exact
        .or_else(|| range.highest_semver(versions, |listing| &listing.version))
        .cloned()
        .ok_or_else(|| {
            let some: Vec<_> =
                versions.iter().take(5).map(|listing| listing.version.as_str()).collect();
            match some.join(", ") {
                none if none.is_empty() => {
                    format!("{repository} has no chart {name:?}; publish it, or correct its name")
                }
                some => format!(
                    "{repository} has no version {wanted} of the chart {name}; it has {some}"
                ),
            }
        })
}

impl Choice {
    pub async fn of(
        pass: &Pass<'_>,
        spec: &HelmReleaseSpec,
        interval: Duration,
        known: &mut Option<Known>,
    ) -> Result<Self, Halt> {
        let source = Source::of(pass, spec).await?;
        let (content, lasts) = match &source {
            Source::Registry(object) => (
                format!("{:?}", (object.generation(), pass.object.annotation(REQUESTED_AT))),
                interval,
            ),
            Source::Index(source) | Source::Git(source) | Source::Oci(source) => {
                (format!("{} {}", source.artifact.revision, source.artifact.digest), Duration::ZERO)
            }
        };
        let inputs = format!("{} {content}", pass.object.generation());
        let stands = |known: &Known| {
            known.inputs == inputs && (lasts.is_zero() || known.made.elapsed() < lasts)
        };
        let known = match known.take().filter(stands) {
            Some(standing) => known.insert(standing),
            None => {
                let (name, version, listing) =
                    resolve(pass, spec.chart.as_ref().map(|chart| &chart.spec), &source).await?;
                known.insert(Known { inputs, made: Instant::now(), name, version, listing })
            }
        };
        Ok(Self {
            source,
            name: known.name.clone(),
            version: known.version.clone(),
            listing: known.listing.clone(),
        })
    }

    pub async fn fetch(
        &self,
        pass: &Pass<'_>,
        spec: &HelmReleaseSpec,
        checks_schema: bool,
    ) -> Result<Package, Halt> {
        let failed =
            |why: String| Halt::Failed(Reason::ArtifactFailed, format!("the chart {self}: {why}"));
        let chart = spec.chart.as_ref().map(|chart| &chart.spec);
        let (mut folder, repository) = match (&self.source, &self.listing, chart) {
            (Source::Git(source), _, Some(chart)) => {
                let files = files_of(pass, source, failed).await?;
                let path = path_of(chart).map_err(failed)?;
                let folder = assemble::with_dependencies(
                    pass,
                    source.source.namespace(),
                    &files,
                    &path,
                    0,
                    &Default::default(),
                )
                .await;
                (folder.map_err(|halt| halt.reworded(failed))?, Some(files))
            }
            (_, Some(listing), _) => {
                let path = chart.map_or(&self.name, |chart| &chart.chart);
                let archive = self
                    .download(pass, path, listing)
                    .await
                    .map_err(|halt| halt.reworded(failed))?;
                let (name, version) = (self.name.clone(), listing.version.clone());
                (
                    off_thread(move || Folder::unpack(&archive)?.checked(&name, &version))
                        .await
                        .map_err(failed)?,
                    None,
                )
            }
            (Source::Oci(source) | Source::Index(source) | Source::Git(source), ..) => {
                (Folder::within(&files_of(pass, source, failed).await?).map_err(failed)?, None)
            }
            (Source::Registry(_), None, _) => return Err(failed("no version was chosen".into())),
        };
        if let Some(chart) = chart {
            folder.take_values(chart, repository.as_ref()).map_err(failed)?;
        }
        let version = self.version.clone();
        off_thread(move || Package::of(&folder.versioned(&version)?, checks_schema))
            .await
            .map_err(failed)
    }

    async fn download(
        &self,
        pass: &Pass<'_>,
        path: &str,
        listing: &Listing,
    ) -> Result<Vec<u8>, Halt> {
        let (store, owner) = (&pass.engine.store, pass.object.uid());
        if let Some(stored) = listing.sha256.as_ref().and_then(|digest| store.get(owner, digest)) {
            return Ok(stored);
        }
        let archive = self.source.shelf(pass, path).await?.download(listing).await?;
        store
            .put(owner, &archive)
            .map_err(|e| Halt::Failed(Reason::ArtifactFailed, disk_error(e)))?;
        Ok(archive)
    }
}

/// The chart's name and version, and its listing if a repository has one.
async fn resolve(
    pass: &Pass<'_>,
    chart: Option<&ChartSpec>,
    source: &Source,
) -> Result<(String, String, Option<Listing>), Halt> {
    // A release that runs has not failed because its repository drops the version.
    let runs = pass.is_observed() && pass.status.common.conditions.is_true(RELEASED);
    let reason = if runs { Reason::SourceNotReady } else { Reason::ArtifactFailed };
    let place: ObjectRef = source.object().reference();
    let lacking = |why: String| Halt::Blocked(reason, why);
    let within = |why: String| lacking(format!("{place}: {why}"));
    let digest = |source: &Available| {
        source
            .artifact
            .revision
            .rsplit(':')
            .next()
            .unwrap_or_default()
            .chars()
            .take(12)
            .collect::<String>()
    };

    let mut marks = Vec::new();
    let (name, version, listing) = match (source, chart) {
        (Source::Git(source), Some(chart)) => {
            let files = files_of(pass, source, lacking).await?;
            let Metadata { name, version } = path_of(chart)
                .and_then(|path| Folder::at(&files, &path)?.metadata())
                .map_err(within)?;
            marks.extend(
                (chart.reconcile_strategy == ReconcileStrategy::Revision).then(|| digest(source)),
            );
            (name, version, None)
        }
        (Source::Oci(source), _) => {
            let files = files_of(pass, source, lacking).await?;
            let Metadata { name, version } =
                Folder::within(&files).and_then(|chart| chart.metadata()).map_err(within)?;
            marks.push(digest(source));
            (name, version, None)
        }
        (_, Some(chart)) => {
            let (name, wanted) = (&chart.chart, given(&chart.version).unwrap_or("*"));
            VersionRange::parse(wanted)
                .map_err(|why| invalid(format!("spec.chart.spec.version: {why}")))?;
            let versions = match source {
                Source::Index(index) => {
                    listings(&index.read(pass.engine)?, name).map_err(|e| lacking(e.to_string()))?
                }
                _ if semver::Version::parse(wanted).is_ok() => vec![Listing::tagged(wanted.into())],
                // No watch tells when a registry has changed, so this is tried again on a timer.
                _ => source
                    .shelf(pass, name)
                    .await?
                    .versions()
                    .await
                    .map_err(|halt| halt.reworded(|why| Halt::Failed(reason, why)))?,
            };
            let listing = pick(&versions, wanted, &place, name).map_err(|why| match source {
                Source::Registry(_) => Halt::Failed(reason, why),
                _ => lacking(why),
            })?;
            // In a registry, a chart may lie some folders down.
            (name.rsplit('/').next().unwrap_or(name).into(), listing.version.clone(), Some(listing))
        }
        (_, None) => return Err(invalid("spec.chart is missing")),
    };
    let values_files = chart.map(|chart| &chart.values_files).filter(|files| !files.is_empty());
    marks.extend(values_files.map(|files| sha256_hex(files.join("\n").as_bytes())[..8].to_owned()));
    let version = match version.split('+').next() {
        Some(plain) if !marks.is_empty() => format!("{plain}+{}", marks.join(".")),
        _ => version,
    };
    Ok((name, version, listing))
}

impl std::fmt::Display for Choice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}@{}", self.name, self.version)
    }
}
