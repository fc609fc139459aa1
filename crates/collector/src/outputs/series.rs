//! The last sample of each series. Series with the same labels lie together and share them, as a
//! notification has many values for one thing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farside_api::gnmic::Labels;
use foldhash::HashMap;

use super::builder::{MetricBuilder, escaped_label};
use crate::event::Event;

const CHUNK_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
struct Series {
    /// An index of `names`.
    metric: u32,
    /// When it was last written, in tenths of a second from the store's start.
    last_write: u32,
    value: f64,
    milliseconds: i64,
}

pub(super) struct SeriesStore {
    builder: MetricBuilder,
    has_timestamps: bool,
    expiry: Option<Duration>,
    start: Instant,
    names: Vec<Arc<str>>,
    by_name: HashMap<Arc<str>, u32>,
    /// By subscription, if that is part of a name, and then by the value's name.
    metric_cache: HashMap<Arc<str>, HashMap<String, u32>>,
    /// By labels, as they are printed. Each is in the order of its metrics.
    groups: HashMap<Arc<str>, Vec<Series>>,
}

/// Its labels' index, its value and its time.
type Sample = (u32, f64, i64);

/// What a scrape prints, taken so that it holds up no write.
pub(super) struct Snapshot {
    labels: Vec<Arc<str>>,
    families: Vec<(Arc<str>, Vec<Sample>)>,
    has_timestamps: bool,
}

impl SeriesStore {
    pub fn new(
        builder: MetricBuilder,
        has_timestamps: bool,
        expiry: Option<Duration>,
        start: Instant,
    ) -> Self {
        Self {
            builder,
            has_timestamps,
            expiry,
            start,
            names: Vec::new(),
            by_name: HashMap::default(),
            metric_cache: HashMap::default(),
            groups: HashMap::default(),
        }
    }

    fn ticks(&self, now: Instant) -> u32 {
        (now.duration_since(self.start).as_millis() / 100) as u32
    }

    fn printed_labels(&self, event: &Event) -> String {
        let mut text = String::with_capacity(128);
        let labels = self.builder.labels(event);
        for (name, value) in labels.into_iter().filter(|(_, value)| !value.is_empty()) {
            let separator = if text.is_empty() { "{" } else { "," };
            text.extend([separator, &name, "=\"", &escaped_label(value), "\""]);
        }
        let end = if text.is_empty() { " " } else { "} " };
        text + end
    }

    /// Gives how many samples that was.
    pub fn add(&mut self, events: &[Event], now: Instant) -> usize {
        let last_write = self.ticks(now);
        let mut count = 0;
        let has_strings = |event: &Event| self.builder.has_strings(event);
        let is_same = |a: &Arc<Labels>, b: &Arc<Labels>| Arc::ptr_eq(a, b) || a == b;
        let runs: Vec<_> = events
            .chunk_by(|a, b| {
                a.name == b.name && is_same(&a.tags, &b.tags) && !has_strings(a) && !has_strings(b)
            })
            .collect();
        for run in runs {
            let labels = self.printed_labels(&run[0]);
            if !self.groups.contains_key(&*labels) {
                self.groups.insert(labels.as_str().into(), Vec::new());
            }
            let Some(group) = self.groups.get_mut(&*labels) else { continue };
            let subscription = self.builder.with_subscription.then(|| run[0].name.clone());
            let metric_cache =
                self.metric_cache.entry(subscription.unwrap_or_default()).or_default();
            for event in run {
                for (name, value) in self.builder.samples(event) {
                    let metric = metric_cache.get(name).copied().unwrap_or_else(|| {
                        let metric_name: Arc<str> = self.builder.metric(&event.name, name).into();
                        let metric =
                            *self.by_name.entry(metric_name.clone()).or_insert_with(|| {
                                self.names.push(metric_name);
                                self.names.len() as u32 - 1
                            });
                        *metric_cache.entry(name.clone()).or_insert(metric)
                    });
                    let milliseconds = event.timestamp / 1_000_000;
                    let series = Series { metric, last_write, value, milliseconds };
                    match group.binary_search_by_key(&metric, |sample| sample.metric) {
                        Ok(index)
                            if self.has_timestamps && group[index].milliseconds > milliseconds => {}
                        Ok(index) => group[index] = series,
                        Err(index) => group.insert(index, series),
                    }
                    count += 1;
                }
            }
        }
        count
    }

