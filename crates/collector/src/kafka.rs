//! A client of Kafka, for an output or an input.

use std::time::Duration;

use axum::http::Method;
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::{Error, Result, permanent, transient};
use jiff::Timestamp;
use parking_lot::Mutex;
use rdkafka::client::OAuthToken;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientConfig, ClientContext};
use serde::Deserialize;
use tokio::sync::Notify;

use crate::config::ConfigKeys;
use crate::http::HttpClient;
use crate::tls::TlsFiles;

/// Between the source and the subscription, in a message's key.
pub(crate) const KEY_SEPARATOR: &str = ":::";
const TOKEN_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Sasl {
    user: String,
    password: String,
    mechanism: String,
    token_url: String,
}

pub(crate) struct Kafka {
    config: ClientConfig,
    sasl: Sasl,
    started: Timestamp,
}

impl Kafka {
    pub fn read(keys: &mut ConfigKeys) -> Result<Self> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", keys.text("address", "localhost:9092")?);
        config.set("client.id", keys.text("name", "farside")?);
        config.set("socket.keepalive.enable", "true").set("enable.metrics.push", "false");
        // The client and the broker agree on a version.
        keys.unread.retain(|key, _| key != "kafka-version" && key != "version");
        let tls: Option<TlsFiles> = keys.take("tls")?;
        let sasl: Option<Sasl> = keys.take("sasl")?;
        let protocol = if tls.is_some() { "ssl" } else { "plaintext" };
        let prefix = if sasl.is_some() { "sasl_" } else { "" };
        config.set("security.protocol", [prefix, protocol].concat());
        if let Some(TlsFiles { ca_file, cert_file, key_file, skip_verify, .. }) = tls {
            config.set("ssl.ca.location", if ca_file.is_empty() { "probe" } else { &ca_file });
            if !cert_file.is_empty() {
                config.set("ssl.certificate.location", cert_file).set("ssl.key.location", key_file);
            }
            if skip_verify {
                config.set("enable.ssl.certificate.verification", "false");
                config.set("ssl.endpoint.identification.algorithm", "none");
            }
        }
        if let Some(Sasl { user, password, mechanism, token_url }) = &sasl {
            let mechanism =
                if mechanism.is_empty() { "PLAIN".into() } else { mechanism.to_uppercase() };
            match mechanism.as_str() {
                "PLAIN" | "SCRAM-SHA-256" | "SCRAM-SHA-512" => {
                    config.set("sasl.username", user).set("sasl.password", password);
                }
                "OAUTHBEARER" => {
                    HttpClient::new(token_url, TOKEN_TIMEOUT)
                        .map_err(|error| error.context("sasl: token-url"))?;
                }
                _ => {
                    return Err(permanent!(
                        "sasl: mechanism must be PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER"
                    ));
                }
            }
            config.set("sasl.mechanism", mechanism);
        }
        Ok(Self { config, sasl: sasl.unwrap_or_default(), started: Timestamp::now() })
    }

    pub fn set(&mut self, key: &str, value: impl ToString) -> &mut Self {
        self.config.set(key, value.to_string());
        self
    }

    /// Fails if the library refuses a setting.
    pub fn check(&self) -> Result<()> {
        self.config
            .create_native_config()
            .map(drop)
            .map_err(|error| Error::permanent(describe(error)))
    }

    /// It reads the files of `tls`, and then connects by itself.
    pub fn client<T: FromClientConfigAndContext<Context>>(&self) -> Result<T> {
        let context =
            Context { sasl: self.sasl.clone(), started: self.started, ..Context::default() };
        let client = self.config.create_with_context(context);
        client.map_err(|error| transient!("cannot connect to Kafka: {}", describe(error)))
    }
}

/// The library's own text quotes the value, which may be a password.
fn describe(error: KafkaError) -> String {
    match error {
        KafkaError::ClientConfig(_, _, key, _) => format!("Kafka's client refuses its {key}"),
        other => other.to_string(),
    }
}

/// What the library's threads report.
#[derive(Default)]
pub(crate) struct Context {
    sasl: Sasl,
    /// When its output or input was started.
    pub started: Timestamp,
    /// Why a broker could last not be used.
    pub error: Mutex<Option<String>>,
    pub deliveries: Mutex<Deliveries>,
    /// Nothing is in flight any more.
    pub delivered: Notify,
}

#[derive(Default)]
pub(crate) struct Deliveries {
    pub in_flight: usize,
    /// The values of each message that a broker refused, and why.
    pub refused: Vec<(usize, KafkaError)>,
}

#[derive(Deserialize)]
struct TokenResponse {
    access_token: String,
    expires_in: Option<u32>,
}

/// By OAuth's client credentials.
async fn fetch_token(Sasl { user, password, token_url, .. }: &Sasl) -> Result<OAuthToken> {
    let mut client = HttpClient::new(token_url, TOKEN_TIMEOUT)?;
    let [id, secret] = [user, password]
        .map(|text| String::from_iter(url::form_urlencoded::byte_serialize(text.as_bytes())));
    let login = BASE64_STANDARD.encode(format!("{id}:{secret}"));
    client.header("authorization", &format!("Basic {login}"))?;
    client.header("content-type", "application/x-www-form-urlencoded")?;
    let body =
        client.request(Method::POST, "grant_type=client_credentials".into(), 1 << 20).await?;
    let TokenResponse { access_token, expires_in } =
        serde_json::from_slice(&body).map_err(|_| transient!("token-url gave no access_token"))?;
    let lifetime = 1000 * i64::from(expires_in.unwrap_or(3600));
    let lifetime_ms = Timestamp::now().as_millisecond() + lifetime;
    Ok(OAuthToken { token: access_token, principal_name: user.clone(), lifetime_ms })
}

impl ClientContext for Context {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn log(&self, _: RDKafkaLogLevel, _: &str, message: &str) {
        tracing::debug!(?message, "Kafka");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        // That follows each failure of a broker, which says more.
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            // What is in the last brackets changes each time.
            let reason = reason.rsplit_once(" (after ").map_or(reason, |(cause, _)| cause);
            *self.error.lock() = Some(reason.into());
        }
    }

    fn generate_oauth_token(
        &self,
        _: Option<&str>,
    ) -> Result<OAuthToken, Box<dyn std::error::Error>> {
        let fetch = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.map_err(Error::transient)?.block_on(fetch_token(&self.sasl))
        };
        // The caller's thread may have a runtime of its own.
        let fetched = std::thread::scope(|scope| scope.spawn(fetch).join());
        Ok(fetched.map_err(|_| "the token could not be fetched")??)
    }
}
