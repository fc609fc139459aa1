//! The commands that need no cluster: `init`, `build`, `plan` and `convert`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use farside_api::app::{Contents, PackageFormat};
use farside_apps::overrides::{Stored, settings};
use farside_apps::package::{Files, Package, convert, skeleton};
use serde::Serialize;
use serde_json::Value;

use super::StarlingXHints;
use crate::input::read_file;
use crate::output::{OutputArgs, cells, print, printable, table, warn};

/// An address may hold a password or a signature, so only its file is named.
pub(super) fn display_name(source: &Path) -> String {
    let text = source.to_string_lossy();
    let Some((_, address)) = text.split_once("://") else { return text.into() };
    let path = address.split('?').next().unwrap_or_default();
    path.rsplit(['/', '@']).next().unwrap_or_default().into()
}

/// As a tarball if its name says so. Nothing that is there is written over, but for a tarball.
fn write(files: &Files, to: &Path) -> Result<()> {
    let write = || {
        if [".tgz", ".tar.gz"].iter().any(|end| to.to_string_lossy().ends_with(end)) {
            let parent = to.parent().filter(|folder| *folder != Path::new(""));
            let folder = parent.unwrap_or(Path::new("."));
            let readable = std::os::unix::fs::PermissionsExt::from_mode(0o666);
            let mut file = tempfile::Builder::new().permissions(readable).tempfile_in(folder)?;
            file.write_all(&files.pack()?)?;
            file.persist(to)?;
            return Ok(());
        }
        let is_free = to.read_dir().map_or(!to.exists(), |mut entries| entries.next().is_none());
        ensure!(is_free, "it is there already; name a new folder");
        Ok(files.write_to(to)?)
    };
    write().with_context(|| format!("cannot write {}", to.display()))
}

#[derive(clap::Args)]
pub(super) struct Init {
    /// The new folder, whose name is the application's
    folder: PathBuf,
}

impl Init {
    pub fn run(self) -> Result<()> {
        let folder = std::path::absolute(&self.folder)?;
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        write(&skeleton(&name)?, &self.folder)?;
        let folder = self.folder.display();
        print(&format!(
            "Wrote {folder}; put your charts in its charts/, then run `farside app build`"
        ))
    }
}

#[derive(clap::Args)]
pub(super) struct Build {
    /// The package's folder
    folder: PathBuf,
    /// The tarball to write [default: NAME-VERSION.tgz]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    identity: StarlingXHints,
}

impl Build {
    pub fn run(self) -> Result<()> {
        let (files, contents) = Files::build(&self.folder, &self.identity.identity.hints())
            .with_context(|| display_name(&self.folder))?;
        contents.warnings.iter().for_each(warn);
        let default = format!("{}-{}.tgz", contents.application, contents.version);
        let out = self.out.unwrap_or(default.into());
        write(&files, &out)?;
        print(&format!("Wrote {}", out.display()))
    }
}

#[derive(clap::Args)]
pub(super) struct Convert {
    /// A tarball, a folder, or an HTTP or HTTPS address
    package: PathBuf,
    /// A new folder, or a file whose name ends in .tgz [default: NAME-VERSION-flux.tgz]
    #[arg(long, value_name = "PATH")]
    out: Option<PathBuf>,
    /// The version to give it [default: the same]
    #[arg(long, value_name = "VERSION")]
    to_version: Option<String>,
    #[command(flatten)]
    identity: StarlingXHints,
}

impl Convert {
    pub async fn run(self) -> Result<()> {
        let hints = self.identity.identity.hints();
        let is_flux = hints.form == Some(PackageFormat::Flux);
        ensure!(!is_flux, "only the Armada form is converted; leave --format out");
        let read = async {
            convert(&Files::load(&self.package).await?, &hints, self.to_version.as_deref())
        };
        let converted = read.await.with_context(|| display_name(&self.package))?;
        let Contents { application, version, .. } = &converted.contents;
        let out = self.out.unwrap_or(format!("{application}-{version}-flux.tgz").into());
        write(&converted.files, &out)?;
        let heading = if converted.notes.is_empty() { "" } else { ". Without an equivalent:" };
        let notes: String = converted.notes.iter().map(|note| format!("\n  {note}")).collect();
        print(&printable(&format!("Wrote {}{heading}{notes}", out.display())))
    }
}

#[derive(clap::Args)]
pub(super) struct Plan {
    /// A tarball, a folder, or an HTTP or HTTPS address
    package: PathBuf,
    /// A site's facts, as YAML, for the package's CEL
    #[arg(long, value_name = "FILE")]
    facts: Option<PathBuf>,
    #[command(flatten)]
    identity: StarlingXHints,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Planned<'a> {
    name: &'a str,
    version: &'a str,
    format: PackageFormat,
    releases: Vec<PlannedRelease<'a>>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PlannedRelease<'a> {
    name: &'a str,
    release_name: &'a str,
    namespace: &'a str,
    chart: &'a str,
    enabled: bool,
    depends_on: Vec<&'a str>,
    values: Value,
}

impl Plan {
    pub async fn run(self) -> Result<()> {
        let parse_facts = |text: &[u8]| {
            let facts = farside_manifest::parse_document(text)?;
            ensure!(facts.is_object(), "it must hold a map, such as nodeCount: 3");
            Ok(facts)
        };
        let facts = self.facts.map(|file| read_file(&file, parse_facts)).transpose()?;
        let read = async {
            let files = Files::load(&self.package).await?;
            let package = Package::read(&files, &self.identity.identity.hints())?;
            anyhow::Ok((settings(&package, facts.as_ref(), &[], &Stored::default())?, package))
        };
        let (settings, package) = read.await.with_context(|| display_name(&self.package))?;
        let mut warnings = package.contents.warnings.clone();
        if package.needs_facts() && facts.is_none() {
            warnings
                .push("what metadata.yaml computes from a site is left out; give --facts".into());
        }
        let name_at = |at: &usize| package.releases[*at].name.as_str();
        let releases = package.releases.iter().zip(&settings);
        let releases = releases.map(|(release, setting)| PlannedRelease {
            name: &release.name,
            release_name: &release.release_name,
            namespace: &release.namespace,
            chart: &release.wanted.name,
            enabled: setting.enabled,
            depends_on: release.depends_on.iter().map(name_at).collect(),
            values: setting.values(release),
        });
        let contents = &package.contents;
        let plan = Planned {
            name: &contents.application,
            version: &contents.version,
            format: contents.format,
            releases: releases.collect(),
            warnings,
        };
        self.output.print(&plan, || {
            plan.warnings.iter().for_each(warn);
            let rows = plan.releases.iter().map(|r| {
                let after = r.depends_on.join(",");
                cells([&r.name, &r.namespace, &r.release_name, &r.chart, &r.enabled, &after])
            });
            let table = table(["NAME", "NAMESPACE", "RELEASE", "CHART", "ENABLED", "AFTER"], rows);
            format!("{} {}, in {} form\n\n{table}", plan.name, plan.version, plan.format)
        })
    }
}
