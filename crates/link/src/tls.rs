//! TLS for the hub's two listeners and for nodes.
//!
//! A server takes any client certificate, once its key is proved, and hands it on as a
//! [`Peer`]. So a refusal can give its reason, and an expired node can still prove who it is.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Result, anyhow};
use axum::Router;
use farside_api::sha256_hex;
use farside_api::site::KeyId;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::crypto::{self, CryptoProvider};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{
    CipherSuite, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    ServerConfig, SignatureScheme,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};

use crate::http::Routes;
use crate::intake::Intake;
use crate::{HubAuthority, NodeKey, Peer};

/// The hub's certificates are for names under this, so they fit whatever address it has.
pub const DOMAIN: &str = "farside.internal";
pub const HUB_NAME: &str = "hub.farside.internal";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_HANDSHAKES: usize = 1024;

pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = crypto::aws_lc_rs::default_provider();
        // As Kubernetes itself prefers. It takes a quarter less processor time than AES-256.
        provider
            .cipher_suites
            .sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        Arc::new(provider)
    });
    PROVIDER.clone()
}

/// What is known of a connection, as an extension of each request on it.
#[derive(Debug, Clone)]
pub struct Caller {
    pub address: IpAddr,
    pub peer: Option<Peer>,
    pub server_name: Option<String>,
}

/// Whom a client will talk to.
#[derive(Debug, Clone)]
pub enum Pin {
    /// A hub whose CA certificate has this SHA-256.
    Hub(String),
    Node(KeyId),
}

#[derive(Debug)]
struct Verifier<T>(T);

/// Both sides check the handshake's signature as usual.
macro_rules! checks_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            crypto::verify_tls12_signature(
                message,
                certificate,
                signature,
                &provider().signature_verification_algorithms,
            )
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            crypto::verify_tls13_signature(
                message,
                certificate,
                signature,
                &provider().signature_verification_algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            provider().signature_verification_algorithms.supported_schemes()
        }
    };
}

impl ClientCertVerifier for Verifier<()> {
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

    checks_signatures!();
}

impl ServerCertVerifier for Verifier<Pin> {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let refuse = |why: &str| Error::General(why.into());
        match &self.0 {
            Pin::Node(id) => match Peer::of(std::slice::from_ref(own)) {
                Some(peer) if peer.key_id() == *id => Ok(ServerCertVerified::assertion()),
                _ => Err(refuse("another machine answers at its address")),
            },
            Pin::Hub(hash) => {
                let impostor =
                    || refuse("it is not the hub that made the token: its CA has another hash");
                let mut roots = RootCertStore::empty();
                roots.add(
                    others
                        .iter()
                        .find(|other| sha256_hex(other) == *hash)
                        .ok_or_else(impostor)?
                        .clone(),
                )?;
                let verifier =
                    WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build();
                verifier.map_err(|_| impostor())?.verify_server_cert(own, &[], name, &[], now)
            }
        }
    }

    checks_signatures!();
}

#[derive(Debug)]
struct Anyone;

impl ServerCertVerifier for Verifier<Anyone> {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    checks_signatures!();
}

/// Takes any certificate, for a user who has asked for that. It has no part in reaching a hub or a node.
pub fn any_server() -> Arc<dyn ServerCertVerifier> {
    Arc::new(Verifier(Anyone))
}

pub async fn connect(
    stream: TcpStream,
    pin: Pin,
    proof: Option<Arc<CertifiedKey>>,
) -> Result<TlsStream<TcpStream>> {
    let config =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let config = config.dangerous().with_custom_certificate_verifier(Arc::new(Verifier(pin)));
    let config = match proof {
        Some(proof) => config.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(proof))),
        None => config.with_no_client_auth(),
    };
    let handshake =
        TlsConnector::from(Arc::new(config)).connect(ServerName::try_from(HUB_NAME)?, stream);
    let stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake)
        .await
        .map_err(|_| anyhow!("no answer to TLS"))?;
    stream
        .map_err(|error| anyhow!("{}", error.to_string().trim_start_matches("unexpected error: ")))
}

/// How a server proves itself.
#[derive(Clone)]
pub struct Server(TlsAcceptor);

