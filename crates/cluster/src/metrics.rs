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
const MAX_REASONS: usize = 200;

type Labels<const N: usize> = [(&'static str, String); N];

pub struct Metrics {
    registry: Registry,
    pub info: Family<Labels<2>, Gauge>,
    pub leader: Gauge,
    pub tunnels: Gauge,
    pub proxy_requests: Family<Labels<1>, Counter>,
    pub program_exits: Family<Labels<1>, Counter>,
    pub(crate) reconciles: Family<Labels<2>, Counter>,
    pub(crate) reconcile_seconds: Family<Labels<1>, Histogram, fn() -> Histogram>,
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
        ($name:literal, $help:literal, $metric:expr) => {{
            let metric = $metric;
            registry.register($name, $help, Clone::clone(&metric));
            metric
        }};
    }
    let buckets: fn() -> Histogram = || Histogram::new([0.001, 0.01, 0.1, 1.0, 10.0, 100.0]);
    Metrics {
        info: add!("build_info", "Its role and its version"),
        leader: add!("leader", "Whether it holds its role's Lease"),
        tunnels: add!("tunnels", "The tunnels that are open between nodes and the hub"),
        proxy_requests: add!("proxy_requests", "Requests for sites, by the class of their answer"),
        program_exits: add!(
            "program_exits",
            "How often each of a node's programs has exited unexpectedly"
        ),
        reconciles: add!("passes", "Reconciliations, by kind and outcome"),
        reconcile_seconds: add!(
            "pass_seconds",
            "How long a reconciliation takes, by kind",
            Family::new_with_constructor(buckets)
        ),
        status_writes: add!("status_writes", "Writes of a status, by kind"),
        objects: add!(
            "objects",
            "The objects that it reconciles, by kind and by their Ready condition"
        ),
        reasons: Mutex::default(),
        registry,
    }
});

impl Metrics {
    /// In OpenMetrics' text form.
    pub fn page(&self) -> String {
        let mut page = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut page, &self.registry);
        page
    }

    /// Counts an object as it is now.
    pub(crate) fn count(&self, object: &Object) -> GaugeGuard {
        let conditions = object.conditions();
        let mut known = self.reasons.lock();
        let ready = conditions.get(READY);
        let status = ready.map_or("Unknown".into(), |ready| format!("{:?}", ready.status));
        let reason = ready.map_or("", |ready| &ready.reason);
        let is_word = reason.len() <= 64 && reason.chars().all(|c| c.is_ascii_alphanumeric());
        let fits = known.contains(reason)
            || (is_word && known.len() < MAX_REASONS && known.insert(reason.into()));
        let reason = if fits { reason } else { "Other" };
        let labels = [("kind", object.kind.clone()), ("ready", status), ("reason", reason.into())];
        GaugeGuard::new(&self.objects.get_or_create(&labels))
    }
}

/// One more on a gauge, for as long as it lives.
pub struct GaugeGuard(Gauge);

impl GaugeGuard {
    pub fn new(gauge: &Gauge) -> Self {
        gauge.inc();
        Self(gauge.clone())
    }
}

impl Drop for GaugeGuard {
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
            let object = serde_json::json!({"kind": "Odd", "status": status});
            METRICS.count(&Object::from_value(object).unwrap())
        };
        let words = (0..999).map(|at| format!("R{at}"));
        let all: Vec<_> = ["\"} 1\n".into()].into_iter().chain(words).map(count).collect();
        assert_eq!(METRICS.page().matches("kind=\"Odd\"").count(), MAX_REASONS + 1);
        assert!(METRICS.page().contains("reason=\"Other\"} 800\n"));
        drop(all);
        assert!(METRICS.page().contains("reason=\"Other\"} 0\n"));
    }
}
