//! The names and labels that gnmic gives Prometheus's series.

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::event::{Datum, Event};
use crate::settings::Keys;

pub(super) struct Naming {
    prefix: String,
    pub with_subscription: bool,
    pub strings_as_labels: bool,
}

/// Each run of characters that a name may not have becomes one underscore.
fn plain(text: &str) -> String {
    let (mut name, mut is_in_run) = (String::with_capacity(text.len()), false);
    for c in text.chars() {
        let is_fit = c.is_ascii_alphanumeric() || c == '_';
        if is_fit || !is_in_run {
            name.push(if is_fit { c } else { '_' });
        }
        is_in_run = !is_fit;
    }
    name
}

/// One name that Prometheus refuses would spoil a whole scrape.
fn valid(name: String) -> String {
    if name.starts_with(|c: char| !c.is_ascii_digit()) && name != "__name__" {
        name
    } else {
        format!("_{name}")
    }
}

/// The last element of a path, as Go has it.
pub(crate) fn base_of(path: &str) -> &str {
    match path.trim_end_matches('/').rsplit('/').next() {
        _ if path.is_empty() => ".",
        None | Some("") => "/",
        Some(base) => base,
    }
}

/// A label's value, for Prometheus's text format.
pub(crate) fn escaped_label(value: &str) -> Cow<'_, str> {
    match value.contains(['\\', '"', '\n']) {
        true => value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").into(),
        false => value.into(),
    }
}

impl Naming {
    pub fn read(keys: &mut Keys) -> Result<Self, String> {
        Ok(Self {
            prefix: keys.take("metric-prefix")?,
            with_subscription: keys.take("append-subscription-name")?,
            strings_as_labels: keys.take("strings-as-labels")?,
        })
    }

    pub fn metric(&self, subscription: &str, value_name: &str) -> String {
        let mut name =
            if self.prefix.is_empty() { String::new() } else { plain(&self.prefix) + "_" };
        if self.with_subscription {
            name.extend([plain(subscription).trim_end_matches('_'), "_"]);
        }
        valid(name + plain(value_name).trim_start_matches('_'))
    }

    pub fn sample(&self, value: &Datum) -> Option<f64> {
        value.number().or(self.strings_as_labels.then_some(1.0))
    }

    /// Whether an event's labels come from more than its tags.
    pub fn has_strings(&self, event: &Event) -> bool {
        self.strings_as_labels && event.values.values().any(|value| value.number().is_none())
    }

    pub fn labels<'a>(&self, event: &'a Event) -> BTreeMap<String, &'a str> {
        let mut labels = BTreeMap::new();
        for (name, value) in &*event.tags {
            labels.entry(valid(plain(base_of(name)))).or_insert(value.as_str());
        }
        let strings = event
            .values
            .iter()
            .filter(|(_, value)| self.strings_as_labels && value.number().is_none());
        let tail = |path: &str, length: usize| {
            let elements: Vec<_> = path.split('/').filter(|own| !own.is_empty()).collect();
            valid(plain(&elements[elements.len().saturating_sub(length)..].join("_")))
        };
        let mut strings: Vec<_> = strings
            .map(|(path, value)| (tail(path, 1), path, 1, value.text().unwrap_or_default()))
            .collect();
        // Names that clash each take one more element of their path, for as long as that helps.
        let mut has_changed = !strings.is_empty();
        while std::mem::take(&mut has_changed) {
            let mut counts = BTreeMap::<String, usize>::new();
            strings.iter().for_each(|own| *counts.entry(own.0.clone()).or_default() += 1);
            for (name, path, length, _) in
                strings.iter_mut().filter(|own| counts[&own.0] > 1 || labels.contains_key(&own.0))
            {
                *length += 1;
                has_changed |= std::mem::replace(name, tail(path, *length)) != *name;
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
    use super::*;
    use proptest::prelude::*;
    use serde_json::json;

    fn naming(prefix: &str, with_subscription: bool) -> Naming {
        Naming { prefix: prefix.into(), with_subscription, strings_as_labels: true }
    }

    #[test]
    fn names_are_gnmics() {
        for (naming, path, expected) in [
            (
                naming("", false),
                "/srl_nokia-if:interface/statistics/in-octets",
                "srl_nokia_if_interface_statistics_in_octets",
            ),
            (naming("gnmic", false), "oc:/a//b.0/c", "gnmic_oc_a_b_0_c"),
            (naming("g-1", true), "/a", "g_1_default_core_ports_a"),
            (naming("", false), "/5g", "_5g"),
        ] {
            assert_eq!(naming.metric("default/core/ports-", path), expected);
        }
    }

    #[test]
    fn strings_that_clash_take_more_of_their_path() {
        let event = json!({"tags": {"subscription-name": "s", "/x/name": "n"}, "values": {"/a/status": "UP", "/b/status": "DOWN", "/c/name": "m", "/d": "7"}});
        let event = serde_json::from_value(event).unwrap();
        assert_eq!(
            json!(naming("", false).labels(&event)),
            json!({"subscription_name": "s", "name": "n", "a_status": "UP", "b_status": "DOWN", "c_name": "m"})
        );
    }

    proptest! {
        #[test]
        fn any_text_gives_names_that_prometheus_takes(text in "\\PC{0,8}") {
            let event = serde_json::from_value(json!({"tags": {&text: "a"}, "values": {&text: "b"}})).unwrap();
            let naming = naming("", false);
            for name in naming.labels(&event).into_keys().chain([naming.metric("", &text)]) {
                prop_assert!(name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'), "{name}");
            }
        }
    }
}
