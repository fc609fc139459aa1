//! The hub has no nodes, as a kubelet's pace would hide the rest. This reports each pod in its place.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use farside_api::kinds;
use farside_cluster::{Cluster, Observer};
use serde_json::json;

/// A Job's pod succeeds at once, and any other is Ready.
pub(super) async fn run(hub: &Arc<Cluster>) -> Result<()> {
    let observer = Observer::default();
    let mut reported = HashSet::new();
    loop {
        for pod in observer.list(hub, &kinds::POD, "", "").await? {
            if pod.text("/status/phase") != Some("Pending")
                || !reported.insert(pod.uid().to_owned())
            {
                continue;
            }
            let status = match pod.text("/spec/restartPolicy") {
                Some("Always") => {
                    json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]})
                }
                _ => json!({"phase": "Succeeded"}),
            };
            match hub.merge_patch_status(&pod.object_ref(), &json!({"status": status})).await {
                Err(error) if error.is_not_found() => {}
                outcome => outcome?,
            }
        }
        observer.changed().await;
    }
}
