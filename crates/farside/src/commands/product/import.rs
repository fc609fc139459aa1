//! `farside product import`.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use farside_api::Object;
use farside_manifest::to_yaml;
use farside_products::import::{self, Imported};
use serde_json::json;

use crate::commands::files::{none_of, read_objects};
use crate::output::{Format, Output, print, printable};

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
    output: Output,
}

impl Args {
    pub(super) fn run(self) -> Result<()> {
        let (mut all, pattern) = (Vec::new(), import::pattern().map_err(|why| anyhow!(why))?);
        let objects = if self.files.is_empty() { Vec::new() } else { read_objects(&self.files)? };
        for (theirs, document) in objects.iter().filter(|(object, _)| import::is_instance(object)) {
            let convert = || {
                let imported = import::instance(theirs).map_err(|why| anyhow!(why))?;
                let name = theirs.name();
                ensure!(
                    farside_api::is_label(name) && name.len() <= 24,
                    "metadata.name must have up to 24 lower-case letters, digits and inner dashes"
                );
                let spec = Object::from_value(imported.manifest.clone())?.spec()?;
                pattern
                    .order(name, theirs.namespace(), &spec)
                    .map_err(|why| anyhow!("as a ProductInstance: {why}"))?;
                anyhow::Ok(imported)
            };
            all.push((document.origin.clone(), convert().context(document.origin.clone())?));
        }
        ensure!(
            self.files.is_empty() || !all.is_empty(),
            none_of(&self.files, format_args!("CNEInstance or BNKGatewayClass of k8s.f5.com"))
        );
        if let Some(file) = &self.manifest {
            let mut versions: std::collections::BTreeSet<_> = all
                .iter()
                .map(|(_, own)| own.manifest["spec"]["version"].as_str().map(String::from))
                .collect();
            versions.extend(versions.is_empty().then_some(None));
            for version in versions {
                let convert = || {
                    import::product(&std::fs::read(file)?, version.as_deref())
                        .map_err(|why| anyhow!(why))
                };
                all.insert(
                    0,
                    (
                        file.display().to_string(),
                        convert().with_context(|| file.display().to_string())?,
                    ),
                );
            }
            eprintln!(
                "note: F5's charts are not public, so the keys of each component's values are guesses; check them"
            );
        } else {
            eprintln!("note: an instance needs its Product, which --manifest makes");
        }
        for (origin, Imported { unplaced, .. }) in
            all.iter().filter(|(_, own)| !own.unplaced.is_empty())
        {
            eprintln!(
                "warning: {}",
                printable(&format!("{origin}: there is no place for {}", unplaced.join(", ")))
            );
        }
        let manifests: Vec<_> = all.into_iter().map(|(_, own)| own.manifest).collect();
        print(&match self.output.format {
            Some(Format::Json) => {
                format!("{:#}", json!({"apiVersion": "v1", "kind": "List", "items": manifests}))
            }
            _ => manifests.iter().map(to_yaml).collect::<Result<Vec<_>, _>>()?.join("---\n"),
        })
    }
}
