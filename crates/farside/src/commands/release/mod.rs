//! `farside release`. A Release is built in a folder: `release.yaml`, and its files in `blobs`.

mod archive;
mod build;
mod contents;
mod operator;
mod push;

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use farside_api::release::ReleaseSpec;
use farside_api::{Object, kinds};
use farside_artifacts::{Blobs, ReleaseKey};
use farside_manifest::{parse_document, to_yaml};
use serde_json::json;

pub use self::operator::operator_image;
use crate::connection::Connection;
use crate::output::print;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a signing key, and its public half in FILE.pub; keep the first away from the hub
    Keygen {
        /// The private key's file, which must not exist
        file: PathBuf,
    },
    /// Gather what a node runs into a folder
    Build(Box<build::Args>),
    /// Sign the Release in a folder
    Sign {
        #[command(flatten)]
        folder: Folder,
        /// The private key
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
    },
    /// Copy a signed Release and its files to the hub
    Push(Folder),
    /// Write a signed Release and its files as one file
    Export {
        #[command(flatten)]
        folder: Folder,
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
pub struct Folder {
    /// The Release's folder
    #[arg(long)]
    dir: PathBuf,
}

impl Folder {
    fn file(&self) -> PathBuf {
        self.dir.join("release.yaml")
    }

    fn blobs(&self) -> Blobs {
        Blobs::at(&self.dir.join("blobs"))
    }

    fn read(&self) -> Result<Object> {
        let read = || {
            let document = parse_document(&std::fs::read(self.file())?)?;
            ensure!(document.is_object(), "it holds no Release; run `farside release build`");
            let release = Object::from_value(document)?;
            ensure!(
                release.name().split('.').all(farside_api::is_label),
                "metadata.name is missing, or is not a valid name"
            );
            let kind = release.type_of();
            ensure!(
                kind.is(&kinds::RELEASE),
                "it is not a Release of {}",
                kinds::RELEASE.api_version
            );
            ensure!(
                kind == kinds::RELEASE,
                "it is of {}, so a later Farside wrote it; open it with that one",
                kind.api_version
            );
            let (spec, unknown) = release.spec_and_unknown_fields::<ReleaseSpec>()?;
            ensure!(
                unknown.is_empty(),
                "a Release has no {}; remove that, or if a later Farside wrote it, open it with that one",
                unknown.join(", ")
            );
            ensure!(spec.agent_file().is_some(), "spec.agent lacks {}", ReleaseSpec::AGENT_FILE);
            ensure!(
                spec.os.is_none_or(|os| os.files.len() == usize::from(os.driver.is_some())),
                "spec.os must have a driver and one file, or neither"
            );
            Ok(release)
        };
        read().with_context(|| format!("cannot use {}", self.file().display()))
    }

    fn write(&self, release: &impl serde::Serialize) -> Result<()> {
        let mut release = json!(release);
        farside_cluster::drop_nulls(&mut release);
        farside_node::write_private(self.file(), to_yaml(&release)?).map(drop)
    }
}

pub async fn run(command: Command, connection: &Connection) -> Result<()> {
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

fn sign(folder: &Folder, key: &Path) -> Result<()> {
    let (key, mut release) = (read_key(key)?, folder.read()?);
    // What is signed must be what the API server will store.
    let mut spec = json!(release.spec::<ReleaseSpec>()?);
    farside_cluster::drop_nulls(&mut spec);
    spec["signature"] = json!(key.sign(release.name(), &spec));
    release.body["spec"] = spec;
    folder.write(&release)?;
    print(&format!("Signed {} with {}", release.name(), key.public()))
}
