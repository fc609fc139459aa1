//! A client for passing other people's requests on, whose answers may be large.
//!
//! rustls asks the kernel for a few KiB at a time, so this one puts a buffer under it.

use std::io::{IoSlice, Result};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::ConfigExt;
use kube::{Client, Config};
use tokio::io::{AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::net::TcpStream;
use tower::{BoxError, ServiceBuilder, ServiceExt};

const READ_BYTES: usize = 64 << 10;

/// A connection ends once its peer has acknowledged nothing for `dead_after`.
///
/// `None` where the ordinary client must do: behind a proxy, or with a plugin for credentials.
pub(crate) fn client(config: &Config, dead_after: Option<Duration>) -> Option<Client> {
    if config.proxy_url.is_some() || config.auth_info.exec.is_some() {
        return None;
    }
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_keepalive(dead_after.map(|time| time / 3));
    connector.set_keepalive_interval(dead_after.map(|time| time / 6));
    connector.set_tcp_user_timeout(dead_after);
    let connector = connector.map_response(|stream| {
        TokioIo::new(Buffered(BufReader::with_capacity(READ_BYTES, stream.into_inner())))
    });
    let mut pool = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    pool.pool_timer(TokioTimer::new()).http1_max_buf_size(READ_BYTES);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer().ok()?)
        .layer(config.extra_headers_layer().ok()?)
        .map_err(BoxError::from)
        .service(pool.build(config.rustls_https_connector_with_connector(connector).ok()?));
    Some(Client::new(service, &config.default_namespace))
}

struct Buffered(BufReader<TcpStream>);

impl Connection for Buffered {
    fn connected(&self) -> Connected {
        self.0.get_ref().connected()
    }
}

impl AsyncRead for Buffered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, into)
    }
}

impl AsyncWrite for Buffered {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        pieces: &[IoSlice],
    ) -> Poll<Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(cx, pieces)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
