//! TLS for the collector's own servers and for its outputs, from the files that a configuration names.

use std::sync::Arc;

use farside_api::{Error, Result, permanent, transient};
use farside_link::tls::{any_server, provider};
use serde::Deserialize;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};

const RELOAD_INTERVAL: std::time::Duration = std::time::Duration::from_secs(5);

type Contents = [Option<Vec<u8>>; 3];

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(crate) struct TlsFiles {
    pub ca_file: String,
    pub cert_file: String,
    pub key_file: String,
    pub skip_verify: bool,
    pub client_auth: ClientAuth,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ClientAuth {
    /// As `require-verify` if there is a CA.
    #[default]
    #[serde(rename = "")]
    Unset,
    VerifyIfGiven,
    RequireVerify,
}

fn certificates(file: &str) -> Result<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_file_iter(file).and_then(Iterator::collect);
    match all.map_err(|error| transient!("cannot read {file}: {error}"))? {
        none if none.is_empty() => Err(permanent!("{file} holds no certificate in PEM")),
        all => Ok(all),
    }
}

impl TlsFiles {
    fn roots(&self) -> Result<Arc<RootCertStore>> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match self.ca_file.as_str() {
            "" => rustls_native_certs::load_native_certs().certs,
            file => certificates(file)?,
        });
        Ok(roots.into())
    }

    fn key(&self) -> Result<PrivateKeyDer<'static>> {
        PrivateKeyDer::from_pem_file(&self.key_file)
            .map_err(|_| transient!("cannot read a private key in PEM from {:?}", self.key_file))
    }

    pub fn client(&self) -> Result<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(Error::permanent)?;
        let builder = match self.skip_verify {
            true => builder.dangerous().with_custom_certificate_verifier(any_server()),
            false => builder.with_root_certificates(self.roots()?),
        };
        if self.cert_file.is_empty() {
            return Ok(builder.with_no_client_auth());
        }
        builder
            .with_client_auth_cert(certificates(&self.cert_file)?, self.key()?)
            .map_err(|error| permanent!("{}: {error}", self.cert_file))
    }

    pub fn contents(&self) -> Contents {
        [&self.ca_file, &self.cert_file, &self.key_file].map(|file| std::fs::read(file).ok())
    }

    /// Waits until the files have changed, and agree with each other.
    pub async fn renewed(&self, previous: &Contents) -> (Contents, ServerConfig) {
        loop {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            let now = self.contents();
            if now != *previous
                && let Ok(config) = self.server()
            {
                return (now, config);
            }
        }
    }

    pub fn server(&self) -> Result<ServerConfig> {
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(Error::permanent)?;
        let builder = match (self.client_auth, self.ca_file.is_empty()) {
            (ClientAuth::Unset, true) => builder.with_no_client_auth(),
            (_, true) => return Err(permanent!("client-auth needs a ca-file")),
            (mode, false) => {
                let mut verifier =
                    WebPkiClientVerifier::builder_with_provider(self.roots()?, provider());
                if matches!(mode, ClientAuth::VerifyIfGiven) {
                    verifier = verifier.allow_unauthenticated();
                }
                let verifier =
                    verifier.build().map_err(|error| permanent!("{}: {error}", self.ca_file))?;
                builder.with_client_cert_verifier(verifier)
            }
        };
        builder
            .with_single_cert(certificates(&self.cert_file)?, self.key()?)
            .map_err(|error| permanent!("{}: {error}", self.cert_file))
    }
}
