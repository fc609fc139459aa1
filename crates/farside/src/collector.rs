//! `farside collector`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use farside_cli::output::{init_logging_at, warn};
use farside_cli::signals::ShutdownSignal;
use farside_collector::{Collector, Findings};
use tracing::Level;

#[derive(clap::Args)]
pub struct Args {
    /// A file in gnmic's form, with an api-server, or with targets, subscriptions and outputs
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Log, whatever the file says
    #[arg(long)]
    log: bool,
    /// List what it would refuse or ignore in the file, and start nothing; exits 1 if anything is refused
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let mut stop = ShutdownSignal::listen()?;
    let run = async {
        let collector =
            Collector::read(farside_manifest::parse_document(&std::fs::read(&args.config)?)?)?;
        if args.dry_run {
            return report(collector.check());
        }
        init_logging_at(if args.log || collector.logs() { Level::INFO } else { Level::WARN });
        collector.run(stop.received()).await
    };
    run.await.with_context(|| args.config.display().to_string())
}

fn report(Findings { refusals, warnings }: Findings) -> Result<()> {
    warnings.into_iter().for_each(warn);
    ensure!(refusals.is_empty(), "these would be refused:\n{}", refusals.join("\n"));
    println!("Nothing would be refused");
    Ok(())
}
