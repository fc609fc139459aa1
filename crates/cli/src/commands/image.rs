//! `farside image`: this program with helm and kustomize, as the hub, the operator, the agent and
//! the collector all run.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use farside_api::app::ImageName;
use farside_api::{Object, ObjectRef, kinds};
use farside_artifacts::{Image, Mirrors, Programs, farside_image, pull_image};
use farside_fetch::Fetcher;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use crate::output::print;
use crate::tools::ENGINE_PROGRAMS;

pub const DEFAULT_NAME: &str = concat!("localhost/farside/farside:", env!("CARGO_PKG_VERSION"));
/// Where distributions keep the public CAs, which the engine needs for its sources.
const AUTHORITIES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("to").required(true).multiple(true).args(["out", "push", "root"]))]
pub struct Args {
    /// The image's name
    #[arg(long, default_value = DEFAULT_NAME)]
    name: String,
    /// Write it to this OCI archive
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Push it to its name's registry, with the login in Docker's config.json
    #[arg(long)]
    push: bool,
    /// Speak plain HTTP to that registry
    #[arg(long, requires = "push")]
    insecure: bool,
    /// Write its files into this folder, for a Dockerfile to copy
    #[arg(long, value_name = "FOLDER")]
    root: Option<PathBuf>,
}

pub fn build(farside: &Path, programs: &Programs) -> Result<Image> {
    let authorities = AUTHORITIES.map(Path::new).into_iter().find(|file| file.is_file());
    let authorities = authorities
        .context("this machine has no bundle of CA certificates for the image; install one")?;
    let mut files = vec![("etc/ssl/certs/ca-certificates.crt".to_owned(), authorities)];
    for tool in ENGINE_PROGRAMS {
        files.push((format!("bin/{}", tool.name()), programs.path(tool)?));
    }
    farside_image(farside, &files)
        .with_context(|| format!("cannot put {} in an image", farside.display()))
}

/// Writes a registry's image as an OCI archive in `scratch`.
pub async fn pull(name: &str, insecure: bool, scratch: &Path) -> Result<PathBuf> {
    let parsed =
        ImageName::parse(name).map_err(|why| anyhow!("there is no such file, and {why}"))?;
    let blobs = farside_artifacts::Blobs::at(scratch);
    let archive = scratch.join("image.tar");
    let image = farside_api::app::Image { name: name.into(), insecure, ..Default::default() };
    let root = pull_image(&Fetcher::default(), &image, docker_login(&parsed), &blobs).await?;
    blobs.export(&root, name, std::fs::File::create(&archive)?)?;
    Ok(archive)
}

/// The caller's login to an image's registry, as the engine takes a Secret's.
fn docker_login(image: &ImageName) -> Option<std::sync::Arc<Object>> {
    let folder = std::env::var_os("DOCKER_CONFIG")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".docker")))?;
    let config = std::fs::read_to_string(folder.join("config.json")).ok()?;
    farside_cluster::registry_login(&config, image.repository)?;
    let data = Some([(".dockerconfigjson".into(), ByteString(config.into()))].into());
    let metadata = ObjectRef::new(kinds::SECRET, "", "config.json").metadata();
    Object::from_value(json!(Secret { metadata, data, ..Default::default() })).ok().map(Into::into)
}

pub async fn run(args: Args) -> Result<()> {
    let name = ImageName::parse(&args.name).map_err(|why| anyhow!("--name: {why}"))?;
    let image = build(
        &std::env::current_exe()?,
        &Programs::get(&Mirrors::from_env()?, &ENGINE_PROGRAMS).await?,
    )?;
    if let Some(file) = &args.out {
        std::fs::write(file, image.archive(&args.name)?)
            .with_context(|| format!("cannot write {}", file.display()))?;
        print(&format!("Wrote {} to {}", args.name, file.display()))?;
    }
    if let Some(folder) = &args.root {
        tar::Archive::new(&image.layer[..])
            .unpack(folder)
            .with_context(|| format!("cannot write in {}", folder.display()))?;
    }
    if args.push {
        let registry =
            Fetcher::default().registry(name.repository, args.insecure, docker_login(&name));
        let push = async { image.push(registry?, name.reference).await };
        push.await.with_context(|| format!("cannot push {}", args.name))?;
        print(&format!("Pushed {}", args.name))?;
    }
    Ok(())
}
