//! Dialling out, directly or through an HTTP proxy.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use url::Url;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RESPONSE_BYTES: usize = 16 << 10;

/// It may hold a password, so it has no `Debug`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HttpProxy(Url);

impl TryFrom<String> for HttpProxy {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let url = Url::parse(&text).ok().filter(|url| url.scheme() == "http");
        url.map(Self).ok_or("a proxy is written http://[USER:PASSWORD@]HOST:PORT")
    }
}

impl From<HttpProxy> for String {
    fn from(proxy: HttpProxy) -> Self {
        proxy.0.into()
    }
}

/// Connects to `endpoint`, a host and a port.
pub async fn dial(endpoint: &str, proxy: Option<&HttpProxy>) -> Result<TcpStream> {
    let connect = async {
        let Some(HttpProxy(url)) = proxy else { return Ok(TcpStream::connect(endpoint).await?) };
        let address =
            format!("{}:{}", url.host_str().unwrap_or_default(), url.port().unwrap_or(80));
        let stream = connect_by_proxy(url, &address, endpoint).await;
        stream.with_context(|| format!("the proxy {address}"))
    };
    let stream =
        tokio::time::timeout(TIMEOUT, connect).await.map_err(|_| anyhow!("no answer"))??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// From one loopback address to another, for a simulated fleet.
pub async fn dial_from(source: std::net::Ipv4Addr, endpoint: &str) -> Result<TcpStream> {
    let endpoint = endpoint.parse::<std::net::SocketAddr>()?;
    let socket = tokio::net::TcpSocket::new_v4()?;
    ensure!(endpoint.ip().is_loopback(), "a simulated node dials only loopback");
    socket.bind((source, 0).into())?;
    socket.set_nodelay(true)?;
    let stream = tokio::time::timeout(TIMEOUT, socket.connect(endpoint)).await;
    Ok(stream.map_err(|_| anyhow!("no answer"))??)
}

async fn connect_by_proxy(proxy: &Url, address: &str, endpoint: &str) -> Result<TcpStream> {
    let endpoint: axum::http::uri::Authority = endpoint.parse()?;
    let mut request = format!("CONNECT {endpoint} HTTP/1.1\r\nHost: {endpoint}\r\n");
    if let Some(password) = proxy.password() {
        let pair = format!("{}:{password}", proxy.username());
        let pair: Vec<u8> = percent_encoding::percent_decode_str(&pair).collect();
        request += &format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(pair));
    }
    let mut stream = TcpStream::connect(address).await?;
    let mut response = Vec::new();
    stream.write_all(format!("{request}\r\n").as_bytes()).await?;
    // Byte by byte, as whatever follows the answer is the hub's.
    while !response.ends_with(b"\r\n\r\n") {
        ensure!(response.len() < MAX_RESPONSE_BYTES, "its answer is not HTTP");
        response.push(stream.read_u8().await?);
    }
    let response = String::from_utf8_lossy(&response);
    let status_line = response.lines().next().unwrap_or_default();
    let status = status_line.split_once(' ').map_or("", |(_, status)| status);
    ensure!(status.starts_with('2'), "it refused with {status:?}");
    Ok(stream)
}
