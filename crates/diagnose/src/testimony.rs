//! Events and last log lines. They differ at every look, so only a person's own `why` asks for them.

use farside_api::{Object, kinds};
use farside_cluster::Cluster;

const EVENTS_SHOWN: usize = 2;
const LOG_LINES: usize = 5;

/// The latest warnings about an object, and the end of the log of each of its ailing containers.
pub(crate) async fn of(cluster: &Cluster, object: &Object) -> Vec<String> {
    let mut lines = Vec::new();
    match cluster
        .list_where(
            &kinds::EVENT,
            object.namespace(),
            &format!("involvedObject.uid={},type=Warning", object.uid()),
        )
        .await
    {
        Ok(mut events) => {
            events.sort_by_key(crate::events::time);
            let said = |event: &Object| {
                format!(
                    "event {}: {}",
                    event.text("/reason").unwrap_or_default(),
                    event.text("/message").unwrap_or_default()
                )
            };
            lines.extend(events[events.len().saturating_sub(EVENTS_SHOWN)..].iter().map(said));
        }
        Err(error) => lines.push(format!("cannot read its events: {error}")),
    }
    let containers = ["/status/initContainerStatuses", "/status/containerStatuses"]
        .into_iter()
        .flat_map(|pointer| object.items(pointer));
    for container in containers.filter(|container| container["ready"] != true) {
        let has_run = container["state"]["waiting"].is_null()
            || container["lastState"]["terminated"].is_object();
        let Some(name) = container["name"].as_str().filter(|_| has_run) else { continue };
        match cluster.log_tail(&object.reference(), name, LOG_LINES, 8 << 10).await {
            Ok(log) => lines.extend(log.lines().map(|line| format!("log {name}: {line}"))),
            Err(error) => lines.push(format!("cannot read the log of {name}: {error}")),
        }
    }
    lines
}
