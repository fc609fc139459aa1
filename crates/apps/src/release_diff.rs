//! What an apply or an update would change in each Helm release of an App, with secrets hidden.

use anyhow::Result;
use farside_api::flux::ReleaseState;
use farside_cluster::helm_storage::Release;
use serde::Serialize;
use serde_json::Value;

use crate::diff::{Action, Differ, FieldChange, ObjectChange};

#[derive(Serialize)]
pub struct ReleaseChange {
    /// Absent for the package's objects that are in no release.
    pub release: Option<String>,
    pub action: Action,
    /// The chart before and after.
    pub chart: [Option<String>; 2],
    pub values: Vec<FieldChange>,
    pub objects: Vec<ObjectChange>,
}

impl ReleaseChange {
    pub fn between(
        before: Option<Release>,
        after: Option<Release>,
        secrets: &[Value],
    ) -> Result<Option<Self>> {
        let snapshot = after.as_ref().or(before.as_ref()).map(Release::snapshot);
        let release = snapshot.map(|release| format!("{}/{}", release.namespace, release.name));
        let sides = [before.filter(|before| before.state() != ReleaseState::Uninstalled), after];
        let action = match &sides {
            [None, None] => return Ok(None),
            [None, _] => Action::Add,
            [_, None] => Action::Remove,
            _ => Action::Change,
        };
        let sides = sides.each_ref().map(Option::as_ref);
        let chart = sides.map(|side| {
            let release = side?.snapshot();
            Some(format!("{} {}", release.chart_name, release.chart_version))
        });
        let values = sides.map(|side| side.map_or(Value::Null, Release::values));
        let old = sides[0].map_or(Ok(Vec::new()), Release::manifests)?;
        let new = sides[1].map_or(Ok(Vec::new()), Release::manifests)?;
        let differ = Differ::with_redacted(old.iter().chain(&new).chain(&values), secrets);
        let [before, after] = &values;
        let values = if action == Action::Change { differ.fields(before, after) } else { vec![] };
        Ok(Some(Self { release, action, values, objects: differ.objects(&old, &new), chart }))
    }

    /// The change to the package's objects that are in no release.
    pub fn outside_releases(old: &[Value], new: &[Value]) -> Option<Self> {
        let objects = Differ::with_redacted(old.iter().chain(new), &[]).objects(old, new);
        let action = Action::Change;
        let change = Self { release: None, action, chart: [None, None], values: vec![], objects };
        (!change.objects.is_empty()).then_some(change)
    }
}

/// Of a live object, the fields that a manifest has too. The rest is the API server's.
pub fn declared_fields(live: &Value, manifest: &Value) -> Value {
    match (live, manifest) {
        (Value::Object(live), Value::Object(fields)) => fields
            .iter()
            .filter_map(|(key, field)| Some((key.clone(), declared_fields(live.get(key)?, field))))
            .collect(),
        (Value::Array(live), Value::Array(items)) if live.len() == items.len() => {
            live.iter().zip(items).map(|(live, item)| declared_fields(live, item)).collect()
        }
        _ => live.clone(),
    }
}
