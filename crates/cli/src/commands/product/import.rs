//! `farside product import`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use farside_api::Object;
use farside_products::import::{self};

use crate::input::{not_found_in, read_file, read_objects};
use crate::output::{OutputArgs, print_manifests, warn};

#[derive(clap::Args)]
pub struct Args {
    /// A file or folder of CNEInstances or BNKGatewayClasses, or - for standard input; may repeat
    #[arg(
        short = 'f',
        long = "filename",
        value_name = "FILE",
        required_unless_present = "manifest"
    )]
    files: Vec<PathBuf>,
    /// F5's version manifest, its chart, or a CNEManifest, which becomes the Product
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
    #[command(flatten)]
    output: OutputArgs,
}

impl Args {
    pub(super) fn run(self) -> Result<()> {
        let mut all = Vec::new();
        let pattern = import::pattern()?;
        let objects = if self.files.is_empty() { Vec::new() } else { read_objects(&self.files)? };
        for (theirs, document) in objects.iter().filter(|(object, _)| import::is_instance(object)) {
            let convert = || {
                let imported = import::instance(theirs)?;
                let name = theirs.name();
                super::check_instance_name(name)?;
                let spec = Object::from_value(imported.manifest.clone())?.spec()?;
                pattern.resolve(name, theirs.namespace(), &spec).context("as a ProductInstance")?;
                anyhow::Ok(imported)
            };
            all.push((document.origin.clone(), convert().context(document.origin.clone())?));
        }
        let wanted = "CNEInstance or BNKGatewayClass of k8s.f5.com";
        ensure!(self.files.is_empty() || !all.is_empty(), not_found_in(&self.files, wanted));
        if let Some(file) = &self.manifest {
            let versions = all.iter().map(|(_, one)| one.manifest["spec"]["version"].as_str());
            let mut versions = BTreeSet::from_iter(versions.map(|text| text.map(String::from)));
            versions.extend(versions.is_empty().then_some(None));
            for version in versions {
                let product =
                    read_file(file, |bytes| Ok(import::product(bytes, version.as_deref())?))?;
                all.insert(0, (file.display().to_string(), product));
            }
            eprintln!(
                "note: F5's charts are not public, so the keys of each component's values are guesses; check them"
            );
        } else {
            eprintln!("note: an instance needs its Product, which --manifest makes");
        }
        for (origin, imported) in all.iter().filter(|(_, one)| !one.unplaced.is_empty()) {
            warn(format!("{origin}: there is no place for {}", imported.unplaced.join(", ")));
        }
        let manifests: Vec<_> = all.into_iter().map(|(_, imported)| imported.manifest).collect();
        print_manifests(&manifests, self.output.format)
    }
}
