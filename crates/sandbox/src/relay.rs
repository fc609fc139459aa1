//! Passing TCP connections on, well or badly.

use std::io::Result;
use std::net::Ipv4Addr;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

const PIECE_BYTES: usize = 1 << 17;
const DELAY: Duration = Duration::from_millis(300);

/// How a site's link to the hub is.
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

/// Passes each connection, once `open` has wrapped it, to one of `ports` on this thread's loopback:
/// the next in rotation that answers. Dropping it cuts them all.
pub(crate) async fn relay<S, F>(
    listener: TcpListener,
    mut ports: Vec<u16>,
    link: Option<watch::Receiver<Link>>,
    open: impl Fn(TcpStream) -> F,
) where
    S: AsyncRead + AsyncWrite + Unpin + Send,
    F: Future<Output = Result<S>> + Send + 'static,
{
    let (sound, mut connections) = (watch::Sender::default(), JoinSet::new());
    let link = link.unwrap_or_else(|| sound.subscribe());
    loop {
        while connections.try_join_next().is_some() {}
        let Ok((outer, _)) = listener.accept().await else {
            // Out of file descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        if *link.borrow() == Link::Off {
            continue;
        }
        let _ = outer.set_nodelay(true);
        ports.rotate_left(1);
        let (outer, ports, link) = (open(outer), ports.clone(), link.clone());
        connections.spawn(async move {
            let addresses = ports.iter().map(|port| (Ipv4Addr::LOCALHOST, *port).into());
            let inner =
                TcpStream::connect(&Vec::<std::net::SocketAddr>::from_iter(addresses)[..]).await?;
            inner.set_nodelay(true)?;
            join(outer.await?, inner, link).await
        });
    }
}

async fn join(
    outer: impl AsyncRead + AsyncWrite,
    mut inner: TcpStream,
    link: watch::Receiver<Link>,
) -> Result<()> {
    let ((mut from_outer, mut to_outer), (mut from_inner, mut to_inner)) =
        (tokio::io::split(outer), inner.split());
    let both = async {
        tokio::try_join!(
            pump(&mut from_outer, &mut to_inner, &link),
            pump(&mut from_inner, &mut to_outer, &link)
        )
    };
    let mut changes = link.clone();
    let breaks = async {
        changes.wait_for(|now| matches!(now, Link::Off | Link::HalfClosed)).await.map(|now| *now)
    };
    let fault = tokio::select! {
        outcome = both => return outcome.map(drop),
        fault = breaks => fault,
    };
    if matches!(fault, Ok(Link::HalfClosed)) {
        to_inner.shutdown().await?;
        tokio::io::copy(&mut from_outer, &mut tokio::io::sink()).await?;
    }
    Ok(())
}

async fn pump(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    link: &watch::Receiver<Link>,
) -> Result<()> {
    let mut piece = Vec::with_capacity(PIECE_BYTES);
    while from.read_buf(&mut piece).await? > 0 {
        if *link.borrow() == Link::Slow {
            tokio::time::sleep(DELAY).await;
        }
        to.write_all(&piece).await?;
        to.flush().await?;
        piece.clear();
    }
    to.shutdown().await
}
