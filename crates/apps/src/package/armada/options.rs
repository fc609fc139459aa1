//! What a Chart document says about waits, tests and upgrades, as a HelmRelease's fields.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use farside_api::GoDuration;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Document, Schema};
use crate::package::{ArmadaHooks, MinReady, Workload, WorkloadSelector, one_or_many, scalar_text};

const WAIT_SECONDS: u32 = 900;
const TEST_SECONDS: u32 = 300;

pub(super) struct ChartOptions {
    pub fields: Value,
    pub hooks: ArmadaHooks,
    /// What is not acted on.
    pub unsupported: Vec<String>,
}

pub(super) fn flag(value: &Value, name: &str) -> Result<Option<bool>> {
    Option::deserialize(value).map_err(|_| anyhow!("{name} must be true or false"))
}

fn seconds(value: &Value, name: &str) -> Result<Option<u32>> {
    Option::deserialize(value).map_err(|_| anyhow!("{name} must be a number of seconds"))
}

fn duration(seconds: u32) -> GoDuration {
    GoDuration(Duration::from_secs(seconds.into()))
}

fn labels(value: &Value) -> Result<BTreeMap<String, String>> {
    let entries = value.as_object().into_iter().flatten();
    let pairs = entries.map(|(key, value)| Some((key.clone(), scalar_text(value)?)));
    let labels = pairs.collect::<Option<_>>().filter(|_| value.is_object() || value.is_null());
    labels.context("labels must be a map of names to values")
}

fn workload(value: &Value) -> Result<Workload> {
    Workload::deserialize(value).map_err(|error| anyhow!("type: {error}"))
}

fn min_ready(value: &Value) -> Result<Option<MinReady>> {
    let Some(text) = scalar_text(value) else { return Ok(None) };
    let number = text.trim_end_matches('%').parse::<u16>();
    let number = number.context("min_ready must be a count or a percentage")?.into();
    Ok(Some(if text.ends_with('%') { MinReady::Percent(number) } else { MinReady::Count(number) }))
}

impl ChartOptions {
    pub fn from_document(document: &Document, runs_tests: bool) -> Result<Self> {
        let data = &document.data;
        let is_v1 = document.schema == Schema::V1;
        let wait = &data["wait"];
        let test = &data["test"];
        let upgrade = &data["upgrade"];
        let mut unsupported = Vec::new();
        let (selectors, awaits_unlabelled) = waits(wait, is_v1).context("wait")?;
        // With no labels, Armada waits for the whole namespace. The release's own part of it will do.
        let helm_waits = flag(&wait["native"]["enabled"], "wait.native.enabled")?.unwrap_or(is_v1)
            || awaits_unlabelled;
        let timeout =
            seconds(&wait["timeout"], "wait.timeout")?.or(seconds(&data["timeout"], "timeout")?);
        let is_tested =
            flag(if test.is_boolean() { test } else { &test["enabled"] }, "test.enabled")?;
        let no_hooks = flag(&upgrade["no_hooks"], "no_hooks")?
            .or(flag(&upgrade["options"]["no_hooks"], "no_hooks")?);
        let mut fields = json!({
            "interval": "5m",
            "timeout": duration(timeout.unwrap_or(WAIT_SECONDS)),
            "install": {"disableWait": !helm_waits},
            "upgrade": {
                "disableWait": !helm_waits,
                "disableHooks": no_hooks.unwrap_or(false),
                "force": flag(&upgrade["options"]["force"], "upgrade.options.force")?.unwrap_or(false),
            },
            "test": {
                "enable": is_tested.unwrap_or(runs_tests),
                "timeout": duration(seconds(&test["timeout"], "test.timeout")?.unwrap_or(TEST_SECONDS)),
            },
        });
        if let Some(timeout) = seconds(&data["delete"]["timeout"], "delete.timeout")? {
            fields["uninstall"] = json!({"timeout": duration(timeout)});
        }
        let mut deletes = Vec::new();
        for entry in upgrade["pre"]["delete"].as_array().into_iter().flatten() {
            let read = || anyhow::Ok((workload(&entry["type"])?, labels(&entry["labels"])?));
            let (workload, labels) = read().context("upgrade.pre.delete")?;
            if labels.is_empty() {
                unsupported.push("an upgrade.pre.delete with no labels would empty the namespace, and is left out".into());
                continue;
            }
            let also = (is_v1 && workload == Workload::Job).then_some(Workload::CronJob);
            for workload in also.into_iter().chain([workload]) {
                let labels = labels.clone();
                deletes.push(WorkloadSelector {
                    workload,
                    labels,
                    required: false,
                    min_ready: None,
                });
            }
        }
        for (path, advice) in [
            ("protected", "a failed release is always upgraded in place, never purged"),
            ("install.no_hooks", "Armada ignores it too"),
            ("upgrade.pre.update", "use a Helm hook"),
            ("upgrade.pre.create", "use a Helm hook"),
            ("upgrade.post.create", "Armada ignores it too"),
            ("upgrade.options.recreate_pods", "put a checksum in the pods' annotations"),
            ("test.options.cleanup", "give the tests a hook-delete-policy"),
        ] {
            let found = data.pointer(&format!("/{}", path.replace('.', "/")));
            if found.is_some_and(|value| !value.is_null() && *value != false && *value != json!([]))
            {
                unsupported.push(format!("{path} is not acted on; {advice}"));
            }
        }
        let hooks = ArmadaHooks { wait: selectors, delete_before_upgrade: deletes };
        Ok(Self { fields, hooks, unsupported })
    }
}

/// The waits that have labels, and whether there is one that has none.
fn waits(wait: &Value, is_v1: bool) -> Result<(Vec<WorkloadSelector>, bool)> {
    use Workload::*;
    let defaults: &[_] =
        if is_v1 { &[Job, Pod] } else { &[Job, DaemonSet, StatefulSet, Deployment, Pod] };
    let defaults = defaults.iter().map(|kind| (*kind, json!({"required": is_v1 && *kind == Pod})));
    let mut entries: Vec<_> = defaults.collect();
    match &wait["resources"] {
        Value::Null => {}
        Value::Array(listed) => {
            let read = |entry: &Value| Ok((workload(&entry["type"])?, entry.clone()));
            entries = listed.iter().map(read).collect::<Result<_>>()?;
        }
        // Each key takes the place of that type's default.
        Value::Object(by_type) => {
            for (kind, given) in by_type {
                let kind = workload(&kind.as_str().into())?;
                entries.retain(|(other, _)| *other != kind);
                let enabled = one_or_many(given).iter().filter(|entry| **entry != false);
                entries.extend(enabled.map(|entry| (kind, entry.clone())));
            }
        }
        _ => bail!("resources must be a list or a map"),
    }
    let common = labels(&wait["labels"])?;
    let mut selectors = Vec::new();
    for (workload, entry) in &entries {
        let labels: BTreeMap<_, _> =
            common.clone().into_iter().chain(labels(&entry["labels"])?).collect();
        let required = flag(&entry["required"], "required")?.unwrap_or(!is_v1 || *workload != Job);
        if !labels.is_empty() {
            let min_ready = min_ready(&entry["min_ready"])?;
            selectors.push(WorkloadSelector { workload: *workload, labels, required, min_ready });
        }
    }
    let has_unlabelled = selectors.len() < entries.len();
    Ok((selectors, has_unlabelled))
}
