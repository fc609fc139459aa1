//! A gNMI collector that answers to gnmic's REST contract.
//!
//! `engine` makes what runs agree with the last configuration. Each of `targets` hands its messages,
//! undecoded, to the queues of `outputs`. An output has a thread of its own, on which it decodes
//! them into `event`s and runs its `processors`, so a slow one stalls nothing else.

mod api;
mod config;
mod engine;
mod environment;
mod event;
mod gnmi;
mod input;
mod losses;
mod nats;
mod outputs;
mod processors;
pub mod router;
mod server;
mod state;
mod targets;
mod tls;
mod worker;

use std::sync::Arc;

use anyhow::{anyhow, ensure};
use farside_api::gnmic::rest::Config;
use serde::Deserialize;
use serde_json::Value;

use crate::config::{ConfigKeys, decode, unsupported};
use crate::engine::Engine;
pub use crate::gnmi::Path as GnmiPath;
use crate::server::{listen, serve};
use crate::tls::TlsFiles;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct ApiServer {
    address: String,
    enable_metrics: bool,
    tls: Option<TlsFiles>,
}

/// A collector's configuration file.
pub struct Collector {
    api: Option<ApiServer>,
    logs: bool,
    /// The servers that it asks for and this lacks.
    startup_errors: Vec<String>,
    config: Config,
}

impl Collector {
    pub fn read(mut file: Value) -> anyhow::Result<Self> {
        environment::expand(&mut file, "", |name| std::env::var(name).ok())?;
        let mut keys = ConfigKeys::new(&file)?;
        let mut startup_errors = Vec::new();
        for server in ["gnmi-server", "tunnel-server"] {
            let given = keys.take::<Option<Value>>(server)?;
            startup_errors
                .extend(given.map(|_| format!("{server}: {}", unsupported("this server"))));
        }
        let api: Option<ApiServer> = keys.take("api-server")?;
        let logs = keys.take("log")?;
        let config: Config = decode(&Value::Object(keys.0.clone()))?;
        let sections = serde_json::json!(Config::default());
        if let Some(key) = keys.0.keys().find(|key| sections.get(key).is_none()) {
            return Err(unsupported(&format!("the key {key}")).into());
        }
        let has_work = api.is_some() || !config.targets.is_empty() || !config.inputs.is_empty();
        ensure!(has_work, "it has no api-server, targets or inputs; add one");
        Ok(Self { api, logs, startup_errors, config })
    }

    pub fn logs(&self) -> bool {
        self.logs
    }

    /// Runs until `stop`, and then gives its outputs a moment to write what they hold.
    pub async fn run(self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let engine = Arc::new(Engine::new(self.startup_errors.clone()));
        let mut rejected = engine.apply(self.config).await?;
        rejected.retain(|cause| !self.startup_errors.contains(cause));
        ensure!(rejected.is_empty(), "{}", rejected.join("\n"));
        let serve = async {
            let Some(ApiServer { address, enable_metrics, tls }) = self.api else {
                return std::future::pending().await;
            };
            let listener = listen(if address.is_empty() { ":7890" } else { &address })?;
            serve(listener, api::routes(engine.clone(), enable_metrics), tls)?.await
        };
        tokio::select! {
            outcome = serve => outcome.map_err(|cause| anyhow!("api-server: {cause}"))?,
            () = stop => {}
        }
        Ok(engine.apply(Config::default()).await.map(drop)?)
    }
}
