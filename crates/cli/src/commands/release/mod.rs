//! `farside release`. A Release is built in a folder: `release.yaml`, and its files in `blobs`.

mod archive;
mod build;
mod operator;
mod push;

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use farside_api::Object;
use farside_api::release::ReleaseSpec;
use farside_artifacts::{Blobs, PublicKey, ReleaseKey};
use farside_manifest::to_yaml;
use serde_json::json;

pub use self::operator::operator_image;
use crate::connection::ClusterArgs;
use crate::output::print;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a signing key, and its public key in FILE.pub; keep the signing key away from the hub
    Keygen {
        /// The private key's file, which must not exist
        file: PathBuf,
    },
    /// Build a Release in a folder
    Build(Box<build::Args>),
    /// Sign the Release in a folder
    Sign {
        #[command(flatten)]
        folder: ReleaseFolder,
        /// The private key
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
    },
    /// Copy a signed Release and its files to the hub
    Push(ReleaseFolder),
    /// Write a signed Release and its files as one file
    Export {
        #[command(flatten)]
        folder: ReleaseFolder,
        /// The file to write
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Check an exported Release, and push it to the hub
    Import {
        /// What `release export` wrote
        file: PathBuf,
        /// Only unpack it, in this folder
        #[arg(long, value_name = "FOLDER")]
        dir: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
pub struct ReleaseFolder {
    /// The Release's folder
    #[arg(long)]
    dir: PathBuf,
}

impl ReleaseFolder {
    fn file(&self) -> PathBuf {
        self.dir.join("release.yaml")
    }

    fn blobs(&self) -> Blobs {
        Blobs::at(&self.dir.join("blobs"))
    }

    fn read(&self) -> Result<Object> {
        let read = || farside_artifacts::parse_release(&std::fs::read(self.file())?);
        read().with_context(|| format!("cannot use {}", self.file().display()))
    }

    /// The Release and its spec, if the key that it names has signed it.
    fn read_verified(&self) -> Result<(Object, ReleaseSpec)> {
        let release = self.read()?;
        // The signature covers the spec as it is written, and not as it decodes.
        let signed = &release.body["spec"];
        let spec =
            PublicKey::from_release(release.name(), signed)?.verify(release.name(), signed)?;
        Ok((release, spec))
    }

    fn write(&self, release: &impl serde::Serialize) -> Result<()> {
        let mut release = json!(release);
        farside_cluster::drop_nulls(&mut release);
        farside_node::write_private(self.file(), to_yaml(&release)?).map(drop)
    }
}

pub async fn run(command: Command, connection: &ClusterArgs) -> Result<()> {
    match command {
        Command::Keygen { file } => keygen(&file),
        Command::Build(args) => build::run(*args).await,
        Command::Export { folder, out } => archive::export(&folder, &out),
        Command::Import { file, dir } => archive::import(&file, dir.as_deref(), connection).await,
        Command::Sign { folder, key } => sign(&folder, &key),
        Command::Push(folder) => push::run(&folder, connection).await,
    }
}

fn keygen(file: &Path) -> Result<()> {
    let key = ReleaseKey::generate()?;
    let public = ReleaseKey::parse(&key)?.public();
    let created = std::fs::create_dir_all(file.parent().unwrap_or(file)).and_then(|()| {
        std::fs::File::options().write(true).create_new(true).mode(0o600).open(file)
    });
    let mut private =
        created.with_context(|| format!("cannot create {}; name a new file", file.display()))?;
    private.write_all(key.as_bytes())?;
    private.sync_all()?;
    std::fs::write(file.with_added_extension("pub"), format!("{public}\n"))?;
    print(&public.to_string())
}

pub(super) fn read_key(file: &Path) -> Result<ReleaseKey> {
    let text = std::fs::read_to_string(file).map_err(anyhow::Error::from);
    text.and_then(|text| ReleaseKey::parse(&text))
        .with_context(|| format!("cannot use {}", file.display()))
}

fn sign(folder: &ReleaseFolder, key: &Path) -> Result<()> {
    let key = read_key(key)?;
    let mut release = folder.read()?;
    // What is signed must be what the API server will store.
    let mut spec = json!(release.spec::<ReleaseSpec>()?);
    farside_cluster::drop_nulls(&mut spec);
    spec["signature"] = json!(key.sign(release.name(), &spec));
    release.body["spec"] = spec;
    folder.write(&release)?;
    print(&format!("Signed {} with {}", release.name(), key.public()))
}
