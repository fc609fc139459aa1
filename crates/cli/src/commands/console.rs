//! `farside console`.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result};
use farside_console::{Console, Explain};
use tokio::net::TcpListener;

use crate::connection::{ClusterArgs, Hub};
use crate::output::print;
use crate::signals::ShutdownSignal;

#[derive(clap::Args)]
pub struct Args {
    /// The port of loopback to serve on [default: any that is free]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
}

/// `namespace` is the only one to show. With none, it shows all that the user may read.
pub async fn sync(hub: Hub, namespace: Option<&str>) -> Result<Console> {
    let hub = Arc::new(hub);
    let shared = hub.clone();
    let explain: Explain = Box::new(move |name| {
        let hub = shared.clone();
        Box::pin(async move { super::why::explain(&hub, &name).await })
    });
    Console::sync(hub.cluster.clone(), &[namespace.unwrap_or_default(), &hub.namespace], explain)
        .await
}

pub async fn run(args: Args, connection: &ClusterArgs) -> Result<()> {
    let mut stop = ShutdownSignal::listen()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, args.port)).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {}; change --port", args.port))?;
    let serve = async {
        let console = sync(connection.open().await?, connection.namespace.as_deref()).await?;
        let show =
            |address: &str| drop(print(&format!("This address lets one browser in: {address}")));
        console.serve(listener, show).await
    };
    tokio::select! {
        outcome = serve => outcome,
        () = stop.received() => Ok(()),
    }
}
