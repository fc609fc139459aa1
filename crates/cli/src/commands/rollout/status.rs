//! `farside rollout status`, and following a rollout to its end.

use std::fmt::Write;

use anyhow::{Result, ensure};
use farside_api::rollout::{Counts, DecodedRollout, Phase, RolloutStatus};
use farside_api::{Cause, CauseGroup, GoDuration, Object, RECONCILING, kinds};
use serde_json::json;

use super::{WaitArgs, decode_rollout};
use crate::connection::Hub;
use crate::output::{OutputArgs, cause_block, cells, print, printable, wide_table};

/// With no hub running, nothing keeps a status true.
fn phase(rollout: &DecodedRollout, has_hub: bool) -> String {
    let phase = rollout.status.phase.filter(|_| has_hub);
    phase.map_or("Unknown".into(), |phase| phase.to_string())
}

fn describe(rollout: &DecodedRollout, has_hub: bool) -> String {
    let Counts { succeeded, undone, failed, in_progress, pending, unreachable, skipped } =
        rollout.status.counts;
    let ended = match rollout.status.undoing {
        true => format!("{undone} undone, {failed} not undone"),
        false => format!("{succeeded} succeeded, {failed} failed"),
    };
    let message =
        if has_hub { rollout.message() } else { "no hub is running; start `farside hub`" };
    let (root_cause, message) = match Cause::parse(message) {
        Some((cause, rest)) => {
            (Some(Cause { advice: rollout.advice(), ..cause }), rest.trim_start_matches("; "))
        }
        None => (None, message),
    };
    let mut text = root_cause.map(|cause| cause_block(&cause, None) + "\n").unwrap_or_default();
    text += &format!(
        "Rollout {} of {} is {}: {message}\n{ended}, {in_progress} in progress, {pending} pending, {unreachable} unreachable, {skipped} skipped\n",
        rollout.name,
        rollout.spec.describe_payload(),
        phase(rollout, has_hub)
    );
    let RolloutStatus { failures, waits, .. } = &rollout.status;
    let is_in_message = |cause: &CauseGroup| has_hub && rollout.message().contains(&cause.message);
    for (heading, causes) in [("Failed", failures), ("Waiting", waits)] {
        for cause in causes.iter().filter(|cause| !is_in_message(cause)) {
            let _ = writeln!(text, "{heading}: {cause}");
        }
    }
    text
}

async fn follow(
    hub: &Hub,
    object: &Object,
    timeout: GoDuration,
    end: Phase,
) -> Result<DecodedRollout> {
    let mut message = String::new();
    let has_ended = |found: &Object| {
        let Some(now) = DecodedRollout::from_object(found) else { return true };
        let status = &now.status;
        let is_current = status.observed_generation >= object.generation();
        let is_over =
            is_current && (!status.conditions.is_true(RECONCILING) || status.phase == Some(end));
        if is_current && !is_over && message != now.message() {
            message = now.message().into();
            eprintln!("{}", printable(&message));
        }
        is_over
    };
    decode_rollout(&*hub.wait_for(&object.object_ref(), timeout, has_ended).await?)
}

/// Prints a rollout's state; with `--wait`, its final state, which must be `end`.
pub(super) async fn report(hub: &Hub, object: &Object, args: &WaitArgs, end: Phase) -> Result<()> {
    let has_hub = hub.is_running().await?;
    let rollout = if args.wait {
        let rollout = follow(hub, object, args.timeout, end).await?;
        let RolloutStatus { phase, counts, .. } = &rollout.status;
        let is_whole = end != Phase::Undone || counts.failed + counts.skipped == 0;
        ensure!(*phase == Some(end) && is_whole, "{}", describe(&rollout, true).trim_end());
        rollout
    } else if has_hub {
        decode_rollout(&*hub.wait_until_observed(object).await?)?
    } else {
        decode_rollout(object)?
    };
    print(&printable(&describe(&rollout, has_hub || args.wait)))
}

pub(super) async fn show(
    hub: &Hub,
    object: &Object,
    watch: Option<GoDuration>,
    output: &OutputArgs,
) -> Result<()> {
    let rollout = match watch {
        Some(timeout) => follow(hub, object, timeout, Phase::Completed).await?,
        None => decode_rollout(object)?,
    };
    let has_hub = hub.is_running().await?;
    let mut data = json!(rollout.status);
    (data["name"], data["phase"]) = (json!(rollout.name), json!(phase(&rollout, has_hub)));
    output.print(&data, || describe(&rollout, has_hub))?;
    let has_succeeded = watch.is_none() || rollout.status.phase == Some(Phase::Completed);
    ensure!(has_succeeded, "{} did not complete", object.object_ref());
    Ok(())
}

pub(super) async fn list(hub: &Hub, all_namespaces: bool, output: &OutputArgs) -> Result<()> {
    let found = hub.cluster.list(&kinds::ROLLOUT, hub.scope(all_namespaces), "").await?;
    let by_namespace = found.chunk_by(|a, b| a.namespace() == b.namespace());
    let all = Vec::from_iter(by_namespace.flat_map(DecodedRollout::all));
    let has_hub = hub.is_running().await?;
    let brief = |rollout: &DecodedRollout| json!({"namespace": rollout.namespace, "name": rollout.name, "carries": rollout.spec.describe_payload(), "phase": phase(rollout, has_hub), "counts": rollout.status.counts, "supersededBy": rollout.status.superseded_by});
    output.print(&all.iter().map(brief).collect::<Vec<_>>(), || {
        let rows = all.iter().map(|rollout| {
            let Counts { succeeded, undone, failed, in_progress, pending, unreachable, .. } =
                rollout.status.counts;
            let counts = [succeeded, failed, in_progress, pending, unreachable, undone];
            let DecodedRollout { namespace, name, spec, .. } = rollout;
            let about =
                cells([namespace, name, &spec.describe_payload(), &phase(rollout, has_hub)]);
            about.into_iter().chain(counts.map(|count| count.to_string())).collect()
        });
        let counts = ["SUCCEEDED", "FAILED", "MOVING", "PENDING", "UNREACHABLE", "UNDONE"];
        let header = ["NAMESPACE", "ROLLOUT", "CARRIES", "PHASE"].into_iter().chain(counts);
        let header = header.map(String::from).collect();
        if all.is_empty() { "No rollouts.".into() } else { wide_table(header, rows) }
    })
}
