//! The agent as a pod of a cluster that someone else runs: tunnel and status, and nothing more.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{Cluster, data_of};
use farside_link::NodeKey;
use serde_json::json;

use crate::{Agent, Options, uplink};

const CHECK_EVERY: Duration = Duration::from_secs(10);

/// A pod has no disk that lasts, so its key is kept in a Secret of `namespace`.
pub async fn run_attached(
    options: Options,
    cluster: Arc<Cluster>,
    namespace: &str,
    health_port: Option<u16>,
) -> Result<()> {
    let _lock = crate::state::State::at(&options.state).lock("agent")?;
    let name = ObjectRef::new(kinds::SECRET, namespace, "farside-agent-key");
    let secret = match cluster.get(&name).await? {
        Some(secret) => secret,
        None => {
            cluster
                .create(&Object::from_value(
                    name.manifest(json!({"stringData": {"key": NodeKey::generate()?.to_pem()}})),
                )?)
                .await?
        }
    };
    let key =
        NodeKey::from_pem(&String::from_utf8_lossy(&data_of(&secret, "key").unwrap_or_default()));
    let key = key.with_context(|| format!("cannot use {name}"))?;
    let agent = Arc::new(Agent::new(options, key, None)?);
    agent.api.send_replace(Some(cluster.clone()));

    crate::answer_probes(&agent, health_port).await?;
    let check = async {
        loop {
            let trouble = cluster
                .readiness()
                .await
                .is_err()
                .then(|| "the cluster's API server is not ready".into());
            agent.update_report(|report| {
                (report.serves_api, report.trouble) = (trouble.is_none(), trouble)
            });
            tokio::time::sleep(CHECK_EVERY).await;
        }
    };
    tokio::select! {
        () = uplink::keep(&agent) => Ok(()),
        never = check => never,
    }
}
