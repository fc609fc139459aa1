//! Routers, collectors and Prometheus as pods, through all that may befall them.

use std::collections::BTreeMap;

use farside_api::{gnmic, kinds};
use serde_json::{Value, json};

use super::program;
use crate::harness::{Case, eventually, succeeded, until};
use crate::telemetry::{IMAGE, Owners};

const ROUTERS: usize = 12;

/// Each router counts the connections that it has ever had, and Prometheus holds those counts.
struct UpgradeState<'a> {
    case: &'a Case,
    owners: Owners,
    connections: BTreeMap<String, u64>,
}

impl UpgradeState<'_> {
    /// A leaf of each router, if exactly one collector has sampled it since a time.
    fn since(&self, leaf: &str, time: i64) -> Option<BTreeMap<String, u64>> {
        let name = format!("system_gnmi_state_{leaf}");
        let answer: Value = self
            .case
            .ask_pod(&format!(
                "prometheus:9090/proxy/api/v1/query?query={name}+and+timestamp({name})%3E{time}"
            ))
            .parse()
            .ok()?;
        let series = answer["data"]["result"].as_array()?;
        let read = |series: &Value| {
            Some((
                series["metric"]["source"].as_str()?.rsplit('/').next()?.into(),
                series["value"][1].as_str()?.parse().ok()?,
            ))
        };
        let all: BTreeMap<_, _> = series.iter().map(read).collect::<Option<_>>()?;
        (series.len() == ROUTERS && all.len() == ROUTERS).then_some(all)
    }

    /// Once the pods have these loads, only a target that moved or was `touched` has connected again.
    /// Gives how many moved.
    async fn check(&mut self, loads: &[usize], touched: impl Fn(&str, &str) -> bool) -> usize {
        let mut owners = Owners::new();
        let mut connections = BTreeMap::new();
        let changed = |owners: &Owners, name: &String| {
            self.owners.get(name).is_none_or(|old| *old != owners[name] || touched(name, old))
        };
        let mut start = None;
        eventually(
            "each router has one stream, and those that changed a new connection",
            async || {
                owners = self.case.loads_are(loads).await;
                let time = *start.get_or_insert(jiff::Timestamp::now().as_second() + 1);
                let Some((streams, counts)) =
                    self.since("streams", time).zip(self.since("connections", time))
                else {
                    // Two pods may have sampled one router since then, one after the other.
                    start.take_if(|time| jiff::Timestamp::now().as_second() > *time + 10);
                    return false;
                };
                connections = counts;
                streams.values().all(|count| *count == 1)
                    && connections.iter().all(|(name, count)| {
                        !changed(&owners, name) || Some(count) > self.connections.get(name)
                    })
            },
        )
        .await;
        for (name, count) in connections.iter().filter(|(name, _)| !changed(&owners, name)) {
            assert_eq!(*count, self.connections[name], "{name} connected again");
        }
        let moved = owners.iter().filter(|(name, pod)| self.owners.get(*name) != Some(pod)).count();
        (self.owners, self.connections) = (owners, connections);
        moved
    }
}

