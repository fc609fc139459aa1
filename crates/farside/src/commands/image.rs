//! `farside image`.

use std::path::PathBuf;

use anyhow::{Context, Result};

pub const DEFAULT_NAME: &str = concat!("localhost/farside/agent:", env!("CARGO_PKG_VERSION"));

#[derive(clap::Args)]
pub struct Args {
    /// The OCI archive to write
    #[arg(long, value_name = "FILE")]
    save: PathBuf,
    /// The image's name
    #[arg(long, default_value = DEFAULT_NAME)]
    name: String,
}

pub fn run(args: &Args) -> Result<()> {
    let archive = farside_artifacts::farside_image(&args.name, &std::env::current_exe()?, &[])
        .context("cannot read this program and its libraries")?;
    std::fs::write(&args.save, archive)
        .with_context(|| format!("cannot write {}", args.save.display()))
}
