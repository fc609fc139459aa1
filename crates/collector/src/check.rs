//! What the collector would refuse or ignore in a configuration. It opens no port and no connection.

use std::collections::BTreeMap;
use std::fmt::Display;

use farside_api::gnmic::rest::{Config, TargetConfig};
use farside_api::{Result, permanent};
use serde_json::Value;

use crate::config::ConfigKeys;
use crate::file::Settings;
use crate::targets::{Dialer, Subscription};
use crate::tunnel::TargetMatch;
use crate::{inputs, outputs};

/// Each starts with a section and an entry's name, as in `outputs bus: `.
#[derive(Debug, Default, PartialEq)]
pub struct Findings {
    /// Why each entry that will not run is left out.
    pub refusals: Vec<String>,
    /// Keys that have no effect.
    pub warnings: Vec<String>,
}

impl Findings {
    /// What is wrong with a configuration, besides its entries each by itself.
    pub(crate) fn for_references(config: &Config) -> Self {
        let mut findings = Self::default();
        let Config { targets, subscriptions, inputs, outputs, .. } = config;
        for (section, entries) in
            [("targets", targets), ("subscriptions", subscriptions), ("inputs", inputs)]
        {
            for (name, entry) in entries {
                let named =
                    entry["outputs"].as_array().into_iter().flatten().filter_map(Value::as_str);
                let missing = named.filter(|output| !outputs.contains_key(*output));
                findings.warnings.extend(
                    missing.map(|output| format!("{section} {name}: there is no output {output}")),
                );
            }
        }
        findings
    }

    pub(crate) fn log(&self) {
        self.refusals.iter().for_each(|cause| tracing::warn!(?cause, "refused"));
        self.warnings.iter().for_each(|cause| tracing::warn!(?cause, "ignored"));
    }

    /// `ignored` is what [`ConfigKeys::finish`] gave, unless the entry was refused.
    pub(crate) fn record(&mut self, entry: impl Display, ignored: Result<Vec<String>>) {
        match ignored {
            Ok(keys) => self
                .warnings
                .extend(keys.iter().map(|key| format!("{entry}: the key {key} has no effect"))),
            Err(cause) => self.refusals.push(format!("{entry}: {cause}")),
        }
    }
}

/// A fault here refuses the whole configuration.
pub(crate) fn check_sections(config: &Config) -> Result<()> {
    let has_targets = !config.targets.is_empty() || !config.tunnel_target_matches.is_empty();
    if has_targets && config.subscriptions.is_empty() {
        return Err(permanent!("targets need a subscription"));
    }
    if config.outputs.is_empty() && !config.inputs.is_empty() {
        return Err(permanent!("inputs need an output"));
    }
    Ok(())
}

/// Those of `usable` that a target names, or with no name, all.
pub(crate) fn select_subscriptions<'a, T>(
    target: &TargetConfig,
    usable: &'a BTreeMap<&String, T>,
) -> Result<Vec<(&'a String, &'a T)>> {
    let names = &target.subscriptions;
    let all = usable.iter().map(|(name, subscription)| (*name, subscription));
    let selected = match &names[..] {
        [] => Vec::from_iter(all),
        _ => names
            .iter()
            .filter_map(|name| usable.get_key_value(name))
            .map(|(name, found)| (*name, found))
            .collect(),
    };
    if selected.is_empty() {
        return Err(permanent!("each of its subscriptions is missing, or was refused"));
    }
    Ok(selected)
}

/// Those that can be used, in order.
pub(crate) fn target_matches(
    config: &Config,
    settings: &Settings,
    findings: &mut Findings,
) -> Vec<TargetMatch> {
    let mut usable = Vec::new();
    for (name, entry) in &config.tunnel_target_matches {
        let read = match settings.has_tunnel_server {
            true => TargetMatch::read(entry, &settings.defaults),
            false => Err(permanent!("the collector's file has no tunnel-server; add one")),
        };
        let ignored = read.map(|(rule, ignored)| {
            usable.push(rule);
            ignored
        });
        findings.record(format!("tunnel-target-matches {name}"), ignored);
    }
    usable
}

/// For a body of `config/apply`.
pub fn check(config: &Config) -> Findings {
    check_with(config, &Settings { has_tunnel_server: true, ..Settings::default() })
}

/// On a thread of its own, with which the process for its scripts ends.
pub(crate) fn check_with(config: &Config, settings: &Settings) -> Findings {
    std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().spawn_scoped(scope, || check_entries(config, settings));
        thread.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(|| Findings {
            refusals: vec!["the check could not run".into()],
            warnings: Vec::new(),
        })
    })
}

fn check_entries(config: &Config, settings: &Settings) -> Findings {
    let mut findings = Findings::for_references(config);
    findings.refusals.extend(check_sections(config).err().map(|cause| cause.to_string()));
    let plugin = |name, entry| settings.plugin(name, entry, config);
    target_matches(config, settings, &mut findings);
    let mut usable = BTreeMap::new();
    for (name, entry) in &config.subscriptions {
        let read = Subscription::read(entry).map(|(_, keys)| keys.finish());
        usable.extend(read.is_ok().then_some((name, ())));
        findings.record(format!("subscriptions {name}"), read);
    }
    for (name, entry) in &config.targets {
        let read = settings.defaults.read(name, entry).and_then(|(target, keys)| {
            select_subscriptions(&target, &usable)?;
            Dialer::new(target).map(|_| keys.finish())
        });
        findings.record(format!("targets {name}"), read);
    }
    for (name, entry) in &config.outputs {
        findings.record(
            format!("outputs {name}"),
            outputs::check(&plugin(name, entry)).map(ConfigKeys::finish),
        );
    }
    for (name, entry) in &config.inputs {
        findings.record(
            format!("inputs {name}"),
            inputs::check(&plugin(name, entry)).map(ConfigKeys::finish),
        );
    }
    findings
}
