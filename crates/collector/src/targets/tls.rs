//! TLS to routers. They ship with certificates and ciphers that Go takes and rustls does not, so
//! this alone uses OpenSSL.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::LazyLock;

use anyhow::{Context, anyhow, ensure};
use farside_api::gnmic::rest::TargetConfig;
use farside_api::{Result, permanent};
use farside_link::http::Stream;
use openssl::error::ErrorStack;
use openssl::pkey::PKey;
use openssl::ssl::{
    Ssl, SslContext, SslContextBuilder, SslMethod, SslMode, SslOptions, SslVerifyMode, SslVersion,
    cipher_name,
};
use openssl::x509::verify::{X509CheckFlags, X509VerifyFlags};
use openssl::x509::{X509, X509VerifyResult};
use tokio_openssl::SslStream;

/// Those that gnmic offers before TLS 1.3, the strongest first.
const DEFAULT_CIPHERS: &str =
    "ECDHE+AESGCM:ECDHE+CHACHA20:ECDHE+AES+SHA1:kRSA+AESGCM:kRSA+AES+SHA1";
const VERSIONS: [(&str, SslVersion); 5] = [
    ("1", SslVersion::TLS1),
    ("1.0", SslVersion::TLS1),
    ("1.1", SslVersion::TLS1_1),
    ("1.2", SslVersion::TLS1_2),
    ("1.3", SslVersion::TLS1_3),
];

/// Go connects to a server that lacks secure renegotiation, and never renegotiates.
const LEGACY_SERVER_CONNECT: SslOptions = SslOptions::from_bits_retain(0x4);

static SYSTEM_ROOTS: LazyLock<Vec<X509>> = LazyLock::new(|| {
    let found = rustls_native_certs::load_native_certs().certs;
    found.iter().filter_map(|der| X509::from_der(der).ok()).collect()
});

pub(super) struct TlsSettings {
    min_version: SslVersion,
    max_version: SslVersion,
    allows_old_versions: bool,
    ciphers: String,
}

fn read_certificates(file: &str) -> anyhow::Result<Vec<X509>> {
    let pem = std::fs::read(file).with_context(|| format!("cannot read {file}"))?;
    let all = X509::stack_from_pem(&pem).unwrap_or_default();
    ensure!(!all.is_empty(), "{file} holds no certificate in PEM");
    Ok(all)
}

/// Without the places in OpenSSL's source.
fn reasons(errors: &ErrorStack) -> String {
    Vec::from_iter(errors.errors().iter().filter_map(|error| error.reason())).join(": ")
}

impl TlsSettings {
    pub fn new(config: &TargetConfig) -> Result<Self> {
        let version = |given: &str, default: &str| {
            let name =
                [&config.tls_version, given, default].into_iter().find(|name| !name.is_empty());
            let found = VERSIONS.into_iter().find(|(known, _)| Some(*known) == name);
            found.ok_or(permanent!("a TLS version must be 1.0, 1.1, 1.2 or 1.3"))
        };
        let (max_name, max_version) = version(&config.tls_max_version, "1.3")?;
        let (min_name, min_version) = version(&config.tls_min_version, max_name.min("1.2"))?;
        if min_name > max_name {
            return Err(permanent!("tls-min-version is above tls-max-version; correct one"));
        }
        let mut ciphers = Vec::new();
        for name in &config.cipher_suites {
            match if name.contains('\0') { "(NONE)" } else { cipher_name(name) } {
                "(NONE)" => {
                    return Err(permanent!(
                        "cipher-suites: {name:?} is unknown, or too weak; remove it"
                    ));
                }
                // As in Go, the list has no say in TLS 1.3.
                known if known.starts_with("TLS_") => {}
                known => ciphers.push(known),
            }
        }
        let only_new = !config.cipher_suites.is_empty() && ciphers.is_empty();
        Ok(Self {
            min_version: if only_new { SslVersion::TLS1_3 } else { min_version },
            max_version,
            allows_old_versions: min_name < "1.2",
            ciphers: if ciphers.is_empty() { DEFAULT_CIPHERS.into() } else { ciphers.join(":") },
        })
    }

