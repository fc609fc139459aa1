//! The Events and last log lines of a failed operation, whose pods a recovery is about to delete.
//! A log may hold anything, so they are kept in the revision's Secret, and not in a status.

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::app::{AppStatus, ReleaseStage};
use farside_api::{ObjectRef, kinds};
use farside_cluster::{Cluster, ClusterError, ClusterReader, ObjectReader, data_value};
use farside_diagnose::{Finding, assess_flux_object};
use jiff::Timestamp;
use serde_json::json;

use crate::names;

const KEY: &str = "failure.log";
const MAX_BYTES: usize = 8 << 10;

fn collect_details(finding: &Finding, lines: &mut Vec<String>) {
    for line in finding.detail.iter().flat_map(|detail| detail.lines()) {
        if !lines.iter().any(|known| known == line) {
            lines.push(line.into());
        }
    }
    finding.causes.iter().for_each(|cause| collect_details(cause, lines));
}

pub(crate) async fn store(
    hub: ClusterReader<'_>,
    app: &ObjectRef,
    status: &AppStatus,
    revision: u32,
) -> Result<(), ClusterError> {
    let hub = hub.with_events_and_logs();
    let mut lines = Vec::new();
    for release in status.releases.iter().filter(|release| release.state == ReleaseStage::Failed) {
        let name = ObjectRef::new(kinds::HELM_RELEASE, &app.namespace, &release.helm_release);
        if let Some(found) = hub.get(&name).await? {
            let assessment = assess_flux_object(&hub, &found, None, Timestamp::now()).await?;
            collect_details(&assessment.finding, &mut lines);
        }
    }
    let log = lines.join("\n");
    if !log.is_empty() {
        let log = BASE64_STANDARD.encode(&log[..log.floor_char_boundary(MAX_BYTES)]);
        hub.cluster()
            .merge_patch(&names::revision(app, revision), &json!({"data": {KEY: log}}))
            .await?;
    }
    Ok(())
}

/// The log of the newest failed operation, with a heading. `None` if the caller cannot read Secrets.
pub async fn last_failure(hub: &Cluster, app: &ObjectRef, status: &AppStatus) -> Option<String> {
    let mut operations =
        status.operation.iter().chain(status.history.iter().map(|past| &past.operation));
    let failed = operations.find(|operation| operation.failure.is_some())?;
    let log = data_value(&hub.get(&names::revision(app, failed.revision)).await.ok()??, KEY)?;
    Some(format!("When revision {} failed:\n{}", failed.revision, String::from_utf8_lossy(&log)))
}
