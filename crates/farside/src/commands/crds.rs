//! `farside crds`.

use anyhow::Result;
use farside_api::{farside_crds, flux_crds, nephio_crds};
use farside_manifest::to_yaml;
use serde_json::json;

use crate::output::{Format, Output, print};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args) -> Result<()> {
    let crds = [farside_crds(), nephio_crds(), flux_crds()].concat();
    print(&match args.output.format {
        Some(Format::Json) => serde_json::to_string_pretty(
            &json!({"apiVersion": "v1", "kind": "List", "items": crds}),
        )?,
        Some(Format::Yaml) | None => {
            crds.iter().map(to_yaml).collect::<Result<Vec<_>, _>>()?.join("---\n")
        }
    })
}
