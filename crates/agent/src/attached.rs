//! The agent as a pod of a cluster that someone else runs: tunnel and status, and nothing more.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use farside_api::{ObjectRef, kinds};
use farside_cluster::{Cluster, data_value};
use farside_link::NodeKey;
use k8s_openapi::api::core::v1::Secret;

use crate::{Agent, Options, hub_client};

const CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// A pod has no persistent disk, so its key is kept in a Secret in `namespace`.
pub async fn run_attached(
    options: Options,
    cluster: Arc<Cluster>,
    namespace: &str,
    health_port: Option<u16>,
) -> Result<()> {
    let _lock = crate::state::StateDir::new(&options.state).lock("agent")?;
    let name = ObjectRef::new(kinds::SECRET, namespace, "farside-agent-key");
    let secret = match cluster.get(&name).await? {
        Some(secret) => secret,
        None => {
            let string_data = Some([("key".into(), NodeKey::generate()?.to_pem())].into());
            let secret = Secret { metadata: name.metadata(), string_data, ..Default::default() };
            cluster.create(&secret).await?
        }
    };
    let pem = data_value(&secret, "key").unwrap_or_default();
    let key = NodeKey::from_pem(&String::from_utf8_lossy(&pem));
    let key = key.with_context(|| format!("cannot use {name}"))?;
    let agent = Arc::new(Agent::new(options, key, None)?);
    agent.api.send_replace(Some(cluster.clone()));

    crate::serve_probes(&agent, health_port).await?;
    let check = async {
        loop {
            let is_ready = cluster.readiness().await.is_ok();
            agent.update_report(|report| {
                report.serves_api = is_ready;
                report.health_error =
                    (!is_ready).then(|| "the cluster's API server is not ready".into());
            });
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    };
    tokio::select! {
        () = hub_client::run(&agent) => Ok(()),
        never = check => never,
    }
}
