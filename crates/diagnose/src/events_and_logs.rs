//! Events and last log lines. They change all the time, so only a user's own `why` reads them.

use farside_api::{Object, kinds};
use farside_cluster::ObjectReader;

use crate::Finding;
use crate::events::Event;
use crate::pod::PodStatus;

const EVENTS_SHOWN: usize = 2;
const LOG_LINES: usize = 5;

/// Adds the latest warnings about an object, and the end of the log of each container that is not
/// ready, if the reader wants them.
pub(crate) async fn add_to(finding: &mut Finding, reader: &impl ObjectReader, object: &Object) {
    let Some(cluster) = reader.cluster_for_logs() else { return };
    let fields = format!("involvedObject.uid={},type=Warning", object.uid());
    match cluster.list_by_fields(&kinds::EVENT, object.namespace(), &fields).await {
        Ok(events) => {
            let mut events: Vec<_> = events.iter().map(Event::from).collect();
            events.sort_by_key(Event::time);
            for event in &events[events.len().saturating_sub(EVENTS_SHOWN)..] {
                finding.add_detail(&format!("event {}: {}", event.reason, event.message));
            }
        }
        Err(error) => finding.add_detail(&format!("cannot read its events: {error}")),
    }
    for container in object.status_view::<PodStatus>().containers() {
        let is_waiting = container.state.as_ref().is_some_and(|state| state.waiting.is_some());
        let has_run = container.last_state.as_ref().is_some_and(|state| state.terminated.is_some());
        if container.ready || (is_waiting && !has_run) {
            continue;
        }
        let name = &container.name;
        match cluster.log_tail(&object.object_ref(), name, LOG_LINES, 8 << 10).await {
            Ok(log) => {
                log.lines().for_each(|line| finding.add_detail(&format!("log {name}: {line}")))
            }
            Err(error) => finding.add_detail(&format!("cannot read the log of {name}: {error}")),
        }
    }
}
