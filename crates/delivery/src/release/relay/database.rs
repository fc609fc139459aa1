//! helm's way to PostgreSQL, and the engine's own. TLS starts here, as helm would check the relay's name.

use std::io::{Error, Result};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use farside_cluster::lease::check_term;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_util::either::Either;

use crate::release::sql::{Server, TIMEOUT};

/// PostgreSQL's SSLRequest, to which a willing server answers `S`.
const ASK_FOR_TLS: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
const PIECE_BYTES: usize = 16 << 10;

/// Serves until dropped.
pub struct DatabaseRelay {
    pub address: SocketAddr,
    /// Why the database first could not be reached, of which helm sees only a closed connection.
    fault: Arc<OnceLock<String>>,
    _server: JoinSet<()>,
}

impl DatabaseRelay {
    pub async fn start(database: Server) -> std::result::Result<Self, String> {
        let ((mut listener, address), mut server) = (super::listen().await?, JoinSet::new());
        let fault = Arc::new(OnceLock::new());
        let noted = fault.clone();
        server.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (mut helm, _) = axum::serve::Listener::accept(&mut listener).await;
                let (database, noted) = (database.clone(), noted.clone());
                connections.spawn(async move {
                    let _ = helm.set_nodelay(true);
                    match timeout(TIMEOUT, dial(database)).await.map_err(Error::from).flatten() {
                        Ok(database) => drop(pass_on(&mut helm, database).await),
                        Err(error) => drop(noted.set(error.to_string())),
                    }
                });
            }
        });
        Ok(Self { address, fault, _server: server })
    }

    /// helm's words with their cause, if the database could not be reached.
    pub fn explain(&self, complaint: &str) -> Option<String> {
        Some(format!(
            "cannot reach the database of Helm's records: {} ({complaint})",
            self.fault.get()?
        ))
    }
}

/// A connection for this process itself, which works while the future given with it is polled.
pub async fn connect(server: Server) -> Result<(DuplexStream, impl Future<Output = Result<()>>)> {
    let (near, far) = tokio::io::duplex(PIECE_BYTES);
    Ok((near, pass_on(far, dial(server).await?)))
}

async fn dial(
    Server { host, port, tls }: Server,
) -> Result<Either<TcpStream, TlsStream<TcpStream>>> {
    let mut database = TcpStream::connect((host.as_str(), port)).await?;
    database.set_nodelay(true)?;
    let Some(tls) = tls else { return Ok(Either::Left(database)) };
    database.write_all(&ASK_FOR_TLS).await?;
    if database.read_u8().await? != b'S' {
        return Err(Error::other("it offers no TLS"));
    }
    let name = ServerName::try_from(host).map_err(Error::other)?;
    TlsConnector::from(Arc::new(tls)).connect(name, database).await.map(Either::Right)
}

async fn pass_on(
    client: impl AsyncRead + AsyncWrite,
    database: impl AsyncRead + AsyncWrite,
) -> Result<()> {
    let ((mut from_client, mut to_client), (mut from_database, mut to_database)) =
        (tokio::io::split(client), tokio::io::split(database));
    let statements = async {
        let mut piece = vec![0; PIECE_BYTES];
        while let length @ 1.. = from_client.read(&mut piece).await? {
            check_term().map_err(Error::other)?;
            to_database.write_all(&piece[..length]).await?;
            to_database.flush().await?;
        }
        Ok(())
    };
    tokio::select! {
        ended = statements => ended,
        ended = tokio::io::copy(&mut from_database, &mut to_client) => ended.map(drop),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_database_that_is_down_is_named_as_the_cause() {
        // Bound, so that the port stays ours, and not listening.
        let down = tokio::net::TcpSocket::new_v4().unwrap();
        down.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let (host, port) = ("127.0.0.1".into(), down.local_addr().unwrap().port());
        let relay = DatabaseRelay::start(Server { host, port, tls: None }).await.unwrap();
        assert_eq!(relay.explain("EOF"), None);
        let mut helm = TcpStream::connect(relay.address).await.unwrap();
        assert!(helm.read_u8().await.is_err());
        assert!(relay.explain("EOF").unwrap().contains("Connection refused"));
    }
}
