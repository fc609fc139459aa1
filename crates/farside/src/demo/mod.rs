//! `farside demo`: the guided tour.

mod guide;
mod sources;
mod tour;

use std::path::PathBuf;

use anyhow::Result;
use farside_sandbox::Layout;

use self::guide::{Guide, heading};
use crate::commands::sandbox::{Place, exports, how_to_use, quoted, way_to_console, with_sandbox};
use crate::output::print;
use crate::signals::Stop;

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
    let mut stop = Stop::listen()?;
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
    let folder = args.dir.as_deref().map_or("\"$(mktemp -d)\"".into(), quoted);
    print(&format!("$ farside sandbox up --dir {folder} --sites {sites}"))?;

    let mut is_over = false;
    let tour = async |layout: &Layout| {
        print(&format!("$ {}\n$ cd {}", exports(layout), quoted(layout.root())))?;
        let guide = Guide::new(layout).await?;
        if sites == 0 {
            tour::hub_alone(&guide).await?
        } else {
            tour::fleet(&guide).await?
        }
        heading("That is the tour")?;
        if args.detach {
            print(&how_to_use(layout))?;
        } else if !args.exit {
            print(&format!(
                "Look around from another terminal:\n  {}\n{}\nCtrl-C tears the sandbox down.",
                exports(layout),
                way_to_console(layout)
            ))?;
            is_over = true;
            std::future::pending::<()>().await;
        }
        Ok(())
    };
    let outcome = with_sandbox(
        Place { folder: args.dir.clone(), sites, nodes: 1, hubs: 1, stays: args.detach },
        &mut stop,
        tour,
    )
    .await;
    match outcome {
        Err(error) if is_over && error.is::<crate::signals::Interrupted>() => Ok(()),
        outcome => outcome,
    }
}
