//! What a Chart document says about waits, tests and upgrades, as a HelmRelease's fields.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use farside_api::GoDuration;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Document, Schema};
use crate::package::{Extras, MinReady, Selection, Workload, text_of};

const WAIT_SECONDS: u32 = 900;
const TEST_SECONDS: u32 = 300;

pub(super) struct Options {
    pub fields: Value,
    pub extras: Extras,
    /// What is not acted on.
    pub losses: Vec<String>,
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
    let pairs = value
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, value)| Some((key.clone(), text_of(value)?)));
    let labels = pairs.collect::<Option<_>>().filter(|_| value.is_object() || value.is_null());
    labels.context("labels must be a map of names to values")
}

fn workload(value: &Value) -> Result<Workload> {
    Workload::deserialize(value).map_err(|error| anyhow!("type: {error}"))
}

fn min_ready(value: &Value) -> Result<Option<MinReady>> {
    let Some(text) = text_of(value) else { return Ok(None) };
    let number = text
        .trim_end_matches('%')
        .parse::<u16>()
        .context("min_ready must be a count or a percentage")?
        .into();
    Ok(Some(if text.ends_with('%') { MinReady::Percent(number) } else { MinReady::Count(number) }))
}

impl Options {
    pub fn of(document: &Document, runs_tests: bool) -> Result<Self> {
        let (data, is_v1) = (&document.data, document.schema == Schema::V1);
        let (wait, test, upgrade) = (&data["wait"], &data["test"], &data["upgrade"]);
        let mut losses = Vec::new();
        let (selections, awaits_unlabelled) = waits(wait, is_v1).context("wait")?;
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
                losses.push("an upgrade.pre.delete with no labels would empty the namespace, and is left out".into());
                continue;
            }
            let also = (is_v1 && workload == Workload::Job).then_some(Workload::CronJob);
            deletes.extend(also.into_iter().chain([workload]).map(|workload| Selection {
                workload,
                labels: labels.clone(),
                required: false,
                min_ready: None,
            }));
        }
        for (path, instead) in [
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
                losses.push(format!("{path} is not acted on; {instead}"));
            }
        }
        Ok(Self {
            fields,
            extras: Extras { wait: selections, delete_before_upgrade: deletes },
            losses,
        })
    }
}

/// The waits that have labels, and whether there is one that has none.
fn waits(wait: &Value, is_v1: bool) -> Result<(Vec<Selection>, bool)> {
    use Workload::*;
    let usual: &[_] =
        if is_v1 { &[Job, Pod] } else { &[Job, DaemonSet, StatefulSet, Deployment, Pod] };
    let usual = usual.iter().map(|kind| (*kind, json!({"required": is_v1 && *kind == Pod})));
    let entries: Vec<_> = match &wait["resources"] {
        Value::Null => usual.collect(),
        Value::Array(listed) => listed
            .iter()
            .map(|entry| Ok((workload(&entry["type"])?, entry.clone())))
            .collect::<Result<_>>()?,
        // Each key takes the place of that type's default.
        Value::Object(by_type) => {
            let mut entries: Vec<_> = usual.collect();
            for (kind, given) in by_type {
                let kind = workload(&kind.as_str().into())?;
                entries.retain(|(other, _)| *other != kind);
                let given = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
                entries.extend(
                    given
                        .iter()
                        .filter(|entry| **entry != false)
                        .map(|entry| (kind, entry.clone())),
                );
            }
            entries
        }
        _ => bail!("resources must be a list or a map"),
    };
    let (common, mut selections) = (labels(&wait["labels"])?, Vec::new());
    for (workload, entry) in &entries {
        let labels: BTreeMap<_, _> =
            common.clone().into_iter().chain(labels(&entry["labels"])?).collect();
        let required = flag(&entry["required"], "required")?.unwrap_or(!is_v1 || *workload != Job);
        if !labels.is_empty() {
            selections.push(Selection {
                workload: *workload,
                labels,
                required,
                min_ready: min_ready(&entry["min_ready"])?,
            });
        }
    }
    let has_unlabelled = selections.len() < entries.len();
    Ok((selections, has_unlabelled))
}