    /// The files are read each time, as they are renewed.
    fn context(&self, config: &TargetConfig) -> anyhow::Result<SslContextBuilder> {
        let mut context = SslContext::builder(SslMethod::tls_client())?;
        // Level 1 takes RSA keys of 1,024 bits, and only level 0 takes versions before 1.2.
        context.set_security_level(u32::from(!self.allows_old_versions));
        context.set_min_proto_version(Some(self.min_version))?;
        context.set_max_proto_version(Some(self.max_version))?;
        context.set_cipher_list(&self.ciphers)?;
        context.set_alpn_protos(b"\x02h2")?;
        context.set_options(SslOptions::NO_RENEGOTIATION | LEGACY_SERVER_CONNECT);
        context.set_mode(
            SslMode::ACCEPT_MOVING_WRITE_BUFFER
                | SslMode::ENABLE_PARTIAL_WRITE
                | SslMode::RELEASE_BUFFERS,
        );
        if config.skip_verify != Some(true) {
            context.set_verify(SslVerifyMode::PEER);
            // Whatever is in `tls-ca` is trusted, though it is the router's own certificate.
            context.verify_param_mut().set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
            let roots = match config.tls_ca.as_str() {
                "" => SYSTEM_ROOTS.clone(),
                file => read_certificates(file)?,
            };
            roots.into_iter().try_for_each(|root| context.cert_store_mut().add_cert(root))?;
        }
        if !config.tls_cert.is_empty() {
            let TargetConfig { tls_cert, tls_key, .. } = config;
            let mut chain = read_certificates(tls_cert)?.into_iter();
            chain.by_ref().take(1).try_for_each(|leaf| context.set_certificate(&leaf))?;
            chain.try_for_each(|issuer| context.add_extra_chain_cert(issuer))?;
            // With no passphrase given, OpenSSL would ask for one on the terminal.
            let key = std::fs::read(tls_key).ok();
            let key = key.and_then(|pem| PKey::private_key_from_pem_passphrase(&pem, b"").ok());
            let key =
                key.with_context(|| format!("cannot read a private key in PEM from {tls_key:?}"))?;
            let paired = context.set_private_key(&key).and_then(|()| context.check_private_key());
            paired.map_err(|_| anyhow!("{tls_key} is not the key of {tls_cert}"))?;
        }
        Ok(context)
    }

