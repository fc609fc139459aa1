//! `farside release build`: the pinned programs, an agent, the operator, and the user's images and manifests.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use farside_api::release::Application;
use farside_api::{GoDuration, ObjectRef, kinds};
use farside_artifacts::{Program, ReleaseBuilder, busybox_image};
use farside_node::PAUSE_IMAGE;
use serde_json::json;

use super::{ReleaseFolder, operator};
use crate::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// The Release's name
    name: String,
    #[command(flatten)]
    folder: ReleaseFolder,
    /// The farside binary that nodes run [default: this one]
    #[arg(long, value_name = "FILE")]
    agent: Option<PathBuf>,
    /// That binary's version
    #[arg(long, value_name = "VERSION", default_value = env!("CARGO_PKG_VERSION"))]
    agent_version: String,
    /// The minor version of Kubernetes: 1.32, 1.33 or 1.34 [default: 1.34]
    #[arg(long, value_name = "MINOR", env = "FARSIDE_KUBERNETES")]
    kubernetes: Option<String>,
    /// The minor version of etcd: 3.4, or on Debian 3.5 [default: the newest]
    #[arg(long, value_name = "MINOR", env = "FARSIDE_ETCD")]
    etcd: Option<String>,
    /// Its serial number, which orders Releases; a node refuses a lower one than it has run [default: the time, in seconds]
    #[arg(long, value_parser = clap::value_parser!(u64).range(..1 << 53))]
    serial: Option<u64>,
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
    /// Leave out the operator, and Nephio's CRDs
    #[arg(long)]
    no_operator: bool,
    /// A namespace at the site whose Flux objects act with the operator's own rights; may repeat
    #[arg(long = "trusted-namespace", value_name = "NAMESPACE", conflicts_with = "no_operator")]
    trusted: Vec<String>,
}

fn pair<T: std::str::FromStr>(text: &str) -> Result<(T, PathBuf), &'static str> {
    let pair = text.split_once('=').and_then(|(key, file)| Some((key.parse().ok()?, file.into())));
    pair.ok_or("write it as the help shows, with an = between the two")
}

pub(super) async fn run(args: Args) -> Result<()> {
    ensure!(
        args.name.split('.').all(farside_api::is_dns_label),
        "a Release's name has lower-case letters, digits, dashes and dots"
    );
    let mut builder = ReleaseBuilder::new(args.folder.blobs())?;
    // The user's files come first, so that a mistake is found before any download.
    args.manifests.iter().try_for_each(|(stage, file)| builder.add_manifests(*stage, file))?;
    args.images.iter().try_for_each(|(name, file)| builder.add_image(name, file))?;
    args.bootstrap.iter().try_for_each(|(path, file)| builder.add_bootstrap_file(path, file))?;
    args.cloud_providers.iter().try_for_each(|file| builder.add_cloud_provider(file))?;
    builder.set_storage(&args.storage, &args.migrations)?;
    args.ongoing.iter().try_for_each(|file| builder.add_ongoing_manifests(file))?;
    if let Some(version) = args.os_version {
        builder.set_os(version, args.os)?;
    }
    let programs = builder.add_programs(args.kubernetes.as_deref(), args.etcd.as_deref()).await?;
    let agent = args.agent.map_or_else(std::env::current_exe, Ok)?;
    if !args.no_operator {
        let name = operator::operator_image(&args.name);
        let image = crate::commands::image::build(&agent, &programs)?;
        builder.prepend_image(&name, &image.archive(&name)?)?;
        let manifests = operator::manifests(&args.name, &args.trusted, &programs).await?;
        builder.set_operator_manifests(&manifests)?;
    }
    let busybox = std::fs::read(programs.path(Program::Busybox)?)?;
    builder.prepend_image(PAUSE_IMAGE, &busybox_image(PAUSE_IMAGE, &busybox)?)?;
    builder.set_agent(args.agent_version, &agent)?;
    let mut spec = builder.spec;
    spec.serial = args.serial.unwrap_or_else(|| jiff::Timestamp::now().as_second().unsigned_abs());
    spec.deadline = args.deadline;
    for (name, version) in args.applications {
        spec.applications.push(Application { name, version: version.display().to_string() });
    }
    let name = ObjectRef::new(kinds::RELEASE, "", &args.name);
    args.folder.write(&name.manifest(json!({"spec": spec})))?;
    let folder = args.folder.dir.display();
    let kubernetes = spec.kubernetes.version;
    print(&format!("Built {} in {folder}, with Kubernetes {kubernetes}; sign it next", args.name))
}
