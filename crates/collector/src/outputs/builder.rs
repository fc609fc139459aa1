//! The names and labels that gnmic gives Prometheus's series.

use std::borrow::Cow;
use std::collections::BTreeMap;

use farside_api::Result;

use crate::config::ConfigKeys;
use crate::event::{Event, EventValue, path_base};

pub(super) struct MetricBuilder {
    prefix: String,
    pub with_subscription: bool,
    pub strings_as_labels: bool,
}

/// Each run of characters that a name may not have becomes one underscore.
fn sanitize(text: &str) -> String {
    let mut name = String::with_capacity(text.len());
    let mut is_in_run = false;
    for c in text.chars() {
        let is_valid = c.is_ascii_alphanumeric() || c == '_';
        if is_valid || !is_in_run {
            name.push(if is_valid { c } else { '_' });
        }
        is_in_run = !is_valid;
    }
    name
}

/// One name that Prometheus refuses would spoil a whole scrape.
fn valid_name(name: String) -> String {
    if name.starts_with(|c: char| !c.is_ascii_digit()) && name != "__name__" {
        name
    } else {
        format!("_{name}")
    }
}

/// A label's value, for Prometheus's text format.
pub(crate) fn escaped_label(value: &str) -> Cow<'_, str> {
    match value.contains(['\\', '"', '\n']) {
        true => value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").into(),
        false => value.into(),
    }
}

impl MetricBuilder {
    pub fn read(keys: &mut ConfigKeys) -> Result<Self> {
        Ok(Self {
            prefix: keys.take("metric-prefix")?,
            with_subscription: keys.take("append-subscription-name")?,
            strings_as_labels: keys.take("strings-as-labels")?,
        })
    }

    pub fn metric(&self, subscription: &str, value_name: &str) -> String {
        let mut name =
            if self.prefix.is_empty() { String::new() } else { sanitize(&self.prefix) + "_" };
        if self.with_subscription {
            name.extend([sanitize(subscription).trim_end_matches('_'), "_"]);
        }
        valid_name(name + sanitize(value_name).trim_start_matches('_'))
    }

    /// Each value that gives a sample, with its name.
    pub fn samples<'a>(&self, event: &'a Event) -> impl Iterator<Item = (&'a String, f64)> {
        let of_string = self.strings_as_labels.then_some(1.0);
        let values = event.values.iter();
        values.filter_map(move |(name, value)| Some((name, value.number().or(of_string)?)))
    }

    /// Whether an event's labels come from more than its tags.
    pub fn has_strings(&self, event: &Event) -> bool {
        self.strings_as_labels && event.values.values().any(|value| value.number().is_none())
    }

    pub fn labels<'a>(&self, event: &'a Event) -> BTreeMap<String, &'a str> {
        let mut labels = BTreeMap::new();
        for (name, value) in &*event.tags {
            labels.entry(valid_name(sanitize(path_base(name)))).or_insert(value.as_str());
        }
        let tail = |path: &str, length: usize| {
            let elements: Vec<_> = path.split('/').filter(|element| !element.is_empty()).collect();
            valid_name(sanitize(&elements[elements.len().saturating_sub(length)..].join("_")))
        };
        let mut strings = Vec::new();
        let is_label = |value: &EventValue| self.strings_as_labels && value.number().is_none();
        for (path, value) in event.values.iter().filter(|(_, value)| is_label(value)) {
            strings.push((tail(path, 1), path, 1, value.text().unwrap_or_default()));
        }
        // Names that clash each take one more element of their path, for as long as that helps.
        let mut has_changed = !strings.is_empty();
        while std::mem::take(&mut has_changed) {
            let mut counts = BTreeMap::<String, usize>::new();
            strings.iter().for_each(|(name, ..)| *counts.entry(name.clone()).or_default() += 1);
            for (name, path, length, _) in &mut strings {
                if counts[name] > 1 || labels.contains_key(name) {
                    *length += 1;
                    has_changed |= std::mem::replace(name, tail(path, *length)) != *name;
                }
            }
        }
        for (name, _, _, value) in strings {
            labels.entry(name).or_insert(value);
        }
        labels
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn builder(prefix: &str, with_subscription: bool) -> MetricBuilder {
        MetricBuilder { prefix: prefix.into(), with_subscription, strings_as_labels: true }
    }

    #[test]
    fn metric_names_match_gnmics() {
        let octets = "/srl_nokia-if:interface/statistics/in-octets";
        for (builder, path, expected) in [
            (builder("", false), octets, "srl_nokia_if_interface_statistics_in_octets"),
            (builder("gnmic", false), "oc:/a//b.0/c", "gnmic_oc_a_b_0_c"),
            (builder("g-1", true), "/a", "g_1_default_core_ports_a"),
            (builder("", false), "/5g", "_5g"),
        ] {
            assert_eq!(builder.metric("default/core/ports-", path), expected);
        }
    }

    #[test]
    fn strings_that_clash_take_more_of_their_path() {
        let event = json!({"tags": {"subscription-name": "s", "/x/name": "n"}, "values": {"/a/status": "UP", "/b/status": "DOWN", "/c/name": "m", "/d": "7"}});
        let event = serde_json::from_value(event).unwrap();
        let labels = json!({"subscription_name": "s", "name": "n", "a_status": "UP", "b_status": "DOWN", "c_name": "m"});
        assert_eq!(json!(builder("", false).labels(&event)), labels);
    }

    proptest! {
        #[test]
        fn any_text_gives_names_that_prometheus_takes(text in "\\PC{0,8}") {
            let event = serde_json::from_value(json!({"tags": {&text: "a"}, "values": {&text: "b"}})).unwrap();
            let builder = builder("", false);
            for name in builder.labels(&event).into_keys().chain([builder.metric("", &text)]) {
                prop_assert!(name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'), "{name}");
            }
        }
    }
}
