//! `farside collector`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use farside_cli::signals::ShutdownSignal;
use farside_collector::Collector;

#[derive(clap::Args)]
pub struct Args {
    /// A file in gnmic's form, with an api-server, or with targets, subscriptions and outputs
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Log, whatever the file says
    #[arg(long)]
    log: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let mut stop = ShutdownSignal::listen()?;
    let run = async {
        let collector =
            Collector::read(farside_manifest::parse_document(&std::fs::read(&args.config)?)?)?;
        if args.log || collector.logs() {
            farside_cli::output::init_logging();
        }
        collector.run(stop.received()).await
    };
    run.await.with_context(|| args.config.display().to_string())
}
