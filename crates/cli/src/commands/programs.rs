//! `farside programs`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use farside_artifacts::{Mirrors, Program, Programs};

use crate::output::{OutputArgs, table};

#[derive(clap::Args)]
pub struct Args {
    /// Also keep the package files in this folder, for use as FARSIDE_PACKAGES with no network
    #[arg(long, value_name = "FOLDER")]
    save: Option<PathBuf>,
    #[command(flatten)]
    output: OutputArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let supply = args.save.into_iter().fold(Mirrors::from_env()?, Mirrors::saving_packages_to);
    let programs = Programs::get(&supply, &Program::all().collect::<Vec<_>>()).await?;
    let paths: BTreeMap<_, _> =
        programs.iter().map(|(program, path)| (program.name(), path)).collect();
    let rows = paths.iter().map(|(name, path)| [name.to_string(), path.display().to_string()]);
    args.output.print(&paths, || table(["PROGRAM", "PATH"], rows))
}
