//! `farside rollout status`, and following a rollout to its end.

use std::fmt::Write;

use anyhow::{Result, ensure};
use farside_api::rollout::{Counts, Known, Phase};
use farside_api::{GoDuration, Object, RECONCILING, kinds};
use serde_json::json;

use super::{Waiting, known};
use crate::connection::{Hub, PATIENCE};
use crate::output::{Output, print, printable, table};

/// With no hub running, nothing keeps a status true.
fn phase(own: &Known, has_hub: bool) -> String {
    own.status.phase.filter(|_| has_hub).map_or("Unknown".into(), |phase| phase.to_string())
}

fn describe(own: &Known, has_hub: bool) -> String {
    let Counts { succeeded, undone, failed, in_progress, pending, unreachable, skipped } =
        own.status.counts;
    let ended = match own.status.undoing {
        true => format!("{undone} undone, {failed} not undone"),
        false => format!("{succeeded} succeeded, {failed} failed"),
    };
    let said = if has_hub { own.message() } else { "no hub is running; start `farside hub`" };
    let mut text = format!(
        "Rollout {} of {} is {}: {said}\n{ended}, {in_progress} in progress, {pending} pending, {unreachable} unreachable, {skipped} skipped\n",
        own.name,
        own.spec.carried(),
        phase(own, has_hub)
    );
    for (heading, causes) in [("Failed", &own.status.failures), ("Waiting", &own.status.waits)] {
        for cause in causes.iter().filter(|cause| !said.contains(&cause.to_string())) {
            let _ = writeln!(text, "{heading}: {cause}");
        }
    }
    text
}

async fn follow(hub: &Hub, rollout: &Object, timeout: GoDuration, end: Phase) -> Result<Known> {
    let mut said = String::new();
    let has_ended = |found: &Object| {
        let Some(now) = Known::of(found) else { return true };
        let status = &now.status;
        let is_current = status.observed_generation >= rollout.generation();
        let is_over =
            is_current && (!status.conditions.is_true(RECONCILING) || status.phase == Some(end));
        if is_current && !is_over && said != now.message() {
            said = now.message().into();
            eprintln!("{}", printable(&said));
        }
        is_over
    };
    known(&*hub.until(&rollout.reference(), timeout, has_ended).await?)
}

fn ended_as(own: &Known, end: Phase) -> Result<()> {
    let is_whole =
        end != Phase::Undone || own.status.counts.failed + own.status.counts.skipped == 0;
    ensure!(own.status.phase == Some(end) && is_whole, "{}", describe(own, true).trim_end());
    Ok(())
}

/// Says where a rollout stands; with `--wait`, where it ends, which must be `end`.
pub(super) async fn report(
    hub: &Hub,
    rollout: &Object,
    waiting: &Waiting,
    end: Phase,
) -> Result<()> {
    let has_hub = hub.absence().await?.is_none();
    let own = if waiting.wait {
        let own = follow(hub, rollout, waiting.timeout, end).await?;
        ended_as(&own, end).map(|()| own)?
    } else if has_hub {
        let has_heard = |found: &Object| {
            found.integer("/status/observedGeneration") >= Some(rollout.generation())
        };
        known(&*hub.until(&rollout.reference(), PATIENCE, has_heard).await?)?
    } else {
        known(rollout)?
    };
    print(&printable(&describe(&own, has_hub || waiting.wait)))
}

pub(super) async fn show(
    hub: &Hub,
    rollout: &Object,
    watch: Option<GoDuration>,
    output: &Output,
) -> Result<()> {
    let own = match watch {
        Some(timeout) => follow(hub, rollout, timeout, Phase::Completed).await?,
        None => known(rollout)?,
    };
    let has_hub = hub.absence().await?.is_none();
    let mut data = json!(own.status);
    (data["name"], data["phase"]) = (json!(own.name), json!(phase(&own, has_hub)));
    output.print(&data, || describe(&own, has_hub))?;
    let is_good = watch.is_none() || own.status.phase == Some(Phase::Completed);
    ensure!(is_good, "{} did not complete", rollout.reference());
    Ok(())
}

pub(super) async fn list(hub: &Hub, all_namespaces: bool, output: &Output) -> Result<()> {
    let found = hub
        .cluster
        .list(&kinds::ROLLOUT, if all_namespaces { "" } else { &hub.namespace }, "")
        .await?;
    let all: Vec<_> = found
        .chunk_by(|a, b| a.namespace() == b.namespace())
        .flat_map(|some| Known::all(some).into_iter().map(|own| (some[0].namespace(), own)))
        .collect();
    let has_hub = hub.absence().await?.is_none();
    let brief = |(namespace, own): &(&str, Known)| json!({"namespace": namespace, "name": own.name, "carries": own.spec.carried(), "phase": phase(own, has_hub), "counts": own.status.counts, "supersededBy": own.status.superseded_by});
    output.print(&all.iter().map(brief).collect::<Vec<_>>(), || {
        let row = |(namespace, own): &(&str, Known)| {
            let Counts { succeeded, undone, failed, in_progress, pending, unreachable, .. } =
                own.status.counts;
            let [a, b, c, d, e, f] = [succeeded, failed, in_progress, pending, unreachable, undone]
                .map(|n| n.to_string());
            [
                (*namespace).into(),
                own.name.clone(),
                own.spec.carried(),
                phase(own, has_hub),
                a,
                b,
                c,
                d,
                e,
                f,
            ]
        };
        match &all[..] {
            [] => "No rollouts.".into(),
            all => table(
                [
                    "NAMESPACE",
                    "ROLLOUT",
                    "CARRIES",
                    "PHASE",
                    "SUCCEEDED",
                    "FAILED",
                    "MOVING",
                    "PENDING",
                    "UNREACHABLE",
                    "UNDONE",
                ],
                all.iter().map(row),
            ),
        }
    })
}
