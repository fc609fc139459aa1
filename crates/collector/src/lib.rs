//! A gNMI collector that answers to gnmic's REST contract.
//!
//! `engine` makes what runs agree with the last configuration. Each of `targets` hands its messages,
//! undecoded, to the queues of `outputs`. An output has a thread of its own, on which it decodes
//! them into `event`s and runs its `processors`, so a slow one stalls nothing else.

mod api;
mod board;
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
mod settings;
mod targets;
mod tls;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use farside_api::gnmic::rest::Config;
use farside_link::tls::Server;
use serde::Deserialize;
use serde_json::Value;
use tokio::net::TcpListener;

use crate::engine::Engine;
pub use crate::gnmi::Path as GnmiPath;
use crate::settings::{Keys, decode, listen};
use crate::tls::TlsFiles;

const IDLE: Duration = Duration::from_secs(120);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct ApiServer {
    #[serde(default)]
    address: String,
    #[serde(default)]
    enable_metrics: bool,
    tls: Option<TlsFiles>,
}

/// A collector's configuration file.
pub struct Collector {
    api: Option<ApiServer>,
    logs: bool,
    /// The servers that it asks for and this lacks.
    refusals: Vec<String>,
    config: Config,
}

impl Collector {
    pub fn read(mut file: Value) -> Result<Self> {
        environment::expand(&mut file, "", &|name| std::env::var(name).ok())
            .map_err(|why| anyhow!(why))?;
        let read = || {
            let mut keys = Keys::of(&file)?;
            let mut refusals = Vec::new();
            for server in ["gnmi-server", "tunnel-server"] {
                let given = keys.take::<Option<Value>>(server)?;
                refusals
                    .extend(given.map(|_| format!("{server}: {}", settings::lacks("this server"))));
            }
            let (api, logs) = (keys.take("api-server")?, keys.take("log")?);
            let config: Config = decode(&Value::Object(keys.0.clone()))?;
            let known = serde_json::json!(Config::default());
            match keys.0.keys().find(|key| known.get(key).is_none()) {
                Some(key) => Err(settings::lacks(&format!("the key {key}"))),
                None => Ok(Self { api, logs, refusals, config }),
            }
        };
        let own = read().map_err(|why| anyhow!(why))?;
        let has_work =
            own.api.is_some() || !own.config.targets.is_empty() || !own.config.inputs.is_empty();
        ensure!(has_work, "it has no api-server, targets or inputs; add one");
        Ok(own)
    }

    pub fn logs(&self) -> bool {
        self.logs
    }

    /// Runs until `stop`, and then gives its outputs a moment to write what they hold.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let engine = Arc::new(Engine::new(self.refusals.clone()));
        let mut refused = engine.apply(self.config).await.map_err(|why| anyhow!(why))?;
        refused.retain(|why| !self.refusals.contains(why));
        ensure!(refused.is_empty(), "{}", refused.join("\n"));
        let serve = async {
            let Some(ApiServer { address, enable_metrics, tls }) = self.api else {
                return std::future::pending().await;
            };
            let listener = listen(if address.is_empty() { ":7890" } else { &address })?;
            serve(listener, api::routes(engine.clone(), enable_metrics), tls)?.await
        };
        tokio::select! {
            outcome = serve => outcome.map_err(|why| anyhow!("api-server: {why}"))?,
            () = stop => {}
        }
        engine.apply(Config::default()).await.map(drop).map_err(|why| anyhow!(why))
    }
}

/// When the files of its TLS are renewed, it starts again with those.
fn serve(
    listener: TcpListener,
    routes: axum::Router,
    tls: Option<TlsFiles>,
) -> Result<impl Future<Output = Result<(), String>>, String> {
    let first =
        tls.map(|files| Ok::<_, String>((files.contents(), files.server()?, files))).transpose()?;
    let serve = async move {
        let Some((mut contents, mut config, files)) = first else {
            return axum::serve(listener, routes).await;
        };
        let listener = listener.into_std()?;
        loop {
            let own = TcpListener::from_std(listener.try_clone()?)?;
            (contents, config) = tokio::select! {
                () = Server::from(config).serve(own, routes.clone(), IDLE) => return Ok(()),
                renewed = files.renewed(&contents) => renewed,
            };
        }
    };
    Ok(async move { serve.await.map_err(|error| error.to_string()) })
}
