//! On a worker, the API server's port on loopback leads to whichever control node answers. It is a
//! process of its own, so that the kubelet's connections outlive the agent.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;
use farside_node::Ports;
use tokio::net::{TcpListener, TcpStream};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn balance(controls: Vec<Ipv4Addr>) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, Ports::STANDARD.api)).await?;
    let shared = Arc::new((controls, AtomicUsize::new(0)));
    loop {
        let (mut client, _) = listener.accept().await?;
        let shared = shared.clone();
        tokio::spawn(async move {
            let (controls, last_good) = &*shared;
            let first = last_good.load(Ordering::Relaxed);
            for index in (first..controls.len()).chain(0..first) {
                let connect = TcpStream::connect((controls[index], Ports::STANDARD.api));
                if let Ok(Ok(mut server)) = tokio::time::timeout(CONNECT_TIMEOUT, connect).await {
                    last_good.store(index, Ordering::Relaxed);
                    let _ = (client.set_nodelay(true), server.set_nodelay(true));
                    let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
                    return;
                }
            }
        });
    }
}
