//! This process's metrics. No label holds the name of an object or a site, so their number does not
//! grow with the fleet.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use farside_api::{Object, READY};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

/// Whoever may write a status may make up a reason.
const MOST_REASONS: usize = 200;

type Labels<const N: usize> = [(&'static str, String); N];

pub struct Metrics {
    registry: Registry,
    pub info: Family<Labels<2>, Gauge>,
    pub leader: Gauge,
    pub tunnels: Gauge,
    pub proxy_requests: Family<Labels<1>, Counter>,
    pub program_exits: Family<Labels<1>, Counter>,
    pub(crate) passes: Family<Labels<2>, Counter>,
    pub(crate) pass_seconds: Family<Labels<1>, Histogram, fn() -> Histogram>,
    pub(crate) status_writes: Family<Labels<1>, Counter>,
    objects: Family<Labels<3>, Gauge>,
    reasons: Mutex<BTreeSet<String>>,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let mut registry = Registry::with_prefix("farside");
    macro_rules! add {
        ($name:literal, $help:literal) => {
            add!($name, $help, Default::default())
        };
        ($name:literal, $help:literal, $metric:expr) => {
            registered(&mut registry, $name, $help, $metric)
        };
    }
    let buckets: fn() -> Histogram = || Histogram::new([0.001, 0.01, 0.1, 1.0, 10.0, 100.0]);
    Metrics {
        info: add!("build_info", "Its role and its version"),
        leader: add!("leader", "Whether it holds its role's Lease"),
        tunnels: add!("tunnels", "The tunnels that are open between nodes and the hub"),
        proxy_requests: add!("proxy_requests", "Requests for sites, by the class of their answer"),
        program_exits: add!(
            "program_exits",
            "How often each of a node's programs has ended unasked"
        ),
        passes: add!("passes", "Controllers' passes, by kind and outcome"),
        pass_seconds: add!(
            "pass_seconds",
            "How long a pass takes, by kind",
            Family::new_with_constructor(buckets)
        ),
        status_writes: add!("status_writes", "Writes of a status, by kind"),
        objects: add!("objects", "The objects that it tends, by kind and by their Ready condition"),
        reasons: Mutex::default(),
        registry,
    }
});

fn registered<M: prometheus_client::registry::Metric + Clone>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    metric: M,
) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    /// In OpenMetrics' text form.
    pub fn page(&self) -> String {
        let mut page = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut page, &self.registry);
        page
    }

    /// Counts an object as it is now.
    pub(crate) fn count(&self, object: &Object) -> Counted {
        let (conditions, mut known) = (object.conditions(), self.reasons.lock());
        let (ready, reason) = conditions
            .get(READY)
            .map_or(("Unknown".into(), ""), |own| (format!("{:?}", own.status), &own.reason));
        let is_word = reason.len() <= 64 && reason.chars().all(|c| c.is_ascii_alphanumeric());
        let fits = known.contains(reason)
            || (is_word && known.len() < MOST_REASONS && known.insert(reason.into()));
        let labels = [
            ("kind", object.kind.clone()),
            ("ready", ready),
            ("reason", if fits { reason } else { "Other" }.into()),
        ];
        Counted::new(&self.objects.get_or_create(&labels))
    }
}

/// One more on a gauge, for as long as it lives.
pub struct Counted(Gauge);

impl Counted {
    pub fn new(gauge: &Gauge) -> Self {
        gauge.inc();
        Self(gauge.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn made_up_reasons_make_no_endless_series() {
        let count = |reason: String| {
            let status = serde_json::json!({"conditions": [{"type": "Ready", "status": "False", "reason": reason}]});
            METRICS.count(
                &Object::from_value(serde_json::json!({"kind": "Odd", "status": status})).unwrap(),
            )
        };
        let all: Vec<_> = ["\"} 1\n".into()]
            .into_iter()
            .chain((0..999).map(|at| format!("R{at}")))
            .map(count)
            .collect();
        assert_eq!(METRICS.page().matches("kind=\"Odd\"").count(), MOST_REASONS + 1);
        assert!(METRICS.page().contains("reason=\"Other\"} 800\n"));
        drop(all);
        assert!(METRICS.page().contains("reason=\"Other\"} 0\n"));
    }
}
