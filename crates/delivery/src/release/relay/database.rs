//! Connections to PostgreSQL, helm's and the engine's own. TLS starts here, as helm would check the
//! relay's name.

use std::io::{Error, Result};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use farside_cluster::lease::check_leadership;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::ClientConfig;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_util::either::Either;

pub const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);

/// PostgreSQL's SSLRequest, to which a willing server answers `S`.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
const BUFFER_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub struct Server {
    pub host: String,
    pub port: u16,
    /// Absent if the Secret turns TLS off.
    pub tls: Option<ClientConfig>,
}

/// Serves until dropped.
pub struct DatabaseRelay {
    pub address: SocketAddr,
    /// Why the database first could not be reached, of which helm sees only a closed connection.
    dial_error: Arc<OnceLock<String>>,
    _server: JoinSet<()>,
}

impl DatabaseRelay {
    pub async fn start(database: Server) -> farside_api::Result<Self> {
        let (mut listener, address) = super::listen().await?;
        let mut server = JoinSet::new();
        let dial_error = Arc::new(OnceLock::new());
        let first_error = dial_error.clone();
        server.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (mut helm, _) = axum::serve::Listener::accept(&mut listener).await;
                let database = database.clone();
                let first_error = first_error.clone();
                connections.spawn(async move {
                    let _ = helm.set_nodelay(true);
                    match timeout(TIMEOUT, dial(database)).await.map_err(Error::from).flatten() {
                        Ok(database) => drop(forward(&mut helm, database).await),
                        Err(error) => drop(first_error.set(error.to_string())),
                    }
                });
            }
        });
        Ok(Self { address, dial_error, _server: server })
    }

    /// helm's error with its cause, if the database could not be reached.
    pub fn explain(&self, message: &str) -> Option<String> {
        let cause = self.dial_error.get()?;
        Some(format!("cannot reach the database of Helm's records: {cause} ({message})"))
    }
}

/// A connection for this process itself, which works while the future given with it is polled.
pub async fn connect(server: Server) -> Result<(DuplexStream, impl Future<Output = Result<()>>)> {
    let (near, far) = tokio::io::duplex(BUFFER_BYTES);
    Ok((near, forward(far, dial(server).await?)))
}

async fn dial(Server { host, port, tls }: Server) -> Result<impl AsyncRead + AsyncWrite> {
    let mut database = TcpStream::connect((host.as_str(), port)).await?;
    database.set_nodelay(true)?;
    let Some(tls) = tls else { return Ok(Either::Left(database)) };
    database.write_all(&SSL_REQUEST).await?;
    if database.read_u8().await? != b'S' {
        return Err(Error::other("it offers no TLS"));
    }
    let name = ServerName::try_from(host).map_err(Error::other)?;
    TlsConnector::from(Arc::new(tls)).connect(name, database).await.map(Either::Right)
}

async fn forward(
    client: impl AsyncRead + AsyncWrite,
    database: impl AsyncRead + AsyncWrite,
) -> Result<()> {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (mut from_database, mut to_database) = tokio::io::split(database);
    let statements = async {
        let mut buffer = vec![0; BUFFER_BYTES];
        while let length @ 1.. = from_client.read(&mut buffer).await? {
            check_leadership().map_err(Error::other)?;
            to_database.write_all(&buffer[..length]).await?;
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
        let host = "127.0.0.1".into();
        let port = down.local_addr().unwrap().port();
        let relay = DatabaseRelay::start(Server { host, port, tls: None }).await.unwrap();
        assert_eq!(relay.explain("EOF"), None);
        let mut helm = TcpStream::connect(relay.address).await.unwrap();
        assert!(helm.read_u8().await.is_err());
        assert!(relay.explain("EOF").unwrap().contains("Connection refused"));
    }
}
