//! Passing TCP connections on.

use std::net::Ipv4Addr;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

/// Passes each connection, once `open` has wrapped it, to a port on this thread's loopback.
/// Dropping it cuts them all.
pub(crate) async fn relay<S, F>(listener: &TcpListener, port: u16, open: impl Fn(TcpStream) -> F)
where
    S: AsyncRead + AsyncWrite + Unpin + Send,
    F: Future<Output = std::io::Result<S>> + Send + 'static,
{
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        let Ok((outer, _)) = listener.accept().await else {
            // Out of file descriptors, most likely.
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            continue;
        };
        let _ = outer.set_nodelay(true);
        let outer = open(outer);
        connections.spawn(async move {
            let mut inner = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
            inner.set_nodelay(true)?;
            tokio::io::copy_bidirectional_with_sizes(
                &mut outer.await?,
                &mut inner,
                1 << 17,
                1 << 17,
            )
            .await
        });
    }
}
