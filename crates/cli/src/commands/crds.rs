//! `farside crds`.

use anyhow::Result;
use farside_api::{farside_crds, flux_crds, gnmic, nephio_crds, product_crds};

use crate::output::{OutputArgs, print, print_manifests};

#[derive(clap::Args)]
pub struct Args {
    /// Print the API reference page instead
    #[arg(long, conflicts_with = "format")]
    markdown: bool,
    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: &Args) -> Result<()> {
    if args.markdown {
        let documented = [nephio_crds(), farside_crds(), product_crds()].concat();
        return print(&super::api_reference::page(&documented));
    }
    let crds = [farside_crds(), product_crds(), gnmic::crds(), nephio_crds(), flux_crds()];
    print_manifests(&crds.concat(), args.output.format)
}