    /// Forgets stale series, and the names that none has any more.
    pub fn expire(&mut self, now: Instant) {
        let Some(oldest) = self.expiry.and_then(|expiry| now.checked_sub(expiry)) else { return };
        let oldest = self.ticks(oldest);
        let mut is_used = vec![false; self.names.len()];
        self.groups.retain(|_, group| {
            group.retain(|series| series.last_write >= oldest);
            group.iter().for_each(|series| is_used[series.metric as usize] = true);
            group.shrink_to_fit();
            !group.is_empty()
        });
        if is_used.contains(&false) {
            let new_indexes: Vec<u32> = is_used
                .iter()
                .scan(0, |next, is_used| Some(std::mem::replace(next, *next + u32::from(*is_used))))
                .collect();
            for series in self.groups.values_mut().flatten() {
                series.metric = new_indexes[series.metric as usize];
            }
            let mut is_used = is_used.into_iter();
            self.names.retain(|_| is_used.next() == Some(true));
            self.by_name = self.names.iter().cloned().zip(0..).collect();
            self.metric_cache.clear();
        }
    }

    pub fn snapshot(&mut self, now: Instant) -> Snapshot {
        self.expire(now);
        let mut families: Vec<_> =
            self.names.iter().map(|name| (name.clone(), Vec::new())).collect();
        for (group, index) in self.groups.values().zip(0..) {
            group.iter().for_each(|sample| {
                families[sample.metric as usize].1.push((index, sample.value, sample.milliseconds))
            });
        }
        let labels = self.groups.keys().cloned().collect();
        Snapshot { labels, families, has_timestamps: self.has_timestamps }
    }
}

impl Snapshot {
    /// Hands on the page in pieces, until `send` gives false.
    pub fn print(&self, mut send: impl FnMut(String) -> bool) {
        let new_page = || String::with_capacity(CHUNK_BYTES + 1024);
        let mut page = new_page();
        let mut integer = itoa::Buffer::new();
        let mut float = ryu::Buffer::new();
        for (name, all) in &self.families {
            page.extend(["# HELP ", name, " A value from gNMI\n# TYPE ", name, " untyped\n"]);
            for &(labels, value, milliseconds) in all {
                let number = match value {
                    f64::INFINITY => "+Inf",
                    f64::NEG_INFINITY => "-Inf",
                    _ if value.fract() == 0.0 && value.abs() < 9e18 => integer.format(value as i64),
                    _ => float.format(value),
                };
                page.extend([name, &*self.labels[labels as usize], number]);
                if self.has_timestamps {
                    page.extend([" ", integer.format(milliseconds)]);
                }
                page.push('\n');
                if page.len() >= CHUNK_BYTES && !send(std::mem::replace(&mut page, new_page())) {
                    return;
                }
            }
        }
        send(page);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::config::ConfigKeys;

    fn store(has_timestamps: bool, start: Instant) -> SeriesStore {
        let builder = MetricBuilder::read(&mut ConfigKeys::default()).unwrap();
        SeriesStore::new(builder, has_timestamps, Some(Duration::from_secs(5)), start)
    }

    fn lines(store: &mut SeriesStore, now: Instant) -> Vec<String> {
        let mut all = Vec::new();
        store.snapshot(now).print(|page| {
            all.extend(page.lines().filter(|line| !line.starts_with('#')).map(String::from));
            true
        });
        all.sort();
        all
    }

    #[test]
    fn a_late_sample_replaces_no_newer_one_and_a_label_stays_text() {
        let now = Instant::now();
        let tags = json!({"name": "a\"}\n\\", "none": ""});
        let events = json!([
            {"timestamp": 2_000_000, "tags": tags, "values": {"/a-b": 1.5, "/word": "UP", "/up": true}},
            {"timestamp": 1_000_000, "tags": tags, "values": {"/a/b": 7}},
        ]);
        let mut store = store(true, now);
        store.add(&serde_json::from_value::<Vec<_>>(events).unwrap(), now);
        let expected = [r#"a_b{name="a\"}\n\\"} 1.5 2"#, r#"up{name="a\"}\n\\"} 1 2"#];
        assert_eq!(lines(&mut store, now), expected);
    }

    proptest! {
        #[test]
        fn a_scrape_has_the_last_sample_of_each_fresh_series(steps in prop::collection::vec((0..4u64, 0..5u8, 0..3u8), 1..40)) {
            let mut now = Instant::now();
            let mut store = store(false, now);
            let mut model = std::collections::BTreeMap::new();
            for (value, (interval, metric, port)) in steps.into_iter().enumerate() {
                now += Duration::from_secs(interval);
                let event = json!({"tags": {"port": port.to_string()}, "values": {format!("m{metric}"): value}});
                store.add(&[serde_json::from_value(event).unwrap()], now);
                model.insert(format!("m{metric}{{port=\"{port}\"}}"), (value, now));
                model.retain(|_, (_, last_write)| now - *last_write <= Duration::from_secs(5));
                let expected: Vec<_> = model.iter().map(|(series, (value, _))| format!("{series} {value}")).collect();
                prop_assert_eq!(lines(&mut store, now), expected);
                prop_assert!(store.names.len() <= model.len());
            }
        }
    }
}