impl From<ServerConfig> for Server {
    fn from(config: ServerConfig) -> Self {
        Self(Arc::new(config).into())
    }
}

struct ByName {
    authority: Arc<HubAuthority>,
    /// The host that clients dial, if some check that and no name of ours.
    host: Option<String>,
    /// For the name that every node asks for.
    usual: Arc<CertifiedKey>,
}

impl ByName {
    fn new(authority: Arc<HubAuthority>, host: Option<String>) -> Result<Arc<Self>> {
        let usual =
            authority.serving([HUB_NAME.into()].into_iter().chain(host.clone()).collect())?;
        Ok(Arc::new(Self { authority, host, usual }))
    }
}

impl std::fmt::Debug for ByName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("ByName")
    }
}

impl ResolvesServerCert for ByName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let is_ours =
            |name: &&str| name.strip_suffix(DOMAIN).is_some_and(|rest| rest.ends_with('.'));
        let Some(name) = hello.server_name().filter(is_ours).filter(|name| *name != HUB_NAME)
        else {
            return Some(self.usual.clone());
        };
        self.authority.serving([name.into()].into_iter().chain(self.host.clone()).collect()).ok()
    }
}

impl Server {
    pub fn hub(authority: Arc<HubAuthority>) -> Result<Self> {
        Self::new(ByName::new(authority, None)?)
    }

    /// The same, and good also for the host in `address`, as Flux asks of a chart repository.
    pub fn hub_at(authority: Arc<HubAuthority>, address: &str) -> Result<Self> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        Self::new(ByName::new(authority, Some(host.trim_matches(['[', ']']).into()))?)
    }

    /// For a client that checks the host name or address that it dials.
    pub fn named(authority: &HubAuthority, host: &str) -> Result<Self> {
        Self::new(Arc::new(SingleCertAndKey::from(authority.serving(vec![host.into()])?)))
    }

    pub fn node(key: &NodeKey) -> Result<Self> {
        Self::new(Arc::new(SingleCertAndKey::from(key.proof(None)?)))
    }

    fn new(certificates: Arc<dyn ResolvesServerCert>) -> Result<Self> {
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        let mut config = config
            .with_client_cert_verifier(Arc::new(Verifier(())))
            .with_cert_resolver(certificates);
        (config.send_tls13_tickets, config.ignore_client_order) = (0, true);
        Ok(config.into())
    }

    /// Serves until dropped. A connection with no request for `idle` is closed.
    pub async fn serve(self, listener: TcpListener, routes: Router, idle: Duration) {
        let (handshakes, mut connections) =
            (Arc::new(Semaphore::new(MAX_HANDSHAKES)), JoinSet::new());
        let mut by_address = std::collections::HashMap::<IpAddr, Arc<()>>::new();
        while let Ok(turn) = handshakes.clone().acquire_owned().await {
            while connections.try_join_next().is_some() {}
            let Ok((stream, from)) = listener.accept().await else {
                // Out of file descriptors, most likely.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            // An address that connects and says nothing must not take every turn.
            farside_cluster::sweep(&mut by_address, |count| Arc::strong_count(count) > 1);
            let counted = by_address.entry(from.ip()).or_default().clone();
            if Arc::strong_count(&counted) > MAX_HANDSHAKES / 4 {
                continue;
            }
            let _ = stream.set_nodelay(true);
            let (handshake, routes) = (self.0.accept(Intake::new(stream)), routes.clone());
            connections.spawn(async move {
                let Ok(Ok(stream)) = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await
                else {
                    return;
                };
                drop((turn, counted));
                let (intake, session) = stream.get_ref();
                // We send no ticket that would acknowledge the handshake's end, and a caller with
                // Nagle's rule, such as kube, would hold its first request 40 ms for that.
                let _ = intake.stream().set_quickack(true);
                let peer = session.peer_certificates().and_then(Peer::of);
                let caller = Caller {
                    address: from.ip(),
                    peer,
                    server_name: session.server_name().map(String::from),
                };
                crate::http::serve(stream, Routes::with(&routes, Arc::new(caller)), idle).await;
            });
        }
    }
}
