//! `farside nf convert`.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use farside_api::{ObjectRef, kinds};
use farside_nf::conversion::{Version, check, convert, extract};

use crate::input::read_objects;
use crate::output::{OutputArgs, print_manifests, warn};

#[derive(clap::Args)]
pub struct Args {
    /// A file, a folder or -; may repeat. Objects of other kinds are passed on as they are
    #[arg(short, long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The version to convert to
    #[arg(long, value_enum)]
    to: Target,
    /// Move the fields that v1alpha2 lacks into an NFConfig, and not an annotation
    #[arg(long)]
    extract: bool,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Target {
    V1alpha1,
    V1alpha2,
}

pub(super) fn run(args: &Args) -> Result<()> {
    if args.extract && args.to == Target::V1alpha1 {
        let conflict = clap::error::ErrorKind::ArgumentConflict;
        clap::Error::raw(conflict, "--extract needs --to v1alpha2\n").exit();
    }
    let to = if args.to == Target::V1alpha1 { Version::V1alpha1 } else { Version::V1alpha2 };
    let objects = read_objects(&args.files)?;
    let mut converted = Vec::new();
    let has_function = objects.iter().any(|(object, _)| object.gvk().is(&kinds::NF_DEPLOYMENT));
    if !objects.is_empty() && !has_function {
        warn("the input holds no NFDeployment of workload.nephio.org, so nothing was converted");
    }
    for (object, document) in &objects {
        if !object.gvk().is(&kinds::NF_DEPLOYMENT) {
            converted.push(document.value.clone());
            continue;
        }
        let outcome = check(&document.value).and_then(|()| match document.value.clone() {
            value if args.extract => extract(value),
            value => Ok((convert(value, to)?, None)),
        });
        let (function, config) = outcome
            .map_err(|why| anyhow!("{}: {}: {why}", document.origin, object.object_ref()))?;
        if let Some(name) = config.as_ref().map(ObjectRef::from_manifest) {
            let is_taken = objects.iter().any(|(other, _)| other.object_ref() == name);
            ensure!(!is_taken, "{}: the input holds {name} already; rename that", document.origin);
        }
        converted.extend([function].into_iter().chain(config));
    }
    match args.output.format {
        Some(_) => args.output.print(&converted, String::new),
        None => print_manifests(&converted, None),
    }
}
