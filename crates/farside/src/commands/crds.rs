//! `farside crds`.

use anyhow::Result;
use farside_api::{farside_crds, flux_crds, nephio_crds, product_crds};
use farside_manifest::to_yaml;
use serde_json::json;

use crate::output::{Format, Output, print};

#[derive(clap::Args)]
pub struct Args {
    /// Print the API reference page instead
    #[arg(long, conflicts_with = "format")]
    markdown: bool,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args) -> Result<()> {
    if args.markdown {
        return print(&super::reference::page(
            &[nephio_crds(), farside_crds(), product_crds()].concat(),
        ));
    }
    let crds =
        [farside_crds(), product_crds(), farside_api::gnmic::crds(), nephio_crds(), flux_crds()]
            .concat();
    print(&match args.output.format {
        Some(Format::Json) => serde_json::to_string_pretty(
            &json!({"apiVersion": "v1", "kind": "List", "items": crds}),
        )?,
        Some(Format::Yaml) | None => {
            crds.iter().map(to_yaml).collect::<Result<Vec<_>, _>>()?.join("---\n")
        }
    })
}
