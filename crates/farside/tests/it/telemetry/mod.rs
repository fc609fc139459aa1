//! The gNMIc operator, and the collector.

mod collector;
mod files;
mod offline;
mod outputs;
pub mod rig;
mod schemas;
mod scripts;
pub mod servers;
mod sources;

use std::collections::BTreeMap;

use farside_api::{Kind, Object, gnmic, kinds};
use farside_manifest::parse_document;
use serde_json::{Value, json};

use crate::harness::{Case, eventually, until};
use crate::manifests::object;

/// The sandbox's Release gives it to each node.
pub const IMAGE: &str = "localhost/farside/operator:sandbox";

pub fn yaml(text: &str) -> Value {
    let lines: Vec<_> = text.lines().map(str::trim).collect();
    parse_document(lines.join("\n").as_bytes()).unwrap()
}

/// Each line is `Kind name: spec`, or the data of a Secret or a ConfigMap.
pub fn resources(namespace: &str, lines: &str) -> Vec<Value> {
    let resource = |(head, body): (&String, &Value)| {
        let (kind, name) = head.split_once(' ').unwrap();
        let (version, field) = match kind {
            "Secret" => ("v1", "stringData"),
            "ConfigMap" => ("v1", "data"),
            "Pod" | "Service" => ("v1", "spec"),
            "StatefulSet" => ("apps/v1", "spec"),
            "Issuer" => ("cert-manager.io/v1", "spec"),
            _ => ("operator.gnmic.dev/v1alpha1", "spec"),
        };
        let rest = json!({"metadata": {"namespace": namespace}, field: body});
        object(&Kind::new(version, kind), name, rest)
    };
    yaml(&lines.replace("IMAGE", IMAGE)).as_object().unwrap().iter().map(resource).collect()
}

/// The pod of each Target, by its name.
pub type Owners = BTreeMap<String, String>;

impl Case {
    /// Applies `resources` in this test's namespace at the site.
    pub async fn declare_all(&self, lines: &str) {
        for manifest in resources(self.name, lines) {
            self.put(&manifest).await;
        }
    }

    /// From a port of a pod, as in `name:port/proxy/path`.
    pub fn ask_pod(&self, path: &str) -> String {
        let line = format!("kubectl get --raw /api/v1/namespaces/{}/pods/{path}", self.name);
        String::from_utf8_lossy(&self.run("site-1", &line).stdout).into()
    }

    pub async fn ready_pod(&self, name: &str) -> Object {
        let is_ready = |pod: &Object| pod.conditions().is_true("Ready") && !pod.is_deleting();
        until(&self.site, &self.at_site(kinds::POD, name), |found| found.is_some_and(is_ready))
            .await
    }

    /// Starts routers on ports from 57400, and gives their address. `tls` is a Secret with its CA.
    pub async fn routers(&self, count: u16, flags: &str, tls: Option<&str>) -> String {
        let files = "--tls-cert /tls/tls.crt --tls-key /tls/tls.key --tls-ca /tls/ca.crt";
        let line = format!(
            "telemetry router --listen 0.0.0.0:57400 --count {count} {flags} {}",
            tls.map_or("", |_| files)
        );
        let container = json!({
            "name": "main", "image": IMAGE, "args": Vec::from_iter(line.split_whitespace()),
            "volumeMounts": [{"name": "tls", "mountPath": "/tls"}],
        });
        let volume = json!({"name": "tls", "secret": {"secretName": tls.unwrap_or("none"), "optional": tls.is_none()}});
        self.declare_all(&format!(
            "Pod routers: {}",
            json!({"containers": [container], "volumes": [volume]})
        ))
        .await;
        self.ready_pod("routers").await.text("/status/podIP").unwrap().into()
    }

    /// Waits until the pods of the Cluster `c` have this many READY Targets each.
    pub async fn loads_are(&self, loads: &[usize]) -> Owners {
        let mut owners = Owners::new();
        eventually(&format!("the loads are {loads:?}"), async || {
            let mut all = self.site.list(&gnmic::TARGET, self.name, "").await.unwrap();
            all.retain(|target| target.text("/status/connectionState") == Some("READY"));
            let owner = |target: &Object| {
                (target.name().into(), target.text("/status/clusterStates/c/pod").unwrap().into())
            };
            owners = all.iter().map(owner).collect();
            let load = |pod| {
                owners.values().filter(|pod_name| **pod_name == format!("gnmic-c-{pod}")).count()
            };
            owners.len() == loads.iter().sum::<usize>()
                && (0..loads.len()).map(load).eq(loads.iter().copied())
        })
        .await;
        owners
    }

    /// Later tests have the site to themselves.
    pub async fn clear_telemetry(&self) {
        let cluster = self.at_site(gnmic::CLUSTER, "c");
        self.site.delete(&cluster).await.unwrap();
        self.wait_for_deletion(&cluster).await;
        self.wait_for_deletion(&self.at_site(kinds::STATEFUL_SET, "gnmic-c")).await;
        for target in self.site.list(&gnmic::TARGET, self.name, "").await.unwrap() {
            assert_eq!(target.integer("/status/clusters").unwrap_or(0), 0, "{}", target.body);
        }
        self.site
            .delete(&farside_api::ObjectRef::new(kinds::NAMESPACE, "", self.name))
            .await
            .unwrap();
    }
}
