//! What an inventory's row would change of a Site, and of what runs there.

use std::collections::BTreeMap;

use anyhow::Result;
use farside_api::Object;
use farside_api::app_set::{AppSetSpec, Renderer, Revision};
use serde_json::{Value, json};

use super::inventory::Entry;

pub(super) struct AppSet {
    name: String,
    spec: AppSetSpec,
    /// Absent for a spec that the hub refuses.
    renderer: Option<Renderer>,
}

impl AppSet {
    pub fn of(set: &Object) -> Option<Self> {
        let spec: AppSetSpec = set.spec().ok()?;
        Some(Self {
            name: set.name().into(),
            renderer: Renderer::new(Revision::of(&spec)).ok(),
            spec,
        })
    }
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct SiteChange {
    /// One line for each label, variable or field, and then for each AppSet.
    pub lines: Vec<String>,
    /// What would be uninstalled.
    pub uninstalls: Vec<String>,
}

fn fields(site: &Object) -> BTreeMap<String, Value> {
    let labels = site
        .metadata
        .labels
        .iter()
        .flatten()
        .map(|(key, value)| (format!("label {key}"), json!(value)));
    let variables = site.body["spec"]["variables"].as_object().into_iter().flatten();
    let variables = variables.map(|(key, value)| (format!("variable {key}"), value.clone()));
    let approval = ("requireApproval".into(), json!(site.body["spec"]["requireApproval"] == true));
    labels.chain(variables).chain([approval]).collect()
}

/// For each chart that the site's overrides turn on or off, the last word.
fn switches(renderer: &Renderer, site: &Object) -> BTreeMap<String, bool> {
    let overrides = renderer.overrides(site).unwrap_or_default().into_iter();
    overrides.filter_map(|(_, entry)| Some((entry.chart, entry.enabled?))).collect()
}

impl SiteChange {
    pub fn of(site: &Object, entry: &Entry, sets: &[AppSet]) -> Result<Self> {
        let mut after = json!(site);
        farside_manifest::merge_values(&mut after, entry.patch());
        farside_cluster::drop_nulls(&mut after);
        let after = Object::from_value(after)?;
        let (old, new) = (fields(site), fields(&after));
        let mut change = Self::default();
        for (name, value) in &new {
            match old.get(name) {
                Some(old) if old == value => {}
                Some(old) => change.lines.push(format!("{name}: {old} -> {value}")),
                None => change.lines.push(format!("{name}: {value}, new")),
            }
        }
        let removed = old.iter().filter(|(name, _)| !new.contains_key(*name));
        change.lines.extend(removed.map(|(name, value)| format!("{name}: {value}, removed")));
        if !change.lines.is_empty() {
            sets.iter().for_each(|set| change.follow(set, site, &after));
        }
        Ok(change)
    }

    fn follow(
        &mut self,
        AppSet { name, spec, renderer }: &AppSet,
        before: &Object,
        after: &Object,
    ) {
        let effect = match (spec.selector.matches(before), spec.selector.matches(after), renderer) {
            (true, false, _) => {
                self.uninstalls.push(name.clone());
                "is uninstalled".into()
            }
            (_, true, Some(renderer)) if let Err(why) = renderer.check(after) => {
                format!("is blocked, as {why}")
            }
            (false, true, _) => "is installed".into(),
            (true, true, Some(renderer)) if renderer.inputs(before) != renderer.inputs(after) => {
                let (old, new) = (switches(renderer, before), switches(renderer, after));
                let is_off = |chart: &&String| match (old.get(*chart), new.get(*chart)) {
                    (old, Some(false)) => old != Some(&false),
                    // Its package may have it off.
                    (Some(true), None) => true,
                    _ => false,
                };
                let charts: std::collections::BTreeSet<_> =
                    old.keys().chain(new.keys()).filter(is_off).collect();
                self.uninstalls
                    .extend(charts.iter().map(|chart| format!("the chart {chart} of {name}")));
                "gets new values, in a Rollout".into()
            }
            _ => return,
        };
        self.lines.push(format!("AppSet {name} {effect}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_changes_only_what_it_has_a_column_for() {
        let group = json!({"name": "lean", "selector": {"matchLabels": {"lean": "yes"}}, "overrides": [{"chart": "db", "enabled": false}]});
        let spec = json!({"selector": {"matchLabels": {"role": "edge"}}, "template": {"package": "p", "values": {"a": "${vlan}"}}, "groups": [group]});
        let sets = [AppSet::of(
            &Object::from_value(json!({"metadata": {"name": "smf"}, "spec": spec})).unwrap(),
        )
        .unwrap()];
        let site = Object::from_value(
            json!({"metadata": {"labels": {"role": "edge"}}, "spec": {"variables": {"vlan": "7"}}}),
        )
        .unwrap();
        for (row, lines, uninstalls) in [
            (json!({"variables": {"vlan": "7", "absent": null}}), &[][..], &[][..]),
            (json!({"variables": {"ntp": "a"}}), &[r#"variable ntp: "a", new"#], &[]),
            (
                json!({"variables": {"vlan": "8"}}),
                &[r#"variable vlan: "7" -> "8""#, "AppSet smf gets new values, in a Rollout"],
                &[],
            ),
            (
                json!({"variables": {"vlan": null}}),
                &[
                    r#"variable vlan: "7", removed"#,
                    "AppSet smf is blocked, as it lacks the variable vlan",
                ],
                &[],
            ),
            (
                json!({"labels": {"role": null}}),
                &[r#"label role: "edge", removed"#, "AppSet smf is uninstalled"],
                &["smf"],
            ),
            (
                json!({"labels": {"lean": "yes"}}),
                &[r#"label lean: "yes", new"#, "AppSet smf gets new values, in a Rollout"],
                &["the chart db of smf"],
            ),
        ] {
            let change =
                SiteChange::of(&site, &serde_json::from_value(row).unwrap(), &sets).unwrap();
            assert_eq!(change.lines, lines);
            assert_eq!(change.uninstalls, uninstalls);
        }
    }
}