async fn start_prometheus(case: &Case) {
    let node = case.layout.inside("site-1", "node-1").unwrap();
    std::fs::copy(program("prometheus"), node.join("var/lib/prometheus")).unwrap();
    let found = json!({"names": [format!("gnmic-c.{}.svc.cluster.local", case.name)], "type": "A", "port": 9804, "refresh_interval": "1s"});
    let config = json!({"scrape_configs": [{"job_name": "gnmic", "scrape_interval": "1s", "dns_sd_configs": [found]}]});
    case.declare_all(&format!(
        "ConfigMap prometheus: {}
        Pod prometheus: {}",
        json!({"own.yml": config.to_string()}),
        json!({
            "containers": [{
                "name": "main", "image": IMAGE, "command": ["/prometheus", "--config.file=/config/own.yml", "--storage.tsdb.path=/data"],
                "volumeMounts": (["prometheus", "config", "data"].map(|name| json!({"name": name, "mountPath": format!("/{name}")}))),
            }],
            "volumes": [{"name": "prometheus", "hostPath": {"path": "/var/lib/prometheus", "type": "File"}}, {"name": "config", "configMap": {"name": "prometheus"}}, {"name": "data", "emptyDir": {}}],
        })
    ))
    .await;
    case.ready_pod("prometheus").await;
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn each_target_keeps_one_collector_and_only_what_changed_connects_again() {
    let case = Case::alone("collect").await;
    let kubectl = |line: &str| succeeded(case.run("site-1", &format!("kubectl -n collect {line}")));
    let host = case.routers(ROUTERS as u16, "--password first --password second", None).await;
    let target = |at| {
        format!(
            "Target r{at}: {{address: '{host}:{}', profile: {}}}\n",
            57400 + at,
            if at < 3 { "few" } else { "rest" }
        )
    };
    case.declare_all(&(0..ROUTERS).map(target).collect::<String>()).await;
    case.declare_all(
        "Secret few: {username: u, password: first}
        Secret rest: {username: u, password: first}
        TargetProfile few: {credentialsRef: few}
        TargetProfile rest: {credentialsRef: rest, encoding: PROTO}
        Subscription s: {paths: [/system/gnmi/state, /interfaces/interface/state/counters], mode: STREAM/SAMPLE, sampleInterval: 1s}
        Output page: {type: prometheus, config: {listen: ':9804', export-timestamps: true}}
        Pipeline main: {clusterRef: c, enabled: true, targetSelectors: [{matchExpressions: [{key: idle, operator: DoesNotExist}]}], subscriptionRefs: [s], outputs: {outputRefs: [page]}}
        Cluster c: {image: IMAGE, replicas: 3}",
    )
    .await;
    start_prometheus(&case).await;
    let cluster = case.at_site(gnmic::CLUSTER, "c");
    let untouched = |_: &str, _: &str| false;
    let mut upgrade_state =
        UpgradeState { case: &case, owners: Owners::new(), connections: BTreeMap::new() };
    upgrade_state.check(&[4, 4, 4], untouched).await;
    assert!(case.ask_pod("prometheus:9090/proxy/api/v1/query?query=count(interfaces_interface_state_counters_in_octets)").contains("\"48\""));

    kubectl("scale clusters.operator.gnmic.dev/c --replicas 4");
    assert_eq!(upgrade_state.check(&[3, 3, 3, 3], untouched).await, 3);
    kubectl("scale clusters.operator.gnmic.dev/c --replicas 3");
    assert_eq!(upgrade_state.check(&[4, 4, 4], untouched).await, 3);
    case.wait_for_deletion(&case.at_site(kinds::POD, "gnmic-c-3")).await;

    // A pod that is evicted hands its targets over, and does not wait for its successor.
    kubectl("cordon node-1");
    let evicted = std::time::Instant::now();
    kubectl("delete pod gnmic-c-1");
    let moved = case.loads_are(&[6, 0, 6]).await;
    assert!(evicted.elapsed().as_secs() < 20, "they waited for the grace period: {moved:?}");
    assert_eq!(upgrade_state.check(&[6, 0, 6], untouched).await, 4);
    kubectl("uncordon node-1");
    assert_eq!(upgrade_state.check(&[4, 4, 4], untouched).await, 4);
    case.declare_all("Secret few: {username: u, password: second}").await;
    assert_eq!(
        upgrade_state.check(&[4, 4, 4], |name, _| ["r0", "r1", "r2"].contains(&name)).await,
        0
    );

    // The Pipeline changes while there is no operator, which shows when the next has caught up.
    kubectl("-n farside-system delete pods -l app.kubernetes.io/name=farside-operator");
    case.edit(&case.at_site(gnmic::PIPELINE, "main"), json!({"targetRefs": ["r0"]})).await;
    case.has(&case.at_site(gnmic::PIPELINE, "main"), "Ready=True/PipelineReady", "").await;
    assert_eq!(upgrade_state.check(&[4, 4, 4], untouched).await, 0);

    // A pod that stays down loses its targets, and gets its share again when it is back.
    kubectl("set image pod/gnmic-c-0 gnmic=localhost/never-pushed:1");
    assert_eq!(upgrade_state.check(&[0, 6, 6], untouched).await, 4);
    case.has(&cluster, "Ready=False/ClusterPartiallyReady", "Pod/gnmic-c-0").await;
    kubectl("delete pod gnmic-c-0");
    assert_eq!(upgrade_state.check(&[4, 4, 4], untouched).await, 4);
    until(&case.site, &cluster, |found| found.unwrap().integer("/status/readyReplicas") == Some(3))
        .await;
    case.clear_telemetry().await;
}
