//! What a user adds to a Release: an OS, images, and the files of each stage.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use farside_api::GoDuration;
use farside_api::release::{
    Application, CloudProvider, File, Manifests, OperatingSystem, OsDriver, ReleaseSpec,
};
use serde::Deserialize;

#[derive(clap::Args)]
pub(super) struct Contents {
    /// The IMAGE_VERSION, or else VERSION_ID, that a node's /etc/os-release must have
    #[arg(long, value_name = "VERSION")]
    os_version: Option<String>,
    /// That OS itself, and what installs it: slots (a .tar.gz), bootc (an OCI archive) or rauc (a bundle)
    #[arg(long, value_name = "DRIVER=FILE", requires = "os_version", value_parser = pair::<String>)]
    os: Option<(String, PathBuf)>,
    /// An OCI archive for every node to load; may repeat
    #[arg(long = "image", value_name = "NAME=FILE", value_parser = pair::<String>)]
    images: Vec<(String, PathBuf)>,
    /// A file of manifests to apply, after those of lower stages; may repeat
    #[arg(long, value_name = "STAGE=FILE", value_parser = pair::<u32>)]
    manifests: Vec<(u32, PathBuf)>,
    /// A file to write on each node, with ${variables} filled in; may repeat
    #[arg(long, value_name = "PATH=FILE", value_parser = pair::<String>)]
    bootstrap: Vec<(String, PathBuf)>,
    /// A YAML file with a cloud provider's name, keys, check and manifests; may repeat
    #[arg(long = "cloud-provider", value_name = "FILE")]
    cloud_providers: Vec<PathBuf>,
    /// Manifests of storage settings; may repeat
    #[arg(long, value_name = "FILE")]
    storage: Vec<PathBuf>,
    /// A Job that each site runs once, known by its file's name; may repeat
    #[arg(long = "migration", value_name = "FILE")]
    migrations: Vec<PathBuf>,
    /// Manifests of the data plane's ongoing objects, applied last; may repeat
    #[arg(long, value_name = "FILE")]
    ongoing: Vec<PathBuf>,
    /// The version to update a platform-managed application to; may repeat
    #[arg(long = "application", value_name = "NAME=VERSION", value_parser = pair::<String>)]
    applications: Vec<(String, PathBuf)>,
    /// How long each step of an upgrade may take before it fails [default: 10m]
    #[arg(long)]
    deadline: Option<GoDuration>,
}

/// Its two files are named from its own folder.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ProviderFile {
    name: String,
    keys: Vec<String>,
    check: PathBuf,
    manifests: PathBuf,
}

fn pair<T: std::str::FromStr>(text: &str) -> Result<(T, PathBuf), &'static str> {
    let pair = text.split_once('=').and_then(|(key, file)| Some((key.parse().ok()?, file.into())));
    pair.ok_or("write it as the help shows, with an = between the two")
}

impl Contents {
    /// `add` stores a file under a name.
    pub fn add_to(
        self,
        spec: &mut ReleaseSpec,
        add: impl Fn(&str, &Path) -> Result<File>,
    ) -> Result<()> {
        let objects = |file: &PathBuf, is_job: bool| {
            let found = farside_manifest::read_inputs(std::slice::from_ref(file))?;
            ensure!(!found.is_empty(), "{} holds no object", file.display());
            ensure!(
                !is_job || (found.len() == 1 && found[0].value["kind"] == "Job"),
                "{} must hold one Job",
                file.display()
            );
            add(&file.file_name().unwrap_or_default().to_string_lossy(), file)
        };
        let all = |files: &[PathBuf], is_job| {
            files.iter().map(|file| objects(file, is_job)).collect::<Result<Vec<_>>>()
        };
        for (stage, file) in &self.manifests {
            spec.manifests.push(Manifests { stage: *stage, file: objects(file, false)? });
        }
        for (name, file) in &self.images {
            spec.images.push(add(name, file)?);
        }
        for (path, file) in &self.bootstrap {
            ensure!(path.starts_with('/'), "--bootstrap: {path} must be a whole path on the node");
            std::fs::read_to_string(file)
                .with_context(|| format!("{} must be text", file.display()))?;
            spec.bootstrap.push(add(path, file)?);
        }
        for file in &self.cloud_providers {
            let read = || farside_manifest::parse_as(&std::fs::read(file)?)?.context("it is empty");
            let ProviderFile { name, keys, check, manifests } =
                read().with_context(|| file.display().to_string())?;
            let [check, manifests] =
                [check, manifests].map(|own| file.parent().unwrap_or(file).join(own));
            spec.cloud_providers.push(CloudProvider {
                name,
                keys,
                check: objects(&check, true)?,
                manifests: objects(&manifests, false)?,
            });
        }
        (spec.storage, spec.migrations, spec.ongoing) =
            (all(&self.storage, false)?, all(&self.migrations, true)?, all(&self.ongoing, false)?);
        let names: std::collections::BTreeSet<_> =
            spec.migrations.iter().map(|migration| &migration.name).collect();
        ensure!(
            names.len() == spec.migrations.len(),
            "two migrations have one file name, by which each is known; rename one"
        );
        spec.applications = self
            .applications
            .into_iter()
            .map(|(name, version)| Application { name, version: version.display().to_string() })
            .collect();
        let (mut driver, mut files) = (None, Vec::new());
        if let Some((name, file)) = self.os {
            driver = Some(
                OsDriver::deserialize(serde_json::Value::from(name))
                    .ok()
                    .context("--os: the driver must be slots, bootc or rauc")?,
            );
            files.push(add("os", &file)?);
        }
        spec.os = self.os_version.map(|version| OperatingSystem { version, driver, files });
        spec.deadline = self.deadline;
        Ok(())
    }
}
