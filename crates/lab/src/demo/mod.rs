//! `farside demo`: the guided tour.

mod sources;
mod terminal;
mod tour;

use std::path::PathBuf;

use anyhow::Result;
use farside_cli::commands::sandbox::{
    SandboxOptions, console_hint, shell_exports, usage_hint, with_sandbox,
};
use farside_cli::output::{print, shell_quote};
use farside_cli::signals::ShutdownSignal;
use farside_sandbox::Layout;

use self::terminal::{Terminal, heading};

#[derive(clap::Args)]
pub struct Args {
    /// The sandbox's folder, which is kept [default: a temporary one]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Tear the sandbox down when the tour ends
    #[arg(long, conflicts_with = "detach")]
    exit: bool,
    /// Return when the tour ends, and leave the sandbox running
    #[arg(long)]
    detach: bool,
    /// Take the short tour of a hub alone, which needs no root
    #[arg(long)]
    hub_only: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let mut stop = ShutdownSignal::listen()?;
    let sites = match farside_sandbox::privilege(&std::env::current_exe()?) {
        _ if args.hub_only => 0,
        Ok(_) => 2,
        Err(lack) => {
            print(&format!(
                "This machine cannot run pods: {lack:#}.\nThe tour shows what a hub alone can do."
            ))?;
            0
        }
    };
    heading(if sites == 0 {
        "Start a hub"
    } else {
        "Start a hub, and two bare nodes that each enrol with a token and become a cluster"
    })?;
    let folder = args.dir.as_deref().map_or("\"$(mktemp -d)\"".into(), shell_quote);
    print(&format!("$ farside sandbox up --dir {folder} --sites {sites}"))?;

    let mut is_over = false;
    let tour = async |layout: &Layout| {
        print(&format!("$ {}\n$ cd {}", shell_exports(layout), shell_quote(layout.root())))?;
        let terminal = Terminal::new(layout).await?;
        if sites == 0 {
            tour::hub_alone(&terminal).await?
        } else {
            tour::fleet(&terminal).await?
        }
        heading("That is the tour")?;
        if args.detach {
            print(&usage_hint(layout))?;
        } else if !args.exit {
            print(&format!(
                "Look around from another terminal:\n  {}\n{}\nCtrl-C tears the sandbox down.",
                shell_exports(layout),
                console_hint(layout)
            ))?;
            is_over = true;
            std::future::pending::<()>().await;
        }
        Ok(())
    };
    let options =
        SandboxOptions { folder: args.dir.clone(), sites, nodes: 1, hubs: 1, detach: args.detach };
    match with_sandbox(options, &mut stop, tour).await {
        Err(error) if is_over && error.is::<farside_cli::signals::Interrupted>() => Ok(()),
        outcome => outcome,
    }
}