    pub async fn connect<S: Stream>(
        &self,
        config: &TargetConfig,
        host: &str,
        stream: S,
    ) -> anyhow::Result<SslStream<S>> {
        let name = if config.tls_server_name.is_empty() { host } else { &config.tls_server_name };
        let name = name.trim_matches(['[', ']']);
        ensure!(!name.is_empty() && !name.contains('\0'), "tls-server-name is not a host's name");
        let mut ssl = Ssl::new(&self.context(config)?.build())?;
        let flags = X509CheckFlags::NEVER_CHECK_SUBJECT | X509CheckFlags::NO_PARTIAL_WILDCARDS;
        ssl.param_mut().set_hostflags(flags);
        match name.parse::<IpAddr>() {
            Ok(address) => ssl.param_mut().set_ip(address),
            Err(_) => ssl.set_hostname(name).and_then(|()| ssl.param_mut().set_host(name)),
        }?;
        let mut stream = SslStream::new(ssl, stream)?;
        let Err(error) = Pin::new(&mut stream).connect().await else { return Ok(stream) };
        Err(match (stream.ssl().verify_result(), error.ssl_error()) {
            (result, _) if result != X509VerifyResult::OK && config.skip_verify != Some(true) => {
                let cause = result.error_string();
                anyhow!("its certificate is not trusted: {cause}; check tls-ca and tls-server-name")
            }
            (_, Some(errors)) => anyhow!("TLS failed: {}", reasons(errors)),
            _ => anyhow!("TLS failed: {error}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use openssl::asn1::Asn1Time;
    use openssl::hash::MessageDigest;
    use openssl::pkey::Private;
    use openssl::rsa::Rsa;
    use openssl::x509::X509Name;
    use openssl::x509::extension::SubjectAlternativeName;
    use serde_json::{Value, json};

    use super::*;

    type Identity = (X509, PKey<Private>);

    /// With no alternative name, it is of version 1.
    fn self_signed(bits: u32, name: Option<&str>, valid_until: i64) -> Identity {
        let key = PKey::from_rsa(Rsa::generate(bits).unwrap()).unwrap();
        let mut subject = X509Name::builder().unwrap();
        subject.append_entry_by_text("CN", "router").unwrap();
        let subject = subject.build();
        let mut certificate = X509::builder().unwrap();
        certificate.set_subject_name(&subject).unwrap();
        certificate.set_issuer_name(&subject).unwrap();
        certificate.set_pubkey(&key).unwrap();
        certificate.set_not_before(&Asn1Time::from_unix(0).unwrap()).unwrap();
        certificate.set_not_after(&Asn1Time::from_unix(valid_until).unwrap()).unwrap();
        if let Some(name) = name {
            certificate.set_version(2).unwrap();
            let context = certificate.x509v3_context(None, None);
            let names = SubjectAlternativeName::new().dns(name).build(&context).unwrap();
            certificate.append_extension(names).unwrap();
        }
        certificate.sign(&key, MessageDigest::sha256()).unwrap();
        (certificate.build(), key)
    }

    /// The router takes only `cipher`, up to `version`.
    async fn handshake(
        router: &Identity,
        (version, cipher): (SslVersion, &str),
        keys: Value,
    ) -> String {
        let mut context = SslContext::builder(SslMethod::tls_server()).unwrap();
        context.set_security_level(0);
        context.set_max_proto_version(Some(version)).unwrap();
        context.set_cipher_list(cipher).unwrap();
        context.set_certificate(&router.0).unwrap();
        context.set_private_key(&router.1).unwrap();
        let (near, far) = tokio::io::duplex(1 << 16);
        let mut server = SslStream::new(Ssl::new(&context.build()).unwrap(), far).unwrap();
        tokio::spawn(async move {
            let _ = Pin::new(&mut server).accept().await;
            std::future::pending::<()>().await
        });
        let config = serde_json::from_value(keys).unwrap();
        let connect = async { TlsSettings::new(&config)?.connect(&config, "router", near).await };
        connect
            .await
            .map_or_else(|error| error.to_string(), |stream| stream.ssl().version_str().into())
    }

    #[tokio::test]
    async fn it_connects_wherever_gnmic_does_and_nowhere_else() {
        let far_off = 4_000_000_000;
        let named = self_signed(2048, Some("router"), far_off);
        let weak = self_signed(1024, Some("router"), far_off);
        let version_1 = self_signed(2048, None, far_off);
        let expired = self_signed(1024, Some("router"), 1);
        let folder = tempfile::tempdir().unwrap();
        let trusting = |(certificate, _): &Identity| {
            let file = tempfile::NamedTempFile::new_in(&folder).unwrap().keep().unwrap().1;
            std::fs::write(&file, certificate.to_pem().unwrap()).unwrap();
            json!({"tls-ca": file})
        };
        let unchecked = |key: &str, value: Value| json!({"skip-verify": true, key: value});
        let any = || unchecked("gzip", false.into());
        let modern = (SslVersion::TLS1_3, "DEFAULT");
        let only = |cipher| (SslVersion::TLS1_2, cipher);
        let old = (SslVersion::TLS1_1, "AES128-SHA");
        let suite = |name: &str| unchecked("cipher-suites", json!([name]));
        for (router, offer, keys, expected) in [
            (&named, modern, trusting(&named), "TLSv1.3"),
            (&weak, modern, trusting(&weak), "TLSv1.3"),
            (&version_1, modern, any(), "TLSv1.3"),
            (&named, only("AES128-GCM-SHA256"), any(), "TLSv1.2"),
            (&weak, only("ECDHE-RSA-AES128-SHA"), any(), "TLSv1.2"),
            (&named, only("AES128-SHA256"), suite("TLS_RSA_WITH_AES_128_CBC_SHA256"), "TLSv1.2"),
            (&named, modern, unchecked("tls-version", "1.2".into()), "TLSv1.2"),
            (&named, old, unchecked("tls-min-version", "1.1".into()), "TLSv1.1"),
            (&named, old, any(), "TLS failed"),
            (&named, only("NULL-SHA256"), any(), "TLS failed"),
            (&named, only("AES128-SHA"), suite("TLS_AES_128_GCM_SHA256"), "TLS failed"),
            (&named, modern, suite("TLS_ROT13"), "is unknown"),
            (&named, modern, json!({}), "not trusted: self-signed"),
            (&named, modern, trusting(&weak), "not trusted"),
            (&expired, modern, trusting(&expired), "has expired"),
            // Go reads no name from the subject.
            (&version_1, modern, trusting(&version_1), "hostname mismatch"),
        ] {
            let outcome = handshake(router, offer, keys.clone()).await;
            assert!(outcome.contains(expected), "{keys} at {}: {outcome}", offer.1);
        }
    }
}
