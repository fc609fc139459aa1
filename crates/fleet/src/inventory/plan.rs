//! What applying an inventory would change of each Site, and of what runs there.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Result, bail};
use farside_api::Object;
use farside_api::app_set::{AppSetSpec, Renderer, Revision};
use serde_json::{Value, json};

use super::InventoryEntry;

/// The settings for a site that states none of its own.
pub struct SiteDefaults<'a> {
    pub ha: bool,
    pub require_approval: bool,
    pub release: Option<&'a str>,
    /// The hub's Releases, if the user may list them.
    pub releases: Option<&'a [Object]>,
}

farside_api::views! {
    /// The fields of a Site's spec that an inventory sets.
    struct SiteSettings {
        high_availability: Option<bool>,
        require_approval: Option<bool>,
        initial_release: Option<String>,
        variables: BTreeMap<String, Value>,
    }
}

impl SiteDefaults<'_> {
    /// A new site's first Release: `stated`, or else the default, or else the hub's only one.
    pub fn initial_release(&self, stated: Option<&str>) -> Result<String> {
        match (stated.or(self.release), self.releases) {
            (Some(name), Some(all)) if !all.iter().any(|release| release.name() == name) => {
                bail!("there is no Release {name:?}; `kubectl get releases.farside.dev` lists them")
            }
            (Some(name), _) => Ok(name.into()),
            (None, Some([only])) => Ok(only.name().into()),
            (None, Some([])) => bail!(
                "the hub has no Release; run `farside release push`, or use `site attach` for a cluster that exists"
            ),
            (None, all) => {
                let names: Vec<_> = all.into_iter().flatten().map(Object::name).collect();
                bail!("choose a --release: {}", names.join(", "))
            }
        }
    }

    /// What a site has stays, unless its row says otherwise.
    pub fn fill(&self, entry: &mut InventoryEntry, site: Option<&Object>) -> Result<()> {
        let current: SiteSettings = site.map(Object::spec_view).unwrap_or_default();
        entry.ha = entry.ha.or(self.ha.then_some(true)).or(current.high_availability);
        let approval = self.require_approval.then_some(true).or(current.require_approval);
        entry.require_approval = entry.require_approval.or(approval);
        entry.release = match site {
            Some(_) => current.initial_release,
            None => Some(self.initial_release(entry.release.as_deref())?),
        };
        Ok(())
    }
}

pub enum SiteAction<'a> {
    Create,
    /// With one line for each change.
    Update(&'a Object, Vec<String>),
    Keep(&'a Object),
}

#[derive(Default)]
pub struct InventoryPlan<'a> {
    pub actions: Vec<(&'a InventoryEntry, SiteAction<'a>)>,
    /// What would be uninstalled, and from where.
    pub uninstalls: Vec<String>,
}

impl<'a> InventoryPlan<'a> {
    /// `sites` are those that exist, by name. `app_sets` is `None` if the user may not list them.
    pub fn new(
        entries: &'a [InventoryEntry],
        sites: &HashMap<&str, &'a Object>,
        app_sets: Option<&[Object]>,
    ) -> Result<Self> {
        let sets = Vec::from_iter(app_sets.into_iter().flatten().filter_map(AppSet::from_object));
        let mut plan = Self::default();
        for entry in entries {
            let name = entry.name.as_str();
            let Some(site) = sites.get(name) else {
                plan.actions.push((entry, SiteAction::Create));
                continue;
            };
            let SiteChange { lines, uninstalls } = SiteChange::new(site, entry, &sets)?;
            plan.uninstalls.extend(uninstalls.iter().map(|what| format!("{what} from {name}")));
            let relabels =
                entry.labels.iter().any(|(key, value)| site.label(key) != value.as_deref());
            if relabels && app_sets.is_none() {
                plan.uninstalls.push(format!(
                    "from {name} whatever its labels pick, as you may not list AppSets"
                ));
            }
            let action = match lines.is_empty() {
                true => SiteAction::Keep(site),
                false => SiteAction::Update(site, lines),
            };
            plan.actions.push((entry, action));
        }
        Ok(plan)
    }
}

struct AppSet {
    name: String,
    spec: AppSetSpec,
    /// Absent for a spec that the hub refuses.
    renderer: Option<Renderer>,
}

impl AppSet {
    fn from_object(set: &Object) -> Option<Self> {
        let spec: AppSetSpec = set.spec().ok()?;
        let renderer = Renderer::new(Revision::from_spec(&spec)).ok();
        Some(Self { name: set.name().into(), renderer, spec })
    }
}

#[derive(Default)]
struct SiteChange {
    /// One line for each label, variable or field, and then for each AppSet.
    lines: Vec<String>,
    uninstalls: Vec<String>,
}

fn fields(site: &Object) -> BTreeMap<String, Value> {
    let SiteSettings { variables, require_approval, .. } = site.spec_view();
    let labels = site.metadata.labels.iter().flatten();
    let labels = labels.map(|(key, value)| (format!("label {key}"), json!(value)));
    let variables = variables.into_iter().map(|(key, value)| (format!("variable {key}"), value));
    let approval = ("requireApproval".into(), json!(require_approval == Some(true)));
    labels.chain(variables).chain([approval]).collect()
}

/// Whether each chart that the site's overrides turn on or off ends up enabled.
fn enabled_charts(renderer: &Renderer, site: &Object) -> BTreeMap<String, bool> {
    let overrides = renderer.overrides(site).unwrap_or_default().into_iter();
    overrides.filter_map(|(_, entry)| Some((entry.chart, entry.enabled?))).collect()
}

impl SiteChange {
    fn new(site: &Object, entry: &InventoryEntry, sets: &[AppSet]) -> Result<Self> {
        let mut after = json!(site);
        farside_manifest::merge_values(&mut after, entry.patch());
        farside_cluster::drop_nulls(&mut after);
        let after = Object::from_value(after)?;
        let old = fields(site);
        let new = fields(&after);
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
            sets.iter().for_each(|set| change.add_effect(set, site, &after));
        }
        Ok(change)
    }

    fn add_effect(&mut self, set: &AppSet, before: &Object, after: &Object) {
        let AppSet { name, spec, renderer } = set;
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
                let old = enabled_charts(renderer, before);
                let new = enabled_charts(renderer, after);
                let is_off = |chart: &&String| match (old.get(*chart), new.get(*chart)) {
                    (old, Some(false)) => old != Some(&false),
                    // Its package may have it off.
                    (Some(true), None) => true,
                    _ => false,
                };
                let charts: BTreeSet<_> = old.keys().chain(new.keys()).filter(is_off).collect();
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
        let set = Object::from_value(json!({"metadata": {"name": "smf"}, "spec": spec})).unwrap();
        let sets = [AppSet::from_object(&set).unwrap()];
        let site =
            json!({"metadata": {"labels": {"role": "edge"}}, "spec": {"variables": {"vlan": "7"}}});
        let site = Object::from_value(site).unwrap();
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
                SiteChange::new(&site, &serde_json::from_value(row).unwrap(), &sets).unwrap();
            assert_eq!(change.lines, lines);
            assert_eq!(change.uninstalls, uninstalls);
        }
    }
}
