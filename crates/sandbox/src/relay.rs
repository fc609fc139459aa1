//! Forwards TCP connections, and injects faults into them.

use std::io::Result;
use std::net::Ipv4Addr;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

const BUFFER_BYTES: usize = 1 << 17;
const DELAY: Duration = Duration::from_millis(300);

/// The state of a site's link to the hub.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Link {
    #[default]
    On,
    /// Connections are dropped
    Off,
    /// All that is sent takes 300 ms, either way
    Slow,
    /// The hub sees each connection end, and the node sees nothing
    HalfClosed,
}

pub(crate) async fn wait_for_port(port: u16) {
    farside_node::until(|| async { TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.ok() })
        .await;
}

/// Forwards each connection, once `open` has wrapped it, to one of `ports` on this thread's loopback:
/// the next in rotation that answers. Dropping it closes them all.
pub(crate) async fn relay<S, F>(
    listener: TcpListener,
    mut ports: Vec<u16>,
    link: Option<watch::Receiver<Link>>,
    open: impl Fn(TcpStream) -> F,
) where
    S: AsyncRead + AsyncWrite + Unpin + Send,
    F: Future<Output = Result<S>> + Send + 'static,
{
    let always_on = watch::Sender::default();
    let mut connections = JoinSet::new();
    let link = link.unwrap_or_else(|| always_on.subscribe());
    loop {
        while connections.try_join_next().is_some() {}
        let Ok((client, _)) = listener.accept().await else {
            // Out of file descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        if *link.borrow() == Link::Off {
            continue;
        }
        let _ = client.set_nodelay(true);
        ports.rotate_left(1);
        let client = open(client);
        let ports = ports.clone();
        let link = link.clone();
        connections.spawn(async move {
            let addresses = ports.iter().map(|port| (Ipv4Addr::LOCALHOST, *port).into());
            let upstream =
                TcpStream::connect(&Vec::<std::net::SocketAddr>::from_iter(addresses)[..]).await?;
            upstream.set_nodelay(true)?;
            splice(client.await?, upstream, link).await
        });
    }
}

async fn splice(
    client: impl AsyncRead + AsyncWrite,
    mut upstream: TcpStream,
    link: watch::Receiver<Link>,
) -> Result<()> {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (mut from_upstream, mut to_upstream) = upstream.split();
    let both = async {
        tokio::try_join!(
            copy(&mut from_client, &mut to_upstream, &link),
            copy(&mut from_upstream, &mut to_client, &link)
        )
    };
    let mut changes = link.clone();
    let next_fault = async {
        let state = changes.wait_for(|state| matches!(state, Link::Off | Link::HalfClosed)).await;
        state.map(|state| *state)
    };
    let fault = tokio::select! {
        result = both => return result.map(drop),
        fault = next_fault => fault,
    };
    if matches!(fault, Ok(Link::HalfClosed)) {
        to_upstream.shutdown().await?;
        tokio::io::copy(&mut from_client, &mut tokio::io::sink()).await?;
    }
    Ok(())
}

async fn copy(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    link: &watch::Receiver<Link>,
) -> Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER_BYTES);
    while from.read_buf(&mut buffer).await? > 0 {
        if *link.borrow() == Link::Slow {
            tokio::time::sleep(DELAY).await;
        }
        to.write_all(&buffer).await?;
        to.flush().await?;
        buffer.clear();
    }
    to.shutdown().await
}
