//! TLS for the hub's two listeners and for nodes.
//!
//! A server takes any client certificate, once its key is proved, and hands it on as a
//! [`Peer`]. So a refusal can give its reason, and an expired node can still prove who it is.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use axum::Router;
use farside_api::sha256_hex;
use farside_api::site::KeyId;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{
    ClientConfig, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, ServerConfig,
    SignatureScheme, crypto,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::http::Routes;
pub use crate::identity::provider;
use crate::pooled_reader::PooledReader;
pub use crate::protocol::{DOMAIN, HUB_NAME};
use crate::{HubAuthority, NodeKey, Peer};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_HANDSHAKES: usize = 1024;

/// What is known of a connection, as an extension of each request on it.
#[derive(Debug, Clone)]
pub struct Caller {
    pub address: IpAddr,
    pub peer: Option<Peer>,
    pub server_name: Option<String>,
}

/// The server that a client accepts.
#[derive(Debug, Clone)]
pub enum Pin {
    /// A hub whose CA certificate has this SHA-256.
    Hub(String),
    Node(KeyId),
}

#[derive(Debug)]
struct AnyClient;

#[derive(Debug)]
enum ServerVerifier {
    Pinned(Pin),
    Any,
}

/// Both sides check the handshake's signature as usual.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = provider().signature_verification_algorithms;
            crypto::verify_tls12_signature(message, certificate, signature, &algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = provider().signature_verification_algorithms;
            crypto::verify_tls13_signature(message, certificate, signature, &algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            provider().signature_verification_algorithms.supported_schemes()
        }
    };
}

impl ClientCertVerifier for AnyClient {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    verify_signatures!();
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let refuse = |message: &str| Error::General(message.into());
        match self {
            Self::Any => Ok(ServerCertVerified::assertion()),
            Self::Pinned(Pin::Node(id)) => match Peer::from_chain(std::slice::from_ref(leaf)) {
                Some(peer) if peer.key_id() == *id => Ok(ServerCertVerified::assertion()),
                _ => Err(refuse("another machine answers at its address")),
            },
            Self::Pinned(Pin::Hub(hash)) => {
                let impostor =
                    || refuse("it is not the hub that made the token: its CA has another hash");
                let mut roots = RootCertStore::empty();
                let authority =
                    intermediates.iter().find(|certificate| sha256_hex(certificate) == *hash);
                roots.add(authority.ok_or_else(impostor)?.clone())?;
                let verifier =
                    WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build();
                verifier.map_err(|_| impostor())?.verify_server_cert(leaf, &[], name, &[], now)
            }
        }
    }

    verify_signatures!();
}

/// Takes any certificate, for a user who has asked for that. It has no part in reaching a hub or a node.
pub fn any_server() -> Arc<dyn ServerCertVerifier> {
    Arc::new(ServerVerifier::Any)
}

pub async fn connect(
    stream: TcpStream,
    pin: Pin,
    client_key: Option<Arc<CertifiedKey>>,
) -> Result<TlsStream<TcpStream>> {
    let config =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let verifier = Arc::new(ServerVerifier::Pinned(pin));
    let config = config.dangerous().with_custom_certificate_verifier(verifier);
    let config = match client_key {
        Some(key) => config.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))),
        None => config.with_no_client_auth(),
    };
    let handshake =
        TlsConnector::from(Arc::new(config)).connect(ServerName::try_from(HUB_NAME)?, stream);
    let stream = timeout(HANDSHAKE_TIMEOUT, handshake).await;
    let stream = stream.map_err(|_| anyhow!("no answer to TLS"))?;
    stream
        .map_err(|error| anyhow!("{}", error.to_string().trim_start_matches("unexpected error: ")))
}

/// A TLS server, with its certificates.
#[derive(Clone)]
pub struct Server(TlsAcceptor);

impl From<ServerConfig> for Server {
    fn from(config: ServerConfig) -> Self {
        Self(Arc::new(config).into())
    }
}

struct SniResolver {
    authority: Arc<HubAuthority>,
    /// The host that clients dial, if some check that and no name of ours.
    host: Option<String>,
    /// For the name that every node asks for.
    default_key: Arc<CertifiedKey>,
}

impl std::fmt::Debug for SniResolver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SniResolver")
    }
}

impl ResolvesServerCert for SniResolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let is_ours =
            |name: &&str| name.strip_suffix(DOMAIN).is_some_and(|rest| rest.ends_with('.'));
        match hello.server_name().filter(is_ours) {
            None | Some(HUB_NAME) => Some(self.default_key.clone()),
            Some(name) => self.authority.server_key(name, self.host.as_deref()).ok(),
        }
    }
}

impl Server {
    pub fn hub(authority: Arc<HubAuthority>) -> Result<Self> {
        Self::by_sni(authority, None)
    }

    /// The same, and good also for the host in `address`, as Flux asks of a chart repository.
    pub fn for_hub_address(authority: Arc<HubAuthority>, address: &str) -> Result<Self> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        Self::by_sni(authority, Some(host.trim_matches(['[', ']']).into()))
    }

    fn by_sni(authority: Arc<HubAuthority>, host: Option<String>) -> Result<Self> {
        let default_key = authority.server_key(HUB_NAME, host.as_deref())?;
        Self::new(Arc::new(SniResolver { authority, host, default_key }))
    }

    /// For a client that checks the host name or address that it dials.
    pub fn for_host(authority: &HubAuthority, host: &str) -> Result<Self> {
        Self::new(Arc::new(SingleCertAndKey::from(authority.server_key(host, None)?)))
    }

    pub fn node(key: &NodeKey) -> Result<Self> {
        Self::new(Arc::new(SingleCertAndKey::from(key.proof(None)?)))
    }

    fn new(certificates: Arc<dyn ResolvesServerCert>) -> Result<Self> {
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        let mut config =
            config.with_client_cert_verifier(Arc::new(AnyClient)).with_cert_resolver(certificates);
        (config.send_tls13_tickets, config.ignore_client_order) = (0, true);
        Ok(config.into())
    }

    /// Serves until dropped. A connection with no request for `idle` is closed.
    pub async fn serve(self, listener: TcpListener, routes: Router, idle: Duration) {
        let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
        let mut connections = JoinSet::new();
        let mut by_address = std::collections::HashMap::<IpAddr, Arc<()>>::new();
        while let Ok(permit) = handshakes.clone().acquire_owned().await {
            while connections.try_join_next().is_some() {}
            let Ok((stream, from)) = listener.accept().await else {
                // Out of file descriptors, most likely.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            // An address that connects and sends nothing must not take every permit.
            farside_cluster::evict_when_full(&mut by_address, |count| Arc::strong_count(count) > 1);
            let address_guard = by_address.entry(from.ip()).or_default().clone();
            if Arc::strong_count(&address_guard) > MAX_HANDSHAKES / 4 {
                continue;
            }
            let _ = stream.set_nodelay(true);
            let handshake = self.0.accept(PooledReader::new(stream));
            let routes = routes.clone();
            connections.spawn(async move {
                let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, handshake).await else { return };
                drop((permit, address_guard));
                let (reader, session) = stream.get_ref();
                // We send no ticket that would acknowledge the handshake's end, and a caller with
                // Nagle's rule, such as kube, would hold its first request 40 ms for that.
                let _ = reader.stream().set_quickack(true);
                let peer = session.peer_certificates().and_then(Peer::from_chain);
                let server_name = session.server_name().map(String::from);
                let caller = Caller { address: from.ip(), peer, server_name };
                crate::http::serve(stream, Routes::with(&routes, Arc::new(caller)), idle).await;
            });
        }
    }
}
