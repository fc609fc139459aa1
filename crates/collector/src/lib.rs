//! A gNMI collector that answers to gnmic's REST contract, and reads gnmic's files.
//!
//! `engine` makes what runs agree with the last configuration. Each of `targets` hands its messages,
//! undecoded, to the queues of `outputs`. An output has a thread of its own, on which it decodes
//! them into `event`s and runs its `processors`, so a slow one stalls nothing else.

mod api;
mod check;
mod config;
mod engine;
mod event;
mod file;
pub mod gnmi;
mod go_layout;
mod grpc;
mod http;
mod inputs;
mod kafka;
mod lease;
mod loader;
mod losses;
mod nats;
mod outputs;
mod processors;
pub mod router;
mod script;
mod server;
mod state;
mod targets;
mod tls;
mod tunnel;
mod worker;

use std::sync::Arc;

use anyhow::{anyhow, bail};
use serde_json::Value;

pub use crate::check::{Findings, check};
use crate::engine::{Engine, Origin};
use crate::file::{ApiServer, ConfigFile, TunnelServer};
pub use crate::script::run_scripts;
use crate::server::{listen, serve};

/// A collector that has read its configuration file.
pub struct Collector(ConfigFile);

impl Collector {
    pub fn read(file: Value) -> anyhow::Result<Self> {
        let file = ConfigFile::read(file, &file::from_process())?;
        let has_sources = !file.config.targets.is_empty() || !file.config.inputs.is_empty();
        if file.api.is_none() && file.loader.is_none() && file.tunnel.is_none() && !has_sources {
            let mut causes = file.check().refusals;
            if causes.is_empty() {
                causes.push(
                    "it has no api-server, tunnel-server, targets, loader or inputs; add one"
                        .into(),
                );
            }
            bail!("{}", causes.join("\n"));
        }
        Ok(Self(file))
    }

    pub fn logs(&self) -> bool {
        self.0.logs
    }

    pub fn check(&self) -> Findings {
        self.0.check()
    }

    /// Runs until `stop`. It then hands its targets over, and gives its outputs a moment to write what they hold.
    pub async fn run(self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let invalid = self.check().refusals;
        let ConfigFile { api, config, settings, tunnel, loader, findings, .. } = self.0;
        findings.log();
        let has_outputs = !config.outputs.is_empty()
            || findings.refusals.iter().any(|cause| cause.starts_with("outputs "));
        let engine = Arc::new(Engine::new(settings));
        let refusals = [findings.refusals, engine.apply(config, Origin::File).await?].concat();
        // Such as a port that is still taken. Whatever restarts this process will try again.
        if let Some(cause) = refusals.iter().find(|cause| !invalid.contains(cause)) {
            bail!("{cause}");
        }
        let running = engine.running_counts().await;
        let can_collect =
            api.is_some() || loader.is_some() || tunnel.is_some() || running.sources > 0;
        if !can_collect || (has_outputs && running.outputs == 0) {
            bail!("nothing would be collected:\n{}", refusals.join("\n"));
        }
        let serve = async {
            let Some(ApiServer { address, enable_metrics, tls }) = api else {
                return std::future::pending().await;
            };
            let listener = listen(if address.is_empty() { ":7890" } else { &address })?;
            serve(listener, api::routes(engine.clone(), enable_metrics), tls)?.await
        };
        let load = async {
            match loader {
                Some(loader) => loader.run(&engine).await,
                None => std::future::pending().await,
            }
        };
        let serve_tunnel = async {
            let Some(TunnelServer { address, tls, .. }) = tunnel else {
                return std::future::pending().await;
            };
            let new_handler = || {
                let session = tunnel::Session::new(engine.devices.clone());
                move |request| session.clone().handle(request)
            };
            let listener = listen(if address.is_empty() { ":57401" } else { &address })?;
            farside_api::Result::<_>::Ok(grpc::serve(listener, tls, new_handler)?.await)
        };
        let stop = async {
            stop.await;
            lease::hand_over(&engine).await;
        };
        tokio::select! {
            Err(cause) = serve_tunnel => bail!("tunnel-server: {cause}"),
            never = engine.follow_devices() => match never {},
            never = lease::stop_when_cut_off(&engine) => match never {},
            outcome = serve => outcome.map_err(|cause| anyhow!("api-server: {cause}"))?,
            never = load => match never {},
            () = stop => {}
        }
        engine.stop().await;
        Ok(())
    }
}
