//! `farside site`.

mod attach;
mod backup;
mod create;
mod delete;
mod manage;
mod nodes;
mod show;
mod token;
mod upgrade;

use std::io::Read;
use std::path::PathBuf;

use anyhow::Result;
use farside_api::{Object, kinds};
use farside_fleet::RegisteredNode;

use crate::connection::{ClusterArgs, Hub};
use crate::output::{OutputArgs, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a site, or those of an inventory, to be built from bare nodes
    Create(create::Args),
    /// Print a token with which nodes join a site, or revoke one
    Token(token::Args),
    /// Give this machine its token, typed on standard input
    Enrol {
        /// The node's state folder
        #[arg(long, value_name = "FOLDER", default_value = crate::flags::NODE_STATE_DIR)]
        state_dir: PathBuf,
    },
    /// Create a site for a cluster that exists, and print the manifest of its agent
    Attach(attach::Args),
    /// Create a site for a cluster that the hub can reach directly
    Import {
        /// The site's name
        site: String,
        /// The cluster's kubeconfig, which must be self-contained
        #[arg(long, value_name = "FILE")]
        from: PathBuf,
    },
    /// Print a kubeconfig for a site, through the hub's proxy
    Kubeconfig {
        /// The site's name
        site: String,
    },
    /// List the sites
    List {
        /// List those of every namespace
        #[arg(short = 'A', long)]
        all_namespaces: bool,
        #[command(flatten)]
        output: OutputArgs,
    },
    /// Show a site and its nodes
    Show {
        /// The site's name
        site: String,
        #[command(flatten)]
        output: OutputArgs,
    },
    /// Admit a node that waits for approval
    Approve {
        /// The site's name
        site: String,
        /// The node's Registration or host name
        node: String,
    },
    /// Revoke a node's registration, and remove the node from its cluster
    RemoveNode {
        /// The site's name
        site: String,
        /// The node's name or Registration
        node: String,
        /// Proceed even if it may cost the site its quorum, as before `site restore`
        #[arg(long)]
        force: bool,
    },
    /// Move a site to another Release, and pin it there
    Upgrade(upgrade::Args),
    /// Let a site follow rollouts of Releases again; it keeps what it runs
    Unpin {
        /// The site's name
        site: String,
    },
    /// Retry a Release that has failed at a site
    Retry(upgrade::Target),
    /// Return a site to its last good Release, where that is safe
    Rollback {
        #[command(flatten)]
        target: upgrade::Target,
        #[command(flatten)]
        emergency: crate::flags::EmergencyArgs,
    },
    /// Fetch a snapshot of a site's etcd
    Backup(backup::BackupArgs),
    /// Restore a site's etcd from a snapshot; all written since is lost
    Restore {
        /// The site's name
        site: String,
        /// The snapshot
        #[arg(long, value_name = "FILE")]
        from: PathBuf,
    },
    /// Collect a site's stages, logs and facts in one file
    SupportBundle {
        /// The site's name
        site: String,
        /// The file to write [default: SITE-support.tgz]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Delete a site from the hub; its nodes run on
    Delete {
        /// The site's name
        site: String,
        /// Proceed even if the hub still delivers to it; what was delivered is left running there
        #[arg(long)]
        orphan: bool,
    },
}

pub async fn run(command: Command, connection: &ClusterArgs) -> Result<()> {
    let hub = connection.open();
    match command {
        Command::Enrol { state_dir } => enrol(&state_dir),
        Command::Create(args) => create::run(&hub.await?, args).await,
        Command::Token(args) => token::run(&hub.await?, args).await,
        Command::Attach(args) => attach::run(&hub.await?, args).await,
        Command::Import { site, from } => manage::import(&hub.await?, &site, &from).await,
        Command::Kubeconfig { site } => show::kubeconfig(&hub.await?, &site).await,
        Command::List { all_namespaces, output } => {
            show::list(&hub.await?, all_namespaces, &output).await
        }
        Command::Show { site, output } => show::show(&hub.await?, &site, &output).await,
        Command::Approve { site, node } => manage::approve(&hub.await?, &site, &node).await,
        Command::RemoveNode { site, node, force } => {
            manage::remove_node(&hub.await?, &site, &node, force).await
        }
        Command::Upgrade(args) => upgrade::upgrade(&hub.await?, args).await,
        Command::Unpin { site } => upgrade::unpin(&hub.await?, &site).await,
        Command::Retry(target) => upgrade::retry(&hub.await?, target).await,
        Command::Rollback { target, emergency } => {
            upgrade::rollback(&hub.await?, target, emergency).await
        }
        Command::Backup(args) => backup::backup(&hub.await?, args).await,
        Command::Restore { site, from } => backup::restore(&hub.await?, &site, &from).await,
        Command::SupportBundle { site, out } => {
            backup::support_bundle(&hub.await?, &site, out).await
        }
        Command::Delete { site, orphan } => delete::run(&hub.await?, &site, orphan).await,
    }
}

fn enrol(state: &std::path::Path) -> Result<()> {
    if std::io::IsTerminal::is_terminal(&std::io::stdin()) {
        eprintln!("Paste the token, then press Enter and Ctrl-D:");
    }
    let mut typed = Vec::new();
    std::io::stdin().take(1 << 20).read_to_end(&mut typed)?;
    let site = farside_agent::enrol(state, &typed)?;
    print(&format!("`farside node` will enrol this machine in {site}"))
}

impl Hub {
    async fn site(&self, site: &str) -> Result<Object> {
        self.get_existing(&self.object_ref(kinds::SITE, site)).await
    }

    /// In the order that they registered.
    async fn nodes(&self, site: &Object) -> Result<Vec<RegisteredNode>> {
        let mut all = self.cluster.list(&kinds::REGISTRATION, site.namespace(), "").await?;
        all.retain(|node| node.is_owned_by(site));
        let mut nodes: Vec<_> = all.into_iter().filter_map(RegisteredNode::from_object).collect();
        nodes.sort_by_key(|node| node.spec.registered_at);
        Ok(nodes)
    }
}
